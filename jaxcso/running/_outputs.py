"""The average and the random iterate, in constant memory and without knowing how long the run is."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxcso._core import trees
from jaxcso._core.partition import Tree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Average:
    weight: trees.Sum
    mean: trees.Sum

    @classmethod
    def start(cls, x: Tree) -> "Average":
        return cls(trees.Sum.starting_at(jnp.zeros(())), trees.Sum.starting_at(x))

    def add(self, x: Tree, weight: jax.Array, uniform: None) -> "Average":
        total = self.weight.add(weight)
        share = jnp.where(weight > 0, weight / total.total, 0)
        # Not share * (x - mean), which could overflow just before a divergence.
        change = trees.add_scaled(trees.scale(share, trees.widen(x)), -share, self.mean.total)
        return Average(total, self.mean.add(change))

    @property
    def params(self) -> Tree:
        return self.mean.total


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Reservoir:
    weight: trees.Sum
    threshold: jax.Array
    params: Tree

    @classmethod
    def start(cls, x: Tree) -> "Reservoir":
        return cls(trees.Sum.starting_at(jnp.zeros(())), jnp.zeros(()), x)

    def add(self, x: Tree, weight: jax.Array, uniform: jax.Array) -> "Reservoir":
        # A point chosen at total weight W lasts until W' with probability W/W'. Drawing that once avoids comparing a
        # float32 uniform with 1/t, which it cannot resolve in a long run.
        total = self.weight.add(weight)
        replace = (weight > 0) & (total.total > self.threshold)
        params = jax.tree.map(lambda new, old: jnp.where(replace, new, old), x, self.params)
        return Reservoir(total, jnp.where(replace, total.total / (1 - uniform), self.threshold), params)


OUTPUTS: dict[str, type[Average] | type[Reservoir] | None] = {"last": None, "average": Average, "random": Reservoir}
