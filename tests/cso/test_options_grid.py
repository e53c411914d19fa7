"""Which option works with which estimator, and that where it runs does not change its numbers."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import random

import jaxcso
from tests.support import KEY, assert_close

SIZES = {"inner_samples": 6, "outer_samples": 5}
X = {"slope": jnp.array([0.5, 0.8]), "shift": (jnp.array(0.3), None), "fixed": jnp.int32(2)}


def design(x):
    return x["slope"] + x["shift"][0]


def sample_batch(key, xi, m):
    return xi + random.uniform(key, (8, 2))[:m]


PLAIN = jaxcso.CSOProblem(
    lambda key: random.uniform(key, (2,)),
    lambda key, xi: xi + random.uniform(key, (2,)),
    lambda x, xi, eta: {"u": jnp.sin(design(x) @ eta)},
    lambda x, xi, mean: jnp.exp(mean["u"]),
)
PADDED = dataclasses.replace(PLAIN, sample_inner_batch=sample_batch, inner_count=lambda xi: 1 + (8 * xi[0]).astype(int))
gain = functools.partial(
    jaxcso.problems.information_gain,
    lambda x, theta, y: -jnp.sum((y - design(x) * theta) ** 2) / 2,
    lambda key: random.uniform(key, (2,)),
    lambda key, x, theta: design(x) * theta + random.normal(key, (2,)),
)
PROPOSED = gain(log_prior=lambda theta: 0.0, proposal=lambda key, x, theta, y: (random.uniform(key, (2,)), 0.0))


def tracker(method):
    return lambda problem, **options: method(problem, points(problem), **SIZES, rate=0.5, **options)


def points(problem):
    return jax.vmap(problem.sample_outer)(random.split(random.key(1), 7))


def own_method(problem, **options):
    def loss(oracle, x, xi, etas):
        return oracle.outer(x, xi, oracle.inner(x, xi, etas[1:]))

    def step(oracle, batch, x, state):
        gradient, info = oracle.mean_gradient(loss, x, batch)
        return gradient, state, info

    return jaxcso.extend.cso_estimator("own", problem, step, **SIZES, **options)


def sample_average(problem, **options):
    objective = jaxcso.saa(problem, KEY, **SIZES, **options)

    def estimate(key, x, state):
        floats = x | {"fixed": None}
        value, gradient = jax.value_and_grad(lambda floats: objective(floats | {"fixed": x["fixed"]}))(floats)
        return gradient | {"fixed": jnp.zeros_like(x["fixed"])}, state, jaxcso.Info(value, 0.0)

    return jaxcso.Estimator(lambda x: (), estimate)


METHODS = {
    "bsgd": functools.partial(jaxcso.bsgd, **SIZES),
    "scheduled": functools.partial(jaxcso.bsgd, inner_samples=lambda t: t + 3, max_inner_samples=8, outer_samples=5),
    "jackknife": functools.partial(jaxcso.jackknife, **SIZES),
    "mlmc": functools.partial(jaxcso.mlmc, inner_samples=3, levels=1, outer_samples=5),
    "randomized": functools.partial(
        jaxcso.mlmc, inner_samples=3, levels=1, outer_samples=5, randomized=True, decay=0.1
    ),
    "bspiderboost": functools.partial(jaxcso.bspiderboost, **SIZES, refresh_samples=3, period=2),
    "saa": sample_average,
    "sox": tracker(jaxcso.sox),
    "msvr": tracker(jaxcso.msvr),
    "own": own_method,
}
OPTIONS = {
    "stratified": (PLAIN, {"stratified": True}),
    "inner_count": (PADDED, {}),
    "both": (PADDED, {"stratified": True}),
    "proposal": (PROPOSED, {}),
    "contrastive": (gain(contrastive=True), {}),
}
# Every other pair works.
REFUSED = {
    **{(option, name): "stratified" for option in ("stratified", "both") for name in ("saa", "sox", "msvr", "own")},
    ("proposal", "msvr"): "Use sox",
    ("contrastive", "msvr"): "Use sox",
    ("contrastive", "sox"): "leave out contrastive",
}
WORKING = [(option, name) for option in OPTIONS for name in METHODS if (option, name) not in REFUSED]
STATEFUL = ("scheduled", "bspiderboost", "sox", "msvr")


def build(option, name, **more):
    problem, options = OPTIONS[option]
    return METHODS[name](problem, **options, **more)


@pytest.mark.parametrize(("option", "name"), REFUSED)
def test_a_pair_that_cannot_work_is_refused(option, name):
    with pytest.raises((TypeError, ValueError), match=REFUSED[option, name]):
        build(option, name).init(X)


@pytest.mark.parametrize(
    ("option", "name", "x64"),
    [
        pytest.param(*pair, x64, marks=() if x64 and pair[1] == "jackknife" else pytest.mark.slow)
        for pair in WORKING
        for x64 in (False, True)
    ],
)
def test_a_working_pair_keeps_its_dtypes_under_strict_promotion_and_lowers_for_accelerators(option, name, x64):
    with jax.enable_x64(x64), jax.numpy_dtype_promotion("strict"):
        x = jax.tree.map(lambda leaf: leaf.astype(float) if leaf.dtype == np.float32 else leaf, X)
        estimator = build(option, name)
        step = jax.jit(lambda key, x: estimator.estimate(key, x, estimator.init(x))[0]["slope"])
        exported = jax.export.export(step, platforms=["cuda", "tpu"])(random.PRNGKey(0), x)
        assert exported.out_avals[0].dtype == x["slope"].dtype


@pytest.mark.slow
@pytest.mark.parametrize(("option", "name"), WORKING)
def test_chunks_a_mesh_and_a_checkpoint_change_nothing(option, name, tmp_path):
    def run(estimator, steps=3, **options):
        return jaxcso.run(estimator, optax.sgd(0.1), X, key=KEY, steps=steps, **options).params

    estimator = build(option, name)
    run(estimator, 1, checkpoint=tmp_path)
    resumed = run(estimator, checkpoint=tmp_path)
    assert np.abs(resumed["slope"] - X["slope"]).max() > 1e-3
    mesh = jax.make_mesh((4,), ("devices",), devices=jax.devices("cpu"))
    assert_close(run(build(option, name, chunk_size=2), mesh=mesh), resumed)


@pytest.mark.slow
@pytest.mark.parametrize(("option", "name"), [pair for pair in WORKING if pair[1] not in (*STATEFUL, "saa", "own")])
def test_over_tasks_under_vmap_is_the_mean_of_its_tasks(option, name):
    def for_task(weight):
        problem, options = OPTIONS[option]
        weighted = dataclasses.replace(problem, outer=lambda *arguments: weight * problem.outer(*arguments))
        return METHODS[name](weighted, **options)

    @jax.jit
    @jax.vmap
    def slope(weights):
        estimator = jaxcso.over_tasks(for_task, batch=weights)
        return estimator.estimate(KEY, X, estimator.init(X))[0]["slope"]

    first, second, both = slope(jnp.array([[1.0, 0.0], [0.0, 1.0], [2.0, 3.0]]))
    assert np.abs(first - second).min() > 1e-5
    assert_close(both, 2 * first + 3 * second)
