"""The random directions along which the zeroth-order methods probe."""

import dataclasses
import math

import chex
import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from jaxcso._backend.batching import LazyStack
from jaxcso._core import checks, hardware, trees
from jaxcso._core.protocol import Estimator
from jaxcso.bilevel import _guards
from jaxcso.bilevel._estimator import StepRule, build_method
from jaxcso.bilevel._inner_problem import RESOLUTION
from jaxcso.bilevel._problem import BilevelProblem, X
from jaxcso.bilevel.solvers._interface import InnerSolver


@dataclasses.dataclass(frozen=True)
class Directions:
    count: int
    smoothing: chex.Numeric
    distribution: str
    central: bool
    control_variate: bool
    chunk_size: int | None

    @classmethod
    def checked(
        cls,
        count: int,
        smoothing: float,
        distribution: str,
        central: bool,
        control_variate: bool,
        chunk_size: int | None,
    ) -> "Directions":
        count, smoothing = checks.count("directions", count), checks.positive("smoothing", smoothing)
        checks.choice("distribution", distribution, ("gaussian", "orthogonal", "sphere", "unit"))
        if control_variate and distribution == "unit":
            raise ValueError(
                'control_variate needs directions without bias, and distribution is "unit". Pass "orthogonal".'
            )
        chunk_size = checks.optional_count("chunk_size", chunk_size)
        return cls(count, smoothing, distribution, central, control_variate, chunk_size)

    def estimator(
        self, name: str, problem: BilevelProblem, inner: InnerSolver, step: StepRule, *guards: _guards.Guard
    ) -> Estimator:
        """With the control variate, the step's memory is h."""
        settings = {"directions": self.count, "smoothing": self.smoothing, "distribution": self.distribution}
        return build_method(
            name,
            problem,
            step,
            solver=inner,
            settings=settings | {"central": self.central, "control_variate": self.control_variate},
            guards=[self._suits_x, *guards, _guards.warm_start_keeps_start],
            init_memory=(lambda oracle, x, y: trees.zeros(x)) if self.control_variate else None,
            stateful=self.control_variate,
            differences=True,
            handles_prox=True,
        )

    def drawn(self, key: chex.PRNGKey, x: X) -> LazyStack:
        if self.distribution != "orthogonal":
            return LazyStack.computed(lambda j: self._draw_one(jax.random.fold_in(key, j), x), self.count)
        flat, unflatten = ravel_pytree(x)
        basis, triangle = jnp.linalg.qr(jax.random.normal(key, (flat.size, self.count), flat.dtype))
        rows = math.sqrt(flat.size) * jnp.where(jnp.diag(triangle) < 0, -basis, basis).T  # so that u and -u are alike
        return LazyStack.computed(lambda j: unflatten(trees.row(rows, j)), self.count)

    def mu(self, x: X) -> X:
        """The smoothing for each entry of x, widened where x + mu u would round back towards x."""

        def for_leaf(leaf: jax.Array) -> jax.Array:
            spread = {"sphere": optax.tree.size(x), "unit": leaf.size}.get(self.distribution, 1)
            least = RESOLUTION * trees.epsilon(leaf) * math.sqrt(spread) * jnp.abs(leaf)
            return jnp.maximum(self.smoothing, least).astype(leaf.dtype)

        return jax.tree.map(for_leaf, x)

    def learning_rate(self, x: X) -> float:
        """The share of a correction that brings h nearest to what it tracks. For orthogonal directions it is Q/d."""
        overlap = {"orthogonal": 0, "sphere": self.count - 1, "gaussian": self.count + 1}[self.distribution]
        return self.count / (optax.tree.size(x) + overlap)

    def _draw_one(self, key: chex.PRNGKey, x: X) -> X:
        u = optax.tree.random_like(key, x)
        if self.distribution == "sphere":
            return trees.divide(u, optax.tree.norm(u))
        return jax.tree.map(lambda leaf: leaf / optax.tree.norm(leaf), u) if self.distribution == "unit" else u

    def _suits_x(self, now: _guards.Situation) -> None:
        mu, entries = self.smoothing, optax.tree.size(now.x)
        _guards.resolves_step("smoothing", mu, mu, (now.x, now.y), lambda least: f"Pass {least:.1e} or more")
        if self.distribution != "orthogonal":
            return
        if self.count > entries:
            raise ValueError(
                f"directions is {self.count}, but x has {entries} entries, and so no more orthogonal directions. "
                f"Pass {entries} or fewer; {entries} is exact."
            )
        size = 3 * self.count * trees.size_in_bytes(now.x)
        hardware.require_memory(size, "Orthogonal directions", 'Lower directions, or pass distribution="gaussian".')
