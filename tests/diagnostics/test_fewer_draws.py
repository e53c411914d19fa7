"""`diagnose` on stratified draws and on logged data of unequal size."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from jax import random

import jaxcso
from tests.support import KEY

# F = x^2 E xi^2/2 with xi uniform, and inner noise of variance 3. A Latin hypercube of m has a mean of variance 3/m^3.
PROBLEM = jaxcso.CSOProblem(
    random.uniform,
    lambda key, xi: xi + 6 * random.uniform(key) - 3,
    lambda x, xi, eta: x * eta,
    lambda x, xi, u: u**2 / 2,
)


def assert_near(measurement, exact, *, precision):
    assert abs(measurement.value - exact) <= 4 * measurement.error <= precision * abs(exact)


@pytest.mark.slow
def test_stratified_biases_and_variances_and_their_recommendation():
    report = jaxcso.diagnose(PROBLEM, 1.0, key=KEY, inner_samples=16, stratified=True)
    bsgd, jackknife = report.stratified.bsgd, report.stratified.jackknife
    for m in (1, 2, 4):
        assert_near(bsgd.bias[m], 3 / m**3, precision=0.15)
        # The jackknife is (xi + a)(xi + b). The outer strata remove all but 1e-4 of the variance of xi^2, 4/45.
        inner_part = 2 / 3 * 3 / m**3 + (3 / m**3) ** 2
        assert_near(jackknife.variance[2 * m], inner_part, precision=0.5)
        assert_near(jackknife.lone_variance[2 * m], inner_part + 4 / 45, precision=0.2)
        assert not jackknife.bias[2 * m].detected
    recommendation = report.recommend(1e6)
    assert repr(recommendation.estimator) == "jackknife(inner_samples=8, outer_samples=55, stratified=True)"
    assert recommendation.candidates[0].variance == pytest.approx(inner_part * 9 / 1e6, rel=0.5)
    assert "largest measured" in recommendation.warnings[0]
    assert "With stratified=True" in str(report)


@pytest.mark.slow
def test_strata_are_not_recommended_where_they_gain_nothing():
    def noise(key):
        return jnp.sign(random.normal(key, (2,))).prod()  # no function of it has a part in one coordinate alone

    problem = dataclasses.replace(PROBLEM, sample_outer=noise, sample_inner=lambda key, xi: xi + noise(key))
    report = jaxcso.diagnose(problem, 1.0, key=KEY, inner_samples=8, stratified=True)
    assert report.recommend(1e6).estimator.settings["stratified"] is False


def test_stratified_needs_levels():
    with pytest.raises(ValueError, match="inner_samples of 4 or more"):
        jaxcso.diagnose(PROBLEM, 1.0, key=KEY, inner_samples=2, stratified=True)


def logged(counts):
    """F = x^2/2, with inner noise of variance 4."""
    return jaxcso.CSOProblem(
        lambda key: random.choice(key, jnp.array(counts)),
        None,
        PROBLEM.inner,
        PROBLEM.outer,
        sample_inner_batch=lambda key, count, m: jnp.where(jnp.arange(8) < count, 1 + 2 * random.normal(key, (8,)), 50)[
            :m
        ],
        inner_count=lambda count: count,
    )


@pytest.mark.slow
@pytest.mark.parametrize("stratified", [False, True])
def test_each_point_uses_the_lesser_of_m_and_its_count(stratified):
    counts = np.array([2, 3, 7])
    report = jaxcso.diagnose(logged(counts), 1.0, key=KEY, inner_samples=16, outer_samples=65536, stratified=stratified)
    assert_near(report.reference_norm, 1, precision=0.15)
    for m, bias in (report.stratified.bsgd.bias if stratified else report.levels.bsgd_bias).items():
        assert_near(bias, np.mean(4 / np.minimum(m, counts)), precision=0.15)
    assert not any(bias.detected for bias in report.levels.jackknife_bias.values())
    # The jackknife is ab, for halves of 1 and 1, 2 and 1, or 4 and 3 samples.
    assert_near(report.levels.jackknife_variance[8], (5 * 5 + 3 * 5 + 2 * 7 / 3) / 3 - 1, precision=0.15)
    assert report.recommend(1e6).estimator.name == "jackknife"
    assert not any("one sample" in warning for warning in report.warnings)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "message"), [(1, "of the points have one sample"), (0, "An inner_count below 1")])
def test_single_samples_and_wrong_counts_are_warned_of(count, message):
    report = jaxcso.diagnose(logged([count, 4, 4, 4]), 1.0, key=KEY, inner_samples=4)
    assert any(message in warning for warning in report.warnings)
    assert report.levels.single_share == pytest.approx(count / 4, abs=4 * np.sqrt(3 / 16 / 8192))


def cubic(count):
    """F = x^3/6. The skew of the samples, 2, leaves the jackknife a bias of 2/m^2."""
    return dataclasses.replace(
        logged([count]),
        sample_outer=jaxcso.deterministic(lambda key: count),
        outer=lambda x, xi, u: u**3 / 6,
        sample_inner_batch=lambda key, count, m: random.exponential(key, (8,))[:m],
    )


@pytest.mark.slow
@pytest.mark.parametrize(("count", "inner_samples"), [(8, 2), (2, 8), (1, 4)])
def test_a_bias_that_too_few_draws_hide_is_nan_unless_there_is_a_reference(count, inner_samples):
    problem = cubic(count)
    estimators = {"jackknife": jaxcso.jackknife(problem, inner_samples=2, outer_samples=512)}
    blind, given = (
        jaxcso.diagnose(problem, 1.0, estimators, key=KEY, inner_samples=inner_samples, reference=reference)
        for reference in (None, 0.5)
    )
    assert np.isnan([blind.estimators["jackknife"].bias.value, blind.reference_norm.value]).all()
    assert not blind.levels.jackknife_bias and np.isnan(blind.levels.bsgd_bias[1].value) == (count == 1)
    assert_near(given.estimators["jackknife"].bias, 2.5 if count == 1 else 0.5, precision=0.1)
    if count == 1:
        with pytest.raises(ValueError, match="Every point has one sample"):
            blind.recommend(1e6)


@pytest.mark.slow
def test_the_jackknife_on_every_stored_sample_is_not_taken_for_the_limit():
    report = jaxcso.diagnose(cubic(4), 1.0, key=KEY, inner_samples=16, outer_samples=2**17)
    for m in (4, 8, 16):
        assert_near(report.levels.jackknife_bias[m], 2 / 4**2, precision=0.2)
