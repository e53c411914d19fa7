"""Methods that move y by one step for each step of x: DARTS, SOBA and SABA."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxcso._backend import hardware
from jaxcso._backend.tracing import unfused
from jaxcso._core import checks, trees
from jaxcso._core.partition import Tree
from jaxcso._core.protocol import Estimator
from jaxcso._core.trees import size_in_bytes
from jaxcso.bilevel import _guards
from jaxcso.bilevel._implicit import zero_vector
from jaxcso.bilevel._linear import relative_residual
from jaxcso.bilevel._losses import Batches
from jaxcso.bilevel._method import Outcome, Point, bilevel_estimator
from jaxcso.bilevel._problem import BilevelProblem, check_problem
from jaxcso.bilevel._products import curvature, differenced, uses_differences

_DARTS_RADIUS = 0.01


def darts(problem: BilevelProblem, *, step_size: optax.ScalarOrSchedule) -> Estimator:
    """The gradient through one inner step, with its second-order term by a finite difference.

    With ``y' = y - a g_y``, ``w = f_y(x, y')`` and ``e = 0.01/|w|``, the estimate is
    ``f_x(x, y') - a (g_x(x, y + ew) - g_x(x, y - ew))/(2e)``. Then ``y <- y'``. In effect it takes ``a I`` for the
    inverse Hessian, so it stays biased when y has converged.

    Args:
        problem: The problem.
        step_size: a: a number or a schedule.

    Example:
        >>> estimator = jaxcso.darts(bilevel_problem, step_size=0.2)

    References:
        Liu, Simonyan and Yang, DARTS: Differentiable Architecture Search, ICLR 2019.
    """
    check_problem(problem)
    step_size_at = checks.rate("step_size", step_size)

    def rule(point: Point) -> Outcome:
        losses, x, batch, a = point.losses, point.x, point.batch(0), step_size_at(point.step)
        inner = differenced(losses, x, point.y, batch, _DARTS_RADIUS)
        y = trees.add_scaled(point.y, -a, inner.g_y)
        outer = losses.outer_gradients(x, y, point.batch(1))
        gradient = trees.add_scaled(outer.f_x, -a, inner.products(outer.f_y)[0])
        return Outcome(gradient, y, outer.value, outer.extras, trees.norm(inner.g_y_at(y)))

    return _single_loop("darts", {"step_size": step_size}, problem, rule, differences=True)


def soba(problem: BilevelProblem, *, step_size: optax.ScalarOrSchedule, hessian: str = "exact") -> Estimator:
    """Moves y and the linear system's v by one stochastic step each, for each step of x.

    At the old point, on one inner and one outer batch: ``y <- y - a g_y``, ``v <- v - a (Hv - f_y)``, and the estimate
    is ``f_x - Jv``. It is right once y and v have settled, so x must move more slowly than they do. With constant
    steps, the batch noise sets a floor.

    Args:
        problem: The problem.
        step_size: a: a number or a schedule.
        hessian: ``"exact"`` or ``"finite_difference"``.

    Example:
        >>> estimator = jaxcso.soba(bilevel_problem, step_size=0.2)
        >>> result = jaxcso.run(estimator, optax.sgd(0.0), jnp.ones(3), key=jax.random.key(0), steps=100)
        >>> [round(value, 3) for value in result.estimator_state.y.tolist()]
        [1.0, 0.5, 0.25]

    References:
        Dagréou, Ablin, Vaiter and Moreau, A Framework for Bilevel Optimization that Enables Stochastic and Global
        Variance Reduction Algorithms, NeurIPS 2022.
    """
    check_problem(problem)
    step_size_at = checks.rate("step_size", step_size)

    def rule(point: Point) -> Outcome:
        return _joint_step(point, point.memory, hessian, step_size_at, lambda inner, outer: (inner, outer))

    settings = {"step_size": step_size, "hessian": hessian}
    return _single_loop("soba", settings, problem, rule, uses_differences(hessian), zero_vector)


def saba(
    problem: BilevelProblem,
    inner_batches: Tree,
    outer_batches: Tree,
    *,
    step_size: optax.ScalarOrSchedule,
    hessian: str = "exact",
) -> Estimator:
    """:func:`soba` for finite sums, with SAGA tables that remove the batch noise. It converges with constant steps.

    Each of ``g_y``, ``Hv``, ``Jv``, ``f_y`` and ``f_x`` has a table with one row for each batch, which starts at zero.

    Args:
        problem: The problem. Its samplers are not used.
        inner_batches: Fixed batches, stacked on a leading axis.
        outer_batches: The same for the outer loss.
        step_size: a: a number or a schedule.
        hessian: ``"exact"`` or ``"finite_difference"``.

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
        Dagréou, Ablin, Vaiter and Moreau, NeurIPS 2022.
    """
    check_problem(problem)
    step_size_at = checks.rate("step_size", step_size)
    inner_batches, inner_rows = checks.stacked("inner_batches", inner_batches)
    outer_batches, outer_rows = checks.stacked("outer_batches", outer_batches)
    numbered = _with_numbered_batches(problem, inner_batches, inner_rows, outer_batches, outer_rows)

    def init_memory(point: Point) -> dict[str, Any]:
        v, x = zero_vector(point), trees.widen(point.x)
        size = inner_rows * size_in_bytes((v, v, x)) + outer_rows * size_in_bytes((v, x))
        hardware.require_memory(size, "SABA's tables", "Use fewer, larger inner_batches and outer_batches, or soba.")
        return {"v": v, "inner": SagaTable.empty((v, v, x), inner_rows), "outer": SagaTable.empty((v, x), outer_rows)}

    def rule(point: Point) -> Outcome:
        tables = {}

        def reduce_variance(inner: Tree, outer: Tree) -> tuple[Tree, Tree]:
            inner, tables["inner"] = point.memory["inner"].exchange(point.batch(0)[0], inner, inner_rows)
            outer, tables["outer"] = point.memory["outer"].exchange(point.batch(1)[0], outer, outer_rows)
            return inner, outer

        outcome = _joint_step(point, point.memory["v"], hessian, step_size_at, reduce_variance)
        return dataclasses.replace(outcome, memory={"v": outcome.memory, **tables})

    settings = {"step_size": step_size, "hessian": hessian}
    return _single_loop("saba", settings, numbered, rule, uses_differences(hessian), init_memory)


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
        # If the read could run after the write, XLA would copy the whole table at every step.
        change = optax.tree.sub(new, unfused(lambda rows: trees.row(rows, index), self.rows))
        rows = jax.tree.map(lambda table, row: table.at[index].add(row), self.rows, change)
        return optax.tree.add(change, self.mean.total), SagaTable(rows, self.mean.add(trees.divide(change, count)))


def _joint_step(
    point: Point, v: Tree, hessian: str, step_size_at: Callable[[Any], Any], smooth: Callable[[Tree, Tree], Tree]
) -> Outcome:
    """SOBA's step, with `smooth` applied to the inner and the outer batch's terms."""
    losses, x, a = point.losses, point.x, step_size_at(point.step)
    inner = curvature(hessian, losses, x, point.y, point.batch(0))
    outer = losses.outer_gradients(x, point.y, point.batch(1))
    jv, hv = inner.products(v)
    (g_y, hv, jv), (f_y, f_x) = smooth((trees.widen(inner.g_y), hv, jv), (outer.f_y, outer.f_x))
    y = trees.add_scaled(point.y, -a, g_y)
    v = trees.add_scaled(v, -a, optax.tree.sub(hv, f_y))
    residuals = trees.norm(inner.g_y_at(y)), relative_residual(hv, f_y)
    return Outcome(optax.tree.sub(f_x, jv), y, outer.value, outer.extras, *residuals, memory=v)


def _single_loop(
    name: str,
    settings: dict[str, Any],
    problem: BilevelProblem,
    rule: Callable[[Point], Outcome],
    differences: bool,
    init_memory: Callable[[Point], Tree] | None = None,
) -> Estimator:
    def check(point: Point) -> None:
        _guards.keeps_start(name, point)
        if differences:
            _guards.resolves_differences(name, point)

    return bilevel_estimator(
        name,
        settings,
        problem,
        rule,
        batches=[Batches(problem.sample_inner), Batches(problem.sample_outer)],
        warm_start=True,
        differences=differences,
        check=check,
        init_memory=init_memory,
    )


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
