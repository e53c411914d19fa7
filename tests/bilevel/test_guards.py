"""Where a method would lose a gradient or use a wrong formula, it refuses."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcso
from tests.support import HYPERGRADIENT, assert_close, descent, estimate, quadratic

ONES = jnp.ones(3)
IMPLICIT = {
    "aid": lambda problem, inner: jaxcso.aid(problem, inner, steps=3, inexact=True),
    "stocbio": lambda problem, inner: jaxcso.stocbio(problem, inner, steps=3, step_size=0.1),
    "amigo": lambda problem, inner: jaxcso.amigo(problem, inner, steps=3, step_size=0.1),
}
STATIONARY = IMPLICIT | {"f2sa": lambda problem, inner: jaxcso.f2sa(problem, inner, penalty=10)}
BLIND_TO_THE_START = STATIONARY | {
    "checked aid": jaxcso.aid,
    "darts": lambda problem, inner: jaxcso.darts(problem, step_size=0.1),
    "soba": lambda problem, inner: jaxcso.soba(problem, step_size=0.1),
    "saba": lambda problem, inner: jaxcso.saba(problem, ONES, ONES, step_size=0.1),
    "warm pzobo": lambda problem, inner: jaxcso.pzobo(problem, descent(warm_start=True)),
    "warm hozog": lambda problem, inner: jaxcso.hozog(problem, descent(warm_start=True)),
    "warm itd": lambda problem, inner: jaxcso.itd(problem, descent(warm_start=True)),
    "truncated itd": lambda problem, inner: jaxcso.itd(problem, inner, truncate=2),
}
X = {"pull": ONES, "extra": ONES}


def with_extra(inner_init=lambda x: jnp.zeros(3)):
    # Jitted, and with a term in the extra leaf alone, which does not move y.
    inner_loss = jax.jit(lambda x, y, batch: quadratic().inner_loss(x["pull"], y, batch) + x["extra"] @ x["extra"])
    return quadratic(inner_loss=inner_loss, inner_init=inner_init)


@pytest.mark.parametrize("name", BLIND_TO_THE_START)
def test_a_leaf_that_enters_only_through_the_start(name):
    with pytest.raises(ValueError, match=r"^x\['extra'\] reaches the inner problem only through inner_init.*Use itd"):
        BLIND_TO_THE_START[name](with_extra(lambda x: x["extra"] + x["pull"]), descent()).init(X)


@pytest.mark.parametrize("name", STATIONARY)
def test_a_leaf_that_enters_only_through_the_optimizer(name):
    inner = jaxcso.InnerLoop(lambda x: optax.sgd(0.1 * x["extra"][0]), 5)
    with pytest.raises(ValueError, match=r"x\['extra'\].*only through the inner optimizer.*Use itd"):
        STATIONARY[name](with_extra(), inner).init(X)


def test_stop_gradient_says_that_no_gradient_is_wanted():
    estimator = IMPLICIT["aid"](with_extra(lambda x: jax.lax.stop_gradient(x["extra"])), descent())
    assert_close(estimate(estimator, X)[0], {"pull": HYPERGRADIENT, "extra": np.zeros(3)})


@pytest.mark.parametrize("constraint", [jaxcso.project(lambda y: y / 2), optax.keep_params_nonnegative()])
@pytest.mark.parametrize("name", IMPLICIT)
def test_a_projection(name, constraint):
    with pytest.raises(ValueError, match=r"projects.*Use itd, pzobo or f2sa"):
        IMPLICIT[name](quadratic(), jaxcso.InnerLoop(optax.chain(optax.sgd(0.1), constraint), 5)).init(ONES)


@pytest.mark.parametrize("name", STATIONARY)
def test_a_frozen_part(name):
    problem = jaxcso.BilevelProblem(
        lambda x, y, batch: (y[0] + y[1] - x) ** 2, lambda x, y, batch: y[0], lambda x: (0.0, 0.0)
    )
    optimizer = optax.chain(optax.freeze((False, True)), optax.clip_by_global_norm(10.0), optax.adam(0.1))
    with pytest.raises(ValueError, match=r"freezes y\[1\],"):
        STATIONARY[name](problem, jaxcso.InnerLoop(optimizer, 5)).init(1.0)


@pytest.mark.parametrize(
    "optimizer",
    [optax.adamw(0.1), optax.lamb(0.1), optax.chain(optax.adaptive_grad_clip(1.0), optax.sgd(0.1, momentum=0.9))],
    ids=["adamw", "lamb", "clipped"],
)
def test_ordinary_optimizers_pass(optimizer):
    assert IMPLICIT["aid"](quadratic(), jaxcso.InnerLoop(optimizer, 5)).init(ONES).y.shape == (3,)


def test_a_set_that_moves_with_x():
    problem = jaxcso.BilevelProblem(lambda x, y, batch: (y - 2 * x) ** 2, lambda x, y, batch: y**2, lambda x: 0.0)
    moving = jaxcso.InnerLoop(lambda x: optax.chain(optax.sgd(0.1), jaxcso.project(lambda y: jnp.minimum(y, x))), 5)
    with pytest.raises(ValueError, match="only for a fixed set"):
        STATIONARY["f2sa"](problem, moving).init(1.0)


def test_a_warm_black_box_refuses_a_start_from_x():
    solver = jaxcso.BlackBox(lambda x, y0, batch: y0 / 2, warm_start=True)
    with pytest.raises(ValueError, match=r"inner_init uses x.*itd"):
        jaxcso.pzobo(quadratic(inner_init=lambda x: x), solver).init(ONES)


def test_a_start_or_a_y_too_coarse_for_the_difference(float64):
    with pytest.raises(ValueError, match="inner_init rounds x"):
        jaxcso.pzobo(quadratic(inner_init=lambda x: x.astype(jnp.bfloat16)), descent()).init(ONES)
    with pytest.raises(ValueError, match="smoothing is 1e-09"):
        jaxcso.pzobo(quadratic(inner_init=lambda x: ONES), descent(), smoothing=1e-9).init(np.ones(3))


def test_itd_refuses_lbfgs():
    with pytest.raises(ValueError, match=r"L-BFGS.*Use aid"):
        jaxcso.itd(quadratic(), jaxcso.InnerLoop(optax.lbfgs(), 5)).init(ONES)


@pytest.mark.parametrize(
    "build",
    [
        lambda problem: jaxcso.pzobo(problem, descent()),
        lambda problem: jaxcso.darts(problem, step_size=0.1),
        lambda problem: jaxcso.f2sa(problem, descent(), penalty=10),
        lambda problem: jaxcso.soba(problem, step_size=0.1, hessian="finite_difference"),
    ],
)
def test_a_difference_through_a_loss_that_rounds_to_bfloat16(build):
    problem = quadratic(inner_loss=lambda x, y, batch: quadratic().inner_loss(x.astype(jnp.bfloat16), y, batch))
    with pytest.raises(ValueError, match="inner_loss rounds x or y to less than float32"):
        build(problem).init(ONES)


def test_a_difference_too_small_for_the_dtype():
    builds = {
        "smoothing is 1e-07": lambda: jaxcso.pzobo(quadratic(), descent(), smoothing=1e-7).init(np.ones(3)),
        "penalty is 10000000": lambda: jaxcso.f2sa(quadratic(), descent(), penalty=1e7).init(np.ones(3)),
    }
    for message, build in builds.items():
        with pytest.raises(ValueError, match=f"{message}.*float64"):
            build()
        with jax.enable_x64(True):
            assert build().y.dtype == np.float64


def truncated(optimizer):
    return jaxcso.itd(quadratic(), jaxcso.InnerLoop(optimizer, 3), truncate=1)


GENERATOR = np.random.default_rng(0)
SUSPECT = {
    "projects after L-BFGS": lambda: jaxcso.f2sa(
        quadratic(), jaxcso.InnerLoop(optax.chain(optax.lbfgs(), jaxcso.project(jnp.tanh)), 5), penalty=10
    ),
    "truncate gives the rates": lambda: truncated(lambda x: optax.sgd(lambda count: x[count])),
    "sample_inner .*key": lambda: jaxcso.soba(quadratic(sample_inner=lambda key: GENERATOR.normal()), step_size=0.1),
    "sample_outer .*key": lambda: jaxcso.direct(quadratic(sample_outer=lambda key: ONES), descent()),
}
SOUND = {
    "one learnt rate": lambda: truncated(lambda x: optax.sgd(x[0])),
    "rates in turn": lambda: truncated(lambda x: optax.sgd(lambda count: x[count % 1])),
    "rates by group": lambda: truncated(lambda x: optax.scale(-x[jnp.array([0, 0, 1])])),
    "a meant constant": lambda: jaxcso.direct(quadratic(sample_outer=jaxcso.deterministic(lambda key: 1)), descent()),
}


@pytest.mark.parametrize("message", SUSPECT)
def test_what_would_be_dropped_is_named(message):
    with pytest.raises(ValueError, match=message):
        SUSPECT[message]().init(ONES)


@pytest.mark.parametrize("name", SOUND)
def test_its_sound_neighbour_is_accepted(name):
    assert SOUND[name]().init(ONES).step == 0
