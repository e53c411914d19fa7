"""SOBA: one stochastic step of y and of v for each step of x."""

import optax
from optax.tree import sub

from jaxcso._core import checks
from jaxcso._core.protocol import Estimator
from jaxcso._core.trees import add_scaled
from jaxcso.bilevel import _guards
from jaxcso.bilevel._batches import NamedBatches
from jaxcso.bilevel._estimator import Step, build_method, zero_vector
from jaxcso.bilevel._linear import blown_up, relative_residual
from jaxcso.bilevel._oracle import BilevelOracle
from jaxcso.bilevel._problem import BilevelProblem, X, Y, check_problem
from jaxcso.bilevel._products import uses_differences


def soba(
    problem: BilevelProblem,
    *,
    step_size: optax.ScalarOrSchedule,
    hessian: str = "exact",
    optimizer: optax.GradientTransformation | None = None,
) -> Estimator:
    r"""Moves y and the linear system's v by one stochastic step each, for each step of x.

    Every right-hand side is taken at the old :math:`(x, y, v)`, on one inner and one outer batch:

    .. math::

        y &\leftarrow y - a g_y \\
        v &\leftarrow v - a (Hv - f_y) \\
        \text{estimate} &= f_x - Jv

    :math:`f` and :math:`g` are the outer and the inner loss, and their subscripts are gradients. :math:`H` is the
    Hessian of :math:`g` in :math:`y`, and :math:`Jv = \nabla_x \langle g_y, v \rangle`. :math:`v` starts at zero. The
    estimate is right once y and v have settled, so x must move more slowly than they do. With constant steps, the batch
    noise sets a floor.

    Args:
        problem: The problem.
        step_size: :math:`a`: a number or a schedule.
        hessian: ``"exact"`` or ``"finite_difference"``, as for :func:`aid`.
        optimizer: An optax optimizer that steps y in place of :math:`y - a g_y`, with its state carried. :math:`a` then
            steps only v.

    Example:
        >>> estimator = jaxcso.soba(bilevel_problem, step_size=0.2)
        >>> result = jaxcso.run(estimator, optax.sgd(0.0), jnp.ones(3), key=jax.random.key(0), steps=100)
        >>> [round(value, 3) for value in result.estimator_state.y.tolist()]
        [1.0, 0.5, 0.25]

    References:
        Dagréou, Ablin, Vaiter and Moreau, `A Framework for Bilevel Optimization that Enables Stochastic and Global
        Variance Reduction Algorithms
        <https://papers.nips.cc/paper_files/paper/2022/hash/aa84ec1ac3f5fdcf77bce2c22705ab77-Abstract-Conference.html>`__,
        NeurIPS 2022.
    """
    check_problem(problem)
    step_size_at = checks.rate("step_size", step_size)

    def step(oracle: BilevelOracle, batch: NamedBatches, x: X, y: Y, v: Y) -> Step:
        a = step_size_at(oracle.count)
        g = oracle.inner(x, y, batch.inner)
        f = oracle.outer(x, y, batch.outer)
        Jv, Hv = g.products(v)  # our v is minus the paper's
        y = add_scaled(y, -a, g.grad_y) if optimizer is None else oracle.descend(x, y, g.grad_y, batch.inner)
        residual = relative_residual(Hv, f.grad_y)
        doubts = blown_up(a, v, Hv, residual, symmetric=problem.inner_root is None)
        v = add_scaled(v, -a, sub(Hv, f.grad_y))
        return Step(sub(f.grad_x, Jv), y, v, outer=f, linear_residual=residual, doubts=doubts)

    return build_method(
        "soba",
        problem,
        step,
        settings={"step_size": step_size, "hessian": hessian},
        guards=_guards.IMPLICIT,
        optimizer=optimizer,
        init_memory=zero_vector,
        handles_root=True,
        differences=uses_differences(hessian, problem),
    )
