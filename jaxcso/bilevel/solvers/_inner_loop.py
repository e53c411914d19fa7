"""Steps of an optax optimizer."""

import dataclasses
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax

from jaxcso._backend.batching import LazyStack
from jaxcso._core import checks, trees
from jaxcso._core.optimizers import check_optimizer, take_step
from jaxcso._core.partition import Tree
from jaxcso.bilevel._inner_problem import InnerProblem, Objective, Solution
from jaxcso.bilevel._losses import Losses
from jaxcso.bilevel._problem import X, Y


@dataclasses.dataclass(frozen=True, eq=False)
class InnerLoop:
    """Solves the inner problem by steps of an optax optimizer, each on a fresh batch.

    The optimizer's state is new for each solve. It is handed ``value``, ``grad`` and ``value_fn``, so L-BFGS works.

    Attributes:
        optimizer: An optax optimizer, or ``x -> optimizer`` to learn its rates.
        steps: N. With a tolerance, the most steps to take.
        warm_start: Whether to start from the last step's solution, in place of ``inner_init(x)``. Methods that
            differentiate the loop (:func:`itd`, :func:`pzobo`, :func:`hozog`) then see only the N-step Jacobian, and
            stay biased even when the inner residual is zero.
        tolerance: Stop once the norm of the inner gradient is this small. ``info.inner_capped`` is 1 if the steps run
            out first.

    Example:
        >>> inner = jaxcso.InnerLoop(optax.sgd(0.2), steps=100)
    """

    optimizer: optax.GradientTransformation | Callable[[X], optax.GradientTransformation]
    steps: int
    _: dataclasses.KW_ONLY
    warm_start: bool = False
    tolerance: float | None = None

    def __post_init__(self) -> None:
        if callable(self.optimizer):
            checks.function("optimizer", self.optimizer, "x")
        else:
            check_optimizer("optimizer", self.optimizer)
        object.__setattr__(self, "steps", checks.count("steps", self.steps))
        checks.optional_positive("tolerance", self.tolerance)


def inner_optimizer(solver: InnerLoop, losses: Losses, x: X) -> optax.GradientTransformation:
    if not callable(solver.optimizer):
        return solver.optimizer
    optimizer = solver.optimizer(losses.x_skeleton.fill(x))
    check_optimizer("The result of the function given as InnerLoop's optimizer", optimizer)
    return optimizer


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Iterate:
    y: Y
    optimizer_state: Any
    residual: jax.Array  # kept only where features vary, to spare computing the last batch's again


@dataclasses.dataclass(frozen=True)
class Descent:
    """An inner loop at one x, on given batches."""

    solver: InnerLoop
    inner: InnerProblem
    optimizer: optax.GradientTransformation
    objective_at: Callable[[chex.Numeric], Objective]

    @classmethod
    def of(cls, solver: InnerLoop, inner: InnerProblem, batches: LazyStack) -> "Descent":
        optimizer = inner_optimizer(solver, inner.losses, inner.x)
        return cls(solver, inner, optimizer, lambda index: inner.objective(batches.take(index)))

    def solve(self, y0: Y) -> Solution:
        if self.solver.tolerance is not None:
            return self._solve_to(self.solver.tolerance, y0)
        return self.finish(advance(self.step, self.begin(y0), 0, self.solver.steps))

    def begin(self, y0: Y) -> Iterate:
        return Iterate(y0, self.optimizer.init(y0), jnp.zeros((), jax.eval_shape(trees.largest, y0).dtype))

    def finish(self, iterate: Iterate) -> Solution:
        residual = iterate.residual
        if not self.inner.features_vary:
            residual = self.inner.residual(self.objective_at(self.solver.steps - 1), iterate.y)
        return Solution(iterate.y, residual, self.inner)

    def step(self, iterate: Iterate, index: jax.Array) -> Iterate:
        objective, residual = self.objective_at(index), iterate.residual
        value, gradient = jax.value_and_grad(objective)(iterate.y)
        y, state = take_step(
            self.optimizer, gradient, iterate.optimizer_state, iterate.y, value=value, grad=gradient, value_fn=objective
        )
        if self.inner.features_vary:
            is_last = index == self.solver.steps - 1
            residual = jax.lax.cond(is_last, lambda: self.inner.residual(objective, y), lambda: iterate.residual)
        return Iterate(y, state, residual)

    def _solve_to(self, tolerance: float, y0: Y) -> Solution:
        """Each gradient decides whether to stop, and then serves the step."""
        last = self.solver.steps - 1

        def measured(index: jax.Array, y: Y, state: Any) -> tuple[Any, ...]:
            value, gradient = jax.value_and_grad(self.objective_at(jnp.minimum(index, last)))(y)
            return index, y, state, value, gradient, trees.norm(gradient)

        def step(loop: tuple[Any, ...]) -> tuple[Any, ...]:
            index, y, state, value, gradient, _ = loop
            extras = {"value": value, "grad": gradient, "value_fn": self.objective_at(index)}
            return measured(index + 1, *take_step(self.optimizer, gradient, state, y, **extras))

        start = measured(jnp.int32(0), y0, self.begin(y0).optimizer_state)
        _, y, *_, residual = jax.lax.while_loop(lambda loop: (loop[0] <= last) & (loop[-1] > tolerance), step, start)
        return Solution(y, residual, self.inner, capped=~(residual <= tolerance))


def advance(step: Callable[[Tree, jax.Array], Tree], iterate: Tree, first: int, stop: int) -> Tree:
    indices = jnp.arange(first, stop, dtype=jnp.int32)
    return jax.lax.scan(lambda iterate, index: (step(iterate, index), None), iterate, indices)[0]
