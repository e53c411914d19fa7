"""stocBiO: implicit differentiation with a Neumann series."""

import jax
import optax
from optax.tree import sub

from jaxcso._core import checks
from jaxcso._core.protocol import Estimator
from jaxcso._core.trees import add_scaled, scale
from jaxcso.bilevel._batches import NamedBatches
from jaxcso.bilevel._estimator import Step
from jaxcso.bilevel._implicit import implicit_method
from jaxcso.bilevel._linear_system import LinearSystem
from jaxcso.bilevel._oracle import BilevelOracle
from jaxcso.bilevel._problem import BilevelProblem, X, Y
from jaxcso.bilevel.solvers._interface import InnerSolver


def stocbio(
    problem: BilevelProblem,
    inner: InnerSolver,
    *,
    steps: int,
    step_size: optax.ScalarOrSchedule,
    hessian: str = "exact",
) -> Estimator:
    r"""Implicit differentiation with a Neumann series, each term on a fresh batch.

    At the :math:`y` that ``inner`` returns:

    .. math::

        r_0 &= f_y, \qquad r_k = r_{k-1} - a H_k r_{k-1} \\
        v &= a (r_0 + r_1 + \dots + r_K) \\
        \text{estimate} &= f_x - Jv

    :math:`f` and :math:`g` are the outer and the inner loss, and their subscripts are gradients. :math:`H` is the
    Hessian of :math:`g` in :math:`y`, and :math:`Jv = \nabla_x \langle g_y, v \rangle`. Each :math:`H_k` is :math:`H`
    on a fresh batch, and :math:`Jv` takes another.

    Args:
        problem: The problem.
        inner: Any inner solver, as for :func:`aid`.
        steps: :math:`K`.
        step_size: :math:`a`: a number or a schedule, below 2 over the largest eigenvalue of :math:`H`.
        hessian: ``"exact"`` or ``"finite_difference"``, as for :func:`aid`.

    Example:
        >>> estimator = jaxcso.stocbio(bilevel_problem, jaxcso.InnerLoop(optax.sgd(0.2), 50), steps=30, step_size=0.2)

    References:
        Ji, Yang and Liang, `Bilevel Optimization: Convergence Analysis and Enhanced Design
        <https://proceedings.mlr.press/v139/ji21c.html>`__, ICML 2021.
    """
    steps, step_size_at = checks.count("steps", steps), checks.rate("step_size", step_size)

    def step(oracle: BilevelOracle, batch: NamedBatches, x: X, y: Y, _: None) -> Step:
        solution = oracle.solve(x, y, batch.solve)
        f = oracle.outer(x, solution.y, batch.outer)
        system, a = LinearSystem(oracle, solution, f.grad_y, batch), step_size_at(oracle.count)

        def add_term(i: jax.Array, series: tuple[Y, Y]) -> tuple[Y, Y]:
            r, total = series
            r = add_scaled(r, -a, system.hessian(i)(r))
            return r, optax.tree.add(total, r)

        _, total = jax.lax.fori_loop(0, steps, add_term, (system.b, system.b))
        v = scale(a, total)
        residual, doubts = system.judge(v, a, from_zero=True)
        return Step(sub(f.grad_x, system.cross_term(v)), solution, outer=f, linear_residual=residual, doubts=doubts)

    return implicit_method(
        "stocbio", problem, inner, step, solver="neumann", steps=steps, step_size=step_size, hessian=hessian
    )
