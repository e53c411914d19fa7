import contextlib
import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcso
from jaxcso._backend import programs
from jaxcso._tracing.program import Program
from tests.support import KEY, lower_bound


@contextlib.contextmanager
def compilations():
    events = []

    def listen(event, duration, **_):
        events.extend([event] if event.endswith("backend_compile_duration") else [])

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize("progress", [False, True])
def test_a_second_call_with_a_new_key_start_and_length_traces_and_compiles_nothing(progress):
    traces = []
    problem = lower_bound(inner=lambda z, xi, eta: traces.append(1) or eta * z)
    estimator, optimizer, key = jaxcso.bsgd(problem, inner_samples=2), optax.adam(0.1), jax.random.key(1)
    with compilations() as first:
        one = jaxcso.run(estimator, optimizer, 0.0, key=KEY, steps=50, progress=progress)
    traced = len(traces)
    with compilations() as second:
        two = jaxcso.run(estimator, optimizer, 1.0, key=key, steps=3001, progress=progress)
    assert first
    assert (second, len(traces)) == ([], traced)
    assert one.params != two.params


@pytest.mark.parametrize("array", [np.asarray, jnp.asarray])
def test_closed_over_data_is_an_argument_of_the_compiled_program(array):
    data = array(np.arange(100_000, dtype=np.float32))
    problem = lower_bound(sample_inner=lambda key, xi: jnp.take(data, jax.random.randint(key, (), 0, len(data))))
    estimator = jaxcso.bsgd(problem, inner_samples=2)
    jaxcso.run(estimator, optax.sgd(0.0), 0.0, key=KEY, steps=2)
    kept = programs.programs_of(estimator)
    assert [value.shape for program in kept.values() for value in program.data] == [data.shape]


def test_a_traced_rate_is_not_cached_and_a_dropped_estimator_is_freed():
    estimator = jaxcso.Estimator(lambda x: (), lambda key, x, state: (jnp.ones(()), state, jaxcso.Info(x, 1)))
    with jax.checking_leaks():
        ends = jax.vmap(lambda rate, e=estimator: jaxcso.run(e, optax.sgd(rate), 0.0, key=KEY, steps=2).params)(
            jnp.arange(2.0)
        )
    assert ends.tolist() == [0, -2]
    reference = weakref.ref(estimator)
    del estimator
    gc.collect()
    assert reference() is None


SGD = optax.sgd(-1.0)


def moving_by(gradient):
    return jaxcso.Estimator(lambda x: (), lambda key, x, state: (gradient(key, x), state, jaxcso.Info(0.0, 1)))


def one_step(estimator, x0=0.0, **options):
    return jaxcso.run(estimator, SGD, x0, key=KEY, steps=1, **options).params


@pytest.mark.parametrize("width", [1, 400_000])  # the buffer holds 1,024 rows, or 2
def test_a_history_longer_than_the_buffer_is_whole(width):
    estimator, steps = moving_by(lambda key, x: jnp.ones(())), 2500 if width == 1 else 11
    result = jaxcso.run(
        estimator, SGD, 0.0, key=KEY, steps=steps, record_every=2, evaluate=lambda x, state: jnp.full(width, x)
    )
    made = [*range(2, steps, 2), steps]
    assert [result.history[name].tolist() for name in ("step", "samples")] == [made, made]
    assert result.history["evaluate"][:, -1].tolist() == made


def test_clearing_jaxs_caches_clears_the_programs():
    scale = [1.0]
    estimator = moving_by(lambda key, x: jnp.full_like(x, scale[0]))
    assert one_step(estimator) == 1
    scale[0] = 5.0
    assert one_step(estimator) == 1
    programs._signature.clear_cache()  # as jax.clear_caches does, which would slow every later test
    assert one_step(estimator) == 5


def test_a_program_is_not_reused_under_other_settings():
    estimator = moving_by(lambda key, x: jax.random.uniform(key, x.shape))
    for partitionable in (True, False):
        with jax.threefry_partitionable(partitionable):
            expected = jax.random.uniform(jax.random.fold_in(KEY, 0), (3,))
            assert one_step(estimator, jnp.zeros(3)).tolist() == expected.tolist()


@pytest.mark.parametrize("size", [16, 4096])
def test_a_later_write_to_a_numpy_array_is_not_seen(size):
    buffer = np.ones(size + 16, np.float32)
    data = buffer[-buffer.ctypes.data % 64 // 4 :][:size]  # aligned, so that a CPU could use it in place
    estimator = moving_by(lambda key, x: (x * data).mean())
    for _ in range(2):
        assert one_step(estimator, 1.0) == 2
        assert jax.vmap(lambda x0: one_step(estimator, x0))(jnp.ones(2)).tolist() == [2, 2]
        data[:] = 7


class Tuner:
    def __init__(self):
        problem = jaxcso.BilevelProblem(None, lambda x, y, batch: x * y, jnp.zeros_like)
        self.estimator = jaxcso.direct(problem, jaxcso.BlackBox(self.solve))

    def solve(self, x, y0, batch):
        return x + 3


@pytest.mark.slow
def test_an_estimator_whose_black_box_refers_back_to_it_is_freed():
    tuner = Tuner()
    assert one_step(tuner.estimator) == 3
    reference = weakref.ref(tuner.estimator)
    del tuner
    for _ in range(3):  # each cache that lets go frees the key of the next
        gc.collect()
    assert reference() is None


def test_a_users_compiled_function_keeps_the_black_box_of_a_dropped_estimator():
    compiled = jax.jit(lambda x0: one_step(Tuner().estimator, x0))
    assert compiled(0.0) == 3
    gc.collect()
    assert compiled(1.0) == 5


def start_empty(x):
    return ()


def estimate_one(key, x, state):
    return jnp.ones(()), state, jaxcso.Info(x, 1)


def test_an_estimator_that_has_run_can_be_pickled():
    estimator = jaxcso.Estimator(start_empty, estimate_one)
    one_step(estimator)
    assert one_step(pickle.loads(pickle.dumps(estimator))) == 1


@pytest.mark.parametrize("progress", [False, True])
def test_a_run_goes_to_the_default_device_of_the_moment(progress):
    data = np.ones(4096, np.float32)
    estimator = moving_by(lambda key, x: (data + x).mean())
    for device in jax.devices("cpu")[1:3]:
        with jax.default_device(device):
            result = jaxcso.run(estimator, SGD, 0.0, key=jax.random.key(0), steps=1, progress=progress)
        assert result.params == 1
        assert {device} == set().union(*(leaf.devices() for leaf in jax.tree.leaves(result)))


def test_sums_of_large_arrays_are_right(optimised):
    """jax 0.10.2's own `jit` gets the last of these wrong."""
    rows = np.arange(32_769, dtype=np.float32)[:, None] * np.float32([1, 0, 0])

    program = Program(lambda x: jax.vmap(lambda row: jnp.sum((x @ row) ** 2))(rows), jnp.eye(3), None)
    np.testing.assert_allclose(program(jnp.eye(3)), rows[:, 0] ** 2, rtol=1e-6)
