"""damping="auto", against the eigenvalues of the Hessian."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcso
from jaxcso.bilevel._damping import least_damping
from jaxcso.bilevel._vectors import Vector
from tests.support import estimate, quadratic

EPSILON = float(np.finfo(np.float32).eps)


@jax.jit
def damping_for(matrix):
    return least_damping(lambda v: Vector([matrix @ v.parts[0]]), Vector([matrix[0]]), EPSILON)


def with_eigenvalues(values, random):
    basis = np.linalg.qr(random.normal(size=(len(values),) * 2))[0]
    return basis * values @ basis.T


@pytest.mark.slow
@pytest.mark.parametrize("size", [3, 300])
def test_it_is_between_the_least_and_twice_that(size):
    random = np.random.default_rng(size)
    for _ in range(20):
        unit, least = 10 ** random.uniform(-6, 6), 10 ** random.uniform(-3, 1)
        values = np.append(-least, 10 ** random.uniform(-6, 0, size - 1))
        assert 1.2 < damping_for(unit * with_eigenvalues(values, random)) / (unit * least) < 2.01


@pytest.mark.slow
@pytest.mark.parametrize("size", [3, 300])
def test_a_definite_hessian_gets_none_in_any_units_and_a_singular_one_a_little(size):
    random = np.random.default_rng(size)
    for spread in (0, 1, 3):
        units = 10 ** np.linspace(-spread, spread, size)
        assert damping_for(units * with_eigenvalues(random.uniform(0.05, 1, size), random) * units[:, None]) == 0
    assert 1e-4 < damping_for(with_eigenvalues(np.linspace(0.5, 1, size) * (np.arange(size) > 0), random)) < 1e-3


@pytest.mark.parametrize("options", [{"inexact": True, "steps": 10}, pytest.param({}, marks=pytest.mark.slow)])
def test_aid_reports_the_damping_that_it_used(options):
    curvature = np.array([-0.5, 2.0, 4.0], np.float32)
    problem = quadratic(inner_loss=lambda x, y, batch: y @ (curvature * y) / 2 - x @ y)
    saddle = jaxcso.Solver(lambda x, y0, batch: x / curvature)
    gradient, _, info = estimate(jaxcso.aid(problem, saddle, damping="auto", **options), jnp.ones(3))
    np.testing.assert_allclose(info.extras["damping"], 1.0, rtol=1e-3)
    np.testing.assert_allclose(gradient, 1 / curvature / (curvature + 1), rtol=3e-3)


@pytest.mark.slow
def test_a_sound_problem_keeps_its_exact_gradient():
    gradient, _, info = estimate(jaxcso.aid(quadratic(), damping="auto"), jnp.ones(3))
    assert info.extras["damping"] == 0
    np.testing.assert_allclose(gradient, [1, 0.25, 0.0625], rtol=1e-5)


def test_bad_input():
    with pytest.raises(ValueError, match=r"damping is 'least'\. Pass a number"):
        jaxcso.aid(quadratic(), damping="least")
    with pytest.raises(ValueError, match=r"inner_root.*Leave damping out"):
        jaxcso.aid(quadratic(inner_loss=None, inner_root=lambda x, y, batch: y - x), damping="auto")
