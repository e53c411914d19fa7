"""SOX and MSVR: a table that tracks the inner mean of each of finitely many outer points."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxcso._backend import batching, hardware
from jaxcso._backend.batching import LazyStack
from jaxcso._backend.building import build_estimator
from jaxcso._backend.tracing import unfused
from jaxcso._core import checks, trees
from jaxcso._core.partition import Skeleton, Tree
from jaxcso._core.protocol import Estimate, Estimator, Info
from jaxcso._core.trees import size_in_bytes
from jaxcso.cso import _rows
from jaxcso.cso._pooling import merge, pool
from jaxcso.cso._problem import CSOProblem, check_problem, outer_value
from jaxcso.cso._sampling import draw_etas, read_etas


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrackerState:
    step: jax.Array
    table: Tree
    seen: jax.Array
    previous: Tree  # the last x, for MSVR


def sox(
    problem: CSOProblem,
    outer_points: Tree,
    *,
    inner_samples: int,
    outer_samples: int,
    rate: optax.ScalarOrSchedule,
    sample_indices: Callable[[jax.Array], jax.Array] | None = None,
    chunk_size: int | None = None,
) -> Estimator:
    """For a finite sum over outer points: keeps a running inner mean ``u_i`` for each, in place of a large batch.

    A step takes B of the n points. The estimate is the mean of ``Jg_i(x)' grad f_i(u_i)``, with fresh draws in the
    Jacobian; then ``u_i <- (1 - rate) u_i + rate g_i(x)`` on those draws. A row's first value comes from m draws of its
    own. The cost of a step does not grow with n. The state has ``table`` and ``seen``. Momentum comes from the optax
    chain.

    Args:
        problem: The problem. Its ``sample_outer`` is not used.
        outer_points: The n values of xi, stacked on a leading axis.
        inner_samples: m.
        outer_samples: B. By default the rows of a step are distinct, and each has probability B/n.
        rate: A number in (0, 1], or a schedule.
        sample_indices: ``sample_indices(key)`` gives the B rows of a step. A repeated row counts in the gradient each
            time, and is set to the mean of its updates. An index out of range raises where its value is known, and
            under ``jit`` gives NaN and leaves the table as it was.
        chunk_size: As for :func:`bsgd`.

    Example:
        >>> points = jax.random.normal(jax.random.key(1), (50, 5))
        >>> estimator = jaxcso.sox(nested_problem, points, inner_samples=1, outer_samples=10, rate=0.05)
        >>> estimator.init(jnp.zeros(5)).table.shape
        (50,)

    References:
        Wang and Yang, Finite-Sum Coupled Compositional Stochastic Optimization, ICML 2022.
    """
    return _tracker("sox", problem, outer_points, inner_samples, outer_samples, rate, sample_indices, chunk_size)


def msvr(
    problem: CSOProblem,
    outer_points: Tree,
    *,
    inner_samples: int,
    outer_samples: int,
    rate: optax.ScalarOrSchedule,
    sample_indices: Callable[[jax.Array], jax.Array] | None = None,
    chunk_size: int | None = None,
) -> Estimator:
    """:func:`sox` with a correction for the movement of x, so that the table lags less.

    Each update adds ``k (g_i(x_t) - g_i(x_{t-1}))`` on shared draws, with ``k = (n - B)/(B (1 - rate)) + 1 - rate``.
    The arguments are those of :func:`sox`, with ``rate`` below 1. The correction can make a positive mean negative, so
    ``pool="logmeanexp"`` is refused.

    Example:
        >>> points = jax.random.normal(jax.random.key(1), (50, 5))
        >>> estimator = jaxcso.msvr(nested_problem, points, inner_samples=1, outer_samples=10, rate=0.05)

    References:
        Jiang, Li, Wang, Zhang and Yang, Multi-block-Single-probe Variance Reduced Estimator for Coupled Compositional
        Optimization, NeurIPS 2022.
    """
    check_problem(problem, samples_outer=False)
    if problem.pool != "mean":
        raise ValueError(
            f"problem has pool={problem.pool!r}, and MSVR's correction can push a mean out of the logarithm's domain. "
            "Use sox."
        )
    if isinstance(rate, int | float) and rate == 1:
        raise ValueError("rate is 1, and MSVR's correction divides by 1 - rate. Pass a rate below 1, or use sox.")
    return _tracker("msvr", problem, outer_points, inner_samples, outer_samples, rate, sample_indices, chunk_size)


def _tracker(
    name: str,
    problem: CSOProblem,
    outer_points: Tree,
    inner_samples: int,
    outer_samples: int,
    rate: optax.ScalarOrSchedule,
    sample_indices: Callable[[jax.Array], jax.Array] | None,
    chunk_size: int | None,
) -> Estimator:
    check_problem(problem, samples_outer=False)
    points, rows = checks.stacked("outer_points", outer_points)
    m, batch = checks.count("inner_samples", inner_samples), checks.count("outer_samples", outer_samples)
    rate_at, chunk_size = checks.rate("rate", rate, at_most=1), checks.optional_count("chunk_size", chunk_size)
    draw_rows = _rows.row_sampler(sample_indices, rows, batch)
    corrects = name == "msvr"

    def inner_means(x: Tree, skeleton: Skeleton, indices: jax.Array, key: jax.Array) -> Tree:
        params = trees.summed_wide(skeleton.fill(x))

        def inner_mean(position: jax.Array) -> Tree:
            xi = trees.row(points, indices[position])
            etas = read_etas(problem, xi, draw_etas(problem, jax.random.fold_in(key, position), xi, m), m)
            return pool(problem, params(), xi, etas, chunk_size)

        return batching.collect(inner_mean, LazyStack.computed(lambda position: position, indices.size), chunk_size)

    def init(x: Tree, skeleton: Skeleton) -> TrackerState:
        one = jax.eval_shape(lambda: trees.widen(inner_means(x, skeleton, jnp.zeros(1, jnp.int32), jax.random.key(0))))
        hardware.require_memory(rows * size_in_bytes(one), "The table", "Pass fewer outer_points, or use bsgd.")
        table = jax.tree.map(lambda leaf: jnp.zeros((rows, *leaf.shape[1:]), leaf.dtype), one)
        return TrackerState(jnp.zeros((), jnp.int32), table, jnp.zeros(rows, bool), x if corrects else None)

    def draw(key: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        row_key, fresh_key, first_key = jax.random.split(key, 3)
        return draw_rows(row_key), fresh_key, first_key

    def apply(
        draws: tuple[jax.Array, jax.Array, jax.Array], x: Tree, skeleton: Skeleton, state: TrackerState
    ) -> Estimate:
        indices, fresh_key, first_key = draws
        # If these reads could run after the writes, XLA would copy both arrays at every step. So the writes take all
        # their values from here.
        seen, stored, marks = unfused(
            lambda tree: (*jax.tree.map(lambda leaf: leaf[indices], tree), jnp.ones(batch, bool)),
            (state.seen, state.table),
        )
        tracked = jax.lax.cond(
            seen.all(),
            lambda: stored,
            lambda: _rows.select(seen, stored, trees.widen(inner_means(x, skeleton, indices, first_key))),
        )
        fresh, pullback = jax.vjp(lambda x: inner_means(x, skeleton, indices, fresh_key), x)

        def outer_mean(x: Tree, means: Tree) -> tuple[jax.Array, Any]:
            xis = jax.tree.map(lambda leaf: leaf[indices], points)
            pairs = LazyStack.given((xis, trees.cast_like(means, fresh)), batch)
            params = trees.summed_wide(skeleton.fill(x))
            values = batching.collect(lambda pair: outer_value(problem, params(), *pair), pairs, chunk_size)
            return jax.tree.map(functools.partial(jnp.mean, axis=0), trees.widen(values))

        (value, extras), (direct, cotangent) = jax.value_and_grad(outer_mean, (0, 1), has_aux=True)(x, tracked)
        if problem.pool == "logmeanexp":  # the Jacobian wanted is that of g, over u; `fresh` is log g
            cotangent = jax.tree.map(lambda c, new, old: c * jnp.exp(new - old), cotangent, fresh, tracked)
        gradient = trees.add_scaled(trees.widen(direct), 1, pullback(trees.cast_like(cotangent, fresh))[0])

        share = rate_at(state.step)
        updated = merge(problem, tracked, fresh, share)
        if corrects:
            moved = optax.tree.sub(*trees.widen((fresh, inner_means(state.previous, skeleton, indices, fresh_key))))
            corrected = trees.add_scaled(updated, (rows - batch) / (batch * (1 - share)) + 1 - share, moved)
            updated = _rows.select(seen, corrected, updated)  # a new row was valued at this x, and has no lag
        if sample_indices is not None:
            updated = _rows.pool_repeats(problem, indices, updated)
            valid = ((indices >= 0) & (indices < rows)).all()
            gradient, value = trees.scale(jnp.where(valid, 1.0, jnp.nan), (gradient, value))
            indices = jnp.where(valid, indices, rows)
        table, now_seen = jax.tree.map(
            lambda old, new: old.at[indices].set(new, mode="drop"), (state.table, state.seen), (updated, marks)
        )
        info = Info(value, batch * (m + 1.0) + m * (~seen).sum(dtype=float), extras=extras)
        return gradient, TrackerState(state.step + 1, table, now_seen, x if corrects else None), info

    def mean_samples(counts: np.ndarray) -> np.ndarray:
        return batch * (m + 1 + m * max(0.0, 1 - batch / rows) ** counts)

    settings = {"inner_samples": m, "outer_samples": batch, "rate": rate}
    return build_estimator(name, settings, init=init, draw=draw, apply=apply, samples=mean_samples, stateful=True)
