"""Sizes a job before it runs, on this machine or for another."""

import math
from typing import Any

import jax

from jaxcso._core.hardware import assume_device_memory
from jaxcso._core.partition import Tree, is_array, split_parameters
from jaxcso._core.protocol import Estimator, check_estimator
from jaxcso._tracing.program import compiled_bytes


def memory_needed(estimator: Estimator, x: Tree) -> int:
    """The bytes that one compiled ``estimate`` needs: x, the state, closed-over data, the results and all temporaries.

    It compiles, but allocates nothing and refuses nothing for its size, so it can size a job for a larger machine. The
    figure is this backend's, and another's will differ somewhat. The outer optimizer's state comes on top.

    Args:
        estimator: Any estimator.
        x: The outer variable. ``jax.ShapeDtypeStruct`` can stand for its arrays, as from ``jax.eval_shape``.

    Example:
        A thousand stored steps of a hundred million parameters need hundreds of gigabytes.

        >>> loss = lambda x, y, batch: jnp.cosh(y - 1).sum()
        >>> problem, x = jaxcso.BilevelProblem(loss, loss, lambda x: x), jax.ShapeDtypeStruct((10**8,), jnp.float32)
        >>> inner = jaxcso.InnerLoop(optax.sgd(0.1), 1000)
        >>> [jaxcso.memory_needed(jaxcso.itd(problem, inner, max_states=k), x) > 24e9 for k in (None, 10)]
        [True, False]
    """
    check_estimator("estimator", estimator)
    leaves, structure = jax.tree.flatten(x)
    arrays = [leaf if is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct) else None for leaf in leaves]

    def whole(arrays: list[Any]) -> Tree:
        return jax.tree.unflatten(structure, [b if a is None else a for a, b in zip(arrays, leaves, strict=True)])

    def estimate(arguments: tuple[jax.Array, list[Any], Any]) -> Tree:
        key, arrays, state = arguments
        gradient, state, info = estimator.estimate(key, whole(arrays), state)
        return split_parameters(whole(arrays), "x")[1].select(gradient), state, info

    with assume_device_memory(math.inf):
        state = jax.eval_shape(lambda arrays: estimator.init(whole(arrays)), arrays)
        return compiled_bytes(estimate, (jax.eval_shape(jax.random.key, 0), arrays, state))
