"""The checked hypergradient of an ordinary smooth problem, by Newton's method on the host.

`aid` compiles for seconds, since its one program must be ready for kinks, saddles and flat directions. Here the loops
are Python's, and only a few small programs are compiled. A result counts only if the matrix is clearly regular, the
derivatives bear a difference out, and further corrections to y and v no longer move it. All else is left to `aid`.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from jaxcso._backend import batching, sharding
from jaxcso._backend.batching import LazyStack
from jaxcso._backend.programs import Programs
from jaxcso._core import hardware, trees
from jaxcso._core.partition import Tree
from jaxcso.bilevel._batches import Batches, Stream
from jaxcso.bilevel._inner_problem import InnerProblem
from jaxcso.bilevel._landscape import FLAT_UNITS, Landscape, Linearised
from jaxcso.bilevel._linear import conjugate_gradient
from jaxcso.bilevel._losses import Losses
from jaxcso.bilevel._problem import BilevelProblem, is_constrained
from jaxcso.bilevel._state import BilevelState
from jaxcso.bilevel._vectors import MOST_DENSE_ENTRIES, Space, Vector
from jaxcso.bilevel.solvers._settled import ROUNDING_UNITS, default_accuracy
from jaxcso.minimizing._coordinates import Coordinates
from jaxcso.minimizing._inverses import CHUNK, Factor, Krylov, Preconditioner, Unsure

_MOST_STEPS, _MOST_HALVINGS = 40, 12
_NEAR = 0.05  # a correction, as a share of y, from which v is worth solving for
_REMEMBERED = 12  # solutions
_SLOW = 0.05  # a ratio of two corrections that calls for a new factor
_CG_ACCURACY = 0.1  # of each correction
_TIGHT = 0.1  # the goal of such corrections, as a share of the default accuracy
_NOISY = 0.01  # the largest error that rounding may leave. The error of the minimum then shows it

IsEnough = Callable[[float, float, np.ndarray, float], bool]  # the value and its last change, and the gradient's


class Local(NamedTuple):
    """At one x, y and v."""

    inner: Any
    imbalance: Any  # F
    product: Any  # F_y' v
    cross_term: Any  # F_x' v
    value: Any
    f_x: Any
    f_y: Any

    @property
    def gradient(self) -> np.ndarray:
        return self.f_x - self.cross_term


class Visit(NamedTuple):
    y: np.ndarray
    v: np.ndarray
    here: Local


class Solved(NamedTuple):
    y: np.ndarray
    v: np.ndarray
    value: float
    gradient: np.ndarray
    terms: float  # the size of the gradient's
    error: float  # as a share of that
    y_floats: Tree
    extras: Tree


def is_ordinary(problem: BilevelProblem, x: Tree, y: Tree) -> bool:
    dtypes = {leaf.dtype.name for leaf in jax.tree.leaves((x, y))}
    on_one_device = jax.sharding.get_abstract_mesh().empty and not sharding.shardings_in((x, y))
    is_plain = problem.inner_prox is None and not is_constrained(problem)
    return is_plain and on_one_device and dtypes in ({"float32"}, {"float64"})


class Smooth:
    def __init__(
        self, problem: BilevelProblem, programs: Programs, coordinates: Coordinates, first: BilevelState
    ) -> None:
        self._problem, self._programs, self._coordinates, self._first = problem, programs, coordinates, first
        self._epsilon, self._dtype = coordinates.epsilon, jax.tree.leaves(first.y_floats)[0].dtype
        self._is_symmetric = problem.inner_root is None
        self._compiled: dict[str, Any] = {}
        self._inverse: Any = None
        self._recent: collections.deque[tuple[np.ndarray, Solved]] = collections.deque(maxlen=_REMEMBERED)

    @property
    def work(self) -> int:
        return self._inverse.work

    def solve(self, x: np.ndarray, start: Solved | None, is_enough: IsEnough, *, tests_derivatives: bool) -> Solved:
        """`is_enough` may end costly corrections early."""
        self._x = self._coordinates.as_floats(x)
        with np.errstate(all="ignore"):
            if start is None:
                y = self._coordinates.flat(self._first.y_floats)
                self._inverse = Factor.unless_large(self._rows, y, self._is_symmetric, self._epsilon)
                if self._inverse is None and not self._is_symmetric:
                    raise Unsure
                self._inverse = self._inverse or Krylov(
                    self._rows, functools.partial(self._call, _by_cg), y, self._dtype
                )
            solved = self._correct(
                *(self._visit(y, 0 * y) if start is None else self._guess(x, start)), start, is_enough
            )
            self._recent.append((x, solved))
            if tests_derivatives:
                self._test_derivatives(solved.y)
        return solved

    def _guess(self, x: np.ndarray, start: Solved) -> Visit:
        """Where corrections are costly, a blend of recent solutions, if its loss is no higher.

        Its weights minimise the error from the solutions' own, and from their first two derivatives in x.
        """
        plain = self._visit(start.y, start.v)
        if self._inverse.is_exact:
            return plain
        points, solutions = zip(*self._recent, strict=True)
        ways = (np.array(points) - x) / self._coordinates.units()
        errors = _CG_ACCURACY**2 * np.array([each.error for each in solutions])  # a bound lies far above the error
        gram = (angles := ways @ ways.T) + angles**2 + np.diag(errors**2)
        scales = np.diag(gram) ** -0.5
        weights = scales * np.linalg.solve(gram * np.outer(scales, scales) + 1e-9 * np.eye(len(gram)), scales)
        blend = self._visit(*self._rounded(np.tensordot(weights / weights.sum(), [s[:2] for s in solutions], 1)))
        rounding = ROUNDING_UNITS * self._epsilon * abs(plain.here.inner)
        return blend if blend.here.inner <= plain.here.inner + rounding else plain

    def _visit(self, y: np.ndarray, v: np.ndarray) -> Visit:
        return Visit(y, v, self._at(y, v)[0])

    def _correct(self, y: np.ndarray, v: np.ndarray, here: Local, start: Solved | None, is_enough: IsEnough) -> Solved:
        """Each turn corrects y, and then, once y is near, v."""
        inverse, last_share, last_change = self._inverse, np.inf, np.inf
        goal = 4 * self._epsilon if inverse.is_exact else default_accuracy(self._epsilon) * _TIGHT
        # A saddle can arise along a direction that no correction takes, so a minimum gets a factor of its own.
        is_stale, needs_own, terms = start is None, self._is_symmetric, None
        for _ in range(_MOST_STEPS):
            if is_fresh := is_stale or not inverse.is_exact:
                inverse.renew(y)
            step, before = -inverse.solve(y, here.imbalance), here
            size = _norm(y * inverse.root) + np.sqrt(np.abs(here.inner)) / 32
            share = _norm(step * inverse.root) / size if step.any() else 0.0
            length, y, here = self._search(y, v, here, step, size, may_shorten=is_fresh)
            is_stale, last_share = share > max(_SLOW * last_share, self._epsilon**0.75), share
            if length < 1 or share > _NEAR:
                is_stale, last_change = True, np.inf
                continue
            if needs_own and not is_fresh:
                inverse.renew(y)
            is_fresh, needs_own = is_fresh or needs_own, False

            v = self._rounded(v + inverse.solve(y, here.f_y - here.product, transposed=True))
            here, reports = self._at(y, v)
            terms = self._terms(y, v, start) if terms is None else terms
            value, moved = here.value - v @ here.imbalance, _norm(here.gradient - before.gradient)
            change = max(moved and moved / max(terms, _norm(here.f_x), _norm(here.cross_term)), share)
            if not np.isfinite(change + value):
                raise Unsure
            rate = change / last_change if np.isfinite(last_change) else np.nan
            left = change * np.fmin(2 * rate, 1)
            has_stalled = rate > 0.5 and change < _NOISY and (is_fresh or change < self._epsilon**0.75)
            shift = abs(value - (before.value - v @ before.imbalance))
            if has_stalled or left <= goal or (not inverse.is_exact and is_enough(value, shift, here.gradient, moved)):
                return Solved(y, v, float(value), here.gradient, terms, max(left, self._epsilon), *reports)
            is_stale, last_change = is_stale or (rate > _SLOW and change > self._epsilon**0.75), change
        raise Unsure

    def _terms(self, y: np.ndarray, v: np.ndarray, start: Solved | None) -> float:
        """Of F_x' v, with generic weights that undo any cancellation."""
        root = self._inverse.root
        if start is not None and all(
            _norm((new - old) * root) < _NEAR * _norm(old * root) for new, old in [(y, start.y), (v, start.v)]
        ):
            return start.terms
        weights = np.random.default_rng(0).uniform(-1, 1, (2, v.size))
        return float(max(_norm(self._at(y, v * each)[0].cross_term) for each in weights))

    def _search(
        self, y: np.ndarray, v: np.ndarray, here: Local, step: np.ndarray, size: float, *, may_shorten: bool
    ) -> tuple[float, np.ndarray, Local]:
        """A loss must fall. For a root, the next correction must be shorter."""
        root = self._inverse.root
        for length in 0.5 ** np.arange(_MOST_HALVINGS if may_shorten else 1):
            there = self._at(ahead := self._rounded(y + length * step), v)[0]
            if self._is_symmetric:
                rounding = ROUNDING_UNITS * self._epsilon * (abs(here.inner) + size**2)
                is_better = there.inner <= here.inner + length * (step @ here.imbalance) / 8 + rounding
            else:
                again = _norm(self._inverse.solve(y, there.imbalance) * root)
                is_better = again <= (1 - length / 2) * _norm(step * root) + self._epsilon**0.6 * size
            if is_better and np.isfinite(there.imbalance).all():
                return length, ahead, there
        if may_shorten:
            raise Unsure
        return 0.0, y, here

    def _test_derivatives(self, y: np.ndarray) -> None:
        """<w, F> must change along u as the product with w says, at one of a few lengths."""
        root = self._inverse.root
        u = np.random.default_rng(0).uniform(-1, 1, y.size) / root
        w = self._rounded(u if self._is_symmetric else self._inverse.solve(y, u * root**2, transposed=True))
        here = self._at(y, w)[0]
        size = (_norm(y * root) + np.sqrt(np.abs(here.inner))) / y.size**0.5
        for power in (3, 2, 4):
            ahead, behind = (self._rounded(y + sign * self._epsilon ** (power / 8) * size * u) for sign in (1, -1))
            seen = w @ (self._at(ahead, w)[0].imbalance - self._at(behind, w)[0].imbalance)
            if abs(seen / (here.product @ (ahead - behind)) - 1) < self._epsilon**0.5:
                return
        raise Unsure

    def _at(self, y: np.ndarray, v: np.ndarray) -> tuple[Local, tuple[Tree, Tree]]:
        local, y_floats, extras = self._call(_local, y, v.astype(self._dtype))
        return Local(*(np.asarray(part, float) for part in local)), (y_floats, extras)

    def _rows(self, y: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        chunk = y.size if y.size <= MOST_DENSE_ENTRIES else CHUNK
        padded = np.zeros((-(-len(seeds) // chunk) * chunk, y.size), self._dtype)
        padded[: len(seeds)] = seeds
        return np.vstack([self._call(_rows, y, part) for part in padded.reshape(-1, chunk, y.size)])[: len(seeds)]

    def _rounded(self, vector: np.ndarray) -> np.ndarray:
        return vector.astype(self._dtype).astype(float)

    def _call(self, function: Any, y: np.ndarray, *others: Any) -> Any:
        """function(the landscape at x, y, *others), compiled."""

        def on_landscape(arguments: tuple[Any, ...]) -> Any:
            x, skeletons, like, y, *others = arguments
            with hardware.full_precision():
                inner = InnerProblem(Losses(problem, *skeletons), x, differentiable=True)
                stated = inner if problem.sample_inner is None else inner.as_stated(_first_batch(problem, "inner"))
                return function(Landscape(stated, Space(like, optax.tree.size(like))), Vector([y]), *others)

        problem, skeletons = self._problem, (self._coordinates.skeleton, self._first.y_rest)
        arguments = self._x, skeletons, self._first.y_floats, y.astype(self._dtype), *others
        if (name := function.__name__) not in self._compiled:
            self._compiled[name] = self._programs.find(("minimize", name), on_landscape, arguments)
        return self._compiled[name](arguments)


def _norm(vector: np.ndarray) -> Any:
    return np.linalg.norm(vector)


def _first_batch(problem: BilevelProblem, level: str) -> LazyStack:
    return Stream.of(problem, Batches(level)).fresh(jax.random.key(0))


def _local(landscape: Landscape, y: Vector, v: jax.Array) -> tuple[Local, Tree, Tree]:
    here, losses, tree = Linearised(landscape, y), landscape.inner.losses, landscape.space.tree(y)
    batch = None if losses.problem.sample_outer is None else _first_batch(losses.problem, "outer").take(0)
    (value, extras), (f_x, f_y) = jax.value_and_grad(losses.outer, (0, 1), has_aux=True)(landscape.inner.x, tree, batch)
    parts = here.gradient, *here.products(Vector([v])), f_x, f_y
    F, Jv, product, f_x, f_y = (trees.ravel(part)[0] for part in parts)
    return Local(landscape.value(y), F, product, Jv, value, f_x, f_y), tree, trees.widen(extras) or None


def _rows(landscape: Landscape, y: Vector, seeds: jax.Array) -> jax.Array:
    here = Linearised(landscape, y)
    return batching.collect(lambda seed: here.H(Vector([seed])).parts[0], LazyStack.given(seeds, len(seeds)))


def _by_cg(landscape: Landscape, y: Vector, b: jax.Array, sketch: Preconditioner, steps: Any) -> tuple[Any, ...]:
    here, (root, directions, gains) = Linearised(landscape, y), sketch
    solved = conjugate_gradient(
        lambda v: here.H(Vector([v / root])).parts[0] / root,
        b / root,
        steps,
        precondition=lambda r: r + gains * (directions @ r) @ directions,
        accuracy=_CG_ACCURACY,
        flat=FLAT_UNITS * landscape.epsilon,
    )
    assert solved.obstacle is not None
    is_short = solved.short_of_goal & ~solved.indefinite
    return solved.v / root, solved.taken, is_short, solved.obstacle.curvature, solved.obstacle.pull
