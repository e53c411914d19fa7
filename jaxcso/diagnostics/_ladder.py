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
from jaxcso._backend.batching import Draws
from jaxcso._core import hardware, trees
from jaxcso._core.partition import Skeleton, Tree
from jaxcso.cso._pooling import merge, pool_values
from jaxcso.cso._problem import CSOProblem, at_features, inner_value, outer_value
from jaxcso.cso._sampling import InnerDraws, NestedSampler, real_cut
from jaxcso.diagnostics._compare import flatten, precise_program, stack


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ladder:
    """Statistics of one outer point's gradients. The axes, where they apply, are group, level, kind and entry of x.

    The three kinds are BSGD, the level difference and the jackknife, on the first 2**level draws as an estimator sees
    them. Level 0 has BSGD's estimate in the place of a difference, so the differences add up to BSGD at each level.
    """

    differences: Any  # of BSGD's mean over every block of 2**level draws, which resolves a small bias
    corrections: Any  # what the jackknife adds to that mean
    means: Any  # of each kind
    spreads: Any  # about those means
    step_spreads: Any  # the same, for the mean over a step of stratified points
    magnitudes: Any  # of BSGD's estimate at the top level, for each outer point
    counts: Any  # of each outer point's real draws


def ladder_measurer(
    problem: CSOProblem,
    x: Tree,
    skeleton: Skeleton,
    key: chex.PRNGKey,
    groups: int,
    points: int,
    levels: int,
    step_points: int = 1,
) -> Callable[[int], Ladder]:
    """Compiles `measure(level)`. Each group has `points` outer points, with 2**levels inner draws each.

    With `step_points` above 1, each run of so many points is a Latin hypercube, and so is each block of that level.
    """
    # A group's gradients are held on the device, and all groups' means on the host.
    vectors = (levels + 1) * ((3 if problem.inner_count is None else 4) * points + 20 * groups)
    remedy = "Lower outer_samples and inner_samples, or pass problem=None with a reference."
    hardware.require_memory(vectors * trees.size_in_bytes(trees.widen(x)), "Measuring the levels", remedy)

    def measure_group(arguments: tuple[Tree, Skeleton, jax.Array, jax.Array, jax.Array]) -> Ladder:
        x, skeleton, key, group, level = arguments
        sampler = NestedSampler(problem, points, 2**levels, step_points, 1 if step_points == 1 else 1 << level)
        batch = sampler.batch(Draws(jax.random.fold_in(key, group), None))

        def at_point(point: Tree) -> tuple[jax.Array, chex.Numeric]:
            xi, etas = batch.read(point)
            values, pullback = jax.vjp(lambda x: _terms(problem, skeleton.fill(x), xi, etas).ravel(), x)
            gradients = jax.vmap(lambda row: flatten(pullback(row)[0]))(jnp.eye(values.size, dtype=values.dtype))
            return etas.spoiled_if_empty(gradients.reshape(-1, levels + 1, gradients.shape[-1])), etas.count

        gradients, counts = batching.collect(at_point, batch.points)
        over_blocks, plug_ins, differences, *padded = jnp.unstack(gradients, axis=1)
        kinds = jnp.stack([plug_ins, differences, plug_ins + (padded[0] if padded else differences)], axis=2)
        return Ladder(
            differences=over_blocks.mean(axis=0),
            corrections=(padded[0] if padded else over_blocks).mean(axis=0),
            means=kinds.mean(axis=0),
            spreads=kinds.var(axis=0).sum(axis=-1),
            step_spreads=kinds.reshape(-1, step_points, *kinds.shape[1:]).mean(axis=1).var(axis=0).sum(axis=-1),
            magnitudes=jnp.linalg.norm(plug_ins[:, -1], axis=-1),
            counts=counts,
        )

    def measure(level: int) -> Ladder:
        return stack([program((x, skeleton, key, np.int32(group), np.int32(level))) for group in range(groups)])

    program = precise_program(measure_group, (x, skeleton, key, np.int32(0), np.int32(0)))
    return measure


def _terms(problem: CSOProblem, x: Tree, xi: Tree, etas: InnerDraws) -> jax.Array:
    """By level: the difference over all blocks, BSGD's value, MLMC's difference, and with padding the jackknife's.

    A point uses the lesser of m and its count. MLMC's halves must then match the level below, and the jackknife's must
    be disjoint. Without padding they are the same two blocks.
    """
    problem, x = at_features(problem, x)
    count, real = len(etas), jnp.maximum(etas.count, 1)
    sizes, places = 2 ** jnp.arange(count.bit_length(), dtype=jnp.int32), jnp.arange(count, dtype=jnp.int32)
    values = batching.map_items(functools.partial(inner_value, problem, x, xi), etas.filled().stack(), count)

    def f(pooled: Tree) -> jax.Array:
        return trees.widen(outer_value(problem, x, xi, pooled)[0])

    def window(start: chex.Numeric, size: jax.Array) -> Tree:
        return pool_values(problem, values, (places >= start) & (places < start + size))

    def f_of(start: chex.Numeric, size: jax.Array) -> jax.Array:
        return at_blocks[(count + start) // size - 1] if etas.real is None else f(window(start, size))

    # The whole, its halves, their halves and so on, down to the single draws.
    blocks = [jax.tree.map(_inexact, values)]
    for _ in range(count.bit_length() - 1):
        a, b = (jax.tree.map(functools.partial(_every_other, first), blocks[0]) for first in (0, 1))
        blocks.insert(0, merge(problem, a, b, 0.5))
    at_blocks = batching.map_items(f, jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *blocks), 2 * count - 1)

    def at_size(m: jax.Array) -> jax.Array:
        used, below = jnp.minimum(real, m), jnp.minimum(real, jnp.maximum(m // 2, 1))
        plug_in = f_of(0, used)
        difference = plug_in - jnp.where(m > 1, f_of(0, below) + f_of(used - below, below), 0) / 2
        offsets, filled = jnp.arange(1, 2 * count, dtype=jnp.int32) - count // m, jnp.maximum(real // m, 1)
        over_blocks = jnp.where(real < m, plug_in, at_blocks.mean(where=(offsets >= 0) & (offsets < filled)))
        terms = [over_blocks, plug_in, difference]
        if etas.real is not None:
            cut = real_cut(used, 1, 2)
            a, b = window(0, jnp.maximum(cut, 1)), window(cut, used - cut)
            terms.append(2 * f(merge(problem, a, b, 0.5)) - (f(a) + f(b)) / 2 - plug_in)
        return jnp.stack(terms)

    terms = jax.vmap(at_size, out_axes=1)(sizes)
    return terms.at[0, 1:].subtract(terms[0, :-1])


@trees.mixes_dtypes
def _inexact(values: jax.Array) -> jax.Array:
    """A count or a flag has a mean too."""
    return values.astype(jnp.result_type(values, 1.0))


def _every_other(first: int, blocks: jax.Array) -> jax.Array:
    return jax.lax.slice_in_dim(blocks, first, None, 2)
