"""A deterministic objective as a function on the host, with warm starts."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcso._backend.programs import Programs
from jaxcso._core import doubts
from jaxcso._core.partition import Tree, strongly_typed
from jaxcso._core.protocol import Estimator, checked_estimate
from jaxcso.bilevel._problem import BilevelProblem
from jaxcso.bilevel.solvers._settled import default_accuracy
from jaxcso.minimizing._coordinates import Coordinates
from jaxcso.minimizing._descent import Point
from jaxcso.minimizing._inverses import Unsure
from jaxcso.minimizing._smooth import Smooth, is_ordinary

_LOOSE = 0.03  # the accuracy of a gradient far from the minimum
_MOST_UNSURE = 6  # trial points that the host's Newton's method may give up on, before `aid` takes over


@dataclasses.dataclass(frozen=True)
class Exact:
    """An estimator whose value is a function of x alone."""

    make: Callable[[Any], Estimator]  # from the accuracy that is wanted, which it may ignore
    programs: Programs
    problem: BilevelProblem | None = None  # if the estimator is its `aid`


class Objective:
    """Each call starts from the state of the lowest point so far, which is `best`."""

    def __init__(self, exact: Exact, coordinates: Coordinates, x0: np.ndarray, key: jax.Array) -> None:
        self._coordinates, skeleton = coordinates, coordinates.skeleton
        self._tight = default_accuracy(coordinates.epsilon)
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
        self._find_estimate = functools.partial(exact.programs.find, "minimize: estimate", estimate)
        self._smooth, self._has_tested = None, False
        self._patience: float = _MOST_UNSURE
        if exact.problem is not None and is_ordinary(exact.problem, floats, self._first_state.y_floats):
            self._smooth = Smooth(exact.problem, exact.programs, coordinates, self._first_state)
            self._unsure_cause = "no_minimum" if exact.problem.inner_root is None else "no_root"

    @functools.cached_property
    def _estimate(self) -> Any:
        return self._find_estimate(self._arguments(self._coordinates.start, _LOOSE))

    def __call__(self, x: np.ndarray) -> Point:
        x = self._coordinates.rounded(x)
        point = self._on_host(x) or self._at(x, self._tight if self._can_tighten and not self.is_loose else _LOOSE)
        if point.doubts == ("rounding",) and self._can_tighten and not self.is_loose:
            # The error of the minimum is measured, so a noisy gradient only widens it.
            self._can_tighten, point = False, self._at(x, _LOOSE)
        if not point.doubts and (self.best is None or point.value < self.best.value):
            self.best = point
        return point

    @contextlib.contextmanager
    def scouting(self) -> Iterator[None]:
        """Far from the path, solves are loose, and one that fails says nothing against the host's method."""
        before, self.is_loose, self._patience = (self.is_loose, self._patience), True, np.inf
        try:
            yield
        finally:
            self.is_loose, self._patience = before

    @property
    def work(self) -> int:
        """The steps of CG so far, where they are known."""
        return 0 if self._smooth is None else self._smooth.work

    def _on_host(self, x: np.ndarray) -> Point | None:
        if self._smooth is None:
            return None
        best, self.cost = self.best, 1.0

        def is_enough(value: float, shift: float, gradient: np.ndarray, moved: float) -> bool:
            gap = abs(value - (best.value if best else 0))
            is_higher = best is not None and value > best.value  # then little more than that is asked of the point
            share = 10 * _LOOSE if is_higher else _LOOSE
            return self.is_loose and moved < share * np.linalg.norm(gradient) and shift < share * gap

        try:
            tests = best is None or not (self.is_loose or self._has_tested)  # at the start, and near the end
            solved = self._smooth.solve(x, best and best.solved, is_enough, tests_derivatives=tests)
        except Unsure:
            self._patience -= 1
            if best is not None and self._patience >= 0:
                return Point.failed(x, (self._unsure_cause,))
            self._smooth = None
            return None
        self._has_tested |= not self.is_loose
        state = dataclasses.replace(self._first_state, y_floats=solved.y_floats)
        return Point(x, np.array([solved.value]), solved.gradient[None], (), state, solved.error, solved.extras, solved)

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
