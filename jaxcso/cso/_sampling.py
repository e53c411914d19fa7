"""Turns keys into draws: outer points, each with its inner samples."""

import dataclasses
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp

from jaxcso._backend import batching, hardware, mesh
from jaxcso._backend.batching import Draws, LazyStack
from jaxcso._backend.samplers import warn_if_key_is_ignored
from jaxcso._backend.tracing import Traced
from jaxcso._core import checks
from jaxcso._core.partition import Tree
from jaxcso._core.trees import size_in_bytes
from jaxcso.cso._problem import CSOProblem, check_problem

_LARGEST_KEPT_BYTES = 2**28


@dataclasses.dataclass(frozen=True)
class InnerDraws:
    """The inner draws of one outer point. `len` counts them, and a slice gives some of them."""

    stack: LazyStack
    used: jax.Array | None = None  # only so many count, where that is not known when compiling

    def __len__(self) -> int:
        return self.stack.count

    def __getitem__(self, part: slice) -> "InnerDraws":
        checks.instance("An index of etas", part, slice, "a slice, such as etas[:1]")
        chosen = range(len(self))[part]
        if not chosen or chosen.step != 1:
            raise ValueError(f"etas has {len(self)} draws, and got {part}. Take one or more consecutive draws.")
        return InnerDraws(self.stack.section(chosen.start, len(chosen)))


@dataclasses.dataclass(frozen=True)
class NestedSampler:
    """Draws n outer points with m inner draws each."""

    problem: CSOProblem
    outer_samples: int
    inner_samples: int
    lazy: bool = False  # whether inner draws wait until they are read, because only some will be

    @classmethod
    def checked(cls, problem: CSOProblem, outer_samples: int, inner_samples: int) -> "NestedSampler":
        check_problem(problem)
        return cls(problem, checks.count("outer_samples", outer_samples), checks.count("inner_samples", inner_samples))

    @property
    def samples(self) -> float:
        return self.outer_samples * (self.inner_samples + 1.0)

    def draw(self, key: chex.PRNGKey) -> Draws:
        return batching.draw_many(self.draw_point, key, self.outer_samples, for_mesh=True)

    def draw_to_keep(self, key: chex.PRNGKey) -> Draws:
        """The same draws, for many uses: so they are made now, unless they are very large or a mesh shares them."""
        draws = self.draw(key)
        size = self.outer_samples * size_in_bytes(jax.eval_shape(self.draw_point, key))
        if draws.key is None or size > _LARGEST_KEPT_BYTES or mesh.free_axes():
            return draws
        return Draws(None, batching.collect(lambda point: point, self.batch(draws).points))

    def draw_point(self, key: chex.PRNGKey) -> tuple[Tree, Draws]:
        outer_key, inner_key = jax.random.split(key)
        xi = self._draw_xi(outer_key)
        if self.lazy and self.problem.sample_inner_batch is None:
            return xi, Draws(inner_key, None)
        return xi, draw_etas(self.problem, inner_key, xi, self.inner_samples)

    def batch(self, draws: Draws, used: jax.Array | None = None) -> "Batch":
        """The draws, ready for an oracle. With `used`, each point has only its first so many inner draws."""
        return Batch(self, LazyStack.drawn(self.draw_point, draws, self.outer_samples), used)

    def warn_of_ignored_keys(self) -> bool:
        """Whether it warned."""
        warned = warn_if_key_is_ignored("sample_outer", self.problem.sample_outer)
        # Replayed from one trace, so that the faults and marks of sample_outer are not taken for sample_inner's.
        draw_xi = Traced(self._draw_xi, jax.eval_shape(jax.random.key, 0))
        return warned | warn_of_inner_sampler(self.problem, lambda: draw_xi(jax.random.key(0)), self.inner_samples)

    def _draw_xi(self, key: chex.PRNGKey) -> Tree:
        assert self.problem.sample_outer is not None
        return jax.tree.map(jnp.asarray, self.problem.sample_outer(key))


@dataclasses.dataclass(frozen=True)
class Batch:
    """The outer points of one step, with their inner draws."""

    sampler: NestedSampler
    points: LazyStack
    used: jax.Array | None

    @property
    def samples(self) -> chex.Numeric:
        if self.used is None:
            return self.sampler.samples
        return self.sampler.outer_samples * (self.used.astype(float) + 1)

    def read(self, point: tuple[Tree, Draws]) -> tuple[Tree, InnerDraws]:
        """(xi, etas) from an entry of `points`."""
        xi, draws = point
        return xi, InnerDraws(read_etas(self.sampler.problem, xi, draws, self.sampler.inner_samples), self.used)


def draw_etas(problem: CSOProblem, key: chex.PRNGKey, xi: Tree, count: int) -> Draws:
    sample_batch = problem.sample_inner_batch
    if sample_batch is None:
        return batching.draw_many(_sampler_at(problem, xi), key, count)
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
    return LazyStack.drawn(_sampler_at(problem, xi), draws, count)


def warn_of_inner_sampler(problem: CSOProblem, make_xi: Callable[[], Tree], count: int) -> bool:
    """Warns if the inner sampler in use ignores its key, and says whether it did."""
    sample_batch = problem.sample_inner_batch
    if sample_batch is None:
        return warn_if_key_is_ignored("sample_inner", lambda key: _sampler_at(problem, make_xi())(key))
    return warn_if_key_is_ignored("sample_inner_batch", lambda key: sample_batch(key, make_xi(), count))


def _sampler_at(problem: Any, xi: Tree) -> batching.Sampler:
    return lambda key: problem.sample_inner(key, xi)
