"""Compares the derivatives that JAX gives at the inner solution with finite differences."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from optax.tree import sub

from jaxcso._core import trees
from jaxcso.bilevel._jacobian import linearised
from jaxcso.bilevel._landscape import Landscape
from jaxcso.bilevel._vectors import Vector, generic
from jaxcso.bilevel.solvers._settled import Settled


def derivatives_lie(landscape: Landscape, end: Settled) -> jax.Array:
    """Whether g_y or the prox changes along one direction otherwise than its derivative says.

    Steps of many lengths are tried, since the right one is not known. It is a lie if none bears the derivative out,
    while at some length the two sides agree with each other. At a kink they do not.
    """
    here, root, ladder = linearised(landscape, end.y).use(end.units, end.z), end.units.root, end.units.ladder
    u, rows = generic(root, 5) / root, end.units.of_imbalance

    def moved_by(length: jax.Array) -> list[Vector]:
        gradient = jax.grad(landscape.value)(end.y + u * length) / rows
        if ladder is None:
            return [gradient]
        return [gradient, ladder.prox(landscape, landscape.inner.x, end.z + u * length) * root]

    claimed = [here.H(u) / rows] + ([] if ladder is None else [here.P(u) * root])
    nudged = ladder and ladder.prox(landscape, landscape.inner.x, end.z + u * landscape.tiny**0.5)
    dtype, epsilon = landscape.space.dtype, landscape.epsilon
    relative = jnp.asarray([epsilon ** (power / 8) for power in range(1, 6)], dtype)
    lengths = jnp.append(relative * end.size / landscape.space.size**0.5, relative[1::2])
    usual = lengths.size
    if not landscape.is_symmetric:  # a root's units can be far too coarse for an entry, which shorter steps then suit
        lengths = jnp.append(lengths, lengths[4] * relative[0] ** jnp.arange(1, 9, dtype=dtype))

    def beside_a_kink(gap: Any, length: Any, forward: Any, backward: Any, claim: Any, nudged: Any) -> jax.Array:
        """One side of a short step may miss the prox's kink. But a faint penalty's zeros lie between two close ones."""
        one_sided = jnp.minimum(jnp.abs(forward - claim), jnp.abs(backward - claim))
        gap = jnp.where(length <= lengths[2], jnp.minimum(gap, one_sided), gap)
        return jnp.where((nudged == 0) & (claim == 0), 0, gap)

    def compare(found: Any, length: jax.Array) -> tuple[Any, jax.Array]:
        """The lengths come as 0, then each one behind and ahead, so that the loss is compiled once."""
        (behind, centre, least), ahead = found, moved_by(length)
        forward, backward = (trees.divide(sub(*pair), length) for pair in ((ahead, centre), (centre, behind)))
        gaps = jax.tree.map(jnp.abs, sub(trees.scale(0.5, optax.tree.add(forward, backward)), claimed))
        if ladder is not None:
            gaps[1] = gaps[1].map(beside_a_kink, length, forward[1], backward[1], claimed[1], nudged)
        gaps = trees.largest(gaps) if landscape.is_symmetric else gaps
        least = jax.tree.map(lambda old, new: jnp.where((length > 0) & (new < old), new, old), least, gaps)
        return (ahead, optax.tree.where(length == 0, ahead, centre), least), trees.largest(sub(forward, backward))

    order = jnp.append(jnp.zeros(1, dtype), jnp.stack([-lengths, lengths], 1))
    unseen = optax.tree.full_like(lengths[0] if landscape.is_symmetric else claimed, jnp.inf)
    (*_, least), spreads = jax.lax.scan(compare, (*trees.zeros((claimed, claimed)), unseen), order)
    least_gap = trees.largest(jax.tree.map(lambda gap: jnp.where(jnp.isinf(gap), 0, gap), least))
    is_contradicted = least_gap > 2 * epsilon ** (1 / 3) * jnp.maximum(trees.largest(claimed), 1)
    return is_contradicted & (spreads[2::2][:usual] < least_gap / 8).any() & (not landscape.differences)
