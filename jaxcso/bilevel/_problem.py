"""The bilevel problem, and the two ways to solve its inner level."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import optax

from jaxcso._core import checks
from jaxcso._core.optimizers import check_optimizer
from jaxcso._core.partition import Tree


@dataclasses.dataclass(frozen=True, eq=False)
class BilevelProblem:
    """Minimise ``outer_loss(x, y*(x))``, where ``y*(x)`` minimises ``inner_loss(x, y)``.

    ``x``, ``y`` and batches are pytrees. Functions close over their data, which may be traced. Regularisers belong in
    ``inner_loss``, and dropout keys in the batch. The docs write g for the inner loss and f for the outer.

    Attributes:
        inner_loss: ``inner_loss(x, y, batch) -> scalar``. May be ``None`` with a :class:`BlackBox`.
        outer_loss: ``outer_loss(x, y, batch) -> scalar``.
        inner_init: ``inner_init(x) -> y0``.
        sample_inner: ``sample_inner(key) -> batch``. Without it, the batch is ``None``.
        sample_outer: The same for the outer loss.
        inner_features: ``inner_features(x, batch)``. ``inner_loss`` then receives its result in place of x, and it is
            computed once for each batch, not once for each inner step or Hessian product.
        has_aux: Whether ``outer_loss`` returns ``(scalar, dict)``. The dict goes to ``info.extras``.

    Example:
        The hypergradient of this problem at x = 1 is (1, 1/4, 1/16).

        >>> curvature = jnp.array([1.0, 2.0, 4.0])
        >>> problem = jaxcso.BilevelProblem(
        ...     inner_loss=lambda x, y, batch: y @ (curvature * y) / 2 - x @ y,
        ...     outer_loss=lambda x, y, batch: y @ y / 2,
        ...     inner_init=jnp.zeros_like,
        ... )
    """

    inner_loss: Callable[[Tree, Tree, Tree], Any] | None
    outer_loss: Callable[[Tree, Tree, Tree], Any]
    inner_init: Callable[[Tree], Tree]
    _: dataclasses.KW_ONLY
    sample_inner: Callable[[jax.Array], Tree] | None = None
    sample_outer: Callable[[jax.Array], Tree] | None = None
    inner_features: Callable[[Tree, Tree], Tree] | None = None
    has_aux: bool = False

    def __post_init__(self) -> None:
        checks.function("inner_loss", self.inner_loss, "x", "y", "batch", optional=True)
        checks.function("outer_loss", self.outer_loss, "x", "y", "batch")
        checks.function("inner_init", self.inner_init, "x")
        checks.function("sample_inner", self.sample_inner, "key", optional=True)
        checks.function("sample_outer", self.sample_outer, "key", optional=True)
        checks.function("inner_features", self.inner_features, "x", "batch", optional=True)


@dataclasses.dataclass(frozen=True, eq=False)
class InnerLoop:
    """Solves the inner problem by steps of an optax optimizer, each on a fresh batch.

    The optimizer's state is new for each solve. It is handed ``value``, ``grad`` and ``value_fn``, so L-BFGS works.

    Attributes:
        optimizer: An optax optimizer, or ``x -> optimizer`` to learn its rates.
        steps: N.
        warm_start: Whether to start from the last step's solution, in place of ``inner_init(x)``. Methods that
            differentiate the loop (:func:`itd`, :func:`pzobo`, :func:`hozog`) then see only the N-step Jacobian, and
            stay biased even when the inner residual is zero.

    Example:
        >>> inner = jaxcso.InnerLoop(optax.sgd(0.2), steps=100)
    """

    optimizer: optax.GradientTransformation | Callable[[Tree], optax.GradientTransformation]
    steps: int
    _: dataclasses.KW_ONLY
    warm_start: bool = False

    def __post_init__(self) -> None:
        if callable(self.optimizer):
            checks.function("optimizer", self.optimizer, "x")
        else:
            check_optimizer("optimizer", self.optimizer)
        object.__setattr__(self, "steps", checks.count("steps", self.steps))


@dataclasses.dataclass(frozen=True, eq=False)
class BlackBox:
    """Solves the inner problem on the host, with code that JAX cannot trace.

    :func:`pzobo`, :func:`hozog` and :func:`direct` take one. The solver's error is divided by the smoothing, so solve
    tightly, and seed anything random. An exception that it raises arrives inside a JAX runtime error, with its own
    message and traceback.

    Attributes:
        solve: ``solve(x, y0, batch) -> y``, on NumPy arrays. y has the structure and shapes of y0. The batch is one
            draw of ``sample_inner``, or ``None``; a key in it arrives as its raw data.
        warm_start: Whether y0 is the last step's solution, in place of ``inner_init(x)``.

    Example:
        >>> inner = jaxcso.BlackBox(lambda x, y0, batch: np.linalg.solve(np.diag([1.0, 2.0, 4.0]), x))
        >>> jaxcso.solve_inner(bilevel_problem, inner, jnp.ones(3), jax.random.key(0)).tolist()
        [1.0, 0.5, 0.25]
    """

    solve: Callable[[Tree, Tree, Tree], Tree]
    _: dataclasses.KW_ONLY
    warm_start: bool = False

    def __post_init__(self) -> None:
        checks.function("solve", self.solve, "x", "y0", "batch")


def check_problem(problem: Any, *, needs_inner_loss: bool = True) -> None:
    checks.instance("problem", problem, BilevelProblem, "a BilevelProblem; a CSOProblem takes bsgd, mlmc and so on")
    if needs_inner_loss and problem.inner_loss is None:
        raise ValueError("problem.inner_loss is None. Give it one, or pass a BlackBox to pzobo, hozog or direct.")


def check_solver(problem: Any, inner: Any, *, differentiated_by: str | None = None) -> None:
    checks.instance("inner", inner, InnerLoop | BlackBox, "jaxcso.InnerLoop(optimizer, steps) or a BlackBox")
    if differentiated_by and isinstance(inner, BlackBox):
        raise TypeError(
            f"inner is a BlackBox, and {differentiated_by} needs derivatives of the inner problem. "
            "Pass an InnerLoop, or use pzobo, hozog or direct, which take a BlackBox."
        )
    check_problem(problem, needs_inner_loss=isinstance(inner, InnerLoop))
