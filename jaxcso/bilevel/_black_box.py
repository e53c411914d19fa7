"""Calls a host solver from inside a compiled program."""

from typing import Any

import jax
import numpy as np

from jaxcso._core.partition import Skeleton, Tree, is_key
from jaxcso.bilevel._losses import Losses
from jaxcso.bilevel._problem import BlackBox


def solve_on_host(losses: Losses, inner: BlackBox, x: Tree, y0: Tree, batch: Tree) -> Tree:
    def call(x: Tree, x_rest: Skeleton, y0: Tree, y_rest: Skeleton, batch: Tree) -> Tree:
        solution = inner.solve(x_rest.fill(x), y_rest.fill(y0), batch)
        try:
            return jax.tree.map(_conform, y0, y_rest.select(solution))
        except (TypeError, ValueError) as error:
            raise ValueError(
                "BlackBox's solve must return y with the structure and shapes of y0, "
                f"{jax.tree.map(np.shape, y0)}, but returned a {type(solution).__name__}: {error}. Reshape it."
            ) from None

    arguments = (x, losses.x_rest, y0, losses.y_rest, batch)
    arguments = jax.tree.map(lambda leaf: jax.random.key_data(leaf) if is_key(leaf) else leaf, arguments)
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), y0)
    # The solver gets copies, which it may overwrite.
    return jax.pure_callback(
        lambda arguments: call(*jax.tree.map(np.array, arguments)), shapes, arguments, vmap_method="sequential"
    )


def _conform(model: np.ndarray, leaf: Any) -> np.ndarray:
    if leaf is None or np.shape(leaf) != model.shape:
        raise ValueError(f"{None if leaf is None else np.shape(leaf)} stands where {model.shape} should")
    return np.asarray(leaf, model.dtype)
