"""The jobs of docs/attribution.md in plain JAX: the page's examples must agree with them, in the lines it states."""

import inspect
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcso

PAGE = (pathlib.Path(__file__).parents[1] / "docs/attribution.md").read_text(encoding="utf-8")


def plain_attribution(loss, start, sgd, train, test):
    def test_losses(weights):
        def step(carry, count):
            params, state = carry
            rows = (20 * count + jnp.arange(20)) % 200
            batch = jax.tree.map(lambda column: column[rows], train)
            gradient = jax.grad(lambda params: (weights[rows] * loss(params, batch)).mean())(params)
            updates, state = sgd.update(gradient, state)
            return (optax.apply_updates(params, updates), state), None

        (trained, _), _ = jax.lax.scan(step, (start, sgd.init(start)), jnp.arange(100))
        return loss(trained, test)

    scores = jax.jacrev(test_losses)(jnp.ones(200))
    return scores


def plain_distillation(loss, small_loss, draw_network, sgd, adam, train, first, keys):
    def outer_loss(small, key):
        def inner_step(carry, _):
            params, state = carry
            updates, state = sgd.update(jax.grad(small_loss)(params, small), state)
            return (optax.apply_updates(params, updates), state), None

        start = draw_network(key)
        (trained, _), _ = jax.lax.scan(inner_step, (start, sgd.init(start)), length=10)
        return loss(trained, train).mean()

    def outer_step(carry, key):
        small, state = carry
        updates, state = adam.update(jax.grad(outer_loss)(small, key), state)
        return (optax.apply_updates(small, updates), state), None

    (small, _), _ = jax.lax.scan(outer_step, (first, adam.init(first)), keys)
    return small


def section(title):
    """Its text, and its blocks: the first sets the scene, and the second is the job."""
    text = PAGE.split(f"\n## {title}\n")[1].split("\n## ")[0]
    return text, re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def names_after(*blocks):
    names = {"jax": jax, "jnp": jnp, "np": np, "optax": optax, "jaxcso": jaxcso}
    exec("\n".join(blocks), names)
    return names


@pytest.mark.parametrize(("title", "plain"), [("Attribution", plain_attribution), ("Distillation", plain_distillation)])
def test_the_example_is_shorter_by_what_the_page_says(title, plain):
    text, blocks = section(title)
    ours = sum(bool(line.strip()) for line in blocks[1].splitlines())
    # Neither the signature nor the return is counted.
    theirs = sum(bool(line.strip()) for line in inspect.getsource(plain).splitlines()[1:-1])
    assert ours < theirs
    assert f"{ours} lines, against {theirs} in plain JAX" in " ".join(text.split())


@pytest.mark.slow
def test_attribution_agrees():
    page = names_after(*section("Attribution")[1][:2])
    plain = plain_attribution(page["loss"], page["draw_network"](page["key"]), page["sgd"], page["train"], page["test"])
    assert np.abs(plain).max() > 0.01
    np.testing.assert_allclose(page["scores"], plain, atol=1e-5)


@pytest.mark.slow
def test_distillation_agrees():
    page = names_after(section("Attribution")[1][0], *section("Distillation")[1][:2])
    # The keys that the run gave to sample_init.
    keys = jax.vmap(lambda step: page["estimator"].draw(jax.random.fold_in(page["key"], step)).draws[1])(
        jnp.arange(100)
    )
    given = [page[name] for name in ("loss", "small_loss", "draw_network", "sgd", "adam", "train", "first")]
    for ours, plain, first in zip(page["small"], plain_distillation(*given, keys), page["first"], strict=True):
        assert np.abs(plain - first).max() > 0.1
        np.testing.assert_allclose(ours, plain, atol=1e-3)
