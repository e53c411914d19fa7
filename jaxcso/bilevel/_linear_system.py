"""The system Hv = f_y that the implicit methods share."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import optax

from jaxcso._core.protocol import Estimator
from jaxcso._core.trees import add_scaled
from jaxcso.bilevel import _guards
from jaxcso.bilevel._batches import Batches, NamedBatches
from jaxcso.bilevel._estimator import StepRule, build_method, zero_vector
from jaxcso.bilevel._inner_problem import Solution
from jaxcso.bilevel._linear import relative_residual
from jaxcso.bilevel._oracle import BilevelOracle
from jaxcso.bilevel._problem import BilevelProblem, X, Y
from jaxcso.bilevel._products import InnerDerivatives, uses_differences
from jaxcso.bilevel._review import Assumptions
from jaxcso.bilevel.solvers._solving import InnerSolver, check_solver


class LinearSystem:
    """H, and the cross term J, at an inner solution. `batch` has `hessian` and `cross_term`."""

    def __init__(
        self, oracle: BilevelOracle, solution: Solution, f_y: Y, batch: NamedBatches, damping: chex.Numeric = 0.0
    ) -> None:
        self.f_y, self._damping, self._batches = f_y, damping, batch.hessian
        assert solution.problem is not None
        self._on = functools.partial(oracle.derivatives, solution.problem, solution.y)
        self._cross_term = self._on(batch.cross_term)
        self._is_sampled = oracle.losses.problem.sample_inner is not None

    def hessian(self, index: chex.Numeric) -> "Hessian":
        """H on one of the batches."""
        return Hessian(self._on(self._batches.take(index)) if self._is_sampled else self._cross_term, self._damping)

    def cross_term(self, v: Y) -> X:
        """Jv."""
        return self._cross_term.products(v)[0]

    def residual(self, v: Y, hessian: "Hessian | None" = None) -> jax.Array:
        """|Hv - f_y|/|f_y|, by default on the batch of the cross term; or the error of a differenced Jv, if larger."""
        hessian = hessian or Hessian(self._cross_term, self._damping)
        residual, error = relative_residual(hessian.with_other_step(v), self.f_y), self._cross_term.cross_term_error
        return residual if error is None else jnp.maximum(residual, error(v))


@dataclasses.dataclass(frozen=True)
class Hessian:
    """v -> (H + damping I) v."""

    derivatives: InnerDerivatives
    damping: chex.Numeric

    def __call__(self, v: Y) -> Y:
        return add_scaled(self.derivatives.products(v)[1], self.damping, v)

    def with_other_step(self, v: Y) -> Y:
        return add_scaled(self.derivatives.products_with_other_step(v)[1], self.damping, v)


def implicit_method(
    name: str,
    problem: BilevelProblem,
    inner: InnerSolver,
    step: StepRule,
    *,
    solver: str,
    steps: int,
    step_size: optax.ScalarOrSchedule | None,
    hessian: str,
    damping: chex.Numeric = 0.0,
    warm_start: bool = False,
) -> Estimator:
    """An estimator from a step that solves a `LinearSystem`. With `warm_start`, its memory is v."""
    check_solver(problem, inner, differentiated_by=name)
    settings = {"solver": solver, "steps": steps, "step_size": step_size, "hessian": hessian, "damping": damping}
    return build_method(
        name,
        problem,
        step,
        solver=inner,
        batches={"hessian": Batches("inner", 1 if solver == "cg" else steps), "cross_term": Batches("inner")},
        settings=settings | {"warm_start": warm_start},
        guards=_guards.IMPLICIT,
        init_memory=zero_vector if warm_start else None,
        stateful=warm_start or callable(step_size),
        differences=uses_differences(hessian),
        shares_features=True,
        assumes=Assumptions(solves_exactly=not warm_start and (solver == "cg" or problem.sample_inner is None)),
        deterministic=True,
    )
