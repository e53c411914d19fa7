"""A bilevel problem's functions, on the floats of x and y."""

import dataclasses
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxcso._backend import sharding
from jaxcso._core import checks, trees
from jaxcso._core.partition import Skeleton, Tree, is_array, is_float, paired, split_parameters, strongly_typed
from jaxcso._core.protocol import check_like
from jaxcso.bilevel._problem import Batch, BilevelProblem, X, Y, is_projection


@dataclasses.dataclass(frozen=True)
class Outer:
    """The outer loss at a point, with its auxiliary dict."""

    value: jax.Array
    extras: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class OuterGradients(Outer):
    grad_x: X
    grad_y: Y


@dataclasses.dataclass(frozen=True)
class Losses:
    problem: BilevelProblem
    x_skeleton: Skeleton
    y_skeleton: Skeleton
    init_key: chex.PRNGKey | None = None  # for `sample_init`

    @classmethod
    def at(
        cls, problem: BilevelProblem, x: X, x_skeleton: Skeleton, init_key: chex.PRNGKey | None = None, y0: Y = None
    ) -> tuple["Losses", Y]:
        """The losses, and the floats of the start: y0 if it is given. With an `inner_state` that is (y, state)."""
        name = "y0" if y0 is not None else "The result of " + ("inner_init" if problem.inner_init else "sample_init")
        start = _start(problem, init_key, x_skeleton.fill(x)) if y0 is None else y0
        if problem.inner_state is None:
            y, y_skeleton = split_parameters(start, name)
            return cls(problem, x_skeleton, y_skeleton, init_key), y
        if type(start) is not tuple or len(start) != 2:
            raise TypeError(f"y0 is {checks.describe(start)}, and problem has an inner_state. Pass (y, state).")
        (y, y_skeleton), state = split_parameters(start[0], name), _as_arrays(start[1])
        y_skeleton = paired(y_skeleton, state)
        return cls(problem, x_skeleton, y_skeleton, init_key), (y, y_skeleton.select((start[0], state))[1])

    def start(self, x: X) -> Y:
        return Losses.at(self.problem, x, self.x_skeleton, self.init_key)[1]

    def stepped(self, y: Y) -> Y:
        """The part of y that an optimizer steps."""
        return y if self.problem.inner_state is None else y[0]

    def running(self, y: Y) -> Tree:
        """The other part: the `inner_state`, if there is one."""
        return None if self.problem.inner_state is None else y[1]

    def joined(self, stepped: Y, running: Tree) -> Y:
        return stepped if self.problem.inner_state is None else (stepped, running)

    def features(self, x: X, batch: Batch) -> Tree:
        """What the inner loss receives in place of x."""
        x = self.x_skeleton.fill(x)
        return x if self.problem.inner_features is None else self.problem.inner_features(x, batch)

    def inner_from_features(self, features: Tree, y: Y, batch: Batch) -> jax.Array:
        """For a root, a value of zero whose gradient in y is F. Its second derivatives are not symmetric."""
        if self.problem.inner_root is not None:
            F = self.conform("inner_root", self.problem.inner_root(features, self.y_skeleton.fill(y), batch), y)
            return trees.with_gradient(jnp.zeros((), jax.eval_shape(trees.largest, y).dtype), y, F)
        result = self._call(self.problem.inner_loss, features, y, batch)
        return checks.scalar("inner_loss", result if self.problem.inner_state is None else _loss_and_state(result)[0])

    def next_running(self, features: Tree, y: Y, batch: Batch) -> Tree:
        """The `inner_state` after a step from y."""
        (whole, old), new = self.y_skeleton.fill(y), self._call(self.problem.inner_loss, features, y, batch)
        new = _as_arrays(_loss_and_state(new)[1])
        remedy = "Return the structure and shapes of inner_state's result, with every entry there from the start."
        check_like("inner_loss returned a state", _arrays_of(new), _arrays_of(old), remedy, dtypes=False)
        new = jax.tree.map(lambda leaf, model: leaf.astype(model.dtype) if is_array(model) else model, new, old)
        return self.y_skeleton.select((whole, new))[1]

    def _call(self, loss: Any, x: X, y: Y, batch: Batch) -> Any:
        y = self.y_skeleton.fill(y)
        return loss(x, y, batch) if self.problem.inner_state is None else loss(x, y[0], batch, y[1])

    def inner(self, x: X, y: Y, batch: Batch) -> jax.Array:
        return self.inner_from_features(self.features(x, batch), y, batch)

    def outer(self, x: X, y: Y, batch: Batch) -> tuple[jax.Array, dict[str, Any]]:
        result = self._call(self.problem.outer_loss, self.x_skeleton.fill(x), y, batch)
        return checks.scalar_and_extras("outer_loss", result, self.problem.has_aux)

    def prox(self, x: X, y: Y, step: jax.Array) -> Y:
        prox: Any = self.problem.inner_prox
        if prox is None:
            return y
        if is_projection(prox):
            return self.conform("inner_prox", prox(y), y)
        return self.conform("inner_prox", prox(self.x_skeleton.fill(x), self.y_skeleton.fill(y), step), y)

    def constraints(self, x: X, y: Y) -> dict[str, Tree]:
        """The values of those that the problem has, by their kind."""
        functions = {"equality": self.problem.inner_equalities, "inequality": self.problem.inner_inequalities}
        point = self.x_skeleton.fill(x), self.y_skeleton.fill(y)
        values = {kind: function(*point) for kind, function in functions.items() if function is not None}
        for leaf in jax.tree.leaves(values):
            if not is_float(leaf):
                raise TypeError(
                    f"inner_equalities and inner_inequalities must return floats, not {checks.describe(leaf)}. "
                    "Return the difference of the two sides: y - cap, and not y <= cap."
                )
        return values

    def conform(self, name: str, result: Any, y: Y) -> Y:
        """The floats of what a user's function returned for y, in y's dtypes."""
        shapes = jax.tree.map(jnp.shape, y)
        try:
            floats = self.y_skeleton.select(result)
            fits = jax.tree.flatten(jax.tree.map(jnp.shape, floats)) == jax.tree.flatten(shapes)
        except (TypeError, ValueError):
            fits = False
        if not fits:
            found = jax.tree.map(lambda leaf: getattr(leaf, "shape", type(leaf).__name__), result)
            what = "F" if name == "inner_root" else "y"
            raise ValueError(
                f"{name} must return {what} with the structure and shapes of inner_init's result, {shapes}, but "
                f"returned {found}. Return {what} alone, reshaped if need be."
            )
        return trees.cast_like(floats, y)


def _start(problem: BilevelProblem, key: chex.PRNGKey | None, x: X) -> Y:
    """Without a key, any start will do."""
    if problem.inner_init is not None:
        y = sharding.on_automatic_axes(problem.inner_init(x))  # it may be an array of the user's
    else:
        assert problem.sample_init is not None
        y = problem.sample_init(jax.random.key(0) if key is None else key, x)
    return y if problem.inner_state is None else (y, sharding.on_automatic_axes(problem.inner_state(x)))


def _as_arrays(state: Tree) -> Tree:
    kinds = jax.Array | np.ndarray | np.generic | int | float
    return jax.tree.map(lambda leaf: strongly_typed(leaf) if isinstance(leaf, kinds) else leaf, state)


def _arrays_of(state: Tree) -> Tree:
    return jax.tree.map(lambda leaf: leaf if is_array(leaf) else None, state)


def _loss_and_state(result: Any) -> tuple[Any, Tree]:
    if not (isinstance(result, tuple) and len(result) == 2):
        raise TypeError(f"inner_loss returned {checks.describe(result)}. With an inner_state, return (loss, state).")
    return result
