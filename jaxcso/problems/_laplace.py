"""The marginal likelihood of a latent-variable model, by Laplace's approximation."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxcso._core import checks, trees
from jaxcso._core.partition import Tree, split
from jaxcso.bilevel._problem import BilevelProblem

_FLAT_UNITS = 8  # a pivot of fewer units in the last place, for each root of the number of latents, is none


class _Laplace(BilevelProblem):
    _needs_curvature: ClassVar[bool] = True


def laplace(negative_log_joint: Callable[[Tree, Tree], Any], latent_init: Callable[[Tree], Tree]) -> BilevelProblem:
    r"""Minus the log marginal likelihood, with the latent variables integrated out by Laplace's approximation.

    .. math::

        -\log \int e^{-g(x, y)}\, dy \approx g(x, y^*) + \tfrac12 \log\det H(x, y^*) - \tfrac{d}{2} \log 2\pi

    :math:`g` is the negative log joint density, :math:`y^*` is its mode in the :math:`d` latents, and :math:`H` is its
    Hessian there. That is the problem's outer loss. It is exact for a Gaussian model, where counting the fixed effects
    among the latents gives REML. A mode at which :math:`H` is not positive definite fails.

    :math:`H` is formed, so the cost grows as :math:`d^3`. Where the latents fall into independent groups, build one
    problem for each under :func:`jaxcso.over_tasks`, which gives the mean over the groups.

    Args:
        negative_log_joint: :math:`g`: ``negative_log_joint(x, latent) -> scalar``, summed over the data, with every
            normalising constant that depends on x.
        latent_init: ``latent_init(x) -> latent``: any pytree, from which the search for the mode starts.

    Example:
        An observation of 3 has unit noise around a latent with the deviation x. Its variance is then 1 + x², and 5
        at x = 2.

        >>> logpdf = jax.scipy.stats.norm.logpdf
        >>> problem = jaxcso.problems.laplace(lambda x, u: -logpdf(u, 0, x) - logpdf(3.0, u), lambda x: 0.0)
        >>> estimator = jaxcso.aid(problem)
        >>> gradient, _, info = estimator.estimate(jax.random.key(0), 2.0, estimator.init(2.0))
        >>> round(float(info.value), 4), round(float(-logpdf(3.0, 0, 5**0.5)), 4), round(float(gradient), 4)
        (2.6237, 2.6237, -0.32)

    References:
        Kristensen, Nielsen, Berg, Skaug and Bell, TMB: Automatic Differentiation and Laplace Approximation, Journal of
        Statistical Software, 2016.
    """
    checks.function("negative_log_joint", negative_log_joint, "x", "latent")
    checks.function("latent_init", latent_init, "x")

    def inner_loss(x: Tree, latent: Tree, batch: None) -> jax.Array:
        return checks.scalar("negative_log_joint", negative_log_joint(x, latent), "sum")

    def outer_loss(x: Tree, latent: Tree, batch: None) -> jax.Array:
        floats, skeleton = split(latent)
        mode, unravel = trees.ravel(trees.widen(floats))
        H = jax.hessian(lambda flat: inner_loss(x, skeleton.fill(unravel(flat)), None))(mode)
        return inner_loss(x, latent, None) + _half_log_determinant(H) - mode.size / 2 * math.log(2 * math.pi)

    return _Laplace(inner_loss, outer_loss, latent_init)


def _half_log_determinant(H: jax.Array) -> jax.Array:
    """NaN unless H is positive definite beyond its rounding."""
    pivots = jnp.diag(jnp.linalg.cholesky(H))
    is_clear = pivots**2 > _FLAT_UNITS * len(H) ** 0.5 * trees.epsilon(H) * jnp.diag(H)
    return jnp.log(pivots * jnp.where(is_clear, 1, jnp.nan)).sum()
