"""What the ladder says about a problem: bias against m, and how fast the levels fade."""

import dataclasses
import math
from collections.abc import Callable, Iterator

import numpy as np

from jaxcso.diagnostics._ladder import Ladder
from jaxcso.diagnostics._statistics import (
    Measurement,
    Norm,
    decay_rate,
    mean_cross_product,
    tail_index,
    variance_terms,
)

_FITTED_LEVELS = 3  # the deepest ones, since the first few are far from any power law
_ROUNDING = 8 * float(np.finfo(np.float32).eps)
_SLOW_BIAS_RATE = 0.75


@dataclasses.dataclass(frozen=True)
class Levels:
    """Each dict maps m to a measurement for one outer point."""

    bsgd_bias: dict[int, Norm]
    bsgd_variance: dict[int, Measurement]
    jackknife_bias: dict[int, Norm]
    jackknife_variance: dict[int, Measurement]
    level_variance: dict[int, Measurement]
    bias_rate: Measurement
    variance_rate: Measurement
    jackknife_rate: float
    tail_index: float
    single_share: float  # of the points that have one sample
    has_wrong_count: bool


@dataclasses.dataclass(frozen=True)
class StratifiedMethod:
    """Each dict maps m to a measurement for one outer point."""

    bias: dict[int, Norm] = dataclasses.field(default_factory=dict)
    variance: dict[int, Measurement] = dataclasses.field(default_factory=dict)  # as one of `step_points` in a step
    lone_variance: dict[int, Measurement] = dataclasses.field(default_factory=dict)  # as the only one


@dataclasses.dataclass(frozen=True)
class StratifiedLevels:
    bsgd: StratifiedMethod
    jackknife: StratifiedMethod
    step_points: int


def read_ladder(ladder: Ladder) -> tuple[Levels, np.ndarray]:
    """The levels, and each group's estimate of the true gradient, which is NaN unless a point has three draws."""
    sizes = 2 ** np.arange(ladder.differences.shape[1])
    bsgd_terms, level_terms, jackknife_terms = np.moveaxis(variance_terms(ladder.means, ladder.spreads), -1, 0)
    top = math.ceil(math.log2(max(ladder.counts.max(), 1)))  # above this level no point has more draws to add
    rounding = _ROUNDING * np.sqrt(np.mean(ladder.magnitudes**2))

    # Means are kept as offsets from BSGD at m = 1, so the noise that all levels share never enters a bias.
    differences = ladder.differences[:, 1:]
    bsgd = np.cumsum(np.concatenate([np.zeros_like(differences[:, :1]), differences], axis=1), axis=1)
    jackknife = bsgd[:, 1:] + ladder.corrections[:, 1:]
    # The limit is the top jackknife, plus the geometric series that continues its last step.
    steps = np.diff(jackknife, axis=1)
    bias_rate = _rate_of_means(sizes[1:], differences, rounding)
    # The jackknife's bias is made of BSGD's at m and m/2, so in the end it falls no more slowly.
    slowest = plausible_rate(bias_rate, smooth=1)
    rate = plausible_rate(_rate_of_means(sizes[2:], steps, rounding), smooth=2, slowest=slowest)
    has_step = top >= 2  # without one the jackknife's bias is unknown, and BSGD's is known only to first order
    limit = jackknife[:, -1] + (steps[:, top - 2] / (2**rate - 1) if has_step else 0 if top else math.nan)

    def biases(sizes: np.ndarray, offsets: np.ndarray) -> dict[int, Norm]:
        return {int(m): _norm(offsets[:, level] - limit, rounding) for level, m in enumerate(sizes)}

    def variances(terms: np.ndarray, first: int) -> dict[int, Measurement]:
        return {int(sizes[level]): Measurement.of_mean(terms[:, level]) for level in range(first, len(sizes))}

    levels = Levels(
        bsgd_bias=biases(sizes, bsgd),
        bsgd_variance=variances(bsgd_terms, 0),
        jackknife_bias=biases(sizes[1:], jackknife) if has_step else {},
        jackknife_variance=variances(jackknife_terms, 1),
        level_variance=variances(level_terms, 1),
        bias_rate=bias_rate,
        variance_rate=_rate_of_variances(sizes[1:], level_terms[:, 1:], rounding),
        jackknife_rate=rate,
        tail_index=tail_index(ladder.magnitudes.ravel()),
        single_share=float(np.mean(ladder.counts == 1)),
        has_wrong_count=bool(ladder.counts.min() < 1),
    )
    return levels, ladder.differences[:, 0] + (limit if has_step else math.nan)


def read_stratified(measure: Callable[[int], Ladder], levels: int, step_points: int, stored: bool) -> StratifiedLevels:
    """`measure(level)` gives a ladder whose blocks at that level are independent Latin hypercubes.

    One such block is BSGD's batch, and two are the jackknife's. The levels above them give the limit. Stored samples
    have no strata, so for them one ladder serves for every m.
    """
    result = StratifiedLevels(StratifiedMethod(), StratifiedMethod(), step_points)
    for level in range(levels - 1):
        if not (stored and level):
            base, ladder = level, measure(level)
            own, _ = read_ladder(_from_level(ladder, base))
            terms = step_points * variance_terms(ladder.means, ladder.step_spreads)
        for method, m, biases, lone, in_step in (
            (result.bsgd, 2**level, own.bsgd_bias, own.bsgd_variance, terms[:, level, 0]),
            (result.jackknife, 2 * 2**level, own.jackknife_bias, own.jackknife_variance, terms[:, level + 1, 2]),
        ):
            method.variance[m], method.lone_variance[m] = Measurement.of_mean(in_step), lone[m >> base]
            if biases:
                method.bias[m] = biases[m >> base]
    return result


def level_warnings(levels: Levels) -> Iterator[str]:
    if not all_finite(levels):
        yield (
            "Some gradients of the problem were not finite at this point. "
            'If the outer function takes the logarithm of a mean of exponentials, use pool="logmeanexp".'
        ) + (" An inner_count below 1 or above what is stored also gives NaN." if levels.has_wrong_count else "")
        return
    if levels.single_share:
        yield (
            f"{levels.single_share:.1%} of the points have one sample. Every estimator keeps BSGD's bias at m = 1 "
            "on those, and so does the limit, so the biases shown leave it out. To be rid of it, drop those points."
        )
    if not levels.jackknife_bias:
        yield (
            "No point has more than two draws here, so the true gradient and the jackknife's bias cannot be measured, "
            "and BSGD's is only its distance from the jackknife. Raise inner_samples if the data allows, or pass a "
            "reference."
        )
    if levels.variance_rate.value < 1:
        yield (
            f"The level variance falls only like m^-{levels.variance_rate.value:.2f}, as at a kink or under a heavy "
            "tail. MLMC's deep levels then carry most of its variance, and it saves little. Smoothing a kink helps."
        )
    if levels.bias_rate.value + 2 * levels.bias_rate.error < _SLOW_BIAS_RATE:
        yield (
            f"BSGD's bias falls only like m^-{levels.bias_rate.value:.2f}, as at a kink or under a heavy tail. The "
            "jackknife cancels a bias of 1/m, so much remains, and the biases shown rest on an uncertain limit."
        )
    if levels.tail_index < 2:
        yield (
            f"The gradients have a heavy tail (index {levels.tail_index:.1f}; below 2 the variance is infinite). Rare "
            "draws decide the means, so the variances and errors shown may be far too low."
        )


def plausible_rate(fitted: Measurement, *, smooth: float, slowest: float = 0.5) -> float:
    """A rate to extrapolate with: no faster than a smooth problem's, which also serves where none could be fitted."""
    return smooth if math.isnan(fitted.value) else min(max(fitted.value, slowest), smooth)


def all_finite(levels: Levels) -> bool:
    return all(math.isfinite(variance.value) for variance in levels.jackknife_variance.values())


def _from_level(ladder: Ladder, level: int) -> Ladder:
    """The ladder in which a block of this level counts as one draw."""
    base = ladder.differences[:, : level + 1].sum(axis=1, keepdims=True)
    return dataclasses.replace(
        ladder,
        differences=np.concatenate([base, ladder.differences[:, level + 1 :]], axis=1),
        corrections=ladder.corrections[:, level:],
        means=ladder.means[:, level:],
        spreads=ladder.spreads[:, level:],
        counts=ladder.counts / 2**level,
    )


def _norm(values: np.ndarray, rounding: float) -> Norm:
    norm = Norm.of_mean(values)
    return dataclasses.replace(norm, detected=norm.detected and bool(norm.value > rounding))


def _rate_of_means(sizes: np.ndarray, values: np.ndarray, rounding: float) -> Measurement:
    """The rate at which the means shrink, over the deepest levels where they stand well clear of the noise."""
    norms = [_norm(values[:, level], rounding) for level in range(len(sizes))]
    clear = [level for level, norm in enumerate(norms) if norm.detected and norm.value > 4 * norm.error]
    clear = clear[-_FITTED_LEVELS:]
    grams = [values[:, level] @ values[:, level].T for level in clear]
    return Measurement.of_statistic(
        lambda groups: decay_rate(sizes[clear], np.array([mean_cross_product(gram, groups) for gram in grams])) / 2,
        len(values),
    )


def _rate_of_variances(sizes: np.ndarray, terms: np.ndarray, rounding: float) -> Measurement:
    clear = np.flatnonzero(terms.mean(axis=0) > rounding**2)[-_FITTED_LEVELS - 1 :]
    return Measurement.of_statistic(
        lambda groups: decay_rate(sizes[clear], terms[np.ix_(groups, clear)].mean(axis=0)), len(terms)
    )
