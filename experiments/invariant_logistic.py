"""Logistic regression on the mean of noisy copies of each example: BSGD against the sample average approximation.

Table 4 of Hu, Zhang, Chen and He (NeurIPS 2020, appendix D.1). The paper states no label model; here the label is the
sign of a linear score, with a ridge, so that the objective is known by quadrature.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.optimize
from matplotlib.figure import Figure

import jaxcso
from experiments import harness

DIMENSION = 10
RIDGE = 0.1
DIRECTION = np.ones(DIMENSION) / np.sqrt(DIMENSION)  # of the score that gives the labels
LABELS = {"bsgd": "BSGD", "jackknife": "jackknife", "saa": "SAA"}
PUBLISHED_SAA_SIZES = {1.0: 100, 10.0: 464, 100.0: 1000}
SCALES = (0.3, 1.0, 3.0, 10.0, 30.0)  # c, in the step c/sqrt(T)
LBFGS_STEPS = 100
TOLERANCE = 1e-4


@dataclasses.dataclass(frozen=True)
class Settings(harness.Settings):
    methods: tuple[str, ...] = harness.option(tuple(LABELS), "methods", quick=("bsgd", "saa"))
    variances: tuple[float, ...] = harness.option(
        (1.0, 10.0, 100.0), "of the noise", quick=(10.0,), swept=True, or_zero=True
    )
    inner_samples: tuple[int, ...] = harness.option((1, 5, 10, 20, 50, 100), "sizes m", quick=(1, 20), swept=True)
    budgets: tuple[int, ...] = harness.option((10**5, 5 * 10**5, 10**6), "draws", quick=(10**4, 10**5), swept=True)
    seeds: int = harness.option(10, "runs of each configuration", quick=5)

    def __post_init__(self) -> None:
        if min(self.budgets) <= (largest := max(*self.inner_samples, *PUBLISHED_SAA_SIZES.values())):
            raise ValueError(f"--budgets must pay for one outer point with {largest} inner draws; pass more than that")


def build_problem(variance: Any) -> jaxcso.CSOProblem:
    def sample_outer(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        features = jax.random.normal(key, (DIMENSION,))
        return features, jnp.sign(features @ DIRECTION)

    return jaxcso.CSOProblem(
        sample_outer=sample_outer,
        sample_inner=lambda key, xi: xi[0] + jnp.sqrt(variance) * jax.random.normal(key, (DIMENSION,)),
        inner=lambda x, xi, eta: eta @ x,
        outer=lambda x, xi, score: jax.nn.softplus(-xi[1] * score) + RIDGE * x @ x / 2,
    )


def objective(x: np.ndarray) -> float:
    """F(x). The margin is u |z1| + r z2, with u the part of x along the true direction and r the rest."""
    along = x @ DIRECTION
    across = np.linalg.norm(x - along * DIRECTION)
    (z1, w1), (z2, w2) = quadrature()
    return float(w1 @ np.logaddexp(0, -(along * z1[:, None] + across * z2)) @ w2 + RIDGE * x @ x / 2)


@functools.cache
def quadrature() -> tuple[tuple[np.ndarray, np.ndarray], ...]:
    """Nodes and weights for a half-normal and for a normal variable."""
    nodes, weights = np.polynomial.legendre.leggauss(100)
    half, whole = 4 * (nodes + 1), 8 * nodes
    return tuple((z, 8 * weights * np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi)) for z in (half, whole))


@functools.cache
def least_objective() -> float:
    return scipy.optimize.minimize_scalar(lambda along: objective(along * DIRECTION), (0, 5)).fun


def score(output: dict[str, Any]) -> harness.Run:
    return {"gap": objective(output["x"].astype(float)) - least_objective()}


@harness.vectorised("variance", "scale", score=score, lanes=15)
def trial(
    settings: Settings, seed: jax.Array, *, method: str, m: int, budget: int, variance: jax.Array, scale: Any = None
) -> dict[str, jax.Array]:
    key, x0, count = jax.random.key(seed), jnp.zeros(DIMENSION), budget // (m + 1)
    if method == "saa":
        return {"x": minimise(sample_average(variance, key, m, count), x0)}
    estimator = getattr(jaxcso, method)(build_problem(variance), inner_samples=m)
    result = jaxcso.run(estimator, optax.sgd(scale / np.sqrt(count)), x0, key=key, steps=count, output="average")
    return {"x": result.params}


def sample_average(variance: Any, key: jax.Array, m: int, count: int) -> Callable[[jax.Array], jax.Array]:
    """The objective of ``jaxcso.saa``, made quicker by pooling each point's draws once, as a linear g allows."""
    # Drawn flat, which XLA vectorises best. Row 0 holds the features, and the other m their noise.
    draws = jax.random.normal(key, ((m + 1) * count * DIMENSION,)).reshape(m + 1, count, DIMENSION)
    labels, means = jnp.sign(draws[0] @ DIRECTION), draws[0] + jnp.sqrt(variance) * draws[1:].mean(axis=0)
    return lambda x: jax.nn.softplus(-labels * (means @ x)).mean() + RIDGE * x @ x / 2


def minimise(function: Callable[[jax.Array], jax.Array], x0: jax.Array) -> jax.Array:
    """L-BFGS, until the gradient is far below the sampling error; NaN if it never is.

    The problem is well conditioned, and a line search would only multiply the time to compile.
    """
    solver = optax.lbfgs(linesearch=None)

    def step(loop: tuple[Any, ...]) -> tuple[Any, ...]:
        count, _, x, state = loop
        gradient = jax.grad(function)(x)
        updates, state = solver.update(gradient, state, x)
        return count + 1, jnp.linalg.norm(gradient), x + updates, state

    def unfinished(loop: tuple[Any, ...]) -> jax.Array:
        return (loop[0] < LBFGS_STEPS) & (loop[1] > TOLERANCE)

    _, norm, x, _ = jax.lax.while_loop(unfinished, step, (0, jnp.inf, x0, solver.init(x0)))
    return jnp.where(norm <= TOLERANCE, x, jnp.nan)


def sizes(settings: Settings, method: str, variance: float) -> list[int]:
    if method == "saa":  # its best m is larger, so the smaller half is not worth compiling
        largest = sorted(settings.inner_samples)[len(settings.inner_samples) // 2 :]
        return sorted({*largest, PUBLISHED_SAA_SIZES.get(variance, largest[-1])})
    return [m for m in settings.inner_samples if method != "jackknife" or m % 2 == 0]


def candidates(cell: harness.Cell) -> list[harness.Cell]:
    return [{}] if cell["method"] == "saa" else harness.grid(scale=SCALES)


def figure(results: list[harness.Result], settings: Settings) -> Figure:
    """For each noise: the gap against m at the largest budget, then at each budget's best m against draws and time."""
    figure, axes = harness.panels(len(settings.variances), 3)
    budgets, (seconds, seconds_label) = sorted(settings.budgets), harness.time_axis()
    for row, variance in zip(axes, settings.variances, strict=True):
        labels = [f"m, at {budgets[-1]:,} draws", "draws, at the best m", seconds_label]
        for panel, label in zip(row, labels, strict=True):
            panel.set(
                xscale="log", yscale="log", xlabel=label, ylabel="F(x) - F*", title=f"noise variance {variance:g}"
            )
        for index, method in enumerate(LABELS):
            if not (own := harness.select(results, method=method, variance=variance)):
                continue
            style = {"color": harness.colour(index), "marker": "o", "label": LABELS[method]}
            last = harness.select(own, budget=budgets[-1])
            best = [harness.best(harness.select(own, budget=budget), "gap") for budget in budgets]
            harness.draw_band(row[0], [result.cell["m"] for result in last], harness.across(last, "gap"), **style)
            harness.draw_band(row[1], budgets, harness.across(best, "gap"), **style)
            harness.draw_band(row[2], harness.across(best, seconds), harness.across(best, "gap"), **style)
    harness.legend(figure, axes[0, 0])
    return figure


def main(argv: list[str]) -> None:
    study = harness.Study("invariant-logistic", Settings, argv, description=__doc__)
    settings = study.settings
    lines: list[harness.Cell] = [
        {"variance": variance, "method": method, "m": m}
        for variance in settings.variances
        for method in settings.methods
        for m in sizes(settings, method, variance)
    ]
    cells = [line | {"budget": budget} for line in lines for budget in settings.budgets]
    cells = study.tune(trial, cells, candidates, score="gap", widen={"scale": harness.Axis()})
    results = study.sweep(trial, cells)
    for variance in settings.variances:
        rows = [
            {"method": LABELS[line["method"]], "m": line["m"]}
            | {f"{r.cell['budget']:,} draws": r.summary("gap", ".2e") for r in harness.select(results, **line)}
            for line in lines
            if line["variance"] == variance
        ]
        study.table(f"F(x) - F* over seeds, at noise variance {variance:g}", rows)
    study.plot(figure(results, settings))
    study.finish(least_objective=least_objective())
