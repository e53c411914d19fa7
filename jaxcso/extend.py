"""What a method written outside the library needs: an oracle for its problem, and a builder for its estimator."""

from typing import Any

import chex
import jax

from jaxcso._core import checks, trees
from jaxcso._core.partition import Tree
from jaxcso.bilevel._batches import Batches
from jaxcso.bilevel._estimator import Step
from jaxcso.bilevel._extension import bilevel_estimator
from jaxcso.bilevel._oracle import BilevelOracle
from jaxcso.cso._building import cso_estimator
from jaxcso.cso._oracle import CSOOracle
from jaxcso.diagnostics._protocol_check import check_estimator

__all__ = [
    "Batches",
    "BilevelOracle",
    "CSOOracle",
    "Step",
    "add_scaled",
    "bilevel_estimator",
    "check_estimator",
    "check_positive",
    "cso_estimator",
    "dot",
]


def add_scaled(tree: Tree, factor: chex.Numeric, other: Tree) -> Tree:
    """``tree + factor * other``, in the dtypes of ``tree``, so that it can be the carry of a loop.

    Example:
        >>> jaxcso.extend.add_scaled({"w": jnp.ones(2, jnp.bfloat16)}, -0.5, {"w": jnp.ones(2)})
        {'w': Array([0.5, 0.5], dtype=bfloat16)}
    """
    return trees.add_scaled(tree, factor, other)


def dot(a: Tree, b: Tree) -> jax.Array:
    """The inner product of two trees, in float32 or wider.

    Example:
        >>> float(jaxcso.extend.dot([jnp.ones(1001, jnp.bfloat16)], [jnp.ones(1001, jnp.bfloat16)]))
        1001.0
    """
    return trees.dot(a, b)


def check_positive(name: str, value: Any) -> Any:
    """Returns a setting that is one finite number above zero, or is traced. Otherwise the error names it.

    Example:
        >>> jaxcso.extend.check_positive("step_size", 0.1)
        0.1
    """
    return checks.positive(name, value)
