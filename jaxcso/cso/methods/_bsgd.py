"""Biased stochastic gradient descent."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcso._core import checks, trees
from jaxcso._core.partition import Tree
from jaxcso._core.protocol import Estimate, Estimator
from jaxcso.cso._building import estimator_on_batches, estimator_with_oracle
from jaxcso.cso._oracle import CSOOracle, Loss
from jaxcso.cso._problem import CSOProblem
from jaxcso.cso._sampling import Batch, InnerDraws, NestedSampler, batch_sizes


def bsgd(
    problem: CSOProblem,
    *,
    inner_samples: int | Callable[[Any], Any],
    outer_samples: int = 1,
    max_inner_samples: int | None = None,
    chunk_size: int | None = None,
    stratified: bool = False,
) -> Estimator:
    r"""Biased stochastic gradient descent: the gradient of the outer function at the mean of m inner draws.

    A step draws :math:`n` outer points :math:`\xi_i`, and :math:`m` inner draws :math:`\eta_{ij}` for each:

    .. math::

        \text{estimate} = \nabla_x \frac{1}{n} \sum_{i=1}^n f(x, \xi_i, \bar g_i), \qquad
        \bar g_i = \frac{1}{m} \sum_{j=1}^m g(x, \xi_i, \eta_{ij})

    :math:`f` and :math:`g` are the problem's ``outer`` and ``inner``. The estimate's expectation is the gradient of a
    surrogate :math:`F_m`, not of the objective :math:`F`. For a smooth :math:`f` the bias falls like :math:`1/m`. A
    step makes :math:`n (m + 1)` draws.

    Args:
        problem: The problem.
        inner_samples: :math:`m`, or a schedule ``count -> m``, which is rounded up. The work follows the schedule, in
            one compiled program. Where its integer arithmetic overflows, it is evaluated in floats. A scheduled m below
            1 gives NaN.
        outer_samples: :math:`n`.
        max_inner_samples: The cap on a schedule.
        chunk_size: The most outer points, and the most inner draws of each, to process at once. By default, as many
            as fit. It changes only the rounding.
        stratified: Makes each point's inner draws a Latin hypercube, and a step's outer points another. The samplers
            stay as they are, and each draw keeps its law. For smooth functions of a few random numbers, the bias and
            the variance fall many times. With ``sample_inner_batch``, only the outer points are stratified.

    Example:
        With m = 4 the limit is 4/5, where the minimiser of ``F`` is 1.

        >>> estimator = jaxcso.bsgd(nested_problem, inner_samples=4, outer_samples=16)
        >>> result = jaxcso.run(
        ...     estimator, optax.sgd(0.02), jnp.zeros(5), key=jax.random.key(0), steps=5000, output="average"
        ... )
        >>> round(float(result.params.mean()), 1)
        0.8

    References:
        Hu, Zhang, Chen and He, `Biased Stochastic First-Order Methods for Conditional Stochastic Optimization and
        Applications in Meta Learning <https://arxiv.org/abs/2002.10790>`__, NeurIPS 2020.
    """
    if callable(inner_samples):
        if max_inner_samples is None:
            raise ValueError("inner_samples is a schedule, but max_inner_samples is None. Pass the largest m to allow.")
        cap = checks.count("max_inner_samples", max_inner_samples)
        return _scheduled_bsgd(problem, inner_samples, cap, outer_samples, chunk_size, stratified)
    if max_inner_samples is not None:
        raise ValueError(f"max_inner_samples caps a schedule, but inner_samples is {inner_samples!r}. Leave it out.")
    sampler = NestedSampler.checked(problem, outer_samples, inner_samples, stratified)
    return estimator_on_batches("bsgd", sampler, _step, chunk_size, settings={"stratified": stratified})


def plug_in(oracle: CSOOracle, x: Tree, xi: Tree, etas: InnerDraws) -> Loss:
    """f_xi(mean_j g_{eta_j}(x, xi)), whose gradient is BSGD's estimate for one outer point."""
    return oracle.outer(x, xi, oracle.inner(x, xi, etas))


def _step(oracle: CSOOracle, batch: Batch, x: Tree, state: Any) -> Estimate:
    gradient, info = oracle.mean_gradient(plug_in, x, batch)
    return gradient, state, info


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ScheduleState:
    step: jax.Array


def _scheduled_bsgd(
    problem: CSOProblem,
    schedule: Callable[[Any], Any],
    cap: int,
    outer_samples: int,
    chunk_size: int | None,
    stratified: bool,
) -> Estimator:
    """The same step, on the first m_t of `cap` draws."""
    sampler = dataclasses.replace(NestedSampler.checked(problem, outer_samples, cap, stratified), lazy=True)
    size_at = batch_sizes(schedule, cap)

    def step(oracle: CSOOracle, draws: Tree, x: Tree, state: ScheduleState) -> Estimate:
        m = size_at(state.step)
        gradient, state, info = _step(oracle, sampler.batch(draws, used=m), x, ScheduleState(state.step + 1))
        # An empty batch must not pass for a zero gradient.
        gradient, value = trees.scale(jnp.where(m >= 1, 1.0, jnp.nan), (gradient, info.value))
        return gradient, state, dataclasses.replace(info, value=value)

    def mean_samples(counts: np.ndarray) -> np.ndarray:
        return sampler.outer_samples * (np.asarray(jax.vmap(size_at)(jnp.asarray(counts, jnp.int32)), float) + 1)

    return estimator_with_oracle(
        "bsgd",
        {
            "inner_samples": "schedule",
            "max_inner_samples": cap,
            "outer_samples": sampler.outer_samples,
            "stratified": stratified,
        },
        problem,
        chunk_size,
        init=lambda oracle, x: ScheduleState(jnp.zeros((), jnp.int32)),
        draw=sampler.draw,
        step=step,
        samples=mean_samples,
        check=sampler.check,
    )
