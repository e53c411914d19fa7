"""Turns keys into draws: outer points, each with its inner samples."""

import dataclasses
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp

from jaxcso._backend import batching, mesh
from jaxcso._backend.batching import Draws, LazyStack
from jaxcso._backend.samplers import warn_if_key_is_ignored
from jaxcso._backend.stratified import stratified_key
from jaxcso._core import checks
from jaxcso._core.partition import Tree
from jaxcso._core.trees import size_in_bytes
from jaxcso._tracing.traced import Traced
from jaxcso.cso._inner_draws import InnerDraws
from jaxcso.cso._logged import draw_stored, real_samples
from jaxcso.cso._problem import CSOProblem, check_problem

_LARGEST_KEPT_BYTES = 2**28


@dataclasses.dataclass(frozen=True)
class NestedSampler:
    """Draws n outer points with m inner draws each."""

    problem: CSOProblem
    outer_samples: int
    inner_samples: int
    lazy: bool = False  # whether inner draws wait until they are read, because only some will be
    # If set, the outer points form a Latin hypercube, and so does each run of this many inner draws.
    strata: int | None = None

    @classmethod
    def checked(
        cls, problem: CSOProblem, outer_samples: int, inner_samples: int, stratified: bool = False, parts: int = 1
    ) -> "NestedSampler":
        """With `stratified`, a point's inner draws fall into `parts` runs that are independent of each other."""
        check_problem(problem)
        checks.instance("stratified", stratified, bool, "True or False")
        n, m = checks.count("outer_samples", outer_samples), checks.count("inner_samples", inner_samples)
        return cls(problem, n, m, strata=-(-m // parts) if stratified else None)

    @property
    def samples(self) -> float:
        return self.outer_samples * (self.inner_samples + 1.0)

    def draw(self, key: chex.PRNGKey) -> Draws:
        return batching.draw_many(self._draw_point, key, self.outer_samples, key_of=self._point_keys, for_mesh=True)

    def draw_to_keep(self, key: chex.PRNGKey) -> Draws:
        """The same draws, for many uses: so they are made now, unless they are very large or a mesh shares them."""
        draws = self.draw(key)
        size = self.outer_samples * size_in_bytes(jax.eval_shape(lambda: self._draw_point(self._point_keys(key, 0))))
        if draws.key is None or size > _LARGEST_KEPT_BYTES or mesh.free_axes():
            return draws
        return Draws(None, batching.collect(lambda point: point, self.batch(draws).points))

    def batch(self, draws: Draws, used: jax.Array | None = None) -> "Batch":
        """The draws, ready for an oracle. With `used`, each point has only its first so many inner draws."""
        return Batch(self, LazyStack.drawn(self._draw_point, draws, self.outer_samples, self._point_keys), used)

    def warn_of_ignored_keys(self) -> bool:
        """Whether it warned."""
        warned = warn_if_key_is_ignored("sample_outer", self.problem.sample_outer)
        # Replayed from one trace, so that the faults and marks of sample_outer are not taken for sample_inner's.
        traced_xi = Traced(lambda key: draw_xi(self.problem, key), jax.eval_shape(jax.random.key, 0))
        return warned | warn_of_inner_sampler(self.problem, lambda: traced_xi(jax.random.key(0)), self.inner_samples)

    def _point_keys(self, key: chex.PRNGKey, index: Any) -> Tree:
        """One key to split, or with strata the pair of the outer and the inner key."""
        if self.strata is None:
            return jax.random.fold_in(key, index)
        outer_key, inner_key = jax.random.split(key)
        if self.outer_samples > 1:
            outer_key = stratified_key(outer_key, 0, index, self.outer_samples)
        return outer_key, jax.random.fold_in(inner_key, index)

    def _draw_point(self, keys: Tree) -> tuple[Tree, Draws]:
        outer_key, inner_key = jax.random.split(keys) if self.strata is None else keys
        xi = draw_xi(self.problem, outer_key)
        if self.lazy and self.problem.sample_inner_batch is None:
            return xi, Draws(inner_key, None)
        return xi, draw_etas(self.problem, inner_key, xi, self.inner_samples, _in_runs(self.strata))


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
        (xi, draws), sampler = point, self.sampler
        # A schedule stratifies just the draws that it uses.
        strata = sampler.strata if sampler.strata is None or self.used is None else self.used
        etas = read_etas(sampler.problem, xi, draws, sampler.inner_samples, _in_runs(strata))
        return xi, dataclasses.replace(etas, used=self.used)


def draw_xi(problem: CSOProblem, key: chex.PRNGKey) -> Tree:
    assert problem.sample_outer is not None
    return jax.tree.map(jnp.asarray, problem.sample_outer(key))


def draw_etas(
    problem: CSOProblem, key: chex.PRNGKey, xi: Tree, count: int, key_of: batching.KeyOf = jax.random.fold_in
) -> Draws:
    if problem.sample_inner_batch is None:
        return batching.draw_many(_sampler_at(problem, xi), key, count, key_of=key_of)
    return Draws(None, draw_stored(problem, key, xi, count))


def read_etas(
    problem: CSOProblem, xi: Tree, draws: Draws, count: int, key_of: batching.KeyOf = jax.random.fold_in
) -> InnerDraws:
    stack = LazyStack.drawn(_sampler_at(problem, xi), draws, count, key_of)
    return InnerDraws(stack, real=real_samples(problem, xi, count))


def warn_of_inner_sampler(problem: CSOProblem, make_xi: Callable[[], Tree], count: int) -> bool:
    """Warns if the inner sampler in use ignores its key, and says whether it did."""
    sample_batch = problem.sample_inner_batch
    if sample_batch is None:
        return warn_if_key_is_ignored("sample_inner", lambda key: _sampler_at(problem, make_xi())(key))
    return warn_if_key_is_ignored("sample_inner_batch", lambda key: sample_batch(key, make_xi(), count))


def _in_runs(strata: int | jax.Array | None) -> batching.KeyOf:
    """The keys of draws that form a Latin hypercube in each run of `strata`, and are independent between runs."""
    if strata is None or (isinstance(strata, int) and strata == 1):
        return jax.random.fold_in
    return lambda key, index: stratified_key(key, *jnp.divmod(jnp.asarray(index, jnp.int32), strata), strata)


def _sampler_at(problem: Any, xi: Tree) -> batching.Sampler:
    return lambda key: problem.sample_inner(key, xi)
