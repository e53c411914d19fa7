"""A stopwatch that stands still while JAX compiles."""

import threading
import time
from typing import Any, Self

import jax.monitoring

COMPILE_EVENTS = "/jax/core/compile/"


class Stopwatch:
    """Adds up the wall and process CPU seconds of its ``with`` blocks, with tracing and compiling counted apart.

    JAX announces the start and the end of each such stage, so no warm-up run is wasted. JAX computes asynchronously:
    end each block with ``jax.block_until_ready``.
    """

    def __init__(self) -> None:
        self.wall_seconds = self.cpu_seconds = self.compile_seconds = 0.0
        self._depth = 0  # traces nest

    def __enter__(self) -> Self:
        self._thread = threading.get_ident()
        jax.monitoring.register_scalar_listener(self._stage_started)
        jax.monitoring.register_event_duration_secs_listener(self._stage_ended)
        self._mark = time.perf_counter(), time.process_time()
        return self

    def __exit__(self, *exception: object) -> None:
        self._book()
        jax.monitoring.unregister_scalar_listener(self._stage_started)
        jax.monitoring.unregister_event_duration_listener(self._stage_ended)

    def read(self) -> dict[str, float]:
        """The times so far, from inside a block."""
        self._book()
        return {"wall_seconds": self.wall_seconds, "cpu_seconds": self.cpu_seconds}

    def _stage_started(self, event: str, value: float, **details: Any) -> None:
        self._change_depth(event, +1)

    def _stage_ended(self, event: str, duration_secs: float, **details: Any) -> None:
        self._change_depth(event, -1)

    def _change_depth(self, event: str, change: int) -> None:
        if event.startswith(COMPILE_EVENTS) and threading.get_ident() == self._thread:
            self._book()
            self._depth += change

    def _book(self) -> None:
        (wall, cpu), self._mark = self._mark, (time.perf_counter(), time.process_time())
        if self._depth:
            self.compile_seconds += self._mark[0] - wall
        else:
            self.wall_seconds += self._mark[0] - wall
            self.cpu_seconds += self._mark[1] - cpu
