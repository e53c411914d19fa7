"""What the methods need of a solver, whatever its kind."""

from typing import Any, TypeAlias

import chex
import jax

from jaxcso._backend import mesh
from jaxcso._backend.batching import LazyStack
from jaxcso._core import checks
from jaxcso._core.partition import Skeleton, split_parameters
from jaxcso.bilevel._batches import Batches, Stream
from jaxcso.bilevel._inner_problem import InnerProblem, Solution
from jaxcso.bilevel._losses import Losses
from jaxcso.bilevel._problem import BilevelProblem, X, Y, check_problem
from jaxcso.bilevel.solvers._black_box import BlackBox, solve_on_host
from jaxcso.bilevel.solvers._inner_loop import Descent, InnerLoop

InnerSolver: TypeAlias = InnerLoop | BlackBox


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
        batches = stream.read(stream.draw(jax.random.fold_in(key, 0)))
        return solve(inner, InnerProblem(Losses(problem, x_skeleton, y_skeleton), x), start, batches).y

    arguments = (checks.key(key), floats, x_skeleton, start, y_skeleton)
    return y_skeleton.fill(mesh.with_automatic_axes(solve_floats, *arguments))


def solve(solver: InnerSolver, inner: InnerProblem, y0: Y, batches: LazyStack) -> Solution:
    if isinstance(solver, InnerLoop):
        return Descent.of(solver, inner, batches).solve(y0)
    batch = batches.take(0)
    y = solve_on_host(solver, inner.losses, inner.x, y0, batch)
    has_loss = inner.losses.problem.inner_loss is not None
    return Solution(y, inner.residual(inner.objective(batch), y) if has_loss else None, inner)


def solver_batches(solver: InnerSolver) -> Batches:
    return Batches("inner", getattr(solver, "steps", 1))


def solver_settings(solver: InnerSolver) -> dict[str, Any]:
    return {"inner_steps": getattr(solver, "steps", None), "inner_warm_start": solver.warm_start}


def check_solver(problem: Any, inner: Any, *, differentiated_by: str | None = None) -> None:
    checks.instance("inner", inner, InnerSolver, "jaxcso.InnerLoop(optimizer, steps) or a BlackBox")
    if differentiated_by and isinstance(inner, BlackBox):
        raise TypeError(
            f"inner is a BlackBox, and {differentiated_by} needs derivatives of the inner problem. "
            "Pass an InnerLoop, or use pzobo, hozog or direct, which take a BlackBox."
        )
    check_problem(problem, needs_inner_loss=isinstance(inner, InnerLoop))
