"""Inverses of the inner Jacobian for the host's Newton's method: a dense or sparse factor, or conjugate gradients."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from numpy.linalg import norm

from jaxcso.bilevel._vectors import MOST_DENSE_ENTRIES
from jaxcso.bilevel.solvers._settled import FIRST_ROUNDS, ROUNDING_UNITS

CHUNK = 8  # the products that one call gives, for a large y
_MOST_PROBED, _MOST_IN_A_ROW = 8192, 64  # entries of a y whose matrix may be sparse, and of such a matrix
_LEAST_PIVOT = 16  # units in the last place
_MOST_SKETCHED, _SKETCH_ENTRIES = 128, 2**24  # directions, and their entries together
_QUICK, _MOST_STEPS = 16, 2000  # of CG. On a quick solve a sketch cannot improve

Rows = Callable[[np.ndarray, np.ndarray], np.ndarray]  # (y, some row vectors) -> their products with the matrix at y


class Unsure(Exception):
    """Something is out of the ordinary, and the general check must say what."""


class Factor:
    """Of the matrix at one point, in units that balance it. It serves at nearby points too.

    Rows of one colour share no column, so one product gives them all.
    """

    is_exact, work = True, 0

    def __init__(self, rows: Rows, mask: Any, colours: np.ndarray, is_symmetric: bool, epsilon: float) -> None:
        self._products, self._mask, self._is_symmetric, self._epsilon = rows, mask, is_symmetric, epsilon
        self._seeds, self._places = colours == np.arange(colours.max() + 1)[:, None], mask.tocoo().coords
        self._colours = colours[self._places[0]]

    @classmethod
    def unless_large(cls, rows: Rows, y: np.ndarray, is_symmetric: bool, epsilon: float) -> "Factor | None":
        """None for a large matrix that is not sparse."""
        size = y.size
        if size <= MOST_DENSE_ENTRIES:
            return cls(rows, scipy.sparse.csr_array(np.ones((size, size))), np.arange(size), is_symmetric, epsilon)
        if size > _MOST_PROBED:
            return None
        order, places = np.random.default_rng(0).permutation(size), [np.tile(np.arange(size), (2, 1))]
        for some in np.array_split(order, -(-size // CHUNK)):
            row, column = np.nonzero(rows(y, some[:, None] == np.arange(size)))
            if np.bincount(row, minlength=1).max() > _MOST_IN_A_ROW:
                return None
            places.append(np.stack([some[row], column]))
        mask = scipy.sparse.csr_array((np.ones(sum(each.shape[1] for each in places)), tuple(np.hstack(places))))
        if np.bincount(mask.indices).max() > _MOST_IN_A_ROW:
            return None
        clashes, colours = mask @ mask.T, np.full(size, -1)
        for place in range(size):
            taken = colours[clashes.indices[clashes.indptr[place] : clashes.indptr[place + 1]]]
            colours[place] = np.bincount(taken + 1, minlength=taken.max() + 3)[1:].argmin()
        return cls(rows, mask, colours, is_symmetric, epsilon)

    def renew(self, y: np.ndarray) -> None:
        (row, column), mask = self._places, self._mask
        entries = self._products(y, self._seeds)[self._colours, column].astype(float)
        if self._is_symmetric:
            of_rows = root = np.sqrt(entries[row == column])
        else:
            of_rows = np.bincount(row, np.abs(entries))
            root = np.bincount(column, np.abs(entries) / of_rows[row])
        entries /= of_rows[row] * root[column]
        if not np.isfinite(entries).all():
            raise Unsure
        # Without exchanges of rows, the pivots of a symmetric matrix have the signs of its eigenvalues.
        transpose, exchanges = scipy.sparse.csc_array((entries, mask.indices, mask.indptr)), 1.0 - self._is_symmetric
        try:
            factor = scipy.sparse.linalg.splu(transpose, "MMD_AT_PLUS_A", exchanges)
        except RuntimeError:
            raise Unsure from None
        pivots = factor.U.diagonal()
        if not ((pivots if self._is_symmetric else np.abs(pivots)) > _LEAST_PIVOT * self._epsilon).all():
            raise Unsure
        self._factor, self._of_rows, self.root = factor, of_rows, root

    def solve(self, y: np.ndarray, b: np.ndarray, *, transposed: bool = False) -> np.ndarray:
        if transposed:
            return self._factor.solve(b / self.root) / self._of_rows
        return self._factor.solve(b / self._of_rows, "T") / self.root


class Preconditioner(NamedTuple):
    """In these units, it multiplies each of some orthonormal directions by 1 + its gain."""

    units: np.ndarray
    directions: Any
    gains: np.ndarray


class Krylov:
    """CG. Once its steps have cost as much, a Nyström sketch takes out the stiffest directions.

    Frangella, Tropp and Udell, Randomized Nyström Preconditioning, 2023.
    """

    is_exact = False

    def __init__(self, rows: Rows, solve: Callable[..., Any], y: np.ndarray, dtype: Any) -> None:
        self._rows, self._solve, self._dtype, self._epsilon = rows, solve, dtype, float(np.finfo(dtype).eps)
        self._random, self.root = np.random.default_rng(0), np.ones(y.size, dtype)
        self._equilibrate(y, FIRST_ROUNDS)
        self._rank = max(1, min(_MOST_SKETCHED, y.size // 4, _SKETCH_ENTRIES // y.size))
        self._best = Preconditioner(self.root, jnp.zeros((self._rank, y.size), dtype), np.zeros(self._rank, dtype))
        self.work, self._excess, self._usual = 0, 0, _QUICK  # steps: in all, beyond the usual since a sketch, and usual

    def renew(self, y: np.ndarray) -> None:
        """Each solve is with the matrix at its own y."""

    def solve(self, y: np.ndarray, b: np.ndarray, *, transposed: bool = False) -> np.ndarray:
        candidates, most, found = [self._best], _MOST_STEPS, None
        if is_new := self._excess > _MOST_SKETCHED:
            # Scaling is vital for raw columns, but it spreads out the many eigenvalues that a ridge makes equal.
            self._equilibrate(y, 3)
            candidates = [self._sketched(y, units) for units in (self.root, np.full_like(self.root, self.root.max()))]
        for candidate in candidates:
            v, steps, is_short, curvature, pull = map(
                np.asarray, self._solve(y, b.astype(self._dtype), candidate, most)
            )
            # A flat direction is harmless if b has nothing along it but rounding, as for the intercepts of a softmax.
            is_sound = curvature >= -(self._epsilon**0.5) and pull <= ROUNDING_UNITS * self._epsilon * norm(
                y * self.root
            )
            self.work += int(steps)
            if is_sound and not is_short:
                self._best, most, found = candidate, int(steps), v
        if found is None:
            raise Unsure
        self._usual = max(most * 4 // 3, _QUICK) if is_new else self._usual
        self._excess = 0 if is_new else self._excess + max(most - self._usual, 0)
        return found.astype(float)

    def _products(self, y: np.ndarray, units: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        seeds = self._random.standard_normal((count, y.size), self._dtype)
        if not np.isfinite(products := self._rows(y, seeds / units) / units).all():
            raise Unsure
        return seeds, products

    def _equilibrate(self, y: np.ndarray, rounds: int) -> None:
        for _ in range(rounds):
            sizes = np.abs(self._products(y, self.root, CHUNK)[1]).mean(axis=0) * 1.25
            sizes[sizes == 0] = 1
            self.root = self.root * np.sqrt(sizes)
            if np.abs(np.log(sizes)).mean() < 0.4 and np.abs(np.log(sizes)).max() < 2.5:
                break

    def _sketched(self, y: np.ndarray, units: np.ndarray) -> Preconditioner:
        seeds, products = self._products(y, units, self._rank)
        values, vectors = np.linalg.eigh(seeds @ products.T)
        halves = (vectors / np.sqrt(np.maximum(np.abs(values), self._epsilon**0.5 * values[-1]))).T @ products
        curvatures, vectors = np.linalg.eigh(halves @ halves.T)
        curvatures = np.maximum(curvatures, self._epsilon**0.5 * curvatures[-1])
        directions = jnp.asarray((vectors / np.sqrt(curvatures)).T @ halves)
        return Preconditioner(units, directions, curvatures[0] / curvatures - 1)
