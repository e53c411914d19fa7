"""Proximal gradient steps with backtracking, at one gradient each, for a loss that is the same at every step.

Backtracking needs the gradient at the new y, and the next step needs it further on, at y plus its momentum. But the
new y lies between that point and the old y, so its gradient is interpolated between theirs. That is exact for a
quadratic loss, and near enough for a smooth one. Steps use true gradients only, and so does the decision to stop.
"""

import dataclasses

import jax
import jax.numpy as jnp
import optax
from optax.tree import sub

from jaxcso._core import trees
from jaxcso._core.trees import add_scaled
from jaxcso.bilevel._inner_problem import InnerProblem, Solution, natural_step
from jaxcso.bilevel._problem import Y
from jaxcso.bilevel.solvers._backtracking import MOST_HALVINGS, grown, momentum, strain_of

_RELIEF = 0.9  # a halving that leaves more of the strain shows that the interpolation is at fault
_STEPS_A_ROUND = 128
_OUTDATED = 1024  # times the step size: a natural step this long replaces it


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Point:
    y: Y
    gradient: Y
    ahead: Y
    gradient_ahead: Y
    age: jax.Array
    residual: jax.Array
    interpolated: jax.Array  # whether the gradient and the residual are
    steps: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Search:
    step_size: jax.Array
    halvings: jax.Array
    strain: jax.Array  # of the last attempt
    distrusts_interpolation: jax.Array

    @classmethod
    def starting_at(cls, step_size: jax.Array) -> "_Search":
        return cls(step_size, jnp.int32(0), step_size + jnp.inf, jnp.array(False))

    def halved(self, strain: jax.Array) -> "_Search":
        distrusts = self.distrusts_interpolation | ~(strain < _RELIEF * self.strain)
        return _Search(self.step_size / 2, self.halvings + 1, strain, distrusts)


_Loop = tuple[_Point, _Search]


def descend_to(
    tolerance: float, inner: InnerProblem, y0: Y, step_size: jax.Array, steps: int, *, accelerated: bool
) -> Solution:
    gradient_at = jax.grad(inner.objective(None))

    def attempt(loop: _Loop) -> _Loop:
        (old, search), a = loop, loop[1].step_size
        y = inner.proximal_step(old.ahead, old.gradient_ahead, a)
        step, move = sub(y, old.ahead), sub(y, old.y)
        may_be_last = (old.residual <= tolerance) | (old.steps == steps - 1)
        plain = may_be_last | search.distrusts_interpolation | (not accelerated)
        share, age = momentum(step, move, jnp.where(plain, 0, old.age))
        ahead = add_scaled(y, share, move)
        gradient_ahead = gradient_at(ahead)
        gradient = add_scaled(gradient_ahead, share / (1 + share), sub(old.gradient, gradient_ahead))
        residual = trees.norm(inner.gradient_mapping(y, gradient, a))
        new = _Point(y, gradient, ahead, gradient_ahead, age, residual, share > 0, old.steps + 1)
        strain = strain_of(a, old.ahead, step, sub(gradient, old.gradient_ahead))
        accepted = (strain <= 1) | (search.halvings >= MOST_HALVINGS)
        return optax.tree.where(accepted, (new, _Search.starting_at(grown(a, strain))), (old, search.halved(strain)))

    def unfinished(loop: _Loop) -> jax.Array:
        return (loop[0].steps < steps) & ((loop[0].residual > tolerance) | loop[0].interpolated)

    def one_round(loop: _Loop) -> _Loop:
        """Once the curvature has collapsed, steps can be lost in rounding, and so can the residual."""
        end = loop[0].steps + _STEPS_A_ROUND
        point, search = jax.lax.while_loop(lambda loop: unfinished(loop) & (loop[0].steps < end), attempt, loop)
        natural = natural_step(gradient_at, point.ahead, point.gradient_ahead).astype(step_size.dtype)
        residual = trees.norm(inner.gradient_mapping(point.y, point.gradient, natural))
        renewed = dataclasses.replace(point, residual=residual), _Search.starting_at(natural)
        return optax.tree.where(natural > _OUTDATED * search.step_size, renewed, (point, search))

    zero, gradient = jnp.zeros_like(step_size), gradient_at(y0)
    first = _Point(y0, gradient, y0, gradient, zero, zero + jnp.inf, jnp.array(False), jnp.int32(0))
    last = jax.lax.while_loop(unfinished, one_round, (first, _Search.starting_at(step_size)))[0]
    return Solution(last.y, last.residual, inner, capped=~(last.residual <= tolerance))
