"""Newton's method for a root or a variational inequality. With no loss to lower, the residual leads."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxcso._core import trees
from jaxcso._tracing.traced import Traced
from jaxcso.bilevel._jacobian import Jacobian, row_sizes
from jaxcso.bilevel._landscape import MOST_CG_STEPS, Landscape, Units
from jaxcso.bilevel._vectors import Vector, generic
from jaxcso.bilevel.solvers._settled import (
    DONE,
    FIRST_ROUNDS,
    LATER_ROUNDS,
    MEASURING,
    MOST_TRIALS,
    NOISE_SAMPLES,
    RETRIES,
    ROUNDING_UNITS,
    Settled,
    default_accuracy,
    noise_in,
)

_PATIENCE = 6  # steps near rounding that make no progress
_STUCK = 1 / 64  # a step that is cut shorter calls for extragradient steps
_GLIDING_STEPS = 16  # so many of them, times the number of such calls so far
_MOST_GLIDES = 32
_WANDERING_STEPS = 16  # after so many with a prox, the search is stricter, and glides now and then
_BISECTED = 2**-16  # of a length
_CREEPING = 12  # steps in a row that shrink by a steady ratio, as they do only towards a multiple root
_ROUGH, _ROUGH_STEPS = 0.01, 512  # the accuracy and the most steps of GMRES, far from the root
_SPREAD = 1024  # of the units of y
_FAR = 1024  # a multiple of a correction that stands clear of its rounding


class _Progress(NamedTuple):
    taken: jax.Array
    y: Vector
    step: Vector  # the last correction
    least: jax.Array  # of the corrections and of the gaps, once the first are small
    stalls: jax.Array
    glides: jax.Array
    creeping: jax.Array
    stage: jax.Array
    retries: jax.Array  # after a measurement that was not good enough


class _Residual(NamedTuple):
    """F, by two measures. The scaled one can hide an equation that is weakly tied to the others; the other cannot."""

    imbalance: Vector
    left: Vector  # of it by a whole step, if F were linear
    rows: Vector
    terms: Vector  # the size of those of each equation

    def sizes(self, imbalance: Vector) -> jax.Array:
        return jnp.stack([(imbalance / self.rows).norm(), (imbalance / self.terms).norm()])


def settle_root(landscape: Landscape, start: Vector, steps: int, units: Vector | None = None) -> Settled:
    """Takes at most so many steps. One more turn of the same loop measures where they ended.

    `units`, of y and of F alike, take the place of equilibration. They must suit every entry.
    """
    epsilon = landscape.epsilon

    def iterate(loop: tuple[_Progress, Vector, Vector]) -> tuple[_Progress, Settled]:
        now, rows, root = loop
        rounds = None if units else jnp.where(now.taken, LATER_ROUNDS, FIRST_ROUNDS)
        if not landscape.space.is_small:
            is_spread = root.max() > _SPREAD * root.min()
            root, rounds = optax.tree.where(is_spread, (_from_sizes(now.y, root), FIRST_ROUNDS), (root, rounds))
        here = Jacobian(landscape, now.y).equilibrated(rows, root, rounds)
        step, seen, residual = _correction(here, now, by_equation=units is None)
        gap, root = trees.largest(residual.imbalance / residual.terms), here.units.root

        errors = jnp.stack([seen.correction, gap])
        is_small, is_near = errors.max() <= epsilon**0.5, (seen.correction <= epsilon**0.5) | seen.at_rounding
        stalls = now.stalls + (is_near & (errors >= now.least * 0.9).all()).astype(jnp.int32)
        has_ended = (errors.max() <= epsilon ** (2 / 3)) | (stalls >= jnp.where(is_small, 1, _PATIENCE))
        has_ended |= ~jnp.isfinite(seen.correction) | (now.taken + 1 >= steps) | (now.glides >= _MOST_GLIDES)

        is_idle = (now.stage == MEASURING) | (is_small & (now.retries == 0)) | ~jnp.isfinite(seen.correction)
        is_late = landscape.has_prox & (now.taken >= _WANDERING_STEPS)
        length = _search(here, step, residual, ~is_near, ~is_late, jnp.where(is_idle, 0, MOST_TRIALS))
        is_stuck = (length < jnp.where(is_late & (now.taken % 8 == 0), 1, _STUCK)) & ~has_ended & ~seen.at_rounding
        glides = now.glides + is_stuck.astype(jnp.int32)
        y = _glide(landscape, here.units, now.y + step * length, glides, is_stuck)

        ratio = (step * root).norm() / trees.nonzero((now.step * root).norm())
        is_creeping = (ratio > 0.4) & (ratio < 0.95) & (length == 1)
        has_ended |= (ratio > 0.4) & (trees.largest(residual.imbalance) < landscape.tiny)  # before F underflows
        is_noise = (ratio == 0) | (is_near & (ratio > 0.1))
        creeping = jnp.where(is_creeping, now.creeping + 1, jnp.where(is_noise, now.creeping, 0))
        least = jnp.where(is_near, jnp.minimum(now.least, errors), jnp.inf)
        stage, retries = now.stage + (has_ended | (now.stage == MEASURING)).astype(jnp.int32), now.retries
        if landscape.has_prox:  # small steps are not searched, and may have hopped to and fro
            again = (stage == DONE) & (errors.max() > epsilon ** (2 / 3)) & (retries < RETRIES) & (now.taken < steps)
            stage, stalls, retries = optax.tree.where(again, (zero, zero, retries + 1), (stage, stalls, retries))
        return _Progress(now.taken + 1, y, step, least, stalls, glides, creeping, stage, retries), seen

    zero, ones = jnp.int32(0), start.map(jnp.ones_like)
    first = _Progress(zero, start, ones, jnp.full(2, jnp.inf, landscape.space.dtype), *[zero] * 5)
    traced = Traced(iterate, (first, ones, ones))
    blank = trees.zeros(traced.shapes[1])
    blank = blank._replace(units=dataclasses.replace(blank.units, rows=units or ones, root=units or ones))
    return jax.lax.while_loop(
        lambda loop: loop[0].stage < DONE,
        lambda loop: traced((loop[0], loop[1].units.rows, loop[1].units.root)),
        (first, blank),
    )[1]


def _from_sizes(y: Vector, root: Vector) -> Vector:
    """Along a chain of equations, equilibration cannot recover units that are far apart. The sizes of y can."""
    sizes = abs(y * root) / trees.nonzero(trees.largest(y * root))
    root /= sizes.map(lambda size: jnp.where(size > trees.epsilon(size) ** 2, size, 1))
    return root / (root.max() ** 0.5 * root.min() ** 0.5)


def _imbalance(landscape: Landscape, units: Units, y: Vector) -> Vector:
    return units.imbalance(landscape, landscape.inner.x, y, jax.grad(landscape.value)(y))


def _correction(here: Jacobian, now: _Progress, by_equation: bool) -> tuple[Vector, Settled, _Residual]:
    """The last correction also answers to the rounding of F, which can hide an imbalance."""
    landscape, y, units = here.landscape, here.y, here.units
    epsilon, root, rows, is_last = landscape.epsilon, units.root, units.of_imbalance, now.stage == MEASURING
    imbalance = units.sharp_imbalance(landscape, y, here.gradient)
    own, hidden = (y * root).norm() + landscape.tiny, (imbalance / rows).norm()
    entry = (own + hidden) / landscape.space.size**0.5
    noise = noise_in(here, imbalance, now.step, epsilon**0.75 * entry, jnp.where(is_last, NOISE_SAMPLES, 0))
    is_near = jnp.isfinite(now.least[0])
    accuracy, steps = jnp.where(is_near, epsilon**0.25, _ROUGH), jnp.where(is_near, MOST_CG_STEPS, _ROUGH_STEPS)
    step, (is_capped, _) = here.invert(-(imbalance + noise), accuracy, steps=steps)
    left = imbalance + here.push(step)

    # Near y = 0 nothing tells how large the terms are that cancel in F. A correction is taken for their rounding if
    # it is that of numbers near 1, and F is linear far beyond it.
    beyond = _imbalance(landscape, units, y + step * _FAR) + imbalance * (_FAR - 1)
    is_linear = (beyond / rows).norm() < _FAR / 4 * hidden
    is_zero = is_linear & (trees.largest((y, step)) < epsilon**0.5) & (trees.largest(step) < ROUNDING_UNITS * epsilon)
    is_zero &= (now.taken > 1) & ((step * root).norm() > (now.step * root).norm() / 8)
    own = jnp.where(is_zero, root.norm(), own)

    size, floor = own + hidden, rows * (own + hidden) / landscape.space.size**0.5
    terms = row_sizes(lambda u: here.push(u * (abs(y) + abs(step))), y) + abs(imbalance) if by_equation else floor
    residual = _Residual(imbalance, left, rows, terms + floor * epsilon)
    is_off = (
        abs(imbalance) - terms * default_accuracy(landscape.epsilon) - floor * (ROUNDING_UNITS * epsilon)
    ).max() > 0
    correction = (step * root).norm() / size
    at_rounding = (hidden <= ROUNDING_UNITS * epsilon * size) & ~is_off
    is_multiple = (now.creeping >= _CREEPING) & ~is_capped
    faults = {
        "not_finite": ~jnp.isfinite(correction),
        "singular_jacobian": is_multiple,
        "no_root": (is_off | (~at_rounding & (correction > default_accuracy(landscape.epsilon)))) & ~is_multiple,
    }
    corrected = y + step + here.P(generic(y) / root) * (epsilon * entry)  # so that all that follows is rounded anew
    z = units.z(y, here.gradient)
    return step, Settled(y, corrected, z, units, correction, size, imbalance.norm(), at_rounding, faults), residual


def _search(
    here: Jacobian, step: Vector, residual: _Residual, is_far: jax.Array, may_wander: jax.Array, trials: jax.Array
) -> jax.Array:
    """A length, up to 1, at which the residual has fallen, or 0.

    With an inverse at hand, the next correction must be shorter instead. That is Deuflhard's test, which a saturating F
    cannot fool, but which `may_wander` in a circle. With a prox, a step that is cut goes on by bisection until the
    residual turns round, so that it ends in a narrow flat part and does not hop over it.
    """
    units, before = here.units, residual.sizes(residual.imbalance)
    promised = jnp.maximum(before - residual.sizes(residual.left), before / 16)

    def attempt(loop: tuple[Any, ...]) -> tuple[Any, ...]:
        count, low, high = loop
        length = jnp.where(low > 0, (low + high) / 2, high / jnp.where(count > 8, 16, 2))
        imbalance = _imbalance(here.landscape, units, here.y + step * length)
        falls = residual.sizes(imbalance) < before - length / 2 * promised
        fits = (is_far & falls[0]) | falls[1]
        if units.inverse is not None:
            again = trees.norm(units.inverse @ (imbalance / residual.rows).parts[0])
            is_shorter = again < (1 - length / 2) * (step * units.root).norm()
            fits = jnp.where(is_far & may_wander & (units.least_curvature > 0), is_shorter, fits)
        if units.ladder is not None:
            fits &= (count == 0) | ((imbalance / residual.rows) @ (residual.imbalance / residual.rows) > 0)
        return count + 1, jnp.where(fits, length, low), jnp.where(fits, high, length)

    def goes_on(loop: tuple[Any, ...]) -> jax.Array:
        count, low, high = loop
        is_rough = (units.ladder is not None) & (low < 1) & (high - low > _BISECTED * low)
        return (count < trials) & ((low == 0) | is_rough)

    two = jnp.full((), 2, before.dtype)
    return jax.lax.while_loop(goes_on, attempt, (jnp.int32(0), jnp.where(trials == 0, two / 2, 0), two))[1]


def _glide(landscape: Landscape, units: Units, start: Vector, number: jax.Array, is_wanted: jax.Array) -> Vector:
    """Extragradient steps, which solve any monotone problem, with a length that adapts.

    A plain root may have been written with either sign. So the calls take turns, and must lower the residual.
    """
    rows, root, ladder = units.of_imbalance, units.root, units.ladder
    if ladder is not None:  # its steps are safe only in their own metric
        rows = root = ladder.steps**-0.5
    sign = jnp.where((number % 2 == 1) | (ladder is not None), 1, -1)

    def half_step(turn: jax.Array, loop: tuple[Any, ...]) -> tuple[Any, ...]:
        """Odd turns step from y again, by F at the point ahead, if F changed little on the way there."""
        y, at_y, point, length, best = loop
        F, is_ahead = jax.grad(landscape.value)(point), turn % 2 == 1
        if ladder is None:
            moved = y - F / rows / root * (sign * length)
            size = (F / rows).norm()
            best = optax.tree.where(size < best[0], (size, point), best)
        else:
            moved = ladder.prox(landscape, landscape.inner.x, y - F * ladder.steps * length, length)
        strain = length * ((F - at_y) / rows).norm() / trees.nonzero(((point - y) * root).norm())
        is_safe = strain < 0.8
        y = optax.tree.where(is_ahead & is_safe, moved, y)
        length *= jnp.where(is_ahead, jnp.where(is_safe, jnp.where(strain < 0.4, 1.5, 1), 0.25), 1)
        return y, F, optax.tree.where(is_ahead, y, moved), length, best

    one = jnp.ones((), landscape.space.dtype)
    turns = jnp.where(is_wanted, 2 * _GLIDING_STEPS * number, 0)
    y, *_, best = jax.lax.fori_loop(0, turns, half_step, (start, start, start, one / 2, (one * jnp.inf, start)))
    return best[1] if ladder is None else optax.tree.where(trees.all_finite(y), y, start)
