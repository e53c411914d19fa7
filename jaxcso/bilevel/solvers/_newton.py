"""Newton's method, in units of the problem's own, until the correction is down to rounding."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxcso._backend.batching import LazyStack
from jaxcso._core import checks, trees
from jaxcso._core.hardware import full_precision
from jaxcso._core.protocol import Doubts
from jaxcso._tracing.traced import Traced
from jaxcso.bilevel._batches import Batches
from jaxcso.bilevel._inner_problem import InnerProblem, Solution, in_domain
from jaxcso.bilevel._landscape import Ladder, Landscape, Linearised, Units
from jaxcso.bilevel._problem import Y
from jaxcso.bilevel._vectors import Space, Vector, generic
from jaxcso.bilevel._warm_start import WarmStart
from jaxcso.bilevel.solvers._accelerated import Accelerated, Iterate
from jaxcso.bilevel.solvers._interface import InnerSolver

MOST_STEPS = 200
_MOST_TRIALS = 60  # of a line search
_FIRST_ROUNDS, _LATER_ROUNDS = 12, 2  # of equilibration
_ROUNDING_UNITS = 64  # of an imbalance that may be nothing but rounding
_NOISE_SAMPLES = 6
_LAST_ACCURACY = 1e-4  # of the correction that measures y, so that CG finds the softest directions too
_PATIENCE = 4  # steps at such an imbalance that fail to halve the correction
_PROXIMAL_STEPS = 16  # after a step that was cut short, times the number of those so far


@dataclasses.dataclass(frozen=True, eq=False)
class Newton(InnerSolver):
    r"""Solves the inner problem by Newton's method, as far as the dtype allows. It needs no setting and no scaling.

    .. math::

        y \leftarrow y - t H^{-1} g_y

    :math:`g_y` and :math:`H` are the gradient and the Hessian of the inner loss, and a line search finds :math:`t`.
    Up to 256 entries of y, :math:`H` is formed and factored. Above that nothing dense is formed: :math:`H` is
    equilibrated from its products, and inverted by conjugate gradients. With an ``inner_prox`` the step is taken in the
    directions in which y is free to move, and accelerated proximal steps find out which those are.

    It works on all the data, so ``sample_inner`` must be absent, constant, or from :func:`epochs`. It fails if it ends
    on a saddle or a kink, or further from the solution than 1e-3 of y's size in float32 or 1e-6 in float64.

    Attributes:
        steps: The most steps to take. By default 200.
        warm_start: Whether to start from the last step's solution, in place of ``inner_init(x)``.

    Example:
        >>> y = jaxcso.solve_inner(bilevel_problem, jaxcso.Newton(), jnp.ones(3), jax.random.key(0))
        >>> [round(value, 5) for value in y.tolist()]
        [1.0, 0.5, 0.25]
    """

    steps: int | None = None
    _: dataclasses.KW_ONLY
    warm_start: bool = True

    follows_inner_loss: ClassVar[bool] = True
    solves_as_stated: ClassVar[bool] = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "steps", checks.optional_count("steps", self.steps))

    @property
    def needs_all_data(self) -> bool:
        return True

    @property
    def batches(self) -> Batches:
        return Batches("inner", 1)

    def run(self, inner: InnerProblem, y0: Y, batches: LazyStack, warm: WarmStart | None = None) -> Solution:
        with full_precision():
            stated = InnerProblem(inner.losses, inner.x, differentiable=True).as_stated(batches)
            landscape = Landscape(stated, Space(y0))
            end = settle(landscape, landscape.space.vector(y0), self.steps or MOST_STEPS)
        doubts = first_cause(end.faults(landscape) | {"rounding": end.correction > default_accuracy(landscape)})
        failed = jnp.stack(list(doubts.values())).any()
        return Solution(trees.cast_like(landscape.space.tree(end.y), y0), end.residual, inner, failed, doubts=doubts)

    def approach(self, inner: InnerProblem, y0: Y, batches: LazyStack, warm: WarmStart | None = None) -> Solution:
        return Solution(y0, None, inner)

    def check_unrollable(self, method: str) -> None:
        raise TypeError(f"inner is a Newton, whose steps {method} cannot differentiate. Use aid, which needs none.")


def default_accuracy(landscape: Landscape) -> float:
    return 1e-3 if landscape.epsilon > 1e-10 else 1e-6


def first_cause(flags: Doubts) -> Doubts:
    """One fault brings others in its train, so only the first true flag stays true."""
    causes, found = {}, jnp.array(False)
    for name, flag in flags.items():
        causes[name], found = flag & ~found, found | flag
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
    curvature: jax.Array  # the most negative that was seen
    jumped: jax.Array  # whether a line search found the slope to jump across zero

    def faults(self, landscape: Landscape) -> Doubts:
        unsolved = ~self.at_rounding & (self.correction > default_accuracy(landscape))
        return {
            "not_finite": ~jnp.isfinite(self.correction),
            "kink": unsolved & self.jumped,
            "negative_curvature": self.curvature < -(landscape.product_error**0.5),
            "no_minimum": unsolved,
        }


class _Progress(NamedTuple):
    taken: jax.Array
    y: Vector
    step: Vector  # the last correction
    least: jax.Array  # of the corrections, once they are small or may be rounding
    stalls: jax.Array
    short_steps: jax.Array
    jumped: jax.Array
    falling: jax.Array  # the slope along a direction without curvature, if the last step took one; or infinity
    stage: jax.Array


_STEPPING, _MEASURING, _DONE = range(3)


def settle(landscape: Landscape, start: Vector, steps: int) -> Settled:
    """Takes at most so many steps. One more turn of the same loop measures where they ended."""
    epsilon = landscape.epsilon

    def iterate(loop: tuple[_Progress, Vector]) -> tuple[_Progress, Settled]:
        now, root = loop
        here = Linearised(landscape, now.y).measure_units(root, jnp.where(now.taken, _LATER_ROUNDS, _FIRST_ROUNDS))
        value, is_last = landscape.value(now.y), now.stage == _MEASURING
        imbalance = here.units.sharp_imbalance(landscape, now.y, here.gradient)
        step, seen, falling = _correction(here, value, imbalance, now)

        is_small = seen.correction <= epsilon**0.5
        is_near = is_small | seen.at_rounding
        stalls = now.stalls + (is_near & (seen.correction > now.least / 2)).astype(jnp.int32)
        has_ended = (seen.correction <= epsilon ** (2 / 3)) | (stalls >= jnp.where(is_small, 1, _PATIENCE))
        has_ended |= ~jnp.isfinite(seen.correction) | (now.taken + 1 >= steps)

        length, jumped = _search(
            here, step, value, imbalance, seen.size, jnp.where(is_last | is_small, 0, _MOST_TRIALS)
        )
        y, is_short = now.y + step * length, length < 1
        short_steps = now.short_steps + is_short.astype(jnp.int32)
        if here.units.ladder is None:
            has_ended |= is_short & ((y - now.y).norm() == 0)
            jumped |= now.jumped
        else:
            y = _glide(landscape, here.units.ladder, y, jnp.where(is_short, _PROXIMAL_STEPS * short_steps, 0))
        least = jnp.where(is_near, jnp.minimum(now.least, seen.correction), jnp.inf)
        stage = now.stage + (has_ended | is_last).astype(jnp.int32)
        return _Progress(now.taken + 1, y, step, least, stalls, short_steps, jumped, falling, stage), seen

    zero, ones = jnp.int32(0), start.map(jnp.ones_like)
    infinity = jnp.array(jnp.inf, landscape.space.dtype)
    first = _Progress(zero, start, ones, infinity, zero, zero, jnp.array(False), infinity, zero)
    traced = Traced(iterate, (first, ones))
    blank = trees.zeros(traced.shapes[1])
    blank = blank._replace(units=dataclasses.replace(blank.units, root=ones))
    return jax.lax.while_loop(
        lambda loop: loop[0].stage < _DONE, lambda loop: traced((loop[0], loop[1].units.root)), (first, blank)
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
    rounding, entry = _ROUNDING_UNITS * epsilon * size, size / landscape.space.size**0.5
    noise = _noise(
        here, imbalance, now.step, epsilon**0.75 * entry, jnp.where(now.stage == _MEASURING, _NOISE_SAMPLES, 0)
    )

    def invert(b: Vector) -> tuple[Vector, Any]:
        w, (_, obstacle) = here.invert(b, jnp.where(now.stage == _MEASURING, _LAST_ACCURACY, epsilon**0.25))
        # Where the loss is flat or concave and still falls, go far, and leave the rest to the line search.
        falls = obstacle.pull > jnp.minimum(rounding, now.falling / 2)
        length = jnp.where(falls, obstacle.pull / jnp.maximum(-obstacle.curvature, epsilon**0.5), 0)
        report = obstacle.curvature, jnp.where(falls, obstacle.pull, jnp.inf)
        return w + obstacle.direction / units.root_of_k * length, report

    step, (curvature, falling) = here.solve(-in_domain(value, imbalance + noise), invert)
    seen = Settled(
        y,
        y + step + here.P(generic(y) / root) * (epsilon * entry),  # so that all that follows is rounded anew
        units.z(y, here.gradient),
        units,
        correction=(step * root).norm() / (own + hidden / 32),
        size=size,
        residual=imbalance.norm(),
        at_rounding=((imbalance / root).norm() <= rounding) & jnp.isinf(falling),
        curvature=jnp.minimum(curvature, units.least_curvature),
        jumped=now.jumped,
    )
    return step, seen, falling


def _noise(here: Linearised, imbalance: Vector, last_step: Vector, distance: jax.Array, samples: jax.Array) -> Vector:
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
        y = here.y + here.P(generic(here.y, index // 2) / units.root) * jnp.where(is_ahead, distance, -distance)
        change = units.sharp_imbalance(landscape, y, jax.grad(landscape.value)(y)) - imbalance
        noise = (change + behind) / 2
        noise *= jnp.where(move(noise) @ move(imbalance) < 0, -1, 1)  # the two must not cancel
        new = noise, move(noise).norm()
        worst, harm = optax.tree.where(is_ahead & (new[1] >= harm), new, (worst, harm))
        return change, worst, harm

    zeros = here.y.map(jnp.zeros_like)
    return jax.lax.fori_loop(0, 2 * samples, add_side, (zeros, zeros, jnp.zeros_like(distance)))[1]


def _search(
    here: Linearised, step: Vector, value: jax.Array, imbalance: Vector, size: jax.Array, trials: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A length, up to 1, at which the slope along the step has halved, by bisection. And whether it jumps past that.

    A prox does not tell its penalty's value, and the loss's own is soon lost in rounding, so slopes lead.
    """
    landscape, direction = here.landscape, step / trees.nonzero(trees.largest(step))
    enough = jnp.abs(direction @ imbalance) / 2
    ceiling = jnp.inf if landscape.has_prox else value + _ROUNDING_UNITS * landscape.epsilon * size**2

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
