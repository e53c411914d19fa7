import functools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies

from jaxcso.bilevel._linear import conjugate_gradient
from tests.support import CURVATURE

DIAGONAL = np.diag(CURVATURE).astype(np.float32)


@functools.partial(jax.jit, static_argnums=2)
def solve(matrix, b, steps=20, start=None):
    solved = conjugate_gradient(lambda v: matrix @ v, b, steps, start)
    return solved.v, solved.indefinite


@hypothesis.settings(max_examples=50)
@hypothesis.given(strategies.integers(0, 2**16), strategies.integers(-25, 25), strategies.integers(-8, 8))
def test_matches_the_dense_solve_at_any_scale_however_many_steps_are_spare(seed, b_power, matrix_power):
    random = np.random.default_rng(seed)
    root, b = random.normal(size=(5, 5)), random.normal(size=5) * 10.0**b_power
    matrix = (root @ root.T + np.eye(5)) * 10.0**matrix_power
    solution, indefinite = solve(matrix, b, 200)
    expected = np.linalg.solve(matrix, b)
    np.testing.assert_allclose(solution, expected, atol=1e-4 * np.abs(expected).max())
    assert not indefinite


@pytest.mark.parametrize("start", [None, np.ones(3)])
def test_a_zero_right_hand_side_gives_zero(start):
    solution, indefinite = solve(DIAGONAL, np.zeros(3), 1, start)
    assert not solution.any()
    assert not indefinite


def test_a_multiple_of_the_identity_in_many_dimensions():
    solution = jax.jit(lambda b: conjugate_gradient(lambda v: 0.1 * v, b, 50).v)(jnp.ones(10_000))
    np.testing.assert_allclose(solution, 10, rtol=1e-5)


def test_stops_at_non_positive_curvature_with_the_last_good_iterate():
    solution, indefinite = solve(np.diag([2.0, -1.0, 0.0]), np.array([1.0, 1.0, 0.0]))
    assert indefinite
    assert solution.tolist() == [2, 2, 0]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_never_hides_a_nan(bad):
    spoiled = np.array([1, bad, 1], np.float32)
    for arguments in [(DIAGONAL, spoiled), (np.diag(spoiled), np.ones(3)), (DIAGONAL, np.ones(3), 20, spoiled)]:
        assert np.isnan(solve(*arguments)[0]).any()
