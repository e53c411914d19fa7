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
from jaxcso.cso._oracle import CSOOracle, Loss, in_features
from jaxcso.cso._problem import CSOProblem
from jaxcso.cso._sampling import Batch, InnerDraws, NestedSampler, ends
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
    r"""Multilevel Monte Carlo: BSGD's bias at a large inner batch, for little more than the cost of a small one.

    Level 0 is :math:`D_0`, the estimate of :func:`bsgd` on :math:`n_0` outer points with :math:`m_0` inner draws each.
    Level :math:`l \ge 1` has :math:`n_l` outer points :math:`\xi_i` of its own, with :math:`2^l m_0` inner draws each.
    Let :math:`a_i` and :math:`b_i` be the means of ``inner`` over the two halves of those draws, and let :math:`f_i(u)`
    be ``outer(x, xi_i, u)``:

    .. math::

        D_l &= \nabla_x \frac{1}{n_l} \sum_{i=1}^{n_l}
        \left[ f_i\left(\frac{a_i + b_i}{2}\right) - \frac{f_i(a_i) + f_i(b_i)}{2} \right] \\
        \text{estimate} &= D_0 + D_1 + \dots + D_L, \qquad n_l = \lceil 2^{-cl} n_0 \rceil

    The sum has the mean of BSGD at :math:`2^L m_0` inner draws, so the bias of that top level remains.

    Under the problem's ``inner_count``, :math:`a_i` and :math:`b_i` come from the first and the last
    :math:`2^{l-1} m_0` real samples, which may overlap, and the mean of all stands for :math:`(a_i + b_i)/2`. So the
    levels still add up to BSGD at the top.

    Args:
        problem: The problem.
        inner_samples: :math:`m_0`.
        levels: :math:`L`, the top level.
        outer_samples: :math:`n_0`.
        randomized: Draw one level a step, with probability :math:`q_l \propto 2^{-cl}`, give it all :math:`n_0` points,
            and return :math:`D_l/q_l`. The work follows the level drawn, except under ``vmap`` over keys, which runs
            every level.
        decay: :math:`c`. If the variance of one point's term at level :math:`l` falls like :math:`2^{-\beta l}`, the
            best is :math:`(\beta + 1)/2`. :func:`diagnose` measures that rate.
        chunk_size: As for :func:`bsgd`.
        stratified: As for :func:`bsgd`, but each run of :math:`m_0` draws is a Latin hypercube of its own, so that the
            levels add up. The bias is about that of stratified BSGD at :math:`m_0`, over :math:`2^L`.

    Example:
        >>> mlmc_estimator = jaxcso.mlmc(nested_problem, inner_samples=2, levels=3, outer_samples=32)
        >>> _, _, info = mlmc_estimator.estimate(jax.random.key(0), jnp.zeros(5), mlmc_estimator.init(jnp.zeros(5)))
        >>> int(info.samples) == 32 * 3 + 12 * 5 + 4 * 9 + 2 * 17
        True

    References:
        Hu, Chen and He, On the Bias-Variance-Cost Tradeoff of Stochastic Optimization, NeurIPS 2021.

        Hu, Wang, Chen and He, `Multi-level Monte-Carlo Gradient Methods for Stochastic Optimization with Biased Oracles
        <https://arxiv.org/abs/2408.11084>`__, 2024.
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
    samplers = [
        NestedSampler.checked(problem, n, m0 * 2**level, stratified, parts=2**level) for level, n in enumerate(counts)
    ]
    costs = np.array([sampler.samples for sampler in samplers])

    def draw_every_level(key: chex.PRNGKey) -> list[Tree]:
        return [sampler.draw(jax.random.fold_in(key, level)) for level, sampler in enumerate(samplers)]

    def add_levels(oracle: CSOOracle, draws: list[Tree], x: Tree, state: Any) -> Estimate:
        """The sum over l of D_l."""
        oracle, z = in_features(oracle, x)
        terms = [_term(oracle, level, samplers[level].batch(drawn), z.floats) for level, drawn in enumerate(draws)]
        gradient, value = jax.tree.map(lambda *leaves: sum(leaves), *((term, info.value) for term, info in terms))
        return z.pull_back(gradient), state, Info(value, costs.sum(), extras=terms[0][1].extras)

    def weigh_one_level(oracle: CSOOracle, draws: tuple[jax.Array, chex.PRNGKey], x: Tree, state: Any) -> Estimate:
        """D_l/q_l, for a level l that was drawn with probability q_l."""
        (drawn_level, key), (oracle, z) = draws, in_features(oracle, x)

        def weighted(level: int) -> tuple[Tree, jax.Array, Any]:
            term, info = _term(oracle, level, samplers[level].batch(samplers[level].draw(key)), z.floats)
            return *trees.divide((term, info.value), float(probabilities[level])), info.extras

        branches = [functools.partial(weighted, level) for level in range(levels + 1)]
        gradient, value, extras = jax.lax.switch(drawn_level, branches)
        return z.pull_back(gradient), state, Info(value, jnp.asarray(costs)[drawn_level], extras=extras)

    return estimator_with_oracle(
        "mlmc",
        {
            "inner_samples": m0,
            "levels": levels,
            "outer_samples": n0,
            "randomized": randomized,
            "decay": decay,
            "stratified": stratified,
        },
        problem,
        chunk_size,
        draw=functools.partial(_draw_level, probabilities) if randomized else draw_every_level,
        step=weigh_one_level if randomized else add_levels,
        samples=float(costs @ probabilities if randomized else costs.sum()),
        check=base.check,
        differences=True,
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
