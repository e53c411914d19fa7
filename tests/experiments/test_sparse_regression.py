"""The lasso experiment and its benchmark, against scikit-learn and the closed form."""

import json

import jax
import numpy as np
import pytest
from sklearn.linear_model import LassoCV

from experiments import sparse_regression as experiment

TRAIN = experiment.load("synthetic", features=30, seed=0)[0]
FOLDS = experiment.stacked_folds(TRAIN)


def test_the_objective_is_lassocvs_and_tuning_starts_in_the_middle_of_its_grid():
    grid = LassoCV(eps=experiment.GRID_SPAN, cv=experiment.FOLDS, tol=1e-10).fit(*TRAIN)
    assert experiment.validation_loss(FOLDS, np.log(grid.alphas_[30])) == pytest.approx(grid.mse_path_[30].mean())
    assert experiment.first_log_penalty(TRAIN) == pytest.approx(np.log(grid.alphas_).mean())


def test_the_closed_form_is_the_slope_of_the_objective():
    behind, ahead = (experiment.validation_loss(FOLDS, -3 + shift) for shift in (-1e-4, 1e-4))
    assert experiment.exact_hypergradient(FOLDS, -3) == pytest.approx((ahead - behind) / 2e-4, rel=1e-4)


def test_a_point_counts_only_once_all_its_solves_are_paid_for(monkeypatch):
    history = {"estimates": np.array([2, 3, 1, 2]), "x": np.array([1.0, 2.0, 3.0, 4.0])}
    history |= dict.fromkeys(["inner_capped", "linear_capped"], np.zeros(4))
    monkeypatch.setattr(experiment, "descend", lambda *arguments: history)
    points, solves = experiment.tune(FOLDS, 0.0, solves=7)
    assert (points.tolist(), solves) == ([0, 1, 1, 1, 2, 3, 3], 7)


@pytest.mark.slow
def test_one_penalty_matches_the_grid_in_a_fifth_of_its_solves(tmp_path):
    experiment.main(["--quick", "--workers", "1", "--out", str(tmp_path)])
    for run in json.loads((tmp_path / "sparse-regression.json").read_text())["results"][0]["runs"]:
        assert run["excess"][-1] < experiment.CLOSE < run["excess"][0]
        assert run["single_solves"] <= run["grid_solves"] / 5
        assert run["each_validation"] < run["single_validation"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:JAXopt is no longer maintained")
@pytest.mark.parametrize("library", ["with_jaxcso", "with_jaxopt"])
def test_the_benchmarks_contenders_have_the_closed_forms_hypergradient(library):
    pytest.importorskip("jaxopt")
    from experiments.benchmark import lasso

    hypergradient, state = getattr(lasso, library)(lasso.Options(True, lasso.SAFE_STEP, True, 1e-6, 1e-5), lasso.FOLDS)
    for x in (-3.5, -3.3):
        gradient, state = jax.jit(hypergradient)(np.float32(x), state)
        assert gradient == pytest.approx(experiment.exact_hypergradient(lasso.EXACT_FOLDS, x), rel=lasso.ACCURACY)
