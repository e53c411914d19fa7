"""Finds a damping near the least that makes the inner Hessian positive definite, from one run of Lanczos's method."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxcso._core import checks, trees
from jaxcso.bilevel._problem import BilevelProblem, is_constrained
from jaxcso.bilevel._vectors import Vector, equilibrated, generic
from jaxcso.bilevel.solvers._settled import FIRST_ROUNDS

_MOST_STEPS = 256
_MARGIN = 2.0  # over the least damping, at which the system would be singular
_UNSEEN = 0.05  # about the chance of missing an eigenvalue at minus the damping. It falls fast for lower ones
_FLAT_UNITS = 16


def checked_damping(damping: Any, problem: Any) -> Any:
    """A number, or None for "auto"."""
    if not isinstance(damping, str):
        return checks.positive("damping", damping, or_zero=True)
    if damping != "auto":
        raise ValueError(f'damping is {damping!r}. Pass a number, zero or more, or "auto".')
    if isinstance(problem, BilevelProblem) and (problem.inner_root is not None or is_constrained(problem)):
        raise ValueError(
            'damping="auto" makes a Hessian positive definite, and the system of an inner_root or of constraints need '
            "not be. Leave damping out, or pass a number."
        )
    return None


class _Lanczos(NamedTuple):
    taken: jax.Array
    previous: Vector
    current: Vector
    diagonal: jax.Array
    beside: jax.Array
    lowest: jax.Array  # of the eigenvalues found so far, which is above the true one
    largest: jax.Array  # of their sizes
    is_done: jax.Array


def least_damping(H: Callable[[Vector], Vector], like: Vector, epsilon: float) -> jax.Array:
    """Zero if H is positive definite. Otherwise up to twice the least, and enough for the dtype to solve the system."""
    ones = like.map(jnp.ones_like)

    def is_positive(found: _Lanczos) -> jax.Array:
        return found.lowest > _FLAT_UNITS * epsilon * found.largest

    def look_in_own_units() -> jax.Array:
        """In raw units a soft direction looks flat. Scaling changes no eigenvalue's sign."""
        root = equilibrated(H, ones, FIRST_ROUNDS)
        return is_positive(_extremes(lambda v: H(v / root) / root, ones, epsilon))

    found = _extremes(H, ones, epsilon)
    damping = _enough(found.lowest, found.largest, epsilon)
    is_clear = is_positive(found) | (damping <= -_MARGIN * found.lowest)
    return jnp.where(jax.lax.cond(is_clear, lambda: is_positive(found), look_in_own_units), 0, damping)


def _enough(lowest: jax.Array, largest: jax.Array, epsilon: float) -> jax.Array:
    return jnp.maximum(-_MARGIN * lowest, epsilon**0.5 * largest)


def _extremes(H: Callable[[Vector], Vector], like: Vector, epsilon: float) -> _Lanczos:
    """It stops once a lower eigenvalue could hide only where the start has almost nothing.

    That part of the start is at most the product of the entries beside the diagonal, over the characteristic
    polynomial at the eigenvalue.
    """
    size, start = sum(part.size for part in like.parts), generic(like)
    places, zero = jnp.arange(min(_MOST_STEPS, 4 * size)), jnp.zeros((), like.parts[0].dtype)

    def step(now: _Lanczos) -> _Lanczos:
        product = H(now.current) - now.previous * jnp.where(now.taken > 0, now.beside[now.taken - 1], 0)
        diagonal = now.diagonal.at[now.taken].set(product @ now.current)
        product -= now.current * diagonal[now.taken]
        beside, used = now.beside.at[now.taken].set(product.norm()), places <= now.taken
        # Each unused place repeats the first entry, which lies between the extremes.
        inside, filled = jnp.where(used[1:], beside[:-1], 0), jnp.where(used, diagonal, diagonal[0])
        values = jnp.linalg.eigvalsh(jnp.diag(filled) + jnp.diag(inside, 1) + jnp.diag(inside, -1))
        lowest, largest = values[0], jnp.abs(values).max()
        shift = jnp.where(lowest > _FLAT_UNITS * epsilon * largest, 0, _enough(lowest, largest, epsilon))
        hidden = jnp.log(jnp.where(used, beside, filled + shift) / (values + shift)).sum()
        is_done = ~(hidden > jnp.log(_UNSEEN / size**0.5))
        following = product / trees.nonzero(beside[now.taken])
        return _Lanczos(now.taken + 1, now.current, following, diagonal, beside, lowest, largest, is_done)

    empty = jnp.zeros(places.size, zero.dtype)
    first = _Lanczos(jnp.int32(0), start * 0, start / start.norm(), empty, empty, zero, zero, jnp.array(False))
    return jax.lax.while_loop(lambda now: ~now.is_done & (now.taken < places.size), step, first)
