"""Proximal gradient steps, with momentum and backtracking."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from optax.tree import sub

from jaxcso._backend.batching import LazyStack
from jaxcso._core import checks, trees
from jaxcso._core.trees import add_scaled
from jaxcso._tracing.traced import without_derivative
from jaxcso.bilevel._inner_problem import Differentiate, InnerProblem, Objective, Solution, natural_step
from jaxcso.bilevel._problem import Y
from jaxcso.bilevel.solvers._backtracking import MOST_HALVINGS, grown, momentum, strain_of
from jaxcso.bilevel.solvers._inner_loop import advance
from jaxcso.bilevel.solvers._one_gradient import descend_to

_POWER_ITERATIONS = 20


@dataclasses.dataclass(frozen=True, eq=False)
class ProximalGradient:
    r"""Solves the inner problem by proximal gradient steps, each on a fresh batch.

    From :math:`z_0 = y_0`, with :math:`g_y` the gradient of the inner loss and prox the problem's ``inner_prox``:

    .. math::

        y_{k+1} &= \text{prox}\big(x,\ z_k - a g_y(x, z_k),\ a\big) \\
        z_{k+1} &= y_{k+1} + \frac{j}{j + 3} (y_{k+1} - y_k)

    :math:`j` counts the steps since the momentum last restarted, and is always 0 without ``accelerated``. Without an
    ``inner_prox`` this is gradient descent that finds its own step size.

    Attributes:
        steps: How many steps to take. With a tolerance, the most to take.
        step_size: :math:`a`, at most 1 over the largest eigenvalue of the inner Hessian. ``None`` finds it by
            backtracking, at one more gradient a step, or at none with a tolerance and no sampler. Under :func:`itd`, a
            step size found in that way counts as a constant, and never grows.
        accelerated: Whether to add Nesterov's momentum (FISTA), which restarts whenever it points uphill. With noisy
            batches, turn it off and give a ``step_size``.
        tolerance: Stop once the norm of the gradient mapping, :math:`\|y - \text{prox}(x, y - a g_y, a)\|/a`, is this
            small. ``info.inner_capped`` is 1 if the steps run out first.
        warm_start: Whether to start from the last step's solution, in place of ``inner_init(x)``.

    Example:
        The lasso sets the first entry to zero.

        >>> problem = jaxcso.BilevelProblem(
        ...     inner_loss=lambda x, y, batch: jnp.sum((y - jnp.array([0.5, 3.0])) ** 2) / 2,
        ...     outer_loss=lambda x, y, batch: y @ y,
        ...     inner_init=lambda x: jnp.zeros(2),
        ...     inner_prox=lambda x, y, step: jaxcso.prox.l1(y, step * x),
        ... )
        >>> y = jaxcso.solve_inner(problem, jaxcso.ProximalGradient(100, tolerance=1e-5), 1.0, jax.random.key(0))
        >>> [round(value, 3) for value in y.tolist()]
        [0.0, 2.0]

    References:
        Beck and Teboulle, A Fast Iterative Shrinkage-Thresholding Algorithm for Linear Inverse Problems, 2009.

        O'Donoghue and Candès, `Adaptive Restart for Accelerated Gradient Schemes <https://arxiv.org/abs/1204.3982>`__,
        2015.
    """

    steps: int
    _: dataclasses.KW_ONLY
    step_size: float | None = None
    accelerated: bool = True
    tolerance: float | None = None
    warm_start: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "steps", checks.count("steps", self.steps))
        checks.optional_positive("step_size", self.step_size)
        checks.optional_positive("tolerance", self.tolerance)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Iterate:
    y: Y
    ahead: Y  # y plus its momentum, where the next gradient is taken
    age: jax.Array  # the steps since the momentum restarted
    step_size: jax.Array
    residual: jax.Array  # at y; with a fixed step size, only a bound on it


@dataclasses.dataclass(frozen=True)
class ProximalDescent:
    """The steps at one x, on given batches.

    A `steady` step size is stable in every direction, as derivatives need, and not only in those that y moves along.
    """

    solver: ProximalGradient
    inner: InnerProblem
    batches: LazyStack
    steady: bool = False
    differentiate: Differentiate = jax.value_and_grad

    def solve(self, y0: Y) -> Solution:
        steps, tolerance = self.solver.steps, self.solver.tolerance
        if tolerance is None:
            return self.finish(advance(self.step, self.begin(y0), 0, steps))
        if self.solver.step_size is None and self.inner.losses.problem.sample_inner is None:
            first = self.begin(y0).step_size
            return descend_to(tolerance, self.inner, y0, first, steps, accelerated=self.solver.accelerated)
        taken, iterate = jax.lax.while_loop(
            lambda loop: (loop[0] < steps) & (loop[1].residual > tolerance),
            lambda loop: (loop[0] + 1, self.step(loop[1], loop[0])),
            (jnp.int32(0), self.begin(y0)),
        )
        residual = self._residual(iterate, taken - 1)
        # The loop's own residual decides, unless it is far too small to be anything but rounding.
        return Solution(
            iterate.y, residual, self.inner, ~(jnp.clip(iterate.residual, residual / 2, residual) <= tolerance)
        )

    def begin(self, y0: Y) -> Iterate:
        zero = jnp.zeros((), jax.eval_shape(trees.largest, y0).dtype)
        step_size: jax.Array | float | None = self.solver.step_size
        if step_size is None:
            gradient_at = jax.grad(self.inner.objective(self.batches.take(0)))
            step_size = natural_step(gradient_at, y0, gradient_at(y0), _POWER_ITERATIONS if self.steady else 1)
        return Iterate(y0, y0, zero, jnp.asarray(step_size, zero.dtype), zero + jnp.inf)

    def step(self, iterate: Iterate, index: jax.Array) -> Iterate:
        objective, z = self.inner.objective(self.batches.take(index)), iterate.ahead
        _, gradient = self.differentiate(objective)(z)
        if self.solver.step_size is None:
            search = functools.partial(self._backtrack, objective)
            a, next_step_size, residual = without_derivative(search, (z, gradient, iterate.step_size))
            y = self.inner.proximal_step(z, gradient, a)
        else:
            a = next_step_size = iterate.step_size
            y = self.inner.proximal_step(z, gradient, a)
            residual = trees.norm(jax.lax.stop_gradient(self.inner.gradient_mapping(z, gradient, a)))
        if not self.solver.accelerated:
            return Iterate(y, y, iterate.age, next_step_size, residual)
        move = sub(y, iterate.y)
        share, age = momentum(sub(y, z), move, iterate.age)
        return Iterate(y, add_scaled(y, share, move), age, next_step_size, residual)

    def finish(self, iterate: Iterate) -> Solution:
        return Solution(iterate.y, self._residual(iterate, self.solver.steps - 1), self.inner)

    def _residual(self, iterate: Iterate, index: jax.Array | int) -> jax.Array:
        """With a step no shorter than the curvature at y calls for, since a far shorter one is lost in rounding."""
        gradient_at, y = jax.grad(self.inner.objective(self.batches.take(index))), iterate.y
        gradient = gradient_at(y)
        step_size = jnp.maximum(iterate.step_size, natural_step(gradient_at, y, gradient))
        return trees.norm(jax.lax.stop_gradient(self.inner.gradient_mapping(y, gradient, step_size)))

    def _backtrack(self, objective: Objective, start: tuple[Y, Y, jax.Array]) -> tuple[jax.Array, ...]:
        """The step size to use, the one to try next time, and the residual after the step."""
        z, gradient, first = start

        def attempt(loop: tuple[Any, ...]) -> tuple[Any, ...]:
            count, a = loop[0] + 1, loop[1] / 2
            y = self.inner.proximal_step(z, gradient, a)
            new_gradient = jax.grad(objective)(y)
            residual = trees.norm(self.inner.gradient_mapping(y, new_gradient, a))
            return count, a, strain_of(a, z, sub(y, z), sub(new_gradient, gradient)), residual

        def is_too_long(loop: tuple[Any, ...]) -> jax.Array:
            return ~(loop[2] <= 1) & (loop[0] < MOST_HALVINGS)

        _, a, strain, residual = jax.lax.while_loop(is_too_long, attempt, (0, 2 * first, first + jnp.inf, first))
        return a, a if self.steady else grown(a, strain), residual
