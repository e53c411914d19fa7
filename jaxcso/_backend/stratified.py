"""Keys under which any sampler's draws form a Latin hypercube.

A key holds its group's key, its index in the group, and the group's size m. `split` and `fold_in` change only the
first. At each place in the stream, the m keys of a group get one word from each of m equal ranges, in an order of that
place's own. One key alone gets independent uniform words, so each draw has the sampler's law.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any, NoReturn

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxcso._core import hardware
from jaxcso._tracing.threefry import _threefry
from jaxcso._tracing.traced import unfused

_NAME = "stratified"
_ODD = tuple(map(np.uint32, (0x9E3779B9, 0x85EBCA6B, 0xC2B2AE35, 0x27D4EB2F)))  # multipliers that spread small numbers
_MOST_ROUNDS = 18
# The vectoriser of these versions takes a time that is exponential in the length of a chain of hashes.
_CAN_UNROLL = not (0, 11) <= jax.version.__version_info__ < (0, 12, 2)


def stratified_key(key: jax.Array, group: ArrayLike, index: ArrayLike, size: ArrayLike) -> jax.Array:
    """The key of draw `index` among the `size` draws of one group. Groups are independent. The size may be traced."""
    first, second = jax.random.bits(key, (2,), jnp.uint32)
    group, index, size_word = (jnp.asarray(number).astype(jnp.uint32) for number in (group, index, size))
    data = _pack(first, second + group * _ODD[0], index, size_word)
    return jax.random.wrap_key_data(data, impl=_generator(size if isinstance(size, int) else None))


@contextlib.contextmanager
def explaining_refusals() -> Iterator[None]:
    """Names the remedy where a user's function fails on these keys, as `jax.random.poisson` does."""
    try:
        yield
    except (NotImplementedError, TypeError, ValueError) as error:
        if not any(sign in str(error) for sign in (f"key<{_NAME}", f"not {_NAME}", "key_data.shape to end with")):
            raise
        raise ValueError(
            "stratified=True gives the samplers keys of its own generator, and a function of the problem cannot take "
            f"them ({str(error).splitlines()[0]}). Pass stratified=False, or give that one draw an ordinary key: "
            "jax.random.wrap_key_data(jax.random.bits(key, (2,), 'uint32'))."
        ) from error


@functools.cache
def _generator(size: int | None) -> Any:
    """One for each size that is known when compiling, since dividing by a constant is several times as fast."""
    return jax.extend.random.define_prng_impl(
        key_shape=(4,),
        seed=_refuse_seed,
        split=lambda data, shape: _fold_in(data, _places(shape)),
        random_bits=functools.partial(_bits, size),
        fold_in=_fold_in,
        name=_NAME,
        tag=f"{_NAME}{size or ''}",
    )


def _refuse_seed(seed: jax.Array) -> NoReturn:
    raise ValueError("A stratified key cannot be made from a seed. Split the key that the sampler receives.")


def _pack(first: jax.Array, second: jax.Array, index: jax.Array, size: jax.Array) -> jax.Array:
    """Every word differs from draw to draw, so a sampler may seed a host's generator from any of them."""
    second = second + index * _ODD[1]
    first = first + second * _ODD[0]
    return jnp.stack([first, second, index + first * _ODD[2], size + second * _ODD[3]], axis=-1)


def _unpack(data: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    first, second, index, size = jnp.unstack(data)
    index, size = index - first * _ODD[2], size - second * _ODD[3]
    return first - second * _ODD[0], second - index * _ODD[1], index, size


def _fold_in(data: jax.Array, numbers: ArrayLike) -> jax.Array:
    first, second, index, size = _unpack(data)
    # XLA takes a hash for cheap, and would repeat it for every use of its result.
    first, second = unfused(lambda words: _threefry(*words), (first, second, jnp.asarray(numbers).astype(jnp.uint32)))
    return _pack(first, second, index, size)


def _bits(known_size: int | None, data: jax.Array, width: int, shape: tuple[int, ...]) -> jax.Array:
    rounds = _MOST_ROUNDS if known_size is None else min(known_size.bit_length() + 3, _MOST_ROUNDS)

    def words(data: jax.Array) -> jax.Array:
        first, second, index, size = _unpack(data)
        size = size if known_size is None else jnp.uint32(known_size)
        # Four uniform words for each place, the same for the whole group. The keys differ from that of `split`.
        high, low = _threefry(first ^ _ODD[0], second, _places(shape))
        turn, seed = _threefry(first ^ _ODD[1], second, _places(shape))
        # The turn makes a draw's stratum uniform, and the XOR its jitter, however good the shuffle and the mix are.
        place = shuffled(index, size, seed, rounds, unroll=_CAN_UNROLL or hardware.platform() != "cpu")
        stratum = _subtract_modulo(place, lax.rem(turn, size), size)
        noise = _mix(seed ^ _mix(index))
        jitter = high ^ noise
        if width == 64:
            jitter = (jitter.astype(jnp.uint64) << 32) | (low ^ _mix(noise)).astype(jnp.uint64)
        word = _within(stratum.astype(jitter.dtype), size.astype(jitter.dtype), jitter)
        return (word >> max(0, 32 - width)).astype(f"uint{width}")

    with jax.enable_x64(width == 64):  # this runs when compiling, outside any such block of the user's
        return unfused(words, data)


def _within(stratum: jax.Array, size: jax.Array, jitter: jax.Array) -> jax.Array:
    """A word in that one of `size` equal ranges. It is exactly uniform if the stratum and the jitter are.

    Turning the ranges themselves by a uniform word would be too, but one range would then span both tails.
    """
    last, offset = lax.div(-size, size), lax.div(jitter, size)  # -size wraps, so last + 1 is the ranges' width
    # Fewer than `size` words are left over above the ranges. Each stands for itself.
    return jnp.where(offset <= last, stratum * (last + 1) + offset, jitter)


def shuffled(index: jax.Array, size: jax.Array, seed: jax.Array, rounds: int, *, unroll: bool = False) -> jax.Array:
    """Where a random permutation of `size` items sends an index, without forming it. All three are uint32.

    This is swap-or-not (Hoang, Morris and Rogaway, 2012): each round pairs the items up, and tosses a coin for each
    pair. So each round halves the chance that two indices still have the distance that they started with.
    """

    def swap_or_not(_: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        index, seed = carry[0], _mix(carry[1] + _ODD[0])
        partner = _subtract_modulo(lax.rem(seed, size), index, size)
        return jnp.where(_mix(seed ^ jnp.maximum(index, partner)) >> 31 == 1, partner, index), seed

    return lax.fori_loop(0, rounds, swap_or_not, tuple(jnp.broadcast_arrays(index, seed)), unroll=unroll)[0]


def _subtract_modulo(a: jax.Array, b: jax.Array, size: jax.Array) -> jax.Array:
    difference = a - b
    return jnp.minimum(difference, difference + size)  # a negative one has wrapped to a huge one


def _mix(word: jax.Array) -> jax.Array:
    """MurmurHash3's last step: each bit of the result depends on every bit of the word."""
    word = (word ^ (word >> 16)) * _ODD[1]
    word = (word ^ (word >> 13)) * _ODD[2]
    return word ^ (word >> 16)


def _places(shape: tuple[int, ...]) -> jax.Array:
    return lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)
