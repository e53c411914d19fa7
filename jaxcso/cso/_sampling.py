"""Turns keys into draws: outer points, each with its inner draws, of which only some may count."""

import dataclasses
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import chex
import jax
import jax.numpy as jnp

from jaxcso._backend import batching, mesh
from jaxcso._backend.batching import Draws, LazyStack
from jaxcso._backend.samplers import require_fresh_draws
from jaxcso._backend.stratified import stratified_key
from jaxcso._core import checks, trees
from jaxcso._core.partition import Tree, is_traced
from jaxcso._tracing.traced import Traced
from jaxcso.cso._problem import CSOProblem, check_problem, draw_stored, real_samples, require_derivative

_LARGEST_KEPT_BYTES = 2**28


@dataclasses.dataclass(frozen=True)
class InnerDraws:
    """The inner draws of one outer point. `len` counts them with any padding, and a slice gives some of them."""

    stack: LazyStack
    used: jax.Array | None = None  # only so many count at this step of a schedule
    real: jax.Array | None = None  # only so many are not padding; 0 stands for an `inner_count` that cannot be right

    def __len__(self) -> int:
        return self.stack.count

    @property
    def count(self) -> chex.Numeric:
        """How many are not padding."""
        return len(self) if self.real is None else self.real

    def filled(self) -> LazyStack:
        """The draws, with the last real one in place of the padding, on which `inner` might not be finite."""
        if self.real is None:
            return self.stack
        last = jnp.maximum(self.real - 1, 0)
        return LazyStack.computed(lambda index: self.stack.take(jnp.minimum(jnp.int32(index), last)), len(self))

    def spoiled_if_empty(self, result: Tree) -> Tree:
        """The result, or NaN with a NaN derivative if no draw is real."""
        return result if self.real is None else trees.scale(jnp.where(self.real >= 1, 1.0, jnp.nan), result)

    def __getitem__(self, part: slice) -> "InnerDraws":
        """With padding, a slice takes its share of the real draws, and at least one."""
        checks.instance("An index of etas", part, slice, "a slice, such as etas[:1]")
        chosen = range(len(self))[part]
        if not chosen or chosen.step != 1:
            raise ValueError(f"etas has {len(self)} draws, and got {part}. Take one or more consecutive draws.")
        if self.real is None:
            return InnerDraws(self.stack.section(chosen.start, len(chosen)))
        start, stop = (real_cut(self.real, place, len(self)) for place in (chosen.start, chosen.stop))
        return self._window(start, jnp.maximum(stop - start, jnp.minimum(self.real, 1)), len(chosen))

    def _window(self, start: chex.Numeric, real: jax.Array, size: int) -> "InnerDraws":
        return InnerDraws(LazyStack.computed(lambda index: self.stack.take(start + index), size), real=real)


def ends(etas: InnerDraws, size: int) -> tuple[InnerDraws, InnerDraws]:
    """The first and the last `size` real draws. Where there are too few, the two overlap."""
    if etas.real is None:
        return etas[:size], etas[-size:]
    real = jnp.minimum(etas.real, size)
    return etas._window(0, real, size), etas._window(etas.real - real, real, size)


def real_cut(real: jax.Array, place: int, size: int) -> jax.Array:
    """Where a cut at `place` of `size` falls among the real draws. Two or more leave some on both sides."""
    if place == size:
        return real
    share = Fraction(place, size).limit_denominator(checks.LARGEST_COUNT // size)  # so that the product fits
    return jnp.minimum(-(-real * share.numerator // share.denominator), jnp.maximum(real - 1, 0))


@dataclasses.dataclass(frozen=True)
class NestedSampler:
    """Draws n outer points with m inner draws each."""

    problem: CSOProblem
    outer_samples: int
    inner_samples: int
    outer_strata: int | jax.Array = 1  # each run of so many points is a Latin hypercube,
    inner_strata: int | jax.Array = 1  # and each run of so many of a point's draws
    lazy: bool = False  # whether inner draws wait until they are read, because only some will be
    first: int | jax.Array = 0  # the number of the first point, where a key's points are drawn in several batches

    @classmethod
    def checked(
        cls, problem: CSOProblem, outer_samples: int, inner_samples: int, stratified: bool = False, parts: int = 1
    ) -> "NestedSampler":
        """With `stratified`, a point's inner draws fall into `parts` runs that are independent of each other."""
        check_problem(problem)
        checks.instance("stratified", stratified, bool, "True or False")
        n, m = checks.count("outer_samples", outer_samples), checks.count("inner_samples", inner_samples)
        return cls(problem, n, m, n, -(-m // parts)) if stratified else cls(problem, n, m)

    @property
    def samples(self) -> float:
        return self.outer_samples * (self.inner_samples + 1.0)

    def draw(self, key: chex.PRNGKey) -> Draws:
        return batching.draw_many(self._draw_point, key, self.outer_samples, key_of=self._point_keys, for_mesh=True)

    def draw_to_keep(self, key: chex.PRNGKey) -> Draws:
        """The same draws, for many uses: so they are made now, unless they are very large or a mesh shares them."""
        draws = self.draw(key)
        point_size = trees.size_in_bytes(jax.eval_shape(lambda: self._draw_point(self._point_keys(key, 0))))
        if draws.key is None or self.outer_samples * point_size > _LARGEST_KEPT_BYTES or mesh.free_axes():
            return draws
        return Draws(None, batching.collect(lambda point: point, self.batch(draws).points))

    def batch(self, draws: Draws, used: jax.Array | None = None) -> "Batch":
        """The draws, ready for an oracle. With `used`, each point has only its first so many inner draws."""
        return Batch(self, LazyStack.drawn(self._draw_point, draws, self.outer_samples, self._point_keys), used)

    def check(self, x: Tree = None) -> None:
        require_fresh_draws("sample_outer", self.problem.sample_outer)
        # Replayed from one trace, so that the faults and marks of sample_outer are not taken for sample_inner's.
        traced_xi = Traced(lambda key: _draw_xi(self.problem, key), jax.eval_shape(jax.random.key, 0))
        check_at_a_point(self.problem, x, lambda: traced_xi(jax.random.key(0)), self.inner_samples)

    def _point_keys(self, key: chex.PRNGKey, index: Any) -> Tree:
        index = index if isinstance(self.first, int) and self.first == 0 else self.first + jnp.int32(index)
        outer_key, inner_key = jax.random.split(jax.random.fold_in(key, index))
        if is_traced(self.outer_strata):
            outer_key = _in_runs(self.outer_strata)(jax.random.fold_in(key, checks.LARGEST_COUNT), index)
        elif self.outer_strata > 1:  # the strata take the first number that no point has
            outer_key = _in_runs(self.outer_strata)(jax.random.fold_in(key, self.outer_samples), index)
        return outer_key, inner_key

    def _draw_point(self, keys: Tree) -> tuple[Tree, Draws]:
        outer_key, inner_key = keys
        xi = _draw_xi(self.problem, outer_key)
        if self.lazy and self.problem.sample_inner_batch is None:
            return xi, Draws(inner_key, None)
        return xi, draw_etas(self.problem, inner_key, xi, self.inner_samples, self.inner_strata)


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
        strata = sampler.inner_strata if self.used is None or sampler.inner_strata == 1 else self.used
        etas = read_etas(sampler.problem, xi, draws, sampler.inner_samples, strata)
        return xi, dataclasses.replace(etas, used=self.used)


def draw_etas(problem: CSOProblem, key: chex.PRNGKey, xi: Tree, count: int, strata: int | jax.Array = 1) -> Draws:
    if problem.sample_inner_batch is None:
        return batching.draw_many(_sampler_at(problem, xi), key, count, key_of=_in_runs(strata))
    return Draws(None, draw_stored(problem, key, xi, count))


def read_etas(problem: CSOProblem, xi: Tree, draws: Draws, count: int, strata: int | jax.Array = 1) -> InnerDraws:
    stack = LazyStack.drawn(_sampler_at(problem, xi), draws, count, _in_runs(strata))
    return InnerDraws(stack, real=real_samples(problem, xi, count))


def check_at_a_point(problem: CSOProblem, x: Tree, make_xi: Callable[[], Tree], count: int) -> None:
    """Refuses an inner sampler that ignores its key and, given x, an inner value that hides its derivative."""
    sample_batch = problem.sample_inner_batch
    if sample_batch is None:
        require_fresh_draws("sample_inner", lambda key: _sampler_at(problem, make_xi())(key))
    else:
        require_fresh_draws("sample_inner_batch", lambda key: sample_batch(key, make_xi(), count))

    def at_one_draw(key: chex.PRNGKey) -> None:
        xi = make_xi()
        eta = _sampler_at(problem, xi)(key) if sample_batch is None else trees.row(sample_batch(key, xi, count), 0)
        require_derivative(problem, x, xi, eta)

    if x is not None and problem.inner_mean is None:
        jax.eval_shape(at_one_draw, jax.random.key(0))


def batch_sizes(schedule: Callable[[jax.Array], Any], cap: int) -> Callable[[jax.Array], jax.Array]:
    """count -> m: the schedule rounded up and capped, or 0 where it is not positive."""
    checks.function("inner_samples", schedule, "count")
    first = schedule(jnp.zeros((), jnp.int32))
    if jnp.shape(first) != () or (not is_traced(first) and not first > 0):
        raise ValueError(
            f"The schedule inner_samples must give one positive number, but gave {first} at count 0. "
            "Counts start from 0, so write m_t = t as count + 1."
        )

    def whole(wanted: Any) -> jax.Array:
        wanted = jnp.ceil(jnp.asarray(wanted, float))
        return jnp.where(wanted >= 1, jnp.minimum(wanted.astype(jnp.int32), cap), 0)

    def in_integers(count: jax.Array) -> jax.Array:
        return whole(schedule(count))

    def in_floats(count: jax.Array) -> jax.Array:
        with jax.numpy_dtype_promotion("standard"):  # the schedule was written for an integer
            return whole(schedule(count.astype(float)))

    def without_overflow(count: jax.Array) -> jax.Array:
        # In int32, (count + 1)**2 wraps around from count 46,340. Floats only round, so a wide gap shows the wrap.
        exact, rounded = in_integers(count), in_floats(count)
        return jnp.where((exact < 1) | (jnp.abs(exact - rounded) > 1 + rounded // 1000), rounded, exact)

    try:
        jax.eval_shape(in_floats, jnp.zeros((), jnp.int32))
    except (TypeError, ValueError, IndexError):  # it needs an integer, as an index does
        return in_integers
    return without_overflow


def _draw_xi(problem: CSOProblem, key: chex.PRNGKey) -> Tree:
    assert problem.sample_outer is not None
    return jax.tree.map(jnp.asarray, problem.sample_outer(key))


def _in_runs(strata: int | jax.Array) -> batching.KeyOf:
    """The keys of draws that form a Latin hypercube in each run of `strata`, and are independent between runs."""
    if isinstance(strata, int) and strata == 1:
        return jax.random.fold_in
    return lambda key, index: stratified_key(key, *jnp.divmod(jnp.asarray(index, jnp.int32), strata), strata)


def _sampler_at(problem: Any, xi: Tree) -> batching.Sampler:
    return lambda key: problem.sample_inner(key, xi)
