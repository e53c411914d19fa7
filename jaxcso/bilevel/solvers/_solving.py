"""What the methods need of a solver, whatever its kind."""

from typing import Any, TypeAlias

from jaxcso._backend.batching import LazyStack
from jaxcso._core import checks
from jaxcso.bilevel._batches import Batches
from jaxcso.bilevel._inner_problem import InnerProblem, Solution
from jaxcso.bilevel._problem import Y, check_problem
from jaxcso.bilevel.solvers._black_box import BlackBox, solve_on_host
from jaxcso.bilevel.solvers._inner_loop import Descent, InnerLoop

InnerSolver: TypeAlias = InnerLoop | BlackBox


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
