"""Quasi-Newton steps with a weak Wolfe line search, which also find a minimum at a kink (Lewis and Overton, 2013)."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxcso.bilevel.solvers._settled import ROUNDING_UNITS
from jaxcso.minimizing._coordinates import Coordinates
from jaxcso.minimizing._metrics import Metric
from jaxcso.minimizing._regions import Region

_MOST_TRIALS = 40
_GROWTH = 4  # of a step over any before it, so that none leaps over the minimum onto a plateau
_ENDLESS = 1e15


class Point(NamedTuple):
    x: np.ndarray
    values: np.ndarray  # one for each independent part of a sample, or just one
    gradients: np.ndarray
    doubts: tuple[str, ...] = ()
    state: Any = None  # of the estimator
    accuracy: float = 0.0  # of the gradient, relative to its terms, if the estimator measures it
    extras: Any = None
    solved: Any = None  # of the host's Newton's method

    @classmethod
    def failed(cls, x: np.ndarray, doubts: tuple[str, ...], parts: int = 1) -> "Point":
        return cls(x, np.full(parts, np.inf), np.zeros((parts, x.size)), doubts)

    @property
    def value(self) -> float:
        return float(self.values.mean())

    @property
    def gradient(self) -> np.ndarray:
        return self.gradients.mean(axis=0)


class Unbounded(Exception):
    """The objective falls without end."""


@dataclasses.dataclass
class Descent:
    objective: Callable[[np.ndarray], Point]
    coordinates: Coordinates
    region: Region
    noise: float = 0.0  # of the value, where that is known to be more than its rounding
    slack: float = 0.0  # by which the value may rise in a step that the slopes call good
    blocked_by: tuple[str, ...] = ()  # the doubts of a point that stood in the way of the last step

    def __post_init__(self) -> None:
        self.units, self._reach = self.coordinates.units(), 0.5
        self._first: tuple[Point, float] | None = None  # the first point that was left, and the fall from it

    def resolution(self, value: float) -> float:
        return max(self.noise, 4 * self.coordinates.epsilon * abs(value))

    def steps(self, point: Point, metric: Metric) -> Iterator[Point]:
        """Until the value no longer falls and the steps no longer shrink."""
        stalls, lowest, shortest = 0, point.value, np.inf
        while stalls < 3 + min(point.x.size - 1, 3):
            direction = self.region.direction(point.x, point.gradient, metric)
            if not (point.gradient @ direction < 0 and np.isfinite(direction).all()):
                return
            found, beyond = self._search(point, direction, lowest, metric.is_guess)
            if (taught := found or beyond) is None:
                return
            # Where no step is found, the point lies on a kink, and the other side of it has something to teach.
            metric.learn(taught.x - point.x, taught.gradient - point.gradient)
            if found is None:
                stalls += 2
                continue
            length = np.abs((found.x - point.x) / self.units).max()
            progress = found.value < lowest - self.resolution(lowest) or length < shortest / 2
            stalls, self._reach = 0 if progress else stalls + 1, max(self._reach, length)
            lowest, shortest = min(lowest, found.value), min(shortest, length)
            self._check_bounded(point, found)
            yield (point := found)

    def _search(
        self, start: Point, direction: np.ndarray, lowest: float, is_guess: bool
    ) -> tuple[Point | None, Point | None]:
        """A point that is lower, where the slope has eased; and the nearest one tried that is not lower."""
        low, high, best, beyond = 0.0, np.inf, start, None
        length = min(1.0, _GROWTH * self._reach / np.abs(direction / self.units).max())
        for trial in range(_MOST_TRIALS):
            x = self.coordinates.rounded(self.region.nearest(start.x + length * direction))
            step = x - start.x
            if not step.any() and is_guess and np.isinf(high):
                length *= _GROWTH
                continue
            fall = -start.gradient @ step
            is_known = np.array_equal(x, best.x) or (beyond is not None and np.array_equal(x, beyond.x))
            if is_known or (trial > 2 and high < np.inf and (1 - low / length) * fall < self.resolution(lowest) / 16):
                break
            point = self.objective(x)
            slope = point.gradient @ step
            self._notice_noise(start, point)
            ceiling = lowest + max(self.resolution(lowest), self.slack)
            if fall > 0 and (
                point.value < best.value - 1e-4 * fall or (point.value <= ceiling and slope <= 0.8 * fall)
            ):
                if slope >= -0.9 * fall:
                    self.blocked_by = ()
                    return point, beyond
                low, best = length, point
                self._check_bounded(start, point)
            else:
                high, beyond, self.blocked_by = length, None if point.doubts else point, point.doubts
                if point.doubts and high - low < low / 4:
                    break
            length = _GROWTH * length if np.isinf(high) else low + (high - low) * _share_of_way(best, beyond)
        return None if best is start else best, beyond

    def _notice_noise(self, start: Point, end: Point) -> None:
        """A change in the last digits that the slopes are far too faint to explain."""
        change, slopes = abs(end.value - start.value), np.abs([start.gradient, end.gradient] @ (end.x - start.x)).sum()
        if 4 * slopes < change < ROUNDING_UNITS * self.coordinates.epsilon * abs(start.value):
            self.noise = max(self.noise, change)

    def _check_bounded(self, before: Point, after: Point) -> None:
        """The value, the distance or the slope may be what grows without end, as for -exp(x), -log(x) and log(x)."""
        fall = before.value - after.value
        if fall <= self.resolution(after.value):
            return
        self._first = first, first_fall = self._first or (before, fall)
        total = first.value - after.value
        distance = np.abs((after.x - first.x) / self.units).max()
        slope, first_slope = (np.abs(point.gradient * self.units).max() for point in (after, first))
        is_steep = slope > _ENDLESS * (first_slope + first_fall) and fall > total / 1000
        if is_steep or distance > _ENDLESS or total > _ENDLESS * (abs(first.value) + first_fall):
            raise Unbounded


def _share_of_way(low: Point, high: Point | None) -> float:
    """Where the minimum may lie between two points: on the parabola of their slopes, or where their tangents meet."""
    if high is None:
        return 0.3
    step, rise = high.x - low.x, high.value - low.value
    first, last = low.gradient @ step, high.gradient @ step
    with np.errstate(all="ignore"):
        by_slopes, by_tangents, by_values = (
            first / (first - last),
            (rise - last) / (first - last),
            first / (first - rise),
        )
    if not 0 < by_tangents < 1:
        return float(np.clip(np.nan_to_num(by_values / 2, nan=0.5), 0.1, 0.5))
    return float(np.clip(by_slopes if abs(by_tangents - 0.5) < 0.15 else min(by_tangents, by_values), 0.01, 0.9))
