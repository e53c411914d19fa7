import errno
import os
import pathlib
import pickle
import resource
import shutil
import signal
import subprocess
import sys
import time

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcso
from jaxcso.running import _folder, _processes, _storage
from tests.running.child import PROBLEM, X0, run
from tests.support import KEY

ROOT = pathlib.Path(__file__).parents[2]


def saves(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("step_*"))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def unbroken():
    return run(1000)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    run(700, checkpoint=folder, checkpoint_every=250)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "saves")


def test_more_steps_extend_a_finished_run_bit_for_bit(folder, unbroken, monkeypatch):
    assert saves(folder) == [500, 700]
    monkeypatch.chdir(folder.parent)
    # The saved parameters, not this start, must be what goes on.
    extended = run(1000, checkpoint="saves", x0=X0 | {"w": jnp.ones(2)})
    chex.assert_trees_all_equal(extended, unbroken, strict=True)
    before = contents(folder)
    chex.assert_trees_all_equal(run(1000, checkpoint="saves"), unbroken, strict=True)
    assert contents(folder) == before


def start_child(folder, every=250):
    command = [sys.executable, "-m", "tests.running.child", str(folder), str(10**9), str(every)]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)


def wait_for(condition, child):
    deadline = time.monotonic() + 240
    while not condition():
        assert child.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.mark.slow
def test_sigterm_saves_and_ends_the_process_whose_folder_nobody_else_could_use(folder):
    with start_child(folder, every=10**9) as child:
        try:
            wait_for((folder / "jaxcso.lock").exists, child)
            time.sleep(0.5)  # the file is made just before it is locked
            with pytest.raises(ValueError, match="another run is using"):
                run(1000, checkpoint=folder)
            child.terminate()
            assert child.wait(timeout=120) == -signal.SIGTERM
        finally:
            child.kill()
    stopped_at = max(saves(folder))
    assert stopped_at > 700
    assert len(list(folder.iterdir())) == 2
    chex.assert_trees_all_equal(run(stopped_at + 100, checkpoint=folder), run(stopped_at + 100), strict=True)


@pytest.mark.slow
def test_a_kill_in_the_middle_of_a_save_and_a_ctrl_c_lose_nothing(folder):
    with start_child(folder) as child:
        try:
            wait_for(lambda: max(saves(folder)) > 700 and any(folder.glob("unfinished_*")), child)
        finally:
            child.kill()
    killed_at = max(saves(folder))
    with start_child(folder) as child:
        try:
            wait_for(lambda: max(saves(folder)) > killed_at, child)
            child.send_signal(signal.SIGINT)
            stopped_at = int(child.communicate(timeout=60)[0])
        finally:
            child.kill()
    assert max(saves(folder)) == stopped_at
    chex.assert_trees_all_equal(run(stopped_at + 100, checkpoint=folder), run(stopped_at + 100), strict=True)
    assert len(list(folder.iterdir())) == 2


@pytest.fixture
def interruptible():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    yield
    signal.signal(signal.SIGINT, previous)


def test_ctrl_c_with_a_progress_bar_leaves_a_result_to_resume(interruptible):
    def estimate(key, x, state):
        jax.debug.callback(lambda x: os.kill(os.getpid(), signal.SIGINT) if x == 40 else None, x)
        return jnp.ones(()), state, jaxcso.Info(x, 1)

    estimator, optimizer = jaxcso.Estimator(lambda x: (), estimate), optax.sgd(-1.0)
    with pytest.raises(jaxcso.Interrupted, match="resume=") as caught:
        jaxcso.run(estimator, optimizer, 0.0, key=KEY, steps=10**5, progress=True)
    partial = pickle.loads(pickle.dumps(caught.value)).result
    assert 40 < partial.steps == partial.params < 10_000
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert (
        jaxcso.run(estimator, optimizer, 0.0, key=KEY, steps=partial.steps + 5, resume=partial).params
        == partial.steps + 5
    )


def flip_bytes(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 :] = bytes(byte ^ 0xFF for byte in data[len(data) // 2 :])
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [flip_bytes, lambda path: path.write_bytes(b""), pathlib.Path.unlink])
def test_a_damaged_newest_save_costs_only_the_work_since_the_one_before(folder, unbroken, damage):
    for path in contents(folder / "step_0000000700"):
        if path.parent.name == "d":
            damage(path)
    with pytest.warns(RuntimeWarning, match="step_0000000700 is damaged"):
        resumed = run(1000, checkpoint=folder, checkpoint_every=700, x0=X0 | {"w": jnp.ones(2)})
    chex.assert_trees_all_equal(resumed, unbroken)
    assert saves(folder) == [700, 1000]


def failing_restore(monkeypatch, name):
    """Orbax fails on the saves so named, although their checksums hold."""
    checkpointer = _storage.require_orbax().Checkpointer
    restore = checkpointer.restore

    def restore_or_fail(self, path):
        if name in str(path):
            raise RuntimeError("no such driver")
        return restore(self, path)

    monkeypatch.setattr(checkpointer, "restore", restore_or_fail)


def test_a_save_that_orbax_cannot_restore_is_passed_over(folder, unbroken, monkeypatch):
    failing_restore(monkeypatch, "step_0000000700")
    with pytest.warns(RuntimeWarning, match="step_0000000700 is damaged.*no such driver"):
        chex.assert_trees_all_equal(run(1000, checkpoint=folder, x0=X0 | {"w": jnp.ones(2)}), unbroken)
    assert saves(folder) == [500, 1000]


def test_a_new_save_that_cannot_be_restored_displaces_none(folder, monkeypatch):
    before = contents(folder)
    failing_restore(monkeypatch, "unfinished")
    with pytest.warns(RuntimeWarning, match="save at step 1000 failed.*no such driver"):
        run(1000, checkpoint=folder)
    assert contents(folder) == before


@pytest.mark.parametrize("name", ["layers=[64,64]", "back\\slash", "what? *é {0}: 100%"])
def test_any_folder_name_is_written_and_read(name, tmp_path, unbroken):
    run(400, checkpoint=tmp_path / name)
    chex.assert_trees_all_equal(run(1000, checkpoint=tmp_path / name, x0=X0 | {"w": jnp.ones(2)}), unbroken)
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize("kind", [str, pathlib.Path])
def test_a_url_is_refused_and_makes_no_folder(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"checkpoint is unknown:/+bucket/run, a URL.*Mount"):
        run(10, checkpoint=kind("unknown://bucket/run"))
    assert not any(tmp_path.iterdir())


def test_a_read_only_folder_is_refused_unless_its_run_is_finished(folder, monkeypatch):
    def refuse(path):  # permissions do not bind a superuser
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))

    monkeypatch.setattr(_folder, "_locked", refuse)
    assert run(700, checkpoint=folder).steps == 700
    with pytest.raises(ValueError, match=f"cannot be a folder to write to.*{os.strerror(errno.EROFS)}"):
        run(1000, checkpoint=folder)


def test_a_file_in_place_of_the_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="cannot be a folder"):
        run(1000, checkpoint=tmp_path / "file")


def test_a_folder_in_use_is_refused_and_a_lock_file_alone_means_nothing(folder):
    with _folder.claimed(folder), pytest.raises(ValueError, match="another run is using"):
        run(1000, checkpoint=folder)
    (folder / "jaxcso.lock").touch()
    run(1000, checkpoint=folder)
    assert sorted(path.name for path in folder.iterdir()) == ["step_0000000700", "step_0000001000"]


def test_a_save_that_another_process_cannot_read_is_passed_over_here_too(folder, unbroken, monkeypatch):
    own_votes, read, unseen = _processes.votes, _storage.read, []

    def read_here(path):
        unseen.extend([path] if path.name == "step_0000000700" else [])
        return read(path)

    def with_another(*numbers):
        return np.concatenate([own_votes(*numbers), [[0] if unseen and unseen.pop() else numbers]])

    monkeypatch.setattr(_storage, "read", read_here)
    monkeypatch.setattr(_processes, "votes", with_another)
    with pytest.warns(RuntimeWarning, match="step_0000000700.*another process cannot read it"):
        chex.assert_trees_all_equal(run(1000, checkpoint=folder), unbroken)
    assert saves(folder) == [500, 1000]


def test_an_altered_manifest_is_caught(folder):
    manifest = folder / "step_0000000700" / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"steps": 700', '"steps": 900'))
    with pytest.raises(_storage.DamagedError, match=r"checksum of manifest\.json"):
        _storage.read(manifest.parent)


def test_a_diverged_run_keeps_the_saves_from_before(folder):
    with pytest.warns(RuntimeWarning, match="diverged"):
        run(1500, checkpoint=folder, checkpoint_every=400, optimizer=optax.sgd(1e20, momentum=0.5))
    assert saves(folder) == [500, 700]


def test_a_disk_that_takes_no_more_bytes_loses_nothing(folder, unbroken):
    before, limits = contents(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    write = _storage.write

    def write_to_full_disk(*arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            write(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with pytest.MonkeyPatch.context() as patch, pytest.warns(RuntimeWarning, match=os.strerror(errno.EFBIG)):
        patch.setattr(_storage, "write", write_to_full_disk)
        result = run(1000, checkpoint=folder)
    chex.assert_trees_all_equal(result, unbroken)
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key": jax.random.key(1)}, r"the key is \[0, 0\] there and \[0, 1\] here"),
        ({"estimator": jaxcso.darts(PROBLEM, step_size=0.1)}, "the method is soba there and darts here"),
        ({"estimator": jaxcso.soba(PROBLEM, step_size=0.2)}, "step_size is 0.1 there and 0.2 here"),
        ({"x0": X0 | {"w": jnp.zeros(1)}}, r"params\['w'\] is float32\[2\] there and float32\[1\] here"),
        ({"optimizer": optax.sgd(0.01)}, "optimizer_state.* there and absent here"),
        ({"output": "random"}, "output is average there and random here"),
        ({"evaluate": None}, r"history\['y'\] is float32\[2\] there and absent here"),
        ({"steps": 600}, "steps is 600, and the save .* has made 700"),
    ],
)
def test_another_run_is_refused_and_the_folder_left_untouched(folder, changes, message):
    before = contents(folder)
    with pytest.raises(ValueError, match=message):
        run(**{"steps": 1000} | changes, checkpoint=folder)
    assert contents(folder) == before


def test_a_newer_format_is_refused(folder, monkeypatch):
    monkeypatch.setattr(_storage, "FORMAT_VERSION", 0)
    with pytest.raises(ValueError, match=r"format version 1.*Upgrade jaxcso"):
        run(1000, checkpoint=folder)


def test_keys_in_a_state_come_back_as_keys(tmp_path):
    arrays = {"key": jax.random.split(KEY, 2), "flag": np.array(True)}
    _storage.write(tmp_path / "save", {}, arrays)
    restored = _storage.read(tmp_path / "save")[1]
    assert (restored["key"] == arrays["key"]).all()
    assert restored["flag"].dtype == bool
