"""Restarted GMRES, for systems that are not symmetric."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxcso._core import trees
from jaxcso._core.partition import Tree, is_traced
from jaxcso.bilevel._linear import Operator, Solved

# A slowly mixing chain needs a long cycle, so the basis is as long as this many entries allow.
_BASIS_ENTRIES, _SHORTEST, _LONGEST = 2**21, 32, 512
_BLOCK = 16  # rows of the basis. Only the blocks in use are read
_STALLED = 0.99  # the share of the residual that a useless cycle leaves
_ROUNDING_UNITS = 16


class _Arnoldi(NamedTuple):
    """With Q the rotations so far, Q times the Hessenberg matrix is `triangle`."""

    taken: jax.Array
    basis: jax.Array
    triangle: jax.Array  # by columns
    rotations: jax.Array  # their cosines and sines
    target: jax.Array  # Q e_1. Entry number `taken` is the residual
    gain: jax.Array  # the largest norm of a product
    is_spent: jax.Array  # whether the space has stopped growing
    is_flat: jax.Array  # whether it holds a vector that the matrix sends to zero


class _Cycles(NamedTuple):
    taken: jax.Array
    v: jax.Array
    residual: jax.Array
    rounding: jax.Array  # of the residual
    is_stalled: jax.Array
    is_flat: jax.Array


def gmres(operator: Operator, b: Tree, steps: Any, start: Tree = None, *, goal: Any = 0.0, flat: float = 0.0) -> Solved:
    """At most `steps` steps. It stops once the residual's norm is down to `goal` or to rounding, or stops falling.

    `indefinite` tells whether it stopped short at a direction whose gain is below `flat`, as a share of the largest.
    """
    flat_b, unravel = trees.ravel(b)
    size, epsilon = trees.largest(flat_b), trees.epsilon(b)
    unit = trees.nonzero(size)  # at this scale no square overflows or underflows
    flat_b, goal = flat_b / unit, goal / unit
    longest = min(max(_BASIS_ENTRIES // flat_b.size, _SHORTEST), _LONGEST, flat_b.size)
    longest = longest if is_traced(steps) else min(longest, steps)

    def times(v: jax.Array) -> jax.Array:
        return trees.ravel(operator(unravel(v)))[0]

    def is_solved(now: _Cycles) -> jax.Array:
        return jnp.linalg.norm(now.residual) <= jnp.maximum(goal, now.rounding)

    def cycle(now: _Cycles) -> _Cycles:
        before = jnp.linalg.norm(now.residual)
        share = jnp.maximum(goal / before, epsilon)
        change, end = _cycle(times, now.residual / before, longest, steps - now.taken, share, flat)
        v = now.v + before * change
        residual = flat_b - times(v)
        after, is_flat = jnp.linalg.norm(residual), end.is_flat | (flat * end.gain * jnp.linalg.norm(change) > 1)
        is_worse = (after > before) | (flat * end.gain * jnp.linalg.norm(change) > 1)
        v, residual = jnp.where(is_worse, now.v, v), jnp.where(is_worse, now.residual, residual)
        rounding = _ROUNDING_UNITS * epsilon * (jnp.linalg.norm(flat_b) + end.gain * jnp.linalg.norm(v))
        return _Cycles(now.taken + end.taken, v, residual, rounding, is_flat | ~(after < _STALLED * before), is_flat)

    v = jnp.zeros_like(flat_b) if start is None else trees.ravel(start)[0] * (size != 0) / unit
    residual, no = flat_b if start is None else flat_b - times(v), jnp.array(False)
    first = _Cycles(jnp.int32(0), v, residual, jnp.zeros_like(size), no, no)
    last = jax.lax.while_loop(lambda now: (now.taken < steps) & ~is_solved(now) & ~now.is_stalled, cycle, first)
    v = last.v * jnp.where(jnp.isfinite(last.residual).all(), size, jnp.nan)
    return Solved(unravel(v), ~is_solved(last), last.is_flat & ~is_solved(last))


def _cycle(
    times: Callable[[jax.Array], jax.Array], b: jax.Array, longest: int, steps: Any, goal: jax.Array, flat: float
) -> tuple[jax.Array, _Arnoldi]:
    """The v of least residual in a Krylov space of b, which has the norm 1."""
    rows, epsilon = -(-(longest + 1) // _BLOCK) * _BLOCK, trees.epsilon(b)

    def iterate(now: _Arnoldi) -> _Arnoldi:
        k, blocks = now.taken, now.taken // _BLOCK + 1

        def remove_block(turn: jax.Array, found: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            block = trees.row(now.basis.reshape(-1, _BLOCK, b.size), turn % blocks)
            parts = block @ found[0]
            return found[0] - parts @ block, found[1].at[turn % blocks].add(parts)

        product = times(now.basis[k])
        gain = jnp.maximum(now.gain, jnp.linalg.norm(product))
        # The second pass removes what the rounding of the first left.
        rest, parts = jax.lax.fori_loop(0, 2 * blocks, remove_block, (product, zeros.reshape(-1, _BLOCK)))

        def rotate(i: jax.Array, column: jax.Array) -> jax.Array:
            (cosine, sine), (upper, lower) = now.rotations[i], jax.lax.dynamic_slice_in_dim(column, i, 2)
            pair = jnp.stack([cosine * upper + sine * lower, cosine * lower - sine * upper])
            return jax.lax.dynamic_update_slice_in_dim(column, pair, i, 0)

        column, below = jax.lax.fori_loop(0, k, rotate, parts.ravel()), jnp.linalg.norm(rest)
        pivot = jnp.hypot(column[k], below)
        is_flat = pivot <= flat * gain
        cosine, sine = column[k] / trees.nonzero(pivot), below / trees.nonzero(pivot)
        return _Arnoldi(
            jnp.where(is_flat, k, k + 1),
            now.basis.at[k + 1].set(rest / trees.nonzero(below)),
            now.triangle.at[k].set(column.at[k].set(jnp.where(is_flat, 1, pivot))),
            now.rotations.at[k].set(jnp.stack([cosine, sine])),
            now.target.at[k + 1].set(-sine * now.target[k]).at[k].multiply(cosine),
            gain,
            is_flat | ~(below > epsilon * gain),
            is_flat,
        )

    def unfinished(now: _Arnoldi) -> jax.Array:
        return (now.taken < jnp.minimum(longest, steps)) & (jnp.abs(now.target[now.taken]) > goal) & ~now.is_spent

    zeros, no = jnp.zeros(rows, b.dtype), jnp.array(False)
    basis, rotations = jnp.zeros((rows, b.size), b.dtype).at[0].set(b), jnp.zeros((rows, 2), b.dtype)
    first = _Arnoldi(jnp.int32(0), basis, jnp.eye(rows, dtype=b.dtype), rotations, zeros.at[0].set(1), zeros[0], no, no)
    end = jax.lax.while_loop(unfinished, iterate, first)
    target = jnp.where(jnp.arange(rows, dtype=jnp.int32) < end.taken, end.target, 0)
    return jax.scipy.linalg.solve_triangular(end.triangle, target, trans="T", lower=True) @ end.basis, end
