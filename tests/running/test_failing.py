"""A run that fails raises with the work so far, or returns NaN with the cause."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcso
from jaxcso._core import trees
from tests.support import KEY, assert_close, causes, quadratic

UP = optax.sgd(-1.0)


def spoiled_at(step, gradient=jnp.nan, **doubts):
    """With UP, x_t = x_0 + t until that step, which spares a start of 100 or more."""

    def estimate(key, x, count):
        now = (count == step) & (x < 100)
        info = jaxcso.Info(x, 1, doubts={name: now & flag for name, flag in doubts.items()})
        return jnp.where(now, gradient, 1.0), count + 1, info

    return jaxcso.Estimator(lambda x: 0, estimate)


def run(estimator, optimizer=UP, x0=0.0, steps=10, **options):
    return jaxcso.run(estimator, optimizer, x0, key=KEY, steps=steps, **options)


@pytest.mark.parametrize(
    ("gradient", "optimizer", "reached"),
    [(jnp.nan, UP, 3), (1e24, optax.chain(optax.clip_by_global_norm(2.0), UP), 3), (1e18, optax.sgd(1e21), -3e21)],
    ids=["nan", "a norm that overflows in clipping", "an update that overflows"],
)
def test_a_step_that_is_not_finite_raises_with_the_last_finite_iterate(gradient, optimizer, reached):
    with pytest.raises(jaxcso.Failed, match=r"failed at step 3\. The update.*not finite\. Lower") as caught:
        run(spoiled_at(3, gradient), optimizer, output="average")
    failure = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(failure, RuntimeError)
    assert (failure.doubts, causes(failure.result), failure.result.diverged_at) == (("diverged",), ["diverged"], 3)
    assert_close((failure.result.last_params, failure.result.params), (reached, np.nan))


def test_without_throw_it_returns_nan_and_stays_failed():
    estimator = spoiled_at(3)
    result = run(estimator, throw=False)
    assert (np.isnan(result.params), result.last_params, causes(result)) == (True, 3, ["diverged"])
    with pytest.raises(jaxcso.Failed, match="at step 3"):
        run(estimator, steps=20, resume=result)


def test_a_run_stops_at_the_chunk_in_which_it_fails():
    estimator, rows = spoiled_at(3), []
    assert run(estimator, steps=10**9, throw=False).steps <= 1 + 8 + 64  # a chunk grows eightfold at most
    run(estimator, throw=False, callback=lambda row, result: rows.append(row["step"]))
    assert rows == [1, 2, 3]


def test_under_vmap_a_failed_run_is_nan_and_the_others_are_untouched():
    result = jax.vmap(lambda x0: run(spoiled_at(3), x0=x0))(jnp.array([0.0, 100.0]))
    assert (result.diverged_at.tolist(), result.doubts["diverged"].tolist()) == ([3, -1], [True, False])
    assert_close((result.params, result.last_params), (np.array([np.nan, 110]), np.array([3, 110])))


@pytest.mark.parametrize("gradient", [1.0, jnp.nan])
def test_an_estimates_own_doubt_is_the_cause_even_of_one_task(gradient):
    with pytest.raises(jaxcso.Failed, match=r"at step 3\. The estimator raised the doubt 'odd'") as caught:
        run(spoiled_at(3, gradient, even=False, odd=True))
    assert (causes(caught.value.result), caught.value.result.last_params) == (["odd"], 3)
    tasks = jaxcso.over_tasks(lambda task: spoiled_at(task, gradient, odd=True), batch=jnp.array([5, 0, 7]))
    assert causes(run(tasks, throw=False)) == ["odd"]


@pytest.mark.parametrize(
    ("weights", "where"),
    [
        (lambda count: 0, "after 10 steps"),
        (lambda count: 1 - count, "at step 2"),
        (lambda count: 1 / count, "at step 0"),
    ],
    ids=["zero", "negative", "infinite"],
)
def test_useless_weights_fail(weights, where):
    options = {"estimator": spoiled_at(-1), "output": "average", "weights": weights}
    with pytest.raises(jaxcso.Failed, match=rf"{where}\. weights gave"):
        run(**options)
    traced = jax.jit(lambda: run(**options))()
    assert (np.isnan(traced.params), causes(traced)) == (True, ["weights"])


@pytest.mark.parametrize("size", [2, 2**16])
@pytest.mark.parametrize("leaf", range(3))
def test_one_bad_entry_in_any_leaf_is_found(leaf, size):
    tree = [np.ones(size, np.float32), np.ones((size, 1), np.float32), np.ones(size, np.float32)]
    assert trees.all_finite(tree)
    tree[leaf][-1] = np.inf
    assert not trees.all_finite(tree)
    estimator = jaxcso.Estimator(lambda x: (), lambda key, x, state: (trees.zeros(x), state, jaxcso.Info(0.0, 1)))
    assert run(estimator, x0=tree, steps=1, throw=False).diverged_at == 0


def test_an_exception_from_a_black_box_keeps_the_work_in_a_plain_run():
    calls = []

    def solve(x, y0, batch):
        calls.append(x)
        if len(calls) == 30:
            raise np.linalg.LinAlgError("Singular matrix")
        return x

    estimator = jaxcso.direct(quadratic(outer_loss=lambda x, y, batch: x.sum()), jaxcso.BlackBox(solve))
    with pytest.raises((RuntimeError, ValueError), match=r"(?s)Singular matrix.*\.result") as caught:
        run(estimator, x0=jnp.zeros(3), steps=40)
    kept = caught.value.result
    assert 0 < kept.steps == kept.params[0] < 30
    assert run(estimator, x0=jnp.zeros(3), steps=40, resume=kept).params.tolist() == [40] * 3
