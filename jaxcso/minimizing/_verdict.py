"""How far a point is from the minimum of a deterministic objective: one measured Newton step, and its noise."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import scipy.optimize

from jaxcso.minimizing._coordinates import Coordinates
from jaxcso.minimizing._descent import Point
from jaxcso.minimizing._differences import Differences, Survey, contradicts
from jaxcso.minimizing._metrics import Dense, Metric
from jaxcso.minimizing._regions import Region
from jaxcso.minimizing._search import fail

_MARGIN = 4  # on the noise, and on a Newton step, which is a third of the way to the minimum of x**4
_PLACES, _FURTHER = np.arange(8.0, 16.0), 30  # of the points that measure the rounding
_JUMP = 100  # the slope's noise, over an entry's size, as a multiple of the value's

Function = Callable[[np.ndarray], Point]


@dataclasses.dataclass(frozen=True)
class Verdict:
    error: np.ndarray
    floor: np.ndarray  # the part of it that no step removes
    gain: float  # a bound on the fall that is left
    value_noise: float
    metric: Metric  # to go on with


def judge(
    objective: Function, point: Point, metric: Metric, region: Region, coordinates: Coordinates, sizes: np.ndarray
) -> Verdict:
    """A minimum is a root of z -> g(P(z)) + (z - P(z))/a, where g is the gradient and P projects onto the region.

    Inside the region that is g itself, and it asks for no point outside.
    """
    rates = region.step_sizes(np.minimum(1 / metric.diagonal, sizes / (8 * np.abs(point.gradient) + 1e-100)))
    aim, epsilon = point.x - rates * point.gradient, coordinates.epsilon
    feels_walls = region.may_resist(aim)  # or a plateau between two bounds would pass for a valley

    def normal_map(z: np.ndarray) -> Point:
        x = coordinates.rounded(inside := region.nearest(z))
        at = point if np.array_equal(x, point.x) else objective(x)
        beyond = (z - inside) * feels_walls
        return at._replace(x=x + beyond, gradients=at.gradients + beyond / rates)

    centre = normal_map(point.x + (aim - region.nearest(aim)))
    differences = exact_differences(normal_map, centre, sizes, epsilon)
    is_held = region.held(point.x, point.gradient, _MARGIN * np.linalg.norm(differences.noise, axis=0))
    steps = first_steps(sizes, epsilon)[:, ~is_held | is_held.all()]
    root = _Root(differences, differences.survey(steps, passes=3, clarity=0.05))
    across, noise = root.chords.sum(axis=1) * 3e-4 / epsilon**0.5, differences.value_noise + epsilon * abs(point.value)
    if contradicts(lambda x: objective(region.nearest(x)), point, across, noise):
        fail("not_a_gradient")
    for direction in root.ways_down(point.gradient * is_held, rates):  # the objective keeps the lowest point tried
        for length in 4.0 ** np.arange(10):
            if (
                not -64 * noise
                <= objective(region.nearest(point.x + length * direction)).value - point.value
                <= 4 * noise
            ):
                break

    def reach(shifts: np.ndarray) -> np.ndarray:
        """How far x moves, in all, when z moves by these rows."""
        ends = [[region.nearest(centre.x + sign * shift) - point.x for sign in (1, -1)] for shift in shifts]
        return np.linalg.norm(np.abs(np.reshape(ends, (-1, 2, sizes.size))).max(axis=1), axis=0)

    floor = reach(root.unseen(max(epsilon, point.accuracy / _MARGIN))) + epsilon * region.magnitudes(point.x)
    floor += _MARGIN * differences.haze
    error, floor = np.where(root.is_open() & ~is_held, np.inf, [floor + reach(_MARGIN * root.step[None]), floor])
    gain = _MARGIN * abs(centre.gradient @ root.step) + sum(2 * chord.signal for chord in root.kinks)
    return Verdict(error, floor, gain, differences.value_noise, root.metric(is_held / rates) or metric)


class _Root:
    """What a survey says of the root of its function."""

    def __init__(self, differences: Differences, survey: Survey) -> None:
        self.differences, self.function, self.centre = differences, differences.function, differences.centre
        self.survey, (self.curvatures, self.blurs, self.modes) = survey, survey.modes()
        self.kinks = [chord for chord in survey.chords if chord.is_kink]
        self.is_firm = np.abs(self.curvatures) > self.blurs
        firm = self.modes[:, self.is_firm]
        self.firm = survey.steps @ firm  # in the entries of x
        self._firm_matrix = firm.T @ survey.matrix @ firm
        self._lengths = 1 / np.linalg.norm(firm.T / survey.sizes, axis=1)  # of the modes, as far as the chords reach
        self.chords = self.firm * self._lengths
        self.inverse = survey.steps @ np.linalg.pinv(firm.T @ survey.matrix) @ self.firm.T

    @functools.cached_property
    def step(self) -> np.ndarray:
        return self.inverse @ self.centre.gradient

    def unseen(self, accuracy: float) -> np.ndarray:
        """In rows, the shifts of the root that the measurements would miss."""
        noise = self.differences.noise @ self.inverse.T
        # The gradient's accuracy is relative to the terms that cancel in it, whose size the value suggests.
        cancelled = (self.firm * accuracy * np.sqrt(abs(self.centre.value / self.curvatures[self.is_firm]))).T
        spans = [chord.step for chord in self.kinks] if self.kinks else self._fading()
        return np.vstack([_MARGIN * noise, _MARGIN * cancelled, *(_MARGIN * span for span in spans)])

    def _fading(self) -> list[np.ndarray]:
        """One shorter chord shows each mode whose curvature fades near the minimum, as that of x**4 does."""
        ahead, behind = (self.function(self.centre.x + sign * self.chords.sum(axis=1) / 8) for sign in (1, -1))
        seen, expected = (ahead.gradient - behind.gradient) @ self.firm, self._firm_matrix @ self._lengths / 4
        noise = _MARGIN * np.linalg.norm(self.differences.noise @ self.firm, axis=0)
        return list(self.chords.T[seen * np.sign(expected) + noise < np.abs(expected) / 2])

    def is_open(self) -> np.ndarray:
        """The entries for which nothing bounds the root."""
        survey, fuzz = self.survey, 30 * self.differences.epsilon**0.5
        if self.kinks:  # where several meet, the matrix may be singular by chance
            is_lost = [not chord.is_clear for chord in survey.chords]
            return survey.touched_by(np.eye(len(is_lost))[:, is_lost], fuzz)
        is_open = survey.touched_by(self.modes[:, self.curvatures <= self.blurs], fuzz)
        if (is_far := _MARGIN * np.abs(self.step) > survey.spans).any():
            # Beyond the chords nothing was measured. On the way to an asymptote, the next step points the same way.
            beyond = self.function(self.centre.x - _MARGIN * self.step)
            is_open |= is_far & (bool(beyond.doubts) | (self.inverse @ beyond.gradient * self.step > 0))
        return is_open

    def ways_down(self, pressure: np.ndarray, rates: np.ndarray) -> list[np.ndarray]:
        """That Newton's step cannot see: off a saddle, or along the kinks that have jammed the steps.

        The second is against the shortest mean of the gradients nearby, less what the bounds bear.
        """
        survey, size = self.survey, np.median(self.survey.sizes)
        if not self.kinks:
            concave = (size * survey.steps @ self.modes[:, self.curvatures < -self.blurs]).T[:3]
            return [*concave, *-concave]
        units, normals = np.where(pressure, rates**0.5, survey.units), np.diag(np.sign(pressure))[pressure != 0]
        gradients = np.array([end + pressure for chord in survey.chords for end in chord.ends]) * units
        gradients /= np.abs(gradients).max()
        table = np.vstack([np.column_stack([gradients, np.ones(len(gradients))]), np.pad(-normals, [(0, 0), (0, 1)])]).T
        shortest = table[:-1] @ scipy.optimize.nnls(table, np.eye(len(table))[-1], maxiter=50 * len(table))[0]
        return [-size * units * shortest / np.abs(shortest).max()] if np.abs(shortest).max() > 1e-9 else []

    def metric(self, more: np.ndarray) -> Dense | None:
        matrix = self.survey.convex(self.curvatures, self.modes, self.modes[:, ~self.is_firm]) + np.diag(more)
        return Dense(matrix) if (np.diag(matrix) > 0).all() and np.isfinite(matrix).all() else None


def first_steps(sizes: np.ndarray, epsilon: float) -> np.ndarray:
    return np.diag(_MARGIN * epsilon**0.5 * sizes)


def exact_differences(function: Function, centre: Point, sizes: np.ndarray, epsilon: float) -> Differences:
    """Rounding is what a smooth curve through a few close points leaves over. They lie to one side of any kink.

    Where rounding blurs the kink's place, the slope jumps among them, which the value's noise cannot explain.
    """
    direction = epsilon**0.75 / 4 * sizes * np.random.default_rng(0).uniform(0.5, 1.5, sizes.size)
    direction[1::3] *= -1
    left, haze = _left_over(_in_a_row(function, centre, direction)), 0 * sizes
    noise = np.linalg.norm(left, axis=0) * np.append(1, sizes)
    if noise[1:].max() > _JUMP * (noise[0] + epsilon * abs(centre.value)):
        further = _in_a_row(function, centre, _FURTHER * direction)[:, 1:]
        if further.any() and noise[1:].max() > _MARGIN * (np.ptp(further, axis=0) * sizes).max():
            left[:, 1:], haze = _left_over(further), _PLACES[-1] * _FURTHER * np.abs(direction)
    value_noise = _MARGIN * float(np.linalg.norm(left[:, 0]))
    return Differences(function, centre, left[:, 1:], epsilon, epsilon**-0.5, epsilon**0.25, value_noise, haze)


def _in_a_row(function: Function, centre: Point, direction: np.ndarray) -> np.ndarray:
    """The value and the gradient at each place, on a side where none fails. Or else zeros."""
    for sign in (1, -1):
        points = [function(centre.x + sign * place * direction) for place in _PLACES]
        if not any(point.doubts for point in points):
            return np.array([[point.value, *point.gradient] for point in points])
    return np.zeros((_PLACES.size, 1 + direction.size))


def _left_over(table: np.ndarray) -> np.ndarray:
    """Rows whose outer products add up to the covariance of the columns about a parabola."""
    basis = np.linalg.qr(np.vander(_PLACES - _PLACES.mean(), 3), mode="complete")[0][:, 3:]
    return basis.T @ (table - table[0]) / np.sqrt(basis.shape[1])
