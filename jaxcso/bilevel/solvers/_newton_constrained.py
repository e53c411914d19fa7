"""Newton's method under constraints: augmented Lagrangians find the active ones, and the KKT conditions finish."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax

from jaxcso._core import trees
from jaxcso._core.protocol import Doubts
from jaxcso.bilevel._constraints import Constrained
from jaxcso.bilevel._jacobian import Jacobian
from jaxcso.bilevel._landscape import Landscape
from jaxcso.bilevel._problem import X
from jaxcso.bilevel._vectors import Vector, generic
from jaxcso.bilevel.solvers._newton_root import settle_root
from jaxcso.bilevel.solvers._settled import Settled

_MOST_ROUNDS, _MOST_FAILURES = 40, 4
_FIRST_STIFFNESS, _MOST_STIFFNESS, _STIFFENING = 10.0, 1e13, 10.0  # of a penalty, against the loss's own curvature
_ENOUGH = 0.1  # the share of the violation that a round may leave without a stiffer penalty
_NEAR = 0.01  # a share of y's size. A constraint that is much further off starts with no multiplier
_FREE = 1e-3  # a generic flat direction changes a constraint by more, if at all
_WEAK_UNITS = 16  # of a multiplier or a slack that may be nothing but rounding

Settle: TypeAlias = Callable[[Landscape, Vector, int], Settled]


@dataclasses.dataclass(frozen=True)
class _Augmented(Landscape):
    """The plain problem plus a penalty on y."""

    penalty: Any = None

    def value(self, y: Vector) -> jax.Array:
        return super().value(y) + self.penalty(y)

    def derivatives(self, y: Vector, share: Any = 1.0) -> tuple[Vector, Callable[[Vector], tuple[X, Vector]]]:
        """Without the penalty's part in Jv, which no solver reads."""
        (gradient, of_loss), (more, of_penalty) = super().derivatives(y), jax.vjp(jax.grad(self.penalty), y)

        def products(v: Vector) -> tuple[X, Vector]:
            Jv, Hv = of_loss(v)
            return Jv, Hv + of_penalty(v)[0]

        return gradient + more, products


class _Scales(NamedTuple):
    """At one y. The units are the roots of curvatures, as in `Units`."""

    of_y: jax.Array
    of_constraints: jax.Array
    pull: jax.Array  # the size of the gradient
    multipliers: jax.Array  # those that fit the gradient best


class _Round(NamedTuple):
    taken: jax.Array
    y: Vector
    multipliers: jax.Array
    units: jax.Array  # of w
    stiffness: jax.Array
    violation: jax.Array  # as a share of y's size, after the last round that was solved
    distance: jax.Array  # the same, in the constraints' own units
    failures: jax.Array
    faults: Doubts  # of the last round


def settle_constrained(landscape: Constrained, start: Vector, steps: int, settle: Settle) -> Settled:
    """`settle` solves the problems in y alone."""
    space, plain = landscape.space, landscape.plain
    near = _approach(landscape, landscape.in_y(start), steps, settle)
    w, units = space.joined(space.plain.tree(near.y), near.multipliers), Vector([near.units])
    end, is_saddle = _with_weak_constraints_released(landscape, settle_root(landscape, w, steps, units))

    # Where there is no solution, y or the multipliers can grow until the residual is lost in their rounding.
    has_left = ((end.y - w) * units).norm() > 16 * (w * units).norm() + landscape.epsilon**0.5
    is_lost = (~(near.violation <= landscape.epsilon**0.5) | has_left) & (end.units.least_curvature == 0)
    is_unsolved = end.faults["no_root"] | end.faults["not_finite"] | is_lost
    is_unmet = jnp.isfinite(near.violation) & (near.violation > landscape.epsilon**0.5)
    faults = {name: flag & is_unsolved & ~is_unmet for name, flag in near.faults.items()}
    faults["not_finite"] = end.faults["not_finite"] & ~is_unmet
    faults |= {"infeasible": is_unsolved & is_unmet, "dependent_constraints": end.faults["singular_jacobian"]}
    if plain.is_symmetric:
        return end._replace(faults=faults | {"negative_curvature": is_saddle & ~is_unsolved, "no_minimum": is_unsolved})
    return end._replace(faults=faults | {"no_root": is_unsolved})


def _approach(landscape: Constrained, start: Vector, steps: int, settle: Settle) -> _Round:
    """The method of multipliers. It needs no feasible start, and dependent constraints do it no harm."""
    space, plain = landscape.space, landscape.plain
    is_inequality = space.is_inequality[space.entries :]

    def one_round(now: _Round) -> _Round:
        scales = _scales(landscape, now.y)
        multipliers = jnp.where(now.taken == 0, scales.multipliers, now.multipliers)
        unit = scales.of_constraints

        def pressures(y: Vector) -> tuple[jax.Array, jax.Array]:
            """The next multipliers, and their change, in scaled units."""
            change = now.stiffness * landscape.constraints(landscape.inner.x, space.plain.tree(y)) / unit
            change = jnp.where(is_inequality & (change < -multipliers * unit), -multipliers * unit, change)
            return multipliers * unit + change, change

        def penalty(y: Vector) -> jax.Array:
            new, change = pressures(y)
            return change @ (new + multipliers * unit) / (2 * now.stiffness)

        end = settle(_Augmented(**vars(plain), penalty=penalty), now.y, steps)
        new, change = pressures(end.y)
        has_failed = end.faults["not_finite"] | end.faults["no_minimum" if plain.is_symmetric else "no_root"]
        y = space.vector(space.plain.tree(end.y)).parts[0][: space.entries]
        size = trees.norm(y * scales.of_y) + scales.pull + landscape.tiny
        found = end.y, new / unit, trees.norm(change) / now.stiffness / size, change * unit / now.stiffness
        kept = now.y, multipliers, now.violation, now.distance
        y, multipliers, violation, distance = optax.tree.where(has_failed, kept, found)
        is_slow = has_failed | (trees.norm(distance / unit) > _ENOUGH * trees.norm(now.distance / unit))
        stiffness = now.stiffness * jnp.where(is_slow, _STIFFENING, 1) * jnp.where(has_failed, _STIFFENING, 1)
        units, failures = jnp.concatenate([scales.of_y, unit]), now.failures + has_failed.astype(jnp.int32)
        return _Round(now.taken + 1, y, multipliers, units, stiffness, violation, distance, failures, end.faults)

    def unfinished(now: _Round) -> jax.Array:
        has_room = (now.taken < _MOST_ROUNDS) & (now.failures < _MOST_FAILURES) & (now.stiffness < _MOST_STIFFNESS)
        return has_room & (now.violation > landscape.epsilon**0.5)

    zero, one, none = jnp.int32(0), jnp.ones((), space.dtype), jnp.zeros(space.size - space.entries, space.dtype)
    names = ("kink", "negative_curvature", "no_minimum") if plain.is_symmetric else ("singular_jacobian", "no_root")
    faults = dict.fromkeys(("not_finite", *names), jnp.array(False))
    units = jnp.ones(space.size, space.dtype)
    first = _Round(zero, start, none, units, one * _FIRST_STIFFNESS, one * jnp.inf, none + 1e30, zero, faults)
    return jax.lax.while_loop(unfinished, one_round, first)


def _scales(landscape: Constrained, point: Vector) -> _Scales:
    """An entry without curvature, as in a linear programme, takes its unit from the constraints and its slope."""
    space, n = landscape.space, landscape.space.entries
    here = Jacobian(landscape, landscape.in_w(point))
    matrix, (gradient, values), y = here.dense(), jnp.split(here.gradient.parts[0], [n]), here.y.parts[0][:n]
    A, curvature, values = -matrix[n:, :n], jnp.abs(jnp.diag(matrix)[:n]), -values
    is_curved, is_inequality = curvature > space.smallest, space.is_inequality[n:]

    def balance(_: jax.Array, unit: jax.Array) -> jax.Array:
        rows = trees.nonzero(jnp.max(jnp.abs(A) / unit, 1, initial=0))
        return jnp.where(is_curved, unit, unit * trees.nonzero(jnp.sum(jnp.abs(A) / unit / rows[:, None], 0)))

    unit = jax.lax.fori_loop(0, 8, balance, jnp.where(is_curved, jnp.sqrt(curvature), 1))
    slopes = jax.vmap(trees.norm)(A / unit)
    distances = jnp.where((slopes > 0) & (values != 0) & jnp.isfinite(values), jnp.abs(values) / slopes, jnp.nan)
    reach = trees.norm(y * unit) + jnp.nan_to_num(jnp.nanmedian(jnp.append(distances, jnp.nan)))
    # Where the gradient pulls y far beyond the constraints, it is they that set the scale.
    factor = jnp.sqrt(trees.norm(gradient / unit) / jnp.where(reach > 0, reach, jnp.inf))
    factor = jnp.where(is_curved.any(), jnp.maximum(factor, 1), trees.nonzero(factor))
    unit, slopes = unit * factor, slopes / factor
    size = trees.nonzero(trees.norm((y * unit, gradient / unit)))
    of_constraints = trees.nonzero(jnp.where((slopes > 0) | jnp.isinf(values), slopes, jnp.abs(values) / size))

    # Least squares, in which a slack inequality is charged for its multiplier. That needs no guess of the active set.
    A, slack = A / unit / of_constraints[:, None], jnp.where(is_inequality, jnp.minimum(values, 0), 0) / of_constraints
    charges = jnp.minimum(jnp.abs(slack) / (_NEAR * size / n**0.5), 1e6) ** 2 + landscape.epsilon**0.5
    fit = jnp.linalg.solve(A @ A.T + jnp.diag(charges), -A @ (gradient / unit))
    multipliers = jnp.where(is_inequality & (fit < 0), 0, fit) / of_constraints
    return _Scales(unit, of_constraints, trees.norm(gradient / unit), multipliers)


def _with_weak_constraints_released(landscape: Constrained, end: Settled) -> tuple[Settled, jax.Array]:
    """The solution, linearised with those constraints taken as inactive. And whether it is a saddle."""
    space, n = landscape.space, landscape.space.entries
    z, root = end.z.parts[0], end.units.root.parts[0]
    blur = (_WEAK_UNITS * landscape.epsilon + 2 * end.correction) * end.size
    is_weak = space.is_inequality & (jnp.abs(z) * root <= blur)
    released = Vector([jnp.where(is_weak, -jnp.abs(z), z)])
    here = Jacobian(landscape, end.y)
    H = here.dense()
    here.use(end.units, released)
    inverse = here.factored(H).units.inverse
    assert inverse is not None
    # How far a released constraint's value answers to its own multiplier.
    is_redundant = jnp.abs(jnp.sum(H / root[:, None] / root * inverse.T, 1)) < landscape.epsilon**0.5
    # One that a flat direction can move away from does not bind, since y is then one solution among many.
    u = generic(end.y) / end.units.root
    flat = u - here.invert(here.push(u), 0)[0]
    is_weak &= jnp.abs(H @ flat.parts[0]) / root < _FREE
    # The inverse's block for y is that of the Hessian on the directions that the constraints leave free.
    block = jax.vmap(lambda row: (here.P(Vector([row / root])).parts[0] * root)[:n])(inverse[:n])
    values, vectors = jnp.linalg.eigh(block)
    direction = vectors[:, 0] / root[:n]
    curvature = direction @ H[:n, :n] @ direction  # one over the eigenvalue, unless that is only rounding
    is_saddle = (curvature < -(landscape.epsilon**0.5)) & (curvature * values[0] > 0.5)
    masks = Vector([is_weak]), Vector([is_weak & is_redundant])
    return end._replace(z=released, units=here.units, is_weak=masks[0], is_redundant=masks[1]), is_saddle
