"""Draws outer points, each with its inner samples."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxcso._backend import batching, hardware, mesh
from jaxcso._backend.batching import Draws, LazyStack
from jaxcso._backend.tracing import Traced
from jaxcso._core import trees
from jaxcso._core.partition import Tree
from jaxcso._core.trees import size_in_bytes
from jaxcso.cso._problem import CSOProblem

PointLoss = Callable[[Tree, Tree, LazyStack], tuple[jax.Array, Any]]  # (x, xi, etas) -> (value, extras)

_LARGEST_KEPT_BYTES = 2**28


def draw_etas(problem: CSOProblem, key: jax.Array, xi: Tree, count: int) -> Draws:
    sample_batch = problem.sample_inner_batch
    if sample_batch is None:
        return batching.draw_many(_sampler(problem, xi), key, count)
    traced = Traced(lambda key: sample_batch(key, xi, count), key)
    shapes = [leaf.shape for leaf in jax.tree.leaves(traced.shapes)]
    if any(shape[:1] != (count,) for shape in shapes):
        raise ValueError(
            f"sample_inner_batch must return {count} samples along the leading axis, but returned shapes {shapes}. "
            "If fewer are stored, lower inner_samples or levels."
        )
    size = size_in_bytes(traced.shapes)
    hardware.require_memory(size, f"A batch of {count:,} from sample_inner_batch", "Lower inner_samples or levels.")
    return Draws(None, traced(key))


def read_etas(problem: CSOProblem, xi: Tree, draws: Draws, count: int) -> LazyStack:
    return LazyStack.drawn(_sampler(problem, xi), draws, count)


def _sampler(problem: Any, xi: Tree) -> batching.Sampler:
    return lambda key: problem.sample_inner(key, xi)


@dataclasses.dataclass(frozen=True)
class Design:
    """n outer points with m inner draws each."""

    problem: CSOProblem
    outer_samples: int
    inner_samples: int
    chunk_size: int | None = None
    lazy: bool = False  # whether inner draws wait until they are read, because only some will be

    @property
    def samples(self) -> float:
        return self.outer_samples * (self.inner_samples + 1.0)

    def draw(self, key: jax.Array) -> Draws:
        return batching.draw_many(self._draw_point, key, self.outer_samples, for_mesh=True)

    def draw_to_keep(self, key: jax.Array) -> Draws:
        """The same draws, for many uses: so they are made now, unless they are very large or a mesh shares them."""
        draws = self.draw(key)
        size = self.outer_samples * size_in_bytes(jax.eval_shape(self._draw_point, key))
        if draws.key is None or size > _LARGEST_KEPT_BYTES or mesh.free_axes():
            return draws
        return Draws(None, batching.collect(lambda point: point, self._points(draws)))

    def mean(self, loss: PointLoss, x: Tree, draws: Draws) -> tuple[jax.Array, Any]:
        """The mean value and extras of a loss over the points."""
        params = trees.summed_wide(x)
        return batching.mean(lambda point: loss(params(), *self._read(point)), self._points(draws), self.chunk_size)

    def mean_gradient(self, loss: PointLoss, x: Tree, draws: Draws) -> tuple[Tree, jax.Array, Any]:
        """The mean gradient, value and extras of a loss over the points."""

        def point_loss(x: Tree, point: Tree) -> tuple[jax.Array, Any]:
            value, extras = loss(x, *self._read(point))
            return trees.widen(value), (value, extras)

        gradient, (value, extras) = batching.mean_gradient(point_loss, x, self._points(draws), self.chunk_size)
        return gradient, value, extras

    def _draw_point(self, key: jax.Array) -> tuple[Tree, Draws]:
        assert self.problem.sample_outer is not None
        outer_key, inner_key = jax.random.split(key)
        xi = jax.tree.map(jnp.asarray, self.problem.sample_outer(outer_key))
        if self.lazy and self.problem.sample_inner_batch is None:
            return xi, Draws(inner_key, None)
        return xi, draw_etas(self.problem, inner_key, xi, self.inner_samples)

    def _points(self, draws: Draws) -> LazyStack:
        return LazyStack.drawn(self._draw_point, draws, self.outer_samples)

    def _read(self, point: tuple[Tree, Draws]) -> tuple[Tree, LazyStack]:
        xi, draws = point
        return xi, read_etas(self.problem, xi, draws, self.inner_samples)
