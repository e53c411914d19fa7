"""Meta-learning: the mean of any estimator over tasks."""

from collections.abc import Callable
from typing import Any

import jax

from jaxcso._backend import batching, samplers
from jaxcso._backend.batching import LazyStack, Maximum
from jaxcso._backend.building import build_estimator
from jaxcso._core import checks, trees
from jaxcso._core.partition import Skeleton, Tree, strongly_typed
from jaxcso._core.protocol import (
    Cued,
    EmptyState,
    Estimate,
    Estimator,
    Info,
    Restarting,
    cued,
    example_estimator,
    halves,
)

_WORST_OF_TASKS = ("inner_residual", "linear_residual", "inner_capped", "linear_capped", "error", "doubts")


def over_tasks(
    make_estimator: Callable[[Tree], Estimator],
    sample_task: Callable[[jax.Array], Tree] | None = None,
    *,
    tasks: int | None = None,
    batch: Tree = None,
    chunk_size: int | None = None,
    carry_state: bool = False,
) -> Estimator:
    """The mean of ``make_estimator(task)`` over sampled tasks, or over a given batch of them.

    Each task has its own key, and nothing passes from one task to another. ``info`` holds the mean value and extras,
    the total of the draws, and the *largest* residuals and error of any task. One task that fails fails the estimate.

    Args:
        make_estimator: ``make_estimator(task) -> Estimator``. It may be ``stateful`` only with ``carry_state``.
        sample_task: ``sample_task(key) -> task``.
        tasks: How many tasks to sample in a step.
        batch: Tasks stacked on a leading axis, in place of ``sample_task`` and ``tasks``.
        chunk_size: How many tasks to process at once. By default, as many as fit.
        carry_state: Whether each task of ``batch`` keeps its own state, such as a warm start, from step to step. The
            state is then the tasks' states, stacked. Otherwise every task starts each step from ``init``.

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
    checks.instance("carry_state", carry_state, bool, "True or False")
    if carry_state and sample_task is not None:
        raise ValueError(
            "carry_state is True, and sample_task makes new tasks at every step, which have no state to carry. "
            "Pass the tasks as batch, or leave carry_state out."
        )
    if sample_task is None:
        batch, count = checks.stacked("batch", batch)
    else:
        count = checks.count("tasks", tasks)
    task_draws = 0 if sample_task is None else 1

    def draw(key: jax.Array) -> Cued:
        task_key, estimate_key = jax.random.split(key)
        drawn = None if sample_task is None else batching.draw_many(sample_task, task_key, count, for_mesh=True)
        return Cued((drawn, estimate_key))

    def read(drawn: Any) -> LazyStack:
        return LazyStack.given(batch, count) if sample_task is None else LazyStack.drawn(sample_task, drawn, count)

    def init(x: Tree, skeleton: Skeleton) -> Any:
        samplers.require_fresh_draws("sample_task", sample_task)
        if not carry_state:
            return EmptyState()

        def init_task(index: jax.Array) -> Any:
            state = jax.tree.map(strongly_typed, make_estimator(trees.row(batch, index)).init(skeleton.fill(x)))
            return state.staggered(index.astype(float) / count) if isinstance(state, Restarting) else state

        return batching.collect(init_task, LazyStack.computed(lambda index: index, count), chunk_size)

    def apply(cue: Cued, x: Tree, skeleton: Skeleton, state: Any) -> Estimate:
        drawn, key = cue.draws
        step_tasks, params = read(drawn), skeleton.fill(x)

        def estimate_task(item: tuple[Tree, jax.Array, Any]) -> tuple[Tree, Any]:
            task, task_key, own = item
            estimator = make_estimator(task)
            draw_task, apply_task = halves(estimator)
            own = own if carry_state else estimator.init(params)
            gradient, own, info = apply_task(cued(draw_task(task_key), cue.report), params, own)
            worst = Maximum({name: getattr(info, name) for name in _WORST_OF_TASKS})
            terms = skeleton.select(gradient), info.value, info.samples, info.extras, worst
            return terms, own if carry_state else state

        def take(index: Any) -> tuple[Tree, jax.Array, Any]:
            return step_tasks.take(index), jax.random.fold_in(key, index), trees.row(state, index)

        means, states = batching.mean_and_stack(estimate_task, LazyStack.computed(take, count), chunk_size)
        gradient, value, samples, extras, worst = means
        return gradient, states, Info(value, count * (samples + task_draws), extras=extras, **worst.value)

    example = example_estimator(make_estimator, lambda: read(draw(jax.random.key(0)).draws[0]).take(0))
    if example.stateful and not carry_state:
        raise ValueError(
            f"make_estimator returned {example!r}, which is stateful: it is only right when its state is carried, and "
            "each task starts afresh. Pass the tasks as batch with carry_state=True, or use a method without a warm "
            "start or a schedule, such as itd, aid or pzobo."
        )
    name, settings, per_task = f"over_tasks({example.name or 'Estimator'})", example.settings, example.mean_samples
    return build_estimator(
        name,
        {**settings, "tasks": count},
        init=init,
        draw=draw,
        apply=apply,
        samples=None if per_task is None else lambda counts: count * (per_task(counts) + task_draws),
        stateful=example.stateful,
        deterministic=sample_task is None and example.deterministic,
    )
