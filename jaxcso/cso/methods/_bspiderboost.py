"""BSpiderBoost: BSGD's estimate in the SPIDER recursion."""

import dataclasses

from jaxcso._core import checks
from jaxcso._core.protocol import Estimator
from jaxcso.cso._problem import CSOProblem
from jaxcso.cso.methods._bsgd import bsgd
from jaxcso.cso.methods._spider import spider


def bspiderboost(
    problem: CSOProblem,
    *,
    inner_samples: int,
    refresh_samples: int,
    outer_samples: int,
    period: int,
    chunk_size: int | None = None,
    stratified: bool = False,
) -> Estimator:
    """BSGD's estimate inside the :func:`spider` recursion: the same bias, and less variance for smooth objectives.

    Args:
        problem: The problem.
        inner_samples: m.
        refresh_samples: N1, the outer points of a refresh.
        outer_samples: N2, the outer points of the other steps.
        period: q. Steps 0, q, 2q, ... refresh.
        chunk_size: As for :func:`bsgd`.
        stratified: As for :func:`bsgd`.

    Example:
        >>> estimator = jaxcso.bspiderboost(
        ...     nested_problem, inner_samples=4, refresh_samples=400, outer_samples=40, period=20
        ... )

    References:
        Hu, Zhang, Chen and He, NeurIPS 2020, appendix B.4.
    """
    m, refresh_samples = checks.count("inner_samples", inner_samples), checks.count("refresh_samples", refresh_samples)
    refresh = bsgd(
        problem, inner_samples=m, outer_samples=refresh_samples, chunk_size=chunk_size, stratified=stratified
    )
    update = bsgd(problem, inner_samples=m, outer_samples=outer_samples, chunk_size=chunk_size, stratified=stratified)
    estimator = spider(refresh, update, period=period)
    settings = {**update.settings, "refresh_samples": refresh_samples, "period": estimator.settings["period"]}
    return dataclasses.replace(estimator, name="bspiderboost", settings=settings)
