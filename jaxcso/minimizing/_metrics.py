"""Positive definite models of the Hessian, which learn from steps by the BFGS rule."""

import collections
from typing import TypeAlias

import numpy as np

_MEMORY = 20


class Dense:
    def __init__(self, matrix: np.ndarray, *, is_guess: bool = False) -> None:
        self.matrix, self.is_guess = matrix, is_guess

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
        if not step @ change > 0:
            return
        if self.is_guess:
            self.matrix, self.is_guess = self.matrix * (step @ change) / (step @ self.times(step)), False
        product = self.times(step)
        if step @ product > 0:
            matrix = self.matrix + np.outer(change, change / (step @ change))
            matrix -= np.outer(product, product / (step @ product))
            self.matrix = matrix if (np.diag(matrix) > 0).all() and np.isfinite(matrix).all() else self.matrix


class Limited:
    """L-BFGS: a diagonal, corrected by the last few steps."""

    def __init__(self, diagonal: np.ndarray) -> None:
        self.diagonal, self.is_guess = diagonal, True
        self._pairs: collections.deque[tuple[np.ndarray, np.ndarray]] = collections.deque(maxlen=_MEMORY)
        self._terms: list[tuple[np.ndarray, np.ndarray]] | None = None  # of the matrix itself, made when needed

    def times(self, vector: np.ndarray) -> np.ndarray:
        if self._terms is None:
            self._terms = []
            for step, change in self._pairs:
                product = self.times(step)
                self._terms.append((change / np.sqrt(step @ change), product / np.sqrt(step @ product)))
        return self.diagonal * vector + sum(a * (a @ vector) - b * (b @ vector) for a, b in self._terms)

    def solve(self, right: np.ndarray, free: np.ndarray) -> np.ndarray:
        pairs = list(self._pairs) if free.all() else [(step * free, change * free) for step, change in self._pairs]
        pairs = [(step, change, step @ change) for step, change in pairs if step @ change > 0]
        result, shares = right * free, []
        for step, change, curvature in reversed(pairs):
            shares.append(step @ result / curvature)
            result = result - shares[-1] * change
        result = result / self.diagonal
        for (step, change, curvature), share in zip(pairs, reversed(shares), strict=True):
            result = result + (share - change @ result / curvature) * step
        return result

    def learn(self, step: np.ndarray, change: np.ndarray) -> None:
        if step @ change > 0:
            moved = change * (step != 0)  # an entry that a bound holds says nothing of the scale
            self.diagonal = self.diagonal * (moved @ (moved / self.diagonal)) / (step @ change)
            self._pairs.append((step, change))
            self._terms, self.is_guess = None, False


Metric: TypeAlias = Dense | Limited


def first_guess(units: np.ndarray, gradient: np.ndarray, *, dense: bool) -> Metric:
    """One whose first step moves no entry by more than half its unit."""
    diagonal = (2 * np.abs(gradient * units).max() or 1.0) / units**2
    return Dense(np.diag(diagonal), is_guess=True) if dense else Limited(diagonal)
