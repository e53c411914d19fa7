"""Ways out of a poor local minimum, of which a validation loss often has several."""

import contextlib
import itertools
from collections.abc import Iterator

import numpy as np

from jaxcso.minimizing._descent import Descent, Point, Unbounded
from jaxcso.minimizing._metrics import Limited
from jaxcso.minimizing._walk import Walk

_FADED = 0.01  # of the steepest slope that an entry has had
_MOST_RETURNS, _MOST_STEPS, _TRIAL_STEPS = 5, 300, 30
_MOST_SCANNED = 4  # entries of x
_SCAN = np.array([1 / 8, 1 / 4, 1 / 2, 1, 2])  # shares of an entry's size, or of the way that it has come
_FURTHER = np.array([1, 2, 4, 8])  # near zero those say little, as the entry may be a logarithm


def descend_roughly(walk: Walk, point: Point) -> tuple[Point, Limited]:
    """Until the fall slows. An entry may then have run out onto a plateau, as a log penalty does, and be wanted back.

    Its slope is too faint to bring it there, so it starts again from where that faded.
    """
    metric, steepest, edges = Limited(walk.descent.units, point.gradient), np.abs(point.gradient), point.x.copy()
    values: list[float] = []

    def has_slowed(before: Point, after: Point) -> bool:
        np.maximum(steepest, np.abs(after.gradient), out=steepest)
        np.copyto(edges, after.x, where=np.abs(after.gradient) > _FADED * steepest)
        values.append(after.value)
        return len(values) > 5 and values[-4] - after.value < 1e-4 * (walk.first.value - after.value)

    for _ in range(_MOST_RETURNS):
        values.clear()
        point, ended = walk.descend(point, metric, _MOST_STEPS, has_slowed)
        is_stranded = (np.abs(point.x - edges) > walk.descent.units) & (point.gradient * (point.x - edges) > 0)
        if (
            ended == "budget"
            or not is_stranded.any()
            or (start := walk.inside(np.where(is_stranded, edges, point.x))).doubts
        ):
            break
        descent, fresh = Descent(walk.at, walk.coordinates, walk.region), Limited(walk.descent.units, start.gradient)
        trials = itertools.chain([start], itertools.islice(descent.steps(start, fresh), _TRIAL_STEPS))
        if (lower := next((each for each in trials if walk.is_lower(each, point)), None)) is None:
            break
        walk.descent, metric = descent, fresh
        walk.move_to(point := lower)
    return point, metric


def lower_valley(walk: Walk, point: Point) -> Point | None:
    """The floor of a lower valley, along an axis.

    Where the solves are iterative, they get ever dearer on the way out, so each side gets a share of the work so far.
    """
    objective, allowance = walk.objective, walk.objective.work / 4
    kept, ceiling = objective.best, max(walk.first.value, _doubled(point.value))
    with objective.scouting(), walk.sparing():
        for entry, sign in itertools.product(range(point.x.size) if point.x.size <= _MOST_SCANNED else (), (1, -1)):
            limit = objective.work + allowance
            for x in _along_axis(walk, point, entry, sign):
                if (seen := walk.at(x)).doubts:
                    break
                if walk.is_lower(seen, point) or seen.gradient @ (x - point.x) < -walk.descent.resolution(point.value):
                    if walk.is_lower(floor := _floor_below(walk, seen, point.value), point):
                        return floor
                    if floor is None or not walk.is_lower(floor, seen):
                        break
                if seen.value > ceiling or objective.work > limit:
                    break
    objective.best = kept
    return None


def _along_axis(walk: Walk, point: Point, entry: int, sign: int) -> Iterator[np.ndarray]:
    """New points, ever further out. An entry that has kept its sign may need it, and keeps it."""
    start, last = walk.first.x, point.x
    reach = max(abs(point.x[entry]), abs(point.x[entry] - start[entry]))
    for distance in [*_SCAN * reach, *_FURTHER[2 * reach < _FURTHER]]:
        x = walk.region.nearest(point.x + np.eye(start.size)[entry] * sign * distance)
        if x[entry] * point.x[entry] <= 0 and x[entry] * start[entry] <= 0 and start[entry] != 0:
            return
        is_start = np.allclose(x, start, 0, 1e-6 * reach)
        if is_start and walk.first.value > _doubled(point.value):
            return
        if not (is_start or np.array_equal(x, last)):
            yield (last := x)


def _doubled(value: float) -> float:
    """Where a scan gives up. For a negative value, that is zero."""
    return value + abs(value)


def _floor_below(walk: Walk, point: Point, rival: float) -> Point | None:
    """Or where the fall all but stops above `rival`. None if it has no end, or leads to points that fail."""
    descent, path = Descent(walk.at, walk.coordinates, walk.region), [point]
    with contextlib.suppress(Unbounded):
        for floor in itertools.islice(descent.steps(point, Limited(descent.units, point.gradient)), _MOST_STEPS):
            path = [*path[-3:], floor]
            if len(path) > 3 and path[0].value - floor.value < (floor.value - rival) / 1000:
                break
        return None if descent.blocked_by else path[-1]
    return None
