"""Finds out, before compiling, what an inner optimizer would do to y."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxcso._core import trees
from jaxcso._core.optimizers import LINE_SEARCHES, ProjectState, contains, updates_of
from jaxcso._core.partition import is_array, is_float
from jaxcso._core.trees import scale
from jaxcso._tracing.traced import Traced, evaluate_with_ones
from jaxcso.bilevel._losses import Losses
from jaxcso.bilevel._problem import X, Y
from jaxcso.bilevel.solvers._inner_loop import InnerLoop, inner_optimizer


@dataclasses.dataclass(frozen=True)
class OptimizerProbe:
    solver: InnerLoop
    losses: Losses
    x: X
    y: Y

    @property
    def optimizer(self) -> optax.GradientTransformation:
        return inner_optimizer(self.solver, self.losses, self.x)

    def holds(self, *kinds: type) -> bool:
        return contains(self.optimizer.init(self.y), kinds)

    def has_schedule(self) -> bool:
        return any(map(_is_schedule, jax.tree.leaves(self.optimizer.init(self.y), is_leaf=_is_schedule)))

    def projects(self) -> bool:
        """Whether it holds `project`, or clamps any leaf to bounds that do not depend on the leaf's shape."""
        return self.holds(ProjectState) or self._clamps(lambda: self._filled([1, 1]))

    def clamps_to_an_array(self) -> bool:
        return self._clamps(lambda: jax.tree.map(lambda leaf: jnp.ones(leaf.shape, jnp.float32), self.y))

    def step_in_x(self) -> Traced:
        return Traced(lambda x: _updates(inner_optimizer(self.solver, self.losses, x), self.y, self.y), self.x)

    def step_in_gradient(self) -> Traced:
        return Traced(lambda gradient: _updates(self.optimizer, gradient, self.y), self.y)

    def frozen_leaves(self) -> list[int]:
        return [index for index, sources in enumerate(self.step_in_gradient().dependencies()) if index not in sources]

    def learns_a_schedule(self) -> bool:
        if not callable(self.solver.optimizer):
            return False
        step = self.step_in_x()
        indexes_x = step.applies("dynamic_slice", "gather")
        return indexes_x or (any(step.dependencies()) and self.has_schedule())

    def takes_roots(self) -> bool:
        return self.step_in_gradient().applies("sqrt", "rsqrt")

    def has_root_of_zero(self) -> bool:
        """An optimizer does not show its eps_root, so differentiate one step at a gradient with a zero entry."""

        def gives_nan(optimizer: optax.GradientTransformation) -> jax.Array:
            small = self._filled([0, 1])
            return ~trees.all_finite(jax.grad(lambda g: optax.tree.sum(_updates(optimizer, g, small)))(small))

        return bool(self._evaluate(gives_nan))

    def has_norm_of_zero(self, leaves: frozenset[int]) -> bool:
        """Whether a step has a NaN derivative in y when the gradient of these leaves is zero."""

        def gives_nan(optimizer: optax.GradientTransformation) -> jax.Array:
            ones, structure = jax.tree.flatten(self._filled([1, 1]))
            gradient = jax.tree.unflatten(structure, [0 * leaf if i in leaves else leaf for i, leaf in enumerate(ones)])
            derivative = jax.grad(lambda y: optax.tree.sum(_updates(optimizer, gradient, y)))
            return ~trees.all_finite(derivative(jax.tree.unflatten(structure, ones)))

        return bool(self._evaluate(gives_nan))

    def schedule_outlasts(self, steps: int) -> bool:
        """Whether a schedule still changes after this many steps."""

        def changes(optimizer: optax.GradientTransformation) -> jax.Array:
            small = self._filled([1, 1])

            def update_at(count: jax.Array) -> jax.Array:
                state = jax.tree.map(
                    lambda node: node._replace(count=count) if _is_schedule(node) else node,
                    optimizer.init(small),
                    is_leaf=_is_schedule,
                )
                return trees.largest(_updates(optimizer, small, small, state))

            counts = np.minimum([steps, steps + 1, 2 * steps, 10 * steps, 2**30], 2**30).astype(np.int32)
            sizes = jax.lax.map(update_at, counts)
            return jnp.ptp(sizes) > 1e-4 * sizes.max()

        return self.has_schedule() and bool(self._evaluate(changes))

    def advanced_counters(self) -> list[str]:
        """The integer leaves of y to which the optimizer would add a whole number, if it saw them."""
        structure = self.losses.y_skeleton.structure
        paths = jax.tree.leaves_with_path(self.losses.y_skeleton.fill(self.y))
        counters = [index for index, (_, leaf) in enumerate(paths) if _is_integer(leaf)]

        def advances(optimizer: optax.GradientTransformation) -> list[jax.Array]:
            shown = [index in counters or is_float(leaf) for index, (_, leaf) in enumerate(paths)]
            zeros = jax.tree.unflatten(
                structure, [jnp.zeros(2, jnp.float32) if is_shown else None for is_shown in shown]
            )
            updates = structure.flatten_up_to(_updates(optimizer, zeros, zeros))
            return [jnp.all((updates[i] != 0) & (updates[i] == jnp.round(updates[i]))) for i in counters]

        flags = self._evaluate(advances) if counters else None
        return [f"y{jax.tree_util.keystr(paths[i][0])}" for i, flag in zip(counters, flags or (), strict=False) if flag]

    def _clamps(self, ones: Callable[[], Y]) -> bool:
        """A clamp sends two far points to one place, and their opposites to another. Weight decay does not."""

        def flattens(optimizer: optax.GradientTransformation) -> jax.Array:
            def end(size: jax.Array) -> Y:
                y = scale(size, ones())
                return optax.tree.add(y, _updates(optimizer, trees.zeros(y), y))

            def is_flat(ends: jax.Array) -> jax.Array:
                far_below, below, above, far_above = ends
                merged = jnp.minimum(abs(far_below - below), abs(far_above - above)) < 1e-3
                return jnp.any(merged & (abs(above - below) > 1e-2))

            ends = jax.lax.map(end, np.array([-2e3, -1e3, 1e3, 2e3], np.float32))
            return jnp.stack([is_flat(leaf) for leaf in jax.tree.leaves(ends)]).any()

        if self.holds(*LINE_SEARCHES):
            return False
        step = Traced(lambda y: _updates(self.optimizer, self.y, y), self.y)
        compares = step.applies("max", "min", "clamp", "select_n", "div")
        return compares and bool(self._evaluate(flattens))

    def _filled(self, entries: list[int]) -> Y:
        """A y whose every leaf holds just these entries."""
        return jax.tree.map(lambda _: jnp.array(entries, jnp.float32), self.y)

    def _evaluate(self, test: Callable[[optax.GradientTransformation], Any]) -> Any:
        x = self.x if callable(self.solver.optimizer) else None
        return evaluate_with_ones(lambda x: test(inner_optimizer(self.solver, self.losses, x)), x)


def _is_schedule(state: Any) -> bool:
    """Optax keeps a schedule, plain or injected, as a named tuple of one count."""
    return getattr(state, "_fields", None) == ("count",)


def _is_integer(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.signedinteger) if is_array(leaf) else type(leaf) is int


def _updates(optimizer: optax.GradientTransformation, gradient: Y, y: Y, state: Any = None) -> Y:
    def objective(y: Y) -> jax.Array:
        return trees.dot(y, y)

    state = optimizer.init(y) if state is None else state
    extras = {"value": objective(y), "grad": gradient, "value_fn": objective}
    return updates_of(optimizer, gradient, state, y, **extras)[0]
