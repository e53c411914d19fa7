import dataclasses
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.interpreters import mlir

import jaxcso
from tests.methods import Bilevel
from tests.support import (
    CURVATURE,
    HYPERGRADIENT,
    KEY,
    assert_close,
    assert_mean,
    descent,
    estimate,
    flat,
    gradients,
    quadratic,
    settled,
    temporary_bytes,
)

ONES = np.ones(3, np.float32)


@pytest.mark.parametrize(("distribution", "shrinkage"), [("gaussian", 1), ("sphere", 1), ("unit", 3)])
def test_the_mean_is_the_n_step_hypergradient(distribution, shrinkage):
    jacobian = (1 - (1 - 0.1 * CURVATURE) ** 5) / CURVATURE
    estimator = jaxcso.pzobo(quadratic(), descent(5, 0.1), distribution=distribution)
    assert_mean(gradients(estimator, ONES, 20_000), jacobian**2 / shrinkage, resolves=0.01)


def test_unit_directions_are_scaled_for_each_tensor_and_spare_the_direct_term():
    problem = jaxcso.BilevelProblem(
        lambda x, y, batch: (y - x["a"] - x["b"].sum()) ** 2 / 2, lambda x, y, batch: y + x["b"].sum(), lambda x: 0.0
    )
    estimator = jaxcso.pzobo(problem, descent(1, 1.0), distribution="unit")
    assert_mean(gradients(estimator, {"a": 0.0, "b": jnp.zeros(4)}, 20_000), [1] + [1.25] * 4, resolves=0.05)


@pytest.mark.parametrize("method", [jaxcso.pzobo, jaxcso.hozog])
def test_follows_x_into_the_inner_start(method):
    def loss(x, y, batch):
        return y**2 / 2

    estimator = method(jaxcso.BilevelProblem(loss, loss, lambda x: x), descent(3, 0.1))
    assert_mean(gradients(estimator, 1.0, 20_000), 0.531441, resolves=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("method", [jaxcso.pzobo, jaxcso.hozog])
def test_batch_noise_cancels_between_the_inner_runs(method):
    # y is linear in the noise and f in y, so shared batches leave the noiseless estimate. Others would add 100/mu.
    def build(noise):
        problem = quadratic(
            inner_loss=lambda x, y, batch: y @ (CURVATURE * y) / 2 - (x + batch) @ y,
            outer_loss=lambda x, y, batch: y.sum() + batch.sum(),
            sample_inner=lambda key: noise * jax.random.normal(key, (3,)),
            sample_outer=lambda key: noise * jax.random.normal(key, (3,)),
        )
        return method(problem, descent(10), directions=3, smoothing=0.1)

    (noisy, _, info), (clean, _, _) = (estimate(build(noise), ONES) for noise in (100.0, 0.0))
    assert_close(noisy, clean, 2e-3)
    assert info.samples == 10 + 1


def test_central_differences_cancel_the_curvature():
    problem = jaxcso.BilevelProblem(lambda x, y, batch: (y - x**2) ** 2 / 2, lambda x, y, batch: y, lambda x: 0.0)
    forward, central = (
        estimate(jaxcso.pzobo(problem, descent(1, 1.0), directions=8, smoothing=1.0, central=central), 0.0)[0]
        for central in (False, True)
    )
    assert central == 0
    assert abs(forward) > 1e-3


def test_a_warm_start_sees_only_the_n_step_jacobian():
    problem = quadratic(inner_init=lambda x: 1 / CURVATURE)
    estimator = jaxcso.pzobo(problem, descent(10, 0.1, warm_start=True))
    assert_mean(gradients(estimator, ONES, 20_000), [0.6513, 0.2232, 0.0621], resolves=0.04)


def test_the_step_is_widened_where_x_would_round_it_away():
    problem = jaxcso.BilevelProblem(lambda x, y, batch: (y - x) ** 2 / 2, lambda x, y, batch: y, lambda x: 0.0)
    assert_mean(gradients(jaxcso.pzobo(problem, descent(1, 1.0)), 1e7, 20_000), 1.0, resolves=0.06)


def test_bfloat16_is_widened():
    estimator = jaxcso.pzobo(quadratic(), descent(), smoothing=1e-3)
    assert_mean(gradients(estimator, jnp.ones(3, jnp.bfloat16), 10_000), HYPERGRADIENT, resolves=0.08)


@pytest.mark.slow
def test_chunks_of_directions_give_the_same_estimate_in_bounded_memory():
    assert_close(
        *(estimate(jaxcso.pzobo(quadratic(), descent(), directions=7, chunk_size=size), ONES)[0] for size in (None, 3)),
        1e-3,
    )
    problem = quadratic(inner_loss=lambda x, y, batch: y @ y / 2 - x @ y)
    few, many = (
        temporary_bytes(jaxcso.pzobo(problem, descent(), directions=count, chunk_size=8), jnp.ones(5000))
        for count in (16, 1600)
    )
    assert many < 1.05 * few


def test_directions_go_through_convolutions_one_at_a_time_on_a_cpu():
    def features(x, batch):
        return jax.lax.conv(jnp.ones((2, 1, 6, 6)), x, (1, 1), "VALID").sum()

    problem = jaxcso.BilevelProblem(
        lambda features, y, batch: (y - features) ** 2, lambda x, y, batch: y, lambda x: 0.0, inner_features=features
    )

    def is_grouped(**options):
        estimator, x = jaxcso.pzobo(problem, descent(2), directions=4, **options), jnp.ones((5, 1, 3, 3))
        return "f32[20,1,3,3]" in str(jax.make_jaxpr(estimator.estimate)(KEY, x, estimator.init(x)))

    assert is_grouped(chunk_size=4)
    assert is_grouped() == (jax.default_backend() != "cpu")


ZEROTH_ORDER = [jaxcso.pzobo, jaxcso.hozog]


@pytest.mark.parametrize("method", ZEROTH_ORDER)
def test_as_many_orthogonal_directions_as_entries_are_exact(method, float64):
    case = Bilevel("nested")
    estimator = method(case.problem, descent(60, 0.4), directions=4, distribution="orthogonal", central=True)
    assert_close(flat(estimate(estimator, case.x)[0]), case.exact, 1e-9)
    with pytest.raises(ValueError, match="directions is 5, but x has 4 entries"):
        method(case.problem, descent(), directions=5, distribution="orthogonal").init(case.x)


EXACT_SOLVER = jaxcso.Solver(lambda x, y0, batch: x / CURVATURE)


@pytest.mark.parametrize(
    ("method", "distribution", "error_kept"),
    [
        (jaxcso.pzobo, "orthogonal", 1 - 2 / 3),
        (jaxcso.pzobo, "gaussian", 1 - 2 / 6),
        (jaxcso.hozog, "sphere", 1 - 2 / 4),
    ],
)
def test_the_control_variate_keeps_the_mean_and_shrinks_the_variance_at_its_rate(method, distribution, error_kept):
    options = {"directions": 2, "distribution": distribution, "central": True, "smoothing": 0.1}
    samples = gradients(method(quadratic(), EXACT_SOLVER, control_variate=True, **options), ONES, 20_000, steps=3)
    assert_mean(samples, HYPERGRADIENT, resolves=0.03)
    plain = (1 / (1 - error_kept) - 1) * HYPERGRADIENT @ HYPERGRADIENT  # the variance of the first step
    assert_mean(np.sum((samples - HYPERGRADIENT) ** 2, axis=1), plain * error_kept**2, resolves=0.1 * plain)


def test_at_a_fixed_point_the_control_variate_becomes_exact():
    estimator = jaxcso.pzobo(quadratic(), EXACT_SOLVER, distribution="orthogonal", control_variate=True, smoothing=0.1)
    assert estimator.stateful
    assert_close(settled(estimator, ONES, steps=100)[0], HYPERGRADIENT, 1e-4)
    with pytest.raises(ValueError, match=r"control_variate needs.*orthogonal"):
        jaxcso.pzobo(quadratic(), EXACT_SOLVER, distribution="unit", control_variate=True)


def on_features(features):
    return jaxcso.BilevelProblem(
        lambda features, y, rows: jnp.sum((y - features) ** 2) / 2,
        lambda x, y, rows: y @ y / 2 + x.sum(),
        lambda x: x / 2,
        sample_inner=lambda key: jax.random.uniform(key, (3, 3)),
        inner_features=features,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "options", "inner"),
    [(jaxcso.pzobo, {"directions": 3}, {"tolerance": 0.1}), (jaxcso.hozog, {"central": True}, {})],
)
def test_solving_all_points_in_one_loop_changes_nothing(method, options, inner, float64):
    problem, x = on_features(lambda x, rows: jnp.tan(rows @ x)), jnp.full(3, 0.3)
    if inner:  # a tolerance needs all the data
        data = problem.sample_inner(jax.random.key(0))
        problem = dataclasses.replace(problem, sample_inner=jaxcso.deterministic(lambda key: data))
    together, apart = (method(problem, descent(4, **inner), chunk_size=size, **options) for size in (None, 8))
    assert_close(estimate(together, x), estimate(apart, x), 1e-9)
    programs = [str(jax.make_jaxpr(each.estimate)(jax.random.key(0), x, each.init(x))) for each in (together, apart)]
    assert programs[0].count(" tan ") < programs[1].count(" tan ")


@pytest.mark.slow
def test_one_direction_needs_no_batching_rule():
    doubled = jax.extend.core.Primitive("doubled")
    doubled.def_abstract_eval(lambda x: x)
    mlir.register_lowering(doubled, mlir.lower_fun(lambda x: 2 * x, multiple_results=False))
    own, plain = (
        estimate(jaxcso.pzobo(on_features(lambda x, rows, f=f: rows @ f(x)), descent(4)), jnp.ones(3))[0]
        for f in (doubled.bind, lambda x: 2 * x)
    )
    assert_close(own, plain, 1e-3)


def following(solve, outer_loss=lambda x, y, batch: y**2 / 2):
    return jaxcso.BilevelProblem(None, outer_loss, jnp.zeros_like), jaxcso.Solver(lambda x, y0, batch: solve(x))


@pytest.mark.parametrize("method", ZEROTH_ORDER)
def test_the_default_smoothing_follows_the_size_of_x(method):
    def slope(x, unit, offset):
        arguments = following(lambda x: jnp.sin(x / unit) + offset, lambda x, y, batch: y)
        return estimate(method(*arguments, distribution="orthogonal", central=True), x)[0] * unit

    # In the last three, x is only passing zero, and 1% of it would be lost beside the offset.
    x, unit = jnp.array([1e-6, 1e-3, 1e5, 0, 1e-7, -1e-30]), jnp.array([1e-6, 1e-3, 1e5, 1, 1, 1])
    assert_close(jax.vmap(slope, (0, 0, None))(x, unit, 1.0), np.cos(x / unit), 0.02)


def test_each_setting_in_a_short_array_keeps_its_unit():
    units = jnp.array([1e-4, 1e-2])
    arguments = following(lambda x: jnp.sin(x / units), lambda x, y, batch: y.sum())
    estimator = jaxcso.pzobo(*arguments, directions=2, distribution="orthogonal", central=True)
    assert_close(estimate(estimator, units)[0] * units, np.cos([1.0, 1.0]), 0.01)


@pytest.mark.parametrize(
    ("method", "solve", "outer_loss"),
    [
        (jaxcso.hozog, lambda x: x, lambda x, y, batch: 1e6 + y**2 / 2),
        (jaxcso.hozog, lambda x: x, lambda x, y, batch: 1e9 + y**2 / 2),
        (jaxcso.hozog, lambda x: x + 5e5, lambda x, y, batch: y - 5e5),
        (jaxcso.pzobo, lambda x: x + 5e5, lambda x, y, batch: y - 5e5),
    ],
)
def test_a_difference_that_is_lost_in_rounding_fails(method, solve, outer_loss):
    gradient, _, info = estimate(method(*following(solve, outer_loss), directions=3), 1.0)
    assert info.doubts["lost_difference"]
    assert np.isnan(gradient)


FLAT = {
    "at a bound": (lambda x: jnp.minimum(x, 0.5), lambda x, y, batch: 1 + y),
    "before a kink": (lambda x: jnp.maximum(x, 1.5), lambda x, y, batch: 1 + y),
    "at zero": (lambda x: jax.nn.relu(x - 1.5), lambda x, y, batch: 1 + y),
    "up to rounding": (lambda x: jnp.exp(jnp.log(3 * x)) / x, lambda x, y, batch: y),
    "at a shallow optimum": (lambda x: x, lambda x, y, batch: 2 + 1e-3 * (y - 1) ** 2),
    "between the steps of a score": (lambda x: x, lambda x, y, batch: 1 + jnp.round(y / 10)),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.slow) for name in FLAT])
@pytest.mark.parametrize("method", ZEROTH_ORDER)
def test_a_slope_of_zero_does_not_fail(method, name):
    assert np.abs(gradients(method(*following(*FLAT[name])), 1.0, 2000)).max() < 1e-3


def test_a_direction_that_is_short_by_chance_does_not_fail():
    # A typical difference spans 20 rounding errors, and the function levels off beyond x.
    estimator = jaxcso.pzobo(*following(lambda x: 1 + 3 * jnp.exp(x), lambda x, y, batch: y))
    assert_mean(1e5 * gradients(estimator, -12.0, 4000), 3e5 * np.exp(-12), resolves=0.3)


def test_a_large_entry_of_y_that_x_leaves_alone_hides_nothing():
    problem = jaxcso.BilevelProblem(None, lambda x, y, batch: y.sum(), lambda x: jnp.zeros(2))
    inner = jaxcso.Solver(lambda x, y0, batch: jnp.array([1e6, x]))
    assert_close(estimate(jaxcso.pzobo(problem, inner, distribution="orthogonal"), 1.0)[0], 1.0, 1e-3)


def test_a_billion_directions_take_no_memory_on_the_host():
    estimator = jaxcso.pzobo(quadratic(), descent(3), directions=10**9)
    tracemalloc.start()
    try:
        jax.eval_shape(estimator.estimate, KEY, ONES, estimator.init(ONES))
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()
    with jaxcso.assume_device_memory(2**34), pytest.raises(ValueError, match="Lower directions"):
        jaxcso.pzobo(quadratic(), jaxcso.BlackBox(lambda x, y0, batch: x), directions=10**9).init(ONES)
