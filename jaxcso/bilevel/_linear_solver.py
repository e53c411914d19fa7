"""The linear solver that `aid` and `argmin` are given: its options, and its report."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import chex
import jax
import optax

from jaxcso._core import checks, trees
from jaxcso.bilevel._gmres import gmres
from jaxcso.bilevel._inner_problem import InnerProblem, Solution
from jaxcso.bilevel._linear import Operator, conjugate_gradient, fixed_point
from jaxcso.bilevel._linear_system import LinearSystem
from jaxcso.bilevel._problem import BilevelProblem, X, Y, is_constrained

SolveFunction: TypeAlias = Callable[[Operator, Y, Y], Y]
Preconditioner: TypeAlias = Callable[[Y], Y] | Callable[[X, Y, Y], Y]


@dataclasses.dataclass(frozen=True)
class LinearSolution:
    v: Y
    residual: jax.Array
    capped: jax.Array | None  # None without a tolerance
    extras: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class LinearSolver:
    solver: str | SolveFunction
    steps: int | None
    step_size_at: Callable[[Any], Any] | None
    tolerance: float | None
    preconditioner: Any

    @classmethod
    def of(
        cls, solver: Any, steps: Any, step_size: Any, tolerance: Any, preconditioner: Any, inexact: bool
    ) -> "LinearSolver":
        if callable(solver):
            checks.function("solver", solver, "operator", "b", "start")
            if preconditioner is not None:
                raise ValueError("preconditioner was given, but solver is a function. Apply it inside that function.")
        else:
            checks.choice("solver", solver, ("cg", "fixed_point"))
            if steps is None and (inexact or solver != "cg"):
                raise TypeError(f"steps is None with solver={solver!r}. Pass the most steps for the linear solve.")
        if (step_size is not None) != (solver == "fixed_point"):
            remedy = "Pass a positive number" if step_size is None else 'Leave it out, or pass solver="fixed_point"'
            raise ValueError(
                f"step_size is {checks.describe(step_size)} with solver={checks.describe(solver)}. {remedy}."
            )
        if not (callable(preconditioner) and checks.accepts(preconditioner, 1)):
            checks.function("preconditioner", preconditioner, "x", "y", "v", optional=True)
        return cls(
            solver,
            checks.optional_count("steps", steps),
            None if step_size is None else checks.rate("step_size", step_size),
            checks.optional_positive("tolerance", tolerance),
            preconditioner,
        )

    def check_suits(self, problem: Any) -> None:
        is_own = self.solver != "cg" or self.preconditioner is not None
        if is_own and isinstance(problem, BilevelProblem) and is_constrained(problem):
            raise ValueError(
                "solver and preconditioner act on trees like y, and with inner_equalities or inner_inequalities the "
                "system has the multipliers too. Leave them out: its matrix is factored."
            )

    @property
    def name(self) -> str:
        return self.solver if isinstance(self.solver, str) else "function"

    def solve(self, system: LinearSystem, solution: Solution, start: Y | None, count: chex.Numeric) -> LinearSolution:
        """`count` is the outer step, for a schedule."""
        assert solution.problem is not None
        losses, precondition = solution.problem.losses, self.precondition(solution.problem, solution.y)
        goal = None if self.tolerance is None else system.goal(self.tolerance)
        if self.step_size_at is not None:
            assert self.steps is not None
            a = self.step_size_at(count)
            solved = fixed_point(system.hessian, system.b, self.steps, a, start, goal=goal, precondition=precondition)
            return LinearSolution(
                solved.v, system.residual(solved.v), None if goal is None else solved.short_of_goal, {}
            )
        H = system.hessian(0)
        if callable(self.solver):
            v = self.solver(H, system.b, trees.zeros(system.b) if start is None else start)
            v = losses.conform("solver", v, system.b)
            residual = system.residual(v, H)
            return LinearSolution(v, residual, None if self.tolerance is None else ~(residual <= self.tolerance), {})
        assert self.steps is not None
        least = system.goal(0.0) if goal is None else goal
        if losses.problem.inner_root is not None:
            expand = precondition or (lambda v: v)
            left = system.b if start is None else optax.tree.sub(system.b, H(start))
            solved = gmres(lambda v: H(expand(v)), left, self.steps, goal=least)
            v = expand(solved.v) if start is None else optax.tree.add(start, expand(solved.v))
            return LinearSolution(v, system.residual(v, H), None if goal is None else solved.short_of_goal, {})
        solved = conjugate_gradient(H, system.b, self.steps, start, goal=least, precondition=precondition)
        capped, extras = None if goal is None else solved.short_of_goal, {"negative_curvature": solved.indefinite}
        return LinearSolution(solved.v, system.residual(solved.v, H), capped, extras)

    def solve_plainly(self, operator: Operator, b: Y, inner: InnerProblem, y: Y, count: chex.Numeric) -> Y:
        """From zero, with no report, by a solver other than CG."""
        if callable(self.solver):
            return inner.losses.conform("solver", self.solver(operator, b, trees.zeros(b)), b)
        assert self.steps is not None and self.step_size_at is not None
        goal = None if self.tolerance is None else self.tolerance * trees.norm(b)
        a, precondition = self.step_size_at(count), self.precondition(inner, y)
        return fixed_point(lambda _: operator, b, self.steps, a, goal=goal, precondition=precondition).v

    def precondition(self, inner: InnerProblem, y: Y) -> Operator | None:
        if self.preconditioner is None:
            return None
        losses = inner.losses
        point = (
            ()
            if checks.accepts(self.preconditioner, 1)
            else (losses.x_skeleton.fill(inner.x), losses.y_skeleton.fill(y))
        )
        return lambda v: losses.conform("preconditioner", self.preconditioner(*point, v), v)
