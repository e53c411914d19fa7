"""Inner optimizers as optax ships them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcso
from tests.support import CURVATURE, KEY, assert_close, descent, estimate, quadratic, settled

ONES, STEPS = jnp.ones(3), 40
slow = pytest.mark.slow


def embedding(decay):
    """The last two rows and the leaf "spare" are unused. Those that start at zero stay there, with weight decay too."""

    def inner_loss(x, y, batch):
        return ((y["rows"][:2] - x[0] * jnp.array([[1.0, 2], [3, 4]])) ** 2).sum() + decay * x[1] * optax.tree.vdot(
            y, y
        )

    def start(x):
        return {
            "rows": jnp.array([[0.5, 0.4], [0.3, 0.2], [0, 0], [0.7, 0.6]], x.dtype),
            "spare": jnp.zeros(2, x.dtype),
        }

    return jaxcso.BilevelProblem(inner_loss, lambda x, y, batch: optax.tree.sum(y), start)


def differences(problem, optimizer, x):
    """Of a plain loop, in float64."""

    def value(x):
        def step(_, loop):
            updates, state = optimizer.update(jax.grad(problem.inner_loss, 1)(x, loop[0], None), loop[1], loop[0])
            return optax.apply_updates(loop[0], updates), state

        y = problem.inner_init(x)
        return problem.outer_loss(x, jax.lax.fori_loop(0, STEPS, step, (y, optimizer.init(y)))[0], None)

    with jax.enable_x64(True):
        x, steps = np.asarray(x, float), 1e-4 * np.eye(len(x))
        ahead, behind = np.split(np.asarray(jax.jit(jax.vmap(value))(np.concatenate([x + steps, x - steps]))), 2)
    return (ahead - behind) / 2e-4


OPTIMIZERS = {
    "adam": optax.adam(0.01),
    "adamw": optax.adamw(0.01, weight_decay=0.1),
    "lamb": optax.lamb(0.01),
    "eps_root": optax.adam(0.01, eps_root=1e-12),
    "clipped": optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.01)),
    "accumulated": optax.apply_if_finite(optax.MultiSteps(optax.adam(0.01), 2), 1),
    "rmsprop": optax.rmsprop(0.01),
}
MODES = {"forward": {"mode": "forward"}, "checkpoint": {"checkpoint": True}, "max_states": {"max_states": 3}}


@pytest.mark.parametrize(
    ("name", "decay"),
    [
        pytest.param(name, decay, marks=() if (name, decay) == ("adam", 0.1) else slow)
        for name in OPTIMIZERS
        for decay in (0.0, 0.1)
    ],
)
def test_unrolling_is_right_where_a_gradient_stays_zero(name, decay):
    problem, optimizer, x = embedding(decay), OPTIMIZERS[name], jnp.ones(2)
    gradient = estimate(jaxcso.itd(problem, jaxcso.InnerLoop(optimizer, STEPS)), x)[0]
    np.testing.assert_allclose(gradient, differences(problem, optimizer, x), rtol=2e-3, atol=2e-6)


@slow
@pytest.mark.parametrize("name", ["adamw", "lamb"])
@pytest.mark.parametrize("mode", [*MODES, "mixed", "rtho"])
def test_so_is_every_way_to_unroll(name, mode, monkeypatch):
    problem, optimizer, x = embedding(0.1), OPTIMIZERS[name], jnp.ones(2)
    if mode == "mixed":
        monkeypatch.setattr("jaxcso.bilevel._unrolling.Unrolling._mixed_mode_pays", lambda *arguments: True)
    if mode == "rtho":
        windows = jaxcso.InnerLoop(optimizer, STEPS // 4, warm_start=True, carry_state=True)
        gradient = settled(jaxcso.rtho(problem, windows), x, steps=4)[0]
    else:
        gradient = estimate(jaxcso.itd(problem, jaxcso.InnerLoop(optimizer, STEPS), **MODES.get(mode, {})), x)[0]
    np.testing.assert_allclose(gradient, differences(problem, optimizer, x), rtol=2e-3, atol=2e-6)


@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_a_gradient_that_is_zero_by_coincidence_keeps_its_derivative(mode):
    problem = quadratic(outer_loss=lambda x, y, batch: y.sum())
    # At zero, Adam without momentum is SGD at its rate over eps.
    for optimizer in (optax.sgd(0.1), optax.adam(1e-3, b1=0.0, eps=1e-2)):
        gradient = estimate(jaxcso.itd(problem, jaxcso.InnerLoop(optimizer, 5), mode=mode), jnp.zeros(3))[0]
        assert_close(gradient, (1 - (1 - 0.1 * CURVATURE) ** 5) / CURVATURE)


def test_a_derivative_across_adam_s_jump_fails():
    estimator = jaxcso.itd(quadratic(outer_loss=lambda x, y, batch: y.sum()), jaxcso.InnerLoop(optax.adam(0.1), 20))
    gradient, _, info = estimate(estimator, jnp.array([1.0, 0.0, 2.0]))
    assert info.doubts["steep_unroll"]
    assert np.isnan(gradient).all()


def test_max_states_refuses_more_steps_than_it_can_plan():
    with pytest.raises(ValueError, match="max_states plans every step"):
        jaxcso.itd(quadratic(), descent(10**9), max_states=8)


def meant_point(name, steps, x=ONES):
    optimizer, y = SIDESTEPPING[name], jnp.zeros(3)
    state = optimizer.init(y)
    for _ in range(steps - (name == "sam") * (steps % 2)):  # SAM's odd steps only look uphill
        updates, state = optimizer.update(CURVATURE * y - x, state, y)
        y += updates
    return y if name == "sam" else optax.contrib.schedule_free_eval_params(state, y)


SIDESTEPPING = {
    "schedule-free": optax.contrib.schedule_free_sgd(0.2),
    "sam": optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.2)),
}


@pytest.mark.parametrize("name", SIDESTEPPING)
def test_y_is_the_point_that_the_optimizer_means(name):
    inner, wanted = jaxcso.InnerLoop(SIDESTEPPING[name], 9), meant_point(name, 9)
    gradient, state, info = estimate(jaxcso.itd(quadratic(), inner), ONES)
    assert_close((state.y, info.inner_residual), (wanted, np.linalg.norm(CURVATURE * wanted - 1)))
    assert_close(gradient, wanted**2)  # y is linear in x


@slow
@pytest.mark.parametrize("name", SIDESTEPPING)
def test_a_carried_run_goes_on_from_its_training_point(name):
    optimizer, wanted = SIDESTEPPING[name], meant_point(name, 9)
    windows = jaxcso.InnerLoop(optimizer, 3, warm_start=True, carry_state=True)
    gradient, state, _ = settled(jaxcso.rtho(quadratic(), windows), ONES, steps=3)
    assert_close((state.y, gradient), (wanted, wanted**2))
    assert_close(settled(jaxcso.soba(quadratic(), step_size=0.1, optimizer=optimizer), ONES, steps=9)[1].y, wanted)
    capped = dataclasses.replace(windows, tolerance=1e-9)
    assert_close(settled(jaxcso.direct(quadratic(), capped), ONES, steps=3)[1].y, wanted)


def test_a_tolerance_is_met_at_the_point_that_is_meant():
    inner = jaxcso.InnerLoop(SIDESTEPPING["schedule-free"], 1000, tolerance=0.05)
    assert np.linalg.norm(CURVATURE * jaxcso.solve_inner(quadratic(), inner, ONES, KEY) - 1) <= 0.05
