import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm

import jaxcso
from jaxcso.problems import nested_cvar

MEAN, LEVEL, INNER_VARIANCE = np.array([0.1, 0.3], np.float32), 0.8, 4.0
WEIGHTS = np.array([0.6, 0.4], np.float32)
portfolio = functools.partial(
    nested_cvar,
    lambda weights, market, returns: -weights @ returns,
    lambda key: MEAN + jax.random.normal(key, (2,)),
    lambda key, market: market + INNER_VARIANCE**0.5 * jax.random.normal(key, (2,)),
)


def test_gaussian_portfolio_has_its_closed_form(assert_mean):
    def objective(x):
        weights, threshold = x
        deviation = jnp.sqrt(weights @ weights * (1 + INNER_VARIANCE / 4))
        z = (threshold + MEAN @ weights) / deviation
        return threshold + deviation * (norm.pdf(z) - z * norm.sf(z)) / (1 - LEVEL)

    assert_mean(jaxcso.bsgd(portfolio(level=LEVEL), inner_samples=4), (WEIGHTS, 0.2), objective, repeats=30_000)


def test_smoothing_adds_its_bound_at_the_kink_and_nothing_far_from_it():
    problem = portfolio(level=LEVEL, smoothing=0.1)
    values = problem.outer((WEIGHTS, 1.0), None, jnp.array([-5.0, 1.0, 5.0]))
    np.testing.assert_allclose(values, 1 + np.array([0, 0.1 * np.log(2), 4]) / (1 - LEVEL), rtol=1e-5)


def test_logged_outcomes_reach_the_estimator():
    problem = nested_cvar(
        lambda scale, scenario, outcome: scale * outcome,
        jaxcso.deterministic(lambda key: 1.0),
        level=0.5,
        sample_inner_batch=jaxcso.deterministic(lambda key, scenario, m: scenario + jnp.array([1.0, 3.0])[:m]),
    )
    estimator, x = jaxcso.bsgd(problem, inner_samples=2), (1.0, 0.5)
    assert jax.jit(estimator.estimate)(jax.random.key(0), x, estimator.init(x))[2].value == 0.5 + (3 - 0.5) / 0.5


@pytest.mark.parametrize("level", [1, 95, -0.1])
def test_refuses_a_level_out_of_range(level):
    with pytest.raises(ValueError, match="level"):
        portfolio(level=level)


@pytest.mark.parametrize("x", [WEIGHTS, (WEIGHTS, jnp.int32(0)), (WEIGHTS, WEIGHTS)])
def test_refuses_parameters_without_a_float_threshold(trace, x):
    with pytest.raises(TypeError, match=r"\(params, threshold\)"):
        trace(jaxcso.bsgd(portfolio(level=LEVEL), inner_samples=2), x)
