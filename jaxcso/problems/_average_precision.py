"""Average precision: a finite sum over the positive examples, each with a ratio of two inner means."""

from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxcso._backend.batching import map_lanes
from jaxcso._core import checks, trees
from jaxcso._core.partition import Tree
from jaxcso.cso._problem import CSOProblem
from jaxcso.problems._one_batch import over_a_batch


def average_precision(
    score: Callable[[Tree, Tree], Any],
    positives: Tree,
    negatives: Tree,
    *,
    surrogate: Callable[[jax.Array], jax.Array] = jax.nn.sigmoid,
    counts: tuple[int, int] | None = None,
) -> CSOProblem:
    r"""Minus a smooth average precision, for ranking with a rare positive class.

    .. math::

        F = -\frac{1}{|\mathcal{P}|} \sum_{i \in \mathcal{P}} \frac{P_i}{P_i + N_i}, \qquad
        P_i = 1 + \sum_{j \in \mathcal{P},\, j \ne i} \sigma(s_j - s_i), \qquad
        N_i = \sum_{j \in \mathcal{N}} \sigma(s_j - s_i)

    :math:`s_i` is the score of example :math:`i`, so :math:`P_i` and :math:`N_i` count the positives and the negatives
    that score at least as high.

    xi is a positive example, not its index, so ``positives`` is also the ``outer_points`` of :func:`jaxcso.sox` and
    :func:`jaxcso.msvr`. eta is a pair of a positive and a negative example, so that a rare class is in every batch.

    Args:
        score: ``score(params, example) -> scalar``, for one example.
        positives: :math:`\mathcal{P}`, the positive examples, stacked on a leading axis.
        negatives: :math:`\mathcal{N}`, the negative examples, stacked in the same way.
        surrogate: :math:`\sigma`, a smooth, non-negative stand-in for the step function. With the step itself, F is
            minus the average precision.
        counts: For a loader: the numbers of positives and of negatives in the whole data set, of which these are one
            batch. Each example is then scored once a step, xi is a positive's position in the batch, and one inner draw
            is the whole batch. Pass :func:`jaxcso.sox` the positives' numbers as ``rows``.

    Example:
        >>> positives = 1 + jax.random.normal(jax.random.key(0), (20, 3))
        >>> negatives = jax.random.normal(jax.random.key(1), (500, 3))
        >>> problem = jaxcso.problems.average_precision(jnp.dot, positives, negatives)
        >>> estimator = jaxcso.sox(problem, positives, inner_samples=8, outer_samples=5, rate=0.1)

    References:
        Qi, Luo, Xu, Ji and Yang, `Stochastic Optimization of Areas Under Precision-Recall Curves with Provable
        Convergence <https://arxiv.org/abs/2104.08736>`__, NeurIPS 2021.
    """
    checks.function("score", score, "params", "example")
    checks.function("surrogate", surrogate, "difference")
    positives, positive_count = checks.stacked("positives", positives)
    negatives, negative_count = checks.stacked("negatives", negatives)
    shapes, negative_shapes = (jax.tree.map(lambda leaf: leaf.shape[1:], tree) for tree in (positives, negatives))
    if shapes != negative_shapes:
        raise ValueError(
            f"An example has shape {shapes} in positives, but {negative_shapes} in negatives. Give both one layout."
        )

    if counts is not None:
        sizes = positive_count, negative_count
        return _on_one_batch(score, positives, negatives, surrogate, _checked_counts(counts, sizes), sizes)

    def sample_positive(key: chex.PRNGKey) -> Tree:
        return trees.row(positives, jax.random.randint(key, (), 0, positive_count))

    def sample_pair(key: chex.PRNGKey, anchor: Tree) -> tuple[Tree, Tree]:
        positive, negative = jax.random.randint(key, (2,), 0, jnp.array([positive_count, negative_count]))
        return trees.row(positives, positive), trees.row(negatives, negative)

    def outranks(params: Tree, anchor: Tree, pair: tuple[Tree, Tree]) -> jax.Array:
        if (given := jax.tree.map(jnp.shape, anchor)) != shapes:
            raise ValueError(
                f"An outer point has shape {given}, but an example has shape {shapes}. "
                "Pass positives itself as outer_points, not indices."
            )
        own, *others = (checks.scalar("score", score(params, example)) for example in (anchor, *pair))
        return jnp.stack([surrogate(other - own) for other in others])

    def lost_precision(params: Tree, anchor: Tree, shares: jax.Array) -> jax.Array:
        own = surrogate(jnp.zeros((), shares.dtype))
        return _lost_precision(positive_count * shares[0] + 1 - own, negative_count * shares[1])

    return CSOProblem(sample_positive, sample_pair, outranks, lost_precision)


def _on_one_batch(
    score: Callable[[Tree, Tree], Any],
    positives: Tree,
    negatives: Tree,
    surrogate: Callable[[jax.Array], jax.Array],
    counts: tuple[int, int],
    sizes: tuple[int, int],
) -> CSOProblem:
    def counts_above(params: Tree) -> jax.Array:
        """P_i and N_i, without bias. A positive is always in its own batch, so the others stand for the rest."""
        examples = jax.tree.map(lambda *parts: jnp.concatenate(parts), positives, negatives)
        scores = map_lanes(lambda example: checks.scalar("score", score(params, example)), examples, params)
        above = trees.widen(jax.vmap(jax.vmap(surrogate))(scores - scores[: sizes[0], None]))
        others = above[:, : sizes[0]].sum(1, where=~np.eye(sizes[0], dtype=bool)) / max(sizes[0] - 1, 1)
        return jnp.stack([1 + (counts[0] - 1) * others, counts[1] * above[:, sizes[0] :].mean(1)], 1)

    return over_a_batch(counts_above, sizes[0], lambda above: _lost_precision(*above))


def _checked_counts(counts: Any, sizes: tuple[int, int]) -> tuple[int, int]:
    if not isinstance(counts, tuple | list) or len(counts) != 2:
        raise TypeError(f"counts is {checks.describe(counts)}. Pass (all the positives, all the negatives), as ints.")
    if sizes[0] == 1 and counts[0] != 1:
        raise ValueError("positives has one example, so the batch cannot show how the others rank. Pass two or more.")
    return checks.count("counts[0]", counts[0]), checks.count("counts[1]", counts[1])


def _lost_precision(positives_above: jax.Array, negatives_above: jax.Array) -> jax.Array:
    # The true counts are at least 1 and 0. A small batch, or MSVR's correction, can give less, and then 0/0.
    positives_above = jnp.where(positives_above < 0.5, 0.5, positives_above)
    negatives_above = jnp.where(negatives_above < 0, 0, negatives_above)
    return -positives_above / (positives_above + negatives_above)
