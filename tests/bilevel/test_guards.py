"""Where a method would lose a gradient or use a wrong formula, it refuses."""

import dataclasses
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcso
from tests.support import HYPERGRADIENT, assert_close, descent, estimate, quadratic

ONES = jnp.ones(3)
IMPLICIT = {
    "aid": lambda problem, inner: jaxcso.aid(problem, inner, steps=3),
    "stocbio": lambda problem, inner: jaxcso.stocbio(problem, inner, steps=3, step_size=0.1),
    "amigo": lambda problem, inner: jaxcso.amigo(problem, inner, steps=3, step_size=0.1),
}
STATIONARY = IMPLICIT | {"f2sa": lambda problem, inner: jaxcso.f2sa(problem, inner, penalty=10)}
BLIND_TO_THE_START = STATIONARY | {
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


def test_a_clamp_on_a_scalar_and_a_set_that_moves_with_x():
    problem = jaxcso.BilevelProblem(lambda x, y, batch: (y - 2 * x) ** 2, lambda x, y, batch: y**2, lambda x: 0.0)
    clamped = jaxcso.InnerLoop(optax.chain(optax.sgd(0.1), optax.keep_params_nonnegative()), 5)
    with pytest.raises(ValueError, match="projects"):
        estimate(IMPLICIT["aid"](problem, clamped), 1.0)
    moving = jaxcso.InnerLoop(lambda x: optax.chain(optax.sgd(0.1), jaxcso.project(lambda y: jnp.minimum(y, x))), 5)
    with pytest.raises(ValueError, match="only for a fixed set"):
        STATIONARY["f2sa"](problem, moving).init(1.0)


def test_a_warm_black_box_warns_of_the_start():
    solver = jaxcso.BlackBox(lambda x, y0, batch: y0 / 2, warm_start=True)
    with pytest.warns(RuntimeWarning, match=r"inner_init uses x.*itd"):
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


def test_weight_decay_before_adam_is_no_projection():
    optimizer = optax.chain(optax.add_decayed_weights(1e-4), optax.adam(optax.cosine_decay_schedule(0.1, 500)))
    assert_close(estimate(IMPLICIT["aid"](quadratic(), jaxcso.InnerLoop(optimizer, 500)), ONES)[0], HYPERGRADIENT, 1e-3)


def stateless(update):
    return optax.chain(optax.sgd(0.1), optax.stateless(update))


def with_counter(optimizer):
    problem = quadratic(inner_init=lambda x: {"w": x, "count": jnp.int32(0)})
    problem = dataclasses.replace(problem, inner_loss=lambda x, y, _: y["w"] @ x, outer_loss=lambda x, y, _: y["w"][0])
    return jaxcso.itd(problem, jaxcso.InnerLoop(optimizer, 2))


def with_spare_leaf(optimizer):
    problem = jaxcso.BilevelProblem(lambda x, y, _: y[0] @ y[0], lambda x, y, _: y[0] @ y[1], lambda x: [x, x])
    return jaxcso.itd(problem, jaxcso.InnerLoop(optimizer, 2))


def warm(optimizer, steps):
    return jaxcso.direct(quadratic(), jaxcso.InnerLoop(optimizer, steps, warm_start=True))


def truncated(optimizer):
    return jaxcso.itd(quadratic(), jaxcso.InnerLoop(optimizer, 3), truncate=1)


RAMP, GENERATOR = optax.linear_schedule(0.0, 0.2, 10), np.random.default_rng(0)
ADD_ONE = optax.stateless(lambda updates, _: jax.tree.map(jnp.ones_like, updates))
SUSPECT = {
    "clamps y": lambda: IMPLICIT["aid"](
        quadratic(), jaxcso.InnerLoop(stateless(lambda step, y: jnp.minimum(y + step, np.arange(3.0)) - y), 5)
    ),
    "projects after L-BFGS": lambda: jaxcso.direct(
        quadratic(), jaxcso.InnerLoop(optax.chain(optax.lbfgs(), jaxcso.project(jnp.tanh)), 5)
    ),
    "lasts longer than its 9 steps": lambda: warm(optax.sgd(RAMP), 9),
    "lasts longer than its 1 steps": lambda: warm(optax.inject_hyperparams(optax.adam)(RAMP), 1),
    r"advance y\['count'\]": lambda: with_counter(
        optax.partition({"w": optax.sgd(0.1), "count": ADD_ONE}, {"w": "w", "count": "count"})
    ),
    r"does not use y\[1\].*LAMB": lambda: with_spare_leaf(optax.lamb(0.1, eps_root=1e-8)),
    r"does not use y\[1\].*LARS": lambda: with_spare_leaf(optax.lars(0.1)),
    "truncate gives the rates": lambda: truncated(lambda x: optax.sgd(lambda count: x[count])),
    "sample_inner .*key": lambda: jaxcso.soba(quadratic(sample_inner=lambda key: GENERATOR.normal()), step_size=0.1),
    "sample_outer .*key": lambda: jaxcso.direct(quadratic(sample_outer=lambda key: ONES), descent()),
}
SOUND = {
    "a schedule that ends": lambda: warm(optax.sgd(RAMP), 10),
    "warm adam": lambda: warm(optax.adam(0.1), 1),
    "decay of a counter": lambda: with_counter(optax.adamw(0.1, eps_root=1e-8)),
    "a spare leaf under adam": lambda: with_spare_leaf(optax.adam(0.1, eps_root=1e-8)),
    "one learnt rate": lambda: truncated(lambda x: optax.sgd(x[0])),
    "a meant constant": lambda: jaxcso.direct(quadratic(sample_outer=jaxcso.deterministic(lambda key: 1)), descent()),
}


@pytest.mark.parametrize("message", SUSPECT)
def test_what_would_be_dropped_is_named(message):
    with pytest.warns(RuntimeWarning, match=message):
        SUSPECT[message]().init(ONES)


@pytest.mark.parametrize("name", SOUND)
def test_its_sound_neighbour_draws_no_warning(name):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        SOUND[name]().init(ONES)
    assert not seen
