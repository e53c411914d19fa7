"""Second derivatives from differences of gradients, with each step as long as the noise needs and the curve allows."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.linalg

from jaxcso.minimizing._descent import Point

_MOST_TRIES = 14
_LEAP = 16  # from one length to the next
_UNDERFLOW = 1e-30  # a search gets this far at a kink where x and the value are both zero
_VISIBLE = 4  # times its blur, for a change to count


class Chord(NamedTuple):
    """Across a point. Sizes are products with the step, and so in units of the value."""

    step: np.ndarray  # half the chord
    changes: np.ndarray  # half the change of the gradient, for each part of the sample
    signal: float
    blur: float  # the signal's uncertainty, from noise and from bending
    is_kink: bool = False
    ends: tuple[np.ndarray, ...] = ()  # the gradients there

    @property
    def clarity(self) -> float:
        return -1.0 if np.isinf(self.blur) else self.signal / (self.blur or 1.0)

    @property
    def holds_a_turn(self) -> bool:
        """Whether the slope changes its sign, clearly on both sides."""
        return bool(self.ends) and min(self.ends[0] @ self.step, -self.ends[1] @ self.step) > self.signal / 64 > 0

    @property
    def is_clear(self) -> bool:
        return self.is_kink or self.clarity >= 2


class Survey:
    """The Hessian in a basis of chords, each scaled so that its signal is about 1."""

    def __init__(self, chords: list[Chord], first: "Survey | None" = None) -> None:
        self.chords = chords
        self.sizes = np.sqrt([max(chord.signal, _VISIBLE * chord.blur) or 1.0 for chord in chords])
        self.steps = np.stack([chord.step for chord in chords], axis=-1) / self.sizes
        self.parts = self.steps.T @ (np.stack([chord.changes for chord in chords], axis=-1) / self.sizes)
        self.blurs = np.array([0 if chord.is_kink else chord.blur for chord in chords]) / self.sizes**2
        # The first survey's chords follow the axes, and so give each entry of x its unit and a step that suits it.
        self.units: np.ndarray = first.units if first else np.abs(self.steps).max(axis=1)
        self.units[self.units == 0] = 1
        self.good_steps: np.ndarray = (
            first.good_steps if first else np.abs([c.step * c.is_clear for c in chords]).max(axis=0)
        )

    @property
    def spans(self) -> np.ndarray:
        """How far the chords reach in each entry."""
        return np.abs(self.steps * self.sizes).max(axis=1)

    def in_entries(self, matrix: np.ndarray) -> np.ndarray:
        """A quadratic form, from the basis of the chords to that of x."""
        inverse = np.linalg.pinv(self.steps / self.units[:, None]) / self.units
        return inverse.T @ ((matrix + matrix.T) / 2) @ inverse

    def convex(self, curvatures: np.ndarray, modes: np.ndarray, flat: np.ndarray) -> np.ndarray:
        """A Hessian in the basis of x to take steps with. Along `flat` it is as steep as along an axis."""
        flat = np.linalg.qr(self.steps @ flat / self.units[:, None])[0] / self.units[:, None]
        return self.in_entries(modes * np.abs(curvatures) @ modes.T) + flat @ flat.T

    def whitening(self, matrix: np.ndarray) -> np.ndarray:
        """Columns that span the chords, and on which this quadratic form is the identity."""
        basis = np.linalg.qr(self.steps / self.units[:, None])[0] * self.units[:, None]
        curvatures, modes = np.linalg.eigh(basis.T @ matrix @ basis)
        return basis @ modes / np.sqrt(np.maximum(curvatures, 1e-12 * curvatures.max()))

    def touched_by(self, directions: np.ndarray, fuzz: float) -> np.ndarray:
        """The entries of x that take part in any of these modes."""
        shares = np.abs(self.steps @ directions) / self.units[:, None]
        return (shares > fuzz * shares.max(axis=0, initial=0)).any(axis=1)

    @property
    def matrix(self) -> np.ndarray:
        return self.parts.mean(axis=0)

    @property
    def has_kink(self) -> bool:
        return any(chord.is_kink for chord in self.chords)

    def split(self, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """In the basis of the chords: orthonormal columns that span these directions of x, and those across them."""
        steps = self.steps / self.units[:, None]
        along = np.linalg.qr(np.linalg.lstsq(steps, directions / self.units[:, None], rcond=None)[0])[0]
        return along, np.linalg.qr(steps.T @ steps @ along, mode="complete")[0][:, along.shape[1] :]

    def modes(self, within: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The curvatures, their uncertainties, and their directions in columns. A sample's may keep `within` a span.

        A kink adds its normal to every column that crosses it. So the left singular vectors run across it and along it.
        """
        matrix = self.matrix
        if self.has_kink:
            directions, curvatures, _ = np.linalg.svd(matrix)
            return curvatures, np.abs(directions.T) @ self.blurs + 1e-12, directions
        within = np.eye(len(matrix)) if within is None else within
        curvatures, directions = np.linalg.eigh(within.T @ (matrix + matrix.T) @ within / 2)
        directions = within @ directions
        if len(self.parts) == 1 and np.abs(matrix - matrix.T).max() > 0.1 and np.linalg.eigvals(matrix).real.min() > 0:
            directions, curvatures, _ = np.linalg.svd(matrix)  # a constraint's row is no sign of a saddle
        if len(self.parts) == 1:
            return curvatures, np.sqrt(directions.T**2 @ self.blurs**2) * _VISIBLE / 2 + 1e-14, directions
        scatter = standard_error((directions * (self.parts @ directions)).sum(axis=1))
        skew = np.abs(directions * ((matrix - matrix.T) @ directions)).sum(axis=0) / len(matrix)
        return curvatures, scatter + skew + 1e-5, directions


@dataclasses.dataclass(frozen=True)
class Differences:
    function: Callable[[np.ndarray], Point]  # it may move its argument into the feasible set
    centre: Point
    noise: np.ndarray  # rows whose outer products add up to the covariance of the gradient
    epsilon: float
    ratio: float  # of a change to the noise, that is wanted
    straightness: float  # the bend, as a share of the change, that is borne
    value_noise: float = 0.0
    haze: np.ndarray | float = 0.0  # the distance within which rounding hides the place of a kink

    def survey(self, steps: np.ndarray, passes: int, clarity: float) -> Survey:
        """Along these columns. Where they do not show each curvature to a share `clarity`, then along its modes."""
        found, is_aligned = Survey(_independent([self.chord(step) for step in steps.T])), False
        for _ in range(passes - 1):
            clear = [chord for chord in found.chords if chord.is_clear]
            if len(clear) < 2 or is_aligned:
                break
            curvatures, blurs, modes = (part := Survey(clear)).modes()
            if not part.has_kink and (blurs <= clarity * np.abs(curvatures)).all():
                break
            lengths = np.median(part.sizes) / np.sqrt(np.clip(np.abs(curvatures), _LEAP**-2.0, None))
            lengths *= _LEAP if part.has_kink else 1  # a kink shows only when a chord has been shortened
            turned = [self.chord(step, 0.1 / self.epsilon**0.5) for step in (part.steps @ modes * lengths).T]
            if len(_independent(turned, found.units)) < len(turned):
                break
            is_aligned = part.has_kink  # one turn lays the chords along the kinks and across them
            found = Survey(turned + [chord for chord in found.chords if not chord.is_clear], found)
        return found

    def chord(self, step: np.ndarray, longest: float = np.inf) -> Chord:
        """Lengthens the step while the change is lost in noise, and shortens it while the gradient bends."""
        low, high, length = 0.0, np.inf, 1.0
        turns: list[Chord] = []
        best = Chord(step, np.zeros_like(self.centre.gradients), 0.0, np.inf)
        last = best._replace(step=np.nan * step)
        leap = _LEAP if self.centre.gradient @ step else 4  # on a plateau, a valley must not be leapt over
        for _ in range(_MOST_TRIES if len(self.centre.values) == 1 or leap == 4 else _MOST_TRIES // 2):
            chord, noise, bend, wanted = self._measure(length * step)
            factor = np.clip(wanted / chord.signal, 1 / _LEAP, _LEAP) if chord.signal else leap
            is_bent = bend > self.straightness * chord.signal + _VISIBLE * noise or np.isinf(chord.blur)
            best = max(chord, best, key=lambda each: each.clarity)
            turns += [chord] * bool(chord.holds_a_turn and chord.signal > 16 * _VISIBLE * noise)
            if _is_jump(chord, last, noise):
                return chord._replace(is_kink=True)
            if not is_bent and (
                1 / 4 < factor < 3 or (factor > 1 and chord.step.any() and np.array_equal(chord.step, last.step))
            ):
                return chord
            if is_bent or factor < 1:
                high, factor = length, min(factor, 1 / 4) if chord.signal and not is_bent else 1 / _LEAP
            else:
                low = length
            if low * _LEAP > longest or high < (2 if self.centre.gradient @ step else 1.2) * low:
                break
            length, last = np.sqrt(low * high) if not low < length * factor < high else length * factor, chord
        if not best.is_clear and turns:  # a kink that lies a little way off
            return min(turns, key=lambda each: each.signal)._replace(is_kink=True)
        return best if np.isfinite(best.blur) else best._replace(blur=0.0)

    def _measure(self, step: np.ndarray) -> tuple[Chord, float, float, float]:
        """A chord, its noise, its bend, and the signal that is wanted."""
        centre = self.centre
        ahead, behind = (self.function(centre.x + sign * step) for sign in (1, -1))
        if ahead.doubts or behind.doubts:
            return Chord(step, np.zeros_like(centre.gradients), 0.0, np.inf), 0.0, 0.0, 0.0
        half, changes = (ahead.x - behind.x) / 2, (ahead.gradients - behind.gradients) / 2
        if not half.any():
            return Chord(half, changes, 0.0, 0.0), 0.0, 0.0, 0.0
        signals = changes @ half
        signal = abs(signals.mean())
        share = np.clip((centre.x - behind.x) @ half / (2 * half @ half), 0, 1)
        bend = abs((share * ahead.gradient + (1 - share) * behind.gradient - centre.gradient) @ half)
        # The gradient is rounded, and so are the terms that cancel in it, whose size the value suggests.
        rounding = np.abs(centre.gradient) @ np.abs(half) + np.sqrt(abs(centre.value) * signal)
        rounding = self.epsilon * (rounding + np.abs(changes.mean(axis=0)) @ np.abs(centre.x) / np.sqrt(half.size))
        noise = np.linalg.norm(self.noise @ half) + rounding
        if len(signals) == 1:
            # A change of the value that no slope explains is a bend too: the chord has left a plateau.
            change = max(abs(end.value - centre.value) for end in (ahead, behind))
            slope = sum(abs(end.gradient @ half) for end in (ahead, behind))
            bend += change * (change > 16 * (slope + self.value_noise) + self.epsilon**0.5 * abs(centre.value))
            return (
                Chord(half, changes, signal, noise + bend, False, (ahead.gradient, behind.gradient)),
                noise,
                bend,
                self.ratio * noise,
            )
        # On shared draws most of the noise cancels. What is left is large if few draws cross a kink.
        scatter = float(standard_error(signals)) + rounding
        wanted = np.clip((10 * scatter) ** 2 / (signal or np.inf), self.ratio * noise, _LEAP * self.ratio * noise)
        return Chord(half, changes, signal, scatter + bend / 4), scatter, bend, max(wanted, 300 * rounding)


def _independent(chords: list[Chord], units: np.ndarray | None = None) -> list[Chord]:
    """A projection may lay several chords in one plane, as onto a simplex."""
    steps = np.stack([chord.step for chord in chords], axis=-1)
    steps /= (np.abs(steps).max(axis=1) + 1e-300 if units is None else units)[:, None]
    triangle, order = scipy.linalg.qr(steps / (np.linalg.norm(steps, axis=0) + 1e-300), mode="r", pivoting=True)
    return [chords[index] for index in np.sort(order[np.abs(np.diag(triangle)) > 1e-3])] or chords


def _is_jump(chord: Chord, longer: Chord, noise: float) -> bool:
    """Whether the slope changes as much over this chord as over a much longer one."""
    shrinkage = np.abs(chord.step).max() / (np.abs(longer.step).max() or np.nan) or np.nan
    is_whole = 0.5 < chord.signal / shrinkage / (longer.signal or np.nan) < 2
    return len(chord.changes) == 1 and shrinkage < 0.1 and is_whole and chord.signal > 2 * _VISIBLE * noise


def contradicts(function: Callable[[np.ndarray], Point], centre: Point, step: np.ndarray, noise: float) -> bool:
    """Whether the value changes by far more than the slopes allow on one side, and by far less on the other."""
    signs = []
    for length in (1, -1, 0.4, -0.4):  # at two lengths, since one might span a whole wave
        if not step.any() or (end := function(centre.x + length * step)).doubts:
            return False
        first, last = (point.gradients @ (end.x - centre.x) for point in (centre, end))
        misses = end.values - centre.values - (first + last) / 2
        allowed = 4 * abs((last - first).mean()) + abs(first.mean()) / 20 + 8 * standard_error(misses) + 16 * noise
        if abs(misses.mean()) <= allowed + _UNDERFLOW:
            return False
        signs.append(misses.mean() * length > 0)
    return len(set(signs)) == 1


def standard_error(rows: np.ndarray) -> np.ndarray:
    """Of their mean. That of one row counts as zero."""
    return rows.std(axis=0) / np.sqrt(max(len(rows) - 1, 1))
