"""How a proximal gradient step chooses its size and its momentum."""

import jax
import jax.numpy as jnp

from jaxcso._core import trees
from jaxcso._core.trees import dot
from jaxcso.bilevel._problem import Y

MOST_HALVINGS = 60
_GROWTH = 1.2  # of a step that was less than half as long as it could have been
_ROUNDING_UNITS = 16  # a move of fewer units in the last place says nothing about the curvature


def strain_of(step_size: jax.Array, start: Y, step: Y, change_of_gradient: Y) -> jax.Array:
    """The step size times the curvature along the step. Above 1, the step is too long.

    The test compares gradients. One on values would drown in rounding while y had only half of its digits.
    """
    size = trees.largest(step)
    direction = trees.divide(step, trees.nonzero(size))
    strain = step_size * dot(change_of_gradient, direction) / trees.nonzero(dot(step, direction))
    return jnp.where(size <= _ROUNDING_UNITS * trees.epsilon(start) * trees.largest(start), 1, strain)


def grown(step_size: jax.Array, strain: jax.Array) -> jax.Array:
    return jnp.where((strain > 0) & (strain < 0.5), _GROWTH * step_size, step_size)


def momentum(step: Y, move: Y, age: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The share of y's move to make again, and the momentum's next age. It restarts when it points uphill."""
    age = jnp.where(dot(step, move) <= 0, 0, age)
    return age / (age + 3), age + 1
