import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcso
from experiments import harness
from experiments.harness import clock

# Gradient descent on x^2/2, at three draws a step.
PARABOLA = jaxcso.Estimator(
    lambda x: (), lambda key, x, state: (x, state, jaxcso.Info(x**2 / 2, 3.0)), mean_samples=lambda counts: 3.0
)
HALVE = optax.sgd(0.5)


def train(optimizer, **options):
    key = jax.random.key(0)
    return harness.train(PARABOLA, optimizer, jnp.ones(()), key=key, evaluate=lambda x, state: {"x": x}, **options)


def test_records_hold_the_exact_iterates():
    run = train(HALVE, budget=24, records=(1, 4), conclude=lambda x, state: {"twice": 2 * x})
    assert (run["step"], run["samples"], run["x"]) == ([0, 2, 8], [0, 6, 24], [1, 2**-2, 2**-8])
    assert (run["twice"], run["diverged_at"]) == (2**-7, -1)


def test_a_diverged_run_reports_nan_not_its_frozen_iterate():
    run = train(optax.sgd(1e15), steps=6, records=3, conclude=lambda x, state: {"end": x})
    np.testing.assert_allclose(run["x"], [1, 1e30, np.nan, np.nan], rtol=1e-6)
    assert np.isnan(run["end"])
    assert run["diverged_at"] == 2


def test_a_budget_too_small_for_its_records_names_the_least_that_works():
    with pytest.raises(harness.StudyError, match="pass a budget of 12 or more"):
        train(HALVE, budget=11, records=4)
    assert train(HALVE, budget=12, records=4)["step"] == [0, 1, 2, 3, 4]


def test_steps_and_budget_exclude_each_other():
    with pytest.raises(ValueError, match="steps or budget"):
        train(HALVE, steps=2, budget=6)


def test_the_stopwatch_stands_still_while_jax_traces(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(
        clock, "time", types.SimpleNamespace(perf_counter=lambda: now[0], process_time=lambda: now[0] / 2)
    )

    @jax.jit
    def slow_to_trace(x):
        x = jax.jit(lambda x: x + 1)(x)
        now[0] += 100
        return x

    with harness.Stopwatch() as watch:
        now[0] += 2
        slow_to_trace(1.0)
        now[0] += 4
    assert (watch.wall_seconds, watch.cpu_seconds, watch.compile_seconds) == (6, 3, 100)
