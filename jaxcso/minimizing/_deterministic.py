"""Minimises a deterministic objective: descend, survey the place, and descend again if the survey shows a way."""

import itertools

import jax
import numpy as np

from jaxcso._core.doubts import Failed
from jaxcso.minimizing._descent import Descent, Point, Unbounded
from jaxcso.minimizing._exact import Exact, Objective
from jaxcso.minimizing._metrics import Limited, Metric, first_guess
from jaxcso.minimizing._search import Search, Stop, fail
from jaxcso.minimizing._verdict import Verdict, exact_differences, first_steps, judge

MOST_SURVEYED = 256  # entries of x
_MOST_ROUNDS = 100
_ROUNDING = 'Rounding allows no less. Raise tolerance, or use float64: jax.config.update("jax_enable_x64", True).'
_UNSETTLED = "The search did not settle. Start nearer, or pass budget to take the best point within so many draws."
_ROUND = 100  # steps between looks at the scales of a large x


class Deterministic:
    def __init__(self, exact: Exact, search: Search, key: jax.Array) -> None:
        self.search, self.coordinates, self.region = search, search.coordinates, search.region
        self.is_small = self.coordinates.size <= MOST_SURVEYED
        self.objective = Objective(exact, self.coordinates, search.x, key)
        self.descent = Descent(self._evaluate, self.coordinates, self.region)
        self._reserve = 0  # gradients that the descent must leave for the survey
        search.error, search.measure_hessian = search.unknown() if self.is_small else None, self._hessian

    def evaluate(self) -> None:
        search, self.objective.is_loose = self.search, False
        point = self._evaluate(search.x)
        if point.doubts:
            fail(*point.doubts, first="The objective fails at x.")
        noise = exact_differences(self.objective, point, point.x, self._sizes(point.x), self.coordinates)[1]
        search.value, search.value_error = point.value, noise + self.descent.resolution(point.value)
        if search.tolerance is not None and search.value_error > search.tolerance[0]:
            fail("tolerance", message=f"The value has an error of {search.value_error:.2g}. {_ROUNDING}")

    def minimise(self) -> str:
        if not self.is_small and self.search.tolerance is not None:
            raise ValueError(
                f"tolerance was given, but x0 has {self.coordinates.size:,} entries, and errors are measured for at "
                f"most {MOST_SURVEYED}. Leave it out, and pass budget or callback to stop early."
            )
        point = self._evaluate(self.search.x)
        if point.doubts:
            fail(*point.doubts, first="The objective fails at x0.")
        self._first_value = point.value
        self._move_to(point)
        metric = first_guess(self.descent.units, point.gradient, dense=self.is_small)
        try:
            return self._minimise_small(point, metric) if self.is_small else self._minimise_large(point, metric)
        except Unbounded:
            fail("unbounded")

    def _minimise_small(self, point: Point, metric: Metric) -> str:
        search, verdict, idle = self.search, None, 0
        for _ in range(_MOST_ROUNDS):
            before, (point, ended) = point, self._descend(point, metric, 30 + 4 * point.x.size, verdict is None)
            blocked_by, has_gained = self.descent.blocked_by, self._is_lower(point, before)
            idle = 0 if has_gained or verdict is None else idle + 1
            if verdict is not None and idle and (idle > 1 or (np.abs(point.x - before.x) <= verdict.floor).all()):
                search.error = verdict.error + np.abs(point.x - before.x)
                search.value_error = self.descent.resolution(point.value) + verdict.gain
                break
            verdict = self._judge(point, metric)
            best = self.objective.best
            if (
                best is not None
                and self._is_lower(best, point)
                and ended != "budget"
                and not self._explains(best, point, verdict)
            ):
                point, metric, verdict = best, verdict.metric, None
                self._move_to(point)
                continue
            search.error, metric = verdict.error, verdict.metric
            search.value_error = self.descent.resolution(point.value) + verdict.gain
            if search.is_within_tolerance():
                return "tolerance"
            if ended == "budget":
                return self._out_of_budget()
            if not blocked_by and (verdict.error <= 2 * verdict.floor).all() and np.isfinite(verdict.error).all():
                break
        else:
            fail("line_search", message=_UNSETTLED)
        if blocked_by and verdict.gain > 100 * self.descent.resolution(point.value):
            fail(*blocked_by, first="The objective still falls towards points at which it fails.")
        if search.tolerance is not None and not search.is_within_tolerance():
            remedy = (
                "The objective is flat along it. Pass bounds, add a penalty, or give that entry an infinite tolerance."
                if np.isinf(search.furthest_from_tolerance()[0])
                else _ROUNDING
            )
            fail("tolerance", message=f"{search.furthest_from_tolerance()[1]}. {remedy}")
        return "converged"

    def _explains(self, lower: Point, point: Point, verdict: Verdict) -> bool:
        return bool(point.value - lower.value <= verdict.gain and np.isfinite(verdict.error).all())

    def _minimise_large(self, point: Point, metric: Metric) -> str:
        """Each round tries fresh scales for the entries, and keeps them if they gain more."""
        differences, self.descent.noise = exact_differences(
            lambda x: self._evaluate(self.region.nearest(x)), point, point.x, self._sizes(point.x), self.coordinates
        )
        if not point.gradient.any():
            differences.chord(self.descent.units / 16)  # it feels for the edges of the plateau
            if (best := self.objective.best) is None or not self._is_lower(best, point):
                self.search.error = self.search.unknown()
                return "converged"
            self._move_to(point := best)
            metric = first_guess(self.descent.units, point.gradient, dense=False)
        for _ in range(_MOST_ROUNDS):
            first, (point, ended) = point, self._descend(point, metric, _ROUND - 10)
            late, (point, ended) = point, (point, ended) if ended else self._descend(point, metric, 10)
            blocked_by, rescaled = self.descent.blocked_by, self._rescaled(point)
            middle, (point, _) = point, self._descend(point, rescaled, 10)
            metric = rescaled if middle.value - point.value > late.value - middle.value else metric
            if not self._is_lower(point, first) or (ended and not self._is_lower(point, middle)):
                break
        else:
            fail("line_search", message=_UNSETTLED)
        if blocked_by:
            fail(*blocked_by, first="The objective still falls towards points at which it fails.")
        return "converged"

    def _descend(self, point: Point, metric: Metric, most: int, may_pause: bool = False) -> tuple[Point, str]:
        """The last point, and why the steps ended before `most`."""
        search, count = self.search, 0
        self._reserve = 12 + 4 * point.x.size if self.is_small else 0
        try:
            for count, new in enumerate(itertools.islice(self.descent.steps(point, metric), most), 1):  # noqa: B007
                self.objective.is_loose &= point.value - new.value > 1e-3 * (self._first_value - new.value)
                step, point = np.abs(new.x - point.x), new
                self._move_to(point)
                if may_pause and search.tolerance is not None and (step < search.tolerance / 4).all():
                    return point, "tolerance"
        except Stop as stop:
            if stop.ended != "budget" or not self.is_small:
                raise
            return point, "budget"
        finally:
            self._reserve = 0
        return point, "" if count == most else "stalled"

    def _evaluate(self, x: np.ndarray) -> Point:
        search, budget, cost = self.search, self.search.budget, self.objective.cost
        if budget is not None and search.samples + cost > max(budget - self._reserve * cost, budget / 2):
            raise Stop("budget" if self._reserve else self._out_of_budget())
        point = self.objective(x)
        search.spend(self.objective.cost)
        return point

    def _out_of_budget(self) -> str:
        if self.search.tolerance is not None:
            fail(
                "budget",
                message=f"The budget of {self.search.budget:,} draws ended while {self.search.furthest_from_tolerance()[1]}. "
                "Leave budget out, since a deterministic problem ends by itself.",
            )
        return "budget"

    def _move_to(self, point: Point) -> None:
        search = self.search
        search.x, search.value, search.value_error = point.x, point.value, self.descent.resolution(point.value)
        search.error, search.read_y = (
            search.unknown() if self.is_small else None,
            lambda: getattr(point.rest, "y", None),
        )
        search.record(point.gradient)

    def _is_lower(self, point: Point, other: Point) -> bool:
        return point.value < other.value - self.descent.resolution(other.value)

    def _sizes(self, x: np.ndarray) -> np.ndarray:
        sizes = np.maximum(np.abs(x), self.coordinates.epsilon**0.5 * np.abs(x - self.coordinates.start))
        return np.where(sizes > 0, sizes, self.descent.units)

    def _judge(self, point: Point, metric: Metric) -> Verdict:
        self.objective.is_loose = False
        verdict = judge(self._evaluate, point, metric, self.region, self.coordinates, self._sizes(point.x))
        if verdict.is_contradicted:
            fail("not_a_gradient")
        self.descent.noise = verdict.value_noise
        return verdict

    def _rescaled(self, point: Point) -> Limited:
        """Scales in which random steps change every entry of the gradient alike."""
        random, scales, level = np.random.default_rng(0), self._sizes(point.x) * self.coordinates.epsilon**0.25, None
        for _ in range(6):
            probes = [
                self._evaluate(self.region.nearest(point.x + scales * random.choice([-1, 1], scales.size)))
                for _ in range(2)
            ]
            if any(probe.doubts for probe in probes):
                scales, level = scales / 16, None
                continue
            energies = scales * np.sqrt(np.mean([(probe.gradient - point.gradient) ** 2 for probe in probes], axis=0))
            if not energies.any():
                break
            level = level or np.median(energies[energies > 0])
            scales = scales * np.sqrt(np.clip(level / (energies + 1e-300), 1 / 256, 256))
        return Limited((level or 1.0) / scales**2)

    def _hessian(self, x: np.ndarray) -> np.ndarray:
        self.objective.is_loose, box = False, self.region.for_differences()
        differences = exact_differences(
            lambda x: self.objective(box.nearest(x)), None, x, self._sizes(x), self.coordinates
        )[0]
        survey = differences.survey(first_steps(self._sizes(x), self.coordinates), 3, self.coordinates.epsilon**0.4)
        if survey.has_kink or differences.centre.doubts:
            raise Failed("The objective has a kink at params, or fails there, so it has no Hessian.", None, ("kink",))
        return survey.in_entries(survey.matrix)
