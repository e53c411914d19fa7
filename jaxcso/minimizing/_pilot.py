"""A fixed sample, as an objective: its minimum starts the search, and differences on it give the Hessian."""

import dataclasses
import functools
import itertools

import jax
import numpy as np

from jaxcso._core import trees
from jaxcso.minimizing._descent import Descent, Point
from jaxcso.minimizing._differences import Differences, Survey, contradicts, standard_error
from jaxcso.minimizing._groups import Group, Tail, measure
from jaxcso.minimizing._metrics import Dense, Limited
from jaxcso.minimizing._regions import Region, free_directions
from jaxcso.minimizing._search import Search, fail
from jaxcso.minimizing._sources import CORRECTION, ESTIMATE, Place, Sampler
from jaxcso.minimizing._stream import PARTS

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
    flat: np.ndarray  # the modes that are free and not measurably convex, in columns
    held: np.ndarray  # the entries that were left out, since a bound held them
    blur: float  # the metric's relative error

    @functools.cached_property
    def _to_chords(self) -> np.ndarray:
        survey = self.survey
        return np.linalg.pinv(survey.steps * survey.sizes / survey.units[:, None], 1e-6) / survey.units * ~self.held

    @property
    def is_hazy(self) -> bool:
        return self.blur > 0.2 or self.flat.size > 0

    def distance(self, step: np.ndarray) -> float:
        """In chords."""
        return float(np.abs(self._to_chords @ step).max())


class Sample:
    def __init__(self, sampler: Sampler, parts: list[list[Place]], search: Search) -> None:
        self.sampler, self.parts, self._search, self._coordinates = sampler, parts, search, search.coordinates
        self.cost, self.points = sampler.cost * sum(map(len, parts)), sampler.points * sum(map(len, parts))
        fits = trees.size_in_bytes(sampler.draw(parts[0][0])) * sum(map(len, parts)) <= _MOST_KEPT_BYTES
        self._kept = [[sampler.draw(place) for place in part] if fits else [] for part in parts]
        self._lowest: Point | None = None

    def groups(self, x: np.ndarray, tail: Tail | None = None) -> list[Group]:
        return [measure(self.sampler, part, x, tail, kept) for part, kept in zip(self.parts, self._kept, strict=True)]

    def at(self, x: np.ndarray, *, plain: bool = False) -> Point:
        """The jackknife subtracts, and so may fall without end on a fixed sample. The `plain` mean P4 does not."""
        x, lean = self._coordinates.rounded(x), self.sampler.launch_lean
        if lean is None:
            groups = self.groups(x)
            causes = tuple(dict.fromkeys(cause for group in groups for cause in group.doubts))
            rows = np.stack([group.terms[ESTIMATE] - plain * group.terms[CORRECTION] for group in groups])
        else:
            chunks = [
                [
                    lean(place, kept[number] if kept else self.sampler.draw(place), x, plain)
                    for number, place in enumerate(part)
                ]
                for part, kept in zip(self.parts, self._kept, strict=True)
            ]
            rows = np.stack([np.mean(part, axis=0, dtype=float) for part in jax.device_get(chunks)])
            causes = () if np.isfinite(rows).all() else ("not_finite",)
        if causes:
            return Point.failed(x, causes, len(rows))
        point = Point(x, rows[:, 0], rows[:, 1:])
        if plain and (self._lowest is None or point.value < self._lowest.value):
            self._lowest = point
        return point

    def minimise(self, x: np.ndarray, model: Model | None = None) -> Model:
        """As far as the sample's noise makes worth while. The model's centre is the minimiser."""
        region = self._search.region
        descent = Descent(functools.partial(self.at, plain=True), self._coordinates, region)
        if (point := descent.objective(x)).doubts:
            fail(*point.doubts, first=f"The objective fails {'on some draws' if model else 'at x0'}.")
        metric = Dense(model.metric.matrix) if model else Limited(descent.units, point.gradient)
        for number in range(_MOST_ROUNDS):
            start = point
            for point in itertools.chain([start], itertools.islice(descent.steps(start, metric), _MOST_STEPS)):
                self._search.x, self._search.value = point.x, point.value
                self._search.record(point.gradient)
                # Through a score function, the gradient is the derivative of the value only on average.
                descent.slack = float(standard_error(point.values))
                pull = metric.times(region.direction(point.x, point.gradient, metric))
                if (np.abs(pull) < standard_error(point.gradients) / 4).all():
                    break
            model = self.model(point.x, model, plain=True)
            self._check_gradient(point, model.survey)
            metric, lowest = Dense(model.metric.matrix), self._lowest or point
            distance = model.distance(region.least(point.x, point.gradient, metric) - point.x)
            if _is_lower(lowest, point, descent):
                point = lowest  # the chords have found a way off a plateau or a saddle
            elif distance < 0.5 or (number and not _is_lower(point, start, descent)):
                break
        if descent.blocked_by and distance > 1:
            fail(*descent.blocked_by, first="The objective still falls towards points at which it fails.")
        assert model is not None
        return model

    def model(self, x: np.ndarray, last: Model | None, *, plain: bool = False) -> Model:
        differences = self._differences(x, self._search.region, plain)
        gradient, steps = differences.centre.gradient, self._first_steps(x, last)
        region, margins = self._search.region, 3 * np.linalg.norm(differences.noise, axis=0)
        held = region.held(x, gradient, margins)
        held &= ~held.all()
        survey = differences.survey(steps[:, ~held], passes=2, clarity=0.15)
        curvatures, blurs, modes = whole = survey.modes()
        barred = modes[:, :0]
        if (curvatures <= 2 * blurs).any():  # which does no harm along a way that the region bars
            free, barred = survey.split(free_directions(region, x, gradient, margins, survey.spans))
            curvatures, blurs, modes = survey.modes(free)
        is_flat = curvatures <= 2 * blurs
        matrix = survey.convex(whole[0], whole[2], np.hstack([modes[:, is_flat], barred]))
        # A held entry gets a curvature under which its own gradient would move it by its unit.
        own = (np.abs(gradient) + 1e-30) / self._coordinates.units()
        matrix += np.diag(np.where(held | (np.diag(matrix) <= 0), own, 1e-9 * np.diag(matrix)))
        firm = modes[:, ~is_flat] / np.sqrt(curvatures[~is_flat])
        blur = np.linalg.norm(standard_error(firm.T @ survey.parts @ firm)) / np.sqrt(max(firm.shape[1], 1))
        return Model(x, survey, Dense(matrix), survey.whitening(matrix), modes[:, is_flat], held, float(blur))

    def hessian(self, x: np.ndarray, last: Model) -> np.ndarray:
        differences = self._differences(x, self._search.region.for_differences(), False)
        survey = differences.survey(self._first_steps(x, last), passes=2, clarity=0.15)
        return survey.in_entries(survey.matrix)

    def _differences(self, x: np.ndarray, region: Region, plain: bool) -> Differences:
        def function(x: np.ndarray) -> Point:
            return self.at(region.nearest(x), plain=plain)

        centre = function(x)
        noise = (centre.gradients - centre.gradient) / np.sqrt(PARTS * (PARTS - 1))
        return Differences(function, centre, noise, self._coordinates.epsilon, _CHORD, 0.25)

    def _first_steps(self, x: np.ndarray, last: Model | None) -> np.ndarray:
        sizes = np.maximum(np.abs(x), np.abs(x - self._coordinates.start) / 4)
        steps = np.where(x != 0, sizes, self._coordinates.units()) / 20
        return np.diag(steps if last is None else np.where(last.survey.good_steps > 0, last.survey.good_steps, steps))

    def _check_gradient(self, point: Point, survey: Survey) -> None:
        """Short chords show a small error of the gradient, and long ones the jumps of a value that has no slope."""

        def function(x: np.ndarray) -> Point:
            return self.at(self._search.region.nearest(x), plain=True)

        chords, random = np.diag(survey.good_steps), np.random.default_rng(0)
        for length in (1 / 32, 1 / 2, 8, 32, 128):
            step = length * chords @ random.choice([-1, 1], chords.shape[1]) / chords.shape[1]
            if contradicts(function, point, step, 4 * self._coordinates.epsilon * np.abs(point.values).max()):
                fail("not_a_gradient")


def _is_lower(point: Point, other: Point, descent: Descent) -> bool:
    falls = other.values - point.values
    return bool(falls.mean() > 5 * standard_error(falls) + descent.resolution(other.value))
