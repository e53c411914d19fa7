"""Second-order products of the inner loss: Hv with its Hessian in y, and Jv = grad_x <g_y, v>.

For a root they are F_y' v and F_x' v.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax
from optax.tree import sub

from jaxcso._backend import batching
from jaxcso._backend.batching import LazyStack
from jaxcso._core import checks, trees
from jaxcso._core.features import Features
from jaxcso._core.partition import Tree
from jaxcso._core.trees import add_scaled, scale
from jaxcso.bilevel._inner_problem import RESOLUTION, InnerProblem
from jaxcso.bilevel._problem import Batch, BilevelProblem, X, Y, is_constrained

Products: TypeAlias = Callable[[Y], tuple[X, Y]]  # v -> (Jv, Hv), in float32 or wider


@dataclasses.dataclass(frozen=True)
class InnerDerivatives:
    """The inner loss at one (x, y, batch), with the features computed once. XLA drops a product that is not used."""

    grad_y: Y
    products: Products
    products_with_other_step: Products  # they differ only if a finite difference is poor
    cross_term_error: Callable[[Y], jax.Array | None]  # of a finite difference, as a share of the products


def uses_differences(hessian: str, problem: BilevelProblem) -> bool:
    checks.choice("hessian", hessian, ("exact", "finite_difference"))
    if hessian != "exact" and (problem.inner_root is not None or is_constrained(problem)):
        raise ValueError(
            'hessian is "finite_difference", which needs an inner_loss without constraints, since a difference gives '
            "no product with a transposed Jacobian. Leave it out, or use pzobo, which takes no derivative."
        )
    return hessian == "finite_difference"


def exact_derivatives(inner: InnerProblem, y: Y, batch: Batch) -> InnerDerivatives:
    features, loss = _on_features(inner, batch)
    try:
        grad_y, pullback = jax.vjp(jax.grad(loss, 1), features.floats, y)
        jax.eval_shape(pullback, grad_y)
    except ValueError:  # a backward rule with a while loop, as an adaptive solver has, allows only forward mode
        if inner.losses.problem.inner_root is not None:
            raise
        grad_y, pullback = _in_forward_mode(functools.partial(jax.grad(loss, (0, 1)), features.floats), y)

    def products(v: Y) -> tuple[X, Y]:
        in_features, in_y = pullback(trees.cast_like(v, y))
        return trees.widen((features.pull_back(in_features), in_y))

    return InnerDerivatives(trees.widen(grad_y), products, products, lambda v: None)


def _in_forward_mode(gradients: Callable[[Y], tuple[Tree, Y]], y: Y) -> tuple[Y, Callable[[Y], tuple[Tree, Y]]]:
    """H is symmetric, so the change of both gradients along v is the same pair of products."""
    try:
        jax.eval_shape(jax.jacfwd(lambda t: gradients(scale(t, y))), 1.0)  # a plain jvp fails only when compiled
    except TypeError as error:
        raise TypeError(
            "JAX can take no second derivative of inner_loss, in either mode. Give a diffrax solver "
            'scan_kind="bounded", as in diffrax.Tsit5(scan_kind="bounded"), or pass hessian="finite_difference".'
        ) from error
    return gradients(y)[1], lambda v: jax.jvp(gradients, (y,), (v,))[1]


def differenced_derivatives(
    inner: InnerProblem, y: Y, batch: Batch, radius: float | None = None, share: Any = 1.0
) -> InnerDerivatives:
    """Central differences of g_x and g_y along v, with y moved by `radius`, or by a share of what suits the dtype."""
    features, loss = _on_features(inner, batch)
    epsilon = trees.epsilon(y)

    def gradients_around(v: Y, share: float) -> tuple[Tree, Tree, jax.Array]:
        """(g_features, g_y) ahead and behind, and the factor that makes their difference a product with v."""
        size = trees.largest(v)
        v = trees.divide(v, trees.nonzero(size))
        length = trees.nonzero(trees.norm(v))
        y_scale = trees.norm(optax.tree.mul(y, v)) / length  # the size of y where v points
        if radius is None:  # the cube root balances rounding against the third derivative
            step = share * epsilon ** (1 / 3) * (1 + y_scale)
        else:
            step = jnp.maximum(radius / length, RESOLUTION * epsilon * y_scale)
        ahead, behind = (jax.grad(loss, (0, 1))(features.floats, add_scaled(y, s, v)) for s in (step, -step))
        return ahead, behind, size / (2 * step)

    def products(v: Y, share: float = share) -> tuple[X, Y]:
        ahead, behind, factor = gradients_around(v, share)
        in_features, in_y = scale(factor, sub(ahead, behind))
        return features.pull_back(in_features), in_y

    def cross_term_error(v: Y) -> jax.Array:
        ahead, behind, _ = gradients_around(v, 1.0)
        change, half_change = sub(ahead, behind), sub(*gradients_around(v, 0.5)[:2])
        bending = trees.norm(add_scaled(change[0], -2, half_change[0]))
        # A large g_x can round both changes to zero, and then they agree.
        rounding = epsilon * trees.norm(ahead[0])
        return jnp.where(trees.largest(v) > 0, jnp.maximum(bending, rounding) / trees.nonzero(trees.norm(change)), 0)

    grad_y = jax.grad(loss, 1)(features.floats, y)
    return InnerDerivatives(grad_y, products, functools.partial(products, share=0.5), cross_term_error)


def _on_features(inner: InnerProblem, batch: Batch) -> tuple[Features, Callable[[Tree, Y], jax.Array]]:
    """The features, and the inner loss as a function of their floats and y."""
    features = inner.features(batch)
    return features, lambda floats, y: inner.losses.inner_from_features(features.fill(floats), y, batch)


def mean_derivatives(derivatives_on: Callable[[Batch], InnerDerivatives], batches: LazyStack) -> InnerDerivatives:
    """The mean over batches, taken one at a time. Each product goes through all of them again."""
    if batches.count == 1:
        return derivatives_on(batches.take(0))

    def mean(part: Callable[[InnerDerivatives], Tree]) -> Tree:
        return batching.mean(lambda batch: part(derivatives_on(batch)), batches, 1)

    return InnerDerivatives(
        mean(lambda derivatives: derivatives.grad_y),
        lambda v: mean(lambda derivatives: derivatives.products(v)),
        lambda v: mean(lambda derivatives: derivatives.products_with_other_step(v)),
        lambda v: mean(lambda derivatives: derivatives.cross_term_error(v)),
    )
