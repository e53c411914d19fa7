"""Choose when to take 15 blood samples, so that they tell the most about a drug's kinetics.

The model of Goda, Hironaka, Kitade and Foster (2022). Each method maximises the expected information gain from the
times 1, ..., 15 hours, and is scored by a lower and an upper bound on the gain, on draws that no run has seen.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy.stats import norm
from matplotlib.figure import Figure

import jaxcso
from experiments import harness

PRIOR_MEAN, PRIOR_VARIANCE = np.log([1.0, 0.1, 20.0]).astype(np.float32), 0.05  # of log(ka, ke, V)
START, LAST_HOUR = np.arange(1.0, 16.0, dtype=np.float32), 24.0
FIT_STEPS = 4
WIDENING = 1.2  # of the Laplace fit, whose tails would otherwise be lighter than the posterior's
STEPS, FEWEST_POINTS = 400, 4  # batches are sized to about so many steps, with at least so many outer points
RATES = (0.1, 0.3, 1.0)  # of Adam, in hours
SIZES = {"prior": (16, 128), "laplace": (2, 8)}  # m, for each source of the inner draws
LARGEST_SIZE = 256
LABELS = {
    "prior": "prior",
    "prior-stratified": "prior, stratified",
    "laplace": "Laplace",
    "laplace-stratified": "Laplace, stratified",
    "prior-minimize": "prior, by minimize",
    "laplace-minimize": "Laplace, by minimize",
}
SCORE_SEEDS = {"validation": 2**30, "test": 2**30 + 1, "final": 2**30 + 2}
FINAL_SETS = 10
SCORE_INNER_SAMPLES = 16


@dataclasses.dataclass(frozen=True)
class Settings(harness.Settings):
    methods: tuple[str, ...] = harness.option(tuple(LABELS), "sources of the draws", quick=("laplace-stratified",))
    budgets: tuple[int, ...] = harness.option((10**4, 10**5), "draws in a run", quick=(10**4,), swept=True)
    seeds: int = harness.option(5, "runs of each configuration", quick=2)
    scored_points: int = harness.option(10_000, "outer points in each bound", quick=5000)

    def __post_init__(self) -> None:
        if min(self.budgets) < 3000:
            raise ValueError("--budgets must pay for several steps of the largest m; pass 3000 or more")


def concentration(times: jax.Array, theta: jax.Array) -> jax.Array:
    ka, ke, volume = jnp.exp(theta)
    return 400 * ka * (jnp.exp(-ke * times) - jnp.exp(-ka * times)) / (volume * (ka - ke))


def deviation(mean: jax.Array) -> jax.Array:
    return jnp.sqrt(0.1 + 0.01 * mean**2)


def log_likelihood(times: jax.Array, theta: jax.Array, outcome: jax.Array) -> jax.Array:
    mean = concentration(times, theta)
    return norm.logpdf(outcome, mean, deviation(mean)).sum()


def log_prior(theta: jax.Array) -> jax.Array:
    return norm.logpdf(theta, PRIOR_MEAN, PRIOR_VARIANCE**0.5).sum()


def sample_prior(key: jax.Array) -> jax.Array:
    return PRIOR_MEAN + PRIOR_VARIANCE**0.5 * jax.random.normal(key, (3,))


def sample_outcome(key: jax.Array, times: jax.Array, theta: jax.Array) -> jax.Array:
    mean = concentration(times, theta)
    return mean + deviation(mean) * jax.random.normal(key, times.shape)


def cholesky(matrix: jax.Array) -> jax.Array:
    """Written out, since a LAPACK call for each 3 by 3 matrix would take most of the time."""
    columns: list[jax.Array] = []
    for j in range(3):
        rest = matrix[j] - sum(column[j] * column for column in columns)
        columns.append(jnp.where(np.arange(3) >= j, rest / jnp.sqrt(rest[j]), 0))
    return jnp.stack(columns, axis=1)


def laplace_fit(times: jax.Array, outcome: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A normal law near the posterior, by Gauss-Newton from the prior's mean: its mean, and a root of its precision."""

    def improve(step: jax.Array, fit: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        theta = fit[0]
        mean, slopes = concentration(times, theta), jax.jacfwd(concentration, 1)(times, theta).T
        weights = deviation(jnp.where(step < 2, outcome, mean)) ** -2  # at first the outcome is the better guess
        factor = cholesky((slopes[:, None] * slopes * weights).sum(axis=-1) + np.eye(3) / PRIOR_VARIANCE)
        gradient = (slopes * weights * (outcome - mean)).sum(axis=-1) - (theta - PRIOR_MEAN) / PRIOR_VARIANCE
        return theta + solve_upper(factor.T, solve_upper(factor[::-1, ::-1], gradient[::-1])[::-1]), factor

    mode, factor = jax.lax.fori_loop(0, FIT_STEPS, improve, (jnp.asarray(PRIOR_MEAN), jnp.eye(3, dtype=jnp.float32)))
    return mode, factor / WIDENING


def solve_upper(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    third = vector[2] / matrix[2, 2]
    second = (vector[1] - matrix[1, 2] * third) / matrix[1, 1]
    return jnp.stack([(vector[0] - matrix[0, 1] * second - matrix[0, 2] * third) / matrix[0, 0], second, third])


def laplace_proposal(key: jax.Array, times: jax.Array, theta: jax.Array, outcome: jax.Array) -> tuple[Any, Any]:
    """It ignores the generating theta, as the contrastive bound requires."""
    (mode, factor), noise = laplace_fit(times, outcome), jax.random.normal(key, (3,))
    return mode + solve_upper(factor.T, noise), norm.logpdf(noise).sum() + jnp.log(jnp.diag(factor)).sum()


def laplace_log_density(times: jax.Array, theta: jax.Array, outcome: jax.Array) -> jax.Array:
    mode, factor = laplace_fit(times, outcome)
    return norm.logpdf((theta - mode) @ factor).sum() + jnp.log(jnp.diag(factor)).sum()


def build_problem(source: str, contrastive: bool = False) -> jaxcso.CSOProblem:
    options: dict[str, Any] = {
        "log_prior": log_prior,
        "proposal": laplace_proposal,
        "log_proposal": laplace_log_density,
    }
    return jaxcso.problems.information_gain(
        log_likelihood,
        sample_prior,
        sample_outcome,
        contrastive=contrastive,
        **(options if source == "laplace" else {}),
    )


@functools.partial(jax.jit, static_argnames=("points", "lower"))
def bound(times: jax.Array, seed: int, *, points: int, lower: bool) -> jax.Array:
    """An estimate of a bound on the gain, from independent draws."""
    problem = build_problem("laplace", contrastive=lower)
    return -jaxcso.saa(problem, jax.random.key(seed), inner_samples=SCORE_INNER_SAMPLES, outer_samples=points)(times)


def score(output: dict[str, Any]) -> harness.Run:
    times, points = output["times"], int(output["scored_points"])
    return {
        "times": np.sort(times),
        "lower": bound(times, SCORE_SEEDS["test"], points=points, lower=True),
        "validation": bound(times, SCORE_SEEDS["validation"], points=points, lower=True),
    }


@harness.vectorised("rate", score=score, lanes=1)
def trial(settings: Settings, seed: jax.Array, *, method: str, m: int, budget: int, rate: jax.Array) -> dict[str, Any]:
    source, _, stratified = method.partition("-")
    points = max(FEWEST_POINTS, budget // (STEPS * (m + 1)))
    steps = budget // (points * (m + 1))
    estimator = jaxcso.jackknife(
        build_problem(source), inner_samples=m, outer_samples=points, stratified=bool(stratified)
    )
    optimizer = optax.chain(
        optax.adam(optax.cosine_decay_schedule(1.0, steps)),
        optax.scale(rate),
        jaxcso.project(lambda times: jnp.clip(times, 0, LAST_HOUR)),
    )
    result = jaxcso.run(estimator, optimizer, jnp.asarray(START), key=jax.random.key(seed), steps=steps)
    return {"times": result.params, "scored_points": settings.scored_points}


@functools.cache
def shared_problem(source: str) -> jaxcso.CSOProblem:
    """It keeps the programs that `minimize` compiles."""
    return build_problem(source)


def untuned(settings: Settings, seed: int, *, method: str, budget: int) -> harness.Run:
    problem, key = shared_problem(method.partition("-")[0]), jax.random.key(seed)
    with harness.Stopwatch() as watch:
        result = jaxcso.minimize(problem, START, key=key, budget=budget, bounds=(0, LAST_HOUR), throw=False)
    run = score({"times": result.params, "scored_points": settings.scored_points})
    run |= {"bounded_times": np.isfinite(result.error).sum(), "gain": -result.value, "gain_error": result.value_error}
    return run | {"wall_seconds": watch.wall_seconds, "cpu_seconds": watch.cpu_seconds}


def both_bounds(settings: Settings, times: np.ndarray) -> dict[str, str]:
    """On draws that chose nothing, with the standard error from several sets of them."""
    row = {}
    for name, lower in (("lower bound", True), ("upper bound", False)):
        seeds = SCORE_SEEDS["final"] + np.arange(FINAL_SETS)
        values = np.array([bound(times, int(seed), points=settings.scored_points, lower=lower) for seed in seeds])
        row[name] = f"{values.mean():.3f} ± {values.std(ddof=1) / np.sqrt(FINAL_SETS):.3f}"
    return row | {"hours": " ".join(f"{time:.1f}" for time in times)}


def figure(results: list[harness.Result], settings: Settings, times: np.ndarray) -> Figure:
    figure, (row,) = harness.panels(1, 3)
    seconds, seconds_label = harness.time_axis()
    for panel, label in zip(row, ["draws", seconds_label], strict=False):
        panel.set(xscale="log", xlabel=label, ylabel="lower bound on the gain, in nats")
    for index, method in enumerate(settings.methods):
        own = harness.select(results, method=method)
        gains, style = harness.across(own, "lower"), {"color": harness.colour(index), "label": LABELS[method]}
        harness.draw_band(row[0], sorted(settings.budgets), gains, marker="o", **style)
        harness.draw_band(row[1], harness.across(own, seconds), gains, marker="o", **style)
    hours, prior_mean = jnp.linspace(0, LAST_HOUR, 200), jnp.asarray(PRIOR_MEAN)
    row[2].plot(hours, concentration(hours, prior_mean), color="grey")
    row[2].plot(times, concentration(jnp.asarray(times), prior_mean), "k|", markersize=18)
    row[2].set(xlabel="hours; marks are the best design's times", ylabel="concentration at the prior's mean")
    harness.legend(figure, row[0])
    return figure


def main(argv: list[str]) -> None:
    study = harness.Study("pharmacokinetic-design", Settings, argv, description=__doc__)
    settings = study.settings

    def candidates(cell: harness.Cell) -> list[harness.Cell]:
        sizes = SIZES[cell["method"].partition("-")[0]]
        return harness.grid(m=sizes[:1] if study.quick else sizes, rate=RATES)

    every = harness.grid(method=settings.methods, budget=sorted(settings.budgets))
    cells = [cell for cell in every if not cell["method"].endswith("minimize")]
    # The jackknife halves its m, and the smallest budget must pay for a step.
    widen = {"rate": harness.Axis(), "m": harness.Axis(least=2, most=LARGEST_SIZE, safer=None)}
    results = study.sweep(trial, study.tune(trial, cells, candidates, score="validation", maximise=True, widen=widen))
    results += study.sweep(untuned, [cell for cell in every if cell not in cells])
    rows = [
        {"inner draws from": LABELS[result.cell["method"]], "draws": f"{result.cell['budget']:,}"}
        | {"m": result.cell.get("m", ""), "rate": result.cell.get("rate", "")}
        | {"nats": result.summary("lower", ".3f")}
        | {"seconds": result.mean(harness.time_axis()[0])}
        for result in results
    ]
    study.table("Lower bound on the gain, over seeds", rows)
    best = max((run for result in results for run in result.runs), key=lambda run: run["validation"] or -np.inf)
    designs = {"start": START, "best on the validation draws": np.array(best["times"], np.float32)}
    study.table("Designs", [{"design": name} | both_bounds(settings, times) for name, times in designs.items()])
    study.plot(figure(results, settings, designs["best on the validation draws"]))
    study.finish()
