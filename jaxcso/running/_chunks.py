"""Runs the loop in short compiled chunks, with data, callbacks, the progress bar, saves and signals between them."""

import contextlib
import dataclasses
import math
import pathlib
import signal
import time
import warnings
from typing import Any

import jax
import numpy as np

from jaxcso._core.partition import Skeleton, Tree, is_traced
from jaxcso._tracing.program import Program
from jaxcso.running import _folder, _processes, _storage
from jaxcso.running._bookmark import Bookmark
from jaxcso.running._callback import Callback, asks_to_stop, with_result
from jaxcso.running._checkpoint import Checkpoints
from jaxcso.running._compiling import Compiler
from jaxcso.running._history import Spacing, capacity, check_can_extend, first_rows, joined_rows
from jaxcso.running._items import Stack
from jaxcso.running._loop import Carry, Span
from jaxcso.running._reader import Reader
from jaxcso.running._result import Interrupted, Position
from jaxcso.running._signals import deferred_signals, held_interrupt
from jaxcso.running._verdict import Verdict

_CHUNK_SECONDS = 0.3
_MOST_GROWTH = 8  # of a chunk over the one before, since steps can get dearer
_DEFAULT_SAVE_SECONDS = 60
_LIVE_REVIEWS = 10  # in a run, and the fewest rows between two


@dataclasses.dataclass(frozen=True)
class Between:
    """What is to be done between chunks."""

    progress: bool
    folder: pathlib.Path | None
    save_every: int | None
    verdict: Verdict
    reader: Reader | None
    callback: Callback | None
    given_skeleton: Skeleton  # for the results that the user gets


@dataclasses.dataclass(frozen=True)
class _Chunk:
    start: int
    stop: int
    final: bool  # whether the steps or the data end here
    items: Stack | None


@dataclasses.dataclass(frozen=True)
class _Reached:
    """The run so far. It is replaced in one assignment, so that an interrupt at any moment finds it whole."""

    earlier: Position
    spacing: Spacing
    stop: int
    carry: Carry
    chosen: Tree
    pieces: tuple[Any, ...] = ()  # the rows since `earlier`, which are joined only when they are needed
    final: bool = False
    bookmark: Bookmark | None = None

    @classmethod
    def at(cls, position: Position, spacing: Spacing) -> "_Reached":
        return cls(position, spacing, position.steps, position.carry, position.chosen)

    def after(self, chunk: _Chunk, made: tuple[Any, ...], reader: Reader | None) -> tuple["_Reached", Any, jax.Array]:
        """The run with one more chunk, that chunk's rows, and its last value."""
        carry, chosen, buffer, value = made
        piece = jax.tree.map(np.copy, first_rows(buffer, self.spacing.rows(chunk.start, chunk.stop, final=chunk.final)))
        pieces = (*self.pieces, piece) if len(piece["step"]) or not self.pieces else self.pieces
        bookmark = None if reader is None else reader.bookmark_to_resume(chunk.stop)
        return (
            _Reached(self.earlier, self.spacing, chunk.stop, carry, chosen, pieces, chunk.final, bookmark),
            piece,
            value,
        )

    def position(self) -> Position:
        if not self.pieces:
            return self.earlier
        rows = joined_rows(self.pieces)
        position = self.earlier.advanced(self.stop, self.carry, self.chosen, rows, self.spacing, final=self.final)
        return dataclasses.replace(position, bookmark=self.bookmark)


def run_in_chunks(
    compiler: Compiler,
    position: Position,
    skeleton: Skeleton,
    key: jax.Array,
    steps: int,
    spacing: Spacing,
    between: Between,
) -> Position:
    reader, callback, save_every = between.reader, between.callback, between.save_every
    all_rows = spacing.rows(0, steps, final=True)
    items = None if reader is None else reader.empty_stack(math.inf if callback is None else spacing.every)
    example = (skeleton, key, Span.of(0, 0, spacing.every, False), items)
    position, advance = _compiled(compiler, position, example, None if callback is None else 1)
    check_can_extend(position.history, advance.shapes[2], all_rows)
    rows = capacity(advance.shapes[2])  # in one chunk
    # A callback may keep the results that it is handed, and a call to the host must stay open to Ctrl-C.
    consumes = callback is None and not advance.calls_host
    unbroken = held_interrupt if consumes else contextlib.nullcontext

    def chunk_from(start: int, length: int) -> _Chunk:
        stop = min(steps, start + length, (start // spacing.every + rows) * spacing.every)
        if save_every:
            stop = min(stop, (start // save_every + 1) * save_every)
        if reader is None:
            return _Chunk(start, stop, stop == steps, None)
        fetched = reader.fetch(min(stop, start + reader.capacity), steps)
        stops, ended = _processes.votes(fetched.stop, reader.ended).T
        return _Chunk(start, int(stops.min()), stops.min() == steps or ended.any(), compiler.place(fetched.stack))

    with contextlib.ExitStack() as stack:
        # Entered first, so that a SIGTERM ends the process only after the folder is released.
        request = stack.enter_context(deferred_signals(signal.SIGINT, *([signal.SIGTERM] if between.folder else [])))
        saves = None
        if between.folder is not None:
            _storage.require_orbax()
            unwritable = stack.enter_context(_folder.claimed(between.folder))
            saves = Checkpoints(between.folder, compiler, key)
            empty = jax.tree.map(lambda column: np.zeros((0, *column.shape[1:]), column.dtype), advance.shapes[2])
            position = saves.latest(position, empty, steps)
            if unwritable and position.steps < steps:  # a finished run can still be read
                raise ValueError(
                    f"checkpoint is {between.folder}, which cannot be a folder to write to ({unwritable}). "
                    "Pass another path; to go on from its saves, copy them there."
                )
        if position.steps == steps:
            return position
        bar = stack.enter_context(_progress_bar(between.progress, position.steps, steps))
        reached = _Reached.at(position, spacing)
        length, saved_at, stopped, failure = 1, time.monotonic(), False, None
        review_every = spacing.every * max(_LIVE_REVIEWS, all_rows // _LIVE_REVIEWS)
        try:
            if reader is not None:
                reader.seek(position.steps, position.bookmark, lambda: request.number)
            upcoming: _Chunk | None = None
            while not (reached.final or stopped):
                began, chunk = time.monotonic(), upcoming or chunk_from(reached.stop, length)
                start, stop = chunk.start, chunk.stop
                if stop == start:  # a resumed run's data has nothing more
                    break
                arguments = (
                    reached.carry,
                    skeleton,
                    key,
                    Span.of(start, stop, spacing.every, chunk.final),
                    chunk.items,
                )
                made = None
                try:
                    with unbroken():
                        made = advance.consuming(arguments) if consumes else advance(arguments)
                    # The call returns before its work is done, so the loader runs meanwhile, and needs no thread.
                    upcoming = None if reader is None or chunk.final else chunk_from(stop, length)
                finally:  # the old carry may be gone, so even an interrupt must find the new one
                    if made is not None:
                        with unbroken():
                            reached, piece, value = reached.after(chunk, made, reader)
                if reader is not None:
                    reader.note_use(start, stop)
                now = time.monotonic()
                if bar is not None:
                    bar.set_postfix(value=f"{np.mean(np.asarray(value)):.4g}", refresh=False)
                    bar.update(stop - start)
                if callback is not None and len(piece["step"]):
                    reached = dataclasses.replace(_Reached.at(reached.position(), spacing), final=chunk.final)
                    try:
                        stopped = asks_to_stop(callback, piece, reached.earlier.as_result(between.given_skeleton))
                    except BaseException as error:
                        stopped, failure = True, error
                pace = (stop - start) / max(now - began, 1e-6)
                lengths, overdue, signals, stops = _processes.votes(
                    max(1, min(int(pace * _CHUNK_SECONDS), _MOST_GROWTH * length, 2**30)),
                    now - saved_at > _DEFAULT_SAVE_SECONDS,
                    request.number,
                    stopped,
                ).T
                length, stopped, last = int(lengths.min()), stops.any(), chunk.final or stops.any() or signals.any()
                due = stop % save_every == 0 if save_every else overdue.any()
                # A diverged state must not push out the saves that a gentler optimizer could go on from.
                if saves and (due or last) and np.asarray(reached.carry.diverged_at) < 0:
                    saves.save(reached.position())
                    saved_at = time.monotonic()
                if signals.any() or (last and request.number):
                    request.number = max(request.number, int(signals.max()))
                    raise KeyboardInterrupt
                if between.progress and not last and stop // review_every > start // review_every:
                    between.verdict.so_far(reached.position())
        except KeyboardInterrupt:
            raise Interrupted(reached.position().as_result(between.given_skeleton)) from None
        finally:
            if reader is not None:
                reader.used_until(reached.stop)

    position = reached.position()
    if failure is not None:
        raise with_result(failure, "callback raised this", position.as_result(between.given_skeleton))
    if reader is not None and position.steps < steps and not stopped:
        if reader.failure is not None:
            source = f"data failed at step {position.steps:,}"
            raise with_result(reader.failure, source, position.as_result(between.given_skeleton))
        warnings.warn(
            f"data ended at step {position.steps:,}, and the run with it, short of steps={steps:,}. The result holds "
            "the steps made. Repeat the data for more, as Grain's .repeat() does, or lower steps.",
            RuntimeWarning,
            stacklevel=3,
        )
    return position


def _compiled(
    compiler: Compiler, position: Position, example: tuple[Skeleton, jax.Array, Span, Stack | None], rows: int | None
) -> tuple[Position, Program]:
    """The program of a chunk, and the position with the carry that it takes."""
    advance = compiler.advancer((position.carry, *example), rows, None)
    if is_traced((position.carry, example, advance.data)):
        raise ValueError(
            "data, callback, progress and checkpoint act between compiled chunks, and this run is inside jit or vmap. "
            "Leave them out here, or call run outside."
        )
    if position.carry.capped is None and (capped := advance.shapes[0].capped):  # only a traced step shows these
        counts = compiler.place({name: np.int32(0) for name in capped})
        position = dataclasses.replace(position, carry=dataclasses.replace(position.carry, capped=counts))
        advance = compiler.advancer((position.carry, *example), rows, None)
    return position, advance


def _progress_bar(wanted: bool, initial: int, total: int) -> contextlib.AbstractContextManager[Any]:
    if not wanted or not _processes.is_first():
        return contextlib.nullcontext()
    from tqdm.auto import tqdm  # importing it looks for a notebook

    return tqdm(total=total, initial=initial, unit="step", unit_scale=total >= 10_000, dynamic_ncols=True)
