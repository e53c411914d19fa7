"""Refuses, before compiling, the problems on which a method would return a wrong gradient in silence."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import jax
import numpy as np
import optax

from jaxcso._backend.batching import LazyStack
from jaxcso._backend.tracing import Traced
from jaxcso._core import trees
from jaxcso._core.optimizers import LINE_SEARCHES, ProjectState, contains
from jaxcso._core.partition import Tree, is_traced
from jaxcso.bilevel._batches import NamedBatches
from jaxcso.bilevel._losses import Losses
from jaxcso.bilevel._oracle import BilevelOracle
from jaxcso.bilevel._problem import Batch, X, Y
from jaxcso.bilevel._products import (
    RESOLUTION,
)
from jaxcso.bilevel.solvers._black_box import BlackBox
from jaxcso.bilevel.solvers._inner_loop import InnerLoop, inner_optimizer


@dataclasses.dataclass(frozen=True)
class Situation:
    """What a method faces in one step."""

    method: str
    oracle: BilevelOracle
    batch: NamedBatches
    x: X
    y: Y  # where the inner solve starts
    inner_batches: LazyStack
    outer_batches: LazyStack

    @property
    def losses(self) -> Losses:
        return self.oracle.losses

    @property
    def inner_batch(self) -> Batch:
        return self.inner_batches.take(0)

    @property
    def outer_batch(self) -> Batch:
        return self.outer_batches.take(0)

    @property
    def loop(self) -> InnerLoop | None:
        return self.oracle.solver if isinstance(self.oracle.solver, InnerLoop) else None


Guard: TypeAlias = Callable[[Situation], None]


def keeps_start(now: Situation) -> None:
    """For a method that is blind to x in `inner_init`."""
    _refuse_lost_route(now, now.method, "inner_init", now.losses.start)


def truncation_keeps_start(now: Situation) -> None:
    _refuse_lost_route(now, f"{now.method} with truncation", "inner_init", now.losses.start)


def warm_start_keeps_start(now: Situation) -> None:
    if now.oracle.warm_y is None:
        return
    if not isinstance(now.oracle.solver, BlackBox):
        _refuse_lost_route(now, f"{now.method} with a warm start", "inner_init", now.losses.start)
    elif used := _leaves_used(now.losses.start, now.x):  # a black box cannot be read
        warnings.warn(
            f"inner_init uses {_names('x', now.x, used)}, and a warm start loses the gradient through the start. If "
            "the solution depends on it, drop the warm start or use itd. If not, wrap it in jax.lax.stop_gradient.",
            RuntimeWarning,
            stacklevel=2,
        )


def keeps_optimizer(now: Situation) -> None:
    """For a method that is blind to x in the inner optimizer."""
    if now.loop is not None and callable(now.loop.optimizer):
        _refuse_lost_route(now, now.method, "the inner optimizer", functools.partial(_updates_at, now))


def is_unconstrained(now: Situation) -> None:
    if now.loop is not None and _projects(now, now.loop):
        raise ValueError(
            f"The inner optimizer projects, and {now.method}'s formula is wrong where a constraint is active. "
            "Use itd, pzobo or f2sa, or parametrise y without the constraint."
        )


def has_a_fixed_set(now: Situation) -> None:
    if now.loop is not None and _projects(now, now.loop) and _leaves_used(functools.partial(_updates_at, now), now.x):
        raise ValueError(
            f"The inner optimizer projects and depends on x, and {now.method} is right only for a fixed set. "
            "Use itd or pzobo."
        )


def solves_for_every_leaf(now: Situation) -> None:
    if now.loop is None:
        return
    optimizer = inner_optimizer(now.loop, now.losses, now.x)
    moved = Traced(lambda gradient: _trial_updates(optimizer, gradient, now.y), now.y).dependencies()
    if frozen := [index for index, sources in enumerate(moved) if index not in sources]:
        raise ValueError(
            f"The inner optimizer freezes {_names('y', now.y, frozen)}, and {now.method} would treat that as solved "
            "for. Leave frozen parts out of y and read them from x, or use itd."
        )


IMPLICIT = (keeps_start, keeps_optimizer, is_unconstrained, solves_for_every_leaf)
STATIONARY_IN_A_FIXED_SET = (keeps_start, keeps_optimizer, has_a_fixed_set, solves_for_every_leaf)


def can_unroll(now: Situation) -> None:
    if now.loop is None:
        return
    optimizer = inner_optimizer(now.loop, now.losses, now.x)
    if contains(optimizer.init(now.y), (*LINE_SEARCHES, optax.ScaleByLBFGSState)):
        raise ValueError(
            f"The inner optimizer is L-BFGS or has a line search, which {now.method} cannot differentiate. "
            f"Use aid with it, or give {now.method} an optimizer such as optax.sgd."
        )
    step = Traced(lambda gradient: _trial_updates(optimizer, gradient, now.y), now.y)
    if any(op.name in ("sqrt", "rsqrt") for op in step.operations()) and _has_root_of_zero(now, now.loop):
        warnings.warn(
            "The inner optimizer takes the square root of a squared gradient, whose derivative is NaN wherever a "
            "gradient entry is zero. Set eps_root, as in optax.adam(rate, eps_root=1e-12).",
            RuntimeWarning,
            stacklevel=2,
        )


def resolves_inner_loss(now: Situation) -> None:
    _refuse_rounding(now, "inner_init", lambda x, y: now.losses.start(x))
    if now.losses.problem.inner_loss is not None:
        _refuse_rounding(now, "inner_loss", functools.partial(now.losses.inner, batch=now.inner_batch))


def resolves_outer_loss(now: Situation) -> None:
    _refuse_rounding(now, "outer_loss", functools.partial(now.oracle.outer_loss, batch=now.outer_batch))


def resolves_step(name: str, value: Any, step: Any, tree: Tree, remedy: Callable[[float], str]) -> None:
    least = RESOLUTION * trees.epsilon(tree)
    if not is_traced(step) and step < least:
        raise ValueError(
            f"{name} is {value}, and this dtype cannot resolve so small a difference. "
            f"{remedy(least)}, or use float64 for x and y."
        )


def _refuse_rounding(now: Situation, name: str, function: Callable[[X, Y], Any]) -> None:
    """x and y have been widened for a finite difference; the problem must not round them again."""
    try:
        traced = Traced(lambda pair: function(*pair), (now.x, now.y))
    except TypeError as error:
        error.add_note(f"{now.method} takes finite differences, so it calls {name} with x and y in float32 or wider.")
        raise
    if traced.narrows():
        raise ValueError(
            f"{name} rounds x or y to less than float32, which cannot resolve {now.method}'s finite difference. "
            "Let it compute in the dtype of its arguments, or use itd or aid with the exact Hessian."
        )


def _refuse_lost_route(now: Situation, method: str, route: str, function: Callable[[X], Tree]) -> None:
    lost, batch = _leaves_used(function, now.x), now.inner_batch
    if lost and (lost := lost - _leaves_used(lambda x: jax.grad(now.losses.inner, 1)(x, now.y, batch), now.x)):
        raise ValueError(
            f"{_names('x', now.x, lost)} reaches the inner problem only through {route}, and {method} loses that "
            "gradient by construction. Use itd (or pzobo) without a warm start or truncation. If no such gradient "
            "is wanted, wrap that use in jax.lax.stop_gradient."
        )


def _updates_at(now: Situation, x: X) -> Y:
    assert now.loop is not None
    return _trial_updates(inner_optimizer(now.loop, now.losses, x), now.y, now.y)


def _trial_updates(optimizer: optax.GradientTransformation, gradient: Tree, y: Tree) -> Tree:
    def objective(y: Tree) -> jax.Array:
        return trees.dot(y, y)

    extras = {"value": objective(y), "grad": gradient, "value_fn": objective}
    return optax.with_extra_args_support(optimizer).update(gradient, optimizer.init(y), y, **extras)[0]


def _projects(now: Situation, inner: InnerLoop) -> bool:
    """Whether the optimizer holds `project`, or acts like it: at zero gradient, weight decay is linear in y."""
    optimizer, y = inner_optimizer(inner, now.losses, now.x), now.y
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

    return _probe(now, inner, is_nonlinear, [1, -1])


def _has_root_of_zero(now: Situation, inner: InnerLoop) -> bool:
    """An optimizer does not show its eps_root, so differentiate one step at a gradient with a zero entry."""

    def gives_nan(optimizer: optax.GradientTransformation, small: Tree) -> jax.Array:
        return ~trees.all_finite(jax.grad(lambda g: optax.tree.sum(_trial_updates(optimizer, g, small)))(small))

    return _probe(now, inner, gives_nan, [0, 1])


def _probe(now: Situation, inner: InnerLoop, test: Callable[[Any, Tree], jax.Array], entries: list[int]) -> bool:
    """Runs a test of the inner optimizer now, even under jit, on a y whose every leaf holds just these entries."""

    def ones(leaf: Any) -> np.ndarray:
        return np.broadcast_to(np.ones((), leaf.dtype), leaf.shape)

    x = jax.tree.map(ones, now.x) if callable(inner.optimizer) else None
    small = jax.tree.map(lambda _: np.array(entries, np.float32), now.y)
    try:
        traced = Traced(lambda pair: test(inner_optimizer(inner, now.losses, pair[0]), pair[1]), (x, small))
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
