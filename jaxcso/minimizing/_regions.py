"""Where x may lie: a box, which may be infinite, or a convex set that is known by its projection."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxcso._core import checks
from jaxcso._core.partition import Tree
from jaxcso._core.protocol import check_like
from jaxcso.minimizing._coordinates import Coordinates
from jaxcso.minimizing._metrics import Dense, Metric

_MOST_FACES = 30  # that the search of a box visits
_MOST_PROJECTIONS = 2000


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

    def held(self, x: np.ndarray, gradient: np.ndarray, margin: Any = 0.0) -> np.ndarray:
        return np.zeros(x.shape, bool)

    def step_sizes(self, wanted: np.ndarray) -> np.ndarray:
        return np.full(wanted.shape, np.median(wanted))

    def may_resist(self, x: np.ndarray) -> np.ndarray:
        return np.ones(x.shape, bool)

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
        # A longer step than this would lose x in the rounding of the projection.
        steepness = np.linalg.norm(gradient) / (16 * np.linalg.norm(x) or np.inf)
        point, ahead, count = x, x, 0
        for _ in range(_MOST_PROJECTIONS):
            slope = gradient + metric.times(ahead - x)
            steepness = steepness or metric.diagonal.min()
            while True:
                move = (new := self.nearest(ahead - slope / steepness)) - ahead
                if not move @ metric.times(move) > steepness * (move @ move):
                    break
                steepness *= 2
            if np.abs(move).max() <= self.epsilon * np.abs(new).max() + accuracy * np.abs(new - x).max():
                return new
            count = 0 if move @ (new - point) < 0 else count + 1
            point, ahead = new, new + count / (count + 3) * (new - point)
        return point

    def response(self, x: np.ndarray, gradient: np.ndarray, metric: Dense, pushes: np.ndarray) -> np.ndarray:
        """Each push is tried at the size of them all, and both ways, since the set may resist only small ones."""
        size, centre = np.sqrt(len(pushes)), self.least(x, gradient, metric)
        ends = [[self.least(x, gradient + sign * size * push, metric) for sign in (1, -1)] for push in pushes]
        return np.abs(np.reshape(ends, (-1, 2, x.size)) - centre).max(axis=1) / size


Region: TypeAlias = Box | ConvexSet


def region_of(coordinates: Coordinates, bounds: Any, projection: Callable[[Tree], Tree] | None) -> Region:
    checks.function("projection", projection, "x", optional=True)
    if projection is not None:
        if bounds is not None:
            raise ValueError(
                "bounds and projection were both given, and one after the other does not project onto what they share. "
                "Pass one projection onto the whole set."
            )
        return ConvexSet(_on_vectors(coordinates, projection), coordinates.epsilon)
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


def _on_vectors(coordinates: Coordinates, projection: Callable[[Tree], Tree]) -> Callable[[np.ndarray], np.ndarray]:
    @jax.jit
    def project(floats: Tree) -> Tree:
        whole = coordinates.skeleton.fill(floats)
        projected = projection(whole)
        remedy = "Return the structure and shapes of x."
        check_like("projection returned an x", jax.tree.leaves(projected), jax.tree.leaves(whole), remedy, dtypes=False)
        return coordinates.skeleton.select(projected)

    return lambda x: coordinates.flat(project(coordinates.as_floats(x)))
