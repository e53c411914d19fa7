"""The steps of a deterministic search, with their budget and their record."""

import contextlib
import itertools
from collections.abc import Callable, Iterator

import jax
import numpy as np

from jaxcso._core.doubts import Failed
from jaxcso.minimizing._descent import Descent, Point
from jaxcso.minimizing._differences import Differences
from jaxcso.minimizing._exact import Exact, Objective
from jaxcso.minimizing._metrics import Metric
from jaxcso.minimizing._search import Search, Stop, fail
from jaxcso.minimizing._verdict import exact_differences, first_steps

MOST_SURVEYED = 256  # entries of x
ROUNDING = 'Rounding allows no less. Raise tolerance, or use float64: jax.config.update("jax_enable_x64", True).'


class Walk:
    def __init__(self, exact: Exact, search: Search, key: jax.Array) -> None:
        self.search, self.coordinates, self.region = search, search.coordinates, search.region
        self.is_small = self.coordinates.size <= MOST_SURVEYED
        self.objective = Objective(exact, self.coordinates, search.x, key)
        self.descent = Descent(self.at, self.coordinates, self.region)
        self._reserve = 0  # gradients that the steps must leave for measuring the error
        search.measure_hessian, search.is_sampled = self._hessian, False

    def start(self, name: str) -> Point:
        self.search.error = self.search.unknown() if self.is_small else None
        self.first = self.at(self.search.x)
        if self.first.doubts:
            fail(*self.first.doubts, first=f"The objective fails at {name}.")
        self.move_to(self.first)
        return self.first

    def at(self, x: np.ndarray) -> Point:
        search, budget, cost = self.search, self.search.budget, self.objective.cost
        if budget is not None and search.samples + cost > max(budget - self._reserve * cost, budget / 2):
            raise Stop("budget" if self._reserve else self.out_of_budget())
        point = self.objective(x)
        search.spend(self.objective.cost)
        return point

    def inside(self, x: np.ndarray) -> Point:
        return self.at(self.region.nearest(x))

    @contextlib.contextmanager
    def sparing(self) -> Iterator[None]:
        """The block ends early, rather than spend the gradients that measuring the error needs."""
        self._reserve = (16 + 4 * self.coordinates.size) * self.is_small
        try:
            yield
        except Stop as stop:
            if stop.ended != "budget" or not self.is_small:
                raise
        finally:
            self._reserve = 0

    def descend(
        self, point: Point, metric: Metric, most: int, pauses: Callable[[Point, Point], bool] | None = None
    ) -> tuple[Point, str]:
        """The last point, and why the steps ended before `most`. `pauses` sees the two ends of each."""
        taken = 0
        with self.sparing():
            for new in itertools.islice(self.descent.steps(point, metric), most):
                self.objective.is_loose &= point.value - new.value > 1e-3 * (self.first.value - new.value)
                before, point, taken = point, new, taken + 1
                self.move_to(point)
                if pauses is not None and pauses(before, point):
                    return point, "paused"
            return point, "" if taken == most else "stalled"
        return point, "budget"

    def move_to(self, point: Point) -> None:
        search = self.search
        search.x, search.value, search.value_error = point.x, point.value, self.rounding(point)
        search.error = search.unknown() if self.is_small else None
        search.state, search.extras = point.state, point.extras or {}
        search.record(point.gradient)

    def rounding(self, point: Point) -> float:
        """Of the value. Some of it is the same at every point nearby, and so escapes the measurement."""
        return 2 * self.descent.resolution(point.value)

    def is_lower(self, point: Point | None, other: Point) -> bool:
        return point is not None and point.value < other.value - self.descent.resolution(other.value)

    def sizes(self, x: np.ndarray) -> np.ndarray:
        sizes = np.maximum(np.abs(x), self.coordinates.epsilon**0.5 * np.abs(x - self.coordinates.start))
        return np.where(sizes > 0, sizes, self.descent.units)

    def differences(self, point: Point) -> Differences:
        """It measures the rounding about the point, too."""
        self.objective.is_loose = False
        differences = exact_differences(self.inside, point, self.sizes(point.x), self.coordinates.epsilon)
        self.descent.noise = differences.value_noise
        self.search.value_error = self.rounding(point)
        return differences

    def out_of_budget(self) -> str:
        if self.search.tolerance is not None:
            state = (
                f"The budget of {self.search.budget:,} draws ended while {self.search.furthest_from_tolerance()[1]}."
            )
            fail("budget", message=f"{state} Leave budget out, since a deterministic problem ends by itself.")
        return "budget"

    def _hessian(self, x: np.ndarray) -> np.ndarray:
        self.objective.is_loose, box, epsilon = False, self.region.for_differences(), self.coordinates.epsilon

        def function(x: np.ndarray) -> Point:
            return self.objective(box.nearest(x))

        differences = exact_differences(function, function(x), self.sizes(x), epsilon)
        survey = differences.survey(first_steps(self.sizes(x), epsilon), passes=3, clarity=epsilon**0.4)
        if survey.has_kink or differences.centre.doubts:
            raise Failed("The objective has a kink at params, or fails there, so it has no Hessian.", None, ("kink",))
        return survey.in_entries(survey.matrix)


def evaluate_exactly(exact: Exact, search: Search, key: jax.Array) -> None:
    tolerance, search.tolerance, search.budget = search.tolerance, None, None
    walk = Walk(exact, search, key)
    walk.objective.is_loose = False
    walk.differences(walk.start("x"))
    if tolerance is not None and search.value_error > tolerance[0]:
        fail("tolerance", message=f"The value has an error of {search.value_error:.2g}. {ROUNDING}")
