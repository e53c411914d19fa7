"""Meta-learning: the mean of any estimator over tasks."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcso._backend import batching
from jaxcso._backend.batching import LazyStack, Maximum
from jaxcso._backend.building import build_estimator
from jaxcso._core import checks
from jaxcso._core.doubts import CAPS
from jaxcso._core.partition import Skeleton, Tree
from jaxcso._core.protocol import Doubts, EmptyState, Estimate, Estimator, Info, check_estimator

_WORST_OF_TASKS = ("inner_residual", "linear_residual", *CAPS)


def over_tasks(
    make_estimator: Callable[[Tree], Estimator],
    sample_task: Callable[[jax.Array], Tree] | None = None,
    *,
    tasks: int | None = None,
    batch: Tree = None,
    chunk_size: int | None = None,
) -> Estimator:
    """The mean of ``make_estimator(task)`` over sampled tasks, or over a given batch of them.

    Each task has its own key and starts from ``init``, so nothing passes from one task to another. ``info`` holds the
    mean value and extras, the total of the draws, and the *largest* residuals of any task.

    Args:
        make_estimator: ``make_estimator(task) -> Estimator``. It must not be ``stateful``.
        sample_task: ``sample_task(key) -> task``.
        tasks: How many tasks to sample in a step.
        batch: Tasks stacked on a leading axis, in place of ``sample_task`` and ``tasks``.
        chunk_size: How many tasks to process at once. By default, as many as fit.

    Example:
        Three steps of MAML towards each task's target.

        >>> def adapt_to(target):
        ...     loss = lambda x, y, batch: (y - target) ** 2 / 2
        ...     problem = jaxcso.BilevelProblem(loss, loss, inner_init=lambda x: x)
        ...     return jaxcso.itd(problem, jaxcso.InnerLoop(optax.sgd(0.1), steps=3))
        >>> estimator = jaxcso.over_tasks(adapt_to, batch=jnp.array([-1.0, 1.0]))
        >>> gradient, _, _ = estimator.estimate(jax.random.key(0), 1.0, estimator.init(1.0))
        >>> round(float(gradient), 4)
        0.5314
    """
    checks.function("make_estimator", make_estimator, "task")
    checks.function("sample_task", sample_task, "key", optional=True)
    chunk_size = checks.optional_count("chunk_size", chunk_size)
    if (sample_task is None) == (batch is None) or (sample_task is None) != (tasks is None):
        given = [
            name for name, v in {"sample_task": sample_task, "tasks": tasks, "batch": batch}.items() if v is not None
        ]
        raise ValueError(
            f"over_tasks got {' and '.join(given) or 'no tasks'}. Pass either sample_task with tasks=N, or batch alone."
        )
    if sample_task is None:
        batch, count = checks.stacked("batch", batch)
    else:
        count = checks.count("tasks", tasks)
    task_draws = 0 if sample_task is None else 1

    def draw(key: jax.Array) -> tuple[Any, jax.Array]:
        task_key, estimate_key = jax.random.split(key)
        drawn = None if sample_task is None else batching.draw_many(sample_task, task_key, count, for_mesh=True)
        return drawn, estimate_key

    def read(drawn: Any) -> LazyStack:
        return LazyStack.given(batch, count) if sample_task is None else LazyStack.drawn(sample_task, drawn, count)

    def apply(draws: tuple[Any, jax.Array], x: Tree, skeleton: Skeleton, state: EmptyState) -> Estimate:
        drawn, key = draws
        step_tasks, params = read(drawn), skeleton.fill(x)

        def estimate_task(item: tuple[Tree, jax.Array]) -> Tree:
            task, task_key = item
            estimator = make_estimator(task)
            gradient, _, info = estimator.estimate(task_key, params, estimator.init(params))
            residuals = Maximum({name: getattr(info, name) for name in _WORST_OF_TASKS})
            return skeleton.select(gradient), info.value, info.samples, residuals, info.extras

        items = LazyStack.computed(lambda index: (step_tasks.take(index), jax.random.fold_in(key, index)), count)
        gradient, value, samples, residuals, extras = batching.mean(estimate_task, items, chunk_size)
        return gradient, state, Info(value, count * (samples + task_draws), extras=extras, **residuals.value)

    def review(key: jax.Array, x0: Tree, x: Tree, skeleton: Skeleton, state: Any, history: dict[str, Any]) -> Doubts:
        drawn, key = draw(key)
        step_tasks = read(drawn)

        def clears_task(index: jax.Array) -> Maximum:
            estimator, task_key = make_estimator(step_tasks.take(index)), jax.random.fold_in(key, index)
            assert estimator.review is not None
            doubts = estimator.review(task_key, skeleton.fill(x0), skeleton.fill(x), None, history)
            return Maximum(jax.tree.map(jnp.logical_not, doubts))

        # The history has the largest residuals of any task, so a doubt stands only if they are too large for all.
        cleared = batching.mean(clears_task, LazyStack.computed(lambda index: index, count), chunk_size)
        return {name: flag == 0 for name, flag in cleared.value.items()}

    example = _example_estimator(make_estimator, lambda: read(draw(jax.random.key(0))[0]).take(0))
    name, settings, per_task = f"over_tasks({example.name or 'Estimator'})", example.settings, example.mean_samples
    return build_estimator(
        name,
        {**settings, "tasks": count},
        init=lambda x, skeleton: EmptyState(),
        draw=draw,
        apply=apply,
        samples=None if per_task is None else count * (float(np.mean(per_task(np.zeros(1, int)))) + task_draws),
        deterministic=sample_task is None and example.deterministic,
        review=None if example.review is None else review,
    )


def _example_estimator(make_estimator: Callable[[Tree], Estimator], make_task: Callable[[], Tree]) -> Estimator:
    """The estimator of an abstract task, good only for reading its attributes."""
    made = []
    jax.eval_shape(lambda: made.append(make_estimator(make_task())))
    check_estimator("The result of make_estimator", made[0])
    if made[0].stateful:
        raise ValueError(
            f"make_estimator returned {made[0]!r}, which is stateful: it is only right when its state is carried, and "
            "each task starts afresh. Use a method without a warm start or a schedule, such as itd, aid or pzobo."
        )
    return made[0]
