"""How often the errors of `minimize` cover the truth, on problems with exact answers.

No setting is passed. Each problem is solved as stated, and with each entry of x in other units. A sampled problem's
seeds change its key. A deterministic one's change its start.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import jaxcso
from experiments import harness
from experiments.exact_problems import DETERMINISTIC, SAMPLED, Known

PROBLEMS = SAMPLED | DETERMINISTIC
UNITS = np.array([1e-3, 1e3, 30.0, 1.0, 1e-2, 1e4])
QUANTITIES = ("params", "value")


@dataclasses.dataclass(frozen=True)
class Settings(harness.Settings):
    problems: tuple[str, ...] = harness.option(tuple(PROBLEMS), "problems", quick=("utility", "lasso"), swept=True)
    units: tuple[str, ...] = harness.option(("stated", "other"), "units of x", quick=("other",), swept=True)
    seeds: int = harness.option(100, "runs of each problem", quick=5)


@functools.cache
def build(problem: str, units: str) -> tuple[Known, np.ndarray, Any]:
    known = PROBLEMS[problem]()
    scales = UNITS[: len(known.start)] if units == "other" else np.ones(len(known.start))
    return known, scales, known.build(lambda x: x / scales)  # it keeps its compiled programs from seed to seed


def trial(settings: Settings, seed: int, *, problem: str, units: str) -> harness.Run:
    (known, scales, built), key = build(problem, units), jax.random.key(seed)
    start, bounds = np.array(known.start), tuple(bound * scales for bound in known.bounds)
    if problem in DETERMINISTIC:
        start = np.clip(start + np.random.default_rng(seed).uniform(-1, 1, start.size), *known.bounds)
    result = jaxcso.minimize(built, jnp.asarray(start * scales), key=key, bounds=bounds, throw=False)
    x = np.asarray(result.params, float) / scales
    run = {"params_miss": np.abs(x - known.answer), "params_error": np.asarray(result.error) / scales}
    run |= {"value_miss": abs(result.value - known.objective(x)), "value_error": result.value_error}
    return run | {"gap": known.objective(x) - known.objective(np.array(known.answer))}


def row(result: harness.Result) -> dict[str, Any]:
    """A failure or an infinite error counts as a miss. Of the entries of x, the one covered least is shown."""
    entries = dict(result.cell)
    for name in QUANTITIES:
        misses, errors = result.curves(f"{name}_miss"), result.curves(f"{name}_error")
        entries[name] = f"{((misses <= errors) & np.isfinite(errors)).mean(axis=0).min():.0%}"
        if result.cell["problem"] in SAMPLED:
            entries[name] += f", {np.nanmedian(errors / np.maximum(misses, 1e-30)):.1f} times"
        else:
            entries[name] += f", ± {np.nanmedian(errors):.0e}"
    return entries


def figure(results: list[harness.Result]) -> Figure:
    figure, (panels,) = harness.panels(1, 2)
    for panel, name in zip(panels, QUANTITIES, strict=True):
        panel.set(xlabel=f"miss of {name}, over its error", ylabel="share of seeds below", xlim=(0, 1.5))
        panel.plot([1, 1, 0], [0, 0.95, 0.95], color="grey", linewidth=0.8)
        for index, problem in enumerate(dict.fromkeys(result.cell["problem"] for result in results)):
            own = harness.select(results, problem=problem)
            ratios = np.sort([each.curves(f"{name}_miss") / each.curves(f"{name}_error") for each in own], axis=None)
            panel.plot(ratios, np.linspace(0, 1, ratios.size), color=harness.colour(index), label=problem)
    harness.legend(figure, panels[0])
    return figure


def main(argv: list[str]) -> None:
    study = harness.Study("coverage", Settings, argv, description=__doc__)
    results = study.sweep(trial, harness.grid(problem=study.settings.problems, units=study.settings.units))
    study.table("Share of seeds covered, and the median error or its ratio to the miss", list(map(row, results)))
    study.plot(figure([result for result in results if result.cell["problem"] in SAMPLED] or results))
    study.finish()
