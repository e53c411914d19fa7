"""A folder of saves: who may write to it, which save to resume from, which to refuse and which to keep."""

import contextlib
import dataclasses
import errno
import os
import pathlib
import re
import shutil
import time
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxcso
from jaxcso._backend import processes, sharding
from jaxcso._core import hardware, trees
from jaxcso._core.optimizers import take_step
from jaxcso._core.partition import Tree
from jaxcso._core.protocol import plain_settings
from jaxcso._tracing.fingerprints import agree, fingerprint, sketch
from jaxcso._tracing.traced import Traced
from jaxcso.running import _signals
from jaxcso.running._data import Bookmark
from jaxcso.running._history import History, Spacing, row_layout
from jaxcso.running._job import Job
from jaxcso.running._state import RunState, with_result

try:
    import filelock

    from jaxcso.running import _storage
except ImportError as error:
    raise ImportError("checkpoint needs Orbax and filelock. Run: pip install orbax-checkpoint filelock") from error

_KEPT = 2
_DEFAULT_SAVE_SECONDS = 60
_SAVE = re.compile(r"step_(\d{10})")
_UNFINISHED = re.compile(r"unfinished_\d{10}.*")
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # as on some cluster file systems, where runs must go on
_DIFFERENT = {
    "start": "it began at another x0",
    "problem": "its problem or estimator has other data, numbers or operations",
    "optimizer": "it has made all its steps with another optimizer, rate or weights",
}


class Checkpoints:
    def __init__(self, folder: pathlib.Path, every: int | None, job: Job) -> None:
        self.folder, self.every, self._job = folder, every, job
        self._unwritable: str | None = None
        self._passed_over: list[pathlib.Path] = []
        self._saved_steps, self._saved_at = 0, time.monotonic()
        self._saved_fingerprints: dict[str, Any] = {}
        loop = job.compiler.loop
        self._settings = plain_settings(loop.estimator.settings)
        self._identity = {
            "the method": loop.estimator.name,
            "the key": np.asarray(jax.random.key_data(job.key)).tolist(),
            "output": loop.output,
            "the use of weights": loop.weights is not None,
        }
        self._fingerprints = _fingerprints(job)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Makes the folder and locks it. The system drops the lock when this process dies, and no child inherits it."""
        with contextlib.ExitStack() as stack:
            busy, reason = False, None
            try:
                if processes.is_first():
                    self.folder.mkdir(parents=True, exist_ok=True)
                    lock = filelock.FileLock(self.folder / "jaxcso.lock", blocking=False, fallback_to_soft=False)
                    stack.enter_context(lock)
            except filelock.Timeout:
                busy = True
            except OSError as error:
                reason = None if error.errno in _NO_LOCKS else str(error)
            busy, unwritable = processes.votes(busy, reason is not None)[0]
            if busy:
                raise ValueError(
                    f"checkpoint is {self.folder}, which another run is using. Wait for that run to end, or pass "
                    "another folder."
                )
            self._unwritable = (reason or "process 0 has the error") if unwritable else None
            yield

    def resume(self) -> None:
        """Puts the job at the newest save that every process can restore, unless it is further on already."""
        job = self._job
        self._restore(job.state, job.history)
        self._refuse_another_job()
        if self._unwritable and self._saved_steps < job.steps:  # a finished run can still be read
            raise ValueError(
                f"checkpoint is {self.folder}, which cannot be a folder to write to ({self._unwritable}). "
                "Pass another path; to go on from its saves, copy them there."
            )

    def _restore(self, state: RunState, history: History) -> None:
        job, steps = self._job, self._job.steps
        models, columns = trees.named_leaves(state), _named_columns(history)
        if (found := self._newest_sound(models | columns)) is None:
            return
        path, manifest, arrays = found
        saved_columns = {name: arrays.pop(name) for name in list(arrays) if name.startswith("history")}
        shared = [name for name in manifest["settings"] if name in self._settings]  # a release may add a setting
        for there, here in [
            (manifest["identity"], self._identity),
            ({name: manifest["settings"][name] for name in shared}, {name: self._settings[name] for name in shared}),
            ({name: trees.layout(array)[""] for name, array in arrays.items()}, trees.layout(state)),
            tuple({name: row_layout(rows)[""] for name, rows in each.items()} for each in (saved_columns, columns)),
        ]:
            if difference := trees.differences(there, here):
                way_on = f"With those and steps={manifest['steps']}, run returns it, for a new run to start from."
                raise _another_run(path, difference, way_on)
        if manifest["steps"] > steps:
            raise ValueError(
                f"steps is {steps}, and the save {path} has made {manifest['steps']}. "
                "Pass that many or more, or another checkpoint folder."
            )
        self._saved_steps, self._saved_fingerprints = manifest["steps"], manifest["fingerprints"]
        if manifest["steps"] < history.steps:
            return
        placed = (each if sharding.sharding_of(each) else job.compiler.place(each) for each in map(arrays.get, models))
        rows = jax.tree.unflatten(jax.tree.structure(history.rows), map(saved_columns.get, columns))
        job.state = jax.tree.unflatten(jax.tree.structure(state), placed).at_rates_of(state)
        job.history = History(manifest["steps"], rows, manifest["spacing"] and Spacing(**manifest["spacing"]))
        job.bookmark = manifest["data"] and Bookmark(**manifest["data"])

    def _refuse_another_job(self) -> None:
        """An unfinished run may go on at a new rate. Programs are compared only if they were traced alike."""
        saved, own, finished = self._saved_fingerprints, self._fingerprints, self._saved_steps == self._job.steps
        programs = ["problem", *["optimizer"] * finished] if saved.get("traced_with") == own["traced_with"] else []
        for name in ["start", *programs]:
            if name in saved and not agree(saved[name], own[name]):
                way_on = "If the change is meant, pass this exception's result as resume=, with another folder."
                refusal = _another_run(self._path(self._saved_steps), _DIFFERENT[name], way_on)
                raise with_result(refusal, self._job.result())

    def is_due(self) -> bool:
        if self.every is None:
            return time.monotonic() - self._saved_at > _DEFAULT_SAVE_SECONDS
        return self._job.history.steps % self.every == 0

    def save(self) -> str | None:
        """Saves the steps that are new, if any are. Returns what went wrong, in every process."""
        history, bookmark = self._job.history, self._job.bookmark
        if history.steps == self._saved_steps:
            return None
        failure, arrays = None, processes.gathered(trees.named_leaves(self._job.state) | _named_columns(history))
        manifest = {
            "steps": history.steps,
            "spacing": history.spacing and dataclasses.asdict(history.spacing),
            "identity": self._identity,
            "settings": self._settings,
            "fingerprints": self._fingerprints,
            "data": bookmark and dataclasses.asdict(bookmark),
        }
        if processes.is_first():
            try:
                with _signals.held():
                    self._write(manifest, arrays)
            except Exception as error:  # TensorStore reports even a full disk as a ValueError
                failure = str(error)
                self._remove_unfinished()
        self._saved_at = time.monotonic()
        if not processes.votes(failure is not None)[0, 0]:  # no process may end before the save is whole
            self._saved_steps = history.steps
            return None
        return f"The save at step {history.steps:,} in {self.folder} failed: {failure or 'see process 0'}."

    def _write(self, manifest: dict[str, Any], arrays: dict[str, Any]) -> None:
        """Old saves go only once the new one has been read back. Orbax's own manager does not wait for that."""
        unfinished = self.folder / f"unfinished_{manifest['steps']:010d}"
        self._remove_unfinished()
        _storage.write(unfinished, manifest, arrays)
        while self._passed_over:  # set aside, not deleted: a read can also fail for a passing reason
            path = self._passed_over.pop()
            path.rename(path.with_name(f"damaged_{path.name}_{os.urandom(4).hex()}"))
        unfinished.rename(self._path(manifest["steps"]))
        for path in saves_in(self.folder)[:-_KEPT]:
            shutil.rmtree(path, ignore_errors=True)

    def _newest_sound(self, models: dict[str, Any]) -> tuple[pathlib.Path, dict[str, Any], dict[str, Any]] | None:
        """Process 0 proposes its saves from the newest down, until all processes have restored one."""
        saves = saves_in(self.folder)
        while step := int(processes.votes(int(saves.pop().name[5:]) if saves else 0)[0, 0]):
            path, restored, reason = self._path(step), None, "another process cannot read it"
            try:
                restored = _storage.read(path, models, self._settings)
            except _storage.DamagedError as error:
                reason = str(error)
            if processes.votes(restored is not None).all():
                assert restored is not None
                return path, *restored
            warnings.warn(f"The save {path} is damaged, and is passed over: {reason}", RuntimeWarning, stacklevel=6)
            self._passed_over.append(path)
        return None

    def _remove_unfinished(self) -> None:
        for path in self.folder.glob("unfinished_*"):
            if _UNFINISHED.fullmatch(path.name):
                shutil.rmtree(path, ignore_errors=True)

    def _path(self, steps: int) -> pathlib.Path:
        return self.folder / f"step_{steps:010d}"


def saves_in(folder: pathlib.Path) -> list[pathlib.Path]:
    return sorted(path for path in folder.glob("step_*") if _SAVE.fullmatch(path.name))


def _named_columns(history: History) -> dict[str, Any]:
    return {"history" + name: column for name, column in trees.named_leaves(history.rows).items()}


def _another_run(path: pathlib.Path, difference: str, way_on: str) -> ValueError:
    return ValueError(
        f"The save {path} comes from another run: {difference}. It was left as it is. "
        f"Pass another checkpoint folder, or the arguments that made it. {way_on}"
    )


def _fingerprints(job: Job) -> dict[str, Any]:
    """What tells this job from another that has the same shapes. Nothing is compiled or run for it."""
    loop, key, start, state = job.compiler.loop, job.key, job.start, job.state

    def estimate(arguments: tuple[Any, ...]) -> Tree:
        key, (x, skeleton, first), estimator_state = arguments
        gradient, estimator_state, info = loop.estimator_of(first).estimate(key, skeleton.fill(x), estimator_state)
        return skeleton.select(gradient), estimator_state, info.value

    def update(arguments: tuple[Tree, Any, jax.Array]) -> Tree:
        x, optimizer_state, t = arguments
        extras = {"value": jnp.ones(()), "grad": x, "value_fn": lambda x: trees.dot(x, x)}
        return take_step(loop.optimizer, x, optimizer_state, x, **extras), loop.weights and loop.weights(t)

    optimizer = fingerprint(Traced(update, (start[0], state.optimizer_state, np.int32(0))))
    return {
        "start": sketch(start[:2]),
        "problem": fingerprint(Traced(estimate, (key, start, state.estimator_state))),
        "optimizer": optimizer + sketch(state.injected),
        "traced_with": [
            *(jaxcso.__version__, jax.__version__, optax.__version__, hardware.platform()),
            *(str(jax.sharding.get_abstract_mesh().shape_tuple), sorted(sharding.axes_of(state))),
        ],
    }
