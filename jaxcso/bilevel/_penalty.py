"""F2SA: the hypergradient from first derivatives of a penalised inner problem."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxcso._core import checks, trees
from jaxcso._core.partition import Tree
from jaxcso._core.protocol import Estimator
from jaxcso.bilevel import _guards
from jaxcso.bilevel._inner import Descent, Objective, solver_batches, solver_settings
from jaxcso.bilevel._losses import Batches
from jaxcso.bilevel._method import Outcome, Point, bilevel_estimator
from jaxcso.bilevel._problem import BilevelProblem, InnerLoop, check_solver


def f2sa(problem: BilevelProblem, inner: InnerLoop, *, penalty: float, central: bool = False) -> Estimator:
    """A fully first-order hypergradient, from two inner solves on the same batches.

    With ``y_s = argmin g + s f``, the hypergradient is the derivative of ``g_x(x, y_s) + s f_x(x, y_s)`` in s at 0.
    This takes its difference with ``s = 1/penalty``. It is right with a projection onto a fixed set too.
    ``info.inner_residual`` is the worse of the two solves'.

    Args:
        problem: The problem.
        inner: The inner loop. With a warm start, both solutions are carried.
        penalty: 1/s. The bias falls like s, and rounding errors grow like 1/s.
        central: Whether to take the difference between s and -s, in place of s and 0. The bias then falls like s^2,
            but ``g - s f`` must be strongly convex: a penalty above ``L_f/mu_g``. The state's y is the mean of the two.

    Example:
        >>> estimator = jaxcso.f2sa(bilevel_problem, jaxcso.InnerLoop(optax.sgd(0.2), 100), penalty=100, central=True)
        >>> gradient, state, info = estimator.estimate(jax.random.key(0), jnp.ones(3), estimator.init(jnp.ones(3)))
        >>> [round(value, 2) for value in gradient.tolist()]
        [1.0, 0.25, 0.06]

    References:
        Kwon, Kwon, Wright and Nowak, A Fully First-Order Method for Stochastic Bilevel Optimization, ICML 2023.
    """
    check_solver(problem, inner, differentiated_by="f2sa")
    penalty = checks.positive("penalty", penalty)
    high = 1 / penalty
    low = -high if central else 0.0

    def rule(point: Point) -> Outcome:
        losses, x = point.losses, point.x
        plain = Descent.of(losses, inner, x, point.batches[0])

        def penalised(s: float) -> Descent:
            def objective_at(index: Any) -> Objective:
                g, batch = plain.objective_at(index), point.batches[2].take(index)
                return lambda y: g(y) + s * losses.outer(x, y, batch)[0]

            return dataclasses.replace(plain, objective_at=objective_at)

        starts = point.memory if inner.warm_start else (point.y, point.y)
        y_high, high_residual = penalised(high).solve(starts[0])
        y_low, low_residual = (penalised(low) if central else plain).solve(starts[1])
        inner_batch, outer_batch = point.batch(3), point.batch(1)

        def difference(x: Tree) -> jax.Array:
            features = losses.features(x, inner_batch)
            g_high, g_low = (losses.inner_from_features(features, y, inner_batch) for y in (y_high, y_low))
            f_high, f_low = (losses.outer(x, y, outer_batch)[0] for y in (y_high, y_low))
            return (g_high - g_low) / (high - low) + ((f_high + f_low) / 2 if central else f_high)

        y = trees.scale(0.5, optax.tree.add(y_high, y_low)) if central else y_low
        value, extras = losses.outer(x, y, outer_batch)
        residual, memory = jnp.maximum(high_residual, low_residual), (y_high, y_low) if inner.warm_start else None
        return Outcome(jax.grad(difference)(x), y, value, extras, residual, memory=memory)

    def check(point: Point) -> None:
        _guards.resolves_step("penalty", penalty, high, point.y, lambda least: f"Pass {1 / least:.0f} or less")
        _guards.resolves_differences("f2sa", point, in_outer=True)
        _guards.keeps_start("f2sa", point, inner)
        _guards.is_stationary("f2sa", point, inner, allows_constraints=True)

    return bilevel_estimator(
        "f2sa",
        {"penalty": penalty, "central": central, **solver_settings(inner)},
        problem,
        rule,
        batches=[
            solver_batches(problem, inner),
            Batches(problem.sample_outer),
            Batches(problem.sample_outer, inner.steps),
            Batches(problem.sample_inner),
        ],
        warm_start=inner.warm_start,
        differences=True,
        check=check,
        init_memory=(lambda point: (point.y, point.y)) if inner.warm_start else None,
    )
