"""The settings of the convergence theorems in Hu, Zhang, Chen and He (NeurIPS 2020), ready to run.

The theorems count steps t from 1, and optax from 0. They guarantee rates; a tuned Adam is often faster in practice.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxcso._core import checks
from jaxcso._core.partition import Tree
from jaxcso._core.protocol import Estimator
from jaxcso.cso._problem import CSOProblem
from jaxcso.cso.methods import _bsgd, _bspiderboost
from jaxcso.running._run import run
from jaxcso.running._state import Result
from jaxcso.transforms._links import project

__all__ = ["Recipe", "bspiderboost", "convex", "strongly_convex", "weakly_convex"]


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """The arguments of :func:`jaxcso.run` that a theorem fixes.

    Attributes:
        estimator: The estimator, with the theorem's batch sizes.
        optimizer: SGD with ``step_size``, then the projection if there is one.
        steps: T.
        output: ``"average"`` or ``"random"``.
        weights: The weights of the output, or ``None`` for equal ones.
        step_size: The schedule of step sizes.
    """

    estimator: Estimator
    optimizer: optax.GradientTransformation
    steps: int
    output: str
    weights: Callable[[Any], Any] | None
    step_size: Callable[[Any], Any]

    def run(self, x0: Tree, *, key: jax.Array, **options: Any) -> Result:
        """Runs the recipe. The options go to :func:`jaxcso.run`; ``steps`` or ``budget`` replaces T."""
        defaults: dict[str, Any] = {"output": self.output, "weights": self.weights}
        defaults["steps"] = None if "budget" in options else self.steps
        return run(self.estimator, self.optimizer, x0, key=key, **(defaults | options))


def strongly_convex(
    problem: CSOProblem,
    *,
    steps: int,
    strong_convexity: float,
    smoothness: float,
    smooth_outer: bool = True,
    projection: Callable[[Tree], Tree] | None = None,
) -> Recipe:
    r"""BSGD for a strongly convex objective, with the average of the iterates as its output.

    Step :math:`t` moves x by :math:`\gamma_t` times the estimate of :func:`jaxcso.bsgd` on one outer point with
    :math:`m_t` inner draws:

    .. math::

        \gamma_t = \frac{1}{\mu (t + c)}, \qquad c = \max\left(\frac{4 S^2}{\mu^2} - 1,\ 0\right), \qquad m_t = t

    After :math:`T` steps, the gap to the minimum is of order :math:`\log(T)/T`.

    Args:
        problem: The problem.
        steps: :math:`T`.
        strong_convexity: :math:`\mu`, of the objective.
        smoothness: :math:`S`, of the objective.
        smooth_outer: Whether the outer function is smooth. If it is only Lipschitz, :math:`m_t = t^2`.
        projection: The projection onto the feasible set.

    Example:
        >>> recipe = jaxcso.recipes.strongly_convex(nested_problem, steps=300, strong_convexity=2.0, smoothness=4.0)
        >>> result = recipe.run(jnp.zeros(5), key=jax.random.key(0))
        >>> int(result.history["samples"][-1]) == sum(t + 1 for t in range(1, 301))
        True

    References:
        Hu, Zhang, Chen and He, `Biased Stochastic First-Order Methods for Conditional Stochastic Optimization and
        Applications in Meta Learning <https://arxiv.org/abs/2002.10790>`__, NeurIPS 2020.
    """
    mu = checks.positive("strong_convexity", strong_convexity)
    shift = jnp.maximum(4 * (checks.positive("smoothness", smoothness) / mu) ** 2 - 1, 0)
    estimator = _growing(problem, steps, 1 if smooth_outer else 2)
    return _recipe(estimator, lambda count: 1 / (mu * (_t(count) + shift)), steps, "average", projection)


def convex(
    problem: CSOProblem,
    *,
    steps: int,
    scale: float = 1.0,
    smooth_outer: bool = True,
    projection: Callable[[Tree], Tree] | None = None,
) -> Recipe:
    r"""BSGD for a convex objective, with the average of the iterates as its output.

    Step :math:`t` moves x by :math:`\gamma_t` times the estimate of :func:`jaxcso.bsgd` on one outer point with
    :math:`m_t` inner draws:

    .. math::

        \gamma_t = \frac{c}{\sqrt{T}}, \qquad m_t = \lceil \sqrt{t} \rceil

    After :math:`T` steps, the gap to the minimum is of order :math:`1/\sqrt{T}`.

    Args:
        problem: The problem.
        steps: :math:`T`.
        scale: :math:`c`. The bound is least near the distance to the solution over the size of the gradients.
        smooth_outer: Whether the outer function is smooth. If it is only Lipschitz, :math:`m_t = t`.
        projection: The projection onto the feasible set.

    Example:
        >>> float(jaxcso.recipes.convex(nested_problem, steps=400, scale=0.5).step_size(0))
        0.025

    References:
        Hu, Zhang, Chen and He, `Biased Stochastic First-Order Methods for Conditional Stochastic Optimization and
        Applications in Meta Learning <https://arxiv.org/abs/2002.10790>`__, NeurIPS 2020.
    """
    estimator = _growing(problem, steps, 0.5 if smooth_outer else 1)
    step_size = checks.positive("scale", scale) / math.sqrt(steps)
    return _recipe(estimator, lambda _: step_size, steps, "average", projection)


def weakly_convex(
    problem: CSOProblem,
    *,
    steps: int,
    scale: float = 1.0,
    smooth_outer: bool = True,
    inner_samples: int | None = None,
    projection: Callable[[Tree], Tree] | None = None,
) -> Recipe:
    r"""BSGD for a weakly convex objective, with a random iterate as its output.

    It has the steps and batches of :func:`convex`. With ``inner_samples``, the inner batch is fixed and the step size
    :math:`\gamma_t` falls instead. Either way, an iterate's chance is proportional to its step size:

    .. math::

        \gamma_t = \frac{c}{\sqrt{T}} \quad \text{or} \quad \gamma_t = \frac{c}{\sqrt{t}}, \qquad
        \Pr(\text{output} = x_t) = \frac{\gamma_t}{\gamma_1 + \dots + \gamma_T}

    Judge the output by :func:`jaxcso.moreau_stationarity`.

    Args:
        problem: The problem.
        steps: :math:`T`.
        scale: :math:`c`.
        smooth_outer: As for :func:`convex`. It has no effect with ``inner_samples``.
        inner_samples: A fixed number of inner draws, or ``None`` for a growing one.
        projection: The projection onto the feasible set.

    Example:
        >>> jaxcso.recipes.weakly_convex(nested_problem, steps=400, scale=0.1, inner_samples=20).output
        'random'

    References:
        Hu, Zhang, Chen and He, `Biased Stochastic First-Order Methods for Conditional Stochastic Optimization and
        Applications in Meta Learning <https://arxiv.org/abs/2002.10790>`__, NeurIPS 2020.
    """
    if inner_samples is None:
        recipe = convex(problem, steps=steps, scale=scale, smooth_outer=smooth_outer, projection=projection)
        return dataclasses.replace(recipe, output="random")
    scale, estimator = checks.positive("scale", scale), _bsgd.bsgd(problem, inner_samples=inner_samples)
    recipe = _recipe(estimator, lambda count: scale / jnp.sqrt(_t(count)), steps, "random", projection)
    return dataclasses.replace(recipe, weights=recipe.step_size)


def bspiderboost(
    problem: CSOProblem,
    *,
    accuracy: float,
    outer_lipschitz: float,
    inner_lipschitz: float,
    outer_smoothness: float,
    inner_smoothness: float,
    inner_deviation: float,
    initial_gap: float,
) -> Recipe:
    r"""BSpiderBoost's settings for a given expected gradient norm, at a uniformly random iterate.

    It takes :math:`T` steps of size :math:`1/(2S)`. :math:`N_1`, :math:`N_2`, :math:`q` and :math:`m` are the arguments
    of :func:`jaxcso.bspiderboost`, and every count is rounded up:

    .. math::

        S &= S_g L_f + S_f L_g^2, \qquad T = 128 S \Delta/\epsilon^2 \\
        N_1 &= 120 (L_f L_g/\epsilon)^2, \qquad q = \sqrt{N_1}, \qquad N_2 = 2q \\
        m &= 120 (L_g S_f \sigma_g/\epsilon)^2

    Args:
        problem: The problem.
        accuracy: :math:`\epsilon`, the gradient norm to reach.
        outer_lipschitz: :math:`L_f`, the Lipschitz constant of the outer function.
        inner_lipschitz: :math:`L_g`, the Lipschitz constant of the inner function.
        outer_smoothness: :math:`S_f`, the Lipschitz constant of the outer function's gradient.
        inner_smoothness: :math:`S_g`, the Lipschitz constant of the inner function's Jacobian.
        inner_deviation: :math:`\sigma_g`, the standard deviation of the inner values.
        initial_gap: :math:`\Delta`: the objective at the start minus its least value, or a bound on that.

    Example:
        >>> jaxcso.recipes.bspiderboost(
        ...     nested_problem, accuracy=1.0, outer_lipschitz=1.0, inner_lipschitz=1.0, outer_smoothness=1.0,
        ...     inner_smoothness=0.0, inner_deviation=0.5, initial_gap=2.0,
        ... ).estimator
        bspiderboost(inner_samples=30, outer_samples=22, stratified=False, refresh_samples=120, period=11)

    References:
        Hu, Zhang, Chen and He, `Biased Stochastic First-Order Methods for Conditional Stochastic Optimization and
        Applications in Meta Learning <https://arxiv.org/abs/2002.10790>`__, NeurIPS 2020.
    """
    eps, gap = checks.positive("accuracy", accuracy), checks.positive("initial_gap", initial_gap)
    l_f, l_g = (
        checks.positive("outer_lipschitz", outer_lipschitz),
        checks.positive("inner_lipschitz", inner_lipschitz),
    )
    s_f = checks.positive("outer_smoothness", outer_smoothness, or_zero=True)
    s_g = checks.positive("inner_smoothness", inner_smoothness, or_zero=True)
    sigma = checks.positive("inner_deviation", inner_deviation, or_zero=True)
    smoothness = checks.positive("The smoothness from outer_smoothness and inner_smoothness", s_g * l_f + s_f * l_g**2)
    refresh_samples = math.ceil(120 * (l_f * l_g / eps) ** 2)
    period = math.ceil(math.sqrt(refresh_samples))
    estimator = _bspiderboost.bspiderboost(
        problem,
        inner_samples=max(1, math.ceil(120 * (l_g * s_f * sigma / eps) ** 2)),
        refresh_samples=refresh_samples,
        outer_samples=2 * period,
        period=period,
    )
    return _recipe(
        estimator, lambda _: 1 / (2 * smoothness), math.ceil(128 * smoothness * gap / eps**2), "random", None
    )


def _t(count: Any) -> jax.Array:
    return jnp.asarray(count, float) + 1  # a float, since its square soon overflows an int


def _growing(problem: CSOProblem, steps: int, power: float) -> Estimator:
    """BSGD with m_t = ceil(t^power), also past T if the run is extended."""
    checks.count("steps", steps)
    grow = {0.5: jnp.sqrt, 1: jnp.asarray, 2: jnp.square}[power]
    # Stored samples are drawn whole, so ask for no more of them than the run needs.
    cap = math.ceil(steps**power) if getattr(problem, "sample_inner_batch", None) else checks.LARGEST_COUNT
    return _bsgd.bsgd(problem, inner_samples=lambda count: grow(_t(count)), max_inner_samples=cap)


def _recipe(
    estimator: Estimator,
    step_size: Callable[[Any], Any],
    steps: int,
    output: str,
    projection: Callable[[Tree], Tree] | None,
) -> Recipe:
    optimizer = optax.sgd(step_size) if projection is None else optax.chain(optax.sgd(step_size), project(projection))
    return Recipe(estimator, optimizer, checks.count("steps", steps), output, None, step_size)
