import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcso
from tests.support import HYPERGRADIENT, KEY, assert_close, descent, estimate, quadratic

AID = jaxcso.aid(quadratic(), descent(), steps=3)
ONES = jnp.ones(3)


@pytest.mark.slow
def test_the_estimate_is_added_to_the_incoming_updates():
    transform = jaxcso.as_transform(AID, KEY)
    updates, state = jax.jit(transform.update)(10 * ONES, transform.init(ONES), ONES)
    assert_close(updates, 10 + HYPERGRADIENT)
    assert_close((state.step, state.estimator_state.y), (1, np.array([1, 0.5, 0.25])))


def test_multi_steps_placed_after_it_averages_the_estimates_and_adams_count_stays_readable():
    noise = jaxcso.Estimator(lambda x: (), lambda key, x, state: (jax.random.uniform(key), state, jaxcso.Info(0.0, 1)))
    chain = optax.chain(jaxcso.as_transform(noise, KEY), optax.MultiSteps(optax.sgd(1.0), 2))
    update, x = jax.jit(chain.update), jnp.zeros(())
    updates, _ = update(None, update(None, chain.init(x), x)[1], x)
    assert_close(updates, -np.mean([jax.random.uniform(jax.random.fold_in(KEY, t)) for t in range(2)]))
    assert optax.tree.get(optax.chain(jaxcso.as_transform(AID, KEY), optax.adam(0.1)).init(ONES), "count") == 0


@pytest.mark.slow
def test_project_finds_the_constrained_minimiser():
    optimizer = optax.chain(optax.sgd(4.0 / 3), jaxcso.project(optax.projections.projection_simplex))
    result = jaxcso.run(AID, optimizer, ONES / 3, key=KEY, steps=200)
    assert_close(result.params, (1 / HYPERGRADIENT) / (1 / HYPERGRADIENT).sum(), 1e-4)


@pytest.mark.slow
def test_as_loss_has_the_value_and_passes_the_estimate_through_other_layers():
    def loss(z):
        value, (state, info) = jaxcso.as_loss(AID, KEY, z**2, AID.init(z))
        return 3 * value, (state, info)

    (value, (state, info)), gradient = jax.jit(jax.value_and_grad(loss, has_aux=True))(ONES)
    assert_close((value, gradient), (3 * HYPERGRADIENT.sum() / 2, 6 * HYPERGRADIENT))
    assert_close((state, info), estimate(AID, ONES)[1:])


@pytest.mark.parametrize("transform", [jaxcso.as_transform(AID, KEY), jaxcso.project(lambda x: x)])
def test_params_are_required(transform):
    with pytest.raises(ValueError, match=r"needs params.*update\(updates, state, params\)"):
        transform.update(ONES, transform.init(ONES))


def test_rounding_does_not_carry_a_projected_step_out_of_the_set():
    floored = jaxcso.project(lambda x: jnp.maximum(x, 1e-8))
    assert 1e-8 <= 1 + floored.update(jnp.float32(-3), floored.init(1.0), jnp.float32(1))[0] < 1e-6


SQUARE = jaxcso.Estimator(lambda x: (), lambda key, x, state: (2 * x, state, jaxcso.Info(x**2, 1)))


@pytest.mark.parametrize("second", [jax.hessian, lambda f: jax.grad(jax.grad(f)), lambda f: jax.hessian(jax.jit(f))])
def test_a_second_derivative_through_as_loss_is_refused(second):
    with pytest.raises(ValueError, match=r"second derivative.*as_loss"):
        second(lambda x: jaxcso.as_loss(SQUARE, KEY, x, ())[0])(1.0)


def test_a_second_derivative_that_does_not_pass_through_x_is_right_and_quiet():
    def slope(weight):
        return jax.grad(lambda x: weight**2 * jaxcso.as_loss(SQUARE, KEY, x, ())[0])(3.0)

    assert jax.grad(slope)(1.0) == 12


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_a_derivative_through_as_loss_in_a_closed_over_value_is_refused_unless_stopped(transform):
    def loss(x, target, hold=lambda target: target):
        target = hold(target)
        towards = jaxcso.Estimator(lambda x: (), lambda key, x, state: (x - target, state, jaxcso.Info(x, 1)))
        return jaxcso.as_loss(towards, KEY, x, ())[0]

    assert jax.grad(transform(loss))(3.0, 1.0) == 2
    assert jax.grad(transform(lambda x, target: loss(x, target, jax.lax.stop_gradient)), (0, 1))(3.0, 1.0) == (2, 0)
    with pytest.raises(ValueError, match=r"a value that the problem closes over.*part of x"):
        jax.grad(transform(loss), 1)(3.0, 1.0)


CLIP, SGD = jaxcso.project(lambda x: jax.tree.map(lambda leaf: jnp.clip(leaf, 1, 2), x)), optax.sgd(0.4)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.chain(CLIP, SGD),
        optax.chain(optax.chain(SGD, CLIP), optax.scale(2.0)),
        optax.apply_if_finite(optax.chain(CLIP, SGD), 3),
        optax.partition({"all": optax.chain(CLIP, SGD)}, "all"),
    ],
)
def test_a_projection_that_is_not_last_is_refused(optimizer):
    with pytest.raises(ValueError, match="project is not the last link"):
        jaxcso.run(SQUARE, optimizer, 2.0, key=KEY, steps=1)


def test_a_projection_may_be_last_for_its_own_leaves_or_before_another():
    pair = jaxcso.Estimator(lambda x: (), lambda key, x, state: (x, state, jaxcso.Info(0.0, 1)))
    optimizer = optax.chain(optax.masked(optax.chain(SGD, CLIP, CLIP), (True, False)), optax.masked(SGD, (False, True)))
    assert_close(jaxcso.run(pair, optimizer, (2.0, 2.0), key=KEY, steps=2).params, (1, 0.72))
