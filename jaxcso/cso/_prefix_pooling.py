"""Pools the first m inner draws, for an m that changes from step to step in one compiled program."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxcso._backend.batching import LazyStack
from jaxcso._core import trees
from jaxcso._core.partition import Tree, is_traced, split
from jaxcso._tracing.traced import Traced
from jaxcso.cso._pooling import cotangent_of_part, inner_chunk, merge, pool_block
from jaxcso.cso._problem import CSOProblem

_RADIX = 8  # each power of it is a block size, and so one more copy of `inner` to compile
_LARGEST_BLOCK = 4096


def pool_prefix(problem: CSOProblem, x: Tree, xi: Tree, etas: LazyStack, m: jax.Array, chunk_size: int | None) -> Tree:
    """What `outer` receives from the first m draws.

    Reverse mode cannot cross a loop of unknown length, and through branches it pays for the largest. So one pass
    pools the blocks, and the derivative is a second pass, which pulls the outer gradient back through each.
    """
    floats, skeleton = split(x)

    def block_value(size: int, arguments: tuple[Tree, jax.Array]) -> Tree:
        floats, first = arguments
        return pool_block(problem, skeleton.fill(floats), xi, etas, first, size)

    sizes = _block_sizes(min(_LARGEST_BLOCK, inner_chunk(problem, x, xi, etas, chunk_size)))
    blocks = {size: Traced(functools.partial(block_value, size), (floats, jnp.int32(0))) for size in sizes}
    shapes = blocks[1].shapes

    # A custom derivative must not close over traced values, so the blocks' constants are passed along.
    def forward(floats: Tree, m: jax.Array, constants: dict[int, Any]) -> tuple[Tree, Any]:
        def absorb(pooled: Tree, first: jax.Array, size: int) -> Tree:
            return merge(problem, pooled, blocks[size]((floats, first), constants[size]), size / (first + size))

        pooled = _over_blocks(absorb, trees.widen(trees.zeros(shapes)), m, sizes)
        return _batched_like((floats, m, constants), pooled), (floats, m, constants, pooled)

    def backward(saved: Any, cotangent: Tree) -> tuple[Tree, None, None]:
        floats, m, constants, pooled = saved

        def pull_back(gradient: Tree, first: jax.Array, size: int) -> Tree:
            part, pullback = jax.vjp(lambda x: trees.widen(blocks[size]((x, first), constants[size])), floats)
            return trees.add_scaled(gradient, size / m, *pullback(cotangent_of_part(problem, cotangent, part, pooled)))

        return trees.cast_like(_over_blocks(pull_back, trees.widen(trees.zeros(floats)), m, sizes), floats), None, None

    pooled = jax.custom_vjp(lambda *arguments: forward(*arguments)[0])
    pooled.defvjp(forward, backward)
    return trees.cast_like(pooled(floats, m, {size: blocks[size].constants for size in sizes}), shapes)


def _batched_like(inputs: Tree, outputs: Tree) -> Tree:
    """The outputs, each of which any `vmap` now batches if it batches an input. XLA removes these operations.

    An output that all lanes shared would hand the sum of their cotangents to every lane of a custom derivative, and
    so count once for each outer point. jax 0.10 does that in silence.
    """
    empties = [leaf[None][:0] for leaf in jax.tree.leaves(inputs) if is_traced(leaf)]
    never = jnp.any(jnp.array([jnp.any(empty != empty) for empty in empties], bool))
    return jax.tree.map(lambda leaf: jnp.where(never, leaf, leaf), outputs)


def _block_sizes(largest: int) -> list[int]:
    sizes = [1]
    while sizes[0] * _RADIX <= largest:
        sizes.insert(0, sizes[0] * _RADIX)
    return sizes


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
