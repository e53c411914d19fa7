"""What the methods need of a solver, whatever its kind."""

from typing import Any, TypeAlias

from jaxcso._backend.batching import LazyStack
from jaxcso._core import checks
from jaxcso.bilevel._batches import Batches
from jaxcso.bilevel._inner_problem import InnerProblem, Solution
from jaxcso.bilevel._problem import Y, check_problem
from jaxcso.bilevel._warm_start import WarmStart
from jaxcso.bilevel.solvers._black_box import BlackBox, solve_on_host
from jaxcso.bilevel.solvers._inner_loop import Descent, InnerLoop
from jaxcso.bilevel.solvers._proximal_gradient import ProximalDescent, ProximalGradient
from jaxcso.bilevel.solvers._solver import Solver, solve_traced

InnerSolver: TypeAlias = InnerLoop | ProximalGradient | Solver | BlackBox


def solve(
    solver: InnerSolver, inner: InnerProblem, y0: Y, batches: LazyStack, warm: WarmStart | None = None
) -> Solution:
    if isinstance(solver, InnerLoop):
        return Descent.of(solver, inner, batches, warm).solve(y0)
    if isinstance(solver, ProximalGradient):
        return ProximalDescent(solver, inner, batches).solve(y0)
    batch = batches.take(0)
    if isinstance(solver, Solver):
        y = solve_traced(solver, inner.losses, inner.x, y0, batch)
    else:
        y = solve_on_host(solver, inner.losses, inner.x, y0, batch)
    return Solution.measured(inner, y, batch)


def solver_batches(solver: InnerSolver) -> Batches:
    return Batches("inner", getattr(solver, "steps", 1))


def solver_settings(solver: InnerSolver) -> dict[str, Any]:
    defaults = {"steps": None, "warm_start": False, "tolerance": None, "carry_state": False, "restart_every": None}
    return {f"inner_{name}": getattr(solver, name, default) for name, default in defaults.items()}


def tolerance_of(solver: InnerSolver | None) -> float | None:
    return getattr(solver, "tolerance", None)


def check_solver(problem: Any, inner: Any, *, differentiated_by: str | None = None) -> None:
    """`differentiated_by` names a method that needs derivatives of the inner loss."""
    kinds = "jaxcso.InnerLoop(optimizer, steps), a ProximalGradient, a Solver or a BlackBox"
    checks.instance("inner", inner, InnerSolver, kinds)
    check_problem(problem, needs_inner_loss=isinstance(inner, InnerLoop | ProximalGradient))
    if differentiated_by and problem.inner_loss is None:
        raise TypeError(
            f"problem.inner_loss is None, and {differentiated_by} needs derivatives of it. Write the loss that the "
            "solver minimises, or use pzobo, hozog or direct, which need none."
        )
    if isinstance(inner, InnerLoop) and problem.inner_prox is not None:
        raise TypeError(
            "inner is an InnerLoop, which cannot apply inner_prox, since an optax optimizer hides its step size. "
            "Pass jaxcso.ProximalGradient(steps)."
        )
