"""The scores of `example_weights`, and their check against retraining."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxcso._backend.programs import programs_of
from jaxcso._core import checks
from jaxcso._core.doubts import Failed, spoiled_by, throw_if_any
from jaxcso._core.partition import Tree, is_traced
from jaxcso._core.protocol import Estimator, Info
from jaxcso.bilevel._problem import BilevelProblem, without_sampler
from jaxcso.bilevel._solve_inner import solve_inner
from jaxcso.bilevel.methods._aid import aid
from jaxcso.bilevel.methods._itd import itd
from jaxcso.bilevel.solvers._interface import InnerSolver, check_solver
from jaxcso.bilevel.solvers._solver import Solver

# (params, rows, state, key) -> (a loss for each row, the new state). Without a key, the model is in evaluation mode.
RowLosses: TypeAlias = Callable[[Tree, Tree, Any, Any], tuple[jax.Array, Tree]]

_GOOD, _POOR = 0.8, 0.5  # rank correlations


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ScoreCheck:
    """How well scores predicted retraining. Print it for a summary.

    Attributes:
        scores: The scores, as (test rows, weights).
        moves: The change of each weight, as (subsets, weights).
        losses: The retrained losses, as (subsets, test rows).
    """

    scores: np.ndarray
    moves: np.ndarray
    losses: np.ndarray

    def of(self, scores: Any) -> "ScoreCheck":
        """The check of other scores, against the same retraining."""
        return ScoreCheck(_checked_scores(scores, self.scores.shape), self.moves, self.losses)

    @property
    def predicted(self) -> np.ndarray:
        """The changes of the losses that the scores predict, as (subsets, test rows)."""
        return self.moves @ self.scores.T

    @property
    def correlation(self) -> np.ndarray:
        """For each test row, the rank correlation of the two over the subsets: the linear datamodeling score."""
        from scipy.stats import rankdata  # it takes a second to import

        predicted, actual = (_centred(rankdata(each, axis=0)) for each in (self.predicted, self.losses))
        return _ratio((predicted * actual).sum(0), np.linalg.norm(predicted, axis=0) * np.linalg.norm(actual, axis=0))

    @property
    def slope(self) -> np.ndarray:
        """For each test row, the real change for a predicted one of 1, by least squares."""
        predicted = _centred(self.predicted)
        return _ratio((predicted * _centred(self.losses)).sum(0), (predicted**2).sum(0))

    def __repr__(self) -> str:
        each, moved = self.correlation, np.count_nonzero(self.moves[0])
        advice = (
            "The scores predict such changes well."
            if each.mean() >= _GOOD
            else f"The scores predict such changes {'only roughly' if each.mean() >= _POOR else 'poorly'}. An "
            "influence function does so far from a minimum. For unrolled scores, check again with weight=0.9. If that "
            "is no better, the run is too chaotic: lower its rate, or raise its batch size or Adam's eps. Otherwise "
            f"the change is large for a derivative: give unrolled_scores at={1 + self.moves.mean():.2g}, and seeds."
        )
        return (
            f"Rank correlation with retraining: {each.mean():.2f} (from {each.min():.2f} to {each.max():.2f} over "
            f"{each.size} test rows), on {len(self.moves)} subsets with {moved} of {self.moves.shape[1]} weights "
            f"moved. The real changes are {np.median(self.slope):.2g} times the predicted ones.\n{advice}"
        )


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ExampleWeights(BilevelProblem):
    """What `example_weights` returns. Its docstring describes the methods."""

    _row_losses: RowLosses
    _evaluated_at: Callable[[Tree], tuple[BilevelProblem, Tree]]  # the problem in evaluation mode, and the state held
    _test: Tree
    _weights: int

    def unrolled_scores(
        self,
        inner: InnerSolver,
        key: chex.PRNGKey,
        *,
        at: Any = 1.0,
        seeds: int = 1,
        max_states: int | None = None,
        chunk_size: int | None = None,
    ) -> jax.Array:
        """Scores through the whole training run. See :func:`example_weights`."""
        check_solver(self, inner)

        def method(row: Tree) -> Estimator:
            def outer_loss(x: Tree, params: Tree, batch: None, state: Tree = None) -> jax.Array:
                return self._row_losses(params, row, state, None)[0][0]

            return itd(dataclasses.replace(self, outer_loss=outer_loss), inner, max_states=max_states)

        def of_one_run(weights: jax.Array, key: jax.Array) -> jax.Array:
            return self._for_each_test_row(method, weights, key, chunk_size)[0]

        if jnp.shape(at) not in ((), (self._weights,)):
            raise ValueError(f"at has shape {jnp.shape(at)}. Pass one weight for all, or {self._weights} of them.")
        weights = jnp.full(self._weights, at, float)
        label, keys = ("unrolled", inner, max_states, chunk_size), _keys(key, seeds)
        scores = jnp.stack([programs_of(self).call(label, of_one_run, weights, key) for key in keys]).mean(0)
        if not is_traced(scores) and not jnp.isfinite(scores).all():
            message = "Some scores are not finite, so training or its derivative diverged. Lower the inner rate."
            raise Failed(message, scores, ("not_finite",))
        return scores

    def influence_scores(
        self,
        trained: Tree,
        *,
        damping: float | str = 0.0,
        accuracy: float | None = None,
        inexact: bool = False,
        steps: int | None = None,
        tolerance: float | None = None,
        with_info: bool = False,
        chunk_size: int | None = None,
    ) -> Any:
        """The influence function at trained parameters. See :func:`example_weights`."""
        if inexact:
            steps, tolerance = 200 if steps is None else steps, 1e-3 if tolerance is None else tolerance
        options: dict[str, Any] = {"steps": steps, "tolerance": tolerance, "accuracy": accuracy, "inexact": inexact}
        is_auto = isinstance(damping, str)

        def at(trained: Tree, amount: Any) -> tuple[jax.Array, Info]:
            evaluated, held = self._evaluated_at(trained)

            def method(row: Tree) -> Estimator:
                def outer_loss(x: Tree, params: Tree, batch: None) -> jax.Array:
                    return self._row_losses(params, row, held, None)[0][0]

                problem = without_sampler(dataclasses.replace(evaluated, outer_loss=outer_loss), lambda _: None)
                return aid(problem, Solver(lambda x, y0, batch: y0), damping=amount, **options)

            return self._for_each_test_row(method, jnp.ones(self._weights), jax.random.key(0), chunk_size)

        amount = damping if is_auto else checks.positive("damping", damping, or_zero=True)
        scores, info = programs_of(self).call(("influence", chunk_size, repr(options)), at, trained, amount)
        doubts = info.doubts
        if inexact:
            indefinite, is_finite = info.extras["negative_curvature"] > 0, jnp.isfinite(scores).all(1)
            capped = (info.linear_capped > 0) & ~indefinite & is_finite
            doubts = {"not_finite": ~is_finite, "negative_curvature": indefinite, "linear_capped": capped}
            scores = jax.vmap(spoiled_by)(doubts, scores)
        throw_if_any(doubts, "influence_scores failed for some test rows, whose scores in .result are NaN", scores)
        return (scores, dataclasses.replace(info, doubts=doubts)) if with_info else scores

    def check_scores(
        self,
        scores: Any,
        inner: InnerSolver,
        key: chex.PRNGKey,
        *,
        share: float = 0.05,
        weight: float = 0.0,
        subsets: int = 20,
        seeds: int = 1,
    ) -> ScoreCheck:
        """Retrains with some weights moved. See :func:`example_weights`."""
        scores = _checked_scores(scores, (len(jax.tree.leaves(self._test)[0]), self._weights))
        moved = max(1, round(checks.positive("share", share, at_most=1) * self._weights))
        subsets, weight = checks.count("subsets", subsets, least=3), checks.positive("weight", weight, or_zero=True)
        if moved == self._weights or weight == 1:
            raise ValueError(
                f"share is {share} of {self._weights} weights and weight is {weight}, so all the subsets would be the "
                "same. Move fewer than all the weights, to a weight other than 1."
            )
        keys = _keys(key, seeds)
        generator = np.random.default_rng(np.asarray(jax.random.key_data(keys[0])))
        moves = (weight - 1) * generator.permuted(np.tile(np.arange(self._weights) < moved, (subsets, 1)), axis=1)

        def retrain(x: jax.Array, key: jax.Array) -> jax.Array:
            trained = solve_inner(self, inner, x, key)
            params, state = (trained, None) if self.inner_state is None else trained
            return self._row_losses(params, self._test, state, None)[0]

        runs = [[programs_of(self).call(("retrain", inner), retrain, 1 + move, key) for key in keys] for move in moves]
        check = ScoreCheck(scores, moves, np.mean(np.asarray(runs, float), axis=1))
        if not np.isfinite(check.losses).all():
            message = "Some retrained losses are not finite, so training diverged or failed. Lower the inner rate."
            raise Failed(message, check, ("not_finite",))
        return check

    def _for_each_test_row(
        self, method: Callable[[Tree], Estimator], x: jax.Array, key: chex.PRNGKey, chunk_size: int | None
    ) -> tuple[jax.Array, Info]:
        """`method` takes a batch of one row. Under `vmap`, whatever does not depend on that row is computed once."""
        rows = len(jax.tree.leaves(self._test)[0])
        chunk_size = min(rows, checks.optional_count("chunk_size", chunk_size) or rows)
        state = method(jax.tree.map(lambda column: column[:1], self._test)).init(x)

        def estimate(row: Tree) -> tuple[jax.Array, Info]:
            gradient, _, info = method(jax.tree.map(lambda column: column[None], row)).estimate(key, x, state)
            return gradient, info

        return jax.lax.map(estimate, self._test, batch_size=chunk_size if chunk_size > 1 else None)


def _keys(key: chex.PRNGKey, seeds: int) -> list[jax.Array]:
    """The first is the key itself. The others come from a number that no stream of a step has."""
    key, seeds = checks.key(key), checks.count("seeds", seeds)
    others = jax.random.fold_in(key, checks.LARGEST_COUNT)
    return [key, *(jax.random.fold_in(others, seed) for seed in range(1, seeds))]


def _checked_scores(scores: Any, shape: tuple[int, ...]) -> np.ndarray:
    if is_traced(scores):
        raise TypeError("scores is traced, and its check runs on the host. Call it outside jit and vmap.")
    scores = np.asarray(scores, float)
    if scores.shape != shape:
        raise ValueError(f"scores has shape {scores.shape}. Pass the shape {shape}, with a row for each test row.")
    if not np.isfinite(scores).all():
        raise ValueError("scores has a NaN or an infinite entry. Pass finite scores.")
    return scores


def _centred(columns: np.ndarray) -> np.ndarray:
    return columns - columns.mean(0)


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """Zero where nothing varies."""
    return part / np.where(whole > 0, whole, np.inf)
