"""Biased stochastic gradient descent, and the sample average approximation."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxcso._backend import mesh
from jaxcso._backend.batching import Draws, LazyStack
from jaxcso._backend.building import build_estimator
from jaxcso._core import checks
from jaxcso._core.partition import Skeleton, Tree, split_parameters
from jaxcso._core.protocol import EmptyState, Estimate, Estimator, Info
from jaxcso.cso._growing import growing_bsgd
from jaxcso.cso._pooling import pool
from jaxcso.cso._problem import CSOProblem, check_problem, outer_value
from jaxcso.cso._sampling import Design

DesignLoss = Callable[[Design, Skeleton, Tree, Tree, LazyStack], tuple[jax.Array, Any]]


def bsgd(
    problem: CSOProblem,
    *,
    inner_samples: int | Callable[[Any], Any],
    outer_samples: int = 1,
    max_inner_samples: int | None = None,
    chunk_size: int | None = None,
) -> Estimator:
    """The gradient of the outer function at the mean of m inner draws.

    Its expectation is the gradient of a surrogate ``F_m``, not of ``F``. For a smooth outer function the bias falls
    like 1/m. A step makes ``n (m + 1)`` draws.

    Args:
        problem: The problem.
        inner_samples: m, or a schedule ``count -> m``, which is rounded up. The work follows the schedule, in one
            compiled program. A scheduled m below 1 gives NaN.
        outer_samples: n.
        max_inner_samples: The cap on a schedule.
        chunk_size: The most outer points, and the most inner draws of each, to process at once. By default, as many
            as fit. It changes only the rounding.

    Example:
        With m = 4 the limit is 4/5, where the minimiser of ``F`` is 1.

        >>> estimator = jaxcso.bsgd(nested_problem, inner_samples=4, outer_samples=16)
        >>> result = jaxcso.run(
        ...     estimator, optax.sgd(0.02), jnp.zeros(5), key=jax.random.key(0), steps=5000, output="average"
        ... )
        >>> round(float(result.params.mean()), 1)
        0.8

    References:
        Hu, Zhang, Chen and He, Biased Stochastic First-Order Methods for Conditional Stochastic Optimization and
        Applications in Meta Learning, NeurIPS 2020.
    """
    if callable(inner_samples):
        if max_inner_samples is None:
            raise ValueError("inner_samples is a schedule, but max_inner_samples is None. Pass the largest m to allow.")
        cap = checks.count("max_inner_samples", max_inner_samples)
        return growing_bsgd(checked_design(problem, outer_samples, cap, chunk_size), inner_samples)
    if max_inner_samples is not None:
        raise ValueError(f"max_inner_samples caps a schedule, but inner_samples is {inner_samples!r}. Leave it out.")
    return design_estimator("bsgd", checked_design(problem, outer_samples, inner_samples, chunk_size), plug_in)


def saa(
    problem: CSOProblem, key: jax.Array, *, inner_samples: int, outer_samples: int, chunk_size: int | None = None
) -> Callable[[Tree], jax.Array]:
    """The sample average approximation: a deterministic objective, from n outer points with m inner draws each.

    Draws beyond 256 MB are not stored, but made again from the key at each evaluation, with the same values.

    Args:
        problem: The problem.
        key: The key of the draws.
        inner_samples: m.
        outer_samples: n.
        chunk_size: As for :func:`bsgd`.

    Returns:
        ``objective(x) -> scalar``, with derivatives of every order.

    Example:
        >>> objective = jaxcso.saa(nested_problem, jax.random.key(0), inner_samples=9, outer_samples=2000)
        >>> solver = optax.lbfgs()
        >>> def step(_, carry):
        ...     x, state = carry
        ...     value, grad = jax.value_and_grad(objective)(x)
        ...     updates, state = solver.update(grad, state, x, value=value, grad=grad, value_fn=objective)
        ...     return optax.apply_updates(x, updates), state
        >>> x, _ = jax.lax.fori_loop(0, 10, step, (jnp.zeros(5), solver.init(jnp.zeros(5))))
        >>> round(float(x.mean()), 1)
        0.9
    """
    design = checked_design(problem, outer_samples, inner_samples, chunk_size)
    draws = mesh.with_automatic_axes(design.draw_to_keep, checks.key(key))

    def mean_value(draws: Draws, x: Tree, skeleton: Skeleton) -> jax.Array:
        return design.mean(functools.partial(plug_in, design, skeleton), x, draws)[0]

    return lambda x: mesh.with_automatic_axes(mean_value, draws, *split_parameters(x, "x"))


def plug_in(design: Design, skeleton: Skeleton, x: Tree, xi: Tree, etas: LazyStack) -> tuple[jax.Array, Any]:
    """The outer function at the pooled draws. Its gradient is P_m."""
    x = skeleton.fill(x)
    return outer_value(design.problem, x, xi, pool(design.problem, x, xi, etas, design.chunk_size))


def checked_design(problem: CSOProblem, outer_samples: int, inner_samples: int, chunk_size: int | None) -> Design:
    check_problem(problem)
    return Design(
        problem,
        checks.count("outer_samples", outer_samples),
        checks.count("inner_samples", inner_samples),
        checks.optional_count("chunk_size", chunk_size),
    )


def design_estimator(name: str, design: Design, loss: DesignLoss) -> Estimator:
    """The mean gradient of a loss over fresh draws."""

    def apply(draws: Draws, x: Tree, skeleton: Skeleton, state: EmptyState) -> Estimate:
        gradient, value, extras = design.mean_gradient(functools.partial(loss, design, skeleton), x, draws)
        return gradient, state, Info(value, design.samples, extras=extras)

    settings = {"inner_samples": design.inner_samples, "outer_samples": design.outer_samples}
    return build_estimator(
        name, settings, init=lambda x, skeleton: EmptyState(), draw=design.draw, apply=apply, samples=design.samples
    )
