import functools
import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.extend.core import jaxpr_as_fun

import jaxcso
from jaxcso._tracing.cpu_rewrites import speed_up
from tests.support import KEY, assert_close, lower_bound

pytestmark = pytest.mark.usefixtures("optimised")
on_a_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU's programs are rewritten")


def run_both(function, *arguments):
    """The flat results as written and as rewritten, and the text of the rewritten program."""
    original = jax.make_jaxpr(function)(*arguments)
    faster = speed_up(original)
    expected, actual = (jax.jit(jaxpr_as_fun(jaxpr))(*arguments) for jaxpr in (original, faster))
    return expected, actual, str(faster)


def sample(key):
    keys = jax.random.split(key, (2, 3))
    return {
        "keys": jax.random.key_data(keys),
        "folded": jax.random.key_data(jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.array([0, 7, -1]))),
        "bits": [jax.random.bits(key, shape, dtype) for shape, dtype in [((), None), ((0,), None), ((5,), jnp.uint8)]],
        "normal": jax.vmap(lambda key: jax.random.normal(key, (67, 3)))(keys[0]),
        "many keys": jax.vmap(lambda key: jax.random.key_data(jax.random.split(key, 3)))(jax.random.split(key, 40)),
        "in a loop": jax.lax.map(lambda key: jax.lax.cond(True, jax.random.uniform, lambda _: 0.0, key), keys[1]),
    }


@pytest.mark.slow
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


@pytest.mark.slow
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


@on_a_cpu
@pytest.mark.parametrize(
    ("function", "argument"),
    [
        (jax.random.bits, jax.random.key(0)),
        (jax.random.split, jax.random.key(0)),
        (lambda key: jax.random.fold_in(key, 1), jax.random.key(0)),
        (jax.lax.erf_inv, jnp.zeros(512)),
        (lambda x: jax.lax.conv(x, x, (1, 1), "SAME"), jnp.ones((1, 1, 2, 2))),
        (lambda x: x @ x, jnp.ones((4, 4))),
    ],
)
def test_an_equation_is_rewritten_only_while_all_its_parameters_are_known(function, argument):
    closed = jax.make_jaxpr(function)(argument)
    *others, last = closed.jaxpr.eqns
    assert speed_up(closed).jaxpr.eqns[-1].primitive is not last.primitive, "jax has changed this primitive"
    novel = last.replace(params={**last.params, "novelty": 1})
    assert speed_up(closed.jaxpr.replace(eqns=[*others, novel])).eqns[-1] is novel
    other_type = last.replace(outvars=[jax.make_jaxpr(lambda x: x)(jnp.zeros(7, jnp.int8)).jaxpr.invars[0]])
    assert speed_up(closed.jaxpr.replace(eqns=[*others, other_type])).eqns[-1] is other_type


@pytest.mark.parametrize("partitionable", [False, True])
def test_a_draw_follows_the_generator_setting_under_which_it_was_traced(partitionable):
    def draw(key):
        with jax.threefry_partitionable(partitionable):
            return jax.random.bits(key, (5,))

    with jax.threefry_partitionable(not partitionable):
        _, actual, program = run_both(draw, KEY)
    assert actual[0].tolist() == draw(KEY).tolist()
    assert ("random_bits" not in program) == (partitionable and jax.default_backend() == "cpu")


@on_a_cpu
@given(st.permutations("bikl"), st.permutations("bjkl"), st.sampled_from(["", "b", "i", "kl", "bj"]))
def test_a_tiny_product_keeps_its_axes(left, right, absent):
    sizes = {"b": 2, "i": 3, "j": 4, "k": 2, "l": 3}
    left, right, result = ("".join(axis for axis in axes if axis not in absent) for axes in (left, right, "bij"))
    a, b = (np.random.default_rng(0).random([sizes[axis] for axis in axes], np.float32) for axes in (left, right))
    _, actual, program = run_both(functools.partial(jnp.einsum, f"{left},{right}->{result}"), a, b)
    assert "dot_general" not in program
    assert_close(actual[0], np.einsum(f"{left},{right}->{result}", a, b))


@on_a_cpu
@pytest.mark.parametrize(
    ("function", "products"),
    [
        (lambda rows, matrix: jax.jvp(lambda rows: jnp.tanh(rows @ matrix), (rows,), (rows**2,)), 1),
        (lambda rows, matrix: (rows[0] @ matrix, jnp.einsum("abi,ij->abj", rows, matrix)), 1),
        (
            lambda rows, matrix: [
                jnp.tensordot(each, matrix, axes) for each, axes in [(rows.T, (0, 1)), (rows, (2, 1))]
            ],
            1,
        ),
        (lambda rows, matrix: rows @ matrix @ matrix, 2),
        (lambda rows, matrix: (rows @ matrix, jnp.tensordot(rows, matrix, (2, 1))), 2),
    ],
    ids=["forward mode", "other shapes", "other axes", "in series", "transposed"],
)
def test_independent_products_with_one_large_matrix_become_one(function, products):
    rows, matrix = jax.random.normal(KEY, (2, 9, 512)), jax.random.normal(KEY, (512, 512)) / 32
    expected, actual, program = run_both(function, rows, matrix)
    chex.assert_trees_all_close(actual, expected, rtol=1e-4, atol=1e-5)
    assert program.count("dot_general") == products


@pytest.mark.parametrize("size", [4, 128])
def test_products_keep_their_written_order(size):
    small, large = jnp.full(size, 1e-20), jnp.full(size, 1e20)
    _, actual, _ = run_both(lambda a, b, c: jnp.tensordot(a, b, 0) @ c, small, large, jnp.full((size, size), 1e19))
    assert_close(actual[0], np.full((size, size), size * 1e19))


def in_run(estimator):
    return jaxcso.run(estimator, optax.sgd(0.1), jnp.ones(()), key=KEY, steps=5).params


def in_own_scan(estimator):
    chain, x0 = optax.chain(jaxcso.as_transform(estimator, KEY), optax.sgd(0.1)), jnp.ones(())

    def step(carry, _):
        updates, state = chain.update(None, carry[1], carry[0])
        return (carry[0] + updates, state), None

    return jax.lax.scan(step, (x0, chain.init(x0)), length=5)[0][0]


@pytest.mark.slow
@on_a_cpu
@pytest.mark.parametrize("train", [in_run, in_own_scan])
def test_the_switch_changes_the_program_and_not_the_result(train):
    compiled = jax.jit(functools.partial(train, jaxcso.bsgd(lower_bound(), inner_samples=3)))
    faster, program = compiled(), str(compiled.trace().jaxpr)
    with jaxcso.rewrites(False):
        assert_close(compiled(), faster)
        assert "random_bits" in str(compiled.trace().jaxpr)
    assert "random_bits" not in program
