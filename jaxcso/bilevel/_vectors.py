"""Trees like y as vectors, so that the equations of a solve read as equations."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxcso._core import trees
from jaxcso._core.packing import Packing
from jaxcso.bilevel._problem import Y

MOST_DENSE_ENTRIES = 256  # of y. Above it, no matrix is formed
_SETTLED = 0.5  # the largest change of a unit's logarithm


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Vector:
    """Arithmetic is entry by entry, with another vector or a scalar, and `@` is the inner product."""

    parts: list[jax.Array]

    def map(self, function: Callable[..., jax.Array], *others: Any) -> "Vector":
        columns = [other.parts if isinstance(other, Vector) else [other] * len(self.parts) for other in others]
        return Vector([function(*entries) for entries in zip(self.parts, *columns, strict=True)])

    def __add__(self, other: Any) -> "Vector":
        return self.map(operator.add, other)

    def __sub__(self, other: Any) -> "Vector":
        return self.map(operator.sub, other)

    def __mul__(self, other: Any) -> "Vector":
        return self.map(operator.mul, other)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> "Vector":
        return self.map(operator.truediv, other)

    def __pow__(self, power: float) -> "Vector":
        return self.map(operator.pow, power)

    def __neg__(self) -> "Vector":
        return self.map(operator.neg)

    def __abs__(self) -> "Vector":
        return self.map(jnp.abs)

    def __matmul__(self, other: "Vector") -> jax.Array:
        return trees.dot(self, other)

    def norm(self) -> jax.Array:
        return trees.norm(self)

    def max(self) -> jax.Array:
        return functools.reduce(jnp.maximum, (part.max(initial=-jnp.inf) for part in self.parts))

    def min(self) -> jax.Array:
        return -(-self).max()


class Space:
    """Goes between trees like y, in float32 or wider, and vectors. A large leaf stays apart, and keeps its sharding."""

    def __init__(self, y: Y, most_dense: int = MOST_DENSE_ENTRIES) -> None:
        self._like = jax.eval_shape(trees.widen, y)
        self.size = optax.tree.size(y)
        self.is_small = self.size <= most_dense
        dtypes = sorted((leaf.dtype for leaf in jax.tree.leaves(self._like)), key=lambda dtype: dtype.itemsize)
        self.narrowest, self.dtype = dtypes[0], dtypes[-1]
        self.epsilon, self.smallest = float(np.finfo(dtypes[0]).eps), float(np.finfo(dtypes[0]).tiny)
        self._packing = Packing.of(self._in_one_dtype(y))
        self._unravel = trees.ravel(self._in_one_dtype(y))[1] if self.is_small else None

    def vector(self, tree: Y) -> Vector:
        tree = self._in_one_dtype(tree)
        return Vector([trees.ravel(tree)[0]] if self.is_small else self._packing.pack(tree))

    def tree(self, vector: Vector) -> Y:
        tree = self._unravel(vector.parts[0]) if self._unravel else self._packing.unpack(vector.parts)
        return trees.cast_like(tree, self._like)

    def _in_one_dtype(self, tree: Y) -> Y:
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, self.dtype), tree)


def generic(like: Vector, seed: Any = 0) -> Vector:
    """Entries between -1 and 1, in no special direction. A hash compiles far quicker than a random generator."""

    def scrambled(number: int, part: jax.Array) -> jax.Array:
        bits = jnp.arange(part.size, dtype=jnp.uint32).reshape(part.shape)
        bits += (jnp.asarray(seed).astype(jnp.uint32) + np.uint32(64 * number + 1)) * np.uint32(0x9E3779B1)
        for multiplier in (0x85EBCA6B, 0xC2B2AE35):
            bits = (bits ^ (bits >> 15)) * np.uint32(multiplier)
        return (bits >> 8).astype(part.dtype) / 2**23 - 1

    return Vector([scrambled(number, part) for number, part in enumerate(like.parts)])


def typical_size(operator: Callable[[Vector], Vector], like: Vector) -> Vector:
    """The size of each row of a matrix, from its products with four generic vectors."""
    return jax.lax.fori_loop(0, 4, lambda seed, total: total + abs(operator(generic(like, seed))) / 2, like * 0)


def equilibrated(H: Callable[[Vector], Vector], root: Vector, rounds: Any) -> Vector:
    """Units in which the rows of a symmetric matrix have about the size 1, from earlier ones. It may end early."""

    def rescale(loop: tuple[Any, Vector]) -> tuple[Any, Vector]:
        left, root = loop
        new = rescaled(root, typical_size(lambda v: H(v / root) / root, root))
        is_settled = abs((new / root).map(jnp.log)).max() < _SETTLED
        return jnp.where(is_settled, 0, left - 1), new

    return jax.lax.while_loop(lambda loop: loop[0] > 0, rescale, (jnp.asarray(rounds, jnp.int32), root))[1]


def rescaled(root: Vector, curvature: Vector) -> Vector:
    return root.map(lambda old, new: jnp.where(new > jnp.finfo(new.dtype).tiny, old * jnp.sqrt(new), old), curvature)
