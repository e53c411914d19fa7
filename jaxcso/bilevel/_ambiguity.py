"""Whether a root moves with its inputs in a way that has no derivative, although its linear system can be solved.

If F_y' n = 0, the equations are dependent, and can only be kept together while n' F stays still. If a constraint is
weakly active, y has a kink unless that constraint's value stays still. Each is a cotangent that must pull back to zero.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxcso._core import trees
from jaxcso._core.partition import Tree
from jaxcso.bilevel._landscape import Linearised
from jaxcso.bilevel._vectors import Vector, generic
from jaxcso.bilevel.solvers._settled import Settled

_NULL = 1e-3  # a generic vector's part in a null space is larger
_PROJECTIONS, _SAMPLES = 3, 3
_CLEAR = 4  # times the root of epsilon: a larger share of its terms is no rounding


class Cotangent(NamedTuple):
    of_imbalance: Vector
    of_gradient: Vector


def must_vanish(here: Linearised, end: Settled, steps: jax.Array, v: Vector | None = None) -> Cotangent:
    """The cotangents, stacked: for dependent equations, then for weak constraints if there can be any.

    With the v of a hypergradient, constraints whose multipliers the outer loss does not feel are left out.
    """
    rows, epsilon = here.units.of_imbalance, here.landscape.epsilon

    def solved(b: Vector) -> Vector:
        return here.invert(b, epsilon**0.25, transposed=True, steps=steps)[0]

    def is_left(null: Vector) -> jax.Array:
        return trees.largest(null * rows) > _NULL

    _, null = jax.lax.while_loop(
        lambda loop: (loop[0] < _PROJECTIONS) & is_left(loop[1]),
        lambda loop: (loop[0] + 1, loop[1] - solved(here.pull(loop[1])[1])),
        (0, generic(rows, 7) / rows),
    )
    cotangents = [Cotangent(null * is_left(null).astype(here.landscape.space.dtype), rows * 0)]
    if end.is_weak is not None:
        matters = end.is_weak
        if v is not None:
            is_felt = abs(v * rows).map(jnp.greater, epsilon**0.5 * (v * rows).norm())
            matters = end.is_weak.map(
                lambda weak, felt, redundant: weak & (felt | redundant), is_felt, end.is_redundant
            )
        weights = matters.map(lambda mask, u: jnp.where(mask, u + 2, 0), generic(rows, 8)) / rows
        cotangents.append(Cotangent(-solved(here.products(weights)[1]), weights))
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *cotangents)


def moves(cotangents: Cotangent, pull_back: Callable[[Cotangent], Tree], end: Settled, epsilon: float) -> Tree:
    """For each cotangent and each entry of the inputs, whether the pullback is more than the rounding of its terms."""
    rows = end.units.of_imbalance

    def one(cotangent: Cotangent) -> Tree:
        size = trees.largest([part * rows for part in cotangent])
        weights = abs(cotangent.of_gradient)

        def sample(seed: jax.Array) -> Tree:
            scattered = Cotangent(generic(rows, seed) / rows * size, generic(rows, seed + _SAMPLES) * weights)
            return pull_back(optax.tree.where(seed == 0, cotangent, scattered))

        def is_clear(samples: jax.Array) -> jax.Array:
            return jnp.abs(samples[0]) > _CLEAR * epsilon**0.5 * jnp.abs(samples[1:]).max(0)

        def measured() -> Tree:
            return jax.tree.map(is_clear, jax.lax.map(sample, jnp.arange(1 + _SAMPLES)))

        return jax.lax.cond(size > 0, measured, lambda: trees.zeros(jax.eval_shape(measured)))

    return jax.lax.map(one, cotangents)


@jax.custom_jvp
def without_slope_at(value: Any, mask: jax.Array) -> Any:
    """The value, whose derivative is NaN where the mask is true."""
    return value


@without_slope_at.defjvp
def _without_slope_at_jvp(primals: tuple[Any, jax.Array], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
    return without_slope_at(*primals), tangents[0] * jnp.where(primals[1], jnp.nan, 1).astype(tangents[0].dtype)
