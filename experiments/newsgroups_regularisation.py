"""Tune one penalty for each of the 2.6 million weights of a classifier of 20 Newsgroups (Sow et al., 2022, F)."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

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
    "pzobo": "PZOBO",
    "hozog": "HOZOG",
    "aid-fp": "AID-FP",
    "aid-cg": "AID-CG",
    "itd": "ITD",
    "shared": "one penalty, by grid search",
    "untuned": "no tuning",
}
INNER_RATE, MOMENTUM, SMOOTHING = 100.0, 0.9, 0.01
ADAM_EPS = 1e-15  # each hypergradient is tiny, and the default of 1e-8 would swamp it


@dataclasses.dataclass(frozen=True)
class Settings(harness.Settings):
    methods: tuple[str, ...] = harness.option(
        tuple(METHODS), "estimators to compare", quick=("pzobo", "aid-cg", "untuned")
    )
    inner_steps: tuple[int, ...] = harness.option(
        (5, 10), "steps of the inner loop and of the linear solver", quick=(5,), swept=True
    )
    seeds: int = harness.option(5, "runs of each method, each with its own split", quick=1)
    steps: int = harness.option(100, "outer steps", quick=20)
    tuning_steps: int = harness.option(100, "outer steps while tuning", swept=True)
    rates: tuple[float, ...] = harness.option((0.1, 0.3, 1.0), "Adam's rates to try", quick=(0.3,), swept=True)
    tfidf: bool = harness.option(False, "weight the words by sublinear tf-idf")
    refit_steps: int = harness.option(0, "inner steps on both halves, under the final penalties", or_zero=True)


class Split(NamedTuple):
    features: SparseMatrix
    labels: jax.Array


load = functools.cache(load_newsgroups)


def split_messages(settings: Settings, seed: int, hold_out: bool) -> dict[str, Split]:
    """Halve the training messages. With ``hold_out``, a fifth of the validation half stands in for the test set."""
    train, test = load(settings.data_dir, tfidf=settings.tfidf)
    inner, outer = np.array_split(np.random.default_rng(seed).permutation(len(train.labels)), 2)
    held, outer = np.split(outer, [len(outer) // 5 if hold_out else 0])
    rows = {"inner": inner, "outer": outer} | ({"both": np.append(inner, outer)} if settings.refit_steps else {})
    parts = {name: (train.features[index], train.labels[index]) for name, index in rows.items()}
    parts["unseen"] = (train.features[held], train.labels[held]) if hold_out else test
    return {name: Split(SparseMatrix.from_scipy(part[0]), jnp.asarray(part[1])) for name, part in parts.items()}


def loss(weights: jax.Array, split: Split) -> jax.Array:
    return linear.cross_entropies(split.features @ weights, split.labels).mean()


def make_problem(train: Split, validation: Split) -> jaxcso.BilevelProblem:
    """x holds the logarithms of the penalties, and y the weights."""
    return jaxcso.BilevelProblem(
        inner_features=lambda x, _: jnp.exp(x),
        inner_loss=lambda penalties, weights, _: loss(weights, train) + jnp.mean(penalties * weights**2) / 2,
        outer_loss=lambda x, weights, _: loss(weights, validation),
        inner_init=jnp.zeros_like,
    )


def make_estimator(problem: jaxcso.BilevelProblem, method: str, inner_steps: int) -> jaxcso.Estimator:
    inner = jaxcso.InnerLoop(optax.sgd(INNER_RATE, MOMENTUM), inner_steps, warm_start=True)
    match method:
        case "pzobo":
            return jaxcso.pzobo(problem, inner, smoothing=SMOOTHING)
        case "hozog":
            return jaxcso.hozog(problem, inner, smoothing=SMOOTHING)
        case "aid-fp":
            return jaxcso.aid(
                problem, inner, solver="fixed_point", steps=inner_steps, step_size=INNER_RATE, inexact=True
            )
        case "aid-cg":
            return jaxcso.aid(problem, inner, steps=inner_steps, inexact=True)
        case "itd":
            return jaxcso.itd(problem, inner)
    return jaxcso.direct(problem, inner)  # zero here: the weights train, and the penalties stay


@functools.partial(jax.jit, static_argnames="steps")
def refit(x: jax.Array, weights: jax.Array, split: Split, steps: int) -> jax.Array:
    """Go on training ``weights`` on ``split``, under the log-penalties x."""
    problem = dataclasses.replace(make_problem(split, split), inner_init=lambda _: weights)
    return jaxcso.solve_inner(problem, jaxcso.InnerLoop(optax.sgd(INNER_RATE, MOMENTUM), steps), x, jax.random.key(0))


@jax.jit
def score(weights: jax.Array, split: Split) -> tuple[jax.Array, jax.Array]:
    return loss(weights, split), linear.accuracy(split.features @ weights, split.labels)


def trial(
    settings: Settings,
    seed: int,
    *,
    method: str,
    inner_steps: int,
    rate: float = 0.0,
    penalty: float = 1.0,
    hold_out: bool = False,
) -> harness.Run:
    data = split_messages(settings, seed, hold_out)
    unseen = "held_out" if hold_out else "test"

    def evaluate(x: jax.Array, state: Any) -> dict[str, jax.Array]:
        scores = dict(zip((f"{unseen}_loss", f"{unseen}_accuracy"), score(state.y, data["unseen"]), strict=True))
        return scores | {"validation_loss": score(state.y, data["outer"])[0]}

    def conclude(x: jax.Array, state: Any) -> dict[str, jax.Array]:
        weights = refit(x, state.y, data["both"], settings.refit_steps)
        return {f"refitted_{unseen}_accuracy": score(weights, data["unseen"])[1]}

    x0 = jnp.full((data["inner"].features.shape[1], GROUPS), math.log(penalty))
    limit = np.log(x0.size / INNER_RATE)  # a little above it, a penalty makes the inner step unstable
    return harness.train(
        make_estimator(make_problem(data["inner"], data["outer"]), method, inner_steps),
        optax.chain(adam(rate, eps=ADAM_EPS), jaxcso.project(lambda x: jnp.minimum(x, limit))),
        x0,
        key=jax.random.key(seed),
        steps=settings.steps,
        records=1 if hold_out else 10,
        evaluate=evaluate,
        conclude=conclude if settings.refit_steps else None,
    )


def main(argv: list[str]) -> None:
    study = harness.Study("newsgroups-regularisation", Settings, argv, description=__doc__)
    settings = study.settings
    load(settings.data_dir, tfidf=settings.tfidf)  # before any worker starts, so that a download happens once

    def candidates(cell: harness.Cell) -> list[harness.Cell]:
        if cell["method"] == "shared":  # as many penalties as the others have rates
            return harness.grid(penalty=[1 / 10**power for power in range(1, len(settings.rates) + 1)])
        return [{}] if cell["method"] == "untuned" else harness.grid(rate=settings.rates)

    # 2.6 million penalties can memorise the validation half, so they are judged on rows that they have not seen.
    # The shortest inner loop chooses for all.
    tuning = harness.grid(method=settings.methods, inner_steps=[min(settings.inner_steps)], hold_out=[True])
    steps = min(settings.steps, settings.tuning_steps)
    widen = {"rate": harness.Axis(), "penalty": harness.Axis()}
    tuned = study.tune(trial, tuning, candidates, score="held_out_loss", widen=widen, steps=steps, refit_steps=0)
    for inner_steps in settings.inner_steps:
        cells = [cell | {"inner_steps": inner_steps, "hold_out": False} for cell in tuned]
        results = {METHODS[result.cell["method"]]: result for result in study.sweep(trial, cells)}
        rows = [
            {
                "method": name,
                "rate": result.cell.get("rate", ""),
                "first penalty": result.cell.get("penalty", 1),
                "validation loss": result.summary("validation_loss", ".3f"),
                "test accuracy, %": result.summary("test_accuracy", ".2f"),
                "seconds": result.mean(harness.time_axis()[0]),
            }
            | ({"refitted, %": result.summary("refitted_test_accuracy", ".2f")} if settings.refit_steps else {})
            for name, result in results.items()
        ]
        title = f"20 Newsgroups, {inner_steps} inner steps"
        study.table(f"{title}, after {settings.steps} outer steps", rows)
        scores = {"validation_loss": "validation loss", "test_accuracy": "test accuracy, %"}
        figure = harness.progress_figure(results, scores, log_x=True, linear=list(scores), title=title)
        study.plot(figure, "" if inner_steps == settings.inner_steps[0] else str(inner_steps))
    study.finish()
