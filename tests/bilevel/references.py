"""Differences of independent solves, and a checked gradient whose one program serves many data."""

import jax
import numpy as np

import jaxcso
from jaxcso._core.doubts import raised
from tests.support import KEY


def differences(function, x, step=1e-5):
    """The Jacobian, with x's axis last."""
    x = np.asarray(x, float)
    return np.stack([(function(x + u) - function(x - u)) / (2 * step) for u in step * np.eye(len(x))], axis=-1)


def checked(make_problem, *arguments, **options):
    """(x, data) -> the gradient of `aid`, the causes of its failure, and its info."""

    @jax.jit
    def estimate(x, data):
        estimator = jaxcso.aid(make_problem(data), *arguments, **options)
        return estimator.estimate(KEY, x, estimator.init(x))

    def call(x, data=None):
        gradient, _, info = estimate(np.asarray(x, float), jax.tree.map(lambda leaf: np.asarray(leaf, float), data))
        causes = raised(info.doubts)
        assert np.isnan(gradient).all() == bool(causes)
        return np.asarray(gradient), causes, info

    return call


def assert_right(result, expected, accuracy=1e-6):
    assert result[1] == ()
    np.testing.assert_allclose(result[0], expected, rtol=0, atol=accuracy * max(np.abs(expected).max(), 1e-3))


def units(random, size, decades):
    return 10 ** random.uniform(-decades, decades, size)
