"""The figure of a diagnosis. Only this module needs Matplotlib."""

import math
import textwrap
from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from jaxcso.diagnostics._bilevel import StepErrors
from jaxcso.diagnostics._compare import Comparison
from jaxcso.diagnostics._levels import Levels
from jaxcso.diagnostics._statistics import Measurement, Norm


def draw(estimators: Mapping[str, Comparison], reference: Norm, curves: Levels | StepErrors | None) -> Figure:
    heights = [1.4 + 0.4 * len(estimators)] * bool(estimators) + [3.4] * (curves is not None)
    if not heights:
        raise ValueError("There is nothing to plot: no estimators, and a gradient of zero or NaN. Diagnose another x.")
    figure = plt.figure(figsize=(11, sum(heights)), layout="constrained")
    parts = figure.subfigures(len(heights), 1, height_ratios=heights, squeeze=False)[:, 0]
    if estimators:
        _draw_estimators(parts[0].subplots(1, 5, sharey=True), estimators, reference)
    if isinstance(curves, Levels):
        _draw_levels(parts[-1].subplots(1, 3), curves)
    elif curves is not None:
        _draw_steps(parts[-1].subplots(), curves)
    return figure


def _draw_estimators(panels: Sequence[Axes], estimators: Mapping[str, Comparison], reference: Norm) -> None:
    titles = {"bias": "bias (◁ upper bound)", "variance": "variance", "cosine": "cosine", "samples": "draws"}
    for panel, (field, title) in zip(panels, (titles | {"seconds": "seconds"}).items(), strict=True):
        logarithmic = field != "cosine"
        for place, row in enumerate(estimators.values()):
            measurement = getattr(row, field)
            size = _shown(measurement)
            if not math.isfinite(size) or (logarithmic and size <= 0):
                text = "0" if size == 0 else "n/a"
                panel.text(0.03, place, text, transform=panel.get_yaxis_transform(), va="center", color=f"C{place}")
            elif _is_bound(measurement):
                panel.plot(size, place, "<", color=f"C{place}", markerfacecolor="none")
            else:
                panel.errorbar(size, place, xerr=2 * measurement.error, fmt="o", color=f"C{place}")
        if not panel.lines:
            panel.set_xticks([])
        elif logarithmic:
            sizes = np.concatenate([line.get_xdata() for line in panel.lines])
            if field == "bias" and reference.detected:
                panel.axvline(reference.value, color="grey", linestyle=":")
                panel.set_xlabel("dotted: the gradient's norm")
                sizes = np.append(sizes, reference.value)
            # Whole decades, so that there are always ticks to read.
            low, high = math.floor(math.log10(sizes.min() / 1.3)), math.ceil(math.log10(sizes.max() * 1.3))
            panel.set(xscale="log", xlim=(10.0**low, 10.0**high))
            panel.xaxis.set_minor_formatter(NullFormatter())
        else:
            panel.set_xlim(min(0, panel.get_xlim()[0]), 1.05)
        panel.set_title(title)
        panel.grid(alpha=0.3)
    panels[0].set_yticks(range(len(estimators)), [textwrap.fill(name, 40) for name in estimators])
    panels[0].set_ylim(len(estimators) - 0.5, -0.5)


def _draw_levels(panels: Sequence[Axes], levels: Levels) -> None:
    curves: list[tuple[str, dict[str, Mapping[int, Measurement]]]] = [
        ("bias (▽ upper bound)", {"BSGD": levels.bsgd_bias, "jackknife": levels.jackknife_bias}),
        ("variance of one outer point", {"BSGD": levels.bsgd_variance, "jackknife": levels.jackknife_variance}),
        ("level variance", {"measured": levels.level_variance}),
    ]
    for panel, (title, named) in zip(panels, curves, strict=True):
        for (label, curve), colour in zip(named.items(), ("black", "C9"), strict=False):
            clear = {m: one for m, one in curve.items() if not _is_bound(one) and one.value > 0}
            bounds = {m: _shown(one) for m, one in curve.items() if _is_bound(one) and _shown(one) > 0}
            values, errors = [one.value for one in clear.values()], [2 * one.error for one in clear.values()]
            panel.errorbar(list(clear), values, errors, fmt="o-", color=colour, label=label)
            panel.plot(list(bounds), list(bounds.values()), "v", color=colour, markerfacecolor="none")
        if any(_shown(one) > 0 for curve in named.values() for one in curve.values()):
            panel.set_yscale("log")
        panel.set(xscale="log", title=title, xlabel="inner samples m")
        panel.set_xticks(list(levels.bsgd_bias), map(str, levels.bsgd_bias))
        panel.set_xticks([], minor=True)
        panel.grid(alpha=0.3)
    if math.isfinite(levels.variance_rate.value):
        sizes = np.array(list(levels.level_variance), float)
        last, ratios = levels.level_variance[max(levels.level_variance)].value, sizes[-1] / sizes
        panels[2].plot(sizes, last * ratios, "--", color="grey", label="$1/m$: too slow")
        panels[2].plot(sizes, last * ratios**2, ":", color="grey", label="$1/m^2$: smooth")
    for panel in panels:
        panel.legend()


def _draw_steps(panel: Axes, steps: StepErrors) -> None:
    curves = {f"inner solve, {steps.solver}": steps.inner, "linear solve, CG": steps.linear}
    for (label, curve), colour in zip(curves.items(), ("black", "C9"), strict=True):
        if curve:
            panel.plot(list(curve), list(curve.values()), "o-", color=colour, label=label)
    if any(0 < error < math.inf for curve in curves.values() for error in curve.values()):
        panel.set_yscale("log")
    panel.set(
        xscale="log", title="relative error of aid's hypergradient", xlabel="steps of the solve that is cut short"
    )
    panel.grid(alpha=0.3)
    panel.legend()


def _is_bound(measurement: Measurement) -> bool:
    return isinstance(measurement, Norm) and not measurement.detected


def _shown(measurement: Measurement) -> float:
    return measurement.bound if isinstance(measurement, Norm) and not measurement.detected else measurement.value
