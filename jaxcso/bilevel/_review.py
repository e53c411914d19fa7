"""Judges from a run's residuals whether its gradients can be trusted.

A residual has no meaning alone. So the inner gradient is measured again at a few points, for its scale and its noise.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax
from optax.tree import sub

from jaxcso._core import trees
from jaxcso._core.packing import Packed, Packing
from jaxcso._core.protocol import Doubts
from jaxcso._core.trees import add_scaled, dot, scale
from jaxcso._tracing.traced import Traced
from jaxcso.bilevel._batches import by_key_alone
from jaxcso.bilevel._inner_problem import InnerProblem, generic_like
from jaxcso.bilevel._losses import Losses
from jaxcso.bilevel._optimizer_probes import OptimizerProbe
from jaxcso.bilevel._problem import Batch, X, Y
from jaxcso.bilevel._products import differenced_derivatives
from jaxcso.bilevel.solvers._black_box import BlackBox
from jaxcso.bilevel.solvers._inner_loop import InnerLoop
from jaxcso.bilevel.solvers._solving import InnerSolver

_BATCHES = 8  # for the mean and the noise of a sampled gradient
_UNSOLVED = 0.1  # an inner residual, as a share of the gradient's scale
_NEGLIGIBLE = 1e-3  # likewise
_FEWEST_STEPS = 100  # before a warm start is expected to have settled
_NEAR_ZERO = 1e-10  # its square is still a float32
_POOR_SOLVE, _BLOWN_UP = 0.5, 1e3  # linear residuals
_POOR_DIFFERENCE = 0.25


@dataclasses.dataclass(frozen=True)
class Assumptions:
    """What a method's formula takes for granted.

    Attributes:
        stationary: That y solves the inner problem.
        solves_exactly: That Hv = f_y at each step, with no noise in the residual and no lag behind f_y.
    """

    stationary: bool = True
    solves_exactly: bool = False


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Measured:
    """The mean inner gradient at one point. The last two compare it with that of the point before."""

    norm: jax.Array
    leaf_norms: jax.Array
    noise: jax.Array  # how far one batch's gradient is from it
    half_jump: jax.Array  # in the entry that changed most
    midpoint_norm: jax.Array


@dataclasses.dataclass(frozen=True)
class Review:
    assumes: Assumptions
    solver: InnerSolver | None
    warm_start: bool
    differences: bool

    def doubts(self, losses: Losses, key: chex.PRNGKey, x0: X, x: X, y: Y | None, history: dict[str, Any]) -> Doubts:
        """y is None where the run kept none, as for a task."""
        if self.differences:
            x0, x, y = trees.widen((x0, x, y))
        doubts = {}
        # A tolerance is the user's own standard, and a solve that misses it is reported as capped.
        if "linear_residual" in history and (self.differences or "linear_capped" not in history):
            doubts["linear_system"] = self._linear_solve_failed(history["linear_residual"])
        sampler = by_key_alone(losses.problem.sample_inner)

        def batch_at(index: chex.Numeric) -> Batch:
            return sampler and sampler(jax.random.fold_in(key, index))

        start = trees.widen(losses.start(x)) if self.differences else losses.start(x)
        # The review must not use up a loader's batches, nor lose a run to a check that fails at one of its points.
        if Traced(lambda y: losses.inner(x, y, batch_at(0)), start).calls_host():
            return doubts
        if self.assumes.stationary and not self._is_constrained(losses, x, start):
            doubts |= self._inner_doubts(losses, batch_at, x0, x, start, y, history)
        if self.differences:
            inner = InnerProblem(losses, x, differentiable=True)
            derivatives = differenced_derivatives(inner, start if y is None else y, batch_at(0))
            doubts["cross_term"] = jnp.asarray(derivatives.cross_term_error(generic_like(start))) > _POOR_DIFFERENCE
        return doubts

    def _linear_solve_failed(self, residuals: jax.Array) -> jax.Array:
        if self.assumes.solves_exactly:
            return jnp.maximum(residuals[-1], _late_median(residuals)) > _POOR_SOLVE
        return jnp.minimum(residuals[-1], _late_median(residuals)) > _BLOWN_UP

    def _is_constrained(self, losses: Losses, x: X, y: Y) -> bool:
        """For F2SA, which is right with a constraint, although the residual then stays."""
        return isinstance(self.solver, InnerLoop) and OptimizerProbe(self.solver, losses, x, y).projects()

    def _inner_doubts(
        self,
        losses: Losses,
        batch_at: Callable[[chex.Numeric], Batch],
        x0: X,
        x: X,
        start: Y,
        y: Y | None,
        history: dict[str, Any],
    ) -> Doubts:
        is_sampled = losses.problem.sample_inner is not None
        packing = Packing.of(start)
        start, y = packing.pack(start), None if y is None else packing.pack(y)
        tiny = scale(_NEAR_ZERO, generic_like(start))
        first_start = trees.cast_like(packing.pack(losses.start(x0)), start)
        ys = [first_start, start, scale(-1, tiny), tiny, start if y is None else y]
        first, cold, _, zero, last = _measure(losses, batch_at, _BATCHES if is_sampled else 1, x0, x, packing, ys)
        # A start can be a solution, and a run can end where the start is one. So the scale is the largest of three.
        size = jnp.nanmax(jnp.stack([first.norm, cold.norm, jnp.nan_to_num(zero.midpoint_norm, posinf=0)]))

        residuals = history["inner_residual"]
        residual = residuals[-1]
        if is_sampled or self.warm_start:
            residual = jnp.minimum(residual, _late_median(residuals))
        lasting = jnp.minimum(residual, last.norm) if is_sampled and y is not None else residual
        has_prox = losses.problem.inner_prox is not None
        # A prox needs the right active set, and a host solver that is not close solves some other problem.
        share = 2 * _NEGLIGIBLE if isinstance(self.solver, BlackBox) else _UNSOLVED / 10 if has_prox else _UNSOLVED
        unsolved = lasting > share * size + 3 * last.noise
        if y is not None and isinstance(self.solver, InnerLoop):
            unmoved = packing.sums_by_leaf([(a != b).astype(jnp.float32) for a, b in zip(y, start, strict=True)]) == 0
            pulled = jnp.minimum(last.leaf_norms, residual) > _NEGLIGIBLE * size
            unsolved |= (unmoved & pulled).any() & ~unmoved.all()
        # The gradient jumps across y = 0, and the residual is as large as the jump, so y is stuck there.
        kink = (zero.half_jump > _NEGLIGIBLE**2 * size) & (residual > _UNSOLVED * zero.half_jump) & (not has_prox)

        if self.warm_start:
            steps_in_a_solve = 1.0 if self.solver is None else float(getattr(self.solver, "steps", _FEWEST_STEPS))
            has_run_long = history["step"][-1] >= math.ceil(_FEWEST_STEPS / steps_in_a_solve)
            settled = has_run_long & (residuals[-1] > 0.8 * residuals[(len(residuals) - 1) // 2])
            unsolved, kink = unsolved & settled, kink & has_run_long
        return {"kink": kink} | ({} if "inner_capped" in history else {"inner_solution": unsolved & ~kink})


def _late_median(column: jax.Array) -> jax.Array:
    return jnp.median(column[len(column) // 2 :])


def _measure(
    losses: Losses,
    batch_at: Callable[[chex.Numeric], Batch],
    batches: int,
    x0: X,
    x: X,
    packing: Packing,
    ys: list[Packed],
) -> list[_Measured]:
    """The first y is taken at x0 and the others at x. They share a loop, so that the gradient is compiled once."""
    x_packing = Packing.of(x)
    xs, zeros = (x_packing.pack(x0), x_packing.pack(x)), trees.zeros(trees.widen(ys[0]))

    def at_point(before: Packed, point: jax.Array) -> tuple[Packed, _Measured]:
        inner = InnerProblem(losses, x_packing.unpack(optax.tree.where(point == 0, *xs)))
        y = packing.unpack(jax.tree.map(functools.partial(jax.lax.select_n, point), *ys))

        def include(index: jax.Array, moments: tuple[Packed, jax.Array]) -> tuple[Packed, jax.Array]:
            (mean, squares), count = moments, (index + 1).astype(moments[1].dtype)
            offset = sub(trees.widen(packing.pack(inner.imbalance(inner.objective(batch_at(index)), y))), mean)
            return add_scaled(mean, 1 / count, offset), squares + dot(offset, offset) * (count - 1) / count

        mean, squares = jax.lax.fori_loop(0, batches, include, (zeros, trees.largest(zeros)))
        return mean, _Measured(
            norm=trees.norm(mean),
            leaf_norms=_leaf_norms(packing, mean),
            noise=jnp.sqrt(squares / (batches - 1)) if batches > 1 else jnp.zeros_like(squares),
            half_jump=trees.largest(sub(mean, before)) / 2,
            midpoint_norm=trees.norm(optax.tree.add(mean, before)) / 2,
        )

    _, measured = jax.lax.scan(at_point, zeros, jnp.arange(len(ys), dtype=jnp.int32))
    return [trees.row(measured, point) for point in range(len(ys))]


def _leaf_norms(packing: Packing, tree: Packed) -> jax.Array:
    size = trees.nonzero(trees.largest(tree))
    squares = [jnp.square(leaf).astype(size.dtype) for leaf in trees.divide(tree, size)]
    return size * jnp.sqrt(packing.sums_by_leaf(squares))
