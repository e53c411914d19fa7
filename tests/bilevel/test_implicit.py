import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcso
from tests.support import (
    CURVATURE,
    HYPERGRADIENT,
    assert_close,
    assert_mean,
    descent,
    estimate,
    gradients,
    quadratic,
    settled,
)

ONES = np.ones(3)
F_Y = 1 / CURVATURE


def test_three_cg_steps_match_the_dense_solve_and_one_reports_its_residual(float64):
    three, one = (estimate(jaxcso.aid(quadratic(), descent(200), steps=steps, inexact=True), ONES) for steps in (3, 1))
    np.testing.assert_allclose(three[0], np.linalg.solve(np.diag(CURVATURE), F_Y), rtol=1e-12)
    assert three[2].linear_residual < 1e-12
    assert round(float(one[2].linear_residual), 4) == 0.5345


def test_fixed_point_and_neumann_series_have_their_published_lengths():
    def truncated(terms):
        return (1 - (1 - 0.1 * CURVATURE) ** terms) / CURVATURE * F_Y

    gradient, _, info = estimate(
        jaxcso.aid(quadratic(), descent(), solver="fixed_point", steps=4, step_size=0.1, inexact=True), ONES
    )
    assert_close(gradient, truncated(4))
    assert_close(info.linear_residual, np.linalg.norm(CURVATURE * truncated(4) - F_Y) / np.linalg.norm(F_Y))
    assert_close(estimate(jaxcso.stocbio(quadratic(), descent(), steps=4, step_size=0.1), ONES)[0], truncated(5))
    assert_close(settled(jaxcso.amigo(quadratic(), descent(), steps=4, step_size=0.1), ONES, steps=3)[0], truncated(12))


@pytest.mark.parametrize("options", [{"steps": 3}, {"solver": "fixed_point", "steps": 60, "step_size": 0.2}])
def test_damping(options):
    assert_close(
        estimate(jaxcso.aid(quadratic(), descent(), damping=0.5, inexact=True, **options), ONES)[0],
        F_Y / (CURVATURE + 0.5),
    )


def test_a_warm_start_lets_single_cg_steps_converge():
    estimator = jaxcso.aid(quadratic(), descent(), steps=1, warm_start=True, inexact=True)
    assert_close(settled(estimator, ONES, steps=40)[0], HYPERGRADIENT)


def noisy_curvature():
    """H = 1 or 3 by batch, and the cross term has the same noise. y starts and stays at its solution, 0."""
    return jaxcso.BilevelProblem(
        inner_loss=lambda x, y, h: h * (y - x) ** 2 / 2,
        outer_loss=lambda x, y, batch: y,
        inner_init=lambda x: 0.0,
        sample_inner=lambda key: 1.0 + 2 * jax.random.bernoulli(key),
    )


def test_each_neumann_term_and_the_cross_term_have_fresh_batches():
    estimator = jaxcso.stocbio(noisy_curvature(), descent(1), steps=20, step_size=0.3)
    assert_mean(gradients(estimator, 0.0, 10_000), 1.0, resolves=0.04)  # one batch for the series would give 4/3


def test_cg_keeps_one_batch():
    gradient, _, info = estimate(jaxcso.aid(noisy_curvature(), descent(1), steps=5, inexact=True), 0.0)
    assert info.linear_residual < 1e-6
    assert min(abs(gradient - ratio) for ratio in (1 / 3, 1, 3)) < 1e-6
    assert info.samples == 3


def test_failures_show_in_info():
    saddle = quadratic(inner_loss=lambda x, y, batch: -y @ y / 2 - x @ y)
    gradient, _, info = estimate(jaxcso.aid(saddle, descent(2), steps=3, inexact=True), ONES)
    assert (info.extras["negative_curvature"], info.linear_residual) == (1, 1)
    assert_close(info.inner_residual, 1.44 * np.sqrt(3))
    assert np.isfinite(gradient).all()


def test_lbfgs_solves_the_inner_problem():
    gradient, state, _ = estimate(
        jaxcso.aid(quadratic(), jaxcso.InnerLoop(optax.lbfgs(), 30), steps=3, inexact=True), ONES
    )
    assert_close((gradient, state.y), (HYPERGRADIENT, F_Y), 1e-3)


def test_weight_decay_in_the_inner_optimizer_shows_in_the_residual():
    inner = jaxcso.InnerLoop(optax.chain(optax.add_decayed_weights(1.0), optax.sgd(0.2)), 100)
    assert_close(
        estimate(jaxcso.aid(quadratic(), inner, steps=3, inexact=True), ONES)[2].inner_residual,
        np.linalg.norm(1 / (CURVATURE + 1)),
    )


@pytest.mark.parametrize("scale", [0.0, 1e-20, 1.0, 1e20])
def test_finite_differences_are_accurate_at_any_scale_of_v(scale):
    problem = quadratic(
        inner_loss=lambda x, y, batch: jnp.sum(jnp.exp(y) - x * y), outer_loss=lambda x, y, batch: scale * y.sum()
    )
    x = np.array([1.0, 2.0, 3.0])
    gradient = estimate(jaxcso.aid(problem, descent(), steps=3, hessian="finite_difference", inexact=True), x)[0]
    np.testing.assert_allclose(gradient, scale / x, rtol=1e-3)


def test_finite_differences_beat_pzobo_on_10000_variables_at_equal_gradient_calls():
    curvature = np.linspace(1, 4, 10_000, dtype=np.float32)
    problem = quadratic(inner_loss=lambda x, y, batch: y @ (curvature * y) / 2 - x @ y)

    def error(estimator):
        gradient = estimate(estimator, jnp.ones(10_000))[0]
        return np.linalg.norm(gradient - curvature**-2) / np.linalg.norm(curvature**-2)

    # 20 inner steps and 2 gradients for each of 8 + 2 products, against 20 inner steps twice.
    assert error(jaxcso.aid(problem, descent(20, 0.4), steps=8, hessian="finite_difference", inexact=True)) < 0.01
    assert error(jaxcso.pzobo(problem, descent(20, 0.4))) > 1


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("hessian", ["exact", "finite_difference"])
def test_features_are_computed_once_for_each_batch(hessian, sampled):
    calls = []

    def features(x, batch):
        jax.debug.callback(lambda: calls.append(1))
        return {"pull": x, "label": jnp.int32(1)}

    problem = quadratic(
        inner_loss=lambda features, y, batch: y @ (CURVATURE * y) / 2 - features["label"] * features["pull"] @ y,
        inner_features=features,
        sample_inner=(lambda key: key) if sampled else None,
    )
    gradient, _, info = estimate(jaxcso.aid(problem, descent(60), steps=3, hessian=hessian, inexact=True), ONES)
    jax.effects_barrier()
    assert len(calls) == (60 + 2 if sampled else 1)  # CG and Jv have a batch each
    assert_close((gradient, info.inner_residual), (HYPERGRADIENT, 0), 1e-3)


def test_a_difference_too_wide_for_the_loss_shows_in_the_residual():
    problem = jaxcso.BilevelProblem(
        lambda x, y, batch: (jnp.cosh(1e3 * y) - 1e3 * x * y) * 1e-6, lambda x, y, batch: 1e3 * y, lambda x: 0.0
    )
    assert (
        estimate(jaxcso.aid(problem, descent(), steps=1, hessian="finite_difference", inexact=True), 1.0)[
            2
        ].linear_residual
        > 0.5
    )


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.MultiSteps(optax.sgd(0.2), 2),
        optax.contrib.sam(optax.sgd(0.2), optax.sgd(0.01)),
        optax.chain(optax.add_noise(1e-12, 0.0, key=jax.random.key(1)), optax.sgd(0.2)),
        optax.contrib.sophia(optax.cosine_decay_schedule(0.05, 400), b1=0.5, weight_decay=0.0, update_interval=1),
    ],
    ids=["multi-steps", "sam", "noisy", "sophia"],
)
def test_unusual_inner_optimizers(optimizer):
    assert_close(
        estimate(jaxcso.aid(quadratic(), jaxcso.InnerLoop(optimizer, 400), steps=3, inexact=True), ONES)[0],
        HYPERGRADIENT,
        1e-3,
    )
