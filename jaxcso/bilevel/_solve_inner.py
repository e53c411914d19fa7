"""The inner solution, outside any estimator."""

import chex
import jax

from jaxcso._backend import mesh
from jaxcso._core import checks
from jaxcso._core.partition import Skeleton, split_parameters
from jaxcso.bilevel import _guards
from jaxcso.bilevel._batches import Stream
from jaxcso.bilevel._inner_problem import InnerProblem
from jaxcso.bilevel._losses import Losses
from jaxcso.bilevel._problem import BilevelProblem, X, Y
from jaxcso.bilevel.solvers._solving import InnerSolver, check_solver, solve, solver_batches


def solve_inner(problem: BilevelProblem, inner: InnerSolver, x: X, key: chex.PRNGKey, y0: Y = None) -> Y:
    """Solves the inner problem at x: the final model, or the adaptation to a new task.

    Args:
        problem: The problem.
        inner: The solver.
        x: The outer variable.
        key: The key of the batches. They are those of an estimator's inner solve with the same key.
        y0: The start, in place of ``inner_init(x)``.

    Example:
        >>> y = jaxcso.solve_inner(bilevel_problem, jaxcso.InnerLoop(optax.lbfgs(), 10), jnp.ones(3), jax.random.key(0))
        >>> [round(value, 3) for value in y.tolist()]
        [1.0, 0.5, 0.25]
    """
    check_solver(problem, inner)
    floats, x_skeleton = split_parameters(x, "x")
    start, y_skeleton = split_parameters(problem.inner_init(x_skeleton.fill(floats)) if y0 is None else y0, "y0")
    stream = Stream.of(problem, solver_batches(inner))

    def solve_floats(key: chex.PRNGKey, x: X, x_skeleton: Skeleton, start: Y, y_skeleton: Skeleton) -> Y:
        batches = stream.fresh(jax.random.fold_in(key, 0))
        losses = Losses(problem, x_skeleton, y_skeleton)
        _guards.warn_of_solver(inner, losses, x, start)
        return solve(inner, InnerProblem(losses, x), start, batches).y

    arguments = (checks.key(key), floats, x_skeleton, start, y_skeleton)
    return y_skeleton.fill(mesh.with_automatic_axes(solve_floats, *arguments))
