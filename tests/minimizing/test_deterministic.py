"""`minimize` on deterministic objectives: the answer, and an error that covers it without being idle."""

import dataclasses

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import strategies

import jaxcso
from experiments.exact_problems import DETERMINISTIC, lasso, quadratic
from tests.minimizing.plain import plain

slow = pytest.mark.slow
TURN, SIX = np.linalg.qr(np.random.default_rng(0).normal(size=(6, 6)))[0], np.arange(1.0, 7)
UNITS = np.array([1e-4, 1e3, 1, 30, 1e-2, 1e5])
SIMPLEX, BALL = optax.projections.projection_simplex, optax.projections.projection_l2_ball


def bowl(x, condition=100):
    # Copies, since jax keeps a NumPy array's float32 form for as long as any trace holds it, also under x64.
    return 1 + jnp.sum(np.geomspace(1, condition, 6) * (TURN.copy() @ (x - SIX.copy())) ** 2)


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def valleys(x, *floors):
    return jnp.stack([height + (x - place) ** 2 / 2 for place, height in floors]).min()


def assert_covers(result, answer, within):
    miss, error = np.abs(np.asarray(result.params, float) - answer), np.asarray(result.error)
    assert (miss <= error).all(), (miss, error)
    assert (error <= within).all(), error


# The function, the start, the answer, the largest error that is of use, and the options.
CASES = {
    "zero": (lambda x: x**2, 1.0, 0.0, 1e-6, {}),
    "at the start": (lambda x: (x - 1) ** 2 + 1, 1.0, 1.0, 1e-5, {}),
    "tiny loss": (lambda x: 1e-12 * (x - 3) ** 2, 0.0, 3.0, 1e-5, {}),
    "large constant": (lambda x: 1e5 + jnp.cosh(x - 3), 0.0, 3.0, 1e-3, {}),
    "far": (lambda x: (x / 1e8 - 3) ** 2 + 1, 0.0, 3e8, 1e3, {}),
    "near": (lambda x: jnp.cosh(1e6 * x - 3), 0.0, 3e-6, 1e-11, {}),
    "quartic": (lambda x: (x - 3) ** 4, 0.0, 3.0, 0.05, {}),
    "ill-conditioned": (lambda x: bowl(x, 1e7), np.zeros(6), SIX, 1e-3, {}),
    "units": (lambda x: bowl(x / UNITS.copy()), np.zeros(6), SIX * UNITS, 1e-4 * UNITS, {}),
    "rosenbrock": (rosenbrock, np.full(6, -0.5), 1.0, 1e-4, {}),
    "kink": (lambda x: jnp.abs(x - 0.3) + 0.1 * x**2 + 0.5 * x, 2.0, 0.3, 1e-3, {}),
    "ridge": (
        lambda x: 3 * jnp.abs(x[0] + 2 * x[1] - 1) + jnp.sum((x - 1) ** 2),
        np.array([3.0, -2]),
        [0.6, 0.2],
        0.01,
        {},
    ),
    "vertex": (lambda x: jnp.abs(TURN @ (x - SIX)).sum(), np.zeros(6), SIX, 0.02, {}),
    "from a plateau": (lambda x: jnp.minimum((x + 1) ** 2, 4), 5.0, -1.0, 1e-5, {}),
    "from a summit": (lambda x: jnp.cos(x), 0.0, np.pi, 1e-4, {"bounds": (0, 6)}),
    "from a saddle": (
        lambda x: 1 + x[0] * x[1] + (x @ x) ** 2 / 8,
        np.zeros(2),
        [1, -1],
        1e-5,
        {"bounds": ([0, -9], 9)},
    ),
    "lower valley": (lambda x: jnp.minimum((x - 2) ** 2 / 2, (x - 5) ** 2 - 1), 0.0, 5.0, 1e-4, {}),
    "far valley": (lambda x: valleys(x, (0.2, 10), (-6, 9)), 0.0, -6.0, 1e-3, {}),
    "valley behind the start": (lambda x: valleys(x, (-1, 10), (3.5, 9)), 0.0, 3.5, 1e-3, {}),
    "valley past another": (lambda x: valleys(x, (0.5, 10), (-2, 11), (-7, 9)), 0.0, -7.0, 1e-3, {}),
    "valley after valley": (lambda x: valleys(x, (0.5, 10), (4, 9), (12.5, 8)), 0.0, 12.5, 1e-3, {}),
    "cliff beyond": (lambda x: (x - 2) ** 2 - jnp.maximum(x - 3, 0) ** 4, 0.0, 2.0, 1e-5, {}),
    "edge of the domain": (lambda x: x - jnp.log(x) / 100, 5.0, 0.01, 1e-6, {}),
    "undefined outside": (
        lambda x: jnp.sum(x**1.5 + x * np.array([1, -1.5])),
        np.full(2, 3.0),
        [0, 1],
        1e-5,
        {"bounds": (0, None)},
    ),
    "fixed entry": (
        lambda x: jnp.sum((x - 1) ** 2) + x[0] * x[1],
        np.zeros(2),
        [4, -1],
        1e-5,
        {"bounds": (np.array([4, -np.inf]), [4, None])},
    ),
    "simplex": (
        lambda x: jnp.sum((x - np.array([0.8, 0.5, -0.3])) ** 2),
        np.ones(3),
        [0.65, 0.35, 0],
        1e-5,
        {"projection": SIMPLEX},
    ),
    "ball": (lambda x: x @ np.array([3.0, 4]), np.zeros(2), [-0.6, -0.8], 1e-5, {"projection": BALL}),
}


@pytest.mark.parametrize("name", CASES)
def test_the_error_covers_the_answer(name):
    function, start, answer, within, options = CASES[name]
    result = jaxcso.minimize(plain(function), start, **options)
    assert_covers(result, answer, within)
    assert abs(result.value - function(jnp.asarray(answer + 0 * start, float))) <= result.value_error


@pytest.mark.parametrize("name", ["ill-conditioned", "units", "rosenbrock", "ridge", "simplex"])
def test_float64_goes_further(name, float64):
    function, start, answer, within, options = CASES[name]
    assert_covers(jaxcso.minimize(plain(function), start, **options), answer, 1e-4 * within)


@hypothesis.settings(max_examples=12)
@hypothesis.given(strategies.integers(0, 10**6))
def test_a_random_problem_in_random_units_and_bounds(seed):
    """The answer is chosen first. Some of its entries lie on a bound, with a slope that holds them there."""
    random = np.random.default_rng(seed)
    units, answer, held = 10 ** random.uniform(-4, 4, 5), random.normal(size=5), random.random(5) < 0.3
    mix, size = random.normal(size=(8, 5)), 10 ** random.uniform(-6, 6)

    def function(x):
        z = x / units - answer
        return size * (jnp.logaddexp(mix @ z, -mix @ z).sum() + held @ z)

    low = np.where(held, answer, -np.inf) * units
    assert_covers(jaxcso.minimize(plain(function), np.zeros(5), bounds=(low, None)), answer * units, 1e-3 * units)


@pytest.mark.parametrize(
    ("function", "is_flat"),
    [
        (lambda x: 1 + (x[0] + x[1] - 1) ** 2 + (x[2] - 2) ** 2, [True, True, False]),
        (lambda x: 1 + (x[2] - 2) ** 2, [True, True, False]),
        (lambda x: 1 + jnp.exp(x[0]) + x[1] ** 2 + (x[2] - 2 + jnp.exp(x[0])) ** 2, [True, False, False]),
        (lambda x: 1 + 0 * x[0], [True] * 3),
    ],
    ids=["redundant", "unused", "asymptote", "constant"],
)
def test_the_error_is_infinite_along_a_flat_direction(function, is_flat):
    result = jaxcso.minimize(plain(function), np.zeros(3))
    assert np.isinf(result.error).tolist() == is_flat
    assert abs(result.params[2] - 2) <= result.error[2]
    assert result.value == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize(
    ("function", "start", "options", "cause", "words"),
    [
        (lambda x: -x, 0.0, {}, "unbounded", "falls without end"),
        (lambda x: -jnp.log(x), 1.0, {}, "unbounded", "pass bounds"),
        (lambda x: -jnp.exp(x), 1.0, {}, "unbounded", "falls without end"),
        (lambda x: jnp.log(x), 1.0, {}, "unbounded", "falls without end"),
        (lambda x: (x[0] - 1) ** 2 - x[1], np.zeros(2), {}, "unbounded", "falls without end"),
        (lambda x: jnp.sqrt(x), -1.0, {}, "not_finite", "fails at x0"),
        (lambda x: jnp.where(x < 1, (x - 3) ** 2, jnp.nan), 0.0, {}, "not_finite", "still falls towards points"),
        (lambda x: jnp.where(x < 1, 4e3 + (x - 3) ** 2, jnp.nan), 0.0, {}, "not_finite", "still falls towards points"),
        (lambda x: (x - 3) ** 2 + 5 * jax.lax.stop_gradient(x), 0.0, {}, "not_a_gradient", "stop_gradient"),
        (bowl, np.zeros(6), {"tolerance": 1e-12}, "tolerance", "use float64"),
        (lambda x: 1 + x[0] ** 2, np.ones(2), {"tolerance": 0.1}, "tolerance", r"x\[1\] has an error of inf.*flat"),
        (rosenbrock, np.full(6, -0.5), {"tolerance": 1e-3, "budget": 40}, "budget", "budget of 40"),
    ],
)
def test_a_failure_names_its_cause(function, start, options, cause, words):
    with pytest.raises(jaxcso.Failed, match=words) as failure:
        jaxcso.minimize(plain(function), start, **options)
    assert failure.value.doubts == (cause,)
    assert failure.value.result.samples < 500
    assert np.isfinite(failure.value.result.params).all()


def test_a_plateau_between_bounds_is_no_valley():
    result = jaxcso.minimize(plain(lambda x: 1 + 0 * x), 4.0, bounds=(2, 9))
    assert (result.error, result.value_error < 1e-5) == (np.inf, True)


def test_a_kink_whose_place_rounding_blurs_has_a_useful_error():
    hazy = plain(lambda x: 3000 + 20 * (x - 1) * jnp.sign(x - 1 + 5e-5 * jnp.sin(3e6 * x)) + (x - 1) ** 2)
    for start in (-3.0, -2.0, -1.0, 0.0):
        assert_covers(jaxcso.minimize(hazy, start), 1.0, 0.02)


def test_a_faded_slope_before_a_failure_counts_in_the_values_error():
    result = jaxcso.minimize(plain(lambda x: jnp.where(x > -9, 1 + jnp.exp(x), jnp.nan)), 0.0)
    assert 1e-4 < result.value - 1 <= result.value_error < 2e-3
    result = jaxcso.minimize(plain(lambda x: jnp.where(x <= 1, 1e5 + (x - 2) ** 2, jnp.nan)), 1.0)
    assert result.value - 1e5 <= result.value_error < 5


def test_the_scan_for_valleys_leaves_a_budget_enough_to_measure_the_error():
    result = jaxcso.minimize(plain(lambda x: 1e3 + jnp.sum((x - 0.5) ** 2)), np.zeros(4), budget=70)
    assert_covers(result, 0.5, 0.01)


def test_a_tolerance_and_a_budget_stop_early():
    estimator, start = plain(lambda x: jnp.sum((x - SIX) ** 4) + bowl(x)), np.zeros(6)
    whole, loose = (jaxcso.minimize(estimator, start, tolerance=tolerance) for tolerance in (None, 0.5))
    assert_covers(loose, SIX, 0.5)
    assert (loose.ended, whole.ended) == ("tolerance", "converged")
    assert len(loose.history["step"]) < len(whole.history["step"])
    short = jaxcso.minimize(estimator, start, budget=50)
    assert short.samples <= 50
    assert_covers(short, SIX, np.inf)


def test_the_hessian_is_that_of_the_flattened_x(float64):
    exact = jax.hessian(rosenbrock)(jnp.ones(3))
    start = {"a": jnp.zeros(2), "b": 0.0, "count": jnp.int32(3)}

    def estimate(key, x, state):
        value, (a, b) = jax.value_and_grad(lambda a, b: rosenbrock(jnp.append(a, b)), (0, 1))(x["a"], x["b"])
        return {"a": a, "b": b, "count": 0}, state, jaxcso.Info(value, 1, extras={"b": x["b"]})

    result = jaxcso.minimize(
        jaxcso.Estimator(lambda x: (), estimate), start, bounds=(None, {"a": 9, "b": 1, "count": None})
    )
    np.testing.assert_allclose(result.hessian(), exact, rtol=1e-5, atol=1e-4)
    assert (result.params["count"], result.extras) == (3, {"b": result.params["b"]})
    with pytest.raises(jaxcso.Failed, match="kink"):
        jaxcso.minimize(plain(CASES["kink"][0]), 2.0).hessian()


@pytest.mark.parametrize("name", ["plain", pytest.param("units", marks=slow), "bounds", "from a plateau"])
def test_twenty_thousand_entries(name):
    random = np.random.default_rng(0)
    answer, units = random.normal(size=20_000), 10 ** random.uniform(-3, 3, 20_000) if name == "units" else 1

    def function(x):
        loss = jnp.mean(jnp.logaddexp(x / units - answer, answer - x / units))
        return jnp.minimum(loss, 3) if name == "from a plateau" else loss

    cap, start = 1 if name == "bounds" else np.inf, np.full(20_000, 5.0 * (name == "from a plateau"))
    result = jaxcso.minimize(plain(function), start, bounds=(-cap, cap))
    assert result.error is None
    assert "x" not in result.history
    assert np.abs(result.params / units - np.clip(answer, -cap, cap)).max() < 0.01


def test_a_large_x_on_a_plateau_or_with_a_false_gradient_is_no_sharp_minimum():
    assert np.isinf(jaxcso.minimize(plain(lambda x: 1 + 0 * x[0]), np.zeros(300)).error).all()
    with pytest.raises(jaxcso.Failed, match="values and the gradients disagree"):
        jaxcso.minimize(plain(lambda x: jnp.sum((x - 3) ** 2 + 5 * jax.lax.stop_gradient(x))), np.zeros(300))
    with pytest.raises(ValueError, match=r"tolerance.*300 entries"):
        jaxcso.minimize(plain(jnp.sum), np.zeros(300), tolerance=0.1)


@slow
@pytest.mark.parametrize("name", DETERMINISTIC)
def test_bilevel_problems_in_other_units(name):
    known = DETERMINISTIC[name]()
    units = UNITS[: len(known.start)]
    bounds = tuple(bound * units for bound in known.bounds)
    result = jaxcso.minimize(known.build(lambda x: x / units), known.start * units, bounds=bounds)
    assert_covers(result, known.answer * units, 0.01 * units)
    assert abs(result.value - known.objective(np.array(known.answer))) <= result.value_error < 0.01


@slow
def test_a_lasso_with_every_weight_zero_finds_its_way():
    estimator = jaxcso.aid(lasso().build(lambda x: x))
    result = jaxcso.minimize(estimator, jnp.array([4.0]))
    assert_covers(result, np.log(0.8), 0.01)
    np.testing.assert_allclose(result.y, [2.2, 0, 0], atol=1e-3)
    walled = jaxcso.minimize(estimator, jnp.array([4.0]), bounds=(2, 9))
    assert np.isinf(walled.error).all()
    value = jaxcso.evaluate(estimator, jnp.array([4.0]))
    assert abs(value.value - 6.5) <= value.error < 1e-4


@slow
def test_a_trial_at_which_the_inner_solve_fails_shortens_the_step():
    """y = 1/x, and the inner problem has no minimum at a negative x."""
    problem = jaxcso.BilevelProblem(
        lambda x, y, batch: x * y**2 / 2 - y, lambda x, y, batch: jnp.log(jnp.cosh(y - 20)), lambda x: 0.0
    )
    estimator, flags = jaxcso.aid(problem), []

    def estimate(key, x, state):
        made = estimator.estimate(key, x, state)
        jax.debug.callback(flags.append, jnp.isnan(made[0]))
        return made

    assert_covers(jaxcso.minimize(dataclasses.replace(estimator, estimate=estimate), 0.2), 0.05, 1e-5)
    assert any(flags)


@slow
def test_epochs_give_whole_passes_at_both_levels():
    rows = np.linspace(0, 2, 50, dtype=np.float32)
    problem = jaxcso.BilevelProblem(
        lambda x, y, batch: jnp.mean((y - x * batch) ** 2),
        lambda x, y, batch: (jnp.mean((y - 3 * batch) ** 2), {"y": y}),
        lambda x: 0.0,
        sample_inner=jaxcso.epochs(rows, 16),
        sample_outer=jaxcso.epochs(rows, 7),
        has_aux=True,
    )
    result = jaxcso.minimize(problem, 0.0)
    assert_covers(result, 3, 1e-4)
    assert (result.ended, result.value) == ("converged", pytest.approx(9 * rows.var(), rel=1e-5))


@slow
def test_folds_are_split_over_a_mesh():
    def on_fold(shift):
        problem = quadratic().build(lambda x: x)
        return jaxcso.aid(dataclasses.replace(problem, outer_loss=lambda x, y, _: problem.outer_loss(x, y + shift, _)))

    estimator = jaxcso.over_tasks(on_fold, batch=jnp.linspace(-1, 1, 6), carry_state=True)
    with jax.set_mesh(jax.make_mesh((4,), ("devices",))):
        result = jaxcso.minimize(estimator, np.ones(3, np.float32))
    assert_covers(result, quadratic().answer, 1e-4)
    assert result.y.shape == (6, 3)
    assert len(result.y.sharding.device_set) == 4
