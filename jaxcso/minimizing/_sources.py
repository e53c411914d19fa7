"""Sampled objectives, as compiled calls that each give the value and the gradient on one chunk of draws.

An outer point of a nested problem gets four blocks of inner draws, each a Latin hypercube. P1, P2 and P4 are the mean
objectives at single blocks, at pairs and at all four. The estimate is the jackknife's 2 P4 - P2.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcso._backend import batching, mesh
from jaxcso._backend.batching import LazyStack, Maximum
from jaxcso._backend.programs import Programs, programs_of
from jaxcso._backend.stratified import stratified_key
from jaxcso._core import checks, doubts, hardware, trees
from jaxcso._core.partition import Skeleton, Tree
from jaxcso._core.protocol import Estimator, checked_estimate
from jaxcso._tracing.fingerprints import fingerprint
from jaxcso._tracing.traced import Traced
from jaxcso.cso._oracle import CSOOracle
from jaxcso.cso._problem import CSOProblem, check_problem, most_stored
from jaxcso.cso._sampling import InnerDraws, NestedSampler, ends
from jaxcso.minimizing._coordinates import Coordinates

# The rows of a chunk's terms. Each is a value, followed by its gradient.
(
    ESTIMATE,  # 2 P4 - P2
    CORRECTION,  # P4 - P2
    REFINEMENT,  # the estimate, less the same at half the inner draws
    INNER_NOISE,  # half the difference between two independent estimates at half the inner draws
    EXHAUSTED,  # for points with four or more stored samples, all used: what REFINEMENT would be with only so many
    SINGLE,  # for points with four or more: what the estimate would gain from using one sample,
    PAIR,  # or two
    IS_SINGLE,  # whether the point has one sample,
    IS_PAIR,  # or two or three
) = range(_TERMS := 9)
_FEW_ENTRIES = 16


class Place(NamedTuple):
    """A chunk among the draws: from point `first` on, in a Latin hypercube of `size` outer points."""

    key: jax.Array
    group: Any
    first: Any
    size: Any


class Chunk(NamedTuple):
    terms: np.ndarray  # their means
    points: np.ndarray  # each point's estimate
    doubts: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Sampler:
    points: int
    cost: float  # the draws of a chunk
    draw: Callable[[Place], Tree]
    launch: Callable[[Place, Tree, np.ndarray], Any]  # starts on the draws at an x, and does not wait
    # The same for one row, P4 if it is plain and else the estimate. In a large x that costs far less.
    launch_lean: Callable[[Place, Tree, np.ndarray, bool], Any] | None = None

    def read(self, launched: Any) -> Chunk:
        terms, points, flags = jax.device_get(launched)
        terms = np.concatenate([terms, np.zeros((_TERMS - len(terms), terms.shape[1]))])
        return Chunk(
            terms,
            np.asarray(points, float),
            doubts.raised(flags) or (() if np.isfinite(terms).all() else ("not_finite",)),
        )


class Source:
    """Makes samplers. With `gradients` false, the terms are values alone."""

    largest_block = 0  # of inner draws; 0 where there are none to choose

    def __init__(self, coordinates: Coordinates, programs: Programs, gradients: bool) -> None:
        self._coordinates, self._programs, self._gradients = coordinates, programs, gradients
        self._stratified = True
        self._label: tuple[float, ...] = ()

    def cost(self, block: int) -> float:
        """The draws for one point."""
        raise NotImplementedError

    def sampler(self, key: jax.Array, points: int, block: int) -> Sampler:
        try:
            return self._compile(key, points, block)
        except (NotImplementedError, TypeError, ValueError):
            if not self._stratified:
                raise
        self._stratified = False  # `poisson` takes only the usual keys. Any other fault shows again.
        return self._compile(key, points, block)

    def _draw(self, place: Place, points: int, block: int) -> Tree:
        raise NotImplementedError

    def _points(
        self, place: Place, drawn: Tree, x: Tree, skeleton: Skeleton, points: int, block: int
    ) -> tuple[Callable[[Tree], Any], LazyStack]:
        """The chunk's points, and a function from one to its terms and its doubts."""
        raise NotImplementedError

    def _compile(self, key: jax.Array, points: int, block: int) -> Sampler:
        coordinates = self._coordinates

        def draw(place: Place) -> Tree:
            return mesh.with_automatic_axes(lambda place: self._draw(place, points, block), place)

        def measure(place: Place, drawn: Tree, x: Tree, skeleton: Skeleton) -> Any:
            terms_of, stack = self._points(place, drawn, x, skeleton, points, block)

            def at_point(point: Tree) -> Any:
                terms, flags = terms_of(point)
                return (terms, Maximum(flags)), terms[ESTIMATE]

            with hardware.full_precision():
                (terms, flags), estimates = batching.mean_and_stack(at_point, stack)
            return terms, estimates, flags.value

        label: Hashable = *self._label, points, block, self._stratified, self._gradients
        place = Place(key, *np.zeros(3, np.int32))
        draws = self._programs.find(("minimize: draw", label), draw, place)
        example = (
            place,
            draws(place._replace(size=np.int32(points))),
            coordinates.as_floats(coordinates.start),
            coordinates.skeleton,
        )
        terms = self._programs.find(
            ("minimize: measure", label), lambda given: mesh.with_automatic_axes(measure, *given), example
        )
        return Sampler(
            points,
            points * self.cost(block),
            draws,
            lambda place, drawn, x: terms((place, drawn, coordinates.as_floats(x), coordinates.skeleton)),
            self._lean(example, label, points, block),
        )

    def _lean(self, example: Tree, label: Hashable, points: int, block: int) -> Any:
        return None


class Nested(Source):
    def __init__(self, problem: CSOProblem, coordinates: Coordinates, gradients: bool) -> None:
        check_problem(problem)
        super().__init__(coordinates, programs_of(problem), gradients)
        stored = checks.LARGEST_COUNT if problem.sample_inner_batch is None else most_stored(problem)
        self._problem, self.largest_block = (
            _counted(problem, stored),
            min(2**16, 2 ** (-(-stored // 4) - 1).bit_length()),
        )
        x = coordinates.as_tree(coordinates.start)
        NestedSampler(self._problem, 1, 4).check(x if gradients else None)
        # A notebook may have changed a global that the functions read, since their programs were kept.
        one = Traced(lambda key: self._one_value(key, coordinates), jax.random.key(0))
        self._label = tuple(fingerprint(one))

    def cost(self, block: int) -> float:
        return 4 * block + 1

    def _lean(self, example: Tree, label: Hashable, points: int, block: int) -> Any:
        coordinates = self._coordinates
        if coordinates.size <= _FEW_ENTRIES or not self._gradients:  # it would not repay its compiling
            return None

        def measure(place: Place, drawn: Tree, x: Tree, skeleton: Skeleton, plain: jax.Array) -> jax.Array:
            def loss(oracle: CSOOracle, x: Tree, xi: Tree, etas: InnerDraws) -> Any:
                terms = _terms(oracle, x, xi, etas)
                return terms[ESTIMATE] - jnp.where(plain, terms[CORRECTION], 0), {}

            batch, oracle = (
                self._nested(place, points, block).batch(drawn),
                CSOOracle(self._problem, None, skeleton.fill),
            )
            with hardware.full_precision():
                gradient, info = oracle.mean_gradient(loss, x, batch)
            return trees.ravel((info.value, gradient))[0]

        lean = self._programs.find(
            ("minimize: lean", label), lambda given: mesh.with_automatic_axes(measure, *given), (*example, np.True_)
        )
        return lambda place, drawn, x, plain: lean(
            (place, drawn, coordinates.as_floats(x), coordinates.skeleton, np.bool_(plain))
        )

    def _one_value(self, key: jax.Array, coordinates: Coordinates) -> jax.Array:
        sampler = NestedSampler(self._problem, 1, 4)
        batch, oracle = sampler.batch(sampler.draw(key)), CSOOracle(self._problem, None, coordinates.skeleton.fill)
        (xi, etas), x = batch.read(batch.points.take(0)), jax.tree.map(jnp.ones_like, coordinates.floats)
        return oracle.outer(x, xi, oracle.inner(x, xi, etas))[0]

    def _nested(self, place: Place, points: int, block: int) -> NestedSampler:
        outer_strata, inner_strata = (place.size, block) if self._stratified else (1, 1)
        return NestedSampler(self._problem, points, 4 * block, outer_strata, inner_strata, first=place.first)

    def _draw(self, place: Place, points: int, block: int) -> Tree:
        return self._nested(place, points, block).draw(jax.random.fold_in(place.key, place.group))

    def _points(
        self, place: Place, drawn: Tree, x: Tree, skeleton: Skeleton, points: int, block: int
    ) -> tuple[Callable[[Tree], Any], LazyStack]:
        batch, oracle = self._nested(place, points, block).batch(drawn), CSOOracle(self._problem, None, skeleton.fill)
        flat, unravel = trees.ravel(x)

        def terms_of(point: Tree) -> Any:
            def twice(flat: jax.Array) -> tuple[jax.Array, jax.Array]:
                return (_terms(oracle, unravel(flat), *batch.read(point)),) * 2

            if not self._gradients:
                return twice(flat)[0][:, None], None
            gradients, values = jax.jacrev(twice, has_aux=True)(flat)
            return jnp.column_stack([values, gradients.astype(values.dtype)]), None

        return terms_of, batch.points


class Repeated(Source):
    """An estimator, called from a fresh state with many keys. Each call is a point."""

    def __init__(self, estimator: Estimator, coordinates: Coordinates, gradients: bool) -> None:
        super().__init__(coordinates, programs_of(estimator), gradients)
        self._estimator = estimator
        self._cost = 1.0 if estimator.mean_samples is None else float(np.mean(estimator.mean_samples(np.arange(1))))

    def cost(self, block: int) -> float:
        return self._cost

    def _draw(self, place: Place, points: int, block: int) -> Tree:
        return jax.random.fold_in(place.key, place.group)

    def _points(
        self, place: Place, drawn: Tree, x: Tree, skeleton: Skeleton, points: int, block: int
    ) -> tuple[Callable[[Tree], Any], LazyStack]:
        estimator, params = self._estimator, skeleton.fill(x)

        def terms_of(index: jax.Array) -> Any:
            key = stratified_key(drawn, 0, index, place.size) if self._stratified else jax.random.fold_in(drawn, index)
            state = estimator.init(params)
            gradient, _, info = checked_estimate(estimator.estimate(key, params, state), x, skeleton, state)
            row = trees.ravel(trees.widen((info.value, gradient if self._gradients else ())))[0]
            return row[None], jax.tree.map(lambda flag: jnp.any(flag).astype(row.dtype), info.doubts)

        return terms_of, LazyStack.computed(lambda index: place.first + jnp.int32(index), points)


class _Pooled(NamedTuple):
    mean: Tree
    plain: jax.Array
    jackknife: jax.Array
    of_halves: tuple[jax.Array, ...]


def _terms(oracle: CSOOracle, x: Tree, xi: Tree, etas: InnerDraws) -> jax.Array:
    def f(mean: Tree) -> jax.Array:
        return oracle.outer(x, xi, mean)[0]

    def pooled(etas: InnerDraws, depth: int) -> _Pooled:
        if depth == 0 or len(etas) == 1:
            return _Pooled(mean := oracle.inner(x, xi, etas), plain := f(mean), plain, ())
        a, b = pooled(etas[: len(etas) // 2], depth - 1), pooled(etas[len(etas) // 2 :], depth - 1)
        plain = f(mean := oracle.merge(a.mean, b.mean, 0.5))
        return _Pooled(mean, plain, 2 * plain - (a.plain + b.plain) / 2, (a.jackknife, b.jackknife))

    _, plain, estimate, (a, b) = pooled(etas, 2)
    terms = [estimate, estimate - plain, estimate - (a + b) / 2, (a - b) / 2]
    if etas.real is not None:
        has_four, (one, two) = etas.real >= 4, (pooled(ends(etas, size)[0], 1).jackknife for size in (1, 2))
        exhausted = jnp.where(etas.real < len(etas), terms[REFINEMENT], 0)
        terms += [jnp.where(has_four, term, 0) for term in (exhausted, one - estimate, two - estimate)]
        terms += [flag.astype(estimate.dtype) for flag in (etas.real == 1, (etas.real > 1) & ~has_four)]
        # Asked for half as many, a point would still use all that it has. So the refinements add up.
        terms[REFINEMENT] = estimate - pooled(ends(etas, len(etas) // 2)[0], 2).jackknife
    return jnp.stack(terms)


def _counted(problem: CSOProblem, stored: int) -> CSOProblem:
    """Logged data of one size as the special case of unequal sizes, so that it may be asked for more than it has."""
    sample_batch = problem.sample_inner_batch
    if sample_batch is None or stored == checks.LARGEST_COUNT:
        return problem
    return dataclasses.replace(
        problem,
        sample_inner_batch=functools.wraps(sample_batch)(lambda key, xi, m: sample_batch(key, xi, min(m, stored))),
        inner_count=problem.inner_count or (lambda xi: stored),
    )
