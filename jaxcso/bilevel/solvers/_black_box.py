"""Calls a host solver from inside a compiled program."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxcso._core import checks
from jaxcso._core.partition import Skeleton, Tree, is_key
from jaxcso.bilevel._losses import Losses
from jaxcso.bilevel._problem import Batch, X, Y


@dataclasses.dataclass(frozen=True, eq=False)
class BlackBox:
    """Solves the inner problem on the host, with code that JAX cannot trace.

    With an ``inner_loss`` that describes the same problem, :func:`aid` gives the exact hypergradient from one solve.
    Without one, :func:`pzobo` and :func:`hozog` probe the solver. They divide its error by the smoothing, so solve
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

    solve: Callable[[X, Y, Batch], Y]
    _: dataclasses.KW_ONLY
    warm_start: bool = False

    def __post_init__(self) -> None:
        checks.function("solve", self.solve, "x", "y0", "batch")


def solve_on_host(solver: BlackBox, losses: Losses, x: X, y0: Y, batch: Batch) -> Y:
    def call(x: X, x_skeleton: Skeleton, y0: Y, y_skeleton: Skeleton, batch: Batch) -> Y:
        solution = solver.solve(x_skeleton.fill(x), y_skeleton.fill(y0), batch)
        try:
            return jax.tree.map(_conform, y0, y_skeleton.select(solution))
        except (TypeError, ValueError) as error:
            raise ValueError(
                "BlackBox's solve must return y with the structure and shapes of y0, "
                f"{jax.tree.map(np.shape, y0)}, but returned a {type(solution).__name__}: {error}. Reshape it."
            ) from None

    arguments = (x, losses.x_skeleton, y0, losses.y_skeleton, batch)
    arguments = jax.tree.map(lambda leaf: jax.random.key_data(leaf) if is_key(leaf) else leaf, arguments)
    dtypes, wide = jax.tree.map(lambda leaf: leaf.dtype, arguments), jax.enable_x64.value

    def on_host(words: Tree) -> Tree:
        with jax.enable_x64(wide):  # the solver gets copies, which it may overwrite
            solution = call(*jax.tree.map(_from_words, jax.tree.map(np.array, words), dtypes))
        return jax.tree.map(_to_words, solution)

    words, shapes = jax.tree.map(_to_words, arguments), jax.eval_shape(functools.partial(jax.tree.map, _to_words), y0)
    solution = jax.pure_callback(on_host, shapes, words, vmap_method="sequential")
    return jax.tree.map(lambda leaf, model: _from_words(leaf, model.dtype), solution, y0)


def _is_wide(dtype: Any) -> bool:
    return dtype.itemsize >= 8 and dtype != np.complex64


def _to_words(array: Any) -> Any:
    """A callback may run on a thread that a local `enable_x64` does not reach, and there 64-bit types are narrowed."""
    return array[..., None].view(np.uint32) if _is_wide(array.dtype) else array


def _from_words(words: Any, dtype: Any) -> Any:
    return words.view(dtype)[..., 0] if _is_wide(dtype) else words


def _conform(model: np.ndarray, leaf: Any) -> np.ndarray:
    if leaf is None or np.shape(leaf) != model.shape:
        raise ValueError(f"{None if leaf is None else np.shape(leaf)} stands where {model.shape} should")
    return np.asarray(leaf, model.dtype, order="C")
