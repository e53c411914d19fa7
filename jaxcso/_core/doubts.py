"""The one way to fail: doubts name the cause in any program, and outside `jit` and `vmap` they raise `Failed`."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxcso._core import trees
from jaxcso._core.partition import Tree, is_traced


class Failed(RuntimeError):
    """A call could not give what it promises. The message has the cause and the remedy.

    Attributes:
        result: The work done so far. In a notebook it is ``sys.last_value.result``.
        doubts: The names of the causes.
    """

    def __init__(self, message: str, result: Any = None, doubts: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.result, self.doubts = result, doubts


MESSAGES: dict[str, str] = {
    "diverged": (
        "The update, or the gradient's squared norm, was not finite. Lower the optimizer's rate, or the method's own "
        'step_size or inner rate, or look for a NaN in the problem. If "gradient_norm" in the result\'s history was '
        "already growing at a checkpoint's last save, start again in a new folder."
    ),
    "line_search": (
        "The line search stalled where the gradient is not zero, so x is not a minimum. Most often the values and the "
        "gradients disagree: solve the inner problem more exactly, or check the estimator with jaxcso.diagnose."
    ),
    "weights": "weights gave a negative or non-finite weight, or none above zero. Return finite ones, zero or more.",
    "data_ended": "data ended before steps. Repeat the data, as Grain's .repeat() does, or lower steps.",
    "row_outside": (
        "A row number is outside the table. Number the data set's rows from 0, and pass their count as table_size; or "
        "keep sample_indices below the length of outer_points."
    ),
    "inner_capped": (
        "The inner solve reached its cap on steps before its tolerance. Raise the solver's steps, loosen its "
        "tolerance, or solve with jaxcso.Newton(), which needs neither."
    ),
    "linear_capped": (
        "The linear solve ran out of steps before it was accurate. Pass a preconditioner or damping, or use float64. "
        "With inexact=True, raise steps."
    ),
    "not_finite": (
        "A loss, inner_root, inner_prox, a constraint or one of their derivatives is not finite. Check the data, start "
        "y inside their domain, and lower the rate of an inner optimizer that diverges."
    ),
    "derivatives": (
        "The derivatives of inner_loss, inner_root, inner_prox or a constraint disagree with their finite differences, "
        "as they do through stop_gradient, a bisection or a tie in eigh. Give that part its true derivative with "
        "jax.custom_jvp, or use pzobo, which takes none."
    ),
    "kink": (
        "inner_loss has a kink at the solution, as an L1 penalty or a hinge has, so its Hessian says nothing of how y "
        "moves. Put such a penalty in inner_prox (see jaxcso.prox), smooth the loss, or use itd."
    ),
    "inner_solution": (
        "The solver's y is more than 1% from a stationary point of inner_loss, or a root of inner_root. If its steps "
        "are too few, raise them, or solve with jaxcso.Newton(). If it solves another problem, through weight decay, "
        "a constraint, frozen leaves or another scaling of the penalty, state that in inner_loss or inner_prox. To "
        "accept y as it is, pass inexact=True."
    ),
    "negative_curvature": (
        "The inner Hessian has negative curvature at y, which is a saddle and not a minimum. Start y elsewhere, or "
        'raise damping; damping="auto" finds enough.'
    ),
    "no_minimum": (
        "Newton's method did not reach a minimum of inner_loss. If there is none, as for separable classes, add a "
        "penalty. If it has kinks, move them to inner_prox or smooth them. Otherwise start y nearer, raise the "
        "solver's steps, or use float64."
    ),
    "singular": (
        "The inner problem is flat, as far as its dtype can tell, along a direction that the outer loss depends on, so "
        "the derivative is not defined. Add a penalty or damping, or use float64."
    ),
    "no_root": (
        "Newton's method did not reach a root of inner_root. Check that there is one at this x, and that no "
        "stop_gradient hides a part of its Jacobian. Otherwise start y nearer, pass a solver that suits the equations, "
        "such as InnerLoop(optax.sgd(1.0), steps) for a contraction, or use float64."
    ),
    "singular_jacobian": (
        "The Jacobian of inner_root is singular at the root, as far as its dtype can tell, so y has no derivative in "
        "x. If the equations leave a level or a scale of y free, replace one of them by a normalisation. If two roots "
        "meet here, move x. Otherwise add damping, or use float64."
    ),
    "infeasible": (
        "No y was found that meets inner_equalities and inner_inequalities. Check their signs, since an inequality "
        "holds where it is zero or less, and keep x where they can be met, as with bounds. If they are not convex, "
        "start y nearer."
    ),
    "dependent_constraints": (
        "The active constraints are dependent, and x moves them apart, so y has no derivative here. Leave out the "
        "redundant ones, or move x a little."
    ),
    "weakly_active": (
        "An inequality is active with a multiplier of zero, and x moves y across it, so the objective has a kink here "
        "and no derivative. Move x a little, or use float64 if the multiplier is only small."
    ),
    "not_positive_definite": (
        "The Hessian in the latents is not positive definite at the mode, as far as its dtype can tell, so there is no "
        "Laplace approximation. Give every latent a proper prior or enough data, start the latents away from a "
        "saddle, or use float64."
    ),
    "rounding": (
        "Rounding leaves an error above accuracy: the inner problem is too ill-conditioned for its dtype. Use float64, "
        'with jax.config.update("jax_enable_x64", True); or add a penalty, or pass a larger accuracy.'
    ),
    "finite_difference": (
        "The finite differences leave an error above accuracy: inner_loss bends too sharply for their step, or has a "
        'large term in x alone. Pass hessian="exact", or use float64.'
    ),
    "steep_unroll": (
        "The derivative through the inner steps is too large to compute. Training is chaotic, or x moves a gradient "
        "that is exactly zero, where an optimizer such as Adam jumps. Lower the inner rate, raise the optimizer's eps, "
        "or start from another x."
    ),
    "lost_difference": (
        "The differences along the directions are lost in rounding, although a far longer step shows a slope. Remove "
        "any large constant from outer_loss or y, raise smoothing, or use float64."
    ),
    "batches_ended": (
        "An Indexed sampler read past the end of an array, where JAX repeats the last entry. step counts all the "
        "batches of a sequence, through every outer step that it lasts for. Index by step % length."
    ),
    "linear_system": (
        "The iteration for Hv = f_y blew up. Lower step_size to below 2 over the inner Hessian's largest eigenvalue. "
        "If the inner problem is not convex, add a penalty to it."
    ),
}


def message(name: str) -> str:
    return MESSAGES.get(name, f"The estimator raised the doubt {name!r}, so its gradients may be wrong.")


def spoiled_by(doubts: Mapping[str, Any] | None, result: Tree) -> Tree:
    """The result and its derivatives, which are NaN if any flag is true."""
    if not doubts:
        return result
    return trees.scale(jnp.where(jnp.stack([jnp.any(flag) for flag in doubts.values()]).any(), jnp.nan, 1), result)


def raised(doubts: Mapping[str, Any] | None) -> tuple[str, ...]:
    """The names of the true flags. Under `jit` or `vmap` none is known."""
    return () if is_traced(doubts) else tuple(name for name, flag in (doubts or {}).items() if np.asarray(flag).any())


def throw_if_any(doubts: Mapping[str, Any] | None, where: str, result: Any = None) -> None:
    if names := raised(doubts):
        raise Failed(" ".join([f"{where}.", *map(message, names)]), result, names)
