"""The one inner loop, which every bilevel method shares."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxcso._backend import mesh
from jaxcso._backend.batching import LazyStack
from jaxcso._core import checks, trees
from jaxcso._core.optimizers import check_optimizer, take_step
from jaxcso._core.partition import Skeleton, Tree, split_parameters
from jaxcso.bilevel._black_box import solve_on_host
from jaxcso.bilevel._losses import Batches, Losses
from jaxcso.bilevel._problem import BilevelProblem, BlackBox, InnerLoop, check_solver

Objective = Callable[[Tree], jax.Array]


def solve_inner(problem: BilevelProblem, inner: InnerLoop | BlackBox, x: Tree, key: jax.Array, y0: Tree = None) -> Tree:
    """Solves the inner problem at x: the final model, or the adaptation to a new task.

    Args:
        problem: The problem.
        inner: The solver.
        x: The outer variable.
        key: The key of the batches. They are those of an estimator's inner solve with the same key.
        y0: The start, in place of ``inner_init(x)``.

    Example:
        >>> y = jaxcso.solve_inner(bilevel_problem, jaxcso.InnerLoop(optax.lbfgs(), 10), jnp.ones(3), jax.random.key(0))
        >>> [round(value, 3) for value in y.tolist()]
        [1.0, 0.5, 0.25]
    """
    check_solver(problem, inner)
    floats, skeleton = split_parameters(x, "x")
    start, y_rest = split_parameters(problem.inner_init(skeleton.fill(floats)) if y0 is None else y0, "y0")
    batches = solver_batches(problem, inner)

    def solve_floats(key: jax.Array, x: Tree, skeleton: Skeleton, start: Tree, y_rest: Skeleton) -> Tree:
        drawn = batches.read(batches.draw(jax.random.fold_in(key, 0)))
        return solve(Losses(problem, skeleton, y_rest), inner, x, start, drawn)[0]

    return y_rest.fill(mesh.with_automatic_axes(solve_floats, checks.key(key), floats, skeleton, start, y_rest))


def solver_batches(problem: BilevelProblem, inner: InnerLoop | BlackBox) -> Batches:
    return Batches(problem.sample_inner, inner.steps if isinstance(inner, InnerLoop) else 1)


def solver_settings(inner: InnerLoop | BlackBox) -> dict[str, Any]:
    return {"inner_steps": getattr(inner, "steps", None), "inner_warm_start": inner.warm_start}


def solve(losses: Losses, inner: InnerLoop | BlackBox, x: Tree, y0: Tree, batches: LazyStack) -> tuple[Tree, Any]:
    """The solution, and the norm of the inner gradient there, on the last batch."""
    if isinstance(inner, InnerLoop):
        return Descent.of(losses, inner, x, batches).solve(y0)
    batch = batches.take(0)
    y = solve_on_host(losses, inner, x, y0, batch)
    return y, None if losses.problem.inner_loss is None else losses.inner_residual(x, y, batch)


def inner_optimizer(losses: Losses, inner: InnerLoop, x: Tree) -> optax.GradientTransformation:
    if not callable(inner.optimizer):
        return inner.optimizer
    optimizer = inner.optimizer(losses.x_rest.fill(x))
    check_optimizer("The result of the function given as InnerLoop's optimizer", optimizer)
    return optimizer


@dataclasses.dataclass(frozen=True)
class Descent:
    """N steps of an optimizer. Its carry is (y, optimizer state, residual)."""

    optimizer: optax.GradientTransformation
    objective_at: Callable[[Any], Objective]
    steps: int
    features_vary: bool  # whether `objective_at` computes features, which must not be done twice for a batch

    @classmethod
    def of(cls, losses: Losses, inner: InnerLoop, x: Tree, batches: LazyStack) -> "Descent":
        problem = losses.problem
        features_vary = problem.inner_features is not None and problem.sample_inner is not None
        fixed = None if features_vary else losses.features(x, None)

        def objective_at(index: Any) -> Objective:
            batch = batches.take(index)
            features = losses.features(x, batch) if features_vary else fixed
            return lambda y: losses.inner_from_features(features, y, batch)

        return cls(inner_optimizer(losses, inner, x), objective_at, inner.steps, features_vary)

    def solve(self, y0: Tree) -> tuple[Tree, jax.Array]:
        return self.finish(self.advance(self.begin(y0), 0, self.steps))

    def begin(self, y0: Tree) -> Tree:
        return y0, self.optimizer.init(y0), jnp.zeros((), jax.eval_shape(trees.largest, y0).dtype)

    def advance(self, carry: Tree, first: int, stop: int, *, checkpoint: bool = False) -> Tree:
        indices = jnp.arange(first, stop, dtype=jnp.int32)
        if not checkpoint:
            return jax.lax.scan(self._step, carry, indices)[0]
        # Reverse mode then keeps a carry for each of sqrt(N) segments, and for each step of one segment.
        keep_input_only = functools.partial(jax.checkpoint, prevent_cse=False)
        step = keep_input_only(lambda carry, index: self._step(carry, index))
        length = math.isqrt(stop - first)
        whole = (stop - first) // length * length
        segment = keep_input_only(lambda carry, indices: jax.lax.scan(step, carry, indices))
        carry = jax.lax.scan(segment, carry, indices[:whole].reshape(-1, length))[0]
        return jax.lax.scan(step, carry, indices[whole:])[0] if first + whole < stop else carry

    def finish(self, carry: Tree) -> tuple[Tree, jax.Array]:
        y, _, residual = carry
        return y, residual if self.features_vary else _residual(self.objective_at(self.steps - 1), y)

    def _step(self, carry: Tree, index: jax.Array) -> tuple[Tree, None]:
        y, state, residual = carry
        objective = self.objective_at(index)
        value, gradient = jax.value_and_grad(objective)(y)
        y, state = take_step(self.optimizer, gradient, state, y, value=value, grad=gradient, value_fn=objective)
        if self.features_vary:
            residual = jax.lax.cond(index == self.steps - 1, lambda: _residual(objective, y), lambda: residual)
        return (y, state, residual), None


def _residual(objective: Objective, y: Tree) -> jax.Array:
    return trees.norm(jax.lax.stop_gradient(jax.grad(objective)(y)))
