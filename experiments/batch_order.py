"""Shuffled passes against independent batches, for stocBiO and AmIGO on the penalties of data-cleaning's ijcnn1."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxcso
from experiments import harness
from experiments.data.ijcnn1 import COLUMNS
from experiments.data_cleaning import ijcnn1
from experiments.data_cleaning.methods import BATCH_SIZE, LOOP_STEPS

METHODS = {"stocbio": "stocBiO", "amigo": "AmIGO"}
SAMPLERS = ("independent", "epochs")


@dataclasses.dataclass(frozen=True)
class Settings(harness.Settings):
    methods: tuple[str, ...] = harness.option(tuple(METHODS), "estimators to compare", quick=("amigo",))
    seeds: int = harness.option(5, "runs of each configuration", quick=2)
    rows: tuple[int, ...] = harness.option((1000, 45_000), "of each level's sum", quick=(1000,), swept=True)
    steps: int = harness.option(3000, "outer steps", quick=500)
    step_sizes: tuple[float, ...] = harness.option((0.25, 1.0, 4.0), "for y and v, to try", quick=(4.0,), swept=True)
    rates: tuple[float, ...] = harness.option((2.5, 10.0, 40.0), "for x, to try", quick=(10.0,), swept=True)


@functools.cache
def load(data_dir: Path | None, rows: int) -> tuple[np.ndarray, ...]:
    levels = [np.asarray(level).reshape(-1, COLUMNS) for level in ijcnn1.load(data_dir)]
    if not BATCH_SIZE <= rows <= (most := min(map(len, levels))):
        raise harness.StudyError(f"--rows is {rows}; pass from {BATCH_SIZE} to {most}")
    return tuple(level[:rows] for level in levels)


def make_sampler(sampler: str, rows: jax.Array) -> jaxcso.Indexed | Callable[[jax.Array], jax.Array]:
    if sampler == "epochs":
        return jaxcso.epochs(rows, BATCH_SIZE)
    return lambda key: rows[jax.random.randint(key, (BATCH_SIZE,), 0, len(rows))]


@functools.partial(jax.jit, static_argnames=("method", "sampler", "steps"))
def optimise(method: str, sampler: str, steps: int, levels: Any, seed: int, step_size: float, rate: float) -> jax.Array:
    problem = jaxcso.BilevelProblem(
        inner_loss=lambda x, weights, batch: jax.nn.softplus(-batch @ weights).mean() + jnp.exp(x) @ weights**2 / 2,
        outer_loss=lambda x, weights, batch: jax.nn.softplus(-batch @ weights).mean(),
        inner_init=jnp.zeros_like,
        sample_inner=make_sampler(sampler, levels[0]),
        sample_outer=make_sampler(sampler, levels[1]),
    )
    inner = jaxcso.InnerLoop(optax.sgd(step_size), LOOP_STEPS, warm_start=True)
    estimator = getattr(jaxcso, method)(problem, inner, steps=LOOP_STEPS, step_size=step_size)
    x0 = jnp.full(COLUMNS, ijcnn1.FIRST_LOG_PENALTY)
    result = jaxcso.run(estimator, optax.sgd(rate), x0, key=jax.random.key(seed), steps=steps)
    return result.params


def trial(
    settings: Settings, seed: int, *, rows: int, method: str, sampler: str, step_size: float, rate: float
) -> harness.Run:
    levels = load(settings.data_dir, rows)
    with harness.Stopwatch() as watch:
        x = jax.block_until_ready(optimise(method, sampler, settings.steps, levels, seed, step_size, rate))
    scores = ijcnn1.exact_scores(x, *(level.astype(float) for level in levels))
    return scores | {"wall_seconds": watch.wall_seconds, "cpu_seconds": watch.cpu_seconds}


def main(argv: list[str]) -> None:
    study = harness.Study("batch-order", Settings, argv, description=__doc__)
    settings = study.settings
    for rows in settings.rows:
        load(settings.data_dir, rows)
    cells = harness.grid(rows=settings.rows, method=settings.methods, sampler=SAMPLERS)
    candidates = harness.grid(step_size=settings.step_sizes, rate=settings.rates)
    tuned = study.tune(trial, cells, candidates, score="tuning_score", seeds=2, widen=ijcnn1.OPEN_AXES)
    results = study.sweep(trial, tuned)
    table = [
        result.cell
        | {
            "method": METHODS[result.cell["method"]],
            "outer loss": result.summary("validation_loss", ".4f"),
            "squared hypergradient": result.summary("hypergradient", ".1e"),
            "seconds": result.mean(harness.time_axis()[0]),
        }
        for result in results
    ]
    study.table(f"Penalties for ijcnn1, after {settings.steps:,} outer steps", table)
    study.finish()
