"""Where x may lie: a box, or a convex set."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from jaxcso._core import checks
from jaxcso._core.partition import Tree
from jaxcso.minimizing._box import Box
from jaxcso.minimizing._convex_set import ConvexSet
from jaxcso.minimizing._coordinates import Coordinates

Region: TypeAlias = Box | ConvexSet


def free_directions(
    region: Region, x: np.ndarray, gradient: np.ndarray, margins: np.ndarray, spans: np.ndarray
) -> np.ndarray:
    """Columns that span the face against which the gradient presses x, even with an entry off by its margin.

    Each entry is pushed by its span, and one with none is left out.
    """
    is_tried = spans > 0
    axes, moves = np.diag(spans)[is_tried], []
    for push, span, margin in zip(axes, spans[is_tried], margins[is_tried], strict=True):
        aim = x - gradient * span**2 / (margin * span + np.abs(gradient) @ spans / 100 + 1e-100)
        centre = region.nearest(aim)
        moves += [(region.nearest(aim + sign * push) - centre)[is_tried] / spans[is_tried] for sign in (1, -1)]
    _, sizes, rows = np.linalg.svd(np.reshape(moves, (2 * len(axes), len(axes))), full_matrices=False)
    return (rows[sizes > 1e-3] @ axes).T


def region_of(coordinates: Coordinates, bounds: Any, projection: Callable[[Tree], Tree] | None) -> Region:
    checks.function("projection", projection, "x", optional=True)
    if projection is not None:
        if bounds is not None:
            raise ValueError(
                "bounds and projection were both given, and one after the other does not project onto what they share. "
                "Pass one projection onto the whole set."
            )
        return ConvexSet.of(projection, coordinates)
    if bounds is None:
        bounds = None, None
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise TypeError(
            f"bounds is {checks.describe(bounds)}. Pass (low, high), each a number, None or a tree like x0, and "
            "not a pair for each entry."
        )
    has_pairs = coordinates.size == 2 and all(isinstance(side, tuple | list) and len(side) == 2 for side in bounds)
    if has_pairs and not (isinstance(bounds, tuple) and isinstance(coordinates.floats, tuple)):
        raise ValueError(
            f"bounds is {bounds}, which could be (low, high), or a pair for each entry as in SciPy. Pass (low, high) "
            "with arrays, such as (np.array([0, 1]), np.array([5, np.inf]))."
        )
    low = coordinates.spread("bounds[0], which holds all the lower bounds,", bounds[0], -np.inf)
    high = coordinates.spread("bounds[1], which holds all the upper bounds,", bounds[1], np.inf)
    if (crossed := np.flatnonzero((low > high) | (low == np.inf) | (high == -np.inf))).size:
        raise ValueError(
            f"bounds leave no room for {coordinates.names(crossed[:1])[0]}: from {low[crossed[0]]} to "
            f"{high[crossed[0]]}. Pass (low, high), with all the lower bounds first."
        )
    return Box(coordinates.rounded(low), coordinates.rounded(high))
