"""The bias and variance of stratified BSGD and the stratified jackknife, which follow no known law in m."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np

from jaxcso.diagnostics._ladder import Ladder
from jaxcso.diagnostics._levels import read_ladder, read_variances
from jaxcso.diagnostics._statistics import Measurement, Norm

STEP_POINTS = 32  # the outer points that are stratified together, if a group has so many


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


def read_stratified(measure: Callable[[int], Ladder], levels: int, step_points: int) -> StratifiedLevels:
    """`measure(level)` gives a ladder whose blocks at that level are independent Latin hypercubes.

    One such block is BSGD's batch, and two are the jackknife's. The levels above them give the limit.
    """
    result = StratifiedLevels(StratifiedMethod(), StratifiedMethod(), step_points)
    for level in range(levels - 1):
        ladder = _from_level(measure(level), level)
        own, _ = read_ladder(ladder)
        bsgd_terms, _, jackknife_terms = step_points * read_variances(ladder, ladder.step_spreads)
        for method, blocks, biases, lone, terms in (
            (result.bsgd, 1, own.bsgd_bias, own.bsgd_variance, bsgd_terms[:, 0]),
            (result.jackknife, 2, own.jackknife_bias, own.jackknife_variance, jackknife_terms[:, 1]),
        ):
            m = blocks * 2**level
            method.bias[m], method.lone_variance[m] = biases[blocks], lone[blocks]
            method.variance[m] = Measurement.of_mean(terms)
    return result


def _from_level(ladder: Ladder, level: int) -> Ladder:
    """The ladder in which a block of this level counts as one draw."""
    base = ladder.mean_differences[:, : level + 1].sum(axis=1, keepdims=True)
    return dataclasses.replace(
        ladder,
        mean_differences=np.concatenate([base, ladder.mean_differences[:, level + 1 :]], axis=1),
        first_plug_ins=ladder.first_plug_ins[:, level:],
        first_differences=ladder.first_differences[:, level:],
        corrections=jax.tree.map(lambda means: means[:, level:], ladder.corrections),
        spreads=ladder.spreads[..., level:],
        step_spreads=ladder.step_spreads[..., level:],
    )
