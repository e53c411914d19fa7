"""AmIGO: implicit differentiation with v carried from step to step."""

import jax
import optax
from optax.tree import sub

from jaxcso._core import checks
from jaxcso._core.protocol import Estimator
from jaxcso._core.trees import add_scaled
from jaxcso.bilevel._batches import NamedBatches
from jaxcso.bilevel._estimator import Step
from jaxcso.bilevel._implicit import implicit_method
from jaxcso.bilevel._linear_system import LinearSystem
from jaxcso.bilevel._oracle import BilevelOracle
from jaxcso.bilevel._problem import BilevelProblem, X, Y
from jaxcso.bilevel.solvers._solving import InnerSolver


def amigo(
    problem: BilevelProblem,
    inner: InnerSolver,
    *,
    steps: int,
    step_size: optax.ScalarOrSchedule,
    hessian: str = "exact",
) -> Estimator:
    """:func:`aid` by fixed point, with v carried from step to step, so that a few steps are enough.

    The published method carries y too: give ``inner`` a warm start. The arguments are those of :func:`aid`.

    Example:
        >>> inner = jaxcso.InnerLoop(optax.sgd(0.2), 5, warm_start=True)
        >>> estimator = jaxcso.amigo(bilevel_problem, inner, steps=5, step_size=0.2)

    References:
        Arbel and Mairal, Amortized Implicit Differentiation for Stochastic Bilevel Optimization, ICLR 2022.
    """
    steps, step_size_at = checks.count("steps", steps), checks.rate("step_size", step_size)

    def step(oracle: BilevelOracle, batch: NamedBatches, x: X, y: Y, v: Y) -> Step:
        solution = oracle.solve(x, y, batch.solve)
        f = oracle.outer(x, solution.y, batch.outer)
        system, a = LinearSystem(oracle, solution, f.grad_y, batch), step_size_at(oracle.count)
        # Our v is minus the paper's z.
        v = jax.lax.fori_loop(0, steps, lambda i, v: add_scaled(v, -a, sub(system.hessian(i)(v), system.b)), v)
        return Step(sub(f.grad_x, system.cross_term(v)), solution, v, outer=f, linear_residual=system.residual(v))

    return implicit_method(
        "amigo",
        problem,
        inner,
        step,
        solver="fixed_point",
        steps=steps,
        step_size=step_size,
        hessian=hessian,
        warm_start=True,
    )
