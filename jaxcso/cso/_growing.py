"""BSGD with an inner batch that changes from step to step, in one compiled program."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcso._backend.batching import Draws, LazyStack
from jaxcso._backend.building import build_estimator
from jaxcso._core import checks, trees
from jaxcso._core.partition import Skeleton, Tree, is_traced
from jaxcso._core.protocol import Estimate, Estimator, Info
from jaxcso.cso._pooling import inner_chunk, merge, pool_block
from jaxcso.cso._problem import outer_value
from jaxcso.cso._sampling import Design

_RADIX = 8  # each power of it is a block size, and so one more copy of `inner` to compile
_LARGEST_BLOCK = 4096


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GrowingState:
    step: jax.Array


def growing_bsgd(design: Design, schedule: Callable[[Any], Any]) -> Estimator:
    """`design.inner_samples` is the cap on the schedule."""
    _check_schedule(schedule)
    design = dataclasses.replace(design, lazy=True)
    outer_samples, cap = design.outer_samples, design.inner_samples

    def batch_size(step: jax.Array) -> jax.Array:
        wanted = jnp.ceil(jnp.asarray(schedule(step), float))
        return jnp.where(wanted >= 1, jnp.minimum(wanted.astype(jnp.int32), cap), 0)

    def apply(draws: Draws, x: Tree, skeleton: Skeleton, state: GrowingState) -> Estimate:
        size = batch_size(state.step)
        gradient, value, extras = design.mean_gradient(functools.partial(_plug_in, design, skeleton, size), x, draws)
        # A schedule that overflows or drops below 1 must not pass for a zero gradient.
        gradient, value = trees.scale(jnp.where(size >= 1, 1.0, jnp.nan), (gradient, value))
        return gradient, GrowingState(state.step + 1), Info(value, outer_samples * (size + 1.0), extras=extras)

    def mean_samples(counts: np.ndarray) -> np.ndarray:
        return outer_samples * (np.asarray(jax.vmap(batch_size)(jnp.asarray(counts, jnp.int32)), float) + 1)

    return build_estimator(
        "bsgd",
        {"inner_samples": "schedule", "max_inner_samples": cap, "outer_samples": outer_samples},
        init=lambda x, skeleton: GrowingState(jnp.zeros((), jnp.int32)),
        draw=design.draw,
        apply=apply,
        samples=mean_samples,
        stateful=True,
    )


def _check_schedule(schedule: Callable[[Any], Any]) -> None:
    checks.function("inner_samples", schedule, "count")
    first = schedule(jnp.zeros((), jnp.int32))
    if jnp.shape(first) != () or (not is_traced(first) and not first > 0):
        raise ValueError(
            f"The schedule inner_samples must give one positive number, but gave {first} at count 0. "
            "Counts start from 0, so write m_t = t as count + 1."
        )


def _plug_in(
    design: Design, skeleton: Skeleton, size: jax.Array, x: Tree, xi: Tree, etas: LazyStack
) -> tuple[jax.Array, Any]:
    """The outer function at the first `size` draws.

    Reverse mode cannot cross a loop of unknown length, and through branches it pays for the largest. So one pass
    pools the blocks, and a second pulls the outer gradient back through each.
    """
    problem, point = design.problem, jax.lax.stop_gradient(x)
    largest = min(_LARGEST_BLOCK, inner_chunk(problem, skeleton.fill(point), xi, etas, design.chunk_size))

    def block_value(x: Tree, first: Any, block: int) -> Tree:
        return pool_block(problem, skeleton.fill(x), xi, etas, first, block)

    def absorb(pooled: Tree, first: jax.Array, block: int) -> Tree:
        return merge(problem, pooled, block_value(point, first, block), block / (first + block))

    shapes = jax.eval_shape(lambda: block_value(point, 0, 1))
    pooled = _over_blocks(absorb, trees.widen(trees.zeros(shapes)), size, largest)

    def outer(x: Tree, pooled: Tree) -> tuple[jax.Array, Any]:
        return outer_value(problem, skeleton.fill(x), xi, trees.cast_like(pooled, shapes))

    (value, extras), (direct, cotangent) = jax.value_and_grad(outer, (0, 1), has_aux=True)(point, pooled)

    def pull_back(gradient: Tree, first: jax.Array, block: int) -> Tree:
        values, pullback = jax.vjp(lambda x: trees.widen(block_value(x, first, block)), point)
        weighted = cotangent
        if problem.pool == "logmeanexp":
            weighted = jax.tree.map(lambda c, part, whole: c * jnp.exp(part - whole), cotangent, values, pooled)
        return trees.add_scaled(gradient, block / size, pullback(weighted)[0])

    return trees.with_gradient(value, x, _over_blocks(pull_back, trees.widen(direct), size, largest)), extras


def _over_blocks(visit: Callable[[Tree, jax.Array, int], Tree], carry: Tree, size: jax.Array, largest: int) -> Tree:
    """Covers draws 0 to size - 1 once each, in blocks given by the digits of `size`."""
    blocks = [1]
    while blocks[-1] * _RADIX <= largest:
        blocks.append(blocks[-1] * _RADIX)
    first = jnp.zeros_like(size)
    for block in reversed(blocks):

        def step(loop: tuple[jax.Array, Tree], block: int = block) -> tuple[jax.Array, Tree]:
            return loop[0] + block, visit(loop[1], loop[0], block)

        def fits(loop: tuple[jax.Array, Tree], block: int = block) -> jax.Array:
            return size - loop[0] >= block

        first, carry = jax.lax.while_loop(fits, step, (first, carry))
    return carry
