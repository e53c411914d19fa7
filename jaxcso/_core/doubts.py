"""The one way to fail: doubts name the cause in any program, and outside `jit` and `vmap` they raise `Failed`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxcso._core.partition import is_traced


class Failed(RuntimeError):
    """A call could not give what it promises. The message has the cause and the remedy.

    Attributes:
        result: The work done so far. In a notebook it is ``sys.last_value.result``.
        doubts: The names of the causes.
    """

    def __init__(self, message: str, result: Any = None, doubts: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.result, self.doubts = result, doubts


CAPS = ("inner_capped", "linear_capped")  # fields of `Info`, which `run` counts over all steps

MESSAGES: dict[str, str] = {
    "diverged": (
        "The update, or the gradient's squared norm, was not finite. Lower the optimizer's rate, or the method's own "
        'step_size or inner rate, or look for a NaN in the problem. If "gradient_norm" in the result\'s history was '
        "already growing at a checkpoint's last save, start again in a new folder."
    ),
    "line_search": (
        "The line search stalled where the gradient is not zero, so x is not a minimum. Most often the values and the "
        "gradients disagree: solve the inner problem more exactly, or check the estimator with jaxcso.diagnose."
    ),
    "weights": "weights gave a negative or non-finite weight, or none above zero. Return finite ones, zero or more.",
    "data_ended": "data ended before steps. Repeat the data, as Grain's .repeat() does, or lower steps.",
    "inner_capped": (
        "The inner solve reached its cap on steps before its tolerance, so the gradients are less exact than was asked "
        'for. Raise the inner solver\'s steps, or loosen its tolerance. See result.history["inner_residual"].'
    ),
    "linear_capped": (
        "The linear solve reached its cap on steps before its tolerance, so the gradients are less exact than was "
        'asked for. Raise steps, loosen tolerance, or pass a preconditioner. See result.history["linear_residual"].'
    ),
    "inner_solution": (
        "The inner residual stayed large, so y does not solve the inner problem, and this method's gradients assume "
        "that it does. With a solver of your own whose objective is not inner_loss, compare how the two scale the loss "
        "and the penalty. With a loop, raise its steps or mend its rate; under a warm start, move x more slowly; and "
        "if its optimizer freezes, clamps, shrinks or decays y, state that in inner_loss or inner_prox, or use itd, "
        'which needs no stationary y. See result.history["inner_residual"].'
    ),
    "kink": (
        "inner_loss is not smooth at y = 0, as with an L1 or group penalty, and the inner residual did not vanish. "
        "This method's gradients are wrong at such a kink. Move that term into inner_prox (see jaxcso.prox), "
        "and solve with jaxcso.ProximalGradient."
    ),
    "linear_system": (
        "The linear residual |Hv - f_y|/|f_y| is large, so the gradients cannot be trusted. If it is huge, step_size "
        "is above 2 over the inner Hessian's largest eigenvalue: lower it. Otherwise raise steps, or add damping if "
        'the inner problem is not convex. See result.history["linear_residual"].'
    ),
    "cross_term": (
        "A finite difference cannot resolve the cross term: the inner loss's gradient in x is too large beside its "
        "change with y, or bends too sharply. Drop terms of inner_loss that do not involve y, use float64, or use aid "
        "or soba with the exact Hessian."
    ),
}


def message(name: str) -> str:
    return MESSAGES.get(name, f"The estimator raised the doubt {name!r}, so its gradients may be wrong.")


def raised(doubts: Mapping[str, Any] | None) -> tuple[str, ...]:
    """The names of the true flags. Under `jit` or `vmap` none is known."""
    return () if is_traced(doubts) else tuple(name for name, flag in (doubts or {}).items() if np.asarray(flag).any())


def throw_if_any(doubts: Mapping[str, Any] | None, where: str, result: Any = None) -> None:
    if names := raised(doubts):
        raise Failed(" ".join([f"{where}.", *map(message, names)]), result, names)
