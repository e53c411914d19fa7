"""Checked hypergradients: right with no setting, and otherwise failed with their own cause."""

import dataclasses

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn import datasets, linear_model

import jaxcso
from jaxcso import BilevelProblem, Newton, Solver
from tests.support import (
    CURVATURE,
    HYPERGRADIENT,
    KEY,
    assert_close,
    causes,
    descent,
    estimate,
    quadratic,
    temporary_bytes,
)

ONES = np.ones(3, np.float32)


def slope(function, x, step=1e-4):
    return (function(x + step) - function(x - step)) / (2 * step)


def test_it_needs_no_number_and_carries_y_only_to_save_work():
    estimator = jaxcso.aid(quadratic())
    gradient, state, info = estimate(estimator, ONES)
    assert_close((gradient, state.y), (HYPERGRADIENT, 1 / CURVATURE), 1e-6)
    assert 0 < info.error < 1e-5
    assert (estimator.stateful, estimator.deterministic) == (False, True)


def raw(name):
    """Columns in their own units, behind one of ones, split into training and validation rows."""
    rows, targets = (
        datasets.load_diabetes(return_X_y=True, scaled=False)
        if name == "diabetes"
        else datasets.load_breast_cancer(return_X_y=True)
    )
    rows = np.c_[np.ones(len(rows)), rows]
    return (rows[:400], targets[:400].astype(float)), (rows[400:], targets[400:].astype(float))


def squares(y, data):
    return ((data[0].copy() @ y - data[1].copy()) ** 2).mean() / 2


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("l1_ratio", [1.0, 0.5], ids=["lasso", "elastic net"])
@pytest.mark.parametrize(("name", "xs"), [("diabetes", [-1.0, 1.0, 3.0]), ("cancer", [-7.0, -4.0, -1.0])])
def test_sparse_regression_on_raw_data(name, xs, l1_ratio, dtype):
    train, validation = raw(name)
    penalised = np.arange(train[0].shape[1]) > 0

    def exact(x):
        """scikit-learn finds the support, and the closed form on it is differentiated."""
        model = linear_model.ElasticNet(np.exp(x), l1_ratio=l1_ratio, tol=1e-12, max_iter=10**7, precompute=True)
        signs = np.append(0, np.sign(model.fit(train[0][:, 1:], train[1]).coef_))
        free = (signs != 0) | ~penalised
        rows = train[0][:, free]

        def loss(x):
            hessian = rows.T @ rows / 400 + np.exp(x) * (1 - l1_ratio) * np.diag(penalised[free])
            y = np.linalg.solve(hessian, rows.T @ train[1] / 400 - np.exp(x) * l1_ratio * signs[free])
            return squares(y, (validation[0][:, free], validation[1]))

        return slope(loss, x)

    with jax.enable_x64(dtype == "float64"):
        problem = BilevelProblem(
            lambda x, y, _: squares(y, train),
            lambda x, y, _: squares(y, validation),
            lambda x: jnp.zeros(len(penalised)),
            inner_prox=lambda x, y, step: jaxcso.prox.elastic_net(y, step * jnp.exp(x) * penalised, l1_ratio=l1_ratio),
        )
        gradients, _, info = jax.jit(jax.vmap(lambda x: estimate(jaxcso.aid(problem), x)))(np.array(xs))
    assert not any(flags.any() for flags in info.doubts.values()), info.error
    np.testing.assert_allclose(gradients, [exact(x) for x in xs], rtol=2e-3 if dtype == "float32" else 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.filterwarnings("ignore:'C' was deprecated")  # older releases of scikit-learn have nothing else
def test_logistic_regression_on_raw_data(dtype):
    train, validation = raw("cancer")
    xs = np.array([-4.0, 0.0, 2.0, 4.0])

    def misfit(y, data, np=jnp):
        return np.logaddexp(0, (1 - 2 * data[1]) * (data[0].copy() @ y)).mean()

    def exact(x):
        model = linear_model.LogisticRegression(C=np.exp(x), solver="newton-cholesky", tol=1e-14, max_iter=1000)
        model.fit(train[0][:, 1:], train[1])
        return misfit(np.append(model.intercept_, model.coef_), validation, np)

    with jax.enable_x64(dtype == "float64"):
        problem = BilevelProblem(
            lambda x, y, _: misfit(y, train) + jnp.exp(-x) * y[1:] @ y[1:] / 800,
            lambda x, y, _: misfit(y, validation),
            lambda x: jnp.zeros(31),
        )
        gradients, _, info = jax.jit(jax.vmap(lambda x: estimate(jaxcso.aid(problem), x)))(xs)
    assert not any(flags.any() for flags in info.doubts.values()), info.error
    np.testing.assert_allclose(gradients, [slope(exact, x) for x in xs], rtol=2e-3 if dtype == "float32" else 1e-6)


RANDOM = np.random.default_rng(0)
ROWS = (RANDOM.normal(size=(50, 4)) + 3 * RANDOM.normal(size=(50, 1))).astype(np.float32)
TARGETS, DIRECTION = RANDOM.normal(size=50).astype(np.float32), RANDOM.normal(size=4).astype(np.float32)
FIT = np.linalg.lstsq(ROWS, TARGETS)[0]
AROUND_ZERO = np.concatenate([[0], 10.0 ** -np.arange(40.0), -(3.0 ** -np.arange(20.0))])


def softmax(features):
    """Intercepts are free up to a shift."""
    rows = np.random.default_rng(1).normal(size=(2, 200, features)).astype(np.float32)
    labels = np.random.default_rng(2).integers(3, size=(2, 200))

    def misfit(y, part):
        return optax.softmax_cross_entropy_with_integer_labels(rows[part] @ y["w"] + y["b"], labels[part]).mean()

    return BilevelProblem(
        lambda x, y, _: misfit(y, 0) + jnp.exp(x) * jnp.sum(y["w"] ** 2),
        lambda x, y, _: misfit(y, 1),
        lambda x: {"w": jnp.zeros((features, 3)), "b": jnp.zeros(3)},
    )


def regression(targets, outer_loss, penalty=lambda x: 0.0):
    return BilevelProblem(
        lambda x, y, _: jnp.mean((ROWS @ y - targets(x)) ** 2) + penalty(x) * y @ y, outer_loss, lambda x: jnp.ones(4)
    )


SOUND = {  # (problem, the xs)
    "at the optimum": (
        regression(lambda x: TARGETS + x * ROWS[:, 0], lambda x, y, _: y[1] + y[2] + x * x),
        AROUND_ZERO,
    ),
    "y = 0": (
        regression(lambda x: TARGETS - (1 + x) * ROWS @ FIT, lambda x, y, _: y @ DIRECTION, jnp.exp),
        AROUND_ZERO,
    ),
    "f_y = 0": (
        regression(lambda x: TARGETS * (1 + x), lambda x, y, _: jnp.mean((ROWS @ y - TARGETS) ** 2)),
        AROUND_ZERO,
    ),
    "everything zero": (regression(lambda x: TARGETS * x, lambda x, y, _: y @ y), AROUND_ZERO),
    "softmax": (softmax(4), np.linspace(-8, 8, 40)),
    "softmax without a matrix": (softmax(90), np.linspace(-6, 6, 10)),
    "softmax with f_y = 0": (
        dataclasses.replace(softmax(4), outer_loss=lambda x, y, _: softmax(4).inner_loss(x, y, None)),
        np.linspace(-8, 8, 40),
    ),
    "a simplex, up to a vertex": (
        quadratic(inner_prox=optax.projections.projection_simplex),
        np.linspace(-4, 4, 40)[:, None] * np.array([1, 0.3, -0.2]),
    ),
    "a lasso, up to no weights": (
        dataclasses.replace(
            regression(lambda x: TARGETS, lambda x, y, _: y @ DIRECTION),
            inner_prox=lambda x, y, step: jaxcso.prox.l1(y, step * jnp.exp(x)),
        ),
        np.linspace(-10, 5, 40),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", SOUND)
def test_no_false_alarm(name, dtype):
    problem, xs = SOUND[name]
    with jax.enable_x64(dtype == "float64"):
        estimator = jaxcso.aid(problem)
        gradients, _, info = jax.lax.map(lambda x: estimator.estimate(KEY, x, estimator.init(x)), xs.astype(dtype))
    assert not {name: xs[flags > 0] for name, flags in jax.device_get(info.doubts).items() if flags.any()}
    assert np.isfinite(gradients).all()


@pytest.mark.slow
@pytest.mark.parametrize("features", [4, 90])
def test_a_flat_direction_that_the_outer_loss_ignores_changes_nothing(features):
    free = softmax(features)
    pinned = dataclasses.replace(free, inner_loss=lambda x, y, _: free.inner_loss(x, y, _) + y["b"].sum() ** 2)
    assert_close(*(estimate(jaxcso.aid(problem), -2.0)[0] for problem in (free, pinned)), 1e-5)


def with_term(term):
    return quadratic(inner_loss=lambda x, y, batch: quadratic().inner_loss(x, y, batch) + term(y))


def simplex_by_bisection(z):
    def halve(_, ends):
        middle = (ends[0] + ends[1]) / 2
        low = jax.nn.relu(z - middle).sum() > 1
        return jnp.where(low, middle, ends[0]), jnp.where(low, ends[1], middle)

    return jax.nn.relu(z - jax.lax.fori_loop(0, 60, halve, (-1e4, 1e4))[0])


def wide(curvature):
    """Too large for a matrix. Neighbours are coupled, so that no scaling solves it."""
    return BilevelProblem(
        lambda x, y, _: jnp.sum(curvature * y**2 + jnp.diff(y, append=0) ** 2) / 2 - x[0] * y.sum(),
        lambda x, y, _: y[0] + y[1],
        lambda x: jnp.zeros(300),
    )


def inner_sgd(*links):
    return jaxcso.InnerLoop(optax.chain(*links, optax.sgd(0.2)), 100)


NEARLY_SINGULAR = np.array([[1, 1, 0], [1, 1.00002, 0], [0, 0, 1]], np.float32)
FAULTS = {  # (problem, solver, options, cause)
    "too few steps": (quadratic(), descent(5), {}, "inner_solution"),
    "weight decay": (quadratic(), inner_sgd(optax.add_decayed_weights(0.1)), {}, "inner_solution"),
    "a clamp": (
        with_term(lambda y: 2 * y[0]),
        jaxcso.InnerLoop(optax.chain(optax.sgd(0.2), optax.keep_params_nonnegative()), 100),
        {},
        "inner_solution",
    ),
    "a frozen entry": (quadratic(), inner_sgd(optax.stateless(lambda g, _: g.at[2].set(0))), {}, "inner_solution"),
    "a saddle where f_y = 0": (with_term(lambda y: y.sum() - y @ y + (y @ y) ** 2), None, {}, "negative_curvature"),
    "a large saddle": (wide(-5.0), Solver(lambda x, y0, _: y0), {}, "inner_solution"),
    "an l1 term": (with_term(lambda y: 1.5 * jnp.abs(y[0])), None, {}, "kink"),
    "an l1 term under a loop": (with_term(lambda y: 1.5 * jnp.abs(y).sum()), descent(500, 0.01), {}, "kink"),
    "a hinge": (with_term(lambda y: 3 * jax.nn.relu(y.sum() - 1)), None, {}, "kink"),
    "stop_gradient": (with_term(lambda y: -0.5 * y @ jax.lax.stop_gradient(y)), None, {}, "derivatives"),
    "a bisection": (quadratic(inner_prox=simplex_by_bisection), jaxcso.ProximalGradient(200), {}, "derivatives"),
    "no minimum": (quadratic(inner_loss=lambda x, y, _: -x @ y), None, {}, "no_minimum"),
    "a flat direction": (
        quadratic(inner_loss=lambda x, y, _: (y[0] - y[1] - x[0]) ** 2, outer_loss=lambda x, y, _: y[0]),
        None,
        {},
        "singular",
    ),
    "float32": (
        quadratic(
            inner_loss=lambda x, y, _: y @ NEARLY_SINGULAR @ y / 2 - (x * np.array([1, 1.00001, 1])) @ y,
            outer_loss=lambda x, y, _: y[0] ** 2,
        ),
        None,
        {},
        "rounding",
    ),
    "a NaN": (with_term(lambda y: jnp.log(y[0] - 1)), None, {}, "not_finite"),
    "a NaN in the outer loss": (quadratic(outer_loss=lambda x, y, _: jnp.sqrt(-y[0])), None, {}, "not_finite"),
    "a drowned difference": (
        quadratic(inner_loss=lambda x, y, _: quadratic().inner_loss(x, y, _) + 3e3 * x @ x),
        None,
        {"hessian": "finite_difference"},
        "finite_difference",
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "too few steps" else pytest.mark.slow) for name in FAULTS]
)
def test_a_fault_gives_nan_and_its_own_cause(name):
    problem, inner, options, cause = FAULTS[name]
    gradient, _, info = estimate(jaxcso.aid(problem, inner, **options), ONES)
    assert causes(info) == [cause]
    assert np.isnan(gradient).all()


@pytest.mark.slow
def test_run_raises_for_one_unsolved_task_and_a_library_solver_is_never_unsolved():
    def tuned(solver):
        estimator = jaxcso.over_tasks(lambda rate: jaxcso.aid(quadratic(), solver(rate)), batch=np.array([0.2, 0.01]))
        return jaxcso.run(estimator, optax.sgd(1.0), ONES, key=KEY, steps=1)

    with pytest.raises(jaxcso.Failed, match="more than 1% from a stationary point"):
        tuned(lambda rate: descent(100, rate))
    result = tuned(lambda rate: jaxcso.ProximalGradient(2, step_size=rate, warm_start=True))
    assert_close(result.params, ONES - HYPERGRADIENT)
    assert 0 < result.history["error"][0] < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("inner", [descent(25), descent(100, tolerance=0.1)], ids=["near", "within its tolerance"])
def test_a_users_y_is_polished(inner):
    assert_close(estimate(jaxcso.aid(quadratic(), inner), ONES)[0], HYPERGRADIENT, 1e-6)


@pytest.mark.slow
def test_a_warm_start_outside_the_domain_is_dropped():
    problem = BilevelProblem(lambda x, y, _: y - jnp.log(y - x), lambda x, y, _: y**2 / 2, lambda x: x + 0.1)
    estimator = jaxcso.aid(problem)
    assert_close(jax.jit(estimator.estimate)(KEY, 5.0, estimator.init(0.0))[0], 6.0)  # y = x + 1


@pytest.mark.slow
def test_the_check_goes_on_from_a_short_linear_solve():
    short, whole = (estimate(jaxcso.aid(wide(0.01), steps=steps, tolerance=1e-3), ONES) for steps in (3, 1000))
    differences = np.diff(np.eye(300), append=0, axis=0)
    exact = np.linalg.solve(0.01 * np.eye(300) + differences.T @ differences, np.ones(300))[:2].sum()
    assert_close((short[0][0], whole[0][0]), (exact, exact), 1e-3)
    assert (short[2].linear_capped, whole[2].linear_capped) == (1, 0)


def weighted_mean(values, batch_size, reduce=jnp.mean):
    """The derivative of the mean in a row's weight is (value - mean)/rows."""
    return BilevelProblem(
        lambda x, y, rows: reduce(x[rows] * jnp.sum((y - jnp.asarray(values)[rows, None]) ** 2, 1)),
        lambda x, y, _: y.mean(),
        lambda x: jnp.zeros(100),
        sample_inner=jaxcso.epochs(np.arange(len(values)), batch_size),
    )


@pytest.mark.slow
@pytest.mark.parametrize(("batch_size", "reduce"), [(5, jnp.mean), (4, jnp.mean), (7, jnp.sum)])
def test_epochs_count_each_row_once(batch_size, reduce):
    values = np.arange(10.0) ** 2
    estimator = jaxcso.aid(weighted_mean(values, batch_size, reduce))
    assert_close(estimate(estimator, jnp.ones(10))[0], (values - values.mean()) / 10)
    assert estimator.deterministic


@pytest.mark.slow
def test_memory_grows_neither_with_the_rows_nor_as_a_matrix():
    def on_rows(rows):
        return temporary_bytes(jaxcso.aid(weighted_mean(np.ones(rows), 10)), jnp.ones(rows))

    assert on_rows(20_000) - on_rows(1000) < 19_000 * 400 / 2  # a row's activations take 400 bytes
    large = quadratic(inner_loss=lambda x, y, _: jnp.sum(jnp.cosh(y - x)), inner_prox=lambda y: jnp.maximum(y, 0))
    assert temporary_bytes(jaxcso.aid(large), jnp.ones(10_000)) < 200 * 4 * 10_000


def test_a_random_sampler_is_refused():
    problem = quadratic(sample_inner=jax.random.normal)
    with pytest.raises(ValueError, match=r"aid cannot check.*epochs.*inexact=True.*stocbio or soba"):
        jaxcso.aid(problem)
    for inner in (Newton(), jaxcso.ProximalGradient(10), descent(tolerance=0.1)):
        with pytest.raises(ValueError, match="one random batch of sample_inner cannot show"):
            jaxcso.solve_inner(problem, inner, ONES, KEY)


@pytest.mark.slow
@pytest.mark.parametrize("inner", [Newton(), jaxcso.ProximalGradient(), descent(200, tolerance=1e-5)], ids=type)
def test_a_solver_that_measures_its_progress_takes_whole_passes(inner):
    amounts = jaxcso.epochs(np.array([0.0] * 9 + [10.0]), 3)
    problem = BilevelProblem(lambda x, y, a: jnp.mean((y - x * a) ** 2), None, jnp.zeros_like, sample_inner=amounts)
    assert_close(jaxcso.solve_inner(problem, inner, 1.0, KEY), 1.0)


def test_solve_inner_fails_when_it_misses_its_tolerance():
    def solve(x):
        return jaxcso.solve_inner(quadratic(), descent(1, tolerance=1e-3), x, KEY)

    with pytest.raises(jaxcso.Failed, match="cap on steps before its tolerance") as failure:
        solve(ONES)
    assert_close(failure.value.result, 0.2 * ONES)
    assert np.isnan(jax.jit(solve)(ONES)).all()


@pytest.mark.slow
def test_groups_in_raw_units(float64):
    """Each group is its own problem, whose solution has a closed form."""
    units, centre = np.repeat([1e-5, 1.0, 1e5], 2), np.array([3.0, 4, 0.3, 0.4, -4, 3])
    problem = BilevelProblem(
        lambda x, y, _: jnp.sum((units * y - centre) ** 2) / 2,
        lambda x, y, _: (units * y) @ centre,
        lambda x: jnp.ones(6),
        inner_prox=lambda x, y, step: jaxcso.prox.group_l2(y, step * x * units[::2], groups=[0, 0, 1, 1, 2, 2]),
    )
    assert_close(estimate(jaxcso.aid(problem), np.ones(3))[0], np.array([-5, 0, -5]), 1e-9)


@pytest.mark.slow
def test_products_pass_through_an_adaptive_ode_solver(float64):
    def fitting_a_decay(solver):
        def decayed(rate):
            term, steps = diffrax.ODETerm(lambda t, u, rate: -rate * u), diffrax.PIDController(1e-10, 1e-10)
            return diffrax.diffeqsolve(term, solver, 0, 1, 0.1, 1.0, rate, stepsize_controller=steps).ys[0]

        return jaxcso.aid(BilevelProblem(lambda x, y, _: (decayed(y) - x) ** 2, lambda x, y, _: y, lambda x: 1.0))

    assert_close(estimate(fitting_a_decay(diffrax.Bosh3(scan_kind="bounded")), 0.5)[0], -1 / 0.5, 1e-6)  # y = -log x
    with pytest.raises(TypeError, match='scan_kind="bounded"'):
        estimate(fitting_a_decay(diffrax.Bosh3()), 0.5)


@pytest.mark.slow
def test_products_pass_through_a_backward_rule_with_a_while_loop():
    def series(ratio, first):
        """first/(1 - ratio), summed until the terms vanish."""
        return jax.lax.while_loop(lambda s: abs(s[1]) > 1e-9, lambda s: (s[0] + s[1], s[1] * ratio), (0.0, first))[0]

    def forward(y):
        return (total := series(y, 1.0)), (y, total)

    geometric = jax.custom_vjp(lambda y: forward(y)[0])
    geometric.defvjp(forward, lambda kept, g: (g * kept[1] * series(kept[0], 1.0),))
    problem = BilevelProblem(lambda x, y, _: (geometric(y) - x) ** 2, lambda x, y, _: y, lambda x: 0.4)
    assert_close(estimate(jaxcso.aid(problem), 2.0)[0], 1 / 4)  # y = 1 - 1/x
