"""The estimator that `diagnose` recommends, against the best one that a grid search finds, at equal draws.

Each diagnosis is made where a short pilot run of BSGD ends. Every estimator then runs averaged SGD from the start, and
is scored at its best step size by its exact gap F(x) - F*, averaged over the seeds. The smallest step size does not
forget the start, and what is left of the start can cancel a bias by luck; it counts only in the table's last column.
"""

import dataclasses
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

import jaxcso
from experiments import exact_problems, harness
from experiments.exact_problems import STRENGTHS, normal

METHODS = ("bsgd", "jackknife", "mlmc")
GRID = (
    harness.grid(method=["bsgd"], inner_samples=[32, 64, 128, 256])
    + harness.grid(method=["jackknife"], inner_samples=[2, 4, 8, 16, 32, 64])
    + [{"method": "mlmc", "inner_samples": m, "levels": levels, "decay": 1.5} for m, levels in [(4, 4), (16, 3)]]
)
RATES = np.array([0.003, 0.01, 0.03, 0.1], np.float32)
CONVERGING = slice(1, None)  # the rates that forget the start
STEPS = 2000  # about; the grid's batches are sized to it, as the recommended ones are
PILOT_SHARE = 0.1


@dataclasses.dataclass(frozen=True)
class Task:
    problem: jaxcso.CSOProblem
    start: Any
    gap: Callable[[Any], Any]


def with_gap(known: exact_problems.Known, gap: Callable[[Any, Any], Any]) -> Task:
    """`gap(x, answer)` is in a form that loses no digits near the answer."""
    return Task(known.build(lambda x: x), jnp.zeros(5), lambda x: gap(x, known.answer))


def utility() -> Task:
    """Exponential utility, which is smooth: F = exp(|x|^2/2 - mu'x)."""
    return with_gap(
        exact_problems.utility(), lambda x, mu: np.exp(-mu @ mu / 2) * jnp.expm1(jnp.sum((x - mu) ** 2) / 2)
    )


def instruments() -> Task:
    """Linear regression with instruments of unequal strength, which is quadratic: F - F* = |G (x - x*)|^2."""
    return with_gap(exact_problems.instruments(), lambda x, truth: jnp.sum((STRENGTHS * (x - truth)) ** 2))


def log_mean_exp() -> Task:
    """E log E exp(x'eta) - c'x, with lognormal terms inside: F = |x|^2/2 - c'x."""
    return with_gap(exact_problems.log_mean_exp(), lambda x, target: jnp.sum((x - target) ** 2) / 2)


def cvar() -> Task:
    """Nested CVaR with a ridge, which has a kink. At the best threshold, F = |w|^2/2 - mu'w + c |w|."""
    mu, level, gaussian = np.linspace(0.5, 1.5, 5), 0.8, statistics.NormalDist()
    c = gaussian.pdf(gaussian.inv_cdf(level)) / (1 - level)
    least = -((np.linalg.norm(mu) - c) ** 2) / 2
    problem = jaxcso.problems.nested_cvar(
        lambda w, market, returns: w @ w / 2 - w @ returns,
        lambda key: mu + normal(key),
        lambda key, market: market + 2 * normal(key),
        level=level,
    )
    start = (jnp.full(5, 0.2), jnp.zeros(()))
    return Task(problem, start, lambda x: x[0] @ x[0] / 2 - mu @ x[0] + c * jnp.linalg.norm(x[0]) - least)


TASKS = {"utility": utility, "instruments": instruments, "log-mean-exp": log_mean_exp, "cvar": cvar}


@dataclasses.dataclass(frozen=True)
class Settings(harness.Settings):
    problems: tuple[str, ...] = harness.option(tuple(TASKS), "problems", quick=("utility",), swept=True)
    budget: int = harness.option(10**6, "draws in a run")
    diagnoses: int = harness.option(3, "independent diagnoses of each problem", quick=1, swept=True)
    seeds: int = harness.option(20, "runs of each estimator", quick=3)
    first_seed: int = harness.option(
        100, "the first seed; the step sizes that count were chosen on seeds 0 to 19", or_zero=True
    )

    def __post_init__(self) -> None:
        if self.budget < 10**5:
            raise ValueError("--budget must pay for the grid's largest batches; pass 1e5 or more")


def descend(estimator: jaxcso.Estimator, start: Any, rate: Any, key: jax.Array, budget: float) -> jaxcso.Result:
    # Weights that grow like t forget the start much sooner than equal ones.
    return jaxcso.run(
        estimator, optax.sgd(rate), start, key=key, budget=budget, output="average", weights=lambda t: t + 1.0
    )


def diagnosis(settings: Settings, seed: int, *, problem: str) -> harness.Run:
    task = TASKS[problem]()
    pilot_key, key = jax.random.split(jax.random.key(10**6 + settings.first_seed + seed))
    estimator = jaxcso.bsgd(task.problem, inner_samples=16, outer_samples=4)
    pilot = descend(estimator, task.start, 0.01, pilot_key, PILOT_SHARE * settings.budget)
    chosen = jaxcso.diagnose(task.problem, pilot.params, key=key).recommend(settings.budget).estimator
    numbers = {name: value for name, value in chosen.settings.items() if name not in ("randomized", "stratified")}
    return {"method": METHODS.index(str(chosen.name)), **numbers}


@harness.vectorised(lanes=1)
def trial(settings: Settings, seed: jax.Array, *, problem: str, method: str, **options: Any) -> dict[str, Any]:
    task = TASKS[problem]()
    estimator = getattr(jaxcso, method)(task.problem, **options)

    def gap(rate: Any) -> jax.Array:
        result = descend(estimator, task.start, rate, jax.random.key(settings.first_seed + seed), settings.budget)
        return task.gap(result.params)

    return {"gaps": jax.vmap(gap)(RATES)}


def with_batch(cell: harness.Cell, budget: int) -> harness.Cell:
    levels = np.arange(cell.get("levels", 0) + 1)
    cost = 2.0 ** (-cell.get("decay", 0) * levels) @ (cell["inner_samples"] * 2**levels + 1)
    return cell | {"outer_samples": max(1, int(budget / (STEPS * cost)))}


def best_gaps(result: harness.Result, rates: slice = CONVERGING) -> np.ndarray:
    """Each seed's gap at the step size with the least mean."""
    gaps = np.nan_to_num(result.curves("gaps")[:, rates], nan=np.inf, posinf=np.inf)
    return gaps[:, gaps.mean(axis=0).argmin()]


def ratio(result: harness.Result, searched: list[harness.Result], rates: slice) -> str:
    return f"{best_gaps(result, rates).mean() / min(best_gaps(other, rates).mean() for other in searched):.2f}"


def label(result: harness.Result) -> str:
    levels = f", {result.cell['levels']} levels" if "levels" in result.cell else ""
    return f"{result.cell['method']}, m = {result.cell['inner_samples']}{levels}"


def summary(result: harness.Result) -> str:
    gaps = best_gaps(result)
    return f"{gaps.mean():.2e} ± {gaps.std() / np.sqrt(max(1, len(gaps) - 1)):.1e}"


def figure(searched: dict[str, list[harness.Result]], recommended: dict[str, list[harness.Result]]) -> Figure:
    figure, (row,) = harness.panels(1, len(searched))

    def points(results: list[harness.Result]) -> tuple[list[int], list[float]]:
        sizes = [result.cell["inner_samples"] * 2 ** result.cell.get("levels", 0) for result in results]
        return sizes, [best_gaps(result).mean() for result in results]

    for panel, (problem, results) in zip(row, searched.items(), strict=True):
        panel.set(xscale="log", yscale="log", title=problem, xlabel="m; for MLMC, at the top", ylabel="mean F(x) - F*")
        for index, method in enumerate(METHODS):
            panel.plot(*points(harness.select(results, method=method)), "o-", color=harness.colour(index), label=method)
        panel.plot(*points(recommended[problem]), "k*", markersize=16, markerfacecolor="none", label="recommended")
        panel.axhline(2 * min(points(results)[1]), color="grey", linestyle=":", label="twice the best")
    harness.legend(figure, row[0])
    return figure


def main(argv: list[str]) -> None:
    study = harness.Study("recommendation", Settings, argv, description=__doc__)
    settings, searched, recommended, rows = study.settings, {}, {}, []
    for problem in settings.problems:
        (diagnoses,) = study.sweep(diagnosis, [{"problem": problem}], seeds=settings.diagnoses)
        chosen = [
            {name: value for name, value in run.items() if name != "seed"} | {"method": METHODS[run["method"]]}
            for run in diagnoses.runs
        ]
        grid = [with_batch(cell, settings.budget) for cell in (GRID[1::6] + GRID[-1:] if study.quick else GRID)]
        searched[problem], recommended[problem] = (
            study.sweep(trial, [cell | {"problem": problem} for cell in cells]) for cells in (grid, chosen)
        )
        best = min(searched[problem], key=lambda result: best_gaps(result).mean())
        for result in recommended[problem]:
            rows.append(
                {
                    "problem": problem,
                    "recommended": label(result),
                    "its gap": summary(result),
                    "best of the grid": label(best),
                    "best gap": summary(best),
                    "ratio": ratio(result, searched[problem], CONVERGING),
                    "with the smallest step": ratio(result, searched[problem], slice(None)),
                }
            )
    study.table(f"Gap after {settings.budget:,} draws: mean ± standard error", rows)
    study.plot(figure(searched, recommended))
    study.finish()
