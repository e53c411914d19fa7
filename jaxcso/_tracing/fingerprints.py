"""Lists of numbers that tell one program or tree from another, but not from itself on another machine."""

import zlib
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxcso._core.partition import Tree, is_array, is_key
from jaxcso._tracing.traced import Traced

_ROUNDING = 1e-5  # data that was prepared on another machine differs in its last digits
_BLOCK = 2**16


def fingerprint(function: Traced) -> list[float]:
    """Of its operations, and of the numbers and arrays that it closes over."""
    operations = [
        (equation.primitive.name, *(value for value in equation.params.values() if type(value) in (int, float)))
        for equation in function.equations()
    ]
    return [float(zlib.crc32(repr(operations).encode())), *_sketches(function.all_constants())]


def sketch(tree: Tree) -> list[float]:
    return _sketches(jax.tree.leaves(tree))


def agree(first: list[float], second: list[float]) -> bool:
    return len(first) == len(second) and np.allclose(first, second, rtol=_ROUNDING, atol=0, equal_nan=True)


def _sketches(values: Iterable[Any]) -> list[float]:
    """A number stands for itself. An array gives two sums in which nothing cancels, and in which order counts."""
    numbers: list[float] = []
    for value in values:
        if is_array(value) and is_key(value):
            value = jax.random.key_data(value)
        if isinstance(value, jax.Array) and not (value.is_fully_addressable or value.is_fully_replicated):
            value = multihost_utils.process_allgather(value, tiled=True)
        entries = np.asarray(value).ravel()
        entries = entries.view(entries.real.dtype) if entries.dtype.kind == "c" else entries
        if entries.size <= 1:
            numbers += entries.astype(float).tolist()
            continue
        sums = np.zeros(2)
        for first in range(0, entries.size, _BLOCK):
            block = entries[first : first + _BLOCK].astype(float)
            weights = np.arange(first + 1, first + block.size + 1) * 0.618034 % 1
            block = np.where(np.isfinite(block), block, 0) * weights
            sums += np.maximum(block, 0).sum(), np.minimum(block, 0).sum()
        numbers += sums.tolist()
    return numbers
