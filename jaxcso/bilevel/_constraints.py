"""The KKT conditions of a constrained inner problem, as a variational inequality in w = (y, multipliers).

Its map is (g_y + c_y' multipliers, -c), and its prox keeps the multipliers of the inequalities from being negative.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxcso._core import trees
from jaxcso._core.partition import Tree
from jaxcso.bilevel._inner_problem import InnerProblem
from jaxcso.bilevel._landscape import Landscape
from jaxcso.bilevel._problem import X, Y, is_constrained
from jaxcso.bilevel._vectors import Space, Vector

MOST_ENTRIES = 4096  # of y and the constraints together, since their matrix is formed


class SpaceWithMultipliers(Space):
    """A vector is w. Its tree is y alone, and the vector of a tree has multipliers of zero."""

    def __init__(self, y: Y, constraints: dict[str, Tree]) -> None:
        super().__init__(y, MOST_ENTRIES)
        self.plain, self.entries, self._constraints = Space(y), self.size, constraints
        counts = [
            sum(leaf.size for leaf in jax.tree.leaves(constraints.get(kind))) for kind in ("equality", "inequality")
        ]
        self.size += sum(counts)
        if self.size > MOST_ENTRIES:
            raise ValueError(
                f"y has {self.entries:,} entries and {sum(counts):,} constraints, and the matrix of both is formed, "
                f"for at most {MOST_ENTRIES:,} together. State bounds and simple sets by their projection, as "
                "inner_prox, or solve the dual problem."
            )
        self.is_inequality = np.repeat([False, False, True], [self.entries, *counts])

    def vector(self, tree: Y) -> Vector:
        return self.joined(tree, jnp.zeros(self.size - self.entries, self.dtype))

    def tree(self, vector: Vector) -> Y:
        return super().tree(Vector([vector.parts[0][: self.entries]]))

    def joined(self, y: Y, multipliers: jax.Array) -> Vector:
        return Vector([jnp.concatenate([super().vector(y).parts[0], multipliers])])

    def multipliers(self, vector: Vector) -> jax.Array:
        return vector.parts[0][self.entries :]

    def reported(self, vector: Vector) -> dict[str, Tree]:
        """The multipliers, as trees like the constraints."""
        like = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, self.dtype), self._constraints)
        signed = Vector([jnp.where(self.is_inequality, jnp.maximum(vector.parts[0], 0), vector.parts[0])])
        return {f"{kind}_multipliers": tree for kind, tree in trees.ravel(like)[1](self.multipliers(signed)).items()}


@dataclasses.dataclass(frozen=True)
class Constrained(Landscape):
    space: SpaceWithMultipliers

    @property
    def has_prox(self) -> bool:
        return True

    @property
    def is_symmetric(self) -> bool:
        return False

    @property
    def plain(self) -> Landscape:
        """The problem in y, without its constraints."""
        return Landscape(self.inner, self.space.plain, False, self.damping, self.anchor and self.in_y(self.anchor))

    def in_y(self, w: Vector) -> Vector:
        return self.space.plain.vector(self.space.tree(w))

    def in_w(self, y: Vector) -> Vector:
        return self.space.vector(self.space.plain.tree(y))

    def constraints(self, x: X, y: Y) -> jax.Array:
        leaves = jax.tree.leaves(self.inner.losses.constraints(x, y))
        return jnp.concatenate(
            [jnp.zeros(0, self.space.dtype), *(jnp.ravel(c).astype(self.space.dtype) for c in leaves)]
        )

    def value(self, y: Vector) -> jax.Array:
        """Its gradient is the map, which is NaN outside the loss's domain."""
        value, gradient = jax.value_and_grad(self.plain.value)(self.in_y(y))
        gradient = self.in_w(gradient) + self._terms(self.inner.x, y)
        return trees.with_gradient(value * 0, y, gradient + jnp.where(jnp.isfinite(value), 0, jnp.nan))

    def derivatives(self, y: Vector, share: Any = 1.0) -> tuple[Vector, Callable[[Vector], tuple[X, Vector]]]:
        gradient, of_loss = self.plain.derivatives(self.in_y(y))
        terms, of_constraints = jax.vjp(self._terms, self.inner.x, y)

        def products(v: Vector) -> tuple[X, Vector]:
            (Jv, Hv), (in_x, in_w) = of_loss(self.in_y(v)), of_constraints(v)
            return optax.tree.add(Jv, trees.widen(in_x)), self.in_w(Hv) + in_w

        return self.in_w(gradient) + terms, products

    def prox(self, x: X, z: Vector, step: jax.Array) -> Vector:
        z = self.space.joined(self.space.plain.tree(self.plain.prox(x, self.in_y(z), step)), self.space.multipliers(z))
        return z.map(lambda entries: jnp.where(self.space.is_inequality & (entries <= 0), 0, entries))

    def _terms(self, x: X, w: Vector) -> Vector:
        """What the constraints add to the map."""
        values, pullback = jax.vjp(lambda y: self.constraints(x, y), self.space.tree(w))
        return self.space.joined(pullback(self.space.multipliers(w))[0], -values)


def space_of(inner: InnerProblem, y: Y) -> Space:
    if not is_constrained(inner.losses.problem):
        return Space(y)
    return SpaceWithMultipliers(y, jax.eval_shape(inner.losses.constraints, inner.x, trees.widen(y)))


def landscape_of(
    inner: InnerProblem,
    space: Space,
    differences: bool = False,
    damping: chex.Numeric = 0.0,
    anchor: Vector | None = None,
) -> Landscape:
    if isinstance(space, SpaceWithMultipliers):
        return Constrained(inner, space, differences, damping, anchor)
    return Landscape(inner, space, differences, damping, anchor)
