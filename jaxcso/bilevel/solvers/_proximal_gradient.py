"""Proximal gradient steps, with momentum and backtracking."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxcso._backend.batching import LazyStack
from jaxcso._core import checks, trees
from jaxcso.bilevel._inner_problem import Differentiate, InnerProblem, Solution, natural_step
from jaxcso.bilevel._problem import BilevelProblem, Y
from jaxcso.bilevel._warm_start import WarmStart
from jaxcso.bilevel.solvers._accelerated import Accelerated, Iterate
from jaxcso.bilevel.solvers._inner_loop import advance
from jaxcso.bilevel.solvers._interface import InnerSolver
from jaxcso.bilevel.solvers._newton import Newton

_POWER_ITERATIONS = 20
_MOST_STEPS = 10_000
_ROUGHLY = 1e-3  # of the first residual: where a solve without steps or a tolerance hands over to Newton's method


@dataclasses.dataclass(frozen=True, eq=False)
class ProximalGradient(InnerSolver):
    r"""Solves the inner problem by proximal gradient steps.

    From :math:`z_0 = y_0`, with :math:`g_y` the gradient of the inner loss and prox the problem's ``inner_prox``:

    .. math::

        y_{k+1} &= \text{prox}\big(x,\ z_k - a g_y(x, z_k),\ a\big) \\
        z_{k+1} &= y_{k+1} + \frac{j}{j + 3} (y_{k+1} - y_k)

    :math:`j` counts the steps since the momentum last restarted, and is always 0 without ``accelerated``. Without an
    ``inner_prox`` this is gradient descent that finds its own step size. Momentum and backtracking rest on a loss, so
    an ``inner_root`` needs a ``step_size`` and ``accelerated=False``.

    Backtracking and a tolerance need all the data, so with :func:`epochs` each step then takes a whole pass. With a
    ``step_size`` and no tolerance, each step takes a fresh batch.

    Attributes:
        steps: How many steps to take. With a tolerance, the most to take, by default 10,000. With neither, the steps go
            on until they are close, and :class:`Newton` finishes and checks the solution.
        step_size: :math:`a`, at most 1 over the largest eigenvalue of the inner Hessian. ``None`` finds it by
            backtracking, at one more gradient a step. Under :func:`itd`, a step size found in that way counts as a
            constant, and never grows.
        accelerated: Whether to add Nesterov's momentum (FISTA), which restarts whenever it points uphill or leaves the
            loss's domain. With noisy batches, turn it off.
        tolerance: Stop once the norm of the gradient mapping, :math:`\|y - \text{prox}(x, y - a g_y, a)\|/a`, is this
            small, and fail if the steps run out first.
        warm_start: Whether to start from the last step's solution, in place of ``inner_init(x)``.

    Example:
        The lasso sets the first entry to zero.

        >>> problem = jaxcso.BilevelProblem(
        ...     inner_loss=lambda x, y, batch: jnp.sum((y - jnp.array([0.5, 3.0])) ** 2) / 2,
        ...     outer_loss=lambda x, y, batch: y @ y,
        ...     inner_init=lambda x: jnp.zeros(2),
        ...     inner_prox=lambda x, y, step: jaxcso.prox.l1(y, step * x),
        ... )
        >>> y = jaxcso.solve_inner(problem, jaxcso.ProximalGradient(), 1.0, jax.random.key(0))
        >>> [round(value, 3) for value in y.tolist()]
        [0.0, 2.0]

    References:
        Beck and Teboulle, A Fast Iterative Shrinkage-Thresholding Algorithm for Linear Inverse Problems, 2009.

        O'Donoghue and Candès, `Adaptive Restart for Accelerated Gradient Schemes <https://arxiv.org/abs/1204.3982>`__,
        2015.
    """

    steps: int | None = None
    _: dataclasses.KW_ONLY
    step_size: float | None = None
    accelerated: bool = True
    tolerance: float | None = None
    warm_start: bool = False

    follows_inner_loss: ClassVar[bool] = True
    solves_as_stated: ClassVar[bool] = True
    meets_constraints: ClassVar[bool] = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "steps", checks.optional_count("steps", self.steps))
        checks.optional_positive("step_size", self.step_size)
        checks.optional_positive("tolerance", self.tolerance)

    @property
    def needs_all_data(self) -> bool:
        return self.steps is None or self.step_size is None or self.tolerance is not None

    def run(self, inner: InnerProblem, y0: Y, batches: LazyStack, warm: WarmStart | None = None) -> Solution:
        solution = self.approach(inner, y0, batches)
        return Newton().run(inner, solution.y, batches) if self.steps is self.tolerance is None else solution

    def approach(self, inner: InnerProblem, y0: Y, batches: LazyStack, warm: WarmStart | None = None) -> Solution:
        solution = self.stepper(inner, batches).solve(y0)
        return dataclasses.replace(solution, problem=inner)

    def stepper(
        self, inner: InnerProblem, batches: LazyStack, warm: WarmStart | None = None, *, steady: bool = False
    ) -> "ProximalDescent":
        return ProximalDescent(self, self.facing(inner, batches), batches, steady)

    def check_suits(self, problem: BilevelProblem) -> None:
        super().check_suits(problem)
        if problem.inner_root is not None and (self.accelerated or self.step_size is None):
            raise ValueError(
                "inner is a ProximalGradient with momentum or backtracking, which can diverge on an inner_root. Pass "
                "it a step_size and accelerated=False, or solve with jaxcso.Newton()."
            )

    def check_unrollable(self, method: str) -> None:
        super().check_unrollable(method)
        if self.steps is None:
            raise ValueError(f"inner has no steps, and {method} differentiates a given number. Pass some, or use aid.")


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
        if steps is not None and tolerance is None:
            return self.finish(advance(self.step, self.begin(y0), 0, steps))

        def unfinished(loop: tuple[jax.Array, Iterate, jax.Array]) -> jax.Array:
            taken, iterate, first_residual = loop
            goal = _ROUGHLY * first_residual if tolerance is None else tolerance
            # A step that is far too short is lost in rounding, and so is its residual.
            unseen = trees.epsilon(y0) * trees.largest(iterate.y) / (16 * iterate.step_size)
            is_above = jnp.maximum(iterate.residual, 0 if tolerance is None else unseen) > goal
            return (taken < (steps or _MOST_STEPS)) & (is_above | (taken == 0))

        def step(loop: tuple[jax.Array, Iterate, jax.Array]) -> tuple[jax.Array, Iterate, jax.Array]:
            iterate = self.step(loop[1], jnp.int32(0))
            return loop[0] + 1, iterate, jnp.where(loop[0] == 0, iterate.residual, loop[2])

        first = self.begin(y0)
        if self.solver.step_size is None:
            first = self._method(0).keeping_slopes(first)
        iterate = jax.lax.while_loop(unfinished, step, (jnp.int32(0), first, first.residual))[1]
        residual = self._residual(iterate, 0)
        # The loop's own residual decides, unless it is far too small to be anything but rounding.
        capped = None if tolerance is None else ~(jnp.clip(iterate.residual, residual / 2, residual) <= tolerance)
        return Solution(iterate.y, residual, self.inner, capped)

    def begin(self, y0: Y) -> Iterate:
        step_size: jax.Array | float | None = self.solver.step_size
        if step_size is None:
            gradient_at = jax.grad(self.inner.objective(self.batches.take(0)))
            step_size = natural_step(gradient_at, y0, gradient_at(y0), _POWER_ITERATIONS if self.steady else 1)
        return Iterate.starting_at(y0, step_size)

    def step(self, iterate: Iterate, index: jax.Array) -> Iterate:
        return self._method(index).step(iterate)

    def answer(self, iterate: Iterate) -> Y:
        return iterate.y

    def _method(self, index: jax.Array | int) -> Accelerated:
        return Accelerated(
            self.inner.objective(self.batches.take(index)),
            self.inner.proximal_step,
            self.inner.gradient_mapping,
            momentum=self.solver.accelerated,
            backtracks=self.solver.step_size is None,
            grows=not self.steady,
            differentiate=self.differentiate,
        )

    def finish(self, iterate: Iterate) -> Solution:
        return Solution(iterate.y, self._residual(iterate, self.batches.count - 1), self.inner)

    def _residual(self, iterate: Iterate, index: int) -> jax.Array:
        """With a step no shorter than the curvature at y calls for, since a far shorter one is lost in rounding."""
        gradient_at, y = jax.grad(self.inner.objective(self.batches.take(index))), iterate.y
        gradient = gradient_at(y)
        step_size = jnp.maximum(iterate.step_size, natural_step(gradient_at, y, gradient))
        return trees.norm(jax.lax.stop_gradient(self.inner.gradient_mapping(y, gradient, step_size)))
