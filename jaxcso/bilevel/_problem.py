"""The bilevel problem."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

import chex
import jax

from jaxcso._backend.samplers import draws_at_random
from jaxcso._core import checks
from jaxcso._core.partition import Tree, split
from jaxcso.bilevel._indexed import Epochs, Indexed

X: TypeAlias = Tree  # the outer variable, or a gradient in it
Y: TypeAlias = Tree  # the inner variable, or a vector of its shape
Batch: TypeAlias = Tree


@dataclasses.dataclass(frozen=True, eq=False)
class BilevelProblem:
    r"""A bilevel problem: minimise an outer loss at the minimiser of an inner one.

    .. math::

        \min_x\ f\big(x, y^*(x)\big), \qquad y^*(x) = \arg\min_y\ g(x, y) + h(x, y)

    :math:`f` and :math:`g` are the means of ``outer_loss`` and ``inner_loss`` over their batches. :math:`h` is the
    penalty or constraint of ``inner_prox``, and is zero without one. The derivative of the whole objective in :math:`x`
    is the **hypergradient**. The methods write a gradient as a subscript, so :math:`f_y` is :math:`\nabla_y f`.

    With ``inner_root``, :math:`y^*` solves :math:`F(x, y) = 0`, and :math:`F` stands for :math:`g_y` in every method.

    ``x``, ``y`` and batches are pytrees. Functions close over their data, which may be traced. Smooth penalties belong
    in ``inner_loss``, penalties with a kink and sets with a cheap projection in ``inner_prox``, other constraints in
    ``inner_equalities`` and ``inner_inequalities``, and dropout keys in the batch.

    Attributes:
        inner_loss: ``inner_loss(x, y, batch) -> scalar``. With a :class:`Solver` or a :class:`BlackBox`, methods that
            take no derivative of it accept ``None``.
        outer_loss: ``outer_loss(x, y, batch) -> scalar``. :func:`argmin` and :func:`solve_inner` accept ``None``.
        inner_init: ``inner_init(x) -> y0``, or ``None`` with ``sample_init``.
        inner_root: ``inner_root(x, y, batch)``, in place of ``inner_loss``: :math:`F`, a tree like y. A fixed point of
            :math:`T` is ``y - T(x, y)``. With ``inner_prox`` or constraints it is a variational inequality, such as a
            game in which :math:`F` has each player's gradient of their own loss.
        inner_equalities: ``inner_equalities(x, y)``: any pytree, which must be zero at the solution.
        inner_inequalities: ``inner_inequalities(x, y)``: any pytree, which must be zero or less. :func:`aid` reports
            the multipliers in ``info.extras``, as ``"equality_multipliers"`` and ``"inequality_multipliers"``. y and
            the constraints may have 4,096 entries together.
        sample_inner: ``sample_inner(key) -> batch``, or an :class:`Indexed` such as :func:`epochs`. Without it, the
            batch is ``None``.
        sample_outer: The same for the outer loss.
        inner_features: ``inner_features(x, batch)``. ``inner_loss`` or ``inner_root`` then receives its result in place
            of x, and it is computed once for each batch, not once for each inner step or Hessian product.
        has_aux: Whether ``outer_loss`` returns ``(scalar, dict)``. The dict goes to ``info.extras``.
        inner_prox: ``inner_prox(x, y, step)``: the :math:`z` that minimises
            :math:`\text{step} \cdot h(x, z) + \|z - y\|^2/2`, for a convex :math:`h`. :mod:`jaxcso.prox` has the usual
            penalties, and a projection ignores ``step``. A function of y alone, such as
            ``optax.projections.projection_simplex``, is taken as the projection onto a fixed set.
        sample_init: ``sample_init(key, x) -> y0``: a random start, such as a fresh network, for each cold solve and
            each restart. All the solves of one step share it.
        inner_state: ``inner_state(x) -> state``: what training changes and no optimizer steps, such as BatchNorm's
            running statistics. The losses are then ``inner_loss(x, y, batch, state) -> (loss, new_state)`` and
            ``outer_loss(x, y, batch, state)``, and a solution is the pair ``(y, state)``. :func:`itd`, :func:`rtho`,
            :func:`pzobo` and :func:`hozog` differentiate through it. :func:`direct` and :func:`solve_inner` carry it.

    Example:
        The hypergradient of this problem at x = 1 is (1, 1/4, 1/16).

        >>> curvature = jnp.array([1.0, 2.0, 4.0])
        >>> problem = jaxcso.BilevelProblem(
        ...     inner_loss=lambda x, y, batch: y @ (curvature * y) / 2 - x @ y,
        ...     outer_loss=lambda x, y, batch: y @ y / 2,
        ...     inner_init=jnp.zeros_like,
        ... )
    """

    inner_loss: Callable[..., Any] | None = None
    outer_loss: Callable[..., Any] | Any = None  # or None; so typed that callers need no check
    inner_init: Callable[[X], Y] | None = None
    _: dataclasses.KW_ONLY
    inner_root: Callable[[X, Y, Batch], Y] | None = None
    inner_equalities: Callable[[X, Y], Tree] | None = None
    inner_inequalities: Callable[[X, Y], Tree] | None = None
    sample_inner: Callable[[chex.PRNGKey], Batch] | Indexed | None = None
    sample_outer: Callable[[chex.PRNGKey], Batch] | Indexed | None = None
    inner_features: Callable[[X, Batch], Tree] | None = None
    has_aux: bool = False
    inner_prox: Callable[[X, Y, jax.Array], Y] | Callable[[Y], Y] | None = None
    sample_init: Callable[[chex.PRNGKey, X], Y] | None = None
    inner_state: Callable[[X], Tree] | None = None

    _needs_curvature: ClassVar[bool] = False  # whether the outer loss is NaN unless H is positive definite

    def __post_init__(self) -> None:
        checks.function("inner_state", self.inner_state, "x", optional=True)
        of_losses = ["x", "y", "batch", *["state"] * (self.inner_state is not None)]
        checks.function("inner_loss", self.inner_loss, *of_losses, optional=True)
        checks.function("inner_root", self.inner_root, "x", "y", "batch", optional=True)
        if self.inner_loss is not None and self.inner_root is not None:
            raise ValueError(
                "inner_loss and inner_root both say what y solves. Pass one of them, and outer_loss by its keyword."
            )
        checks.function("inner_equalities", self.inner_equalities, "x", "y", optional=True)
        checks.function("inner_inequalities", self.inner_inequalities, "x", "y", optional=True)
        checks.function("outer_loss", self.outer_loss, *of_losses, optional=True)
        checks.function("inner_init", self.inner_init, "x", optional=self.sample_init is not None)
        checks.function("sample_init", self.sample_init, "key", "x", optional=True)
        if self.inner_init is not None and self.sample_init is not None:
            raise ValueError("inner_init and sample_init both say where y starts. Pass inner_init=None.")
        for name, sampler in {"sample_inner": self.sample_inner, "sample_outer": self.sample_outer}.items():
            if not isinstance(sampler, Indexed):
                checks.function(name, sampler, "key", optional=True)
        checks.function("inner_features", self.inner_features, "x", "batch", optional=True)
        arguments = ["y"] if is_projection(self.inner_prox) else ["x", "y", "step"]
        checks.function("inner_prox", self.inner_prox, *arguments, optional=True)
        if self.inner_state is not None and (self.inner_root or self.inner_prox or is_constrained(self)):
            raise ValueError(
                "inner_state follows the steps of an optimizer on inner_loss, so it cannot go with an inner_root, an "
                "inner_prox or constraints. To keep y in a set, chain jaxcso.project after the inner optimizer."
            )


def is_projection(prox: Any) -> bool:
    """Optax's projections can take three arguments too, but they are never (x, y, step)."""
    module = getattr(getattr(prox, "func", prox), "__module__", None) or ""
    return module.startswith("optax.") or (callable(prox) and checks.accepts(prox, 1) and not checks.accepts(prox, 3))


def states_inner(problem: BilevelProblem) -> bool:
    """Whether the problem says what y solves, and does not leave that to a solver."""
    return problem.inner_loss is not None or problem.inner_root is not None


def is_constrained(problem: BilevelProblem) -> bool:
    return problem.inner_equalities is not None or problem.inner_inequalities is not None


def check_problem(problem: Any, *, needs_inner_loss: bool = True) -> None:
    checks.instance("problem", problem, BilevelProblem, "a BilevelProblem; a CSOProblem takes bsgd, mlmc and so on")
    if needs_inner_loss and not states_inner(problem):
        raise ValueError(
            "problem.inner_loss is None. Give it one or an inner_root, or pass a Solver or a BlackBox to pzobo, hozog "
            "or direct."
        )


def refuse_state(method: str, problem: BilevelProblem) -> None:
    if problem.inner_state is not None:
        raise ValueError(
            f"problem has an inner_state, which only a training run defines, and {method} would ignore it. Use itd, "
            "rtho, pzobo, hozog or direct, with an InnerLoop of fixed steps. To hold the state fixed, close over it."
        )


def can_be_stated(problem: BilevelProblem) -> bool:
    """Whether the inner loss's mean over its batches can be computed exactly."""
    return isinstance(problem.sample_inner, Epochs) or not draws_at_random(problem.sample_inner)


def without_sampler(problem: BilevelProblem, take: Callable[[int], Batch]) -> BilevelProblem:
    """The problem whose inner loss or root is that mean. `take(0)` is the batch of a constant sampler."""
    name = "inner_loss" if problem.inner_root is None else "inner_root"
    function = getattr(problem, name)
    features, sampler = problem.inner_features or (lambda x, batch: x), problem.sample_inner
    if isinstance(sampler, Epochs):

        def on_batch(x: X, y: Y, batch: Batch) -> Tree:
            result = function(features(x, batch), y, batch)
            return checks.scalar(name, result) if problem.inner_root is None else split(result)[0]

        changes: dict[str, Any] = {
            name: lambda x, y, _: sampler.mean(lambda batch: on_batch(x, y, batch)),
            "inner_features": None,
        }
    else:
        batch = take(0)
        changes = {
            name: lambda x, y, _: function(x, y, batch),
            "inner_features": problem.inner_features and (lambda x, _: features(x, batch)),
        }
    return dataclasses.replace(problem, sample_inner=None, **changes)
