"""Reads `data` ahead of the steps, so that step t gets item t however the run is stopped and resumed."""

import base64
import collections
import contextlib
import dataclasses
import time
import warnings
import weakref
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxcso._backend import processes
from jaxcso._core import checks
from jaxcso._core.partition import Tree, is_array
from jaxcso.running._items import Stack, Stacker
from jaxcso.running._signals import Request

_END = object()
_CHECKED_ITEMS = 8  # the first ones, by which a resumed run knows its data
_READ_SECONDS = 0.3  # for one stack, so that a slow loader holds up no save
_MARKS = 3  # before the stack in use, after it, and after the next

_readers: weakref.WeakValueDictionary[int, "Reader"] = weakref.WeakValueDictionary()  # by the id of their iterator


@dataclasses.dataclass(frozen=True)
class Bookmark:
    """Where a run's data stands, in values that JSON can hold."""

    step: int  # the items given before the state was taken
    state: Any  # of an iterator with `get_state` and `set_state`, or None
    checksums: list[int]


class Reader:
    """An iterator, with the items that were read from it and not used. The run's result keeps it."""

    def __init__(self, data: Iterable[Tree]) -> None:
        if not (isinstance(data, Iterable) or hasattr(data, "__getitem__")) or isinstance(data, Mapping | str | bytes):
            raise TypeError(
                f"data is {checks.describe(data)}. Pass an iterable with an item for each step, such as a list of "
                "batches, a loader, or the generator that a function returns."
            )
        self._failure: BaseException | None = None  # kept until the items before it have been used
        self._data = data
        self._iterator: Any = iter(data)
        self._has_state = all(callable(getattr(self._iterator, name, None)) for name in ("get_state", "set_state"))
        self._next_step, self._ended = 0, False  # the step that gets the first item ahead
        self._ahead: collections.deque[Tree] = collections.deque()
        self._stacked: tuple[Stack, int] | None = None  # the last items before that step, if no chunk has them yet
        self._checksums: list[int] = []
        self._marks: list[tuple[int, Any]] = []
        self._mark()
        if (first := next(self._iterator, _END)) is _END:
            raise ValueError(
                "data gave no item. Pass an iterable that has not been used up, with an item for each step."
            )
        self._stacker = Stacker(first)
        self.first = self._stacker.alone(first)
        self._ahead.append(self.first.item(0))  # a loader may write its next item into the same arrays

    @classmethod
    @contextlib.contextmanager
    def of(cls, data: Iterable[Tree], *, resuming: bool) -> Iterator["Reader"]:
        """An iterator cannot be wound back, so a resumed run goes on with the reader that it had."""
        reader = (_readers.get(id(data)) if resuming else None) or cls(data)
        if reader.is_one_pass:
            _readers[id(data)] = reader
        try:
            yield reader
        finally:
            reader._close()

    @property
    def is_one_pass(self) -> bool:
        return isinstance(self._data, Iterator)

    def empty_stack(self, longest: float) -> Stack:
        """Fixes the size of the stacks, and gives one for its shapes."""
        self._capacity = int(min(longest, self._stacker.capacity()))
        return self._stacker.empty(self._capacity)

    def bookmark(self, step: int) -> Bookmark:
        """The latest that is not past this step."""
        marked, state = next((mark for mark in reversed(self._marks) if mark[0] <= step), (0, None))
        return Bookmark(marked, state, self._checksums[:step])

    def seek(self, step: int, bookmark: Bookmark | None, request: Request, *, is_finished: bool) -> None:
        """Moves to the item of this step."""
        self._recognise(step, bookmark, request)
        if not is_finished:
            self._pass_over(step, step, request)

    def _recognise(self, step: int, bookmark: Bookmark | None, request: Request) -> None:
        """Refuses data other than that of a run which has made these steps, and restores the iterator if it can."""
        bookmark = bookmark or Bookmark(0, None, [])
        restorable = self._has_state and bookmark.state is not None
        stands_there = restorable and bookmark.step > 0 and self._marks == [(0, bookmark.state)]
        if not stands_there:
            self._pass_over(len(bookmark.checksums), step, request)
            if any(own != theirs for own, theirs in zip(self._checksums, bookmark.checksums, strict=False)):
                raise ValueError(
                    "data begins with other items than it did when this run began, and it stands for the run from "
                    "step 0. Pass it anew and whole, with its shuffle seeded as before. For new data, start a new run "
                    "from last_params."
                )
        if restorable:
            self._iterator.set_state(_decoded(bookmark.state))
            self._ahead.clear()
            self._next_step, self._ended, self._marks = bookmark.step, False, [(bookmark.step, bookmark.state)]
            self._checksums = list(bookmark.checksums)
        elif step < self._next_step:
            self._rewind(step)

    def _pass_over(self, stop: int, made: int, request: Request) -> None:
        """Reads past the items before `stop`, for a run that has made so many steps."""
        while self._next_step < stop:
            if request.number:
                raise KeyboardInterrupt
            with request.waiting_for_data():
                item = self._ahead.popleft() if self._ahead else next(self._iterator, _END)
            if item is _END:
                raise ValueError(
                    f"data ended after {self._next_step:,} items, and the run has already made {made:,} steps. "
                    "It stands for the run from step 0: pass all of it, and the items used will be passed over."
                )
            if self._next_step == len(self._checksums) < _CHECKED_ITEMS:
                self._checksums.append(_checksum(self._stacker.alone(item)))
            self._next_step += 1

    def read_ahead(self, count: int, request: Request) -> None:
        """Stacks the next chunk's items. They are fewer if the data is slow, ends or fails, or a signal comes."""
        self.note_use(0)
        stack, read, clock = self._stacker.empty(self._capacity), 0, time.monotonic
        deadline = clock() + _READ_SECONDS
        write, iterator, ahead, count = self._stacker.write, self._iterator, self._ahead, min(count, self._capacity)
        try:
            with request.waiting_for_data():
                while read < count and not (request.number or self._failure) and (not read or clock() < deadline):
                    if (item := ahead.popleft() if ahead else _END if self._ended else next(iterator, _END)) is _END:
                        self._ended = True
                        break
                    try:
                        write(stack, read, item)
                    except BaseException:
                        ahead.appendleft(item)
                        raise
                    read += 1
        except BaseException as error:
            error.add_note(f"data failed at step {self._next_step + read:,}.")
            self._failure, self._ended = error, True
        new = range(len(self._checksums) - self._next_step, min(read, _CHECKED_ITEMS - self._next_step))
        self._checksums += [_checksum(stack.only(index)) for index in new if new.start >= 0]
        self._stacked, self._next_step = (stack, read), self._next_step + read
        if not self._ended:
            self._mark()

    def upcoming(self, count: int, request: Request) -> tuple[Stack, int]:
        """The items of the next chunk, and how many of them every process has."""
        if self._stacked is None:
            self.read_ahead(count, request)
        assert self._stacked is not None
        stack, read = self._stacked
        return stack, processes.least(read)

    def has_ended(self) -> bool:
        """In any process. If it ended with an exception, this raises it."""
        (ended,) = processes.most(self._ended)
        if self._failure is not None:
            raise self._failure
        return bool(ended)

    def note_use(self, count: int) -> None:
        """Steps have been made with so many of the stacked items. The others go back."""
        (stack, read), self._stacked = self._stacked or (self.first, 0), None
        self._ahead.extendleft(map(stack.item, reversed(range(count, read))))
        self._next_step -= read - count

    def _close(self) -> None:
        self.note_use(0)
        self._failure, self._ended = None, False
        if self._ahead and (bookmark := self.bookmark(self._next_step)).step == self._next_step and bookmark.state:
            # So that its owner, too, finds it where the run stopped.
            self._iterator.set_state(_decoded(bookmark.state))
            self._ahead.clear()

    def _rewind(self, step: int) -> None:
        """Some loaders start again when `iter` is called, and then return themselves. Their next item shows it."""
        self._iterator = iter(self._data)
        items = [self._stacker.alone(item) for item in [next(self._iterator, _END)] if item is not _END]
        self._ahead.extend(item.item(0) for item in items)
        if list(map(_checksum, items)) != self._checksums[:1]:
            raise ValueError(
                f"data is an iterator that has already given {self._next_step:,} items to a run, and this one goes on "
                f"from step {step:,}. Pass a new iterator, which starts at step 0."
            )
        known = Bookmark(0, None, self._checksums[:step])
        self._ahead, self._next_step, self._checksums = collections.deque([self._ahead[-1]]), 0, []
        self._recognise(step, known, Request())

    def _mark(self) -> None:
        if not self._has_state or self._ahead:
            return
        try:
            state = _encoded(self._iterator.get_state())
            self._marks = [*self._marks, (self._next_step, state)][-_MARKS:]
        except (TypeError, NotImplementedError) as error:
            self._has_state = False
            warnings.warn(
                f"The state of data cannot be kept ({error}), so a resumed run will read past the items used. Make "
                "get_state return numbers, strings, bytes and arrays, in dicts, lists and tuples.",
                RuntimeWarning,
                stacklevel=2,
            )


def _checksum(item: Stack) -> int:
    return zlib.crc32(b"".join(column.tobytes() for column in item.columns))


def _encoded(value: Any) -> Any:
    """An iterator's state in a form that a save can hold without pickling. It is a copy, too."""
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
