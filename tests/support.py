"""Problems with exact answers, and the statistics that tests compare them by."""

import dataclasses
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import jaxcso

KEY = jax.random.key(0)
CURVATURE = np.array([1.0, 2.0, 4.0])
HYPERGRADIENT = np.array([1, 0.25, 0.0625])


def quadratic(**changes):
    """g = y'Hy/2 - x'y and f = |y|^2/2, whose hypergradient at x = 1 is HYPERGRADIENT."""
    problem = jaxcso.BilevelProblem(
        # A copy, since jax 0.10 keeps a NumPy array's float32 form for as long as any trace holds it, also under x64.
        inner_loss=lambda x, y, batch: y @ (CURVATURE.copy() * y) / 2 - x @ y,
        outer_loss=lambda x, y, batch: y @ y / 2,
        inner_init=jnp.zeros_like,
    )
    return dataclasses.replace(problem, **changes)


def descent(steps=100, rate=0.2, **options):
    return jaxcso.InnerLoop(optax.sgd(rate), steps, **options)


def lower_bound(beta=1.0, spread=2.0, **changes):
    """g = eta z with eta ~ N(1, spread^2), and f = u^2/2 - beta u. BSGD's limit is beta/(1 + spread^2/m)."""
    problem = jaxcso.CSOProblem(
        sample_outer=lambda key: None,
        sample_inner=lambda key, xi: 1 + spread * jax.random.normal(key),
        inner=lambda z, xi, eta: eta * z,
        outer=lambda z, xi, u: u**2 / 2 - beta * u,
    )
    return dataclasses.replace(problem, **changes)


def waves(pool):
    """g = exp(i xi (x + eta)) as a complex value, and as the pair of its real and imaginary parts."""

    def pair(x, xi, eta):
        return jnp.stack([jnp.cos(xi * (x + eta)), jnp.sin(xi * (x + eta))])

    def complex_inner(x, xi, eta):
        log_g = 1j * (xi * (x + eta)).astype(complex)
        return log_g if pool == "logmeanexp" else jnp.exp(log_g)

    def complex_outer(x, xi, mean):
        u = jnp.exp(mean) if pool == "logmeanexp" else mean
        return real.outer(x, xi, (u.real, u.imag))

    real = jaxcso.CSOProblem(
        sample_outer=lambda key: 1 + jax.random.uniform(key),
        sample_inner=lambda key, xi: jax.random.uniform(key) - 0.5,
        inner=pair,
        outer=lambda x, xi, u: (u[0] - 1) ** 2 + u[0] * u[1] ** 3 + u[1],
    )
    return dataclasses.replace(real, inner=complex_inner, outer=complex_outer, pool=pool), real


def flat(tree):
    return ravel_pytree(tree)[0]


def estimate(estimator, x, key=KEY):
    """The first step's (gradient, state, info)."""
    return jax.jit(lambda key, x: estimator.estimate(key, x, estimator.init(x)))(key, x)


def settled(estimator, x, key=KEY, steps=1):
    """The last (gradient, state, info) of some steps at a fixed point."""

    def step(state, t):
        gradient, state, info = estimator.estimate(jax.random.fold_in(key, t), x, state)
        return state, (gradient, info)

    state, outputs = jax.lax.scan(step, estimator.init(x), jnp.arange(steps))
    gradient, info = jax.tree.map(lambda leaf: leaf[-1], outputs)
    return gradient, state, info


def gradients(estimator, x, repeats, steps=1):
    """Independent estimates, one flat row each, under jit and vmap."""
    one = jax.vmap(lambda key, x: flat(settled(estimator, x, key, steps)[0]), (0, None))
    return np.asarray(jax.jit(one)(jax.random.split(KEY, repeats), x), float)


def assert_mean(samples, expected, *, resolves, rounding=1e-5):
    """The mean is within 4.5 standard errors of `expected`, and that margin is below `resolves`."""
    samples = np.asarray(samples, float)
    margin = 4.5 * samples.std(axis=0, ddof=1) / np.sqrt(len(samples)) + rounding
    assert np.all(margin < resolves), f"too noisy to test anything: {margin}"
    assert np.all(np.abs(samples.mean(axis=0) - expected) <= margin), f"{samples.mean(axis=0)} != {expected} ± {margin}"


def assert_close(actual, expected, tolerance=1e-5):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance), actual, expected)


def temporary_bytes(estimator, x):
    compiled = jax.jit(estimator.estimate).lower(KEY, x, estimator.init(x)).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def import_with_nnx(module):
    """Flax NNX reads private parts of jax, so its newest release can fail to import on the newest jax."""
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    return importlib.import_module(module)


def causes(report):
    """The doubts that an `Info` or a result has raised."""
    return [name for name, flag in report.doubts.items() if flag]
