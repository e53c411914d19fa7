"""Chooses and combines the rows of a tracker's table."""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxcso._core import checks, trees
from jaxcso._core.partition import Tree, is_traced
from jaxcso.cso._problem import CSOProblem

RowSampler = Callable[[chex.PRNGKey], jax.Array]


def row_sampler(sample_indices: RowSampler | None, rows: int, batch: int) -> RowSampler:
    return _distinct_rows(rows, batch) if sample_indices is None else _checked_rows(sample_indices, rows, batch)


def select(mask: jax.Array, chosen: Tree, otherwise: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(mask.reshape(-1, *[1] * (a.ndim - 1)), a, b), chosen, otherwise)


@trees.mixes_dtypes
def pool_repeats(problem: CSOProblem, indices: jax.Array, updates: Tree) -> Tree:
    """Gives every occurrence of a row the pooled value of that row's updates."""
    groups = jnp.searchsorted(jnp.sort(indices), indices)

    def group_mean(values: jax.Array) -> jax.Array:
        total, size = (jax.ops.segment_sum(term, groups, indices.size) for term in (values, jnp.ones_like(values)))
        return total[groups] / size[groups]

    def group_log_mean_exp(values: jax.Array) -> jax.Array:
        peak = jnp.nan_to_num(jax.ops.segment_max(values.real, groups, indices.size)[groups])
        return peak + jnp.log(group_mean(jnp.exp(values - peak)))

    return jax.tree.map(group_mean if problem.pool == "mean" else group_log_mean_exp, updates)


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
