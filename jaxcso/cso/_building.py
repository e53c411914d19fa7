"""Turns a CSO method's step into an estimator."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import chex
import jax

from jaxcso._backend.batching import Draws
from jaxcso._backend.building import build_estimator
from jaxcso._backend.stratified import explaining_refusals
from jaxcso._core import checks, hardware, trees
from jaxcso._core.partition import Skeleton, Tree, strongly_typed
from jaxcso._core.protocol import EmptyState, Estimate, Estimator, MeanSamples, check_like, unpacked
from jaxcso.cso._oracle import CSOOracle
from jaxcso.cso._problem import CSOProblem
from jaxcso.cso._sampling import Batch, NestedSampler


def cso_estimator(
    name: str,
    problem: CSOProblem,
    step: Callable[[CSOOracle, Batch, Tree, Any], Estimate],
    *,
    inner_samples: int,
    outer_samples: int = 1,
    chunk_size: int | None = None,
    init: Callable[[Tree], Any] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Estimator:
    """An estimator from the equations of one step, which gets a fresh batch of n outer points with m inner draws each.

    The batch is the one that :func:`jaxcso.bsgd` draws from the same key. Leaves of x that are not floats, dtypes,
    pooling, ``inner_mean``, logged data, auxiliary values, chunks, meshes and checkpoints need no code in the method.

    Args:
        name: The method's name, for messages and checkpoints.
        problem: The problem.
        step: ``step(oracle, batch, x, state) -> (gradient, state, info)``, with a :class:`CSOOracle`.
        inner_samples: m.
        outer_samples: n.
        chunk_size: As for :func:`jaxcso.bsgd`.
        init: ``init(x) -> state``, for a method that carries a state: a pytree of arrays, whose floats keep these
            dtypes. Without it, ``step`` returns the empty state that it receives.
        settings: The method's own numbers and strings. A checkpoint refuses a change in them.

    Example:
        This is BSGD.

        >>> def plug_in(oracle, x, xi, etas):
        ...     return oracle.outer(x, xi, oracle.inner(x, xi, etas))
        >>> def step(oracle, batch, x, state):
        ...     gradient, info = oracle.mean_gradient(plug_in, x, batch)
        ...     return gradient, state, info
        >>> jaxcso.extend.cso_estimator("mine", nested_problem, step, inner_samples=4)
        mine(inner_samples=4, outer_samples=1)
    """
    checks.instance("name", name, str, "the method's name")
    sampler = NestedSampler.checked(problem, outer_samples, inner_samples)
    checks.function("step", step, "oracle", "batch", "x", "state")
    checks.function("init", init, "x", optional=True)
    return estimator_on_batches(name, sampler, step, chunk_size, init, settings)


def estimator_on_batches(
    name: str,
    sampler: NestedSampler,
    step: Callable[[CSOOracle, Batch, Tree, Any], Estimate],
    chunk_size: int | None,
    init: Callable[[Tree], Any] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Estimator:
    """For a method whose step gets one fresh batch from this sampler."""

    def checked_step(oracle: CSOOracle, draws: Draws, x: Tree, state: Any) -> Estimate:
        gradient, new_state, info = unpacked("step", step(oracle, sampler.batch(draws), x, state))
        check_like("step returned a gradient", gradient, x, "Return the shapes of x.", dtypes=False)
        check_like("step returned a state", new_state, state, "Return the shapes of init's result.", dtypes=False)
        return gradient, trees.keep_dtypes(new_state, state), info

    return estimator_with_oracle(
        name,
        {"inner_samples": sampler.inner_samples, "outer_samples": sampler.outer_samples, **(settings or {})},
        sampler.problem,
        chunk_size,
        init=None if init is None else lambda oracle, x: jax.tree.map(strongly_typed, init(x)),
        draw=sampler.draw,
        step=checked_step,
        samples=sampler.samples,
        check=sampler.check,
    )


def estimator_with_oracle(
    name: str,
    settings: Mapping[str, Any],
    problem: CSOProblem,
    chunk_size: int | None,
    *,
    init: Callable[[CSOOracle, Tree], Any] | None = None,
    draw: Callable[[chex.PRNGKey], Tree],
    step: Callable[[CSOOracle, Tree, Tree, Any], Estimate],
    samples: float | MeanSamples,
    check: Callable[[Tree], None],
    differences: bool = False,
) -> Estimator:
    """For a method that makes its own draws. `check(x)` refuses a problem that would give a wrong gradient."""
    bind = functools.partial(CSOOracle, problem, checks.optional_count("chunk_size", chunk_size))
    is_checked, explained = False, explaining_refusals if settings.get("stratified") else contextlib.nullcontext

    def start(x: Tree, skeleton: Skeleton) -> Any:
        nonlocal is_checked
        if not is_checked:  # a sound problem is not traced again for every run
            check(skeleton.fill(x))
            is_checked = True
        return EmptyState() if init is None else init(bind(skeleton.fill), x)

    def apply(draws: Tree, x: Tree, skeleton: Skeleton, state: Any) -> Estimate:
        with explained(), hardware.full_precision(differences):
            return step(bind(skeleton.fill), draws, x, state)

    def explained_draw(key: chex.PRNGKey) -> Tree:
        with explained():
            return draw(key)

    estimator = build_estimator(
        name, settings, init=start, draw=explained_draw, apply=apply, samples=samples, stateful=init is not None
    )
    return dataclasses.replace(estimator, _problem=problem if name in ("bsgd", "jackknife", "mlmc") else None)
