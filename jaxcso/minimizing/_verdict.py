"""How far a point is from the minimum of a deterministic objective: one measured Newton step, and its noise."""

import dataclasses
from collections.abc import Callable

import numpy as np

from jaxcso.minimizing._coordinates import Coordinates
from jaxcso.minimizing._descent import Point
from jaxcso.minimizing._differences import Differences
from jaxcso.minimizing._metrics import Dense, Metric
from jaxcso.minimizing._regions import Region

_MARGIN = 4  # on the noise, and on a Newton step, which is a third of the way to the minimum of x**4

Function = Callable[[np.ndarray], Point]


@dataclasses.dataclass(frozen=True)
class Verdict:
    error: np.ndarray
    floor: np.ndarray  # the part of it that no step removes
    gain: float  # a bound on the fall that is left
    value_noise: float
    metric: Metric  # to go on with
    is_contradicted: bool  # whether the gradient is not that of the value


def judge(
    objective: Function, point: Point, metric: Metric, region: Region, coordinates: Coordinates, sizes: np.ndarray
) -> Verdict:
    """A minimum is a root of z -> g(P(z)) + (z - P(z))/a, where g is the gradient and P projects onto the region.

    Inside the region that is g itself, and it asks for no point outside.
    """
    rates = region.step_sizes(np.minimum(1 / metric.diagonal, sizes / (np.abs(point.gradient) + 1e-100)))

    def normal_map(z: np.ndarray) -> Point:
        x = coordinates.rounded(inside := region.nearest(z))
        at = point if np.array_equal(x, point.x) else objective(x)
        return at._replace(x=x + (z - inside), gradients=at.gradients + (z - inside) / rates)

    aim = point.x - rates * point.gradient
    centre = normal_map(point.x + (aim - region.nearest(aim)))
    differences, value_noise = exact_differences(normal_map, centre, centre.x, sizes, coordinates)
    survey, epsilon = differences.survey(first_steps(sizes, coordinates), 3, 0.05), coordinates.epsilon
    curvatures, blurs, directions = survey.modes()
    is_flat, inside = np.abs(curvatures) <= blurs, region.nearest(centre.x)
    firm = directions[:, ~is_flat]
    inverse = survey.steps @ np.linalg.pinv(firm.T @ survey.matrix) @ firm.T @ survey.steps.T

    def reach(shifts: np.ndarray) -> np.ndarray:
        """How far x moves, in all, when z moves by these rows."""
        ends = [[region.nearest(centre.x + sign * shift) - inside for sign in (1, -1)] for shift in shifts]
        return np.linalg.norm(np.abs(np.reshape(ends, (-1, 2, sizes.size))).max(axis=1), axis=0)

    step, kinks = inverse @ centre.gradient, [chord for chord in survey.chords if chord.is_kink]
    accuracy = max(epsilon, point.accuracy / _MARGIN)  # relative to terms whose size the value suggests
    cancelled = (survey.steps @ firm * accuracy * np.sqrt(abs(point.value) / np.abs(curvatures[~is_flat]))).T
    floor = reach(_MARGIN * np.concatenate([differences.noise @ inverse.T, cancelled])) + epsilon * np.abs(point.x)
    floor += reach(np.array([2 * chord.step for chord in kinks]))
    chords = survey.steps @ firm * np.median(survey.sizes) / np.sqrt(np.maximum(np.abs(curvatures[~is_flat]), 1))
    if firm.size and not kinks:
        # One shorter chord shows each mode whose curvature fades near the minimum, as that of x**4 does.
        ahead, behind = (normal_map(centre.x + sign * chords.sum(axis=1) / 8) for sign in (1, -1))
        to_modes = firm.T @ survey.steps.T
        seen, expected = (
            to_modes @ (ahead.gradient - behind.gradient),
            (to_modes @ survey.in_entries(survey.matrix)) @ (ahead.x - behind.x),
        )
        floor += reach(2 * chords.T[seen * expected < expected**2 / 2])
    error = floor + reach(_MARGIN * step[None]) + np.abs(inside - point.x)

    for mode in directions[:, curvatures < -blurs].T[:3]:  # off a saddle, the objective keeps the lowest point tried
        for length in np.median(survey.sizes) * 4.0 ** np.arange(10):
            ends = [normal_map(centre.x + sign * length * survey.steps @ mode) for sign in (1, -1)]
            if any(abs(end.value - point.value) > 4 * value_noise + 16 * epsilon * abs(point.value) for end in ends):
                break
    is_open = survey.touched_by(directions[:, curvatures <= blurs], 30 * epsilon**0.5)
    if (is_far := _MARGIN * np.abs(step) > survey.spans).any() and not kinks:
        # Beyond the chords nothing was measured. On the way to an asymptote, the next step points the same way.
        beyond = normal_map(centre.x - _MARGIN * step)
        is_open |= is_far & (bool(beyond.doubts) | (inverse @ beyond.gradient * step > 0))
    is_open &= ~region.held(point.x, point.gradient, np.linalg.norm(differences.noise, axis=0))

    across = chords.sum(axis=1) * 3e-4 / epsilon**0.5
    ends = [region.nearest(point.x + sign * across) for sign in (1, -1)]
    is_contradicted = bool(firm.size) and contradicts(objective, point, ends, value_noise + epsilon * abs(point.value))
    matrix = survey.in_entries(directions * np.where(is_flat, 1.0, np.abs(curvatures)) @ directions.T)
    is_usable = (np.diag(matrix) > 0).all() and np.isfinite(matrix).all()
    gain = _MARGIN * abs(centre.gradient @ step) + sum(2 * chord.signal for chord in kinks)
    error, floor = np.where(is_open, np.inf, [error, floor])
    return Verdict(error, floor, gain, value_noise, Dense(matrix) if is_usable else metric, is_contradicted)


def first_steps(sizes: np.ndarray, coordinates: Coordinates) -> np.ndarray:
    return np.diag(_MARGIN * coordinates.epsilon**0.5 * sizes)


def exact_differences(
    function: Function, centre: Point | None, x: np.ndarray, sizes: np.ndarray, coordinates: Coordinates
) -> tuple[Differences, float]:
    """Differences about x, and a bound on the rounding of the value there.

    Rounding is what a smooth curve through a few close points leaves over. They lie to one side, as x may be on a kink.
    """
    epsilon, places = coordinates.epsilon, np.arange(8.0, 16.0)
    direction = epsilon**0.75 / 4 * sizes * np.random.default_rng(0).normal(1, 0.25, x.size)
    direction[1::3] *= -1
    left = np.zeros((1, 1 + x.size))
    for sign in (1, -1):
        points = [function(x + sign * place * direction) for place in places]
        if not any(point.doubts for point in points):
            table = np.array([[point.value, *point.gradient] for point in points])
            basis = np.linalg.qr(np.vander(places - places.mean(), 3), mode="complete")[0][:, 3:]
            left = basis.T @ (table - table[0]) / np.sqrt(basis.shape[1])
            break
    noise, centre = _MARGIN * float(np.linalg.norm(left[:, 0])), centre or function(x)
    return Differences(function, centre, left[:, 1:], epsilon, epsilon**-0.5, epsilon**0.25, 16 * noise), noise


def contradicts(objective: Function, point: Point, ends: list[np.ndarray], noise: float) -> bool:
    """Whether the value changes on the way to every end by far more, or less, than the slopes allow."""
    misses = []
    for end in map(objective, ends):
        first, last = (each.gradient @ (end.x - point.x) for each in (point, end))
        miss = 0 if end.doubts else end.value - point.value - (first + last) / 2
        misses.append(miss * (abs(miss) > 4 * abs(last - first) + 0.05 * abs(first) + 16 * noise))
    return misses[0] * misses[1] < 0
