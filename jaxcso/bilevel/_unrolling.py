"""Derivatives through the steps of a solver."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxcso._backend import hardware
from jaxcso._backend.batching import LazyStack
from jaxcso._core import trees
from jaxcso._core.partition import Tree, is_float
from jaxcso.bilevel import _guards
from jaxcso.bilevel._inner_problem import InnerProblem, Solution
from jaxcso.bilevel._oracle import BilevelOracle
from jaxcso.bilevel._problem import X, Y
from jaxcso.bilevel.solvers._inner_loop import Descent, InnerLoop, advance
from jaxcso.bilevel.solvers._proximal_gradient import ProximalDescent, ProximalGradient
from jaxcso.bilevel.solvers._solver import Solver


@dataclasses.dataclass(frozen=True)
class Unrolling:
    solver: InnerLoop | ProximalGradient | Solver
    skipped: int  # the first steps, which are not differentiated
    checkpoint: bool

    def solve(self, oracle: BilevelOracle, x: X, batches: LazyStack) -> tuple[Solution, Callable[[Y], X]]:
        """The solution, and the product of a vector with its Jacobian in x."""
        y, pullback, report = self._linearise(oracle, x, batches)
        return Solution(y, report), lambda cotangent: pullback(trees.cast_like(cotangent, y))[0]

    @property
    def guards(self) -> list[_guards.Guard]:
        truncation = [_guards.truncation_keeps_start, _guards.truncation_keeps_schedule] if self.skipped else []
        return [_guards.can_unroll, _guards.warm_start_keeps_start, *truncation, self._fits_in_memory]

    def _linearise(self, oracle: BilevelOracle, point: X, batches: LazyStack) -> tuple[Y, Any, Any]:
        def solution(x: X) -> tuple[Y, Any]:
            if isinstance(self.solver, Solver):
                solved = oracle.solve(x, oracle.start(x), batches)
                return solved.y, solved.residual
            descent = self._descent(oracle, x, batches)
            iterate = descent.begin(oracle.start(point if self.skipped else x))
            if self.skipped:
                early = self._descent(oracle, point, batches)
                reached = advance(early.step, early.begin(oracle.start(point)), 0, self.skipped)
                # A rate that the optimizer keeps in its state must keep its derivative.
                iterate = jax.tree.map(_with_derivative_of, reached, iterate)
            take_steps = _in_segments if self.checkpoint else advance
            solved = descent.finish(take_steps(descent.step, iterate, self.skipped, self.solver.steps))
            return solved.y, solved.residual

        return jax.vjp(solution, point, has_aux=True)

    def _descent(self, oracle: BilevelOracle, x: X, batches: LazyStack) -> Any:
        inner = InnerProblem(oracle.losses, x)
        if isinstance(self.solver, InnerLoop):
            return Descent.of(self.solver, inner, batches)
        assert isinstance(self.solver, ProximalGradient)
        return ProximalDescent(self.solver, inner, batches, steady=True)

    def _fits_in_memory(self, now: _guards.Situation) -> None:
        stored = trees.size_in_bytes(self._linearise(now.oracle, now.x, now.inner_batches)[1])
        hardware.require_memory(stored, "Unrolling", "Lower the inner steps, or pass checkpoint=True or truncate=k.")


def _in_segments(step: Callable[[Tree, jax.Array], Tree], iterate: Tree, first: int, stop: int) -> Tree:
    """Reverse mode then keeps an iterate for each of sqrt(N) segments, and for each step of one segment."""
    keep_input_only = functools.partial(jax.checkpoint, prevent_cse=False)
    one_step = keep_input_only(lambda iterate, index: (step(iterate, index), None))
    segment = keep_input_only(lambda iterate, indices: jax.lax.scan(one_step, iterate, indices))
    indices, length = jnp.arange(first, stop, dtype=jnp.int32), math.isqrt(stop - first)
    whole = indices.size // length * length
    iterate = jax.lax.scan(segment, iterate, indices[:whole].reshape(-1, length))[0]
    return jax.lax.scan(one_step, iterate, indices[whole:])[0] if whole < indices.size else iterate


def _with_derivative_of(value: Any, source: Any) -> Any:
    return _replace_value(source, value) if is_float(value) else value


@jax.custom_jvp
def _replace_value(source: jax.Array, value: jax.Array) -> jax.Array:
    return value


_replace_value.defjvp(lambda primals, tangents: (primals[1], tangents[0]))
