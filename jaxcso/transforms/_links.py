"""Estimators inside optax chains and larger differentiable programs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import optax
from jax.custom_derivatives import SymbolicZero

from jaxcso._core import checks, trees
from jaxcso._core.optimizers import ProjectState
from jaxcso._core.partition import Skeleton, Tree, is_float, is_traced, split, split_parameters
from jaxcso._core.protocol import Estimate, Estimator, Info, check_estimator
from jaxcso._tracing.cpu_rewrites import call_sped_up
from jaxcso._tracing.traced import Traced


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TransformState:
    """The state of :func:`as_transform`."""

    step: jax.Array
    estimator_state: Any
    info: Info


def as_transform(estimator: Estimator, key: jax.Array) -> optax.GradientTransformationExtraArgs:
    """An optax transformation that adds the estimate to the incoming updates; ``None`` counts as zero.

    Step t uses ``jax.random.fold_in(key, t)``, as :func:`run` does. The state has ``step``, ``estimator_state`` and
    the latest ``info`` (zeros before the first step). Inside ``jit`` or ``scan`` on a CPU, the estimate gets the faster
    forms of :func:`rewrites`. Derivatives through it are unspecified, and conjugate gradients has no reverse mode.

    Put ``optax.MultiSteps``, ``apply_if_finite`` and ``partition`` *after* this link. Wrapped around it, they act
    before the estimate exists: the first keeps only the last micro-batch, the second lets NaN through, and the third
    fails.

    Args:
        estimator: Any estimator.
        key: The key of the whole run.

    Example:
        >>> estimator = jaxcso.bsgd(nested_problem, inner_samples=20)
        >>> tx = optax.chain(jaxcso.as_transform(estimator, jax.random.key(0)), optax.adam(1e-2))
        >>> params = jnp.zeros(5)
        >>> updates, state = jax.jit(tx.update)(None, tx.init(params), params)
        >>> params = optax.apply_updates(params, updates)
        >>> float(state[0].info.samples)
        21.0
    """
    check_estimator("estimator", estimator)
    key = checks.key(key)

    def init(params: Tree) -> Any:
        state = estimator.init(params)
        info = jax.eval_shape(lambda: estimator.estimate(key, params, state)[2])
        return TransformState(jnp.zeros((), jnp.int32), state, trees.zeros(info))

    def update(updates: Tree, state: Any, params: Tree = None, **_: Any) -> tuple[Tree, Any]:
        _require_params("as_transform", params)

        def estimate() -> Estimate:
            return estimator.estimate(jax.random.fold_in(key, state.step), params, state.estimator_state)

        gradient, estimator_state, info = call_sped_up(estimate) if is_traced(state.step) else estimate()
        if updates is not None:
            skeleton = split(params)[1]
            gradient = skeleton.as_gradient(trees.add_scaled(skeleton.select(gradient), 1, skeleton.select(updates)))
        return gradient, TransformState(state.step + 1, estimator_state, trees.cast_like(info, state.info))

    return optax.GradientTransformationExtraArgs(init, update)


def project(projection: Callable[[Tree], Tree]) -> optax.GradientTransformation:
    """An optax transformation, last in a chain, that makes each step end inside a set.

    Args:
        projection: ``projection(params) -> params``, such as any function of ``optax.projections``. It sees the
            floating-point leaves only.

    Example:
        >>> tx = optax.chain(optax.sgd(1.0), jaxcso.project(optax.projections.projection_non_negative))
        >>> params = jnp.array([1.0, 1.0])
        >>> updates, _ = tx.update(jnp.array([0.5, 3.0]), tx.init(params), params)
        >>> optax.apply_updates(params, updates).tolist()
        [0.5, 0.0]
    """
    checks.function("projection", projection, "params")

    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
        _require_params("project", params)
        x, skeleton = split(params)
        target = projection(optax.apply_updates(x, skeleton.select(updates)))
        return skeleton.as_gradient(jax.tree.map(_step_towards, trees.widen(x), trees.widen(target))), state

    return optax.GradientTransformation(lambda _: ProjectState(), update)


def _step_towards(start: jax.Array, target: jax.Array) -> jax.Array:
    """target - start, shortened where adding it to start would round past the target, and so out of the set."""
    step = target - start
    fixed = jax.lax.stop_gradient(step)
    overshoots = (start + step - target) * jnp.sign(step) > 0
    return step + jnp.where(overshoots, jnp.nextafter(fixed, 0) - fixed, 0)


def as_loss(estimator: Estimator, key: jax.Array, x: Tree, state: Any) -> tuple[jax.Array, tuple[Any, Info]]:
    """The estimated objective as a function whose gradient in x is the estimate.

    This is the way into a larger differentiable program, where x may be the output of other layers. The estimator gives
    no other derivative, so a second one is refused, and so is one in a value that the problem closes over.

    Args:
        estimator: Any estimator.
        key: The key of this step.
        x: The point.
        state: The estimator's state.

    Returns:
        ``(value, (state, info))``, the form that ``has_aux=True`` expects.

    Example:
        >>> estimator = jaxcso.bsgd(nested_problem, inner_samples=20)
        >>> def loss(log_x, state):
        ...     return jaxcso.as_loss(estimator, jax.random.key(0), jnp.exp(log_x), state)
        >>> gradient, (state, info) = jax.grad(loss, has_aux=True)(jnp.zeros(5), estimator.init(jnp.ones(5)))
    """
    check_estimator("estimator", estimator)
    floats, skeleton = split_parameters(x, "x")
    given = jax.lax.stop_gradient((floats, state))
    estimate = Traced(lambda given: _estimate_at(estimator, key, skeleton, *given), given)
    closed_over = [value for value in estimate.constants if is_traced(value) and is_float(value)]
    gradient, state, info = jax.lax.stop_gradient(estimate(given, jax.lax.stop_gradient(estimate.constants)))
    return _first_order(trees.widen(info.value), floats, gradient, closed_over), (state, info)


def _estimate_at(estimator: Estimator, key: jax.Array, skeleton: Skeleton, x: Tree, state: Any) -> Estimate:
    gradient, state, info = estimator.estimate(key, skeleton.fill(x), state)
    return skeleton.select(gradient), state, info


@jax.custom_jvp
def _first_order(value: jax.Array, x: Tree, gradient: Tree, closed_over: list[jax.Array]) -> jax.Array:
    """`value`, with `gradient` as its derivative in x."""
    return value


@functools.partial(_first_order.defjvp, symbolic_zeros=True)
def _first_order_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[jax.Array, jax.Array]:
    value, x, gradient, _ = primals
    if not all(isinstance(tangent, SymbolicZero) for tangent in tangents[3]):
        raise ValueError(
            "A derivative was taken through as_loss in a value that the problem closes over, and the estimator gives "
            "one in x alone. Make that value a part of x, or wrap it in jax.lax.stop_gradient if none is wanted."
        )
    moves = jax.tree.map(lambda move: trees.zeros(move) if isinstance(move, SymbolicZero) else move, tangents[1])
    return _first_order(*primals), trees.dot(_held_fixed(gradient, x), moves).astype(value.dtype)


@jax.custom_jvp
def _held_fixed(gradient: Tree, x: Tree) -> Tree:
    """The gradient. It depends on x only so that a second derivative comes here."""
    return gradient


@_held_fixed.defjvp
def _held_fixed_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> NoReturn:
    raise ValueError(
        "A second derivative was taken through as_loss, whose gradient is an estimate with no derivative of its own. "
        "Take differences of that gradient, or differentiate through jaxcso.argmin or jaxcso.saa."
    )


def _require_params(name: str, params: Tree) -> None:
    if params is None:
        raise ValueError(f"{name} needs params, but got None. Call update(updates, state, params).")
