"""Bayesian experimental design."""

from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp

from jaxcso._backend.tracing import Traced
from jaxcso._core import checks
from jaxcso._core.partition import Tree, split
from jaxcso.cso._problem import CSOProblem


def information_gain(
    log_likelihood: Callable[[Tree, Tree, Tree], Any],
    sample_prior: Callable[[chex.PRNGKey], Tree],
    sample_outcome: Callable[[chex.PRNGKey, Tree, Tree], Tree],
    *,
    score_function: bool = False,
) -> CSOProblem:
    """Minus a design's expected information gain: ``F = E[log p(y | design) - log p(y | theta, design)]``.

    xi is a theta from the prior with the key of its outcome y. eta is another theta, and the log-mean-exp of y's
    log-likelihoods under those stands for ``log p(y | design)``. Few inner samples overstate the gain. If y is
    impossible under all of them, the estimate is infinite.

    Args:
        log_likelihood: ``log_likelihood(design, theta, outcome) -> scalar``: the log-density or log-probability, with
            every term that depends on the design.
        sample_prior: ``sample_prior(key) -> theta``.
        sample_outcome: ``sample_outcome(key, design, theta) -> outcome``.
        score_function: Set it if any part of the outcome is discrete, or is otherwise not differentiable in the design.
            The design's effect on the outcome then enters through the gradient of ``log_likelihood``, at more
            variance. The set of possible outcomes must not depend on the design.

    Example:
        Two measurements share one budget of precision. The best design is ``sqrt(log 3) = 1.048``.

        >>> def gains(design):
        ...     return jnp.sqrt(jnp.array([jnp.exp(-design**2), 1.5 * (1 - jnp.exp(-design**2))]))
        >>> problem = jaxcso.problems.information_gain(
        ...     log_likelihood=lambda design, theta, y: -jnp.sum((y - gains(design) * theta) ** 2) / 2,
        ...     sample_prior=lambda key: jax.random.normal(key, (2,)),
        ...     sample_outcome=lambda key, design, theta: gains(design) * theta + jax.random.normal(key, (2,)),
        ... )
        >>> estimator = jaxcso.jackknife(problem, inner_samples=32, outer_samples=32)
        >>> result = jaxcso.run(estimator, optax.sgd(0.1), 1.5, key=jax.random.key(0), steps=4000, output="average")
        >>> bool(abs(result.params - 1.048) < 0.05)
        True

    References:
        Goda, Hironaka, Kitade and Foster, Unbiased MLMC Stochastic Gradient-Based Optimization of Bayesian Experimental
        Designs, SIAM Journal on Scientific Computing, 2022.
    """
    checks.function("log_likelihood", log_likelihood, "design", "theta", "outcome")
    checks.function("sample_prior", sample_prior, "key")
    checks.function("sample_outcome", sample_outcome, "key", "design", "theta")

    def sample_outer(key: chex.PRNGKey) -> tuple[Tree, chex.PRNGKey]:
        prior_key, outcome_key = jax.random.split(key)
        return sample_prior(prior_key), outcome_key

    def log_likelihood_under(design: Tree, xi: tuple[Tree, chex.PRNGKey], theta: Tree) -> jax.Array:
        true_theta, key = xi
        floats, skeleton = split(design)
        outcome = sample_outcome(
            key, skeleton.fill(jax.lax.stop_gradient(floats)) if score_function else design, true_theta
        )
        return checks.scalar("log_likelihood", log_likelihood(design, theta, outcome))

    def lost_information(design: Tree, xi: tuple[Tree, chex.PRNGKey], log_evidence: jax.Array) -> jax.Array:
        true_theta, key = xi
        own = log_likelihood_under(design, xi, true_theta)
        if score_function:
            # The likelihood ratio: its value is 1, and its gradient is the score.
            return (log_evidence - own) * jnp.exp(own - jax.lax.stop_gradient(own))
        _require_derivative(lambda design: sample_outcome(key, design, true_theta), design)
        return log_evidence - own

    return CSOProblem(
        sample_outer=sample_outer,
        sample_inner=lambda key, xi: sample_prior(key),
        inner=log_likelihood_under,
        outer=lost_information,
        pool="logmeanexp",
    )


def _require_derivative(simulate: Callable[[Tree], Tree], design: Tree) -> None:
    """Refuses an outcome that moves with the design in a way that differentiation cannot see."""
    floats, skeleton = split(design)

    def outcome(floats: Tree) -> Tree:
        return simulate(skeleton.fill(floats))

    moves = Traced(outcome, floats).dependencies()
    has_derivative = Traced(lambda tangent: jax.jvp(outcome, (floats,), (tangent,))[1], floats).dependencies()
    if any(moved and not derived for moved, derived in zip(moves, has_derivative, strict=True)):
        raise ValueError(
            "sample_outcome returns a value that depends on the design but has no derivative in it, as a discrete "
            "outcome does, so the gradient would be wrong. Pass score_function=True."
        )
