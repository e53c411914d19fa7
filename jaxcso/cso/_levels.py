"""The level difference, and the two estimators that remove BSGD's bias with it."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcso._backend.batching import Draws, LazyStack
from jaxcso._backend.building import build_estimator
from jaxcso._core import checks, trees
from jaxcso._core.partition import Skeleton, Tree
from jaxcso._core.protocol import EmptyState, Estimate, Estimator, Info
from jaxcso.cso._bsgd import checked_design, design_estimator, plug_in
from jaxcso.cso._pooling import merge, pool
from jaxcso.cso._problem import CSOProblem, outer_value
from jaxcso.cso._sampling import Design

_LARGEST_LEVEL = 2**28  # inner draws for one outer point


def jackknife(
    problem: CSOProblem, *, inner_samples: int, outer_samples: int = 1, chunk_size: int | None = None
) -> Estimator:
    """BSGD's estimate, extrapolated from the two halves of its own inner draws.

    With half means a and b, it is the gradient of ``2 f((a + b)/2) - (f(a) + f(b))/2``. For smooth f the bias falls
    like 1/m^2, and for quadratic f there is none. It makes the draws of :func:`bsgd` and evaluates ``inner`` once on
    each. ``info.value`` is extrapolated too; the extras are those at the whole mean.

    Args:
        problem: The problem.
        inner_samples: m, an even number.
        outer_samples: n.
        chunk_size: As for :func:`bsgd`.

    Example:
        BSGD with m = 4 would stop at 0.8.

        >>> estimator = jaxcso.jackknife(nested_problem, inner_samples=4, outer_samples=16)
        >>> result = jaxcso.run(
        ...     estimator, optax.sgd(0.02), jnp.zeros(5), key=jax.random.key(0), steps=5000, output="average"
        ... )
        >>> round(float(result.params.mean()), 1)
        1.0

    References:
        He and Kasiviswanathan, Debiasing Conditional Stochastic Optimization, NeurIPS 2023.
    """
    design = checked_design(problem, outer_samples, inner_samples, chunk_size)
    if design.inner_samples % 2:
        raise ValueError(
            f"inner_samples must be even, since the jackknife splits the draws in halves, but got {inner_samples}. "
            f"Pass {design.inner_samples + 1}."
        )
    return design_estimator("jackknife", design, functools.partial(level_difference, whole_weight=2))


def mlmc(
    problem: CSOProblem,
    *,
    inner_samples: int,
    levels: int,
    outer_samples: int,
    randomized: bool = False,
    decay: float = 1.5,
    chunk_size: int | None = None,
) -> Estimator:
    """Multilevel Monte Carlo: the mean of BSGD at ``m0 * 2**levels`` inner draws, for little more than the cost at m0.

    Level 0 is BSGD's estimate on m0 draws. Level l is the gradient of ``f((a + b)/2) - (f(a) + f(b))/2``, where a and
    b are the half means of ``m0 * 2**l`` draws. The bias of the top level remains.

    Args:
        problem: The problem.
        inner_samples: m0.
        levels: The top level.
        outer_samples: n0. Level l has ``ceil(n0 * 2**(-decay * l))`` outer points.
        randomized: Draw one level a step, with probability proportional to ``2**(-decay * l)``, and give it all n0
            points. The work follows the level drawn, except under ``vmap`` over keys, which runs every level.
        decay: If the level variance falls like ``2**(-b * l)``, the best is ``(b + 1)/2``. :func:`diagnose` measures b.
        chunk_size: As for :func:`bsgd`.

    Example:
        >>> mlmc_estimator = jaxcso.mlmc(nested_problem, inner_samples=2, levels=3, outer_samples=32)
        >>> _, _, info = mlmc_estimator.estimate(jax.random.key(0), jnp.zeros(5), mlmc_estimator.init(jnp.zeros(5)))
        >>> int(info.samples) == 32 * 3 + 12 * 5 + 4 * 9 + 2 * 17
        True

    References:
        Hu, Chen and He, On the Bias-Variance-Cost Tradeoff of Stochastic Optimization, NeurIPS 2021.
    """
    base = checked_design(problem, outer_samples, inner_samples, chunk_size)
    levels, decay = checks.count("levels", levels), checks.positive("decay", decay)
    most = math.floor(math.log2(_LARGEST_LEVEL / base.inner_samples))
    if levels > most:
        raise ValueError(
            f"levels is {levels}, so one outer point would need {base.inner_samples} * 2**{levels} inner draws, too "
            f"many to hold in memory or to stream in a step. Lower levels to {most} or fewer; 3 to 8 is usual."
        )
    shares = 2.0 ** (-decay * np.arange(levels + 1))
    designs = [
        dataclasses.replace(
            base,
            inner_samples=base.inner_samples * 2**level,
            outer_samples=base.outer_samples if randomized else max(1, math.ceil(base.outer_samples * share)),
        )
        for level, share in enumerate(shares)
    ]
    costs = np.array([design.samples for design in designs])
    probabilities = shares / shares.sum()

    def estimate_level(level: int, draws: Draws, x: Tree, skeleton: Skeleton) -> tuple[Tree, jax.Array, Any]:
        loss = functools.partial(level_difference if level else plug_in, designs[level], skeleton)
        return designs[level].mean_gradient(loss, x, draws)

    def draw_all(key: jax.Array) -> list[Draws]:
        return [design.draw(jax.random.fold_in(key, level)) for level, design in enumerate(designs)]

    def add_all(draws: list[Draws], x: Tree, skeleton: Skeleton, state: EmptyState) -> Estimate:
        terms = [estimate_level(level, drawn, x, skeleton) for level, drawn in enumerate(draws)]
        gradient, value = jax.tree.map(lambda *leaves: sum(leaves), *(term[:2] for term in terms))
        return gradient, state, Info(value, costs.sum(), extras=terms[0][2])

    def draw_level(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        level_key, sample_key = jax.random.split(key)
        # One coin for each further level: a single float32 uniform cannot resolve the rare ones.
        tails = np.cumsum(probabilities[::-1])[::-1]
        return jnp.cumprod(jax.random.uniform(level_key, (levels,)) < tails[1:] / tails[:-1]).sum(), sample_key

    def weigh_one(draws: tuple[jax.Array, jax.Array], x: Tree, skeleton: Skeleton, state: EmptyState) -> Estimate:
        drawn_level, key = draws

        def branch(level: int) -> tuple[Tree, jax.Array, Any]:
            gradient, value, extras = estimate_level(level, designs[level].draw(key), x, skeleton)
            return *trees.divide((gradient, value), float(probabilities[level])), extras

        gradient, value, extras = jax.lax.switch(drawn_level, [functools.partial(branch, n) for n in range(levels + 1)])
        return gradient, state, Info(value, jnp.asarray(costs)[drawn_level], extras=extras)

    settings = {"inner_samples": base.inner_samples, "levels": levels, "outer_samples": base.outer_samples}
    return build_estimator(
        "mlmc",
        settings | {"randomized": randomized, "decay": decay},
        init=lambda x, skeleton: EmptyState(),
        draw=draw_level if randomized else draw_all,
        apply=weigh_one if randomized else add_all,
        samples=float(costs @ probabilities if randomized else costs.sum()),
    )


def level_difference(
    design: Design, skeleton: Skeleton, x: Tree, xi: Tree, etas: LazyStack, *, whole_weight: int = 1
) -> tuple[jax.Array, Any]:
    """whole_weight * f((a + b)/2) - (f(a) + f(b))/2, for the half means a and b."""
    problem, half, x = design.problem, etas.count // 2, skeleton.fill(x)
    a, b = (pool(problem, x, xi, etas.section(first, half), design.chunk_size) for first in (0, half))
    (whole, extras), (at_a, _), (at_b, _) = (
        trees.widen(outer_value(problem, x, xi, mean)) for mean in (merge(problem, a, b, 0.5), a, b)
    )
    return whole_weight * whole - (at_a + at_b) / 2, extras
