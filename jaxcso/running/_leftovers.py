"""Remembers how far an iterator has been read, for the next run that is given the same one.

A generator cannot be wound back. Without this, that run would take it for a new one, and skip items.
"""

import collections
import dataclasses
import weakref
from collections.abc import Iterator
from typing import Any

from jaxcso._core.partition import Tree

_MOST_KEPT_ALIVE = 4


@dataclasses.dataclass(frozen=True)
class Leftovers:
    used: int  # the items that steps were made with, or that were passed over
    ahead: list[Tree]  # those read since
    example: Tree  # any item, for its shapes if the iterator has no more


_weakly_held: dict[int, tuple[weakref.ref, Leftovers]] = {}
# Built-in iterators, such as `map`, take no weak references, so only the latest few are known.
_kept_alive: collections.OrderedDict[int, tuple[Any, Leftovers]] = collections.OrderedDict()


def is_one_pass(data: Any) -> bool:
    """Whether `iter(data)` goes on from where the last reader stopped. Some loaders rewind, then return themselves."""
    code = getattr(type(data).__iter__, "__code__", None) if isinstance(data, Iterator) else None
    return isinstance(data, Iterator) and not (code and code.co_names)


def remember(iterator: Any, leftovers: Leftovers) -> None:
    identity = id(iterator)
    try:
        _weakly_held[identity] = weakref.ref(iterator, lambda _: _weakly_held.pop(identity, None)), leftovers
    except TypeError:
        _kept_alive[identity] = iterator, leftovers
        if len(_kept_alive) > _MOST_KEPT_ALIVE:
            _kept_alive.popitem(last=False)


def take_back(iterator: Any) -> Leftovers | None:
    entry = _weakly_held.pop(id(iterator), None) or _kept_alive.pop(id(iterator), None)
    return entry and entry[1]
