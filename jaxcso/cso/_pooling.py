"""Pools inner values, by their mean or their log-mean-exp, one block of draws at a time."""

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
from jaxcso._core.partition import Tree, split
from jaxcso._tracing.traced import Traced
from jaxcso.cso._problem import CSOProblem, inner_value
from jaxcso.cso._sampling import InnerDraws

_ALWAYS_AT_ONCE = 32  # so few draws are not worth a trace to size their chunk
_BLOCK_SIZES = (4096, 512, 64, 8, 1)  # under a schedule; each is one more copy of `inner` to compile


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tally:
    """Marks an inner value that is added up, not averaged. A tally of ones tells `outer` how many draws it pools."""

    total: jax.Array


def is_tally(node: Any) -> bool:
    return isinstance(node, Tally)


def pool(problem: CSOProblem, x: Tree, xi: Tree, etas: InnerDraws, chunk_size: int | None) -> Tree:
    """What `outer` receives from the draws that count. Reverse mode keeps one chunk's values at a time."""
    if etas.real is not None:
        problem = dataclasses.replace(problem, inner_mean=None)  # it cannot skip padding
    blocks = _Blocks(problem, xi, etas.filled(), None if etas.real is None else jnp.maximum(etas.real, 1))
    chunk = blocks.chunk(x, chunk_size)
    pooled = _pool_all(blocks, x, chunk) if etas.used is None else _pool_first(blocks, x, chunk, etas.used)
    return etas.spoiled_if_empty(pooled)


@trees.mixes_dtypes
def pool_values(problem: CSOProblem, values: Tree, included: jax.Array | None = None) -> Tree:
    """Pools stacked inner values, or the one or more of them that a mask includes."""

    def over_included(reduce: Callable[..., jax.Array]) -> Callable[[jax.Array], jax.Array]:
        if included is None:
            return reduce
        return lambda leaf: reduce(leaf, where=included.reshape(-1, *[1] * (leaf.ndim - 1)))

    average = functools.partial(jnp.mean, axis=0) if problem.pool == "mean" else _log_mean_exp
    return _by_kind(over_included(average), over_included(jnp.sum), values)


@trees.mixes_dtypes
def merge(problem: CSOProblem, old: Tree, new: Tree, share: chex.Numeric) -> Tree:
    """Two pooled values pooled, `new` with this share of the weight. The result has the dtypes of `old`."""

    def merge_leaf(old: jax.Array, new: jax.Array) -> jax.Array:
        weight = jnp.asarray(share, jnp.finfo(trees.wide_dtype(old.dtype)).dtype)
        if problem.pool == "mean":
            return (old + weight * (new - old)).astype(old.dtype)
        return _log_mean_exp(jnp.stack([old + jnp.log(2 - 2 * weight), new + jnp.log(2 * weight)])).astype(old.dtype)

    return _by_kind(merge_leaf, jnp.add, old, new)


@trees.mixes_dtypes
def cotangent_of_part(problem: CSOProblem, cotangent: Tree, part: Tree, whole: Tree) -> Tree:
    """From the outer gradient at `whole`, the cotangent of `part`: another estimate of the same inner mean.

    Under log-mean-exp both are logarithms, and d log(u) = dg/u = exp(log g - log u) d log(g).
    """
    if problem.pool == "mean":
        return cotangent
    return jax.tree.map(lambda c, log_g, log_u: c * jnp.exp(log_g - log_u), cotangent, part, whole)


@dataclasses.dataclass(frozen=True)
class _Blocks:
    """One point's draws, in blocks of `size` from `first` on. With `real`, the draws past so many have no weight."""

    problem: CSOProblem
    xi: Tree
    draws: LazyStack
    real: jax.Array | None

    def pool(self, x: Tree, first: chex.Numeric, size: int) -> Tree:
        problem, offsets = self.problem, jnp.arange(size, dtype=jnp.int32)
        is_all = size == self.draws.count
        etas = self.draws.stack() if is_all else batching.map_items(self.draws.take, first + offsets, size)
        if (inner_mean := problem.inner_mean) is not None:
            return jax.tree.map(jnp.asarray, batching.call_in_lane(lambda: inner_mean(x, self.xi, etas), x))
        values = batching.map_items(functools.partial(inner_value, problem, x, self.xi), etas, size)
        return pool_values(problem, values, None if self.real is None else offsets < jnp.maximum(self.real - first, 1))

    def absorb(self, pooled: Tree, block: Tree, first: chex.Numeric, size: int) -> Tree:
        """From the pool of the draws before a block, the pool that includes it."""
        if self.real is None:
            return merge(self.problem, pooled, block, _ratio(size, first + size))
        weight = jnp.clip(self.real - first, 0, size)
        merged = merge(self.problem, pooled, block, _ratio(weight, first + weight))
        return jax.tree.map(functools.partial(jnp.where, weight > 0), merged, pooled)

    def chunk(self, x: Tree, requested: int | None) -> int:
        """How many draws to evaluate at once."""
        count = self.draws.count
        if count <= min(_ALWAYS_AT_ONCE, requested or math.inf):
            return count
        if self.problem.inner_mean is None or requested is not None:
            inner = functools.partial(inner_value, self.problem, x, self.xi)
            return batching.choose_chunk(inner, self.draws, count, requested)
        # A batched form has costs that do not grow with the batch, and that chunks would only repeat.
        two, three = (Traced(functools.partial(self.pool, x, size=size), jnp.int32(0)).footprint() for size in (2, 3))
        return min(count, max(1, hardware.limits().chunk_bytes // max(1, three - two)))


def _pool_all(blocks: _Blocks, x: Tree, chunk: int) -> Tree:
    """In a loop of known length, which has derivatives of every order."""
    if chunk == blocks.draws.count:
        return blocks.pool(x, 0, chunk)
    remainder, point = blocks.draws.count % chunk, trees.summed_wide(x)
    end = blocks.draws.count - remainder
    pool_chunk = Traced(lambda first: blocks.pool(point(), first, chunk), jnp.int32(0))

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def absorb(pooled: Tree, first: jax.Array) -> tuple[Tree, None]:
        return blocks.absorb(pooled, pool_chunk(first), first, chunk), None

    starts = chunk * jnp.arange(end // chunk, dtype=jnp.int32)
    pooled, _ = jax.lax.scan(absorb, trees.widen(trees.zeros(pool_chunk.shapes)), starts)
    if remainder:
        pooled = blocks.absorb(pooled, blocks.pool(point(), end, remainder), end, remainder)
    return trees.cast_like(pooled, pool_chunk.shapes)


def _pool_first(blocks: _Blocks, x: Tree, chunk: int, m: jax.Array) -> Tree:
    """The first m draws, for an m that changes from step to step. The work follows m, in one compiled program.

    Reverse mode cannot cross a loop of unknown length, and through branches it pays for the largest. So one pass
    pools the blocks, and the derivative is a second pass, which pulls the outer gradient back through each.
    """
    m = m if blocks.real is None else jnp.minimum(m, blocks.real)
    blocks, (floats, skeleton) = dataclasses.replace(blocks, real=None), split(x)

    def trace(size: int) -> Traced:
        return Traced(lambda at: blocks.pool(skeleton.fill(at[0]), at[1], size), (floats, jnp.int32(0)))

    sizes = [size for size in _BLOCK_SIZES if size <= chunk]
    traced = {size: trace(size) for size in sizes}
    shapes = traced[1].shapes

    # A custom derivative must not close over traced values, so the blocks' constants are passed along.
    def forward(floats: Tree, m: jax.Array, constants: dict[int, Any]) -> tuple[Tree, Any]:
        def absorb(pooled: Tree, first: jax.Array, size: int) -> Tree:
            return blocks.absorb(pooled, traced[size]((floats, first), constants[size]), first, size)

        pooled = _over_blocks(absorb, trees.widen(trees.zeros(shapes)), m, sizes)
        # A result that all outer points shared would have its derivative counted once for each.
        return batching.batched_like((floats, m, constants), pooled), (floats, m, constants, pooled)

    def backward(saved: Any, cotangent: Tree) -> tuple[Tree, None, None]:
        floats, m, constants, pooled = saved

        def pull_back(gradient: Tree, first: jax.Array, size: int) -> Tree:
            part, pullback = jax.vjp(lambda x: trees.widen(traced[size]((x, first), constants[size])), floats)
            (term,) = pullback(cotangent_of_part(blocks.problem, cotangent, part, pooled))
            return trees.add_scaled(gradient, _ratio(size, m), term)

        return trees.cast_like(_over_blocks(pull_back, trees.widen(trees.zeros(floats)), m, sizes), floats), None, None

    pooled = jax.custom_vjp(lambda *arguments: forward(*arguments)[0])
    pooled.defvjp(forward, backward)
    return trees.cast_like(pooled(floats, m, {size: traced[size].constants for size in sizes}), shapes)


def _over_blocks(visit: Callable[[Tree, jax.Array, int], Tree], carry: Tree, m: jax.Array, sizes: list[int]) -> Tree:
    """Covers draws 0 to m - 1 once each, in blocks given by the digits of m."""
    first = jnp.zeros_like(m)
    for size in sizes:

        def step(loop: tuple[jax.Array, Tree], size: int = size) -> tuple[jax.Array, Tree]:
            return loop[0] + size, visit(loop[1], loop[0], size)

        def fits(loop: tuple[jax.Array, Tree], size: int = size) -> jax.Array:
            return m - loop[0] >= size

        first, carry = jax.lax.while_loop(fits, step, (first, carry))
    return carry


def _ratio(part: chex.Numeric, whole: chex.Numeric) -> jax.Array:
    """In the widest float that is switched on. JAX divides two int32 in float32, even in a float64 run."""
    return jnp.asarray(part, float) / jnp.asarray(whole, float)


def _by_kind(on_mean: Callable[..., Any], on_tally: Callable[..., Any], *values: Tree) -> Tree:
    """Maps one function over the tallies among inner values, and another over the rest."""

    def apply(*nodes: Any) -> Any:
        return jax.tree.map(on_tally, *nodes) if is_tally(nodes[0]) else on_mean(*nodes)

    return jax.tree.map(apply, *values, is_leaf=is_tally)


def _log_mean_exp(values: jax.Array, where: jax.Array | None = None) -> jax.Array:
    wide = trees.widen(values if where is None else jnp.where(where, values, -jnp.inf))
    peak = jax.lax.stop_gradient(wide.real.max(axis=0))
    mean = jnp.exp(wide - jnp.where(jnp.isfinite(peak), peak, 0)[None]).mean(axis=0, where=where)
    # Where every g is 0 the result is the peak, -inf, and must not send NaN back into a larger pool.
    return (peak + jnp.log(trees.nonzero(mean))).astype(jnp.result_type(values, 1.0))
