"""Stratified keys against the laws that they must keep, and stratified estimators against exact answers."""

import dataclasses
import functools

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats
from jax import random

import jaxcso
from jaxcso._backend import stratified
from jaxcso._backend.stratified import stratified_key
from tests.support import KEY, assert_close, assert_mean, estimate, gradients, lower_bound

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def draws(sample, m, groups):
    """Axes: group, draw, and the sampler's own."""
    one = jax.vmap(jax.vmap(lambda group, index: sample(stratified_key(KEY, group, index, m)), (None, 0)), (0, None))
    return np.asarray(jax.jit(one)(np.arange(groups), np.arange(m)))


@jax.jit
def words_at_any_size(seed, m):
    return jax.vmap(lambda index: random.bits(stratified_key(random.key(seed), 0, index, m), (3,)))(jnp.arange(300))


@hypothesis.settings(max_examples=50)
@hypothesis.given(st.integers(0, 2**31 - 1), st.integers(1, 300))
def test_a_group_of_any_size_has_one_word_in_each_stratum(seed, m):
    strata = np.asarray(words_at_any_size(seed, m))[:m].astype(np.int64) // (2**32 // m)
    assert (np.sort(strata, axis=0) == np.arange(m)[:, None]).all()


@pytest.mark.parametrize("m", [1, 2, 3, 7, 16, 100])
def test_a_uniform_stratum_and_jitter_give_every_word_equally_often(m):
    """Every case, on words of 8 bits."""
    stratum, jitter = np.meshgrid(np.arange(m, dtype=np.uint8), np.arange(256, dtype=np.uint8))
    words = jax.jit(stratified._within)(stratum, np.uint8(m), jitter)
    assert (np.bincount(np.ravel(words), minlength=256) == m).all()


@pytest.mark.parametrize(
    ("dtype", "m"), [("float64", 6), slow("float32", 1000), slow("float16", 4), slow("bfloat16", 4)]
)
def test_floats_of_every_width_are_stratified_after_split_and_fold_in(dtype, m):
    with jax.enable_x64(dtype == "float64"):
        values = draws(lambda key: random.uniform(random.fold_in(random.split(key)[1], 5), (2,), dtype), m, 40)
    values = values.astype(float)
    assert np.abs(np.sort(values, axis=1) * m - np.arange(m)[:, None] - 0.5).max() <= 0.501
    if dtype == "float64":  # the last bits are random too
        assert scipy.stats.kstest((values * 2**44 % 1).ravel(), "uniform").pvalue > 1e-3


LAWS = {
    "normal": (random.normal, scipy.stats.norm.cdf),
    "two words": (lambda key: random.exponential(key, (2,)).sum(), scipy.stats.gamma(2).cdf),
    "two keys": (lambda key: jax.vmap(random.normal)(random.split(key)).sum(), scipy.stats.norm(0, 2**0.5).cdf),
    "rejection": (lambda key: random.gamma(key, 0.7), scipy.stats.gamma(0.7).cdf),
    "low bits": (
        lambda key: random.randint(key, (), 0, 3) + random.bits(key) % 1024 / 1024,
        scipy.stats.uniform(0, 3).cdf,
    ),
}


@pytest.mark.parametrize(("law", "m"), [("two words", 3), *(slow(law, m) for law in LAWS for m in (2, 5, 16))])
def test_each_draw_has_the_samplers_law(law, m):
    sample, cdf = LAWS[law]
    values = draws(sample, m, 50_000)
    assert min(scipy.stats.kstest(values[:, index], cdf).pvalue for index in range(m)) > 1e-3 / m


@pytest.mark.parametrize("m", [12, slow(2), slow(3), slow(4), slow(16), slow(64)])
def test_a_products_variance_rises_by_no_more_than_m_over_m_minus_one_and_a_sums_falls(m):
    centred = draws(lambda key: random.uniform(key, (2,)), m, 100_000).astype(float) - 0.5
    # The parts that vary between strata reach the bound; the jitter's parts are independent.
    rise = 1 + (1 - 1 / m**2) ** 2 / (m - 1)
    assert rise < m / (m - 1)
    assert_mean(144 * m * centred.prod(axis=-1).mean(axis=1) ** 2, rise, resolves=0.04)
    assert_mean(12 * m**3 * centred.mean(axis=1) ** 2, 1, resolves=0.03)


# g = eta z with eta uniform, of mean 1 and variance 3. A Latin hypercube of h draws has a mean of variance 3/h^3.
UNIFORM = lower_bound(sample_inner=lambda key, xi: 6 * random.uniform(key) - 2)
SIZES = {"outer_samples": 3, "stratified": True}
METHODS = {  # with the variance of the inner mean, which is the bias at z = 1
    "bsgd": (functools.partial(jaxcso.bsgd, inner_samples=3, **SIZES), 3 / 27),
    "scheduled": (functools.partial(jaxcso.bsgd, inner_samples=lambda t: t + 2, max_inner_samples=7, **SIZES), 3 / 27),
    "jackknife": (functools.partial(jaxcso.jackknife, inner_samples=4, **SIZES), 0),
    "mlmc": (functools.partial(jaxcso.mlmc, inner_samples=2, levels=2, **SIZES), 3 / 8 / 4),
    "mlmc-randomized": (functools.partial(jaxcso.mlmc, inner_samples=2, levels=1, randomized=True, **SIZES), 3 / 8 / 2),
    "bspiderboost": (
        functools.partial(jaxcso.bspiderboost, inner_samples=3, refresh_samples=2, period=2, **SIZES),
        3 / 27,
    ),
}


@pytest.mark.parametrize("name", [name if name == "jackknife" else slow(name) for name in METHODS])
def test_the_bias_is_that_of_the_latin_hypercube(name):
    build, bias = METHODS[name]
    assert_mean(gradients(build(UNIFORM), 1.0, 100_000, steps=2), bias, resolves=0.02)


@pytest.mark.parametrize("logged", [False, slow(True)])
def test_a_steps_outer_points_are_stratified(logged):
    problem = jaxcso.CSOProblem(
        random.uniform,
        lambda key, xi: random.uniform(key),
        lambda x, xi, eta: x * eta,
        lambda x, xi, u: x * jnp.floor(5 * xi),
        sample_inner_batch=(lambda key, xi, m: random.uniform(key, (m,))) if logged else None,
    )
    assert_close(gradients(jaxcso.bsgd(problem, inner_samples=1, outer_samples=5, stratified=True), 1.0, 20), 2.0)


@pytest.mark.slow
def test_the_points_of_a_step_have_independent_inner_draws():
    problem = lower_bound(sample_inner=UNIFORM.sample_inner, outer=lambda z, xi, u: u)
    means = gradients(jaxcso.bsgd(problem, inner_samples=2, **SIZES), 1.0, 100_000)
    assert_mean((means - 1) ** 2, 3 / 8 / 3, resolves=0.005)


@pytest.mark.parametrize("name", ["scheduled", "jackknife"])
def test_poisson_is_refused_with_the_remedy_in_a_sampler_and_in_the_inner_function(name):
    in_sampler = lower_bound(sample_inner=lambda key, xi: random.poisson(key, 2.0))
    in_inner = lower_bound(sample_outer=lambda key: key, inner=lambda z, xi, eta: z * random.poisson(xi, 2.0))
    for problem in (in_sampler, in_inner):
        estimator = METHODS[name][0](problem)
        with pytest.raises(ValueError, match=r"stratified=True.*poisson.*stratified=False"):
            jax.eval_shape(estimator.estimate, KEY, 1.0, estimator.init(1.0))


@pytest.mark.slow
def test_the_remedy_for_poisson_works():
    def sample(key, xi):
        return random.poisson(random.wrap_key_data(random.bits(key, (2,), "uint32")), 1.0)

    estimator = jaxcso.bsgd(lower_bound(sample_inner=sample), inner_samples=4, stratified=True)
    assert_mean(gradients(estimator, 1.0, 50_000), 1 / 4, resolves=0.03)


def test_each_word_of_a_keys_data_can_seed_another_generator():
    data = draws(random.key_data, 8, 4)
    assert all(len(np.unique(data[..., word])) == 32 for word in range(data.shape[-1]))


def test_stratified_must_be_a_bool():
    with pytest.raises(TypeError, match="stratified"):
        jaxcso.bsgd(UNIFORM, inner_samples=2, stratified="inner")


@pytest.mark.slow
@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_checkpoint_refuses_a_change_of_stratified(first, wrapped, tmp_path):
    def run(stratified, steps):
        estimator = jaxcso.jackknife(UNIFORM, inner_samples=4, stratified=stratified)
        estimator = jaxcso.spider(estimator, estimator, period=2) if wrapped else estimator
        return jaxcso.run(estimator, optax.sgd(0.1), 1.0, key=KEY, steps=steps, checkpoint=tmp_path)

    run(first, 2)
    with pytest.raises(ValueError, match=f"stratified is {first} there and {not first} here"):
        run(not first, 4)


@pytest.mark.slow
def test_other_generators_and_keys_in_the_draws_work_in_a_run():
    problem = dataclasses.replace(
        UNIFORM, sample_inner=lambda key, xi: key, inner=lambda z, xi, key: z * UNIFORM.sample_inner(key, xi)
    )
    key = random.key(0, impl="rbg")
    results = [
        jaxcso.run(METHODS["jackknife"][0](one), optax.sgd(0.1), 0.5, key=key, steps=3) for one in (problem, UNIFORM)
    ]
    assert_close(*(result.params for result in results))
    assert not np.isclose(estimate(METHODS["jackknife"][0](problem), 0.5)[0], 0)
