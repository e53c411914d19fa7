"""Steps with any optax optimizer, outer or inner, and what can be learnt about one from its state."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxcso._core import checks, trees
from jaxcso._core.partition import Tree

LINE_SEARCHES = (optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState)
SIDESTEPPING = (optax.contrib.ScheduleFreeState, optax.contrib.SAMState)


class ProjectState(NamedTuple):
    """Empty. Its type tells an implicit method that the inner problem is constrained."""


def check_optimizer(name: str, value: Any) -> None:
    kinds = optax.GradientTransformation | optax.MultiSteps
    checks.instance(name, value, kinds, "an optax optimizer, such as optax.sgd(0.1)")


def nodes(state: Any, kinds: tuple[type, ...]) -> list[Any]:
    """The outermost parts of a state that are of these kinds."""
    parts = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kinds))
    return [node for node in parts if isinstance(node, kinds)]


def contains(state: Any, kinds: tuple[type, ...]) -> bool:
    return bool(nodes(state, kinds))


def map_nodes(function: Callable[..., Any], kinds: tuple[type, ...], state: Any, *others: Any) -> Any:
    """The state with `function` applied to its parts of these kinds, and to the same parts of like states."""
    return jax.tree.map(
        lambda node, *alike: function(node, *alike) if isinstance(node, kinds) else node,
        state,
        *others,
        is_leaf=lambda node: isinstance(node, kinds),
    )


def meant_params(state: Any, params: Tree) -> Tree:
    """The optimizer's answer. A schedule-free one trains at another point, and SAM's every other step goes uphill."""
    return _other_point(state, params, _without_interpolation)


def paused(state: Any, params: Tree) -> tuple[Tree, Any]:
    """The optimizer's answer, and a state from which `unpaused` recovers the point that it trains at."""
    return meant_params(state, params), _with_cached(state, params)


def unpaused(state: Any, answer: Tree) -> tuple[Tree, Any]:
    return _other_point(state, answer, lambda b1, z, x: trees.add_scaled(x, 1 - b1, z - x)), _with_cached(state, answer)


def _with_cached(state: Any, params: Tree) -> Any:
    """While SAM is uphill its cache holds the answer. So the two points can change places."""

    def swap(node: Any) -> Any:
        def leaf(kept: Any, new: Any) -> Any:
            return kept if isinstance(kept, optax.MaskedNode) else jnp.where(node.steps_since_sync != 0, new, kept)

        if not isinstance(node, optax.contrib.SAMState) or node.cache is None:
            return node
        cache = jax.tree.map(leaf, node.cache, params, is_leaf=lambda part: isinstance(part, optax.MaskedNode))
        return node._replace(cache=cache)

    return map_nodes(swap, SIDESTEPPING, state)


def _other_point(state: Any, params: Tree, schedule_free: Callable[..., jax.Array]) -> Tree:
    def is_masked(node: Any) -> bool:
        return isinstance(node, optax.MaskedNode)

    for node in nodes(state, SIDESTEPPING):
        if isinstance(node, optax.contrib.ScheduleFreeState):
            own, answer = node.z, functools.partial(schedule_free, node.b1)
        else:
            own, answer = node.cache, functools.partial(jnp.where, node.steps_since_sync != 0)
        if own is not None:
            params = jax.tree.map(
                lambda kept, leaf, answer=answer: leaf if is_masked(kept) else answer(kept, leaf).astype(leaf.dtype),
                own,
                params,
                is_leaf=is_masked,
            )
    return params


@trees.mixes_dtypes
def _without_interpolation(b1: jax.Array, z: jax.Array, y: jax.Array) -> jax.Array:
    return (y - (1 - b1) * z) / b1


def _check_projections(state: Any) -> None:
    if not contains(state, (ProjectState,)):
        return
    if contains(state, (*LINE_SEARCHES, optax.ScaleByLBFGSState)):
        raise ValueError(
            "The optimizer projects after L-BFGS or a line search, which choose their step without the constraint, so "
            "it can stop short of the constrained minimum. Parametrise without the constraint, as exp does for a "
            "positive number, or project after an optimizer such as optax.adam. For y, state the set as inner_prox."
        )

    def links(node: Any) -> list[Any]:
        return [link for part in node for link in links(part)] if type(node) is tuple else [node]

    for chain in (links(node) for node in jax.tree.leaves(state, is_leaf=lambda node: type(node) is tuple)):
        projects = [isinstance(link, ProjectState) for link in chain]
        if projects != sorted(projects):
            raise ValueError(
                "jaxcso.project is not the last link of its chain, so it would project a gradient, and the links after "
                "it would leave the set. Write optax.chain(optimizer, jaxcso.project(projection))."
            )
        for link in chain:
            for part in link if isinstance(link, tuple) else ():
                _check_projections(part)


def take_step(optimizer: Any, gradient: Tree, state: Any, params: Tree, /, **extras: Any) -> tuple[Tree, Any]:
    """The new parameters and state, in the dtypes of the old. `extras` are those of `updates_of`."""
    updates, new_state = updates_of(optimizer, gradient, state, params, **extras)
    return optax.apply_updates(params, updates), trees.keep_dtypes(new_state, state)


def updates_of(optimizer: Any, gradient: Tree, state: Any, params: Tree, /, **extras: Any) -> tuple[Tree, Any]:
    """`optimizer.update`, with the extra arguments in the form that this optimizer takes.

    Give what is known of `value`, `grad` and `value_fn`; or, for want of a `value_fn`, `grad_fn(params)`.
    """
    _check_projections(state)
    value_fn: Any = extras.get("value_fn")
    grad_fn = extras.pop("grad_fn", None)
    if contains(state, (optax.LookaheadState,)):
        raise ValueError(
            "The optimizer is optax.lookahead, which steps a pair of fast and slow parameters. Pass the optimizer that "
            "it wraps. For the outer one, you can also write the loop by hand, and estimate at params.fast."
        )
    if contains(state, (optax.contrib.SAMState,)):  # it declares extra arguments, and takes only this one
        extras = {"grad_fn": lambda point, _: (grad_fn or jax.grad(value_fn))(point)}
    elif contains(state, (optax.contrib.HutchinsonState,)):
        if value_fn is None:
            raise ValueError(
                "optimizer is optax.contrib.sophia, which needs the objective's Hessian, and an estimator gives only "
                "gradients. Pass a first-order optimizer such as optax.adam, or your own hessian_diagonal_fn."
            )
        extras["obj_fn"] = value_fn
    if not isinstance(optimizer, optax.MultiSteps):  # it takes extra arguments without declaring so
        optimizer = optax.with_extra_args_support(optimizer)
    return optimizer.update(gradient, state, params, **extras)
