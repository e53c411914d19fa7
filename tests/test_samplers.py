"""The search for samplers that ignore their key."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import random

import jaxcso
from jaxcso._backend.samplers import require_fresh_draws
from tests.support import lower_bound

GENERATOR = np.random.default_rng(0)
LOADER = (np.full(3, float(count)) for count in itertools.count())
DATA = np.array([1.0, np.nan, 3.0])
FIXED_KEY = random.key(1)

FROZEN = {
    "generator": lambda key: GENERATOR.uniform(),
    "loader": lambda key: {"rows": next(LOADER)},
    "another key": lambda key: random.normal(FIXED_KEY),
    "jitted": jax.jit(lambda key: jnp.ones(2)),
    "scalar beside a draw": lambda key: (random.normal(key), GENERATOR.uniform()),
    "array added to a draw": lambda key: random.normal(key) + next(LOADER),
    "inside a branch": lambda key: jax.lax.cond(random.bernoulli(key), lambda: GENERATOR.uniform(), lambda: 0.0),
}
SOUND = {
    "no sampler": None,
    "no leaves": lambda key: None,
    "the key itself": lambda key: key,
    "stopped gradient": lambda key: jax.lax.stop_gradient(random.gamma(key, 2.0)),
    "stored data": lambda key: (jnp.asarray(DATA.copy())[random.randint(key, (), 0, 3)], 7, "label", FIXED_KEY),
    "callback": lambda key: jax.experimental.io_callback(lambda: np.float32(GENERATOR.uniform()), jnp.float32(0)),
    "seeded on the host": lambda key: np.random.default_rng(np.asarray(random.key_data(key))).uniform(),
    "marked": jaxcso.deterministic(lambda key: 1.0),
    "marked and wrapped": lambda key: (jaxcso.deterministic(lambda key: 1.0)(key), 2.0),
}


@pytest.mark.parametrize("name", FROZEN)
def test_a_frozen_draw_is_refused(name):
    SOUND["marked"](FIXED_KEY)  # a mark covers only its own sampler
    with pytest.raises(ValueError, match=r"sample_outer .* key.*jaxcso.deterministic"):
        require_fresh_draws("sample_outer", FROZEN[name])


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_sampler_is_not(name):
    require_fresh_draws("sample_outer", SOUND[name])
    jax.make_jaxpr(lambda: require_fresh_draws("sample_outer", SOUND[name]))()


FROM_AN_ITEM = {
    "whole": lambda item: lambda key: item["train"],
    "fixed rows": lambda item: lambda key: 2 * item["train"][:2],
    "drawn rows": lambda item: lambda key: item["train"][random.randint(key, (2,), 0, 3)],
}


@pytest.mark.parametrize("name", FROM_AN_ITEM)
def test_a_result_that_comes_from_a_traced_item_is_not_frozen(name):
    jax.make_jaxpr(lambda item: require_fresh_draws("sample", FROM_AN_ITEM[name](item)))({"train": DATA})


@pytest.mark.parametrize(
    "sample", [lambda item: (2 * item, next(LOADER))[1], lambda item: item[GENERATOR.integers(3, size=40)]]
)
def test_a_traced_item_does_not_hide_a_frozen_draw(sample):
    with pytest.raises(ValueError, match=r"run\(make_estimator, ..., data=loader\)"):
        jax.make_jaxpr(lambda item: require_fresh_draws("sample", lambda key: sample(item)))(DATA)


def test_traced_data_is_not_taken_for_a_changing_constant():
    jax.make_jaxpr(lambda data: require_fresh_draws("sample", lambda key: random.choice(key, 2 * data)))(DATA)


def test_rows_that_ignore_their_key_are_refused():
    with pytest.raises(ValueError, match=r"sample_indices .* key"):
        jaxcso.sox(
            lower_bound(),
            np.ones(3),
            inner_samples=4,
            outer_samples=3,
            rate=0.5,
            sample_indices=lambda key: np.arange(3),
        ).init(0.6)


def test_a_mark_is_seen_through_a_builder_and_covers_one_sampler():
    problem = jaxcso.problems.instrumental_variables(
        jnp.multiply, jaxcso.deterministic(lambda key: (1.0, 2.0)), lambda key, instrument: instrument
    )
    with pytest.raises(ValueError, match=r"^sample_inner "):
        jaxcso.bsgd(problem, inner_samples=2).init(0.6)
