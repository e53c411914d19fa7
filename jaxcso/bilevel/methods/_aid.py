"""Approximate implicit differentiation."""

import optax
from optax.tree import sub

from jaxcso._core import checks
from jaxcso._core.protocol import Estimator
from jaxcso.bilevel import _guards
from jaxcso.bilevel._batches import NamedBatches
from jaxcso.bilevel._estimator import Step
from jaxcso.bilevel._implicit import implicit_method
from jaxcso.bilevel._linear_solver import LinearSolver, Preconditioner, SolveFunction
from jaxcso.bilevel._linear_system import LinearSystem
from jaxcso.bilevel._oracle import BilevelOracle
from jaxcso.bilevel._problem import BilevelProblem, X, Y
from jaxcso.bilevel.solvers._solving import InnerSolver


def aid(
    problem: BilevelProblem,
    inner: InnerSolver,
    *,
    solver: str | SolveFunction = "cg",
    steps: int | None = None,
    step_size: optax.ScalarOrSchedule | None = None,
    hessian: str = "exact",
    damping: float = 0.0,
    warm_start: bool = False,
    tolerance: float | None = None,
    preconditioner: Preconditioner | None = None,
    product_batches: int = 1,
) -> Estimator:
    r"""Approximate implicit differentiation: the hypergradient from one linear solve at the inner solution.

    .. math::

        (H + \lambda I)\, v = f_y, \qquad \text{estimate} = f_x - Jv

    :math:`f` and :math:`g` are the outer and the inner loss, and their subscripts are gradients. :math:`H` is the
    Hessian of :math:`g` in :math:`y`, and :math:`Jv = \nabla_x \langle g_y, v \rangle`. All are taken at the :math:`y`
    that ``inner`` returns.

    With an ``inner_prox``, the system is restricted to the directions in which y is free to move, and the prox's own
    dependence on x is added. The inner solver is never differentiated, so it may be of any kind, and memory does not
    grow with its steps. The formula assumes a solved inner problem and a positive definite :math:`H`: :func:`run` warns
    when the residuals say otherwise.

    Args:
        problem: The problem. With samplers, H and Jv have batches of their own.
        inner: Any inner solver. An :class:`InnerLoop` must not project or freeze.
        solver: ``"cg"``: conjugate gradients, on one batch throughout. It stops at non-positive curvature, and then
            ``info.extras["negative_curvature"]`` is 1. Or ``"fixed_point"``: :math:`v \leftarrow v - a (Hv - f_y)`,
            each time on a fresh batch. Or a function ``solver(operator, b, start) -> v``, where ``operator(v)`` is Hv
            and the vectors are trees like y, with ``None`` at the leaves that are not floats.
        steps: The steps of the linear solver; with a tolerance, the most to take. A function needs none.
        step_size: :math:`a`, for ``"fixed_point"`` only: below 2 over the largest eigenvalue of H. A number or a
            schedule.
        hessian: ``"exact"``, or ``"finite_difference"``, which takes first derivatives only. It moves y by about
            0.5% of ``1 + |y|`` in float32, so the loss must be near quadratic on that scale. ``info.linear_residual``
            checks Hv and Jv with another step, and shows when it is not.
        damping: :math:`\lambda`.
        warm_start: Whether v starts from the last step's, in place of zero.
        tolerance: Stop once :math:`\|Hv - f_y\|/\|f_y\|` is this small, or down to rounding. With a prox, only the free
            directions count. ``info.linear_capped`` is 1 if the solve ends above it.
        preconditioner: ``preconditioner(v)`` or ``preconditioner(x, y, v)``: the product of v with a symmetric positive
            definite matrix near the inverse of H.
        product_batches: k. Each product with H or J, and the outer loss with its gradients, is the mean over k batches,
            taken one at a time. With :func:`epochs`, k batches can cover a data set exactly.

    Example:
        >>> estimator = jaxcso.aid(bilevel_problem, jaxcso.InnerLoop(optax.sgd(0.2), 100), steps=3)
        >>> gradient, state, info = estimator.estimate(jax.random.key(0), jnp.ones(3), estimator.init(jnp.ones(3)))
        >>> [round(value, 4) for value in gradient.tolist()]
        [1.0, 0.25, 0.0625]

    References:
        Grazzi, Franceschi, Pontil and Salzo, `On the Iteration Complexity of Hypergradient Computation
        <https://proceedings.mlr.press/v119/grazzi20a.html>`__, ICML 2020.
    """
    linear = LinearSolver.checked(solver, steps, step_size, tolerance, preconditioner)
    damping = checks.positive("damping", damping, or_zero=True)
    product_batches = checks.count("product_batches", product_batches)

    def step(oracle: BilevelOracle, batch: NamedBatches, x: X, y: Y, last_v: Y | None) -> Step:
        solution = oracle.solve(x, y, batch.solve)
        f = oracle.mean_outer(x, solution.y, batch.outer)
        system = LinearSystem(oracle, solution, f.grad_y, batch, damping)
        solved = linear.solve(system, solution, last_v, oracle.count)  # Hv = f_y; both iterations are in _linear.py
        return Step(
            sub(f.grad_x, system.cross_term(solved.v)),
            solution,
            solved.v if warm_start else None,
            outer=f,
            linear_residual=solved.residual,
            linear_capped=solved.capped,
            extras=solved.extras,
        )

    estimator = implicit_method(
        "aid",
        problem,
        inner,
        step,
        solver=linear.name,
        steps=linear.steps,
        step_size=step_size,
        hessian=hessian,
        damping=damping,
        warm_start=warm_start,
        product_batches=product_batches,
        more_settings={"tolerance": tolerance, "product_batches": product_batches},
    )
    _guards.warn_of_partial_pass("aid", problem, product_batches)
    return estimator
