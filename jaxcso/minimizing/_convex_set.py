"""A convex set that is known by its projection. Its methods are those of `Box`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import scipy.ndimage
import scipy.sparse.csgraph

from jaxcso._core.partition import Tree
from jaxcso._core.protocol import check_like
from jaxcso.minimizing._box import Box
from jaxcso.minimizing._coordinates import Coordinates
from jaxcso.minimizing._metrics import Dense, Metric

_MOST_PROJECTIONS = 2000
_SHORTEST_MOVE = 1e-7  # as a share of an entry, that so many accelerated steps, or float32, can follow up
_OTHER_UNITS = 100  # the ratio of two step sizes
_MOST_PROBED = 1000  # entries of x


@dataclasses.dataclass(frozen=True)
class ConvexSet:
    nearest: Callable[[np.ndarray], np.ndarray]
    epsilon: float
    blocks: np.ndarray  # each entry's number. The projection seems to treat each block alone

    @classmethod
    def of(cls, projection: Callable[[Tree], Tree], coordinates: Coordinates) -> "ConvexSet":
        nearest = _on_vectors(coordinates, projection)
        return cls(nearest, coordinates.epsilon, _blocks(nearest, coordinates))

    def held(self, x: np.ndarray, gradient: np.ndarray, margin: Any = 0.0) -> np.ndarray:
        return np.zeros(x.shape, bool)

    def step_sizes(self, wanted: np.ndarray) -> np.ndarray:
        """One for all, but for the blocks that are in far other units."""
        usual, own = np.median(wanted), scipy.ndimage.median(wanted, self.blocks, self.blocks)
        return np.where((own > _OTHER_UNITS * usual) | (usual > _OTHER_UNITS * own), own, usual)

    def may_resist(self, x: np.ndarray) -> np.ndarray:
        return np.ones(x.shape, bool)

    def magnitudes(self, x: np.ndarray) -> np.ndarray:
        return self._largest_in_block(np.abs(x))

    def for_differences(self) -> Box:
        return Box(np.array(-np.inf), np.array(np.inf))

    def direction(self, x: np.ndarray, gradient: np.ndarray, metric: Metric) -> np.ndarray:
        """Only a measured model is worth solving exactly."""
        return self.least(x, gradient, metric, 1e-6 if isinstance(metric, Dense) else 1e-2) - x

    def least(self, x: np.ndarray, gradient: np.ndarray, metric: Metric, accuracy: float = 1e-6) -> np.ndarray:
        """By accelerated projected steps, unless Newton's step stays in the set."""
        point = x - metric.solve(gradient, np.ones(x.shape, bool))
        if np.allclose(projected := self.nearest(point), point, rtol=4 * self.epsilon, atol=0):
            return projected
        point = x
        if np.ptp(units := self.step_sizes(1 / metric.diagonal) ** 0.5):
            point = self._descend(point, x, gradient, metric, units, accuracy)
        # These steps then end at once, unless the projection ties some blocks after all.
        return self._descend(point, x, gradient, metric, np.ones(x.shape), accuracy)

    def _descend(
        self, point: np.ndarray, x: np.ndarray, gradient: np.ndarray, metric: Metric, units: np.ndarray, accuracy: float
    ) -> np.ndarray:
        # A longer step than this would lose x in the rounding of the projection.
        steepness = np.linalg.norm(gradient * units) / (16 * np.linalg.norm(x / units) or np.inf)
        steepness, ahead, count = steepness or (metric.diagonal * units**2).min(), point, 0
        for _ in range(_MOST_PROJECTIONS):
            slope = (gradient + metric.times(ahead - x)) * units**2
            while True:
                move = (new := self.nearest(ahead - slope / steepness)) - ahead
                if not np.isfinite(move).all():  # rounding has left the model without a minimum
                    return x
                if not move @ metric.times(move) > steepness * (move / units**2 @ move):
                    break
                steepness *= 2
            length, size, way = np.abs([move, new, new - x] / units).max(axis=1)
            if length <= self.epsilon * size + accuracy * way:
                return new
            count = 0 if move / units**2 @ (new - point) < 0 else count + 1
            point, ahead = new, new + count / (count + 3) * (new - point)
        return point

    def response(self, x: np.ndarray, gradient: np.ndarray, metric: Dense, pushes: np.ndarray) -> np.ndarray:
        """Each push is tried at the size of them all, and both ways, since the set may resist only small ones."""
        size, centre = np.sqrt(len(pushes)), self.least(x, gradient, metric)
        ends = [[self.least(x, gradient + sign * size * push, metric) for sign in (1, -1)] for push in pushes]
        return np.abs(np.reshape(ends, (-1, 2, x.size)) - centre).max(axis=1) / size

    def unresolved(self, x: np.ndarray, gradient: np.ndarray, metric: Dense, is_free: np.ndarray) -> np.ndarray:
        """A block's steps suit its stiffest free entry, and hardly move a softer one, to which the rest are tied."""
        stiffest = self._largest_in_block(metric.diagonal * is_free)
        stepped = self.nearest(x - gradient / np.where(stiffest, stiffest, np.inf))
        move, roots = np.abs(stepped - x) + _SHORTEST_MOVE * np.abs(x), np.sqrt(metric.diagonal)
        return self._largest_in_block(move * stiffest / roots) / roots * (move > 0)

    def _largest_in_block(self, sizes: np.ndarray) -> np.ndarray:
        return scipy.ndimage.maximum(sizes, self.blocks, self.blocks)


def _blocks(nearest: Callable[[np.ndarray], np.ndarray], coordinates: Coordinates) -> np.ndarray:
    """Entries are tied if throwing one far out, either way, moves the other."""
    if coordinates.size > _MOST_PROBED:
        return np.zeros(coordinates.size, int)
    near = coordinates.start + coordinates.units() * np.random.default_rng(0).uniform(0.1, 0.3, coordinates.size)
    centre, throws = nearest(near), np.diag(1e8 * coordinates.units())
    ties = [(nearest(near + throw) != centre) | (nearest(near - throw) != centre) for throw in throws]
    return scipy.sparse.csgraph.connected_components(np.array(ties), directed=False)[1]


def _on_vectors(coordinates: Coordinates, projection: Callable[[Tree], Tree]) -> Callable[[np.ndarray], np.ndarray]:
    @jax.jit
    def project(floats: Tree) -> Tree:
        whole = coordinates.skeleton.fill(floats)
        projected = projection(whole)
        remedy = "Return the structure and shapes of x."
        check_like("projection returned an x", jax.tree.leaves(projected), jax.tree.leaves(whole), remedy, dtypes=False)
        return coordinates.skeleton.select(projected)

    return lambda x: coordinates.flat(project(coordinates.as_floats(x)))
