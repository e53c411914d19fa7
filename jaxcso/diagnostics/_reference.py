"""The gradient that estimators are measured against, when none is estimated by sampling."""

from typing import Any

import jax
import numpy as np
import optax

from jaxcso._backend.program import Program
from jaxcso._core import checks, trees
from jaxcso._core.partition import Skeleton, Tree
from jaxcso.bilevel._losses import Losses
from jaxcso.bilevel._problem import BilevelProblem
from jaxcso.bilevel.methods._aid import aid
from jaxcso.bilevel.solvers._inner_loop import InnerLoop
from jaxcso.diagnostics._repeats import flatten

_SOLVER_STEPS = 500
_TOLERANCE = 1e-3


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


def solved_hypergradient(problem: BilevelProblem, x: Tree, skeleton: Skeleton) -> tuple[np.ndarray, list[str]]:
    """Implicit differentiation with long solves, and a warning if they were not long enough."""
    if problem.inner_loss is None or problem.sample_inner is not None or problem.sample_outer is not None:
        raise ValueError(
            "reference is None, and a bilevel problem with samplers, or without an inner_loss, has no default. Pass "
            "the true gradient, or an accurate Estimator such as aid on the full data."
        )
    estimator = aid(problem, InnerLoop(optax.lbfgs(), _SOLVER_STEPS), steps=_SOLVER_STEPS)

    def solve(arguments: tuple[Tree, Skeleton]) -> tuple[jax.Array, Any, jax.Array]:
        x, skeleton = arguments
        losses, y0 = Losses.at(problem, x, skeleton)
        gradient, _, info = estimator.estimate(jax.random.key(0), skeleton.fill(x), estimator.init(skeleton.fill(x)))
        return flatten(skeleton.select(gradient)), info, trees.norm(jax.grad(losses.inner, 1)(x, y0, None))

    gradient, info, first_residual = Program(solve, (x, skeleton), None)((x, skeleton))
    # A start that is already a solution leaves nothing to reduce.
    solved = info.inner_residual <= _TOLERANCE * max(first_residual, _TOLERANCE) and info.linear_residual <= _TOLERANCE
    warning = (
        f"The reference is unreliable: its solves left an inner residual of {info.inner_residual:.2g} and a linear "
        f"residual of {info.linear_residual:.2g}. Pass a reference of your own."
    )
    return np.asarray(gradient, np.float64), [] if solved and not info.extras["negative_curvature"] else [warning]
