import dataclasses
import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest

import jaxcso
from tests.support import HYPERGRADIENT, quadratic

KEY = jax.random.key(0)
X = np.array([1000.0, 0.0], np.float32)


def noisy(offset, deviation):
    """An estimator of the gradient x, with noise in its second entry."""

    def estimate(key, x, state):
        return x + jnp.array([offset, deviation * jax.random.normal(key)]), state, jaxcso.Info(0.0, samples=7)

    return jaxcso.Estimator(lambda x: (), estimate)


def assert_near(measurement, exact, *, precision):
    assert abs(measurement.value - exact) <= 4 * measurement.error <= precision * abs(exact)


@pytest.fixture(scope="module")
def report():
    estimators = {"biased": noisy(0.5, 0.25), "wide": noisy(0.0, 1000.0), "broken": noisy(np.nan, 1.0)}
    return jaxcso.diagnose(None, X, estimators, key=KEY, reference=X, repeats=4096)


def test_bias_and_a_variance_far_below_the_squared_mean(report):
    row = report.estimators["biased"]
    assert row.bias.detected and row.bias.value == pytest.approx(0.5, abs=1e-3)
    assert_near(row.variance, 0.25**2, precision=0.15)
    assert (row.samples.value, row.samples.error) == (7, 0)


def test_noise_is_no_bias_but_lowers_the_cosine(report):
    row = report.estimators["wide"]
    nodes, weights = np.polynomial.hermite_e.hermegauss(100)
    assert not row.bias.detected
    assert_near(row.cosine, weights @ (1 + nodes**2) ** -0.5 / weights.sum(), precision=0.03)
    assert "cannot be told from zero" in str(report)


def test_estimates_that_are_not_finite_are_reported(report):
    assert np.isnan(report.estimators["broken"].bias.value)
    assert [warning[:12] for warning in report.warnings] == ["broken: 100%"]


def test_plot_has_a_row_for_each_estimator(report):
    figure = report.plot()
    figure.draw_without_rendering()
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == list(report.estimators)
    plt.close(figure)


def test_plot_names_the_missing_package(report, monkeypatch):
    monkeypatch.delitem(sys.modules, "jaxcso.diagnostics._plot", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ModuleNotFoundError, match="pip install matplotlib"):
        report.plot()


def test_recommend_needs_levels(report):
    with pytest.raises(ValueError, match="CSOProblem"):
        report.recommend(1e6)


def test_a_noisy_reference_adds_to_the_error_and_not_to_the_bias():
    row = jaxcso.diagnose(None, X, {"exact": noisy(0.0, 0.0)}, key=KEY, reference=noisy(0.0, 100.0)).estimators["exact"]
    assert not row.bias.detected and row.bias.bound > 100 / np.sqrt(1024)


@pytest.mark.slow
def test_stateful_estimators_are_warmed_up_or_flagged():
    def moving_average(rate):
        def estimate(key, x, state):
            state += rate * (x + jax.random.normal(key, (50,)) - state)
            return state, state, jaxcso.Info(0.0, samples=1)

        return jaxcso.Estimator(jnp.zeros_like, estimate, stateful=True)

    x = np.ones(50, np.float32)
    report = jaxcso.diagnose(
        None, x, {"quick": moving_average(0.05), "slow": moving_average(0.002)}, key=KEY, reference=x
    )
    assert not report.estimators["quick"].bias.detected
    assert_near(report.estimators["quick"].variance, 50 * 0.05 / (2 - 0.05), precision=0.15)
    assert [warning[:34] for warning in report.warnings] == ["slow: its state was still settling"]


@pytest.mark.slow
def test_bilevel_default_reference_shows_the_bias_of_a_warm_start():
    curvature = np.array([1.0, 2.0, 4.0], np.float32)
    problem = jaxcso.BilevelProblem(
        lambda x, y, batch: y @ (curvature * y) / 2 - x["b"] @ y, lambda x, y, batch: y @ y / 2, lambda x: jnp.zeros(3)
    )
    itd = jaxcso.itd(problem, jaxcso.InnerLoop(optax.sgd(0.1), 10, warm_start=True))
    report = jaxcso.diagnose(
        problem, {"b": jnp.ones(3), "epoch": jnp.int32(3), "name": "x"}, [itd], key=KEY, repeats=10
    )
    exact = np.linalg.norm((1 - 0.1 * curvature) ** 10 / curvature**2)
    assert report.estimators[repr(itd)].bias.value == pytest.approx(exact, rel=1e-3)
    assert report.warnings == ()


NESTED = jaxcso.CSOProblem(
    jax.random.uniform, lambda key, xi: jax.random.uniform(key), lambda x, xi, eta: x[0], lambda x, xi, mean: mean
)
SAMPLED = jaxcso.BilevelProblem(
    lambda x, y, b: y @ y, lambda x, y, b: y @ y, jnp.zeros_like, sample_inner=lambda key: 0
)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"problem": noisy(0, 1)}, "problem is"),
        ({"estimators": noisy(0, 1)}, "estimators is"),
        ({"estimators": []}, "estimators is empty"),
        ({"estimators": [jaxcso.bsgd]}, "An entry of estimators"),
        ({"estimators": [noisy(0, 1), noisy(0, 2)]}, "both called"),
        ({"reference": None}, "reference is None"),
        ({"reference": None, "problem": SAMPLED}, "has no default"),
        ({"reference": None, "problem": dataclasses.replace(NESTED, sample_outer=None)}, "reference is None"),
        ({"reference": X[:1]}, "laid out like x"),
        ({"reference": {"x": X}}, "laid out like x"),
        ({"reference": jnp.sum}, "laid out like x"),
        ({"reference": X + np.inf}, "not finite"),
        ({"repeats": 3}, "repeats"),
        ({"problem": NESTED, "inner_samples": 100}, "power of two"),
        ({"problem": NESTED, "x": np.zeros(10**6, np.float32), "reference": None, "outer_samples": 10**9}, "memory"),
    ],
)
def test_bad_input(changes, message):
    arguments = {"problem": None, "x": X, "estimators": [noisy(0, 1)], "key": KEY, "reference": X}
    with pytest.raises((TypeError, ValueError), match=message):
        jaxcso.diagnose(**arguments | changes)


def test_refuses_to_be_traced():
    with pytest.raises(TypeError, match="outside jit"):
        jax.eval_shape(lambda x: jaxcso.diagnose(NESTED, x, key=KEY), X)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "steps", "bias"),
    [
        (optax.chain(optax.sgd(0.2), jaxcso.project(lambda y: jnp.minimum(y, 0.4))), 100, np.nan),
        (optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.2)), 100, np.nan),
        (optax.chain(optax.sgd(0.2), jaxcso.project(lambda y: jnp.minimum(y, 2.0))), 100, 0),
        (optax.sgd(1e-4), 1, np.linalg.norm(HYPERGRADIENT)),
    ],
    ids=["constrained", "decayed", "inactive constraint", "slow"],
)
def test_an_estimator_of_another_inner_problem_is_not_judged(optimizer, steps, bias):
    estimators = {"itd": jaxcso.itd(quadratic(), jaxcso.InnerLoop(optimizer, steps))}
    report = jaxcso.diagnose(quadratic(), jnp.ones(3), estimators, key=KEY, repeats=10)
    np.testing.assert_allclose(report.estimators["itd"].bias.value, bias, atol=1e-3)
    assert ["projects, freezes or decays" in warning for warning in report.warnings] == [True] * int(np.isnan(bias))
