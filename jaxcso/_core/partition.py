"""Separates the floating-point leaves of a pytree, which methods work on, from the leaves that pass through."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

Tree: TypeAlias = Any

_FLOAT, _ARRAY = "float", "array"


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def is_float(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.floating) if is_array(leaf) else isinstance(leaf, float)


def is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def is_traced(tree: Tree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


class Static:
    """Any Python object as a cache key: by value where it hashes, otherwise by identity."""

    def __init__(self, value: Any) -> None:
        self.value = value
        try:
            hash(value)
            self._identity: Any = (type(value), value)
        except TypeError:
            self._identity = id(value)

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._identity == other._identity

    def __repr__(self) -> str:
        return repr(self.value)


@dataclasses.dataclass(frozen=True)
class _Bytes:
    """The slot of a counter, a flag or a key that changes along with the floats, and so travels as a float a byte."""

    dtype: Any

    def encode(self, leaf: Any) -> Any:
        words = jax.random.key_data(leaf) if is_key(self) else leaf.astype(self.dtype)
        return words[..., None].view(np.uint8).astype(float)

    def decode(self, floats: Any) -> Any:
        words = floats.round().astype(np.uint8).view(np.uint32 if is_key(self) else self.dtype)[..., 0]
        return jax.random.wrap_key_data(words, dtype=self.dtype) if is_key(self) else words


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Skeleton:
    """A pytree without its floats. It crosses `jit` and `scan` even when it holds functions."""

    arrays: list[Any]
    structure: Any = dataclasses.field(metadata={"static": True})
    slots: tuple[str | Static | _Bytes, ...] = dataclasses.field(metadata={"static": True})

    def fill(self, floats: Tree) -> Tree:
        """The whole tree, with these floats in their places."""
        return self._build(floats, lambda array: array, lambda static: static)

    def as_gradient(self, floats: Tree) -> Tree:
        """A gradient for the whole tree: zeros at integer and boolean arrays, None where arithmetic has no meaning."""
        return self._build(floats, lambda array: None if is_key(array) else jnp.zeros_like(array), lambda _: None)

    def select(self, tree: Tree) -> Tree:
        """The entries of a like-shaped tree, such as a gradient, that stand where the floats do."""
        return self.structure.unflatten(
            slot.encode(entry) if isinstance(slot, _Bytes) else entry if slot == _FLOAT else None
            for entry, slot in zip(self.structure.flatten_up_to(tree), self.slots, strict=True)
        )

    def _build(self, floats: Tree, on_array: Callable[[Any], Any], on_static: Callable[[Any], Any]) -> Tree:
        sources = {_FLOAT: iter(jax.tree.leaves(floats)), _ARRAY: map(on_array, self.arrays)}

        def leaf(slot: str | Static | _Bytes) -> Any:
            if isinstance(slot, _Bytes):
                return slot.decode(next(sources[_FLOAT]))
            return on_static(slot.value) if isinstance(slot, Static) else next(sources[slot])

        return self.structure.unflatten(map(leaf, self.slots))


def split(tree: Tree) -> tuple[Tree, Skeleton]:
    """The tree's floats, as JAX arrays with None in the other places, and its skeleton."""
    leaves, structure = jax.tree.flatten(tree)
    floats: list[jax.Array | None] = []
    arrays: list[jax.Array] = []
    slots: list[str | Static] = []
    for leaf, in_module in zip(leaves, _inside_equinox_module(tree), strict=True):
        # In an Equinox module a Python float is a setting, such as a dropout rate.
        if is_float(leaf) and (is_array(leaf) or not in_module):
            floats.append(strongly_typed(leaf))
            slots.append(_FLOAT)
            continue
        floats.append(None)
        slots.append(_ARRAY if is_array(leaf) else Static(leaf))
        if is_array(leaf):
            arrays.append(leaf)
    return jax.tree.unflatten(structure, floats), Skeleton(arrays, structure, tuple(slots))


def paired(skeleton: Skeleton, state: Tree) -> Skeleton:
    """The skeleton of (tree, state), in which every array of the state counts among the floats."""
    leaves, structure = jax.tree.flatten(state)
    slots = (_FLOAT if is_float(leaf) else _Bytes(leaf.dtype) if is_array(leaf) else Static(leaf) for leaf in leaves)
    pair = jax.tree_util.treedef_tuple([skeleton.structure, structure])
    return Skeleton(skeleton.arrays, pair, (*skeleton.slots, *slots))


def split_parameters(tree: Tree, name: str) -> tuple[Tree, Skeleton]:
    """`split` for a tree that is to be optimised."""
    floats, skeleton = split(tree)
    leaves = jax.tree.leaves(tree)
    if any(jnp.iscomplexobj(leaf) for leaf in leaves if is_array(leaf) or isinstance(leaf, complex)):
        raise TypeError(f"{name} has complex leaves, which are not supported. Store real and imaginary parts apart.")
    if not jax.tree.leaves(floats):
        kinds = sorted({str(leaf.dtype) if is_array(leaf) else type(leaf).__name__ for leaf in leaves})
        raise TypeError(
            f"{name} has no floating-point leaf to optimise; got {', '.join(kinds) or 'an empty tree'}. "
            "Write 1.0 for 1, or cast with jnp.asarray(..., float)."
        )
    paths = jax.tree.leaves_with_path(tree) if any(type(leaf) is int for leaf in leaves) else []
    for (path, leaf), in_module in zip(paths, _inside_equinox_module(tree) if paths else [], strict=True):
        if type(leaf) is int and not in_module:
            raise TypeError(
                f"{name} has the Python int {leaf} at {jax.tree_util.keystr(path)}, which would never move. Write "
                f"{leaf}.0 to optimise it. To keep it fixed, close over it, or write jnp.int32({leaf})."
            )
    return floats, skeleton


def strongly_typed(leaf: Any) -> jax.Array:
    array = jnp.asarray(leaf)
    return jax.lax.convert_element_type(array, array.dtype) if jax.typeof(array).weak_type else array


def _inside_equinox_module(tree: Tree) -> list[bool]:
    module = getattr(sys.modules.get("equinox"), "Module", ())
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, module))
    return [isinstance(node, module) for node in nodes for _ in jax.tree.leaves(node)]
