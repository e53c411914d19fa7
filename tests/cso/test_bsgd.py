import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcso
from tests.support import KEY, assert_close, assert_mean, estimate, gradients, lower_bound, temporary_bytes


def log_mean_exp_problem(shift=0.0):
    """F = E log E exp(x eta) with eta ~ N(xi, 1) and xi ~ N(0.5, 1), so F' = 0.5 + x."""
    return jaxcso.CSOProblem(
        sample_outer=lambda key: 0.5 + jax.random.normal(key),
        sample_inner=lambda key, xi: xi + jax.random.normal(key),
        inner=lambda x, xi, eta: x * eta + shift,
        outer=lambda x, xi, log_mean: log_mean,
        pool="logmeanexp",
    )


@pytest.mark.slow
def test_reaches_the_biased_limit_and_not_the_minimiser():
    estimator = jaxcso.bsgd(lower_bound(), inner_samples=4, outer_samples=4)
    optimizer = optax.sgd(lambda count: 0.5 / (count + 5))
    limits = jax.vmap(lambda key: jaxcso.run(estimator, optimizer, 0.0, key=key, steps=500).params)
    assert_mean(limits(jax.random.split(KEY, 32)), 1 / (1 + 4 / 4), resolves=0.02)


def test_info_reports_the_value_the_draws_and_the_mean_of_the_extras():
    problem = lower_bound(
        outer=lambda z, xi, u: (u**2 / 2, {"positive": u > 0, "pair": jnp.stack([z, z])}), has_aux=True
    )
    _, _, info = estimate(jaxcso.bsgd(problem, inner_samples=4, outer_samples=20_000), 1.0)
    assert info.samples == 20_000 * 5
    assert abs(info.value - 1) < 4.5 * np.sqrt(1.5 / 20_000)  # u ~ N(1, 1)
    assert abs(info.extras["positive"] - 0.8413) < 4.5 * np.sqrt(0.8413 * 0.1587 / 20_000)
    assert_close(info.extras["pair"], np.ones(2))


def test_inner_mean_stands_in_for_inner():
    def unused(z, xi, eta):
        raise AssertionError("inner_mean was given")

    batched = lower_bound(inner=unused, inner_mean=lambda z, xi, etas: etas.mean() * z)
    results = [estimate(jaxcso.bsgd(problem, inner_samples=50), 1.0)[0] for problem in (batched, lower_bound())]
    assert_close(*results)


def test_log_mean_exp_is_exact_where_exp_would_overflow():
    estimator = jaxcso.bsgd(log_mean_exp_problem(shift=500.0), inner_samples=400)
    assert_mean(gradients(estimator, 0.5, 2000), 1.0, resolves=0.12, rounding=0.003)  # the bias is 0.0016


@pytest.mark.slow
@pytest.mark.parametrize("problem", [lower_bound(), log_mean_exp_problem()], ids=["mean", "logmeanexp"])
def test_chunks_and_schedules_give_the_result_of_one_batch(problem):
    whole, _, info = estimate(jaxcso.bsgd(problem, inner_samples=75, outer_samples=11), 0.7)
    for options in (
        {"inner_samples": 75, "chunk_size": 4},
        {"inner_samples": lambda count: count + 74.5, "max_inner_samples": 200},
    ):
        gradient, _, other = estimate(jaxcso.bsgd(problem, outer_samples=11, **options), 0.7)
        assert_close((gradient, other.value, other.samples), (whole, info.value, info.samples))


@pytest.mark.slow
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("pool", ["mean", "logmeanexp"])
def test_in_float64_chunks_and_schedules_round_in_float64(pool, padded, float64):
    stored = np.random.default_rng(0).normal(size=23)
    problem = jaxcso.CSOProblem(
        jaxcso.deterministic(lambda key: 0),
        None,
        lambda x, xi, eta: x * eta,
        lambda x, xi, u: u**2 / 2,
        pool=pool,
        sample_inner_batch=jaxcso.deterministic(lambda key, xi, m: jnp.asarray(stored)[:m]),
        inner_count=(lambda xi: 13) if padded else None,
    )
    etas = stored[: 13 if padded else 21]
    exact = 0.7 * etas.mean() ** 2
    if pool == "logmeanexp":
        exact = np.log(np.exp(0.7 * etas).mean()) * np.average(etas, weights=np.exp(0.7 * etas))
    for options in ({"inner_samples": 21, "chunk_size": 5}, {"inner_samples": lambda t: 21, "max_inner_samples": 23}):
        np.testing.assert_allclose(estimate(jaxcso.bsgd(problem, **options), 0.7)[0], exact, rtol=1e-13)


@pytest.mark.slow
def test_a_chunk_in_which_every_g_is_zero_adds_no_nan():
    problem = dataclasses.replace(
        log_mean_exp_problem(), inner=lambda x, xi, eta: jnp.where(eta > xi, x * eta, -jnp.inf)
    )
    whole, chunked = (estimate(jaxcso.bsgd(problem, inner_samples=20, chunk_size=size), 0.7)[0] for size in (None, 1))
    assert np.isfinite(whole)
    assert_close(chunked, whole)


@pytest.mark.slow
def test_memory_does_not_follow_large_sample_counts():
    def memory(**counts):
        return temporary_bytes(jaxcso.bsgd(lower_bound(), **counts), 1.0)

    assert memory(inner_samples=10**9) < 256e6
    assert memory(inner_samples=100, outer_samples=10**8) < 256e6


@pytest.mark.slow
def test_a_growing_batch_works_on_twice_its_draws_and_not_on_the_cap():
    evaluated = []

    def inner_mean(z, xi, etas):
        jax.debug.callback(lambda: evaluated.append(len(etas)))
        return etas.mean() * z

    estimator = jaxcso.bsgd(
        lower_bound(inner_mean=inner_mean), inner_samples=lambda count: (count + 1) ** 2, max_inner_samples=130
    )
    result = jaxcso.run(estimator, optax.sgd(0.01), 0.0, key=KEY, steps=12)
    sizes = np.minimum(np.arange(1, 13) ** 2, 130)
    assert_close(result.history["samples"], np.cumsum(sizes + 1))
    jax.effects_barrier()
    assert sizes.sum() <= sum(evaluated) <= 2 * sizes.sum()


def test_a_schedule_that_drops_below_one_diverges_loudly():
    estimator = jaxcso.bsgd(lower_bound(), inner_samples=lambda count: 2 - count, max_inner_samples=2)
    with pytest.raises(jaxcso.Failed, match=r"at step 2.*not finite"):
        jaxcso.run(estimator, optax.sgd(0.1), 1.0, key=KEY, steps=4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("schedule", "sizes"),
    [
        (lambda count: (count + 1) ** 2, [1, 16, 50, 50, 50]),  # in int32: negative, 0, and then positive again
        (lambda count: count**2 // 10**8 + 1, [1, 1, 26, 43, 50]),
        (lambda count: jnp.array([3, 5])[count % 2], [3, 5, 3, 5, 3]),
    ],
)
def test_a_schedule_does_not_wrap_around(schedule, sizes):
    counts = np.array([0, 3, 50_000, 65_535, 2**17])
    estimator = jaxcso.bsgd(lower_bound(), inner_samples=schedule, max_inner_samples=50)
    assert_close(estimator.mean_samples(counts), np.add(sizes, 1))
    late = jax.tree.map(lambda step: step + 50_000, estimator.init(0.7))
    fixed = estimate(jaxcso.bsgd(lower_bound(), inner_samples=sizes[2]), 0.7)[0]
    assert_close(jax.jit(estimator.estimate)(KEY, 0.7, late)[0], fixed)


@pytest.mark.slow
def test_a_scheduled_estimate_has_the_derivatives_of_a_fixed_one_under_vmap_over_data():
    def slopes(options, scale):
        problem = dataclasses.replace(log_mean_exp_problem(), inner=lambda x, xi, eta: scale * x * eta)
        estimator = jaxcso.bsgd(problem, outer_samples=3, chunk_size=2, **options)
        return jax.jvp(lambda x: estimator.estimate(KEY, x, estimator.init(x))[0], (0.7,), (1.0,))

    fixed, scheduled = (
        jax.jit(jax.vmap(lambda scale, options=options: slopes(options, scale)))(jnp.array([1.0, 2.0]))
        for options in ({"inner_samples": 3}, {"inner_samples": lambda count: count + 3, "max_inner_samples": 9})
    )
    assert_close(scheduled, fixed)


@pytest.mark.parametrize("chunk_size", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_a_schedule_counts_a_value_that_all_outer_points_share_once(chunk_size):
    problem = jaxcso.CSOProblem(
        sample_outer=lambda key: jax.random.rademacher(key, (), jnp.float32),
        sample_inner=lambda key, xi: xi * jax.random.rademacher(key, (), jnp.float32),
        inner=lambda x, xi, eta: {"own": x * eta**2, "shared": x**2},
        outer=lambda x, xi, mean: mean["own"] + mean["shared"],
    )
    estimator = jaxcso.bsgd(
        problem, inner_samples=lambda count: count + 3, max_inner_samples=4, outer_samples=5, chunk_size=chunk_size
    )
    assert_close(estimate(estimator, 1.5)[0], 1 + 2 * 1.5)


@pytest.mark.slow
def test_lbfgs_solves_the_sample_average_exactly():
    objective = jaxcso.saa(lower_bound(), KEY, inner_samples=4, outer_samples=20_000, chunk_size=7000)
    solver = optax.lbfgs()

    def step(_, carry):
        value, grad = jax.value_and_grad(objective)(carry[0])
        updates, state = solver.update(grad, carry[1], carry[0], value=value, grad=grad, value_fn=objective)
        return carry[0] + updates, state

    solution = jax.lax.fori_loop(0, 4, step, (jnp.zeros(()), solver.init(jnp.zeros(()))))[0]
    slope, curvature = jax.jit(jax.value_and_grad(jax.grad(objective)))(0.0)
    assert_close(solution, -slope / curvature, 1e-4)
    assert abs(solution - 0.5) < 4.5 * np.sqrt(0.125 / 20_000)  # by the delta method


def test_saa_holds_the_draws_that_bsgd_makes_from_its_key():
    counts = {"inner_samples": 3, "outer_samples": 5}
    gradient, _, info = estimate(jaxcso.bsgd(lower_bound(), **counts), 0.7)
    both = jax.jit(lambda z: jax.value_and_grad(jaxcso.saa(lower_bound(), KEY, **counts))(z))(0.7)
    assert_close(both, (info.value, gradient))


def test_saa_does_not_draw_again_at_each_evaluation_unless_the_draws_are_huge():
    def draws_again(outer_samples):
        programs = []

        def trace(key):
            objective = jaxcso.saa(lower_bound(), key, inner_samples=100, outer_samples=outer_samples)
            programs.append(str(jax.make_jaxpr(objective)(0.0)))

        jax.eval_shape(trace, KEY)
        return "random_bits" in programs[0]

    assert [draws_again(count) for count in (10**5, 10**7)] == [False, True]
