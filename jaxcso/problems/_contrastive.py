"""The global contrastive loss, in which each pair is compared with all the others of the data set."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcso._backend.batching import map_lanes
from jaxcso._core import checks, trees
from jaxcso._core.partition import Tree
from jaxcso.cso._problem import CSOProblem
from jaxcso.problems._one_batch import over_a_batch

Embed = Callable[[Tree, Tree], Any]


def contrastive(embed: Embed | tuple[Embed, Embed], first: Tree, second: Tree, *, temperature: Any = 0.1) -> CSOProblem:
    r"""The InfoNCE loss of one batch of pairs. With :func:`jaxcso.sox`, that of the whole data set: SogCLR.

    Let :math:`s_{ij}` be the cosine between the embeddings of ``first[i]`` and ``second[j]``:

    .. math::

        F = \frac{\tau}{2n} \sum_{i=1}^n \left[
        \log \operatorname*{mean}_{j \ne i} e^{(s_{ij} - s_{ii})/\tau} +
        \log \operatorname*{mean}_{j \ne i} e^{(s_{ji} - s_{ii})/\tau} \right]

    A small batch's mean inside the logarithm gives a biased gradient. So build the problem from each batch of a
    loader, and pass :func:`jaxcso.sox` its ``rows``: a table then tracks each pair's two means over the whole data set.
    Every example is embedded once a step. xi is a pair's position in the batch, and one inner draw is the whole batch.

    Args:
        embed: ``embed(params, example) -> vector``, for one example. Or a pair of such functions, for ``first`` and for
            ``second``, as for images and their captions.
        first: One side of the :math:`n` pairs, stacked on a leading axis.
        second: The other side, such as another augmentation of the same examples.
        temperature: :math:`\tau`.

    Example:
        >>> views = jax.random.normal(jax.random.key(0), (2, 100, 3))
        >>> loader = [{"row": rows, "views": views[:, rows]} for rows in jnp.arange(100).reshape(10, 10)]
        >>> def make_estimator(batch):
        ...     problem = jaxcso.problems.contrastive(jnp.dot, *batch["views"])
        ...     return jaxcso.sox(problem, rows=batch["row"], table_size=100, rate=0.9)
        >>> result = jaxcso.run(make_estimator, optax.adam(0.01), jnp.eye(3), key=jax.random.key(0), data=loader)
        >>> result.estimator_state.table.shape
        (100, 2)

    References:
        Yuan, Wu, Qiu, Du, Zhang, Zhou and Yang, Provable Stochastic Optimization for Global Contrastive Learning: Small
        Batch Does Not Harm Performance, ICML 2022.
    """
    towers = tuple(embed) if isinstance(embed, tuple | list) and len(embed) == 2 else (embed, embed)
    for tower in towers:
        checks.function("embed", tower, "params", "example")
    (first, count), (second, other) = checks.stacked("first", first), checks.stacked("second", second)
    if count != other or count < 2:
        raise ValueError(f"first has {count} examples and second has {other}. Pass two or more pairs, in one order.")
    tau = checks.positive("temperature", temperature)

    def log_means(params: Tree) -> jax.Array:
        left, right = (_directions(tower, params, side) for tower, side in zip(towers, (first, second), strict=True))
        if left.shape != right.shape:
            raise ValueError(f"embed gives {left.shape[1]} and {right.shape[1]} entries. Give both sides one width.")
        logits, own = jnp.where(np.eye(count, dtype=bool), -jnp.inf, left @ right.T / tau), (left * right).sum(1) / tau
        return jnp.stack([jax.nn.logsumexp(logits, axis) - own for axis in (1, 0)], 1) - math.log(count - 1)

    return over_a_batch(log_means, count, lambda logs: tau * logs.mean(), "logmeanexp")


def _directions(embed: Any, params: Tree, examples: Tree) -> jax.Array:
    vectors = trees.widen(map_lanes(lambda example: embed(params, example), examples, params))
    if getattr(vectors, "ndim", None) != 2:
        raise ValueError("embed must return one vector for one example. Flatten it, or pool over its other axes.")
    return vectors * jax.lax.rsqrt(trees.nonzero((vectors**2).sum(1, keepdims=True)))
