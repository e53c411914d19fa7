"""Both sides of each row of `docs/coming-from.md`, for jaxopt and optimistix, give one result."""

import dataclasses
import warnings

import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optax
import optimistix
import pytest

import jaxcso
from tests.support import assert_close, estimate

with warnings.catch_warnings(action="ignore"):  # that it is no longer maintained
    import jaxopt

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("float64")]

RANDOM = np.random.default_rng(3)
ROWS = RANDOM.normal(size=(2, 12, 5))
TARGETS = ROWS @ np.array([1, -0.5, 0.2, 0, 0]) + RANDOM.normal(size=(2, 12))
X, ZEROS, SGD, NEWTON = -1.5, np.zeros(5), optax.sgd(0.2), jaxcso.Newton()
TIGHT, CLOSE = {"tol": 1e-10, "maxiter": 5000}, {"rtol": 1e-10, "atol": 1e-10}


def residuals(y, x):
    return jnp.append((ROWS[0] @ y - TARGETS[0]) / 12**0.5, jnp.exp(x / 2) * y)


def inner(y, x):
    return jnp.sum(residuals(y, x) ** 2) / 2


def outer(y):
    return jnp.mean((ROWS[1] @ y - TARGETS[1]) ** 2)


def layer(y, x):
    return jnp.tanh(ROWS[0, :5] @ y / 5 + x * TARGETS[0, :5])


def closed_form(y0, x):
    return jnp.linalg.solve(jax.hessian(inner)(y0, x), -jax.grad(inner)(0 * y0, x))


RIDGE = jaxcso.BilevelProblem(lambda x, y, _: inner(y, x), lambda x, y, _: outer(y), lambda x: jnp.zeros(5))
LASSO = dataclasses.replace(RIDGE, inner_prox=lambda x, y, step: jaxcso.prox.l1(y, step * jnp.exp(x)))
POSITIVE = dataclasses.replace(RIDGE, inner_prox=optax.projections.projection_non_negative)
LAYER = dataclasses.replace(RIDGE, inner_loss=None, inner_root=lambda x, y, _: y - layer(y, x))
BUDGETED = dataclasses.replace(RIDGE, inner_equalities=lambda x, y: y.sum() - 1, inner_inequalities=lambda x, y: -y)


def of(method, *arguments, **options):
    return lambda: estimate(method(*arguments, **options), X)[0]


def by_argmin(problem):
    return lambda: jax.grad(lambda x: outer(jaxcso.argmin(problem, NEWTON, x)))(X)


def by_osqp(x):
    objective = jax.hessian(inner)(ZEROS, x), jax.grad(inner)(ZEROS, x)
    solver = jaxopt.OSQP(**TIGHT)
    return solver.run(None, objective, (jnp.ones((1, 5)), jnp.ones(1)), (-jnp.eye(5), jnp.zeros(5))).params.primal


def by_lu(operator, b, start):
    return jaxopt.linear_solve.solve_lu(operator, b)


def descend(x, **options):
    return jaxopt.OptaxSolver(inner, SGD, **options).run(jnp.zeros(5), x).params


def minimise(x, solver=None, **options):
    return optimistix.minimise(inner, solver or optimistix.BFGS(**CLOSE), jnp.zeros(5), x, **options).value


# The peer's solution as a function of x, and our hypergradient.
ROWS_OF_THE_TABLES = {
    "implicit_diff": (lambda x: descend(x, **TIGHT), of(jaxcso.aid, RIDGE)),
    "unrolled OptaxSolver": (
        lambda x: descend(x, maxiter=5, tol=0, implicit_diff=False),
        of(jaxcso.itd, RIDGE, jaxcso.InnerLoop(SGD, steps=5)),
    ),
    "params": (lambda x: jaxopt.LBFGS(inner, **TIGHT).run(jnp.zeros(5), x).params, by_argmin(RIDGE)),
    "ProximalGradient": (
        lambda x: jaxopt.ProximalGradient(inner, jaxopt.prox.prox_lasso, **TIGHT).run(ZEROS, jnp.exp(x), x).params,
        of(jaxcso.aid, LASSO, jaxcso.ProximalGradient(500)),
    ),
    "ProjectedGradient": (
        lambda x: (
            (
                jaxopt.ProjectedGradient(inner, jaxopt.projection.projection_non_negative, **TIGHT).run(ZEROS, None, x)
            ).params
        ),
        of(jaxcso.aid, POSITIVE, jaxcso.ProximalGradient(500)),
    ),
    "custom_root": (
        lambda x: jaxopt.implicit_diff.custom_root(jax.grad(inner))(closed_form)(jnp.zeros(5), x),
        of(jaxcso.aid, RIDGE, jaxcso.Solver(lambda x, y0, _: closed_form(y0, x))),
    ),
    "implicit_diff_solve": (
        lambda x: descend(x, implicit_diff_solve=jaxopt.linear_solve.solve_lu, **TIGHT),
        of(jaxcso.aid, RIDGE, solver=by_lu),
    ),
    "FixedPointIteration": (
        lambda x: jaxopt.FixedPointIteration(layer, **TIGHT).run(ZEROS, x).params,
        of(jaxcso.aid, LAYER),
    ),
    "AndersonAcceleration": (
        lambda x: jaxopt.AndersonAcceleration(layer, **TIGHT).run(jnp.zeros(5), x).params,
        by_argmin(LAYER),
    ),
    "OSQP": (by_osqp, of(jaxcso.aid, BUDGETED)),
    "minimise": (minimise, by_argmin(RIDGE)),
    "least_squares": (
        lambda x: optimistix.least_squares(residuals, optimistix.GaussNewton(**CLOSE), jnp.zeros(5), x).value,
        by_argmin(RIDGE),
    ),
    "root_find": (
        lambda x: optimistix.root_find(lambda y, x: y - layer(y, x), optimistix.Newton(**CLOSE), ZEROS, x).value,
        by_argmin(LAYER),
    ),
    "fixed_point": (
        lambda x: optimistix.fixed_point(layer, optimistix.FixedPointIteration(**CLOSE), ZEROS, x).value,
        by_argmin(LAYER),
    ),
    "RecursiveCheckpointAdjoint": (
        lambda x: minimise(
            x,
            optimistix.OptaxMinimiser(SGD, **CLOSE),
            adjoint=optimistix.RecursiveCheckpointAdjoint(),
            max_steps=5,
            throw=False,
        ),
        of(jaxcso.itd, RIDGE, jaxcso.InnerLoop(SGD, steps=5)),
    ),
    "ImplicitAdjoint": (
        lambda x: minimise(x, adjoint=optimistix.ImplicitAdjoint(lineax.LU())),
        of(jaxcso.aid, RIDGE, solver=by_lu),
    ),
}


@pytest.mark.parametrize("row", ROWS_OF_THE_TABLES)
def test_a_row_gives_the_peers_hypergradient(row):
    solve, ours = ROWS_OF_THE_TABLES[row]
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        theirs = jax.jit(jax.grad(lambda x: outer(solve(x))))(X)
    assert abs(theirs) > 1e-3
    assert_close(ours(), theirs, 1e-4)


def test_minimize_stands_for_the_peers_outer_loops():
    def objective(x, _=None):
        return outer(closed_form(jnp.zeros(5), x))

    free = optimistix.minimise(objective, optimistix.BFGS(**CLOSE), jnp.array(X)).value
    assert_close(jaxcso.minimize(RIDGE, X).params, free, 1e-5)
    bounds = free + 0.5, free + 2
    bounded = jaxopt.ScipyBoundedMinimize(fun=objective).run(free + 1, bounds).params
    assert_close(jaxcso.minimize(RIDGE, free + 1, bounds=bounds).params, bounded, 1e-5)
