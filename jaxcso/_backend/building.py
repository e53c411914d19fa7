"""Builds an estimator that takes any pytree, under any mesh, from functions of floats alone."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcso._backend import mesh, sharding
from jaxcso._backend.programs import Programs
from jaxcso._core import checks, trees
from jaxcso._core.partition import Skeleton, Tree, split_parameters
from jaxcso._core.protocol import Estimate, Estimator, MeanSamples, plain_settings


def build_estimator(
    name: str,
    settings: Mapping[str, Any],
    *,
    init: Callable[[Tree, Skeleton], Any],
    draw: Callable[[jax.Array], Tree],
    apply: Callable[[Tree, Tree, Skeleton, Any], Estimate],
    samples: float | MeanSamples | None,
    stateful: bool = False,
    deterministic: bool = False,
) -> Estimator:
    """An estimator from a method that sees x as its floats and a skeleton, and returns a gradient for the floats."""

    def apply_to_floats(draws: Tree, x: Tree, skeleton: Skeleton, state: Any) -> Estimate:
        gradient, state, info = apply(draws, x, skeleton, state)
        info = dataclasses.replace(
            trees.widen(info), samples=jnp.asarray(info.samples, float), extras=trees.widen(info.extras) or None
        )
        return trees.cast_like(gradient, x), state, info

    def apply_to_tree(draws: Tree, x: Tree, state: Any) -> Estimate:
        floats, skeleton = split_parameters(x, "x")
        gradient, state, info = mesh.with_automatic_axes(
            apply_to_floats, draws, floats, skeleton, state, like=(floats, state)
        )
        return skeleton.as_gradient(gradient), state, info

    def draw_from_key(key: jax.Array) -> Tree:
        return mesh.with_automatic_axes(draw, checks.key_to_draw_with(key))

    def init_from_tree(x: Tree) -> Any:
        floats, skeleton = split_parameters(x, "x")
        return sharding.sharded_like(mesh.with_automatic_axes(init, floats, skeleton, like=floats), floats)

    def estimate(key: jax.Array, x: Tree, state: Any) -> Estimate:
        return apply_to_tree(draw_from_key(key), x, state)

    programs = Programs()
    return Estimator(
        init_from_tree,
        lambda key, x, state: programs.call("estimate", estimate, checks.key(key), x, state),
        draw=draw_from_key,
        apply=apply_to_tree,
        stateful=stateful,
        name=name,
        settings=plain_settings(settings),
        mean_samples=samples if samples is None or callable(samples) else functools.partial(_constant, samples),
        deterministic=deterministic,
    )


def _constant(samples: float, counts: np.ndarray) -> float:
    return samples
