"""The linear system behind implicit differentiation.

For a smooth inner problem it is Hv = f_y, and the indirect term is -Jv.

With a prox, y is a fixed point of T(x, y) = prox(x, y - a g_y, a), for any a > 0. The indirect term is T_x' s, where
s = f_y + T_y' s. That system is not symmetric. But with P the Jacobian of the prox in its argument, which is,

    ((P - P²)/a + PHP) v = P f_y    and    s = f_y + Pv/a - HPv.

Where P = I, this is the smooth system again. For a root, all of this holds with F_y' in the place of H.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
import optax
from optax.tree import sub

from jaxcso._backend.batching import LazyStack
from jaxcso._core import trees
from jaxcso._core.protocol import Doubts
from jaxcso._core.trees import add_scaled
from jaxcso.bilevel._batches import NamedBatches
from jaxcso.bilevel._damping import least_damping
from jaxcso.bilevel._inner_problem import InnerProblem, Solution, natural_step
from jaxcso.bilevel._linear import blown_up
from jaxcso.bilevel._oracle import BilevelOracle
from jaxcso.bilevel._problem import Batch, X, Y
from jaxcso.bilevel._products import (
    InnerDerivatives,
    mean_derivatives,
)
from jaxcso.bilevel._vectors import Space

_RIDGE_UNITS = 8  # P can be singular, and CG must not divide its rounding errors by zero


class LinearSystem:
    """The system at an inner solution, for the right-hand side `b`. `batch` has `hessian` and `cross_term`."""

    def __init__(
        self, oracle: BilevelOracle, solution: Solution, f_y: Y, batch: NamedBatches, damping: chex.Numeric | None = 0.0
    ) -> None:
        inner, y = solution.problem, solution.y
        assert inner is not None
        self._hessian_batches, self._batches_a_product = batch.hessian, batch.cross_term.count
        self._is_sampled = inner.losses.problem.sample_inner is not None
        self._is_symmetric = inner.losses.problem.inner_root is None
        self._on = functools.partial(mean_derivatives, functools.partial(oracle.derivatives, inner, y))
        self._cross_term = self._on(batch.cross_term if self._is_sampled else LazyStack.given(None, 1))
        self.prox, self.damping = None, 0.0 if damping is None else damping
        if damping is None:  # near the least that is positive definite
            H, space = self.hessian(0), Space(y)
            error = space.epsilon ** (2 / 3) if oracle.differences else space.epsilon
            self.damping = least_damping(lambda v: space.vector(H(space.tree(v))), space.vector(y), error)
        if inner.losses.problem.inner_prox is not None:
            self.prox = ProxJacobian.at(inner, y, self._cross_term.grad_y, batch.cross_term.take(0))
        self.f_y, self.b = f_y, f_y if self.prox is None else self.prox.in_y(f_y)

    def with_f_y(self, f_y: Y) -> "LinearSystem":
        system = copy.copy(self)
        system.f_y, system.b = f_y, f_y if self.prox is None else self.prox.in_y(f_y)
        return system

    def hessian(self, index: chex.Numeric) -> "Hessian":
        """The system's matrix, on the batches of one product."""
        if not self._is_sampled:
            return Hessian(self._cross_term, self.damping, self.prox)
        count = self._batches_a_product
        batches = LazyStack.computed(lambda offset: self._hessian_batches.take(index * count + offset), count)
        return Hessian(self._on(batches), self.damping, self.prox)

    def cross_term(self, v: Y) -> X:
        """Jv: minus the indirect term."""
        if self.prox is None:
            return self._cross_term.products(v)[0]
        return sub(self._cross_term.products(self.prox.in_y(v))[0], self.prox.in_x(self.adjoint(v)))

    def adjoint(self, v: Y) -> Y:
        """s, for a problem with a prox."""
        assert self.prox is not None
        Pv = self.prox.in_y(v)
        return sub(add_scaled(self.f_y, 1 / self.prox.step, Pv), self.smooth_hessian(Pv))

    def smooth_hessian(self, v: Y) -> Y:
        return Hessian(self._cross_term, self.damping, None)(v)

    def goal(self, tolerance: chex.Numeric) -> jax.Array:
        """The norm of the residual at which to stop. With a prox, b can be nothing but the rounding of f_y."""
        rounding = 0.0 if self.prox is None else trees.epsilon(self.b) * trees.norm(self.f_y)
        return jnp.maximum(tolerance * trees.norm(self.b), rounding)

    def _size(self) -> jax.Array:
        size = trees.norm(self.b)
        return size if self.prox is None else jnp.maximum(size, trees.epsilon(self.b) ** 0.5 * trees.norm(self.f_y))

    def residual(self, v: Y, hessian: "Hessian | None" = None) -> jax.Array:
        """|Hv - b|/|b|, by default on the batch of the cross term; or the error of a differenced Jv, if larger."""
        return self._measure(v, hessian)[0]

    def judge(self, v: Y, step_size: chex.Numeric, *, from_zero: bool) -> tuple[jax.Array, Doubts]:
        """The residual of a fixed-point iteration, and whether it blew up."""
        residual, Hv = self._measure(v, None)
        if from_zero and self._is_symmetric and not self._is_sampled:  # a stable one then never lets the residual grow
            return residual, {"linear_system": trees.norm(sub(Hv, self.b)) > 2 * self._size()}
        return residual, blown_up(step_size, v, Hv, residual, symmetric=self._is_symmetric)

    def _measure(self, v: Y, hessian: "Hessian | None") -> tuple[jax.Array, Y]:
        Hv = (hessian or Hessian(self._cross_term, self.damping, self.prox)).with_other_step(v)
        residual, error = (
            trees.norm(sub(Hv, self.b)) / trees.nonzero(self._size()),
            self._cross_term.cross_term_error(v),
        )
        return residual if error is None else jnp.maximum(residual, error), Hv


def prox_step(inner: InnerProblem, y: Y, batch: Batch) -> jax.Array:
    """Any a is right. This one keeps the system as well conditioned as H."""
    gradient_at = jax.grad(inner.objective(batch))
    return natural_step(gradient_at, y, gradient_at(y))


@dataclasses.dataclass(frozen=True)
class ProxJacobian:
    """The prox's derivatives at y - a g_y."""

    step: jax.Array
    pullback: Callable[[Y], tuple[X, Y]]

    @classmethod
    def at(cls, inner: InnerProblem, y: Y, g_y: Y, batch: Batch) -> "ProxJacobian":
        step = prox_step(inner, y, batch)
        z = add_scaled(trees.widen(y), -step, g_y)
        return cls(step, jax.vjp(lambda x, z: inner.losses.prox(x, z, step), inner.x, z)[1])

    def in_x(self, v: Y) -> X:
        return trees.widen(self.pullback(v)[0])

    def in_y(self, v: Y) -> Y:
        """Pv."""
        return self.pullback(v)[1]


@dataclasses.dataclass(frozen=True, eq=False)
class Hessian:
    """The product with the system's matrix, in which H stands for H + damping I."""

    derivatives: InnerDerivatives
    damping: chex.Numeric
    prox: ProxJacobian | None

    def __call__(self, v: Y) -> Y:
        return self._times(self.derivatives.products, v)

    def with_other_step(self, v: Y) -> Y:
        return self._times(self.derivatives.products_with_other_step, v)

    def _times(self, products: Callable[[Y], tuple[X, Y]], v: Y) -> Y:
        def H(v: Y) -> Y:
            return add_scaled(products(v)[1], self.damping, v)

        if self.prox is None:
            return H(v)
        P, a = self.prox.in_y, self.prox.step
        Pv = P(v)
        held = trees.divide(sub(v, Pv), a)  # exactly zero where y is free, so that a soft direction keeps its digits
        return add_scaled(P(optax.tree.add(held, H(Pv))), _RIDGE_UNITS * trees.epsilon(v), held)
