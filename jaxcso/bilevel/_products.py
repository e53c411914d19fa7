"""Second-order products of the inner loss: Hv with its Hessian in y, and Jv = grad_x <g_y, v>."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxcso._core import checks, trees
from jaxcso._core.partition import Tree
from jaxcso.bilevel import _guards
from jaxcso.bilevel._losses import Losses


@dataclasses.dataclass(frozen=True)
class Curvature:
    """The inner loss at one (x, y, batch), with the features computed once. XLA drops a product that is not used."""

    g_y: Tree
    products: Callable[[Tree], tuple[Tree, Tree]]  # v -> (Jv, Hv), in float32 or wider
    second_opinion: Callable[[Tree], tuple[Tree, Tree]]  # the same with another step, to expose a poor difference
    g_y_at: Callable[[Tree], Tree]  # the gradient at another y


def uses_differences(hessian: str) -> bool:
    checks.choice("hessian", hessian, ("exact", "finite_difference"))
    return hessian == "finite_difference"


def curvature(hessian: str, losses: Losses, x: Tree, y: Tree, batch: Tree) -> Curvature:
    return (differenced if uses_differences(hessian) else _exact)(losses, x, y, batch)


def _exact(losses: Losses, x: Tree, y: Tree, batch: Tree) -> Curvature:
    features, to_x, loss = _on_features(losses, x, batch)
    g_y, pullback = jax.vjp(jax.grad(loss, 1), features, y)

    def products(v: Tree) -> tuple[Tree, Tree]:
        in_features, in_y = pullback(trees.cast_like(v, y))
        return trees.widen((to_x(in_features)[0], in_y))

    return Curvature(g_y, products, products, functools.partial(jax.grad(loss, 1), features))


def differenced(losses: Losses, x: Tree, y: Tree, batch: Tree, radius: float | None = None) -> Curvature:
    """Central differences of g_x and g_y along v, with y moved by `radius`, or by what suits the dtype."""
    features, to_x, loss = _on_features(losses, x, batch)
    epsilon = trees.epsilon(y)

    def products(v: Tree, share: float = 1.0) -> tuple[Tree, Tree]:
        size = trees.largest(v)
        v = trees.divide(v, trees.nonzero(size))
        length = trees.nonzero(optax.tree.norm(v))
        y_scale = trees.norm(optax.tree.mul(y, v)) / length  # the size of y where v points
        if radius is None:  # the cube root balances rounding against the third derivative
            step = share * epsilon ** (1 / 3) * (1 + y_scale)
        else:
            step = jnp.maximum(radius / length, _guards.RESOLUTION * epsilon * y_scale)
        ahead, behind = (jax.grad(loss, (0, 1))(features, trees.add_scaled(y, s, v)) for s in (step, -step))
        in_features, in_y = trees.scale(size / (2 * step), optax.tree.sub(ahead, behind))
        return to_x(in_features)[0], in_y

    g_y_at = functools.partial(jax.grad(loss, 1), features)
    return Curvature(g_y_at(y), products, functools.partial(products, share=0.5), g_y_at)


def _on_features(losses: Losses, x: Tree, batch: Tree) -> tuple[Tree, Any, Callable[[Tree, Tree], jax.Array]]:
    """The floats of the features, their pullback to x, and the inner loss as a function of them and y."""
    features, to_x, skeleton = losses.linearised_features(x, batch)
    return features, to_x, lambda features, y: losses.inner_from_features(skeleton.fill(features), y, batch)
