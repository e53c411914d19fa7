"""What the two kinds of search share: the request, the best point so far, the history, and the ways to stop."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from jaxcso._core import doubts
from jaxcso._core.partition import Tree
from jaxcso._core.stopping import means_stop
from jaxcso.minimizing._coordinates import Coordinates
from jaxcso.minimizing._minimum import Minimum
from jaxcso.minimizing._regions import Region

_MOST_RECORDED_ENTRIES = 1000
DEFAULT_BUDGET, _BUDGET_FOR_TOLERANCE = 10**6, 10**8

FLAT = "The objective is flat along it. Pass bounds, add a penalty, or give that entry an infinite tolerance."
MESSAGES = {
    "unbounded": (
        "The objective falls without end, so it has no minimum in this direction. Check its sign, add a penalty, or "
        "pass bounds."
    ),
    "heavy_tail": (
        "The objective's tail is too heavy for an interval: a few draws decide the mean, which may not exist. Bound "
        "the loss or the draws, raise a temperature, or draw the rare cases more often and weight them."
    ),
    "not_a_gradient": (
        "The values and the gradients disagree, so where the gradient vanishes is no minimum. Remove any "
        "stop_gradient, damping, first_order or truncate, and smooth any jump; or follow the gradient as it is with "
        "jaxcso.run."
    ),
    "not_finite": (
        "The objective or its gradient is not finite. Check the data for NaN, start inside the objective's domain, and "
        'pass bounds that keep x there. For the logarithm of a mean, use pool="logmeanexp".'
    ),
}


class Stop(Exception):
    """Ends a search from any depth. With causes it is a failure."""

    def __init__(self, ended: str, causes: tuple[str, ...] = (), message: str = "") -> None:
        self.ended, self.causes, self.message = ended, causes, message


def fail(*causes: str, first: str = "", message: str = "") -> NoReturn:
    explained = message or " ".join(MESSAGES.get(name) or doubts.message(name) for name in causes)
    raise Stop("failed", causes, f"{first} {explained}".strip())


@dataclasses.dataclass
class Search:
    coordinates: Coordinates
    region: Region
    tolerance: np.ndarray | None
    budget: int | None
    callback: Callable[[dict[str, Any], Minimum], Any] | None
    bar: Any

    # The answer so far, which each search keeps up to date.
    x: np.ndarray = dataclasses.field(init=False)
    error: np.ndarray | None = dataclasses.field(init=False)
    value: float = np.nan
    value_error: float = np.inf
    samples: float = 0
    is_sampled: bool = True
    state: Any = None  # of a deterministic estimator
    extras: dict[str, Tree] = dataclasses.field(default_factory=dict)
    measure_hessian: Callable[[np.ndarray], np.ndarray] | None = None

    def __post_init__(self) -> None:
        self.x, self.error = self.region.nearest(self.coordinates.start), self.unknown()
        self._rows: list[dict[str, Any]] = []

    def unknown(self) -> np.ndarray:
        return np.full(self.coordinates.size, np.inf)

    def sampling_budget(self) -> int:
        budget = self.budget = self.budget or (DEFAULT_BUDGET if self.tolerance is None else _BUDGET_FOR_TOLERANCE)
        if self.bar is not None and self.tolerance is None:
            self.bar.total = budget
        return budget

    def fail_for_budget(self, state: str, needed: float, remedy: str = "") -> NoReturn:
        if not remedy and np.isinf(needed):
            remedy = "The stored inner samples leave a bias above it, which no draw removes. Raise tolerance."
        remedy = remedy or (
            f"That needs about {needed:.1e} draws, and the budget is {self.budget:,}. Pass budget={needed:.1e}, or "
            "raise tolerance."
        )
        fail("budget", message=f"After {self.samples:,.0f} draws, {state}. {remedy}")

    def is_within_tolerance(self) -> bool:
        return self.tolerance is not None and self.error is not None and bool((self.error <= self.tolerance).all())

    def furthest_from_tolerance(self) -> tuple[float, str]:
        """The largest ratio of an error to its tolerance, and the same in words."""
        assert self.tolerance is not None and self.error is not None
        ratios = np.where(np.isinf(self.tolerance), 0, self.error / np.minimum(self.tolerance, 1e300))
        worst = ratios.argmax()
        (name,) = self.coordinates.names(np.array([worst]))
        return ratios[
            worst
        ], f"{name} has an error of {self.error[worst]:.2g}, for a tolerance of {self.tolerance[worst]:.2g}"

    def record(self, gradient: np.ndarray) -> None:
        """One more row of the history, at the answer so far."""
        row = {"step": len(self._rows), "samples": round(self.samples), "value": float(self.value)}
        row |= {"gradient_norm": float(np.linalg.norm(gradient))}
        self._rows.append(row | ({"x": self.x} if self.x.size <= _MOST_RECORDED_ENTRIES else {}))
        if self.bar is not None:
            self.bar.set_postfix(value=f"{self.value:.6g}", refresh=False)
        if self.callback is not None and means_stop(self.callback(self._rows[-1], self.result("running"))):
            raise Stop("callback")

    def spend(self, samples: float) -> None:
        self.samples += samples
        if self.bar is not None:
            self.bar.update(round(samples))

    def result(self, ended: str, causes: tuple[str, ...] = (), *, spoiled: bool = False) -> Minimum:
        coordinates, x, measure = self.coordinates, self.x, self.measure_hessian
        names = self._rows[0] if self._rows else ("step", "samples", "value", "gradient_norm")
        error = None if self.error is None else coordinates.as_floats(self.error)
        return Minimum(
            params=coordinates.as_tree(np.full(x.size, np.nan) if spoiled else x),
            error=error,
            value=np.nan if spoiled else float(self.value),
            value_error=float(self.value_error),
            y=None if spoiled else getattr(self.state, "y", None),
            extras={} if spoiled else self.extras,
            samples=round(self.samples),
            history={name: np.array([row[name] for row in self._rows]) for name in names},
            doubts=dict.fromkeys(causes, True),
            last_params=coordinates.as_tree(x),
            ended=ended,
            _unit="draws" if self.is_sampled else "evaluations",
            _measure_hessian=None if measure is None else functools.partial(measure, x),
        )
