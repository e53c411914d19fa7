import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcso
from tests.support import CURVATURE, KEY, assert_close, descent, quadratic

LBFGS = optax.lbfgs()
BACKTRACKING = optax.lbfgs(linesearch=optax.scale_by_backtracking_linesearch(20, store_grad=True))


def exact(function, solves=None):
    def estimate(key, x, state):
        if solves is not None:
            jax.debug.callback(lambda x: solves.append(x), x)
        value, gradient = jax.value_and_grad(function)(x)
        return gradient, state, jaxcso.Info(value, 2)

    return jaxcso.Estimator(lambda x: (), estimate, deterministic=True)


def rosenbrock(x):
    return 1 + 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2


@pytest.mark.slow
def test_the_steps_are_those_of_optax_with_no_estimate_to_spare(float64):
    @jax.jit
    def step(x, state):
        value, gradient = jax.value_and_grad(rosenbrock)(x)
        updates, state = LBFGS.update(gradient, state, x, value=value, grad=gradient, value_fn=rosenbrock)
        return x + updates, state

    x = x0 = jnp.array([-1.2, 1.0])
    state, trials, solves = LBFGS.init(x), [], []
    for _ in range(25):
        x, state = step(x, state)
        trials.append(int(state[-1].info.num_linesearch_steps))
    result = jaxcso.run(exact(rosenbrock, solves), LBFGS, x0, key=KEY, steps=25)
    jax.effects_barrier()
    assert_close(result.params, x, 1e-7)
    assert max(trials) > 1
    # One at the start, and one more at a point that was not the first trial.
    assert len(solves) == 1 + sum(trials) + sum(count > 1 for count in trials[:-1])
    assert (result.history["estimates"].sum(), result.history["samples"][-1]) == (len(solves), 2 * len(solves))


CASES = {
    "valley": (rosenbrock, [-1.2, 1.0], [1, 1]),
    "zero at zero": (lambda x: x @ (jnp.array([1.0, 30.0]) * x), [1.0, 1.0], [0, 0]),
    "nan beyond": (lambda x: jnp.sum(10 * x - jnp.log(x)), [0.5, 0.7], [0.1, 0.1]),
    "tiny": (lambda x: 1e-6 * jnp.sum((x - 3) ** 2), [1.0, 2.0], [3, 3]),
    "too tiny to move x": (lambda x: 1e-12 * jnp.sum((x - 3) ** 2), [1.0, 2.0], [3, 3]),
    "kink": (lambda x: jnp.abs(x[0] - 0.3) + (x[1] - 1) ** 2, [1.0, 2.0], [0.3, 1]),
    "at the minimum": (lambda x: x @ x, [0.0, 0.0], [0, 0]),
}


@pytest.mark.slow
@pytest.mark.parametrize("x64", [False, True])
def test_running_on_past_convergence_changes_nothing_and_costs_nothing(x64):
    functions, starts, minimisers = zip(*CASES.values(), strict=True)

    def solve(case, x0):
        return jaxcso.run(exact(lambda x: jax.lax.switch(case, functions, x)), LBFGS, x0, key=KEY, steps=300)

    with jax.enable_x64(x64):
        results = jax.vmap(solve)(jnp.arange(len(CASES)), jnp.array(starts))
    np.testing.assert_allclose(results.params, minimisers, atol=1e-5 if x64 else 1e-2)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((results.history, results.optimizer_state[0])))
    assert not np.asarray(results.history["estimates"])[:, 200:].any()


@pytest.mark.slow
@pytest.mark.parametrize(("x64", "promotion"), [(True, "standard"), (False, "strict")])
def test_narrow_parameters_and_strict_promotion(x64, promotion):
    estimator = exact(lambda x: jnp.cosh(x["w"].astype(float) - 1))
    with jax.enable_x64(x64), jax.numpy_dtype_promotion(promotion):
        assert_close(jaxcso.run(estimator, LBFGS, {"w": jnp.float32(3)}, key=KEY, steps=30).params, {"w": 1}, 1e-3)


@pytest.mark.slow
def test_a_start_that_is_not_finite_is_a_divergence():
    with pytest.raises(jaxcso.Failed, match=r"at step 0\. The update.*not finite") as caught:
        jaxcso.run(exact(jnp.log), LBFGS, -1.0, key=KEY, steps=3)
    assert caught.value.result.last_params == -1


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
def test_a_search_whose_values_and_gradients_disagree_fails(unit):
    def solve(shift, **options):
        def estimate(key, x, state):
            return unit * 2 * (x - 1 - shift), state, jaxcso.Info(unit * (1 + jnp.sum((x - 1) ** 2)), 1)

        estimator = jaxcso.Estimator(lambda x: (), estimate, deterministic=True)
        return jaxcso.run(estimator, LBFGS, jnp.array([-2.0, -1.0]), key=KEY, steps=30, **options)

    swept = jax.vmap(solve)(jnp.array([0, 1e-5, 3.0, -10.0]))
    assert swept.doubts["line_search"].tolist() == [False, False, True, True]
    assert_close(swept.params, np.array([[1, 1, np.nan, np.nan]] * 2).T, 1e-3)
    assert np.isfinite(swept.last_params).all()
    if unit == 1:
        with pytest.raises(jaxcso.Failed, match="line search stalled where the gradient is not zero"):
            solve(3.0)


@pytest.mark.slow
def test_a_failed_trial_shortens_the_step_and_fails_the_run_only_if_it_bars_the_way():
    def solve(wall):
        def estimate(key, x, state):
            value, gradient = jax.value_and_grad(lambda x: 100 + jnp.logaddexp(x - 3, 3 - x))(x)
            info = jaxcso.Info(value, 1, doubts={"beyond": x > wall})
            return jnp.where(x > wall, jnp.nan, gradient), state, info

        return jaxcso.run(jaxcso.Estimator(lambda x: (), estimate, deterministic=True), LBFGS, 0.0, key=KEY, steps=60)

    swept = jax.vmap(solve)(jnp.array([3.2, 2.5]))
    assert swept.doubts["beyond"].tolist() == [False, True]
    assert_close(swept.params, np.array([3, np.nan]), 1e-2)


@pytest.mark.slow
def test_a_search_after_momentum_forgets_it_when_it_points_uphill():
    optimizer = optax.chain(optax.sgd(1.0, momentum=0.9), optax.scale_by_backtracking_linesearch(15))
    estimator = exact(lambda x: jnp.sum((x / CURVATURE - 1) ** 2 + 0.1 * (x / CURVATURE - 1) ** 4))
    assert_close(jaxcso.run(estimator, optimizer, jnp.zeros(3), key=KEY, steps=300).params, CURVATURE, 1e-2)


def warm_started(steps):
    problem = quadratic(outer_loss=lambda x, y, batch: 1 + jnp.sum((y - 1) ** 2) / 2)
    return dataclasses.replace(
        jaxcso.aid(problem, descent(steps, warm_start=True), steps=3, inexact=True), deterministic=True
    )


@pytest.mark.slow
@pytest.mark.parametrize(("optimizer", "inner_steps"), [(LBFGS, 8), (BACKTRACKING, 60)], ids=["zoom", "backtracking"])
def test_a_warm_start_follows_the_search_even_if_its_solves_are_short(optimizer, inner_steps):
    result = jaxcso.run(warm_started(inner_steps), optimizer, jnp.zeros(3), key=KEY, steps=100)
    assert_close((result.params, result.estimator_state.y), (CURVATURE, np.ones(3)), 5e-3)
    assert result.history["estimates"][-1] == 0


@pytest.mark.slow
def test_a_search_goes_on_from_a_result_or_a_save(tmp_path):
    estimator = warm_started(60)

    def run(steps, **options):
        return jaxcso.run(estimator, LBFGS, jnp.zeros(3), key=KEY, steps=steps, progress=True, **options)

    first, whole = run(5, checkpoint=tmp_path), run(8)
    chex.assert_trees_all_equal(run(8, resume=first), run(8, checkpoint=tmp_path), whole)


def test_refusals():
    with pytest.raises(ValueError, match=r"line search.*deterministic=True"):
        jaxcso.run(dataclasses.replace(exact(jnp.cos), deterministic=False), LBFGS, 1.0, key=KEY, steps=1)
    with pytest.raises(ValueError, match=r"projects after L-BFGS or a line search.*Parametrise"):
        jaxcso.run(exact(jnp.cos), optax.chain(LBFGS, jaxcso.project(jnp.abs)), 1.0, key=KEY, steps=1)
