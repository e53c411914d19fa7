"""What the implicit methods share: their batches, guards and settings."""

from collections.abc import Mapping
from typing import Any

import chex
import optax

from jaxcso._core.protocol import Estimator
from jaxcso.bilevel import _guards
from jaxcso.bilevel._batches import Batches
from jaxcso.bilevel._estimator import StepRule, build_method, zero_vector
from jaxcso.bilevel._problem import BilevelProblem
from jaxcso.bilevel._products import uses_differences
from jaxcso.bilevel.solvers._interface import InnerSolver, check_solver


def implicit_method(
    name: str,
    problem: BilevelProblem,
    inner: InnerSolver,
    step: StepRule,
    *,
    solver: str,
    steps: int | None,
    step_size: optax.ScalarOrSchedule | None,
    hessian: str,
    damping: chex.Numeric | str = 0.0,
    warm_start: bool = False,
    product_batches: int | None = None,
    more_settings: Mapping[str, Any] | None = None,
    checked: bool = False,
    inexact: bool = False,
) -> Estimator:
    """An estimator from a step that solves Hv = f_y. With `warm_start`, its memory is v."""
    check_solver(problem, inner, differentiated_by=name)
    settings = {"solver": solver, "steps": steps, "step_size": step_size, "hessian": hessian, "damping": damping}
    each, on_one_batch = product_batches or 1, step_size is None
    products = each if on_one_batch or steps is None else each * steps
    return build_method(
        name,
        problem,
        step,
        solver=inner,
        batches={
            "outer": Batches("outer", product_batches),
            "hessian": Batches("inner", products),
            "cross_term": Batches("inner", each),
        },
        settings=settings | {"warm_start": warm_start, **(more_settings or {})},
        guards=_guards.CHECKED if checked else [*_guards.IMPLICIT, *[_guards.sees_the_active_set] * (each == 1)],
        init_memory=zero_vector if warm_start else None,
        stateful=warm_start or callable(step_size),
        differences=uses_differences(hessian, problem),
        shares_features=True,
        deterministic=True,
        handles_prox=True,
        handles_root=True,
        handles_constraints=checked,
        checked=checked,
        inexact=inexact,
    )
