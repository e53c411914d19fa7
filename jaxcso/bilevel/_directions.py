"""The random directions along which the zeroth-order methods probe."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import chex
import jax
import jax.numpy as jnp
import optax

from jaxcso._backend.batching import LazyStack
from jaxcso._core import checks, hardware, trees
from jaxcso._core.protocol import Estimator
from jaxcso._tracing.traced import Traced
from jaxcso.bilevel import _guards
from jaxcso.bilevel._batches import NamedBatches
from jaxcso.bilevel._estimator import Step, build_method
from jaxcso.bilevel._inner_problem import RESOLUTION, Solution
from jaxcso.bilevel._losses import Outer
from jaxcso.bilevel._oracle import BilevelOracle
from jaxcso.bilevel._problem import BilevelProblem, X, Y
from jaxcso.bilevel.solvers._interface import InnerSolver

# A step with one more argument, the smoothing. It also returns how many rounding errors its largest difference spans.
ProbingRule: TypeAlias = Callable[[BilevelOracle, NamedBatches, X, Y, Any, chex.Numeric], tuple[Step, jax.Array]]

SHARE = 0.01  # of the size of x, which is the default smoothing
_CLEAR, _WIDENING = 64, 16  # a difference of fewer rounding errors is taken again, so many times wider
_FEW_ENTRIES = 16  # such a leaf may be a list of settings, each in its own unit


@dataclasses.dataclass(frozen=True)
class Directions:
    count: int
    smoothing: chex.Numeric | None
    distribution: str
    central: bool
    control_variate: bool
    chunk_size: int | None

    @classmethod
    def checked(
        cls,
        count: int,
        smoothing: float | None,
        distribution: str,
        central: bool,
        control_variate: bool,
        chunk_size: int | None,
    ) -> "Directions":
        count, smoothing = checks.count("directions", count), checks.optional_positive("smoothing", smoothing)
        checks.choice("distribution", distribution, ("gaussian", "orthogonal", "sphere", "unit"))
        if control_variate and distribution == "unit":
            raise ValueError(
                'control_variate needs directions without bias, and distribution is "unit". Pass "orthogonal".'
            )
        chunk_size = checks.optional_count("chunk_size", chunk_size)
        return cls(count, smoothing, distribution, central, control_variate, chunk_size)

    def estimator(
        self, name: str, problem: BilevelProblem, inner: InnerSolver, step: ProbingRule, *guards: _guards.Guard
    ) -> Estimator:
        """With the control variate, the step's memory is h."""
        settings = {"directions": self.count, "smoothing": self.smoothing, "distribution": self.distribution}
        return build_method(
            name,
            problem,
            functools.partial(self._step, step),
            solver=inner,
            settings=settings | {"central": self.central, "control_variate": self.control_variate},
            guards=[self._suits_x, *guards, _guards.warm_start_keeps_start],
            init_memory=(lambda oracle, x, y: trees.zeros(x)) if self.control_variate else None,
            stateful=self.control_variate,
            differences=True,
            handles_prox=True,
            handles_root=True,
            handles_constraints=True,
            handles_state=True,
        )

    def drawn(self, key: chex.PRNGKey, x: X) -> LazyStack:
        if self.distribution != "orthogonal":
            return LazyStack.computed(lambda j: self._draw_one(jax.random.fold_in(key, j), x), self.count)
        flat, unflatten = trees.ravel(x)
        basis, triangle = jnp.linalg.qr(jax.random.normal(key, (flat.size, self.count), flat.dtype))
        rows = math.sqrt(flat.size) * jnp.where(jnp.diag(triangle) < 0, -basis, basis).T  # so that u and -u are alike
        return LazyStack.computed(lambda j: unflatten(trees.row(rows, j)), self.count)

    def _step(self, step: ProbingRule, oracle: BilevelOracle, batch: NamedBatches, x: X, y: Y, h: Any) -> Step:
        """By default the smoothing follows the size of x. But x may only be passing zero, so it widens if need be."""
        if self.smoothing is not None:
            return step(oracle, batch, x, y, h, self.smoothing)[0]
        first, widest = SHARE * _size(x), self.widest(x)

        def attempt(smoothing: jax.Array) -> tuple[Any, ...]:
            made, clarity = step(oracle, batch, x, y, h, smoothing)
            solution, outer = vars(made.y) | {"problem": None}, made.outer and (made.outer.value, made.outer.extras)
            again, wider = (clarity < _CLEAR) & (smoothing < widest), jnp.minimum(_WIDENING * smoothing, widest)
            return again, wider, (made.gradient, solution, made.memory, outer, made.doubts)

        traced = Traced(attempt, first)
        start = (jnp.array(True), first, trees.zeros(traced.shapes[2]))
        gradient, solution, h, f, doubts = jax.lax.while_loop(lambda at: at[0], lambda at: traced(at[1]), start)[2]
        return Step(gradient, Solution(**solution), h, outer=Outer(*f), doubts=doubts)

    def widest(self, x: X) -> chex.Numeric:
        return SHARE * jnp.maximum(_size(x), 1) if self.smoothing is None else self.smoothing

    def spread(self, x: X, leaf: jax.Array) -> float:
        """One over the size of a direction's entries in this leaf."""
        return math.sqrt({"sphere": optax.tree.size(x), "unit": leaf.size}.get(self.distribution, 1))

    def mu(self, x: X, smoothing: chex.Numeric) -> X:
        """The smoothing for each entry of x, widened where x + mu u would round back towards x."""

        def for_leaf(leaf: jax.Array) -> jax.Array:
            least = RESOLUTION * trees.epsilon(leaf) * self.spread(x, leaf) * jnp.abs(leaf)
            return jnp.maximum(jnp.asarray(smoothing, leaf.dtype), least)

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
        if mu is not None:
            _guards.resolves_step("smoothing", mu, mu, (now.x, now.y), lambda least: f"Pass {least:.1e} or more")
        if now.oracle.solver is not None and now.oracle.solver.on_host:
            size = 3 * (1 + self.central) * self.count * trees.size_in_bytes((now.x, now.y))
            hardware.require_memory(size, "The solves of a BlackBox", "Lower directions.")
        if self.distribution != "orthogonal":
            return
        if self.count > entries:
            raise ValueError(
                f"directions is {self.count}, but x has {entries} entries, and so no more orthogonal directions. "
                f"Pass {entries} or fewer; {entries} is exact."
            )
        size = 3 * self.count * trees.size_in_bytes(now.x)
        hardware.require_memory(size, "Orthogonal directions", 'Lower directions, or pass distribution="gaussian".')


@trees.mixes_dtypes
def _size(x: X) -> jax.Array:
    """The smallest of the leaves' root mean squares. Zero says nothing of a unit, and counts as 1."""

    def sizes(leaf: jax.Array) -> jax.Array:
        return jnp.abs(leaf).ravel() if leaf.size <= _FEW_ENTRIES else trees.norm(leaf)[None] / math.sqrt(leaf.size)

    found = jnp.concatenate(list(map(sizes, jax.tree.leaves(jax.lax.stop_gradient(x)))))
    return jnp.where(SHARE * found > jnp.finfo(found.dtype).tiny ** 0.5, found, 1).min()
