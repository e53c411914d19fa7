"""The benchmark's logic. Nothing here depends on how long anything takes."""

import json

import numpy as np
import pytest

from experiments import benchmark
from experiments.benchmark import contenders, loader, logistic, sine, timing
from experiments.benchmark.timing import Contender, Workload


@pytest.mark.slow
@pytest.mark.parametrize("workload", [logistic, sine], ids=["logistic", "sine"])
def test_the_hand_written_scan_has_the_librarys_gradient(workload):
    assert timing.check_agreement(Workload("pair", workload.pair(1)))[1] < 1e-5


@pytest.mark.slow
def test_as_transform_in_a_scan_makes_the_steps_of_run():
    own, (library, scan) = logistic.pair(3, contenders.in_own_scan)[0], logistic.pair(3)
    assert timing.check_agreement(Workload("pair", [own, scan]))[1] < 1e-5
    np.testing.assert_allclose(own.train(), library.train(), rtol=1e-6)


@pytest.mark.slow
def test_the_python_loops_have_the_gradients_of_a_run_on_data():
    assert max(timing.check_agreement(Workload("loader", loader.tiny(3)))) < 1e-5


@pytest.mark.parametrize("wrong", [1.01, np.nan])
def test_a_contender_with_another_gradient_is_not_timed(wrong):
    def never():
        raise RuntimeError("timed")

    contenders = [
        Contender("ours", never, 1, lambda: np.ones(2)),
        Contender("peer", never, 1, lambda: np.full(2, wrong)),
    ]
    with pytest.raises(AssertionError, match="the gradient of peer differs"):
        timing.compare(Workload("pair", contenders), rounds=1)


def test_ratios_are_for_one_step_and_are_plotted(monkeypatch, tmp_path):
    monkeypatch.setattr(timing, "seconds", lambda train: train())
    contenders = [Contender("ours", lambda: 2.0, 100, lambda: 1.0), Contender("peer", lambda: 3.0, 10, lambda: 1.0)]
    monkeypatch.setattr(logistic, "workloads", lambda data_dir: [Workload("pair", contenders)])
    benchmark.main(["logistic", "--quick", "--out", str(tmp_path)])
    assert '"ratios":[15,15,15]' in (tmp_path / "benchmark.json").read_text()
    assert (tmp_path / "benchmark.png").read_bytes().startswith(b"\x89PNG")


def test_a_race_gives_ratios_only_if_the_losses_agree(monkeypatch):
    monkeypatch.setattr(timing, "cold", lambda contender: contender())

    def race(loss, tolerance):
        return timing.race(timing.Task("job", {"ours": lambda: (2, 1), "peer": lambda: (6, loss)}, tolerance), 1)

    assert race(1.5, None)[1]["ratios"] == [3]
    for loss, tolerance in [(0.9, None), (1.5, 0.1), (np.nan, None)]:
        with pytest.raises(AssertionError, match="reach other losses"):
            race(loss, tolerance)


@pytest.mark.slow
def test_the_accelerator_benchmark_passes_its_checks_in_its_small_form(tmp_path):
    benchmark.main(["accelerator", "--quick", "--out", str(tmp_path)])
    tables = json.loads((tmp_path / "benchmark.json").read_text())["tables"]
    assert list(tables) == ["exact answers", "sampled", "checked", "unrolled"]
    assert all(row["passed"] for row in tables["exact answers"])
