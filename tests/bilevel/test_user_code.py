"""Derivatives, generators, rules and modules that a user brings to a bilevel problem."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcso
from tests.support import CURVATURE, KEY, assert_close, descent, estimate, flat, import_with_nnx, quadratic

ONES = jnp.ones(3)


@pytest.mark.parametrize("differentiate", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize(
    ("inner", "y0", "cause"),
    [
        (descent(3), 1 / CURVATURE, "starts from a constant y0"),
        (descent(tolerance=1e-4), None, "stops early"),
        (jaxcso.InnerLoop(optax.lbfgs(), 5), None, "searches for its step"),
    ],
)
def test_a_derivative_that_solve_inner_would_lose_is_refused(inner, y0, cause, differentiate):
    def through_a_closure(weight):
        problem = quadratic(inner_loss=lambda x, y, batch: weight * y @ y - x @ y)
        return jaxcso.solve_inner(problem, inner, ONES, KEY, y0)

    with pytest.raises(TypeError, match=f"{cause}.*argmin"):
        differentiate(lambda x: jaxcso.solve_inner(quadratic(), inner, x, KEY, y0))(ONES)
    with pytest.raises(TypeError, match=cause):
        differentiate(jax.jit(through_a_closure))(1.0)


def test_the_derivatives_that_solve_inner_keeps():
    def solve(x, y0=None, inner=descent(3)):  # noqa: B008
        return jaxcso.solve_inner(quadratic(), inner, x, KEY, y0)

    def slopes(function):
        return jax.jit(jax.grad(lambda x: function(x).sum()))(ONES)

    left = 1 - 0.2 * CURVATURE
    assert_close(slopes(lambda x: solve(x, solve(x))), (1 - left**6) / CURVATURE)
    assert_close(slopes(lambda x: x * solve(jax.lax.stop_gradient(x), inner=descent(tolerance=1e-6))), 1 / CURVATURE)


@pytest.mark.parametrize(("generator", "partitionable"), [("threefry2x32", False), ("rbg", True)])
def test_solve_inner_and_argmin_keep_to_the_estimator_s_batches(generator, partitionable):
    problem = quadratic(
        inner_loss=lambda x, y, batch: ((y - x * batch) ** 2).sum(),
        inner_init=None,
        sample_init=lambda key, x: jax.random.normal(key, (3,)),
        sample_inner=lambda key: jax.random.normal(key, (3,)),
    )
    with jax.threefry_partitionable(partitionable):
        key, inner = jax.random.key(3, impl=generator), descent(4)
        wanted = estimate(jaxcso.direct(problem, inner), ONES, key)[1].y
        assert_close(jax.jit(lambda: jaxcso.solve_inner(problem, inner, ONES, key))(), wanted)
        assert_close(jax.jit(lambda: jaxcso.argmin(problem, inner, ONES, key, steps=1, inexact=True))(), wanted)


def test_saba_refuses_a_loader_s_own_batches():
    problem = jaxcso.BilevelProblem(lambda x, y, row: (y - x - row) ** 2, lambda x, y, row: y**2, jnp.zeros_like)

    def on_item(item):
        return jaxcso.saba(problem, item, ONES, step_size=0.1)

    with pytest.raises(ValueError, match=r"table would share a row.*soba"):
        jaxcso.run(on_item, optax.sgd(0.1), 0.0, key=KEY, steps=2, data=[np.zeros(3), np.ones(3)])


@pytest.mark.slow
def test_example_weights_counts_a_shared_result_of_a_custom_vjp_once():
    def plain(params, row):
        return params * row, params**2

    ruled = jax.custom_vjp(plain)
    ruled.defvjp(lambda *point: (plain(*point), point), lambda point, slopes: jax.vjp(plain, *point)[1](slopes))

    def scores(model):
        def loss(params, row):
            prediction, penalty = model(params, row)
            return (prediction - 1) ** 2 + penalty

        problem = jaxcso.problems.example_weights(loss, 1.0, jnp.array([1.0, 2, 3]), jnp.array([1.5, 0.5]))
        return problem.unrolled_scores(descent(3, 0.02), KEY), estimate(jaxcso.itd(problem, descent(3, 0.02)), ONES)[0]

    assert_close(scores(ruled), scores(plain))


def on_module(name, start, build):
    """The estimator, where `build` makes a model of x or y."""
    rows = jnp.arange(8.0).reshape(4, 2) / 8
    if name == "bsgd":
        problem = jaxcso.CSOProblem(
            lambda key: jax.random.normal(key, (2,)),
            lambda key, xi: xi + jax.random.normal(key, (2,)),
            lambda x, xi, eta: build(x)(eta),
            lambda x, xi, mean: mean @ mean,
        )
        return jaxcso.bsgd(problem, inner_samples=2)
    problem = jaxcso.BilevelProblem(
        lambda x, y, _: ((build(y)(rows) - build(x)(rows) ** 2) ** 2).mean() + optax.tree.vdot(y, y),
        lambda x, y, _: build(y)(rows).mean(),
        lambda x: start,
    )
    shrunk = jaxcso.Solver(lambda x, y0, batch: optax.tree.scale(0.5, x))
    return {
        "itd": lambda: jaxcso.itd(problem, jaxcso.InnerLoop(optax.adam(0.1), 3), max_states=2),
        "solver": lambda: jaxcso.itd(problem, shrunk),
        "rtho": lambda: jaxcso.rtho(problem, descent(3, warm_start=True, carry_state=True)),
        "aid": lambda: jaxcso.aid(problem),
        "pzobo": lambda: jaxcso.pzobo(problem, jaxcso.BlackBox(lambda x, y0, batch: x)),
        "soba": lambda: jaxcso.soba(problem, step_size=0.1),
    }[name]()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["itd", "solver", "rtho", "aid", "pzobo", "soba", "bsgd"])
def test_an_nnx_module_serves_as_its_state_does(name):
    nnx = import_with_nnx("flax.nnx")
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    graph, state = nnx.split(model)

    def trained(start, build):
        return jaxcso.run(on_module(name, start, build), optax.sgd(0.1), start, key=KEY, steps=3).params

    found = trained(model, lambda module: module)
    assert isinstance(found, nnx.Linear)
    assert not np.allclose(flat(found), flat(model))
    assert_close(flat(found), flat(trained(state, lambda state: nnx.merge(graph, state))))
