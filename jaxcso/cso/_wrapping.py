"""Builds a method out of other estimators."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import chex

from jaxcso._backend.building import build_estimator
from jaxcso._core import trees
from jaxcso._core.partition import Skeleton, Tree
from jaxcso._core.protocol import Estimate, Estimator, Info, MeanSamples, check_estimator, halves


@dataclasses.dataclass(frozen=True)
class BoundEstimator:
    """A stateless estimator as a function of x's floats. It returns (gradient, info), in float32 or wider."""

    estimator: Estimator
    skeleton: Skeleton

    def from_key(self, key: chex.PRNGKey, x: Tree) -> tuple[Tree, Info]:
        return self._call(self.estimator.estimate, key, x)

    def from_draws(self, draws: Tree, x: Tree) -> tuple[Tree, Info]:
        return self._call(halves(self.estimator)[1], draws, x)

    def _call(self, function: Callable[[Tree, Tree, Any], Estimate], source: Tree, x: Tree) -> tuple[Tree, Info]:
        x = self.skeleton.fill(x)
        gradient, _, info = function(source, x, self.estimator.init(x))
        return trees.widen((self.skeleton.select(gradient), info))


def check_stateless(name: str, estimator: Estimator) -> None:
    check_estimator(name, estimator)
    if estimator.stateful:
        raise ValueError(
            f"{name} is {estimator!r}, which is stateful, and the recursion cannot carry its state. "
            "Pass a method without a warm start or a schedule, such as bsgd with a fixed inner_samples."
        )


def wrapping_estimator(
    name: str,
    settings: Mapping[str, Any],
    parts: Mapping[str, Estimator],
    *,
    init: Callable[[Tree], Any],
    draw: Callable[[chex.PRNGKey], Tree],
    step: Callable[..., Estimate],
    samples: MeanSamples | None,
) -> Estimator:
    """The estimator of `step(*bound parts, draws, x, state)`. The parts' settings join its own, under their names."""

    def start(x: Tree, skeleton: Skeleton) -> Any:
        for part in parts.values():
            part.init(skeleton.fill(x))  # for its checks
        return init(x)

    def apply(draws: Tree, x: Tree, skeleton: Skeleton, state: Any) -> Estimate:
        return step(*(BoundEstimator(part, skeleton) for part in parts.values()), draws, x, state)

    inherited = {
        f"{role}_{setting}": value
        for role, part in parts.items()
        for setting, value in {"method": part.name, **part.settings}.items()
    }
    return build_estimator(
        name, {**settings, **inherited}, init=start, draw=draw, apply=apply, samples=samples, stateful=True
    )
