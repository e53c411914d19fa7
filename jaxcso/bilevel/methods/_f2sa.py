"""F2SA: the hypergradient from first derivatives of a penalised inner problem."""

import dataclasses
from typing import Any

import chex
import jax
import optax

from jaxcso._core import checks
from jaxcso._core.protocol import Estimator
from jaxcso._core.trees import scale
from jaxcso.bilevel import _guards
from jaxcso.bilevel._batches import Batches, NamedBatches
from jaxcso.bilevel._estimator import Step, build_method
from jaxcso.bilevel._inner_problem import InnerProblem, Objective
from jaxcso.bilevel._oracle import BilevelOracle
from jaxcso.bilevel._problem import BilevelProblem, X, Y, check_problem
from jaxcso.bilevel._warm_start import WarmStart
from jaxcso.bilevel.solvers._inner_loop import Descent, InnerLoop
from jaxcso.bilevel.solvers._interface import check_solver


def f2sa(problem: BilevelProblem, inner: InnerLoop, *, penalty: float, central: bool = False) -> Estimator:
    r"""A fully first-order hypergradient, from two inner solves on the same batches.

    .. math::

        y_s &= \arg\min_y\ g(x, y) + s f(x, y) \\
        G(s) &= g_x(x, y_s) + s f_x(x, y_s) \\
        \text{estimate} &= \frac{G(s) - G(0)}{s}

    :math:`f` and :math:`g` are the outer and the inner loss, and their subscripts are gradients. The hypergradient is
    the derivative :math:`G'(0)`, and the estimate is its forward difference. It is right with a projection onto a fixed
    set too. ``info.inner_residual`` is the worse of the two solves'.

    Args:
        problem: The problem.
        inner: The inner loop. With a warm start, both solutions are carried.
        penalty: :math:`1/s`. The bias falls like :math:`s`, and rounding errors grow like :math:`1/s`.
        central: Whether to return :math:`(G(s) - G(-s))/(2s)`. The bias then falls like :math:`s^2`, but
            :math:`g - s f` must be strongly convex in y: the penalty must exceed the largest curvature of :math:`f`
            over the least of :math:`g`. The state's y is the mean of the two solutions.

    Example:
        >>> estimator = jaxcso.f2sa(bilevel_problem, jaxcso.InnerLoop(optax.sgd(0.2), 100), penalty=100, central=True)
        >>> gradient, state, info = estimator.estimate(jax.random.key(0), jnp.ones(3), estimator.init(jnp.ones(3)))
        >>> [round(value, 2) for value in gradient.tolist()]
        [1.0, 0.25, 0.06]

    References:
        Kwon, Kwon, Wright and Nowak, `A Fully First-Order Method for Stochastic Bilevel Optimization
        <https://proceedings.mlr.press/v202/kwon23c.html>`__, ICML 2023.
    """
    check_problem(problem, needs_inner_loss=False)
    for refuse in (_guards.refuse_prox, _guards.refuse_root, _guards.refuse_constraints):
        refuse("f2sa", problem)
    check_solver(problem, inner, differentiated_by="f2sa")
    checks.instance("inner", inner, InnerLoop, "an InnerLoop, since f2sa solves problems of its own; or use aid")
    penalty = checks.positive("penalty", penalty)
    high = 1 / penalty
    low = -high if central else 0.0

    def step(oracle: BilevelOracle, batch: NamedBatches, x: X, y: Y, memory: tuple[Any, ...] | None) -> Step:
        plain = inner.stepper(inner.facing(InnerProblem(oracle.losses, x), batch.solve), batch.solve, oracle.warm)

        def penalised(s: chex.Numeric) -> Descent:
            def objective_at(index: chex.Numeric) -> Objective:
                g, outer_batch = plain.objective_at(index), batch.penalty.take(index)
                return lambda y: g(y) + s * oracle.outer_loss(x, y, outer_batch)

            return dataclasses.replace(plain, objective_at=objective_at)

        start_high, start_low, *high_state = memory or (y, y)
        warm_high = WarmStart(start_high, high_state[0], None) if high_state else None
        at_high = dataclasses.replace(penalised(high), warm=warm_high).solve(start_high)
        at_low = (penalised(low) if central else plain).solve(start_low)
        ys = at_high.y, at_low.y

        def difference(x: X) -> jax.Array:
            """Of g + s f between the two solutions, over that of s."""
            g_high, g_low = map(InnerProblem(oracle.losses, x).objective(batch.cross_term), ys)
            f_high, f_low = (oracle.outer_loss(x, y, batch.outer) for y in ys)
            return (g_high - g_low) / (high - low) + ((f_high + f_low) / 2 if central else f_high)

        y = scale(0.5, optax.tree.add(*ys)) if central else at_low.y
        solution = at_low.or_worse(at_high)
        memory = memory and (*ys, *([at_high.optimizer_state] if inner.carry_state else []))
        return Step(jax.grad(difference)(x), dataclasses.replace(solution, y=y), memory)

    def both_starts(oracle: BilevelOracle, x: X, y: Y) -> tuple[Any, ...]:
        """The second solve needs an optimizer state of its own, too."""
        return y, y, *([inner.carried_state(oracle.losses, x, y)] if inner.carry_state else [])

    def resolves_penalty(now: _guards.Situation) -> None:
        _guards.resolves_step("penalty", penalty, high, now.y, lambda least: f"Pass {1 / least:.0f} or less")

    return build_method(
        "f2sa",
        problem,
        step,
        solver=inner,
        batches={"penalty": Batches("outer", inner.steps), "cross_term": Batches("inner")},
        settings={"penalty": penalty, "central": central},
        guards=[resolves_penalty, _guards.resolves_outer_loss, *_guards.STATIONARY_IN_A_FIXED_SET],
        init_memory=both_starts if inner.warm_start else None,
        differences=True,
        own_residual=True,
    )
