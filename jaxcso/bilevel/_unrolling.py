"""Derivatives through the steps of a solver."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxcso._backend.batching import LazyStack
from jaxcso._backend.reversing import binomial_loop, keeping_only_gradients, mixed_value_and_grad
from jaxcso._core import trees
from jaxcso._core.optimizers import take_step
from jaxcso._core.partition import Tree, is_float, is_traced
from jaxcso._core.protocol import Doubts
from jaxcso._core.trees import dot
from jaxcso._tracing.questions import allows_mixed_mode
from jaxcso._tracing.traced import Traced, without_derivative
from jaxcso._tracing.zero_slopes import call_with_finite_slopes
from jaxcso.bilevel._inner_problem import InnerProblem, Objective, Solution
from jaxcso.bilevel._losses import Outer
from jaxcso.bilevel._oracle import BilevelOracle
from jaxcso.bilevel._problem import Batch, X, Y
from jaxcso.bilevel.solvers._inner_loop import Descent, advance
from jaxcso.bilevel.solvers._interface import InnerSolver

# Mixed mode pays where the loss's intermediate values dwarf y, and storing them for every step would leave the cache.
_MIXED_RATIO, _MIXED_BYTES = 8, 2**25
# A cotangent's bound leaves float32 room to divide by Adam's eps. An optimizer may use float32 for any y.
_BOUND, _STEEPEST = 1e24, 1e15

_Step: TypeAlias = Callable[[Tree, jax.Array], Tree]


@dataclasses.dataclass(frozen=True)
class Unrolling:
    solver: InnerSolver
    forward: bool = False
    skipped: int = 0  # the first steps, which are not differentiated
    checkpoint: bool = False
    max_states: int | None = None
    first_order: bool = False
    step_weights: Any = None

    def differentiate(
        self, oracle: BilevelOracle, x: X, batches: LazyStack, outer_batch: Batch
    ) -> tuple[X, Solution, Outer]:
        """The objective's gradient, the solution, and the objective."""
        followed = functools.partial(self.unrolled, oracle, batches, outer_batch, x)
        if self.forward:
            result, jacobian, report = push_forward(followed, x)
        else:
            result, pullback, report = jax.vjp(followed, x, has_aux=True)

        def pull_back(cotangent: Tree) -> X:
            return contract(jacobian, x, cotangent) if self.forward else pullback(trees.cast_like(cotangent, result))[0]

        solution = Solution(**report)
        f = oracle.outer(x, solution.y, outer_batch)
        if self.step_weights is None:
            return optax.tree.add(f.grad_x, pull_back(f.grad_y)), solution, f
        return pull_back(jnp.ones_like(result)), solution, Outer(result, f.extras)

    def unrolled(
        self, oracle: BilevelOracle, batches: LazyStack, outer_batch: Batch, point: X, x: X
    ) -> tuple[Tree, dict[str, Any]]:
        """y as a function of x, or the weighted sum of the outer losses on the way; and the fields of the `Solution`.

        `point` is x without its derivative.
        """
        descent = self._descent(oracle, x, batches)
        if descent is None:
            solved = oracle.solve(x, oracle.start(x), batches)
            return solved.y, {"y": solved.y, "residual": solved.residual}
        start, total = oracle.start(point if self.skipped else x), None
        iterate = descent.begin(start)

        def outer_loss(iterate: Any) -> jax.Array:
            return trees.widen(oracle.outer_loss(x, descent.answer(iterate), outer_batch))

        if self.step_weights is not None:
            total = trees.zeros(jax.eval_shape(outer_loss, iterate))
        if self.skipped:
            early = self._descent(oracle, point, batches)
            first = early.begin(oracle.start(point)), total
            reached, total = advance(self._summing(early.step, outer_loss), first, 0, self.skipped)
            # A rate that the optimizer keeps in its state must keep its derivative.
            iterate = jax.tree.map(_with_derivative_of, reached, iterate)
        if isinstance(descent, Descent) and rescales(descent.optimizer, iterate.y):
            descent = dataclasses.replace(descent, take_step=self._take_rescaled_step)
        step = self._summing(descent.step, outer_loss)
        if self.first_order:
            step = self._summing(dataclasses.replace(descent, differentiate=_constant_gradient).step, outer_loss)
        elif not self.forward and self._mixed_mode_pays(InnerProblem(oracle.losses, point), batches, start):
            mixed = dataclasses.replace(descent, differentiate=mixed_value_and_grad)
            step = keeping_only_gradients(self._summing(mixed.step, outer_loss))
        loop: Callable[..., Any] = _in_segments if self.checkpoint else advance
        if self.max_states is not None:
            loop = functools.partial(binomial_loop, slots=self.max_states)
        iterate, total = loop(step, (iterate, total), self.skipped, batches.count)
        solved = descent.finish(iterate)
        report = {"y": solved.y, "residual": solved.residual, "optimizer_state": solved.optimizer_state}
        return solved.y if total is None else total, report

    def _summing(self, step: _Step, outer_loss: Callable[[Any], jax.Array]) -> _Step:
        """The step, on a pair of an iterate and the weighted sum so far."""
        weights = self.step_weights

        def with_sum(pair: tuple[Any, Any], index: jax.Array) -> tuple[Any, Any]:
            iterate, total = step(pair[0], index), pair[1]
            if weights is None:
                return iterate, None
            weight = jnp.asarray(weights, total.dtype)[index]

            def add() -> jax.Array:
                return total + weight * outer_loss(iterate)

            may_skip = not is_traced(weights) and not np.all(weights)
            return iterate, jax.lax.cond(weight == 0, lambda: total, add) if may_skip else add()

        return with_sum

    def _take_rescaled_step(self, optimizer: Any, gradient: Y, *point: Tree, **extras: Any) -> tuple[Y, Any]:
        gradient = gradient if self.forward else _with_bounded_cotangent(gradient)
        return call_with_finite_slopes(lambda: take_step(optimizer, gradient, *point, **extras))

    def doubts(self, oracle: BilevelOracle, x: X, y: Y, gradient: X) -> Doubts | None:
        """Whether a cotangent that reached its bound may have reached x too."""
        optimizer = self.solver.optimizer_at(oracle.losses, x)
        if optimizer is None or not rescales(optimizer, oracle.losses.stepped(y)):
            return None
        return {"steep_unroll": trees.largest(gradient) > _STEEPEST}

    def _descent(self, oracle: BilevelOracle, x: X, batches: LazyStack) -> Any:
        return self.solver.stepper(InnerProblem(oracle.losses, x), batches, oracle.warm, steady=True)

    def _mixed_mode_pays(self, inner: InnerProblem, batches: LazyStack, y: Y) -> bool:
        if inner.losses.problem.inner_root is not None:  # mixed mode needs symmetric second derivatives
            return False
        objective = Traced(inner.objective(batches.take(0)), y)
        values = objective.footprint()
        is_large = (
            values > _MIXED_RATIO * trees.size_in_bytes(y) and values * (batches.count - self.skipped) > _MIXED_BYTES
        )
        return is_large and allows_mixed_mode(objective)


def rescales(optimizer: Any, y: Y) -> bool:
    """Whether the optimizer divides by a size of the gradient, as Adam does."""

    def step(gradient: Y) -> Y:
        return take_step(optimizer, gradient, optimizer.init(y), y, value=dot(y, y), value_fn=lambda y: dot(y, y))[0]

    return Traced(step, y).applies("sqrt", "rsqrt", "div")


@jax.custom_vjp
def _with_bounded_cotangent(gradient: Y) -> Y:
    """Where a gradient stays zero, Adam multiplies its cotangent by 1/eps at each step, and it soon overflows.

    That entry does not move with x, so in the end the cotangent is multiplied by zero. It only has to stay finite.
    """
    return gradient


def _clipped(_: None, cotangent: Y) -> tuple[Y]:
    return (trees.cast_like(jax.tree.map(lambda leaf: leaf.clip(-_BOUND, _BOUND), trees.widen(cotangent)), cotangent),)


_with_bounded_cotangent.defvjp(lambda gradient: (gradient, None), _clipped)


def push_forward(function: Callable[..., Any], x: X, *others: tuple[Tree, Tree]) -> tuple[Tree, Tree, Tree]:
    """function(x, ...) -> (result, aux), in forward mode: the result, its Jacobian in x, and aux.

    A Jacobian has a leading axis over the entries of x. Each of `others` is a further argument, with its own Jacobian.
    """
    flat, unflatten = trees.ravel(x)

    def along(direction: jax.Array, *tangents: Tree) -> Any:
        return jax.jvp(function, (x, *(value for value, _ in others)), (unflatten(direction), *tangents), has_aux=True)

    basis = jnp.eye(flat.size, dtype=flat.dtype)
    return jax.vmap(along, out_axes=(None, 0, None))(basis, *(jacobian for _, jacobian in others))


def contract(jacobian: Y, x: X, f_y: Y) -> X:
    """(dy/dx)' f_y."""
    flat, unflatten = trees.ravel(trees.widen(x))
    return unflatten(jax.vmap(dot, (0, None))(jacobian, f_y).astype(flat.dtype))


def _constant_gradient(objective: Objective) -> Callable[[Y], tuple[jax.Array, Y]]:
    return functools.partial(without_derivative, jax.value_and_grad(objective))


def _in_segments(step: _Step, iterate: Tree, first: int, stop: int) -> Tree:
    """Reverse mode then keeps an iterate for each of sqrt(N) segments, and for each step of one segment."""
    keep_input_only = functools.partial(jax.checkpoint, prevent_cse=False)
    one_step = keep_input_only(lambda iterate, index: (step(iterate, index), None))
    segment = keep_input_only(lambda iterate, indices: jax.lax.scan(one_step, iterate, indices))
    indices, length = jnp.arange(first, stop, dtype=jnp.int32), math.isqrt(stop - first)
    whole = indices.size // length * length
    iterate = jax.lax.scan(segment, iterate, indices[:whole].reshape(-1, length))[0]
    return jax.lax.scan(one_step, iterate, indices[whole:])[0] if whole < indices.size else iterate


def _with_derivative_of(value: Any, source: Any) -> Any:
    return _replace_value(source, value) if is_float(value) else value


@jax.custom_jvp
def _replace_value(source: jax.Array, value: jax.Array) -> jax.Array:
    return value


_replace_value.defjvp(lambda primals, tangents: (primals[1], tangents[0]))
