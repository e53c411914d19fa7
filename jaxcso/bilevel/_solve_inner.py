"""The inner solution, outside any estimator."""

import chex
import jax

from jaxcso._backend import mesh
from jaxcso._core import checks
from jaxcso._core.doubts import spoiled_by, throw_if_any
from jaxcso._core.partition import Skeleton, split_parameters
from jaxcso._core.protocol import Doubts
from jaxcso.bilevel import _guards
from jaxcso.bilevel._batches import Stream, start_key
from jaxcso.bilevel._inner_problem import InnerProblem
from jaxcso.bilevel._losses import Losses
from jaxcso.bilevel._problem import BilevelProblem, X, Y
from jaxcso.bilevel.solvers._interface import InnerSolver, check_solver


def solve_inner(problem: BilevelProblem, inner: InnerSolver, x: X, key: chex.PRNGKey, y0: Y = None) -> Y:
    """Solves the inner problem at x: the final model, or the adaptation to a new task.

    A solver that misses its tolerance, or a :class:`Newton` that finds no minimum, raises :class:`Failed`, with the
    last y as its ``result``. Under ``jit`` or ``vmap``, y is then NaN.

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
    key = jax.random.fold_in(checks.key(key), 0)
    losses, start = Losses.at(problem, floats, x_skeleton, start_key(key), y0)

    def solve_floats(key: chex.PRNGKey, x: X, x_skeleton: Skeleton, start: Y, y_skeleton: Skeleton) -> tuple[Y, Doubts]:
        losses = Losses(problem, x_skeleton, y_skeleton)
        _guards.warn_of_solver(inner, losses, x, start)
        solution = inner.run(InnerProblem(losses, x), start, Stream.of(problem, inner.batches).fresh(key))
        return solution.y, solution.failures

    arguments = (key, floats, x_skeleton, start, losses.y_skeleton)
    y, doubts = mesh.with_automatic_axes(solve_floats, *arguments, like=(start, floats))
    throw_if_any(doubts, "solve_inner failed", losses.y_skeleton.fill(y))
    return losses.y_skeleton.fill(spoiled_by(doubts, y))
