"""A run warns when its residuals say that the gradients are wrong, and only then."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcso
from tests.methods import BILEVEL, METHODS, Bilevel
from tests.support import KEY, descent, quadratic

X = jnp.array([1.0, 0.3, 0.2])


def with_term(term, noise=None):
    def inner_loss(x, y, batch):
        return quadratic().inner_loss(x, y, None) + term(x, y) + (0 if noise is None else batch @ y)

    return quadratic(inner_loss=inner_loss, sample_inner=noise and (lambda key: noise * jax.random.normal(key, (3,))))


def l1(weight, noise=None):
    return with_term(lambda x, y: weight * jnp.abs(y).sum(), noise)


def two_leaves(rate, weight):
    problem = jaxcso.BilevelProblem(
        lambda x, y, _: jnp.sum((y[0] - x) ** 2 + weight * (y[1] - x) ** 2) / 2,
        lambda x, y, _: jnp.sum(y[0] + y[1]),
        lambda x: [jnp.zeros(3), jnp.zeros(3)],
    )
    optimizer = optax.partition({"a": optax.sgd(0.5), "b": optax.sgd(rate)}, ["a", "b"])
    return jaxcso.aid(problem, jaxcso.InnerLoop(optimizer, 50), steps=3)


SHRINKING = optax.chain(
    optax.sgd(0.2), optax.stateless(lambda step, y: jnp.sign(y + step) * jnp.maximum(abs(y + step) - 0.1, 0) - y)
)
HUGE = with_term(lambda x, y: 1e6 * x @ x)
FAULTS = {  # (estimator, steps, doubt)
    "too few steps": (lambda: jaxcso.aid(quadratic(), descent(3), steps=3), 1, "inner_solution"),
    "a small frozen leaf": (lambda: two_leaves(0.0, 0.02), 1, "inner_solution"),
    "a prox in the optimizer": (
        lambda: jaxcso.f2sa(quadratic(), jaxcso.InnerLoop(SHRINKING, 50), penalty=100),
        1,
        "inner_solution",
    ),
    "a tiny rate under noise": (
        lambda: jaxcso.soba(with_term(lambda x, y: 0.0, 0.05), step_size=1e-5),
        200,
        "inner_solution",
    ),
    "a task": (
        lambda: jaxcso.over_tasks(lambda rate: jaxcso.aid(quadratic(), descent(30, rate), steps=3), batch=X / 100),
        1,
        "inner_solution",
    ),
    "l1": (lambda: jaxcso.aid(l1(0.5), descent(), steps=3), 1, "kink"),
    "l1 in a single loop": (lambda: jaxcso.soba(l1(0.25), step_size=0.1), 200, "kink"),
    "l1 under noise": (lambda: jaxcso.aid(l1(0.25, 0.5), descent(), steps=3), 5, "kink"),
    "a series that blows up": (
        lambda: jaxcso.stocbio(quadratic(), descent(), steps=40, step_size=0.6),
        1,
        "linear_system",
    ),
    "a carried v that blows up": (
        lambda: jaxcso.amigo(quadratic(), descent(), steps=3, step_size=0.6),
        20,
        "linear_system",
    ),
    "a drowned darts": (lambda: jaxcso.darts(HUGE, step_size=0.2), 1, "cross_term"),
    "a drowned f2sa": (lambda: jaxcso.f2sa(HUGE, descent(), penalty=100), 1, "cross_term"),
}


def raised(estimator, steps, optimizer=None, x=X):
    """Under jit, where the verdict is data."""
    doubts = jax.jit(lambda x: jaxcso.run(estimator, optimizer or optax.sgd(0.0), x, key=KEY, steps=steps).doubts)(x)
    return [name for name, flag in (doubts or {}).items() if flag]


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_raises_its_own_doubt(name):
    build, steps, doubt = FAULTS[name]
    assert raised(build(), steps) == [doubt]


def test_outside_jit_a_doubt_is_a_warning_with_the_remedy():
    with pytest.warns(RuntimeWarning, match="not smooth at y = 0.*L1"):
        jaxcso.run(jaxcso.aid(l1(0.5), descent(), steps=3), optax.sgd(0.0), X, key=KEY, steps=1)


def test_a_drowned_cross_term_shows_in_the_linear_residual():
    estimator = jaxcso.aid(HUGE, descent(), steps=3, hessian="finite_difference")
    assert jax.jit(estimator.estimate)(KEY, X, estimator.init(X))[2].linear_residual > 1


SOLVED = np.array([1, 0.15, 0.05], np.float32)
HEALTHY = {  # (estimator, steps, outer optimizer)
    "an l1 term that zeroes nothing": (lambda: jaxcso.aid(l1(0.05), descent(), steps=3), 1, None),
    "a start at the solution": (
        lambda: jaxcso.aid(quadratic(inner_init=lambda x: SOLVED), descent(5), steps=3),
        1,
        None,
    ),
    "a warm start that has just begun": (lambda: jaxcso.soba(quadratic(), step_size=0.01), 10, None),
    "x hovering where the scale is zero": (lambda: jaxcso.soba(quadratic(), step_size=0.2), 2000, optax.adam(3e-3)),
    "noise far above the signal": (lambda: jaxcso.soba(with_term(lambda x, y: 0.0, 30.0), step_size=0.2), 300, None),
    "a short loop that is differentiated": (lambda: jaxcso.itd(l1(0.5), descent(2)), 1, None),
    "f2sa with a constraint": (
        lambda: jaxcso.f2sa(
            quadratic(),
            jaxcso.InnerLoop(optax.chain(optax.sgd(0.2), jaxcso.project(lambda y: y.clip(max=0.4))), 50),
            penalty=100,
        ),
        1,
        None,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_raises_none(name):
    build, steps, optimizer = HEALTHY[name]
    assert raised(build(), steps, optimizer) == []


@pytest.mark.slow
@pytest.mark.parametrize("noisy", [False, True])
@pytest.mark.parametrize("name", BILEVEL)
def test_every_method_is_trusted_on_its_way_to_the_minimum(name, noisy):
    case = Bilevel("vector", noisy)
    assert raised(METHODS[name].build(case), 600, optax.sgd(optax.cosine_decay_schedule(0.005, 600)), case.x) == []


def test_a_loss_that_calls_the_host_is_not_tried_at_other_points():
    seen = []
    problem = with_term(lambda x, y: jax.debug.callback(seen.append, y) or 0.0)
    raised(jaxcso.aid(problem, jaxcso.Solver(lambda x, y0, batch: SOLVED), steps=3), 1)
    jax.effects_barrier()
    assert {tuple(y.tolist()) for y in seen} == {tuple(SOLVED.tolist())}
