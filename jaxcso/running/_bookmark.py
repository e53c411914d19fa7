"""The state of an iterator that has `get_state` and `set_state`, in a form that a save can hold without pickling."""

import base64
import dataclasses
import zlib
from typing import Any

import jax
import numpy as np

from jaxcso._core.partition import is_array, is_key


@dataclasses.dataclass(frozen=True)
class Bookmark:
    step: int  # the items given before the state was taken
    state: Any  # values that JSON can hold, and so a copy that the iterator cannot change; or None
    first_item: int | None = None  # a checksum, to tell whether a resumed run is given the same data

    @classmethod
    def of(cls, iterator: Any, step: int) -> "Bookmark":
        return cls(step, _encoded(iterator.get_state()))

    def restore(self, iterator: Any) -> None:
        iterator.set_state(_decoded(self.state))


def checksum(item: Any) -> int:
    total = 0
    for leaf in jax.tree.leaves(item):
        total = zlib.crc32(
            np.asarray(jax.random.key_data(leaf) if is_array(leaf) and is_key(leaf) else leaf).tobytes(), total
        )
    return total


def keeps_state(iterator: Any) -> bool:
    return callable(getattr(iterator, "get_state", None)) and callable(getattr(iterator, "set_state", None))


def _encoded(value: Any) -> Any:
    if type(value) in (type(None), bool, int, float, str):
        return value
    if type(value) is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if type(value) in (list, tuple):
        return {type(value).__name__: [_encoded(entry) for entry in value]}
    if type(value) is dict:
        return {"dict": [[_encoded(key), _encoded(entry)] for key, entry in value.items()]}
    if is_array(value) and (array := np.asarray(value)).dtype.kind in "biuf":
        kind = "scalar" if isinstance(value, np.generic) else "array"
        return {kind: [_encoded(array.tobytes()), array.dtype.str, list(array.shape)]}
    raise TypeError(f"it holds a {type(value).__name__}")


def _decoded(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "bytes":
        return base64.b64decode(content)
    if kind == "dict":
        return {_decoded(key): _decoded(entry) for key, entry in content}
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(map(_decoded, content))
    array = np.frombuffer(_decoded(content[0]), content[1]).reshape(content[2]).copy()
    return array[()] if kind == "scalar" else array
