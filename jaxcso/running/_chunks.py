"""Runs the loop in short compiled chunks, with the progress bar, checkpoints and signals between them."""

import contextlib
import dataclasses
import pathlib
import signal
import time
from typing import Any

import jax
import numpy as np

from jaxcso._core.partition import Skeleton, Tree, is_traced
from jaxcso.running import _folder, _processes, _storage
from jaxcso.running._checkpoint import Checkpoints
from jaxcso.running._compiling import Compiler
from jaxcso.running._history import Spacing, check_can_extend, first_rows
from jaxcso.running._loop import Carry, Span
from jaxcso.running._result import Interrupted, Position
from jaxcso.running._signals import deferred_signals
from jaxcso.running._verdict import Verdict

_CHUNK_SECONDS = 0.3
_MOST_GROWTH = 8  # of a chunk over the one before, since steps can get dearer
_MOST_ROWS = 1024
_DEFAULT_SAVE_SECONDS = 60
_LIVE_REVIEWS = 10  # in a run, and the fewest rows between two


@dataclasses.dataclass(frozen=True)
class Between:
    """What is to be done between chunks."""

    progress: bool
    folder: pathlib.Path | None
    save_every: int | None
    verdict: Verdict


def run_in_chunks(
    compiler: Compiler,
    position: Position,
    skeleton: Skeleton,
    key: jax.Array,
    steps: int,
    spacing: Spacing,
    between: Between,
) -> Position:
    all_rows = spacing.rows(0, steps, final=True)
    rows = min(_MOST_ROWS, 2 ** (all_rows - 1).bit_length())
    example = (position.carry, skeleton, key, Span.of(0, 0, spacing.every, False))
    advance = compiler.advancer(example, rows, None)
    if is_traced((example, advance.data)):
        raise ValueError(
            "progress and checkpoint act between compiled chunks, and this run is inside jit or vmap. "
            "Leave them out here, or call run outside."
        )
    check_can_extend(position.history, advance.shapes[2], all_rows)
    if position.carry.capped is None and (capped := advance.shapes[0].capped):  # only a traced step shows these
        counts = compiler.place({name: np.int32(0) for name in capped})
        position = dataclasses.replace(position, carry=dataclasses.replace(position.carry, capped=counts))
        advance = compiler.advancer((position.carry, *example[1:]), rows, None)

    # `reached` changes in one assignment, so that an interrupt at any moment finds it whole.
    reached: tuple[int, Carry, Tree, tuple[Any, ...]]

    def current() -> Position:
        stop, carry, chosen, pieces = reached
        if not pieces:
            return position
        new_rows = jax.tree.map(lambda *columns: np.concatenate(columns), *pieces)
        return position.advanced(stop, carry, chosen, new_rows, spacing, final=stop == steps)

    with contextlib.ExitStack() as stack:
        # Entered first, so that a SIGTERM ends the process only after the folder is released.
        request = stack.enter_context(deferred_signals(signal.SIGINT, *([signal.SIGTERM] if between.folder else [])))
        saves, save_every = None, between.save_every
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
        bar = stack.enter_context(_progress_bar(between.progress, position.steps, steps))
        reached = (position.steps, position.carry, position.chosen, ())
        length, saved_at = 1, time.monotonic()
        review_every = spacing.every * max(_LIVE_REVIEWS, all_rows // _LIVE_REVIEWS)
        try:
            while (start := reached[0]) < steps:
                began = time.monotonic()
                stop = min(steps, start + length, (start // spacing.every + rows) * spacing.every)
                if save_every:
                    stop = min(stop, (start // save_every + 1) * save_every)
                span = Span.of(start, stop, spacing.every, stop == steps)
                carry, chosen, buffer, value = advance((reached[1], skeleton, key, span))
                piece = jax.tree.map(np.copy, first_rows(buffer, spacing.rows(start, stop, final=stop == steps)))
                keep = len(piece["step"]) or not reached[3]
                reached, now = (stop, carry, chosen, (*reached[3], piece) if keep else reached[3]), time.monotonic()
                if bar is not None:
                    bar.set_postfix(value=f"{np.mean(np.asarray(value)):.4g}", refresh=False)
                    bar.update(stop - start)
                pace = (stop - start) / max(now - began, 1e-6)
                lengths, overdue, signals = _processes.votes(
                    max(1, min(int(pace * _CHUNK_SECONDS), _MOST_GROWTH * length, 2**30)),
                    now - saved_at > _DEFAULT_SAVE_SECONDS,
                    request.number,
                ).T
                length, stopping = int(lengths.min()), signals.any()
                due = stop % save_every == 0 if save_every else overdue.any()
                # A diverged state must not push out the saves that a gentler optimizer could go on from.
                if saves and (due or stopping or stop == steps) and np.asarray(carry.diverged_at) < 0:
                    saves.save(current())
                    saved_at = time.monotonic()
                if stopping or (stop == steps and request.number):
                    request.number = max(request.number, int(signals.max()))
                    raise KeyboardInterrupt
                if between.progress and stop < steps and stop // review_every > start // review_every:
                    between.verdict.so_far(current())
        except KeyboardInterrupt:
            raise Interrupted(current().as_result(skeleton)) from None
    return current()


def _progress_bar(wanted: bool, initial: int, total: int) -> contextlib.AbstractContextManager[Any]:
    if not wanted or not _processes.is_first():
        return contextlib.nullcontext()
    from tqdm.auto import tqdm  # importing it looks for a notebook

    return tqdm(total=total, initial=initial, unit="step", unit_scale=total >= 10_000, dynamic_ncols=True)
