"""What can be learnt about an optax optimizer from its state."""

from typing import Any, NamedTuple

import jax
import optax

from jaxcso._core import checks, trees
from jaxcso._core.partition import Tree

LINE_SEARCHES = (optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState)


class ProjectState(NamedTuple):
    """Empty. Its type tells an implicit method that the inner problem is constrained."""


def check_optimizer(name: str, value: Any) -> None:
    checks.instance(name, value, optax.GradientTransformation, "an optax optimizer, such as optax.sgd(0.1)")


def contains(state: Any, kinds: tuple[type, ...]) -> bool:
    return any(isinstance(node, kinds) for node in jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kinds)))


def take_step(optimizer: Any, gradient: Tree, state: Any, params: Tree, /, **extras: Any) -> tuple[Tree, Any]:
    """The new parameters and state, in the dtypes of the old."""
    updates, new_state = optax.with_extra_args_support(optimizer).update(gradient, state, params, **extras)
    return optax.apply_updates(params, updates), trees.keep_dtypes(new_state, state)
