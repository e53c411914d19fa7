"""The sample average approximation."""

from collections.abc import Callable
from typing import Any

import chex
import jax

from jaxcso._backend import mesh
from jaxcso._backend.batching import Draws
from jaxcso._core import checks
from jaxcso._core.partition import Skeleton, Tree, split_parameters
from jaxcso.cso._oracle import CSOOracle, mean_value
from jaxcso.cso._problem import CSOProblem
from jaxcso.cso._sampling import NestedSampler
from jaxcso.cso.methods._bsgd import plug_in


def saa(
    problem: CSOProblem, key: chex.PRNGKey, *, inner_samples: int, outer_samples: int, chunk_size: int | None = None
) -> Callable[[Tree], jax.Array]:
    r"""The sample average approximation: a deterministic objective, from one fixed set of draws.

    It draws :math:`n` outer points :math:`\xi_i`, and :math:`m` inner draws :math:`\eta_{ij}` for each, once:

    .. math::

        \text{objective}(x) = \frac{1}{n} \sum_{i=1}^n
        f\Big(x, \xi_i, \frac{1}{m} \sum_{j=1}^m g(x, \xi_i, \eta_{ij})\Big)

    :math:`f` and :math:`g` are the problem's ``outer`` and ``inner``. Draws beyond 256 MB are not stored, but made
    again from the key at each evaluation, with the same values.

    Args:
        problem: The problem.
        key: The key of the draws.
        inner_samples: :math:`m`.
        outer_samples: :math:`n`.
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

    References:
        Hu, Chen and He, Sample Complexity of Sample Average Approximation for Conditional Stochastic Optimization,
        2019.
    """
    sampler = NestedSampler.checked(problem, outer_samples, inner_samples)
    chunk_size = checks.optional_count("chunk_size", chunk_size)
    draws = mesh.with_automatic_axes(sampler.draw_to_keep, checks.key_to_draw_with(key))
    sampler.check()
    checked: set[Any] = set()  # the kinds of x

    def sample_average(draws: Draws, x: Tree, skeleton: Skeleton) -> jax.Array:
        """mean_i f_{xi_i}(mean_j g_{eta_ij}(x, xi_i))."""
        return mean_value(CSOOracle(problem, chunk_size, skeleton.fill), plug_in, x, sampler.batch(draws))

    def objective(x: Tree) -> jax.Array:
        floats, skeleton = split_parameters(x, "x")
        if skeleton.structure not in checked:
            sampler.check(x)
            checked.add(skeleton.structure)
        return mesh.with_automatic_axes(sample_average, draws, floats, skeleton, like=x)

    return objective
