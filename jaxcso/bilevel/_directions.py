"""The random directions along which the zeroth-order methods probe, and the solves along them."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from jaxcso._backend import batching, hardware
from jaxcso._backend.batching import LazyStack, Maximum
from jaxcso._core import checks, trees
from jaxcso._core.protocol import Estimator
from jaxcso._core.trees import add_scaled, scale
from jaxcso.bilevel import _guards
from jaxcso.bilevel._estimator import StepRule, build_method
from jaxcso.bilevel._inner_problem import InnerProblem, Solution
from jaxcso.bilevel._oracle import BilevelOracle
from jaxcso.bilevel._problem import BilevelProblem, X, Y
from jaxcso.bilevel._products import (
    RESOLUTION,
)
from jaxcso.bilevel.solvers._black_box import BlackBox, solve_on_host
from jaxcso.bilevel.solvers._solving import InnerSolver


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
            settings=settings | {"central": self.central} | ({"control_variate": True} if self.control_variate else {}),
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


class Probes:
    """The solves of one step: at x, and at x ± mu u_j, all on the same batches."""

    def __init__(self, directions: Directions, oracle: BilevelOracle, x: X, y0: Y, batches: LazyStack) -> None:
        self._directions, self._oracle, self._x, self._batches = directions, oracle, x, batches
        self.u, self.mu = directions.drawn(oracle.key, x).take, directions.mu(x)
        self._from_host = self._solve_all_on_host(oracle.solver) if isinstance(oracle.solver, BlackBox) else None
        if self._from_host is None:
            self.at_x = oracle.solve(x, y0, batches)
        else:
            y = trees.row(self._from_host, 0)
            self.at_x = Solution.measured(InnerProblem(oracle.losses, x), y, batches.take(0))

    def shift(self, j: jax.Array) -> X:
        return optax.tree.mul(self.mu, self.u(j))

    def at(self, sign: int, j: jax.Array) -> tuple[X, Solution]:
        """x + sign mu u_j, and the solution there."""
        moved = add_scaled(self._x, sign, self.shift(j))
        if self._from_host is None:
            return moved, self._oracle.solve(moved, self._oracle.start(moved), self._batches)
        return moved, Solution(trees.row(self._from_host, 1 + j + (sign < 0) * self._directions.count), None)

    def mean(self, term: Callable[[jax.Array], tuple[X, Sequence[Solution]]]) -> tuple[X, Solution]:
        """The mean over j, times dim(x) on the sphere; and the solution at x, capped if any of the solves was."""

        def with_cap(j: jax.Array) -> tuple[X, Maximum]:
            vector, solutions = term(j)
            return vector, Maximum([solution.capped for solution in solutions])

        indices = LazyStack.computed(lambda j: jnp.asarray(j, jnp.int32), self._directions.count)
        mean, caps = batching.mean(with_cap, indices, self._directions.chunk_size)
        solution = self.at_x
        if solution.capped is not None:
            solution = dataclasses.replace(solution, capped=jnp.stack(caps.value).any() | solution.capped)
        return scale(optax.tree.size(mean), mean) if self._directions.distribution == "sphere" else mean, solution

    def _solve_all_on_host(self, solver: BlackBox) -> Y:
        """In one call, so that they can run side by side, and neither chunks nor a mesh add any."""
        count, batch = self._directions.count, self._batches.take(0)
        signs = np.repeat(np.array([0, 1, -1], np.int32), [1, count, count if self._directions.central else 0])

        def solve_one(which: tuple[jax.Array, jax.Array]) -> Y:
            moved = add_scaled(self._x, which[0], self.shift(which[1]))
            return solve_on_host(solver, self._oracle.losses, moved, self._oracle.start(moved), batch)

        indices = (np.arange(signs.size, dtype=np.int32) - 1) % count
        return jax.lax.map(solve_one, (signs, indices), batch_size=self._directions.chunk_size or signs.size)
