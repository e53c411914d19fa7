"""Newton's method for a minimum, in units of the problem's own, until the correction is down to rounding."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxcso._core import trees
from jaxcso._tracing.traced import Traced
from jaxcso.bilevel._inner_problem import in_domain
from jaxcso.bilevel._landscape import Ladder, Landscape, Linearised
from jaxcso.bilevel._vectors import Vector, generic
from jaxcso.bilevel.solvers._accelerated import Accelerated, Iterate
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

_LAST_ACCURACY = 1e-4  # of the correction that measures y, so that CG finds the softest directions too
_PATIENCE = 4  # steps at an imbalance near rounding that fail to halve the correction
_PROXIMAL_STEPS = 16  # after a step that was cut short, times the number of those so far


class _Progress(NamedTuple):
    taken: jax.Array
    y: Vector
    step: Vector  # the last correction
    least: jax.Array  # of the corrections, once they are small or may be rounding
    stalls: jax.Array
    short_steps: jax.Array
    jumped: jax.Array  # whether a line search found the slope to jump across zero
    falling: jax.Array  # the slope along a direction without curvature, if the last step took one; or infinity
    stage: jax.Array
    retries: jax.Array  # after a measurement that was not good enough


def settle_minimum(landscape: Landscape, start: Vector, steps: int) -> Settled:
    """Takes at most so many steps. One more turn of the same loop measures where they ended."""
    epsilon = landscape.epsilon

    def iterate(loop: tuple[_Progress, Vector]) -> tuple[_Progress, Settled]:
        now, root = loop
        here = Linearised(landscape, now.y).measure_units(root, jnp.where(now.taken, LATER_ROUNDS, FIRST_ROUNDS))
        value, is_last = landscape.value(now.y), now.stage == MEASURING
        imbalance = here.units.sharp_imbalance(landscape, now.y, here.gradient)
        step, seen, falling = _correction(here, value, imbalance, now)

        is_small = seen.correction <= epsilon**0.5
        is_near = is_small | seen.at_rounding
        stalls = now.stalls + (is_near & (seen.correction > now.least / 2)).astype(jnp.int32)
        has_ended = (seen.correction <= epsilon ** (2 / 3)) | (stalls >= jnp.where(is_small, 1, _PATIENCE))
        has_ended |= ~jnp.isfinite(seen.correction) | (now.taken + 1 >= steps)

        trials = jnp.where(is_last | (is_small & (now.retries == 0)), 0, MOST_TRIALS)
        length, jumped = _search(here, step, value, imbalance, seen.size, trials)
        y, is_short = now.y + step * length, length < 1
        short_steps = now.short_steps + is_short.astype(jnp.int32)
        if here.units.ladder is None:
            has_ended |= is_short & ((y - now.y).norm() == 0)
            jumped |= now.jumped
        else:
            y = _glide(landscape, here.units.ladder, y, jnp.where(is_short, _PROXIMAL_STEPS * short_steps, 0))
        least = jnp.where(is_near, jnp.minimum(now.least, seen.correction), jnp.inf)
        stage, retries = now.stage + (has_ended | is_last).astype(jnp.int32), now.retries
        if here.units.ladder is not None:  # the steps may have stalled before a kink, or the last one crossed it
            again = is_last & ~(is_small & seen.at_rounding) & (retries < RETRIES) & (now.taken < steps)
            stage, stalls, retries = optax.tree.where(again, (zero, zero, retries + 1), (stage, stalls, retries))
        return _Progress(now.taken + 1, y, step, least, stalls, short_steps, jumped, falling, stage, retries), seen

    zero, ones = jnp.int32(0), start.map(jnp.ones_like)
    infinity = jnp.array(jnp.inf, landscape.space.dtype)
    first = _Progress(zero, start, ones, infinity, zero, zero, jnp.array(False), infinity, zero, zero)
    traced = Traced(iterate, (first, ones))
    blank = trees.zeros(traced.shapes[1])
    blank = blank._replace(units=dataclasses.replace(blank.units, root=ones))
    return jax.lax.while_loop(
        lambda loop: loop[0].stage < DONE, lambda loop: traced((loop[0], loop[1].units.root)), (first, blank)
    )[1]


def _correction(
    here: Linearised, value: jax.Array, imbalance: Vector, now: _Progress
) -> tuple[Vector, Settled, jax.Array]:
    """The last correction also answers to the rounding of F, which can hide an imbalance."""
    landscape, y, units = here.landscape, here.y, here.units
    epsilon, root = landscape.epsilon, units.root
    # At y = 0 the loss's value tells how large the terms are that cancel in its gradient.
    own, hidden = (y * root).norm() + landscape.tiny, jnp.sqrt(jnp.abs(value)) + (here.gradient / root).norm()
    size = own + hidden
    rounding, entry = ROUNDING_UNITS * epsilon * size, size / landscape.space.size**0.5
    noise = noise_in(
        here, imbalance, now.step, epsilon**0.75 * entry, jnp.where(now.stage == MEASURING, NOISE_SAMPLES, 0)
    )

    def invert(b: Vector) -> tuple[Vector, Any]:
        w, (_, obstacle) = here.invert(b, jnp.where(now.stage == MEASURING, _LAST_ACCURACY, epsilon**0.25))
        # Where the loss is flat or concave and still falls, go far, and leave the rest to the line search.
        falls = obstacle.pull > jnp.minimum(rounding, now.falling / 2)
        length = jnp.where(falls, obstacle.pull / jnp.maximum(-obstacle.curvature, epsilon**0.5), 0)
        report = obstacle.curvature, jnp.where(falls, obstacle.pull, jnp.inf)
        return w + obstacle.direction / units.root_of_k * length, report

    step, (curvature, falling) = here.solve(-in_domain(value, imbalance + noise), invert)
    correction = (step * root).norm() / (own + hidden / 32)
    at_rounding = ((imbalance / root).norm() <= rounding) & jnp.isinf(falling)
    unsolved = ~at_rounding & (correction > default_accuracy(landscape.epsilon))
    faults = {
        "not_finite": ~jnp.isfinite(correction),
        "kink": unsolved & now.jumped,
        "negative_curvature": jnp.minimum(curvature, units.least_curvature) < -(landscape.product_error**0.5),
        "no_minimum": unsolved,
    }
    seen = Settled(
        y,
        y + step + here.P(generic(y) / root) * (epsilon * entry),  # so that all that follows is rounded anew
        units.z(y, here.gradient),
        units,
        correction=correction,
        size=size,
        residual=imbalance.norm(),
        at_rounding=at_rounding,
        faults=faults,
    )
    return step, seen, falling


def _search(
    here: Linearised, step: Vector, value: jax.Array, imbalance: Vector, size: jax.Array, trials: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A length, up to 1, at which the slope along the step has halved, by bisection. And whether it jumps past that.

    A prox does not tell its penalty's value, and the loss's own is soon lost in rounding, so slopes lead.
    """
    landscape, direction = here.landscape, step / trees.nonzero(trees.largest(step))
    enough = jnp.abs(direction @ imbalance) / 2
    ceiling = jnp.inf if landscape.has_prox else value + ROUNDING_UNITS * landscape.epsilon * size**2

    def attempt(loop: tuple[Any, ...]) -> tuple[Any, ...]:
        count, low, high, _ = loop
        length = jnp.where(count == 0, high, jnp.where((low == 0) & (count > 8), high / 16, (low + high) / 2))
        y = here.y + step * length
        new_value, gradient = jax.value_and_grad(landscape.value)(y)
        slope = direction @ here.units.imbalance(landscape, landscape.inner.x, y, in_domain(new_value, gradient))
        fits = (new_value <= ceiling) & (slope <= enough)
        found = fits & ((count == 0) | (slope >= -enough))
        return count + 1, jnp.where(fits, length, low), jnp.where(fits, high, length), found

    first = (jnp.int32(0), jnp.zeros_like(value), jnp.ones_like(value), trials == 0)
    _, length, _, found = jax.lax.while_loop(lambda loop: (loop[0] < trials) & ~loop[3], attempt, first)
    return jnp.where(trials == 0, 1, length), ~found


def _glide(landscape: Landscape, ladder: Ladder, y: Vector, steps: jax.Array) -> Vector:
    """Accelerated proximal steps, in the units in which every step of the ladder is 1."""
    unit = ladder.steps.map(jnp.sqrt)

    def descend(z: Vector, gradient: Vector, a: jax.Array) -> Vector:
        return ladder.prox(landscape, landscape.inner.x, (z - gradient * a) * unit, a) / unit

    method = Accelerated(lambda z: landscape.value(z * unit), descend, lambda z, gradient, a: gradient)
    first = Iterate.starting_at(y / unit, 1)
    return jax.lax.fori_loop(0, steps, lambda _, iterate: method.step(iterate), first).y * unit
