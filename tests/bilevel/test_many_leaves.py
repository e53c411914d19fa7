"""Trees with so many small leaves that they are joined into one vector."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxcso
from jaxcso._core import trees
from jaxcso._core.packing import Packing
from tests.support import KEY, assert_close, descent, estimate, flat

SHAPES = [(), (2,), (0,), (2, 3), (1,), (3,), (), (2,), (130, 130), (4,)]
X = [np.full(shape, 1.0 + index, np.float32) for index, shape in enumerate(SHAPES)]
CURVATURES = [1.0, 2.0, 4.0] * 3 + [1.0]
PROBLEM = jaxcso.BilevelProblem(
    lambda x, y, batch: sum(jnp.sum(h * b**2 / 2 - a * b) for h, a, b in zip(CURVATURES, x, y, strict=True)),
    lambda x, y, batch: optax.tree.norm(y, squared=True) / 2,
    optax.tree.zeros_like,
)


@pytest.mark.slow
@given(st.permutations([*X, np.ones(2, np.float16)]))
def test_packing_loses_nothing(tree):
    packing = Packing.of(tree)
    leaves, sums, norm = jax.jit(
        lambda tree: (packing.unpack(packing.pack(tree)), packing.sums_by_leaf(packing.pack(tree)), trees.norm(tree))
    )(tree)
    assert [(leaf.dtype, leaf.tolist()) for leaf in leaves] == [(leaf.dtype, leaf.tolist()) for leaf in tree]
    assert sorted(sums.tolist()) == sorted(leaf.sum() for leaf in tree)
    assert_close(norm, np.sqrt(sum(np.square(leaf, dtype=float).sum() for leaf in tree)), 1e-4)


@pytest.mark.slow
def test_the_linear_solve_sees_the_users_tree():
    assert len(Packing.of(X).pack(X)) == 2
    estimator = jaxcso.aid(
        PROBLEM, descent(), steps=1, warm_start=True, preconditioner=lambda v: jax.tree.map(jnp.divide, v, CURVATURES)
    )
    assert_close(flat(estimate(estimator, X)[0]), flat([x / h**2 for x, h in zip(X, CURVATURES, strict=True)]), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("stuck", [None, 1])
def test_the_review_finds_the_one_leaf_that_never_moved(stuck):
    rates = [0.0 if index == stuck else -0.2 for index in range(len(X))]
    optimizer = optax.stateless(lambda gradient, _: jax.tree.map(jnp.multiply, gradient, rates))
    estimator = jaxcso.aid(PROBLEM, jaxcso.InnerLoop(optimizer, 100), steps=3)
    doubts = jax.jit(lambda x: jaxcso.run(estimator, optax.sgd(0.0), x, key=KEY, steps=1).doubts)(X)
    assert doubts["inner_solution"] == (stuck is not None)
