"""Hypergradients through penalties and constraints, against differences of exact solves."""

import dataclasses
import functools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import strategies
from sklearn import datasets, linear_model

import jaxcso
from jaxcso import ProximalGradient, prox
from tests.bilevel.regressions import GRAM, REGRESSIONS, VALIDATION, VALIDATION_TARGETS
from tests.support import KEY, assert_close, assert_mean, causes, descent, estimate, gradients, quadratic, settled

TIGHT, STEP = ProximalGradient(3000, tolerance=1e-12), 1 / np.linalg.eigvalsh(GRAM).max()
ONES = np.ones(3)


def on_host(case):
    return jaxcso.BlackBox(lambda x, y0, batch: case.solve(x))


METHODS = {
    "aid, inexact": lambda case: jaxcso.aid(case.problem, TIGHT, steps=20, inexact=True),
    "aid": lambda case: jaxcso.aid(case.problem),
    "itd": lambda case: jaxcso.itd(case.problem, ProximalGradient(800)),
    "itd, fixed step": lambda case: jaxcso.itd(
        case.problem, ProximalGradient(1500, step_size=STEP, accelerated=False), truncate=1400, checkpoint=True
    ),
    "aid on the host": lambda case: jaxcso.aid(case.problem, on_host(case)),
    "aid, differences": lambda case: jaxcso.aid(case.problem, TIGHT, steps=20, hessian="finite_difference"),
    "aid, fixed point": lambda case: jaxcso.aid(
        case.problem, TIGHT, solver="fixed_point", steps=2000, step_size=STEP, inexact=True
    ),
    "stocbio": lambda case: jaxcso.stocbio(case.problem, TIGHT, steps=2000, step_size=STEP),
    "amigo": lambda case: jaxcso.amigo(case.problem, TIGHT, steps=2000, step_size=STEP),
}
CASES = [(name, method) for name in REGRESSIONS for method in METHODS]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "method"), CASES)
def test_the_hypergradient_is_that_of_an_exact_solve(name, method, float64):
    case = REGRESSIONS[name]
    x, y = np.array(case.x), case.solve(np.array(case.x))
    is_held = np.isin(y, [0, *x]) | np.isclose(np.linalg.norm(y), x[0])
    assert is_held.any()
    gradient, state, info = estimate(METHODS[method](case), x)
    np.testing.assert_allclose(gradient, case.hypergradient(), rtol=1e-6, atol=1e-7)
    assert_close((state.y, info.inner_residual), (y, 0), 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("name", REGRESSIONS)
def test_float32_with_steps_to_spare(name):
    case = REGRESSIONS[name]
    gradient, _, info = estimate(
        jaxcso.aid(case.problem, ProximalGradient(2000), steps=200, inexact=True), np.array(case.x)
    )
    assert_close(
        (gradient, info.linear_residual, info.extras["negative_curvature"]), (case.hypergradient(), 0, 0), 5e-4
    )


@pytest.mark.slow
def test_the_lassos_closed_form_through_every_other_method(float64):
    case = REGRESSIONS["lasso"]
    x, y = np.array(case.x), case.solve(case.x)
    free, f_y = y != 0, 2 * VALIDATION.T @ (VALIDATION @ y - VALIDATION_TARGETS) / len(VALIDATION)
    f_y[0] += 0.1 * x[0]
    expected = 0.1 * y[0] - f_y[free] @ np.linalg.solve(GRAM[np.ix_(free, free)], np.sign(y[free]))
    for method in (jaxcso.pzobo, jaxcso.hozog):  # one direction on the sphere is exact for a scalar
        estimator = method(case.problem, TIGHT, distribution="sphere", central=True, smoothing=1e-4)
        assert_close(estimate(estimator, x)[0], expected, 1e-6)
    estimators = {"direct": jaxcso.direct(case.problem, TIGHT)}
    report = jaxcso.diagnose(case.problem, x, estimators, key=KEY, repeats=10)
    assert_close(
        (report.reference_norm.value, report.estimators["direct"].bias.value),
        (abs(expected), abs(expected - 0.1 * y[0])),
        1e-6,
    )
    assert not report.warnings


@pytest.mark.parametrize(
    ("projection", "expected"),
    [
        (functools.partial(optax.projections.projection_box, lower=-1, upper=0.4), [0, 0, 0.0625]),
        (optax.projections.projection_linf_ball, [0, 0.25, 0.0625]),
        (lambda y: jnp.minimum(y, 0.1), [0, 0, 0]),
    ],
)
def test_a_function_of_y_alone_is_a_projection(projection, expected):
    estimator = jaxcso.aid(quadratic(inner_prox=projection), ProximalGradient(100), steps=3, inexact=True)
    assert_close(estimate(estimator, np.array([2.0, 1.0, 1.0]))[0], np.array(expected))


@pytest.mark.slow
def test_a_vertex_of_the_simplex_has_no_gradient_and_no_doubt():
    problem = quadratic(inner_prox=optax.projections.projection_simplex)
    estimator, x = jaxcso.aid(problem, ProximalGradient(100), steps=50, tolerance=1e-5), np.array([5.0, 1.0, 1.0])
    result = jaxcso.run(estimator, optax.sgd(1.0), x, key=KEY, steps=1)
    assert_close(result.params, x)


def test_the_residual_is_the_gradient_mapping():
    problem = quadratic(inner_prox=lambda x, y, step: prox.l1(y, 0.5 * step))
    _, state, info = estimate(jaxcso.direct(problem, ProximalGradient(1, step_size=0.1)), np.array([1.0, 1.0, 0.2]))
    assert_close((state.y, info.inner_residual), (np.array([0.05, 0.05, 0]), np.hypot(0.45, 0.4)))


@pytest.mark.parametrize(("size", "step_size"), [(1e-6, None), (1e6, None), (1.0, 1e-3)])
def test_backtracking_needs_no_scale_and_momentum_helps(size, step_size):
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(20, 20)))[0]
    hessian = size * rotation * np.geomspace(1, 1000, 20) @ rotation.T
    problem = quadratic(inner_loss=lambda x, y, batch: (y - x) @ hessian @ (y - x) / 2)

    def error(accelerated):
        solver = ProximalGradient(400, accelerated=accelerated, step_size=step_size)
        return jnp.abs(jaxcso.solve_inner(problem, solver, jnp.ones(20), KEY) - 1).max()

    assert error(True) < 1e-3 < 0.01 < error(False) < 1


def test_stochastic_proximal_steps_under_itd_and_a_refusal_under_stocbio():
    problem = quadratic(
        inner_loss=lambda x, y, noise: quadratic().inner_loss(x + noise, y, None),
        outer_loss=lambda x, y, batch: y.sum(),
        inner_prox=lambda x, y, step: prox.l1(y, 0.5 * step),
        sample_inner=lambda key: jax.random.uniform(key, (3,), minval=-0.1, maxval=0.1),
    )
    inner, x = ProximalGradient(100, step_size=0.2, accelerated=False), np.array([1.0, 1.0, 0.2])
    assert_mean(gradients(jaxcso.itd(problem, inner), x, 10), [1, 0.5, 0], resolves=1e-3)
    with pytest.raises(ValueError, match=r"one batch.*aid with jaxcso.epochs"):
        jaxcso.stocbio(problem, inner, steps=3, step_size=0.1).init(x)


def test_a_warm_start_carries_y():
    estimator = jaxcso.direct(quadratic(), ProximalGradient(1, step_size=0.2, warm_start=True))
    assert_close(settled(estimator, ONES, steps=2)[1].y, 0.4 - 0.04 * np.array([1, 2, 4]))


PENALTIES = {
    "l1": (prox.l1, lambda z: np.abs(z).sum()),
    "elastic": (functools.partial(prox.elastic_net, l1_ratio=0.3), lambda z: np.sum(0.3 * np.abs(z) + 0.35 * z**2)),
    "leaf": (prox.group_l2, np.linalg.norm),
    "rows": (functools.partial(prox.group_l2, axis=1), lambda z: np.linalg.norm(z, axis=1).sum()),
    "labels": (
        functools.partial(prox.group_l2, groups=[1, 0, 1]),
        lambda z: np.linalg.norm(z[::2]) + np.linalg.norm(z[1]),
    ),
}


@pytest.mark.parametrize("name", PENALTIES)
@hypothesis.given(strategies.integers(0, 2**16), strategies.floats(0, 3, width=32, allow_subnormal=False))
def test_no_nearby_point_is_better_than_the_prox(name, seed, weight):
    (operator, penalty), random = PENALTIES[name], np.random.default_rng(seed)
    y = random.normal(size=(3, 2))
    best = np.asarray(operator(y, weight), float)
    values = [
        weight * penalty(z) + np.sum((z - y) ** 2) / 2 for z in (best, *best + 0.02 * random.normal(size=(200, 3, 2)))
    ]
    assert np.argmin(values) == 0


@pytest.mark.parametrize("operator", [prox.l1, prox.elastic_net, prox.group_l2])
def test_trees_of_weights_zero_weights_and_other_leaves(operator):
    def apply(y):
        result = operator({**y, "n": 3, "half": jnp.ones(2, jnp.bfloat16)}, {"w": 1.0, "b": 0.0, "n": 1.0, "half": 0.1})
        assert (result["n"], result["half"].dtype) == (3, jnp.bfloat16)
        return result["w"].sum() + result["b"]

    assert_close(jax.grad(apply)({"w": jnp.zeros(2), "b": 0.0}), {"w": np.zeros(2), "b": 1})
    assert np.isnan(jax.jit(operator)(ONES, -1.0)).all()
    assert np.isnan(operator(ONES * np.nan, 1.0)).all()


LASSO = REGRESSIONS["lasso"].problem
MISTAKES = {
    "InnerLoop, which cannot apply inner_prox.*ProximalGradient": lambda: jaxcso.aid(LASSO, descent(), steps=1),
    "soba would ignore": lambda: jaxcso.soba(LASSO, step_size=0.1),
    "saba would ignore": lambda: jaxcso.saba(LASSO, ONES, ONES, step_size=0.1),
    "darts would ignore": lambda: jaxcso.darts(LASSO, step_size=0.1),
    "bome would ignore": lambda: jaxcso.bome(LASSO, TIGHT, step_size=0.1),
    "f2sa would ignore": lambda: jaxcso.f2sa(LASSO, descent(), penalty=10),
    r"inner_prox is called as inner_prox\(x, y, step\)": lambda: quadratic(inner_prox=prox.l1),
    r"inner_prox is called as inner_prox\(y\)": lambda: quadratic(inner_prox=optax.projections.projection_box),
    r"inner_prox must return y .*\(6,\), but returned \(\)": lambda: estimate(
        jaxcso.direct(dataclasses.replace(LASSO, inner_prox=lambda x, y, step: y[0]), TIGHT), ONES
    ),
    "weight has the entry -1": lambda: prox.l1(ONES, -1.0),
    r"weight has shape \(3, 1\)": lambda: prox.l1(ONES, ONES[:, None]),
    r"weight has shape \(3,\), where \(\)": lambda: prox.group_l2(ONES, ONES),
    "weight has the structure": lambda: prox.l1({"w": ONES}, {"v": 1.0}),
    r"groups is .*\(2,\)": lambda: prox.group_l2(ONES, 1.0, groups=[0, 1]),
    "l1_ratio must be": lambda: prox.elastic_net(ONES, 1.0, l1_ratio=2),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistake(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message]()


@pytest.mark.parametrize("accelerated", [True, False])
def test_a_solve_to_a_tolerance_takes_about_one_gradient_a_step(accelerated, float64):
    calls, curvature = [], np.geomspace(1, 100, 20)

    def loss(x, y, batch):
        jax.debug.callback(lambda: calls.append(1))
        return (y - x) @ (curvature * (y - x)) / 2

    solver = ProximalGradient(100, accelerated=accelerated, tolerance=1e-30)
    estimate(jaxcso.direct(quadratic(inner_loss=loss), solver), jnp.ones(20))[1].y.block_until_ready()
    jax.effects_barrier()
    assert 100 < len(calls) < 130


@pytest.mark.parametrize("steps", [7, 5000])
def test_far_from_quadratic_the_residual_is_still_the_true_one(steps, float64):
    # y = log x. The curvature falls from exp(30) to 0.001, and the last term is NaN where momentum can land.
    def loss(x, y, batch):
        return jnp.sum(jnp.exp(y) - x * y + 0 * jnp.sqrt(y + 7.5))

    x, problem = np.array([1e-3, 1.0, 5.0]), quadratic(inner_loss=loss, inner_init=lambda x: jnp.array([30.0, 0, -7]))
    _, state, info = estimate(jaxcso.direct(problem, ProximalGradient(steps, tolerance=1e-10)), x)
    assert_close((info.inner_residual, info.inner_capped), (np.linalg.norm(np.exp(state.y) - x), steps == 7), 1e-12)
    assert steps == 7 or np.allclose(state.y, np.log(x), atol=1e-6, rtol=0)


def test_a_step_size_left_from_a_far_steeper_region_is_not_taken_for_convergence():
    # The first entry is at a wall of curvature exp(25), which one step leaves for good.
    def loss(x, y, batch):
        return jnp.exp(25.0) * jax.nn.relu(y[0]) ** 2 + jnp.sum((y - x) ** 2) / 2

    problem = quadratic(inner_loss=loss, inner_init=jnp.ones_like, inner_prox=lambda x, y, step: prox.l1(y, step))
    y = jaxcso.solve_inner(problem, ProximalGradient(2000, tolerance=1e-5), np.array([-3.0, 5.0]), KEY)
    assert_close(y, np.array([-2.0, 4.0]), 1e-4)


@pytest.mark.parametrize("tolerance", [None, 1e-5])
def test_steps_lost_in_rounding_leave_a_residual_and_a_cap(tolerance):
    problem = quadratic(inner_init=jnp.ones_like, inner_prox=lambda x, y, step: prox.l1(y, step))
    estimator = jaxcso.direct(problem, ProximalGradient(5, step_size=1e-12, tolerance=tolerance))
    _, state, info = estimate(estimator, np.array([5.0, 7.0, 5.0]))
    assert_close((state.y, info.inner_residual), (ONES, np.hypot(3, 4)))
    assert info.inner_capped == (tolerance and 1)


@pytest.mark.parametrize(
    "forgetful",
    [lambda x, y, step: prox.l1(y, jnp.exp(x)), lambda x, y, step: prox.group_l2(y, 1e-4 * x[0]), lambda y: y / 2],
)
def test_a_penalty_that_forgets_the_step_is_told_from_a_projection(forgetful):
    with pytest.raises(ValueError, match="does not use step, and is no projection"):
        jax.eval_shape(jaxcso.aid(quadratic(inner_prox=forgetful), TIGHT, steps=3).init, ONES)


def test_a_linear_tolerance_is_relative_to_the_free_directions(float64):
    problem = quadratic(outer_loss=None, inner_prox=optax.projections.projection_simplex)
    gains, inverse = 1 + 1e-4 * np.array([2.0, 1.0, 3.0]), 1 / np.array([1.0, 2.0, 4.0])
    gradient = jax.jit(
        jax.grad(lambda x: gains @ jaxcso.argmin(problem, TIGHT, x, steps=20, tolerance=1e-4, inexact=True))
    )(ONES)
    np.testing.assert_allclose(gradient, inverse * (gains - gains @ inverse / inverse.sum()), rtol=1e-3)
    with pytest.raises(ValueError, match="outer_loss is None"):
        jaxcso.aid(problem, TIGHT, steps=3)


@pytest.mark.slow
def test_a_perfect_fit_is_no_failure():
    """The outer gradient is exactly zero at y, and only rounding at y's correction."""
    problem = jaxcso.BilevelProblem(
        lambda x, y, batch: jnp.sum((y - jnp.array([3.0, 0.4, -0.2])) ** 2) / 2,
        lambda x, y, batch: jnp.sum((y - jnp.array([2.5, 0.0, 0.0])) ** 2),
        lambda x: jnp.zeros(3),
        inner_prox=lambda x, y, step: jaxcso.prox.l1(y, step * x),
    )
    gradient, _, info = estimate(jaxcso.aid(problem), 0.5)
    assert not any(info.doubts.values())
    assert abs(gradient) < 1e-6


def denoised(operator, target):
    """The gradient in x of sum(y), for y = prox(target + x), and its doubts."""
    problem = jaxcso.BilevelProblem(
        lambda x, y, _: jnp.sum((y - target - x) ** 2) / 2,
        lambda x, y, _: y.sum(),
        lambda x: jnp.zeros(3),
        inner_prox=lambda x, y, step: operator(y, step),
    )
    gradient, _, info = estimate(jaxcso.aid(problem), jnp.zeros(3))
    return gradient, causes(info)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("weight", "anchor", "held"),
    [(0.1, 0, 0.09999), (0.1, 1, 1.09999), (1e-6, 0, 5e-7), (1e-10, 0, 0)],
    ids=["beside a kink", "beside a kink away from zero", "faint penalty", "blank column"],
)
def test_a_narrow_flat_part_of_a_prox_is_no_false_derivative(weight, anchor, held):
    gradient, doubts = denoised(lambda y, step: anchor + prox.l1(y - anchor, step * weight), np.array([300, -50, held]))
    assert doubts == []
    assert_close(gradient, np.array([1.0, 1, 0]))


@pytest.mark.slow
def test_a_threshold_whose_slope_at_zero_is_wrongly_zero_is_refused():
    def by_hand(y, step):
        return jnp.sign(y) * jnp.maximum(jnp.abs(y) - step * np.array([1, 1, 0]), 0)

    assert denoised(by_hand, np.array([300, -50, 0]))[1] == ["derivatives"]


@pytest.mark.slow
def test_at_the_kinks_of_a_raw_lasso_the_gradient_is_that_of_either_side():
    """A search ends at one of them, where rounding decides whether a weight is held."""

    @jax.jit
    def along(path, rows, targets):
        def loss(y, part):
            return jnp.mean((rows[part] @ y[0] + y[1] - targets[part]) ** 2) / 2

        estimator = jaxcso.aid(
            jaxcso.BilevelProblem(
                lambda x, y, _: loss(y, slice(64)),
                lambda x, y, _: loss(y, slice(64, None)),
                lambda x: (jnp.zeros(10), jnp.zeros(())),
                inner_prox=lambda x, y, step: (prox.l1(y[0], step * jnp.exp(x)), y[1]),
            )
        )
        return jax.lax.scan(lambda state, x: estimator.estimate(KEY, x, state)[1::-1], estimator.init(0.0), path)[1]

    def misses(seed):
        random = np.random.default_rng(seed)
        chosen = random.permutation(442)[:80]
        rows, targets = (part[chosen] for part in datasets.load_diabetes(return_X_y=True, scaled=False))
        centred, levelled = rows - rows[:64].mean(0), targets - targets[:64].mean()
        penalties, _, weights = linear_model.lars_path(centred[:64], levelled[:64], method="lasso")
        slopes = np.pad(centred[64:] @ np.diff(weights) / np.diff(penalties), [(0, 0), (1, 0)])
        residuals = (centred[64:] @ weights - levelled[64:, None])[:, :-1]
        sides = np.stack([(residuals * side).mean(0) * penalties[:-1] for side in (slopes[:, :-1], slopes[:, 1:])])
        kinks = random.integers(len(penalties) - 1, size=600)
        path = np.log(penalties[kinks]) + random.normal(size=600) * 10 ** random.uniform(-6, -3.5, 600)
        gradients, sides = np.asarray(along(path, rows, targets)), sides[:, kinks]
        return np.abs(gradients - sides).min(0) / (np.abs(sides).max(0) + 1)

    found = np.concatenate([misses(seed) for seed in range(8)])
    assert np.isnan(found).mean() < 0.01
    assert np.nanmax(found) < 0.02
