"""Steps with any optax optimizer, outer or inner, and what can be learnt about one from its state."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

from jaxcso._core import checks, trees
from jaxcso._core.partition import Tree

LINE_SEARCHES = (optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState)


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


def take_step(optimizer: Any, gradient: Tree, state: Any, params: Tree, /, **extras: Any) -> tuple[Tree, Any]:
    """The new parameters and state, in the dtypes of the old. `extras` are those of `updates_of`."""
    updates, new_state = updates_of(optimizer, gradient, state, params, **extras)
    return optax.apply_updates(params, updates), trees.keep_dtypes(new_state, state)


def updates_of(optimizer: Any, gradient: Tree, state: Any, params: Tree, /, **extras: Any) -> tuple[Tree, Any]:
    """`optimizer.update`, with the extra arguments in the form that this optimizer takes.

    Give what is known of `value`, `grad` and `value_fn`; or, for want of a `value_fn`, `grad_fn(params)`.
    """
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
