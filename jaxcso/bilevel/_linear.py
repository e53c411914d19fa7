"""Iterations for Hv = b."""

from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from jaxcso._backend import loops
from jaxcso._core import trees
from jaxcso._core.packing import Packing
from jaxcso._core.partition import Tree
from jaxcso._core.protocol import Doubts

Operator = Callable[[Tree], Tree]

_BLOWN_UP = 1e3  # a relative residual


class Obstacle(NamedTuple):
    """A direction without positive curvature, at which CG stopped. All is zero if it met none."""

    direction: Tree  # of norm 1
    curvature: jax.Array
    pull: jax.Array  # the part of b along it


class Solved(NamedTuple):
    v: Tree
    short_of_goal: jax.Array
    indefinite: jax.Array  # whether CG stopped at an obstacle
    obstacle: Obstacle | None = None
    taken: jax.Array | None = None  # by CG


class _Watch(NamedTuple):
    """Each step of CG adds to v'Hv what it takes from the error's. So recent gains show how much error is left."""

    total: jax.Array
    recent: jax.Array
    next_look: jax.Array
    is_accurate: jax.Array
    best: tuple[jax.Array, Tree]  # the least square of a residual, and its v
    curvature: jax.Array


class _Search(NamedTuple):
    taken: jax.Array
    v: Tree
    residual: Tree
    direction: Tree
    square: jax.Array  # of the residual
    weighted_square: jax.Array  # the same under the preconditioner
    indefinite: jax.Array
    watch: _Watch | None


def conjugate_gradient(
    operator: Operator,
    b: Tree,
    steps: int,
    start: Tree = None,
    *,
    goal: chex.Numeric = 0.0,
    precondition: Operator | None = None,
    accuracy: Any = None,
    flat: float = 0.0,
) -> Solved:
    """At most `steps` steps of CG.

    It stops once the residual's norm is down to `goal` or to rounding. A NaN in b, the start or a product reaches v.

    With an `accuracy` it also stops once the last quarter of the steps, and at least four, changed v by less than that
    share in the norm of H. A curvature below `flat` is then an obstacle, and v is the one from before it began to grow
    along that direction.
    """
    packing = Packing.of(b)
    operator, precondition = packing.on_packed(operator), precondition and packing.on_packed(precondition)
    b, start = packing.pack(b), None if start is None else packing.pack(start)
    if start is not None:  # at b = 0 the answer is 0, wherever the last solve ended
        start = trees.scale(trees.largest(b) != 0, start)
    residual = b if start is None else optax.tree.sub(b, operator(start))
    # Solve for the correction, at unit scale, so that no square overflows or underflows.
    size = trees.largest(residual)
    residual = trees.divide(residual, trees.nonzero(size))

    def measure(residual: Tree) -> tuple[Tree, jax.Array, jax.Array]:
        square = trees.dot(residual, residual)
        if precondition is None:
            return residual, square, square
        return (weighted := precondition(residual)), square, trees.dot(residual, weighted)

    first = _Search(jnp.int32(0), trees.zeros(b), residual, *measure(residual), jnp.array(False), None)
    least_square = jnp.maximum(trees.epsilon(b) ** 2 * first.square, (goal / trees.nonzero(size)) ** 2)
    if accuracy is not None:
        zero = jnp.zeros_like(first.square)
        first = first._replace(
            watch=_Watch(zero, zero, jnp.int32(4), jnp.array(False), (zero + jnp.inf, first.v), zero)
        )

    def is_solved(now: _Search) -> jax.Array:
        return (now.square <= least_square) | (now.watch is not None and now.watch.is_accurate)

    def unfinished(now: _Search) -> jax.Array:
        return (now.taken < steps) & ~is_solved(now) & ~now.indefinite & ~jnp.isnan(now.square)

    def iterate(now: _Search) -> _Search:
        product = operator(now.direction)
        curvature = trees.dot(now.direction, product)
        barred = curvature <= (flat and flat * trees.dot(now.direction, now.direction))
        length = jnp.where(barred, 0, now.weighted_square / curvature)
        v, residual = trees.add_scaled(now.v, length, now.direction), trees.add_scaled(now.residual, -length, product)
        weighted, square, weighted_square = measure(residual)
        direction = trees.add_scaled(weighted, weighted_square / now.weighted_square, now.direction)
        new = _Search(now.taken + 1, v, residual, direction, square, weighted_square, barred, None)
        if (old := now.watch) is None:
            return new
        gain, looks = length * now.weighted_square, new.taken == old.next_look
        watch = _Watch(
            old.total + gain,
            jnp.where(looks, 0, old.recent + gain),
            jnp.where(looks, new.taken + jnp.maximum(4, new.taken // 3), old.next_look),
            looks & (old.recent + gain <= accuracy**2 * old.total),
            optax.tree.where(~barred & (square < old.best[0]), (square, v), old.best),
            curvature,
        )
        return new._replace(direction=optax.tree.where(barred, now.direction, direction), watch=watch)

    last = loops.at_most(steps, unfinished, iterate, first)
    v, obstacle = last.v, None
    if last.watch is not None:
        v = optax.tree.where(last.indefinite, last.watch.best[1], v)
        share = jnp.where(last.indefinite, 1 / trees.nonzero(trees.norm(last.direction)), 0)
        direction = packing.unpack(trees.scale(share, last.direction))
        obstacle = Obstacle(direction, last.watch.curvature * share**2, size * last.weighted_square * share)
    v = trees.scale(jnp.where(jnp.isfinite(last.square), size, jnp.nan), v)
    v = packing.unpack(v if start is None else optax.tree.add(start, v))
    return Solved(v, ~is_solved(last), last.indefinite, obstacle, last.taken)


def fixed_point(
    operator_at: Callable[[Any], Operator],
    b: Tree,
    steps: int,
    step_size: jax.Array | float,
    start: Tree = None,
    *,
    goal: chex.Numeric | None = None,
    precondition: Operator | None = None,
) -> Solved:
    """v <- v - a (H_i v - b), `steps` times or until the norm of that residual is down to `goal`."""

    def iterate(index: jax.Array, v: Tree) -> tuple[Tree, Tree]:
        residual = optax.tree.sub(operator_at(index)(v), b)
        return trees.add_scaled(v, -step_size, residual if precondition is None else precondition(residual)), residual

    start = trees.zeros(b) if start is None else start
    if goal is None:
        v = jax.lax.fori_loop(0, steps, lambda index, v: iterate(index, v)[0], start)
        return Solved(v, jnp.array(False), jnp.array(False))

    def measured(loop: tuple[Any, ...]) -> tuple[Any, ...]:
        v, residual = iterate(*loop[:2])
        return loop[0] + 1, v, trees.norm(residual)

    first = (jnp.int32(0), start, trees.norm(b) + jnp.inf)
    _, v, distance = jax.lax.while_loop(lambda loop: (loop[0] < steps) & (loop[2] > goal), measured, first)
    return Solved(v, ~(distance <= goal), jnp.array(False))


def relative_residual(product: Tree, b: Tree) -> jax.Array:
    """|Hv - b| / |b|, or |Hv| where b is zero."""
    return trees.norm(optax.tree.sub(product, b)) / trees.nonzero(trees.norm(b))


def blown_up(step_size: chex.Numeric, v: Tree, Hv: Tree, residual: jax.Array, *, symmetric: bool = True) -> Doubts:
    """Whether v <- v - a (Hv - b) has grown along a direction in which it is unstable.

    Neither sign is enough alone: one batch's b can be near zero, and one batch's curvature can be high.
    """
    unit = trees.nonzero(trees.largest(v))
    v, Hv = trees.divide((v, Hv), unit)
    strain = step_size * trees.dot(v, Hv) / trees.nonzero(trees.dot(v, v))
    is_unstable = (strain > 2) | (strain < 0)
    if not symmetric:  # v can then also spiral outwards
        is_unstable = trees.norm(optax.tree.sub(v, trees.scale(step_size, Hv))) > trees.norm(v)
    return {"linear_system": (residual > _BLOWN_UP) & is_unstable}
