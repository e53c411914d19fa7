"""Approximate implicit differentiation, by conjugate gradients or by fixed point."""

import optax
from optax.tree import sub

from jaxcso._core import checks
from jaxcso._core.protocol import Estimator
from jaxcso.bilevel._batches import NamedBatches
from jaxcso.bilevel._estimator import Step
from jaxcso.bilevel._linear import conjugate_gradient, fixed_point
from jaxcso.bilevel._linear_system import LinearSystem, implicit_method
from jaxcso.bilevel._oracle import BilevelOracle
from jaxcso.bilevel._problem import BilevelProblem, X, Y
from jaxcso.bilevel.solvers._inner_loop import InnerLoop


def aid(
    problem: BilevelProblem,
    inner: InnerLoop,
    *,
    solver: str = "cg",
    steps: int,
    step_size: optax.ScalarOrSchedule | None = None,
    hessian: str = "exact",
    damping: float = 0.0,
    warm_start: bool = False,
) -> Estimator:
    """Approximate implicit differentiation: ``f_x - Jv``, where ``Hv = f_y`` at the inner solution.

    H is the inner Hessian in y, and ``Jv = grad_x <g_y, v>``. Memory does not grow with the inner steps. The formula
    assumes a stationary y and a positive definite H: watch ``info.inner_residual`` and ``info.linear_residual``.

    Args:
        problem: The problem. With samplers, Jv has a batch of its own.
        inner: The inner loop, which must not project or freeze.
        solver: ``"cg"``: conjugate gradients, on one batch throughout. It stops at non-positive curvature, and then
            ``info.extras["negative_curvature"]`` is 1. Or ``"fixed_point"``: ``v <- v - a (Hv - f_y)``, each time on a
            fresh batch.
        steps: K, the steps of the linear solver.
        step_size: a, for ``"fixed_point"`` only: below 2 over the largest eigenvalue of H. A number or a schedule.
        hessian: ``"exact"``, or ``"finite_difference"``, which takes first derivatives only. It moves y by about
            0.5% of ``1 + |y|`` in float32, so the loss must be near quadratic on that scale. ``info.linear_residual``
            is taken with another step, and shows when it is not.
        damping: Solve with ``H + damping I``.
        warm_start: Whether v starts from the last step's, in place of zero.

    Example:
        >>> estimator = jaxcso.aid(bilevel_problem, jaxcso.InnerLoop(optax.sgd(0.2), 100), steps=3)
        >>> gradient, state, info = estimator.estimate(jax.random.key(0), jnp.ones(3), estimator.init(jnp.ones(3)))
        >>> [round(value, 4) for value in gradient.tolist()]
        [1.0, 0.25, 0.0625]

    References:
        Grazzi, Franceschi, Pontil and Salzo, On the Iteration Complexity of Hypergradient Computation, ICML 2020.
    """
    checks.choice("solver", solver, ("cg", "fixed_point"))
    if (step_size is None) != (solver == "cg"):
        remedy = 'Leave it out, or pass solver="fixed_point"' if solver == "cg" else "Pass a positive number"
        raise ValueError(f"step_size is {checks.describe(step_size)} with solver={solver!r}. {remedy}.")
    steps, damping = checks.count("steps", steps), checks.positive("damping", damping, or_zero=True)
    step_size_at = checks.rate("step_size", 1 if solver == "cg" else step_size)

    def step(oracle: BilevelOracle, batch: NamedBatches, x: X, y: Y, v: Y | None) -> Step:
        solution = oracle.solve(x, y, batch.solve)
        f = oracle.outer(x, solution.y, batch.outer)
        system = LinearSystem(oracle, solution, f.grad_y, batch, damping)
        if solver == "cg":
            H = system.hessian(0)
            v, indefinite = conjugate_gradient(H, system.f_y, steps, v)
            residual, extras = system.residual(v, H), {"negative_curvature": indefinite}
        else:
            v = fixed_point(system.hessian, system.f_y, steps, step_size_at(oracle.count), v)
            residual, extras = system.residual(v), {}
        gradient = sub(f.grad_x, system.cross_term(v))
        return Step(gradient, solution, v if warm_start else None, outer=f, linear_residual=residual, extras=extras)

    return implicit_method(
        "aid",
        problem,
        inner,
        step,
        solver=solver,
        steps=steps,
        step_size=step_size,
        hessian=hessian,
        damping=damping,
        warm_start=warm_start,
    )
