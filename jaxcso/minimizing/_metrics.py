"""Positive definite models of the Hessian, which learn from steps by the BFGS rule."""

import collections
from typing import TypeAlias

import numpy as np

_MEMORY = 20
_DECAY, _MOST_CHANGE = 0.7, 4  # of what is known of an entry's scale, and of that scale, in one step


class Dense:
    """It starts from a measured Hessian. Unlike L-BFGS, it finds a minimum at which several kinks meet."""

    is_guess = False

    def __init__(self, matrix: np.ndarray) -> None:
        self.matrix = matrix

    @property
    def diagonal(self) -> np.ndarray:
        return np.diag(self.matrix)

    def times(self, vector: np.ndarray) -> np.ndarray:
        return self.matrix @ vector

    def solve(self, right: np.ndarray, free: np.ndarray) -> np.ndarray:
        """With the entries that are not free held at zero. `right` may have columns."""
        root, result = np.sqrt(self.diagonal[free]), np.zeros(right.shape)
        scaled = self.matrix[np.ix_(free, free)] / root / root[:, None] + 1e-15 * len(root) * np.eye(len(root))
        result[free] = (np.linalg.solve(scaled, (right[free].T / root).T).T / root).T
        return result

    def learn(self, step: np.ndarray, change: np.ndarray) -> None:
        product = self.times(step)
        if step @ change > 0 and step @ product > 0:
            matrix = self.matrix + np.outer(change, change / (step @ change))
            matrix -= np.outer(product, product / (step @ product))
            self.matrix = matrix if (np.diag(matrix) > 0).all() and np.isfinite(matrix).all() else self.matrix


class Limited:
    """L-BFGS, on a diagonal that follows how much each entry of the gradient changes for its own steps.

    So entries in other units, and log penalties whose slopes fade at different rates, all move at their own pace.
    """

    def __init__(self, units: np.ndarray, gradient: np.ndarray) -> None:
        """The first step moves no entry by more than half its unit."""
        self.diagonal, self.is_guess = (2 * np.abs(gradient * units).max() or 1.0) / units**2, True
        self._squares = np.zeros((2, units.size))  # of the recent steps, and of their changes
        self._pairs: collections.deque[tuple[np.ndarray, np.ndarray]] = collections.deque(maxlen=_MEMORY)
        self._terms: np.ndarray | None = None  # of the matrix itself: rows that add to it, and rows that take away

    def times(self, vector: np.ndarray) -> np.ndarray:
        if self._terms is None:
            self._terms = np.zeros((2, len(self._pairs), vector.size))
            for number, (step, change) in enumerate(self._pairs):
                if step @ (product := self.times(step)) > 0:
                    self._terms[:, number] = change / np.sqrt(step @ change), product / np.sqrt(step @ product)
        added, taken = self._terms
        return self.diagonal * vector + added @ vector @ added - taken @ vector @ taken

    def solve(self, right: np.ndarray, free: np.ndarray) -> np.ndarray:
        masked = self._pairs if free.all() else [(step * free, change * free) for step, change in self._pairs]
        pairs = [(step, change, step @ change) for step, change in masked if step @ change > 0]
        result, shares = right * free, []
        for step, change, curvature in reversed(pairs):
            shares.append(step @ result / curvature)
            result = result - shares[-1] * change
        result = result / self.diagonal
        for (step, change, curvature), share in zip(pairs, reversed(shares), strict=True):
            result = result + (share - change @ result / curvature) * step
        return result

    def learn(self, step: np.ndarray, change: np.ndarray) -> None:
        curvature, felt = step @ change, change * (step != 0)  # an entry that did not move says nothing of its scale
        if not felt.any():
            return
        weight = curvature if curvature > 0 else np.abs(step) @ np.abs(change)
        self._squares = _DECAY * self._squares + np.square([step, felt]) / weight
        known, self._terms = (step != 0) & (self._squares[0] > 0), None
        ratios = np.sqrt(self._squares[1, known] / self._squares[0, known]) / self.diagonal[known]
        self.diagonal[known] *= np.clip(ratios / np.median(ratios[ratios > 0]), 1 / _MOST_CHANGE, _MOST_CHANGE)
        if curvature > 0:
            self.diagonal *= felt @ (felt / self.diagonal) / curvature
            self._pairs.append((step, change))
            self.is_guess = False


Metric: TypeAlias = Dense | Limited
