"""JAX's default random generator, bit for bit, as one vectorised pass for each operation."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcso._tracing.traced import unfused

GENERATOR = "threefry2x32"
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_SHORT_AXIS = 32
_PARITY = np.uint32(0x1BD11BDA)


def _threefry(first: jax.Array, second: jax.Array, counter: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Salmon et al., Parallel Random Numbers: As Easy as 1, 2, 3 (2011), on the counter (0, counter)."""
    first, second, counter = jnp.broadcast_arrays(first, second, counter)
    schedule = (first, second, first ^ second ^ _PARITY)
    full = functools.cache(functools.partial(lax.full_like, first))  # shared, so that there is less to compile
    a, b = first, counter + second
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            a = lax.add(a, b)
            rotated = lax.shift_left(b, full(distance)), lax.shift_right_logical(b, full(32 - distance))
            b = lax.bitwise_xor(a, lax.bitwise_or(*rotated))
        a, b = a + schedule[group % 3], b + schedule[(group + 1) % 3] + full(group)
    return a, b


def _count_through(keys: jax.Array, shape: tuple[int, ...], finish: Callable[..., jax.Array]) -> jax.Array:
    words, count = jax.random.key_data(keys).reshape(-1, 2), math.prod(shape)
    # XLA vectorises along the last axis, and a short one leaves much of each vector empty.
    keys_last = 1 < count < _SHORT_AXIS < keys.size
    key_axis = 1 if keys_last else 0

    def hash_all(halves: tuple[jax.Array, jax.Array]) -> jax.Array:
        first, second = (jnp.expand_dims(half, 1 - key_axis) for half in halves)
        return finish(*_threefry(first, second, jnp.expand_dims(lax.iota(jnp.uint32, count), key_axis)))

    # XLA takes a hash for cheap, and would repeat it inside every broadcast of its result.
    hashed = unfused(hash_all, (words[:, 0], words[:, 1])).swapaxes(0, key_axis)
    return hashed.reshape((*keys.shape, *shape, *hashed.shape[2:]))


def _bits(keys: jax.Array, *, shape: tuple[int, ...], bit_width: int) -> jax.Array:
    return _count_through(keys, shape, lax.bitwise_xor if bit_width == 32 else _join)


def _join(high: jax.Array, low: jax.Array) -> jax.Array:
    return (high.astype(jnp.uint64) << 32) | low.astype(jnp.uint64)


def _split(keys: jax.Array, *, shape: tuple[int, ...]) -> jax.Array:
    return jax.random.wrap_key_data(_count_through(keys, shape, _pair), impl=GENERATOR)


def _fold_in(keys: jax.Array, data: jax.Array) -> jax.Array:
    def hash_all(inputs: tuple[jax.Array, jax.Array]) -> jax.Array:
        words, counters = inputs
        return _pair(*_threefry(words[..., 0], words[..., 1], counters))

    hashed = unfused(hash_all, (jax.random.key_data(keys), data.astype(jnp.uint32)))
    return jax.random.wrap_key_data(hashed, impl=GENERATOR)


def _pair(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.where(np.array([True, False]), a[..., None], b[..., None])  # a stack would compile the hash twice


RULES: dict[str, Callable[..., jax.Array]] = {"random_bits": _bits, "random_split": _split, "random_fold_in": _fold_in}
