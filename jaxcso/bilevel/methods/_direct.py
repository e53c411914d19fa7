"""The direct term alone."""

from jaxcso._core.protocol import Estimator
from jaxcso.bilevel._batches import NamedBatches
from jaxcso.bilevel._estimator import Step, build_method
from jaxcso.bilevel._oracle import BilevelOracle
from jaxcso.bilevel._problem import BilevelProblem, X, Y
from jaxcso.bilevel.solvers._solving import InnerSolver, check_solver


def direct(problem: BilevelProblem, inner: InnerSolver) -> Estimator:
    """The direct term ``f_x(x, y)`` alone: the baseline that ignores how y responds to x.

    It is zero where the outer loss does not use x, as in hyperparameter tuning.

    Example:
        >>> estimator = jaxcso.direct(bilevel_problem, jaxcso.InnerLoop(optax.sgd(0.2), 50))
    """
    check_solver(problem, inner)

    def step(oracle: BilevelOracle, batch: NamedBatches, x: X, y: Y, _: None) -> Step:
        solution = oracle.solve(x, y, batch.solve)
        f = oracle.outer(x, solution.y, batch.outer)
        return Step(f.grad_x, solution, outer=f)

    return build_method("direct", problem, step, solver=inner, handles_prox=True)
