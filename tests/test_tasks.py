import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcso
from tests.support import (
    KEY,
    assert_close,
    assert_mean,
    descent,
    estimate,
    gradients,
    lower_bound,
    quadratic,
    temporary_bytes,
)

TARGETS = np.array([-1.0, 0.0, 2.0, 3.0, 6.0])


def maml(target):
    def loss(x, y, batch):
        return jnp.sum((y - target) ** 2) / 2

    problem = jaxcso.BilevelProblem(loss, lambda *point: (loss(*point), {"target": target}), lambda x: x, has_aux=True)
    return jaxcso.itd(problem, descent(3, 0.1))


@pytest.mark.parametrize("chunk_size", [None, 1, 2])
def test_the_mean_over_a_batch_with_the_worst_residual(chunk_size):
    gradient, _, info = estimate(jaxcso.over_tasks(maml, batch=TARGETS, chunk_size=chunk_size), 1.0)
    assert_close((gradient, info.value), (0.531441 * (1 - 2), 0.531441 * np.mean((1 - TARGETS) ** 2) / 2))
    assert_close((info.inner_residual, info.extras["target"], info.samples), (0.729 * 5, 2, 0))


def test_proximal_maml_over_sampled_tasks():
    def proximal(target):
        problem = jaxcso.BilevelProblem(
            lambda x, y, batch: (y - target) ** 2 / 2 + (y - x) ** 2 / 2,
            lambda x, y, batch: (y - target) ** 2 / 2,
            lambda x: x,
        )
        return jaxcso.aid(problem, descent(1, 0.5), steps=1, inexact=True)

    estimator = jaxcso.over_tasks(proximal, lambda key: 3 + jax.random.normal(key), tasks=4)
    samples = gradients(estimator, 1.0, 2000)
    assert_mean(samples, (1 - 3) / 4, resolves=0.02)
    assert_mean((samples + 0.5) ** 2, 1 / 16 / 4, resolves=0.003)  # four independent tasks


@pytest.mark.slow
def test_each_task_has_its_own_key_and_draws_add_up():
    estimator = jaxcso.over_tasks(lambda task: jaxcso.bsgd(lower_bound(), inner_samples=4), jax.random.uniform, tasks=8)
    assert_mean((gradients(estimator, 0.0, 2000) + 1) ** 2, 1 / 8, resolves=0.02)
    assert estimate(estimator, 0.0)[2].samples == estimator.mean_samples(np.arange(2)) == 8 * (1 + 5)


def test_a_nan_residual_is_not_lost_in_the_maximum():
    estimator = jaxcso.over_tasks(maml, batch=np.array([0.0, np.nan, 1.0]), chunk_size=2)
    assert np.isnan(estimate(estimator, 1.0)[2].inner_residual)


@pytest.mark.slow
def test_chunks_bound_the_memory():
    few, many = (
        temporary_bytes(jaxcso.over_tasks(maml, jax.random.normal, tasks=tasks, chunk_size=4), jnp.ones(10_000))
        for tasks in (8, 800)
    )
    assert many < 1.1 * few


@pytest.mark.parametrize(
    "estimator",
    [
        jaxcso.soba(quadratic(), step_size=0.1),
        jaxcso.darts(quadratic(), step_size=0.1),
        jaxcso.amigo(quadratic(), descent(), steps=1, step_size=0.1),
        jaxcso.aid(quadratic(), descent(), steps=1, warm_start=True, inexact=True),
        jaxcso.pzobo(quadratic(), descent(warm_start=True)),
        jaxcso.bsgd(lower_bound(), inner_samples=lambda count: count + 1, max_inner_samples=9),
    ],
    ids=lambda estimator: estimator.name,
)
def test_a_stateful_estimator_is_refused(estimator):
    with pytest.raises(ValueError, match=f"{estimator.name}.*stateful.*carry_state=True.*itd"):
        jaxcso.over_tasks(lambda task: estimator, batch=TARGETS)
    with pytest.raises(ValueError, match=r"refresh is .*stateful"):
        jaxcso.spider(estimator, estimator, period=2)


def test_a_batch_may_be_traced():
    def gradient(targets):
        estimator = jaxcso.over_tasks(maml, batch=targets)
        return estimator.estimate(KEY, 1.0, estimator.init(1.0))[0]

    assert_close(jax.jit(jax.vmap(gradient))(np.stack([TARGETS, TARGETS + 1])), -0.531441 * np.array([1, 2]))


def fold(target):
    """Each step halves the distance of y from x + target."""
    problem = jaxcso.BilevelProblem(
        lambda x, y, batch: (y - x - target) ** 2 / 2, lambda x, y, batch: y**2 / 2, lambda x: jnp.zeros(())
    )
    return jaxcso.aid(problem, descent(1, 0.5, warm_start=True), steps=1, inexact=True)


@pytest.mark.slow
@pytest.mark.parametrize(("chunk_size", "devices"), [(None, 1), (2, 1), (None, 4), (2, 2)])
def test_each_task_carries_its_own_warm_start(chunk_size, devices):
    estimator = jaxcso.over_tasks(fold, batch=TARGETS, chunk_size=chunk_size, carry_state=True)
    mesh = jax.make_mesh((devices,), ("devices",), devices=jax.devices("cpu")[:devices]) if devices > 1 else None
    result = jaxcso.run(estimator, optax.sgd(0.5), 1.0, key=KEY, steps=3, mesh=mesh)
    x, y = 1.0, np.zeros(5)
    for _ in range(3):
        y = (y + x + TARGETS) / 2
        x, residual = x - 0.5 * y.mean(), np.abs(y - x - TARGETS).max()
    assert_close((result.params, result.estimator_state.y, result.history["inner_residual"][-1]), (x, y, residual))
    assert estimator.stateful


def tally(task, **options):
    """Its state adds up the task, and its solve is capped for large tasks."""

    def estimate(key, x, state):
        return task * x, state + task, jaxcso.Info(jnp.sum(x), 1, inner_capped=task > 5)

    return jaxcso.Estimator(lambda x: jnp.zeros(()), estimate, **options)


def test_carried_states_are_saved(tmp_path):
    estimator, optimizer = jaxcso.over_tasks(tally, batch=TARGETS[:4], carry_state=True), optax.sgd(0.1)
    jaxcso.run(estimator, optimizer, 1.0, key=KEY, steps=3, checkpoint=tmp_path)
    rows = []
    result = jaxcso.run(
        estimator, optimizer, 1.0, key=KEY, steps=4, checkpoint=tmp_path, callback=lambda *row: rows.append(row)
    )
    assert len(rows) == 1
    assert_close((result.params, result.estimator_state), (0.9**4, 4 * TARGETS[:4]))


def test_chunks_bound_the_memory_of_the_gradients_when_states_are_carried():
    few, many = (
        temporary_bytes(jaxcso.over_tasks(tally, batch=np.ones(n), chunk_size=4, carry_state=True), jnp.ones(10_000))
        for n in (8, 800)
    )
    assert many < 1.1 * few


@pytest.mark.slow
def test_a_carried_schedule_counts_its_draws():
    def growing(task):
        return jaxcso.bsgd(lower_bound(), inner_samples=lambda count: count + 1, max_inner_samples=9)

    estimator = jaxcso.over_tasks(growing, batch=TARGETS, carry_state=True)
    result = jaxcso.run(estimator, optax.sgd(0.1), 0.0, key=KEY, budget=5 * (2 + 3 + 4))
    assert (result.steps, result.history["samples"][-1]) == (3, 45)


def test_sampled_tasks_cannot_carry_a_state_or_ignore_their_key():
    with pytest.raises(ValueError, match=r"carry_state is True, and sample_task.*Pass the tasks as batch"):
        jaxcso.over_tasks(fold, jax.random.normal, tasks=2, carry_state=True)
    with pytest.raises(ValueError, match=r"sample_task.*same draw"):
        jaxcso.over_tasks(maml, lambda key: np.random.default_rng(0).normal(), tasks=2).init(0.0)


def test_one_capped_task_shows():
    _, _, info = estimate(jaxcso.over_tasks(tally, batch=TARGETS, chunk_size=2), 1.0)
    assert (info.inner_capped, info.linear_capped) == (1, None)


def test_only_given_tasks_of_deterministic_estimators_are_deterministic():
    def exact(task):
        return tally(task, deterministic=True)

    assert jaxcso.over_tasks(exact, batch=TARGETS).deterministic
    assert not jaxcso.over_tasks(tally, batch=TARGETS).deterministic
    assert not jaxcso.over_tasks(exact, jax.random.normal, tasks=2).deterministic
