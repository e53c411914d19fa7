import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxcso

X = 0.7


def diagnose(outer, sample=jax.random.normal, points=16384, **options):
    """For g = x eta, with no outer randomness."""
    problem = jaxcso.CSOProblem(
        lambda key: None, lambda key, xi: sample(key), lambda x, xi, eta: x * eta, lambda x, xi, u: outer(u), **options
    )
    return jaxcso.diagnose(problem, X, key=jax.random.key(0), inner_samples=16, outer_samples=points)


def assert_near(measurement, exact, *, precision):
    assert abs(measurement.value - exact) <= 4 * measurement.error <= precision * abs(exact)


def bsgd_bias(m):
    """For f = u^2/2 + u^4/4 + u, F_m = x^2/(2m) + 3 x^4/(4 m^2), and F = 0."""
    return X / m + 3 * X**3 / m**2


def jackknife_bias(m):
    return abs(2 * bsgd_bias(m) - bsgd_bias(m / 2))


@pytest.fixture(scope="module")
def smooth():
    return diagnose(lambda u: u + u**2 / 2 + u**4 / 4)


def test_biases_and_their_limit(smooth):
    for m, bias in smooth.levels.bsgd_bias.items():
        assert_near(bias, bsgd_bias(m), precision=0.2)
    for m in (2, 4, 8):
        assert_near(smooth.levels.jackknife_bias[m], jackknife_bias(m), precision=0.35)
    assert not smooth.reference_norm.detected
    assert smooth.warnings == ()


def test_variances_of_a_quadratic_and_its_unbiased_jackknife():
    # With z standard normal and a and b the half means, P = x z^2/m, D = -x (a - b)^2/4, and P + D = x a b.
    report = diagnose(lambda u: u**2 / 2)
    levels = report.levels
    for m in (2, 16):
        assert_near(levels.bsgd_variance[m], 2 * X**2 / m**2, precision=0.2)
        assert_near(levels.level_variance[m], 2 * X**2 / m**2, precision=0.2)
        assert_near(levels.jackknife_variance[m], 4 * X**2 / m**2, precision=0.2)
    assert_near(levels.bias_rate, 1, precision=0.05)
    assert_near(levels.variance_rate, 2, precision=0.05)
    assert not levels.jackknife_bias[2].detected
    assert report.recommend(1e6).estimator.name == "jackknife"


def test_a_kink_is_flagged():
    # E|x mean| = x sqrt(2/(pi m)), and the level variance falls like 1/m.
    report = diagnose(jnp.abs, points=32768)  # for a rate whose standard error is about 0.007
    assert_near(report.levels.bias_rate, 0.5, precision=0.1)
    assert_near(report.levels.bsgd_bias[1], np.sqrt(2 / np.pi), precision=0.15)
    assert any("BSGD's bias falls only" in warning for warning in report.recommend(1e6).warnings)


@pytest.mark.slow
def test_a_wide_log_mean_exp_is_flagged():
    report = diagnose(lambda u: u, lambda key: 4 * jax.random.normal(key), pool="logmeanexp")
    assert any("level variance falls only" in warning for warning in report.warnings)


def test_a_linear_problem_needs_no_debiasing_but_its_heavy_tail_is_flagged():
    report = diagnose(lambda u: u, jax.random.cauchy)
    assert not report.levels.bsgd_bias[1].detected and np.isnan(report.levels.bias_rate.value)
    (warning,) = report.warnings
    assert "heavy tail (index" in warning


def test_an_overflow_is_reported_and_nothing_is_recommended():
    report = diagnose(lambda u: jnp.exp(1000 * u))
    assert "not finite" in str(report)
    with pytest.raises(ValueError, match="not finite"):
        report.recommend(1e6)


@pytest.mark.parametrize("budget", [1e4, 1e6])
def test_candidates_fit_the_budget_and_predict_the_exact_error(smooth, budget):
    nodes, weights = np.polynomial.hermite_e.hermegauss(20)

    def exact_error(m):
        eta = nodes / np.sqrt(m)
        gradients = eta * (1 + X * eta + (X * eta) ** 3)
        return bsgd_bias(m) ** 2 + (weights @ gradients**2 / weights.sum() - bsgd_bias(m) ** 2) * (m + 1) / budget

    recommendation = smooth.recommend(budget)
    assert recommendation.estimator.name == "jackknife"
    for candidate in recommendation.candidates:
        assert candidate.steps == budget // candidate.estimator.mean_samples(np.arange(1))
    (bsgd,) = (one for one in recommendation.candidates if one.estimator.name == "bsgd")
    assert bsgd.squared_bias + bsgd.variance == pytest.approx(
        exact_error(bsgd.estimator.settings["inner_samples"]), rel=0.25
    )


def test_a_larger_budget_buys_a_larger_m_and_says_when_that_is_unmeasured(smooth):
    small, large = smooth.recommend(2000), smooth.recommend(1e9)
    assert small.estimator.settings["inner_samples"] < 16 < large.estimator.settings["inner_samples"]
    assert small.warnings == () and "extrapolated" in large.warnings[0]
    with pytest.raises(ValueError, match="budget"):
        smooth.recommend(10)


def test_logged_data_is_never_asked_for_more_than_was_measured():
    report = diagnose(jnp.abs, sample_inner_batch=lambda key, xi, m: jax.random.normal(key, (16,))[:m])
    for candidate in report.recommend(1e9).candidates:
        settings = candidate.estimator.settings
        assert settings["inner_samples"] * 2 ** settings.get("levels", 0) == 16


def test_plot_shows_the_measured_biases(smooth):
    figure = smooth.plot()
    np.testing.assert_allclose(
        np.asarray(figure.axes[0].lines[0].get_ydata(), float),
        [bias.value for bias in smooth.levels.bsgd_bias.values()],
    )
    plt.close(figure)


def test_two_logged_samples_give_bsgds_distance_from_the_jackknife_whose_own_bias_is_unknown():
    problem = jaxcso.CSOProblem(
        sample_outer=lambda key: None,
        sample_inner=None,
        sample_inner_batch=lambda key, xi, m: jax.random.permutation(key, np.array([0.5, 1.5]))[:m],
        inner=lambda x, xi, eta: x * eta,
        outer=lambda x, xi, u: u**2,
    )
    report = jaxcso.diagnose(problem, 1.0, key=jax.random.key(0), inner_samples=2, outer_samples=256)
    # BSGD's gradient is 2.5 at m = 1 and 2 at m = 2, so the jackknife's is 1.5.
    assert np.isnan(report.reference_norm.value)
    assert [report.levels.bsgd_bias[m].value for m in (1, 2)] == pytest.approx([1, 0.5])
    assert not report.levels.jackknife_bias
    recommendation = report.recommend(1e5)
    assert (recommendation.estimator.name, recommendation.estimator.settings["inner_samples"]) == ("jackknife", 2)
    assert np.isnan(recommendation.candidates[0].squared_bias)
    assert all("bias cannot be measured" in printed.warnings[0] for printed in (report, recommendation))
