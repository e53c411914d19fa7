"""`run(callback=...)` without data."""

import chex
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcso
from tests.support import KEY, lower_bound

ESTIMATOR, OPTIMIZER = jaxcso.bsgd(lower_bound(), inner_samples=2), optax.adam(0.01)


def evaluate(x, state):
    return {"pair": jnp.array([x, -x]), "nested": {"positive": x > 0}}


def run(**options):
    settings = {"key": KEY, "steps": 25, "record_every": 10, "output": "random", "evaluate": evaluate}
    return jaxcso.run(ESTIMATOR, OPTIMIZER, 0.0, **settings | options)


@pytest.fixture(scope="module")
def plain():
    return run()


def test_it_gets_each_row_as_plain_values_and_the_run_at_that_row(plain):
    seen = []
    chex.assert_trees_all_close(run(callback=lambda *both: seen.append(both)), plain, atol=1e-6)
    assert [(row["step"], result.steps) for row, result in seen] == [(10, 10), (20, 20), (25, 25)]
    for index, (row, result) in enumerate(seen):
        types = [type(value) for value in (row["step"], row["value"], row["pair"], row["nested"]["positive"])]
        assert types == [int, float, np.ndarray, bool]
        assert row["pair"][0] == result.last_params == pytest.approx(float(plain.history["pair"][index, 0]), abs=1e-6)
        assert len(result.history["step"]) == index + 1


def test_the_history_that_it_is_shown_is_not_copied_for_each_row():
    columns = []
    run(callback=lambda row, result: columns.append(result.history["pair"]))
    assert all(np.shares_memory(column, columns[-1]) for column in columns)


@pytest.mark.parametrize(
    ("answer", "steps"), [(True, 10), (np.True_, 10), (jnp.array(True), 10), (np.False_, 25), (17, 25), ("done", 25)]
)
def test_only_true_stops_it(answer, steps):
    assert run(callback=lambda row, result: answer).steps == steps


@pytest.mark.parametrize("kind", [ZeroDivisionError, KeyboardInterrupt, SystemExit])
def test_an_exception_loses_nothing_and_no_row_is_reported_twice(plain, kind):
    seen = []

    def callback(row, result):
        seen.append(row["step"])
        if row["step"] == 20:
            raise kind

    with pytest.raises(kind) as caught:
        run(callback=callback)
    assert caught.value.result.steps == 20
    chex.assert_trees_all_close(run(callback=callback, resume=caught.value.result), plain, atol=1e-6)
    assert seen == [10, 20, 25]
