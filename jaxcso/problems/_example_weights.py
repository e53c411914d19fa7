"""Weights on the rows of a training set, and the scores that attribute test losses to them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxcso._backend import batching
from jaxcso._core import checks
from jaxcso._core.doubts import Failed, spoiled_by, throw_if_any
from jaxcso._core.partition import Tree, is_traced
from jaxcso._core.protocol import Estimator, Info
from jaxcso.bilevel._indexed import epochs
from jaxcso.bilevel._problem import BilevelProblem, without_sampler
from jaxcso.bilevel.methods._aid import aid
from jaxcso.bilevel.methods._itd import itd
from jaxcso.bilevel.solvers._interface import InnerSolver
from jaxcso.bilevel.solvers._solver import Solver


def example_weights(
    loss: Callable[[Tree, Tree], Any],
    params: Tree,
    train: Tree,
    test: Tree,
    *,
    batch_size: int | None = None,
    shuffle: bool = True,
    groups: Any = None,
    penalty: Callable[[Tree], Any] | None = None,
) -> "ExampleWeights":
    r"""A :class:`~jaxcso.BilevelProblem` whose x has a weight for each training row, or for each group of rows.

    Let :math:`\ell_i(y)` be the loss of training row :math:`i` of :math:`n` under the parameters :math:`y`. The inner
    loss is

    .. math::

        g(x, y) = \frac{1}{n} \sum_{i=1}^n x_i \ell_i(y) + \text{penalty}(y)

    The outer loss is the mean loss over ``test``. Any estimator can tune the weights, and :func:`jaxcso.solve_inner`
    retrains under any.

    Two methods of the result give **scores**: the derivative of each test row's loss :math:`L_t` in each weight, at
    weights of 1, as an array (test rows, weights). Dropping a training row changes a test loss by about minus its
    score. At a minimiser of :math:`g`, where its Hessian is :math:`H`, the score is the influence function:

    .. math::

        \frac{d L_t}{d x_i} = -\frac{1}{n} \nabla L_t^\top H^{-1} \nabla \ell_i

    ``unrolled_scores(inner, key, *, max_states=None, chunk_size=None)``
        Through the whole training run, by :func:`jaxcso.itd`. The run is that of ``solve_inner`` with the same key.
    ``influence_scores(trained, *, damping=0.0, accuracy=None, inexact=False, chunk_size=None, ...)``
        The influence function at trained parameters, by :func:`jaxcso.aid`, with the Hessian of all the rows. It fails
        unless ``trained`` is within about 1% of a minimum. For a network that is not, pass ``damping`` and
        ``inexact=True``: the formula is then taken at ``trained`` as it is, by CG to a ``tolerance`` of 1e-3 in at most
        200 ``steps``, and fails only if CG does.

    A failure raises :class:`~jaxcso.Failed`. Under ``jit``, the scores of the test rows that failed are NaN.

    The test rows share the run and its stored states, or the forward passes of each Hessian product. Each needs a few
    copies of the parameters; ``chunk_size`` takes that many at a time, and repeats the shared work for each chunk.

    Args:
        loss: ``loss(params, row) -> scalar``, for one row.
        params: Where training starts.
        train: A pytree of arrays that share their leading axis.
        test: The rows whose losses are to be explained or lowered, in the same form.
        batch_size: The rows of an inner batch, or ``None`` for all. A pass holds each row once. If this does not divide
            the rows, the pass is padded with rows of weight zero, and a batch's sum is divided by the mean batch size.
        shuffle: Whether each pass is in a new order, which the key decides, or in the stored one.
        groups: Each training row's group, as integers from 0. There is then one weight for each group.
        penalty: ``penalty(params) -> scalar``, such as a ridge. It has no weight.

    Example:
        The mean of three numbers is 3, and is pulled away from the test point 1 by the last of them.

        >>> train, test = jnp.array([0.0, 3.0, 6.0]), jnp.array([1.0])
        >>> problem = jaxcso.problems.example_weights(lambda mean, row: (mean - row) ** 2 / 2, 0.0, train, test)
        >>> problem.influence_scores(3.0).round(3).tolist()
        [[-2.0, 0.0, 2.0]]

    References:
        Koh and Liang, `Understanding Black-box Predictions via Influence Functions
        <https://proceedings.mlr.press/v70/koh17a.html>`__, ICML 2017.
    """
    checks.function("loss", loss, "params", "row")
    checks.function("penalty", penalty, "params", optional=True)
    (train, rows), (test, _) = checks.stacked("train", train), checks.stacked("test", test)
    weight_of_row, weights = _assign_weights(groups, rows)
    batch_size = rows if batch_size is None else checks.count("batch_size", batch_size)
    if batch_size > rows:
        raise ValueError(f"batch_size is {batch_size}, but train has {rows} rows. Pass {rows} or fewer.")
    batches = -(-rows // batch_size)

    def row_loss(params: Tree, row: Tree) -> jax.Array:
        return checks.scalar("loss", loss(params, row))

    def row_losses(params: Tree, data: Tree) -> jax.Array:
        return jax.vmap(lambda row: batching.call_in_lane(lambda: row_loss(params, row), params))(data)

    def inner_loss(x: jax.Array, params: Tree, places: jax.Array | None) -> jax.Array:
        if (found := getattr(x, "shape", type(x).__name__)) != (weights,):
            each = "row of train" if groups is None else "group"
            raise ValueError(f"x must have one weight for each {each}, but got {found}. Pass jnp.ones({weights}).")
        if places is None:
            total = (x[weight_of_row] * row_losses(params, train)).sum()
        else:
            taken = jnp.minimum(places, rows - 1)
            losses = row_losses(params, jax.tree.map(lambda column: column[taken], train))
            total = (jnp.where(places < rows, x[weight_of_row[taken]], 0) * losses).sum()
        return total * (batches / rows) + (0 if penalty is None else checks.scalar("penalty", penalty(params)))

    # `epochs` would fill a last batch from the next pass, and the rows that came twice would get twice their score.
    padded = epochs(jnp.arange(batches * batch_size), batch_size, shuffle=shuffle)
    return ExampleWeights(
        inner_loss,
        lambda x, params, batch: row_losses(params, test).mean(),
        lambda x: params,
        sample_inner=None if batches == 1 else padded,
        _row_loss=row_loss,
        _test=test,
        _weights=weights,
    )


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ExampleWeights(BilevelProblem):
    """What `example_weights` returns. Its docstring describes the methods."""

    _row_loss: Callable[[Tree, Tree], jax.Array]
    _test: Tree
    _weights: int

    def unrolled_scores(
        self, inner: InnerSolver, key: chex.PRNGKey, *, max_states: int | None = None, chunk_size: int | None = None
    ) -> jax.Array:
        """Scores through the whole training run. See :func:`example_weights`."""
        scores, _ = self._for_each_test_row(functools.partial(itd, inner=inner, max_states=max_states), key, chunk_size)
        if not is_traced(scores) and not jnp.isfinite(scores).all():
            message = "Some scores are not finite, so training or its derivative diverged. Lower the inner rate."
            raise Failed(message, scores, ("not_finite",))
        return scores

    def influence_scores(
        self,
        trained: Tree,
        *,
        damping: float = 0.0,
        accuracy: float | None = None,
        inexact: bool = False,
        steps: int | None = None,
        tolerance: float | None = None,
        chunk_size: int | None = None,
    ) -> jax.Array:
        """The influence function at trained parameters. See :func:`example_weights`."""
        if inexact:
            steps, tolerance = 200 if steps is None else steps, 1e-3 if tolerance is None else tolerance
        options: dict[str, Any] = {"steps": steps, "tolerance": tolerance, "accuracy": accuracy, "inexact": inexact}

        def method(problem: BilevelProblem) -> Estimator:
            at_trained = dataclasses.replace(problem, inner_init=lambda x: trained)
            on_all_rows = without_sampler(at_trained, lambda _: None)
            return aid(on_all_rows, Solver(lambda x, y0, batch: y0), damping=damping, **options)

        scores, info = self._for_each_test_row(method, jax.random.key(0), chunk_size)
        doubts = info.doubts
        if inexact:
            indefinite, is_finite = info.extras["negative_curvature"] > 0, jnp.isfinite(scores).all(1)
            capped = (info.linear_capped > 0) & ~indefinite & is_finite
            doubts = {"not_finite": ~is_finite, "negative_curvature": indefinite, "linear_capped": capped}
            scores = jax.vmap(spoiled_by)(doubts, scores)
        throw_if_any(doubts, "influence_scores failed for some test rows, whose scores in .result are NaN", scores)
        return scores

    def _for_each_test_row(
        self, method: Callable[[BilevelProblem], Estimator], key: chex.PRNGKey, chunk_size: int | None
    ) -> tuple[jax.Array, Info]:
        """Under `vmap`, whatever does not depend on the test row is computed once."""
        rows, ones = len(jax.tree.leaves(self._test)[0]), jnp.ones(self._weights)
        chunk_size = min(rows, checks.optional_count("chunk_size", chunk_size) or rows)
        state = method(self).init(ones)

        def estimate(row: Tree) -> tuple[jax.Array, Info]:
            problem = dataclasses.replace(self, outer_loss=lambda x, params, batch: self._row_loss(params, row))
            gradient, _, info = method(problem).estimate(key, ones, state)
            return gradient, info

        return jax.lax.map(estimate, self._test, batch_size=chunk_size)


def _assign_weights(groups: Any, rows: int) -> tuple[jax.Array, int]:
    """The index of each row's weight, and the number of weights."""
    if groups is None:
        return jnp.arange(rows), rows
    if is_traced(groups):
        raise TypeError("groups fixes the number of weights, but got a traced value. Pass a NumPy array.")
    groups = np.asarray(groups)
    if groups.shape != (rows,) or not np.issubdtype(groups.dtype, np.integer) or groups.min() < 0:
        raise ValueError(
            f"groups must give each of the {rows} rows of train an integer from 0, but got {checks.describe(groups)}. "
            "Number them with np.unique(groups, return_inverse=True)[1]."
        )
    return jnp.asarray(groups), int(groups.max()) + 1
