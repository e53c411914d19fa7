"""The ladder's gradients for a point with `inner_count`, which uses the lesser of m and its count at every level."""

import functools

import jax
import jax.numpy as jnp

from jaxcso._backend import batching
from jaxcso._core import trees
from jaxcso._core.partition import Skeleton, Tree
from jaxcso.cso._inner_draws import InnerDraws, real_cut
from jaxcso.cso._padded_pooling import pool_included
from jaxcso.cso._pooling import merge
from jaxcso.cso._problem import CSOProblem, outer_value
from jaxcso.diagnostics._repeats import flatten


def padded_gradients(problem: CSOProblem, x: Tree, skeleton: Skeleton, xi: Tree, etas: InnerDraws) -> jax.Array:
    """For each level: MLMC's difference, BSGD's estimate, the difference again, and what the jackknife adds to BSGD.

    The last two differ here, since MLMC's halves must match the level below, and the jackknife's must be disjoint.
    """
    assert etas.real is not None
    real, levels = jnp.maximum(etas.real, 1), len(etas).bit_length()
    places = jnp.arange(len(etas), dtype=jnp.int32)
    draws = batching.map_items(etas.stack.take, jnp.minimum(places, real - 1), len(etas))

    def terms(floats: Tree) -> jax.Array:
        x = skeleton.fill(floats)
        values = batching.map_items(functools.partial(problem.inner, x, xi), draws, len(etas))

        def mean(start: jax.Array | int, stop: jax.Array) -> Tree:
            return pool_included(problem, values, (places >= start) & (places < stop))

        def f(pooled: Tree) -> jax.Array:
            return trees.widen(outer_value(problem, x, xi, pooled)[0])

        def at_size(m: jax.Array) -> jax.Array:
            used, below = jnp.minimum(real, m), jnp.minimum(real, jnp.maximum(m // 2, 1))
            plug_in = f(mean(0, used))
            difference = plug_in - jnp.where(m > 1, f(mean(0, below)) + f(mean(used - below, used)), 0) / 2
            cut = real_cut(used, 1, 2)
            a, b = mean(0, jnp.maximum(cut, 1)), mean(cut, used)
            jackknife = 2 * f(merge(problem, a, b, 0.5)) - (f(a) + f(b)) / 2
            return jnp.stack([difference, plug_in, difference, jackknife - plug_in])

        return jax.vmap(at_size, out_axes=1)(2 ** jnp.arange(levels, dtype=jnp.int32)).ravel()

    values, pullback = jax.vjp(terms, x)
    gradients = jax.vmap(lambda row: flatten(pullback(row)[0]))(jnp.eye(values.size, dtype=values.dtype))
    return jnp.where(etas.real >= 1, gradients, jnp.nan).reshape(4, levels, -1)
