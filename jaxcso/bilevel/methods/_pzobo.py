"""PZOBO: the direct term, plus a zeroth-order estimate of the response of y."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from optax.tree import sub

from jaxcso._core import trees
from jaxcso._core.protocol import Estimator
from jaxcso._core.trees import add_scaled, dot, scale
from jaxcso.bilevel._batches import NamedBatches
from jaxcso.bilevel._directions import Directions
from jaxcso.bilevel._estimator import Step
from jaxcso.bilevel._inner_problem import Solution
from jaxcso.bilevel._oracle import BilevelOracle
from jaxcso.bilevel._probes import Probe, Probes
from jaxcso.bilevel._problem import BilevelProblem, X, Y
from jaxcso.bilevel.solvers._interface import InnerSolver, check_solver


def pzobo(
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
    r"""The exact direct term, plus a zeroth-order estimate of the response of y. With samplers this is PZOBO-S.

    Let :math:`y(x)` be what ``inner`` returns at :math:`x`. A step draws :math:`Q` random directions :math:`u_j`, and
    runs all its solves on the same batches:

    .. math::

        \delta_j = \frac{y(x + \mu u_j) - y(x)}{\mu}, \qquad
        \text{estimate} = f_x + \frac{1}{Q} \sum_{j=1}^Q \langle \delta_j, f_y \rangle\, u_j

    :math:`f_x` and :math:`f_y` are the gradients of the outer loss at :math:`(x, y(x))`. The estimate's mean is the
    gradient through the solver's steps, up to the smoothing. Its variance grows as :math:`d/Q`, where :math:`d` is the
    number of entries of x.

    The control variate carries an estimate :math:`h` of the indirect term, from zero, and probes only for its error:

    .. math::

        e &= \frac{1}{Q} \sum_{j=1}^Q \big(\langle \delta_j, f_y \rangle - \langle h, u_j \rangle\big)\, u_j \\
        \text{estimate} &= f_x + h + e, \qquad h \leftarrow h + \rho e

    The rate :math:`\rho` is :math:`Q/d` for orthogonal directions, :math:`Q/(d + Q + 1)` for Gaussian ones and
    :math:`Q/(d + Q - 1)` on the sphere.

    Args:
        problem: The problem.
        inner: The inner solver.
        directions: :math:`Q`.
        smoothing: :math:`\mu`. By default it is 1% of the size of x: the least root mean square of a leaf, where each
            entry of a leaf of up to 16 counts by itself, and zero counts as 1. If rounding blurs the differences, the
            solves are repeated with a wider one, up to 0.01. Any smoothing is widened for an entry of x so large that
            its dtype would round the step away. A step whose differences are still lost in rounding fails.
        distribution: ``"gaussian"``, as published; ``"orthogonal"``, of norm :math:`\sqrt{d}` and at right angles, so
            that :math:`Q = d` leaves no variance; ``"sphere"``, unit norm with the sum multiplied by :math:`d`; or
            ``"unit"``, unit norm for each tensor and no factor, as in the authors' code. The first three have the same
            mean. ``"unit"`` divides each tensor's indirect term by the tensor's size.
        central: Whether to solve at :math:`x - \mu u_j` too: twice the solves, and less error from curvature.
        chunk_size: How many directions to process at once. By default, as many as fit, or on a CPU one at a time
            through convolutions.
        control_variate: Whether to carry :math:`h`. The mean stays. The variance then follows the error of :math:`h`,
            not the size of the gradient, so on a problem without samplers it vanishes as x settles. :math:`h` learns at
            most a share :math:`Q/d` a step, and x must not outrun it.

    Example:
        >>> estimator = jaxcso.pzobo(bilevel_problem, jaxcso.InnerLoop(optax.sgd(0.2), 50), directions=5000)
        >>> gradient, state, info = estimator.estimate(jax.random.key(0), jnp.ones(3), estimator.init(jnp.ones(3)))
        >>> bool(jnp.allclose(gradient, jnp.array([1, 1 / 4, 1 / 16]), atol=0.07))
        True

    References:
        Sow, Ji and Liang, `On the Convergence Theory for Hessian-Free Bilevel Algorithms
        <https://arxiv.org/abs/2110.07004>`__, NeurIPS 2022.
    """
    check_solver(problem, inner)
    plan = Directions.checked(directions, smoothing, distribution, central, control_variate, chunk_size)

    def step(oracle: BilevelOracle, batch: NamedBatches, x: X, y: Y, h: X | None, mu: Any) -> tuple[Step, jax.Array]:
        probes = Probes(plan, oracle, x, y, batch.solve, mu)
        f = oracle.outer(x, probes.at_x.y, batch.outer)

        def along(probe: Probe) -> tuple[X, tuple[Solution, Solution]]:
            _, ahead = probe.at(1)
            _, behind = probe.at(-1) if central else (x, probes.at_x)
            change = dot(sub(ahead.y, behind.y), f.grad_y) / (2 if central else 1)  # mu <delta_j, f_y>
            if h is not None:
                change -= dot(h, probe.shift)
            return scale(change, optax.tree.div(probe.u, probes.mu)), (ahead, behind)

        rounding = scale(trees.epsilon(y), optax.tree.mul(probes.at_x.y, f.grad_y))  # of each term of <y, f_y>

        def clarity(_: X, y_moved: Y, *, if_moved: bool = False) -> jax.Array:
            change = optax.tree.mul(sub(y_moved, probes.at_x.y), f.grad_y)
            errors = jax.tree.map(lambda a, b: jnp.where(a == 0, 0, b), change, rounding) if if_moved else rounding
            return jnp.where(trees.norm(rounding) == 0, jnp.inf, trees.norm(change) / trees.nonzero(trees.norm(errors)))

        mean, solution, seen = probes.mean(along, clarity)
        indirect = mean if h is None else optax.tree.add(h, mean)
        # The mean is e/Q, so with orthogonal directions this is h + e/d.
        h = None if h is None else add_scaled(h, plan.learning_rate(x), mean)
        matters = trees.norm(rounding) > 0.01 * trees.largest(optax.tree.mul(probes.mu, f.grad_x))
        # An entry of y that even a long step leaves alone hides nothing.
        doubts = {"lost_difference": probes.lost(seen, functools.partial(clarity, if_moved=True)) & matters}
        return Step(optax.tree.add(f.grad_x, indirect), solution, h, outer=f, doubts=doubts), seen

    return plan.estimator("pzobo", problem, inner, step)
