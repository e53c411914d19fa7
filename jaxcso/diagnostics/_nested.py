"""The report on a nested problem: its levels, and the estimator that would be best for a budget of draws."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxcso._core import checks
from jaxcso._core.protocol import Estimator
from jaxcso.cso._problem import CSOProblem
from jaxcso.cso.methods._bsgd import bsgd
from jaxcso.cso.methods._jackknife import jackknife
from jaxcso.cso.methods._mlmc import mlmc
from jaxcso.diagnostics._compare import Comparison
from jaxcso.diagnostics._diagnosis import Diagnosis, Printable, table, with_warnings
from jaxcso.diagnostics._levels import (
    Levels,
    StratifiedLevels,
    StratifiedMethod,
    all_finite,
    level_warnings,
    plausible_rate,
)
from jaxcso.diagnostics._statistics import Measurement, Norm

_STEPS = 2000  # the budget is cut into about so many batches
_FEWEST_STEPS = 200
_EXTRA_LEVELS = 4  # how far past the measurements a power law is trusted
_MLMC_HANDICAP = 1.1  # it is the best of many noisy candidates, and slower to compile
_STRATIFIED_HANDICAP = 1.25  # its draws cost more, and a smaller gain may be noise


@dataclasses.dataclass(frozen=True)
class Candidate:
    estimator: Estimator
    steps: int
    squared_bias: float
    variance: float  # of the mean over the steps

    @property
    def squared_error(self) -> float:
        return self.squared_bias + self.variance


@dataclasses.dataclass(frozen=True, repr=False)
class Recommendation(Printable):
    """The best candidate of each method, best first."""

    budget: float
    candidates: tuple[Candidate, ...]
    warnings: tuple[str, ...]

    @property
    def estimator(self) -> Estimator:
        return self.candidates[0].estimator

    def __str__(self) -> str:
        rows = [
            [repr(one.estimator), f"{one.steps:,}"]
            + [
                "n/a" if math.isnan(value) else f"{value:.2g}"
                for value in (one.squared_bias, one.variance, one.squared_error)
            ]
            for one in self.candidates
        ]
        choices = table(["best of each method", "steps", "bias^2", "variance", "sum"], rows)
        return with_warnings([f"For {self.budget:,.0f} draws, use {self.estimator!r}.", choices], self.warnings)


class NestedDiagnosis(Diagnosis):
    """The :class:`Diagnosis` of a :class:`CSOProblem` that has ``sample_outer``.

    Attributes:
        levels: Its ``bsgd_bias``, ``bsgd_variance``, ``jackknife_bias``, ``jackknife_variance`` and ``level_variance``
            map m to a measurement for one outer point. ``bias_rate`` and ``variance_rate`` are r in ``m**-r``, for
            BSGD's bias and the level variance; NaN if there is none to see.
        stratified: With ``stratified=True``, else ``None``. Its ``bsgd`` and ``jackknife`` each map m to a ``bias``, to
            the ``variance`` of one outer point in a step of ``step_points``, and to its ``lone_variance``.
    """

    def __init__(
        self,
        estimators: dict[str, Comparison],
        reference_norm: Norm,
        warnings: Sequence[str],
        problem: CSOProblem,
        levels: Levels,
        stratified: StratifiedLevels | None,
    ) -> None:
        super().__init__(estimators, reference_norm, warnings)
        self._problem, self.levels, self.stratified = problem, levels, stratified

    def recommend(self, budget: float | None = None, *, error: float | None = None) -> Recommendation:
        """Chooses among :func:`bsgd`, :func:`jackknife` and :func:`mlmc`, and draws nothing.

        The choice has the least squared bias plus variance of the mean gradient over the budget. That sum sets the gap
        that averaged SGD reaches, so diagnose a point near the solution. After ``diagnose(..., stratified=True)``,
        stratified BSGD and the stratified jackknife compete too.

        Args:
            budget: The draws of the whole run, as for :func:`run`.
            error: Is for a bilevel problem.

        Returns:
            A printable object with the ``estimator``, its ``warnings``, and ``candidates``: the best ``estimator`` of
            each method, best first, with its ``steps``, ``squared_bias`` and ``variance``.
        """
        if budget is None or error is not None:
            return super().recommend(budget, error=error)
        return _recommend(self._problem, self.levels, self.stratified, checks.positive("budget", budget))

    def _curves(self) -> Levels:
        return self.levels

    def _paragraphs(self) -> Iterator[str]:
        levels, stratified = self.levels, self.stratified
        yield from super()._paragraphs()
        yield _against_m(
            levels.bsgd_bias,
            levels.bsgd_variance,
            levels.jackknife_bias,
            levels.jackknife_variance,
            levels.level_variance,
        )
        yield (
            f"BSGD's bias falls like m^-r, with r = {levels.bias_rate} (1 is usual)\n"
            f"The level variance falls like m^-r, with r = {levels.variance_rate} (2 if smooth)"
        )
        if stratified is not None:
            yield f"With stratified=True, in steps of {stratified.step_points} outer points:"
            yield _against_m(
                stratified.bsgd.bias, stratified.bsgd.variance, stratified.jackknife.bias, stratified.jackknife.variance
            )


def _against_m(*columns: dict[int, Any]) -> str:
    header = ["m", "BSGD bias", "BSGD variance", "jackknife bias", "jackknife variance", "level variance"]
    rows = [[m, *(column.get(m, "") for column in columns)] for m in sorted(set().union(*columns))]
    return table(header[: 1 + len(columns)], rows)


def _recommend(
    problem: CSOProblem, levels: Levels, stratified: StratifiedLevels | None, budget: float
) -> Recommendation:
    if not all_finite(levels):
        raise ValueError("The problem's gradients were not finite at this point. Mend that, or diagnose another point.")
    if levels.single_share == 1:
        raise ValueError("Every point has one sample, so no method can lower the bias. Use bsgd with inner_samples=1.")
    if budget < 2 * _FEWEST_STEPS:
        raise ValueError(
            f"budget is {budget:g} draws, too few for {_FEWEST_STEPS} steps. Pass {2 * _FEWEST_STEPS} or more."
        )
    measured = max(levels.bsgd_bias)
    # Logged data may hold no more than was measured, and two sizes give no power law.
    extrapolates = problem.sample_inner_batch is None and bool(levels.jackknife_bias)
    largest = measured * 2**_EXTRA_LEVELS if extrapolates else measured
    sizes = [2**level for level in range(largest.bit_length())]
    bias_rate = plausible_rate(levels.bias_rate, smooth=1)
    variance_rate = plausible_rate(levels.variance_rate, smooth=2, slowest=0)
    bsgd_bias = _squared_biases(levels.bsgd_bias, sizes, bias_rate)
    jackknife_bias = {2: math.nan}
    if levels.jackknife_bias:
        jackknife_bias = _squared_biases(levels.jackknife_bias, sizes[1:], levels.jackknife_rate)
    bsgd_variance = _variances(levels.bsgd_variance, sizes)
    level_variance = _level_variances(levels.level_variance, sizes[1:], variance_rate)
    plans = [
        _single_level(bsgd, bsgd_bias, bsgd_variance, budget),
        _single_level(jackknife, jackknife_bias, _variances(levels.jackknife_variance, sizes[1:]), budget),
        _multilevel(bsgd_bias, bsgd_variance, level_variance, round((variance_rate + 1) / 2, 1), budget),
    ]
    if stratified is not None:
        plans += [
            _stratified(bsgd, stratified.bsgd, stratified.step_points, bias_rate, budget),
            _stratified(jackknife, stratified.jackknife, stratified.step_points, levels.jackknife_rate, budget),
        ]
    best = [min(affordable, key=_Plan.score) for method in plans if (affordable := [*filter(_Plan.affordable, method)])]
    chosen, warnings = sorted(best, key=_Plan.score), tuple(level_warnings(levels))
    if chosen[0].top > measured:
        extrapolated = f"m = {chosen[0].top} is extrapolated from m up to {measured}. To check it, raise inner_samples."
        warnings = (*warnings, extrapolated)
    if chosen[0].is_largest_stratified:
        warnings = (*warnings, f"m = {chosen[0].top} is the largest measured with strata. Raise inner_samples.")
    candidates = (Candidate(plan.build(problem), plan.steps, plan.squared_bias, plan.variance) for plan in chosen)
    return Recommendation(budget, tuple(candidates), warnings)


@dataclasses.dataclass(frozen=True)
class _Plan:
    build: Callable[[CSOProblem], Estimator]
    top: int  # the most inner draws for one point
    steps: int
    squared_bias: float
    step_variance: float
    handicap: float = 1.0
    is_largest_stratified: bool = False

    @property
    def variance(self) -> float:
        return self.step_variance / self.steps

    def affordable(self) -> bool:
        return self.steps >= _FEWEST_STEPS

    def score(self) -> float:
        """Where the jackknife's bias is unknown, the others' are their distances from it, and it has none."""
        return self.handicap * ((0 if math.isnan(self.squared_bias) else self.squared_bias) + self.variance)


def _single_level(
    method: Callable[..., Estimator], squared_biases: dict[int, float], variances: dict[int, float], budget: float
) -> Iterator[_Plan]:
    for m, squared_bias in squared_biases.items():
        n = max(1, int(budget / (_STEPS * (m + 1))))
        build = functools.partial(method, inner_samples=m, outer_samples=n)
        yield _Plan(build, m, int(budget / (n * (m + 1))), squared_bias, variances[m] / n)


def _stratified(
    method: Callable[..., Estimator], measured: StratifiedMethod, step_points: int, bias_rate: float, budget: float
) -> Iterator[_Plan]:
    """Only the sizes that were measured, since no power law holds."""
    for m, squared_bias in _squared_biases(measured.bias, list(measured.bias), bias_rate).items():
        n = max(1, int(budget / (_STEPS * (m + 1))))
        # The part of the variance that the outer strata remove fades about like 1/n. None is counted on past the step.
        left = max(0, (step_points / n - 1) / (step_points - 1))
        variance = (1 - left) * measured.variance[m].value + left * measured.lone_variance[m].value
        if math.isfinite(squared_bias + variance):
            build = functools.partial(method, inner_samples=m, outer_samples=n, stratified=True)
            steps = int(budget / (n * (m + 1)))
            yield _Plan(build, m, steps, squared_bias, variance / n, _STRATIFIED_HANDICAP, m == max(measured.bias))


def _multilevel(
    squared_biases: dict[int, float],
    bases: dict[int, float],
    differences: dict[int, float],
    decay: float,
    budget: float,
) -> Iterator[_Plan]:
    sizes = list(bases)
    for first, base in enumerate(sizes):
        for levels in range(1, len(sizes) - first):
            used = sizes[first : first + levels + 1]
            shares, costs = 2.0 ** (-decay * np.arange(levels + 1)), np.array(used) + 1
            n = max(1, int(budget / (_STEPS * shares @ costs)))
            counts = np.ceil(n * shares)
            variance = float(np.sum([bases[base], *(differences[m] for m in used[1:])] / counts))
            build = functools.partial(mlmc, inner_samples=base, levels=levels, outer_samples=n, decay=decay)
            steps = int(budget / (counts @ costs))
            yield _Plan(build, used[-1], steps, squared_biases[used[-1]], variance, _MLMC_HANDICAP)


def _squared_biases(measured: dict[int, Norm], sizes: list[int], rate: float) -> dict[int, float]:
    """The measurement where it is clear. Elsewhere, the power law from the size before, as far as the data allow."""
    squares: dict[int, float] = {}
    for m in sizes:
        bias, continued = measured.get(m), squares.get(m // 2, math.inf) * 4**-rate
        if bias is None:
            squares[m] = continued
        else:
            squares[m] = bias.value**2 if bias.detected else min(continued, bias.value**2 + bias.squared.error)
    return squares


def _variances(measured: dict[int, Measurement], sizes: list[int]) -> dict[int, float]:
    """Past the measurements, a constant from the outer draw plus a part in 1/m, fitted to the last two sizes."""
    top = max(measured)
    last = measured[top].value
    fading = min(max(measured.get(top // 2, measured[top]).value - last, 0), last)
    return {m: measured[m].value if m <= top else last - fading * (1 - top / m) for m in sizes}


def _level_variances(measured: dict[int, Measurement], sizes: list[int], rate: float) -> dict[int, float]:
    top = max(measured)
    return {m: measured[m].value if m <= top else measured[top].value * (m / top) ** -rate for m in sizes}
