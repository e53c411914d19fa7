"""Flax and Equinox models, leaves that are not floats, dtypes, dropout and sparse data."""

import chex
import equinox as eqx
import flax.linen as nn
import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import strategies
from jax.experimental import sparse

import jaxcso
from tests.support import (
    CURVATURE,
    HYPERGRADIENT,
    KEY,
    assert_close,
    descent,
    estimate,
    import_with_nnx,
    lower_bound,
    quadratic,
)


def floats(tree):
    return [leaf for leaf in jax.tree.leaves(tree) if eqx.is_inexact_array(leaf)]


def square(tree):
    return sum(jnp.sum(leaf.astype(jnp.float32) ** 2) for leaf in floats(tree)) / 2


def halving_estimators():
    """Each has the gradient x at x, for any tree."""
    nested = lower_bound(inner=lambda x, xi, eta: square(x), outer=lambda x, xi, u: u)
    meta = jaxcso.BilevelProblem(lambda x, y, batch: square(y), lambda x, y, batch: 4 * square(y), lambda x: x)

    def proximal(x, y, batch):
        return square([b - a for a, b in zip(floats(x), floats(y), strict=True)])

    implicit = jaxcso.BilevelProblem(proximal, lambda x, y, batch: square(y), lambda x: x)
    return {
        "bsgd": jaxcso.bsgd(nested, inner_samples=1),
        "itd": jaxcso.itd(meta, descent(1, 0.5)),
        "aid": jaxcso.aid(implicit, descent(1, 0.5), steps=2, hessian="finite_difference", inexact=True),
        "tasks": jaxcso.over_tasks(lambda task: jaxcso.itd(meta, descent(1, 0.5)), batch=np.zeros(2)),
    }


ESTIMATORS = halving_estimators()
SHAPES = strategies.sampled_from([(), (2,), (1, 3), (0,)])
FLOATS = strategies.builds(
    lambda shape, dtype, array: array(np.full(shape, 3, dtype)),
    SHAPES,
    strategies.sampled_from([jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64]),
    strategies.sampled_from([np.asarray, jnp.asarray]),
)
OTHERS = strategies.sampled_from(
    [np.int32(2**24 + 1), np.array([True, False]), KEY, jax.random.PRNGKey(1), jnp.tanh, None, "name", True]
)
TREES = strategies.recursive(
    FLOATS | OTHERS,
    lambda children: (
        strategies.lists(children, max_size=3)
        | strategies.tuples(children, children)
        | strategies.dictionaries(strategies.sampled_from("abc"), children)
    ),
    max_leaves=8,
)


def assert_halved(result, start):
    assert jax.tree.structure(result) == jax.tree.structure(start)
    for new, old in zip(jax.tree.leaves(result), jax.tree.leaves(start), strict=True):
        if eqx.is_array(old):
            assert (new.dtype, new.shape) == (old.dtype, old.shape)
        if eqx.is_inexact_array(old) or getattr(old, "dtype", None) == jnp.bfloat16:
            assert_close(np.asarray(new, float), np.asarray(old, float) / 2, 1e-3)
        else:
            assert np.all(new == old)


@pytest.mark.slow
@hypothesis.settings(max_examples=12)
@hypothesis.given(TREES, TREES, strategies.sampled_from(sorted(ESTIMATORS)))
def test_any_tree_keeps_its_structure_and_dtypes_and_only_its_floats_move(first, second, name):
    with jax.enable_x64(True):
        start = jax.tree.map(
            lambda leaf: jnp.asarray(leaf) if eqx.is_array(leaf) else leaf, (first, np.ones(2), second)
        )
        result = jaxcso.run(ESTIMATORS[name], optax.sgd(0.5), start, key=KEY, steps=1, output="average")
        assert_halved(result.last_params, start)
        chex.assert_trees_all_equal(floats(result.params), floats(start), strict=True)


def equinox_model():
    return eqx.nn.Sequential([eqx.nn.MLP(2, 1, 3, 1, key=KEY), eqx.nn.Dropout(0.25)])


def nnx_model():
    nnx = import_with_nnx("flax.nnx")
    return nnx.state(nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(1))))


MODELS = {
    "linen": lambda: jax.jit(nn.Dense(3).init)(KEY, jnp.ones(2)),
    "nnx": nnx_model,
    "equinox": equinox_model,
}


@pytest.mark.slow
@pytest.mark.parametrize("library", MODELS)
def test_models_work_on_both_levels(library):
    model = MODELS[library]()
    for name in ("bsgd", "itd", "aid"):
        result = jaxcso.run(ESTIMATORS[name], optax.sgd(0.5), model, key=KEY, steps=1)
        assert_halved(result.params, model)
        if name == "itd":
            assert_halved(result.estimator_state.y, model)


@pytest.mark.slow
def test_an_equinox_modules_dropout_rate_is_a_setting_and_a_bare_python_float_a_parameter():
    problem = lower_bound(outer=lambda x, xi, u: x["scale"] * x["model"].layers[1].p, inner=lambda x, xi, eta: eta)
    start = {"model": equinox_model(), "scale": 1.0}
    result = jaxcso.run(jaxcso.bsgd(problem, inner_samples=1), optax.adamw(0.5), start, key=KEY, steps=1)
    assert result.params["model"].layers[1].p == 0.25
    assert_close(result.params["scale"], 0.5, 1e-3)


def test_integer_leaves_pass_through_a_stock_optax_loop():
    params = {"w": jnp.ones(2), "step": jnp.int32(7), "mask": jnp.array([True, False])}
    chain = optax.chain(jaxcso.as_transform(ESTIMATORS["bsgd"], KEY), optax.sgd(0.5), jaxcso.project(lambda x: x))
    updates, _ = jax.jit(chain.update)(None, chain.init(params), params)
    assert_halved(optax.apply_updates(params, updates), params)


@pytest.mark.slow
def test_bfloat16_is_averaged_in_float32():
    counting = jaxcso.Estimator(
        lambda x: 0, lambda key, x, t: (jnp.where(t == 999, -1, 0).astype(x.dtype), t + 1, jaxcso.Info(x, 1))
    )
    result = jaxcso.run(counting, optax.sgd(1.0), jnp.ones((), jnp.bfloat16), key=KEY, steps=2000, output="average")
    assert (result.params, result.params.dtype) == (1.5, jnp.bfloat16)
    problem = lower_bound(inner=lambda z, xi, eta: z, outer=lambda z, xi, u: u)
    for estimator in (
        jaxcso.bsgd(problem, inner_samples=1000, outer_samples=1000),
        jaxcso.bsgd(problem, inner_samples=300, outer_samples=300, chunk_size=2),
        jaxcso.sox(problem, np.ones(300), inner_samples=1, outer_samples=300, rate=0.5, chunk_size=1),
    ):
        gradient, _, info = estimate(estimator, jnp.ones((), jnp.bfloat16))
        assert_close((float(gradient), info.value), (1, 1), 2**-7)


def with_dropout():
    def inner_loss(x, y, key):
        kept = nn.Dropout(0.5, deterministic=False).apply({}, jnp.ones(3), rng=key)
        return y @ ((CURVATURE + kept) * y) / 2 - x @ y

    return quadratic(inner_loss=inner_loss, sample_inner=lambda key: key)


def test_dropout_masks_differ_between_steps_and_tasks_and_one_key_reproduces_a_run():
    def task(number):
        problem = quadratic(
            outer_loss=lambda x, y, key: (
                y @ y,
                {"masks": 2 * jax.nn.one_hot(number, 2)[:, None] * jax.random.bernoulli(key, shape=(32,))},
            ),
            sample_outer=lambda key: key,
            has_aux=True,
        )
        return jaxcso.direct(problem, descent(1))

    estimator, optimizer = jaxcso.over_tasks(task, batch=np.arange(2)), optax.sgd(0.1)
    first, second = (jaxcso.run(estimator, optimizer, jnp.ones(3), key=KEY, steps=3) for _ in range(2))
    chex.assert_trees_all_equal(first, second)
    assert len(np.unique(first.history["masks"].reshape(6, 32), axis=0)) == 6


@pytest.mark.parametrize("hessian", ["exact", "finite_difference"])
def test_a_dropout_mask_stays_fixed_within_a_cg_solve_and_a_difference(hessian):
    _, _, info = estimate(
        jaxcso.aid(with_dropout(), descent(5, 0.1), steps=3, hessian=hessian, inexact=True), jnp.ones(3)
    )
    assert info.linear_residual < 1e-3


@pytest.mark.slow
def test_no_tasks_batch_statistics_reach_another_and_padding_is_masked():
    model = nn.BatchNorm(use_running_average=False)
    variables = model.init(KEY, jnp.ones((2, 1)))

    def task(data):
        def loss(x, y, batch):
            outputs, _ = model.apply(variables | {"params": y}, data["rows"], mask=data["real"], mutable="batch_stats")
            return jnp.mean((outputs - data["rows"]) ** 2, where=data["real"])

        return jaxcso.itd(jaxcso.BilevelProblem(loss, loss, lambda x: x), descent(2, 0.1))

    rows = np.array([[0.0, 1.0, 5.0], [20.0, 24.0, 999.0]])[..., None]
    together = estimate(jaxcso.over_tasks(task, batch={"rows": rows, "real": rows < 999}), variables["params"])[0]
    apart = [estimate(task({"rows": r, "real": r < 999}), variables["params"])[0] for r in (rows[0], rows[1, :2])]
    assert_close(together, jax.tree.map(lambda a, b: (a + b) / 2, *apart), 1e-4)


@pytest.mark.slow
def test_sparse_data_is_never_made_dense():
    size = 10**6  # its dense form would take 4 TB
    matrix = sparse.BCOO((jnp.sqrt(CURVATURE), jnp.array([[0, 0], [5, 1], [size - 1, 2]])), shape=(size, size))
    problem = quadratic(
        inner_loss=lambda x, y, batch: jnp.sum((batch @ jnp.pad(y, (0, size - 3))) ** 2) / 2 - x @ y,
        sample_inner=jaxcso.deterministic(lambda key: matrix * 1.0),
    )
    result = jaxcso.run(
        jaxcso.aid(problem, descent(30, 0.4), steps=3, inexact=True), optax.sgd(1.0), jnp.ones(3), key=KEY, steps=1
    )
    assert_close(1 - result.params, HYPERGRADIENT, 1e-4)


@pytest.mark.slow
def test_stacked_sparse_batches():
    def task(matrix):
        return jaxcso.itd(quadratic(inner_loss=lambda x, y, batch: y @ (matrix @ y) / 2 - x @ y), descent())

    stacked = sparse.BCOO.fromdense(jnp.stack([jnp.diag(CURVATURE), 2 * jnp.diag(CURVATURE)]), n_batch=1)
    assert_close(estimate(jaxcso.over_tasks(task, batch=stacked), jnp.ones(3))[0], HYPERGRADIENT * (1 + 1 / 4) / 2)
