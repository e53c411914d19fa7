"""Stratified draws, the jackknife and MLMC against BSGD, at equal draws and at equal time.

Every method tunes its m and its step size on seeds of its own. BSGD is then also given the best of its m on the
reported seeds, so that luck in tuning cannot favour the others. `minimize` is given the budget alone.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

import jaxcso
from experiments import harness, invariant_logistic, recommendation, sine_maml

LABELS = {
    "bsgd": "BSGD",
    "jackknife": "jackknife",
    "mlmc": "MLMC",
    "stratified-bsgd": "stratified BSGD",
    "stratified-jackknife": "stratified jackknife",
    "minimize": "minimize, untuned",
}
CHALLENGER = "stratified-jackknife"
IN_LONG_RUNS = ("bsgd", CHALLENGER, "minimize")
# The middle of a method's three m, as a multiple of BSGD's. For MLMC it is the size of the top level.
SIZE_FACTORS = {"bsgd": 1, "jackknife": 1 / 4, "mlmc": 2, "stratified-bsgd": 1 / 4, "stratified-jackknife": 1 / 8}
MLMC_BASE = 8


@dataclasses.dataclass(frozen=True)
class Task:
    problem: jaxcso.CSOProblem
    start: Callable[[jax.Array], Any]
    score: Callable[[Any], harness.Run]  # "gap" is reported, and "validation" tunes
    middle_m: int  # of BSGD at a million draws
    rates: tuple[float, ...] = (0.01, 0.03, 0.1)
    steps: int = 2000  # about; every method's batches are sized to it
    is_network: bool = False
    overshoots: bool = False  # the bias does, so a run that stops short of its limit gains by luck
    stratified_factor: int = 1  # on m, where strata remove less of the bias


def with_exact_gap(problem: jaxcso.CSOProblem, start: Any, gap: Callable[[Any], Any], **settings: Any) -> Task:
    return Task(problem, lambda key: start, lambda x: dict.fromkeys(("gap", "validation"), float(gap(x))), **settings)


@functools.cache
def task(name: str) -> Task:
    if name == "sine-maml":  # F* is unknown, so the loss stands for the gap

        def losses(params: sine_maml.Params) -> harness.Run:
            test, validation = (sine_maml.meta_loss(params, sine_maml.TASK_SEEDS[of]) for of in ("test", "validation"))
            return {"gap": float(test), "validation": float(validation)}

        return Task(sine_maml.maml(), sine_maml.initial_params, losses, 16, (0.003, 0.01, 0.03), 10_000, True)
    if name == "logistic":
        return with_exact_gap(
            invariant_logistic.build_problem(10.0),
            np.zeros(invariant_logistic.DIMENSION, np.float32),
            lambda x: invariant_logistic.score({"x": x})["gap"],
            middle_m=128,
            rates=(0.03, 0.1, 0.3),
        )
    known = recommendation.TASKS[name]()
    if name == "log-mean-exp":
        return with_exact_gap(known.problem, known.start, known.gap, middle_m=128, overshoots=True, stratified_factor=2)
    return with_exact_gap(known.problem, known.start, known.gap, middle_m=64)


@dataclasses.dataclass(frozen=True)
class Settings(harness.Settings):
    problems: tuple[str, ...] = harness.option(
        ("utility", "log-mean-exp", "cvar", "logistic", "sine-maml"), "problems", quick=("utility",), swept=True
    )
    methods: tuple[str, ...] = harness.option(tuple(LABELS), "estimators", quick=("bsgd", CHALLENGER))
    budget: int = harness.option(10**6, "draws in a run", swept=True)
    in_depth: tuple[str, ...] = harness.option(
        ("utility", "log-mean-exp"),
        "problems that also get MLMC, and BSGD against the stratified jackknife at --long-budget and in its time",
        swept=True,
    )
    long_budget: int = harness.option(10**7, "draws in a long run", quick=10**6, swept=True)
    seeds: int = harness.option(16, "runs of each configuration; a network gets a quarter", quick=4)
    tuning_seeds: int = harness.option(3, "runs of each candidate; a network gets one", quick=1, swept=True)
    timed_runs: int = harness.option(5, "runs behind each time; 0 skips the equal-time table", quick=0, or_zero=True)

    def __post_init__(self) -> None:
        if min(self.budget, self.long_budget) < 10**5:
            raise ValueError("--budget and --long-budget must pay for many steps of the largest m; pass 1e5 or more")
        known = {*recommendation.TASKS, "logistic", "sine-maml"}
        if not known >= {*self.problems, *self.in_depth}:
            raise ValueError(f"--problems and --in-depth take names from {', '.join(sorted(known))}")


def sizes(cell: harness.Cell) -> list[int]:
    """BSGD's best grows like the cube root of the budget. On a network, whose runs are long, only BSGD tries three."""
    own, method = task(cell["problem"]), cell["method"]
    if own.is_network and method != "bsgd":
        return [own.middle_m]
    growth = 2 ** round(math.log2(cell["budget"] / 1e6) / 3) * (own.stratified_factor if "stratified" in method else 1)
    middle = max(int(own.middle_m * growth * SIZE_FACTORS[method]), 4 * MLMC_BASE if method == "mlmc" else 4)
    return [middle // 2, middle, 2 * middle]


def build_estimator(own: Task, method: str, m: int, budget: int) -> jaxcso.Estimator:
    options: dict[str, Any] = {"inner_samples": m, "stratified": method.startswith("stratified-")}
    if method == "mlmc":
        options |= {"inner_samples": MLMC_BASE, "levels": (m // MLMC_BASE).bit_length() - 1, "decay": 1.5}
    options = recommendation.with_batch(options, budget * recommendation.STEPS // own.steps)
    return getattr(jaxcso, method.removeprefix("stratified-"))(own.problem, **options)


def score(output: dict[str, Any]) -> harness.Run:
    ((problem, x),) = output.items()
    return task(problem).score(x)


@harness.vectorised("rate", score=score, lanes=1)
def trial(settings: Settings, seed: jax.Array, *, problem: str, method: str, m: int, budget: int, rate: Any) -> Any:
    with jax.ensure_compile_time_eval():
        own = task(problem)
    estimator, (start_key, key) = build_estimator(own, method, m, budget), jax.random.split(jax.random.key(seed))
    if own.is_network:
        assert estimator.mean_samples is not None
        optimizer = sine_maml.build_optimizer("cosine-adam", rate, int(budget // estimator.mean_samples(np.arange(1))))
        result = jaxcso.run(estimator, optimizer, own.start(start_key), key=key, budget=budget)
    else:
        result = recommendation.descend(estimator, own.start(start_key), rate, key, budget)
    return {problem: result.params}


def untuned(settings: Settings, seed: int, *, problem: str, method: str, budget: int) -> harness.Run:
    own, (start_key, key) = task(problem), jax.random.split(jax.random.key(seed))
    return own.score(jaxcso.minimize(own.problem, own.start(start_key), key=key, budget=budget, throw=False).params)


def tuned(study: harness.Study[Settings], cell: harness.Cell) -> harness.Result:
    """The method at its best settings for this problem and budget."""
    own, settings = task(cell["problem"]), study.settings
    if cell["method"] == "minimize":
        return study.sweep(untuned, [cell])[0]
    seeds, tuning_seeds = (-(-settings.seeds // 4), 1) if own.is_network else (settings.seeds, settings.tuning_seeds)
    # A small step leaves a little of the start. Only BSGD may cancel its bias with that.
    least_rate = own.rates[1] if own.overshoots and cell["method"] != "bsgd" else 0.0
    rates = [rate for rate in own.rates if rate >= least_rate]
    least_size = 2 * MLMC_BASE if cell["method"] == "mlmc" else 2 if "jackknife" in cell["method"] else 1
    widen = {"rate": harness.Axis(least=least_rate), "m": harness.Axis(least=least_size, safer=None)}
    tune = functools.partial(study.tune, trial, score="validation", seeds=tuning_seeds, widen=widen)
    cells = tune([cell], harness.grid(m=sizes(cell), rate=rates))
    if cell["method"] == "bsgd":
        cells = tune([cell | {"m": m} for m in sorted({*sizes(cell), cells[0]["m"]})], harness.grid(rate=rates))
    return harness.best(study.sweep(trial, cells, seeds=seeds), "gap")


def timed(settings: Settings, seed: int, **cell: Any) -> harness.Run:
    """The median time of a few more runs, made in a row."""
    runs = [harness.run_together(trial, settings, [seed], [cell])[0] for _ in range(settings.timed_runs)]
    return {"seconds": float(np.median([run[harness.time_axis()[0]] for run in runs]))}


def seconds(study: harness.Study[Settings], result: harness.Result) -> float:
    return study.sweep(timed, [result.cell], seeds=1)[0].mean("seconds")


def at_equal_time(study: harness.Study[Settings], bsgd: harness.Result, other: harness.Result) -> harness.Result:
    """The other method, tuned again for the draws that it can make in BSGD's time, rounded down to a tenth."""
    tenths = max(1, math.floor(10 * seconds(study, bsgd) / seconds(study, other)))
    same = {name: other.cell[name] for name in ("problem", "method")}
    return tuned(study, same | {"budget": tenths * other.cell["budget"] // 10})


def mean_and_error(result: harness.Result) -> tuple[float, float]:
    """Of the seeds that did not diverge."""
    gaps = np.ma.masked_invalid(result.final("gap")).compressed()
    if not gaps.size:
        return math.nan, math.nan
    return float(gaps.mean()), float(gaps.std() / np.sqrt(max(1, len(gaps) - 1)))


def row(result: harness.Result, baseline: harness.Result | None) -> dict[str, Any]:
    cell, (gap, error) = result.cell, mean_and_error(result)
    entries = {"problem": cell["problem"], "draws": f"{cell['budget']:,}", "method": LABELS[cell["method"]]}
    entries |= {"m": cell.get("m", ""), "rate": cell.get("rate", ""), "gap": f"{gap:.2e} ± {error:.1e}"}
    if diverged := np.sum(~np.isfinite(result.final("gap"))):
        entries["gap"] += f" ({diverged} diverged)"
    elif baseline is not None and baseline is not result:
        other, other_error = mean_and_error(baseline)
        ratio_error = other / gap * math.hypot(error / gap, other_error / other)
        entries["BSGD's gap over it"] = f"{other / gap:.3g} ± {ratio_error:.2g}"
    return entries


def figure(results: list[harness.Result], settings: Settings) -> Figure:
    figure, axes = harness.panels(-(-len(settings.problems) // 3), min(3, len(settings.problems)))
    for panel, problem in zip(np.ravel(axes), settings.problems, strict=False):
        panel.set(yscale="log", title=f"{problem}, {settings.budget:,} draws", xticks=[], xlim=(-1, len(LABELS)))
        panel.set_ylabel("test loss, by seed" if task(problem).is_network else "F(x) - F*, by seed")
        for result in harness.select(results, problem=problem, budget=settings.budget):
            index, gaps = list(LABELS).index(result.cell["method"]), result.final("gap")
            places = index + np.linspace(-0.25, 0.25, len(gaps))
            panel.plot(places, gaps, ".", color=harness.colour(index), label=LABELS[result.cell["method"]])
            panel.hlines(mean_and_error(result)[0], index - 0.35, index + 0.35, color=harness.colour(index))
    for panel in np.ravel(axes)[len(settings.problems) :]:
        panel.set_axis_off()
    harness.legend(figure, axes[0, 0])
    return figure


def at_equal_draws(study: harness.Study[Settings], problem: str, budget: int) -> dict[str, harness.Result]:
    settings = study.settings
    methods = [name for name in settings.methods if budget == settings.budget or name in IN_LONG_RUNS]
    methods = [name for name in methods if name != "minimize" or not task(problem).is_network]  # its x is too large
    if "mlmc" in methods and problem not in settings.in_depth:
        print(f"MLMC is left out on {problem}; add that problem to --in-depth to run it", flush=True)
        methods.remove("mlmc")
    return {name: tuned(study, {"problem": problem, "method": name, "budget": budget}) for name in methods}


def main(argv: list[str]) -> None:
    study = harness.Study("debiasing", Settings, argv, description=__doc__)
    results: list[harness.Result] = []
    settings, draw_rows, time_rows = study.settings, [], []
    for problem in settings.problems:
        for budget in sorted({settings.budget, settings.long_budget if problem in settings.in_depth else 0} - {0}):
            best = at_equal_draws(study, problem, budget)
            results += best.values()
            draw_rows += [row(result, best.get("bsgd")) for result in best.values()]
            is_timed = settings.timed_runs and problem in settings.in_depth and budget == settings.long_budget
            if is_timed and {"bsgd", CHALLENGER} <= best.keys():
                pair = best["bsgd"], at_equal_time(study, best["bsgd"], best[CHALLENGER])
                time_rows += [row(result, pair[0]) | {"seconds": seconds(study, result)} for result in pair]
    study.table("At equal draws: mean ± standard error over seeds", draw_rows)
    if time_rows:
        study.table("At equal time", time_rows)
    study.plot(figure(results, settings))
    study.finish()
