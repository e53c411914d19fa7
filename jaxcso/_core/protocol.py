"""The estimator protocol, which joins problems to optimizers."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeAlias, runtime_checkable

import jax
import numpy as np

from jaxcso._core import checks, trees
from jaxcso._core.partition import Skeleton, Tree, is_array, is_traced

Estimate: TypeAlias = tuple[Tree, Any, "Info"]
MeanSamples: TypeAlias = Callable[[np.ndarray], Any]
Doubts: TypeAlias = dict[str, jax.Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Info:
    """What one step of an estimator reports.

    Attributes:
        value: The estimate of the objective.
        samples: The draws made in this step. A bilevel estimator counts batches.
        inner_residual: The norm of the inner gradient at the returned y, for bilevel estimators.
        linear_residual: ``|Hv - f_y| / |f_y|``, for estimators that solve that system.
        inner_capped: 1 if the inner solve ended above its tolerance, and 0 if not. None without a tolerance.
        linear_capped: The same for the linear solve.
        error: The estimated relative error of a checked gradient, as of :func:`aid`.
        doubts: A dict of flags, each true if the estimate failed for that cause. :func:`run` stops at such a step.
        extras: The mean of the objective's auxiliary dict, and what the method adds to it.
    """

    value: Any
    samples: Any
    _: dataclasses.KW_ONLY
    inner_residual: Any = None
    linear_residual: Any = None
    inner_capped: Any = None
    linear_capped: Any = None
    error: Any = None
    doubts: Any = None
    extras: Any = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class EmptyState:
    """The state of an estimator that carries nothing."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cued:
    """The draws of a step that can be told whether to report. An inner residual costs a whole gradient."""

    draws: Tree
    report: jax.Array | None = None  # None for always


def cued(draws: Tree, report: jax.Array | None) -> Tree:
    return Cued(draws.draws, report) if isinstance(draws, Cued) else draws


@runtime_checkable
class Restarting(Protocol):
    """A state that may restart now and then, and can bring its restarts forward by a share of their period."""

    def staggered(self, share: jax.Array) -> Any: ...


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Estimator:
    """A gradient estimator: two pure functions, on which ``jit``, ``vmap`` and ``scan`` all work.

    Attributes:
        init: ``init(x) -> state``. A state's structure, shapes and dtypes never change.
        estimate: ``estimate(key, x, state) -> (gradient, state, info)``. Call that of a built-in method as it is: it
            compiles itself, once, with the arrays that the problem closes over as arguments. ``jax.jit`` would compile
            them in, which for a pretrained model takes several times the memory.
        draw: ``draw(key) -> draws``, the part of ``estimate`` that needs only the key. :func:`run` calls it for many
            steps at once.
        apply: ``apply(draws, x, state)``, the rest of ``estimate``. Give both or neither. :func:`run`
            then calls these two in place of ``estimate``. ``dataclasses.replace`` keeps the three in agreement.
        stateful: Whether the estimate is only right when the state is carried from step to step.
        name: The method's name, for messages and checkpoints.
        settings: Numbers and strings that identify the method's variant. A checkpoint refuses a change in them.
        mean_samples: ``mean_samples(counts) -> draws``: the expected ``info.samples`` at each step of a NumPy array of
            steps, or one number for all. ``run(budget=...)`` needs it.
        deterministic: Whether ``info.value`` is a function of x alone, up to solver error, and the estimate is its
            gradient. A line search needs this.

    Example:
        >>> def estimate(key, x, state):
        ...     value, gradient = jax.value_and_grad(lambda x: (x - 3 - jax.random.normal(key)) ** 2)(x)
        ...     return gradient, state, jaxcso.Info(value, samples=1)
        >>> plain = jaxcso.Estimator(lambda x: (), estimate)
        >>> result = jaxcso.run(plain, optax.sgd(0.1), 0.0, key=jax.random.key(0), steps=5000, output="average")
        >>> round(float(result.params), 1)
        3.0
    """

    init: Callable[[Tree], Any]
    estimate: Callable[[jax.Array, Tree, Any], Estimate]
    _: dataclasses.KW_ONLY
    draw: Callable[[jax.Array], Tree] | None = None
    apply: Callable[[Tree, Tree, Any], Estimate] | None = None
    stateful: bool = False
    name: str | None = None
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    mean_samples: MeanSamples | None = None
    deterministic: bool = False
    _tabulated: Tree = None  # the points for each of which the state has a row
    _problem: Any = None  # what a plain nested method estimates, which `minimize` takes in its place
    _agreeing: tuple[Any, Any, Any] | None = None  # `dataclasses.replace` hands on the earlier estimate, draw and apply

    def __post_init__(self) -> None:
        checks.function("init", self.init, "x")
        checks.function("estimate", self.estimate, "key", "x", "state")
        checks.function("draw", self.draw, "key", optional=True)
        checks.function("apply", self.apply, "draws", "x", "state", optional=True)
        checks.function("mean_samples", self.mean_samples, "counts", optional=True)
        if (self.draw is None) != (self.apply is None):
            raise ValueError("draw and apply split estimate in two, but only one was given. Pass both or neither.")
        self._follow_replacement()

    def _follow_replacement(self) -> None:
        """A new `estimate` outdates the old halves, and new halves outdate the old `estimate`."""
        draw, apply = self.draw, self.apply
        if self._agreeing is not None and draw is not None and apply is not None:
            new_estimate, new_halves = self.estimate != self._agreeing[0], (draw, apply) != self._agreeing[1:]
            if new_estimate or new_halves:
                vars(self).update(_problem=None)
            if new_estimate and not new_halves:
                vars(self).update(draw=None, apply=None)
            elif new_halves and not new_estimate:
                vars(self).update(estimate=lambda key, x, state: apply(draw(key), x, state))
        vars(self).update(_agreeing=(self.estimate, self.draw, self.apply))

    def __repr__(self) -> str:
        return f"{self.name or 'Estimator'}({', '.join(f'{name}={value!r}' for name, value in self.settings.items())})"


def check_estimator(name: str, value: Any) -> None:
    checks.instance(name, value, Estimator, "an Estimator, such as jaxcso.bsgd(problem, inner_samples=10)")


def check_like(returned: str, found: Tree, wanted: Tree, remedy: str, *, dtypes: bool = True) -> None:
    """Refuses a result that is not laid out as `wanted` is. `returned` says who returned what."""
    layouts = [trees.layout(tree, dtypes=dtypes) for tree in (found, wanted)]
    structures = [{"its structure": jax.tree.structure(tree)} for tree in (found, wanted)]
    for given, expected in (layouts, structures):
        if difference := trees.differences(given, expected, "there", "in the one wanted"):
            raise ValueError(f"{returned} that is laid out wrongly: {difference}. {remedy}")


def unpacked(name: str, result: Any) -> Estimate:
    if not (isinstance(result, tuple) and len(result) == 3 and isinstance(result[2], Info)):
        raise ValueError(f"{name} returned {checks.describe(result)}. Return (gradient, state, jaxcso.Info).")
    return result


def checked_estimate(result: Any, x: Tree, skeleton: Skeleton, state: Any) -> Estimate:
    """The result of `estimate` at the floats x, with the gradient of those alone."""
    gradient, new_state, info = unpacked("estimate", result)
    with contextlib.suppress(ValueError, TypeError):  # a gradient of another structure is named below
        gradient = skeleton.select(gradient)
    check_like("estimate returned a gradient", gradient, x, "Return the structure and shapes of x.", dtypes=False)
    remedy = "Make init return the structure, shapes and dtypes that estimate does."
    check_like("estimate returned a state", new_state, state, remedy)
    return gradient, new_state, info


def example_estimator(
    make_estimator: Callable[[Tree], Estimator], make_item: Callable[..., Tree], *arguments: Tree
) -> Estimator:
    """The estimator of an abstract task or item, `make_item(*arguments)`."""
    made = []
    jax.eval_shape(lambda *arguments: made.append(make_estimator(make_item(*arguments))), *arguments)
    check_estimator("The result of make_estimator", made[0])
    return made[0]


def halves(estimator: Estimator) -> tuple[Callable[[jax.Array], Tree], Callable[[Tree, Tree, Any], Estimate]]:
    """`draw` and `apply` for any estimator."""
    if estimator.draw is None or estimator.apply is None:
        return lambda key: key, estimator.estimate
    return estimator.draw, estimator.apply


def plain_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that are numbers or strings. Schedules and traced values have no lasting identity."""

    def plain(value: Any) -> Any:
        return value.item() if is_array(value) and value.shape == () and not is_traced(value) else value

    return {
        name: plain(value) for name, value in settings.items() if isinstance(plain(value), str | int | float | None)
    }


def merge_extras(own: Mapping[str, Any], users: Mapping[str, Any]) -> dict[str, Any]:
    """Two dicts of reported values, neither hiding the other."""
    for name in own.keys() & users.keys():
        raise ValueError(f"Two reported values are named {name!r}. Rename yours, in the auxiliary dict or in evaluate.")
    return {**own, **users}
