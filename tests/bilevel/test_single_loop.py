import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcso
from tests.support import CURVATURE, KEY, assert_close, estimate, quadratic, settled

ONES = np.ones(3)


def test_darts_is_the_gradient_through_one_step_from_the_old_y():
    problem = jaxcso.BilevelProblem(lambda x, y, batch: x * y**3 / 3, lambda x, y, batch: x * y**2 / 2, lambda x: 2.0)
    gradient, state, _ = estimate(jaxcso.darts(problem, step_size=0.1), 1.0)
    assert_close(state.y, 1.6)
    assert_close(gradient, 1.6**2 / 2 - 0.1 * 4 * 1.6, 1e-4)


def test_darts_makes_no_correction_where_the_outer_gradient_is_zero():
    problem = quadratic(outer_loss=lambda x, y, batch: x @ x)
    assert_close(estimate(jaxcso.darts(problem, step_size=0.1), ONES)[0], 2 * ONES)


def test_soba_takes_every_term_at_the_old_point_and_follows_a_schedule():
    y, v = np.zeros(3), np.zeros(3)
    for rate in (0.2, 0.1, 0.05):
        y, v = y - rate * (CURVATURE * y - 1), v - rate * (CURVATURE * v - y)
    gradient, _, _ = settled(jaxcso.soba(quadratic(), step_size=lambda count: 0.2 / 2**count), ONES, steps=4)
    assert_close(gradient, v)


@pytest.mark.slow
def test_saba_converges_with_constant_steps_where_soba_stalls():
    random = np.random.default_rng(0)
    inner, outer = jnp.asarray(random.uniform(0.5, 2, (8, 2))), jnp.asarray(random.normal(size=5))
    problem = jaxcso.BilevelProblem(
        inner_loss=lambda x, y, batch: batch[0] * y**2 / 2 - batch[1] * x * y,
        outer_loss=lambda x, y, target: (y - target) ** 2 / 2 + target**2 * x**2 / 2,
        inner_init=jnp.zeros_like,
        sample_inner=lambda key: inner[jax.random.randint(key, (), 0, 8)],
        sample_outer=lambda key: outer[jax.random.randint(key, (), 0, 5)],
    )
    slope = inner[:, 1].mean() / inner[:, 0].mean()
    solution = slope * outer.mean() / (slope**2 + (outer**2).mean())

    def late_error(estimator):
        result = jaxcso.run(estimator, optax.sgd(0.02), 3.0, key=KEY, steps=3000, evaluate=lambda x, state: {"x": x})
        return np.sqrt(np.mean((result.history["x"][-100:] - solution) ** 2))

    assert late_error(jaxcso.saba(problem, inner, outer, step_size=0.05)) < 1e-5
    assert late_error(jaxcso.soba(problem, step_size=0.05)) > 1e-2


def test_no_step_of_saba_copies_its_tables():
    estimator = jaxcso.saba(quadratic(), jnp.ones(1234), jnp.ones(1234), step_size=0.1)

    def steps(state):
        return jax.lax.fori_loop(0, 9, lambda t, state: estimator.estimate(jax.random.key(t), ONES, state)[1], state)

    text = jax.jit(steps, donate_argnums=0).lower(estimator.init(ONES)).compile().as_text()
    assert "[1234,3]" in text
    assert not re.findall(r"\[1234,3\]\S* copy\(", text)
