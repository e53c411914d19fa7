"""HOZOG: a zeroth-order estimate of the whole hypergradient."""

import jax
import optax

from jaxcso._core.protocol import Estimator
from jaxcso._core.trees import add_scaled, scale
from jaxcso.bilevel import _guards
from jaxcso.bilevel._batches import NamedBatches
from jaxcso.bilevel._directions import Directions
from jaxcso.bilevel._estimator import Step, build_method
from jaxcso.bilevel._inner_problem import Solution
from jaxcso.bilevel._losses import Outer
from jaxcso.bilevel._oracle import BilevelOracle
from jaxcso.bilevel._problem import BilevelProblem, X, Y
from jaxcso.bilevel.solvers._solving import InnerSolver, check_solver


def hozog(
    problem: BilevelProblem,
    inner: InnerSolver,
    *,
    directions: int = 1,
    smoothing: float = 0.01,
    distribution: str = "gaussian",
    central: bool = False,
    chunk_size: int | None = None,
) -> Estimator:
    """A zeroth-order estimate of the whole hypergradient: ``mean_j (f(x + mu u_j, y_j) - f(x, y))/mu u_j``.

    It takes no derivative of the outer loss, and so the direct term is noisy too. The arguments are those of
    :func:`pzobo`.

    Example:
        >>> estimator = jaxcso.hozog(bilevel_problem, jaxcso.InnerLoop(optax.sgd(0.2), 50), directions=8, central=True)

    References:
        Gu, Liu, Zhang, Geng and Huang, Optimizing Large-Scale Hyperparameters via Automated Learning Algorithm, 2021.
    """
    check_solver(problem, inner)
    probes = Directions.checked(directions, smoothing, distribution, central, chunk_size)

    def step(oracle: BilevelOracle, batch: NamedBatches, x: X, y: Y, _: None) -> Step:
        solution = oracle.solve(x, y, batch.solve)
        f = Outer(*oracle.losses.outer(x, solution.y, batch.outer))
        mu = probes.mu(x)

        def f_at(sign: int, u: X) -> tuple[jax.Array, Solution]:
            moved = add_scaled(x, sign, optax.tree.mul(mu, u))
            solved = oracle.solve(moved, oracle.start(moved), batch.solve)
            return oracle.outer_loss(moved, solved.y, batch.outer), solved

        def along(u: X) -> tuple[X, Solution]:
            (f_ahead, ahead), (f_behind, behind) = f_at(1, u), f_at(-1, u) if central else (f.value, solution)
            change = (f_ahead - f_behind) / (2 if central else 1)
            return scale(change, optax.tree.div(u, mu)), ahead.or_worse(behind)

        gradient, report = probes.mean(along, oracle.key, x, solution)
        return Step(gradient, report, outer=f)

    guards = [probes.resolves_smoothing, _guards.resolves_outer_loss, _guards.warm_start_keeps_start]
    return build_method(
        "hozog",
        problem,
        step,
        solver=inner,
        settings=probes.settings,
        guards=guards,
        differences=True,
        handles_prox=True,
    )
