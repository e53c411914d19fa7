"""A plain function as a deterministic estimator, which compiles in a moment."""

import jax

import jaxcso


def plain(function):
    def estimate(key, x, state):
        value, gradient = jax.value_and_grad(function)(x)
        return gradient, state, jaxcso.Info(value, 1)

    return jaxcso.Estimator(lambda x: (), estimate, deterministic=True)
