"""A user's strict promotion of dtypes and ranks stops nothing of ours, even where x and y mix two widths."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcso
from tests.support import KEY, assert_close, estimate

pytestmark = pytest.mark.slow

X = {"narrow": np.ones(1, np.float32), "wide": np.ones(1)}
ONE_STEP = jaxcso.InnerLoop(optax.sgd(0.5), 1)  # which is exact here


@pytest.fixture(autouse=True)
def strict(float64):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


def joined(tree):
    return jnp.concatenate([tree["narrow"].astype(float), tree["wide"]])


def towards(target):
    return jaxcso.BilevelProblem(
        lambda x, y, _: jnp.sum((joined(y) - joined(x)) ** 2),
        lambda x, y, _: 1 + jnp.sum((joined(y) - target) ** 2),
        lambda x: jax.tree.map(jnp.zeros_like, X),
    )


METHODS = {
    "forward itd": lambda problem: jaxcso.itd(problem, ONE_STEP, mode="forward"),
    "rtho": lambda problem: jaxcso.rtho(problem, ONE_STEP),
    "orthogonal pzobo": lambda problem: jaxcso.pzobo(problem, ONE_STEP, directions=2, distribution="orthogonal"),
}
PROBLEMS = {
    "bilevel": lambda: towards(2),
    "prox": lambda: dataclasses.replace(towards(2), inner_prox=lambda y: y),
    "tasks": lambda: jaxcso.over_tasks(
        lambda task: jaxcso.itd(towards(2 + task), ONE_STEP), jax.random.normal, tasks=4
    ),
    "nested": lambda: jaxcso.CSOProblem(
        sample_outer=jax.random.normal,
        sample_inner=lambda key, xi: xi + jax.random.normal(key),
        inner=lambda x, xi, eta: (joined(x) - 2) * eta,
        outer=lambda x, xi, mean: 1 + jnp.sum(mean**2),
    ),
}


@pytest.mark.parametrize("name", METHODS)
def test_a_gradient_is_exact(name):
    assert_close(joined(estimate(METHODS[name](towards(2)), X)[0]), np.full(2, -2.0), 1e-3)


@pytest.mark.parametrize("name", PROBLEMS)
def test_minimize_finds_the_minimum(name):
    result = jaxcso.minimize(PROBLEMS[name](), X, key=KEY)
    assert_close(joined(result.params), np.full(2, 2.0), 1e-3)


def test_a_pool_of_vectors_is_exact():
    problem = dataclasses.replace(PROBLEMS["nested"](), pool="logmeanexp", inner=lambda x, xi, eta: joined(x))
    assert_close(joined(estimate(jaxcso.bsgd(problem, inner_samples=4), X)[0]), np.full(2, 2.0))
