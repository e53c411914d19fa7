"""`minimize` on a convex set whose parts are in different units, or whose faces bar a flat direction."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcso
from jaxcso.minimizing._convex_set import ConvexSet
from jaxcso.minimizing._descent import Point
from jaxcso.minimizing._differences import contradicts
from jaxcso.minimizing._metrics import Dense
from tests.minimizing.plain import plain

SIMPLEX, BALL = optax.projections.projection_simplex, optax.projections.projection_l2_ball


@pytest.mark.parametrize(("radius", "free"), [(1, 1e5), (1e-4, 1), (1e4, 1e4), (1e3, 1e-4)])
def test_a_simplex_a_ball_and_free_entries_in_their_own_units(radius, free):
    """The answer is chosen first, with a slope that presses it onto an edge of the simplex and onto the sphere."""
    units, mix = np.array([1, 1, 1, radius, radius, free, free]), np.random.default_rng(0).normal(size=(12, 7))
    answer, slope = np.array([0.7, 0.3, 0, 0.6, -0.8, 2, -1]), np.array([1, 1, 3, -1.2, 1.6, 0, 0])

    def function(x):
        return slope @ (x / units - answer) + jnp.sum((mix @ (x / units - answer)) ** 2) + 1

    def projection(x):
        return jnp.concatenate([SIMPLEX(x[:3]), BALL(x[3:5], radius), x[5:]])

    result = jaxcso.minimize(plain(function), np.array([0.3, 0.3, 0.4, 0, 0, 0, 0]), projection=projection)
    assert (np.abs(result.params - answer * units) <= result.error).all()
    assert (result.error < 1e-2 * units).all()


def test_a_tie_between_blocks_that_went_unseen_moves_no_minimum():
    curvatures = np.array([1.0, 1000])
    line = ConvexSet(lambda x: x - (x.sum() - 1) / 2, 1e-15, blocks=np.arange(2))
    x = np.array([0.5, 0.5])
    found = line.least(x, curvatures * x, Dense(np.diag(curvatures)), 1e-12)
    np.testing.assert_allclose(found, [1000 / 1001, 1 / 1001], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("decades", "within"), [(1, 0.01), (2, 0.3)])
def test_the_error_counts_what_steps_on_a_plane_in_mixed_units_leave(decades, within):
    answer, prices = np.array([1, 2, -1, 0.5]), np.array([1.0, 1, 2, -1])
    units = 10 ** (decades * np.array([-1, 0, 0.5, 1]))
    problem = jaxcso.CSOProblem(
        lambda key: jax.random.normal(key, (4,)),
        lambda key, xi: xi + jax.random.normal(key, (4,)),
        lambda x, xi, eta: eta,
        lambda x, xi, mean: jnp.sum((x / units - answer) ** 2) + (3 * prices + jnp.tanh(mean)) @ (x / units),
    )
    onto_budget = functools.partial(optax.projections.projection_hyperplane, a=prices / units, b=prices @ answer)
    result = jaxcso.minimize(problem, units, projection=onto_budget, budget=1e5)
    assert (np.abs(result.params - answer * units) <= 1.5 * result.error).all()
    assert (result.error < within * units).all()


def portfolios(means, loadings, seeds):
    """The weights of least CVaR, and their errors. That is homogeneous, and so flat along x itself."""
    means, loadings = np.array(means, float), np.array(loadings, float)

    def returns(key, centre):
        return centre + loadings @ jax.random.normal(key, loadings.shape[1:])

    risk = jaxcso.problems.nested_cvar(lambda w, _, r: -w @ r, lambda key: returns(key, means), returns, level=0.95)
    start, options = (np.ones(len(means)) / len(means), 0.0), {"projection": lambda x: (SIMPLEX(x[0]), x[1])}
    results = [jaxcso.minimize(risk, start, key=jax.random.key(seed), **options) for seed in seeds]
    return np.swapaxes([[result.params[0], result.error[0]] for result in results], 0, 1)


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1, 1e6])
def test_an_asset_that_is_left_out_leaves_the_errors_of_the_others_finite(unit):
    """The other two have one mean, so their weights are as one over their variances. The first is cash."""
    weights, errors = portfolios(np.array([0, 4, 4]) * unit, np.array([[0, 0], [1, 0], [0, 2]]) * unit, range(4))
    assert (np.abs(weights - [0, 0.8, 0.2]) <= 1.5 * errors).all()
    assert (errors < 0.03).all()


@pytest.mark.slow
def test_the_split_between_twin_assets_is_open_in_any_units():
    weights, errors = portfolios([0, 0, 0], np.array([[1, 0], [0, 2], [0, 2]]) * 1e6, [0])
    assert abs(weights[0, 0] - 0.8) <= 1.5 * errors[0, 0] < 0.03
    assert np.isinf(errors[0, 1:]).all()


def test_a_value_that_underflows_is_no_false_gradient():
    """With all in cash, the CVaR and its threshold are zero, and a search runs on until float32 flushes them."""

    def at(x):
        value, slope = jax.value_and_grad(lambda t: t + 20 * jax.nn.relu(-t))(np.float32(x[0]))
        return Point(x, np.array([value], float), np.array([[slope]], float))

    assert not contradicts(at, at(np.array([-(2.0**-126) + 1e-45])), np.array([-4.6e-42]), 0.0)
