"""`run(data=...)`: step t gets item t, whatever stops the run."""

import gc
import itertools
import json
import os
import pathlib
import pickle
import signal
import subprocess
import sys
import weakref

import chex
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import sparse

import jaxcso
from jaxcso.running import _data, _items, _run
from tests.running import grain_child
from tests.support import KEY, assert_close, descent

ASCENT = optax.sgd(-1.0)


def note(item):
    """x adds up the items, and the state is a hash of them, in their order."""
    item = item.astype(jnp.uint32)
    return jaxcso.Estimator(
        lambda x: jnp.uint32(0), lambda key, x, state: (1.0 * item, 31 * state + item, jaxcso.Info(1.0 * item, 1))
    )


def run(data, steps=100, **options):
    return jaxcso.run(note, ASCENT, 0.0, key=KEY, steps=steps, data=data, **{"record_every": 8, **options})


def assert_saw_each_item_once(result, steps):
    assert result.steps == steps
    assert int(result.estimator_state) == sum(t * pow(31, steps - 1 - t, 2**32) for t in range(steps)) % 2**32
    assert result.history["step"].tolist()[: steps // 8] == list(range(8, steps + 1, 8))
    assert result.history["value"].tolist() == [step - 1 for step in result.history["step"].tolist()]


class Counter:
    """Gives 0, 1, 2, ... in one array, which it overwrites, and can do something once on the way."""

    def __init__(self, at=None, action=None):
        self.given, self.reads, self.at, self.action, self.buffer = [0], [], at, action, np.zeros((), np.int64)

    def __iter__(self):
        return self

    def __next__(self):
        if self.given[0] == self.at:
            self.at = None
            self.action()
        self.buffer[...] = self.given[0]
        self.reads.append(self.given[0])
        self.given[0] += 1
        return self.buffer


class Restorable(Counter):
    def get_state(self):
        return {"given": self.given}  # not a copy

    def set_state(self, state):
        self.given = state["given"]


class Noting(Counter):
    def __iter__(self):
        self.started = True
        return self


class Rewinding(Counter):
    def __iter__(self):
        self.given = [0]
        return self


LOADERS = {
    "list": lambda: list(range(200)),
    "generator": lambda: (np.int32(t) for t in itertools.count()),
    "built-in": itertools.count,
    "plain": Counter,
    "restorable": Restorable,
    "noting": Noting,
    "rewinding": Rewinding,
}


def fail():
    raise OSError("no disk")


def ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


@pytest.mark.slow
def test_it_is_the_loop_over_a_jitted_step_and_warns_of_no_sampler():
    items = list(itertools.islice(grain_child.loader(), 45))
    make, optimizer = grain_child.make_estimator, grain_child.OPTIMIZER

    @jax.jit
    def step(x, state, optimizer_state, item, t):
        gradient, state, _ = make(item).estimate(jax.random.fold_in(KEY, t), x, state)
        updates, optimizer_state = optimizer.update(gradient, optimizer_state)
        return optax.apply_updates(x, updates), state, optimizer_state

    points = [jnp.zeros(3)]
    states = jax.jit(lambda item: make(item).init(points[0]))(items[0]), optimizer.init(points[0])
    for t, item in enumerate(items):
        x, *states = step(points[-1], *states, item, t)
        points.append(x)
    result = grain_child.run(items, steps=None)
    assert_close((result.last_params, result.estimator_state), (x, states[0]))
    assert_close(result.params, np.mean(points[:-1], axis=0))
    assert result.history["step"].tolist() == [20, 40, 45]


@pytest.mark.slow
def test_a_mesh_and_tasks_change_nothing():
    def make_estimator(tasks):
        def adapt_to(task):
            loss = lambda x, y, rows: jnp.mean((y - rows) ** 2)  # noqa: E731
            problem = jaxcso.BilevelProblem(
                loss, loss, lambda x: x, sample_inner=lambda key: task[0], sample_outer=lambda key: task[1]
            )
            return jaxcso.itd(problem, descent(1, rate=0.25))

        return jaxcso.over_tasks(adapt_to, batch=tasks)

    items, x = np.random.default_rng(0).normal(size=(30, 4, 2, 5)), 0.0
    for tasks in items:  # y = (x + the mean of the support rows) / 2
        x -= 0.1 * ((x + tasks[:, 0].mean()) / 2 - tasks[:, 1].mean())
    for mesh in (None, jax.make_mesh((4,), ("devices",))):
        options = {"data": items, "mesh": mesh, "callback": lambda row, result: None, "record_every": 7}
        assert_close(jaxcso.run(make_estimator, optax.sgd(0.1), 0.0, key=KEY, **options).params, x)


@hypothesis.settings(max_examples=15)
@hypothesis.given(
    st.sampled_from(sorted(LOADERS)),
    st.lists(st.tuples(st.sampled_from(["steps", "stop", "raise"]), st.integers(1, 30), st.booleans()), max_size=3),
)
def test_no_item_is_skipped_or_repeated_across_stops(name, stops):
    data, result, made = LOADERS[name](), None, 0
    for how, more, with_new_loader in stops:
        made = made + more if how == "steps" else (made + more + 7) // 8 * 8

        def callback(row, _, made=made, how=how):
            return row["step"] == made and (how == "stop" or fail())

        try:
            options = {"steps": made} if how == "steps" else {"steps": 128, "callback": callback}
            result = run(data, resume=result, **options)
        except OSError as error:
            result = error.result
        assert_saw_each_item_once(result, made)
        data = LOADERS[name]() if with_new_loader else data
    assert_saw_each_item_once(run(data, 128, resume=result), 128)


@pytest.mark.parametrize("name", ["generator", "built-in", "noting", "restorable"])
def test_a_new_run_takes_an_iterator_up_where_the_last_one_ended(name):
    data = LOADERS[name]()
    first = run(data, 40)
    second = run(data, 40)
    assert second.history["value"].tolist()[0] == 47
    with pytest.raises(ValueError, match="data begins with other items"):
        run(data, resume=first)


@pytest.mark.parametrize("name", LOADERS)
def test_an_earlier_result_resumes_on_an_iterator_that_has_gone_further_only_if_that_can_go_back(name):
    data = LOADERS[name]()
    first = run(data, 40)
    further = run(data, resume=first, callback=lambda row, result: row["step"] == 56)
    if name in ("list", "restorable", "rewinding"):
        assert_saw_each_item_once(run(data, resume=first), 100)
        return
    with pytest.raises(ValueError, match=r"already given 56 items.*from step 40\. Pass a new iterator"):
        run(data, resume=first)
    assert_saw_each_item_once(run(data, resume=further), 100)


def test_a_restorable_iterator_is_restored_and_left_where_the_run_stopped():
    stopped, fresh = Restorable(), Restorable()
    result = run(stopped, callback=lambda row, result: row["step"] == 40)
    assert max(stopped.reads) > 40 == next(stopped)
    assert_saw_each_item_once(run(fresh, resume=pickle.loads(pickle.dumps(result))), 100)
    assert fresh.reads == [*range(8), *range(40, 100)]  # the first ones show that it is the same data
    assert_saw_each_item_once(run(Restorable(), resume=jax.device_get(result)), 100)  # this drops the state


@pytest.mark.parametrize("length", [1, 2, 3, 8, 11, 45])
def test_data_that_ends_early_fails_with_the_shorter_run(length):
    with pytest.raises(jaxcso.Failed, match=f"after {length} steps. data ended before steps") as caught:
        run(t for t in range(length))
    short = caught.value.result
    assert (short.params, short.doubts["data_ended"]) == (sum(range(length)), True)
    assert_saw_each_item_once(short, length)
    quiet = run(range(length), resume=short, throw=False)
    assert (quiet.steps, quiet.last_params, np.isnan(quiet.params)) == (length, short.params, True)
    assert_saw_each_item_once(run(range(100), resume=short), 100)


@pytest.mark.parametrize(("loader", "at"), [(Counter, 1), (Counter, 37), (Restorable, 2), (Restorable, 37)])
def test_data_that_raises_keeps_the_work_done(loader, at):
    data = loader(at, fail)
    with pytest.raises(OSError, match=f"(?s)no disk.*data failed at step {at}\\..*resume=") as caught:
        run(data)
    assert_saw_each_item_once(caught.value.result, at)
    for again in (loader(), data):
        assert_saw_each_item_once(run(again, resume=caught.value.result), 100)


def test_an_exception_keeps_a_result_of_its_own():
    class RefusedError(Exception):
        result = 404

    def refuse(row, result):
        raise RefusedError

    with pytest.raises(RefusedError, match=r"after 8 steps.*\.run_result") as caught:
        run(range(100), callback=refuse)
    assert (caught.value.result, caught.value.run_result.steps) == (404, 8)


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_loses_no_item(interruptible, presses):
    data = Counter(37, lambda: [ctrl_c() for _ in range(presses)])
    with pytest.raises(jaxcso.Interrupted) as caught:
        run(data)
    assert 0 < caught.value.result.steps <= 37
    assert_saw_each_item_once(run(data, resume=caught.value.result), 100)


def test_a_save_is_made_at_every_kind_of_stop(tmp_path):
    def saved():
        return json.loads(max(tmp_path.glob("step_*/manifest.json")).read_text())["content"]

    data = LOADERS["generator"]()
    stopped = run(data, checkpoint=tmp_path, callback=lambda row, result: row["step"] == 16)
    assert saved()["steps"] == stopped.steps == 16
    assert saved()["data"]["state"] is None
    with pytest.raises(OSError, match="no disk"):
        run(data, checkpoint=tmp_path, callback=lambda row, result: fail())
    assert saved()["steps"] == 24
    with pytest.raises(OSError, match="data failed at step 37"):
        run(Restorable(37, fail), checkpoint=tmp_path)
    assert saved()["steps"] == 37
    assert_saw_each_item_once(run(Restorable(), checkpoint=tmp_path), 100)
    assert_saw_each_item_once(run(data := Restorable(), 128, checkpoint=tmp_path), 128)
    assert data.reads == [*range(8), *range(100, 128)]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_run_on_grain_ends_bit_for_bit_where_an_unbroken_one_does(tmp_path, number):
    command = [sys.executable, "-m", "tests.running.grain_child", str(tmp_path), "160", str(int(number))]
    assert subprocess.run(command, cwd=pathlib.Path(__file__).parents[2], check=False).returncode == -number
    saved, reads = int(max(tmp_path.glob("step_*")).name[5:]), []
    assert saved == (140 if number == signal.SIGKILL else 160)
    resumed = grain_child.run(grain_child.loader(lambda batch: reads.append(0) or batch), checkpoint=tmp_path)
    chex.assert_trees_all_equal(resumed, grain_child.run(grain_child.loader()), strict=True)
    assert len(reads) == 8 + 300 - saved


def test_a_state_survives_json_and_one_that_cannot_is_done_without():
    state = {1: (b"\xff", None, 2**100), "rest": [0.5, np.uint8(3), np.arange(4.0).reshape(2, 2), {"tuple": True}]}
    assert repr(_data._decoded(json.loads(json.dumps(_data._encoded(state))))) == repr(state)

    data = Restorable()
    data.get_state = object
    with pytest.warns(RuntimeWarning, match="cannot be kept .it holds a object"):
        result = run(data, 20)
    assert_saw_each_item_once(run(Restorable(), resume=result), 100)


def test_reading_ahead_is_bounded_and_makes_many_steps_a_call(monkeypatch):
    monkeypatch.setattr(_items, "_MOST_BYTES", 16 * 4)
    monkeypatch.setattr(_run, "_CHUNK_SECONDS", 1e6)
    monkeypatch.setattr(_data, "_READ_SECONDS", 1e6)
    made, leads = [], []

    def make_estimator(item):
        def estimate(key, x, state):
            jax.debug.callback(lambda item: made.append(int(item)), item)
            return x, state, jaxcso.Info(x, 1)

        return jaxcso.Estimator(lambda x: (), estimate)

    data = (leads.append(t - len(made)) or t for t in itertools.count())
    jaxcso.run(make_estimator, optax.sgd(0.1), 0.0, key=KEY, steps=200, data=data)
    assert sorted(made) == list(range(200))
    assert len(leads) == 200  # none past the last step
    assert 16 <= max(leads) + 1 <= 2 * 16  # the items read and not used


def test_a_costly_residual_is_computed_only_for_a_row():
    def make_estimator(item):
        def inner_loss(x, y, batch):  # a pure callback runs only if its result is wanted
            scale = jax.pure_callback(
                lambda _: gradients.append(1) or np.float32(1), item, jax.lax.stop_gradient(y + item)
            )
            return scale * jnp.mean(jnp.full(2**17, y - item) ** 2) / 2

        return jaxcso.direct(jaxcso.BilevelProblem(inner_loss, lambda x, y, _: y, jnp.zeros_like), descent(1, 0.5))

    gradients = []
    result = jaxcso.run(make_estimator, ASCENT, 0.0, key=KEY, data=np.arange(10.0), record_every=4)
    assert_close(result.history["inner_residual"], np.array([1.5, 3.5, 4.5]), 1e-3)
    assert len(gradients) == 10 + 3


def test_keys_sparse_arrays_and_narrow_floats_are_items_too():
    def make_estimator(item):
        value = item["matrix"].todense()[1, 1] + item["narrow"] + jax.random.key_data(item["key"])[1] + item["number"]
        return jaxcso.Estimator(lambda x: (), lambda key, x, state: (x, state, jaxcso.Info(value, 1)))

    matrix = sparse.BCOO((np.ones(1, np.float32), np.ones((1, 2), np.int32)), shape=(2, 2))
    items = (
        {"matrix": matrix, "narrow": jnp.bfloat16(t), "key": jax.random.key(t), "number": t / 2, "none": None}
        for t in itertools.count()
    )
    options = {"key": KEY, "steps": 4, "data": items}
    result = jaxcso.run(make_estimator, ASCENT, 0.0, callback=lambda row, result: True, **options)
    result = jaxcso.run(make_estimator, ASCENT, 0.0, resume=result, **options)
    assert result.history["value"].tolist() == [1, 3.5, 6, 8.5]


@pytest.mark.slow
def test_programs_are_kept_for_each_maker_and_freed_with_it():
    class Maker:
        def __init__(self, factor):
            self.factor, self.traces = factor, 0

        def make(self, item):
            self.traces += 1
            return note(self.factor * item)

    def total(maker):
        return jaxcso.run(maker.make, ASCENT, 0.0, key=KEY, data=range(4)).params

    one, two = Maker(1), Maker(2)
    assert (total(one), total(two)) == (6, 12)
    traces = one.traces
    assert (total(one), one.traces) == (6, traces + 1)  # for its attributes
    data = LOADERS["generator"]()
    run(data, callback=lambda row, result: True)
    references = weakref.ref(one), weakref.ref(data)
    del one, data
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (np.zeros(2, int), r"item the shape \(2,\), after \(\).*drop_remainder=True"),
        (0.5, "item the dtype float32, after int32.*Cast it"),
        ({"rows": 0}, "the structure .*rows.*the same keys"),
        (1_700_000_000_000, "item an integer that does not fit int32.*jax_enable_x64"),
        ("text", "its item is 'text'. Encode"),
    ],
)
def test_an_item_that_changes_is_named_and_the_steps_before_it_kept(item, message):
    with pytest.raises(
        (ValueError, TypeError, OverflowError), match=f"(?s){message}.*data failed at step 20\\."
    ) as caught:
        run([*range(20), item, *range(79)])
    assert_saw_each_item_once(caught.value.result, 20)


BAD = {
    "data gave no item": lambda: run([]),
    "data is a function. Pass an iterable": lambda: run(lambda: range(3)),
    "data is a dict. Pass an iterable": lambda: run({"rows": np.zeros(3)}),
    r"its item\['name'\] is 'a'": lambda: run([{"name": "a"}]),
    "exactly one": lambda: run(itertools.count(), None),
    "ended after 5 items.*from step 0": lambda: run(range(5), resume=run(range(100), 8)),
    "estimator is a function, and data is None": lambda: run(None),
    "cannot see its items": lambda: jaxcso.run(note(jnp.ones(())), ASCENT, 0.0, key=KEY, data=[1]),
    r"make_estimator\(item\)": lambda: jaxcso.run(lambda: None, ASCENT, 0.0, key=KEY, data=[1]),
    "result of make_estimator is None": lambda: jaxcso.run(lambda item: None, ASCENT, 0.0, key=KEY, data=[1]),
    "line search.*data changes it": lambda: jaxcso.run(note, optax.lbfgs(), 0.0, key=KEY, data=[1]),
    "item is traced": lambda: jax.jit(run)(np.arange(100)),
    "inside jit": lambda: jax.jit(lambda: run(range(100)))(),
    r"callback\(row, result\)": lambda: run(range(100), callback=lambda row: None),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named(message):
    with pytest.raises((TypeError, ValueError), match=message):
        BAD[message]()


@pytest.mark.parametrize(
    "other",
    [lambda: itertools.count(10), lambda: [0, 1, 2, 3, 4, 5, 7, 6, *range(8, 30)]],
    ids=["the rest", "reordered"],
)
def test_a_resumed_run_refuses_other_data(other, tmp_path):
    first = run(range(100), 10, checkpoint=tmp_path)
    for way in (
        {"resume": first, "steps": 20},
        {"checkpoint": tmp_path, "steps": 20},
        {"checkpoint": tmp_path, "steps": 10},
    ):
        with pytest.raises(ValueError, match="data begins with other items") as caught:
            run(other(), **way)
        assert_saw_each_item_once(caught.value.result, 10)


@pytest.mark.slow
def test_a_grain_iterator_is_refused_with_another_seed_and_taken_where_the_save_left_it(tmp_path):
    iterator = iter(grain_child.loader())
    grain_child.run(iterator, steps=20, checkpoint=tmp_path)
    with pytest.raises(ValueError, match="data begins with other items"):
        grain_child.run(iter(grain_child.loader(seed=2)), steps=40, checkpoint=tmp_path)
    gc.collect()  # no result is left to remember the iterator
    resumed = grain_child.run(iterator, steps=40, checkpoint=tmp_path)
    chex.assert_trees_all_equal(resumed, grain_child.run(grain_child.loader(), steps=40))
