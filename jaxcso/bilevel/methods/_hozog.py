"""HOZOG: a zeroth-order estimate of the whole hypergradient."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxcso._core import trees
from jaxcso._core.protocol import Estimator
from jaxcso._core.trees import add_scaled, dot, scale
from jaxcso.bilevel import _guards
from jaxcso.bilevel._batches import NamedBatches
from jaxcso.bilevel._directions import Directions
from jaxcso.bilevel._estimator import Step
from jaxcso.bilevel._inner_problem import Solution, generic_like
from jaxcso.bilevel._losses import Outer
from jaxcso.bilevel._oracle import BilevelOracle
from jaxcso.bilevel._probes import Probe, Probes
from jaxcso.bilevel._problem import BilevelProblem, X, Y
from jaxcso.bilevel.solvers._interface import InnerSolver, check_solver

_SHAKE = 4  # units in the last place


def hozog(
    problem: BilevelProblem,
    inner: InnerSolver,
    *,
    directions: int = 1,
    smoothing: float | None = None,
    distribution: str = "gaussian",
    central: bool = False,
    chunk_size: int | None = None,
    control_variate: bool = False,
) -> Estimator:
    r"""A zeroth-order estimate of the whole hypergradient, from values of the outer loss alone.

    Let :math:`y(x)` be what ``inner`` returns at :math:`x`. A step draws :math:`Q` random directions :math:`u_j`, and
    runs all its solves on the same batches:

    .. math::

        \text{estimate} = \frac{1}{Q} \sum_{j=1}^Q \frac{F(x + \mu u_j) - F(x)}{\mu}\, u_j, \qquad
        F(x) = f\big(x, y(x)\big)

    :math:`f` is the outer loss. The method takes no derivative of it, and so the direct term is noisy too.

    Args:
        problem: The problem.
        inner: Any inner solver.
        directions: :math:`Q`.
        smoothing: :math:`\mu`, as for :func:`pzobo`.
        distribution: The law of the directions, as for :func:`pzobo`.
        central: Whether to take the difference between :math:`x + \mu u_j` and :math:`x - \mu u_j`, for twice the
            solves.
        chunk_size: As for :func:`pzobo`.
        control_variate: As for :func:`pzobo`, but it tracks the whole hypergradient.

    Example:
        >>> estimator = jaxcso.hozog(bilevel_problem, jaxcso.InnerLoop(optax.sgd(0.2), 50), directions=8, central=True)

    References:
        Gu, Liu, Zhang, Geng and Huang, `Optimizing Large-Scale Hyperparameters via Automated Learning Algorithm
        <https://openreview.net/forum?id=0naHZ3gZSzo>`__, 2021.
    """
    check_solver(problem, inner)
    plan = Directions.checked(directions, smoothing, distribution, central, control_variate, chunk_size)

    def step(oracle: BilevelOracle, batch: NamedBatches, x: X, y: Y, h: X | None, mu: Any) -> tuple[Step, jax.Array]:
        probes = Probes(plan, oracle, x, y, batch.solve, mu)
        f = Outer(*oracle.losses.outer(x, probes.at_x.y, batch.outer))

        def along(probe: Probe) -> tuple[X, tuple[Solution, Solution]]:
            x_ahead, ahead = probe.at(1)
            x_behind, behind = probe.at(-1) if central else (x, probes.at_x)
            f_behind = oracle.outer_loss(x_behind, behind.y, batch.outer) if central else f.value
            change = (oracle.outer_loss(x_ahead, ahead.y, batch.outer) - f_behind) / (2 if central else 1)
            if h is not None:
                change -= dot(h, probe.shift)
            return scale(change, optax.tree.div(probe.u, probes.mu)), (ahead, behind)

        # F has the rounding error of f, and what that of y does to f.
        shaken = add_scaled(probes.at_x.y, _SHAKE * trees.epsilon(y), optax.tree.mul(probes.at_x.y, generic_like(y)))
        through_y = jnp.abs(oracle.outer_loss(x, shaken, batch.outer) - f.value) / _SHAKE
        rounding = trees.epsilon(f.value) * jnp.abs(f.value) + through_y

        def clarity(x_moved: X, y_moved: Y) -> jax.Array:
            change = jnp.abs(oracle.outer_loss(x_moved, y_moved, batch.outer) - f.value)
            return jnp.where(rounding == 0, jnp.inf, change / trees.nonzero(rounding))

        mean, solution, seen = probes.mean(along, clarity)
        gradient = mean if h is None else optax.tree.add(h, mean)
        # The mean is e/Q, so with orthogonal directions this is h + e/d.
        h = None if h is None else add_scaled(h, plan.learning_rate(x), mean)
        return Step(gradient, solution, h, outer=f, doubts={"lost_difference": probes.lost(seen, clarity)}), seen

    return plan.estimator("hozog", problem, inner, step, _guards.resolves_outer_loss)
