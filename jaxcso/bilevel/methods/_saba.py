"""SABA: SOBA with SAGA tables."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from optax.tree import sub

from jaxcso._core import checks, hardware, trees
from jaxcso._core.partition import Tree
from jaxcso._core.protocol import Estimator
from jaxcso._core.trees import add_scaled
from jaxcso._tracing.traced import read_apart
from jaxcso.bilevel import _guards
from jaxcso.bilevel._batches import NamedBatches
from jaxcso.bilevel._estimator import Step, build_method, zero_vector
from jaxcso.bilevel._linear import blown_up, relative_residual
from jaxcso.bilevel._oracle import BilevelOracle
from jaxcso.bilevel._problem import BilevelProblem, X, Y, check_problem
from jaxcso.bilevel._products import uses_differences


def saba(
    problem: BilevelProblem,
    inner_batches: Tree,
    outer_batches: Tree,
    *,
    step_size: optax.ScalarOrSchedule,
    hessian: str = "exact",
) -> Estimator:
    r""":func:`soba` for finite sums, with SAGA tables that remove the batch noise. It converges with constant steps.

    A step draws one inner and one outer batch. Each of SOBA's five terms has a table :math:`T`, with a row for each of
    its :math:`n` batches, which starts at zero. A term whose value is :math:`z` on batch :math:`i` is replaced by
    :math:`S[z]`:

    .. math::

        S[z] &= z - T_i + \frac{1}{n} \sum_{j=1}^n T_j, \quad \text{and then } T_i \leftarrow z \\
        y &\leftarrow y - a S[g_y] \\
        v &\leftarrow v - a \big(S[Hv] - S[f_y]\big) \\
        \text{estimate} &= S[f_x] - S[Jv]

    :math:`f` and :math:`g` are the outer and the inner loss, and their subscripts are gradients. :math:`H` is the
    Hessian of :math:`g` in :math:`y`, and :math:`Jv = \nabla_x \langle g_y, v \rangle`. All are taken at the old
    :math:`(x, y, v)`.

    Args:
        problem: The problem. Its samplers are not used.
        inner_batches: Fixed batches for the inner loss, stacked on a leading axis.
        outer_batches: Fixed batches for the outer loss, stacked on a leading axis.
        step_size: :math:`a`: a number or a schedule.
        hessian: ``"exact"`` or ``"finite_difference"``, as for :func:`aid`.

    Example:
        >>> targets = jnp.array([0.0, 1.0, 5.0])
        >>> problem = jaxcso.BilevelProblem(
        ...     inner_loss=lambda x, y, target: (y - x - target) ** 2 / 2,
        ...     outer_loss=lambda x, y, target: (y - target) ** 2 / 2,
        ...     inner_init=jnp.zeros_like,
        ... )
        >>> estimator = jaxcso.saba(problem, targets, targets + 1, step_size=0.1)
        >>> result = jaxcso.run(estimator, optax.sgd(0.02), 0.0, key=jax.random.key(0), steps=1000)
        >>> round(float(result.params), 3)
        1.0

    References:
        Dagréou, Ablin, Vaiter and Moreau, `A Framework for Bilevel Optimization that Enables Stochastic and Global
        Variance Reduction Algorithms
        <https://papers.nips.cc/paper_files/paper/2022/hash/aa84ec1ac3f5fdcf77bce2c22705ab77-Abstract-Conference.html>`__,
        NeurIPS 2022.
    """
    check_problem(problem)
    step_size_at = checks.rate("step_size", step_size)
    inner_batches, inner_rows = checks.stacked("inner_batches", inner_batches)
    outer_batches, outer_rows = checks.stacked("outer_batches", outer_batches)

    def step(oracle: BilevelOracle, batch: NamedBatches, x: X, y: Y, memory: dict[str, Any]) -> Step:
        a, v = step_size_at(oracle.count), memory["v"]  # our v is minus the paper's
        (inner_row, _), (outer_row, _) = batch.inner, batch.outer
        g = oracle.inner(x, y, batch.inner)
        f = oracle.outer(x, y, batch.outer)
        Jv, Hv = g.products(v)
        (g_y, Hv, Jv), inner_table = memory["inner"].exchange(inner_row, (g.grad_y, Hv, Jv), inner_rows)
        (f_y, f_x), outer_table = memory["outer"].exchange(outer_row, (f.grad_y, f.grad_x), outer_rows)
        residual = relative_residual(Hv, f_y)
        doubts = blown_up(a, v, Hv, residual)
        y = add_scaled(y, -a, g_y)
        v = add_scaled(v, -a, sub(Hv, f_y))
        memory = {"v": v, "inner": inner_table, "outer": outer_table}
        return Step(sub(f_x, Jv), y, memory, outer=f, linear_residual=residual, doubts=doubts)

    def init_memory(oracle: BilevelOracle, x: X, y: Y) -> dict[str, Any]:
        v, x = zero_vector(oracle, x, y), trees.widen(x)
        size = inner_rows * trees.size_in_bytes((v, v, x)) + outer_rows * trees.size_in_bytes((v, x))
        hardware.require_memory(size, "SABA's tables", "Use fewer, larger inner_batches and outer_batches, or soba.")
        return {"v": v, "inner": SagaTable.empty((v, v, x), inner_rows), "outer": SagaTable.empty((v, x), outer_rows)}

    estimator = build_method(
        "saba",
        _with_numbered_batches(problem, inner_batches, inner_rows, outer_batches, outer_rows),
        step,
        settings={"step_size": step_size, "hessian": hessian},
        guards=[_guards.keeps_start],
        init_memory=init_memory,
        differences=uses_differences(hessian, problem),
    )
    return dataclasses.replace(estimator, _tabulated=(inner_batches, outer_batches))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SagaTable:
    rows: Tree
    mean: trees.Sum  # compensated, since its rounding errors would be a bias that never fades

    @classmethod
    def empty(cls, like: Tree, count: int) -> "SagaTable":
        rows = jax.tree.map(lambda leaf: jnp.zeros((count, *leaf.shape), leaf.dtype), like)
        return cls(rows, trees.Sum.starting_at(trees.zeros(like)))

    def exchange(self, index: jax.Array, new: Tree, count: int) -> tuple[Tree, "SagaTable"]:
        """The SAGA estimate of the mean, and the table with the new row in it."""
        change = optax.tree.sub(new, read_apart(lambda rows: trees.row(rows, index), self.rows))
        rows = jax.tree.map(lambda table, row: table.at[index].add(row), self.rows, change)
        return optax.tree.add(change, self.mean.total), SagaTable(rows, self.mean.add(trees.divide(change, count)))


def _with_numbered_batches(
    problem: BilevelProblem, inner_batches: Tree, inner_rows: int, outer_batches: Tree, outer_rows: int
) -> BilevelProblem:
    """The problem on batches (row, batch), with the row uniform."""

    def sampler(batches: Tree, rows: int) -> Callable[[jax.Array], Tree]:
        def sample(key: jax.Array) -> Tree:
            index = jax.random.randint(key, (), 0, rows)
            return index, trees.row(batches, index)

        return sample

    def ignoring_row(function: Any) -> Any:
        return None if function is None else lambda *arguments: function(*arguments[:-1], arguments[-1][1])

    return dataclasses.replace(
        problem,
        inner_loss=ignoring_row(problem.inner_loss),
        outer_loss=ignoring_row(problem.outer_loss),
        inner_features=ignoring_row(problem.inner_features),
        sample_inner=sampler(inner_batches, inner_rows),
        sample_outer=sampler(outer_batches, outer_rows),
    )
