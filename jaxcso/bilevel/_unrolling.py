"""Iterative differentiation: reverse mode through the inner loop."""

from typing import Any

import jax
import optax

from jaxcso._backend import hardware
from jaxcso._core import checks, trees
from jaxcso._core.partition import Tree, is_float
from jaxcso._core.protocol import Estimator
from jaxcso._core.trees import size_in_bytes
from jaxcso.bilevel import _guards
from jaxcso.bilevel._inner import Descent, solver_batches, solver_settings
from jaxcso.bilevel._losses import Batches
from jaxcso.bilevel._method import Outcome, Point, bilevel_estimator
from jaxcso.bilevel._problem import BilevelProblem, InnerLoop, check_solver


def itd(
    problem: BilevelProblem, inner: InnerLoop, *, truncate: int | None = None, checkpoint: bool = False
) -> Estimator:
    """The exact gradient of the outer loss after N inner steps, by reverse mode through them.

    It follows x into ``inner_init`` and the inner optimizer too, and is right with a projection or frozen parts. Its
    memory grows with N. Through Adam, set ``eps_root``.

    Args:
        problem: The problem.
        inner: The inner loop, without a line search.
        truncate: Differentiate only this many last steps.
        checkpoint: Keep about ``2 sqrt(N)`` iterates and recompute the rest, for two more forward passes.

    Example:
        Three steps of MAML.

        >>> loss = lambda x, y, batch: y**2 / 2
        >>> problem = jaxcso.BilevelProblem(loss, loss, inner_init=lambda x: x)
        >>> estimator = jaxcso.itd(problem, jaxcso.InnerLoop(optax.sgd(0.1), steps=3))
        >>> gradient, _, _ = estimator.estimate(jax.random.key(0), 1.0, estimator.init(1.0))
        >>> round(float(gradient), 4)
        0.5314

    References:
        Franceschi, Donini, Frasconi and Pontil, Forward and Reverse Gradient-Based Hyperparameter Optimization,
        ICML 2017.
    """
    check_solver(problem, inner, differentiated_by="itd")
    truncate = checks.optional_count("truncate", truncate)
    skipped = max(0, inner.steps - (truncate or inner.steps))

    def unroll(point: Point) -> tuple[Tree, Any, jax.Array]:
        """y, its pullback to x, and the inner residual."""
        losses, batches = point.losses, point.batches[0]

        def solution(x: Tree) -> tuple[Tree, jax.Array]:
            descent = Descent.of(losses, inner, x, batches)
            carry = descent.begin(point.y if inner.warm_start or skipped else losses.start(x))
            if skipped:
                early = Descent.of(losses, inner, point.x, batches)
                # A rate that the optimizer keeps in its state must keep its derivative.
                carry = jax.tree.map(_with_derivative_of, early.advance(early.begin(point.y), 0, skipped), carry)
            return descent.finish(descent.advance(carry, skipped, inner.steps, checkpoint=checkpoint))

        return jax.vjp(solution, point.x, has_aux=True)

    def rule(point: Point) -> Outcome:
        y, pullback, residual = unroll(point)
        outer = point.losses.outer_gradients(point.x, y, point.batch(1))
        gradient = optax.tree.add(outer.f_x, pullback(trees.cast_like(outer.f_y, y))[0])
        return Outcome(gradient, y, outer.value, outer.extras, residual)

    def check(point: Point) -> None:
        _guards.can_unroll(point, inner)
        _guards.warm_start_keeps_start("itd", point, inner)
        if skipped:
            _guards.keeps_start("itd with truncation", point)
        stored = size_in_bytes(unroll(point)[1])
        hardware.require_memory(stored, "Unrolling", "Lower the inner steps, or pass checkpoint=True or truncate=k.")

    batches = [solver_batches(problem, inner), Batches(problem.sample_outer)]
    settings = {"truncate": truncate, **solver_settings(inner)}
    return bilevel_estimator("itd", settings, problem, rule, batches=batches, warm_start=inner.warm_start, check=check)


def _with_derivative_of(value: Any, source: Any) -> Any:
    return _replace_value(source, value) if is_float(value) else value


@jax.custom_jvp
def _replace_value(source: jax.Array, value: jax.Array) -> jax.Array:
    return value


_replace_value.defjvp(lambda primals, tangents: (primals[1], tangents[0]))
