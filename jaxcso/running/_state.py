"""The state of a run: what passes from step to step, what a checkpoint saves, and what `run` returns."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax

from jaxcso._core import stopping, trees
from jaxcso._core.partition import Tree
from jaxcso._core.protocol import Doubts
from jaxcso.running._history import Spacing
from jaxcso.running._line_search import Search

_INJECTED: Any = optax.InjectStatefulHyperparamsState


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Average:
    """The weighted mean of the iterates, in constant memory and without knowing how long the run is."""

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
    """An iterate chosen at random, by weight."""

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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class RunState:
    """Its field names, and those of its parts, are in the checkpoint format."""

    last_params: Tree
    estimator_state: Any
    optimizer_state: Any
    diverged_at: jax.Array
    causes: jax.Array = dataclasses.field(repr=False)  # a bit for each doubt of that step, in the order of their names
    running_output: Average | Reservoir | None = dataclasses.field(repr=False)
    drawn: trees.Sum = dataclasses.field(repr=False)
    search: Search | None = dataclasses.field(repr=False)
    injected: Any = dataclasses.field(repr=False)  # the values that `optax.inject_hyperparams` was given

    def at_rates_of(self, start: "RunState") -> "RunState":
        """An injected rate is in the optimizer's state, where it would outlive a change of optimizer.

        A rate that both optimizers were given stays as it is, so one that the user has set in the state is kept.
        """
        before, now = trees.named_leaves(self.injected), trees.named_leaves(start.injected)

        def choose(path: Any, leaf: Any) -> Any:
            name = trees.name_of(path)
            return jnp.where(now[name] == before[name], leaf, now[name]) if name in now else leaf

        optimizer_state = jax.tree.map_with_path(choose, self.optimizer_state)
        return dataclasses.replace(self, optimizer_state=optimizer_state, injected=start.injected)


def injected_in(optimizer_state: Any) -> Any:
    """The state with no leaves but its injected values."""

    def keep(node: Any) -> Any:
        if not isinstance(node, _INJECTED):
            return None
        unscheduled = {name: value for name, value in node.hyperparams.items() if name not in node.hyperparams_states}
        return _INJECTED(None, unscheduled, None, injected_in(node.inner_state))

    pruned = jax.tree.map(keep, optimizer_state, is_leaf=lambda node: isinstance(node, _INJECTED))
    return pruned if jax.tree.leaves(pruned) else None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Result(RunState):
    """The outcome of :func:`run`: a pytree, read by attribute.

    Attributes:
        params: The last, the average or a random iterate, as ``output`` asked. NaN if a step failed, and whenever a
            run that failed returns.
        last_params: The last finite iterate. Both states belong to it, unless a step failed.
        history: A dict of arrays with one row for each record.
        estimator_state: The estimator's state. A bilevel estimator's has ``.y``.
        optimizer_state: The optimizer's state, for the floating-point leaves of the parameters.
        diverged_at: The step, from 0, that failed; or -1.
        steps: The number of steps made, an int.
        doubts: A dict of booleans. The true ones name the causes of a failure.
    """

    params: Tree
    history: dict[str, Any]
    doubts: Doubts
    steps: int = dataclasses.field(metadata={"static": True})
    spacing: Spacing | None = dataclasses.field(repr=False, metadata={"static": True})
    # Where `data` stands, and the items read ahead. They are outside the tree, so that results have one structure.
    _bookmark: ClassVar[Any] = None
    _reader: ClassVar[Any] = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_reader": None}


def state_of(result: Result) -> RunState:
    return RunState(**{field.name: getattr(result, field.name) for field in dataclasses.fields(RunState)})


def with_result(error: BaseException, result: Result) -> BaseException:
    return stopping.with_result(error, result, f"{result.steps:,} steps", "which resume= takes")
