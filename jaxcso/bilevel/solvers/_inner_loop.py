"""Steps of an optax optimizer."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, cast

import chex
import jax
import jax.numpy as jnp
import optax

from jaxcso._backend.batching import LazyStack
from jaxcso._core import checks, trees
from jaxcso._core.optimizers import SIDESTEPPING, check_optimizer, contains, meant_params, paused, take_step, unpaused
from jaxcso._core.partition import Tree, strongly_typed
from jaxcso._tracing.traced import Traced
from jaxcso.bilevel._inner_problem import Differentiate, InnerProblem, Objective, OnBatch, Solution
from jaxcso.bilevel._losses import Losses
from jaxcso.bilevel._problem import BilevelProblem, X, Y
from jaxcso.bilevel._warm_start import WarmStart
from jaxcso.bilevel.solvers._interface import InnerSolver


@dataclasses.dataclass(frozen=True, eq=False)
class InnerLoop(InnerSolver):
    """Solves the inner problem by steps of an optax optimizer, each on a fresh batch.

    The optimizer is handed ``value``, ``grad`` and ``value_fn``, so L-BFGS works. With a schedule-free optimizer or
    SAM, the result is the point at which it is meant to be evaluated. An ``inner_root`` takes the gradient's place, so
    for ``y - T(x, y)``, ``optax.sgd(1.0)`` iterates T. An optimizer that needs the value is then refused.

    Attributes:
        optimizer: An optax optimizer, or ``x -> optimizer`` to learn its rates.
        steps: N. With a tolerance, the most steps to take.
        warm_start: Whether to start from the last step's solution, in place of ``inner_init(x)``. Methods that
            differentiate the loop (:func:`itd`, :func:`pzobo`, :func:`hozog`) then see only the N-step Jacobian, and
            stay biased even when the inner residual is zero.
        tolerance: Stop once the norm of the inner gradient is this small, and fail if the steps run out first. That
            is the gradient on all the data, so with :func:`epochs` each step takes a whole pass.
        carry_state: Whether the optimizer's state goes on from the last solve, with its moments and its schedule, so
            that the solves join into one long run. Otherwise it is new for each solve. It needs ``warm_start``.
        restart_every: Start that run again after this many outer steps: y, the optimizer's state, the sequence of
            batches and whatever the method carries. It needs ``warm_start``. Under :func:`over_tasks`, the tasks take
            turns to restart.

    Example:
        >>> inner = jaxcso.InnerLoop(optax.sgd(0.2), steps=100)
    """

    optimizer: optax.GradientTransformation | Callable[[X], optax.GradientTransformation]
    steps: int = dataclasses.field()  # required here, unlike in the base class
    _: dataclasses.KW_ONLY
    warm_start: bool = False
    tolerance: float | None = None
    carry_state: bool = False
    restart_every: int | None = None

    follows_inner_loss: ClassVar[bool] = True
    meets_constraints: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if callable(self.optimizer):
            checks.function("optimizer", self.optimizer, "x")
        else:
            check_optimizer("optimizer", self.optimizer)
        object.__setattr__(self, "steps", checks.count("steps", self.steps))
        checks.optional_positive("tolerance", self.tolerance)
        object.__setattr__(self, "restart_every", checks.optional_count("restart_every", self.restart_every))
        for name in ("carry_state", "restart_every"):
            if getattr(self, name) and not self.warm_start:
                raise ValueError(
                    f"{name} was given, but without a warm start every solve is new. Pass warm_start=True."
                )

    def run(self, inner: InnerProblem, y0: Y, batches: LazyStack, warm: WarmStart | None = None) -> Solution:
        return dataclasses.replace(self.stepper(self.facing(inner, batches), batches, warm).solve(y0), problem=inner)

    def stepper(
        self, inner: InnerProblem, batches: LazyStack, warm: WarmStart | None = None, *, steady: bool = False
    ) -> "Descent":
        optimizer = self.optimizer_at(inner.losses, inner.x)
        return Descent(self, inner, optimizer, lambda index: inner.objective(batches.take(index)), warm)

    def optimizer_at(self, losses: Losses, x: X) -> optax.GradientTransformation:
        if not callable(self.optimizer):
            return self.optimizer
        optimizer = self.optimizer(losses.x_skeleton.fill(x))
        check_optimizer("The result of the function given as InnerLoop's optimizer", optimizer)
        return optimizer

    def check_suits(self, problem: BilevelProblem) -> None:
        super().check_suits(problem)
        if problem.inner_prox is not None:
            raise TypeError(
                "inner is an InnerLoop, which cannot apply inner_prox, since an optax optimizer hides its step size. "
                "Pass jaxcso.Newton() or jaxcso.ProximalGradient()."
            )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Iterate:
    y: Y
    optimizer_state: Any
    residual: jax.Array  # kept only where features vary, to spare computing the last batch's again
    running: Tree = None  # the `inner_state`, which is not in `y` here


@dataclasses.dataclass(frozen=True)
class Descent:
    """An inner loop at one x, on given batches."""

    solver: InnerLoop
    inner: InnerProblem
    optimizer: optax.GradientTransformation
    objective_at: Callable[[chex.Numeric], Objective]
    warm: WarmStart | None = None
    differentiate: Differentiate = jax.value_and_grad
    take_step: Callable[..., tuple[Y, Any]] = take_step

    def solve(self, y0: Y) -> Solution:
        if self.solver.tolerance is not None:
            return self._solve_to(self.solver.tolerance, y0)
        return self.finish(advance(self.step, self.begin(y0), 0, self.solver.steps))

    def begin(self, start: Y) -> Iterate:
        y0, running = self.inner.losses.stepped(start), self.inner.losses.running(start)
        state = jax.tree.map(strongly_typed, self.optimizer.init(y0))
        if self.inner.losses.problem.inner_root is not None and self._reads_value(y0, state):
            raise TypeError(
                "The inner optimizer reads the loss's value, as a line search does, and an inner_root has none. Pass "
                "one such as optax.sgd, or solve with jaxcso.Newton()."
            )
        if self.solver.carry_state and self.warm is not None:
            y0, state = unpaused(self.warm.resumed(state), y0)
        return Iterate(y0, state, jnp.zeros((), jax.eval_shape(trees.largest, y0).dtype), running)

    def step(self, iterate: Iterate, index: jax.Array) -> Iterate:
        whole, join = self.objective_at(index), self.inner.losses.joined

        def objective(y: Y) -> jax.Array:
            return whole(join(y, iterate.running))

        y, state = self.move(objective, iterate.y, iterate.optimizer_state, *self.differentiate(objective)(iterate.y))
        running = (
            None if iterate.running is None else cast(OnBatch, whole).next_running(join(iterate.y, iterate.running))
        )
        moved = Iterate(y, state, iterate.residual, running)
        if not self.inner.features_vary:
            return moved
        is_last, answer = index == self.solver.steps - 1, self.answer(moved)
        residual = jax.lax.cond(is_last, lambda: self.inner.residual(whole, answer), lambda: iterate.residual)
        return dataclasses.replace(moved, residual=residual)

    def answer(self, iterate: Iterate) -> Y:
        return self.inner.losses.joined(meant_params(iterate.optimizer_state, iterate.y), iterate.running)

    def move(self, objective: Objective, y: Y, state: Any, value: jax.Array, gradient: Y) -> tuple[Y, Any]:
        return self.take_step(self.optimizer, gradient, state, y, value=value, grad=gradient, value_fn=objective)

    def finish(self, iterate: Iterate) -> Solution:
        residual = iterate.residual
        if not self.inner.features_vary:
            residual = self.inner.residual(self.objective_at(self.solver.steps - 1), self.answer(iterate))
        solution = self.solution(iterate.y, iterate.optimizer_state, residual)
        return dataclasses.replace(solution, y=self.inner.losses.joined(solution.y, iterate.running))

    def solution(self, y: Y, state: Any, residual: jax.Array, capped: jax.Array | None = None) -> Solution:
        y, state = paused(state, y)
        return Solution(y, residual, self.inner, capped, state if self.solver.carry_state else None)

    def _reads_value(self, y: Y, state: Any) -> bool:
        def moved(value: jax.Array) -> Y:
            return self.move(lambda y: trees.with_gradient(value, y, y), y, state, value, y)[0]

        return any(Traced(moved, trees.largest(y)).dependencies(()))

    def _solve_to(self, tolerance: float, y0: Y) -> Solution:
        """Each gradient decides whether to stop, and then serves the step."""
        last = self.solver.steps - 1

        def measured(index: jax.Array, y: Y, state: Any) -> tuple[Any, ...]:
            objective = self.objective_at(jnp.minimum(index, last))
            value, gradient = jax.value_and_grad(objective)(y)
            at_answer = jax.grad(objective)(meant_params(state, y)) if contains(state, SIDESTEPPING) else gradient
            return index, y, state, value, gradient, trees.norm(at_answer)

        def step(loop: tuple[Any, ...]) -> tuple[Any, ...]:
            index, *point, _ = loop
            return measured(index + 1, *self.move(self.objective_at(index), *point))

        first = self.begin(y0)
        start = measured(jnp.int32(0), first.y, first.optimizer_state)
        end = jax.lax.while_loop(lambda loop: (loop[0] <= last) & (loop[-1] > tolerance), step, start)
        _, y, state, _, _, residual = end
        return self.solution(y, state, residual, ~(residual <= tolerance))


def advance(step: Callable[[Tree, jax.Array], Tree], iterate: Tree, first: int, stop: int) -> Tree:
    indices = jnp.arange(first, stop, dtype=jnp.int32)
    return jax.lax.scan(lambda iterate, index: (step(iterate, index), None), iterate, indices)[0]
