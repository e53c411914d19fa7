"""BSGD, the level difference and the jackknife at m = 1, 2, 4, ..., all from one set of draws."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxcso._backend import batching
from jaxcso._backend.batching import LazyStack
from jaxcso._backend.stratified import stratified_key
from jaxcso._core import hardware, trees
from jaxcso._core.partition import Skeleton, Tree
from jaxcso._core.trees import size_in_bytes
from jaxcso.cso._inner_draws import InnerDraws
from jaxcso.cso._pooling import merge
from jaxcso.cso._problem import CSOProblem, outer_value
from jaxcso.cso._sampling import draw_etas, draw_xi, read_etas
from jaxcso.diagnostics._padded_ladder import padded_gradients
from jaxcso.diagnostics._precision import precise_program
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
    corrections: Any = None  # what the jackknife adds to BSGD, where padding makes that other than the difference
    single_share: Any = None  # of the points that have one real sample
    step_spreads: Any = None  # like `spreads`, for the mean over a step of stratified points


def ladder_measurer(
    problem: CSOProblem,
    x: Tree,
    skeleton: Skeleton,
    key: chex.PRNGKey,
    groups: int,
    points: int,
    levels: int,
    step_points: int | None = None,
) -> Callable[[int], Ladder]:
    """Compiles `measure(level)`. Each group has `points` outer points, with 2**levels inner draws each.

    With `step_points`, each run of so many points is a Latin hypercube, and so is each block of that level.
    """
    # A group's gradients are held on the device, and all groups' means on the host.
    hardware.require_memory(
        (3 if problem.inner_count is None else 4)
        * (levels + 1)
        * (points + 6 * groups)
        * size_in_bytes(trees.widen(x)),
        "Measuring the levels",
        "Lower outer_samples and inner_samples, or pass problem=None with a reference.",
    )
    count = 2**levels

    def measure_group(arguments: tuple[Tree, Skeleton, jax.Array, jax.Array, jax.Array]) -> Ladder:
        x, skeleton, key, group, level = arguments
        group_key = jax.random.fold_in(key, group)

        def at_point(index: jax.Array) -> tuple[jax.Array, Any]:
            xi, etas = _draw_point(problem, group_key, index, count, step_points, level)
            if etas.real is None:
                return _gradients(problem, x, skeleton, xi, etas.stack.stack(), levels), None
            return padded_gradients(problem, x, skeleton, xi, etas), etas.real == 1

        gradients, single = batching.collect(at_point, LazyStack.computed(lambda index: index, points))
        pooled, plug_ins, differences, *corrections = jnp.unstack(gradients, axis=1)
        kinds = jnp.stack([plug_ins, differences, plug_ins + (corrections[0] if corrections else differences)])
        steps = step_points and kinds.reshape(3, -1, step_points, *plug_ins.shape[1:]).mean(axis=2)
        return Ladder(
            mean_differences=pooled.mean(axis=0),
            first_plug_ins=plug_ins.mean(axis=0),
            first_differences=differences.mean(axis=0),
            spreads=kinds.var(axis=1).sum(axis=-1),
            magnitudes=jnp.linalg.norm(plug_ins[:, -1], axis=-1),
            corrections=corrections[0].mean(axis=0) if corrections else None,
            single_share=None if single is None else single.mean(),
            step_spreads=None if steps is None else jnp.var(steps, axis=1).sum(axis=-1),
        )

    def measure(level: int) -> Ladder:
        return stack([program((x, skeleton, key, np.int32(group), np.int32(level))) for group in range(groups)])

    program = precise_program(measure_group, (x, skeleton, key, np.int32(0), np.int32(0)))
    return measure


def _draw_point(
    problem: CSOProblem, key: chex.PRNGKey, index: jax.Array, count: int, step_points: int | None, level: jax.Array
) -> tuple[Tree, InnerDraws]:
    key_of: batching.KeyOf = jax.random.fold_in
    if step_points is None:
        outer_key, inner_key = jax.random.split(jax.random.fold_in(key, index))
    else:
        outer_key, inner_key = jax.random.split(key)
        outer_key = stratified_key(outer_key, index // step_points, index % step_points, step_points)
        inner_key = jax.random.fold_in(inner_key, index)

        def key_of(key: chex.PRNGKey, draw: Any) -> jax.Array:
            place, block = jnp.divmod(jnp.asarray(draw, jnp.int32), count >> level)  # a block's draws are interleaved
            return stratified_key(key, block, place, 1 << level)

    xi = draw_xi(problem, outer_key)
    return xi, read_etas(problem, xi, draw_etas(problem, inner_key, xi, count, key_of), count, key_of)


def _gradients(problem: CSOProblem, x: Tree, skeleton: Skeleton, xi: Tree, etas: Tree, levels: int) -> jax.Array:
    """One outer point's gradients, for each of the ladder's first three fields and each level."""
    count = 2**levels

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
