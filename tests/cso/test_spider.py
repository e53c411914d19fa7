import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcso
from tests.support import KEY, assert_close, assert_mean, lower_bound


def along(estimator, path, key):
    def step(state, point):
        gradient, state, info = estimator.estimate(jax.random.fold_in(key, point[0]), point[1], state)
        return state, (gradient, info.samples)

    return jax.lax.scan(step, estimator.init(path[0]), (jnp.arange(len(path)), path))[1]


@pytest.mark.slow
def test_refreshes_at_multiples_of_the_period_and_shares_draws_in_between():
    # The gradient is x plus noise that does not depend on x, so shared draws cancel exactly.
    problem = jaxcso.CSOProblem(
        sample_outer=jax.random.normal,
        sample_inner=lambda key, xi: jax.random.normal(key),
        inner=lambda x, xi, eta: x + xi + eta,
        outer=lambda x, xi, u: u**2 / 2,
    )
    estimator = jaxcso.bspiderboost(problem, inner_samples=2, refresh_samples=5, outer_samples=1, period=3)
    path = jnp.arange(7.0) ** 2
    estimates, samples = along(estimator, path, KEY)
    noise = np.asarray(estimates - path)
    assert_close(noise, noise[[0, 0, 0, 3, 3, 3, 6]])
    assert min(abs(noise[0] - noise[3]), abs(noise[3] - noise[6])) > 1e-3
    assert samples.tolist() == [15, 3, 3, 15, 3, 3, 15]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "options", "slope"),
    [(jaxcso.jackknife, {}, 1.0), (jaxcso.mlmc, {"levels": 1, "randomized": True}, 1.5)],
    ids=["jackknife", "mlmc"],
)
def test_debiased_estimators_keep_their_mean_inside_the_recursion(method, options, slope):
    refresh, update = (method(lower_bound(), inner_samples=4, outer_samples=n, **options) for n in (2, 1))
    estimator, path = jaxcso.spider(refresh, update, period=3), jnp.array([0.2, 0.6, 1.0])
    estimates = jax.jit(jax.vmap(lambda key: along(estimator, path, key)[0]))(jax.random.split(KEY, 20_000))
    assert_mean(estimates, slope * np.asarray(path) - 1, resolves=0.1)  # BSGD's slope would be 2


def test_a_budget_counts_the_refreshes():
    estimator = jaxcso.bspiderboost(lower_bound(), inner_samples=1, refresh_samples=10, outer_samples=1, period=4)
    result = jaxcso.run(estimator, optax.sgd(0.01), 0.0, key=KEY, budget=75)
    assert (result.steps, result.history["samples"][-1]) == (10, 74)
