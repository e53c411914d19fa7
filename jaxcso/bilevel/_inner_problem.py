"""The inner problem at one x, which computes its features as seldom as it can."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import optax

from jaxcso._backend.batching import LazyStack
from jaxcso._core import trees
from jaxcso._core.features import Features
from jaxcso._core.partition import Tree
from jaxcso._core.protocol import Doubts
from jaxcso._tracing.traced import without_derivative
from jaxcso.bilevel._losses import Losses
from jaxcso.bilevel._problem import Batch, X, Y, is_constrained, states_inner, without_sampler

RESOLUTION = 256  # the fewest units in the last place that a difference may span

Objective: TypeAlias = Callable[[Y], jax.Array]
Differentiate: TypeAlias = Callable[[Objective], Callable[[Y], tuple[jax.Array, Y]]]  # as jax.value_and_grad


@dataclasses.dataclass(frozen=True, eq=False)
class OnBatch:
    """The inner loss on one batch, as a function of y."""

    losses: Losses
    features: Tree
    batch: Batch

    def __call__(self, y: Y) -> jax.Array:
        return self.losses.inner_from_features(self.features, y, self.batch)

    def next_running(self, y: Y) -> Tree:
        return self.losses.next_running(self.features, y, self.batch)


class InnerProblem:
    """Without a sampler there is one batch, so its features are computed here, once for every use.

    With `differentiable` they come with their pullback, so that second-order products can share them too.
    """

    def __init__(self, losses: Losses, x: X, *, differentiable: bool = False) -> None:
        self.losses, self.x, self._differentiable = losses, x, differentiable
        problem = losses.problem
        self.features_vary = problem.inner_features is not None and problem.sample_inner is not None
        self._shared = self._linearise(None) if differentiable and not self.features_vary else None
        if self._shared is not None:
            self._fixed = self._shared.fill(self._shared.floats)
        elif not self.features_vary and states_inner(problem):
            self._fixed = losses.features(x, None)

    def objective(self, batch: Batch) -> "OnBatch":
        return OnBatch(self.losses, self.losses.features(self.x, batch) if self.features_vary else self._fixed, batch)

    def as_stated(self, batches: LazyStack) -> "InnerProblem":
        """The problem on all its data, whatever batch it is then given. `batches` serves a constant sampler."""
        if self.losses.problem.sample_inner is None:
            return self
        losses = dataclasses.replace(self.losses, problem=without_sampler(self.losses.problem, batches.take))
        return InnerProblem(losses, self.x, differentiable=self._differentiable)

    def features(self, batch: Batch) -> Features:
        return self._shared or self._linearise(batch)

    def residual(self, objective: Objective, y: Y, step: jax.Array | None = None) -> jax.Array:
        """How far y is from solving the problem."""
        return trees.norm(jax.lax.stop_gradient(self.losses.stepped(self.imbalance(objective, y, step))))

    def imbalance(self, objective: Objective, y: Y, step: jax.Array | None = None) -> Y:
        """The vector that is zero at a solution: the gradient, or with a prox the gradient mapping."""
        gradient = jax.grad(objective)(y)
        if self.losses.problem.inner_prox is None:
            return gradient
        step = natural_step(jax.grad(objective), y, gradient) if step is None else step
        return self.gradient_mapping(y, gradient, step)

    def proximal_step(self, y: Y, gradient: Y, step: jax.Array) -> Y:
        return self.losses.prox(self.x, trees.add_scaled(y, -step, gradient), step)

    def gradient_mapping(self, y: Y, gradient: Y, step: jax.Array) -> Y:
        if self.losses.problem.inner_prox is None:
            return gradient
        y = trees.widen(y)
        return trees.divide(optax.tree.sub(y, self.proximal_step(y, gradient, step)), step)

    def _linearise(self, batch: Batch) -> Features:
        features = functools.partial(self.losses.features, batch=batch)
        return (Features.unshared if self.losses.problem.inner_features is None else Features.of)(features, self.x)


def in_domain(value: jax.Array, gradient: Y) -> Y:
    """The gradient, or NaN where the loss is not finite. A logarithm has a finite derivative on the wrong side too."""
    return trees.scale(jnp.where(jnp.isfinite(value), 1, jnp.nan), gradient)


def natural_step(gradient_at: Callable[[Y], Y], y: Y, gradient: Y, iterations: int = 1) -> jax.Array:
    """One over a typical curvature at y, or 1 where there is none. With many iterations, over the largest."""
    y, gradient = jax.lax.stop_gradient((y, gradient))
    epsilon, size = trees.epsilon(y), trees.largest(y)

    def secant(_: jax.Array, probe: tuple[Y, jax.Array]) -> tuple[Y, jax.Array]:
        direction, distance = trees.divide(probe[0], trees.nonzero(trees.largest(probe[0]))), probe[1]
        change = trees.widen(optax.tree.sub(gradient_at(trees.add_scaled(y, distance, direction)), gradient))
        product = trees.divide(change, trees.nonzero(distance) * trees.nonzero(trees.norm(direction)))
        # y's own size sets the distance, unless y is so near zero that the gradient does not feel the move.
        is_felt = trees.largest(change) > RESOLUTION * epsilon * trees.largest(gradient)
        wider = epsilon ** (1 / 3) * (1 + size)
        return optax.tree.where(is_felt | (distance == wider), (product, distance), (direction, wider))

    def power_method(start: Y) -> Y:
        return jax.lax.fori_loop(0, iterations + 1, secant, (start, epsilon ** (1 / 3) * size))[0]

    curvature = trees.norm(without_derivative(power_method, trees.widen(generic_like(y))))
    return 1 / jnp.where(jnp.isfinite(curvature) & (curvature > 0), curvature, 1)


def generic_like(y: Y) -> Y:
    """A fixed vector with entries up to 1, in no special direction."""

    def wave(leaf: jax.Array) -> jax.Array:
        return jnp.cos(jnp.arange(leaf.size, dtype=jnp.float32) * 2.4).reshape(leaf.shape).astype(leaf.dtype)

    return jax.tree.map(wave, y)


@dataclasses.dataclass(frozen=True)
class Solution:
    """Where a solver ended."""

    y: Y
    residual: jax.Array | None  # on the last batch; None without an inner loss, or without the multipliers
    problem: InnerProblem | None = None  # with the features that products at y can share
    capped: jax.Array | None = None  # whether it ended above its tolerance, if it has one
    optimizer_state: Tree = None  # if it is to be carried
    doubts: Doubts | None = None  # of a solver that checks its own result

    @classmethod
    def measured(cls, inner: InnerProblem, y: Y, batch: Batch) -> "Solution":
        has_residual = states_inner(inner.losses.problem) and not is_constrained(inner.losses.problem)
        return cls(y, inner.residual(inner.objective(batch), y) if has_residual else None, inner)

    @property
    def failures(self) -> Doubts:
        """Each way in which the solver may have missed what it was asked for."""
        return self.doubts or ({} if self.capped is None else {"inner_capped": self.capped})

    def or_worse(self, other: "Solution") -> "Solution":
        """This solution, with the worse report of the two."""
        residual, capped = jax.tree.map(jnp.maximum, (self.residual, self.capped), (other.residual, other.capped))
        return dataclasses.replace(self, residual=residual, capped=capped)
