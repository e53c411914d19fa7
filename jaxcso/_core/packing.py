"""Joins a tree's many small leaves into one vector. Arithmetic on a tree compiles a kernel for each leaf."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jaxcso._core.partition import Tree

Packed: TypeAlias = list[jax.Array]  # the joined vector, if there is one, and then the leaves that stay apart

_FEWEST_LEAVES = 8
_LARGEST_LEAF = 2**14  # a larger one is not worth copying, and may be sharded


@dataclasses.dataclass(frozen=True)
class Packing:
    structure: Any
    joined: dict[int, tuple[int, ...]]  # the shapes, by the leaves' positions

    @classmethod
    def of(cls, tree: Tree) -> "Packing":
        leaves, structure = jax.tree.flatten(tree)
        types = map(jax.typeof, leaves)
        small = {i: each for i, each in enumerate(types) if each.size <= _LARGEST_LEAF and not any(each.sharding.spec)}
        dtype = next((each.dtype for each in small.values()), None)
        joined = {i: each.shape for i, each in small.items() if each.dtype == dtype}
        return cls(structure, joined if len(joined) >= _FEWEST_LEAVES else {})

    def pack(self, tree: Tree) -> Packed:
        leaves = self.structure.flatten_up_to(tree)
        apart = [leaf for i, leaf in enumerate(leaves) if i not in self.joined]
        return [jax.lax.concatenate([jnp.ravel(leaves[i]) for i in self.joined], 0), *apart] if self.joined else apart

    def unpack(self, packed: Packed) -> Tree:
        apart = iter(packed)
        pieces = iter(jax.lax.split(next(apart), self._sizes) if self.joined else ())
        return self.structure.unflatten(
            next(pieces).reshape(self.joined[i]) if i in self.joined else next(apart)
            for i in range(self.structure.num_leaves)
        )

    def on_packed(self, function: Callable[[Tree], Tree]) -> Callable[[Packed], Packed]:
        return lambda packed: self.pack(function(self.unpack(packed)))

    @property
    def _sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.joined.values()]


def packed(tree: Tree) -> Packed:
    return Packing.of(tree).pack(tree)
