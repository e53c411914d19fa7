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
from jaxcso._core.optimizers import LINE_SEARCHES, ProjectState, contains, map_nodes, nodes, take_step
from jaxcso._core.partition import Tree
from jaxcso._core.protocol import Estimate, Estimator, Info, merge_extras

# In units of the last place of the value.
_ROUNDING = 8  # a smaller change is no evidence of progress
_DRIFT = 64  # a larger change, between two estimates at one point, shows that a warm start is still converging

_MEMORIES = (optax.ScaleByLBFGSState, *LINE_SEARCHES)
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

    @classmethod
    def start(cls, x: Tree, info_shapes: Info) -> "Search":
        # A stall clears the optimizer's memory, and the first step has none to clear.
        return cls(x, trees.zeros(x), trees.zeros(info_shapes), jnp.array(True), jnp.int32(1), jnp.array(False))


def check_can_search(estimator: Estimator, optimizer_state: Any) -> None:
    if not estimator.deterministic:
        raise ValueError(
            f"optimizer has a line search, which needs a deterministic objective, and {estimator!r} does not give one. "
            "Use it on jaxcso.saa(...), or with aid or itd on a problem without samplers; or pass an optimizer such "
            "as optax.adam. An Estimator of your own can declare deterministic=True."
        )
    if contains(optimizer_state, (ProjectState,)):
        raise ValueError(
            "optimizer has a line search and projects, which can stop short of the constrained minimum. Parametrise x "
            "without the constraint, as exp does for a positive number, or pass an optimizer such as optax.adam."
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
) -> tuple[Tree, Any, Any, Search, Info]:
    """The new x, estimator state, optimizer state and search, and the info at the old x."""
    estimate = jax.jit(estimate)  # traced and lowered once for its four uses
    ulp = max(trees.epsilon(x), trees.epsilon(search.info.value))

    elsewhere = ~_coincide(search.point, x)
    again = search.outdated | elsewhere
    gradient, state, info = _if(again, lambda: estimate(x, state), (search.gradient, state, search.info))
    sound = trees.all_finite((gradient, info.value))
    value, rounding = info.value, _ROUNDING * ulp * jnp.abs(info.value)
    drifted = elsewhere | (jnp.abs(value - search.info.value) > _DRIFT * ulp * jnp.abs(value))
    settled = (search.stalls >= jnp.where(drifted, _MOST_STALLS, _STALLS_TO_SETTLE)) | (search.settled & ~again)

    def step_with(value_and_gradient: Callable[[Tree], tuple[jax.Array, Tree]]) -> tuple[Tree, Any]:
        def value_fn(point: Tree) -> jax.Array:
            point = trees.cast_like(point, x)  # optax may have promoted it
            there, slope = value_and_gradient(lax.stop_gradient(point))
            return trees.with_gradient(jnp.where(trees.all_finite(slope), there, jnp.nan), point, slope)

        return take_step(optimizer, gradient, optimizer_state, x, value=value, grad=gradient, value_fn=value_fn)

    # Any search accepts a point that is infinitely low and flat.
    trial, state_if_accepted = step_with(lambda point: (jnp.full_like(value, -jnp.inf), trees.zeros(point)))
    # Without a memory the step has no scale, so a tiny one may have to grow.
    scaled = search.stalls == 0
    trying = sound & ~settled & trees.all_finite(trial) & (trees.largest(gradient) > 0)
    tried = trying & ~_coincide(trial, x)
    trial_gradient, trial_state, trial_info = _if(tried, lambda: estimate(trial, state), (gradient, state, info))

    def recall_or_estimate(point: Tree) -> tuple[jax.Array, Tree]:
        def anew() -> tuple[jax.Array, Tree]:
            slope, _, there = estimate(point, state)
            return there.value, slope

        return _if(~_coincide(point, trial), anew, (trial_info.value, trial_gradient))

    # Once the values cannot tell the trial from x, a search would spend all its steps on noise.
    promised = jnp.abs(trees.dot(gradient, optax.tree.sub(trial, x)))
    searching = trying & ~(scaled & (~tried | (promised <= rounding)))
    unsearched = map_nodes(
        functools.partial(_found, trial_info.value, trial_gradient), LINE_SEARCHES, state_if_accepted
    )
    moved, new_optimizer_state = _if(searching, lambda: step_with(recall_or_estimate), (trial, unsearched))
    found = nodes(new_optimizer_state, LINE_SEARCHES)[-1]

    took_trial = tried & _coincide(moved, trial)
    flatter = took_trial & (found.value <= value + rounding) & (trees.norm(trial_gradient) < trees.norm(gradient))
    better = (found.value < value - rounding) | flatter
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
    search = Search(reached[0], reached[1], reached[2], outdated, stalls, settled)
    moved, optimizer_state = optax.tree.where(progress, (moved, new_optimizer_state), (x, kept))
    moved = jax.tree.map(lambda leaf: jnp.where(sound, leaf, jnp.nan), moved)  # which `run` reports as a divergence

    further = jnp.where(searching, found.info.num_linesearch_steps - 1, 0)
    estimates = (again.astype(int) + tried.astype(int) + further).astype(float)
    extras = merge_extras({"estimates": estimates}, _as_dict(info.extras))
    info = dataclasses.replace(info, samples=estimates * jnp.asarray(info.samples, float), extras=extras)
    return moved, state, optimizer_state, search, info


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
