"""Tune one penalty for each feature of a logistic regression on ijcnn1, until the hypergradient vanishes."""

import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.special import expit

import jaxcso
from experiments import harness
from experiments.data.ijcnn1 import COLUMNS, load_ijcnn1
from experiments.data_cleaning.methods import METHODS, in_batches, make_estimator, minimise, scaled_rate
from experiments.data_cleaning.settings import Settings
from experiments.optimizers import sgd

FIRST_LOG_PENALTY = -2.0
STEP_SIZES, RATES = (1.0, 4.0), (1.0, 4.0)
OPEN_AXES = {"step_size": harness.Axis(), "rate": harness.Axis()}
NEWTON_STEPS = 30
COLLAPSED_LOSS = 0.68  # huge penalties zero the weights, and the hypergradient too, at a loss of log 2


@functools.cache
def load(data_dir: Path | None) -> tuple[jax.Array, ...]:
    """The inner and the outer rows, each times its label. The published test file is the validation set."""
    shuffle = np.random.default_rng(0).permutation  # the files are time series
    return tuple(in_batches(shuffle(rows.features * rows.labels[:, None])) for rows in load_ijcnn1(data_dir))


@functools.cache
def build(
    data_dir: Path | None, method: str, step_size: float, rate: float
) -> tuple[jaxcso.Estimator, optax.GradientTransformation]:
    inner, outer = load(data_dir)

    def inner_loss(x: jax.Array, weights: jax.Array, batch: jax.Array) -> jax.Array:
        return jax.nn.softplus(-inner[batch] @ weights).mean() + jnp.exp(x) @ weights**2 / 2

    def outer_loss(x: jax.Array, weights: jax.Array, batch: jax.Array) -> jax.Array:
        return jax.nn.softplus(-outer[batch] @ weights).mean()

    batches = len(inner), len(outer)
    return make_estimator(method, inner_loss, outer_loss, jnp.zeros(COLUMNS), batches, step_size), sgd(rate)


def exact_scores(x: jax.Array, inner: np.ndarray, outer: np.ndarray) -> dict[str, float]:
    """The objective and its squared gradient on all rows, by Newton's method in double precision."""
    penalties, weights = np.exp(np.asarray(x, float)), np.zeros(len(x))
    for _ in range(NEWTON_STEPS):
        misses = expit(-inner @ weights)
        hessian = (inner.T * misses * (1 - misses)) @ inner / len(inner) + np.diag(penalties)
        step = np.linalg.solve(hessian, penalties * weights - misses @ inner / len(inner))
        weights -= step
        if np.abs(step).max() < 1e-8:
            break
    hypergradient = penalties * weights * np.linalg.solve(hessian, expit(-outer @ weights) @ outer / len(outer))
    loss, squared_norm = np.logaddexp(0, -outer @ weights).mean(), hypergradient @ hypergradient
    return {
        "validation_loss": loss,
        "hypergradient": squared_norm,
        "tuning_score": squared_norm if loss < COLLAPSED_LOSS else np.nan,
    }


def select_penalties(settings: Settings, seed: int, *, method: str, step_size: float, rate: float) -> harness.Run:
    inner, outer = (np.asarray(rows, float).reshape(-1, COLUMNS) for rows in load(settings.data_dir))
    return harness.train(
        *build(settings.data_dir, method, step_size, rate),
        jnp.full(COLUMNS, FIRST_LOG_PENALTY),
        key=jax.random.key(seed),
        budget=settings.ijcnn1_budget,
        records=settings.records,
        evaluate=lambda x, state: exact_scores(x, inner, outer),
    )


def untuned(settings: Settings, seed: int, *, method: str) -> harness.Run:
    inner, outer = (rows.reshape(-1, COLUMNS) for rows in load(settings.data_dir))
    problem = jaxcso.BilevelProblem(
        lambda x, weights, batch: jax.nn.softplus(-inner @ weights).mean() + jnp.exp(x) @ weights**2 / 2,
        lambda x, weights, batch: jax.nn.softplus(-outer @ weights).mean(),
        lambda x: jnp.zeros(COLUMNS),
    )
    rows = np.asarray(inner, float), np.asarray(outer, float)
    return minimise(
        problem,
        jnp.full(COLUMNS, FIRST_LOG_PENALTY),
        batches=sum(map(len, load(settings.data_dir))),
        gradients=settings.ijcnn1_gradients,
        evaluate=lambda result: exact_scores(result.params, *rows),
    )[0]


def race(results: dict[str, harness.Result]) -> dict[str, Any]:
    """When `minimize` first passes the loss at which SABA ends."""
    saba, own, seconds = results[METHODS["saba"]], results[METHODS["minimize"]], harness.time_axis()[0]
    passed = np.flatnonzero(own.curves("validation_loss")[0] <= saba.mean("validation_loss"))
    row = {"SABA's loss": f"{saba.mean('validation_loss'):.5f}", "SABA's seconds": saba.mean(seconds)}
    return row | {"minimize's seconds": own.mean(seconds, passed[0]) if passed.size else "never"}


def compare(study: harness.Study[Settings]) -> None:
    settings = study.settings

    def candidates(cell: harness.Cell) -> list[harness.Cell]:
        if cell["method"] == "untuned":  # the scores depend on x alone
            return harness.grid(step_size=STEP_SIZES[:1], rate=[0.0])
        grid = harness.grid(step_size=STEP_SIZES, rate=[scaled_rate(cell["method"], rate) for rate in RATES])
        return grid if settings.tune else grid[:1]

    cells = harness.grid(method=[method for method in settings.methods if method != "minimize"])
    cells = study.tune(select_penalties, cells, candidates, score="tuning_score", seeds=2, widen=OPEN_AXES, records=1)
    results = {METHODS[result.cell["method"]]: result for result in study.sweep(select_penalties, cells)}
    if "minimize" in settings.methods:  # it draws nothing, so one seed is all
        (results[METHODS["minimize"]],) = study.sweep(untuned, [{"method": "minimize"}], seeds=1)
    rows = [
        {
            "method": name,
            "step size": result.cell.get("step_size", ""),
            "rate": result.cell.get("rate", ""),
            "validation loss": result.summary("validation_loss", ".4f"),
            "squared hypergradient": result.summary("hypergradient", ".1e"),
            "seconds": result.mean(harness.time_axis()[0]),
        }
        for name, result in results.items()
    ]
    study.table(f"Penalties for ijcnn1, after {settings.ijcnn1_budget:,} batches", rows)
    if {"saba", "minimize"} <= set(settings.methods):
        study.table("Time to SABA's loss", [race(results)])
    scores = {"hypergradient": "squared hypergradient"}
    study.plot(
        harness.progress_figure(results, scores, x="samples", log_x=True, title="Penalties for ijcnn1"), "ijcnn1"
    )
