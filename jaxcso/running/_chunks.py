"""Runs the loop in short compiled chunks, with the progress bar, checkpoints and Ctrl-C between them."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxcso._core.partition import Skeleton, Tree, is_traced
from jaxcso.running._checkpoint import Checkpoints
from jaxcso.running._compiling import Compiler
from jaxcso.running._history import Spacing, check_can_extend, first_rows
from jaxcso.running._loop import Carry, Span
from jaxcso.running._result import Interrupted, Position

_CHUNK_SECONDS = 0.3
_MOST_GROWTH = 8  # of a chunk over the one before, since steps can get dearer
_MOST_ROWS = 1024
_DEFAULT_SAVE_SECONDS = 60


def run_in_chunks(
    compiler: Compiler,
    position: Position,
    skeleton: Skeleton,
    key: jax.Array,
    steps: int,
    spacing: Spacing,
    progress: bool,
    checkpoint: str | os.PathLike[str] | None,
    checkpoint_every: int | None,
) -> Position:
    rows = min(_MOST_ROWS, 2 ** (spacing.rows(0, steps, final=True) - 1).bit_length())
    example = (position.carry, skeleton, key, Span.of(0, 0, spacing.every, False))
    advance = compiler.advancer(example, rows, None)
    if is_traced((example, advance.data)):
        raise ValueError(
            "progress and checkpoint act between compiled chunks, and this run is inside jit or vmap. "
            "Leave them out here, or call run outside."
        )
    check_can_extend(position.history, advance.shapes[2], spacing.rows(0, steps, final=True))
    empty = jax.tree.map(lambda column: np.zeros((0, *column.shape[1:]), column.dtype), advance.shapes[2])
    saves = None if checkpoint is None else Checkpoints(checkpoint, compiler, key)
    if saves:
        position = saves.latest(position, empty, steps)

    # `reached` changes in one assignment, so that an interrupt at any moment finds it whole.
    reached: tuple[int, Carry, Tree, tuple[Any, ...]] = (position.steps, position.carry, position.chosen, ())

    def current() -> Position:
        stop, carry, chosen, pieces = reached
        if not pieces:
            return position
        new_rows = jax.tree.map(lambda *columns: np.concatenate(columns), *pieces)
        return position.advanced(stop, carry, chosen, new_rows, spacing, final=stop == steps)

    length, saved_at = 1, time.monotonic()
    with _progress_bar(progress, position.steps, steps) as bar, _deferred_interrupt() as interrupt:
        try:
            while (start := reached[0]) < steps:
                began = time.monotonic()
                stop = min(steps, start + length, (start // spacing.every + rows) * spacing.every)
                if checkpoint_every:
                    stop = min(stop, (start // checkpoint_every + 1) * checkpoint_every)
                span = Span.of(start, stop, spacing.every, stop == steps)
                carry, chosen, buffer, value = advance((reached[1], skeleton, key, span))
                piece = jax.tree.map(np.copy, first_rows(buffer, spacing.rows(start, stop, final=stop == steps)))
                keep = len(piece["step"]) or not reached[3]
                reached, now = (stop, carry, chosen, (*reached[3], piece) if keep else reached[3]), time.monotonic()
                if bar is not None:
                    bar.set_postfix(value=f"{np.mean(np.asarray(value)):.4g}", refresh=False)
                    bar.update(stop - start)
                pace = (stop - start) / max(now - began, 1e-6)
                length, overdue, stopping = _agree(
                    max(1, min(int(pace * _CHUNK_SECONDS), _MOST_GROWTH * length, 2**30)),
                    now - saved_at > _DEFAULT_SAVE_SECONDS,
                    interrupt.is_set(),
                )
                due = stop % checkpoint_every == 0 if checkpoint_every else overdue
                # A diverged state must not push out the saves that a gentler optimizer could go on from.
                if saves and (due or stopping or stop == steps) and np.asarray(carry.diverged_at) < 0:
                    saves.save(current())
                    saved_at = time.monotonic()
                if stopping or (stop == steps and interrupt.is_set()):
                    raise KeyboardInterrupt
        except KeyboardInterrupt:
            raise Interrupted(current().as_result(skeleton)) from None
    return current()


@contextlib.contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C lets the chunk and its save finish. A second one raises at once."""
    requested = threading.Event()
    ours = threading.current_thread() is threading.main_thread()
    if not ours or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield requested
        return

    def request(*_: Any) -> None:
        requested.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, request)
    try:
        yield requested
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _progress_bar(wanted: bool, initial: int, total: int) -> contextlib.AbstractContextManager[Any]:
    if not wanted or jax.process_index() != 0:
        return contextlib.nullcontext()
    from tqdm.auto import tqdm  # importing it looks for a notebook

    return tqdm(total=total, initial=initial, unit="step", unit_scale=total >= 10_000, dynamic_ncols=True)


def _agree(length: int, overdue: bool, stopping: bool) -> tuple[int, bool, bool]:
    """Every process must make the same calls, whatever its own clock says."""
    if jax.process_count() == 1:
        return length, overdue, stopping
    votes = multihost_utils.process_allgather(np.array([length, overdue, stopping], np.int32))
    return int(votes[:, 0].min()), bool(votes[:, 1].any()), bool(votes[:, 2].any())
