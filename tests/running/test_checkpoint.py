import dataclasses
import errno
import os
import pathlib
import resource
import shutil

import chex
import filelock
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcso
from jaxcso._backend import processes
from jaxcso.running import _storage
from jaxcso.running._job import Job
from jaxcso.running._state import state_of
from tests.running.child import PROBLEM, X0, run
from tests.support import KEY

ROOT = pathlib.Path(__file__).parents[2]


def saves(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("step_*"))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"}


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


@pytest.fixture
def starts(monkeypatch):
    """The step at which each chunk begins."""
    seen, advance = [], Job.advance
    monkeypatch.setattr(Job, "advance", lambda job, *rest: seen.append(job.history.steps) or advance(job, *rest))
    return seen


def test_more_steps_extend_a_finished_run_bit_for_bit(folder, unbroken, starts, monkeypatch):
    assert saves(folder) == [500, 700]
    monkeypatch.chdir(folder.parent)
    extended = run(1000, checkpoint="saves")
    chex.assert_trees_all_equal(extended, unbroken, strict=True)
    assert starts[0] == 700
    before = contents(folder)
    chex.assert_trees_all_equal(run(1000, checkpoint="saves"), unbroken, strict=True)
    assert contents(folder) == before


def flip_bytes(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 :] = bytes(byte ^ 0xFF for byte in data[len(data) // 2 :])
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [flip_bytes, lambda path: path.write_bytes(b""), pathlib.Path.unlink])
def test_a_damaged_newest_save_costs_only_the_work_since_the_one_before(folder, unbroken, starts, damage):
    for path in contents(folder / "step_0000000700"):
        if path.parent.name == "d":
            damage(path)
    with pytest.warns(RuntimeWarning, match="step_0000000700 is damaged"):
        resumed = run(1000, checkpoint=folder, checkpoint_every=700)
    chex.assert_trees_all_equal(resumed, unbroken)
    assert (starts[0], saves(folder)) == (500, [700, 1000])


def failing_restore(monkeypatch, name):
    """Orbax fails on the saves so named, although their checksums hold."""
    checkpointer = _storage.orbax.Checkpointer
    restore = checkpointer.restore

    def restore_or_fail(self, path, **options):
        if name in str(path):
            raise RuntimeError("no such driver")
        return restore(self, path, **options)

    monkeypatch.setattr(checkpointer, "restore", restore_or_fail)


def test_a_save_that_orbax_cannot_restore_is_passed_over(folder, unbroken, starts, monkeypatch):
    failing_restore(monkeypatch, "step_0000000700")
    with pytest.warns(RuntimeWarning, match="step_0000000700 is damaged.*no such driver"):
        chex.assert_trees_all_equal(run(1000, checkpoint=folder), unbroken)
    assert (starts[0], saves(folder)) == (500, [500, 1000])


def test_a_new_save_that_cannot_be_restored_displaces_none(folder, monkeypatch):
    before = contents(folder)
    failing_restore(monkeypatch, "unfinished")
    with pytest.raises(jaxcso.Failed, match=r"save at step 1,000 .*failed.*no such driver"):
        run(1000, checkpoint=folder)
    assert contents(folder) == before


@pytest.mark.parametrize("name", ["layers=[64,64]", "back\\slash", "what? *é {0}: 100%"])
def test_any_folder_name_is_written_and_read(name, tmp_path, unbroken, starts):
    run(400, checkpoint=tmp_path / name)
    starts.clear()
    chex.assert_trees_all_equal(run(1000, checkpoint=tmp_path / name), unbroken)
    assert (starts[0], [path.name for path in tmp_path.iterdir()]) == (400, [name])


@pytest.mark.parametrize("kind", [str, pathlib.Path])
def test_a_url_is_refused_and_makes_no_folder(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"checkpoint is unknown:/+bucket/run, a URL.*Mount"):
        run(10, checkpoint=kind("unknown://bucket/run"))
    assert not any(tmp_path.iterdir())


def refusing(number):
    def refuse(*arguments, **options):
        raise OSError(number, os.strerror(number))

    return refuse


def test_a_file_system_without_locks_still_takes_saves(folder, monkeypatch):
    monkeypatch.setattr(filelock.FileLock, "acquire", refusing(errno.ENOSYS))
    run(1000, checkpoint=folder)
    assert saves(folder) == [700, 1000]


def test_a_read_only_folder_is_refused_unless_its_run_is_finished(folder, monkeypatch):
    monkeypatch.setattr(filelock.FileLock, "acquire", refusing(errno.EROFS))  # permissions do not bind a superuser
    assert run(700, checkpoint=folder).steps == 700
    with pytest.raises(ValueError, match=f"cannot be a folder to write to.*{os.strerror(errno.EROFS)}"):
        run(1000, checkpoint=folder)


def test_a_file_in_place_of_the_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="cannot be a folder"):
        run(1000, checkpoint=tmp_path / "file")


def test_a_folder_in_use_is_refused_and_a_lock_file_alone_means_nothing(folder):
    with filelock.FileLock(folder / "jaxcso.lock"), pytest.raises(ValueError, match="another run is using"):
        run(1000, checkpoint=folder)
    (folder / "jaxcso.lock").touch()
    run(1000, checkpoint=folder)
    assert saves(folder) == [700, 1000]


def test_a_save_that_another_process_cannot_read_is_passed_over_here_too(folder, unbroken, monkeypatch):
    own_votes, read, unseen = processes.votes, _storage.read, []

    def read_here(path, *others):
        unseen.extend([path] if path.name == "step_0000000700" else [])
        return read(path, *others)

    def with_another(*numbers):
        return np.concatenate([own_votes(*numbers), [[0] if unseen and unseen.pop() else numbers]])

    monkeypatch.setattr(_storage, "read", read_here)
    monkeypatch.setattr(processes, "votes", with_another)
    with pytest.warns(RuntimeWarning, match="step_0000000700.*another process cannot read it"):
        chex.assert_trees_all_equal(run(1000, checkpoint=folder), unbroken)
    assert saves(folder) == [500, 1000]


def test_an_altered_manifest_is_caught(folder):
    manifest = folder / "step_0000000700" / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"steps": 700', '"steps": 900'))
    with pytest.raises(_storage.DamagedError, match=r"checksum of manifest\.json"):
        _storage.read(manifest.parent, {}, {})


def test_a_diverged_run_keeps_the_saves_from_before(folder):
    with pytest.raises(jaxcso.Failed, match="not finite"):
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

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_storage, "write", write_to_full_disk)
        with (
            pytest.warns(RuntimeWarning, match=f"(?s)step 900.*{os.strerror(errno.EFBIG)}.*goes on"),
            pytest.raises(jaxcso.Failed, match=f"(?s)step 1,000.*{os.strerror(errno.EFBIG)}.*resume=") as caught,
        ):
            run(1000, checkpoint=folder, checkpoint_every=900)
    assert (caught.value.doubts, contents(folder)) == (("not_saved",), before)
    chex.assert_trees_all_equal(run(1000, checkpoint=folder, resume=caught.value.result), unbroken)
    assert saves(folder) == [700, 1000]


def soba(**changes):
    return jaxcso.soba(dataclasses.replace(PROBLEM, **changes), step_size=0.1)


def outer(target=1.0, size=jnp.square):
    return lambda x, y, batch: jnp.sum(size(y - target)) / 2 + x["scale"] ** 2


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
        ({"x0": X0 | {"w": jnp.array([0, 1e-3])}}, "it began at another x0"),
        ({"x0": X0 | {"label": jnp.int32(8)}}, "it began at another x0"),
        ({"estimator": soba(outer_loss=outer(target=1.001))}, "its problem or estimator has other"),
        ({"estimator": soba(outer_loss=outer(size=jnp.cosh))}, "its problem or estimator has other"),
        ({"optimizer": optax.sgd(0.02, momentum=0.5), "steps": 700}, "all its steps with another optimizer"),
        ({"steps": 600}, "steps is 600, and the save .* has made 700"),
    ],
)
def test_another_run_is_refused_and_the_folder_left_untouched(folder, changes, message):
    before = contents(folder)
    with pytest.raises(ValueError, match=message):
        run(**{"steps": 1000} | changes, checkpoint=folder)
    assert contents(folder) == before


def test_the_same_problem_written_anew_goes_on_at_a_new_rate(folder):
    def rewritten(x, y, batch):
        penalty, _unused = x["scale"] ** 2, jnp.abs(y)
        return jnp.sum((y - 1) ** 2) / 2 + penalty

    slower = {"optimizer": optax.sgd(0.001, momentum=0.5), "estimator": soba(outer_loss=rewritten)}
    chex.assert_trees_all_equal(run(1000, checkpoint=folder, **slower), run(1000, resume=run(700), **slower))


@pytest.mark.slow
def test_data_is_told_from_other_data_but_not_from_its_rounding_and_a_refusal_hands_over_the_save(tmp_path):
    rows = (np.random.default_rng(0).normal(size=(1000, 2)) * [1e4, 1e-4]).astype(np.float32)
    one_entry = rows.copy()
    one_entry[5, 1] *= 1.1

    def fit(rows, steps, **options):
        return run(steps, estimator=soba(outer_loss=jax.jit(outer(rows))), optimizer=optax.sgd(1e-9), **options)

    fit(rows, 2, checkpoint=tmp_path)
    saved = fit(np.nextafter(rows, np.inf), 3, checkpoint=tmp_path)
    for other in (rows[::-1], one_entry, rows * np.float32([1, 2])):
        with pytest.raises(ValueError, match=r"other data.*resume=") as caught:
            fit(other, 4, checkpoint=tmp_path)
        chex.assert_trees_all_equal(state_of(caught.value.result), state_of(saved))


def test_a_sharded_array_is_written_and_read_shard_by_shard(tmp_path):
    split = jax.NamedSharding(jax.make_mesh((4,), ("model",), (jax.sharding.AxisType.Auto,)), jax.P("model"))
    array = jax.device_put(np.arange(8.0), split)
    _storage.write(tmp_path / "save", {}, {"w": array})
    assert array._npy_value is None  # jax keeps the host's copy of an array that was gathered
    restored = _storage.read(tmp_path / "save", {"w": array}, {})[1]["w"]
    assert (restored.sharding, restored.tolist()) == (split, list(range(8)))


def test_a_newer_format_is_refused(folder, monkeypatch):
    monkeypatch.setattr(_storage, "FORMAT_VERSION", 1)
    with pytest.raises(ValueError, match=r"format version 2.*Upgrade jaxcso"):
        run(1000, checkpoint=folder)


def test_keys_in_a_state_come_back_as_keys(tmp_path):
    arrays = {"key": jax.random.split(KEY, 2), "flag": np.array(True)}
    _storage.write(tmp_path / "save", {}, arrays)
    restored = _storage.read(tmp_path / "save", {}, {})[1]
    assert (restored["key"] == arrays["key"]).all()
    assert restored["flag"].dtype == bool
