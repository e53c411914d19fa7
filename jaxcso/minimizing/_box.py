"""Bounds on each entry of x, which may be infinite."""

import dataclasses
from typing import Any

import numpy as np

from jaxcso.minimizing._metrics import Dense, Metric

_MOST_FACES = 30  # that a search visits


@dataclasses.dataclass(frozen=True)
class Box:
    low: np.ndarray
    high: np.ndarray

    def nearest(self, x: np.ndarray) -> np.ndarray:
        return np.clip(x, self.low, self.high)

    def held(self, x: np.ndarray, gradient: np.ndarray, margin: Any = 0.0) -> np.ndarray:
        """The entries that the gradient presses against a bound, by more than the margin."""
        pressed = ((x <= self.low) & (gradient > margin)) | ((x >= self.high) & (gradient < -margin))
        return pressed | (self.low == self.high)

    def step_sizes(self, wanted: np.ndarray) -> np.ndarray:
        """Those of a projected gradient step whose fixed points are the solutions."""
        return wanted

    def may_resist(self, x: np.ndarray) -> np.ndarray:
        """The entries that the projection of this point may change."""
        return self.nearest(x) != x

    def magnitudes(self, x: np.ndarray) -> np.ndarray:
        """To which the rounding of each entry is relative."""
        return np.abs(x)

    def for_differences(self) -> "Box":
        """One in which every entry can move."""
        is_fixed = self.low == self.high
        return Box(np.where(is_fixed, -np.inf, self.low), np.where(is_fixed, np.inf, self.high))

    def direction(self, x: np.ndarray, gradient: np.ndarray, metric: Metric) -> np.ndarray:
        """Newton's step in the entries that are free to take it. Its projection falls at first."""
        held = self.held(x, gradient)
        while (leaving := self.held(x, -(step := -metric.solve(gradient, ~held))) & ~held).any():
            held |= leaving
        return step

    def least(self, x: np.ndarray, gradient: np.ndarray, metric: Dense) -> np.ndarray:
        """The minimiser of the quadratic model about x."""
        point = x
        for _ in range(_MOST_FACES):
            slope = gradient + metric.times(point - x)
            step = self.direction(point, slope, metric)
            for length in 0.5 ** np.arange(30):
                move = self.nearest(point + length * step) - point
                if move @ (slope + metric.times(move) / 2) <= 0:
                    break
            is_exact, point = np.allclose(move, step, rtol=1e-9, atol=0), self.nearest(point + length * step)
            was_held = (step == 0) & (slope != 0)
            if is_exact and not (was_held & ~self.held(point, gradient + metric.times(point - x))).any():
                break
        return point

    def response(self, x: np.ndarray, gradient: np.ndarray, metric: Dense, pushes: np.ndarray) -> np.ndarray:
        """How far the minimiser x moves when each row is added to the gradient. Together they might free an entry."""
        free = ~self.held(x, gradient, np.sqrt((pushes**2).sum(axis=0)))
        return np.abs(metric.solve(pushes.T, free).T)

    def unresolved(self, x: np.ndarray, gradient: np.ndarray, metric: Dense, is_free: np.ndarray) -> np.ndarray:
        """How far `least` may have left x from the minimiser."""
        return np.zeros(x.shape)
