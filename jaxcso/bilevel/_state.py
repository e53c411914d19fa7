"""What a bilevel estimator carries from step to step."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxcso._core.partition import Skeleton, Tree
from jaxcso.bilevel._problem import Y


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BilevelState:
    """The field names are in the checkpoint format."""

    step: jax.Array
    y_floats: Y
    y_rest: Skeleton
    memory: Tree  # what else the method carries
    optimizer_state: Any = None  # of the inner optimizer, with `carry_state`
    seeds: dict[str, jax.Array] | None = None  # of the indexed sequences that outlast a step
    head_start: jax.Array | None = None  # with `restart_every`: the share of a period by which restarts come early

    @property
    def y(self) -> Y:
        """The inner solution of the latest step: with an ``inner_state``, the pair (y, state)."""
        return self.y_rest.fill(self.y_floats)

    def staggered(self, share: jax.Array) -> "BilevelState":
        """For `over_tasks`, so that its tasks do not all restart at once."""
        return self if self.head_start is None else dataclasses.replace(self, head_start=share.astype(jnp.float32))

    def age(self, restart_every: int | None) -> jax.Array:
        """The outer steps since the inner run started."""
        if restart_every is None or self.head_start is None:
            return self.step
        early = jnp.round(self.head_start * restart_every).astype(jnp.int32)
        return jnp.minimum(self.step, (self.step + early) % restart_every)
