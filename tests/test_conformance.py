"""Every method, with every option and in every context, is right or is refused with the cause.

The problems are badly conditioned and in odd units, and answers are compared in natural ones.
"""

import contextlib
import dataclasses
import inspect
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import random

import jaxcso
from tests.methods import BILEVEL, METHODS, NESTED, Bilevel, vector
from tests.options import AWKWARD, BILEVEL_PAIRS, NESTED_PAIRS, REFUSED, pose, prepare
from tests.support import KEY, assert_close, assert_mean, gradients, settled, waves


def slow_but(quick, cases):
    return [
        pytest.param(*(case if isinstance(case, tuple) else [case]), marks=() if case in quick else pytest.mark.slow)
        for case in cases
    ]


def rough(name, shape, noisy=False):
    """A method's case. Only a bilevel one can lack noise."""
    method = METHODS[name]
    return Bilevel(shape, noisy, method.scales) if name in BILEVEL else method.case(shape, method.scales)


@pytest.fixture
def strict():
    with jax.numpy_dtype_promotion("strict"):
        yield


def test_every_public_method_is_here():
    public = {name: value for name in jaxcso.__all__ if inspect.isfunction(value := getattr(jaxcso, name))}
    methods = {name for name, value in public.items() if ".methods." in value.__module__}
    assert methods - {name.split("-")[0] for name in METHODS} == {"spider"}  # which bspiderboost is made of


# The answer, under jit and vmap


@pytest.mark.parametrize(
    ("shape", "dtype"),
    slow_but([("nested", "float64")], [("scalar", "float32"), ("vector", "float32"), ("nested", "float64")]),
)
@pytest.mark.parametrize("name", slow_but(["jackknife", "aid-cg", "itd"], METHODS))
def test_mean_is_the_exact_answer(name, shape, dtype, optimised):
    method = METHODS[name]
    with jax.enable_x64(dtype == "float64"):
        case = rough(name, shape)
        samples = gradients(method.build(case), case.x, method.repeats, method.steps_on(case))
    expected = method.expected(case)
    scale = max(1, np.abs(expected).max())
    rounding = 1e-8 if dtype == "float64" else 1e-3 if method.differences else 1e-5
    if name == "saba" and shape == "vector":  # its short steps in the flat direction round away sooner
        rounding *= 4
    assert_mean(case.natural_gradient(samples), expected, resolves=0.06 * scale, rounding=rounding * scale)


@pytest.mark.parametrize(
    "name", slow_but(["soba"], ["pzobo", "itd", "aid-cg", "stocbio", "amigo", "darts", "soba", "f2sa"])
)
def test_mean_is_the_exact_answer_with_noisy_batches(name, optimised):
    method, case = METHODS[name], rough(name, "vector", noisy=True)
    samples = gradients(method.build(case), case.x, max(method.repeats, 500), method.steps_on(case))
    samples, expected = case.natural_gradient(samples), method.expected(case)
    assert samples.std(axis=0).min() > 1e-3
    assert_mean(samples, expected, resolves=0.06 * np.abs(expected).max(), rounding=1e-3)


@pytest.mark.parametrize(("name", "option"), REFUSED)
def test_a_pair_that_cannot_be_right_is_refused(name, option):
    case, build = prepare(name, option)
    with pytest.raises((TypeError, ValueError), match=REFUSED[name, option]):
        jax.eval_shape(lambda: settled(build(), case.x))


# The protocol, dtypes and accelerators


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_it_keeps_the_protocol(name):
    case = rough(name, "nested")
    jaxcso.extend.check_estimator(METHODS[name].build(case), case.x)


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_a_mixed_tree_keeps_its_dtypes_and_the_state_its_layout(name, float64):
    case = rough(name, "nested", noisy=True)
    leaves, structure = jax.tree.flatten(case.x)
    x = structure.unflatten(map(jnp.asarray, leaves, [jnp.bfloat16, jnp.float32, jnp.float64]))
    estimator = METHODS[name].build(case)

    def step(key, x):
        state = estimator.init(x)
        gradient, new_state, info = estimator.estimate(key, x, state)
        return (x, state), (gradient, new_state), info

    before, after, info = jax.eval_shape(step, KEY, x)
    assert before == after
    assert (info.value.shape, info.samples.shape) == ((), ())
    assert (info.inner_residual is not None) == (name in BILEVEL)


@pytest.mark.parametrize(
    ("name", "option", "dtype"),
    slow_but(
        [(*pair, "float64") for pair in NESTED_PAIRS if pair[0] == "jackknife"],
        [(*pair, dtype) for pair in NESTED_PAIRS for dtype in ("float32", "float64")]
        + [(name, "plain", "float32") for name in BILEVEL],
    ),
)
def test_it_lowers_for_gpu_and_tpu_and_differences_ask_for_full_precision(name, option, dtype, strict):
    with jax.enable_x64(dtype == "float64"):
        case, build = prepare(name, option)
        estimator = build()
        step = jax.jit(lambda key, x: estimator.estimate(key, x, estimator.init(x))[0]["a"])
        exported = jax.export.export(step, platforms=["cuda", "tpu"])(random.PRNGKey(0), case.x)
    assert exported.out_avals[0].dtype == dtype
    if option == "plain":
        lines = exported.mlir_module().splitlines()
        products = [line for line in lines if "dot_general" in line and "stablehlo" in line]
        assert products
        assert all(("HIGHEST" in line) == METHODS[name].differences for line in products)


# run, chunks, a mesh, a checkpoint and tasks


def natural_descent(case):
    """Gradient descent in natural units."""
    rates = case.pack((0.02 * case.units**2 / case.scales.outer_loss).astype(np.float32)) | {"fixed": None}
    return optax.stateless(lambda gradient, x: jax.tree.map(lambda rate, slope: -rate * slope, rates, gradient))


def mesh_of(devices):
    return jax.make_mesh((devices,), ("devices",), devices=jax.devices("cpu")[:devices])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "option"), NESTED_PAIRS + [(name, "plain") for name in BILEVEL])
def test_chunks_a_mesh_a_checkpoint_and_the_rewrites_change_nothing(name, option, tmp_path, strict, request):
    if name in NESTED:
        case, build = prepare(name, option)
        whole, chunked = build(), build(chunk_size=2)
    else:
        case = rough(name, "with an integer", noisy=True)
        whole = chunked = METHODS[name].build(case)
    options = {"optimizer": natural_descent(case), "x0": case.x, "key": KEY, "record_every": 3}
    for steps in (1, 3):
        result = jaxcso.run(chunked, steps=steps, mesh=mesh_of(4), checkpoint=tmp_path, **options)
    if option == "plain":  # a run without a mesh is rewritten for the CPU
        request.getfixturevalue("optimised")
    alone = jaxcso.run(whole, steps=3, **options)
    found, wanted = (np.asarray(case.natural(x)) - case.at for x in (result.params, alone.params))
    assert np.abs(wanted).max() > 1e-3
    assert result.params["fixed"] == 2
    assert_close(found, wanted, 1e-4 if name in BILEVEL and METHODS[name].differences else 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "option"),
    [(name, option) for name, option in NESTED_PAIRS if option == "plain" or METHODS[name].steps == 1],
)
def test_over_tasks_under_vmap_is_the_mean_of_nested_tasks(name, option):
    case, build = prepare(name, option)
    problem = case.problem

    def for_task(weight):
        return build(problem=dataclasses.replace(problem, outer=lambda *point: weight * problem.outer(*point)))

    @jax.jit
    @jax.vmap
    def slope(weights):
        estimator = jaxcso.over_tasks(for_task, batch=weights, carry_state=METHODS[name].steps > 1)
        return vector(settled(estimator, case.x, steps=METHODS[name].steps)[0])

    first, second, both = case.natural_gradient(slope(jnp.array([[1.0, 0.0], [0.0, 1.0], [2.0, 3.0]])))
    assert (np.abs(first - second).min() > 1e-5) == (name != "saa")  # each task has its own key, unless it is given one
    assert_close(both, 2 * first + 3 * second)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "option"), BILEVEL_PAIRS)
def test_bilevel_tasks_on_a_mesh_and_through_a_checkpoint_give_the_exact_answer(name, option, tmp_path, strict):
    method, (case, build) = METHODS[name], prepare(name, option)
    estimator = jaxcso.over_tasks(lambda task: build(), batch=jnp.zeros(3), carry_state=True)
    keep_gradient = optax.chain(optax.trace(decay=0.0), optax.set_to_zero())
    total = max(2, method.steps_on(case)) if option == "plain" else 2
    options = {"key": KEY, "mesh": mesh_of(2), "checkpoint": tmp_path, "record_every": total}
    for steps in (total // 2, total):
        result = jaxcso.run(estimator, keep_gradient, case.x, steps=steps, **options)
    assert_close(case.natural_gradient(vector(result.optimizer_state[0].trace)), method.expected(case), 2e-3)


@pytest.mark.parametrize("name", [name for name, method in METHODS.items() if method.steps > 1])
def test_a_method_that_needs_its_state_is_refused_where_that_would_be_dropped(name):
    estimator = METHODS[name].build(rough(name, "vector"))
    with pytest.raises(ValueError, match=f"{estimator.name}.*stateful.*carry_state=True"):
        jaxcso.over_tasks(lambda task: estimator, batch=np.zeros(2))
    with pytest.raises(ValueError, match=r"refresh is .*stateful"):
        jaxcso.spider(estimator, estimator, period=2)


# The values and samplers of a nested problem

POOLS = [(name, pool) for name in NESTED for pool in ("mean", "logmeanexp") if (name, pool) != ("msvr", "logmeanexp")]


def on_waves(name, problem):
    case = types.SimpleNamespace()
    pose(case, waves("mean")[1])
    case.problem = case.finite = problem
    return METHODS[name].build(case, **AWKWARD[name], chunk_size=2 if name == "bsgd" else None)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "pool"), POOLS)
def test_a_complex_value_acts_as_its_two_parts(name, pool):
    def second_step(problem):
        gradient, _, info = jax.jit(lambda x: settled(on_waves(name, problem), x, steps=2))(0.6)
        return gradient, info.value

    assert_close(*map(second_step, waves(pool)), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(("name", "pool"), POOLS)
def test_strict_promotion_takes_narrow_complex_and_integer_values(name, pool, x64, strict):
    def inner(x, xi, eta):
        wide = x["wide"] * eta
        return {"narrow": x["narrow"] * eta.astype(jnp.bfloat16), "complex": jax.lax.complex(wide, wide), "n": eta > 0}

    def outer(x, xi, mean):
        return mean["narrow"].astype(float) * jnp.abs(mean["complex"]), {"positive": mean["narrow"] > 0}

    problem = dataclasses.replace(waves("mean")[1], inner=inner, outer=outer, pool=pool, has_aux=True)
    with jax.enable_x64(x64):
        x = {"narrow": jnp.bfloat16(1), "wide": jnp.ones(())}
        estimator = on_waves(name, problem)
        gradient, _, _ = jax.eval_shape(lambda: estimator.estimate(KEY, x, estimator.init(x)))
        assert gradient == jax.eval_shape(lambda: x)


GENERATOR = np.random.default_rng(0)
FROZEN = {
    "sample_outer": lambda key: GENERATOR.uniform(),
    "sample_inner": lambda key, xi: xi + GENERATOR.uniform(),
    "sample_inner_batch": lambda key, xi, m: xi + jnp.arange(m, dtype=float),
}


@pytest.mark.parametrize("sampler", FROZEN)
@pytest.mark.parametrize("name", NESTED)
def test_a_sampler_that_ignores_its_key_is_refused_unless_marked_or_unused(name, sampler):
    def start(function):
        estimator = on_waves(name, dataclasses.replace(waves("mean")[1], **{sampler: function}))
        jax.eval_shape(lambda: settled(estimator, 0.6)) if name == "saa" else estimator.init(0.6)

    start(jaxcso.deterministic(FROZEN[sampler]))
    unused = sampler == "sample_outer" and name in ("sox", "msvr")
    with contextlib.nullcontext() if unused else pytest.raises(ValueError, match=f"^{sampler} .*same draw"):
        start(FROZEN[sampler])


@pytest.mark.parametrize("name", NESTED)
def test_an_inner_value_that_jumps_with_x_is_refused_unless_it_is_only_reported(name):
    def start(outer):
        problem = jaxcso.CSOProblem(
            jax.random.normal,
            lambda key, xi: key,
            lambda x, xi, key: {"smooth": x * xi, "hit": jax.random.bernoulli(key, jax.nn.sigmoid(x))},
            outer,
            has_aux=True,
        )
        estimator = on_waves(name, problem)
        jax.eval_shape(lambda: settled(estimator, 0.6)) if name == "saa" else estimator.init(0.6)

    start(lambda x, xi, mean: (mean["smooth"] ** 2, {"hits": mean["hit"]}))
    with pytest.raises(ValueError, match=r"inner's result\['hit'\] depends on x but has no derivative"):
        start(lambda x, xi, mean: (mean["smooth"] * mean["hit"], {}))
