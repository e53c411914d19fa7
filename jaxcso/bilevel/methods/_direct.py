"""The direct term alone."""

from jaxcso._core.protocol import Estimator
from jaxcso.bilevel._batches import NamedBatches
from jaxcso.bilevel._estimator import Step, build_method
from jaxcso.bilevel._oracle import BilevelOracle
from jaxcso.bilevel._problem import BilevelProblem, X, Y
from jaxcso.bilevel.solvers._interface import InnerSolver, check_solver


def direct(problem: BilevelProblem, inner: InnerSolver) -> Estimator:
    r"""The direct term alone: the baseline that ignores how y responds to x.

    .. math::

        \text{estimate} = f_x(x, y)

    :math:`f_x` is the gradient of the outer loss in :math:`x`, with :math:`y` held at what ``inner`` returns. It is
    zero where the outer loss does not use x, as in hyperparameter tuning. DARTS calls this its first-order
    approximation.

    Args:
        problem: The problem.
        inner: Any inner solver.

    Example:
        >>> estimator = jaxcso.direct(bilevel_problem, jaxcso.InnerLoop(optax.sgd(0.2), 50))

    References:
        Liu, Simonyan and Yang, `DARTS: Differentiable Architecture Search <https://arxiv.org/abs/1806.09055>`__, ICLR
        2019.
    """
    check_solver(problem, inner)

    def step(oracle: BilevelOracle, batch: NamedBatches, x: X, y: Y, _: None) -> Step:
        solution = oracle.solve(x, y, batch.solve)
        f = oracle.outer(x, solution.y, batch.outer)
        return Step(f.grad_x, solution, outer=f)

    return build_method(
        "direct", problem, step, solver=inner, handles_prox=True, handles_constraints=True, handles_state=True
    )
