"""The solves of a zeroth-order step: at x, and at x ± mu u_j, all on the same batches."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxcso._backend import batching, mesh
from jaxcso._backend.batching import LazyStack, Maximum
from jaxcso._core import hardware, trees
from jaxcso._core.partition import Tree
from jaxcso._core.trees import add_scaled, scale
from jaxcso._tracing.traced import Traced
from jaxcso.bilevel._directions import Directions
from jaxcso.bilevel._inner_problem import InnerProblem, Solution
from jaxcso.bilevel._oracle import BilevelOracle
from jaxcso.bilevel._problem import X, Y

# With more points, those along the directions share enough among themselves. Stacking larger trees costs more than
# it saves.
_MOST_POINTS_TOGETHER, _MOST_BYTES_TOGETHER = 4, 2**20


@dataclasses.dataclass(frozen=True)
class Probe:
    """One direction."""

    u: X
    shift: X  # mu u
    at: Callable[[int], tuple[X, Solution]]  # sign -> x + sign mu u, and the solution there


class Probes:
    def __init__(self, directions: Directions, oracle: BilevelOracle, x: X, y0: Y, batches: LazyStack) -> None:
        self._directions, self._oracle, self._x, self._batches = directions, oracle, x, batches
        self._u, self.mu = directions.drawn(oracle.key, x).take, directions.mu(x)
        count = directions.count
        signs = np.repeat(np.array([0, 1, -1], np.int32), [1, count, count if directions.central else 0])
        self._points = signs, (np.arange(signs.size, dtype=np.int32) - 1) % count
        self._solved: Tree = None  # the fields of each point's solution, if all are solved at once
        if oracle.solver is not None and oracle.solver.on_host:
            self._solved = {"y": self._solve_all_on_host(), "residual": None}
            self.at_x = Solution.measured(InnerProblem(oracle.losses, x), self._solution(0).y, batches.take(0))
            return
        if self._gain_from_one_loop(y0):
            self._solved = self._solve_all_in_one_loop()
        self.at_x = oracle.solve(x, y0, batches) if self._solved is None else self._solution(0)

    def mean(self, term: Callable[[Probe], tuple[X, Sequence[Solution]]]) -> tuple[X, Solution]:
        """The mean over directions, times dim(x) on the sphere; and the solution at x, capped if any solve was."""

        def with_cap(j: jax.Array) -> tuple[X, Maximum]:
            vector, solutions = term(self._probe(j))
            return vector, Maximum([solution.capped for solution in solutions])

        indices = LazyStack.computed(lambda j: jnp.asarray(j, jnp.int32), self._directions.count)
        mean, caps = batching.mean(with_cap, indices, self._directions.chunk_size)
        solution = self.at_x
        if solution.capped is not None:
            capped = jnp.stack(caps.value).any() | solution.capped
            doubts = solution.doubts and solution.doubts | {"inner_capped": capped & ~solution.capped}
            solution = dataclasses.replace(solution, capped=capped, doubts=doubts)
        return scale(optax.tree.size(mean), mean) if self._directions.distribution == "sphere" else mean, solution

    def _probe(self, j: jax.Array) -> Probe:
        u = self._u(j)
        shift = optax.tree.mul(self.mu, u)

        def at(sign: int) -> tuple[X, Solution]:
            moved = add_scaled(self._x, sign, shift)
            if self._solved is None:
                return moved, self._solve_at(moved)
            return moved, self._solution(1 + j + (sign < 0) * self._directions.count)

        return Probe(u, shift, at)

    def _point(self, sign: jax.Array, j: jax.Array) -> X:
        return add_scaled(self._x, sign, self._probe(j).shift)

    def _solve_at(self, x: X) -> Solution:
        return self._oracle.solve(x, self._oracle.start(x), self._batches)

    def _solution(self, point: jax.Array | int) -> Solution:
        return Solution(**trees.row(self._solved, point))

    def _gain_from_one_loop(self, y0: Y) -> bool:
        """Whether each step sends a new batch through features. The points can then share it, and the first layer."""
        losses, points = self._oracle.losses, len(self._points[0])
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
        def solve_one(sign: jax.Array, j: jax.Array) -> Tree:
            return vars(self._solve_at(self._point(sign, j))) | {"problem": None}

        try:
            return jax.vmap(solve_one)(*map(jnp.asarray, self._points))
        except NotImplementedError:  # an operation has no batching rule, which a single direction does not need
            return None

    def _solve_all_on_host(self) -> Y:
        """In one call, so that they can run side by side, and neither chunks nor a mesh add any."""
        chunk = self._directions.chunk_size or len(self._points[0])
        return jax.lax.map(lambda which: self._solve_at(self._point(*which)).y, self._points, batch_size=chunk)
