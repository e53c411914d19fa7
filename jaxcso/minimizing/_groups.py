"""Independent groups of draws, and what their scatter says of noise, bias and tails."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.special

from jaxcso.minimizing._sources import (
    CORRECTION,
    EXHAUSTED,
    IS_PAIR,
    IS_SINGLE,
    PAIR,
    REFINEMENT,
    SINGLE,
    Place,
    Sampler,
)

_ENOUGH_TO_STOP = 16  # groups. With fewer, a scatter that is small by chance would often end the run
_EXTREMES = 50
_USUAL = 1e-3  # of the mean distance from the median point. Nearer points are not told apart
FEWEST_DECIDING = 20  # points, for an interval
_HEAVIEST_TAIL = 0.7  # the Pareto shape above which means settle too slowly (Vehtari et al., 2024)


@dataclasses.dataclass(frozen=True)
class Group:
    """Chunks whose outer points form one Latin hypercube."""

    x: np.ndarray
    places: list[Place]
    terms: np.ndarray
    doubts: tuple[str, ...]


class Tail:
    """How far the points so far lie from the usual one, in the value and in the gradient."""

    def __init__(self) -> None:
        self._count, self._extremes = 0, np.zeros((0, 2))
        self._sums, self._squares = np.zeros(2), np.zeros(2)
        self._first: list[np.ndarray] = []
        self._scale: np.ndarray | None = None

    def add(self, points: np.ndarray) -> None:
        """A chunk has its own centre, since x moves from one to the next."""
        self._count, centre = self._count + len(points), np.median(points, axis=0)
        sizes = np.abs(points - centre)
        if self._scale is None:
            self._first.append(sizes)
            if self._count < 4 * _EXTREMES:
                return
            sizes = np.concatenate(self._first)
            self._scale = np.maximum(sizes.mean(axis=0), 1e-4 * np.abs(centre)) + 1e-100
        sizes = sizes / self._scale
        sizes = np.column_stack([sizes[:, 0], sizes[:, 1:].max(axis=1, initial=0)])
        self._extremes = np.sort(np.concatenate([self._extremes, sizes]), axis=0)[-5 * _EXTREMES :]
        sizes = np.clip(sizes, _USUAL**2, 1e120)
        self._sums, self._squares = self._sums + sizes.sum(axis=0), self._squares + (sizes**2).sum(axis=0)

    def deciding(self, points: float | None = None) -> float:
        """How many of so many points decide the mean, by Kish's effective size. Of a rare event, it is the count."""
        share = 1.0 if self._scale is None else float((self._sums**2 / self._squares).min()) / self._count
        return share * (self._count if points is None else points)

    def is_heavy(self, *, surely: bool = False) -> bool:
        """Any rare event has a heavy `shape`. `top` clears one of bounded size, and `band` one that was seldom met."""
        shape, top, band = self._shapes(self._count // (200 if surely else 50))
        return bool(((shape > (1.25 if surely else 1)) & (top > (0.8 if surely else 0.5)) & (band > 1)).any())

    def is_too_thin(self) -> bool:
        """Whether the draws met too few rare cases for an interval, or to show that their own tail is light."""
        shape, top, _ = self._shapes(self._count // 50)
        return self.deciding() < FEWEST_DECIDING or bool(((shape > 1.25) & (top > 1)).any())

    def _shapes(self, count: int) -> np.ndarray:
        """Hill's estimates over their limits: among so many points, among the largest ten, and in a band further in."""
        if (count := min(count, _EXTREMES)) < 10:
            return np.zeros((3, 2))
        logs, limit = np.log(np.maximum(self._extremes, _USUAL)), _HEAVIEST_TAIL * (_EXTREMES / count) ** 0.25
        shape, top = ((logs[-some:].mean(axis=0) - logs[-some - 1]) / limit for some in (count, 10))
        return np.stack([shape, top, (logs[-4 * count] - logs[-5 * count]) / np.log(5 / 4) / _HEAVIEST_TAIL])


def measure(
    sampler: Sampler, places: list[Place], x: np.ndarray, tail: Tail | None, kept: Sequence[object] = ()
) -> Group:
    """The next chunk runs while the last is read."""
    total, causes, pending = 0.0, set[str](), []
    for number in range(len(places) + 1):
        if number < len(places):
            place = places[number]
            pending.append(sampler.launch(place, kept[number] if kept else sampler.draw(place), x))
        if number:
            chunk = sampler.read(pending.pop(0))
            total, causes = total + chunk.terms, causes.union(chunk.doubts)
            if tail is not None and not chunk.doubts:
                tail.add(chunk.points)
    return Group(x, places, np.asarray(total) / len(places), tuple(sorted(causes)))


class Pool:
    """Weighted means over groups. The rows of `scatter` have outer products that add up to a mean's covariance."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self.chunks = sum(len(group.places) for group in groups)
        self.weights = np.array([len(group.places) for group in groups]) / self.chunks
        self.terms = np.stack([group.terms for group in groups])
        freedom = max((self.weights**2).sum() ** 2 / (self.weights**4).sum() - 1, 1)
        self._quantile = float(scipy.special.stdtrit(freedom, 0.975))  # Student's, for a 95% interval
        self.has_only_singles = bool(self.terms[:, IS_SINGLE, 0].min() > 0.999)  # then nothing measures the bias
        self.is_seasoned = len(groups) >= _ENOUGH_TO_STOP

    def column(self, term: int) -> np.ndarray:
        """Each group's value of a term."""
        return self.terms[:, term, :1]

    def mean(self, rows: np.ndarray) -> np.ndarray:
        return np.tensordot(self.weights, rows, 1)

    def scatter(self, rows: np.ndarray) -> np.ndarray:
        return ((rows - self.mean(rows)).T * self.weights / np.sqrt(np.maximum(1 - self.weights, 1e-9))).T

    def margins(self, rows: np.ndarray) -> np.ndarray:
        """The scatter, at the size of a 95% interval.

        Strata leave most of the noise in the tails, and a skewed mean is short of its rare large terms more often than
        Student's quantile allows. The extra width keeps about 90% covered for lognormal terms with a deviation of 2.
        """
        scatter = self.scatter(rows)
        skew = np.abs(((scatter / (np.linalg.norm(scatter, axis=0) + 1e-300)) ** 3).sum(axis=0))
        return scatter * (self._quantile + 4 * np.maximum(skew - 0.1, 0))

    def square(self, rows: np.ndarray) -> tuple[float, float]:
        """The squared length of the mean without its noise, and that of the noise."""
        noise = float((self.scatter(rows) ** 2).sum())
        return max(float((self.mean(rows) ** 2).sum()) - noise, 0.0), noise

    def bias_per_refinement(self, corrections: np.ndarray, refinements: np.ndarray) -> float:
        """What more inner draws would still add, for each unit of the last refinement.

        If P4 - P2 is half of P2 - P1, the bias falls like 1/m, and the refinements by four. If it is a larger share r,
        as under a heavy tail, both fall only by r.
        """
        (signal, noise), last = self.square(refinements), self.mean(corrections)
        if signal < 9 * noise or not signal:
            return 1 / 3
        before = 2 * last - self.mean(refinements)
        ratio = float(np.clip(last @ before / (before @ before + 1e-300), 0.5, 0.95))
        return 1 / 3 + (ratio / (1 - ratio) - 1 / 3) * min((ratio - 0.5) / 0.1, 1)

    def bias_of_value(self) -> tuple[float, float]:
        """All of it, and the part that surely no draw removes."""
        factor = self.bias_per_refinement(self.column(CORRECTION), self.column(REFINEMENT))
        if self.has_only_singles:
            return np.inf, np.inf
        stored = abs(float(self.mean(self.stored_biases()[:, 0])))
        lasting = stored * self.is_seen(self.stored_biases()[:, :1])
        return abs(factor * self.mean(self.column(REFINEMENT)).item()) + stored, lasting

    def is_seen(self, rows: np.ndarray) -> bool:
        signal, noise = self.square(rows)
        return signal > 16 * noise

    def stored_biases(self) -> np.ndarray:
        """Each group's measure of the bias that stored samples leave.

        A point with under four cannot measure its own, so the others show what so few samples do to them.
        """
        terms, (single, pair) = self.terms, self.mean(self.terms)[[IS_SINGLE, IS_PAIR], 0]
        if (others := 1 - single - pair) > 0.01:
            return terms[:, EXHAUSTED] / 3 - (single * terms[:, SINGLE] + pair * terms[:, PAIR]) / others
        return terms[:, CORRECTION] * (1 / 3 + 2 * single / max(pair, 1e-9))


def bound(noise: Any, bias: Any) -> Any:
    """A 95% bound, from that of the noise and an estimate of the bias, which may be too small by half."""
    return np.maximum(np.hypot(noise, 2 * bias), 0.85 * noise + 1.5 * bias)
