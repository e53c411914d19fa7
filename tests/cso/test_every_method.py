"""What every CSO estimator does with complex values, strict promotion and samplers that ignore their key."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import random

import jaxcso
from tests.support import KEY, assert_close, settled

POINTS = np.array([1.0, 1.5, 2.0], np.float32)
SIZES = {"inner_samples": 4, "outer_samples": 3}


def repeated_rows(key):
    return random.randint(key, (3,), 0, 2)


METHODS = {
    "chunked": lambda problem: jaxcso.bsgd(problem, inner_samples=5, outer_samples=3, chunk_size=2),
    "scheduled": lambda problem: jaxcso.bsgd(problem, inner_samples=lambda count: count + 2, max_inner_samples=7),
    "jackknife": lambda problem: jaxcso.jackknife(problem, **SIZES),
    "mlmc": lambda problem: jaxcso.mlmc(problem, **SIZES, levels=1),
    "mlmc-randomized": lambda problem: jaxcso.mlmc(problem, **SIZES, levels=1, randomized=True, decay=0.1),
    "bspiderboost": lambda problem: jaxcso.bspiderboost(problem, **SIZES, refresh_samples=2, period=2),
    "sox": lambda problem: jaxcso.sox(problem, POINTS, **SIZES, rate=0.5, sample_indices=repeated_rows),
    "msvr": lambda problem: jaxcso.msvr(problem, POINTS, **SIZES, rate=lambda count: 1 / (count + 2)),
}
CASES = [(name, pool) for pool in ("mean", "logmeanexp") for name in METHODS if (name, pool) != ("msvr", "logmeanexp")]
QUICK = [(name, "mean") for name in ("chunked", "scheduled", "jackknife", "msvr")] + [("sox", "logmeanexp")]


def waves(pool):
    """g = exp(i xi (x + eta)) as a complex value, and as the pair of its real and imaginary parts."""

    def pair(x, xi, eta):
        return jnp.stack([jnp.cos(xi * (x + eta)), jnp.sin(xi * (x + eta))])

    def complex_inner(x, xi, eta):
        log_g = 1j * (xi * (x + eta)).astype(complex)
        return log_g if pool == "logmeanexp" else jnp.exp(log_g)

    def complex_outer(x, xi, mean):
        u = jnp.exp(mean) if pool == "logmeanexp" else mean
        return real.outer(x, xi, (u.real, u.imag))

    real = jaxcso.CSOProblem(
        sample_outer=lambda key: 1 + random.uniform(key),
        sample_inner=lambda key, xi: random.uniform(key) - 0.5,
        inner=pair,
        outer=lambda x, xi, u: (u[0] - 1) ** 2 + u[0] * u[1] ** 3 + u[1],
    )
    return dataclasses.replace(real, inner=complex_inner, outer=complex_outer, pool=pool), real


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "pool"), [pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow) for case in CASES]
)
def test_a_complex_value_acts_as_its_two_parts(name, pool):
    def second_step(problem):
        gradient, _, info = jax.jit(lambda x: settled(METHODS[name](problem), x, steps=2))(0.6)
        return gradient, info.value

    assert_close(*map(second_step, waves(pool)), 1e-4)


@pytest.mark.slow
def test_diagnose_measures_a_complex_value_as_its_two_parts_under_strict_promotion():
    def measured(problem):
        with jax.numpy_dtype_promotion("strict"):
            estimators = [jaxcso.bsgd(problem, inner_samples=1)]
            report = jaxcso.diagnose(problem, 0.6, estimators, key=KEY, repeats=10, inner_samples=4, outer_samples=64)
        return report.reference_norm.value, report.levels.bsgd_bias[1].value, report.levels.bsgd_variance[4].value

    assert_close(*map(measured, waves("mean")), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(("name", "pool"), CASES)
def test_strict_promotion_takes_narrow_complex_and_integer_values(name, pool, x64):
    def inner(x, xi, eta):
        wide = x["wide"] * eta
        return {"narrow": x["narrow"] * eta.astype(jnp.bfloat16), "complex": jax.lax.complex(wide, wide), "n": eta > 0}

    def outer(x, xi, mean):
        return mean["narrow"].astype(float) * jnp.abs(mean["complex"]), {"positive": mean["narrow"] > 0}

    problem = dataclasses.replace(waves("mean")[1], inner=inner, outer=outer, pool=pool, has_aux=True)
    with jax.enable_x64(x64), jax.numpy_dtype_promotion("strict"):
        x = {"narrow": jnp.bfloat16(1), "wide": jnp.ones(())}
        estimator = METHODS[name](problem)
        gradient, _, _ = jax.eval_shape(lambda: estimator.estimate(KEY, x, estimator.init(x)))
        assert gradient == jax.eval_shape(lambda: x)


GENERATOR = np.random.default_rng(0)
FROZEN = {
    "sample_outer": lambda key: GENERATOR.uniform(),
    "sample_inner": lambda key, xi: xi + GENERATOR.uniform(),
    "sample_inner_batch": lambda key, xi, m: xi + jnp.arange(m, dtype=float),
}
STARTS = {name: lambda problem, build=build: build(problem).init(0.6) for name, build in METHODS.items()} | {
    "saa": lambda problem: jax.eval_shape(lambda: jaxcso.saa(problem, KEY, **SIZES)(0.6))
}


@pytest.mark.parametrize("sampler", FROZEN)
@pytest.mark.parametrize("name", STARTS)
def test_a_sampler_that_ignores_its_key_is_named_unless_marked_or_unused(name, sampler, recwarn):
    problem = waves("mean")[1]
    STARTS[name](dataclasses.replace(problem, **{sampler: jaxcso.deterministic(FROZEN[sampler])}))
    assert not recwarn.list
    STARTS[name](dataclasses.replace(problem, **{sampler: FROZEN[sampler]}))
    unused = sampler == "sample_outer" and name in ("sox", "msvr")
    assert {str(warning.message).split()[0] for warning in recwarn} == (set() if unused else {sampler})


def test_rows_that_ignore_their_key_are_warned_of():
    with pytest.warns(RuntimeWarning, match="sample_indices .* key"):
        jaxcso.sox(waves("mean")[1], POINTS, **SIZES, rate=0.5, sample_indices=lambda key: np.arange(3)).init(0.6)


def test_a_mark_is_seen_through_a_builder_and_covers_one_sampler():
    problem = jaxcso.problems.instrumental_variables(
        jnp.multiply, jaxcso.deterministic(lambda key: (1.0, 2.0)), lambda key, instrument: instrument
    )
    with pytest.warns(RuntimeWarning, match="sample_inner ") as seen:
        jaxcso.bsgd(problem, inner_samples=2).init(0.6)
    assert len(seen) == 1
