"""A folder of saves: which to resume from, which to refuse and which to keep."""

import dataclasses
import os
import pathlib
import re
import shutil
import warnings
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxcso._core.protocol import plain_settings
from jaxcso.running import _layout, _storage
from jaxcso.running._compiling import Compiler
from jaxcso.running._history import Spacing
from jaxcso.running._result import Position

_KEPT = 2
_SAVE = re.compile(r"step_(\d{10})")
_UNFINISHED = re.compile(r"unfinished_\d{10}.*")


class Checkpoints:
    def __init__(self, folder: str | os.PathLike[str], compiler: Compiler, key: jax.Array) -> None:
        _storage.require_orbax()
        self._folder = pathlib.Path(folder).expanduser().absolute()
        self._compiler = compiler
        self._damaged: list[pathlib.Path] = []
        loop = compiler.loop
        self._settings = plain_settings(loop.estimator.settings)
        self._identity = {
            "the method": loop.estimator.name,
            "the key": np.asarray(jax.random.key_data(key)).tolist(),
            "output": loop.output,
            "the use of weights": loop.weights is not None,
        }
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ValueError(
                f"checkpoint is {folder}, which cannot be a folder ({error}). Pass another path."
            ) from None

    def latest(self, position: Position, empty_history: dict[str, Any], steps: int) -> Position:
        """The newest sound save, or `position` if that is further on."""
        template = _Contents(position.carry, position.chosen, empty_history)
        for path in reversed(self._saves()):
            try:
                manifest, arrays = _storage.read(path)
            except _storage.DamagedError as error:
                warnings.warn(f"The save {path} is damaged, and is passed over: {error}", RuntimeWarning, stacklevel=4)
                self._damaged.append(path)
                continue
            self._refuse_another_run(path, manifest, template)
            if manifest["steps"] > steps:
                raise ValueError(
                    f"steps is {steps}, and the save {path} has made {manifest['steps']}. "
                    "Pass that many or more, or another checkpoint folder."
                )
            if manifest["steps"] < position.steps:
                break
            saved = jax.tree.unflatten(jax.tree.structure(template), map(arrays.get, _layout.named_leaves(template)))
            carry, chosen = self._compiler.place((saved.run, saved.chosen))
            spacing = manifest["spacing"] and Spacing(**manifest["spacing"])
            return Position(manifest["steps"], carry, chosen, saved.history, spacing)
        return position

    def save(self, position: Position) -> None:
        """Old saves go only once the new one is whole. A failure is a warning, since the run itself is sound."""
        contents = _Contents(position.carry, position.chosen, position.history)
        manifest = {
            "steps": position.steps,
            "spacing": position.spacing and dataclasses.asdict(position.spacing),
            "identity": self._identity,
            "settings": self._settings,
            "layout": _without_rows(contents),
        }
        unfinished = self._folder / f"unfinished_{position.steps:010d}"
        try:
            self._on_first_process(self._remove_unfinished)
            _storage.write(unfinished, manifest, _layout.named_leaves(contents))
            self._on_first_process(lambda: self._publish(unfinished, position.steps))
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            self._on_first_process(self._remove_unfinished)
            warnings.warn(
                f"The save at step {position.steps} failed, and the run goes on; earlier saves in {self._folder} are "
                f"intact. Free some space, or check the folder. The error was: {error}",
                RuntimeWarning,
                stacklevel=4,
            )

    def _refuse_another_run(self, path: pathlib.Path, manifest: dict[str, Any], contents: "_Contents") -> None:
        # A setting that only one side knows, as after an upgrade, is no difference.
        shared = [name for name in manifest["settings"] if name in self._settings]
        comparisons = [
            (manifest["identity"], self._identity),
            ({name: manifest["settings"][name] for name in shared}, {name: self._settings[name] for name in shared}),
            (manifest["layout"], _without_rows(contents)),
        ]
        for found, wanted in comparisons:
            if difference := _layout.differences(found, wanted):
                raise ValueError(
                    f"The save {path} comes from another run: {difference}. It was left as it is. "
                    "Pass the arguments that made it, or another checkpoint folder."
                )

    def _publish(self, unfinished: pathlib.Path, steps: int) -> None:
        while self._damaged:  # set aside, not deleted: a read can also fail for a passing reason
            path = self._damaged.pop()
            path.rename(path.with_name(f"damaged_{path.name}_{os.urandom(4).hex()}"))
        unfinished.rename(self._folder / f"step_{steps:010d}")
        for path in self._saves()[:-_KEPT]:
            shutil.rmtree(path, ignore_errors=True)

    def _remove_unfinished(self) -> None:
        for path in self._folder.glob("unfinished_*"):
            if _UNFINISHED.fullmatch(path.name):
                shutil.rmtree(path, ignore_errors=True)

    def _saves(self) -> list[pathlib.Path]:
        return sorted(path for path in self._folder.iterdir() if _SAVE.fullmatch(path.name))

    @staticmethod
    def _on_first_process(action: Any) -> None:
        if jax.process_index() == 0:
            action()
        if jax.process_count() > 1:
            multihost_utils.sync_global_devices("jaxcso checkpoint")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Contents:
    run: Any
    chosen: Any
    history: dict[str, Any]


def _without_rows(contents: _Contents) -> dict[str, str]:
    """The layout, whatever the length of the history."""
    one_row = jax.tree.map(lambda column: jax.ShapeDtypeStruct(column.shape[1:], column.dtype), contents.history)
    return _layout.layout(dataclasses.replace(contents, history=one_row))
