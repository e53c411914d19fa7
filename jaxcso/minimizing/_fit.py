"""What the groups of draws say of the minimum, in the pilot's model: where it is, and how far off that may be."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxcso.minimizing._groups import Group, Pool, bound
from jaxcso.minimizing._pilot import Model
from jaxcso.minimizing._regions import Region
from jaxcso.minimizing._sources import CORRECTION, ESTIMATE, REFINEMENT
from jaxcso.minimizing._stream import PARTS


class Errors(NamedTuple):
    total: np.ndarray
    noise: np.ndarray  # the part that falls with more draws,
    lasting: np.ndarray  # and the part that nothing removes
    of_value: float


class Fit:
    """Each group's gradient is carried by the model to one x. `target` is where the model of their mean is least."""

    def __init__(self, groups: Sequence[Group], model: Model, region: Region, x: np.ndarray) -> None:
        self._model, self._region, self._x = model, region, x
        self._blur = max(0.15 + 1.5 * model.blur, model.flat.size > 0)  # a bound on the model's relative error
        self._take(groups)
        # Early groups may have been measured too far away for the model to carry.
        drifts = self.pool.weights * ((self._drifts @ model.whitening) ** 2).sum(axis=1)
        shares, drifts = (
            np.cumsum(each[::-1])[::-1][: len(groups) - PARTS + 1] for each in (self.pool.weights, drifts)
        )
        noise = Pool(groups[-PARTS:]).square(self._gradients[-PARTS:] @ model.whitening)[1] * shares[-1]
        if first := int(np.argmin((4 * noise + drifts) / shares)):
            self._take(groups[first:])

    def _take(self, groups: Sequence[Group]) -> None:
        places, metric = np.stack([group.x for group in groups]), self._model.metric
        self.pool = Pool(groups)
        self._gradients = self.pool.terms[:, ESTIMATE, 1:] + (self._x - places) @ metric.matrix
        self.target = self._region.least(self._x, self.pool.mean(self._gradients), metric)
        self._places, self._drifts = places, self._blur * (self.target - places) @ metric.matrix

    def gradient(self, x: np.ndarray) -> np.ndarray:
        return self.pool.mean(self._gradients) + self._model.metric.times(x - self._x)

    def value(self, x: np.ndarray) -> float:
        """The draws flatter their own minimiser by as much as it misses the true minimum."""
        return float(self.pool.mean(self._values(x)[0])) + 2 * self._expected_gap

    def errors(self, epsilon: float) -> Errors:
        """At the target."""
        pool, model, x = self.pool, self._model, self.target
        factor = pool.bias_per_refinement(self.whitened(CORRECTION), self.whitened(REFINEMENT))
        biases = np.stack([factor * pool.mean(pool.terms[:, REFINEMENT]), pool.mean(stored := pool.stored_biases())])[
            :, 1:
        ]
        noises = np.vstack([pool.margins(self._gradients), (self._drifts.T * pool.weights**0.5).T])
        pushes = np.vstack([np.linalg.qr(noises, mode="r"), biases])  # as few rows as give the same covariance
        moves = self._region.response(x, gradient := self.gradient(x), model.metric, pushes)
        noise, rounding = np.linalg.norm(moves[:-2], axis=0), 4 * epsilon * self._region.magnitudes(x)
        rounding += self._region.unresolved(x, gradient, model.metric, noise > rounding)
        is_open = model.survey.touched_by(model.flat, 0.1) | pool.has_only_singles
        total = np.where(is_open, np.inf, bound(noise, moves[-2] + moves[-1]) + rounding)

        values, rises = self._values(x)
        value_bias = pool.bias_of_value()[0] + ((biases @ model.whitening) ** 2).sum()
        of_model = self._blur * pool.mean(rises) + 2 * self._expected_gap
        value_noise = np.hypot(np.linalg.norm(pool.margins(values)), of_model)
        lasting = moves[-1] * pool.is_seen(stored[:, 1:] @ model.whitening)
        return Errors(total, noise, lasting, float(bound(value_noise, value_bias)) + 4 * epsilon * abs(self.value(x)))

    def whitened(self, term: int) -> np.ndarray:
        """Each group's gradient of a term, in units in which its square is twice the gap that it would cause."""
        return self.pool.terms[:, term, 1:] @ self._model.whitening

    @property
    def whitened_gradients(self) -> np.ndarray:
        return self._gradients @ self._model.whitening

    @functools.cached_property
    def _expected_gap(self) -> float:
        return self.pool.square(self.whitened_gradients)[1] / 2

    def _values(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each group's value, carried to x; and how much of that is the model's."""
        terms, offsets = self.pool.terms[:, ESTIMATE], x - self._places
        rises = (offsets @ self._model.metric.matrix * offsets).sum(axis=1) / 2
        return terms[:, 0] + (terms[:, 1:] * offsets).sum(axis=1) + rises, rises
