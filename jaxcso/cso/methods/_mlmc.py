"""Multilevel Monte Carlo, with fixed counts or a random level."""

import functools
import math
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxcso._core import checks, trees
from jaxcso._core.partition import Tree
from jaxcso._core.protocol import Estimate, Estimator, Info
from jaxcso.cso._building import estimator_with_oracle
from jaxcso.cso._inner_draws import InnerDraws, ends
from jaxcso.cso._oracle import CSOOracle, Loss
from jaxcso.cso._problem import CSOProblem
from jaxcso.cso._sampling import Batch, NestedSampler
from jaxcso.cso.methods._bsgd import plug_in

_LARGEST_LEVEL = 2**28  # inner draws for one outer point


def mlmc(
    problem: CSOProblem,
    *,
    inner_samples: int,
    levels: int,
    outer_samples: int,
    randomized: bool = False,
    decay: float = 1.5,
    chunk_size: int | None = None,
    stratified: bool = False,
) -> Estimator:
    """Multilevel Monte Carlo: the mean of BSGD at ``m0 * 2**levels`` inner draws, for little more than the cost at m0.

    Level 0 is BSGD's estimate on m0 draws. Level l is the gradient of ``f((a + b)/2) - (f(a) + f(b))/2``, where a and
    b are the half means of ``m0 * 2**l`` draws. The bias of the top level remains.

    Under the problem's ``inner_count``, a and b come from the first and the last ``m0 * 2**(l - 1)`` real samples,
    which may overlap, and the mean of all stands for ``(a + b)/2``. So the levels still add up to BSGD at the top.

    Args:
        problem: The problem.
        inner_samples: m0.
        levels: The top level.
        outer_samples: n0. Level l has ``ceil(n0 * 2**(-decay * l))`` outer points.
        randomized: Draw one level a step, with probability proportional to ``2**(-decay * l)``, and give it all n0
            points. The work follows the level drawn, except under ``vmap`` over keys, which runs every level.
        decay: If the level variance falls like ``2**(-b * l)``, the best is ``(b + 1)/2``. :func:`diagnose` measures b.
        chunk_size: As for :func:`bsgd`.
        stratified: As for :func:`bsgd`, but each run of m0 draws is a Latin hypercube of its own, so that the levels
            add up. The bias is about that of stratified BSGD at m0, over ``2**levels``.

    Example:
        >>> mlmc_estimator = jaxcso.mlmc(nested_problem, inner_samples=2, levels=3, outer_samples=32)
        >>> _, _, info = mlmc_estimator.estimate(jax.random.key(0), jnp.zeros(5), mlmc_estimator.init(jnp.zeros(5)))
        >>> int(info.samples) == 32 * 3 + 12 * 5 + 4 * 9 + 2 * 17
        True

    References:
        Hu, Chen and He, On the Bias-Variance-Cost Tradeoff of Stochastic Optimization, NeurIPS 2021.
    """
    base = NestedSampler.checked(problem, outer_samples, inner_samples, stratified)
    n0, m0 = base.outer_samples, base.inner_samples
    levels, decay = checks.count("levels", levels), checks.positive("decay", decay)
    if levels > (most := math.floor(math.log2(_LARGEST_LEVEL / m0))):
        raise ValueError(
            f"levels is {levels}, so one outer point would need {m0} * 2**{levels} inner draws, too "
            f"many to hold in memory or to stream in a step. Lower levels to {most} or fewer; 3 to 8 is usual."
        )
    shares = 2.0 ** (-decay * np.arange(levels + 1))
    probabilities = shares / shares.sum()
    counts = [n0 if randomized else max(1, math.ceil(n0 * share)) for share in shares]
    samplers = [NestedSampler(problem, n, m0 * 2**level, strata=base.strata) for level, n in enumerate(counts)]
    costs = np.array([sampler.samples for sampler in samplers])

    def draw_every_level(key: chex.PRNGKey) -> list[Tree]:
        return [sampler.draw(jax.random.fold_in(key, level)) for level, sampler in enumerate(samplers)]

    def add_levels(oracle: CSOOracle, draws: list[Tree], x: Tree, state: Any) -> Estimate:
        """The sum over l of D_l."""
        terms = [_term(oracle, level, samplers[level].batch(drawn), x) for level, drawn in enumerate(draws)]
        gradient, value = jax.tree.map(lambda *leaves: sum(leaves), *((term, info.value) for term, info in terms))
        return gradient, state, Info(value, costs.sum(), extras=terms[0][1].extras)

    def weigh_one_level(oracle: CSOOracle, draws: tuple[jax.Array, chex.PRNGKey], x: Tree, state: Any) -> Estimate:
        """D_l/q_l, for a level l that was drawn with probability q_l."""
        drawn_level, key = draws

        def weighted(level: int) -> tuple[Tree, jax.Array, Any]:
            term, info = _term(oracle, level, samplers[level].batch(samplers[level].draw(key)), x)
            return *trees.divide((term, info.value), float(probabilities[level])), info.extras

        branches = [functools.partial(weighted, level) for level in range(levels + 1)]
        gradient, value, extras = jax.lax.switch(drawn_level, branches)
        return gradient, state, Info(value, jnp.asarray(costs)[drawn_level], extras=extras)

    return estimator_with_oracle(
        "mlmc",
        {"inner_samples": m0, "levels": levels, "outer_samples": n0, "randomized": randomized, "decay": decay},
        problem,
        chunk_size,
        draw=functools.partial(_draw_level, probabilities) if randomized else draw_every_level,
        step=weigh_one_level if randomized else add_levels,
        samples=float(costs @ probabilities if randomized else costs.sum()),
        warn=base.warn_of_ignored_keys,
        stratified=stratified,
    )


def _term(oracle: CSOOracle, level: int, batch: Batch, x: Tree) -> tuple[Tree, Info]:
    """D_l: BSGD's estimate at level 0, and the gradient of the level difference above it."""
    return oracle.mean_gradient(_level_difference if level else plug_in, x, batch)


def _level_difference(oracle: CSOOracle, x: Tree, xi: Tree, etas: InnerDraws) -> Loss:
    """f((a + b)/2) - (f(a) + f(b))/2, for the half means a and b."""
    a, b = (oracle.inner(x, xi, half) for half in ends(etas, len(etas) // 2))
    whole = oracle.merge(a, b, 0.5) if etas.real is None else oracle.inner(x, xi, etas)  # padded halves may overlap
    f_whole, extras = oracle.outer(x, xi, whole)
    (f_a, _), (f_b, _) = oracle.outer(x, xi, a), oracle.outer(x, xi, b)
    return f_whole - (f_a + f_b) / 2, extras


def _draw_level(probabilities: np.ndarray, key: chex.PRNGKey) -> tuple[jax.Array, chex.PRNGKey]:
    """A level, and the key of its draws."""
    level_key, sample_key = jax.random.split(key)
    # One coin for each further level: a single float32 uniform cannot resolve the rare ones.
    tails = np.cumsum(probabilities[::-1])[::-1]
    return jnp.cumprod(jax.random.uniform(level_key, (len(tails) - 1,)) < tails[1:] / tails[:-1]).sum(), sample_key
