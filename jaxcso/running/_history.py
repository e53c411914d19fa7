"""The rows that a run records."""

import dataclasses
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxcso._core import hardware, trees
from jaxcso._core.partition import is_traced
from jaxcso._core.protocol import Info, merge_extras

Rows: TypeAlias = dict[str, Any]  # columns, by name

_MOST_ROWS = 1000
_BUFFER_ROWS, _BUFFER_BYTES = 1024, 2**22
_NOT_COLUMNS = ("samples", "doubts", "extras")  # of the fields of `Info`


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


class History:
    """The rows of the first `steps` steps. A new row costs the same however many there are."""

    def __init__(self, steps: int, rows: Rows, spacing: Spacing | None) -> None:
        self.steps, self.spacing = steps, spacing  # None once the rows are uneven
        self._columns, self._count = rows, len(rows["step"])
        self._has_room = False
        self._unread: tuple[Rows, int] | None = None

    @classmethod
    def empty(cls, buffer: Rows, spacing: Spacing) -> "History":
        return cls(0, jax.tree.map(lambda column: np.zeros((0, *column.shape[1:]), column.dtype), buffer), spacing)

    def check_can_extend(self, buffer: Rows, spacing: Spacing, last_step: int) -> None:
        """Raises before the steps are made, so that none is lost."""
        if difference := trees.differences(row_layout(self._columns), row_layout(buffer), "so far", "in this call"):
            raise ValueError(f"The history has other columns: {difference}. Pass the same evaluate as before.")
        _require_room(spacing.rows(0, last_step, final=True) * trees.size_in_bytes(buffer) / len(buffer["step"]))

    def add(self, buffer: Rows, stop: int, spacing: Spacing, last_step: int) -> None:
        """Takes the rows of the steps up to `stop`, without waiting for them."""
        rows, count = self.rows, spacing.rows(self.steps, stop, final=stop == last_step)
        if is_traced((rows, buffer)):
            kept = self._thinned(rows, spacing)
            self._columns = jax.tree.map(lambda old, new: jnp.concatenate([old, new[:count]]), kept, buffer)
            self._count = len(self._columns["step"])
        else:
            if not self._has_room:
                self._make_room(self._thinned(rows, spacing), spacing.rows(self.steps, last_step, final=True))
            self._unread = buffer, count
        self.steps = stop

    @property
    def rows(self) -> Rows:
        if self._unread is not None:
            buffer, count = self._unread
            for column, new in zip(*map(jax.tree.leaves, (self._columns, buffer)), strict=True):
                column[self._count : self._count + count] = np.asarray(new)[:count]
            self._count, self._unread = self._count + count, None
        return jax.tree.map(lambda column: _on_host(column)[: self._count], self._columns)

    def _thinned(self, rows: Rows, spacing: Spacing) -> Rows:
        """The rows that an unbroken run would have. If `record_every` has changed, all are kept."""
        old, self.spacing = self.spacing, None
        if old is None or (old != spacing and not (old.automatic and spacing.automatic)) or old.every > spacing.every:
            return rows
        stride, self.spacing = spacing.every // old.every, spacing
        return jax.tree.map(lambda column: column[stride - 1 : self.steps // spacing.every * stride : stride], rows)

    def _make_room(self, rows: Rows, more: int) -> None:
        self._count, self._has_room = len(rows["step"]), True
        self._columns = jax.tree.map(lambda old: np.empty((len(old) + more, *old.shape[1:]), old.dtype), rows)
        for column, old in zip(*map(jax.tree.leaves, (self._columns, rows)), strict=True):
            column[: self._count] = old


def make_row(step: jax.Array, samples: jax.Array, report: tuple[Info, jax.Array], evaluated: Any) -> Rows:
    info, squared_gradient = report
    row = {name: value for name, value in vars(info).items() if name not in _NOT_COLUMNS and value is not None}
    # These two give way to a user's value of the same name.
    measured = {"gradient_norm": jnp.sqrt(squared_gradient), "error": row.pop("error", None)}
    row |= {"step": step, "samples": samples}
    for name, values in {"extras": info.extras, "evaluate": evaluated}.items():
        row = merge_extras(row, values if isinstance(values, dict) else {name: values})
    return {name: value for name, value in (measured | row).items() if value is not None}


def empty_buffer(row: Rows, rows: int | None) -> Rows:
    """By default its size does not depend on the run's length, so that one program serves every length."""
    rows = rows or min(_BUFFER_ROWS, max(1, _BUFFER_BYTES // trees.size_in_bytes(row)))
    _require_room(rows * trees.size_in_bytes(row))
    return jax.tree.map(lambda leaf: jnp.zeros((rows, *leaf.shape), leaf.dtype), row)


def row_layout(rows: Rows) -> dict[str, str]:
    return trees.layout(jax.tree.map(lambda column: jax.ShapeDtypeStruct(column.shape[1:], column.dtype), rows))


def _require_room(size: float) -> None:
    hardware.require_memory(size, "The history", "Raise record_every, or record less.")


def _on_host(column: Any) -> Any:
    """NumPy compiles nothing for a slice."""
    return column if is_traced(column) else np.asarray(column)
