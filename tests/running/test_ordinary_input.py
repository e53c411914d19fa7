"""Optimizers, settings and arguments that a user may well bring."""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcso
from tests.support import KEY, assert_close, lower_bound, quadratic

SQUARE = jaxcso.Estimator(lambda x: (), lambda key, x, state: (2 * x, state, jaxcso.Info(x @ x, 1)))
X0, SGD = jnp.array([1.0, -2.0]), optax.sgd(0.1)
OPTIMIZERS = {
    "MultiSteps": optax.MultiSteps(optax.sgd(0.1), 2),
    "sam": optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01)),
    "sam in a chain": optax.chain(optax.clip(1.0), optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01))),
    "opaque sam": optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01), opaque_mode=True),
    "key": optax.noisy_sgd(0.1, key=jax.random.key(1)),
    "sophia": optax.contrib.sophia(0.1),
    "schedule-free": optax.contrib.schedule_free_sgd(0.1),
}


def by_hand(name, steps=4, meant=False):
    optimizer = OPTIMIZERS[name]
    extras = {"opaque sam": {"grad_fn": lambda x, _: 2 * x}, "sophia": {"obj_fn": lambda x: x @ x}}.get(name, {})

    def step(_, carry):
        updates, state = optimizer.update(2 * carry[0], carry[1], carry[0], **extras)
        return carry[0] + updates, state

    x, state = jax.lax.fori_loop(0, steps, step, (X0, optimizer.init(X0)))
    return optax.contrib.schedule_free_eval_params(state, x) if meant and name == "schedule-free" else x


def run(estimator=SQUARE, optimizer=SGD, x0=X0, steps=4, **options):
    return jaxcso.run(estimator, optimizer, x0, key=KEY, steps=steps, **options)


@pytest.mark.parametrize("name", list(OPTIMIZERS)[:5])
def test_an_outer_optimizer_takes_its_own_steps(name):
    assert_close(run(optimizer=OPTIMIZERS[name]).params, by_hand(name))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_inner_optimizer_takes_its_own_steps(name):
    problem = quadratic(inner_loss=lambda x, y, batch: y @ y, inner_init=lambda x: X0)
    y = jaxcso.solve_inner(problem, jaxcso.InnerLoop(OPTIMIZERS[name], 4), 0.0, KEY)
    assert_close(y, by_hand(name, meant=True))


def test_an_optimizers_key_is_saved(tmp_path):
    run(optimizer=OPTIMIZERS["key"], steps=3, checkpoint=tmp_path)
    rows = []
    resumed = run(optimizer=OPTIMIZERS["key"], checkpoint=tmp_path, callback=lambda row, result: rows.append(row))
    assert len(rows) == 1
    assert_close(resumed.params, by_hand("key"))


def test_the_other_optimizers_say_what_to_do():
    with pytest.raises(ValueError, match=r"lookahead.*Pass the optimizer that it wraps"):
        run(optimizer=optax.lookahead(SGD, 2, 0.5))
    with pytest.raises(ValueError, match=r"sophia.*Hessian.*optax.adam"):
        run(optimizer=OPTIMIZERS["sophia"])


def test_a_schedule_free_optimizer_gives_the_point_that_it_means():
    result = run(optimizer=OPTIMIZERS["schedule-free"])
    meant = optax.contrib.schedule_free_eval_params(result.optimizer_state, result.last_params)
    assert_close((result.last_params, result.params), (by_hand("schedule-free"), meant))
    assert np.abs(meant - result.last_params).min() > 0.01


@pytest.mark.parametrize("steps", [4, 5])
def test_sam_gives_its_last_point_before_a_step_uphill(steps):
    result = run(optimizer=OPTIMIZERS["sam"], steps=steps, evaluate=lambda x, state: x)
    assert_close((result.params, result.history["evaluate"][-1]), (by_hand("sam", 4),) * 2)
    assert_close(result.last_params, by_hand("sam", steps))


def test_a_schedule_free_optimizer_may_have_only_some_leaves():
    pair = jaxcso.Estimator(lambda x: (), lambda key, x, state: (optax.tree.add(x, x), state, jaxcso.Info(0.0, 1)))
    optimizer = optax.partition({0: OPTIMIZERS["schedule-free"], 1: SGD}, (0, 1))
    assert_close(
        run(pair, optimizer, (X0, X0)).params, (run(optimizer=OPTIMIZERS["schedule-free"]).params, run().params)
    )


def test_a_python_int_in_x0_is_refused_and_an_array_of_integers_passes_through():
    estimator = jaxcso.Estimator(
        lambda x: (), lambda key, x, state: ({**x, "w": 2 * x["w"]}, state, jaxcso.Info(0.0, 1))
    )
    with pytest.raises(TypeError, match=r"x0 has the Python int 0 at \['b'\].*Write 0\.0"):
        run(estimator, x0={"w": X0, "b": 0})
    assert run(estimator, x0={"w": X0, "b": jnp.int32(7)}).params["b"] == 7


def injected(rate):
    return optax.inject_hyperparams(optax.sgd)(rate)


def test_a_new_injected_rate_takes_effect_on_resuming(tmp_path):
    first = run(optimizer=injected(0.1), steps=1, checkpoint=tmp_path)
    slower = injected(0.05)
    for way in ({"resume": first}, {"checkpoint": tmp_path}):
        assert_close(run(optimizer=slower, steps=2, **way).params, 0.8 * 0.9 * X0)


def test_parameters_named_hyperparams_are_not_taken_for_injected_rates():
    Pair = collections.namedtuple("Pair", "hyperparams")
    estimator = jaxcso.Estimator(lambda x: (), lambda key, x, state: (x, state, jaxcso.Info(0.0, 1)))
    options = {"estimator": estimator, "optimizer": OPTIMIZERS["schedule-free"], "output": "average"}
    first = run(x0=Pair(X0), steps=2, **options)
    assert_close(run(x0=Pair(0 * X0), resume=first, **options), run(x0=Pair(X0), **options))


def test_a_rate_set_in_the_state_is_kept(tmp_path):
    optimizer = injected(0.1)
    first = run(optimizer=optimizer, steps=1)
    state = optax.tree.set(first.optimizer_state, learning_rate=jnp.float32(0.25))
    run(optimizer=optimizer, steps=2, resume=dataclasses.replace(first, optimizer_state=state), checkpoint=tmp_path)
    assert_close(run(optimizer=optimizer, steps=3, checkpoint=tmp_path).params, 0.8 * 0.5 * 0.5 * X0)


@pytest.mark.slow
@pytest.mark.parametrize("output", ["average", "random"])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_strict_promotion(output, dtype, float64):
    options = {"x0": X0.astype(dtype), "output": output, "weights": lambda count: count * count}
    expected = run(**options).params
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert run(**options).params.tolist() == expected.tolist()


def test_a_transfer_guard(tmp_path):
    with jax.transfer_guard("disallow"):
        first = run(SQUARE, x0=np.asarray(X0), steps=2)
        result = run(SQUARE, resume=first, checkpoint=tmp_path)
    assert_close(result.params, 0.8**4 * X0)


@pytest.mark.parametrize("costs", [lambda counts: 3, lambda counts: counts + 1])
def test_an_endless_budget_is_refused_without_adding_up_its_steps(costs):
    calls = []
    estimator = dataclasses.replace(SQUARE, mean_samples=lambda counts: calls.append(1) or costs(counts))
    with pytest.raises(ValueError, match=r"budget is 1e\+30, which pays for more than"):
        run(estimator, steps=None, budget=1e30)
    assert len(calls) == 2


def test_weights_that_overflow_are_refused_before_the_first_step():
    unrunnable = jaxcso.Estimator(lambda x: pytest.fail("the run began"), SQUARE.estimate)
    for weights in (lambda count: (count + 1) ** 2, lambda count: jnp.abs(count * count * count) / 2):
        with pytest.raises(ValueError, match=r"weights overflows a 32-bit integer.*floats"):
            run(unrunnable, steps=50_000, output="average", weights=weights)


def test_an_overflow_that_changes_no_weight_is_harmless():
    result = run(steps=2000, output="average", weights=lambda count: jnp.where(count < 2, count**3, 0))
    assert_close(result.params, 0.8 * X0)


def test_the_batch_schedule_is_tried_up_to_the_last_step_before_the_first():
    def mean_samples(counts):
        raise ValueError(f"tried {counts.min()} to {counts.max()}")

    with pytest.raises(ValueError, match="tried 0 to 999999"):
        run(dataclasses.replace(SQUARE, mean_samples=mean_samples), steps=10**6)


@pytest.mark.slow
def test_a_batch_schedule_may_be_swept():
    def samples(first):
        estimator = jaxcso.bsgd(lower_bound(), inner_samples=lambda count: first + count, max_inner_samples=8)
        return run(estimator, x0=0.0, steps=2).history["samples"][-1]

    assert jax.vmap(samples)(jnp.array([1, 3])).tolist() == [5, 9]


def test_replacing_a_part_of_an_estimator_keeps_run_and_estimate_in_agreement():
    halved = dataclasses.replace(
        SQUARE, estimate=lambda *a: SQUARE.estimate(*a), draw=lambda key: key, apply=SQUARE.estimate
    )

    def doubled(key, x, state):
        return 4 * x, state, jaxcso.Info(x @ x, 1)

    for changed in (dataclasses.replace(halved, estimate=doubled), dataclasses.replace(halved, apply=doubled)):
        assert_close((run(changed, steps=1).params, changed.estimate(KEY, X0, ())[0]), (0.6 * X0, 4 * X0))
    assert dataclasses.replace(halved, name="renamed").apply is halved.apply
