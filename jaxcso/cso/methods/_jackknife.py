"""The jackknife: BSGD, extrapolated from the halves of its inner draws."""

from typing import Any

from jaxcso._core.partition import Tree
from jaxcso._core.protocol import Estimate, Estimator
from jaxcso.cso._building import estimator_on_batches
from jaxcso.cso._oracle import CSOOracle, Loss
from jaxcso.cso._problem import CSOProblem
from jaxcso.cso._sampling import Batch, InnerDraws, NestedSampler


def jackknife(
    problem: CSOProblem,
    *,
    inner_samples: int,
    outer_samples: int = 1,
    chunk_size: int | None = None,
    stratified: bool = False,
) -> Estimator:
    r"""BSGD's estimate, extrapolated from the two halves of its own inner draws.

    A step draws :math:`n` outer points :math:`\xi_i`, and :math:`m` inner draws for each. Let :math:`a_i` and
    :math:`b_i` be the means of ``inner`` over the first and the second half of those draws, and let :math:`f_i(u)` be
    ``outer(x, xi_i, u)``:

    .. math::

        \text{estimate} = \nabla_x \frac{1}{n} \sum_{i=1}^n
        \left[ 2 f_i\left(\frac{a_i + b_i}{2}\right) - \frac{f_i(a_i) + f_i(b_i)}{2} \right]

    For a smooth outer function the bias falls like :math:`1/m^2`, and for a quadratic one there is none. It makes the
    draws of :func:`bsgd` and evaluates ``inner`` once on each. ``info.value`` is extrapolated too; the extras are those
    at the whole mean.

    Under the problem's ``inner_count``, an odd count has halves that differ by one, and the same formula cancels the
    same bias. A point with one sample gets BSGD's estimate.

    Args:
        problem: The problem.
        inner_samples: :math:`m`, an even number.
        outer_samples: :math:`n`.
        chunk_size: As for :func:`bsgd`.
        stratified: As for :func:`bsgd`, but each half is a Latin hypercube of its own, since the two must be
            independent.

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
    sampler = NestedSampler.checked(problem, outer_samples, inner_samples, stratified, parts=2)
    if (m := sampler.inner_samples) % 2:
        raise ValueError(
            f"inner_samples must be even, since the jackknife splits the draws in halves, but got {m}. Pass {m + 1}."
        )
    return estimator_on_batches("jackknife", sampler, _step, chunk_size, settings={"stratified": stratified})


def _extrapolated(oracle: CSOOracle, x: Tree, xi: Tree, etas: InnerDraws) -> Loss:
    """2 f((a + b)/2) - (f(a) + f(b))/2, for the half means a and b."""
    half = len(etas) // 2
    a, b = oracle.inner(x, xi, etas[:half]), oracle.inner(x, xi, etas[half:])
    f_whole, extras = oracle.outer(x, xi, oracle.merge(a, b, 0.5))
    (f_a, _), (f_b, _) = oracle.outer(x, xi, a), oracle.outer(x, xi, b)
    return 2 * f_whole - (f_a + f_b) / 2, extras


def _step(oracle: CSOOracle, batch: Batch, x: Tree, state: Any) -> Estimate:
    gradient, info = oracle.mean_gradient(_extrapolated, x, batch)
    return gradient, state, info
