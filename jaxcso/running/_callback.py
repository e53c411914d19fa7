"""Hands a row of the history to the user's callback, and the work done to whoever catches an exception."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxcso._core.partition import is_array
from jaxcso.running._result import Interrupted, Result

Callback: TypeAlias = Callable[[dict[str, Any], Result], Any]


def asks_to_stop(callback: Callback, history: dict[str, Any], result: Result) -> bool:
    row = jax.tree.map(lambda column: column[-1].item() if column.ndim == 1 else column[-1].copy(), history)
    answer = callback(row, result)
    # Only a boolean counts: `lambda row, result: file.write(...)` returns a number, and means nothing by it.
    return answer is True or (is_array(answer) and answer.dtype == np.bool_ and answer.size == 1 and bool(answer))


def with_result(error: BaseException, source: str, result: Result) -> BaseException:
    """The exception to raise. It keeps its type, so that the user's handlers still catch it."""
    if isinstance(error, KeyboardInterrupt):
        return Interrupted(result)
    name = "result" if isinstance(getattr(error, "result", result), Result) else "run_result"
    setattr(error, name, result)
    error.add_note(
        f"{source}, and the run stopped after {result.steps:,} steps. The work so far is this exception's .{name} "
        f"(sys.last_value.{name} at a prompt); pass it as resume= to go on."
    )
    return error
