import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcso
from tests.support import CURVATURE, assert_close, assert_mean, descent, estimate, gradients, quadratic, temporary_bytes

ONES = np.ones(3, np.float32)


def response(steps):
    return (1 - (1 - 0.1 * CURVATURE) ** steps) / CURVATURE


def half_square(x, y, batch):
    return y**2 / 2


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("truncate", [None, 5, 50])
def test_differentiates_the_last_steps(truncate, checkpoint):
    gradient, state, info = estimate(
        jaxcso.itd(quadratic(), descent(11, 0.1), truncate=truncate, checkpoint=checkpoint), ONES
    )
    assert_close(gradient, response(11) * response(min(truncate or 11, 11)))
    assert_close(state.y, response(11))
    assert_close(info.inner_residual, np.linalg.norm(CURVATURE * response(11) - 1))


def test_a_warm_start_stays_biased_at_zero_residual():
    estimator = jaxcso.itd(quadratic(inner_init=lambda x: 1 / CURVATURE), descent(10, 0.1, warm_start=True))
    gradient, _, info = estimate(estimator, ONES)
    assert_close(gradient, np.array([0.651, 0.223, 0.062]), 1e-3)
    assert info.inner_residual == 0


@pytest.mark.parametrize("make_optimizer", [optax.sgd, optax.inject_hyperparams(optax.sgd)], ids=["plain", "injected"])
def test_learns_the_start_and_the_inner_rate(make_optimizer):
    inner, x = jaxcso.InnerLoop(lambda x: make_optimizer(x["rate"]), 3), {"start": 1.0, "rate": 0.1}
    problem = jaxcso.BilevelProblem(half_square, half_square, lambda x: x["start"])
    assert_close(estimate(jaxcso.itd(problem, inner), x)[0], {"start": 0.531441, "rate": -1.77147})
    fixed_start = jaxcso.BilevelProblem(half_square, half_square, lambda x: 1.0)
    assert_close(estimate(jaxcso.itd(fixed_start, inner, truncate=1), x)[0]["rate"], -1.77147 / 3)


def test_part_of_a_model_is_adapted_by_freezing_or_by_leaving_it_out():
    def loss(a, b):
        return (a * b) ** 2 / 2

    def whole(x, y, batch):
        return loss(**y)

    def part(x, y, batch):
        return loss(x["a"], y)

    freezing = optax.partition({"train": optax.sgd(0.1), "freeze": optax.set_to_zero()}, {"a": "freeze", "b": "train"})
    for estimator in (
        jaxcso.itd(jaxcso.BilevelProblem(whole, whole, lambda x: x), jaxcso.InnerLoop(freezing, 1)),
        jaxcso.itd(jaxcso.BilevelProblem(part, part, lambda x: x["b"]), descent(1, 0.1)),
    ):
        assert_close(estimate(estimator, {"a": 1.0, "b": 1.0})[0], {"a": 0.63, "b": 0.81})


def test_a_constrained_inner_problem_is_right_under_itd_pzobo_and_f2sa():
    inner = jaxcso.InnerLoop(optax.chain(optax.sgd(0.2), jaxcso.project(lambda y: jnp.minimum(y, 0.4))), 50)
    expected = np.array([0, 0, 0.0625])
    assert_close(estimate(jaxcso.itd(quadratic(), inner), ONES)[0], expected)
    assert_close(estimate(jaxcso.f2sa(quadratic(), inner, penalty=100, central=True), ONES)[0], expected, 1e-4)
    assert_mean(gradients(jaxcso.pzobo(quadratic(), inner), ONES, 5000), expected, resolves=0.01)


def test_adam_with_eps_root_is_right_at_a_zero_gradient_entry(float64):
    problem, x = quadratic(), np.array([1.0, 0.0, 2.0])
    inner = jaxcso.InnerLoop(optax.adam(0.1, eps_root=1e-4), 5)
    value = jax.jit(lambda x: problem.outer_loss(x, jaxcso.solve_inner(problem, inner, x, jax.random.key(0)), None))
    differences = [(value(x + step) - value(x - step)) / 2e-6 for step in 1e-6 * np.eye(3)]
    assert_close(estimate(jaxcso.itd(problem, inner), x)[0], np.array(differences), 1e-7)


@pytest.mark.parametrize(
    ("build", "least", "most"),
    [
        (jaxcso.pzobo, 0.9, 1.05),
        (lambda *parts: jaxcso.aid(*parts, steps=5, inexact=True), 0.9, 1.05),
        (lambda *parts: jaxcso.itd(*parts, checkpoint=True), 1, 10),
        (jaxcso.itd, 30, 70),
    ],
    ids=["pzobo", "aid", "checkpointed itd", "itd"],
)
def test_memory_from_16_to_1024_inner_steps(build, least, most):
    problem = quadratic(inner_loss=lambda x, y, batch: jnp.sum(jnp.cosh(y) - x * y))
    short, long = (temporary_bytes(build(problem, descent(steps)), jnp.ones(10_000)) for steps in (16, 1024))
    assert least <= long / short <= most
