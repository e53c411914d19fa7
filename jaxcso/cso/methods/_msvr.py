"""MSVR: running inner means, corrected for the movement of x."""

from collections.abc import Callable
from typing import Any

import chex
import jax
import optax

from jaxcso._core import checks, trees
from jaxcso._core.partition import Tree
from jaxcso._core.protocol import Estimate, Estimator
from jaxcso.cso._oracle import CSOOracle
from jaxcso.cso._problem import CSOProblem
from jaxcso.cso._table import SampledRows, Table, TrackerState


def msvr(
    problem: CSOProblem,
    outer_points: Tree = None,
    *,
    inner_samples: int | None = None,
    outer_samples: int | None = None,
    rate: optax.ScalarOrSchedule,
    sample_indices: Callable[[chex.PRNGKey], jax.Array] | None = None,
    rows: Any = None,
    table_size: int | None = None,
    chunk_size: int | None = None,
) -> Estimator:
    r""":func:`sox` with a correction for the movement of x, so that the table lags less.

    The estimate is that of :func:`sox`. At step :math:`t`, each of the :math:`B` rows that were drawn then moves its
    running mean :math:`u_i` by

    .. math::

        u_i &\leftarrow (1 - \beta) u_i + \beta g_i(x_t) + k \big(g_i(x_t) - g_i(x_{t-1})\big) \\
        k &= \frac{n - B}{B (1 - \beta)} + 1 - \beta

    :math:`g_i` is the mean of ``inner`` over :math:`m` fresh draws for point :math:`i`, the same draws at both values
    of x. A row gets no correction on its first visit. The correction can make a positive mean negative, so
    ``pool="logmeanexp"`` is refused.

    Args:
        problem: The problem. Its ``sample_outer`` is not used.
        outer_points: The :math:`n` outer points, stacked on a leading axis.
        inner_samples: :math:`m`.
        outer_samples: :math:`B`.
        rate: :math:`\beta`: a number in (0, 1), or a schedule.
        sample_indices: As for :func:`sox`.
        rows: For a loader, as for :func:`sox`.
        table_size: :math:`n`, with ``rows``.
        chunk_size: As for :func:`bsgd`.

    Example:
        >>> points = jax.random.normal(jax.random.key(1), (50, 5))
        >>> estimator = jaxcso.msvr(nested_problem, points, inner_samples=1, outer_samples=10, rate=0.05)

    References:
        Jiang, Li, Wang, Zhang and Yang, `Multi-block-Single-probe Variance Reduced Estimator for Coupled Compositional
        Optimization
        <https://papers.nips.cc/paper_files/paper/2022/hash/d13ee73683fd5567e5c07634a25cd7b8-Abstract-Conference.html>`__,
        NeurIPS 2022.
    """
    table = Table(problem, outer_points, inner_samples, outer_samples, sample_indices, rows, table_size)
    if problem.pool != "mean":
        raise ValueError(
            f"problem has pool={problem.pool!r}, and MSVR's correction can push a mean out of the logarithm's domain. "
            "Use sox."
        )
    if isinstance(rate, int | float) and rate == 1:
        raise ValueError("rate is 1, and MSVR's correction divides by 1 - rate. Pass a rate below 1, or use sox.")
    n, batch, rate_at = table.size, table.outer_samples, checks.rate("rate", rate, at_most=1)

    def step(oracle: CSOOracle, rows: SampledRows, x: Tree, state: TrackerState) -> Estimate:
        u, beta = rows.tracked, rate_at(state.step)
        g, through_jacobian = rows.inner_and_jacobian(x)
        loss, (f_x, f_u) = jax.value_and_grad(rows.outer, (0, 1), has_aux=True)(x, u)
        gradient = trees.add_scaled(trees.widen(f_x), 1, through_jacobian(u, f_u))
        averaged = oracle.merge(u, g, beta)
        k = (n - batch) / (batch * (1 - beta)) + 1 - beta
        corrected = trees.add_scaled(averaged, k, optax.tree.sub(g, rows.inner(state.previous)))
        # A new row was valued at this x, and has no lag.
        return rows.finish(gradient, loss, rows.where_seen(corrected, averaged))

    return table.estimator("msvr", step, rate, chunk_size, keeps_previous=True)
