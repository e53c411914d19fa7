"""PZOBO-S against DARTS on 20 Newsgroups, where the inner problem is a proximal step (Sow et al., 2022, C.2).

Minimise L(x; four fifths of the messages) + L(y*(x); the rest), where y*(x) minimises L(y; the rest) + c |y - x|² / 2.
"""

import dataclasses
import functools
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxcso
from experiments import harness
from experiments.data.newsgroups import GROUPS, load_newsgroups
from experiments.models import linear
from experiments.models.sparse import SparseMatrix
from experiments.optimizers import adam

METHODS = {
    "pzobo-gaussian": "PZOBO-S, Gaussian",
    "pzobo-unit": "PZOBO-S, unit norm",
    "darts": "DARTS",
    "direct": "direct term",
}
PROXIMITY, INNER_RATE, SMOOTHING = 0.01, 10.0, 0.01  # the paper gives none of these
SCORING_STEPS = 30  # of the full-batch solve behind each reported objective


@dataclasses.dataclass(frozen=True)
class Settings(harness.Settings):
    methods: tuple[str, ...] = harness.option(
        tuple(METHODS), "estimators to compare", quick=("pzobo-gaussian", "darts")
    )
    seeds: int = harness.option(5, "runs of each method", quick=1)
    steps: int = harness.option(300, "outer steps", quick=20)
    tuning_steps: int = harness.option(100, "outer steps while tuning", swept=True)
    rates: tuple[float, ...] = harness.option((0.03, 0.1, 0.3), "Adam's rates to try", quick=(0.1,), swept=True)
    batch_size: int = harness.option(128, "messages in a batch")
    inner_steps: int = harness.option(5, "steps of the inner loop; DARTS takes one")
    records: int = harness.option(10, "scores along a run", quick=2)


class Split(NamedTuple):
    features: SparseMatrix
    labels: jax.Array


@functools.cache
def load(data_dir: Path | None, hold_out: bool) -> dict[str, Split]:
    """With ``hold_out``, a fifth of the outer messages stands in for the test set."""
    train, test = load_newsgroups(data_dir, headers=False)
    inner, outer = np.split(np.random.default_rng(0).permutation(len(train.labels)), [len(train.labels) // 5])
    held, outer = np.split(outer, [len(outer) // 5 if hold_out else 0])
    parts = {name: (train.features[rows], train.labels[rows]) for name, rows in [("inner", inner), ("outer", outer)]}
    parts["unseen"] = (train.features[held], train.labels[held]) if hold_out else test
    return {name: Split(SparseMatrix.from_scipy(part[0]), jnp.asarray(part[1])) for name, part in parts.items()}


def loss(model: linear.Linear, split: Split, rows: jax.Array | None) -> jax.Array:
    """The loss on some rows or on all. Messages differ in length, so a batch is picked from the whole product."""
    losses = linear.cross_entropies(linear.logits(model, split.features), split.labels)
    return (losses if rows is None else losses[rows]).mean()


def make_problem(data: dict[str, Split], batch_size: int | None) -> jaxcso.BilevelProblem:
    def inner_loss(x: linear.Linear, y: linear.Linear, rows: jax.Array | None) -> jax.Array:
        return loss(y, data["inner"], rows) + PROXIMITY / 2 * optax.tree.norm(optax.tree.sub(y, x), squared=True)

    def outer_loss(x: linear.Linear, y: linear.Linear, rows: jax.Array | None) -> jax.Array:
        outer_rows, inner_rows = (None, None) if rows is None else rows
        return loss(x, data["outer"], outer_rows) + loss(y, data["inner"], inner_rows)

    if batch_size is None:
        return jaxcso.BilevelProblem(inner_loss, outer_loss, inner_init=lambda x: x)
    counts = np.array([[len(data["outer"].labels)], [len(data["inner"].labels)]])
    return jaxcso.BilevelProblem(
        inner_loss,
        outer_loss,
        inner_init=lambda x: x,
        sample_inner=lambda key: jax.random.randint(key, (batch_size,), 0, counts[1]),
        sample_outer=lambda key: jax.random.randint(key, (2, batch_size), 0, counts),
    )


@functools.cache
def build(
    settings: Settings, method: str, rate: float, hold_out: bool
) -> tuple[jaxcso.Estimator, optax.GradientTransformation]:
    problem = make_problem(load(settings.data_dir, hold_out), settings.batch_size)
    inner = jaxcso.InnerLoop(optax.sgd(INNER_RATE), settings.inner_steps, warm_start=True)
    match method:
        case "darts":
            estimator = jaxcso.darts(problem, step_size=INNER_RATE)
        case "direct":
            estimator = jaxcso.direct(problem, inner)
        case _:
            estimator = jaxcso.pzobo(problem, inner, smoothing=SMOOTHING, distribution=method.removeprefix("pzobo-"))
    return estimator, adam(rate)


@jax.jit
def score(x: linear.Linear, data: dict[str, Split]) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The objective, with y solved in the same way for every method, and x's loss and accuracy on unseen messages."""
    problem, unseen = make_problem(data, batch_size=None), data["unseen"]
    y = jaxcso.solve_inner(problem, jaxcso.InnerLoop(optax.sgd(INNER_RATE), SCORING_STEPS), x, jax.random.key(0))
    accuracy = linear.accuracy(linear.logits(x, unseen.features), unseen.labels)
    return problem.outer_loss(x, y, None), loss(x, unseen, None), accuracy


def trial(settings: Settings, seed: int, *, method: str, rate: float, hold_out: bool) -> harness.Run:
    data = load(settings.data_dir, hold_out)
    names = ("objective", *(f"{'held_out' if hold_out else 'test'}_{name}" for name in ("loss", "accuracy")))
    return harness.train(
        *build(settings, method, rate, hold_out),
        linear.zeros(data["inner"].features.shape[1], GROUPS),
        key=jax.random.key(seed),
        steps=settings.steps,
        records=1 if hold_out else settings.records,
        evaluate=lambda x, _: dict(zip(names, score(x, data), strict=True)),
    )


def main(argv: list[str]) -> None:
    study = harness.Study("newsgroups-darts", Settings, argv, description=__doc__)
    settings = study.settings
    load(settings.data_dir, False)  # before any worker starts, so that a download happens once
    tuned = study.tune(
        trial,
        harness.grid(method=settings.methods, hold_out=[True]),
        harness.grid(rate=settings.rates),
        score="held_out_loss",
        widen={"rate": harness.Axis()},
        steps=min(settings.steps, settings.tuning_steps),
    )
    cells = [cell | {"hold_out": False} for cell in tuned]
    results = {METHODS[result.cell["method"]]: result for result in study.sweep(trial, cells)}
    rows = [
        {
            "method": name,
            "rate": result.cell["rate"],
            "objective": result.summary("objective"),
            "test accuracy, %": result.summary("test_accuracy", ".2f"),
            "seconds": result.mean(harness.time_axis()[0]),
        }
        for name, result in results.items()
    ]
    title = "20 Newsgroups, proximal inner problem"
    study.table(f"{title}, after {settings.steps} steps", rows)
    study.plot(harness.progress_figure(results, {"objective": "outer objective"}, title=title))
    study.finish()
