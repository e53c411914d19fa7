"""Features that a step shares, and tables over a whole data set that train from a loader."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcso
from jaxcso.problems import average_precision, contrastive
from tests.support import KEY, assert_close, estimate, settled

RANDOM = np.random.default_rng(0)
VIEWS = (RANDOM.normal(size=(12, 3)) + 0.3 * RANDOM.normal(size=(2, 12, 3))).astype(np.float32)
X = RANDOM.normal(size=(3, 4)).astype(np.float32)
POINTS = np.arange(6)


def embedded(x):
    return {"all": jnp.tan(VIEWS[0] @ x / 10), "count": jnp.int32(12)}


SHARED = jaxcso.CSOProblem(
    sample_outer=lambda key: jax.random.randint(key, (), 0, 12),
    sample_inner=lambda key, xi: jax.random.randint(key, (), 0, 12),
    inner=lambda z, xi, eta: z["all"][xi] @ z["all"][eta],
    outer=lambda z, xi, mean: jnp.exp(mean) + z["all"][xi].sum() / z["count"],
    features=embedded,
)
PLAIN = dataclasses.replace(
    SHARED,
    inner=lambda x, *rest: SHARED.inner(embedded(x), *rest),
    outer=lambda x, *rest: SHARED.outer(embedded(x), *rest),
    features=None,
)
SIZES = {"inner_samples": 4, "outer_samples": 3}
METHODS = {  # and how often a step computes the features
    "bsgd": (lambda problem: jaxcso.bsgd(problem, **SIZES, chunk_size=2), 1),
    "sox": (lambda problem: jaxcso.sox(problem, POINTS, **SIZES, rate=0.5), 1),
    "scheduled": (lambda problem: jaxcso.bsgd(problem, inner_samples=lambda t: t + 2, max_inner_samples=9), 1),
    "jackknife": (lambda problem: jaxcso.jackknife(problem, **SIZES), 1),
    "mlmc": (lambda problem: jaxcso.mlmc(problem, **SIZES, levels=2), 1),
    "randomized": (lambda problem: jaxcso.mlmc(problem, **SIZES, levels=2, randomized=True), 1),
    "msvr": (lambda problem: jaxcso.msvr(problem, POINTS, **SIZES, rate=0.5), 2),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_features_change_no_result_and_are_computed_once(name):
    build, times = METHODS[name]
    shared, plain = (jaxcso.run(build(problem), optax.sgd(1.0), X, key=KEY, steps=5) for problem in (SHARED, PLAIN))
    assert_close((shared.params, shared.history), (plain.params, plain.history))
    estimator = build(SHARED)
    assert str(jax.make_jaxpr(estimator.estimate)(KEY, X, estimator.init(X))).count("= tan ") == times


@pytest.mark.slow
def test_saa_evaluate_and_diagnose_take_features():
    def results(problem):
        hessian = jax.jit(jax.hessian(jaxcso.saa(problem, KEY, **SIZES)))(X)
        report = jaxcso.diagnose(problem, X, key=KEY, repeats=32, inner_samples=4, outer_samples=64)
        return hessian, jaxcso.evaluate(problem, X, budget=1e4).value, report.reference_norm.value

    assert_close(results(SHARED), results(PLAIN), 1e-4)


def embed(x, example):
    return jnp.tanh(example @ x)


def means_of(x, views, tau=0.1):
    """Each pair's mean over its negatives, in both directions."""
    left, right = (side / jnp.linalg.norm(side, axis=1, keepdims=True) for side in embed(x, views))
    cosines, others = left @ right.T, 1 - np.eye(len(left))
    return jnp.stack(
        [(jnp.exp((s - jnp.diag(s)[:, None]) / tau) * others).sum(1) / others.sum(1) for s in (cosines, cosines.T)], 1
    )


def from_batch(batch, size=12):
    return jaxcso.sox(contrastive(embed, *batch["views"]), rows=batch["row"], table_size=size, rate=0.7)


@pytest.mark.slow
def test_one_batch_of_everything_gives_the_gradient_of_the_global_loss():
    gradient, _, info = estimate(from_batch({"views": VIEWS, "row": np.arange(12)}), X)
    assert_close((info.value, gradient), jax.value_and_grad(lambda x: 0.1 * jnp.log(means_of(x, VIEWS)).mean())(X))


@pytest.mark.slow
def test_a_run_from_a_loader_is_sogclr_in_plain_jax():
    random = np.random.default_rng(1)
    loader = [{"row": rows, "views": VIEWS[:, rows]} for _ in range(3) for rows in random.permutation(12).reshape(3, 4)]
    result = jaxcso.run(from_batch, optax.sgd(0.1), X, key=KEY, data=loader)
    x, table, means = X, np.zeros((12, 2)), jax.jit(means_of)
    gradient = jax.jit(jax.grad(lambda x, views, u: 0.1 * (means_of(x, views) / u).mean()))
    for batch in loader:
        fresh = means(x, batch["views"])
        u = 0.3 * np.where(table[batch["row"]] > 0, table[batch["row"]], fresh) + 0.7 * fresh
        x, table[batch["row"]] = x - 0.1 * gradient(x, batch["views"], u), u
    assert_close((result.params, result.estimator_state.table), (x, np.log(table)), 1e-4)


@pytest.mark.slow
def test_average_precision_from_batches_tracks_the_counts_of_the_whole_set():
    positives, negatives, w = VIEWS[0, :4], VIEWS[1, 4:], X[:, 0]

    def from_rows(rows):
        problem = average_precision(jnp.dot, positives[rows[0]], negatives[rows[1]], counts=(4, 8))
        return jaxcso.sox(problem, rows=rows[0], table_size=4, rate=1.0)

    def counts(w):
        above = jax.nn.sigmoid(jnp.concatenate([positives, negatives]) @ w - (positives @ w)[:, None])
        return jnp.stack([0.5 + above[:, :4].sum(1), above[:, 4:].sum(1)], 1)

    gradient, _, info = settled(from_rows((np.arange(4), np.arange(8))), w, steps=2)
    assert_close((info.value, gradient), jax.value_and_grad(lambda w: -(counts(w)[:, 0] / counts(w).sum(1)).mean())(w))
    # Over all the batches that hold the first positive, its tracked counts have the exact mean.
    batches = [(np.array([0, other]), half) for other in (1, 2, 3) for half in np.arange(8).reshape(2, 4)]
    assert_close(np.mean([estimate(from_rows(rows), w)[1].table[0] for rows in batches], axis=0), counts(w)[0])


@pytest.mark.parametrize("row", [12, -1])
def test_a_row_outside_the_table_is_named(row):
    loader = [{"row": np.array(rows), "views": VIEWS[:, :2]} for rows in ([0, 1], [2, row])]
    with pytest.raises(jaxcso.Failed, match=r"step 1\. A row number is outside the table.*table_size") as failure:
        jaxcso.run(from_batch, optax.sgd(0.1), X, key=KEY, data=loader)
    assert failure.value.result.estimator_state.seen.sum() == 2
    with pytest.raises(ValueError, match=f"rows has the number {row}, and table_size is 12"):
        from_batch(loader[1])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: from_batch({"views": VIEWS, "row": np.arange(12)}, None), "only one was given. Pass both"),
        (lambda: from_batch({"views": VIEWS, "row": np.arange(12.0)}), "Pass an integer for each point"),
        (lambda: from_batch({"views": VIEWS, "row": np.arange(5)}), "5 numbers, and .* 12"),
        (lambda: contrastive(embed, VIEWS[0], VIEWS[1, :5]), "first has 12 examples and second has 5"),
        (
            lambda: jaxcso.sox(contrastive(embed, *VIEWS), VIEWS[0], rows=np.arange(12), table_size=12, rate=1),
            "positions",
        ),
        (lambda: jaxcso.bsgd(contrastive(lambda x, row: row @ x[:, 0], *VIEWS), inner_samples=1), "one vector"),
        (lambda: average_precision(jnp.dot, VIEWS[0, :1], VIEWS[1], counts=(5, 50)), "Pass two or more"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises(ValueError, match=message):
        build().init(X)
