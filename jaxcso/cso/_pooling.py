"""Pools inner values, by their mean or their log-mean-exp."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp

from jaxcso._backend import batching
from jaxcso._backend.batching import LazyStack
from jaxcso._core import hardware, trees
from jaxcso._core.partition import Tree
from jaxcso._tracing.traced import Traced
from jaxcso.cso._problem import CSOProblem

_ALWAYS_AT_ONCE = 32  # so few draws are not worth a trace to size their chunk


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tally:
    """Marks an inner value that is added up, not averaged. A tally of ones tells `outer` how many draws it pools."""

    total: jax.Array


def is_tally(node: Any) -> bool:
    return isinstance(node, Tally)


def pool(problem: CSOProblem, x: Tree, xi: Tree, etas: LazyStack, chunk_size: int | None = None) -> Tree:
    """What `outer` receives from these draws. Reverse mode keeps one chunk's values at a time."""
    chunk = inner_chunk(problem, x, xi, etas, chunk_size)
    if chunk == etas.count:
        return _pool_stacked(problem, x, xi, etas.stack(), etas.count)
    chunks, remainder = divmod(etas.count, chunk)
    point = trees.summed_wide(x)
    pool_chunk = Traced(lambda first: pool_block(problem, point(), xi, etas, first, chunk), jnp.int32(0))

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def absorb(pooled: Tree, index: jax.Array) -> tuple[Tree, None]:
        return merge(problem, pooled, pool_chunk(index * chunk), 1 / (index + 1)), None

    pooled, _ = jax.lax.scan(absorb, trees.widen(trees.zeros(pool_chunk.shapes)), jnp.arange(chunks, dtype=jnp.int32))
    if remainder:
        last = pool_block(problem, point(), xi, etas, chunks * chunk, remainder)
        pooled = merge(problem, pooled, last, remainder / etas.count)
    return trees.cast_like(pooled, pool_chunk.shapes)


def pool_block(problem: CSOProblem, x: Tree, xi: Tree, etas: LazyStack, first: chex.Numeric, size: int) -> Tree:
    """The pooled value of `size` draws in a row."""
    return _pool_stacked(
        problem, x, xi, batching.map_items(etas.take, first + jnp.arange(size, dtype=jnp.int32), size), size
    )


@trees.mixes_dtypes
def merge(problem: CSOProblem, old: Tree, new: Tree, share: chex.Numeric) -> Tree:
    """Two pooled values pooled, `new` with this share of the weight. The result has the dtypes of `old`."""

    def merge_leaf(old: jax.Array, new: jax.Array) -> jax.Array:
        weight = jnp.asarray(share, jnp.finfo(trees.wide_dtype(old.dtype)).dtype)
        if problem.pool == "mean":
            return (old + weight * (new - old)).astype(old.dtype)
        return _log_mean_exp(jnp.stack([old + jnp.log(2 - 2 * weight), new + jnp.log(2 * weight)])).astype(old.dtype)

    return by_kind(merge_leaf, jnp.add, old, new)


@trees.mixes_dtypes
def cotangent_of_part(problem: CSOProblem, cotangent: Tree, part: Tree, whole: Tree) -> Tree:
    """From the outer gradient at `whole`, the cotangent of `part`: another estimate of the same inner mean.

    Under log-mean-exp both are logarithms, and d log(u) = dg/u = exp(log g - log u) d log(g).
    """
    if problem.pool == "mean":
        return cotangent
    return jax.tree.map(lambda c, log_g, log_u: c * jnp.exp(log_g - log_u), cotangent, part, whole)


def inner_chunk(problem: CSOProblem, x: Tree, xi: Tree, etas: LazyStack, requested: int | None) -> int:
    """How many inner draws to evaluate at once."""
    if etas.count <= min(_ALWAYS_AT_ONCE, requested or math.inf):
        return etas.count
    if problem.inner_mean is None or requested is not None:
        return batching.choose_chunk(functools.partial(problem.inner, x, xi), etas, etas.count, requested)
    # A batched form has costs that do not grow with the batch, and that chunks would only repeat.
    two, three = (
        Traced(functools.partial(pool_block, problem, x, xi, etas, size=size), jnp.int32(0)).footprint()
        for size in (2, 3)
    )
    return min(etas.count, max(1, hardware.limits().chunk_bytes // max(1, three - two)))


def by_kind(on_mean: Callable[..., Any], on_tally: Callable[..., Any], *values: Tree) -> Tree:
    """Maps one function over the tallies among inner values, and another over the rest."""

    def apply(*nodes: Any) -> Any:
        return jax.tree.map(on_tally, *nodes) if is_tally(nodes[0]) else on_mean(*nodes)

    return jax.tree.map(apply, *values, is_leaf=is_tally)


def _pool_stacked(problem: CSOProblem, x: Tree, xi: Tree, etas: Tree, count: int) -> Tree:
    if problem.inner_mean is not None:
        return jax.tree.map(jnp.asarray, problem.inner_mean(x, xi, etas))
    values = batching.map_items(functools.partial(problem.inner, x, xi), etas, count)
    average = functools.partial(jnp.mean, axis=0) if problem.pool == "mean" else _log_mean_exp
    return by_kind(average, jnp.sum, values)


@trees.mixes_dtypes
def _log_mean_exp(values: jax.Array) -> jax.Array:
    wide = trees.widen(values)
    peak = jax.lax.stop_gradient(wide.real.max(axis=0))
    mean = jnp.exp(wide - jnp.where(jnp.isfinite(peak), peak, 0)).mean(axis=0)
    # Where every g is 0 the result is the peak, -inf, and must not send NaN back into a larger pool.
    return (peak + jnp.log(trees.nonzero(mean))).astype(jnp.result_type(values, 1.0))
