"""Weights on the rows of a training set, and the scores that attribute test losses to them."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcso._backend.batching import map_lanes
from jaxcso._core import checks
from jaxcso._core.partition import Tree, is_traced
from jaxcso.bilevel._indexed import Indexed, epochs
from jaxcso.bilevel._problem import BilevelProblem
from jaxcso.problems._scores import ExampleWeights, RowLosses


def example_weights(
    loss: Callable[..., Any],
    params: Tree,
    train: Tree,
    test: Tree,
    *,
    batch_size: int | None = None,
    shuffle: bool = True,
    groups: Any = None,
    penalty: Callable[[Tree], Any] | None = None,
    state: Tree = None,
) -> ExampleWeights:
    r"""A :class:`~jaxcso.BilevelProblem` whose x has a weight for each training row, or for each group of rows.

    Let :math:`\ell_i(y)` be the loss of training row :math:`i` of :math:`n` under the parameters :math:`y`. The inner
    loss is

    .. math::

        g(x, y) = \frac{1}{n} \sum_{i=1}^n x_i \ell_i(y) + \text{penalty}(y)

    The outer loss is the mean loss over ``test``. Any estimator can tune the weights, and :func:`jaxcso.solve_inner`
    retrains under any.

    The result's methods give **scores**: the derivative of each test row's loss :math:`L_t` in each weight, at
    weights of 1, as an array (test rows, weights). Dropping a training row changes a test loss by about minus its
    score. At a minimiser of :math:`g`, where its Hessian is :math:`H`, the score is the influence function:

    .. math::

        \frac{d L_t}{d x_i} = -\frac{1}{n} \nabla L_t^\top H^{-1} \nabla \ell_i

    ``unrolled_scores(inner, key, *, at=1.0, seeds=1, max_states=None, chunk_size=None)``
        Through the whole training run, by :func:`jaxcso.itd`. The run is that of ``solve_inner`` with the same key.
        With more ``seeds`` it is the mean over so many runs, which differ in their order, dropout and random start.
        ``at`` gives other weights to differentiate at. To predict the dropping of a large share, pass 1 - share.
    ``influence_scores(trained, *, damping=0.0, accuracy=None, inexact=False, with_info=False, chunk_size=None, ...)``
        The influence function at trained parameters, by :func:`jaxcso.aid`, with the Hessian of all the rows and the
        model in evaluation mode. It fails unless ``trained`` is within about 1% of a minimum. For a network that is
        not, pass ``damping="auto"`` and ``inexact=True``: the formula is then taken at ``trained`` as it is, by CG to a
        ``tolerance`` of 1e-3 in at most 200 ``steps``, and fails only if CG does. ``with_info`` also returns an
        :class:`~jaxcso.Info` with an entry for each test row, whose ``extras["damping"]`` is the one chosen.
    ``check_scores(scores, inner, key, *, share=0.05, weight=0.0, subsets=20, seeds=1)``
        Retrains on random ``subsets``, in each of which a ``share`` of the weights is moved to ``weight``, and returns
        a :class:`ScoreCheck`: how well the scores predicted the test losses.

    A failure raises :class:`~jaxcso.Failed`. Under ``jit``, the scores of the test rows that failed are NaN.

    The test rows share the run and its stored states, or the forward passes of each Hessian product. Each needs a few
    copies of the parameters; ``chunk_size`` takes that many at a time, and repeats the shared work for each chunk.

    Args:
        loss: ``loss(params, row) -> scalar``, for one row. For dropout, ``loss(params, row, key)``: the key is new for
            each row and step, and is ``None`` in evaluation mode, as for the test rows.
        params: Where training starts, or a function ``params(key)`` that draws a start.
        train: A pytree of arrays that share their leading axis.
        test: The rows whose losses are to be explained or lowered, in the same form.
        batch_size: The rows of an inner batch, or ``None`` for all. A pass holds each row once. If this does not divide
            the rows, the pass is padded with rows of weight zero, and a batch's sum is divided by the mean batch size.
        shuffle: Whether each pass is in a new order, which the key decides, or in the stored one.
        groups: Each training row's group, as integers from 0. There is then one weight for each group.
        penalty: ``penalty(params) -> scalar``, such as a ridge. It has no weight.
        state: Running statistics at the start, as of BatchNorm. The loss then takes a whole batch:
            ``loss(params, rows, state, key) -> (losses, new_state)``, with a loss for each row, and a key of ``None``
            in evaluation mode. A trained model is the pair ``(params, state)``. A row of weight zero still counts in
            its batch's statistics.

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
    row_losses, is_random = _on_rows(loss, state is not None)
    checks.function("penalty", penalty, "params", optional=True)
    (train, rows), (test, _) = checks.stacked("train", train), checks.stacked("test", test)
    weight_of_row, weights = _assign_weights(groups, rows)
    batch_size = rows if batch_size is None else checks.count("batch_size", batch_size)
    if batch_size > rows:
        raise ValueError(f"batch_size is {batch_size}, but train has {rows} rows. Pass {rows} or fewer.")
    batches = -(-rows // batch_size)

    def weighted(x: jax.Array, params: Tree, places: jax.Array | None, state: Tree, key: Any) -> tuple[jax.Array, Tree]:
        if (found := getattr(x, "shape", type(x).__name__)) != (weights,):
            each = "row of train" if groups is None else "group"
            raise ValueError(f"x must have one weight for each {each}, but got {found}. Pass jnp.ones({weights}).")
        if places is None:
            (losses, state), own = row_losses(params, train, state, key), x[weight_of_row]
        else:
            losses, state = row_losses(params, jax.tree.map(lambda column: column[places % rows], train), state, key)
            own = jnp.where(places < rows, x[weight_of_row[places % rows]], 0)
        total = (own * losses).sum() * (batches / rows)
        return total + (0 if penalty is None else checks.scalar("penalty", penalty(params))), state

    # `epochs` would fill a last batch from the next pass, and the rows that came twice would get twice their score.
    padded = None if batches == 1 else epochs(jnp.arange(batches * batch_size), batch_size, shuffle=shuffle)

    def with_key(key: jax.Array, step: jax.Array) -> tuple[jax.Array | None, jax.Array]:
        own = jax.random.fold_in(jax.random.fold_in(key, checks.LARGEST_COUNT), step)  # no pass has this number
        return None if padded is None else padded.sample(key, step), own

    def inner_loss(x: jax.Array, params: Tree, batch: Any, *running: Tree) -> Any:
        places, key = batch if is_random else (batch, None)
        return weighted(x, params, places, running[0], key) if running else weighted(x, params, places, None, key)[0]

    def evaluated_at(trained: Tree) -> tuple[BilevelProblem, Tree]:
        if state is not None and not (isinstance(trained, tuple) and len(trained) == 2):
            raise TypeError(f"trained is {checks.describe(trained)}. Pass (params, state), as solve_inner returns it.")
        start, held = (trained, None) if state is None else trained
        return BilevelProblem(
            lambda x, params, places: weighted(x, params, places, held, None)[0],
            inner_init=lambda x: start,
            sample_inner=padded,
        ), held

    is_drawn = callable(params) and jax.tree.leaves(params) == [params]  # a module is callable too
    return ExampleWeights(
        inner_loss,
        lambda x, params, batch, state=None: row_losses(params, test, state, None)[0].mean(),
        None if is_drawn else lambda x: params,
        sample_inner=Indexed(with_key) if is_random else padded,
        sample_init=(lambda key, x: params(key)) if is_drawn else None,
        inner_state=None if state is None else lambda x: state,
        _row_losses=row_losses,
        _evaluated_at=evaluated_at,
        _test=test,
        _weights=weights,
    )


def _on_rows(loss: Callable[..., Any], has_state: bool) -> tuple[RowLosses, bool]:
    """The loss in its most general form, and whether it takes a key."""

    def on_batch(params: Tree, rows: Tree, state: Tree, key: jax.Array | None) -> tuple[jax.Array, Tree]:
        result, count = loss(params, rows, state, key), len(jax.tree.leaves(rows)[0])
        if not (isinstance(result, tuple) and len(result) == 2):
            raise ValueError(f"loss returned {checks.describe(result)}. With state, return (losses, new_state).")
        if jnp.shape(result[0]) != (count,):
            raise ValueError(
                f"loss gave {checks.describe(result[0])} for {count} rows. Return a loss for each row, and not their "
                "mean."
            )
        return result

    if has_state:
        checks.function("loss", loss, "params", "rows", "state", "key")
        return on_batch, True
    if callable(loss) and checks.accepts(loss, 4) and not checks.accepts(loss, 3):
        raise ValueError("loss takes (params, rows, state, key), and state is None. Pass the statistics as state.")
    takes_key = callable(loss) and checks.accepts(loss, 3) and (not checks.accepts(loss, 2) or _names_a_key(loss))
    checks.function("loss", loss, "params", "row", *["key"] * takes_key)

    def on_each(params: Tree, rows: Tree, state: None, key: jax.Array | None) -> tuple[jax.Array, None]:
        keys = None if key is None else jax.random.split(key, len(jax.tree.leaves(rows)[0]))
        arguments = (rows, keys) if takes_key else (rows,)
        return map_lanes(lambda own: checks.scalar("loss", loss(params, *own)), arguments, params), None

    return on_each, takes_key


def _names_a_key(loss: Callable[..., Any]) -> bool:
    try:
        return list(inspect.signature(loss).parameters)[2:3] == ["key"]
    except ValueError:  # some built-ins have no signature
        return False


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
