"""Pools the real inner draws of a point whose batch ends in padding."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jaxcso._backend import batching
from jaxcso._backend.batching import LazyStack
from jaxcso._core import trees
from jaxcso._core.partition import Tree
from jaxcso._tracing.traced import Traced
from jaxcso.cso._inner_draws import InnerDraws
from jaxcso.cso._pooling import by_kind, inner_chunk, merge
from jaxcso.cso._prefix_pooling import pool_prefix
from jaxcso.cso._problem import CSOProblem


def pool_padded(problem: CSOProblem, x: Tree, xi: Tree, etas: InnerDraws, chunk_size: int | None) -> Tree:
    """What `outer` receives from the real draws. It is NaN, and so is its derivative, if there are none."""
    assert etas.real is not None
    problem, real = dataclasses.replace(problem, inner_mean=None), jnp.maximum(etas.real, 1)
    # The last real draw stands in for the padding, on which `inner` might not be finite.
    stack = LazyStack.computed(lambda index: etas.stack.take(jnp.minimum(index, real - 1)), len(etas))
    if etas.used is None:
        pooled = _pool_first(problem, x, xi, stack, real, chunk_size)
    else:
        pooled = pool_prefix(problem, x, xi, stack, jnp.minimum(etas.used, real), chunk_size)
    return trees.scale(jnp.where(etas.real >= 1, 1.0, jnp.nan), pooled)


@trees.mixes_dtypes
def pool_included(problem: CSOProblem, values: Tree, included: jax.Array) -> Tree:
    """Pools the stacked inner values that a mask includes. If it includes none, the result stands for g = 0."""

    def average(leaf: jax.Array) -> jax.Array:
        wide, mask = trees.widen(leaf), included.reshape(-1, *[1] * (leaf.ndim - 1))
        count = jnp.maximum(included.sum(), 1)
        if problem.pool == "mean":
            pooled = jnp.where(mask, wide, 0).sum(axis=0) / count
        else:
            peak = jax.lax.stop_gradient(jnp.where(mask, wide.real, -jnp.inf).max(axis=0))
            shifted = jnp.where(mask, wide - jnp.where(jnp.isfinite(peak), peak, 0), 0)
            pooled = peak + jnp.log(trees.nonzero(jnp.where(mask, jnp.exp(shifted), 0).sum(axis=0) / count))
        return pooled.astype(leaf.dtype if jnp.issubdtype(leaf.dtype, jnp.inexact) else wide.dtype)

    return by_kind(average, lambda ones: jnp.where(included, ones, 0).sum(), values)


def _pool_first(
    problem: CSOProblem, x: Tree, xi: Tree, etas: LazyStack, count: jax.Array, chunk_size: int | None
) -> Tree:
    """By masks, which unlike `pool_prefix` have derivatives of every order, and suit many points under one `vmap`."""
    chunk, point = inner_chunk(problem, x, xi, etas, chunk_size), trees.summed_wide(x)

    def pool_from(first: jax.Array) -> Tree:
        indices = first + jnp.arange(chunk, dtype=jnp.int32)
        values = batching.map_items(lambda index: problem.inner(point(), xi, etas.take(index)), indices, chunk)
        return pool_included(problem, values, indices < count)

    if chunk == etas.count:
        return pool_from(jnp.int32(0))
    pool_chunk = Traced(pool_from, jnp.int32(0))

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def absorb(pooled: Tree, first: jax.Array) -> tuple[Tree, None]:
        share = jnp.clip(count - first, 0, chunk) / jnp.minimum(count, first + chunk)
        return merge(problem, pooled, pool_chunk(first), share), None

    starts = jnp.arange(0, etas.count, chunk, dtype=jnp.int32)
    pooled, _ = jax.lax.scan(absorb, trees.widen(trees.zeros(pool_chunk.shapes)), starts)
    return trees.cast_like(pooled, pool_chunk.shapes)
