"""A nested problem whose inner means all come from one batch, in one pass of the model."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxcso._core import checks
from jaxcso._core.partition import Tree
from jaxcso.cso._problem import CSOProblem


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _OneBatch(CSOProblem):
    _points: int

    def _batch_size(self) -> int:
        return self._points


def over_a_batch(
    means: Callable[[Tree], jax.Array], points: int, outer: Callable[[jax.Array], jax.Array], pool: str = "mean"
) -> CSOProblem:
    """`means(x)` has a row for each point. xi is a position in the batch, and there is nothing more to draw."""

    def inner(means: jax.Array, position: Tree, _: None) -> jax.Array:
        if getattr(position, "shape", None) != () or not jnp.issubdtype(position.dtype, jnp.integer):
            raise ValueError(
                f"An outer point is {checks.describe(position)}, and this problem takes positions in its batch. Leave "
                "outer_points out, and pass rows and table_size."
            )
        return means.at[position].get(mode="fill", wrap_negative_indices=False)

    return _OneBatch(
        lambda key: jax.random.randint(key, (), 0, points),
        lambda key, position: None,
        inner,
        lambda means, position, mean: outer(mean),
        pool=pool,
        features=means,
        _points=points,
    )
