"""Model-agnostic meta-learning, with one adaptation step."""

from collections.abc import Callable
from typing import Any

import chex
import jax

from jaxcso._backend import batching
from jaxcso._backend.batching import LazyStack
from jaxcso._core import checks, trees
from jaxcso._core.partition import Tree, split
from jaxcso.cso._problem import CSOProblem


def maml(
    loss: Callable[[Tree, Tree], Any],
    sample_task: Callable[[chex.PRNGKey], Tree],
    sample_point: Callable[[chex.PRNGKey, Tree], Tree],
    *,
    step_size: float,
    first_order: bool = False,
    query_samples: int = 1,
    has_aux: bool = False,
) -> CSOProblem:
    r"""MAML as a nested expectation: the query loss after one gradient step on the expected support loss.

    .. math::

        F(w) = \mathbb{E}_{\tau, q}\, \ell\big(w - \alpha\, \mathbb{E}_{s \mid \tau} \nabla \ell(w, s),\ q\big)

    :math:`w` holds the parameters and :math:`\tau` is a task. :math:`s` and :math:`q` are a support point and a query
    point of that task.

    xi is ``(task, query points)``, and eta is a support point. So an estimator's ``inner_samples`` is the size of the
    support set. For several steps, or to adapt part of a model, use :func:`jaxcso.over_tasks` with :func:`jaxcso.itd`.

    Args:
        loss: :math:`\ell`: ``loss(params, point) -> scalar``, for one point.
        sample_task: ``sample_task(key) -> task``.
        sample_point: ``sample_point(key, task) -> point``.
        step_size: :math:`\alpha`.
        first_order: Whether to stop the gradient through the support gradient (first-order MAML).
        query_samples: The query points of a task. With their task they count as one draw.
        has_aux: Whether ``loss`` returns ``(scalar, dict)``. The dict's mean over the query points is reported.

    Example:
        >>> problem = jaxcso.problems.maml(
        ...     loss=lambda w, point: (w - point) ** 2 / 2,
        ...     sample_task=lambda key: 3 + jax.random.normal(key),
        ...     sample_point=lambda key, task: task + jax.random.normal(key),
        ...     step_size=0.1,
        ... )
        >>> estimator = jaxcso.bsgd(problem, inner_samples=5, outer_samples=8)
        >>> result = jaxcso.run(estimator, optax.sgd(0.5), 0.0, key=jax.random.key(0), steps=2000, output="average")
        >>> round(float(result.params), 1)
        3.0

    References:
        Finn, Abbeel and Levine, `Model-Agnostic Meta-Learning for Fast Adaptation of Deep Networks
        <https://proceedings.mlr.press/v70/finn17a.html>`__, ICML 2017.
    """
    checks.function("loss", loss, "params", "point")
    checks.function("sample_task", sample_task, "key")
    checks.function("sample_point", sample_point, "key", "task")
    step_size, queries = checks.positive("step_size", step_size), checks.count("query_samples", query_samples)

    def mean_loss(params: Tree, points: Tree) -> tuple[jax.Array, dict[str, Any]]:
        def at(point: Tree) -> tuple[jax.Array, dict[str, Any]]:
            return batching.call_in_lane(lambda: checks.scalar_and_extras("loss", loss(params, point), has_aux), params)

        losses = batching.map_items(at, points, jax.tree.leaves(points)[0].shape[0])
        return jax.tree.map(lambda leaf: leaf.mean(axis=0), losses)

    def sample_outer(key: chex.PRNGKey) -> tuple[Tree, Tree]:
        task_key, query_key = jax.random.split(key)
        task = sample_task(task_key)
        query = LazyStack.computed(lambda index: sample_point(jax.random.fold_in(query_key, index), task), queries)
        return task, query.stack()

    def adapt(params: Tree, xi: Tree, support: Tree) -> Tree:
        w, skeleton = split(params)
        gradient = jax.grad(lambda w: mean_loss(skeleton.fill(w), support)[0])(w)
        return trees.add_scaled(w, -step_size, jax.lax.stop_gradient(gradient) if first_order else gradient)

    def query_loss(params: Tree, xi: tuple[Tree, Tree], adapted: Tree) -> Any:
        value, extras = mean_loss(split(params)[1].fill(adapted), xi[1])
        return (value, extras) if has_aux else value

    return CSOProblem(
        sample_outer=sample_outer,
        sample_inner=lambda key, xi: sample_point(key, xi[0]),
        inner=lambda params, xi, point: adapt(
            params, xi, jax.tree.map(lambda leaf: jax.numpy.asarray(leaf)[None], point)
        ),
        outer=query_loss,
        inner_mean=adapt,
        has_aux=has_aux,
    )
