"""The data mixture of docs/training-runs.md, against the same job in plain JAX."""

import inspect
import itertools
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcso
from tests.support import assert_close

PAGE = (pathlib.Path(__file__).parents[2] / "docs/training-runs.md").read_text(encoding="utf-8")
SECTION = PAGE.partition("## A data mixture\n")[2].partition("\n## ")[0]


def in_plain_jax(windows, text_loss, model, adamw):
    @jax.jit
    def step(x, x_state, training, item):
        def held_out_loss(x):
            def train(training, batch):
                y, y_state = training
                gradient = jax.grad(lambda y: jax.nn.softmax(x) @ text_loss(y, batch))(y)
                updates, y_state = adamw.update(gradient, y_state, y)
                return (optax.apply_updates(y, updates), y_state), None

            trained, _ = jax.lax.scan(train, training, item["train"])
            return text_loss(trained[0], item["held_out"]), trained

        gradient, training = jax.grad(held_out_loss, has_aux=True)(x)
        updates, x_state = optax.adam(0.2).update(gradient, x_state)
        return optax.apply_updates(x, updates), x_state, training

    x, x_state, training = jnp.zeros(3), optax.adam(0.2).init(jnp.zeros(3)), (model, adamw.init(model))
    for item in itertools.islice(windows(np.random.default_rng(0)), 40):
        x, x_state, training = step(x, x_state, training, item)
    return jax.nn.softmax(x), training[0]


def count_lines(source):
    return sum(bool(line.strip()) for line in source.splitlines())


@pytest.mark.slow
def test_the_example_agrees_with_plain_jax_and_is_as_short_as_it_says():
    setting, job = re.findall(r"^```python\n(.*?)^```", SECTION, re.DOTALL | re.MULTILINE)
    names = {"jax": jax, "jnp": jnp, "np": np, "optax": optax, "jaxcso": jaxcso}
    exec(setting + job, names)
    plain = in_plain_jax(*(names[name] for name in inspect.signature(in_plain_jax).parameters))
    assert_close((names["weights"], names["trained"]), plain, 1e-4)
    assert names["weights"][2] < 0.02
    ours, theirs = count_lines(job), count_lines(inspect.getsource(in_plain_jax)) - 1  # without its `def`
    assert f"has {ours} lines. The same job in plain JAX has {theirs}," in SECTION
