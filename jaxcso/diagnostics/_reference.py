"""The gradient that estimators are measured against, when none is estimated by sampling."""

import dataclasses
from typing import Any

import jax
import numpy as np
import optax

from jaxcso._backend.batching import LazyStack
from jaxcso._core import checks, trees
from jaxcso._core.partition import Skeleton, Tree
from jaxcso._core.protocol import Estimator
from jaxcso.bilevel._estimator import BilevelEstimator
from jaxcso.bilevel._inner_problem import InnerProblem
from jaxcso.bilevel._losses import Losses
from jaxcso.bilevel._optimizer_probes import OptimizerProbe
from jaxcso.bilevel._problem import BilevelProblem
from jaxcso.bilevel.methods._aid import aid
from jaxcso.bilevel.solvers._inner_loop import Descent, InnerLoop
from jaxcso.bilevel.solvers._proximal_gradient import ProximalGradient
from jaxcso.diagnostics._compare import flatten, precise_program

_SOLVER_STEPS, _PROXIMAL_STEPS = 500, 10_000
_TOLERANCE = 1e-3
_MOVED, _FAR = 1e-4, 1e-2  # distances from the solution, as shares of its size


def given_gradient(reference: Tree, x: Tree, skeleton: Skeleton) -> np.ndarray:
    shapes = jax.tree.map(np.shape, x)
    try:
        floats = skeleton.select(reference)
        fits = jax.tree.map(lambda leaf: np.asarray(leaf, float).shape, floats) == shapes
    except (TypeError, ValueError):
        fits = False
    if not fits:
        raise ValueError(
            f"reference is {checks.describe(reference)}, but x has shapes {shapes}. "
            "Pass the true gradient at x, laid out like x, or an accurate Estimator."
        )
    gradient = np.asarray(flatten(floats), np.float64)
    if not np.isfinite(gradient).all():
        raise ValueError("reference has entries that are not finite. Pass the true gradient at x.")
    return gradient


def can_be_solved(problem: BilevelProblem) -> bool:
    return problem.inner_loss is not None and problem.sample_inner is None and problem.sample_outer is None


@dataclasses.dataclass(frozen=True)
class SolvedProblem:
    """Implicit differentiation with long solves, and a warning if they were not long enough."""

    losses: Losses
    x: Tree
    gradient: np.ndarray
    y: Tree
    warnings: list[str]

    @classmethod
    def at(cls, problem: BilevelProblem, x: Tree, skeleton: Skeleton) -> "SolvedProblem":
        if not can_be_solved(problem):
            raise ValueError(
                "reference is None, and a bilevel problem with samplers, or without an inner_loss, has no default. "
                "Pass the true gradient, or an accurate Estimator such as aid on the full data."
            )

        def solve(arguments: tuple[Tree, Skeleton]) -> tuple[jax.Array, Tree, Any, jax.Array]:
            x, skeleton = arguments
            losses, y0 = Losses.at(problem, x, skeleton)
            inner, whole = InnerProblem(losses, x), skeleton.fill(x)
            first_residual = inner.residual(inner.objective(None), y0)
            solver: InnerLoop | ProximalGradient = InnerLoop(optax.lbfgs(), _SOLVER_STEPS)
            if problem.inner_prox is not None:
                rounding: Any = 10 * trees.epsilon(y0) * first_residual
                solver = ProximalGradient(_PROXIMAL_STEPS, tolerance=rounding)
            estimator = aid(problem, solver, steps=_SOLVER_STEPS)
            gradient, state, info = estimator.estimate(jax.random.key(0), whole, estimator.init(whole))
            return flatten(skeleton.select(gradient)), state.y_floats, info, first_residual

        gradient, y, info, first_residual = precise_program(solve, (x, skeleton))((x, skeleton))
        # A start that is already a solution leaves nothing to reduce.
        solved = info.inner_residual <= _TOLERANCE * max(first_residual, _TOLERANCE)
        solved = solved and info.linear_residual <= _TOLERANCE and not info.extras["negative_curvature"]
        warning = (
            f"The reference is unreliable: its solves left an inner residual of {info.inner_residual:.2g} and a linear "
            f"residual of {info.linear_residual:.2g}. Pass a reference of your own."
        )
        return cls(
            Losses.at(problem, x, skeleton)[0], x, np.asarray(gradient, np.float64), y, [] if solved else [warning]
        )

    def is_missed_by(self, estimator: Estimator) -> bool:
        """Whether an estimator's inner loop heads for another point, and not merely slowly for this one."""
        solver = estimator._solver if isinstance(estimator, BilevelEstimator) else None
        if not isinstance(solver, InnerLoop):
            return False
        losses, x, start = self.losses, self.x, self.losses.start(self.x)

        def solve_from(y0: Tree) -> Tree:
            return Descent.of(solver, InnerProblem(losses, x), LazyStack.given(None, solver.steps)).solve(y0).y

        def distance(y: Tree) -> float:
            return float(trees.norm(optax.tree.sub(y, self.y)))

        solve, probe = precise_program(solve_from, start), OptimizerProbe(solver, losses, x, start)
        size, reached = max(float(trees.norm(self.y)), distance(start)), solve(start)
        if probe.projects() or probe.clamps_to_an_array():
            return distance(solve(self.y)) > _MOVED * size
        if distance(reached) <= _FAR * size:
            return False
        # A loop that is only slow moves as far in a second solve as in the first.
        first, second = (float(trees.norm(optax.tree.sub(*ys))) for ys in ((reached, start), (solve(reached), reached)))
        return bool(probe.frozen_leaves()) or second <= _TOLERANCE * min(first, distance(reached))
