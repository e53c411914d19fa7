"""Minimises a deterministic objective: descend, measure the place, and descend again if that shows a way."""

import functools
from typing import Any

import jax
import numpy as np

from jaxcso.minimizing._descent import Point
from jaxcso.minimizing._differences import contradicts
from jaxcso.minimizing._exact import Exact
from jaxcso.minimizing._metrics import Limited, Metric
from jaxcso.minimizing._search import FLAT, Search, fail
from jaxcso.minimizing._valleys import descend_roughly, lower_valley
from jaxcso.minimizing._verdict import judge
from jaxcso.minimizing._walk import MOST_SURVEYED, ROUNDING, Walk

_MOST_ROUNDS, _MOST_STEPS, _MOST_SCANS = 100, 20_000, 4
_UNSETTLED = "The search did not settle. Start nearer, or pass budget to take the best point within so many draws."


def minimise_exactly(exact: Exact, search: Search, key: jax.Array) -> str:
    if search.coordinates.size > MOST_SURVEYED and search.tolerance is not None:
        raise ValueError(
            f"tolerance was given, but x0 has {search.coordinates.size:,} entries, and errors are measured for at "
            f"most {MOST_SURVEYED}. Leave it out, and pass budget or callback to stop early."
        )
    walk = Walk(exact, search, key)
    return (_minimise_small if walk.is_small else _minimise_large)(walk, walk.start("x0"))


def _minimise_small(walk: Walk, point: Point) -> str:
    metric: Metric
    point, metric = descend_roughly(walk, point)
    search, tolerance, verdict, idle, scans = walk.search, walk.search.tolerance, None, 0, _MOST_SCANS
    for number in range(_MOST_ROUNDS):
        is_short = functools.partial(_is_short, 0 if tolerance is None else tolerance / 4 / 16**number)
        before, (point, ended) = point, walk.descend(point, metric, 30 + 4 * point.x.size, is_short)
        blocked_by, moved = walk.descent.blocked_by, np.abs(point.x - before.x)
        if scans and ended in ("stalled", "paused") and not blocked_by:
            lower = lower_valley(walk, point)
            scans = 0 if lower is None else scans - 1
            if lower is not None:
                walk.move_to(point := lower)
                metric, verdict = Limited(walk.descent.units, point.gradient), None
                continue
        idle = 0 if verdict is None or walk.is_lower(point, before) else idle + 1
        if verdict is not None and idle and (idle > 1 or (moved <= verdict.floor).all()):
            search.error, search.value_error = (
                verdict.error + moved,
                walk.rounding(point) + verdict.gain,
            )
            break

        walk.objective.is_loose = False
        verdict = judge(walk.at, point, metric, walk.region, walk.coordinates, walk.sizes(point.x))
        walk.descent.noise, metric, best = verdict.value_noise, verdict.metric, walk.objective.best
        is_finite = np.isfinite(verdict.error).all()
        luck = verdict.gain + 2 * verdict.value_noise  # the lowest of many values has had some
        if best and walk.is_lower(best, point) and not (is_finite and point.value - best.value <= luck):
            walk.move_to(point := best)
            verdict = None
            continue
        search.error, search.value_error = verdict.error, walk.rounding(point) + verdict.gain
        if search.is_within_tolerance():
            return "tolerance"
        if ended == "budget":
            return walk.out_of_budget()
        if is_finite and not blocked_by and (verdict.error <= 2 * verdict.floor).all():
            break
    else:
        fail("line_search", message=_UNSETTLED)
    _check_unblocked(walk, point)
    if tolerance is not None and not search.is_within_tolerance():
        ratio, state = search.furthest_from_tolerance()
        fail("tolerance", message=f"{state}. {FLAT if np.isinf(ratio) else ROUNDING}")
    return "converged"


def _check_unblocked(walk: Walk, point: Point) -> None:
    """A failure ahead does no harm where the slope has faded, as it has when a penalty is too small to matter."""
    if not walk.descent.blocked_by:
        return
    pull = np.abs(point.gradient * walk.sizes(point.x)) @ ~walk.region.held(point.x, point.gradient)
    unseen, fall = 1e3 * walk.descent.resolution(point.value), walk.first.value - point.value
    if pull > max(unseen, min(10 * unseen, 1e-2 * fall), 1e-4 * fall):
        fail(*walk.descent.blocked_by, first="The objective still falls towards points at which it fails.")
    walk.search.value_error += pull


def _is_short(limit: Any, before: Point, after: Point) -> bool:
    return bool((np.abs(after.x - before.x) < limit).all())


def _minimise_large(walk: Walk, point: Point) -> str:
    """Until a fresh start gains nothing, in the first units or in those of the entries themselves."""
    if not point.gradient.any():
        walk.differences(point).chord(walk.descent.units / 16)  # it feels for the edges of the plateau
        if (best := walk.objective.best) is None or not walk.is_lower(best, point):
            walk.search.error = walk.search.unknown()
            return "converged"
        walk.move_to(point := best)
    (point, metric), idle = descend_roughly(walk, point), 0
    for number in range(_MOST_ROUNDS):
        before, (point, ended) = point, walk.descend(point, metric, _MOST_STEPS)
        idle = 0 if not number or walk.is_lower(point, before) else idle + 1
        if not ended:
            fail("line_search", message=_UNSETTLED)
        if idle == 2:
            break
        if not number:
            walk.differences(point)
        metric = Limited(walk.descent.units if number % 2 else walk.sizes(point.x), point.gradient)
    else:
        fail("line_search", message=_UNSETTLED)
    _check_unblocked(walk, point)
    step = 1e-3 * walk.sizes(point.x) * np.sign(point.gradient) * ~walk.region.held(point.x, point.gradient)
    if contradicts(walk.inside, point, step, walk.descent.resolution(point.value)):
        fail("not_a_gradient")
    return "converged"
