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
from tests.support import assert_close, descent, estimate, flat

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
    leaves, norm = jax.jit(lambda tree: (packing.unpack(packing.pack(tree)), trees.norm(tree)))(tree)
    assert [(leaf.dtype, leaf.tolist()) for leaf in leaves] == [(leaf.dtype, leaf.tolist()) for leaf in tree]
    assert_close(norm, np.sqrt(sum(np.square(leaf, dtype=float).sum() for leaf in tree)), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"steps": 1, "inexact": True}, {}])
def test_the_linear_solve_sees_the_users_tree(options):
    assert len(Packing.of(X).pack(X)) == 2
    estimator = jaxcso.aid(
        PROBLEM, descent(), warm_start=True, preconditioner=lambda v: jax.tree.map(jnp.divide, v, CURVATURES), **options
    )
    assert_close(flat(estimate(estimator, X)[0]), flat([x / h**2 for x, h in zip(X, CURVATURES, strict=True)]), 1e-3)
