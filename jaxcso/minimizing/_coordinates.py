"""x as one float64 vector on the host."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcso._core import checks, trees
from jaxcso._core.partition import Tree, is_traced, split_parameters

_FEW_ENTRIES = 32  # so few may each have units of their own; more are a table of like things


class Coordinates:
    """The floats of x, in the order of `jax.flatten_util.ravel_pytree`."""

    def __init__(self, x: Tree, name: str) -> None:
        self.floats, self.skeleton = split_parameters(x, name)
        if is_traced(x):
            raise TypeError(
                f"{name} is traced, but this call works on the host between compiled calls. Make it outside jit, vmap "
                "and grad; or use jaxcso.run, which is pure."
            )
        self._name, (self._leaves, self._structure) = name, jax.tree.flatten(self.floats)
        self._cuts = np.cumsum([leaf.size for leaf in self._leaves])[:-1]
        self.start = np.concatenate([np.asarray(leaf, float).ravel() for leaf in self._leaves])
        self.size, self.epsilon = self.start.size, trees.epsilon(self.floats)
        if not self.size or not np.isfinite(self.start).all():
            raise ValueError(f"{name} is empty, or has an entry that is not finite. Give it finite numbers.")

    def as_floats(self, x: np.ndarray) -> Tree:
        """NumPy arrays of the dtypes of x, with None at the leaves that are not floats."""
        parts = zip(np.split(x, self._cuts), self._leaves, strict=True)
        with np.errstate(over="ignore"):
            leaves = [part.reshape(leaf.shape).astype(leaf.dtype) for part, leaf in parts]
        return jax.tree.unflatten(self._structure, leaves)

    def as_tree(self, x: np.ndarray) -> Tree:
        return self.skeleton.fill(jax.tree.map(jnp.asarray, self.as_floats(x)))

    def flat(self, floats: Tree) -> np.ndarray:
        return np.concatenate([np.asarray(leaf, float).ravel() for leaf in jax.tree.leaves(floats)])

    def rounded(self, x: np.ndarray) -> np.ndarray:
        return self.flat(self.as_floats(x))

    def units(self) -> np.ndarray:
        """A first guess of each entry's scale, from the start."""
        parts = [
            np.abs(part) if part.size <= _FEW_ENTRIES else np.full(part.size, np.sqrt(np.mean(part**2)))
            for part in np.split(self.start, self._cuts)
        ]
        return np.where((units := np.concatenate(parts)) > 0, units, 1.0)

    def names(self, chosen: np.ndarray) -> list[str]:
        """Of the entries at these places."""
        paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(self.floats)]
        names = []
        for place in chosen:
            leaf = int(np.searchsorted(self._cuts, place, side="right"))
            index = np.unravel_index(place - (self._cuts[leaf - 1] if leaf else 0), self._leaves[leaf].shape)
            names.append(f"x{paths[leaf]}{list(map(int, index)) or ''}")
        return names

    def spread(self, name: str, given: Any, absent: float) -> np.ndarray:
        """A number for each entry, from a tree like x in which one number, or None, may stand for any part."""

        def fill(part: Any, below: Tree) -> list[np.ndarray]:
            if isinstance(below, jax.Array):  # a list stands for an array here
                part = jax.tree.map(lambda entry: absent if entry is None else entry, part, is_leaf=_is_none)
            elif part is not None and not jax.tree_util.all_leaves([part]):
                return jax.tree.leaves(jax.tree.map(fill, part, below, is_leaf=lambda node: node is not part))
            values = np.asarray(absent if part is None else part, float)
            return [np.broadcast_to(values, leaf.shape).ravel() for leaf in jax.tree.leaves(below)]

        try:
            values = np.concatenate(fill(given, self.floats))
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"{name} is {checks.describe(given)}, which does not fit {self._name} ({str(error).splitlines()[0]}). "
                f"Pass one number, or a tree with the structure and shapes of {self._name}."
            ) from None
        if np.isnan(values).any():
            raise ValueError(f"{name} has a NaN. Pass {absent if math.isinf(absent) else 'a number'} or None there.")
        return values


def _is_none(node: Any) -> bool:
    return node is None
