"""The inner solution, outside any estimator."""

import functools
from typing import Any

import chex
import jax
from jax.custom_derivatives import SymbolicZero

from jaxcso._backend import mesh
from jaxcso._backend.programs import programs_of
from jaxcso._core import checks
from jaxcso._core.doubts import spoiled_by, throw_if_any
from jaxcso._core.optimizers import LINE_SEARCHES, contains
from jaxcso._core.partition import Skeleton, is_float, is_traced, split_parameters
from jaxcso._core.protocol import Doubts
from jaxcso._tracing.traced import Traced
from jaxcso.bilevel import _guards
from jaxcso.bilevel._batches import Stream, start_key
from jaxcso.bilevel._inner_problem import InnerProblem
from jaxcso.bilevel._losses import Losses
from jaxcso.bilevel._problem import BilevelProblem, X, Y
from jaxcso.bilevel.solvers._interface import InnerSolver, check_solver


def solve_inner(problem: BilevelProblem, inner: InnerSolver, x: X, key: chex.PRNGKey, y0: Y = None) -> Y:
    """Solves the inner problem at x: the final model, or the adaptation to a new task.

    With an ``inner_state``, the result and ``y0`` are pairs ``(y, state)``. Outside ``jit`` it compiles itself, once
    for each problem and solver.

    A solver that misses its tolerance, or a :class:`Newton` that finds no minimum, raises :class:`Failed`, with the
    last y as its ``result``. Under ``jit`` or ``vmap``, y is then NaN.

    To differentiate the solution, use :func:`argmin`. A derivative of this function is that of the steps taken, so it
    is refused where those say nothing of the solution: from a constant ``y0``, and for a solver that stops early or
    searches for its step. To hold y constant, pass ``jax.lax.stop_gradient(x)``.

    Args:
        problem: The problem.
        inner: The solver.
        x: The outer variable.
        key: The key of the batches and of a random start. They are those of an estimator's first inner solve with
            the same key.
        y0: The start, in place of ``inner_init(x)``.

    Example:
        >>> y = jaxcso.solve_inner(bilevel_problem, jaxcso.Newton(), jnp.ones(3), jax.random.key(0))
        >>> [round(value, 3) for value in y.tolist()]
        [1.0, 0.5, 0.25]
    """
    check_solver(problem, inner)
    floats, x_skeleton = split_parameters(x, "x")
    key = jax.random.fold_in(checks.key_to_draw_with(key), 0)
    losses, start = Losses.at(problem, floats, x_skeleton, start_key(key), y0)

    def solve_floats(key: chex.PRNGKey, x: X, x_skeleton: Skeleton, start: Y, y_skeleton: Skeleton) -> tuple[Y, Doubts]:
        losses = Losses(problem, x_skeleton, y_skeleton)
        _guards.check_one_solve(losses, x, start)
        stream = Stream.of(problem, inner.batches)

        def solve(start: Y) -> tuple[Y, Doubts]:
            solution = inner.run(InnerProblem(losses, x), start, stream.fresh(key))
            return solution.y, solution.failures | stream.doubts()

        optimizer = inner.optimizer_at(losses, x)
        searches = optimizer is not None and contains(optimizer.init(losses.stepped(start)), LINE_SEARCHES)
        cause = "stops early or searches for its step" if inner.needs_all_data or searches else None
        if cause is None and y0 is None:
            return solve(start)
        traced = Traced(solve, start)
        return traced(*_refusing_derivatives(cause, start, traced.constants))

    def on_any_axes(key: chex.PRNGKey, x: X, x_skeleton: Skeleton, start: Y, y_skeleton: Skeleton) -> tuple[Y, Doubts]:
        return mesh.with_automatic_axes(solve_floats, key, x, x_skeleton, start, y_skeleton, like=(start, x))

    label, arguments = ("solve", inner, y0 is None), (key, floats, x_skeleton, start, losses.y_skeleton)
    y, doubts = programs_of(problem).call(label, on_any_axes, *arguments)
    throw_if_any(doubts, "solve_inner failed", losses.y_skeleton.fill(y))
    return losses.y_skeleton.fill(spoiled_by(doubts, y))


def _refusing_derivatives(cause: str | None, start: Y, constants: list[Any]) -> tuple[Y, list[Any]]:
    """The inputs of a solve. Without a cause, a derivative is refused only if the start has none."""
    traced = {index: value for index, value in enumerate(constants) if is_traced(value) and is_float(value)}
    start, traced = _watched(cause, start, traced)
    return start, [traced.get(index, value) for index, value in enumerate(constants)]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _watched(cause: str | None, start: Y, others: Any) -> tuple[Y, Any]:
    return start, others


@functools.partial(_watched.defjvp, symbolic_zeros=True)
def _watched_jvp(cause: str | None, primals: tuple[Y, Any], tangents: tuple[Y, Any]) -> tuple[Any, Any]:
    if cause or all(isinstance(leaf, SymbolicZero) for leaf in jax.tree.leaves(tangents[0])):
        raise TypeError(
            f"solve_inner is being differentiated, and its solver {cause or 'starts from a constant y0'}, so the "
            "derivative of its steps is not that of the solution. Use jaxcso.argmin, which takes y0 too. For the "
            "derivative of fixed steps, start them from inner_init. To hold y constant, pass jax.lax.stop_gradient(x)."
        )
    return primals, tangents
