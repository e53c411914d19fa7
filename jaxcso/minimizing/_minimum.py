"""What `minimize` and `evaluate` return."""

import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxcso._core.partition import Tree
from jaxcso.minimizing._coordinates import Coordinates

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_ROWS = 10  # of entries, in the table and the plot
_ENDINGS = {"budget": "budget spent", "tolerance": "tolerance met", "callback": "stopped by callback"}


class Value(NamedTuple):
    """The objective at one x, from :func:`evaluate`.

    Attributes:
        value: The estimate.
        error: A 95% bound on its distance from the objective, from noise and bias together.
        samples: The draws made.
    """

    value: float
    error: float
    samples: int

    def __str__(self) -> str:
        return f"{with_error(self.value, self.error)}, from {self.samples:,} draws"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Minimum:
    """A local minimum, from :func:`minimize`. It prints as a table.

    Attributes:
        params: The minimiser, a tree like ``x0``. NaN if the call failed under ``throw=False``.
        error: A tree like ``x0``: for each entry, a 95% bound on its distance from the local minimiser, from noise,
            bias and the solver together. It is infinite along a flat direction, and where the search was stopped before
            it was measured. ``None`` for a deterministic problem of more than 256 entries.
        value: The objective at ``params``.
        value_error: A 95% bound on the error of ``value``. Where ``error`` is finite, it also covers the least value.
        y: The inner solution at ``params``, of a deterministic bilevel problem. For folds it has a row for each, and
            needs ``carry_state=True``. Otherwise ``None``.
        extras: The ``info.extras`` of a deterministic problem at ``params``, such as its constraints' multipliers.
        samples: The draws made. A gradient that draws nothing counts as one.
        history: A dict of arrays with a row for each step: ``step``, ``samples``, ``value``, ``gradient_norm`` and,
            for up to 1,000 entries, the flattened ``x``.
        doubts: A dict of flags, each true if the call failed for that cause.
        last_params: The best point found, also if the call failed.
        ended: Why it stopped: ``"converged"``, ``"tolerance"``, ``"budget"``, ``"callback"``, ``"interrupted"`` or
            ``"failed"``. A callback sees ``"running"``.
    """

    params: Tree
    error: Tree
    value: float
    value_error: float
    y: Tree
    extras: dict[str, Tree]
    samples: int
    history: dict[str, np.ndarray]
    doubts: dict[str, bool]
    last_params: Tree
    ended: str
    _unit: str
    _measure_hessian: Callable[[], np.ndarray] | None

    def hessian(self) -> np.ndarray:
        """The Hessian of the objective at ``params``, in the order of ``jax.flatten_util.ravel_pytree``.

        For a negative log likelihood, the standard errors are ``np.sqrt(np.diag(np.linalg.inv(result.hessian())))``.
        It comes from differences of gradients, within ``bounds`` but regardless of ``projection``. That of a sampled
        problem is measured on a part of the draws, and is good to about a tenth.

        Raises:
            Failed: If the minimum is at a kink, or the objective fails right beside it.
        """
        if self._measure_hessian is None:
            raise ValueError("hessian() needs the problem, which a pickle leaves behind. Call it before saving.")
        return self._measure_hessian()

    def plot(self) -> "Figure":
        """A figure of the value and the first entries of x along the search. It needs the ``plot`` extra."""
        import matplotlib.pyplot as plt

        history, (names, params, errors) = self.history, self._entries()
        figure, axes = plt.subplots(1, 2, figsize=(10, 3.4), layout="constrained", sharex=True)
        axes[0].plot(history["step"], history["value"], ".-")
        axes[0].set(xlabel="step", ylabel="objective", title=with_error(self.value, self.value_error))
        if "x" not in history:
            axes[1].semilogy(history["step"], history["gradient_norm"], ".-")
            axes[1].set(xlabel="step", ylabel="gradient norm")
            return figure
        for index, (name, entry, error) in enumerate(zip(names, params, errors, strict=True)):
            path, label = history["x"][:, index] - entry, f"{name} = {with_error(entry, error)}"
            axes[1].plot(history["step"], path / (np.abs(path).max(initial=0) or 1), ".-", label=label)
        axes[1].set(xlabel="step", ylabel="distance from the end, over its largest")
        figure.legend(loc="outside right upper", frameon=False)
        return figure

    def __repr__(self) -> str:
        names, params, errors = self._entries()
        rows = {"value": with_error(self.value, self.value_error)}
        rows |= {name: with_error(entry, error) for name, entry, error in zip(names, params, errors, strict=True)}
        if (more := Coordinates(self.last_params, "params").size - len(names)) > 0:
            rows["..."] = f"{more:,} more entries"
        causes = "".join(f", {name}" for name, flag in self.doubts.items() if flag)
        width, steps = max(map(len, rows)), len(self.history["step"][1:])
        lines = [f"  {name:<{width}}  {text}" for name, text in rows.items()]
        if np.isinf(errors).any() and self.ended not in ("failed", "running"):
            lines.append("An infinite error marks an entry in which no curvature was found, as on a plateau.")
        title = f"Minimum ({_ENDINGS.get(self.ended, self.ended)}{causes}): {steps:,} steps"
        return "\n".join([f"{title}, {self.samples:,} {self._unit}", *lines])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_measure_hessian": None}

    def _entries(self) -> tuple[list[str], np.ndarray, np.ndarray]:
        coordinates = Coordinates(self.last_params, "params")
        shown = np.arange(min(coordinates.size, _MOST_ROWS))
        errors = coordinates.flat(self.error) if jax.tree.leaves(self.error) else np.full(coordinates.size, np.nan)
        return coordinates.names(shown), coordinates.start[shown], errors[shown]


def with_error(number: float, error: float) -> str:
    """To the digits that the error leaves."""
    if math.isnan(error):
        return f"{number:.6g}"
    known = math.log10(abs(number) / error) if 0 < error < math.inf and 0 < abs(number) < math.inf else 4
    return f"{number:#.{min(max(math.ceil(known) + 1, 2), 12)}g} ± {error:.2g}".replace(". ", " ")
