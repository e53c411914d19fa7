"""Turns a budget of draws into a number of steps, before the run starts."""

import jax
import numpy as np

from jaxcso._core import checks
from jaxcso._core.partition import is_traced
from jaxcso._core.protocol import Estimator
from jaxcso.running._overflow import spread_of_steps

_STRETCH = 2**16


def steps_within(estimator: Estimator, budget: float) -> int:
    """The most steps whose expected draws add up to the budget or less."""
    if is_traced(budget):
        raise TypeError("budget fixes the number of steps, but got a traced value. Pass a Python number.")
    left = checks.positive("budget", budget)
    if estimator.mean_samples is None:
        raise ValueError(
            f"budget needs the draws of a step, and {estimator!r} does not state them. "
            "Pass steps, or give the Estimator a mean_samples."
        )
    steps = 0
    while steps <= checks.LARGEST_COUNT:
        costs = _costs(estimator, steps + np.arange(_STRETCH))
        if not np.all(costs > 0):
            raise ValueError(f"budget counts draws, and {estimator!r} makes none. Pass steps.")
        if steps == 0 and left > checks.LARGEST_COUNT * costs.max():  # adding up so many steps would take minutes
            _refuse_if_endless(estimator, budget)
        if costs.ndim == 0:
            steps = int(left // costs)
            break
        spent = np.cumsum(costs)
        steps += int(np.searchsorted(spent, left, side="right"))
        if spent[-1] > left:
            break
        left -= spent[-1]
    if steps == 0:
        raise ValueError(f"budget is {budget}, and the first step alone makes {costs.flat[0]:g} draws. Raise it.")
    return checks.count("The number of steps in this budget", steps)


def _costs(estimator: Estimator, counts: np.ndarray) -> np.ndarray:
    assert estimator.mean_samples is not None
    with jax.core.eval_context(), jax.transfer_guard("allow"):
        return np.asarray(estimator.mean_samples(counts), float)


def _refuse_if_endless(estimator: Estimator, budget: float) -> None:
    dearest = _costs(estimator, spread_of_steps(checks.LARGEST_COUNT)).max()
    if float(budget) >= (checks.LARGEST_COUNT + 1) * dearest:
        raise ValueError(
            f"budget is {budget}, which pays for more than the {checks.LARGEST_COUNT:,} steps that a run can make. "
            "Lower it, or pass steps."
        )
