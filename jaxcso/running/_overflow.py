"""Tries the functions of the step count before the run. The count has 32 bits, and its square soon wraps round."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np

from jaxcso._core.partition import is_traced
from jaxcso._core.protocol import Estimator
from jaxcso._tracing.questions import multiplies_integers
from jaxcso._tracing.traced import Traced
from jaxcso.running._compiling import Compiler, weakly

_TRIED_STEPS = 64


def spread_of_steps(steps: int) -> np.ndarray:
    """Early steps and late ones, the last included. Their number is fixed, so that nothing compiles twice."""
    counts = np.concatenate([space(1, steps, _TRIED_STEPS // 2) for space in (np.geomspace, np.linspace)])
    return np.sort(counts.round().astype(np.int64)) - 1


def try_batch_schedule(estimator: Estimator, steps: int) -> None:
    """`mean_samples` raises if a batch size goes wrong. A schedule swept under `vmap` cannot be tried."""
    if estimator.mean_samples is not None:
        unknown = (jax.errors.JAXTypeError, jax.errors.UnexpectedTracerError)
        with contextlib.suppress(*unknown), jax.core.eval_context():
            estimator.mean_samples(spread_of_steps(steps))


def try_weights(compiler: Compiler, steps: int) -> None:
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

    counts = spread_of_steps(steps).astype(np.int32)
    program = compiler.program(("weights", weakly(weights)), in_both_widths, counts)
    if program.shapes is None:
        return
    with jax.core.eval_context():
        narrow, wide = map(np.asarray, program(compiler.place(counts)))
    for index in np.flatnonzero(~np.isclose(narrow, wide, rtol=0.1, atol=1e-30, equal_nan=True))[:1]:
        raise ValueError(
            f"weights overflows a 32-bit integer: at step {counts[index]:,} it gives {narrow[index]:g} in place of "
            f"{wide[index]:g}. Compute in floats, as in lambda count: (count + 1.0) ** 2."
        )
