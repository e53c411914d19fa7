"""Reads a schedule of inner batch sizes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxcso._core import checks
from jaxcso._core.partition import is_traced


def batch_sizes(schedule: Callable[[jax.Array], Any], cap: int) -> Callable[[jax.Array], jax.Array]:
    """count -> m: the schedule rounded up and capped, or 0 where it is not positive."""
    checks.function("inner_samples", schedule, "count")
    first = schedule(jnp.zeros((), jnp.int32))
    if jnp.shape(first) != () or (not is_traced(first) and not first > 0):
        raise ValueError(
            f"The schedule inner_samples must give one positive number, but gave {first} at count 0. "
            "Counts start from 0, so write m_t = t as count + 1."
        )

    def whole(wanted: Any) -> jax.Array:
        wanted = jnp.ceil(jnp.asarray(wanted, float))
        return jnp.where(wanted >= 1, jnp.minimum(wanted.astype(jnp.int32), cap), 0)

    def in_integers(count: jax.Array) -> jax.Array:
        return whole(schedule(count))

    def in_floats(count: jax.Array) -> jax.Array:
        with jax.numpy_dtype_promotion("standard"):  # the schedule was written for an integer
            return whole(schedule(count.astype(float)))

    def without_overflow(count: jax.Array) -> jax.Array:
        # In int32, (count + 1)**2 wraps around from count 46,340. Floats only round, so a wide gap shows the wrap.
        exact, rounded = in_integers(count), in_floats(count)
        return jnp.where((exact < 1) | (jnp.abs(exact - rounded) > 1 + rounded // 1000), rounded, exact)

    try:
        jax.eval_shape(in_floats, jnp.zeros((), jnp.int32))
    except (TypeError, ValueError, IndexError):  # it needs an integer, as an index does
        return in_integers
    return without_overflow
