"""Turns a bilevel method's rule into an estimator: its batches, its state and its checks."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxcso._backend.batching import LazyStack
from jaxcso._backend.building import build_estimator
from jaxcso._core import trees
from jaxcso._core.partition import Skeleton, Tree
from jaxcso._core.protocol import Estimate, Estimator, Info
from jaxcso.bilevel._losses import Batches, Losses
from jaxcso.bilevel._problem import BilevelProblem


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BilevelState:
    step: jax.Array
    y_floats: Tree
    y_rest: Skeleton
    memory: Tree  # what else the method carries

    @property
    def y(self) -> Tree:
        """The inner solution of the latest step."""
        return self.y_rest.fill(self.y_floats)


@dataclasses.dataclass(frozen=True)
class Point:
    """What a method has to work with in one step."""

    losses: Losses
    x: Tree
    y: Tree  # where the inner solve starts
    batches: Sequence[LazyStack]
    key: jax.Array
    step: jax.Array
    memory: Tree

    def batch(self, stream: int) -> Tree:
        return self.batches[stream].take(0)


@dataclasses.dataclass(frozen=True)
class Outcome:
    gradient: Tree
    y: Tree
    value: jax.Array
    extras: dict[str, Any]
    inner_residual: Any
    linear_residual: Any = None
    memory: Tree = None


def bilevel_estimator(
    name: str,
    settings: Mapping[str, Any],
    problem: BilevelProblem,
    rule: Callable[[Point], Outcome],
    *,
    batches: Sequence[Batches],
    warm_start: bool,
    stateful: bool = False,
    differences: bool = False,
    check: Callable[[Point], None] = lambda point: None,
    init_memory: Callable[[Point], Tree] | None = None,
) -> Estimator:
    """`batches` starts with an inner and an outer stream. With `differences`, the rule works in full precision."""

    def draw(key: jax.Array) -> tuple[list[Any], jax.Array]:
        *keys, method_key = jax.random.split(key, len(batches) + 1)
        return [stream.draw(key) for stream, key in zip(batches, keys, strict=True)], method_key

    def locate(draws: tuple[list[Any], jax.Array], x: Tree, skeleton: Skeleton, state: BilevelState) -> Point:
        x = trees.widen(x) if differences else x
        losses, y = Losses.at(problem, x, skeleton)
        y = state.y_floats if warm_start else y
        streams = [stream.read(drawn) for stream, drawn in zip(batches, draws[0], strict=True)]
        return Point(losses, x, trees.widen(y) if differences else y, streams, draws[1], state.step, state.memory)

    def init(x: Tree, skeleton: Skeleton) -> BilevelState:
        losses, y = Losses.at(problem, x, skeleton)
        state = BilevelState(jnp.zeros((), jnp.int32), y, losses.y_rest, None)
        jax.eval_shape(lambda x, key: check(locate(draw(key), x, skeleton, state)), x, jax.random.key(0))
        if init_memory is None:
            return state
        return dataclasses.replace(state, memory=init_memory(locate(draw(jax.random.key(0)), x, skeleton, state)))

    def apply(draws: tuple[list[Any], jax.Array], x: Tree, skeleton: Skeleton, state: BilevelState) -> Estimate:
        with full_precision() if differences else contextlib.nullcontext():
            point = locate(draws, x, skeleton, state)
            outcome = rule(point)
        y_rest = dataclasses.replace(state.y_rest, arrays=point.losses.y_rest.arrays)
        y, memory = trees.cast_like((outcome.y, outcome.memory), (state.y_floats, state.memory))
        info = Info(
            outcome.value,
            samples,
            inner_residual=outcome.inner_residual,
            linear_residual=outcome.linear_residual,
            extras=outcome.extras,
        )
        return outcome.gradient, BilevelState(state.step + 1, y, y_rest, memory), info

    samples = float(sum(stream.samples for stream in batches))
    return build_estimator(
        name, settings, init=init, draw=draw, apply=apply, samples=samples, stateful=stateful or warm_start
    )


def full_precision() -> contextlib.AbstractContextManager[Any]:
    """GPUs and TPUs round the inputs of matrix products, which drowns a difference. The user's own setting wins."""
    return jax.default_matmul_precision(jax.default_matmul_precision.value or "highest")
