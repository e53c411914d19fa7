"""Solvers for Hv = b."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxcso._core import trees
from jaxcso._core.partition import Tree

Operator = Callable[[Tree], Tree]


def conjugate_gradient(operator: Operator, b: Tree, steps: int, start: Tree = None) -> tuple[Tree, jax.Array]:
    """At most `steps` steps of CG: the solution, and whether it stopped at non-positive curvature.

    It stops early once the residual is down to rounding. A NaN in b, the start or a product reaches the solution.
    """
    if start is not None:  # at b = 0 the answer is 0, wherever the last solve ended
        start = trees.scale(trees.largest(b) != 0, start)
    residual = b if start is None else optax.tree.sub(b, operator(start))
    # Solve for the correction, at unit scale, so that no square overflows or underflows.
    size = trees.nonzero(trees.largest(residual))
    residual = trees.divide(residual, size)
    first_square = trees.dot(residual, residual)

    def unfinished(loop: tuple[Any, ...]) -> jax.Array:
        step, _, _, _, square, indefinite = loop
        return (step < steps) & (square > trees.epsilon(b) ** 2 * first_square) & ~indefinite

    def iterate(loop: tuple[Any, ...]) -> tuple[Any, ...]:
        step, v, residual, direction, square, _ = loop
        product = operator(direction)
        curvature = trees.dot(direction, product)
        indefinite = curvature <= 0
        length = jnp.where(indefinite, 0, square / curvature)
        v, residual = trees.add_scaled(v, length, direction), trees.add_scaled(residual, -length, product)
        new_square = trees.dot(residual, residual)
        return (
            step + 1,
            v,
            residual,
            trees.add_scaled(residual, new_square / square, direction),
            new_square,
            indefinite,
        )

    loop = (jnp.int32(0), trees.zeros(b), residual, residual, first_square, jnp.array(False))
    _, v, _, _, square, indefinite = jax.lax.while_loop(unfinished, iterate, loop)
    v = trees.scale(jnp.where(jnp.isfinite(square), size, jnp.nan), v)
    return v if start is None else optax.tree.add(start, v), indefinite


def fixed_point(
    operator_at: Callable[[Any], Operator], b: Tree, steps: int, step_size: Any, start: Tree = None
) -> Tree:
    """`steps` times v <- v - a (H_i v - b)."""

    def iterate(index: jax.Array, v: Tree) -> Tree:
        return trees.add_scaled(v, -step_size, optax.tree.sub(operator_at(index)(v), b))

    return jax.lax.fori_loop(0, steps, iterate, trees.zeros(b) if start is None else start)


def relative_residual(product: Tree, b: Tree) -> jax.Array:
    """|Hv - b| / |b|, or |Hv| where b is zero."""
    return trees.norm(optax.tree.sub(product, b)) / trees.nonzero(trees.norm(b))
