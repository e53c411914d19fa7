"""A padded problem against the same problem taken group by group."""

import dataclasses
import itertools

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import random

import jaxcso
from tests.support import KEY, assert_close, assert_mean, estimate, gradients, settled

WIDTH = 8
DATA = np.random.default_rng(0).uniform(0.2, 2, (4, WIDTH)).astype(np.float32)
COUNTS = np.array([1, 3, 6, 8])
X = 0.7


def inner(x, xi, eta):
    return x * jnp.log(eta) + x**2  # not finite on the padding


def outer(x, xi, u):
    return jnp.exp(u) + x * u**2


def padded(counts=COUNTS, group=None, shuffled=False, pool="mean"):
    def sample_batch(key, xi, m):
        real = jnp.arange(WIDTH) < jnp.asarray(counts)[xi]
        order = jnp.argsort(jnp.where(real, random.uniform(key, (WIDTH,)), 2)) if shuffled else jnp.arange(WIDTH)
        return jnp.where(real, jnp.asarray(DATA)[xi], 0)[order][:m]

    return jaxcso.CSOProblem(
        jaxcso.deterministic(lambda key: random.randint(key, (), 0, len(counts)) if group is None else group),
        None,
        inner,
        outer,
        pool=pool,
        sample_inner_batch=jaxcso.deterministic(sample_batch),
        inner_count=lambda xi: jnp.asarray(counts)[xi],
    )


def pooled(x, samples, pool):
    values = x * np.log(np.asarray(samples, float)) + x**2
    return values.mean() if pool == "mean" else np.log(np.exp(values).mean())


def plug_in(x, samples, pool="mean"):
    u = pooled(x, samples, pool)
    return np.exp(u) + x * u**2


def jackknife(x, samples, pool="mean"):
    cut = -(-len(samples) // 2)
    a, b = samples[:cut], samples[cut:] if len(samples) > 1 else samples
    whole = np.concatenate([np.tile(a, len(b)), np.tile(b, len(a))])  # each half has half the weight
    return 2 * plug_in(x, whole, pool) - (plug_in(x, a, pool) + plug_in(x, b, pool)) / 2


def with_slope(function):
    return np.array([function(X), (function(X + 1e-6) - function(X - 1e-6)) / 2e-6])


def by_mlmc(x, samples, pool):
    """Levels of 2, 4 and 8, each on the first samples."""
    total = plug_in(x, samples[:2], pool)
    for m in (4, 8):
        used = samples[:m]
        total += plug_in(x, used, pool) - (plug_in(x, used[: m // 2], pool) + plug_in(x, used[-m // 2 :], pool)) / 2
    return total


def custom(problem, **options):
    def ends(oracle, x, xi, etas):
        value, extras = oracle.outer(x, xi, oracle.inner(x, xi, etas[-1:]))
        return value + etas.count * x, extras

    def step(oracle, batch, x, state):
        gradient, info = oracle.mean_gradient(ends, x, batch)
        return gradient, state, info

    return jaxcso.extend.cso_estimator("last", problem, step, inner_samples=8, **options)


METHODS = {  # how to build each, and what it makes of a group's real samples
    "bsgd": (lambda p, **o: jaxcso.bsgd(p, inner_samples=5, **o), lambda x, s, pool: plug_in(x, s[:5], pool)),
    "bsgd past the width": (lambda p, **o: jaxcso.bsgd(p, inner_samples=11, **o), plug_in),
    "scheduled": (
        lambda p, **o: jaxcso.bsgd(p, inner_samples=lambda t: t + 4, max_inner_samples=8, **o),
        lambda x, s, pool: plug_in(x, s[:4], pool),
    ),
    "jackknife": (lambda p, **o: jaxcso.jackknife(p, inner_samples=8, **o), jackknife),
    "mlmc": (lambda p, **o: jaxcso.mlmc(p, inner_samples=2, levels=2, outer_samples=1, **o), by_mlmc),
    "bspiderboost": (
        lambda p, **o: jaxcso.bspiderboost(p, inner_samples=8, refresh_samples=2, outer_samples=1, period=2, **o),
        plug_in,
    ),
    "custom": (custom, lambda x, s, pool: plug_in(x, s[-1:], pool) + len(s) * x),
}
QUICK = [("jackknife", "logmeanexp", 3), ("mlmc", "mean", None), ("bsgd past the width", "mean", None)]
CASES = itertools.product(METHODS, ("mean", "logmeanexp"), (None, 3))


def value_and_gradient(build, counts, group, pool="mean", **options):
    estimator = build(padded(counts, group, pool=pool), **options)
    gradient, _, info = estimator.estimate(KEY, X, estimator.init(X))
    return jnp.stack([info.value, gradient])


@pytest.mark.parametrize(
    ("name", "pool", "chunk"), [pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow) for case in CASES]
)
def test_a_padded_point_gives_what_its_real_samples_give_and_a_wrong_count_gives_nan(name, pool, chunk):
    build, exact = METHODS[name]
    step = jax.jit(lambda count, group: value_and_gradient(build, jnp.full(4, count), group, pool, chunk_size=chunk))

    @hypothesis.settings(max_examples=32)
    @hypothesis.given(st.integers(1, WIDTH), st.integers(0, 3))
    def agrees(count, group):
        assert_close(step(count, group), with_slope(lambda x: exact(x, DATA[group, :count], pool)), 1e-4)

    agrees()
    assert np.isnan([step(count, 0) for count in (0, -1, WIDTH + 1)]).all()


@pytest.mark.slow
@pytest.mark.parametrize("method", [jaxcso.bsgd, jaxcso.jackknife])
def test_a_padded_run_is_the_run_on_that_group_alone(method):
    problem = padded(group=2)
    alone = dataclasses.replace(problem, inner_count=None)
    results = [
        jaxcso.run(method(one, inner_samples=m, outer_samples=2), optax.sgd(0.05), X, key=KEY, steps=20).params
        for one, m in ((problem, 8), (alone, 6))
    ]
    assert_close(*results)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"randomized": True}, {"stratified": True}])
def test_mlmc_has_the_mean_of_bsgd_on_every_real_sample(options):
    estimator = jaxcso.mlmc(padded(shuffled=True), inner_samples=1, levels=3, outer_samples=4, decay=1.0, **options)
    exact = with_slope(lambda x: np.mean([plug_in(x, row[:count]) for row, count in zip(DATA, COUNTS, strict=True)]))
    assert_mean(gradients(estimator, X, 40_000), exact[1], resolves=0.03 * exact[1])


@pytest.mark.slow
def test_the_jackknife_has_no_bias_for_a_square_with_two_or_more_samples():
    problem = jaxcso.problems.instrumental_variables(
        jnp.multiply,
        lambda key: (random.randint(key, (), 2, 6), 0.0),
        sample_inner_batch=lambda key, count, m: jnp.where(jnp.arange(m) < count, 1 + 2 * random.normal(key, (m,)), 9),
        inner_count=lambda count: count,
    )
    assert_mean(gradients(jaxcso.jackknife(problem, inner_samples=8), 1.0, 200_000), 2, resolves=0.1)


@pytest.mark.parametrize("method", [jaxcso.sox, pytest.param(jaxcso.msvr, marks=pytest.mark.slow)])
def test_a_tracker_keeps_each_groups_own_mean(method):
    estimator = method(padded(), np.arange(4), inner_samples=8, outer_samples=4, rate=0.5)
    gradient, state, _ = jax.jit(lambda x: settled(estimator, x, steps=2))(X)
    groups = [row[:count] for row, count in zip(DATA, COUNTS, strict=True)]
    assert_close(state.table, np.array([pooled(X, group, "mean") for group in groups]))
    assert_close(gradient, with_slope(lambda x: np.mean([plug_in(x, group) for group in groups]))[1])


@pytest.mark.slow
@pytest.mark.parametrize("chunk", [None, 2])
def test_saa_has_the_real_samples_second_derivative_and_skips_inner_mean(chunk):
    problem = dataclasses.replace(padded(group=1), inner_mean=lambda x, xi, etas: inner(x, xi, etas).mean())
    objective = jaxcso.saa(problem, KEY, inner_samples=8, outer_samples=3, chunk_size=chunk)
    exact = jax.hessian(lambda x: outer(x, 1, inner(x, 1, DATA[1, :3]).mean()))(X)
    assert_close(jax.jit(jax.hessian(objective))(X), exact)


@pytest.mark.slow
def test_nested_cvar_takes_the_count():
    problem = jaxcso.problems.nested_cvar(
        inner,
        jaxcso.deterministic(lambda key: 1),
        level=0.5,
        sample_inner_batch=padded().sample_inner_batch,
        inner_count=padded().inner_count,
    )
    _, _, info = estimate(jaxcso.bsgd(problem, inner_samples=8), (X, -5.0))
    assert_close(info.value, 2 * (pooled(X, DATA[1, :3], "mean") + 5) - 5)


@pytest.mark.parametrize(
    ("count", "error", "message"),
    [
        (0, ValueError, "at least one sample"),
        (WIDTH + 1, ValueError, "only 8 samples"),
        (2.5, TypeError, "one integer"),
        (np.array([2, 3]), TypeError, "one integer"),
    ],
)
def test_a_wrong_count_that_is_known_is_refused(count, error, message):
    estimator = jaxcso.bsgd(dataclasses.replace(padded(), inner_count=lambda xi: count), inner_samples=4)
    with pytest.raises(error, match=f"inner_count.*{message}"):
        jax.eval_shape(estimator.estimate, KEY, X, estimator.init(X))


@pytest.mark.parametrize("count", [0, WIDTH + 1])
def test_a_tracker_checks_every_count_at_once(count):
    with pytest.raises(ValueError, match=f"inner_count returned {count}"):
        jaxcso.sox(padded([1, 2, count, 4]), np.arange(4), inner_samples=2, outer_samples=1, rate=0.5)


def test_a_count_needs_stored_samples():
    with pytest.raises(ValueError, match="sample_inner_batch is None"):
        jaxcso.CSOProblem(random.normal, lambda key, xi: xi, inner, outer, inner_count=lambda xi: 2)
