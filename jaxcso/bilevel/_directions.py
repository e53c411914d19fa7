"""The random directions along which the zeroth-order methods probe."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax

from jaxcso._backend import batching
from jaxcso._backend.batching import LazyStack, Maximum
from jaxcso._core import checks, trees
from jaxcso._core.trees import scale
from jaxcso.bilevel import _guards
from jaxcso.bilevel._inner_problem import Solution
from jaxcso.bilevel._problem import X
from jaxcso.bilevel._products import (
    RESOLUTION,
)


@dataclasses.dataclass(frozen=True)
class Directions:
    count: int
    smoothing: chex.Numeric
    distribution: str
    central: bool
    chunk_size: int | None

    @classmethod
    def checked(
        cls, count: int, smoothing: float, distribution: str, central: bool, chunk_size: int | None
    ) -> "Directions":
        count, smoothing = checks.count("directions", count), checks.positive("smoothing", smoothing)
        checks.choice("distribution", distribution, ("gaussian", "sphere", "unit"))
        return cls(count, smoothing, distribution, central, checks.optional_count("chunk_size", chunk_size))

    @property
    def settings(self) -> dict[str, Any]:
        return {
            "directions": self.count,
            "smoothing": self.smoothing,
            "distribution": self.distribution,
            "central": self.central,
        }

    def mu(self, x: X) -> X:
        """The smoothing for each entry of x, widened where x + mu u would round back towards x."""

        def for_leaf(leaf: jax.Array) -> jax.Array:
            spread = {"gaussian": 1, "sphere": optax.tree.size(x), "unit": leaf.size}[self.distribution]
            least = RESOLUTION * trees.epsilon(leaf) * math.sqrt(spread) * jnp.abs(leaf)
            return jnp.maximum(self.smoothing, least).astype(leaf.dtype)

        return jax.tree.map(for_leaf, x)

    def mean(
        self, along: Callable[[X], tuple[X, Solution]], key: chex.PRNGKey, x: X, base: Solution
    ) -> tuple[X, Solution]:
        """The mean of `along(u)`, times dim(x) on the sphere; and `base`, capped if the solve of any direction was."""

        def term(key: chex.PRNGKey) -> tuple[X, Maximum]:
            vector, solution = along(self._draw(key, x))
            return vector, Maximum(solution.capped)

        keys = LazyStack.computed(lambda index: jax.random.fold_in(key, index), self.count)
        mean, capped = batching.mean(term, keys, self.chunk_size)
        if base.capped is not None:
            base = dataclasses.replace(base, capped=base.capped | (capped.value > 0))
        return scale(optax.tree.size(x), mean) if self.distribution == "sphere" else mean, base

    def resolves_smoothing(self, now: _guards.Situation) -> None:
        mu = self.smoothing
        _guards.resolves_step("smoothing", mu, mu, (now.x, now.y), lambda least: f"Pass {least:.1e} or more")

    def _draw(self, key: chex.PRNGKey, x: X) -> X:
        u = optax.tree.random_like(key, x)
        if self.distribution == "sphere":
            return trees.divide(u, optax.tree.norm(u))
        return jax.tree.map(lambda leaf: leaf / optax.tree.norm(leaf), u) if self.distribution == "unit" else u
