"""`run` reuses the memory of its own arrays, and of no others."""

import dataclasses
import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcso
from jaxcso._backend.programs import programs_of
from jaxcso._tracing.program import Program
from tests.support import KEY, assert_close

SIZE = 1_000_000
ADAM = optax.inject_hyperparams(optax.adam)(0.1)


def keeping(kept):
    """An estimator whose state starts as x and as an array of the user's."""
    return jaxcso.Estimator(lambda x: (x, kept), lambda key, x, state: (x - 3, state, jaxcso.Info(x.sum(), 1)))


@pytest.mark.parametrize("output", ["last", "random"])
@pytest.mark.parametrize("progress", [False, True])
def test_what_the_user_holds_stays_valid(progress, output):
    x0, kept = jnp.ones(500), jnp.zeros(500)
    options = {"key": KEY, "progress": progress, "output": output}
    estimator = keeping(kept)
    first = jaxcso.run(estimator, ADAM, x0, steps=4, **options)
    before = jax.tree.map(np.array, first)
    ends = [jaxcso.run(estimator, ADAM, x0, steps=9, resume=resume, **options) for resume in (first, first, None)]
    assert_close((x0, kept, first), (np.ones(500), np.zeros(500), before), 0)
    assert_close([end.params for end in ends[:2]], [ends[2].params] * 2, 0)
    buffers = [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves((x0, kept, first, ends))]
    assert len(set(buffers)) == len(buffers)  # so the user may donate any of them


def test_a_callback_may_keep_its_results():
    seen = []
    estimator = keeping(None)
    jaxcso.run(estimator, optax.sgd(0.5), 1.0, key=KEY, steps=3, callback=lambda row, result: seen.append(result))
    assert [float(result.last_params) for result in seen] == [2, 2.5, 2.75]


@pytest.mark.parametrize("progress", [False, True])
def test_the_steps_need_at_most_one_copy_beyond_their_carry(progress, monkeypatch):
    used, consuming = [], Program.consuming

    def measured(program, argument):
        use = program.jitted_to_consume.lower(program.data, *argument).compile().memory_analysis()
        result = consuming(program, argument)
        assert argument[0].last_params.is_deleted()
        used.append(use.output_size_in_bytes + use.temp_size_in_bytes - use.alias_size_in_bytes)
        return result

    monkeypatch.setattr(Program, "consuming", measured)
    estimator = dataclasses.replace(keeping(None), init=lambda x: ())
    jaxcso.run(estimator, optax.adam(0.1), jnp.ones(SIZE), key=KEY, steps=2, progress=progress)
    assert 0 < max(used) < 1.1 * 4 * SIZE
    assert len(programs_of(estimator)) == 2


def test_an_interrupt_just_as_a_chunk_begins_loses_nothing(monkeypatch):
    consuming = Program.consuming

    def interrupted(program, argument):
        result = consuming(program, argument)
        os.kill(os.getpid(), signal.SIGINT)
        return result

    monkeypatch.setattr(Program, "consuming", interrupted)
    previous = signal.signal(signal.SIGINT, lambda *_: signal.default_int_handler(*_))  # it acts as a second one does
    try:
        with pytest.raises(jaxcso.Interrupted) as caught:
            jaxcso.run(keeping(None), optax.sgd(0.5), 1.0, key=KEY, steps=50, progress=True)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert (caught.value.result.steps, caught.value.result.params) == (1, 2)
