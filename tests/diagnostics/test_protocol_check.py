import itertools

import jax
import jax.numpy as jnp
import pytest

import jaxcso
from jaxcso.extend import check_estimator

INFO, CALLS = jaxcso.Info(0.0, 1), itertools.count(1)


def custom(estimate, **options):
    return jaxcso.Estimator(lambda x: 0.0, estimate, **options)


BROKEN = {
    "estimate returned a tuple": custom(lambda key, x, state: (x, state)),
    "a gradient that is laid out wrongly: it is float16": custom(
        lambda key, x, state: (x.astype(jnp.float16), state, INFO)
    ),
    "a state that is laid out wrongly": custom(lambda key, x, state: (x, x, INFO)),
    "must be scalars": custom(lambda key, x, state: (x, state, jaxcso.Info(x, 1))),
    "not finite": custom(lambda key, x, state: (x / state, state, INFO)),
    "A second trace": custom(lambda key, x, state: (x * next(CALLS), state, INFO)),
    "differs from estimate": custom(
        lambda key, x, state: (x * jax.random.normal(key), state, INFO),
        draw=jax.random.uniform,
        apply=lambda draws, x, state: (x * draws, state, INFO),
    ),
    "stateful=True": custom(lambda key, x, state: (x + state, state + 1, INFO)),
}


@pytest.mark.parametrize("message", BROKEN)
def test_each_rule_is_named(message):
    with pytest.raises(ValueError, match=message):
        check_estimator(BROKEN[message], jnp.ones(2))
