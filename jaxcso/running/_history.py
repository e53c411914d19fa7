"""The rows that a run records."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcso._core import hardware
from jaxcso._core.doubts import CAPS
from jaxcso._core.partition import is_traced
from jaxcso._core.protocol import Info, merge_extras
from jaxcso._core.trees import size_in_bytes

_MOST_ROWS = 1000
_BUFFER_ROWS, _BUFFER_BYTES = 1024, 2**22


@dataclasses.dataclass(frozen=True)
class Spacing:
    """A row follows every `every` steps, and the last step."""

    every: int
    automatic: bool

    @classmethod
    def choose(cls, record_every: int | None, steps: int) -> "Spacing":
        if record_every is not None:
            return cls(record_every, False)
        every = 1
        while steps > every * _MOST_ROWS:  # powers of ten nest, so a longer run's rows are among a shorter one's
            every *= 10
        return cls(every, True)

    def rows(self, start: int, stop: int, *, final: bool) -> int:
        return stop // self.every - start // self.every + (final and stop % self.every != 0)


def make_row(step: jax.Array, samples: jax.Array, info: Info, evaluated: Any) -> dict[str, Any]:
    row = {"step": step, "samples": samples, "value": info.value}
    row |= {name: getattr(info, name) for name in ("inner_residual", "linear_residual", *CAPS)}
    for name, values in {"extras": info.extras, "evaluate": evaluated}.items():
        row = merge_extras(row, values if isinstance(values, dict) else {name: values})
        row = {key: value for key, value in row.items() if value is not None}
    return row


def empty_buffer(row: dict[str, Any], rows: int | None) -> dict[str, Any]:
    """By default its size does not depend on the run's length, so that one program serves every length."""
    rows = rows or min(_BUFFER_ROWS, max(1, _BUFFER_BYTES // size_in_bytes(row)))
    _require_room(rows * size_in_bytes(row))
    return jax.tree.map(lambda leaf: jnp.zeros((rows, *leaf.shape), leaf.dtype), row)


def capacity(buffer: dict[str, Any]) -> int:
    return buffer["step"].shape[0]


def joined_rows(pieces: Sequence[dict[str, Any]]) -> dict[str, Any]:
    arrays: Any = jnp if is_traced(pieces) else np  # NumPy compiles nothing
    return jax.tree.map(lambda *columns: arrays.concatenate(list(map(arrays.asarray, columns))), *pieces)


def join(
    old: dict[str, Any], old_spacing: Spacing | None, start: int, new: dict[str, Any], spacing: Spacing
) -> tuple[dict[str, Any], Spacing | None]:
    """The history of a run continued at `start`. It is an unbroken run's, unless `record_every` changed.

    The spacing returned is None once the rows are uneven.
    """
    kept, even = slice(None), False
    if old_spacing == spacing or (old_spacing and old_spacing.automatic and spacing.automatic):
        assert old_spacing is not None
        if stride := spacing.every // old_spacing.every:
            kept, even = slice(stride - 1, start // spacing.every * stride, stride), True
    arrays: Any = jnp if is_traced((old, new)) else np  # NumPy compiles nothing
    joined = jax.tree.map(lambda a, b: arrays.concatenate([arrays.asarray(a)[kept], arrays.asarray(b)]), old, new)
    return joined, spacing if even else None


def check_can_extend(history: dict[str, Any] | None, row_shapes: dict[str, Any], rows: int) -> None:
    """Raises before the steps are made, so that none is lost."""
    if history is not None and _layout(history) != _layout(row_shapes):
        raise ValueError(
            f"The history so far has the columns {_layout(history)}, but this call records {_layout(row_shapes)}. "
            "Pass the same evaluate as before."
        )
    _require_room(rows * size_in_bytes(row_shapes) / capacity(row_shapes))


def _require_room(size: float) -> None:
    hardware.require_memory(size, "The history", "Raise record_every, or record less.")


def first_rows(buffer: dict[str, Any], count: int) -> dict[str, Any]:
    return jax.tree.map(lambda column: (column if is_traced(column) else np.asarray(column))[:count], buffer)


def _layout(history: dict[str, Any]) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): column.shape[1:]
        for path, column in jax.tree.leaves_with_path(history)
    }
