"""Implicit differentiation: solve the inner problem, then Hv = f_y, and return f_x - Jv."""

from collections.abc import Callable
from typing import Any

import optax

from jaxcso._core import checks, trees
from jaxcso._core.partition import Tree
from jaxcso._core.protocol import Estimator, merge_extras
from jaxcso.bilevel import _guards, _linear
from jaxcso.bilevel._inner import solve, solver_batches, solver_settings
from jaxcso.bilevel._losses import Batches
from jaxcso.bilevel._method import Outcome, Point, bilevel_estimator
from jaxcso.bilevel._problem import BilevelProblem, InnerLoop, check_solver
from jaxcso.bilevel._products import Curvature, curvature, uses_differences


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
    return _implicit("aid", problem, inner, solver, steps, step_size, hessian, damping, warm_start)


def stocbio(
    problem: BilevelProblem, inner: InnerLoop, *, steps: int, step_size: optax.ScalarOrSchedule, hessian: str = "exact"
) -> Estimator:
    """Implicit differentiation with a Neumann series, each term on a fresh batch.

    ``r_0 = f_y``, ``r_i = r_{i-1} - a H_i r_{i-1}`` and ``v = a (r_0 + ... + r_K)``. The estimate is ``f_x - Jv``, on
    another batch. The arguments are those of :func:`aid`.

    Example:
        >>> estimator = jaxcso.stocbio(bilevel_problem, jaxcso.InnerLoop(optax.sgd(0.2), 50), steps=30, step_size=0.2)

    References:
        Ji, Yang and Liang, Bilevel Optimization: Convergence Analysis and Enhanced Design, ICML 2021.
    """
    return _implicit("stocbio", problem, inner, "neumann", steps, step_size, hessian, 0.0, False)


def amigo(
    problem: BilevelProblem, inner: InnerLoop, *, steps: int, step_size: optax.ScalarOrSchedule, hessian: str = "exact"
) -> Estimator:
    """:func:`aid` by fixed point, with v carried from step to step, so that a few steps are enough.

    The published method carries y too: give ``inner`` a warm start. The arguments are those of :func:`aid`.

    Example:
        >>> inner = jaxcso.InnerLoop(optax.sgd(0.2), 5, warm_start=True)
        >>> estimator = jaxcso.amigo(bilevel_problem, inner, steps=5, step_size=0.2)

    References:
        Arbel and Mairal, Amortized Implicit Differentiation for Stochastic Bilevel Optimization, ICLR 2022.
    """
    return _implicit("amigo", problem, inner, "fixed_point", steps, step_size, hessian, 0.0, True)


def _implicit(
    name: str,
    problem: BilevelProblem,
    inner: InnerLoop,
    solver: str,
    steps: int,
    step_size: Any,
    hessian: str,
    damping: float,
    warm_start: bool,
) -> Estimator:
    check_solver(problem, inner, differentiated_by=name)
    steps, damping = checks.count("steps", steps), checks.positive("damping", damping, or_zero=True)
    step_size_at = checks.rate("step_size", 1 if solver == "cg" else step_size)
    differences = uses_differences(hessian)

    def rule(point: Point) -> Outcome:
        losses, x = point.losses.keeping_features(point.x), point.x
        y, inner_residual = solve(losses, inner, x, point.y, point.batches[0])
        outer = losses.outer_gradients(x, y, point.batch(1))
        final = curvature(hessian, losses, x, y, point.batch(3))

        def damped(products: Callable[[Tree], tuple[Tree, Tree]]) -> _linear.Operator:
            return lambda v: trees.add_scaled(products(v)[1], damping, v)

        def curvature_at(index: Any) -> Curvature:
            return curvature(hessian, losses, x, y, point.batches[2].take(index)) if problem.sample_inner else final

        def operator_at(index: Any) -> _linear.Operator:
            return damped(curvature_at(index).products)

        extras, checked, a = outer.extras, final, step_size_at(point.step)
        if solver == "cg":
            checked = curvature_at(0)
            v, indefinite = _linear.conjugate_gradient(damped(checked.products), outer.f_y, steps, point.memory)
            extras = merge_extras({"negative_curvature": indefinite}, extras)
        elif solver == "neumann":
            v = _linear.neumann_series(operator_at, outer.f_y, steps, a)
        else:
            v = _linear.fixed_point(
                operator_at, outer.f_y, steps, a, point.memory if warm_start else zero_vector(point)
            )
        gradient = optax.tree.sub(outer.f_x, final.products(v)[0])
        linear_residual = _linear.relative_residual(damped(checked.second_opinion)(v), outer.f_y)
        return Outcome(gradient, y, outer.value, extras, inner_residual, linear_residual, v if warm_start else None)

    def check(point: Point) -> None:
        _guards.keeps_start(name, point, inner)
        _guards.is_stationary(name, point, inner)
        if differences:
            _guards.resolves_differences(name, point)

    settings = {"solver": solver, "steps": steps, "step_size": step_size, "hessian": hessian, "damping": damping}
    return bilevel_estimator(
        name,
        settings | {"warm_start": warm_start} | solver_settings(inner),
        problem,
        rule,
        batches=[
            solver_batches(problem, inner),
            Batches(problem.sample_outer),
            Batches(problem.sample_inner, 1 if solver == "cg" else steps),
            Batches(problem.sample_inner),
        ],
        warm_start=inner.warm_start,
        stateful=warm_start or callable(step_size),
        differences=differences,
        check=check,
        init_memory=zero_vector if warm_start else None,
    )


def zero_vector(point: Point) -> Tree:
    """The first v."""
    return trees.zeros(trees.widen(point.y))
