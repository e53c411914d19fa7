"""The solves of a zeroth-order step: at x, and at x ± mu u_j, all on the same batches."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import chex
import jax
import jax.numpy as jnp
import optax

from jaxcso._backend import batching, mesh
from jaxcso._backend.batching import LazyStack, Maximum
from jaxcso._core import hardware, trees
from jaxcso._core.partition import Tree
from jaxcso._core.trees import add_scaled, scale
from jaxcso._tracing.traced import Traced, without_derivative
from jaxcso.bilevel._directions import SHARE, Directions
from jaxcso.bilevel._inner_problem import RESOLUTION, InnerProblem, Solution, generic_like
from jaxcso.bilevel._oracle import BilevelOracle
from jaxcso.bilevel._problem import X, Y

# With more points, those along the directions share enough among themselves. Stacking larger trees costs more than
# it saves.
_MOST_POINTS_TOGETHER, _MOST_BYTES_TOGETHER = 4, 2**20
_HIDDEN = 4  # a difference of fewer rounding errors shows nothing

Clarity: TypeAlias = Callable[[X, Y], jax.Array]  # how many rounding errors the difference to this point spans


@dataclasses.dataclass(frozen=True)
class Probe:
    """One direction."""

    u: X
    shift: X  # mu u
    at: Callable[[int], tuple[X, Solution]]  # sign -> x + sign mu u, and the solution there


class Probes:
    def __init__(
        self, directions: Directions, oracle: BilevelOracle, x: X, y0: Y, batches: LazyStack, smoothing: chex.Numeric
    ) -> None:
        self._directions, self._oracle, self._x, self._batches = directions, oracle, x, batches
        self._u, self.mu = directions.drawn(oracle.key, x).take, directions.mu(x, smoothing)
        self._is_widest = directions.smoothing is not None or smoothing >= directions.widest(x)
        self._points = 1 + directions.count * (2 if directions.central else 1)
        self._solved: Tree = None  # the fields of each point's solution, if all are solved at once
        if oracle.solver is not None and oracle.solver.on_host:
            self._solved = {"y": self._solve_all_on_host(y0), "residual": None}
            self.at_x = Solution.measured(InnerProblem(oracle.losses, x), self._solution(0).y, batches.take(0))
            return
        if self._gain_from_one_loop(y0):
            self._solved = self._solve_all_in_one_loop()
        self.at_x = oracle.solve(x, y0, batches) if self._solved is None else self._solution(0)

    def mean(
        self, term: Callable[[Probe], tuple[X, Sequence[Solution]]], clarity: Clarity
    ) -> tuple[X, Solution, jax.Array]:
        """The mean over directions, times dim(x) on the sphere; the solution at x, capped if any solve was; and the
        largest clarity."""

        def with_cap(j: jax.Array) -> tuple[X, Maximum, Maximum]:
            probe = self._probe(j)
            vector, solutions = term(probe)
            seen = clarity(add_scaled(self._x, 1, probe.shift), solutions[0].y)
            return vector, Maximum([solution.capped for solution in solutions]), Maximum(seen)

        indices = LazyStack.computed(lambda j: jnp.asarray(j, jnp.int32), self._directions.count)
        mean, caps, seen = batching.mean(with_cap, indices, self._directions.chunk_size)
        solution = self.at_x
        if solution.capped is not None:
            capped = jnp.stack(caps.value).any() | solution.capped
            doubts = solution.doubts and solution.doubts | {"inner_capped": capped & ~solution.capped}
            solution = dataclasses.replace(solution, capped=capped, doubts=doubts)
        mean = scale(optax.tree.size(mean), mean) if self._directions.distribution == "sphere" else mean
        return mean, solution, seen.value

    def lost(self, seen: jax.Array, clarity: Clarity) -> jax.Array:
        """Whether rounding hides a slope. A random step may be short by chance, so a fixed one is tried next.

        If that shows no difference either, a far longer one tells why. Where that too shows none, the function is flat.
        A large one comes from curvature or a kink, so the slope at x is zero.
        """

        def moved(times: jax.Array, leaf: jax.Array, mu: jax.Array, wave: jax.Array) -> jax.Array:
            """Away from zero, so that a positive x stays positive."""
            length = times.astype(leaf.dtype) * mu / self._directions.spread(self._x, leaf)
            length = jnp.minimum(length, jnp.maximum(jnp.abs(leaf), 1)) * (3 + wave) / 4
            return leaf + jnp.where(leaf < 0, -length, length)

        def beyond_noise(new: jax.Array, old: jax.Array) -> jax.Array:
            noise = RESOLUTION * trees.epsilon(old) * jnp.abs(old).max(initial=0)
            return jnp.where(jnp.abs(new - old) > noise, new - old, 0)

        def look(loop: tuple[jax.Array, jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
            is_far, start = loop[1], (self._x, self.at_x.y)
            step = functools.partial(moved, jnp.where(is_far, 1 / SHARE, 1))
            x = jax.tree.map(step, self._x, self.mu, generic_like(self._x))
            y = self._solve_at(x).y
            # A large constant in f hides even the far step. Going on in a straight line takes no solve.
            move = optax.tree.sub(x, self._x), jax.tree.map(beyond_noise, y, self.at_x.y)
            further = jax.lax.map(lambda times: clarity(*add_scaled(start, times, move)), jnp.array([8, 64, 512, 4096]))
            found = jnp.append(clarity(x, y), further)
            first = found[jnp.argmax(found > 1.5 * _HIDDEN)]
            is_gradual = (first > 1.5 * _HIDDEN) & (first < _HIDDEN / SHARE)
            return ~is_far & (found[0] < _HIDDEN), jnp.array(True), is_far & is_gradual

        def if_hidden(is_hidden: jax.Array) -> jax.Array:
            """Under `vmap`, a branch alone would always solve. Without one, XLA does the loop's set-up at each step."""
            first = is_hidden, jnp.array(False), jnp.array(False)
            return jax.lax.cond(
                is_hidden, lambda: jax.lax.while_loop(lambda loop: loop[0], look, first)[2], lambda: is_hidden
            )

        return without_derivative(if_hidden, (seen < _HIDDEN) & self._is_widest)

    def _probe(self, j: jax.Array) -> Probe:
        u = self._u(j)
        shift = optax.tree.mul(self.mu, u)

        def at(sign: int) -> tuple[X, Solution]:
            moved = add_scaled(self._x, sign, shift)
            if self._solved is None:
                return moved, self._solve_at(moved)
            return moved, self._solution(1 + j + (sign < 0) * self._directions.count)

        return Probe(u, shift, at)

    def _point(self, number: jax.Array) -> X:
        """x itself, then a point ahead along each direction, then one behind."""
        behind, j = divmod(number - 1, self._directions.count)
        return add_scaled(self._x, jnp.where(number == 0, 0, 1 - 2 * behind), self._probe(j).shift)

    def _solve_at(self, x: X) -> Solution:
        return self._oracle.solve(x, self._oracle.start(x), self._batches)

    def _solution(self, point: jax.Array | int) -> Solution:
        return Solution(**trees.row(self._solved, point))

    def _gain_from_one_loop(self, y0: Y) -> bool:
        """Whether each step sends a new batch through features. The points can then share it, and the first layer."""
        losses, points = self._oracle.losses, self._points
        solver = self._oracle.solver
        if solver is None or not solver.follows_inner_loss or self._directions.chunk_size or mesh.free_axes():
            return False
        if losses.problem.inner_features is None or losses.problem.sample_inner is None:
            return False
        if points > _MOST_POINTS_TOGETHER or trees.size_in_bytes((self._x, y0)) > _MOST_BYTES_TOGETHER:
            return False
        loss = Traced(lambda point: losses.inner(point[0], point[1], self._batches.take(0)), (self._x, y0))
        return not loss.calls_host() and (hardware.limits().grouped_convolutions or not loss.has_varying_kernel())

    def _solve_all_in_one_loop(self) -> Tree:
        def solve_one(number: jax.Array) -> Tree:
            return vars(self._solve_at(self._point(number))) | {"problem": None}

        try:
            return jax.vmap(solve_one)(jnp.arange(self._points, dtype=jnp.int32))
        except NotImplementedError:  # an operation has no batching rule, which a single direction does not need
            return None

    def _solve_all_on_host(self, y0: Y) -> Y:
        """In one call, so that they can run side by side, and neither chunks nor a mesh add any."""
        chunk, numbers = self._directions.chunk_size or self._points, jnp.arange(self._points, dtype=jnp.int32)
        # As vectors, since `lax.map` cannot join the chunks of an empty leaf.
        flat = jax.lax.map(lambda n: trees.ravel(self._solve_at(self._point(n)).y)[0], numbers, batch_size=chunk)
        return jax.vmap(trees.ravel(y0)[1])(flat)
