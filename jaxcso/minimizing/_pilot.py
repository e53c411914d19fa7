"""A fixed sample, as an objective: its minimum starts the search, and differences on it give the Hessian."""

import dataclasses

import numpy as np

from jaxcso._core import trees
from jaxcso.minimizing._coordinates import Coordinates
from jaxcso.minimizing._descent import Descent, Point
from jaxcso.minimizing._differences import Differences, Survey
from jaxcso.minimizing._groups import Group, Tail, measure
from jaxcso.minimizing._metrics import Dense, first_guess
from jaxcso.minimizing._regions import Region
from jaxcso.minimizing._search import Search, fail
from jaxcso.minimizing._sources import CORRECTION, ESTIMATE, Place, Sampler

PARTS = 8
_MOST_KEPT_BYTES = 2**30
_MOST_STEPS, _MOST_ROUNDS = 100, 5
_CHORD = 4  # standard errors of the sample's own minimiser


@dataclasses.dataclass(frozen=True)
class Model:
    """The objective's curvature near a point."""

    centre: np.ndarray
    survey: Survey
    metric: Dense  # positive definite
    whitening: np.ndarray  # takes a gradient to units in which the metric is the identity
    flat: np.ndarray  # the modes that are not measurably convex, in columns
    held: np.ndarray  # the entries that were left out, since a bound held them
    blur: float  # the metric's relative error

    def distance(self, step: np.ndarray) -> float:
        """In chords."""
        return float(
            np.abs(
                np.linalg.lstsq(
                    self.survey.steps * self.survey.sizes / self.survey.units[:, None], step / self.survey.units
                )[0]
            ).max()
        )


class Sample:
    def __init__(self, sampler: Sampler, parts: list[list[Place]], search: Search) -> None:
        self.sampler, self.parts, self._search = sampler, parts, search
        self._coordinates: Coordinates = search.coordinates
        first = sampler.draw(parts[0][0])
        fits = trees.size_in_bytes(first) * sum(map(len, parts)) <= _MOST_KEPT_BYTES
        self._kept = [[sampler.draw(place) for place in part] if fits else [] for part in parts]

    def groups(self, x: np.ndarray, tail: Tail | None = None) -> list[Group]:
        return [measure(self.sampler, part, x, tail, kept) for part, kept in zip(self.parts, self._kept, strict=True)]

    def at(self, x: np.ndarray, *, plain: bool = False) -> Point:
        """The jackknife subtracts, and so may fall without end on a fixed sample. The `plain` mean P4 cannot."""
        groups = self.groups(x := self._coordinates.rounded(x))
        if causes := tuple(dict.fromkeys(cause for group in groups for cause in group.doubts)):
            return Point(x, np.inf, np.zeros((len(groups), x.size)), causes)
        rows = np.stack([group.terms[ESTIMATE] - plain * group.terms[CORRECTION] for group in groups])
        return Point(x, float(rows[:, 0].mean()), rows[:, 1:], (), rows[:, 0])

    def minimise(self, x: np.ndarray) -> tuple[np.ndarray, Model]:
        """As far as the sample's noise makes worth while."""
        search, region = self._search, self._search.region
        descent = Descent(lambda x: self.at(x, plain=True), self._coordinates, region)
        point = descent.objective(x)
        if point.doubts:
            fail(*point.doubts, first="The objective fails at x0.")
        metric, steps = first_guess(descent.units, point.gradient, dense=True), None
        self._report(point)
        for _ in range(_MOST_ROUNDS):
            # Through a score function, the gradient is the derivative of the value only on average.
            descent.slack, before = _standard_error(point.rest), point
            for _, point in zip(range(_MOST_STEPS), descent.steps(before, metric), strict=False):  # noqa: B020
                self._report(point)
                descent.slack = _standard_error(point.rest)
                if (
                    np.abs(metric.times(region.direction(point.x, point.gradient, metric)))
                    < _standard_error(point.gradients) / 4
                ).all():
                    break
            model = self.model(point.x, steps, plain=True)
            metric, steps = Dense(model.metric.matrix), np.diag(model.survey.spans)
            lower = min(self._lowest, key=lambda each: each.value)
            if (lower.rest - point.rest).mean() < -5 * _standard_error(lower.rest - point.rest) - descent.resolution(
                point.value
            ):
                point = lower
                self._report(point)
            elif model.distance(region.least(point.x, point.gradient, metric) - point.x) < 0.5:
                break
        else:
            model = self.model(point.x, steps, plain=True)
        if descent.blocked_by and model.distance(region.least(point.x, point.gradient, metric) - point.x) > 1:
            fail(*descent.blocked_by, first="The objective still falls towards points at which it fails.")
        return point.x, model

    def survey(
        self, x: np.ndarray, steps: np.ndarray | None, region: Region, plain: bool, hold: bool
    ) -> tuple[Survey, np.ndarray, Point]:
        centre, epsilon = self.at(x, plain=plain), self._coordinates.epsilon
        noise = (centre.gradients - centre.gradient) / np.sqrt(len(self.parts) * (len(self.parts) - 1))
        held = region.held(x, centre.gradient, 3 * np.linalg.norm(noise, axis=0)) & hold
        if steps is None:
            steps = np.diag(
                0.05
                * np.where(
                    x != 0, np.maximum(np.abs(x), np.abs(x - self._coordinates.start) / 4), self._coordinates.units()
                )
            )
        self._lowest = [centre]

        def function(x: np.ndarray) -> Point:
            point = self.at(region.nearest(x), plain=plain)
            self._lowest = [min(self._lowest[0], point, key=lambda each: each.value)]
            return point

        differences = Differences(function, centre, noise, epsilon, _CHORD, 0.25)
        return differences.survey(steps if held.all() else steps[:, ~held], 2, 0.15), held & ~held.all(), centre

    def model(self, x: np.ndarray, steps: np.ndarray | None, *, plain: bool = False) -> Model:
        survey, held, centre = self.survey(x, steps, self._search.region, plain, True)
        curvatures, blurs, directions = survey.modes()
        is_flat = curvatures <= 2 * blurs
        sizes = np.where(np.abs(curvatures) > 2 * blurs, np.abs(curvatures), np.maximum(2 * blurs, 0.05))
        matrix = survey.in_entries(directions * sizes @ directions.T)
        # A held entry gets a curvature under which its own gradient would move it by its unit.
        own = np.where(
            held | (np.diag(matrix) <= 0),
            (np.abs(centre.gradient) + 1e-30) / self._coordinates.units(),
            1e-9 * np.diag(matrix),
        )
        whitening = survey.steps @ directions / np.sqrt(sizes)
        firm = (directions / np.sqrt(sizes))[:, ~is_flat]
        scatter = (firm.T @ (survey.parts - survey.matrix) @ firm) / np.sqrt(len(self.parts) * (len(self.parts) - 1))
        blur = np.sqrt((scatter**2).sum() / max(firm.shape[1], 1))
        return Model(x, survey, Dense(matrix + np.diag(own)), whitening, directions[:, is_flat], held, float(blur))

    def _report(self, point: Point) -> None:
        self._search.x, self._search.value = point.x, point.value
        self._search.record(point.gradient)


def _standard_error(rows: np.ndarray) -> np.ndarray:
    return rows.std(axis=0, ddof=1) / np.sqrt(len(rows))
