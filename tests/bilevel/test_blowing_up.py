"""The sampled methods fail when their linear iteration blows up, and only then."""

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxcso
from tests.methods import BILEVEL, METHODS, Bilevel
from tests.support import KEY, descent, estimate, quadratic

X = jnp.array([1.0, 0.3, 0.2])
NOISY = quadratic(
    inner_loss=lambda x, y, noise: quadratic().inner_loss(x + noise, y, None),
    sample_inner=lambda key: jax.random.normal(key, (3,)),
)
LINEAR = {"outer_loss": lambda x, y, batch: y.sum()}
UNSTABLE = {  # the largest curvature is 4
    "a short series": lambda: jaxcso.stocbio(quadratic(), descent(), steps=12, step_size=0.6),
    "a sampled series": lambda: jaxcso.stocbio(NOISY, descent(), steps=60, step_size=0.6),
    "amigo": lambda: jaxcso.amigo(quadratic(), descent(), steps=3, step_size=0.6),
    "soba": lambda: jaxcso.soba(quadratic(**LINEAR), step_size=0.6, optimizer=optax.sgd(0.1)),
    "saba": lambda: jaxcso.saba(quadratic(**LINEAR), X, X, step_size=0.6),
}


def raised(estimator, steps, optimizer=None, x=X):
    """Under jit, where the verdict is data."""
    doubts = jax.jit(lambda x: jaxcso.run(estimator, optimizer or optax.sgd(0.0), x, key=KEY, steps=steps).doubts)(x)
    return [name for name, flag in doubts.items() if flag]


@pytest.mark.slow
@pytest.mark.parametrize("name", UNSTABLE)
def test_an_unstable_step_size(name):
    assert raised(UNSTABLE[name](), 60) == ["linear_system"]


@pytest.mark.slow
def test_a_huge_residual_beside_a_vanishing_f_y_is_no_failure():
    problem = quadratic(
        outer_loss=lambda x, y, weight: weight * y.sum(), sample_outer=lambda key: jax.random.uniform(key) ** 20
    )
    result = jaxcso.run(jaxcso.soba(problem, step_size=0.2), optax.sgd(0.0), X, key=KEY, steps=100)
    assert result.history["linear_residual"].max() > 1e4


def test_a_drowned_cross_term_shows_in_the_linear_residual():
    huge = quadratic(inner_loss=lambda x, y, batch: quadratic().inner_loss(x, y, None) + 1e6 * x @ x)
    estimator = jaxcso.aid(huge, descent(), steps=3, hessian="finite_difference", inexact=True)
    assert estimate(estimator, X)[2].linear_residual > 1


@pytest.mark.slow
@pytest.mark.parametrize("name", BILEVEL)
def test_no_method_fails_on_its_way_to_the_minimum(name):
    case = Bilevel("vector", noisy=True)
    assert raised(METHODS[name].build(case), 600, optax.sgd(optax.cosine_decay_schedule(0.005, 600)), case.x) == []
