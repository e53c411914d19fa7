"""A deterministic objective as a function on the host, with warm starts."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcso._backend.programs import Programs
from jaxcso._core import doubts
from jaxcso._core.partition import Tree, strongly_typed
from jaxcso._core.protocol import Estimator, checked_estimate
from jaxcso.minimizing._coordinates import Coordinates
from jaxcso.minimizing._descent import Point

_LOOSE = 0.03  # the accuracy of a gradient far from the minimum


@dataclasses.dataclass(frozen=True)
class Exact:
    """An estimator whose value is a function of x alone."""

    make: Callable[[Any], Estimator]  # from the accuracy that is wanted, which it may ignore
    programs: Programs


class Objective:
    """Each call starts from the state of the lowest point so far, which is `best`."""

    def __init__(self, exact: Exact, coordinates: Coordinates, x0: np.ndarray, key: jax.Array) -> None:
        self._coordinates, skeleton = coordinates, coordinates.skeleton
        self._tight = 1e-3 if coordinates.epsilon > 1e-10 else 1e-6
        self.is_loose, self._can_tighten, self.cost = True, True, 0.0
        self.best: Point | None = None

        def start(arguments: Tree) -> Any:
            return jax.tree.map(strongly_typed, exact.make(None).init(arguments[1].fill(arguments[0])))

        def estimate(arguments: Tree) -> Any:
            floats, skeleton, state, key, accuracy = arguments
            made = exact.make(accuracy).estimate(key, skeleton.fill(floats), state)
            gradient, state, info = checked_estimate(made, floats, skeleton, state)
            return (
                (info.value, gradient, info.samples, info.error, info.doubts),
                info.extras,
                jax.tree.map(strongly_typed, state),
            )

        floats, self._key = coordinates.as_floats(x0), key
        self._first_state = exact.programs.find("minimize: start", start, (floats, skeleton))((floats, skeleton))
        self._estimate = exact.programs.find("minimize: estimate", estimate, self._arguments(x0, _LOOSE))

    def __call__(self, x: np.ndarray) -> Point:
        x = self._coordinates.rounded(x)
        point = self._at(x, self._tight if self._can_tighten and not self.is_loose else _LOOSE)
        if point.doubts == ("rounding",) and self._can_tighten and not self.is_loose:
            # The error of the minimum is measured, so a noisy gradient only widens it.
            self._can_tighten, point = False, self._at(x, _LOOSE)
        if not point.doubts and (self.best is None or point.value < self.best.value):
            self.best = point
        return point

    def _arguments(self, x: np.ndarray, accuracy: float) -> Tree:
        state = self._first_state if self.best is None else self.best.state
        typed = np.asarray(accuracy, jnp.result_type(float) if self._tight < 1e-3 else np.float32)
        return self._coordinates.as_floats(x), self._coordinates.skeleton, state, self._key, typed

    def _at(self, x: np.ndarray, accuracy: float) -> Point:
        reports, extras, state = self._estimate(self._arguments(x, accuracy))
        value, gradient, samples, error, flags = jax.device_get(reports)
        gradient, self.cost = self._coordinates.flat(gradient), max(float(samples), 1.0)
        causes = doubts.raised(flags) or (() if np.isfinite(value) and np.isfinite(gradient).all() else ("not_finite",))
        if causes:
            return Point.failed(x, causes)
        return Point(x, np.array([value], float), gradient[None], (), state, float(error or 0), extras)
