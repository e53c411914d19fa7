"""What a CSO method may ask of its problem."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import chex
import jax

from jaxcso._backend import batching
from jaxcso._backend.batching import LazyStack
from jaxcso._core import checks, trees
from jaxcso._core.features import Features
from jaxcso._core.partition import Tree
from jaxcso._core.protocol import Info
from jaxcso.cso import _pooling
from jaxcso.cso._problem import CSOProblem, at_features, outer_value
from jaxcso.cso._sampling import Batch, InnerDraws

Loss: TypeAlias = tuple[jax.Array, dict[str, Any]]  # a value and its extras
PointLoss: TypeAlias = Callable[["CSOOracle", Tree, Tree, InnerDraws], Loss]


class CSOOracle:
    """A :class:`jaxcso.CSOProblem`, as a method sees it. :func:`cso_estimator` makes one and passes it to ``step``.

    Here ``x`` is the user's tree with ``None`` in place of every leaf that is not a float, so ``optax.tree`` works on
    it. ``etas`` stands for the inner draws of one outer point: ``len(etas)`` counts them, and a slice such as
    ``etas[:4]`` gives some of them. A ``mean`` is whatever the problem's ``outer`` receives, which under
    ``pool="logmeanexp"`` is a logarithm. So combine means with :meth:`merge`, not by arithmetic.

    Under the problem's ``inner_count``, ``len(etas)`` includes the padding, and ``etas.count`` does not. A slice takes
    its share of the real draws, and at least one. So a cut in two gives disjoint parts unless the point has one sample.

    Example:
        The mean of the outer function over the two halves of the inner draws.

        >>> def over_halves(oracle, x, xi, etas):
        ...     half = len(etas) // 2
        ...     first, extras = oracle.outer(x, xi, oracle.inner(x, xi, etas[:half]))
        ...     second, _ = oracle.outer(x, xi, oracle.inner(x, xi, etas[half:]))
        ...     return (first + second) / 2, extras
        >>> def step(oracle, batch, x, state):
        ...     gradient, info = oracle.mean_gradient(over_halves, x, batch)
        ...     return gradient, state, info
        >>> estimator = jaxcso.extend.cso_estimator("halves", nested_problem, step, inner_samples=8, outer_samples=2)
        >>> gradient, _, info = estimator.estimate(jax.random.key(0), jnp.zeros(5), estimator.init(jnp.zeros(5)))
        >>> gradient.shape, int(info.samples)
        ((5,), 18)
    """

    def __init__(self, _problem: CSOProblem, _chunk_size: int | None, _fill: Callable[[Tree], Tree]) -> None:
        self._problem, self._chunk_size, self._fill = _problem, _chunk_size, _fill

    def inner(self, x: Tree, xi: Tree, etas: InnerDraws) -> Tree:
        """The mean of the inner function over these draws, pooled as the problem says."""
        return _pooling.pool(*at_features(self._problem, self._fill(x)), xi, etas, self._chunk_size)

    def outer(self, x: Tree, xi: Tree, mean: Tree) -> Loss:
        """``(value, extras)`` of the outer function, in float32 or wider. Without ``has_aux``, the dict is empty."""
        return trees.widen(outer_value(*at_features(self._problem, self._fill(x)), xi, mean))

    def merge(self, a: Tree, b: Tree, share: chex.Numeric) -> Tree:
        """The mean ``(1 - share) a + share b`` of two means, for a share from 0 to 1, pooled as the problem says."""
        return _pooling.merge(self._problem, a, b, share)

    def mean_gradient(self, loss: PointLoss, x: Tree, batch: Batch) -> tuple[Tree, Info]:
        """The gradient in x of the mean of a loss over the batch's outer points.

        Args:
            loss: ``loss(oracle, x, xi, etas) -> (value, extras)``, for one outer point. If the problem has
                ``features``, they are computed once, and it gets them as x, with an oracle to match.
            x: Where to differentiate. Calls with one batch share their draws.
            batch: The batch that ``step`` received.

        Returns:
            The gradient, in float32 or wider, and an :class:`jaxcso.Info` with the mean value, the mean extras and the
            batch's draws.
        """
        oracle, features = in_features(self, x)

        def point_loss(x: Tree, point: Tree) -> tuple[jax.Array, Loss]:
            result = loss(oracle, x, *batch.read(point))
            checks.instance("The result of loss", result, tuple, "back (value, extras), as oracle.outer does")
            return trees.widen(checks.scalar("loss", result[0])), result

        gradient, (value, extras) = batching.mean_gradient(point_loss, features.floats, batch.points, self._chunk_size)
        return features.pull_back(gradient), Info(value, batch.samples, extras=extras)


# The library's own methods also use what follows. These are not methods of the oracle, whose interface is public.


def in_features(oracle: CSOOracle, x: Tree) -> tuple[CSOOracle, Features]:
    """The features at x, and an oracle that takes their floats as x. Without any, they are x itself."""
    if (compute := oracle._problem.features) is None:
        return oracle, Features.unshared(oracle._fill, x)
    features = Features.of(lambda x: compute(oracle._fill(x)), x)
    problem = dataclasses.replace(oracle._problem, features=None)
    return CSOOracle(problem, oracle._chunk_size, features.fill), features


def mean_value(oracle: CSOOracle, loss: PointLoss, x: Tree, batch: Batch) -> jax.Array:
    """The mean of a loss over the batch's outer points, with derivatives of every order."""
    oracle, features = in_features(oracle, x)
    params = trees.summed_wide(features.floats)
    return batching.mean(lambda point: loss(oracle, params(), *batch.read(point)), batch.points, oracle._chunk_size)[0]


def map_points(oracle: CSOOracle, function: Callable[[Tree, Tree], Tree], x: Tree, points: LazyStack) -> Tree:
    """function(x, point) for each point, stacked."""
    params = trees.summed_wide(x)
    return batching.collect(lambda point: function(params(), point), points, oracle._chunk_size)
