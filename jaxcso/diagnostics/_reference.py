"""The gradient that estimators are measured against, when none is estimated by sampling."""

import dataclasses
from typing import Any

import jax
import numpy as np
import optax

from jaxcso._backend.batching import LazyStack
from jaxcso._core import checks, doubts, trees
from jaxcso._core.optimizers import ProjectState, contains
from jaxcso._core.partition import Skeleton, Tree
from jaxcso._core.protocol import Estimator
from jaxcso.bilevel._estimator import BilevelEstimator
from jaxcso.bilevel._inner_problem import InnerProblem
from jaxcso.bilevel._losses import Losses
from jaxcso.bilevel._problem import BilevelProblem, is_constrained, states_inner
from jaxcso.bilevel.methods._aid import aid
from jaxcso.diagnostics._compare import flatten, precise_program

_FAR = 1e-2  # a distance from the solution, as a share of its size
_AT_REST = 1e-3  # a second solve's move, as a share of the first's or of the distance left


def given_gradient(reference: Tree, x: Tree, skeleton: Skeleton) -> np.ndarray:
    shapes = jax.tree.map(np.shape, x)
    try:
        floats = skeleton.select(reference)
        found = jax.tree.map(lambda leaf: np.asarray(leaf, float).shape, floats)
        fits = jax.tree.flatten(found) == jax.tree.flatten(shapes)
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
    return states_inner(problem) and problem.sample_inner is problem.sample_outer is problem.inner_state is None


def has_steps_to_study(problem: BilevelProblem) -> bool:
    """Whether proximal steps and CG solve it."""
    return can_be_solved(problem) and problem.inner_root is None and not is_constrained(problem)


@dataclasses.dataclass(frozen=True)
class SolvedProblem:
    """The checked hypergradient, or NaN and the cause."""

    losses: Losses
    x: Tree
    gradient: np.ndarray
    y: Tree
    warnings: list[str]

    @classmethod
    def at(cls, problem: BilevelProblem, x: Tree, skeleton: Skeleton) -> "SolvedProblem":
        if not can_be_solved(problem):
            raise ValueError(
                "reference is None, and a bilevel problem with samplers or an inner_state, or without an inner_loss, "
                "has no default. Pass the true gradient, or an accurate Estimator such as aid on the full data."
            )

        def solve(arguments: tuple[Tree, Skeleton]) -> tuple[jax.Array, Tree, Any]:
            x, skeleton = arguments
            estimator, whole = aid(problem), skeleton.fill(x)
            gradient, state, info = estimator.estimate(jax.random.key(0), whole, estimator.init(whole))
            return flatten(skeleton.select(gradient)), state.y_floats, info.doubts

        gradient, y, flags = precise_program(solve, (x, skeleton))((x, skeleton))
        warnings = [f"There is no reference. {doubts.message(name)}" for name in doubts.raised(flags)]
        return cls(Losses.at(problem, x, skeleton)[0], x, np.asarray(gradient, np.float64), y, warnings)

    def is_missed_by(self, estimator: Estimator) -> bool:
        """Whether an estimator's inner loop heads for another point, and not merely slowly for this one."""
        solver = estimator._solver if isinstance(estimator, BilevelEstimator) else None
        losses, x, start = self.losses, self.x, self.losses.start(self.x)
        if solver is None or self.warnings or (optimizer := solver.optimizer_at(losses, x)) is None:
            return False

        def solve_from(y0: Tree) -> Tree:
            return solver.run(InnerProblem(losses, x), y0, LazyStack.given(None, solver.steps or 1)).y

        def distance(y: Tree, other: Tree) -> float:
            return float(trees.norm(optax.tree.sub(y, other)))

        solve = precise_program(solve_from, start)
        size, reached = max(float(trees.norm(self.y)), distance(start, self.y)), solve(start)
        if contains(optimizer.init(start), (ProjectState,)):
            return distance(solve(self.y), self.y) > _FAR**2 * size
        left = distance(reached, self.y)
        # A loop that is only slow moves as far in a second solve as in the first.
        return left > _FAR * size and distance(solve(reached), reached) <= _AT_REST * min(
            distance(reached, start), left
        )
