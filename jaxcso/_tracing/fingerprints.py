"""Lists of numbers that tell one program or tree from another, but not from itself on another machine."""

import zlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.extend import core

from jaxcso._core.partition import Tree, is_array, is_key
from jaxcso._tracing.traced import Traced

_ROUNDING = 1e-5  # data that was prepared on another machine differs in its last digits
_BLOCK = 2**18
_ODD = np.uint64(0x9E3779B97F4A7C15)


def fingerprint(function: Traced) -> list[float]:
    """Of what it computes from which numbers and arrays, whatever the order of its lines and whatever is unused."""
    constants: list[tuple[int, list[float]]] = []
    operations = _hash(function.closed, constants)
    return [operations, *(number for _, numbers in sorted(constants) for number in numbers)]


def sketch(tree: Tree) -> list[float]:
    return [number for leaf in jax.tree.leaves(tree) for number in _sketch(leaf)]


def agree(first: list[float], second: list[float]) -> bool:
    return len(first) == len(second) and np.allclose(first, second, rtol=0, atol=_ROUNDING, equal_nan=True)


def _hash(program: Any, constants: list[tuple[int, list[float]]]) -> int:
    """Names each value by how it is made, and notes each constant under the name of its use."""
    jaxpr = getattr(program, "jaxpr", program)
    names: dict[Any, Any] = {variable: index for index, variable in enumerate(jaxpr.invars)}
    known = dict(zip(jaxpr.constvars, map(_sketch, getattr(program, "consts", ())), strict=False))

    def name_of(what: Any, atoms: list[Any]) -> int:
        name = zlib.crc32(repr((what, [None if _is_literal(atom) else names.get(atom) for atom in atoms])).encode())
        for position, atom in enumerate(atoms):
            if _is_literal(atom) or atom in known:
                constants.append((name + position, _sketch(atom.val) if _is_literal(atom) else known[atom]))
        return name

    for equation in reversed(list(_needed_backwards(jaxpr))):
        parts = jax.tree.leaves(dict(equation.params))
        numbers = [part for part in parts if type(part) in (int, float)]
        bodies = [_hash(part, constants) for part in parts if isinstance(part, core.Jaxpr | core.ClosedJaxpr)]
        name = name_of((equation.primitive.name, numbers, bodies), equation.invars)
        names |= {variable: (name, index) for index, variable in enumerate(equation.outvars)}
    return name_of("results", jaxpr.outvars)


def _needed_backwards(jaxpr: Any) -> Iterator[Any]:
    needed = {atom for atom in jaxpr.outvars if not _is_literal(atom)}
    for equation in reversed(jaxpr.eqns):
        if needed.intersection(equation.outvars):
            needed.update(atom for atom in equation.invars if not _is_literal(atom))
            yield equation


def _is_literal(atom: Any) -> bool:
    return isinstance(atom, core.Literal)


def _sketch(value: Any) -> list[float]:
    """The sizes of an array's columns, and its entries in those units: a large column must not hide a small one."""
    if is_array(value) and is_key(value):
        value = jax.random.key_data(value)
    if isinstance(value, jax.Array) and not (value.is_fully_addressable or value.is_fully_replicated):
        value = multihost_utils.process_allgather(value, tiled=True)
    array = np.asarray(value)
    array = np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array
    if array.size == 0:
        return []
    table = array.reshape(-1, array.shape[-1] if array.ndim > 1 else 1)
    rows = max(1, _BLOCK // table.shape[1])
    sizes, sums = np.zeros((2, table.shape[1]))
    for first in range(0, len(table), rows):
        block = np.nan_to_num(table[first : first + rows].astype(float), posinf=0, neginf=0)
        sizes += np.abs(block).sum(axis=0) / len(table)
        sums += (block * _weights(first * table.shape[1], block.size).reshape(block.shape)).sum(axis=0)
    sizes[sizes == 0] = 1
    return [
        float(np.log(sizes) @ _weights(0, sizes.size) / sizes.size**0.5),
        float((sums / sizes).sum() / table.size**0.5),
    ]


def _weights(first: int, count: int) -> np.ndarray:
    """Like random ones of either sign, under which rounding errors cancel and a change of order does not."""
    words = np.arange(first + 1, first + count + 1, dtype=np.uint64) * _ODD
    words = (words ^ (words >> np.uint64(29))) * _ODD
    return np.where(words >> np.uint64(63), -1.0, 1.0) * (0.5 + (words >> np.uint64(47) & np.uint64(0xFFFF)) / 0xFFFF)
