"""All that a bilevel method may ask of its problem."""

import dataclasses
from typing import cast

import chex
import jax

from jaxcso._backend import batching
from jaxcso._backend.batching import LazyStack
from jaxcso._core import trees
from jaxcso._core.optimizers import SIDESTEPPING, contains, meant_params
from jaxcso.bilevel._inner_problem import InnerProblem, Solution
from jaxcso.bilevel._losses import Losses, OuterGradients
from jaxcso.bilevel._problem import Batch, X, Y
from jaxcso.bilevel._products import InnerDerivatives, differenced_derivatives, exact_derivatives
from jaxcso.bilevel._warm_start import WarmStart
from jaxcso.bilevel.solvers._inner_loop import Descent
from jaxcso.bilevel.solvers._interface import InnerSolver


@dataclasses.dataclass(frozen=True)
class BilevelOracle:
    """A bilevel problem during one step. Only the members described here are public.

    x and y are trees of floats, with ``None`` where the user's trees hold anything else. The oracle puts those leaves
    back, and applies ``inner_features``. g is the inner loss and f the outer.

    Attributes:
        count: The number of steps made before this one, for schedules.
        key: A key for the method's own draws.
    """

    count: jax.Array
    key: chex.PRNGKey
    losses: Losses
    solver: InnerSolver | None
    warm: WarmStart | None
    differences: bool
    shares_features: bool  # between a solve and the products at its solution

    def inner_loss(self, x: X, y: Y, batch: Batch) -> jax.Array:
        """g, to differentiate as you like."""
        if self.losses.problem.inner_root is not None:
            raise TypeError("step calls oracle.inner_loss, but problem has an inner_root. Use oracle.inner for F.")
        return self.losses.inner(x, y, batch)

    def outer_loss(self, x: X, y: Y, batch: Batch) -> jax.Array:
        """f, to differentiate as you like."""
        return self.losses.outer(x, y, batch)[0]

    def inner(self, x: X, y: Y, batch: Batch) -> InnerDerivatives:
        """g at a point, with ``grad_y`` and ``products(v) -> (Jv, Hv)``, all in float32 or wider.

        H is the Hessian in y, and ``Jv = grad_x <g_y, v>``. A product that you do not use is not computed.
        """
        return self.derivatives(InnerProblem(self.losses, x, differentiable=True), y, batch)

    def outer(self, x: X, y: Y, batch: Batch) -> OuterGradients:
        """f at a point, with ``value``, and ``grad_x`` and ``grad_y`` in float32 or wider."""
        (value, extras), gradients = jax.value_and_grad(self.losses.outer, (0, 1), has_aux=True)(x, y, batch)
        return OuterGradients(value, extras, *trees.widen(gradients))

    def start(self, x: X) -> Y:
        """Where a solve at x starts: ``inner_init(x)``, with its derivative, or the last y under a warm start."""
        y = (
            self.losses.start(x)
            if self.warm is None
            else self.warm.unless_new(self.warm.y, lambda: self.losses.start(x))
        )
        return trees.widen(y) if self.differences else y

    def solve(self, x: X, y0: Y, batches: LazyStack) -> Solution:
        """Runs the method's inner solver from y0 on ``batch.solve``. The result has ``y`` and its ``residual``."""
        if self.solver is None:
            raise ValueError("step calls oracle.solve, but the method has no solver. Pass bilevel_estimator inner=.")
        inner = InnerProblem(self.losses, x, differentiable=self.shares_features)
        return self.solver.run(inner, y0, batches, self.warm)

    def descend(self, x: X, y: Y, gradient: Y, batch: Batch) -> Solution:
        """One step of a single-loop method's optimizer, along a gradient that the method has already."""
        assert self.solver is not None
        inner = InnerProblem(self.losses, x)
        descent = cast(Descent, self.solver.stepper(inner, LazyStack.given(None, 1), self.warm))
        objective, start = inner.objective(batch), descent.begin(y)
        if contains(start.optimizer_state, SIDESTEPPING):  # it trains at another point than y
            gradient = jax.grad(objective)(start.y)
        y, state = descent.move(
            objective, start.y, start.optimizer_state, objective(start.y), trees.cast_like(gradient, y)
        )
        return descent.solution(y, state, inner.residual(objective, meant_params(state, y)))

    def mean_outer(self, x: X, y: Y, batches: LazyStack) -> OuterGradients:
        if self.losses.problem.sample_outer is None:
            return self.outer(x, y, None)
        return OuterGradients(**batching.mean(lambda batch: vars(self.outer(x, y, batch)), batches, 1))

    def derivatives(self, inner: InnerProblem, y: Y, batch: Batch) -> InnerDerivatives:
        return (differenced_derivatives if self.differences else exact_derivatives)(inner, y, batch)
