"""Iterative differentiation: reverse mode through the inner loop."""

import optax

from jaxcso._core import checks
from jaxcso._core.protocol import Estimator
from jaxcso.bilevel._batches import NamedBatches
from jaxcso.bilevel._estimator import Step, build_method
from jaxcso.bilevel._oracle import BilevelOracle
from jaxcso.bilevel._problem import BilevelProblem, X, Y
from jaxcso.bilevel._unrolling import Unrolling
from jaxcso.bilevel.solvers._black_box import BlackBox
from jaxcso.bilevel.solvers._solver import Solver
from jaxcso.bilevel.solvers._solving import InnerSolver, check_solver, tolerance_of


def itd(
    problem: BilevelProblem, inner: InnerSolver, *, truncate: int | None = None, checkpoint: bool = False
) -> Estimator:
    """The exact gradient of the outer loss after N inner steps, by reverse mode through them.

    It follows x into ``inner_init`` and the inner optimizer too, and is right with a projection or frozen parts. Its
    memory grows with N. Through Adam, set ``eps_root``.

    Args:
        problem: The problem.
        inner: An :class:`InnerLoop` without a line search, a :class:`ProximalGradient` or a :class:`Solver`. It must
            have no tolerance.
        truncate: Differentiate only this many last steps.
        checkpoint: Keep about ``2 sqrt(N)`` iterates and recompute the rest, for two more forward passes.

    Example:
        Three steps of MAML.

        >>> loss = lambda x, y, batch: y**2 / 2
        >>> problem = jaxcso.BilevelProblem(loss, loss, inner_init=lambda x: x)
        >>> estimator = jaxcso.itd(problem, jaxcso.InnerLoop(optax.sgd(0.1), steps=3))
        >>> gradient, _, _ = estimator.estimate(jax.random.key(0), 1.0, estimator.init(1.0))
        >>> round(float(gradient), 4)
        0.5314

    References:
        Franceschi, Donini, Frasconi and Pontil, Forward and Reverse Gradient-Based Hyperparameter Optimization,
        ICML 2017.
    """
    check_solver(problem, inner)
    if isinstance(inner, BlackBox):
        raise TypeError(
            "inner is a BlackBox, and itd needs derivatives of the solver. Use aid, which needs those of inner_loss "
            "alone, or pzobo, hozog or direct, which need none."
        )
    if tolerance_of(inner) is not None:
        raise ValueError(
            "inner has a tolerance, and itd cannot differentiate a loop of unknown length. Leave it out, or use aid."
        )
    truncate = checks.optional_count("truncate", truncate)
    if isinstance(inner, Solver) and (truncate or checkpoint):
        raise ValueError("truncate and checkpoint act on steps, and a Solver shows none. Leave them out.")
    skipped = max(0, inner.steps - truncate) if truncate and not isinstance(inner, Solver) else 0
    unrolling = Unrolling(inner, skipped, checkpoint)

    def step(oracle: BilevelOracle, batch: NamedBatches, x: X, y: Y, _: None) -> Step:
        solution, pull_back = unrolling.solve(oracle, x, batch.solve)
        f = oracle.outer(x, solution.y, batch.outer)
        return Step(optax.tree.add(f.grad_x, pull_back(f.grad_y)), solution, outer=f)

    return build_method(
        "itd",
        problem,
        step,
        solver=inner,
        settings={"truncate": truncate},
        guards=unrolling.guards,
        handles_prox=True,
        deterministic=not (inner.warm_start or unrolling.skipped),
    )
