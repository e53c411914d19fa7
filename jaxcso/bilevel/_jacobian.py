"""The linear systems of a root. F_y is not symmetric, so it is inverted as it stands: by LU, or by GMRES."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxcso._backend import batching
from jaxcso._backend.batching import LazyStack
from jaxcso._core import trees
from jaxcso.bilevel._gmres import gmres
from jaxcso.bilevel._landscape import MOST_CG_STEPS, Ladder, Landscape, Linearised, Units
from jaxcso.bilevel._linear import Obstacle
from jaxcso.bilevel._vectors import Vector, generic

_FLAT_UNITS = 16  # a gain of fewer units in the last place is none
# In each round of equilibration, a size within this factor of 1 is left alone. Where more rows than columns share
# their entries, no scaling gives them all the size 1, and without the wider factors the units would drift for ever.
_BALANCED = (2, 2, 2, 2, 2, 2, 4, 4, 8, 16)
_SAMPLES = 6


def linearised(landscape: Landscape, y: Vector, share: Any = 1) -> Linearised:
    return (Linearised if landscape.is_symmetric else Jacobian)(landscape, y, share)


class Jacobian(Linearised):
    """H is the Jacobian of the user's F. Scaling divides its rows by `rows`, and its columns by `root`."""

    def H(self, v: Vector) -> Vector:
        # The transpose of the pullback, since a `custom_vjp` allows no forward mode.
        return jax.vjp(lambda u: self._products(u)[1], v.map(jnp.zeros_like))[1](v)[0]

    def matrix(self, v: Vector, transposed: bool = False) -> Vector:
        return self.pull(v)[1] if transposed else self.push(v)

    def solve(self, b: Vector, invert: Callable[[Vector], Any], *, transposed: bool = False) -> tuple[Vector, Any]:
        return invert(b)

    def invert(
        self,
        b: Vector,
        accuracy: Any,
        *,
        transposed: bool = False,
        start: Vector | None = None,
        steps: Any = MOST_CG_STEPS,
        tolerance: Any = None,
        precondition: Any = None,
    ) -> tuple[Vector, tuple[jax.Array, Obstacle]]:
        """Solves F_y v = b, or F_y' v = b. The obstacle's pull is the part of b that a singular matrix leaves."""
        (of_v, of_b), inverse = self.units.of_system(transposed), self.units.inverse

        def unscaled(w: Vector) -> Vector:
            return w / of_v if precondition is None or inverse is not None else precondition(w * of_b)

        def operator(w: Vector) -> Vector:
            return self.matrix(unscaled(w), transposed) / of_b

        left = (b if start is None else b - self.matrix(start, transposed)) / of_b
        if inverse is None:
            # A residual bounds the error only through the condition number, so it is taken to the accuracy's square.
            goal = jnp.maximum(accuracy**2, 0 if tolerance is None else tolerance) * (b / of_b).norm()
            w, is_short, is_flat, *_ = gmres(
                operator, left, steps, goal=goal, flat=_FLAT_UNITS * self.landscape.epsilon
            )
        else:
            w = Vector([left.parts[0] @ inverse if transposed else inverse @ left.parts[0]])
            is_short = is_flat = self.units.least_curvature == 0
        pull = jnp.where(is_flat, (left - operator(w)).norm(), 0)
        v = unscaled(w) if start is None else start + unscaled(w)
        return v, (is_short & ~is_flat, Obstacle(None, jnp.zeros_like(pull), pull))

    def dense(self) -> jax.Array:
        """H, for a small y."""
        space = self.landscape.space
        basis = LazyStack.given(jnp.eye(space.size, dtype=space.dtype), space.size)
        return batching.collect(lambda row: self._products(Vector([row]))[1].parts[0], basis)

    def equilibrated(self, rows: Vector, root: Vector, rounds: jax.Array | None) -> "Jacobian":
        """Takes units in which H's rows and columns have like sizes, from the given ones, in the last rounds."""
        landscape, space = self.landscape, self.landscape.space
        H = self.dense() if space.is_small else None

        def rescaled(unit: Vector, sizes: Vector, balanced: jax.Array) -> Vector:
            def one(old: jax.Array, size: jax.Array) -> jax.Array:
                is_off = (size > balanced) | (size < 1 / balanced)
                return jnp.where(is_off & (old * size > space.smallest) & jnp.isfinite(old * size), old * size, old)

            return unit.map(one, sizes)

        def equilibrate(number: jax.Array, units: tuple[Vector, Vector]) -> tuple[Vector, Vector]:
            """The rows come first, so that F's own scales have no effect."""
            (rows, root), balanced = units, jnp.array(_BALANCED, space.dtype)[number]
            if H is None:
                rows = rescaled(rows, row_sizes(lambda u: self.H(u / root) / rows, root), balanced)
                return rows, rescaled(root, row_sizes(lambda u: self._products(u / rows)[1] / root, root), balanced)
            rows = rescaled(rows, Vector([jnp.abs(H) @ (1 / root.parts[0])]) / rows, balanced)
            return rows, rescaled(root, Vector([(1 / rows.parts[0]) @ jnp.abs(H)]) / root, balanced)

        if rounds is not None:
            first = jnp.maximum(len(_BALANCED) - rounds, 0)
            rows, root = jax.lax.fori_loop(first, len(_BALANCED), equilibrate, (rows, root))
        ladder = Ladder.fitted(landscape, rows * root) if landscape.has_prox else None
        units = Units(root, rows, ladder, None, jnp.zeros((), space.dtype), rows)
        self.use(units, units.z(self.y, self.gradient))
        return self if H is None else self.factored(H)

    def factored(self, H: jax.Array) -> "Jacobian":
        """Gives the units the inverse of the scaled F_y. Their least curvature is 0 if that is singular, or else 1."""

        def with_prox(unit: jax.Array, column: jax.Array) -> jax.Array:
            v = Vector([unit])
            return ((v - self.P(v)) / self._a + self.P(Vector([column]))).parts[0]

        if self.landscape.has_prox:
            H = jax.vmap(with_prox, 1, 1)(jnp.eye(len(H), dtype=H.dtype), H)
        scaled = H / self.units.of_imbalance.parts[0][:, None] / self.units.root.parts[0]
        inverse, is_regular = _inverse(scaled, _FLAT_UNITS * self.landscape.epsilon)
        self.units = dataclasses.replace(self.units, inverse=inverse, least_curvature=is_regular.astype(H.dtype))
        return self


def row_sizes(operator: Callable[[Vector], Vector], like: Vector) -> Vector:
    """About the norm of each row of a matrix. The samples are far from zero, so a diagonal is measured closely."""

    def add(seed: jax.Array, total: Vector) -> Vector:
        return total + abs(operator(generic(like, seed).map(lambda u: u / 2 + jnp.where(u < 0, -0.75, 0.75))))

    return jax.lax.fori_loop(0, _SAMPLES, add, like.map(jnp.zeros_like)) / _SAMPLES


def _inverse(matrix: jax.Array, flat: float) -> tuple[jax.Array, jax.Array]:
    """By LU, or the pseudo-inverse of a singular matrix; and whether it is regular.

    That is judged by the spectral radius of the error in their product, which no scaling of rows or columns changes.
    """
    inverse, identity = jnp.linalg.inv(matrix), jnp.eye(len(matrix), dtype=matrix.dtype)

    def radius(left: jax.Array, right: jax.Array) -> jax.Array:
        error = _FLAT_UNITS * jnp.abs(left @ right - identity)

        def power_step(_: jax.Array, found: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            grown = error @ found[0] + flat * (jnp.abs(left) @ (jnp.abs(right) @ found[0]))
            return grown / grown.max(), grown.max()

        return jax.lax.fori_loop(0, 8, power_step, (identity.sum(0), identity[0, 0]))[1]

    is_regular = (jax.vmap(radius)(jnp.stack([inverse, matrix]), jnp.stack([matrix, inverse])) < 1).all()

    def pseudo_inverse(_: Any) -> tuple[jax.Array, jax.Array]:
        return jnp.linalg.pinv(matrix, rtol=flat), jnp.array(False)

    # Under `vmap` a branch would always be taken.
    is_wanted = ~is_regular & trees.all_finite(matrix)
    return jax.lax.while_loop(lambda loop: loop[1], pseudo_inverse, (inverse, is_wanted))[0], is_regular
