"""Implicit methods with any inner solver and any linear solver, and their tolerances."""

import dataclasses

import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optax
import optimistix
import pytest
from sklearn.linear_model import Ridge

import jaxcso
from tests.bilevel.regressions import GRAM, PULL, REGRESSIONS, ROWS, SIZE, TARGETS, A, Regression, squared_error
from tests.support import CURVATURE, HYPERGRADIENT, KEY, assert_close, descent, estimate, quadratic, temporary_bytes

ONES = np.ones(3)
RIDGE = Regression(
    [0.3],
    None,
    lambda x: np.linalg.solve(GRAM + x[0] * np.eye(SIZE), PULL),
    lambda x, y, batch: squared_error(x, y, batch) + x[0] * y @ y / 2,
)
CLOSED_FORM = jaxcso.Solver(lambda x, y0, batch: jnp.linalg.solve(GRAM.copy() + x[0] * jnp.eye(SIZE), PULL.copy()))
SOLVERS = {
    "closed form": CLOSED_FORM,
    "trained model": jaxcso.Solver(lambda x, y0, batch: RIDGE.solve(RIDGE.x)),
    "optimistix": jaxcso.Solver(
        lambda x, y0, batch: (
            optimistix.minimise(lambda y, x: RIDGE.loss(x, y, batch), optimistix.BFGS(1e-11, 1e-11), y0, x).value
        )
    ),
    "scikit-learn": jaxcso.BlackBox(lambda x, y0, batch: Ridge(ROWS * x[0], fit_intercept=False).fit(A, TARGETS).coef_),
    "lbfgs to a tolerance": jaxcso.InnerLoop(optax.lbfgs(), 100, tolerance=1e-8),
    "proximal gradient": jaxcso.ProximalGradient(1000, tolerance=1e-10),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SOLVERS)
def test_aid_needs_no_derivative_of_the_solver(name, float64):
    gradient, _, info = estimate(jaxcso.aid(RIDGE.problem, SOLVERS[name], steps=10), np.array(RIDGE.x))
    assert_close((gradient, info.inner_residual), (RIDGE.hypergradient(), 0), 1e-6)


@pytest.mark.slow
def test_optimistix_finds_the_lassos_fixed_point(float64):
    case = REGRESSIONS["lasso"]

    def solve(x, y0, batch):
        def step(y, x):
            return case.prox(x, y - 0.3 * jax.grad(case.loss, 1)(x, y, batch), 0.3)

        return optimistix.fixed_point(step, optimistix.FixedPointIteration(1e-13, 1e-13), y0, x, max_steps=5000).value

    gradient = estimate(jaxcso.aid(case.problem, jaxcso.Solver(solve), steps=10), np.array(case.x))[0]
    assert_close(gradient, case.hypergradient(), 1e-6)


def test_itd_differentiates_a_solver_and_needs_no_inner_loss(float64):
    problem = dataclasses.replace(RIDGE.problem, inner_loss=None)
    assert_close(estimate(jaxcso.itd(problem, CLOSED_FORM), np.array(RIDGE.x))[0], RIDGE.hypergradient(), 1e-6)


@pytest.mark.slow
def test_a_host_solver_of_another_problem_fails():
    wrongly_scaled = jaxcso.BlackBox(lambda x, y0, batch: Ridge(x[0], fit_intercept=False).fit(A, TARGETS).coef_)
    with pytest.raises(jaxcso.Failed, match="another scaling of the penalty"):
        jaxcso.run(
            jaxcso.aid(RIDGE.problem, wrongly_scaled, steps=10), optax.sgd(0.0), np.array([0.1]), key=KEY, steps=1
        )


def test_an_inner_loop_stops_at_the_first_step_within_its_tolerance():
    # The slowest entry's gradient is 0.8**n, and 0.8**21 is the first below 0.01.
    for steps, taken, capped in [(100, 21, 0), (21, 21, 0), (20, 20, 1)]:
        _, state, info = estimate(jaxcso.direct(quadratic(), descent(steps, tolerance=0.01)), ONES)
        assert_close((state.y[0], info.inner_residual, info.inner_capped), (1 - 0.8**taken, 0.8**taken, capped), 1e-5)


@pytest.mark.parametrize("options", [{}, {"solver": "fixed_point", "step_size": 0.4}], ids=["cg", "fixed point"])
def test_a_linear_solve_stops_at_its_tolerance_or_says_that_it_did_not(options):
    loose, capped = (
        estimate(jaxcso.aid(quadratic(), descent(), steps=steps, tolerance=0.3, inexact=True, **options), ONES)[2]
        for steps in (50, 1)
    )
    assert 0.05 < loose.linear_residual <= 0.3
    assert (loose.linear_capped, capped.linear_capped, loose.inner_capped) == (0, 1, None)


CAPPED = {
    "proximal": lambda: jaxcso.amigo(quadratic(), jaxcso.ProximalGradient(2, tolerance=1e-4), steps=3, step_size=0.2),
    "f2sa": lambda: jaxcso.f2sa(quadratic(), descent(5, tolerance=1e-4), penalty=10),
    "a probe": lambda: jaxcso.pzobo(
        quadratic(inner_init=lambda x: 1 / CURVATURE), descent(1, tolerance=1e-4), directions=2, smoothing=0.1
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CAPPED)
def test_run_fails_at_a_capped_solve(name):
    with pytest.raises(jaxcso.Failed, match="before its tolerance"):
        jaxcso.run(CAPPED[name](), optax.sgd(0.0), ONES, key=KEY, steps=1)


@pytest.mark.parametrize("case", [RIDGE, REGRESSIONS["lasso"]], ids=["ridge", "lasso"])
@pytest.mark.parametrize("inexact", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_lineax_solver(case, inexact, float64):
    def dense(operator, b, start):
        matrix = lineax.FunctionLinearOperator(operator, jax.eval_shape(lambda: b))
        return lineax.linear_solve(matrix, b, lineax.LU()).value

    gradient, _, info = estimate(
        jaxcso.aid(case.problem, SOLVERS["proximal gradient"], solver=dense, inexact=inexact), np.array(case.x)
    )
    assert_close((gradient, info.linear_residual), (case.hypergradient(), 0), 1e-6)


@pytest.mark.parametrize("preconditioner", [lambda v: v / CURVATURE, lambda x, y, v: v * y / x])
@pytest.mark.parametrize("options", [{}, {"solver": "fixed_point", "step_size": 1.0}], ids=["cg", "fixed point"])
def test_the_exact_inverse_as_a_preconditioner_needs_one_step(preconditioner, options):
    estimator = jaxcso.aid(quadratic(), descent(), steps=1, preconditioner=preconditioner, inexact=True, **options)
    assert_close(estimate(estimator, ONES)[0], HYPERGRADIENT)


def test_a_rough_preconditioner_keeps_cg_exact(float64):
    estimator = jaxcso.aid(
        quadratic(), descent(200), steps=3, preconditioner=lambda v: v * np.array([1.0, 3.0, 0.1]), inexact=True
    )
    assert_close(estimate(estimator, ONES)[0], HYPERGRADIENT, 1e-10)


@pytest.mark.slow
def test_product_batches_average_h_j_and_f_y_in_constant_memory():
    problem = jaxcso.BilevelProblem(
        inner_loss=lambda x, y, h: jnp.mean(h[0] * jnp.cosh(jnp.zeros(1000) + y - x)),
        outer_loss=lambda x, y, slope: slope * y,
        inner_init=lambda x: 0.0,
        sample_inner=lambda key: 1.0 + 2 * jax.random.bernoulli(key, shape=(1,)),
        sample_outer=lambda key: 2.0 * jax.random.bernoulli(key),
    )
    few, many = (
        jaxcso.aid(problem, jaxcso.Solver(lambda x, y0, _: x), steps=2, product_batches=k, inexact=True)
        for k in (2, 4000)
    )
    gradient, _, info = estimate(many, 0.0)
    assert abs(gradient - 1) < 4.5 * np.sqrt((1 + 0.25 + 0.25) / 4000)
    assert info.samples == 1 + 3 * 4000
    assert temporary_bytes(many, 0.0) < temporary_bytes(few, 0.0) + 4000 * 200  # the draws, and not 4 kB a batch


MISTAKES = {
    r"Solver's solve must return y .*\(3,\), but returned \(\(3,\), 'str'\)": lambda: jaxcso.direct(
        quadratic(), jaxcso.Solver(lambda x, y0, batch: (y0, "done"))
    ),
    r"solver must return y .*but returned \(\(3,\), None\)": lambda: jaxcso.aid(
        quadratic(), descent(), solver=lambda operator, b, start: jax.scipy.sparse.linalg.cg(operator, b)
    ),
    r"preconditioner must return": lambda: jaxcso.aid(
        quadratic(), descent(), steps=1, preconditioner=jnp.sum, inexact=True
    ),
    "steps is None": lambda: jaxcso.aid(quadratic(), descent(), inexact=True),
    "accuracy was given": lambda: jaxcso.aid(quadratic(), accuracy=0.1, inexact=True),
    "inner is a Newton, whose steps itd cannot": lambda: jaxcso.itd(quadratic(), jaxcso.Newton()),
    "inner has no steps": lambda: jaxcso.itd(quadratic(), jaxcso.ProximalGradient()),
    "tolerance must be": lambda: descent(tolerance=0),
    "itd cannot differentiate a loop of unknown length": lambda: jaxcso.itd(quadratic(), descent(tolerance=0.1)),
    "inner is a Solver. Pass an InnerLoop": lambda: jaxcso.f2sa(quadratic(), CLOSED_FORM, penalty=10),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistake(message):
    with pytest.raises((TypeError, ValueError), match=message):
        estimate(MISTAKES[message](), ONES)
