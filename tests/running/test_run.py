import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcso
from tests.support import KEY, assert_close, assert_mean, descent, lower_bound, quadratic

BSGD = jaxcso.bsgd(lower_bound(), inner_samples=3, outer_samples=2)
ADAM = optax.adam(0.05)
UP = optax.sgd(-1.0)
# With UP, x_t = x_0 + t.
COUNTING = jaxcso.Estimator(lambda x: (), lambda key, x, state: (jnp.ones_like(x), state, jaxcso.Info(x, 3)))


def noisy_pzobo():
    problem = quadratic(
        inner_loss=lambda x, y, batch: quadratic().inner_loss(x + batch, y, None),
        sample_inner=lambda key: jax.random.normal(key, (3,)),
    )
    return jaxcso.pzobo(problem, descent(3, warm_start=True), smoothing=0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "x0"), [(BSGD, jnp.zeros(())), (noisy_pzobo(), jnp.ones(3))], ids=["bsgd", "pzobo"]
)
def test_run_the_chain_and_a_hand_written_loop_agree(estimator, x0):
    steps, chain = 300, optax.chain(jaxcso.as_transform(estimator, KEY), ADAM)

    def by_hand(carry, t):
        x, state, optimizer_state = carry
        gradient, state, info = estimator.estimate(jax.random.fold_in(KEY, t), x, state)
        updates, optimizer_state = ADAM.update(gradient, optimizer_state)
        return (x + updates, state, optimizer_state), info.value

    def by_chain(carry, _):
        updates, state = chain.update(None, carry[1], carry[0])
        return (carry[0] + updates, state), state[0].info.value

    hand, values = jax.lax.scan(by_hand, (x0, estimator.init(x0), ADAM.init(x0)), jnp.arange(steps))
    chained, chained_values = jax.lax.scan(by_chain, (x0, chain.init(x0)), length=steps)
    result = jaxcso.run(estimator, ADAM, x0, key=KEY, steps=steps)
    assert_close((result.params, result.estimator_state, result.optimizer_state), hand, 1e-4)
    assert_close((result.history["value"], chained_values, chained[0]), (values, values, hand[0]), 1e-4)


@pytest.mark.slow
def test_works_inside_jit_and_under_vmap_over_seeds_and_rates():
    def solve(key, rate):
        return jaxcso.run(BSGD, optax.sgd(rate), 0.0, key=key, steps=20, output="average")

    keys, rates = jax.random.split(KEY, 2), jnp.array([0.1, 0.2])
    swept = jax.jit(jax.vmap(jax.vmap(solve, (None, 0)), (0, None)))(keys, rates)
    alone = solve(keys[1], 0.1)
    assert_close(jax.tree.map(lambda leaf: leaf[1, 0], swept), alone)
    assert len(set(swept.params.ravel().tolist())) == 4


def test_recording_progress_and_the_style_of_key_change_nothing(capsys):
    plain = jaxcso.run(BSGD, ADAM, 0.0, key=KEY, steps=600, record_every=7)
    shown = jaxcso.run(BSGD, ADAM, 0.0, key=jax.random.PRNGKey(0), steps=600, record_every=7, progress=True)
    chex.assert_trees_all_equal(shown, plain)
    assert "600/600" in capsys.readouterr().err
    assert jaxcso.run(BSGD, ADAM, 0.0, key=KEY, steps=600, record_every=300).params == plain.params


def test_history_has_a_row_after_each_interval_and_after_the_last_step():
    def evaluate(x, state):
        return {"x": x, "nested": {"pair": jnp.stack([x, -x])}}

    history = jaxcso.run(COUNTING, UP, 0.0, key=KEY, steps=11, record_every=4, evaluate=evaluate).history
    steps = np.array([4, 8, 11])
    expected = {"step": steps, "samples": 3 * steps, "value": steps - 1, "x": steps, "gradient_norm": np.ones(3)}
    assert_close(history, expected | {"nested": {"pair": np.stack([steps, -steps], 1)}}, 0)


def test_the_gradients_norm_is_recorded_unless_the_user_has_taken_its_name():
    x0 = {"a": jnp.full(3, 2.0), "b": jnp.full(3, 1.0, jnp.bfloat16), "c": -1.0}
    estimator = jaxcso.Estimator(lambda x: (), lambda key, x, state: (x, state, jaxcso.Info(0.0, 1)))
    assert jaxcso.run(estimator, optax.sgd(0.5), x0, key=KEY, steps=3).history["gradient_norm"].tolist() == [4, 2, 1]
    own = jaxcso.run(COUNTING, UP, 0.0, key=KEY, steps=2, evaluate=lambda x, state: {"gradient_norm": -x})
    assert own.history["gradient_norm"].tolist() == [-1, -2]


def test_evaluate_runs_only_for_the_rows():
    calls = []

    def evaluate(x, state):
        jax.debug.callback(lambda x: calls.append(int(x)), x)
        return x

    history = jaxcso.run(
        COUNTING, UP, 0.0, key=KEY, steps=1000, record_every=600, evaluate=evaluate, progress=True
    ).history
    jax.effects_barrier()
    assert calls == history["evaluate"].tolist() == [600, 1000]


@pytest.mark.slow
def test_auxiliary_outputs_and_residuals_reach_the_history():
    problem = quadratic(outer_loss=lambda x, y, batch: (y @ y / 2, {"accuracy": (y > 0.3).mean()}), has_aux=True)
    history = jaxcso.run(jaxcso.aid(problem, descent(), steps=3), optax.sgd(0.0), jnp.ones(3), key=KEY, steps=2).history
    assert {"inner_residual", "linear_residual", "negative_curvature"} < history.keys()
    assert_close(history["accuracy"], np.full(2, 2 / 3))


def test_a_long_run_has_a_bounded_history_and_counts_and_averages_exactly():
    many = jaxcso.Estimator(lambda x: (), lambda key, x, state: (jnp.zeros_like(x), state, jaxcso.Info(x, 30_001)))
    late_jump = optax.stateless(lambda updates, x: 1001.0 - x)
    result = jaxcso.run(many, late_jump, -499_000.0, key=KEY, steps=500_000, output="average")
    assert len(result.history["step"]) == 500
    assert result.history["samples"][-1] == np.float32(500_000 * 30_001)
    assert abs(result.params - (1001 - 500_001 / 500_000)) < 1e-3  # without compensation it stalls 15 short


@pytest.mark.slow
def test_memory_does_not_grow_with_the_steps():
    def memory(steps):
        run = jax.jit(lambda key: jaxcso.run(BSGD, ADAM, 0.0, key=key, steps=steps, output="average"))
        analysis = run.lower(KEY).compile().memory_analysis()
        return analysis.temp_size_in_bytes + analysis.output_size_in_bytes

    assert memory(10**6) == memory(10**7) < 10**6


def test_the_average_is_over_the_points_where_gradients_were_taken():
    result = jaxcso.run(COUNTING, UP, 0.0, key=KEY, steps=4, output="average")
    assert (result.params, result.last_params) == (1.5, 4)
    weighted = jaxcso.run(COUNTING, UP, 0.0, key=KEY, steps=4, output="average", weights=lambda count: count)
    assert_close(weighted.params, 14 / 6)


@pytest.mark.parametrize("weights", [None, lambda count: count], ids=["equal", "weighted"])
def test_the_random_iterate_has_the_stated_law(weights):
    choose = jax.vmap(
        lambda key: jaxcso.run(COUNTING, UP, 0.0, key=key, steps=4, output="random", weights=weights).params
    )
    chosen = choose(jax.random.split(KEY, 4000))[:, None] == np.arange(5)
    assert_mean(
        chosen, np.array([1, 1, 1, 1, 0]) / 4 if weights is None else np.array([0, 1, 2, 3, 0]) / 6, resolves=0.04
    )


@pytest.mark.parametrize(("output", "record_every"), [("average", None), ("random", 70)])
def test_a_resumed_run_is_the_unbroken_one(output, record_every):
    def run(steps, resume=None):
        return jaxcso.run(
            BSGD, ADAM, 0.0, key=KEY, steps=steps, output=output, record_every=record_every, resume=resume
        )

    resumed = run(1210, run(605))
    chex.assert_trees_all_equal(resumed, run(1210))
    chex.assert_trees_all_equal(run(1210, resumed), resumed)


def test_resuming_with_another_interval_keeps_the_rows():
    first = jaxcso.run(COUNTING, UP, 0.0, key=KEY, steps=3, record_every=2)
    resume = jax.jit(lambda first: jaxcso.run(COUNTING, UP, 0.0, key=KEY, steps=11, record_every=5, resume=first))
    assert resume(first).history["step"].tolist() == [2, 3, 5, 10, 11]


def test_an_interrupted_long_run_resumes_to_a_smaller_total():
    long = jaxcso.run(COUNTING, UP, 0.0, key=KEY, steps=20)
    long = dataclasses.replace(long, spacing=dataclasses.replace(long.spacing, every=1000))
    assert jaxcso.run(COUNTING, UP, 0.0, key=KEY, steps=40, resume=long).history["step"][-1] == 40


def test_resume_refuses_another_kind_of_run():
    first = jaxcso.run(COUNTING, UP, 0.0, key=KEY, steps=3)
    for changes, message in [
        ({"steps": 2}, "steps is 2, and resume has made 3"),
        ({"x0": jnp.zeros(2)}, r"params is float32\[\] there and float32\[2\] here"),
        ({"optimizer": ADAM}, "optimizer_state.* is absent there"),
        ({"output": "average"}, "output.* is absent there"),
        ({"evaluate": lambda x, state: {"x": x}}, "same evaluate"),
    ]:
        with pytest.raises(ValueError, match=message):
            jaxcso.run(COUNTING, **{"optimizer": UP, "x0": 0.0, "steps": 6} | changes, key=KEY, resume=first)


def test_a_budget_buys_whole_steps():
    result = jaxcso.run(BSGD, ADAM, 0.0, key=KEY, budget=4807)
    assert (result.steps, result.history["samples"][-1]) == (600, 4800)


def test_float64_runs_under_strict_promotion(float64):
    problem = jaxcso.CSOProblem(
        jax.random.normal, jaxcso.deterministic(lambda key, xi: xi), lambda x, xi, eta: x, lambda x, xi, mean: mean**2
    )
    with jax.numpy_dtype_promotion("strict"):
        result = jaxcso.run(jaxcso.bsgd(problem, inner_samples=2), optax.sgd(0.25), jnp.ones(()), key=KEY, steps=2)
    assert (result.params, result.params.dtype) == (0.25, jnp.float64)


def test_the_optimizer_is_handed_the_value():
    square = jaxcso.Estimator(lambda x: (), lambda key, x, state: (2 * x, state, jaxcso.Info(x**2, 1)))
    assert jaxcso.run(square, optax.polyak_sgd(), 8.0, key=KEY, steps=3).params == 1


def test_a_host_sampler_is_called_once_a_step_and_in_order():
    batches = iter(range(100))

    def next_batch(key):
        return jax.experimental.io_callback(lambda: np.float32(next(batches)), jnp.zeros(()), ordered=True)

    estimator = jaxcso.bsgd(lower_bound(sample_outer=next_batch, outer=lambda z, xi, u: xi + 0 * u), inner_samples=1)
    assert jaxcso.run(estimator, UP, 0.0, key=KEY, steps=4).history["value"].tolist() == [0, 1, 2, 3]
    assert next(batches) == 4
