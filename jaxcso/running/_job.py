"""One call of `run`: its compiled program, and the state and history that it has reached."""

import contextlib
import dataclasses
import functools
import math
import operator
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxcso._backend import sharding
from jaxcso._core import trees
from jaxcso._core.optimizers import SIDESTEPPING, contains, meant_params
from jaxcso._core.partition import Skeleton, Tree, is_traced, split
from jaxcso.running import _signals
from jaxcso.running._compiling import Compiler
from jaxcso.running._data import Bookmark, Reader
from jaxcso.running._history import History, Spacing
from jaxcso.running._items import Stack
from jaxcso.running._state import Result, RunState, state_of
from jaxcso.running._step import Chunk, doubts_of, most_cells


class Job:
    def __init__(
        self,
        compiler: Compiler,
        key: jax.Array,
        x0: Tree,
        skeleton: Skeleton,
        steps: int,
        spacing: Spacing,
        reader: Reader | None,
        resume: Result | None,
        *,
        stops_at_rows: bool,
    ) -> None:
        self.compiler, self.steps, self.spacing, self.reader = compiler, steps, spacing, reader
        self._given_skeleton = skeleton  # for the result: placing it would narrow a 64-bit integer
        self.key, self.x0, self.skeleton, first = compiler.place((key, x0, skeleton, reader and reader.first))
        self.start = self.x0, self.skeleton, first
        self.bookmark: Bookmark | None = None if resume is None else resume._bookmark
        self.state = self._first_state() if resume is None else self._resumed_state(resume)

        left = steps - (0 if resume is None else resume.steps)
        items = None if reader is None else reader.empty_stack(spacing.every if stops_at_rows else math.inf)
        example = self.state, self.skeleton, self.key, Chunk.of(0, 0, spacing.every, False, items)
        self.is_traced = is_traced(example)
        if not self.is_traced:
            self.program = compiler.advancer(example, 1 if stops_at_rows else None, None)
            self.is_traced = is_traced(self.program.data)
        if self.is_traced:  # then one call makes all the steps
            self.program = compiler.advancer(example, most_cells(max(left, 1), spacing.every), max(left, 1))
        # A callback may keep the results that it is handed, and a call to the host may raise.
        self._reuses_memory = not (stops_at_rows or self.program.calls_host)

        buffer = self.program.shapes.rows
        self.history = (
            History(resume.steps, resume.history, resume.spacing) if resume else History.empty(buffer, spacing)
        )
        self.history.check_can_extend(buffer, spacing, steps)

    def chunk_end(self, start: int, length: int, save_every: int | None) -> int:
        """A chunk also ends at a save, and when its buffer of rows is full."""
        every, rows = self.spacing.every, self.program.shapes.rows["step"].shape[0]
        to_save = save_every - start % save_every if save_every else length
        return min(self.steps, start + min(length, to_save), (start // every + rows) * every)

    def advance(self, stop: int, items: Stack | None = None) -> jax.Array:
        """Starts the steps up to `stop`, and returns the last one's value. No signal finds the job half changed."""
        start = self.history.steps
        chunk = Chunk.of(start, stop, self.spacing.every, stop == self.steps, self.compiler.place(items))
        arguments = self.state, self.skeleton, self.key, chunk
        if not self._reuses_memory:  # the old state stays until the new one is sure, and Ctrl-C can reach a BlackBox
            made = self.program(arguments)
            made = jax.block_until_ready(made) if self.program.calls_host else made
        with contextlib.nullcontext() if self.is_traced else _signals.held():
            made = self.program.consuming(arguments) if self._reuses_memory else made
            self.state = made.state
            self.history.add(made.rows, stop, self.spacing, self.steps)
            if self.reader is not None:
                self.reader.note_use(stop - start)
                self.bookmark = self.reader.bookmark(stop)
        return made.value

    @property
    def has_failed(self) -> bool:
        return bool(np.asarray(self.state.diverged_at) >= 0)

    @property
    def is_lost(self) -> bool:
        """Whether a chunk that had taken the state's memory broke down, as for want of more."""
        try:
            jax.block_until_ready(self.state)
        except (RuntimeError, ValueError):
            return True
        return False

    def result(self, found: Collection[str] = (), *, failed: Any = False, on_host: bool = False) -> Result:
        """The run so far. `found` names the host's doubts. `on_host` leaves the history there, and so copies no row."""
        state, fill = self.state, self._given_skeleton.fill
        read: Any = jnp.asarray if self.is_traced else np.asarray
        doubts: dict[str, Any] = doubts_of(read(state.diverged_at), read(state.causes), self.program.shapes.doubts)
        doubts |= dict.fromkeys(found, np.True_)
        diverged = read(state.diverged_at) >= 0
        if state.search is not None:
            doubts["line_search"] = read(state.search.stuck)
        if "weights" in doubts and state.running_output is not None and self.history.steps == self.steps:
            doubts["weights"] |= ~diverged & ~(read(state.running_output.weight.total) > 0)
        failed = functools.reduce(operator.or_, doubts.values()) if self.is_traced else diverged | failed
        is_last = state.running_output is None and not contains(state.optimizer_state, SIDESTEPPING)
        # A copy, so that the user may donate one and keep the other.
        params = (
            trees.copied(state.last_params) if is_last and not (self.is_traced or failed) else _output(state, failed)
        )
        history, doubts = (self.history.rows, doubts) if on_host else jax.device_put((self.history.rows, doubts))
        result = Result(
            **vars(state) | {"last_params": fill(state.last_params)},
            params=fill(params),
            history=history,
            doubts=doubts,
            steps=self.history.steps,
            spacing=self.history.spacing,
        )
        if self.reader is not None:
            vars(result).update(_bookmark=self.bookmark, _reader=self.reader if self.reader.is_one_pass else None)
        return result

    def _first_state(self) -> RunState:
        # A y that inner_init has sharded shows that only now, for v and the inner optimizer's state to follow.
        return sharding.sharded_like(self.compiler.starter(self.start)(self.start), self.x0)

    def _resumed_state(self, result: Result) -> RunState:
        if self.steps < result.steps:
            raise ValueError(
                f"steps is {self.steps}, and resume has made {result.steps}. Pass the number of steps in all."
            )
        state = dataclasses.replace(state_of(result), last_params=split(result.last_params)[0])
        shapes = self.compiler.starter(self.start).shapes
        if difference := trees.differences(trees.layout(state), trees.layout(shapes)):
            raise ValueError(
                f"resume comes from another kind of run: {difference}. "
                "Pass the estimator, optimizer and output that made it, or start afresh from its last_params."
            )
        is_split = self.compiler.mesh is not None or sharding.shardings_in((self.x0, state))
        if is_split and not is_traced((self.start, state)):  # it goes on with the devices of a run from x0
            state = jax.device_put(state, sharding.placements(self._first_state()))
        # The steps will reuse the state's memory, and the result that it came from must stay valid.
        state = trees.copied(self.compiler.place(state))
        return state if state.injected is None else state.at_rates_of(self._first_state())


@jax.jit
def _output(state: RunState, failed: jax.Array) -> Tree:
    """The point that was asked for. While no point has had weight, it is the last one."""
    params = meant_params(state.optimizer_state, state.last_params)
    if (output := state.running_output) is not None:
        params = optax.tree.where(output.weight.total > 0, trees.cast_like(output.params, params), params)
    return jax.tree.map(lambda leaf: jnp.where(failed, jnp.nan, leaf), params)
