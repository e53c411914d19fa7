"""SOX: a running inner mean for each of finitely many outer points."""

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


def sox(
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
    r"""For a finite sum over outer points: keeps a running inner mean for each, in place of a large batch.

    A table has a row :math:`u_i` for each of the :math:`n` outer points :math:`\xi_i`, and a step takes a set :math:`S`
    of :math:`B` rows. Let :math:`g_i(x)` be the mean of ``inner`` over :math:`m` fresh draws for :math:`\xi_i`, and let
    :math:`f_i(x, u)` be ``outer(x, xi_i, u)``:

    .. math::

        \text{estimate} &= \frac{1}{B} \sum_{i \in S}
        \left[ \nabla_x f_i(x, u_i) + \nabla g_i(x)^\top \nabla_u f_i(x, u_i) \right] \\
        u_i &\leftarrow (1 - \beta) u_i + \beta g_i(x) \quad \text{for } i \in S

    The estimate uses the table from before the update, and a row's first value comes from :math:`m` draws of its own.
    The cost of a step does not grow with :math:`n`. The state has ``table`` and ``seen``. Momentum comes from the optax
    chain.

    With ``rows``, the estimate uses the updated table. A loader's row is a whole pass old, and :math:`g_i/u_i` from so
    stale a mean can reach a million under a logarithm, where the updated one is at most :math:`1/\beta`. The price is a
    bias that shrinks with :math:`\beta`.

    Args:
        problem: The problem. Its ``sample_outer`` is not used.
        outer_points: The :math:`n` values of :math:`\xi`, stacked on a leading axis.
        inner_samples: :math:`m`.
        outer_samples: :math:`B`. By default the rows of a step are distinct, and each has probability :math:`B/n`.
        rate: :math:`\beta`: a number in (0, 1], or a schedule.
        sample_indices: ``sample_indices(key)`` gives the B rows of a step. A repeated row counts in the gradient each
            time, and is set to the mean of its updates. An index out of range fails, and leaves the table as it was.
        rows: For a problem that is built from one batch of a loader: the row of each of its points in the whole data
            set. A step then takes every point, with one inner draw unless ``inner_samples`` says otherwise. Without
            ``outer_points``, xi is the point's position in the batch.
        table_size: :math:`n`, with ``rows``: the size of the whole data set.
        chunk_size: As for :func:`bsgd`.

    Example:
        >>> points = jax.random.normal(jax.random.key(1), (50, 5))
        >>> estimator = jaxcso.sox(nested_problem, points, inner_samples=1, outer_samples=10, rate=0.05)
        >>> estimator.init(jnp.zeros(5)).table.shape
        (50,)

    References:
        Wang and Yang, `Finite-Sum Coupled Compositional Stochastic Optimization: Theory and Applications
        <https://proceedings.mlr.press/v162/wang22ak.html>`__, ICML 2022.
    """
    table = Table(problem, outer_points, inner_samples, outer_samples, sample_indices, rows, table_size)
    rate_at = checks.rate("rate", rate, at_most=1)

    def step(oracle: CSOOracle, rows: SampledRows, x: Tree, state: TrackerState) -> Estimate:
        g, through_jacobian = rows.inner_and_jacobian(x)
        updated = oracle.merge(rows.tracked, g, rate_at(state.step))
        u = rows.tracked if table.rows is None else updated
        loss, (f_x, f_u) = jax.value_and_grad(rows.outer, (0, 1), has_aux=True)(x, u)
        gradient = trees.add_scaled(trees.widen(f_x), 1, through_jacobian(u, f_u))
        return rows.finish(gradient, loss, updated)

    return table.estimator("sox", step, rate, chunk_size)
