"""DARTS: the gradient through one inner step."""

import optax

from jaxcso._core import checks
from jaxcso._core.protocol import Estimator
from jaxcso._core.trees import add_scaled
from jaxcso.bilevel import _guards
from jaxcso.bilevel._batches import NamedBatches
from jaxcso.bilevel._estimator import Step, build_method
from jaxcso.bilevel._inner_problem import InnerProblem
from jaxcso.bilevel._oracle import BilevelOracle
from jaxcso.bilevel._problem import BilevelProblem, X, Y, check_problem
from jaxcso.bilevel._products import differenced_derivatives

_RADIUS = 0.01  # e |w|, unless y is so large that its dtype needs more


def darts(
    problem: BilevelProblem, *, step_size: optax.ScalarOrSchedule, optimizer: optax.GradientTransformation | None = None
) -> Estimator:
    r"""The gradient through one inner step, with its second-order term by a finite difference.

    .. math::

        y' &= y - a g_y(x, y), \qquad w = f_y(x, y'), \qquad \epsilon = 0.01/\|w\| \\
        \text{estimate} &= f_x(x, y') - a \frac{g_x(x, y + \epsilon w) - g_x(x, y - \epsilon w)}{2 \epsilon} \\
        y &\leftarrow y'

    :math:`f` and :math:`g` are the outer and the inner loss, and their subscripts are gradients. :math:`\epsilon` is
    widened where y is so large that its dtype would round the move away. In effect the method takes :math:`a I` for the
    inverse Hessian, so it stays biased when y has converged.

    Args:
        problem: The problem.
        step_size: :math:`a`: a number or a schedule.
        optimizer: An optax optimizer that makes y's real step, with its state carried. :math:`y'` then serves only the
            estimate.

    Example:
        >>> estimator = jaxcso.darts(bilevel_problem, step_size=0.2)

    References:
        Liu, Simonyan and Yang, `DARTS: Differentiable Architecture Search <https://arxiv.org/abs/1806.09055>`__, ICLR
        2019.
    """
    check_problem(problem)
    step_size_at = checks.rate("step_size", step_size)

    def step(oracle: BilevelOracle, batch: NamedBatches, x: X, y: Y, memory: None) -> Step:
        a = step_size_at(oracle.count)
        g = differenced_derivatives(InnerProblem(oracle.losses, x, differentiable=True), y, batch.inner, _RADIUS)
        y_ahead = add_scaled(y, -a, g.grad_y)
        f = oracle.outer(x, y_ahead, batch.outer)
        Jw, _ = g.products(f.grad_y)  # (g_x(x, y + ew) - g_x(x, y - ew))/(2e), with w = f_y
        y = y_ahead if optimizer is None else oracle.descend(x, y, g.grad_y, batch.inner)
        return Step(add_scaled(f.grad_x, -a, Jw), y, outer=f)

    settings = {"step_size": step_size}
    return build_method(
        "darts",
        problem,
        step,
        settings=settings,
        guards=_guards.IMPLICIT,
        optimizer=optimizer,
        differences=True,
    )
