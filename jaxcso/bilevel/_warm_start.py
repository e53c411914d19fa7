"""What one outer step hands on to the next inner solve."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import optax

from jaxcso._core import trees
from jaxcso._core.optimizers import map_nodes
from jaxcso._core.partition import Tree
from jaxcso.bilevel._problem import Y


@dataclasses.dataclass(frozen=True)
class WarmStart:
    y: Y
    optimizer_state: Any  # None unless it is carried
    is_new: jax.Array | None  # whether the inner run starts afresh in this step; None if it never does

    def unless_new(self, carried: Tree, make_new: Callable[[], Tree]) -> Tree:
        if self.is_new is None:
            return carried
        return jax.lax.cond(self.is_new, lambda: trees.keep_dtypes(make_new(), carried), lambda: carried)

    def resumed(self, new_state: Any) -> Any:
        """The carried state of the optimizer. An injected rate may depend on x, so it comes from the new state."""

        def with_new_rates(carried: Any, new: Any) -> Any:
            return carried._replace(hyperparams=new.hyperparams)

        carried = map_nodes(with_new_rates, (optax.InjectStatefulHyperparamsState,), self.optimizer_state, new_state)
        return self.unless_new(carried, lambda: new_state)
