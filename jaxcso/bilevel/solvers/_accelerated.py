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
_WITH_MOMENTUM = 3  # attempts, after which an interpolated gradient may be what is at fault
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
    slopes: tuple[jax.Array, Y, Y] | None = (
        None  # the value and gradient ahead, and the gradient at y, if they are kept
    )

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

    def keeping_slopes(self, first: Iterate) -> Iterate:
        """From this start, a backtracking step takes one gradient in place of two. It cannot be differentiated."""
        value, gradient = jax.value_and_grad(self.objective)(first.y)
        return dataclasses.replace(first, slopes=(value, gradient, gradient))

    def step(self, iterate: Iterate) -> Iterate:
        z, a = iterate.ahead, iterate.step_size
        value, gradient = self.differentiate(self.objective)(z) if iterate.slopes is None else iterate.slopes[:2]
        if self.backtracks:
            a, next_a, residual, age, slopes = without_derivative(self._backtrack, (iterate, value, gradient))
        else:
            next_a, residual, slopes = a, trees.norm(jax.lax.stop_gradient(self.imbalance(z, gradient, a))), None
        y = self.descend(z, gradient, a)
        age = self._age(iterate, y) if slopes is None else age
        stepped = Iterate(y, add_scaled(y, age / (age + 3), sub(y, iterate.y)), age + 1, next_a, residual, slopes)
        restarted = dataclasses.replace(iterate, ahead=iterate.y, age=jnp.zeros_like(age))
        return optax.tree.where((iterate.age > 1) & ~jnp.isfinite(value), restarted, stepped)  # it left the domain

    def _age(self, iterate: Iterate, y: Y) -> jax.Array:
        """The momentum restarts when it points uphill."""
        return jnp.where(self.momentum & (dot(sub(y, iterate.ahead), sub(y, iterate.y)) > 0), iterate.age, 0)

    def _backtrack(self, start: tuple[Iterate, jax.Array, Y]) -> tuple[Any, ...]:
        """The step size to use, the one to try next time, the residual after the step, and its age and slopes.

        The strain is the step size times the curvature along the step, and must not exceed 1. A test on values would
        drown in rounding while y had only half of its digits.

        With slopes kept, an attempt takes its gradient where the next step needs it, further on. The new y lies
        between that point and the old y, so its gradient is interpolated, which is exact for a quadratic loss.
        """
        iterate, value, gradient = start
        z, first, kept = iterate.ahead, iterate.step_size, iterate.slopes
        rounding = _ROUNDING_UNITS * trees.epsilon(z) * trees.largest(z)

        def attempt(loop: tuple[Any, ...]) -> tuple[Any, ...]:
            count, a = loop[0] + 1, loop[1] / 2
            y = self.descend(z, gradient, a)
            age = jnp.where((count <= _WITH_MOMENTUM) & (kept is not None), self._age(iterate, y), 0)
            share = age / (age + 3)
            ahead = jax.value_and_grad(self.objective)(add_scaled(y, share, sub(y, iterate.y)))
            step, new_gradient = sub(y, z), in_domain(*ahead)
            if kept is not None:
                new_gradient = add_scaled(new_gradient, share / (1 + share), sub(kept[2], new_gradient))
            direction = trees.divide(step, trees.nonzero(trees.largest(step)))
            strain = a * dot(sub(new_gradient, gradient), direction) / trees.nonzero(dot(step, direction))
            # A step that is lost in rounding may grow, until the gradient's part of it is as large as y.
            reach = a * trees.largest(gradient)
            unmeasured = jnp.where((reach > 0) & (reach < trees.largest(z)), 0, 1)
            strain = jnp.where((trees.largest(step) <= rounding) & jnp.isfinite(ahead[0]), unmeasured, strain)
            residual = trees.norm(self.imbalance(y, new_gradient, a))
            return count, a, strain, residual, age, kept and (*ahead, new_gradient)

        def is_too_long(loop: tuple[Any, ...]) -> jax.Array:
            return ~(loop[2] <= 1) & (loop[0] < jnp.where(jnp.isfinite(value), _MOST_HALVINGS, 1))

        untried = 0, 2 * first, first + jnp.inf, first, iterate.age, kept
        _, a, strain, *others = jax.lax.while_loop(is_too_long, attempt, untried)
        return a, jnp.where(self.grows & (strain >= 0) & (strain < 0.5), _GROWTH * a, a), *others
