"""A step of an optimizer with a line search, in as few estimates as it can take: each one is an inner solve.

optax's search calls a function of x that can return nothing but a value, so the estimator's state and info at the
point that it accepts would be lost. But it nearly always accepts its first trial. So that point is found beforehand
and estimated outside the search, and this one estimate serves the search and the next step.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxcso._core import trees
from jaxcso._core.optimizers import LINE_SEARCHES, contains, map_nodes, nodes, take_step
from jaxcso._core.partition import Tree
from jaxcso._core.protocol import Doubts, Estimate, Estimator, Info, merge_extras

# In units of the last place of the value.
_ROUNDING = 8  # a smaller change is no evidence of progress
_DRIFT = 64  # a larger change, between two estimates at one point, shows that a warm start is still converging

# A search that has stalled is stuck if its gradient still points to a gain of these shares.
_OF_THE_VALUE, _OF_THE_GAIN, _OF_X = 1e-4, 1e-3, 1e-3

_LEAST_FIRST_STEP = 0.01
_MEMORIES = (optax.ScaleByLBFGSState, optax.TraceState, optax.ScaleByAdamState, *LINE_SEARCHES)
_STALLS_TO_SETTLE = 2
_MOST_STALLS = 16  # whatever the drift


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Search:
    """The latest estimate, and how the search has fared. Its field names are in the checkpoint format."""

    point: Tree
    gradient: Tree
    info: Info
    outdated: jax.Array  # whether to estimate again even at this point
    stalls: jax.Array  # since the last progress
    settled: jax.Array
    first_value: jax.Array  # NaN before the first step
    unit: jax.Array  # what the optimizer's values and gradients are divided by; 0 before the first step
    stuck: jax.Array  # whether it has settled short of a minimum
    obstacles: Doubts | None  # of the trials that have failed since the last progress

    @classmethod
    def start(cls, x: Tree, info_shapes: Info) -> "Search":
        # A stall clears the optimizer's memory, and the first step has none to clear.
        info, no = trees.zeros(info_shapes), jnp.array(False)
        unknown, unit = jnp.full_like(info.value, jnp.nan), jnp.zeros_like(info.value)
        return cls(x, trees.zeros(x), info, ~no, jnp.int32(1), no, unknown, unit, no, info.doubts)


def check_can_search(estimator: Estimator, optimizer_state: Any, *, has_data: bool) -> None:
    if has_data:
        raise ValueError(
            "optimizer has a line search, which needs the same objective at every step, and data changes it. "
            "Pass an optimizer such as optax.adam, or close over one fixed batch and leave data out."
        )
    if not estimator.deterministic:
        raise ValueError(
            f"optimizer has a line search, which needs a deterministic objective, and {estimator!r} does not give one. "
            "Use it on jaxcso.saa(...), or with aid or itd on a problem without samplers; or pass an optimizer such "
            "as optax.adam. An Estimator of your own can declare deterministic=True."
        )


def search_step(
    estimate: Callable[[Tree, Any], Estimate],
    optimizer: optax.GradientTransformation,
    x: Tree,
    state: Any,
    optimizer_state: Any,
    search: Search,
    *,
    stateful: bool,
) -> tuple[Estimate, Tree, Any, Search]:
    """The estimate at the old x with the estimator's new state; and the new x, optimizer state and search."""
    estimate = jax.jit(estimate)  # traced and lowered once for its four uses
    ulp = max(trees.epsilon(x), trees.epsilon(search.info.value))

    elsewhere = ~_coincide(search.point, x)
    again = search.outdated | elsewhere
    gradient, state, info = _if(again, lambda: estimate(x, state), (search.gradient, state, search.info))
    sound = trees.all_finite((gradient, info.value))
    value, rounding = info.value, _ROUNDING * ulp * jnp.abs(info.value)
    drifted = elsewhere | (jnp.abs(value - search.info.value) > _DRIFT * ulp * jnp.abs(value))
    settled = (search.stalls >= jnp.where(drifted, _MOST_STALLS, _STALLS_TO_SETTLE)) | (search.settled & ~again)

    # L-BFGS begins with a step as long as the gradient, and finds no way out of one that is lost in rounding.
    is_lbfgs = contains(optimizer_state, (optax.ScaleByLBFGSState,))
    first_unit = jnp.minimum(trees.norm(gradient) / _LEAST_FIRST_STEP, 1).astype(value.dtype) if is_lbfgs else 1
    unit = trees.nonzero(jnp.where(search.unit > 0, search.unit, first_unit))

    def step_with(value_and_gradient: Callable[[Tree], tuple[jax.Array, Tree]]) -> tuple[Tree, Any]:
        def value_fn(point: Tree) -> jax.Array:
            point = trees.cast_like(point, x)  # optax may have promoted it
            there, slope = trees.divide(value_and_gradient(lax.stop_gradient(point)), unit)
            return trees.with_gradient(jnp.where(trees.all_finite(slope), there, jnp.nan), point, slope)

        here, slope = trees.divide((value, gradient), unit)
        return take_step(optimizer, slope, optimizer_state, x, value=here, grad=slope, value_fn=value_fn)

    # Any search accepts a point that is infinitely low and flat.
    trial, state_if_accepted = step_with(lambda point: (jnp.full_like(value, -jnp.inf), trees.zeros(point)))
    # Without a memory the step has no scale, so a tiny one may have to grow.
    scaled = search.stalls == 0
    trying = sound & ~settled & trees.all_finite(trial) & (trees.largest(gradient) > 0)
    tried = trying & ~_coincide(trial, x)
    # A search that has just settled makes no trial, and spends that estimate on a look further down the gradient.
    first_value = jnp.where(jnp.isnan(search.first_value), value, search.first_value)
    ahead, is_near = _further_down(x, gradient, value, first_value - value, _DRIFT * ulp)
    looked = settled & ~search.settled & sound & is_near
    point = optax.tree.where(looked, ahead, trial)
    trial_gradient, trial_state, trial_info = _if(
        tried | looked, lambda: estimate(point, state), (gradient, state, info)
    )
    direction = trees.divide(gradient, trees.nonzero(trees.norm(gradient)))
    slope_left = trees.dot(trial_gradient, direction) / trees.nonzero(trees.norm(gradient))
    stuck = settled & (search.stuck | (looked & (slope_left > 0.5) & (slope_left < 2)))

    def recall_or_estimate(point: Tree) -> tuple[jax.Array, Tree]:
        def anew() -> tuple[jax.Array, Tree]:
            slope, _, there = estimate(point, state)
            return there.value, slope

        return _if(~_coincide(point, trial), anew, (trial_info.value, trial_gradient))

    # Once the values cannot tell the trial from x, a search would spend all its steps on noise.
    promised = jnp.abs(trees.dot(gradient, optax.tree.sub(trial, x)))
    searching = trying & ~(scaled & (~tried | (promised <= rounding)))
    unsearched = map_nodes(
        functools.partial(_found, *trees.divide((trial_info.value, trial_gradient), unit)),
        LINE_SEARCHES,
        state_if_accepted,
    )
    moved, new_optimizer_state = _if(searching, lambda: step_with(recall_or_estimate), (trial, unsearched))
    found = nodes(new_optimizer_state, LINE_SEARCHES)[-1]
    found_value = unit * found.value

    took_trial = tried & _coincide(moved, trial)
    flatter = took_trial & (found_value <= value + rounding) & (trees.norm(trial_gradient) < trees.norm(gradient))
    better = (found_value < value - rounding) | flatter
    progress = trying & better & trees.all_finite(moved) & ~_coincide(moved, x)
    # After a failed search, the steepest descent gets one try. A step lost in rounding needs none.
    stalls = jnp.where(progress, 0, search.stalls + jnp.where(searching, 1, _STALLS_TO_SETTLE))
    forgetful = map_nodes(lambda _, new: new, _MEMORIES, optimizer_state, optimizer.init(x))
    kept = optax.tree.where(settled, optimizer_state, trees.keep_dtypes(forgetful, optimizer_state))

    reached, state = optax.tree.where(
        progress & took_trial, ((moved, trial_gradient, trial_info), trial_state), ((x, gradient, info), state)
    )
    outdated = ~progress & ~settled & sound & stateful
    stalls = jnp.where(settled | ~sound, search.stalls, stalls)
    obstacles = jax.tree.map(
        lambda old, new: jnp.where(progress, jnp.zeros_like(old), jnp.where(searching, jnp.maximum(old, new), old)),
        search.obstacles,
        trial_info.doubts,
    )
    search = Search(reached[0], reached[1], reached[2], outdated, stalls, settled, first_value, unit, stuck, obstacles)
    moved, optimizer_state = optax.tree.where(progress, (moved, new_optimizer_state), (x, kept))
    moved = jax.tree.map(lambda leaf: jnp.where(sound, leaf, jnp.nan), moved)  # which `run` reports as a divergence

    further = jnp.where(searching, found.info.num_linesearch_steps - 1, 0)
    estimates = (again.astype(int) + (tried | looked).astype(int) + further).astype(float)
    extras = merge_extras({"estimates": estimates}, _as_dict(info.extras))
    # A failed trial only shortens the step. But a search that such trials have brought to a stop has found no minimum.
    doubts = jax.tree.map(lambda own, met: jnp.where(settled, jnp.maximum(own, met), own), info.doubts, obstacles)
    info = dataclasses.replace(info, samples=estimates * jnp.asarray(info.samples, float), doubts=doubts, extras=extras)
    return (gradient, state, info), moved, optimizer_state, search


@trees.mixes_dtypes
def _further_down(
    x: Tree, gradient: Tree, value: jax.Array, gain: jax.Array, rounding: float
) -> tuple[Tree, jax.Array]:
    """The point at which the gradient promises a gain that matters, and whether it is near enough to try.

    Past a minimum, smooth or at a kink, the slope has turned by then. If it has not, the search has stopped short.
    """
    promise = (_OF_THE_VALUE + rounding) * jnp.abs(value) + _OF_THE_GAIN * jnp.abs(gain)
    slope, size = trees.norm(gradient), trees.norm(x)
    distance = jnp.maximum(promise / slope, (_OF_X + rounding) * size)
    return trees.add_scaled(x, -distance, trees.divide(gradient, slope)), distance <= jnp.maximum(size, 1)


def _found(value: jax.Array, gradient: Tree, state: Any) -> Any:
    """A line search's state, had it accepted a point with this value and gradient."""
    return state._replace(value=value.astype(state.value.dtype), grad=None if state.grad is None else gradient)


def _as_dict(extras: Any) -> dict[str, Any]:
    return extras if isinstance(extras, dict) else {} if extras is None else {"extras": extras}


def _coincide(point: Tree, other: Tree) -> jax.Array:
    """Whether two points are equal up to the rounding of one addition."""

    def close(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.all(jnp.abs(a - b) <= trees.epsilon(a) * jnp.abs(a))

    return functools.reduce(jnp.logical_and, jax.tree.leaves(jax.tree.map(close, point, other)))


def _if(needed: jax.Array, compute: Callable[[], Tree], otherwise: Tree) -> Tree:
    """Unlike `lax.cond`, this skips the work under `vmap` too, when no lane needs it."""
    return lax.while_loop(lambda loop: loop[0], lambda _: (jnp.array(False), compute()), (needed, otherwise))[1]
