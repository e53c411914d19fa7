"""PZOBO: the direct term, plus a zeroth-order estimate of the response of y."""

import optax
from optax.tree import sub

from jaxcso._core.protocol import Estimator
from jaxcso._core.trees import add_scaled, dot, scale
from jaxcso.bilevel import _guards
from jaxcso.bilevel._batches import NamedBatches
from jaxcso.bilevel._directions import Directions
from jaxcso.bilevel._estimator import Step, build_method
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
        distribution: ``"gaussian"``, as published; ``"sphere"``, unit norm with the factor dim(x), which has the same
            mean; or ``"unit"``, unit norm for each tensor and no factor, as in the authors' code. ``"unit"`` is biased:
            it divides each tensor's indirect term by the tensor's size.
        central: Whether to solve at ``x - mu u_j`` too: twice the solves, and less error from curvature.
        chunk_size: How many directions to process at once. By default, as many as fit, or on a CPU one at a time
            through convolutions.

    Example:
        >>> estimator = jaxcso.pzobo(bilevel_problem, jaxcso.InnerLoop(optax.sgd(0.2), 50), directions=5000)
        >>> gradient, state, info = estimator.estimate(jax.random.key(0), jnp.ones(3), estimator.init(jnp.ones(3)))
        >>> bool(jnp.allclose(gradient, jnp.array([1, 1 / 4, 1 / 16]), atol=0.07))
        True

    References:
        Sow, Ji and Liang, On the Convergence Theory for Hessian-Free Bilevel Algorithms, NeurIPS 2022.
    """
    check_solver(problem, inner)
    probes = Directions.checked(directions, smoothing, distribution, central, chunk_size)

    def step(oracle: BilevelOracle, batch: NamedBatches, x: X, y: Y, _: None) -> Step:
        solution = oracle.solve(x, y, batch.solve)
        f = oracle.outer(x, solution.y, batch.outer)
        mu = probes.mu(x)

        def solve_at(sign: int, u: X) -> Solution:
            moved = add_scaled(x, sign, optax.tree.mul(mu, u))
            return oracle.solve(moved, oracle.start(moved), batch.solve)

        def along(u: X) -> tuple[X, Solution]:
            ahead, behind = solve_at(1, u), solve_at(-1, u) if central else solution
            change = dot(sub(ahead.y, behind.y), f.grad_y) / (2 if central else 1)
            return scale(change, optax.tree.div(u, mu)), ahead.or_worse(behind)

        indirect, report = probes.mean(along, oracle.key, x, solution)
        return Step(optax.tree.add(f.grad_x, indirect), report, outer=f)

    guards = [probes.resolves_smoothing, _guards.warm_start_keeps_start]
    return build_method(
        "pzobo",
        problem,
        step,
        solver=inner,
        settings=probes.settings,
        guards=guards,
        differences=True,
        handles_prox=True,
    )
