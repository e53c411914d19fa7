"""The accelerated proximal gradient step, with backtracking and restarts."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from optax.tree import sub

from jaxcso._core import trees
from jaxcso._core.trees import add_scaled, dot
from jaxcso._tracing.traced import without_derivative
from jaxcso.bilevel._inner_problem import Differentiate, Objective, in_domain
from jaxcso.bilevel._problem import Y

_MOST_HALVINGS = 60
_GROWTH = 1.2  # of a step that was less than half as long as it could have been
_ROUNDING_UNITS = 16  # a move of fewer units in the last place says nothing about the curvature


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Iterate:
    y: Y
    ahead: Y  # y plus its momentum, where the next gradient is taken
    age: jax.Array  # the steps since the momentum restarted
    step_size: jax.Array
    residual: jax.Array  # at y; with a fixed step size, only a bound on it

    @classmethod
    def starting_at(cls, y: Y, step_size: Any) -> "Iterate":
        zero = jnp.zeros((), jax.eval_shape(trees.largest, y).dtype)
        return cls(y, y, zero, jnp.asarray(step_size, zero.dtype), zero + jnp.inf)


@dataclasses.dataclass(frozen=True)
class Accelerated:
    objective: Objective
    descend: Callable[[Y, Y, jax.Array], Y]  # (z, gradient, a) -> prox(z - a gradient, a)
    imbalance: Callable[[Y, Y, jax.Array], Y]  # (z, gradient, a) -> the gradient mapping
    momentum: bool = True
    backtracks: bool = True
    grows: bool = True
    differentiate: Differentiate = jax.value_and_grad

    def step(self, iterate: Iterate) -> Iterate:
        z, a = iterate.ahead, iterate.step_size
        value, gradient = self.differentiate(self.objective)(z)
        if self.backtracks:
            a, next_a, residual = without_derivative(self._backtrack, (z, value, gradient, a))
        else:
            next_a, residual = a, trees.norm(jax.lax.stop_gradient(self.imbalance(z, gradient, a)))
        y = self.descend(z, gradient, a)
        if not self.momentum:
            return Iterate(y, y, iterate.age, next_a, residual)
        move = sub(y, iterate.y)
        age = jnp.where(dot(sub(y, z), move) <= 0, 0, iterate.age)  # the momentum restarts when it points uphill
        stepped = Iterate(y, add_scaled(y, age / (age + 3), move), age + 1, next_a, residual)
        restarted = dataclasses.replace(iterate, ahead=iterate.y, age=jnp.zeros_like(age))
        return optax.tree.where((iterate.age > 1) & ~jnp.isfinite(value), restarted, stepped)  # it left the domain

    def _backtrack(self, start: tuple[Y, jax.Array, Y, jax.Array]) -> tuple[jax.Array, ...]:
        """The step size to use, the one to try next time, and the residual after the step.

        The strain is the step size times the curvature along the step, and must not exceed 1. A test on values would
        drown in rounding while y had only half of its digits.
        """
        z, value, gradient, first = start
        rounding = _ROUNDING_UNITS * trees.epsilon(z) * trees.largest(z)

        def attempt(loop: tuple[Any, ...]) -> tuple[Any, ...]:
            count, a = loop[0] + 1, loop[1] / 2
            y = self.descend(z, gradient, a)
            step, new_gradient = sub(y, z), in_domain(*jax.value_and_grad(self.objective)(y))
            direction = trees.divide(step, trees.nonzero(trees.largest(step)))
            strain = a * dot(sub(new_gradient, gradient), direction) / trees.nonzero(dot(step, direction))
            # A step that is lost in rounding may grow, until the gradient's part of it is as large as y.
            reach = a * trees.largest(gradient)
            unmeasured = jnp.where((reach > 0) & (reach < trees.largest(z)), 0, 1)
            strain = jnp.where(trees.largest(step) <= rounding, unmeasured, strain)
            return count, a, strain, trees.norm(self.imbalance(y, new_gradient, a))

        def is_too_long(loop: tuple[Any, ...]) -> jax.Array:
            return ~(loop[2] <= 1) & (loop[0] < jnp.where(jnp.isfinite(value), _MOST_HALVINGS, 1))

        _, a, strain, residual = jax.lax.while_loop(is_too_long, attempt, (0, 2 * first, first + jnp.inf, first))
        return a, jnp.where(self.grows & (strain >= 0) & (strain < 0.5), _GROWTH * a, a), residual
