"""The inner draws of one outer point, and their parts."""

import dataclasses
from fractions import Fraction

import chex
import jax
import jax.numpy as jnp

from jaxcso._backend.batching import LazyStack
from jaxcso._core import checks


@dataclasses.dataclass(frozen=True)
class InnerDraws:
    """The inner draws of one outer point. `len` counts them with any padding, and a slice gives some of them."""

    stack: LazyStack
    used: jax.Array | None = None  # only so many count at this step of a schedule
    real: jax.Array | None = None  # only so many are not padding; 0 stands for an `inner_count` that cannot be right

    def __len__(self) -> int:
        return self.stack.count

    @property
    def count(self) -> chex.Numeric:
        """How many are not padding."""
        return len(self) if self.real is None else self.real

    def __getitem__(self, part: slice) -> "InnerDraws":
        """With padding, a slice takes its share of the real draws, and at least one."""
        checks.instance("An index of etas", part, slice, "a slice, such as etas[:1]")
        chosen = range(len(self))[part]
        if not chosen or chosen.step != 1:
            raise ValueError(f"etas has {len(self)} draws, and got {part}. Take one or more consecutive draws.")
        if self.real is None:
            return InnerDraws(self.stack.section(chosen.start, len(chosen)))
        start, stop = (real_cut(self.real, place, len(self)) for place in (chosen.start, chosen.stop))
        return self._window(start, jnp.maximum(stop - start, jnp.minimum(self.real, 1)), len(chosen))

    def _window(self, start: chex.Numeric, real: jax.Array, size: int) -> "InnerDraws":
        return InnerDraws(LazyStack.computed(lambda index: self.stack.take(start + index), size), real=real)


def ends(etas: InnerDraws, size: int) -> tuple[InnerDraws, InnerDraws]:
    """The first and the last `size` real draws. Where there are too few, the two overlap."""
    if etas.real is None:
        return etas[:size], etas[-size:]
    real = jnp.minimum(etas.real, size)
    return etas._window(0, real, size), etas._window(etas.real - real, real, size)


def real_cut(real: jax.Array, place: int, size: int) -> jax.Array:
    """Where a cut at `place` of `size` falls among the real draws. Two or more leave some on both sides."""
    if place == size:
        return real
    share = Fraction(place, size).limit_denominator(checks.LARGEST_COUNT // size)  # so that the product fits
    return jnp.minimum(-(-real * share.numerator // share.denominator), jnp.maximum(real - 1, 0))
