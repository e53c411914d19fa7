"""Stopping early: a callback's request, and the exception that carries the work so far."""

from typing import Any

import numpy as np

from jaxcso._core.partition import is_array


class Interrupted(KeyboardInterrupt):
    """Ctrl-C in :func:`run`, :func:`minimize` or :func:`evaluate`.

    Attributes:
        result: The work done so far. That of a run is what ``resume=`` takes. In a notebook it is
            ``sys.last_value.result``.
    """

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


def with_result(error: BaseException, result: Any, done: str, use: str) -> BaseException:
    """The exception to raise. It keeps its type, so that the user's handlers still catch it."""
    name = "result" if isinstance(getattr(error, "result", result), type(result)) else "run_result"
    where = f"The work so far is this exception's .{name} (sys.last_value.{name} at a prompt), {use}."
    if isinstance(error, KeyboardInterrupt):
        return Interrupted(f"stopped after {done}. {where}", result)
    setattr(error, name, result)
    error.add_note(f"The run stopped after {done}. {where}")
    return error


def means_stop(answer: Any) -> bool:
    """Only a boolean counts: `lambda row, result: file.write(...)` returns a number, and means nothing by it."""
    return answer is True or (is_array(answer) and answer.dtype == np.bool_ and answer.size == 1 and bool(answer))
