"""Where x may lie: a box, which may be infinite, or a convex set that is known by its projection."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np
import scipy.ndimage
import scipy.sparse.csgraph

from jaxcso._core import checks
from jaxcso._core.partition import Tree
from jaxcso._core.protocol import check_like
from jaxcso.minimizing._coordinates import Coordinates
from jaxcso.minimizing._metrics import Dense, Metric

_MOST_FACES = 30  # that the search of a box visits
_MOST_PROJECTIONS = 2000
_OTHER_UNITS = 100  # the ratio of two step sizes
_MOST_PROBED = 1000  # entries of x


@dataclasses.dataclass(frozen=True)
class Box:
    low: np.ndarray
    high: np.ndarray

    def nearest(self, x: np.ndarray) -> np.ndarray:
        return np.clip(x, self.low, self.high)

    def held(self, x: np.ndarray, gradient: np.ndarray, margin: Any = 0.0) -> np.ndarray:
        """The entries that the gradient presses against a bound, by more than the margin."""
        pressed = ((x <= self.low) & (gradient > margin)) | ((x >= self.high) & (gradient < -margin))
        return pressed | (self.low == self.high)

    def step_sizes(self, wanted: np.ndarray) -> np.ndarray:
        """Those of a projected gradient step whose fixed points are the solutions."""
        return wanted

    def may_resist(self, x: np.ndarray) -> np.ndarray:
        """The entries that the projection of this point may change."""
        return self.nearest(x) != x

    def magnitudes(self, x: np.ndarray) -> np.ndarray:
        """To which the rounding of each entry is relative."""
        return np.abs(x)

    def for_differences(self) -> "Box":
        """One in which every entry can move."""
        is_fixed = self.low == self.high
        return Box(np.where(is_fixed, -np.inf, self.low), np.where(is_fixed, np.inf, self.high))

    def direction(self, x: np.ndarray, gradient: np.ndarray, metric: Metric) -> np.ndarray:
        """Newton's step in the entries that are free to take it. Its projection falls at first."""
        held = self.held(x, gradient)
        while (leaving := self.held(x, -(step := -metric.solve(gradient, ~held))) & ~held).any():
            held |= leaving
        return step

    def least(self, x: np.ndarray, gradient: np.ndarray, metric: Dense) -> np.ndarray:
        """The minimiser of the quadratic model about x."""
        point = x
        for _ in range(_MOST_FACES):
            slope = gradient + metric.times(point - x)
            step = self.direction(point, slope, metric)
            for length in 0.5 ** np.arange(30):
                move = self.nearest(point + length * step) - point
                if move @ (slope + metric.times(move) / 2) <= 0:
                    break
            is_exact, point = np.allclose(move, step, rtol=1e-9, atol=0), self.nearest(point + length * step)
            was_held = (step == 0) & (slope != 0)
            if is_exact and not (was_held & ~self.held(point, gradient + metric.times(point - x))).any():
                break
        return point

    def response(self, x: np.ndarray, gradient: np.ndarray, metric: Dense, pushes: np.ndarray) -> np.ndarray:
        """How far the minimiser x moves when each row is added to the gradient. Together they might free an entry."""
        free = ~self.held(x, gradient, np.sqrt((pushes**2).sum(axis=0)))
        return np.abs(metric.solve(pushes.T, free).T)


@dataclasses.dataclass(frozen=True)
class ConvexSet:
    nearest: Callable[[np.ndarray], np.ndarray]
    epsilon: float
    blocks: np.ndarray  # each entry's number. The projection seems to treat each block alone

    def held(self, x: np.ndarray, gradient: np.ndarray, margin: Any = 0.0) -> np.ndarray:
        return np.zeros(x.shape, bool)

    def step_sizes(self, wanted: np.ndarray) -> np.ndarray:
        """One for all, but for the blocks that are in far other units."""
        usual, own = np.median(wanted), scipy.ndimage.median(wanted, self.blocks, self.blocks)
        return np.where((own > _OTHER_UNITS * usual) | (usual > _OTHER_UNITS * own), own, usual)

    def may_resist(self, x: np.ndarray) -> np.ndarray:
        return np.ones(x.shape, bool)

    def magnitudes(self, x: np.ndarray) -> np.ndarray:
        return scipy.ndimage.maximum(np.abs(x), self.blocks, self.blocks)

    def for_differences(self) -> Box:
        return Box(np.array(-np.inf), np.array(np.inf))

    def direction(self, x: np.ndarray, gradient: np.ndarray, metric: Metric) -> np.ndarray:
        """Only a measured model is worth solving exactly."""
        return self.least(x, gradient, metric, 1e-6 if isinstance(metric, Dense) else 1e-2) - x

    def least(self, x: np.ndarray, gradient: np.ndarray, metric: Metric, accuracy: float = 1e-6) -> np.ndarray:
        """By accelerated projected steps, unless Newton's step stays in the set."""
        point = x - metric.solve(gradient, np.ones(x.shape, bool))
        if np.allclose(self.nearest(point), point, rtol=4 * self.epsilon, atol=0):
            return self.nearest(point)
        point = x
        if np.ptp(units := self.step_sizes(1 / metric.diagonal) ** 0.5):
            point = self._descend(point, x, gradient, metric, units, accuracy)
        # These steps then end at once, unless the projection ties some blocks after all.
        return self._descend(point, x, gradient, metric, np.ones(x.shape), accuracy)

    def _descend(
        self, point: np.ndarray, x: np.ndarray, gradient: np.ndarray, metric: Metric, units: np.ndarray, accuracy: float
    ) -> np.ndarray:
        # A longer step than this would lose x in the rounding of the projection.
        steepness = np.linalg.norm(gradient * units) / (16 * np.linalg.norm(x / units) or np.inf)
        steepness, ahead, count = steepness or (metric.diagonal * units**2).min(), point, 0
        for _ in range(_MOST_PROJECTIONS):
            slope = (gradient + metric.times(ahead - x)) * units**2
            while True:
                move = (new := self.nearest(ahead - slope / steepness)) - ahead
                if not np.isfinite(move).all():  # rounding has left the model without a minimum
                    return x
                if not move @ metric.times(move) > steepness * (move / units**2 @ move):
                    break
                steepness *= 2
            length, size, way = np.abs([move, new, new - x] / units).max(axis=1)
            if length <= self.epsilon * size + accuracy * way:
                return new
            count = 0 if move / units**2 @ (new - point) < 0 else count + 1
            point, ahead = new, new + count / (count + 3) * (new - point)
        return point

    def response(self, x: np.ndarray, gradient: np.ndarray, metric: Dense, pushes: np.ndarray) -> np.ndarray:
        """Each push is tried at the size of them all, and both ways, since the set may resist only small ones."""
        size, centre = np.sqrt(len(pushes)), self.least(x, gradient, metric)
        ends = [[self.least(x, gradient + sign * size * push, metric) for sign in (1, -1)] for push in pushes]
        return np.abs(np.reshape(ends, (-1, 2, x.size)) - centre).max(axis=1) / size


Region: TypeAlias = Box | ConvexSet


def free_directions(
    region: Region, x: np.ndarray, gradient: np.ndarray, margins: np.ndarray, spans: np.ndarray
) -> np.ndarray:
    """Columns that span the face against which the gradient presses x, even with an entry off by its margin.

    Each entry is pushed by its span, and one with none is left out.
    """
    is_tried = spans > 0
    axes, moves = np.diag(spans)[is_tried], []
    for push, span, margin in zip(axes, spans[is_tried], margins[is_tried], strict=True):
        aim = x - gradient * span**2 / (margin * span + np.abs(gradient) @ spans / 100 + 1e-100)
        centre = region.nearest(aim)
        moves += [(region.nearest(aim + sign * push) - centre)[is_tried] / spans[is_tried] for sign in (1, -1)]
    _, sizes, rows = np.linalg.svd(np.reshape(moves, (2 * len(axes), len(axes))), full_matrices=False)
    return (rows[sizes > 1e-3] @ axes).T


def region_of(coordinates: Coordinates, bounds: Any, projection: Callable[[Tree], Tree] | None) -> Region:
    checks.function("projection", projection, "x", optional=True)
    if projection is not None:
        if bounds is not None:
            raise ValueError(
                "bounds and projection were both given, and one after the other does not project onto what they share. "
                "Pass one projection onto the whole set."
            )
        nearest = _on_vectors(coordinates, projection)
        return ConvexSet(nearest, coordinates.epsilon, _blocks(nearest, coordinates))
    if bounds is None:
        bounds = None, None
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise TypeError(
            f"bounds is {checks.describe(bounds)}. Pass (low, high), each a number, None or a tree like x0, and "
            "not a pair for each entry."
        )
    has_pairs = coordinates.size == 2 and all(isinstance(side, tuple | list) and len(side) == 2 for side in bounds)
    if has_pairs and not (isinstance(bounds, tuple) and isinstance(coordinates.floats, tuple)):
        raise ValueError(
            f"bounds is {bounds}, which could be (low, high), or a pair for each entry as in SciPy. Pass (low, high) "
            "with arrays, such as (np.array([0, 1]), np.array([5, np.inf]))."
        )
    low = coordinates.spread("bounds[0], which holds all the lower bounds,", bounds[0], -np.inf)
    high = coordinates.spread("bounds[1], which holds all the upper bounds,", bounds[1], np.inf)
    if (crossed := np.flatnonzero((low > high) | (low == np.inf) | (high == -np.inf))).size:
        raise ValueError(
            f"bounds leave no room for {coordinates.names(crossed[:1])[0]}: from {low[crossed[0]]} to "
            f"{high[crossed[0]]}. Pass (low, high), with all the lower bounds first."
        )
    return Box(coordinates.rounded(low), coordinates.rounded(high))


def _blocks(nearest: Callable[[np.ndarray], np.ndarray], coordinates: Coordinates) -> np.ndarray:
    """Entries are tied if throwing one far out, either way, moves the other."""
    if coordinates.size > _MOST_PROBED:
        return np.zeros(coordinates.size, int)
    near = coordinates.start + coordinates.units() * np.random.default_rng(0).uniform(0.1, 0.3, coordinates.size)
    centre, throws = nearest(near), np.diag(1e8 * coordinates.units())
    ties = [(nearest(near + throw) != centre) | (nearest(near - throw) != centre) for throw in throws]
    return scipy.sparse.csgraph.connected_components(np.array(ties), directed=False)[1]


def _on_vectors(coordinates: Coordinates, projection: Callable[[Tree], Tree]) -> Callable[[np.ndarray], np.ndarray]:
    @jax.jit
    def project(floats: Tree) -> Tree:
        whole = coordinates.skeleton.fill(floats)
        projected = projection(whole)
        remedy = "Return the structure and shapes of x."
        check_like("projection returned an x", jax.tree.leaves(projected), jax.tree.leaves(whole), remedy, dtypes=False)
        return coordinates.skeleton.select(projected)

    return lambda x: coordinates.flat(project(coordinates.as_floats(x)))
