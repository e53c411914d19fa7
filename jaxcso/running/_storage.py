"""One save on disk: named arrays and a JSON manifest, with checksums. docs/long-runs.md has the format."""

import contextlib
import json
import os
import pathlib
import re
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as orbax

from jaxcso._backend import sharding
from jaxcso._core.partition import is_key

FORMAT_VERSION = 2
_ORBAX_NOTE = "commit_success.txt"  # holds only the path it was written to

_RENAMED_SINCE_1 = {"params": "last_params", "output": "running_output", "samples": "drawn"}
_NEW_SINCE_1 = re.compile(
    r"causes|search\.(first_value|unit|stuck|obstacles|info\.(doubts|error))|history\['(gradient_norm|error)'"
)
_FILLED_WITH = {"search.first_value": np.nan, "search.unit": 1}
# Format 1 left these settings out at these values. A wrapping estimator puts a prefix before them.
_UNSTATED_IN_1 = {
    **dict.fromkeys(["stratified", "first_order", "control_variate", "inner_carry_state"], False),
    **dict.fromkeys(["tolerance", "inner_restart_every"]),
    "product_batches": 1,
}


class DamagedError(Exception):
    """A save that cannot be read back as it was written."""


def write(path: pathlib.Path, manifest: dict[str, Any], arrays: dict[str, Any]) -> None:
    """Writes a save, and reads it back. A sharded array goes shard by shard, and only its files are read."""
    stored, entries = {}, {}
    for number, (name, array) in enumerate(arrays.items()):
        generator = str(jax.random.key_impl(array)) if is_key(array) else None
        array = jax.random.key_data(array) if generator else array
        item = f"array_{number}" if array.size else None  # Orbax rejects an empty array
        entries[name] = {"item": item, "shape": array.shape, "dtype": array.dtype.name, "generator": generator}
        if item:
            stored[item] = array if sharding.sharding_of(array) else np.asarray(array)
    path.mkdir()
    with _checkpointer() as checkpointer, _plain_alias(path) as alias:
        checkpointer.save(alias / "arrays", stored)
    files = [file for file in (path / "arrays").rglob("*") if file.is_file() and file.name != _ORBAX_NOTE]
    checksums = {file.relative_to(path).as_posix(): _file_checksum(file) for file in files}
    content = {"version": FORMAT_VERSION, **manifest, "arrays": entries, "files": checksums}
    with (path / "manifest.json").open("w", encoding="utf-8") as file:
        json.dump({"content": content, "crc32": _json_checksum(content)}, file, indent=1)
        file.flush()
        os.fsync(file.fileno())
    _restore(path, {item: None for item, array in stored.items() if isinstance(array, np.ndarray)}, stored)


def read(path: pathlib.Path, models: Mapping[str, Any], settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict]:
    """The manifest and the arrays, in today's format. An array is sharded as its model is, if their shapes agree."""
    manifest = _verified_manifest(path)
    if manifest["version"] > FORMAT_VERSION:
        raise ValueError(
            f"The save {path} has format version {manifest['version']}, and this jaxcso reads up to {FORMAT_VERSION}. "
            "It was left as it is. Upgrade jaxcso."
        )
    entries = manifest["arrays"] if manifest["version"] > 1 else _renamed(manifest["arrays"])

    def split_of(name: str, entry: dict[str, Any]) -> Any:
        fits = name in models and list(models[name].shape) == entry["shape"]
        return sharding.sharding_of(models[name]) if fits else None

    splits = {entry["item"]: split_of(name, entry) for name, entry in entries.items() if entry["item"]}
    stored = _restore(path, splits, [entry["item"] for entry in manifest["arrays"].values() if entry["item"]])
    arrays = {name: _array(entry, stored) for name, entry in entries.items()}
    return (manifest, arrays) if manifest["version"] > 1 else _migrated(manifest, arrays, models, settings)


def _renamed(entries: dict[str, Any]) -> dict[str, Any]:
    """Format 1 also held the output, as `chosen`, which follows from the state, and counts of missed tolerances."""

    def rename(name: str) -> str:
        return re.sub(r"^run\.(\w+)", lambda field: _RENAMED_SINCE_1.get(field[1], field[1]), name)

    return {rename(name): entry for name, entry in entries.items() if not name.startswith(("chosen", "run.capped"))}


def _migrated(
    manifest: dict[str, Any], arrays: dict[str, Any], models: Mapping[str, Any], settings: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """A save of format 1, with what that format lacked: counts start at zero, and measurements are NaN."""
    for name, model in models.items():
        if name.startswith("injected"):
            path = name.removeprefix("injected")
            given = manifest.get("injected", {}).get(path.removeprefix("."), arrays.get("optimizer_state" + path))
            arrays |= {} if given is None else {name: np.asarray(given, model.dtype)}
        elif name not in arrays and _NEW_SINCE_1.match(name):
            is_column = name.startswith("history")
            shape = (len(arrays["history['step']"]), *model.shape[1:]) if is_column else model.shape
            arrays[name] = np.full(shape, np.nan if is_column else _FILLED_WITH.get(name, 0), model.dtype)
    unstated = {name: value for name in settings for end, value in _UNSTATED_IN_1.items() if name.endswith(end)}
    # The default smoothing was 0.01, and is now None. A run that has no smoothing of its own takes up the new default.
    saved = {
        name: None if name.endswith("smoothing") and (value, settings.get(name)) == (0.01, None) else value
        for name, value in manifest["settings"].items()
    }
    if data := manifest.get("data"):
        first = data.get("first_item")
        data = {"step": data["step"], "state": data["state"], "checksums": [] if first is None else [first]}
    return manifest | {"settings": unstated | saved, "data": data, "fingerprints": {}}, arrays


def _restore(path: pathlib.Path, splits: dict[str, Any], items: Any) -> dict[str, Any]:
    """Of all the items, those in `splits`: each with its sharding, or as a NumPy array."""

    def how(item: str) -> Any:
        split = splits.get(item)
        return orbax.ArrayRestoreArgs(sharding=split) if split else orbax.RestoreArgs(restore_type=np.ndarray)

    wanted = {item: 0 if item in splits else orbax.PLACEHOLDER for item in items}
    try:
        with _checkpointer() as checkpointer, _plain_alias(path) as alias:
            return checkpointer.restore(alias / "arrays", item=wanted, restore_args={item: how(item) for item in items})
    except Exception as error:  # Orbax and TensorStore raise many kinds
        raise DamagedError(f"{type(error).__name__}: {error}") from error


def _checkpointer() -> Any:
    """One that acts for this process alone. In Orbax's joint save, one full disk leaves the others waiting."""
    process = jax.process_index()
    alone = orbax.options.MultiprocessingOptions(
        primary_host=process, active_processes={process}, barrier_sync_key_prefix=f"jaxcso_{process}"
    )
    return orbax.Checkpointer(
        orbax.PyTreeCheckpointHandler(multiprocessing_options=alone), multiprocessing_options=alone
    )


@contextlib.contextmanager
def _plain_alias(path: pathlib.Path) -> Iterator[pathlib.Path]:
    """Another name for a folder, if Orbax would take its own for a pattern, or its backslash for a separator."""
    if not set(path.as_posix()) & set("[]*?\\"):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        link = pathlib.Path(folder, "save")
        link.symlink_to(path, target_is_directory=True)
        yield link


def _verified_manifest(path: pathlib.Path) -> dict[str, Any]:
    try:
        document = json.loads((path / "manifest.json").read_bytes())
        content = document["content"]
        wrong = ["manifest.json"] if _json_checksum(content) != document["crc32"] else []
        wrong = wrong or [name for name, crc in content.get("files", {}).items() if _file_checksum(path / name) != crc]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"{type(error).__name__}: {error}") from error
    if wrong:
        raise DamagedError(f"the checksum of {wrong[0]} is wrong")
    return content


def _array(entry: dict[str, Any], stored: dict[str, Any]) -> Any:
    array = stored[entry["item"]] if entry["item"] else np.zeros(entry["shape"])
    if not isinstance(array, jax.Array):
        array = np.asarray(array, jnp.dtype(entry["dtype"])).reshape(entry["shape"])
    return jax.random.wrap_key_data(jnp.asarray(array), impl=entry["generator"]) if entry["generator"] else array


def _json_checksum(content: Any) -> int:
    return zlib.crc32(json.dumps(content).encode())


def _file_checksum(path: pathlib.Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            checksum = zlib.crc32(block, checksum)
    return checksum
