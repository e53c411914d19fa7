"""A bilevel problem's functions on the floats of x and y, and its batches."""

import dataclasses
from typing import Any

import jax

from jaxcso._backend import batching, mesh
from jaxcso._backend.batching import Draws, LazyStack, Sampler
from jaxcso._core import checks, trees
from jaxcso._core.partition import Skeleton, Tree, split, split_parameters
from jaxcso.bilevel._problem import BilevelProblem


@dataclasses.dataclass(frozen=True)
class Outer:
    """The outer loss at a point, with both partial gradients."""

    value: jax.Array
    extras: dict[str, Any]
    f_x: Tree
    f_y: Tree


@dataclasses.dataclass(frozen=True)
class Losses:
    problem: BilevelProblem
    x_rest: Skeleton
    y_rest: Skeleton
    kept: tuple[Tree, Any] | None = None  # an x, and its `linearised_features`

    @classmethod
    def at(cls, problem: BilevelProblem, x: Tree, skeleton: Skeleton) -> tuple["Losses", Tree]:
        """The losses, and the floats of `inner_init(x)`."""
        y, y_rest = split_parameters(problem.inner_init(skeleton.fill(x)), "The result of inner_init")
        return cls(problem, skeleton, y_rest), y

    def start(self, x: Tree) -> Tree:
        return split(self.problem.inner_init(self.x_rest.fill(x)))[0]

    def features(self, x: Tree, batch: Tree) -> Tree:
        """What the inner loss receives in place of x."""
        if self.kept and self.kept[0] is x:
            floats, _, skeleton = self.kept[1]
            return skeleton.fill(floats)
        x = self.x_rest.fill(x)
        return x if self.problem.inner_features is None else self.problem.inner_features(x, batch)

    def linearised_features(self, x: Tree, batch: Tree) -> tuple[Tree, Any, Skeleton]:
        """The floats of the features, their pullback to x, and the rest of them."""
        if self.kept and self.kept[0] is x:
            return self.kept[1]
        return jax.vjp(lambda x: split(self.features(x, batch)), x, has_aux=True)

    def keeping_features(self, x: Tree) -> "Losses":
        """Without a sampler, lets the inner solve and the products at this x share one computation of the features."""
        if self.problem.sample_inner is not None:
            return self
        return dataclasses.replace(self, kept=(x, self.linearised_features(x, None)))

    def inner_from_features(self, features: Tree, y: Tree, batch: Tree) -> jax.Array:
        assert self.problem.inner_loss is not None
        return checks.scalar("inner_loss", self.problem.inner_loss(features, self.y_rest.fill(y), batch))

    def inner(self, x: Tree, y: Tree, batch: Tree) -> jax.Array:
        return self.inner_from_features(self.features(x, batch), y, batch)

    def inner_residual(self, x: Tree, y: Tree, batch: Tree) -> jax.Array:
        return trees.norm(jax.grad(self.inner, 1)(x, y, batch))

    def outer(self, x: Tree, y: Tree, batch: Tree) -> tuple[jax.Array, dict[str, Any]]:
        result = self.problem.outer_loss(self.x_rest.fill(x), self.y_rest.fill(y), batch)
        return checks.scalar_and_extras("outer_loss", result, self.problem.has_aux)

    def outer_gradients(self, x: Tree, y: Tree, batch: Tree) -> Outer:
        (value, extras), gradients = jax.value_and_grad(self.outer, (0, 1), has_aux=True)(x, y, batch)
        return Outer(value, extras, *trees.widen(gradients))


@dataclasses.dataclass(frozen=True)
class Batches:
    """A number of batches from one of a problem's samplers. Without a sampler each is None, and none is drawn."""

    sampler: Sampler | None
    count: int = 1

    @property
    def samples(self) -> int:
        return 0 if self.sampler is None else self.count

    def draw(self, key: jax.Array) -> Draws | None:
        return None if self.sampler is None else batching.draw_many(self.sampler, key, self.count)

    def read(self, draws: Draws | None) -> LazyStack:
        if self.sampler is None or draws is None:
            return LazyStack.given(None, self.count)
        batches = LazyStack.drawn(self.sampler, draws, self.count)
        return LazyStack.computed(lambda index: mesh.shard_rows(batches.take(index)), self.count)
