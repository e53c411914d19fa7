import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcso
from tests.support import KEY, assert_close, assert_mean, estimate, gradients, lower_bound

STORED = jnp.array([-2.0, 0.0, 1.0, 5.0])


@pytest.mark.slow
def test_measured_bias_falls_with_slope_minus_one_for_bsgd_and_minus_two_for_the_jackknife(float64):
    # The inner mean is 0, so F' = 0 and an estimate's mean is its bias. Each power of u shows one order of it alone.
    def power(exponent):
        return lower_bound(inner=lambda x, xi, eta: eta - 1, outer=lambda x, xi, u: x * u**exponent)

    sizes = np.array([2, 8])

    def slope(method, problem):
        samples = [gradients(method(problem, inner_samples=m), 1.0, 100_000)[:, 0] for m in sizes]
        biases, errors = np.array([(row.mean(), row.std() / np.sqrt(row.size)) for row in samples]).T
        return np.log(biases[1] / biases[0]) / np.log(4), np.hypot(*(errors / biases)) / np.log(4)

    for method, case, expected in [(jaxcso.bsgd, power(2), -1), (jaxcso.jackknife, power(4), -2)]:
        measured, error = slope(method, case)
        assert abs(measured - expected) < 4.5 * error < 0.15


def test_the_jackknife_has_no_bias_for_a_quadratic_outer_function():
    assert_mean(gradients(jaxcso.jackknife(lower_bound(), inner_samples=2), 2.0, 50_000), 2 - 1, resolves=0.3)


def test_the_jackknife_evaluates_each_draw_once():
    sizes = []

    def inner_mean(z, xi, etas):
        sizes.append(len(etas))
        return etas.mean() * z

    estimator = jaxcso.jackknife(lower_bound(inner_mean=inner_mean), inner_samples=10)
    jax.eval_shape(estimator.estimate, KEY, 1.0, estimator.init(1.0))
    assert sizes == [5, 5]


@pytest.mark.slow
def test_log_mean_exp_levels_add_up_to_the_top_level():
    # With eta = 0 or 1 by a fair coin, the number of ones is binomial, and the gradient at x = log 3 is 3k/(m + 2k).
    problem = jaxcso.CSOProblem(
        sample_outer=lambda key: None,
        sample_inner=lambda key, xi: jax.random.bernoulli(key),
        inner=lambda x, xi, eta: x * eta + 200,
        outer=lambda x, xi, log_mean: log_mean,
        pool="logmeanexp",
    )
    ones = np.arange(5)
    expected = np.array([1, 4, 6, 4, 1]) / 16 @ (3 * ones / (4 + 2 * ones))
    estimator = jaxcso.mlmc(problem, inner_samples=1, levels=2, outer_samples=2)
    assert_mean(gradients(estimator, np.log(3), 20_000), expected, resolves=0.02)


@pytest.mark.slow
def test_random_levels_do_only_the_work_of_the_level_drawn():
    evaluated = []

    def inner_mean(z, xi, etas):
        jax.debug.callback(lambda: evaluated.append(len(etas)))
        return etas.mean() * z

    estimator = jaxcso.mlmc(
        lower_bound(inner_mean=inner_mean), inner_samples=1, levels=2, outer_samples=1, randomized=True, decay=1
    )
    samples = jaxcso.run(estimator, optax.sgd(0.0), 1.0, key=KEY, steps=1000).history["samples"]
    jax.effects_barrier()
    assert sum(evaluated) == samples[-1] - 1000
    assert_mean(np.diff(samples), (2 * 4 + 3 * 2 + 5 * 1) / 7, resolves=0.2)
    assert_close(estimator.mean_samples(np.arange(3)), 19 / 7)


def logged():
    return lower_bound(sample_inner=None, sample_inner_batch=lambda key, xi, m: jax.random.permutation(key, STORED)[:m])


def test_logged_data_is_drawn_without_replacement():
    # The population behind four stored values is estimated without bias by the mean product of distinct pairs.
    pairs = (STORED.sum() ** 2 - STORED @ STORED) / 12
    estimator = jaxcso.jackknife(logged(), inner_samples=4)
    assert_mean(gradients(estimator, 1.0, 10_000), pairs - STORED.mean(), resolves=0.2)
    growing = jaxcso.bsgd(logged(), inner_samples=lambda count: 4, max_inner_samples=4)
    assert_close(estimate(growing, 3.0)[0], 3 * STORED.mean() ** 2 - STORED.mean())


def test_more_draws_than_are_stored_are_refused():
    with pytest.raises(ValueError, match=r"sample_inner_batch must return 8 samples.*lower inner_samples or levels"):
        estimate(jaxcso.mlmc(logged(), inner_samples=2, levels=2, outer_samples=1), 1.0)
