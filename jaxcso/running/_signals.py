"""Holds back Ctrl-C and SIGTERM until the chunk and its save are done."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

_DEFAULTS: dict[int, Any] = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
# PyTorch's loader raises from a handler of SIGCHLD when a worker dies, wherever the main thread is.
_CHILD = [signal.SIGCHLD] if hasattr(signal, "SIGCHLD") else []


class Request:
    """The signal that has asked the run to stop, or 0. It is the handler too."""

    def __init__(self) -> None:
        self.number = 0
        self._waits_for_data = False

    def __call__(self, number: int, _: Any) -> None:
        self.number = max(self.number, number)  # SIGTERM outranks SIGINT
        signal.signal(number, _DEFAULTS[number])
        if number == signal.SIGTERM:
            for child in _CHILD:  # the loader's workers are being ended too
                signal.signal(child, lambda *_: None)
            if self._waits_for_data:
                raise KeyboardInterrupt

    @contextlib.contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        """Here SIGTERM breaks into a loader, which may hang. Ctrl-C does not, since that would end a generator."""
        self._waits_for_data = True
        try:
            yield
        finally:
            self._waits_for_data = False


@contextlib.contextmanager
def deferred(*, sigterm: bool) -> Iterator[Request]:
    """A signal's second arrival acts at once, and one that the user handles is left alone.

    After a SIGTERM, leaving the block ends the process as that signal would have.
    """
    request = Request()
    for number in _settable(signal.SIGINT, *[signal.SIGTERM] * sigterm):
        if signal.getsignal(number) is _DEFAULTS[number]:
            signal.signal(number, request)
    try:
        yield request
    finally:
        _withdraw(request)
        if request.number == signal.SIGTERM:
            signal.raise_signal(signal.SIGTERM)
            raise SystemExit(128 + signal.SIGTERM)  # a container's first process ignores its own signal


@contextlib.contextmanager
def held() -> Iterator[None]:
    """No handler runs, and so none raises, before the end of this block: not even that of a second Ctrl-C."""
    arrivals: set[int] = set()
    numbers = [number for number in _settable(*_DEFAULTS, *_CHILD) if callable(signal.getsignal(number))]
    handlers = {number: signal.signal(number, lambda number, _: arrivals.add(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in sorted(arrivals):
            signal.raise_signal(number)


def _settable(*numbers: int) -> tuple[int, ...]:
    return numbers if threading.current_thread() is threading.main_thread() else ()


def _withdraw(request: Request | None = None) -> None:
    """Puts the defaults back in place of this request, or of any."""
    for number in _settable(*_DEFAULTS):
        if isinstance(handler := signal.getsignal(number), Request) and request in (None, handler):
            signal.signal(number, _DEFAULTS[number])


if hasattr(os, "register_at_fork"):  # a loader's worker must die when it is told to
    os.register_at_fork(after_in_child=_withdraw)
