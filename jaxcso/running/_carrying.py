"""One pass over items that gives both a mean and a result for each item, in chunks and across a mesh."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxcso._backend import batching, mesh
from jaxcso._backend.batching import LazyStack
from jaxcso._core import trees
from jaxcso._core.partition import Tree
from jaxcso._tracing.traced import Traced


def mean_and_stack(
    function: Callable[[Tree], tuple[Tree, Tree]], items: LazyStack, chunk_size: int | None
) -> tuple[Tree, Tree]:
    """The mean of the function's first results, of which one chunk exists at a time, and its second ones stacked."""
    count, devices = items.count, mesh.device_count()
    share = -(-count // devices)
    chunk = batching.choose_chunk(function, items, share, chunk_size)

    def do_share(device: ArrayLike) -> tuple[Tree, Tree]:
        def do_chunk(first: jax.Array) -> tuple[Tree, Tree]:
            offsets = first + jnp.arange(chunk, dtype=jnp.int32)
            indices = device * share + offsets
            # Padding repeats the last item, so that it can bring no NaN of its own.
            padded = jnp.minimum(indices, count - 1)
            terms, kept = batching.map_items(lambda index: function(items.take(index)), padded, chunk)
            included = (offsets < share) & (indices < count)
            return jax.tree.map(functools.partial(_sum_of, included), trees.widen(terms)), kept

        traced = Traced(do_chunk, jnp.int32(0))

        def step(total: trees.Sum, first: jax.Array) -> tuple[trees.Sum, Tree]:
            terms, kept = traced(first)
            return total.add(terms), kept

        start = trees.Sum.starting_at(trees.zeros(traced.shapes[0]))
        total, kept = jax.lax.scan(step, start, jnp.arange(0, share, chunk, dtype=jnp.int32))
        return total.total, _joined(kept, share)

    if devices == 1:
        total, kept = do_share(0)
    else:
        totals, shares = mesh.on_each_device(do_share)
        total, kept = jax.tree.map(lambda leaf: leaf.sum(axis=0), totals), _joined(shares, count)
    return trees.divide(total, count), kept


def _joined(pieces: Tree, count: int) -> Tree:
    """Two leading axes as one, without the padding at its end."""
    return jax.tree.map(lambda leaf: leaf.reshape(leaf.shape[0] * leaf.shape[1], *leaf.shape[2:])[:count], pieces)


def _sum_of(included: jax.Array, stacked: jax.Array) -> jax.Array:
    return stacked.sum(axis=0, where=included.reshape(-1, *[1] * (stacked.ndim - 1)))
