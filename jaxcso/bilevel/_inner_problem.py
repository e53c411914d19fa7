"""The inner problem at one x, which computes its features as seldom as it can."""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp

from jaxcso._core import trees
from jaxcso._core.partition import Tree, split
from jaxcso.bilevel._losses import Losses
from jaxcso.bilevel._problem import Batch, X, Y

Objective: TypeAlias = Callable[[Y], jax.Array]


@dataclasses.dataclass(frozen=True)
class Features:
    """The features of one batch, as floats to differentiate."""

    floats: Tree
    pull_back: Callable[[Tree], X]
    fill: Callable[[Tree], Tree]  # floats -> what the inner loss receives


class InnerProblem:
    """Without a sampler there is one batch, so its features are computed here, once for every use.

    With `differentiable` they come with their pullback, so that second-order products can share them too.
    """

    def __init__(self, losses: Losses, x: X, *, differentiable: bool = False) -> None:
        self.losses, self.x = losses, x
        problem = losses.problem
        self.features_vary = problem.inner_features is not None and problem.sample_inner is not None
        self._shared = self._linearise(None) if differentiable and not self.features_vary else None
        if self._shared is not None:
            self._fixed = self._shared.fill(self._shared.floats)
        elif not self.features_vary and problem.inner_loss is not None:
            self._fixed = losses.features(x, None)

    def objective(self, batch: Batch) -> Objective:
        features = self.losses.features(self.x, batch) if self.features_vary else self._fixed
        return lambda y: self.losses.inner_from_features(features, y, batch)

    def features(self, batch: Batch) -> Features:
        return self._shared or self._linearise(batch)

    def residual(self, objective: Objective, y: Y) -> jax.Array:
        """How far y is from solving the problem."""
        return trees.norm(jax.lax.stop_gradient(jax.grad(objective)(y)))

    def _linearise(self, batch: Batch) -> Features:
        floats, pullback, skeleton = jax.vjp(lambda x: split(self.losses.features(x, batch)), self.x, has_aux=True)
        return Features(floats, lambda cotangent: pullback(cotangent)[0], skeleton.fill)


@dataclasses.dataclass(frozen=True)
class Solution:
    """Where a solver ended."""

    y: Y
    residual: jax.Array | None  # on the last batch; None without an inner loss
    problem: InnerProblem | None = None  # with the features that products at y can share

    def or_worse(self, other: "Solution") -> "Solution":
        """This solution, with the worse report of the two."""
        return dataclasses.replace(self, residual=jax.tree.map(jnp.maximum, self.residual, other.residual))
