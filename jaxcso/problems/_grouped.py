"""A nested problem on a long table of samples, in groups of any sizes."""

import warnings
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxcso._backend.stratified import shuffled
from jaxcso._core import checks, trees
from jaxcso._core.partition import Tree, is_traced
from jaxcso.cso._problem import CSOProblem

_ROUNDS = 24  # two samples keep their distance with probability about 2**-24


def grouped(
    inner: Callable[[Tree, Tree, Tree], Tree],
    outer: Callable[[Tree, Tree, Tree], Any],
    *,
    points: Tree,
    samples: Tree,
    groups: Any,
    pool: str = "mean",
    has_aux: bool = False,
) -> CSOProblem:
    r"""A nested problem on logged data: a table of points, and a long table of their samples.

    .. math::

        F(x) = \frac{1}{n} \sum_{i=1}^n f\big(x, p_i, \mathbb{E}_{s \mid i}\, g(x, p_i, s)\big)

    :math:`p_i` is row :math:`i` of ``points``, and its samples :math:`s` are taken as independent draws. They are read
    without replacement, so :func:`jaxcso.minimize` and :func:`jaxcso.jackknife` cancel the bias that a small group's
    mean would leave. A group of one sample keeps its bias, and a warning names such groups.

    xi is a point's row number, so :func:`jaxcso.sox` and :func:`jaxcso.msvr` take ``jnp.arange(n)`` as their points.

    Args:
        inner: :math:`g`: ``inner(x, point, sample) -> pytree``.
        outer: :math:`f`: ``outer(x, point, mean) -> scalar``.
        points: An array with a row for each group, or a pytree of such arrays. A data frame gives a dict of columns.
        samples: The same with a row for each sample, in any order.
        groups: For each sample, the row of ``points`` that it belongs to, counting from 0. If ``points`` is a data
            frame or a series, labels that are not numbers are looked up in its index.
        pool: As for :class:`jaxcso.CSOProblem`.
        has_aux: As for :class:`jaxcso.CSOProblem`.

    Example:
        Sales follow a market's mean price with a slope of 2, but each market shows only a few noisy prices. Least
        squares on their means would give 1.5.

        >>> random = np.random.default_rng(0)
        >>> markets, groups = random.normal(size=5000), np.repeat(np.arange(5000), random.integers(2, 6, 5000))
        >>> problem = jaxcso.problems.grouped(
        ...     inner=lambda slope, sales, price: slope * price,
        ...     outer=lambda slope, sales, mean: (mean - sales) ** 2,
        ...     points=2 * markets,
        ...     samples=markets[groups] + random.normal(size=len(groups)),
        ...     groups=groups,
        ... )
        >>> round(float(jaxcso.minimize(problem, 0.0).params), 1)
        2.0

    References:
        He and Kasiviswanathan, Debiasing Conditional Stochastic Optimization, NeurIPS 2023.
    """
    checks.function("inner", inner, "x", "point", "sample")
    checks.function("outer", outer, "x", "point", "mean")
    groups = _by_label(groups, points)
    (points, count), (samples, rows) = _table("points", points), _table("samples", samples)
    members = _checked_groups(groups, rows, count)
    counts = np.bincount(members, minlength=count)
    if (counts == 0).any():
        raise ValueError(
            f"groups gives no sample to {_listed(counts == 0)} of points. Leave such rows out, and number the others "
            "from 0, as np.unique(labels, return_inverse=True)[1] does."
        )
    if (counts == 1).any():
        warnings.warn(
            f"groups gives only one sample to {_listed(counts == 1)} of points. One sample says nothing of its own "
            "noise, so nothing can cancel its bias. Leave such rows out if a group's size is unrelated to its outcome.",
            stacklevel=2,
        )
    order, sizes, starts = (
        jnp.asarray(each, jnp.int32) for each in (np.argsort(members), counts, counts.cumsum() - counts)
    )
    longest = int(counts.max())

    def sample_batch(key: chex.PRNGKey, row: jax.Array, m: int) -> Tree:
        size = sizes[row].astype(jnp.uint32)
        places = jnp.minimum(jnp.arange(min(m, longest), dtype=jnp.uint32), size - 1)
        places = shuffled(places, size, jax.random.bits(key, (), jnp.uint32), _ROUNDS).astype(jnp.int32)
        return jax.tree.map(lambda column: column[order[starts[row] + places]], samples)

    return CSOProblem(
        sample_outer=lambda key: _uniform_row(key, count),
        sample_inner=None,
        inner=lambda x, row, sample: inner(x, trees.row(points, row), sample),
        outer=lambda x, row, mean: outer(x, trees.row(points, row), mean),
        pool=pool,
        sample_inner_batch=sample_batch,
        has_aux=has_aux,
        inner_count=lambda row: sizes[row],
    )


def _uniform_row(key: chex.PRNGKey, count: int) -> jax.Array:
    """From a word's top bits, which strata spread evenly. `randint`, on the low ones, fills the remainder."""
    first, second = jax.random.split(key)
    row = jax.random.bits(first, (), jnp.uint32) // jnp.uint32((2**32 - 1) // count)
    return jnp.where(row < count, row.astype(jnp.int32), jax.random.randint(second, (), 0, count, jnp.int32))


def _table(name: str, table: Any) -> tuple[Tree, int]:
    def as_arrays(node: Any, column: Any = None) -> Tree:
        if hasattr(node, "columns"):
            return {column: as_arrays(node[column], column) for column in node.columns}
        array = node if isinstance(node, jax.Array) else np.asarray(node)
        if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
            which = "a column" if column is None else f"the column {column!r}"
            raise TypeError(f"{name} has {which} of dtype {array.dtype}. Leave it out, or turn it into numbers.")
        return array

    def is_column(node: Any) -> bool:
        return isinstance(node, list) and all(isinstance(entry, int | float) for entry in node)

    return checks.stacked(name, jax.tree.map(as_arrays, table, is_leaf=is_column))


def _by_label(groups: Any, points: Any) -> Any:
    """Row numbers, for labels from the index of a data frame."""
    index = getattr(points, "index", None)
    if not hasattr(index, "get_indexer") or is_traced(groups) or (labels := np.asarray(groups)).dtype.kind in "iuf":
        return groups
    rows = index.get_indexer(labels)  # type: ignore[union-attr]
    if (rows < 0).any():
        raise ValueError(
            f"groups holds {labels[rows < 0][0]!r}, which is not in the index of points. Add it, or drop it."
        )
    return rows


def _checked_groups(groups: Any, rows: int, count: int) -> np.ndarray:
    if is_traced(groups):
        raise TypeError("groups is traced, but it fixes array shapes. Build the problem outside jit and vmap.")
    members = np.asarray(groups)
    if members.shape != (rows,):
        raise ValueError(
            f"groups has shape {members.shape}, and samples has {rows:,} rows. Pass one group for each row."
        )
    if members.dtype.kind not in "iuf" or not np.isin(members, np.arange(count)).all():
        stray = members[0] if members.dtype.kind not in "iuf" else members[~np.isin(members, np.arange(count))][0]
        raise ValueError(
            f"groups holds {np.asarray(stray).item()!r}, which is no row of points, from 0 to {count - 1:,}. For other "
            "labels, pass points as a data frame with the labels as its index."
        )
    return members.astype(int)


def _listed(chosen: np.ndarray) -> str:
    rows = np.flatnonzero(chosen)
    more = f" and {len(rows) - 8:,} more" * (len(rows) > 8)
    return f"row{'s' * (len(rows) > 1)} {', '.join(map(str, rows[:8]))}{more}"
