"""What the experiments share: options, resumable sweeps, tuning, timing, tables, JSON and plots.

An experiment is a module with settings, a trial and ``main(argv)``, named in ``experiments/__main__.py``::

    @dataclasses.dataclass(frozen=True)
    class Settings(harness.Settings):  # each field becomes an option; data_dir is inherited
        methods: tuple[str, ...] = harness.option(("bsgd", "jackknife"), "estimators to compare")
        seeds: int = harness.option(10, "runs of each method", quick=2)
        steps: int = harness.option(10_000, "steps in a run", quick=500)

    @functools.cache  # seeds that share an estimator and an optimizer share their compiled program
    def build(method, rate):
        return getattr(jaxcso, method)(PROBLEM, inner_samples=8), optax.sgd(rate)

    def trial(settings, seed, *, method, rate):  # at module level: it may run in another process
        estimator, optimizer = build(method, rate)
        return harness.train(
            estimator, optimizer, X0, key=jax.random.key(seed), steps=settings.steps,
            evaluate=lambda x, estimator_state: {"gap": gap(x)},
        )

    def main(argv):
        study = harness.Study("example", Settings, argv, description=__doc__)
        cells = harness.grid(method=study.settings.methods)
        rates = harness.grid(rate=(0.001, 0.01, 0.1))
        cells = study.tune(trial, cells, rates, score="gap", widen={"rate": harness.Axis()})
        results = study.sweep(trial, cells)
        study.table("Final gap", [{"method": r.cell["method"], "gap": r.summary("gap")} for r in results])
        study.plot(harness.progress_figure({r.cell["method"]: r for r in results}, {"gap": "F(x) - F*"}))
        study.finish()

A *cell* is a dict of JSON values, passed to the trial as keywords. A trial returns a dict of numbers and lists of
numbers. Each finished trial is saved under a digest of its code, settings, cell and seed, and is not run again. Load
data inside the trial, through a cached function of ``settings.data_dir``. For a small problem, see ``vectorised``.
"""

from experiments import StudyError
from experiments.harness.clock import Stopwatch
from experiments.harness.options import Settings, option
from experiments.harness.plots import colour, draw_band, legend, panels, progress_figure, time_axis
from experiments.harness.results import Cell, Result, Run, across, best, grid, select
from experiments.harness.searches import Axis
from experiments.harness.study import Study
from experiments.harness.training import train
from experiments.harness.vectorising import run_together, vectorised

__all__ = [
    "Axis",
    "Cell",
    "Result",
    "Run",
    "Settings",
    "Stopwatch",
    "Study",
    "StudyError",
    "across",
    "best",
    "colour",
    "draw_band",
    "grid",
    "legend",
    "option",
    "panels",
    "progress_figure",
    "run_together",
    "select",
    "time_axis",
    "train",
    "vectorised",
]
