"""BSGD, the level difference and the jackknife at m = 1, 2, 4, ..., all from one set of draws."""

import dataclasses
import functools
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxcso._backend import batching, hardware
from jaxcso._backend.batching import LazyStack
from jaxcso._backend.program import Program
from jaxcso._core import trees
from jaxcso._core.partition import Skeleton, Tree
from jaxcso._core.trees import size_in_bytes
from jaxcso.cso._pooling import merge
from jaxcso.cso._problem import CSOProblem, outer_value
from jaxcso.cso._sampling import NestedSampler, read_etas
from jaxcso.diagnostics._repeats import flatten, stack


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ladder:
    """Statistics of one outer point's gradients. The axes are group, level and, for a mean, the entries of x.

    Level 0 has BSGD's estimate in the place of a difference, so the differences add up to BSGD at each level.
    """

    mean_differences: Any  # over every block of 2**level draws, which resolves a small bias
    first_plug_ins: Any  # over the first block alone, as an estimator sees it
    first_differences: Any
    spreads: Any  # about those two means and their sum, the jackknife: group, the three kinds, level
    magnitudes: Any  # of BSGD's estimate at the top level: group, outer point


def measure_ladder(
    problem: CSOProblem, x: Tree, skeleton: Skeleton, key: chex.PRNGKey, groups: int, points: int, levels: int
) -> Ladder:
    """Each group has `points` outer points, with 2**levels inner draws each."""
    # A group's gradients are held on the device, and all groups' means on the host.
    hardware.require_memory(
        3 * (levels + 1) * (points + 6 * groups) * size_in_bytes(trees.widen(x)),
        "Measuring the levels",
        "Lower outer_samples and inner_samples, or pass problem=None with a reference.",
    )
    NestedSampler(problem, points, 2**levels).warn_of_ignored_keys()

    def measure_group(arguments: tuple[Tree, Skeleton, jax.Array, jax.Array]) -> Ladder:
        x, skeleton, key, group = arguments
        group_key = jax.random.fold_in(key, group)

        def at_point(index: jax.Array) -> jax.Array:
            return _gradients(problem, x, skeleton, jax.random.fold_in(group_key, index), levels)

        gradients = batching.collect(at_point, LazyStack.computed(lambda index: index, points))
        pooled, plug_ins, differences = jnp.unstack(gradients, axis=1)
        spreads = jnp.stack([plug_ins, differences, plug_ins + differences]).var(axis=1).sum(axis=-1)
        magnitudes = jnp.linalg.norm(plug_ins[:, -1], axis=-1)
        return Ladder(pooled.mean(axis=0), plug_ins.mean(axis=0), differences.mean(axis=0), spreads, magnitudes)

    program = Program(measure_group, (x, skeleton, key, np.int32(0)), None)
    return stack([program((x, skeleton, key, np.int32(group))) for group in range(groups)])


def _gradients(problem: CSOProblem, x: Tree, skeleton: Skeleton, key: chex.PRNGKey, levels: int) -> jax.Array:
    """One outer point's gradients, for each of the ladder's first three fields and each level."""
    count = 2**levels
    xi, draws = NestedSampler(problem, 1, count).draw_point(key)
    etas = read_etas(problem, xi, draws, count).stack()

    def block_values(floats: Tree) -> jax.Array:
        """The outer function at every single draw, then at every pooled pair, and so on up to the whole."""
        x = skeleton.fill(floats)
        blocks = [jax.tree.map(_inexact, batching.map_items(functools.partial(problem.inner, x, xi), etas, count))]
        for _ in range(levels):
            a, b = (jax.tree.map(functools.partial(_half, which), blocks[-1]) for which in (0, 1))
            blocks.append(merge(problem, a, b, 0.5))
        every = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *blocks)
        return trees.widen(batching.map_items(lambda mean: outer_value(problem, x, xi, mean)[0], every, 2 * count - 1))

    values, pullback = jax.vjp(block_values, x)
    weights = jnp.asarray(_block_weights(levels), values.dtype)
    return jax.vmap(lambda row: flatten(pullback(row)[0]))(weights).reshape(3, levels + 1, -1)


@trees.mixes_dtypes
def _inexact(values: jax.Array) -> jax.Array:
    """A count or a flag has a mean too."""
    return values.astype(jnp.result_type(values, 1.0))


def _half(which: int, blocks: jax.Array) -> jax.Array:
    return jnp.split(blocks, 2)[which]


def _block_weights(levels: int) -> np.ndarray:
    """Each gradient as a weighted sum over the blocks. Of n blocks, block i is pooled with block i + n/2."""
    counts = 2 ** np.arange(levels, -1, -1)
    starts = np.cumsum(counts) - counts
    weights = np.zeros((3, levels + 1, counts.sum()))
    mean_difference, plug_in, difference = weights
    for level, (start, count) in enumerate(zip(starts, counts, strict=True)):
        mean_difference[level, start : start + count] = 1 / count
        plug_in[level, start] = difference[level, start] = 1
        if level:
            below = starts[level - 1]
            mean_difference[level, below:start] = -1 / (2 * count)
            difference[level, [below, below + count]] = -1 / 2
    return weights.reshape(-1, counts.sum())
