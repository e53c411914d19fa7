import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from jaxcso._tracing.program import Program


@pytest.fixture
def assert_mean():
    """Checks an estimator's mean value and gradient against an exact objective, to four standard errors."""

    def check(estimator, x, objective, *, repeats):
        def estimate(key):
            gradient, _, info = estimator.estimate(key, x, estimator.init(x))
            return ravel_pytree((info.value, gradient))[0]

        key = jax.random.key(0)
        # Sampling compiles faster in a Program than under jit.
        draws = np.asarray(Program(lambda key: jax.vmap(estimate)(jax.random.split(key, repeats)), key, None)(key))
        exact = np.asarray(jax.jit(lambda x: ravel_pytree(jax.value_and_grad(objective)(x))[0])(x))
        mean, error = draws.mean(axis=0, dtype=float), draws.std(axis=0, dtype=float) / np.sqrt(repeats)
        np.testing.assert_array_less(error, 0.05 * np.abs(exact), "too noisy to test anything")
        np.testing.assert_array_less(np.abs(mean - exact), 4 * error)

    return check


@pytest.fixture
def trace():
    """Traces one estimate, which is where a user's functions are checked."""
    return lambda estimator, x: jax.eval_shape(lambda: estimator.estimate(jax.random.key(0), x, estimator.init(x)))
