"""Approximate implicit differentiation."""

import jax.numpy as jnp
import optax
from optax.tree import sub

from jaxcso._core import checks, trees
from jaxcso._core.protocol import Estimator
from jaxcso.bilevel._batches import NamedBatches
from jaxcso.bilevel._checking import Checked, checked_accuracy
from jaxcso.bilevel._constraints import space_of
from jaxcso.bilevel._damping import checked_damping
from jaxcso.bilevel._estimator import Step
from jaxcso.bilevel._implicit import implicit_method
from jaxcso.bilevel._inner_problem import InnerProblem, Solution
from jaxcso.bilevel._linear_solver import LinearSolver, Preconditioner, SolveFunction
from jaxcso.bilevel._linear_system import LinearSystem
from jaxcso.bilevel._oracle import BilevelOracle
from jaxcso.bilevel._problem import BilevelProblem, X, Y
from jaxcso.bilevel.solvers._interface import InnerSolver
from jaxcso.bilevel.solvers._newton import Newton


def aid(
    problem: BilevelProblem,
    inner: InnerSolver | None = None,
    *,
    solver: str | SolveFunction = "cg",
    steps: int | None = None,
    accuracy: float | None = None,
    inexact: bool = False,
    step_size: optax.ScalarOrSchedule | None = None,
    hessian: str = "exact",
    damping: float | str = 0.0,
    warm_start: bool = False,
    tolerance: float | None = None,
    preconditioner: Preconditioner | None = None,
    product_batches: int = 1,
) -> Estimator:
    r"""Implicit differentiation: the hypergradient from a linear system at the inner solution, checked.

    .. math::

        (H + \lambda I)\, v = f_y, \qquad \text{estimate} = f_x - Jv

    :math:`f` and :math:`g` are the outer and the inner loss, and their subscripts are gradients. :math:`H` is the
    Hessian of :math:`g` in :math:`y`, and :math:`Jv = \nabla_x \langle g_y, v \rangle`. With an ``inner_prox``, the
    system is restricted to the directions in which y is free to move, and the prox's own dependence on x is added. The
    inner solver is never differentiated, so it may be of any kind, and memory does not grow with its steps.

    For an ``inner_root`` it solves :math:`F_y^\top v = f_y` and returns :math:`f_x - F_x^\top v`, with LU or GMRES in
    the place of conjugate gradients. With ``inner_equalities`` or ``inner_inequalities``, :math:`F` is the KKT
    conditions. The solver returns y alone, and the multipliers are found and reported in ``info.extras``.

    ``aid(problem)`` needs no setting and no scaling. The gradient is within ``accuracy`` of the exact one, relative to
    the size of its terms, and ``info.error`` is the measured error. Otherwise it is NaN, ``info.doubts`` names the
    cause, and :func:`run` raises :class:`Failed`.

    Args:
        problem: The problem. Its ``sample_inner`` must be absent, constant, or from :func:`epochs`, which gives whole
            passes in bounded memory. ``sample_outer`` may be any.
        inner: The inner solver, by default :class:`Newton`. From the y of that or of :class:`ProximalGradient`, ``aid``
            goes on until it is right. Any other may be solving another problem, so its y is polished only if it met its
            tolerance or is within about 1% of stationary, and otherwise the estimate fails.
        solver: ``"cg"``: conjugate gradients. Or ``"fixed_point"``: :math:`v \leftarrow v - a (Hv - f_y)`. Or a
            function ``solver(operator, b, start) -> v``, where ``operator(v)`` is Hv and the vectors are trees like y,
            with ``None`` at the leaves that are not floats. The check goes on from the v of the last two.
        steps: The most steps of the linear solve. The check goes on from there, so it needs none.
        accuracy: By default 1e-3 in float32, and 1e-6 in float64.
        inexact: Whether to run AID as published, with nothing checked: ``steps`` linear steps at the y that ``inner``
            returns, with the residuals reported. CG keeps one batch, and the fixed point takes a fresh one each time.
            CG stops at non-positive curvature, and then ``info.extras["negative_curvature"]`` is 1. An
            :class:`InnerLoop` must not project or freeze.
        step_size: :math:`a`, for ``"fixed_point"`` only: below 2 over the largest eigenvalue of H. A number or a
            schedule.
        hessian: ``"exact"``, or ``"finite_difference"``, which takes first derivatives only. It moves y by about
            0.5% of ``1 + |y|`` in float32, so the loss must be near quadratic on that scale. ``info.error``, or with
            ``inexact`` ``info.linear_residual``, compares it with another step.
        damping: :math:`\lambda`, or ``"auto"``: zero if :math:`H` is positive definite, and otherwise up to twice the
            least that makes it so. That takes about the products of one solve, and is reported as
            ``info.extras["damping"]``.
        warm_start: Whether v starts from the last step's, in place of zero.
        tolerance: Stop the linear solve once :math:`\|Hv - f_y\|/\|f_y\|` is this small. With a prox, only the
            free directions count. ``info.linear_capped`` is 1 if the steps run out first.
        preconditioner: ``preconditioner(v)`` or ``preconditioner(x, y, v)``: the product of v with a symmetric positive
            definite matrix near the inverse of H. The check has its own, which this replaces above 256 entries of y.
        product_batches: k. The outer loss with its gradients is the mean over k batches, taken one at a time. With
            ``inexact``, so is each product with H or J.

    Example:
        >>> estimator, x = jaxcso.aid(bilevel_problem), jnp.ones(3)
        >>> gradient, state, info = estimator.estimate(jax.random.key(0), x, estimator.init(x))
        >>> [round(value, 4) for value in gradient.tolist()], bool(info.error < 1e-5)
        ([1.0, 0.25, 0.0625], True)

    References:
        Grazzi, Franceschi, Pontil and Salzo, `On the Iteration Complexity of Hypergradient Computation
        <https://proceedings.mlr.press/v119/grazzi20a.html>`__, ICML 2020.
    """
    inner, accuracy = Newton() if inner is None else inner, checked_accuracy("aid", problem, accuracy, inexact)
    linear = LinearSolver.of(solver, steps, step_size, tolerance, preconditioner, inexact)
    linear.check_suits(problem)
    given_damping = checked_damping(damping, problem)
    product_batches = checks.count("product_batches", product_batches)

    def checked_step(oracle: BilevelOracle, batch: NamedBatches, x: X, y: Y, last_v: Y | None) -> Step:
        stated = InnerProblem(oracle.losses, x, differentiable=True).as_stated(batch.solve)
        check = Checked(stated, space_of(stated, y), linear, accuracy, given_damping, oracle.differences)
        if inner.warm_start:  # x may have moved the loss's domain
            y = optax.tree.where(jnp.isfinite(stated.objective(None)(y)), y, trees.cast_like(oracle.losses.start(x), y))
        at = check.minimum(inner, y, batch.solve, oracle.warm)
        found = check.hypergradient(at, lambda y: oracle.mean_outer(x, y, batch.outer), last_v, oracle.count)
        # A failed solve must not spoil the next one's start.
        y = optax.tree.where(at.has_failed, y, trees.cast_like(check.space.tree(at.end.y), y))
        extras = check.multipliers(at) | ({"damping": at.damping} if given_damping is None else {})
        if solver == "cg" and "negative_curvature" in found.doubts:
            extras["negative_curvature"] = found.doubts["negative_curvature"]
        return Step(
            found.gradient,
            Solution(y, at.end.residual, stated, at.capped, at.optimizer_state),
            found.v if warm_start else None,
            outer=found.outer,
            linear_residual=found.residual,
            linear_capped=None if tolerance is None else found.capped,
            doubts=found.doubts,
            error=found.error,
            extras=extras,
        )

    def published_step(oracle: BilevelOracle, batch: NamedBatches, x: X, y: Y, last_v: Y | None) -> Step:
        solution = oracle.solve(x, y, batch.solve)
        f = oracle.mean_outer(x, solution.y, batch.outer)
        system = LinearSystem(oracle, solution, f.grad_y, batch, given_damping)
        solved = linear.solve(system, solution, last_v, oracle.count)  # Hv = f_y; both iterations are in _linear.py
        return Step(
            sub(f.grad_x, system.cross_term(solved.v)),
            solution,
            solved.v if warm_start else None,
            outer=f,
            linear_residual=solved.residual,
            linear_capped=solved.capped,
            extras=solved.extras | ({"damping": system.damping} if given_damping is None else {}),
        )

    return implicit_method(
        "aid",
        problem,
        inner,
        published_step if inexact else checked_step,
        solver=linear.name,
        steps=linear.steps,
        step_size=step_size,
        hessian=hessian,
        damping="auto" if given_damping is None else given_damping,
        warm_start=warm_start,
        product_batches=product_batches,
        more_settings={
            "tolerance": tolerance,
            "product_batches": product_batches,
            "accuracy": accuracy,
            "inexact": inexact,
        },
        checked=not inexact,
        inexact=inexact,
    )
