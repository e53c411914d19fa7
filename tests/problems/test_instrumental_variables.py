import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcso
from jaxcso.problems import instrumental_variables

G = np.array([[1.0, 0.5], [0.0, 1.0]], np.float32)
TRUTH = np.array([1.0, -1.0], np.float32)
THETA = np.array([-1.0, 0.5], np.float32)


def sample_observation(key):
    instrument, confounder = jax.random.normal(key, (2, 2))
    return instrument, (instrument @ G + confounder) @ TRUTH + confounder.sum()


def sample_treatment(key, instrument):
    return instrument @ G + jax.random.normal(key, (2,))


def test_jackknife_is_unbiased_on_two_treatments(assert_mean):
    def objective(theta):
        return jnp.sum((G @ (theta - TRUTH)) ** 2) + np.sum((TRUTH + 1) ** 2)

    problem = instrumental_variables(jnp.dot, sample_observation, sample_treatment)
    assert_mean(jaxcso.jackknife(problem, inner_samples=2), THETA, objective, repeats=20_000)


def test_logged_treatments_are_looked_up_by_the_instrument():
    logs = jnp.array([[1.0, 2.0], [3.0, 5.0]])
    problem = instrumental_variables(
        jnp.multiply,
        jaxcso.deterministic(lambda key: (1, 10.0)),
        sample_inner_batch=jaxcso.deterministic(lambda key, instrument, m: logs[instrument, :m]),
    )
    estimator = jaxcso.jackknife(problem, inner_samples=2)
    assert jax.jit(estimator.estimate)(jax.random.key(0), 1.0, estimator.init(1.0))[2].value == (10 - 3) * (10 - 5)


@pytest.mark.parametrize(
    ("model", "sampler", "message"),
    [
        (lambda theta, treatment: theta * treatment, sample_observation, "broadcasting"),
        (jnp.dot, lambda key: jnp.ones((2, 2)), r"the pair \(instrument, outcome\)"),
    ],
)
def test_refuses_wrong_shapes(trace, model, sampler, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trace(jaxcso.bsgd(instrumental_variables(model, sampler, sample_treatment), inner_samples=2), THETA)


def test_needs_a_source_of_treatments():
    with pytest.raises(TypeError, match="sample_treatment"):
        instrumental_variables(jnp.dot, sample_observation)
