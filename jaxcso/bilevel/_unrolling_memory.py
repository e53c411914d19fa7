"""Refuses an unrolled solve that cannot fit in memory, with the advice that applies to it."""

import jax
import optax

from jaxcso._core import hardware, trees
from jaxcso._tracing.program import compiled_bytes
from jaxcso._tracing.traced import Traced
from jaxcso.bilevel import _guards
from jaxcso.bilevel._problem import X, states_inner
from jaxcso.bilevel._unrolling import Unrolling

_DOUBTFUL_SHARE = 0.2  # of the device's memory. XLA can need a few times what a program must store


def fits_in_memory(unrolling: Unrolling, now: _guards.Situation) -> None:
    """What must be stored is known from a trace. Where that is large, the compiler is asked for the whole need."""
    oracle, batches = now.oracle, now.inner_batches
    one_state = trees.size_in_bytes((now.y, now.optimizer and jax.eval_shape(now.optimizer.init, now.stepped)))
    if unrolling.forward:
        entries = optax.tree.size(now.x)
        stored = entries * (one_state + trees.size_in_bytes(now.x))
    else:
        _, pullback, _ = jax.vjp(
            lambda x: unrolling.unrolled(oracle, batches, now.outer_batch, now.x, x), now.x, has_aux=True
        )
        stored = trees.size_in_bytes(pullback)
    advice = _advice(unrolling, now, one_state)
    hardware.require_memory(stored, "Unrolling", advice)

    def gradient(x: X) -> X:
        return unrolling.differentiate(oracle, x, batches, now.outer_batch)[0]

    if stored + _working_bytes(unrolling, now, one_state) > _DOUBTFUL_SHARE * hardware.device_memory():
        hardware.require_memory(compiled_bytes(gradient, now.x), "Unrolling", advice)


def _working_bytes(unrolling: Unrolling, now: _guards.Situation, one_state: int) -> int:
    """Roughly, for one step."""
    if not states_inner(now.losses.problem):
        return one_state
    values = Traced(lambda y: now.losses.inner(now.x, y, now.inner_batch), now.y).footprint()
    return 2 * one_state + values * (optax.tree.size(now.x) if unrolling.forward else 1)


def _advice(unrolling: Unrolling, now: _guards.Situation, one_state: int) -> str:
    each = f"One copy of y and its optimizer's state takes {one_state / 2**30:,.2f} GiB"
    if unrolling.forward:
        return f"{each}, and forward mode keeps one for each entry of x. Use itd in reverse mode."
    if unrolling.solver.steps is None:
        return "Use aid, which stores nothing of the solver."
    if unrolling.max_states == 1 or now.inner_batches.count - unrolling.skipped == 1:
        return f"{each}, and even one step is too large. Lower the batch size, or use a smaller model."
    if unrolling.max_states is not None:
        return f"{each}. Lower max_states, or the batch size."
    if unrolling.checkpoint:
        return f"{each}. Pass max_states=k in place of checkpoint, to keep only k of them, or pass truncate=k."
    return f"{each}. Pass max_states=k to keep only k of them, or checkpoint=True, or truncate=k."
