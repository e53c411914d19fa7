"""One save on disk: named arrays and a JSON manifest, with checksums. docs/long-runs.md has the format."""

import contextlib
import json
import os
import pathlib
import tempfile
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcso._core.partition import is_key

FORMAT_VERSION = 1
_ORBAX_NOTE = "commit_success.txt"  # holds only the path it was written to


class DamagedError(Exception):
    """A save that cannot be read back as it was written."""


def require_orbax() -> Any:
    try:
        import orbax.checkpoint
    except ImportError as error:
        raise ImportError("checkpoint needs Orbax. Run: pip install orbax-checkpoint") from error
    return orbax.checkpoint


def write(path: pathlib.Path, manifest: dict[str, Any], arrays: dict[str, Any]) -> None:
    stored: dict[str, np.ndarray] = {}
    entries = {}
    for number, (name, array) in enumerate(arrays.items()):
        generator = str(jax.random.key_impl(array)) if is_key(array) else None
        array = np.asarray(jax.random.key_data(array) if generator else array)
        item = f"array_{number}" if array.size else None  # Orbax rejects an empty array
        entries[name] = {"item": item, "shape": array.shape, "dtype": array.dtype.name, "generator": generator}
        stored |= {item: array} if item else {}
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


def read(path: pathlib.Path) -> tuple[dict[str, Any], dict[str, Any]]:
    manifest = _verified_manifest(path)
    if manifest["version"] > FORMAT_VERSION:
        raise ValueError(
            f"The save {path} has format version {manifest['version']}, and this jaxcso reads up to {FORMAT_VERSION}. "
            "It was left as it is. Upgrade jaxcso."
        )
    try:
        with _checkpointer() as checkpointer, _plain_alias(path) as alias:
            stored = checkpointer.restore(alias / "arrays")
        return manifest, {name: _array(entry, stored) for name, entry in manifest["arrays"].items()}
    except Exception as error:  # Orbax and TensorStore raise many kinds
        raise DamagedError(f"{type(error).__name__}: {error}") from error


def _checkpointer() -> Any:
    """One that acts for this process alone. Each holds all the arrays, and a failure must not leave others waiting."""
    orbax, process = require_orbax(), jax.process_index()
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
    values = stored[entry["item"]] if entry["item"] else []
    array = np.asarray(values, jnp.dtype(entry["dtype"])).reshape(entry["shape"])
    return jax.random.wrap_key_data(jnp.asarray(array), impl=entry["generator"]) if entry["generator"] else array


def _json_checksum(content: Any) -> int:
    return zlib.crc32(json.dumps(content).encode())


def _file_checksum(path: pathlib.Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            checksum = zlib.crc32(block, checksum)
    return checksum
