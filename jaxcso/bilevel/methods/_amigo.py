"""AmIGO: implicit differentiation with v carried from step to step."""

import jax
import optax
from optax.tree import sub

from jaxcso._core import checks
from jaxcso._core.protocol import Estimator
from jaxcso._core.trees import add_scaled
from jaxcso.bilevel._batches import NamedBatches
from jaxcso.bilevel._estimator import Step
from jaxcso.bilevel._implicit import implicit_method
from jaxcso.bilevel._linear_system import LinearSystem
from jaxcso.bilevel._oracle import BilevelOracle
from jaxcso.bilevel._problem import BilevelProblem, X, Y
from jaxcso.bilevel.solvers._interface import InnerSolver


def amigo(
    problem: BilevelProblem,
    inner: InnerSolver,
    *,
    steps: int,
    step_size: optax.ScalarOrSchedule,
    hessian: str = "exact",
) -> Estimator:
    r""":func:`aid` by fixed point, with v carried from step to step, so that a few steps are enough.

    At the :math:`y` that ``inner`` returns, and from the last step's :math:`v`, or from zero at the first step:

    .. math::

        v &\leftarrow v - a (H_k v - f_y) \quad \text{for } k = 1, \dots, K \\
        \text{estimate} &= f_x - Jv

    :math:`f` and :math:`g` are the outer and the inner loss, and their subscripts are gradients. :math:`H` is the
    Hessian of :math:`g` in :math:`y`, and :math:`Jv = \nabla_x \langle g_y, v \rangle`. Each :math:`H_k` is :math:`H`
    on a fresh batch.

    Args:
        problem: The problem.
        inner: Any inner solver. The published method carries y too, so give it a warm start.
        steps: :math:`K`.
        step_size: :math:`a`: a number or a schedule, below 2 over the largest eigenvalue of :math:`H`.
        hessian: ``"exact"`` or ``"finite_difference"``, as for :func:`aid`.

    Example:
        >>> inner = jaxcso.InnerLoop(optax.sgd(0.2), 5, warm_start=True)
        >>> estimator = jaxcso.amigo(bilevel_problem, inner, steps=5, step_size=0.2)

    References:
        Arbel and Mairal, `Amortized Implicit Differentiation for Stochastic Bilevel Optimization
        <https://openreview.net/forum?id=3PN4iyXBeF>`__, ICLR 2022.
    """
    steps, step_size_at = checks.count("steps", steps), checks.rate("step_size", step_size)

    def step(oracle: BilevelOracle, batch: NamedBatches, x: X, y: Y, v: Y) -> Step:
        solution = oracle.solve(x, y, batch.solve)
        f = oracle.outer(x, solution.y, batch.outer)
        system, a = LinearSystem(oracle, solution, f.grad_y, batch), step_size_at(oracle.count)
        # Our v is minus the paper's z.
        v = jax.lax.fori_loop(0, steps, lambda i, v: add_scaled(v, -a, sub(system.hessian(i)(v), system.b)), v)
        residual, doubts = system.judge(v, a, from_zero=False)
        return Step(sub(f.grad_x, system.cross_term(v)), solution, v, outer=f, linear_residual=residual, doubts=doubts)

    return implicit_method(
        "amigo",
        problem,
        inner,
        step,
        solver="fixed_point",
        steps=steps,
        step_size=step_size,
        hessian=hessian,
        warm_start=True,
    )
