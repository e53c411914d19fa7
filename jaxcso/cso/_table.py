"""The table of SOX and MSVR: one tracked inner mean for each of finitely many outer points."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxcso._backend.batching import LazyStack
from jaxcso._backend.samplers import require_fresh_draws
from jaxcso._core import checks, hardware, trees
from jaxcso._core.doubts import message, spoiled_by
from jaxcso._core.partition import Tree, is_traced
from jaxcso._core.protocol import Estimate, Estimator, Info
from jaxcso._tracing.traced import Traced, read_apart
from jaxcso.cso._building import estimator_with_oracle
from jaxcso.cso._oracle import CSOOracle, Loss, in_features, map_points
from jaxcso.cso._pooling import cotangent_of_part, is_tally
from jaxcso.cso._problem import CSOProblem, check_counts, check_problem
from jaxcso.cso._sampling import check_at_a_point, draw_etas, read_etas

RowSampler = Callable[[chex.PRNGKey], jax.Array]
RowDraws = tuple[jax.Array, chex.PRNGKey, chex.PRNGKey]  # the points, and the keys of their fresh and first values


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrackerState:
    step: jax.Array
    table: Tree
    seen: jax.Array
    previous: Tree  # the last x, for a method that needs it


class Table:
    """n rows, of which a step takes B, with m inner draws each. With `rows`, the points are those of one batch."""

    def __init__(
        self,
        problem: CSOProblem,
        outer_points: Tree,
        inner_samples: int | None,
        outer_samples: int | None,
        sample_indices: RowSampler | None,
        rows: Any,
        table_size: int | None,
    ) -> None:
        check_problem(problem, samples_outer=False)
        if (rows is None) != (table_size is None):
            raise ValueError(
                "rows numbers a batch's points in a table of table_size rows, but only one was given. Pass both, with "
                "the size of the whole data set as table_size."
            )
        self.problem, self.rows = problem, None if rows is None else _checked_numbers(rows, table_size)
        if self.rows is not None:
            positions = np.arange(problem._batch_size() or self.rows.size, dtype=np.int32)
            outer_points = positions if outer_points is None else outer_points
            inner_samples = 1 if inner_samples is None else inner_samples
            outer_samples = self.rows.size if outer_samples is None else outer_samples
        self.points, count = checks.stacked("outer_points", outer_points)
        if self.rows is not None and self.rows.size != count:
            raise ValueError(f"rows has {self.rows.size} numbers, and the batch has {count} points. Pass one for each.")
        self.size = count if table_size is None else checks.count("table_size", table_size)
        self.inner_samples = checks.count("inner_samples", inner_samples)
        self.outer_samples = checks.count("outer_samples", outer_samples)
        check_counts(problem, self.points, self.inner_samples)
        self.sample_indices, sizes = sample_indices, (count, self.outer_samples)
        self._draw_rows = _distinct_rows(*sizes) if sample_indices is None else _checked_rows(sample_indices, *sizes)
        if self.rows is not None and sample_indices is None and self.outer_samples == count:
            self._draw_rows = lambda key: jnp.arange(count, dtype=jnp.int32)

    def estimator(
        self,
        name: str,
        step: Callable[[CSOOracle, "SampledRows", Tree, TrackerState], Estimate],
        rate: optax.ScalarOrSchedule,
        chunk_size: int | None,
        *,
        keeps_previous: bool = False,
    ) -> Estimator:
        def init(oracle: CSOOracle, x: Tree) -> TrackerState:
            table, seen = self._empty(oracle, x), jnp.zeros(self.size, bool)
            return TrackerState(jnp.zeros((), jnp.int32), table, seen, x if keeps_previous else None)

        def step_in_features(given: CSOOracle, draws: RowDraws, x: Tree, state: TrackerState) -> Estimate:
            oracle, z = in_features(given, x)
            if keeps_previous:
                state = dataclasses.replace(state, previous=in_features(given, state.previous)[1].floats)
            gradient, state, info = step(oracle, SampledRows(self, oracle, draws, z.floats, state), z.floats, state)
            return z.pull_back(gradient), dataclasses.replace(state, previous=x if keeps_previous else None), info

        estimator = estimator_with_oracle(
            name,
            {"inner_samples": self.inner_samples, "outer_samples": self.outer_samples, "rate": rate},
            self.problem,
            chunk_size,
            init=init,
            draw=self._draw,
            step=step_in_features,
            samples=self._mean_samples,
            check=self._check,
            differences=keeps_previous,
        )
        return dataclasses.replace(estimator, _tabulated=self.points if self.rows is None else None)

    def inner_means(self, oracle: CSOOracle, x: Tree, indices: jax.Array, key: chex.PRNGKey) -> Tree:
        """For each of these points, the mean of m draws of its own."""
        problem, m = self.problem, self.inner_samples

        def inner_mean(x: Tree, position: jax.Array) -> Tree:
            xi = trees.row(self.points, indices[position])
            draws = draw_etas(problem, jax.random.fold_in(key, position), xi, m)
            return oracle.inner(x, xi, read_etas(problem, xi, draws, m))

        return map_points(oracle, inner_mean, x, LazyStack.computed(lambda position: position, indices.size))

    def _empty(self, oracle: CSOOracle, x: Tree) -> Tree:
        row = jax.eval_shape(
            lambda: trees.widen(self.inner_means(oracle, x, jnp.zeros(1, jnp.int32), jax.random.key(0)))
        )
        if any(map(is_tally, jax.tree.leaves(row, is_leaf=is_tally))):
            raise ValueError(
                "problem depends on how many draws a mean pools, as with contrastive=True, and a running mean has no "
                "such number. Use bsgd, or leave out contrastive."
            )
        size = self.size * trees.size_in_bytes(row)
        hardware.require_memory(size, "The table", "Pass fewer outer_points, or use bsgd.")
        return jax.tree.map(lambda leaf: jnp.zeros((self.size, *leaf.shape[1:]), leaf.dtype), row)

    def _draw(self, key: chex.PRNGKey) -> RowDraws:
        row_key, fresh_key, first_key = jax.random.split(key, 3)
        return self._draw_rows(row_key), fresh_key, first_key

    def _mean_samples(self, counts: np.ndarray) -> np.ndarray:
        unseen = max(0.0, 1 - self.outer_samples / self.size) ** counts
        return self.outer_samples * (self.inner_samples + 1 + self.inner_samples * unseen)

    def _check(self, x: Tree) -> None:
        require_fresh_draws("sample_indices", self.sample_indices)
        check_at_a_point(self.problem, x, lambda: trees.row(self.points, 0), self.inner_samples)


class SampledRows:
    """The B rows of one step. Means are stacked over them, in float32 or wider.

    Attributes:
        tracked: u_i. A row that was never seen has its first value, from draws of its own at this x.
    """

    def __init__(self, table: Table, oracle: CSOOracle, draws: RowDraws, x: Tree, state: TrackerState) -> None:
        self._table, self._oracle, self._state = table, oracle, state
        self._points, self._fresh_key, first_key = draws
        self._indices = self._points if table.rows is None else jnp.asarray(table.rows)[self._points]
        # The writes take all their values from here, so that they must wait for the reads.
        self._seen, stored, self._marks = read_apart(
            lambda tree: (*self._select(tree), jnp.ones(table.outer_samples, bool)), (state.seen, state.table)
        )
        first_values = Traced(functools.partial(table.inner_means, oracle, x, self._points), first_key)
        self._inner_shapes = first_values.shapes
        self.tracked = jax.lax.cond(
            self._seen.all(), lambda: stored, lambda: self.where_seen(stored, trees.widen(first_values(first_key)))
        )

    def inner(self, x: Tree) -> Tree:
        """g_i(x), on this step's fresh draws: the same ones at every x."""
        return trees.widen(self._table.inner_means(self._oracle, x, self._points, self._fresh_key))

    def inner_and_jacobian(self, x: Tree) -> tuple[Tree, Callable[[Tree, Tree], Tree]]:
        """g_i(x), and the map from means u_i and the outer gradients there to sum_i Jg_i(x)' grad f_i(u_i)."""
        fresh, pullback = jax.vjp(self.inner, x)
        return fresh, lambda u, f_u: pullback(cotangent_of_part(self._table.problem, f_u, fresh, u))[0]

    def outer(self, x: Tree, means: Tree) -> Loss:
        """The mean of f_i(x, means_i) over the rows, and of its extras."""
        points = jax.tree.map(lambda leaf: leaf[self._points], self._table.points)
        pairs = points, trees.cast_like(means, self._inner_shapes)
        stack = LazyStack.given(pairs, self._table.outer_samples)
        values = map_points(self._oracle, lambda x, pair: self._oracle.outer(x, *pair), x, stack)
        return jax.tree.map(functools.partial(jnp.mean, axis=0), values)

    def where_seen(self, old_rows: Tree, new_rows: Tree) -> Tree:
        return jax.tree.map(
            lambda old, new: jnp.where(self._seen.reshape(-1, *[1] * (old.ndim - 1)), old, new), old_rows, new_rows
        )

    def finish(self, gradient: Tree, loss: Loss, updated: Tree) -> Estimate:
        """The step's result, with the updated means written to the table."""
        table, state, indices, (value, extras) = self._table, self._state, self._indices, loss
        doubts = None
        if table.sample_indices is not None or table.rows is not None:
            updated, count = _pool_repeats(table.problem, indices, updated), len(jax.tree.leaves(table.points)[0])
            valid = ((indices >= 0) & (indices < table.size) & (self._points >= 0) & (self._points < count)).all()
            doubts, indices = {"row_outside": ~valid}, jnp.where(valid, indices, table.size)
            gradient, value = spoiled_by(doubts, (gradient, value))
        means, seen = jax.tree.map(
            lambda old, new: old.at[indices].set(new, mode="drop"), (state.table, state.seen), (updated, self._marks)
        )
        samples = table.outer_samples * (table.inner_samples + 1.0)
        info = Info(value, samples + table.inner_samples * (~self._seen).sum(dtype=float), doubts=doubts, extras=extras)
        return gradient, TrackerState(state.step + 1, means, seen, None), info

    def _select(self, tree: Tree) -> Tree:
        return jax.tree.map(lambda leaf: leaf[self._indices], tree)


@trees.mixes_dtypes
def _pool_repeats(problem: CSOProblem, indices: jax.Array, updates: Tree) -> Tree:
    """Gives every occurrence of a row the pooled value of that row's updates."""
    groups = jnp.searchsorted(jnp.sort(indices), indices)

    def group_mean(values: jax.Array) -> jax.Array:
        total, size = (jax.ops.segment_sum(term, groups, indices.size) for term in (values, jnp.ones_like(values)))
        return total[groups] / size[groups]

    def group_log_mean_exp(values: jax.Array) -> jax.Array:
        peak = jnp.nan_to_num(jax.ops.segment_max(values.real, groups, indices.size)[groups])
        return peak + jnp.log(group_mean(jnp.exp(values - peak)))

    return jax.tree.map(group_mean if problem.pool == "mean" else group_log_mean_exp, updates)


def _checked_numbers(rows: Any, table_size: Any) -> Any:
    rows, size = jnp.asarray(rows) if is_traced(rows) else np.asarray(rows), checks.count("table_size", table_size)
    if rows.ndim != 1 or not rows.size or not jnp.issubdtype(rows.dtype, jnp.integer):
        raise ValueError(f"rows is {checks.describe(rows)}. Pass an integer for each point of the batch.")
    if not is_traced(rows) and (outside := rows[(rows < 0) | (rows >= size)]).size:
        raise ValueError(f"rows has the number {outside[0]}, and table_size is {size}. {message('row_outside')}")
    return rows.astype(np.int32)


def _distinct_rows(rows: int, batch: int) -> RowSampler:
    if batch > rows:
        raise ValueError(f"outer_samples is {batch}, but outer_points has {rows} rows. Pass {rows} or fewer.")
    edges = (np.arange(batch + 1) * rows // batch).astype(np.int32)

    def draw(key: chex.PRNGKey) -> jax.Array:
        # One row from each of B strata, all turned by a random offset: a shuffle would cost n.
        strata_key, offset_key = jax.random.split(key)
        picks = jax.random.randint(strata_key, (batch,), edges[:-1], edges[1:], jnp.int32)
        return (picks - jax.random.randint(offset_key, (), 0, rows, jnp.int32)) % rows

    return draw


def _checked_rows(sample_indices: RowSampler, rows: int, batch: int) -> RowSampler:
    checks.function("sample_indices", sample_indices, "key")

    def draw(key: chex.PRNGKey) -> jax.Array:
        indices = jnp.asarray(sample_indices(key))
        if indices.shape != (batch,) or not jnp.issubdtype(indices.dtype, jnp.integer):
            raise ValueError(
                f"sample_indices returned {checks.describe(indices)}. Return outer_samples = {batch} integers."
            )
        if not is_traced(indices) and (outside := [int(i) for i in np.asarray(indices) if not 0 <= i < rows]):
            raise ValueError(
                f"sample_indices returned the index {outside[0]}, out of range for the {rows} rows of outer_points. "
                f"Return indices from 0 to {rows - 1}."
            )
        return indices

    draw(jax.random.key(0))  # under jit there will be no raising, so look at one draw now
    return draw
