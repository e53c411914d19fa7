"""`optax.inject_hyperparams` keeps rates in the optimizer's state, where they would outlive a change of optimizer."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxcso.running import _layout

_STATE: Any = optax.InjectStatefulHyperparamsState


def injected(optimizer_state: Any) -> dict[str, Any] | None:
    """The injected values by their paths, or None if there are none."""

    def keep(node: Any) -> Any:
        if not isinstance(node, _STATE):
            return None
        unscheduled = {name: value for name, value in node.hyperparams.items() if name not in node.hyperparams_states}
        return _STATE(None, unscheduled, None, prune(node.inner_state))

    def prune(state: Any) -> Any:
        return jax.tree.map(keep, state, is_leaf=lambda node: isinstance(node, _STATE))

    return _layout.named_leaves(prune(optimizer_state)) or None


def with_new_values(optimizer_state: Any, before: Mapping[str, Any], now: Mapping[str, Any]) -> Any:
    """The state with each value that the optimizer starts from `now`, unless it started from the same one `before`.

    So a value that the user has set in the state itself is kept.
    """

    def choose(path: Any, leaf: Any) -> Any:
        name = _layout.name_of(path)
        if name not in now:
            return leaf
        return jnp.where(now[name] == jnp.asarray(before[name], now[name].dtype), leaf, now[name])

    return jax.tree.map_with_path(choose, optimizer_state)
