"""A solver of the user's own, in JAX."""

import dataclasses
from collections.abc import Callable

from jaxcso._backend.batching import LazyStack
from jaxcso._core import checks
from jaxcso.bilevel._inner_problem import InnerProblem, Solution
from jaxcso.bilevel._problem import Batch, X, Y
from jaxcso.bilevel._warm_start import WarmStart
from jaxcso.bilevel.solvers._interface import InnerSolver


@dataclasses.dataclass(frozen=True, eq=False)
class Solver(InnerSolver):
    """Solves the inner problem with any JAX code: a closed form, optimistix, or a model that is already trained.

    The implicit methods differentiate ``inner_loss``, and never the solver, so the two must describe the same problem.
    :func:`aid` checks that they do. :func:`itd` differentiates the solver itself.

    Attributes:
        solve: ``solve(x, y0, batch) -> y``, which is traced. y has the structure and shapes of y0. The batch is one
            draw of ``sample_inner``, or ``None``.
        warm_start: Whether y0 is the last step's solution, in place of ``inner_init(x)``.

    Example:
        >>> inner = jaxcso.Solver(lambda x, y0, batch: x / jnp.array([1.0, 2.0, 4.0]))
        >>> estimator = jaxcso.aid(bilevel_problem, inner)
        >>> gradient, _, _ = estimator.estimate(jax.random.key(0), jnp.ones(3), estimator.init(jnp.ones(3)))
        >>> [round(value, 4) for value in gradient.tolist()]
        [1.0, 0.25, 0.0625]
    """

    solve: Callable[[X, Y, Batch], Y]
    _: dataclasses.KW_ONLY
    warm_start: bool = False

    def __post_init__(self) -> None:
        checks.function("solve", self.solve, "x", "y0", "batch")

    def run(self, inner: InnerProblem, y0: Y, batches: LazyStack, warm: WarmStart | None = None) -> Solution:
        losses, batch = inner.losses, batches.take(0)
        y = self.solve(losses.x_skeleton.fill(inner.x), losses.y_skeleton.fill(y0), batch)
        return Solution.measured(inner, losses.conform("Solver's solve", y, y0), batch)
