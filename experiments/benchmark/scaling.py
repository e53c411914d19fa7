"""How time and memory grow with the work, what a first call costs, and the time to a target loss."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxcso
from experiments import invariant_logistic, sine_maml
from experiments.benchmark import logistic, sine
from experiments.benchmark.contenders import KEY
from experiments.benchmark.timing import Row, cold, paired, peak_megabytes, spread

SGD = optax.sgd(1e-3)
LOGISTIC = invariant_logistic.build_problem(1.0)
Case = tuple[jaxcso.Estimator, jax.Array]


def nested(inner_samples: int = 20, outer_samples: int = 1) -> Case:
    return jaxcso.bsgd(LOGISTIC, inner_samples=inner_samples, outer_samples=outer_samples), jnp.zeros(10)


def tracked(points: int) -> Case:
    outer_points = jax.jit(jax.vmap(lambda key: LOGISTIC.sample_outer(key)))(jax.random.split(KEY, points))  # type: ignore[misc]
    return jaxcso.sox(LOGISTIC, outer_points, inner_samples=4, outer_samples=64, rate=0.1), jnp.zeros(10)


def bilevel(method: Callable[..., jaxcso.Estimator], size: int = 2000, inner_steps: int = 20, **options: Any) -> Case:
    problem = jaxcso.BilevelProblem(
        lambda x, y, _: jnp.sum(y**4 / 4 + y**2 / 2 - x * y), lambda x, y, _: jnp.mean(y**2), jnp.zeros_like
    )
    return method(problem, jaxcso.InnerLoop(optax.sgd(0.1), inner_steps), **options), jnp.linspace(0, 1, size)


AID_CG = functools.partial(jaxcso.aid, steps=5, inexact=True)
GROWING: dict[str, tuple[Callable[[int], Case], int, int]] = {  # the case, its smaller size, and the steps to time
    "bsgd: inner samples": (lambda n: nested(inner_samples=n), 1000, 300),
    "bsgd: outer samples": (lambda n: nested(outer_samples=n), 100, 200),
    "sox: table rows": (tracked, 10_000, 20_000),
    "pzobo: directions": (lambda n: bilevel(jaxcso.pzobo, directions=n), 10, 50),
    "pzobo: directions, chunk_size=10": (lambda n: bilevel(jaxcso.pzobo, directions=n, chunk_size=10), 20, 30),
    "pzobo: inner steps": (lambda n: bilevel(jaxcso.pzobo, inner_steps=n), 100, 200),
    "pzobo: parameters": (lambda n: bilevel(jaxcso.pzobo, size=n), 10_000, 100),
    "aid: inner steps": (lambda n: bilevel(AID_CG, inner_steps=n), 100, 200),
    "aid: parameters": (lambda n: bilevel(AID_CG, size=n), 10_000, 100),
    "itd: inner steps": (lambda n: bilevel(jaxcso.itd, inner_steps=n), 100, 50),
    "itd, checkpointed: inner steps": (lambda n: bilevel(jaxcso.itd, inner_steps=n, checkpoint=True), 100, 50),
}


def growth(rounds: int) -> list[Row]:
    rows = []
    for name, (build, size, steps) in GROWING.items():
        cases = [build(size), build(10 * size)]
        runs = [functools.partial(jaxcso.run, estimator, SGD, x0, key=KEY, steps=steps) for estimator, x0 in cases]
        times = paired(runs, 1 + rounds)[1:]
        small, large = (
            jax.jit(estimator.estimate)
            .lower(KEY, x0, estimator.init(x0))
            .compile()
            .memory_analysis()
            .temp_size_in_bytes  # type: ignore[union-attr]
            for estimator, x0 in cases
        )
        row = {"ten times the": name, "from": f"{size:,}", "time": spread(times[:, 1] / times[:, 0])}
        rows.append(row | {"a step's temporary memory": f"{large / small:.3g}x"})
    return rows


def long_runs(rounds: int) -> list[Row]:
    estimator, x0 = nested(inner_samples=2)
    rows = []
    for steps in (10**6, 10**7):
        run = functools.partial(jaxcso.run, estimator, SGD, x0, key=KEY, steps=steps, output="average")
        recorded = len(run().history["step"])
        peaks = ", ".join(peak_megabytes(run) for _ in range(2))
        rows.append({"steps": f"{steps:,}", "history rows": recorded, "peak MB, in two calls": peaks})
    return rows


def with_leaves(method: Callable[..., jaxcso.Estimator], leaves: int, **options: Any) -> Callable[[], Any]:
    """A run that tunes one ridge penalty, for a y of so many leaves."""
    targets = list(np.random.default_rng(0).standard_normal((2, leaves, 8), np.float32).swapaxes(0, 1))

    def loss(y: list[jax.Array], level: int) -> Any:
        return sum(jnp.sum((leaf - target[level]) ** 2) for leaf, target in zip(y, targets, strict=True)) / 2

    problem = jaxcso.BilevelProblem(
        inner_loss=lambda x, y, _: loss(y, 0) + jnp.exp(x) * optax.tree.norm(y, squared=True) / 2,
        outer_loss=lambda x, y, _: loss(y, 1),
        inner_init=lambda x: [jnp.zeros(8)] * leaves,
    )
    estimator = method(problem, jaxcso.InnerLoop(optax.sgd(0.3), 20), **options)
    return lambda: jaxcso.run(estimator, optax.sgd(1 / leaves / 100), 0.0, key=KEY, steps=10)


def many_leaves(rounds: int) -> list[Row]:
    return [{"first call": "aid, 1,000 leaves", "seconds": f"{cold(with_leaves(AID_CG, 1000))[0]:.0f}"}]


def first_calls(rounds: int) -> list[Row]:
    """Each time is that of a first call, on fresh objects and with JAX's caches cleared."""

    def with_data(data: np.ndarray) -> Callable[[], Any]:
        problem = jaxcso.CSOProblem(
            sample_outer=lambda key: jnp.asarray(data)[jax.random.randint(key, (), 0, len(data))],
            sample_inner=lambda key, xi: xi + jax.random.normal(key, xi.shape),
            inner=lambda x, xi, eta: eta @ x,
            outer=lambda x, xi, mean: (mean - xi[0]) ** 2,
        )
        return lambda: jaxcso.run(jaxcso.bsgd(problem, inner_samples=20), SGD, jnp.zeros(100), key=KEY, steps=10)

    tables = [np.random.default_rng(0).random((rows, 100), np.float32) for rows in (10**6, 100)]
    comparisons: dict[str, Callable[[], list[Callable[[], Any]]]] = {
        "logistic: jaxcso, over the hand-written scan": lambda: [each.train for each in logistic.pair(10)],
        "sine MAML: jaxcso, over the hand-written scan": lambda: [each.train for each in sine.pair(10)],
        "100 leaves: aid, over itd": lambda: [with_leaves(AID_CG, 100), with_leaves(jaxcso.itd, 100)],
        "400 MB of closed-over data, over 40 kB": lambda: [with_data(table) for table in tables],
    }
    rows = []
    for name, build in comparisons.items():
        times = np.array([[cold(train)[0] for train in build()] for _ in range(rounds)])
        medians = " and ".join(f"{value:.2f}" for value in np.median(times, axis=0))
        rows.append({"first call": name, "seconds": medians, "ratio": spread(times[:, 0] / times[:, 1])})
    return rows


def targets(rounds: int) -> list[Row]:
    """Each side draws its own samples, and doubles its steps until it is at the target."""
    least = invariant_logistic.least_objective()
    goals: dict[str, tuple[Any, Callable[[Any], bool], int]] = {
        "logistic, gap 0.001": (
            logistic.pair,
            lambda x: invariant_logistic.objective(np.asarray(x, float)) - least < 1e-3,
            5000,
        ),
        "sine MAML, loss 0.5": (
            sine.pair,
            lambda x: sine_maml.meta_loss(x, sine_maml.TASK_SEEDS["test"]) < 0.5,
            50_000,
        ),
    }
    rows = []
    for (name, (pair, reached, fewest)), side in itertools.product(goals.items(), (0, 1)):
        for steps in (fewest * 2**doubling for doubling in range(6)):
            contender = pair(steps)[side]
            if arrived := reached(contender.train()):
                break
        taken = f"{np.median(paired([contender.train], min(rounds, 3))):.3g}" if arrived else "not reached"
        rows.append(
            {"target": name, "contender": contender.name, "steps": f"{steps:,}", "seconds, without compiling": taken}
        )
    return rows


PARTS = {
    "growth": growth,
    "long-runs": long_runs,
    "first-calls": first_calls,
    "many-leaves": many_leaves,
    "targets": targets,
}
