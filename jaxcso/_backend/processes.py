"""Decisions that all processes of a run must take alike, whatever each one's clock and disk say."""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxcso._core.partition import Tree


def is_first() -> bool:
    return jax.process_index() == 0


def votes(*numbers: int) -> np.ndarray:
    """A row for each process. Each waits here for the others."""
    own = np.array(numbers, np.int32)
    return own[None] if jax.process_count() == 1 else np.asarray(multihost_utils.process_allgather(own))


def most(*numbers: int) -> list[int]:
    return votes(*numbers).max(axis=0).tolist()


def least(number: int) -> int:
    return int(votes(number).min())


def gathered(tree: Tree) -> Tree:
    """The tree with all of each array within this process's reach. Each process must call this."""

    def gather(leaf: Any) -> Any:
        is_spread = isinstance(leaf, jax.Array) and not (leaf.is_fully_addressable or leaf.is_fully_replicated)
        return multihost_utils.process_allgather(leaf, tiled=True) if is_spread else leaf

    return jax.tree.map(gather, tree)
