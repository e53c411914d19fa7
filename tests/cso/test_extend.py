"""Methods written outside the library, with `jaxcso.extend` alone."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcso
from jaxcso.extend import cso_estimator
from tests.support import KEY, assert_close, assert_mean, estimate, gradients, lower_bound

STORED = np.array([0.5, 1.0, 3.0])
X = {"w": jnp.float32(0.7), "count": jnp.int32(2), "link": jnp.square}


def plug_in(oracle, x, xi, etas):
    return oracle.outer(x, xi, oracle.inner(x, xi, etas))


def leave_one_out(oracle, x, xi, etas):
    """Quenouille's jackknife, for three draws."""
    a, b, c = (oracle.inner(x, xi, etas[i : i + 1]) for i in range(3))
    pairs = [oracle.merge(*pair, 0.5) for pair in ((a, b), (a, c), (b, c))]
    whole, extras = oracle.outer(x, xi, oracle.merge(pairs[0], c, 1 / 3))
    return 3 * whole - 2 * sum(oracle.outer(x, xi, pair)[0] for pair in pairs) / 3, extras


def quenouille(problem, loss=leave_one_out, **options):
    def step(oracle, batch, x, state):
        gradient, info = oracle.mean_gradient(loss, x, batch)
        return gradient, state, info

    return cso_estimator("quenouille", problem, step, inner_samples=3, **options)


def averaged(problem, rate=0.25):
    def step(oracle, batch, x, state):
        gradient, info = oracle.mean_gradient(plug_in, x, batch)
        average = optax.incremental_update(gradient, state, rate)
        return average, average, info

    return cso_estimator(
        "averaged", problem, step, inner_samples=3, init=optax.tree.zeros_like, settings={"rate": rate}
    )


def logged(pool):
    """Every point has the same three draws, in random order, so a symmetric estimate has no noise."""
    return jaxcso.CSOProblem(
        sample_outer=lambda key: None,
        sample_inner=None,
        sample_inner_batch=lambda key, xi, m: jax.random.permutation(key, STORED)[:m],
        inner=lambda x, xi, eta: {"u": x["w"] * eta},
        outer=lambda x, xi, mean: (x["count"] * x["link"](mean["u"]), {"u": mean["u"]}),
        pool=pool,
        has_aux=True,
    )


def exact(pool, etas):
    """The pooled value, and the gradient of twice its square."""
    weights = np.exp(0.7 * etas) if pool == "logmeanexp" else np.ones_like(etas)
    u = np.log(weights.mean()) if pool == "logmeanexp" else 0.7 * etas.mean()
    return u, 4 * u * (weights @ etas) / weights.sum()


def first_step(estimator):
    return jax.jit(lambda key: estimator.estimate(key, X, estimator.init(X)))(KEY)


@pytest.mark.parametrize("pool", ["mean", "logmeanexp"])
def test_it_gets_pooling_any_tree_chunks_and_extras(pool):
    gradient, _, info = first_step(quenouille(logged(pool), outer_samples=5, chunk_size=2))
    u, whole = exact(pool, STORED)
    pairs = np.mean([exact(pool, np.delete(STORED, i))[1] for i in range(3)])
    assert_close(gradient, {"w": 3 * whole - 2 * pairs, "count": 0, "link": None})
    assert_close((info.extras["u"], info.samples), (u, 5 * 4))


def test_it_removes_the_bias_of_a_quadratic_through_inner_mean():
    problem = lower_bound(inner=lambda z, xi, eta: jnp.nan, inner_mean=lambda z, xi, etas: etas.mean() * z)
    assert_mean(gradients(quenouille(problem), 2.0, 20_000), 2 - 1, resolves=0.2)  # BSGD's mean is 3.67


@pytest.mark.slow
def test_it_gives_the_same_estimate_on_a_mesh():
    estimator = quenouille(dataclasses.replace(lower_bound(), pool="logmeanexp"), outer_samples=6)
    alone = estimate(estimator, 0.7)
    with jax.set_mesh(jax.make_mesh((4,), ("devices",))):
        assert_close(estimate(estimator, 0.7), alone)


def test_its_state_keeps_its_dtype():
    gradient, state, _ = estimate(averaged(lower_bound()), jnp.bfloat16(0.7))
    assert gradient.dtype == state.dtype == jnp.bfloat16


@pytest.mark.slow
def test_its_state_is_carried_through_a_checkpoint_that_knows_its_settings(tmp_path):
    def run(estimator, steps):
        return jaxcso.run(estimator, optax.sgd(0.0), X, key=KEY, steps=steps, checkpoint=tmp_path)

    estimator = averaged(logged("logmeanexp"))
    assert estimator.stateful
    run(estimator, 2)
    assert_close(run(estimator, 4).estimator_state["w"], (1 - 0.75**4) * exact("logmeanexp", STORED)[1])
    with pytest.raises(ValueError, match="rate"):
        run(averaged(logged("logmeanexp"), rate=0.5), 6)


INFO = jaxcso.Info(0.0, 1)
MISTAKES = {
    r"Return \(gradient, state, jaxcso.Info\)": lambda oracle, batch, x, state: oracle.mean_gradient(plug_in, x, batch),
    r"a gradient that is laid out wrongly: it is \[2\]": lambda oracle, batch, x, state: (jnp.ones(2), state, INFO),
    r"a state that is laid out wrongly": lambda oracle, batch, x, state: (x, x, INFO),
    r"loss.*\(value, extras\)": lambda oracle, batch, x, state: oracle.mean_gradient(lambda *_: x, x, batch),
    r"etas has 3 draws": lambda oracle, batch, x, state: oracle.mean_gradient(
        lambda oracle, x, xi, etas: plug_in(oracle, x, xi, etas[::2]), x, batch
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_in_the_step_is_named(message):
    with pytest.raises((TypeError, ValueError), match=message):
        estimate(cso_estimator("wrong", lower_bound(), MISTAKES[message], inner_samples=3), 1.0)
