import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.metrics import average_precision_score

import jaxcso
from jaxcso._tracing.program import Program
from jaxcso.problems import average_precision

RANDOM = np.random.default_rng(0)
POSITIVES = (0.5 + RANDOM.normal(size=(6, 2))).astype(np.float32)
NEGATIVES = RANDOM.normal(size=(15, 2)).astype(np.float32)
WEIGHTS = np.array([0.8, -0.6], np.float32)


def enumerate_objective(problem, weights):
    def at_anchor(anchor):
        pairs = np.repeat(POSITIVES, len(NEGATIVES), axis=0), np.tile(NEGATIVES, (len(POSITIVES), 1))
        shares = jax.vmap(lambda pair: problem.inner(weights, anchor, pair))(pairs).mean(axis=0)
        return problem.outer(weights, anchor, shares)

    return jax.vmap(at_anchor)(POSITIVES).mean()


def test_a_sharp_surrogate_gives_the_average_precision():
    problem = average_precision(jnp.dot, POSITIVES, NEGATIVES, surrogate=lambda gap: jax.nn.sigmoid(1e4 * gap))
    exact = average_precision_score([1] * 6 + [0] * 15, np.concatenate([POSITIVES, NEGATIVES]) @ WEIGHTS)
    assert -jax.jit(lambda weights: enumerate_objective(problem, weights))(WEIGHTS) == pytest.approx(exact, abs=1e-3)


@pytest.mark.slow
def test_sox_settles_on_the_exact_gradient():
    problem = average_precision(jnp.dot, POSITIVES, NEGATIVES)
    estimator = jaxcso.sox(problem, POSITIVES, inner_samples=4, outer_samples=6, rate=0.02)

    def step(state, key):
        gradient, state, _ = estimator.estimate(key, WEIGHTS, state)
        return state, gradient

    key = jax.random.key(0)
    chain = Program(lambda key: jax.lax.scan(step, estimator.init(WEIGHTS), jax.random.split(key, 5000))[1], key, None)
    means = np.asarray(chain(key))[1000:].reshape(20, -1, 2).mean(axis=1)
    exact = jax.jit(jax.grad(lambda weights: enumerate_objective(problem, weights)))(WEIGHTS)
    error = means.std(axis=0, ddof=1) / np.sqrt(20)
    np.testing.assert_array_less(error, 0.04 * np.abs(exact))
    np.testing.assert_array_less(np.abs(means.mean(axis=0) - exact), 4 * error)


def test_precision_stays_in_range_for_estimates_that_no_true_mean_could_be():
    problem = average_precision(jnp.dot, POSITIVES, NEGATIVES, surrogate=lambda gap: jax.nn.relu(1 + gap) ** 2)
    shares = np.array([[0, 0], [-0.1, 0.04], [0.1, -0.04]], np.float32)
    values = -np.asarray(jax.jit(jax.vmap(lambda share: problem.outer(WEIGHTS, None, share)))(shares))
    assert ((values > 0) & (values <= 1)).all()


def test_refuses_indices_as_outer_points(trace):
    problem = average_precision(jnp.dot, POSITIVES, NEGATIVES)
    with pytest.raises(ValueError, match="not indices"):
        trace(jaxcso.msvr(problem, np.arange(100), inner_samples=2, outer_samples=2, rate=0.1), WEIGHTS)


@pytest.mark.parametrize(("negatives", "message"), [(NEGATIVES[:0], "non-empty"), (NEGATIVES[:, :1], "one layout")])
def test_refuses_unusable_negatives(negatives, message):
    with pytest.raises(ValueError, match=message):
        average_precision(jnp.dot, POSITIVES, negatives)
