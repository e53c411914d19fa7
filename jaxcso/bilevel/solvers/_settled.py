"""Where Newton's method ends, for a minimum or a root, and how much of that is rounding."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxcso._core.protocol import Doubts
from jaxcso.bilevel._landscape import Linearised, Units
from jaxcso.bilevel._vectors import Vector, generic

MOST_STEPS = 200
MOST_TRIALS = 60  # of a line search
FIRST_ROUNDS, LATER_ROUNDS = 12, 2  # of equilibration
ROUNDING_UNITS = 64  # of an imbalance that may be nothing but rounding
NOISE_SAMPLES = 6
RETRIES = 2  # of a solve with a prox that has stalled before a kink
STEPPING, MEASURING, DONE = range(3)

_CAUSES = (
    *("not_finite", "infeasible", "derivatives", "kink", "inner_solution", "negative_curvature", "no_minimum"),
    *("no_root", "singular_jacobian", "not_positive_definite", "outer_not_finite", "dependent_constraints", "singular"),
    *("weakly_active", "linear_capped", "finite_difference", "rounding"),
)


def default_accuracy(epsilon: float) -> float:
    return 1e-3 if epsilon > 1e-10 else 1e-6


def first_cause(flags: Doubts) -> Doubts:
    """One fault brings others in its train, so only the first true flag stays true."""
    causes, found = {}, jnp.array(False)
    for name in sorted(flags, key=_CAUSES.index):
        causes[name], found = flags[name] & ~found, found | flags[name]
    return causes


class Settled(NamedTuple):
    """The last point of Newton's method, and what was measured there. Sizes are in `units`."""

    y: Vector
    corrected: Vector  # y plus its Newton correction
    z: Vector  # the argument of the prox
    units: Units
    correction: jax.Array  # as a share of y's size
    size: jax.Array  # of y, or of the terms that cancel in F if those are larger
    residual: jax.Array  # the plain norm of F
    at_rounding: jax.Array  # whether F may be nothing but rounding
    faults: Doubts
    is_weak: Vector | None = None  # for constraints: which are active with a multiplier of zero
    is_redundant: Vector | None = None  # and which of those the others imply


def noise_in(here: Linearised, imbalance: Vector, last_step: Vector, distance: jax.Array, samples: jax.Array) -> Vector:
    """A sample of the rounding in F, from a second difference. Of several, the one that would move y most.

    Without a matrix, that is judged along the last step, which points where the problem is softest.
    """
    landscape, units = here.landscape, here.units

    def move(imbalance: Vector) -> Vector:
        if units.inverse is None:
            return Vector([(last_step @ imbalance)[None]])
        return Vector([units.inverse @ (imbalance / units.root_of_k).parts[0]])

    def add_side(index: jax.Array, found: tuple[Vector, Vector, jax.Array]) -> tuple[Vector, Vector, jax.Array]:
        (behind, worst, harm), is_ahead = found, index % 2 == 1
        u = generic(here.y, index // 2)
        y = here.y + here.P(u / units.root) * jnp.where(is_ahead, distance, -distance)
        change = jax.grad(landscape.value)(y) - here.gradient
        noise = (change + behind) / 2
        if units.ladder is not None:  # over that distance a kink of the prox would pass for noise
            rounded_anew = here.y + here.P(u * here.y) * (4 * landscape.epsilon)
            noise = units.sharp_imbalance(landscape, rounded_anew, here.gradient + noise) - imbalance
        noise *= jnp.where(move(noise) @ move(imbalance) < 0, -1, 1)  # the two must not cancel
        new = noise, move(noise).norm()
        worst, harm = optax.tree.where(is_ahead & (new[1] >= harm), new, (worst, harm))
        return change, worst, harm

    zeros = here.y.map(jnp.zeros_like)
    return jax.lax.fori_loop(0, 2 * samples, add_side, (zeros, zeros, jnp.zeros_like(distance)))[1]
