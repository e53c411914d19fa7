"""Items of `data`, checked and stacked, so that one compiled call can make many steps."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxcso._core import checks, trees
from jaxcso._core.partition import Tree, is_key, is_traced

_MOST_ITEMS, _MOST_BYTES = 1024, 2**25  # in one stack


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stack:
    """Items along a leading axis. The leaves are kept bare, since a sparse array's structure holds one item's shape."""

    columns: list[Any]
    structure: Any = dataclasses.field(metadata={"static": True})
    generators: tuple[str | None, ...] = dataclasses.field(metadata={"static": True})  # of the leaves that are keys

    def item(self, index: ArrayLike) -> Tree:
        on_host = isinstance(index, int) and not is_traced(self.columns)
        rows = [column[index].copy() for column in self.columns] if on_host else trees.row(self.columns, index)
        return self.structure.unflatten(
            jax.random.wrap_key_data(row, impl=generator) if generator else row
            for row, generator in zip(rows, self.generators, strict=True)
        )

    def only(self, index: int) -> "Stack":
        return dataclasses.replace(self, columns=[column[index : index + 1].copy() for column in self.columns])


class Stacker:
    """Copies items into stacks, and refuses any whose structure, shapes or dtypes are not the first one's."""

    def __init__(self, first: Tree) -> None:
        named, self._structure = jax.tree.flatten_with_path(first)
        self._names = [f"item{jax.tree_util.keystr(path)}" for path, _ in named]
        arrays = [_on_host(name, leaf) for name, (_, leaf) in zip(self._names, named, strict=True)]
        self._given = [(array.shape, array.dtype) for array, _ in arrays]
        self._kinds = [_kind(*array) for array in arrays]
        self._narrowed = {number for number, (array, _) in enumerate(arrays) if _is_narrowed(array)}

    def capacity(self) -> int:
        """How many items a stack may hold."""
        fitting = max(1, _MOST_BYTES // max(1, trees.size_in_bytes(self.empty(1))))
        return min(_MOST_ITEMS, 2 ** (fitting.bit_length() - 1))

    def empty(self, count: int) -> Stack:
        columns = [np.zeros((count, *shape), dtype) for shape, dtype, _ in self._kinds]
        return Stack(columns, self._structure, tuple(generator for _, _, generator in self._kinds))

    def alone(self, item: Tree) -> Stack:
        stack = self.empty(1)
        self.write(stack, 0, item)
        return stack

    def write(self, stack: Stack, index: int, item: Tree) -> None:
        leaves = self._checked(item)
        for column, leaf in zip(stack.columns, leaves, strict=True):
            column[index] = leaf
        for number in self._narrowed:
            if (stack.columns[number][index] != leaves[number]).any():
                raise OverflowError(
                    f"data gave {self._names[number]} an integer that does not fit {self._kinds[number][1]}, which JAX "
                    'computes in. Subtract an offset in the loader, or call jax.config.update("jax_enable_x64", True).'
                )

    def _checked(self, item: Tree) -> list[np.ndarray]:
        """The item's leaves. This runs at every step, and for a tiny model it costs as much as the step."""
        structure: Any
        leaves, structure = jax.tree_util.tree_flatten(item)
        if structure != self._structure:
            raise ValueError(
                f"data gave an item of the structure {structure}, after items of {self._structure}. "
                "Give every item the same keys and containers, with zeros and a mask for what it lacks."
            )
        for number, leaf in enumerate(leaves):
            if type(leaf) is not np.ndarray or (leaf.shape, leaf.dtype) != self._given[number]:
                leaves[number] = self._converted(number, leaf)
        return leaves

    def _converted(self, number: int, leaf: Any) -> np.ndarray:
        array, generator = _on_host(self._names[number], leaf)
        found, wanted = _kind(array, generator), self._kinds[number]
        if found[0] != wanted[0]:
            raise ValueError(
                f"data gave {self._names[number]} the shape {found[0]}, after {wanted[0]}, and the step is compiled "
                "for one shape. Drop a short last batch (drop_remainder=True in Grain, drop_last=True in PyTorch), "
                "or pad every item to one shape and mask the loss."
            )
        if found != wanted:
            raise ValueError(
                f"data gave {self._names[number]} the dtype {found[2] or found[1]}, after {wanted[2] or wanted[1]}, "
                "and the step is compiled for one dtype. Cast it in the loader."
            )
        if _is_narrowed(array):
            self._narrowed.add(number)
        return array


def _is_narrowed(array: np.ndarray) -> bool:
    return array.dtype.kind in "iu" and array.itemsize > _kind(array, None)[1].itemsize


def _on_host(name: str, leaf: Any) -> tuple[np.ndarray, str | None]:
    """A leaf as a NumPy array, and its generator if it is a key."""
    if isinstance(leaf, jax.core.Tracer):
        raise ValueError(
            f"data is read on the host, and its {name} is traced, as inside jit or vmap. Call run outside them, or "
            "leave data out and index the array in a sampler."
        )
    if isinstance(leaf, jax.Array) and is_key(leaf):
        return np.asarray(jax.random.key_data(leaf)), str(jax.random.key_impl(leaf))
    array = np.asarray(leaf)
    if array.dtype.kind not in "biufc" and not jnp.issubdtype(array.dtype, jnp.number):
        raise TypeError(
            f"data must give pytrees of arrays of numbers, but its {name} is {checks.describe(leaf)}. "
            "Encode that entry as numbers in the loader, or drop it."
        )
    return array, None


def _kind(array: np.ndarray, generator: str | None) -> tuple[tuple[int, ...], np.dtype, str | None]:
    return array.shape, jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("=")), generator
