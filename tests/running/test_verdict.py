import dataclasses
import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcso
from jaxcso._core import doubts
from tests.running.test_compiling import compilations
from tests.support import KEY

UP = optax.sgd(-1.0)  # x_t = x_0 + t


def counting(review=None, **flags):
    def estimate(key, x, state):
        return jnp.ones(()), state + 2, jaxcso.Info(x, 1, **{name: flag(x) for name, flag in flags.items()})

    return jaxcso.Estimator(lambda x: 0, estimate, review=review)


def run(estimator, steps, x0=0.0, **options):
    """The result, and the warnings."""
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        return jaxcso.run(estimator, UP, x0, key=KEY, steps=steps, **options), seen


FAR = counting(lambda key, x0, x, state, history: {"far": x - x0 > 25, "never": False})
CAPPED = counting(inner_capped=lambda x: (x == 3) | (x == 12), linear_capped=lambda x: jnp.zeros(()))


def test_nothing_to_judge():
    assert run(counting(), 3)[0].doubts == {"diverged": False}


def test_the_review_sees_the_ends_of_the_run_rows_of_all_of_it_and_a_key_of_its_own():
    seen = []

    def review(key, *others):
        jax.debug.callback(lambda *arguments: seen.append(arguments), jax.random.key_data(key), *others)
        return {"never": False}

    estimator = counting(review)
    run(estimator, 500, x0=7.0, evaluate=lambda x, state: {"wide": jnp.zeros(1000)})
    jax.effects_barrier()
    ((key, x0, x, state, history),) = seen
    assert (x0, x, state) == (7, 507, 1000)
    assert (history["step"][0], history["step"][-1], np.diff(history["step"]).max()) == (1, 500, 8)
    assert history.keys() == {"step", "samples", "value", "gradient_norm"}
    np.testing.assert_array_equal(history["value"], history["step"] + 6)
    assert not (jax.vmap(jax.random.fold_in, (None, 0))(KEY, jnp.arange(500)) == jax.random.wrap_key_data(key)).any()


def test_a_doubt_is_data_and_one_warning_at_the_callers_line(monkeypatch):
    result, seen = run(FAR, 20)
    assert (result.doubts, seen) == ({"diverged": False, "far": False, "never": False}, [])
    result, (warning,) = run(FAR, 30)
    assert result.doubts == {"diverged": False, "far": True, "never": False}
    assert (warning.category, warning.filename) == (RuntimeWarning, __file__)
    assert "'far'" in str(warning.message)
    monkeypatch.setitem(doubts.MESSAGES, "far", "Too far.")
    assert [str(warning.message) for warning in run(FAR, 30)[1]] == ["Too far."]


def test_doubts_are_readable_under_jit_and_vmap():
    def doubts_of(estimator, rate):
        return jaxcso.run(estimator, optax.sgd(-rate), 0.0, key=KEY, steps=10).doubts

    both = jax.jit(jax.vmap(lambda rate: doubts_of(FAR, rate) | doubts_of(CAPPED, rate)))(jnp.array([1.0, 5.0]))
    assert (both["far"].tolist(), both["inner_capped"].tolist()) == ([False, True], [True, False])


def test_a_longer_history_does_not_compile_the_review_again():
    run(FAR, 20, progress=True)
    with compilations() as events:
        run(FAR, 24, progress=True)
    assert not events


def test_a_diverged_run_warns_of_no_other_doubt():
    result, seen = run(counting(lambda *_: {"always": True}), 3, x0=jnp.inf, throw=False)
    assert (result.doubts, seen) == ({"diverged": True, "always": True}, [])


def test_capped_steps_are_counted_between_the_rows_and_across_resuming(tmp_path):
    options = {"record_every": 10}
    whole, (warning,) = run(CAPPED, 20, **options)
    assert not whole.history["inner_capped"].any()
    assert whole.doubts == {"diverged": False, "inner_capped": True, "linear_capped": False}
    assert "in 2 of 20 steps" in str(warning.message)
    first = run(CAPPED, 10, checkpoint=tmp_path, **options)[0]
    for way in ({"resume": first}, {"checkpoint": tmp_path}):
        chex.assert_trees_all_equal(run(CAPPED, 20, **options, **way)[0], whole)


def test_a_review_must_return_a_dict():
    with pytest.raises(TypeError, match=r"The result of review is True. Pass a dict"):
        run(dataclasses.replace(FAR, review=lambda *_: True), 1)
