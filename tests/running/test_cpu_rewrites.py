import functools
import inspect

import chex
import jax
import jax.numpy as jnp
import pytest

from jaxcso._backend.cpu_rewrites import speed_up
from tests.running.rewriting import run_both


def sample(key):
    keys = jax.random.split(key, (2, 3))
    return {
        "keys": jax.random.key_data(keys),
        "folded": jax.random.key_data(jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.array([0, 7, -1]))),
        "bits": [jax.random.bits(key, shape, dtype) for shape, dtype in [((), None), ((0,), None), ((5,), jnp.uint8)]],
        "normal": jax.vmap(lambda key: jax.random.normal(key, (67, 3)))(keys[0]),
        "in a loop": jax.lax.map(lambda key: jax.lax.cond(True, jax.random.uniform, lambda _: 0.0, key), keys[1]),
    }


@pytest.mark.parametrize(("generator", "x64"), [("threefry2x32", False), ("threefry2x32", True), ("rbg", False)])
def test_the_numbers_are_those_of_jax(generator, x64):
    with jax.enable_x64(x64):
        key = jax.random.key(2**31 - 5, impl=generator)
        expected, actual, program = run_both(sample, key)
    chex.assert_trees_all_equal(
        [a for a in actual if a.dtype.kind == "u"], [a for a in expected if a.dtype.kind == "u"]
    )
    chex.assert_trees_all_close(actual, expected, rtol=1e-6)
    rewritten = generator == "threefry2x32" and jax.default_backend() == "cpu"
    assert ("random_split" not in program) == rewritten


@pytest.mark.parametrize("groups", [1, 2])
def test_convolutions_and_their_gradients_change_only_their_layout(groups):
    images, kernel = (
        jnp.sin(jnp.arange(360.0)).reshape(3, 4, 6, 5),
        jnp.cos(jnp.arange(48.0)).reshape(-1, 4 // groups, 3, 2),
    )

    def loss(images, kernel):
        return jnp.sin(jax.lax.conv_general_dilated(images, kernel, (2, 1), "SAME", feature_group_count=groups)).sum()

    expected, actual, program = run_both(jax.value_and_grad(loss, (0, 1)), images, kernel)
    chex.assert_trees_all_close(actual, expected, atol=1e-4)
    assert program.count("rhs_spec=(3, 2, 0, 1)") == (3 if jax.default_backend() == "cpu" else 0)


def test_64_bit_types_may_be_on_for_only_a_part_of_the_program():
    def partly_wide(x):
        with jax.enable_x64():
            values = x.astype(jnp.float64)
            matrix = jax.lax.conv(values, values[..., :1, :1], (1, 1), "SAME")[0, 0]
            return (jnp.tensordot(matrix[0], matrix[1], 0) @ matrix).astype(jnp.float32)

    x = jnp.linspace(0.1, 0.9, 4096).reshape(1, 1, 64, 64)
    expected, actual, _ = run_both(partly_wide, x)
    chex.assert_trees_all_close(actual, expected, rtol=1e-6)


@pytest.mark.parametrize("draw", [jax.random.normal, jax.random.gumbel])
def test_every_mode_of_a_sampler_keeps_its_numbers(draw):
    modes = ["low", "high", "highest"] if "mode" in inspect.signature(draw).parameters else []
    for mode in [{}, *({"mode": mode} for mode in modes)]:
        try:
            jax.eval_shape(functools.partial(draw, **mode), jax.random.key(0))
        except ValueError:  # a mode of another jax
            continue
        expected, actual, _ = run_both(functools.partial(draw, shape=(5,), **mode), jax.random.key(0))
        chex.assert_trees_all_close(actual, expected, rtol=1e-6)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU's programs are rewritten")
@pytest.mark.parametrize(
    ("function", "argument"),
    [
        (jax.random.bits, jax.random.key(0)),
        (jax.random.split, jax.random.key(0)),
        (lambda key: jax.random.fold_in(key, 1), jax.random.key(0)),
        (jax.lax.erf_inv, jnp.zeros(512)),
        (lambda x: jax.lax.conv(x, x, (1, 1), "SAME"), jnp.ones((1, 1, 2, 2))),
        (lambda x: jnp.tensordot(x[0], x[1], 0) @ x, jnp.ones((64, 64))),
    ],
)
def test_an_equation_is_rewritten_only_while_all_its_parameters_are_known(function, argument):
    closed = jax.make_jaxpr(function)(argument)
    *others, last = closed.jaxpr.eqns
    assert speed_up(closed).jaxpr.eqns[-1].primitive is not last.primitive, "jax has changed this primitive"
    novel = last.replace(params={**last.params, "novelty": 1})
    assert speed_up(closed.jaxpr.replace(eqns=[*others, novel])).eqns[-1] is novel
