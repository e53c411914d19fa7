"""Newton's method, for whichever kind of inner problem is stated."""

import dataclasses
from typing import ClassVar

import jax.numpy as jnp

from jaxcso._backend.batching import LazyStack
from jaxcso._core import checks, trees
from jaxcso._core.hardware import full_precision
from jaxcso.bilevel._batches import Batches
from jaxcso.bilevel._constraints import Constrained, landscape_of, space_of
from jaxcso.bilevel._inner_problem import InnerProblem, Solution
from jaxcso.bilevel._landscape import Landscape
from jaxcso.bilevel._problem import Y
from jaxcso.bilevel._vectors import Vector
from jaxcso.bilevel._warm_start import WarmStart
from jaxcso.bilevel.solvers._interface import InnerSolver
from jaxcso.bilevel.solvers._newton_constrained import settle_constrained
from jaxcso.bilevel.solvers._newton_minimum import settle_minimum
from jaxcso.bilevel.solvers._newton_root import settle_root
from jaxcso.bilevel.solvers._settled import MOST_STEPS, Settled, default_accuracy, first_cause


@dataclasses.dataclass(frozen=True, eq=False)
class Newton(InnerSolver):
    r"""Solves the inner problem by Newton's method, as far as the dtype allows. It needs no setting and no scaling.

    .. math::

        y \leftarrow y - t H^{-1} g_y

    :math:`g_y` and :math:`H` are the gradient and the Hessian of the inner loss, and a line search finds :math:`t`.
    Up to 256 entries of y, :math:`H` is formed and factored. Above that nothing dense is formed: :math:`H` is
    equilibrated from its products, and inverted by conjugate gradients. With an ``inner_prox`` the step is taken in the
    directions in which y is free to move, and accelerated proximal steps find out which those are.

    For an ``inner_root``, :math:`F` and its Jacobian take the places of :math:`g_y` and :math:`H`, and LU and GMRES
    invert it. Where no step along Newton's direction lowers the residual, extragradient steps move y on. With
    ``inner_equalities`` or ``inner_inequalities`` it minimises augmented Lagrangians until the constraints are nearly
    met, and then solves the KKT conditions as a root. The start need not be feasible.

    It works on all the data, so ``sample_inner`` must be absent, constant, or from :func:`epochs`. It fails if it ends
    on a saddle, a kink or a multiple root, or further from the solution than 1e-3 of y's size in float32 or 1e-6 in
    float64.

    Attributes:
        steps: The most steps to take. By default 200.
        warm_start: Whether to start from the last step's solution, in place of ``inner_init(x)``.

    Example:
        >>> y = jaxcso.solve_inner(bilevel_problem, jaxcso.Newton(), jnp.ones(3), jax.random.key(0))
        >>> [round(value, 5) for value in y.tolist()]
        [1.0, 0.5, 0.25]
    """

    steps: int | None = None
    _: dataclasses.KW_ONLY
    warm_start: bool = True

    follows_inner_loss: ClassVar[bool] = True
    solves_as_stated: ClassVar[bool] = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "steps", checks.optional_count("steps", self.steps))

    @property
    def needs_all_data(self) -> bool:
        return True

    @property
    def batches(self) -> Batches:
        return Batches("inner", 1)

    def run(self, inner: InnerProblem, y0: Y, batches: LazyStack, warm: WarmStart | None = None) -> Solution:
        with full_precision():
            stated = InnerProblem(inner.losses, inner.x, differentiable=True).as_stated(batches)
            landscape = landscape_of(stated, space_of(stated, y0))
            end = settle(landscape, landscape.space.vector(y0), self.steps or MOST_STEPS)
        doubts = first_cause(end.faults | {"rounding": end.correction > default_accuracy(landscape.epsilon)})
        failed = jnp.stack(list(doubts.values())).any()
        return Solution(trees.cast_like(landscape.space.tree(end.y), y0), end.residual, inner, failed, doubts=doubts)

    def approach(self, inner: InnerProblem, y0: Y, batches: LazyStack, warm: WarmStart | None = None) -> Solution:
        return Solution(y0, None, inner)

    def check_unrollable(self, method: str) -> None:
        raise TypeError(f"inner is a Newton, whose steps {method} cannot differentiate. Use aid, which needs none.")


def settle(landscape: Landscape, start: Vector, steps: int) -> Settled:
    """Takes at most so many steps, and measures where they ended."""
    if isinstance(landscape, Constrained):
        return settle_constrained(landscape, start, steps, settle)
    return (settle_minimum if landscape.is_symmetric else settle_root)(landscape, start, steps)
