"""The estimator's review of a run, and its warnings."""

import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxcso._backend import sharding
from jaxcso._core import checks, doubts, trees
from jaxcso._core.partition import Skeleton, Tree, is_traced, split
from jaxcso._core.protocol import Doubts
from jaxcso.running._items import Stack
from jaxcso.running._job import Job
from jaxcso.running._state import RunState

REVIEW_STREAM = np.uint32(2**32 - 2)  # no step has this number
_ROWS = 64  # the same for every history, so that one program reviews them all
_WIDEST_COLUMN = 256
_FEWEST_ITEMS, _NOISE_WIDTHS = 4, 3


def reviewed(job: Job) -> Doubts:
    capped = {name: count for name, count in job.state.capped.items() if name in job.history.rows}
    if (
        job.history.steps == 0
        or len(job.history.rows["step"]) == 0
        or (job.compiler.loop.estimator.review is None and not capped)
    ):
        return {}
    found = _Review(job).doubts(capped)
    if not is_traced(found) and not job.has_failed:
        for name in doubts.raised(found):
            often = f" This happened in {int(capped[name]):,} of {job.history.steps:,} steps." if name in capped else ""
            warnings.warn(doubts.message(name) + often, RuntimeWarning, stacklevel=3)
    return found


class _Review:
    def __init__(self, job: Job) -> None:
        self._job, self._compiler, self._key, self._skeleton = job, job.compiler, job.key, job.skeleton

    def doubts(self, capped: dict[str, jax.Array]) -> Doubts:
        job, carry = self._job, self._job.state
        items = [None] if job.reader is None else list(job.reader.latest or [job.reader.first])
        rows, item = _spread_rows(job.history.rows), items[-1]
        arguments = (self._key, job.x0, carry.last_params, self._skeleton, carry.estimator_state, rows, capped, item)
        found = self._compiler.program(
            "review", lambda arguments: sharding.replicated(self._review(*arguments), self._compiler.mesh), arguments
        )(arguments)
        warm_started = self._compiler.loop.estimator.stateful and hasattr(carry.estimator_state, "y")
        if item is not None and warm_started and np.any(found.get("inner_solution")):
            found["inner_solution"] &= self._items_agree(carry, items)
        return found

    def _items_agree(self, carry: RunState, items: list[Any]) -> bool:
        """Whether a step on each of these items would move y the same way.

        A y that is carried across items solves their mean problem, and so leaves a residual on each one. The review
        sees a single item, and cannot tell that noise from a poor solve.
        """
        if len(items) < _FEWEST_ITEMS:
            return False

        def move(arguments: tuple[jax.Array, Tree, Skeleton, Any, Stack]) -> Tree:
            key, x, skeleton, state, item = arguments
            estimate = self._compiler.loop.estimator_of(item).estimate
            moved = estimate(jax.random.fold_in(key, REVIEW_STREAM), skeleton.fill(x), state)[1]
            change = optax.tree.sub(*trees.widen((split(moved.y)[0], split(state.y)[0])))
            return sharding.replicated(change, self._compiler.mesh)

        total, squares = 0.0, 0.0
        for item in items:
            arguments = (
                self._key,
                carry.last_params,
                self._skeleton,
                carry.estimator_state,
                self._compiler.place(item),
            )
            leaves = jax.tree.leaves(self._compiler.program("move", move, arguments)(arguments))
            step = np.concatenate([np.asarray(leaf, float).ravel() for leaf in leaves])
            total, squares = total + step, squares + step @ step
        drift_squared = np.sum(np.square(total / len(items)))
        variance = (squares - len(items) * drift_squared) / (len(items) - 1)
        return not drift_squared < _NOISE_WIDTHS**2 * variance

    def _review(
        self,
        key: jax.Array,
        x0: Tree,
        x: Tree,
        skeleton: Skeleton,
        state: Any,
        rows: dict[str, Any],
        capped: Any,
        item: Stack | None,
    ) -> Doubts:
        review, key = self._compiler.loop.estimator_of(item).review, jax.random.fold_in(key, REVIEW_STREAM)
        found = {} if review is None else review(key, skeleton.fill(x0), skeleton.fill(x), state, rows)
        checks.instance("The result of review", found, dict, 'a dict of booleans, such as {"too_noisy": flag}')
        found = {name: jnp.asarray(flag, bool) for name, flag in found.items()}
        return found | {name: (count > 0) | found.get(name, False) for name, count in (capped or {}).items()}


def _spread_rows(history: dict[str, Any]) -> dict[str, Any]:
    """Rows from the first to the last. A short history repeats its rows, so wide columns are left out."""
    indices = np.linspace(0, len(history["step"]) - 1, _ROWS).round().astype(np.int32)
    narrow = {
        name: column
        for name, column in history.items()
        if sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(column)) <= _WIDEST_COLUMN
    }
    return jax.tree.map(lambda column: (column if is_traced(column) else np.asarray(column))[indices], narrow)
