import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcso
from tests.support import KEY, assert_close, assert_mean, gradients, lower_bound, settled

POINTS = jnp.array([1.0, 2.0, 3.0, 4.0, 5.0])
NOISELESS = lower_bound(sample_outer=None, inner=lambda z, xi, eta: xi * z, outer=lambda z, xi, u: u**2 / 2)


def always(rows):
    return jaxcso.deterministic(lambda key: jnp.array(rows))


def two_steps(estimator, first, second):
    step = jax.jit(estimator.estimate)
    _, state, _ = step(KEY, first, estimator.init(first))
    return step(jax.random.key(1), second, state)


@pytest.mark.parametrize(("method", "correction"), [(jaxcso.sox, 0), (jaxcso.msvr, (5 - 2) / (2 * 0.75) + 0.75)])
def test_a_step_follows_the_published_rule(method, correction):
    rows = np.array([1, 3])
    estimator = method(NOISELESS, POINTS, inner_samples=3, outer_samples=2, rate=0.25, sample_indices=always(rows))
    gradient, state, info = two_steps(estimator, 1.0, 3.0)
    xi = np.array([2.0, 4.0])
    assert_close(gradient, np.mean(xi * xi))  # the outer gradient is taken at the old u = xi
    assert_close(state.table[rows], 0.75 * xi + 0.25 * 3 * xi + correction * 2 * xi)
    assert state.seen.tolist() == [False, True, False, True, False]
    assert info.samples == 2 * 4


def test_a_rows_first_value_has_draws_of_its_own():
    # Starting from zero would give -1, and sharing draws with the Jacobian 5 z - 1.
    estimator = jaxcso.sox(lower_bound(), POINTS, inner_samples=1, outer_samples=2, rate=0.1)
    assert_mean(gradients(estimator, 2.0, 20_000), 2 - 1, resolves=0.3)


def test_rows_are_distinct_and_equally_likely():
    estimator = jaxcso.sox(NOISELESS, POINTS, inner_samples=1, outer_samples=3, rate=0.5)
    seen = jax.jit(jax.vmap(lambda key: settled(estimator, 1.0, key)[1].seen))(jax.random.split(KEY, 5000))
    assert (seen.sum(axis=1) == 3).all()
    assert_mean(seen, 3 / 5, resolves=0.04)


@pytest.mark.slow
@pytest.mark.parametrize("pool", ["mean", "logmeanexp"])
def test_a_repeated_row_takes_the_mean_of_its_updates(pool):
    problem = dataclasses.replace(lower_bound(), pool=pool)
    repeated, apart = (
        settled(jaxcso.sox(problem, POINTS, inner_samples=1, outer_samples=3, rate=0.5, sample_indices=choose), 1.0)
        for choose in (always([2, 0, 2]), always([2, 0, 4]))
    )
    updates = apart[1].table[jnp.array([2, 4])]
    assert_close(repeated[1].table[2], updates.mean() if pool == "mean" else jnp.log(jnp.exp(updates).mean()))
    assert_close(repeated[0], apart[0])


def test_log_mean_exp_tracks_the_mean_of_g_and_divides_by_it():
    problem = dataclasses.replace(
        NOISELESS, inner=lambda z, xi, eta: xi * z + 100, outer=lambda z, xi, log_u: log_u, pool="logmeanexp"
    )
    estimator = jaxcso.sox(problem, POINTS[:2], inner_samples=1, outer_samples=2, rate=0.25)
    gradient, state, _ = two_steps(estimator, 0.0, 0.5)
    xi = np.array([1.0, 2.0])
    assert_close(gradient, np.mean(xi * np.exp(0.5 * xi)), 1e-4)
    assert_close(state.table - 100, np.log(0.75 + 0.25 * np.exp(0.5 * xi)), 1e-4)


@pytest.mark.parametrize("index", [5, -1])
def test_an_index_out_of_range_is_refused_or_gives_nan_and_spares_the_table(index):
    def build(sample_indices):
        return jaxcso.sox(NOISELESS, POINTS, inner_samples=1, outer_samples=1, rate=0.5, sample_indices=sample_indices)

    with pytest.raises(ValueError, match=f"index {index}, out of range for the 5 rows"):
        build(lambda key: jnp.array([index]))
    later = build(lambda key: jnp.where(jax.random.key_data(key).any(), index, 0)[None])
    gradient, state, _ = settled(later, 1.0)
    assert np.isnan(gradient)
    assert not state.seen.any()


@pytest.mark.parametrize("method", [jaxcso.sox, jaxcso.msvr])
def test_no_step_copies_the_table(method):
    estimator = method(NOISELESS, jnp.ones(12_345), inner_samples=1, outer_samples=2, rate=0.5)

    def steps(state):
        return jax.lax.fori_loop(0, 9, lambda t, state: estimator.estimate(jax.random.key(t), 1.0, state)[1], state)

    text = jax.jit(steps, donate_argnums=0).lower(estimator.init(1.0)).compile().as_text()
    assert "[12345]" in text
    assert not re.findall(r"\[12345\]\S* copy\(", text)


@pytest.mark.slow
def test_sox_finds_the_minimiser_with_one_inner_draw():
    estimator = jaxcso.sox(lower_bound(), POINTS, inner_samples=1, outer_samples=5, rate=0.05)
    run = jax.vmap(lambda key: jaxcso.run(estimator, optax.sgd(0.01), 0.0, key=key, steps=1500).params)
    assert_mean(run(jax.random.split(KEY, 32)), 1.0, resolves=0.15)  # BSGD would stop at 0.2


@pytest.mark.parametrize("method", [jaxcso.sox, jaxcso.msvr])
def test_a_loader_may_choose_the_rows_but_not_bring_the_points(method):
    problem = jaxcso.CSOProblem(
        None, jaxcso.deterministic(lambda key, xi: xi), lambda x, xi, eta: x * eta, lambda x, xi, u: (u - xi) ** 2
    )
    sizes, rows = {"inner_samples": 1, "outer_samples": 2, "rate": 0.9}, np.arange(400).reshape(200, 2) % 4

    def fit(make_estimator):
        return jaxcso.run(make_estimator, optax.sgd(0.05), 0.0, key=KEY, data=rows).params

    assert_close(
        fit(lambda item: method(problem, jnp.arange(4.0) / 2, sample_indices=lambda key: item, **sizes)), 1, 1e-3
    )
    with pytest.raises(ValueError, match=r"points from the item.*table_size"):
        fit(lambda item: method(problem, item / 2, **sizes))
