"""The inner problem as stated, on all its data, and its linear systems in units that make every curvature about 1.

y solves F(x, y) = 0. F is g_y, or with a prox the gradient mapping (y - prox(y - a g_y, a))/a, for any steps a > 0.
With P the prox's Jacobian, F_y = (I - P)/a + PH. That is not symmetric, but its systems reduce to ones in

    K = P(I - P)/a + PHP,

which is. Without a prox, K = H. For an `inner_root` H is not symmetric either, and `_jacobian` solves the systems.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax

from jaxcso._backend import batching
from jaxcso._backend.batching import LazyStack
from jaxcso._core import trees
from jaxcso.bilevel._inner_problem import InnerProblem
from jaxcso.bilevel._linear import Obstacle, conjugate_gradient
from jaxcso.bilevel._problem import X
from jaxcso.bilevel._products import differenced_derivatives, exact_derivatives
from jaxcso.bilevel._vectors import Space, Vector, equilibrated, generic, rescaled, typical_size

MOST_CG_STEPS = 20_000
_RUNGS = 8
FLAT_UNITS = 4  # a curvature of fewer units in the last place is none


@dataclasses.dataclass(frozen=True)
class Landscape:
    """The inner loss at one x, plus damping/2 |y - anchor|². `inner` has no sampler."""

    inner: InnerProblem
    space: Space
    differences: bool = False
    damping: chex.Numeric = 0.0
    anchor: Vector | None = None

    @property
    def has_prox(self) -> bool:
        return self.inner.losses.problem.inner_prox is not None

    @property
    def is_symmetric(self) -> bool:
        """Whether the gradient is that of a loss."""
        return self.inner.losses.problem.inner_root is None

    @property
    def epsilon(self) -> float:
        return max(self.space.epsilon, trees.epsilon(trees.widen(self.inner.x)))

    @property
    def product_error(self) -> float:
        return self.epsilon ** (2 / 3) if self.differences else self.epsilon

    @property
    def tiny(self) -> float:
        """A size below which digits are lost to underflow."""
        return self.space.smallest / self.epsilon

    def value(self, y: Vector) -> jax.Array:
        value = self.inner.objective(None)(self.space.tree(y)).astype(self.space.dtype)
        return value if self.anchor is None else value + self.damping / 2 * ((y - self.anchor) @ (y - self.anchor))

    def derivatives(self, y: Vector, share: Any = 1.0) -> tuple[Vector, Callable[[Vector], tuple[X, Vector]]]:
        """g_y, and v -> (Jv, Hv). A finite difference takes this share of its usual step."""
        space = self.space
        take = functools.partial(differenced_derivatives, share=share) if self.differences else exact_derivatives
        at = take(self.inner, space.tree(y), None)

        def products(v: Vector) -> tuple[X, Vector]:
            Jv, Hv = at.products(space.tree(v))
            return Jv, space.vector(Hv) + v * self.damping

        gradient = space.vector(at.grad_y)
        return gradient if self.anchor is None else gradient + (y - self.anchor) * self.damping, products

    def prox(self, x: X, z: Vector, step: jax.Array) -> Vector:
        return self.space.vector(self.inner.losses.prox(x, self.space.tree(z), step.astype(self.space.narrowest)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ladder:
    """A step for each entry, from a prox that takes one step for all: each entry reads its result off its own rung.

    One step would not do for raw data, since a stiff entry's is lost in the rounding of a soft one.
    """

    rungs: jax.Array  # powers of 4, so that scaling by them or their roots is exact
    rung_of: Vector

    @classmethod
    def fitted(cls, landscape: Landscape, curvature: Vector) -> "Ladder":
        """Steps near 1/curvature. Entries that the prox ties together, as in a group, share their middle rung."""
        wanted = curvature.map(jnp.log2) * -0.5
        low, numbers = wanted.min(), jnp.arange(_RUNGS, dtype=landscape.space.dtype)
        spacing = jnp.maximum((wanted.max() - low) / (_RUNGS - 1), 1)
        own = ((wanted - low) / spacing).map(jnp.round)
        rungs = jnp.ldexp(jnp.ones_like(numbers), 2 * jnp.round(low + spacing * numbers).astype(jnp.int32))

        def with_rung_far_out(number: jax.Array) -> Vector:
            z = own.map(lambda rung, near: jnp.where(rung == number, 1e12, 1e-9 * near), generic(own))
            return landscape.prox(landscape.inner.x, z, rungs[0])

        def middle(own: jax.Array, results: jax.Array) -> jax.Array:
            number = numbers.reshape(-1, *[1] * own.ndim)
            tied = jnp.where(results[1:] != results[:1], number, own[None])
            return jnp.floor((tied.min(0) + tied.max(0)) / 2)

        return cls(rungs, own.map(middle, jax.vmap(with_rung_far_out)(jnp.append(-1, numbers))))

    @property
    def steps(self) -> Vector:
        return self.rung_of.map(lambda rung: self.rungs[rung.astype(jnp.int32)])

    def prox(self, landscape: Landscape, x: X, z: Vector, factor: Any = 1.0) -> Vector:
        def own_rung(rung: jax.Array, results: jax.Array) -> jax.Array:
            numbers = jnp.arange(_RUNGS, dtype=rung.dtype).reshape(-1, *[1] * rung.ndim)
            return jnp.where(numbers == rung[None], results, 0).sum(0)

        return self.rung_of.map(own_rung, jax.vmap(lambda step: landscape.prox(x, z, step))(factor * self.rungs))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Units:
    """The scales of the problem near a point. They speed the solves up and weigh errors, and change no answer."""

    root: Vector  # of each entry's curvature, so that y * root and F / root have like entries
    root_of_k: Vector  # the same for K
    ladder: Ladder | None
    inverse: jax.Array | None  # for a small y: near that of the scaled K, and positive definite
    least_curvature: jax.Array  # of that matrix, as a share of the largest. 0 if it is not formed
    rows: Vector | None = None  # where H is not symmetric, F has units of its own

    @property
    def of_imbalance(self) -> Vector:
        return self.root if self.rows is None else self.rows

    def of_system(self, transposed: bool) -> tuple[Vector, Vector]:
        """What to multiply v by, and what to divide b by, where F_y v = b or F_y' v = b."""
        return (self.of_imbalance, self.root) if transposed else (self.root, self.of_imbalance)

    def z(self, y: Vector, gradient: Vector) -> Vector:
        """The prox's argument."""
        return y if self.ladder is None else y - self.ladder.steps * gradient

    def imbalance(self, landscape: Landscape, x: X, y: Vector, gradient: Vector) -> Vector:
        """F."""
        if self.ladder is None:
            return gradient
        return (y - self.ladder.prox(landscape, x, self.z(y, gradient))) / self.ladder.steps

    def sharp_imbalance(self, landscape: Landscape, y: Vector, gradient: Vector) -> Vector:
        """F, with the digits that adding a step to y rounds away. A longer step keeps them, where it agrees."""
        if (ladder := self.ladder) is None:
            return gradient
        a = ladder.steps

        def with_steps_times(factor: jax.Array) -> Vector:
            return (y - ladder.prox(landscape, landscape.inner.x, y - a * gradient * factor, factor)) / a / factor

        def choose(both: jax.Array, rounding: jax.Array) -> jax.Array:
            return jnp.where(jnp.abs(both[1] - both[0]) <= rounding, both[1], both[0])

        both = jax.vmap(with_steps_times)(jnp.array([1, 1024], landscape.space.dtype))
        return both.map(choose, (abs(y) / a + abs(gradient)) * (2 * landscape.epsilon))


class Linearised:
    """F's Jacobians at one point. They serve once `use` or `measure_units` has given them units."""

    def __init__(self, landscape: Landscape, y: Vector, share: Any = 1) -> None:
        self.landscape, self.y = landscape, y
        self.gradient, self._products = landscape.derivatives(y, share)

    def use(self, units: Units, z: Vector) -> "Linearised":
        """z is where the prox is differentiated: y - a g_y, here or at a point that rounding cannot tell from this."""
        self.units = units
        if units.ladder is not None:
            self._take_prox(units.ladder, z)
        return self

    def products(self, v: Vector) -> tuple[X, Vector]:
        """Jv and H'v."""
        return self._products(v)

    def H(self, v: Vector) -> Vector:
        return self._products(v)[1]

    def P(self, v: Vector) -> Vector:
        return self._prox_pullback(v)[1] if self.landscape.has_prox else v

    def K(self, v: Vector, H: Callable[[Vector], Vector] | None = None) -> Vector:
        H, Pv = H or self.H, self.P(v)
        return self.P((v - Pv) / self._a + H(Pv)) if self.landscape.has_prox else H(v)

    def push(self, v: Vector) -> Vector:
        """F_y v."""
        return (v - self.P(v)) / self._a + self.P(self.H(v)) if self.landscape.has_prox else self.H(v)

    def pull(self, v: Vector) -> tuple[X, Vector]:
        """F_x' v and F_y' v."""
        if not self.landscape.has_prox:
            return self._products(v)
        through_prox, Pv = self._prox_pullback(v / self._a)
        Jv, Hv = self._products(Pv * self._a)
        return optax.tree.sub(Jv, trees.widen(through_prox)), v / self._a - Pv + Hv

    def solve(self, b: Vector, invert: Callable[[Vector], Any], *, transposed: bool = False) -> tuple[Vector, Any]:
        """The v with F_y v = b, or F_y' v = b, given the means to solve a system in K. And the report of those."""
        if not self.landscape.has_prox:
            return invert(b)
        w, report = invert(self.P(b if transposed else b - self.H(self._a * b)))
        w = self.P(w)
        return w + self._a * (b - self.H(w) if transposed else b), report

    def matrix(self, v: Vector, transposed: bool = False) -> Vector:
        """The product with what `invert` inverts. The ridge keeps K regular where a prox holds y."""
        return self.K(v) + (v - self.P(v)) * self.units.root * self.units.root * (8 * self.landscape.epsilon)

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
        """Solves Kw = b by CG, in scaled units. Reports whether the steps ran out, and any direction that barred it."""
        root, inverse = self.units.root_of_k, self.units.inverse

        def scaled_precondition(r: Vector) -> Vector:
            return precondition(r * root) * root if inverse is None else Vector([inverse @ r.parts[0]])

        solved = conjugate_gradient(
            lambda v: self.K(v / root) / root,
            b / root,
            steps,
            start and start * root,
            goal=0.0 if tolerance is None else tolerance * (b / root).norm(),
            precondition=None if inverse is None and precondition is None else scaled_precondition,
            accuracy=accuracy,
            flat=FLAT_UNITS * self.landscape.product_error,
        )
        assert solved.obstacle is not None
        return solved.v / root, (solved.short_of_goal & ~solved.indefinite, solved.obstacle)

    def _take_prox(self, ladder: Ladder, z: Vector) -> None:
        self._a = ladder.steps
        self._prox_pullback = jax.vjp(functools.partial(ladder.prox, self.landscape), self.landscape.inner.x, z)[1]

    def measure_units(self, root: Vector, rounds: jax.Array) -> "Linearised":
        """Without a matrix, they take so many rounds of equilibration from `root`."""
        landscape, space = self.landscape, self.landscape.space

        if space.is_small:
            basis = jnp.eye(space.size, dtype=space.dtype)
            H = batching.collect(lambda row: self.H(Vector([row])).parts[0], LazyStack.given(basis, space.size))
            root = rescaled(root, Vector([jnp.abs(jnp.diag(H))]) / root / root)
        else:
            root = equilibrated(self.H, root, rounds)
        root_of_k, ladder = root, None
        if landscape.has_prox:
            ladder = Ladder.fitted(landscape, root * root)
            self._take_prox(ladder, self.y - ladder.steps * self.gradient)
            root_of_k = root * typical_size(self.P, root).map(jnp.clip, landscape.epsilon ** (1 / 3), 1) ** 0.5
        self.units = Units(root, root_of_k, ladder, None, jnp.zeros((), space.dtype))
        if not space.is_small:
            return self

        def column(row: jax.Array) -> jax.Array:
            return (self.K(Vector([row]) / root_of_k, lambda v: Vector([v.parts[0] @ H])) / root_of_k).parts[0]

        values, vectors = jnp.linalg.eigh(jax.vmap(column)(basis))
        largest = jnp.maximum(jnp.abs(values).max(), 1)
        # CG is left to find out whether a direction within the matrix's rounding is flat.
        gains = 1 / jnp.where(jnp.abs(values) > FLAT_UNITS * landscape.product_error * largest, jnp.abs(values), 1)
        self.units = Units(root, root_of_k, ladder, vectors * gains[None] @ vectors.T, values[0] / largest)
        return self
