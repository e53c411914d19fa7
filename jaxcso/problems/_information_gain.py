"""Bayesian experimental design."""

from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp

from jaxcso._core import checks, trees
from jaxcso._core.partition import Tree, split
from jaxcso._tracing.questions import lacks_derivative
from jaxcso._tracing.traced import Traced
from jaxcso.cso._pooling import Tally, merge
from jaxcso.cso._problem import CSOProblem

Experiment = tuple[Tree, chex.PRNGKey]  # a theta from the prior, and the key of its outcome


def information_gain(
    log_likelihood: Callable[[Tree, Tree, Tree], Any],
    sample_prior: Callable[[chex.PRNGKey], Tree],
    sample_outcome: Callable[[chex.PRNGKey, Tree, Tree], Tree],
    *,
    score_function: bool = False,
    log_prior: Callable[[Tree], Any] | None = None,
    proposal: Callable[[chex.PRNGKey, Tree, Tree, Tree], tuple[Tree, Any]] | None = None,
    contrastive: bool = False,
    log_proposal: Callable[[Tree, Tree, Tree], Any] | None = None,
) -> CSOProblem:
    r"""Minus the expected information gain of a design, for Bayesian experimental design.

    .. math::

        F(x) = \mathbb{E}_{\theta, y} \left[
            \log \mathbb{E}_{\theta'}\, p(y \mid \theta', x) - \log p(y \mid \theta, x)
        \right]

    :math:`x` is the design and :math:`p` the likelihood. :math:`\theta` and :math:`\theta'` are independent draws from
    the prior, and the outcome :math:`y` is drawn under :math:`\theta`. A proposal :math:`q` draws :math:`\theta'` in
    the prior's place, with the weight :math:`\text{prior}(\theta')/q(\theta')`.

    xi is :math:`\theta` with the key of its outcome, and eta is :math:`\theta'`. Few inner samples overstate the gain.
    If :math:`y` is impossible under all of them, the estimate is infinite.

    Args:
        log_likelihood: ``log_likelihood(design, theta, outcome) -> scalar``: the log-density or log-probability, with
            every term that depends on the design.
        sample_prior: ``sample_prior(key) -> theta``.
        sample_outcome: ``sample_outcome(key, design, theta) -> outcome``.
        score_function: Set it if any part of the outcome is discrete, or is otherwise not differentiable in the design.
            The design's effect on the outcome then enters through the gradient of ``log_likelihood``, at more
            variance. The set of possible outcomes must not depend on the design.
        log_prior: ``log_prior(theta) -> scalar``, normalised. A proposal needs it.
        proposal: ``proposal(key, design, theta, outcome) -> (draw, its normalised log density)``. The inner thetas then
            come from it, with importance weights. The nearer it is to the posterior, the fewer are needed; with the
            posterior itself, one has no bias. It must cover the posterior's support. ``theta`` is the one that
            generated the outcome, which is a good start for a Laplace fit. It is not differentiated.
        contrastive: Counts the generating theta among the m inner ones. For :func:`jaxcso.bsgd` and :func:`jaxcso.saa`
            on independent draws, minus the expected value is then a lower bound on the gain, where otherwise it is an
            upper bound. Without a proposal it is at most ``log(m + 1)``. The trackers refuse it.
        log_proposal: ``log_proposal(design, theta, outcome) -> scalar``: the proposal's log density at this theta. The
            contrastive bound needs it with a proposal, which then must not use the generating theta.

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
        Goda, Hironaka, Kitade and Foster, `Unbiased MLMC Stochastic Gradient-Based Optimization of Bayesian
        Experimental Designs <https://arxiv.org/abs/2005.08414>`__, SIAM Journal on Scientific Computing, 2022.

        Foster, Jankowiak, O'Meara, Teh and Rainforth, `A Unified Stochastic Gradient Approach to Designing
        Bayesian-Optimal Experiments <https://proceedings.mlr.press/v108/foster20a.html>`__, AISTATS 2020.
    """
    checks.function("log_likelihood", log_likelihood, "design", "theta", "outcome")
    checks.function("sample_prior", sample_prior, "key")
    checks.function("sample_outcome", sample_outcome, "key", "design", "theta")
    checks.function("log_prior", log_prior, "theta", optional=True)
    checks.function("proposal", proposal, "key", "design", "theta", "outcome", optional=True)
    checks.function("log_proposal", log_proposal, "design", "theta", "outcome", optional=True)
    checks.instance("contrastive", contrastive, bool, "True or False")
    if proposal is not None and log_prior is None:
        raise ValueError(
            "proposal needs log_prior, to weigh its draws. Pass log_prior(theta), the prior's log density."
        )
    if proposal is not None and contrastive and log_proposal is None:
        raise ValueError(
            "contrastive=True weighs the generating theta as if the proposal had drawn it, and so needs its density "
            "there. Pass log_proposal(design, theta, outcome), or leave out one of the two."
        )
    if proposal is None and log_proposal is not None:
        raise ValueError("log_proposal is the density of a proposal, but proposal is None. Pass both or neither.")

    def sample_outer(key: chex.PRNGKey) -> Experiment:
        prior_key, outcome_key = jax.random.split(key)
        return sample_prior(prior_key), outcome_key

    def outcome_of(design: Tree, xi: Experiment) -> Tree:
        true_theta, key = xi
        return sample_outcome(key, _held(design) if score_function else design, true_theta)

    def log_likelihood_under(design: Tree, xi: Experiment, theta: Tree) -> jax.Array:
        return checks.scalar("log_likelihood", log_likelihood(design, theta, outcome_of(design, xi)), "sum")

    def weighted_log_likelihood(design: Tree, xi: Experiment, key: chex.PRNGKey) -> jax.Array:
        """log p(y | theta') + log p(theta') - log q(theta'), whose mean is p(y) for any fixed q."""
        assert proposal is not None and log_prior is not None
        true_theta, fixed_design, outcome = xi[0], _held(design), _held(outcome_of(design, xi))
        theta, log_density = _checked_proposal(proposal(key, fixed_design, true_theta, outcome), true_theta)
        if contrastive:
            _require_blind(lambda true_theta: proposal(key, fixed_design, true_theta, outcome), true_theta)
        prior = checks.scalar("log_prior", log_prior(theta), "sum")
        # Outside the prior's support the weight is 0, and the likelihood may be NaN.
        theta = jax.tree.map(lambda drawn, true: jnp.where(prior == -jnp.inf, true, drawn), theta, true_theta)
        return log_likelihood_under(design, xi, theta) + prior - log_density

    def inner(design: Tree, xi: Experiment, eta: Tree) -> Tree:
        value = (log_likelihood_under if proposal is None else weighted_log_likelihood)(design, xi, eta)
        return (value, Tally(jnp.ones((), trees.wide_dtype(value.dtype)))) if contrastive else value

    def with_true_theta(design: Tree, xi: Experiment, own: jax.Array, pooled: tuple[jax.Array, Tally]) -> jax.Array:
        """The log-mean-exp of the m inner values and the generating theta's."""
        if log_proposal is not None and log_prior is not None:
            log_density = log_proposal(_held(design), xi[0], _held(outcome_of(design, xi)))
            own = (
                own
                + checks.scalar("log_prior", log_prior(xi[0]), "sum")
                - checks.scalar("log_proposal", log_density, "sum")
            )
        log_mean, m = pooled
        return merge(problem, log_mean, own, 1 / (m.total + 1))

    def lost_information(design: Tree, xi: Experiment, pooled: Tree) -> jax.Array:
        true_theta, key = xi
        own = log_likelihood_under(design, xi, true_theta)
        log_evidence = with_true_theta(design, xi, own, pooled) if contrastive else pooled
        if score_function:
            # The likelihood ratio: its value is 1, and its gradient is the score.
            return (log_evidence - own) * jnp.exp(own - jax.lax.stop_gradient(own))
        _require_derivative(lambda design: sample_outcome(key, design, true_theta), design)
        return log_evidence - own

    problem = CSOProblem(
        sample_outer=sample_outer,
        # A proposal needs the design, so its draw waits for the inner function.
        sample_inner=lambda key, xi: sample_prior(key) if proposal is None else key,
        inner=inner,
        outer=lost_information,
        pool="logmeanexp",
    )
    return problem


def _held(tree: Tree) -> Tree:
    floats, skeleton = split(tree)
    return skeleton.fill(jax.lax.stop_gradient(floats))


def _checked_proposal(result: Any, like: Tree) -> tuple[Tree, jax.Array]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"proposal returned {checks.describe(result)}. Return the pair (draw, its log density).")
    got, wanted = (jax.tree.map(jnp.shape, theta) for theta in (result[0], like))
    if got != wanted:
        raise ValueError(f"proposal returned a draw of shape {got}. Give it the shape of sample_prior's: {wanted}.")
    if jnp.shape(result[1]) != ():
        raise ValueError(f"proposal returned a log density of shape {jnp.shape(result[1])}. Sum it over the entries.")
    return result[0], checks.scalar("proposal", result[1])


def _require_blind(propose: Callable[[Tree], Tree], true_theta: Tree) -> None:
    if any(Traced(propose, true_theta).dependencies(barriers=())):
        raise ValueError(
            "proposal uses the theta that generated the outcome, and contrastive=True then gives no lower bound. "
            "Fit the proposal from the design and the outcome alone, or leave out contrastive."
        )


def _require_derivative(simulate: Callable[[Tree], Tree], design: Tree) -> None:
    """Refuses an outcome that moves with the design in a way that differentiation cannot see."""
    floats, skeleton = split(design)

    if any(lacks_derivative(lambda floats: simulate(skeleton.fill(floats)), floats)):
        raise ValueError(
            "sample_outcome returns a value that depends on the design but has no derivative in it, as a discrete "
            "outcome does, so the gradient would be wrong. Pass score_function=True."
        )
