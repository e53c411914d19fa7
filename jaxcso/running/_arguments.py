"""What `run` works out or refuses before its first step: its parts, its folder, its budget and its schedules."""

import contextlib
import os
import pathlib
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcso._core import checks
from jaxcso._core.optimizers import check_optimizer
from jaxcso._core.partition import is_traced
from jaxcso._core.protocol import Estimator, check_estimator
from jaxcso._tracing.questions import multiplies_integers
from jaxcso._tracing.traced import Traced
from jaxcso.running._compiling import Compiler
from jaxcso.running._state import OUTPUTS

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")  # pathlib drops the second slash; one letter is a drive
_STRETCH = 2**16
_TRIED_STEPS = 64


def check_parts(estimator: Any, optimizer: Any, output: str, weights: Any, evaluate: Any, data: Any) -> None:
    if data is None and callable(estimator) and not isinstance(estimator, Estimator):
        raise TypeError(
            "estimator is a function, and data is None. Pass an Estimator, such as "
            "jaxcso.bsgd(problem, inner_samples=10), or the data whose items the function takes."
        )
    if data is None:
        check_estimator("estimator", estimator)
    elif isinstance(estimator, Estimator):
        raise TypeError(
            f"data was given with the estimator {estimator!r}, which cannot see its items. "
            "Pass a function make_estimator(item) that builds the problem on an item and returns its estimator."
        )
    else:
        checks.function("make_estimator", estimator, "item")
    check_optimizer("optimizer", optimizer)
    checks.choice("output", output, OUTPUTS)
    checks.function("weights", weights, "count", optional=True)
    checks.function("evaluate", evaluate, "x", "estimator_state", optional=True)
    if weights is not None and output == "last":
        raise ValueError('weights were given with output="last", which ignores them. Pass "average" or "random".')


def checked_checkpoint(checkpoint: Any, every: Any) -> tuple[pathlib.Path | None, int | None]:
    checks.instance("checkpoint", checkpoint, str | os.PathLike | None, "the path of a folder")
    every = checks.optional_count("checkpoint_every", every)
    if checkpoint is None:
        if every is not None:
            raise ValueError(f"checkpoint_every is {every}, but checkpoint is None. Pass a folder to save to.")
        return None, None
    if _URL.match(os.fspath(checkpoint)):
        raise ValueError(
            f"checkpoint is {checkpoint}, a URL, and saves go only to a file system. Mount the bucket and pass the "
            "path of the mount, or pass a local folder and copy it to the bucket."
        )
    return pathlib.Path(checkpoint).expanduser().absolute(), every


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
    dearest = _costs(estimator, _spread_of_steps(checks.LARGEST_COUNT)).max()
    if float(budget) >= (checks.LARGEST_COUNT + 1) * dearest:
        raise ValueError(
            f"budget is {budget}, which pays for more than the {checks.LARGEST_COUNT:,} steps that a run can make. "
            "Lower it, or pass steps."
        )


def try_schedules(compiler: Compiler, steps: int) -> None:
    """The step count has 32 bits, and its square soon wraps round. A schedule swept under `vmap` cannot be tried."""
    if (mean_samples := compiler.loop.estimator.mean_samples) is not None:
        with contextlib.suppress(jax.errors.JAXTypeError, jax.errors.UnexpectedTracerError), jax.core.eval_context():
            mean_samples(_spread_of_steps(steps))  # it raises if a batch size goes wrong
    weights = compiler.loop.weights
    if weights is None:
        return

    def in_both_widths(counts: jax.Array) -> tuple[jax.Array, jax.Array] | None:
        traced = Traced(weights, counts[0])
        if not multiplies_integers(traced) or traced.calls_host() or is_traced(traced.constants):
            return None
        narrow = jax.lax.map(weights, counts).astype(jnp.float32)
        try:
            with jax.enable_x64():
                return narrow, jax.lax.map(weights, counts.astype(jnp.int64)).astype(jnp.float32)
        except TypeError:  # it is written for 32 bits alone
            return None

    counts = _spread_of_steps(steps).astype(np.int32)
    program = compiler.program("weights", in_both_widths, counts)
    if program.shapes is None:
        return
    with jax.core.eval_context():
        narrow, wide = map(np.asarray, program(compiler.place(counts)))
    for index in np.flatnonzero(~np.isclose(narrow, wide, rtol=0.1, atol=1e-30, equal_nan=True))[:1]:
        raise ValueError(
            f"weights overflows a 32-bit integer: at step {counts[index]:,} it gives {narrow[index]:g} in place of "
            f"{wide[index]:g}. Compute in floats, as in lambda count: (count + 1.0) ** 2."
        )


def _spread_of_steps(steps: int) -> np.ndarray:
    """Early steps and late ones, the last included. Their number is fixed, so that nothing compiles twice."""
    counts = np.concatenate([space(1, steps, _TRIED_STEPS // 2) for space in (np.geomspace, np.linspace)])
    return np.sort(counts.round().astype(np.int64)) - 1
