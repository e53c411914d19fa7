"""A costly function of x that many terms share: it is computed once, and so is its pullback."""

import dataclasses
import functools
import numbers
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxcso._core import trees
from jaxcso._core.partition import Skeleton, Tree, is_array, split


@dataclasses.dataclass(frozen=True)
class Features:
    floats: Tree  # to differentiate in
    pull_back: Callable[[Tree], Tree]  # from a gradient in those to one in x
    fill: Callable[[Tree], Tree]  # floats -> what the user's functions receive

    @classmethod
    def of(cls, features: Callable[[Tree], Tree], x: Tree) -> "Features":
        if _hides_arrays(features, x):
            return cls.unshared(features, x)
        floats, pullback, skeleton = jax.vjp(lambda x: _split_inexact(features(x)), x, has_aux=True)
        fill = functools.partial(_fill_inexact, skeleton)
        return cls(floats, lambda cotangent: trees.widen(pullback(trees.cast_like(cotangent, floats))[0]), fill)

    @classmethod
    def unshared(cls, features: Callable[[Tree], Tree], x: Tree) -> "Features":
        return cls(x, lambda cotangent: cotangent, features)


def _hides_arrays(features: Callable[[Tree], Tree], x: Tree) -> bool:
    """Whether the features hold a closure or another object that JAX cannot look into."""
    opaque: list[bool] = []

    def look(x: Tree) -> None:
        leaves = jax.tree.leaves(features(x), is_leaf=lambda node: isinstance(node, jax.tree_util.Partial))
        opaque.extend(not (is_array(leaf) or isinstance(leaf, numbers.Number | str)) for leaf in leaves)

    jax.eval_shape(look, x)
    return any(opaque)


def _split_inexact(features: Tree) -> tuple[Tree, Skeleton]:
    """`split`, with the complex arrays beside the floats."""
    floats, skeleton = split(features)
    complex_arrays = [array if jnp.iscomplexobj(array) else None for array in skeleton.arrays]
    others = [None if jnp.iscomplexobj(array) else array for array in skeleton.arrays]
    return (floats, complex_arrays), dataclasses.replace(skeleton, arrays=others)


def _fill_inexact(skeleton: Skeleton, inexact: Tree) -> Tree:
    floats, complex_arrays = inexact
    arrays = [other if array is None else array for array, other in zip(complex_arrays, skeleton.arrays, strict=True)]
    return dataclasses.replace(skeleton, arrays=arrays).fill(floats)
