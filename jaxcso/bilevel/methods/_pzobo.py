"""PZOBO: the direct term, plus a zeroth-order estimate of the response of y."""

import jax
import optax
from optax.tree import sub

from jaxcso._core.protocol import Estimator
from jaxcso._core.trees import add_scaled, dot, scale
from jaxcso.bilevel._batches import NamedBatches
from jaxcso.bilevel._directions import Directions, Probes
from jaxcso.bilevel._estimator import Step
from jaxcso.bilevel._inner_problem import Solution
from jaxcso.bilevel._oracle import BilevelOracle
from jaxcso.bilevel._problem import BilevelProblem, X, Y
from jaxcso.bilevel.solvers._solving import InnerSolver, check_solver


def pzobo(
    problem: BilevelProblem,
    inner: InnerSolver,
    *,
    directions: int = 1,
    smoothing: float = 0.01,
    distribution: str = "gaussian",
    central: bool = False,
    chunk_size: int | None = None,
    control_variate: bool = False,
) -> Estimator:
    """The exact direct term, plus a zeroth-order estimate of the response of y. With samplers this is PZOBO-S.

    The inner problem is solved at x and at ``x + mu u_j``, on the same batches. With ``delta_j = (y_j - y)/mu``, the
    estimate is ``f_x + mean_j <delta_j, f_y> u_j``. Its mean is the N-step hypergradient, up to the smoothing, and its
    variance grows as dim(x)/Q.

    Args:
        problem: The problem.
        inner: The inner solver.
        directions: Q.
        smoothing: mu. It is widened for an entry of x so large that its dtype would round the step away.
        distribution: ``"gaussian"``, as published; ``"orthogonal"``, of norm ``sqrt(dim(x))`` and at right angles, so
            that Q = dim(x) leaves no variance; ``"sphere"``, unit norm with the factor dim(x); or ``"unit"``, unit norm
            for each tensor and no factor, as in the authors' code. The first three have the same mean. ``"unit"``
            divides each tensor's indirect term by the tensor's size.
        central: Whether to solve at ``x - mu u_j`` too: twice the solves, and less error from curvature.
        chunk_size: How many directions to process at once. By default, as many as fit, or on a CPU one at a time
            through convolutions.
        control_variate: Whether to carry an estimate h of the indirect term, and probe only for its error. The mean
            stays. The variance then follows the error of h, not the size of the gradient, so on a problem without
            samplers it vanishes as x settles. h learns at most a share Q/dim(x) a step, and x must not outrun it.

    Example:
        >>> estimator = jaxcso.pzobo(bilevel_problem, jaxcso.InnerLoop(optax.sgd(0.2), 50), directions=5000)
        >>> gradient, state, info = estimator.estimate(jax.random.key(0), jnp.ones(3), estimator.init(jnp.ones(3)))
        >>> bool(jnp.allclose(gradient, jnp.array([1, 1 / 4, 1 / 16]), atol=0.07))
        True

    References:
        Sow, Ji and Liang, On the Convergence Theory for Hessian-Free Bilevel Algorithms, NeurIPS 2022.
    """
    check_solver(problem, inner)
    plan = Directions.checked(directions, smoothing, distribution, central, control_variate, chunk_size)

    def step(oracle: BilevelOracle, batch: NamedBatches, x: X, y: Y, h: X | None) -> Step:
        probes = Probes(plan, oracle, x, y, batch.solve)
        f = oracle.outer(x, probes.at_x.y, batch.outer)

        def along(j: jax.Array) -> tuple[X, tuple[Solution, Solution]]:
            _, ahead = probes.at(1, j)
            _, behind = probes.at(-1, j) if central else (x, probes.at_x)
            change = dot(sub(ahead.y, behind.y), f.grad_y) / (2 if central else 1)  # mu <delta_j, f_y>
            if h is not None:
                change -= dot(h, probes.shift(j))
            return scale(change, optax.tree.div(probes.u(j), probes.mu)), (ahead, behind)

        mean, solution = probes.mean(along)
        indirect = mean if h is None else optax.tree.add(h, mean)
        # The mean is e/Q, so with orthogonal directions this is h + e/d.
        h = None if h is None else add_scaled(h, plan.learning_rate(x), mean)
        return Step(optax.tree.add(f.grad_x, indirect), solution, h, outer=f)

    return plan.estimator("pzobo", problem, inner, step)
