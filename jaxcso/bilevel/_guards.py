"""Refuses, before compiling, the problems on which a method would return a wrong gradient in silence."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
import optax

from jaxcso._backend.tracing import Traced
from jaxcso._core import trees
from jaxcso._core.optimizers import LINE_SEARCHES, ProjectState, contains
from jaxcso._core.partition import Tree, is_traced
from jaxcso.bilevel._inner import inner_optimizer
from jaxcso.bilevel._method import Point
from jaxcso.bilevel._problem import BlackBox, InnerLoop

RESOLUTION = 256  # the fewest units in the last place that a difference may span


def keeps_start(method: str, point: Point, inner: InnerLoop | None = None) -> None:
    """For a method that is blind to x in `inner_init`, and in the optimizer of `inner` if that is given."""
    losses, x, y, batch = point.losses, point.x, point.y, point.batch(0)
    routes: dict[str, Callable[[Tree], Tree]] = {"inner_init": losses.start}
    if inner is not None and callable(inner.optimizer):
        routes["the inner optimizer"] = lambda x: _trial_updates(inner_optimizer(losses, inner, x), y, y)
    for route, function in routes.items():
        lost = _leaves_used(function, x)
        if lost and (lost := lost - _leaves_used(lambda x: jax.grad(losses.inner, 1)(x, y, batch), x)):
            raise ValueError(
                f"{_names('x', x, lost)} reaches the inner problem only through {route}, and {method} loses that "
                "gradient by construction. Use itd (or pzobo) without a warm start or truncation. If no such gradient "
                "is wanted, wrap that use in jax.lax.stop_gradient."
            )


def warm_start_keeps_start(method: str, point: Point, inner: InnerLoop | BlackBox) -> None:
    if isinstance(inner, InnerLoop) and inner.warm_start:
        keeps_start(f"{method} with a warm start", point)
    elif inner.warm_start and (used := _leaves_used(point.losses.start, point.x)):  # a black box cannot be read
        warnings.warn(
            f"inner_init uses {_names('x', point.x, used)}, and a warm start loses the gradient through the start. If "
            "the solution depends on it, drop the warm start or use itd. If not, wrap it in jax.lax.stop_gradient.",
            RuntimeWarning,
            stacklevel=2,
        )


def is_stationary(method: str, point: Point, inner: InnerLoop, *, allows_constraints: bool = False) -> None:
    """For a method that assumes that the inner loop drives the whole inner gradient to zero."""
    optimizer = inner_optimizer(point.losses, inner, point.x)
    if _projects(point, inner):
        if not allows_constraints:
            raise ValueError(
                f"The inner optimizer projects, and {method}'s formula is wrong where a constraint is active. "
                "Use itd, pzobo or f2sa, or parametrise y without the constraint."
            )
        if _leaves_used(lambda x: _trial_updates(inner_optimizer(point.losses, inner, x), point.y, point.y), point.x):
            raise ValueError(
                f"The inner optimizer projects and depends on x, and {method} is right only for a fixed set. "
                "Use itd or pzobo."
            )
    moved = Traced(lambda gradient: _trial_updates(optimizer, gradient, point.y), point.y).dependencies()
    if frozen := [index for index, sources in enumerate(moved) if index not in sources]:
        raise ValueError(
            f"The inner optimizer freezes {_names('y', point.y, frozen)}, and {method} would treat that as solved for. "
            "Leave frozen parts out of y and read them from x, or use itd."
        )


def can_unroll(point: Point, inner: InnerLoop) -> None:
    optimizer = inner_optimizer(point.losses, inner, point.x)
    if contains(optimizer.init(point.y), (*LINE_SEARCHES, optax.ScaleByLBFGSState)):
        raise ValueError(
            "The inner optimizer is L-BFGS or has a line search, which itd cannot differentiate. "
            "Use aid with it, or give itd an optimizer such as optax.sgd."
        )
    step = Traced(lambda gradient: _trial_updates(optimizer, gradient, point.y), point.y)
    if any(op.name in ("sqrt", "rsqrt") for op in step.operations()) and _has_root_of_zero(point, inner):
        warnings.warn(
            "The inner optimizer takes the square root of a squared gradient, whose derivative is NaN wherever a "
            "gradient entry is zero. Set eps_root, as in optax.adam(rate, eps_root=1e-12).",
            RuntimeWarning,
            stacklevel=2,
        )


def resolves_differences(method: str, point: Point, *, in_outer: bool = False) -> None:
    """x and y have been widened; the losses must not round them again."""
    losses, inner_batch, outer_batch = point.losses, point.batch(0), point.batch(1)
    functions: dict[str, Callable[[Tree], Any]] = {"inner_init": lambda xy: losses.start(xy[0])}
    if losses.problem.inner_loss is not None:
        functions["inner_loss"] = lambda xy: losses.inner(xy[0], xy[1], inner_batch)
    if in_outer:
        functions["outer_loss"] = lambda xy: losses.outer(xy[0], xy[1], outer_batch)[0]
    for name, function in functions.items():
        try:
            traced = Traced(function, (point.x, point.y))
        except TypeError as error:
            error.add_note(f"{method} takes finite differences, so it calls {name} with x and y in float32 or wider.")
            raise
        if traced.narrows():
            raise ValueError(
                f"{name} rounds x or y to less than float32, which cannot resolve {method}'s finite difference. "
                "Let it compute in the dtype of its arguments, or use itd or aid with the exact Hessian."
            )


def resolves_step(name: str, value: Any, step: Any, tree: Tree, remedy: Callable[[float], str]) -> None:
    least = RESOLUTION * trees.epsilon(tree)
    if not is_traced(step) and step < least:
        raise ValueError(
            f"{name} is {value}, and this dtype cannot resolve so small a difference. "
            f"{remedy(least)}, or use float64 for x and y."
        )


def _trial_updates(optimizer: optax.GradientTransformation, gradient: Tree, y: Tree) -> Tree:
    def objective(y: Tree) -> jax.Array:
        return trees.dot(y, y)

    extras = {"value": objective(y), "grad": gradient, "value_fn": objective}
    return optax.with_extra_args_support(optimizer).update(gradient, optimizer.init(y), y, **extras)[0]


def _projects(point: Point, inner: InnerLoop) -> bool:
    """Whether the optimizer holds `project`, or acts like it: at zero gradient, weight decay is linear in y."""
    optimizer, y = inner_optimizer(point.losses, inner, point.x), point.y
    state = optimizer.init(y)
    if contains(state, (ProjectState,)):
        return True
    if contains(state, LINE_SEARCHES) or not _leaves_used(lambda params: _trial_updates(optimizer, y, params), y):
        return False

    def is_nonlinear(optimizer: optax.GradientTransformation, small: Tree) -> jax.Array:
        def drift(size: float) -> Tree:
            return _trial_updates(optimizer, trees.zeros(small), trees.scale(size, small))

        slope = optax.tree.sub(drift(1), drift(0))
        errors = [optax.tree.sub(drift(size), trees.add_scaled(drift(0), size, slope)) for size in (1e4, -1e4)]
        return trees.largest(errors) > 100

    return _probe(point, inner, is_nonlinear, [1, -1])


def _has_root_of_zero(point: Point, inner: InnerLoop) -> bool:
    """An optimizer does not show its eps_root, so differentiate one step at a gradient with a zero entry."""

    def gives_nan(optimizer: optax.GradientTransformation, small: Tree) -> jax.Array:
        return ~trees.all_finite(jax.grad(lambda g: optax.tree.sum(_trial_updates(optimizer, g, small)))(small))

    return _probe(point, inner, gives_nan, [0, 1])


def _probe(point: Point, inner: InnerLoop, test: Callable[[Any, Tree], jax.Array], entries: list[int]) -> bool:
    """Runs a test of the inner optimizer now, even under jit, on a y whose every leaf holds just these entries."""

    def ones(leaf: Any) -> np.ndarray:
        return np.broadcast_to(np.ones((), leaf.dtype), leaf.shape)

    x = jax.tree.map(ones, point.x) if callable(inner.optimizer) else None
    small = jax.tree.map(lambda _: np.array(entries, np.float32), point.y)
    try:
        traced = Traced(lambda pair: test(inner_optimizer(point.losses, inner, pair[0]), pair[1]), (x, small))
    except (TypeError, ValueError):  # it needs y's own shapes
        return False
    constants = [ones(constant) if is_traced(constant) else constant for constant in traced.constants]
    with jax.core.eval_context():
        return bool(jax.jit(traced)((x, small), constants))


def _leaves_used(function: Callable[[Tree], Tree], x: Tree) -> frozenset[int]:
    return frozenset[int]().union(*Traced(function, x).dependencies())


def _names(root: str, tree: Tree, indices: Iterable[int]) -> str:
    paths = [root + jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]
    names = [paths[index] for index in sorted(indices)]
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
