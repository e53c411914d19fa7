import dataclasses
import importlib
import json
import math
import os
import shutil
import threading
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from experiments import harness
from experiments.harness import formats, provenance, sweeps, workers


@dataclasses.dataclass(frozen=True)
class Settings(harness.Settings):
    methods: tuple[str, ...] = harness.option(("a", "b"), "methods")
    sizes: tuple[int, ...] = harness.option((1, 2), "sizes", swept=True)
    steps: int = harness.option(100, "steps", quick=10)
    noise: float = harness.option(0.5, "noise, in %")
    tune: bool = harness.option(True, "tune")

    def __post_init__(self):
        if self.steps == 13:
            raise ValueError("--steps must not be 13")


@pytest.fixture
def study(tmp_path):
    return lambda *argv: harness.Study("toy", Settings, ["--out", str(tmp_path), "--workers", "1", *argv])


@pytest.fixture
def calls():
    return []


@pytest.fixture
def trial(calls):
    def trial(settings, seed, *, method, rate=1.0):
        calls.append((method, rate, seed, settings.steps))
        best = {"a": 1.0, "b": 2.0}[method]
        return {"loss": [9.0, math.nan if rate > 5 else (rate - best) ** 2 + seed % 10]}

    return trial


def test_given_options_override_quick_ones_which_override_defaults(study):
    assert study().settings == Settings()
    assert study("--quick").settings == Settings(seeds=2, steps=10)
    given = study("--steps", "1e6", "--quick", "--methods", "b", "b", "--noise", "0.25", "--no-tune").settings
    assert given == Settings(seeds=2, steps=10**6, methods=("b",), noise=0.25, tune=False)


@pytest.mark.parametrize(
    "argv",
    [
        ["--steps", "0"],
        ["--steps", "2.5"],
        ["--steps", "inf"],
        ["--steps", "13"],
        ["--seeds", "many"],
        ["--noise", "nan"],
        ["--methods", "c"],
        ["--workers", "-1"],
        ["--step", "5"],
    ],
)
def test_a_bad_option_is_named_under_one_line_of_usage(study, capsys, argv):
    with pytest.raises(SystemExit, match="2"):
        study(*argv)
    usage, line = capsys.readouterr().err.splitlines()
    assert "--help" in usage and argv[0] in line


def test_help_shows_both_defaults(study, capsys):
    with pytest.raises(SystemExit, match="0"):
        study("--help")
    assert "steps (100; with --quick 10)" in capsys.readouterr().out


def test_an_output_folder_that_is_a_file_is_refused(tmp_path):
    (tmp_path / "taken").touch()
    with pytest.raises(harness.StudyError, match="--out"):
        harness.Study("toy", Settings, ["--out", str(tmp_path / "taken")])


def test_an_interrupted_sweep_goes_on_where_it_stopped(study, trial, calls):
    def interrupted(settings, seed, **cell):
        if len(calls) == 3:
            raise KeyboardInterrupt
        return trial(settings, seed, **cell)

    interrupted.__name__ = trial.__name__
    with pytest.raises(KeyboardInterrupt):
        study("--seeds", "2").sweep(interrupted, harness.grid(method="ab"))
    results = study("--seeds", "2").sweep(trial, harness.grid(method="ab"))
    assert [(method, seed) for method, _, seed, _ in calls] == [("a", 0), ("a", 1), ("b", 0), ("b", 1)]
    np.testing.assert_array_equal(harness.across(results, "loss"), [[0, 1], [1, 2]])


@pytest.mark.parametrize(
    ("argv", "runs"),
    [
        (["--methods", "a", "--sizes", "7"], 0),
        (["--seeds", "3"], 1),
        (["--steps", "99"], 2),
        (["--data-dir", "elsewhere"], 2),
        (["--fresh"], 2),
    ],
)
def test_saved_trials_are_reused_only_under_the_same_settings(study, trial, calls, argv, runs):
    study("--seeds", "2").sweep(trial, [{"method": "a"}])
    calls.clear()
    again = study("--seeds", "2", *argv)
    for _ in range(2):
        again.sweep(trial, [{"method": "a"}])
    assert len(calls) == runs


def test_a_damaged_trial_runs_again(study, trial, calls, tmp_path):
    study("--seeds", "1").sweep(trial, [{"method": "b"}])
    (saved,) = (tmp_path / "trials" / "toy").iterdir()
    saved.write_text(saved.read_text()[:10])
    (result,) = study("--seeds", "1").sweep(trial, [{"method": "b"}])
    assert (len(calls), result.mean("loss")) == (2, 1.0)


def test_trials_deleted_during_a_sweep_still_count(study, trial, calls, tmp_path):
    def deleting(settings, seed, **cell):
        shutil.rmtree(tmp_path / "trials")
        return trial(settings, seed, **cell)

    study("--seeds", "1").sweep(deleting, [{"method": "b"}])
    (result,) = study("--seeds", "3").sweep(deleting, [{"method": "b"}])
    assert (len(calls), result.final("loss").tolist()) == (3, [1, 2, 3])


def test_trials_timed_on_another_processor_run_again(study, trial, calls, monkeypatch):
    for name in ("old", "new", "new"):
        monkeypatch.setattr(provenance, "processor", lambda name=name: name)
        study("--seeds", "1").sweep(trial, [{"method": "a"}])
    assert len(calls) == 2


def test_a_failed_write_leaves_the_old_file_alone(tmp_path):
    formats.write_json(tmp_path / "kept.json", [1])
    with pytest.raises(ValueError, match="JSON"):
        formats.write_json(tmp_path / "kept.json", [math.nan])
    assert [(path.name, formats.read_json(path)) for path in tmp_path.iterdir()] == [("kept.json", [1])]


def test_tuning_picks_each_cells_best_on_seeds_of_its_own(study, trial, calls):
    cells, rates = harness.grid(method="ab"), harness.grid(rate=(10.0, 1.0, 2.0, 4.0))
    assert [cell["rate"] for cell in study().tune(trial, cells, rates, score="loss", seeds=2, steps=5)] == [1.0, 2.0]
    assert len(calls) == 16
    assert all(seed >= 10**6 and steps == 5 for _, _, seed, steps in calls)
    assert [cell["rate"] for cell in study().tune(trial, cells, rates, score="loss", maximise=True)] == [4.0, 4.0]


def test_tuning_refuses_unequal_effort(study, trial):
    rates = {"a": (1, 2), "b": (1, 2, 3)}
    with pytest.raises(ValueError, match="as many"):
        study().tune(trial, harness.grid(method="ab"), lambda c: harness.grid(rate=rates[c["method"]]), score="loss")


def test_the_report_holds_every_seed_and_no_path(study, trial, tmp_path):
    toy = study("--seeds", "2", "--data-dir", str(tmp_path))
    toy.sweep(trial, harness.grid(method="a", rate=(3.0, 10.0)))
    toy.finish()
    text = (tmp_path / "toy.json").read_text()
    report = json.loads(text)
    assert tmp_path.name not in text
    assert (report["settings"]["steps"], report["versions"]["jax"]) == (100, jax.__version__)
    assert [[run["loss"][-1] for run in result["runs"]] for result in report["results"]] == [[4, 5], [None, None]]


def test_diverged_seeds_are_counted_and_never_win():
    mixed = harness.Result({}, [{"loss": 1.0}, {"loss": None}, {"loss": 3.0}])
    sound = harness.Result({}, [{"loss": 50.0}])
    assert mixed.summary("loss") == "2.00 ± 1.4 (1 diverged)"
    assert harness.best([mixed, sound], "loss") is sound


@pytest.mark.parametrize("lanes", [1, 4])
def test_vectorised_trials_share_a_program_and_keep_their_own_values(study, lanes):
    traces = []

    @harness.vectorised("rate", lanes=lanes)
    def product(settings, seed, *, power, rate):
        traces.append(power)
        return {"value": seed + rate**power, "samples": jnp.array([1.0, 4.0])}

    results = study("--seeds", "2").sweep(product, harness.grid(rate=(2.0, 3.0), power=(1, 2)))
    np.testing.assert_array_equal(harness.across(results, "value"), [[2, 4, 3, 9], [3, 5, 4, 10]])
    assert traces == [1, 2]
    first, last = results[0].curves("wall_seconds")[0]
    assert last == pytest.approx(4 * first)


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="accelerators get threads")
@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="cores cannot be assigned here")
def test_workers_run_in_other_processes_on_their_share_of_the_cores(tmp_path, monkeypatch):
    source = """
import os, threadpoolctl
def trial(settings, seed):
    threads = max(pool["num_threads"] for pool in threadpoolctl.threadpool_info())
    return {"pid": os.getpid(), "cores": sorted(os.sched_getaffinity(0)), "threads": threads}
"""
    (tmp_path / "whereabouts.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    toy = harness.Study("toy", harness.Settings, ["--out", str(tmp_path), "--workers", "2", "--seeds", "3"])
    (result,) = toy.sweep(importlib.import_module("whereabouts").trial, [{}])
    toy.finish()
    cores = sorted(os.sched_getaffinity(0))
    assert [run["seed"] for run in result.runs] == [0, 1, 2]
    assert all(run["pid"] != os.getpid() and run["cores"] in (cores[::2], cores[1::2]) for run in result.runs)
    assert all(run["threads"] <= len(run["cores"]) for run in result.runs)


def test_each_device_gets_a_thread():
    count = jax.local_device_count()
    together = threading.Barrier(count)

    def device(_):
        together.wait(timeout=30)
        return jax.device_put(np.zeros(1)).device

    with workers.device_pool(count) as pool:
        assert set(pool.map(device, range(count))) == set(jax.local_devices())


def test_a_long_sweep_lets_go_of_its_compiled_programs(study, monkeypatch):
    monkeypatch.setattr(sweeps, "MOST_PROGRAMS", 2)
    monkeypatch.setattr(sweeps, "_programs_held", set())
    cleared_before, started = [], []
    monkeypatch.setattr(jax, "clear_caches", lambda: cleared_before.append(len(started)))

    def trial(settings, seed, *, rate):
        started.append(rate)
        return {"loss": [rate]}

    study().sweep(trial, harness.grid(rate=[1.0, 2.0, 3.0, 4.0, 5.0]), seeds=2)
    assert cleared_before == [4, 8]  # never between the seeds of one cell


def test_a_sweep_shows_each_warning_once(study):
    def trial(settings, seed, *, method):
        with warnings.catch_warnings():
            warnings.warn(f"{method} is in doubt", RuntimeWarning, stacklevel=1)
        return {"loss": [0.0]}

    shown = []
    with warnings.catch_warnings(action="default"):
        warnings.showwarning = lambda message, *where: shown.append(str(message))
        study("--seeds", "3").sweep(trial, harness.grid(method=["a", "b"]))
    assert shown == ["a is in doubt", "b is in doubt"]
