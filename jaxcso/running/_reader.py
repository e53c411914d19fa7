"""Reads `data` ahead of the steps, so that step t gets item t however the run is stopped and resumed."""

import collections
import dataclasses
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import jax
import numpy as np

from jaxcso._core import checks
from jaxcso._core.partition import Tree
from jaxcso.running import _leftovers
from jaxcso.running._bookmark import Bookmark, checksum, keeps_state
from jaxcso.running._items import Stack, Stacker

_END = object()
_NO_ITEM = "data gave no item. Pass an iterable that has not been used up, with an item for each step."
_LATEST_ITEMS = 8
_STACKS = 2  # at a time: the one being computed with, and the next


@dataclasses.dataclass(frozen=True)
class Fetched:
    """The items of steps start to stop - 1."""

    start: int
    stop: int
    stack: Stack


class Reader:
    """Leaving its `with` block hands back the items that were read and not used."""

    def __init__(self, data: Iterable[Tree]) -> None:
        self.failure: BaseException | None = None  # kept until the items before it have been used
        self.ended = False
        self.latest: collections.deque[Stack] = collections.deque(maxlen=_LATEST_ITEMS)
        self._iterator = _iterator_of(data)
        self._one_pass = _leftovers.is_one_pass(data)
        self._has_state = keeps_state(self._iterator)
        left = (self._one_pass and _leftovers.take_back(data)) or _leftovers.Leftovers(0, [], _END)
        self._ahead = collections.deque(left.ahead)
        self._next_step = left.used  # the one that gets the first item ahead
        self._recent: collections.deque[Fetched] = collections.deque(maxlen=_STACKS)
        self._bookmarks: list[Bookmark] = []
        self._example = left.example
        self._first_item: int | None = None

    def __enter__(self) -> Self:
        try:
            self._mark()
            self._look_ahead()
            if self._ahead:
                self._example = self._ahead[0]
            elif self._example is _END:
                raise ValueError(_NO_ITEM)
            self._stacker = Stacker(self._example)
            self.first = self._stacker.alone(self._example)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._one_pass or self._example is _END:
            return
        used, ahead = self._next_step, list(self._ahead)
        if ahead and (bookmark := self.bookmark(used)) and bookmark.step == used:
            bookmark.restore(self._iterator)  # so that its owner, too, finds it where the run stopped
            ahead = []
        _leftovers.remember(self._iterator, _leftovers.Leftovers(used, ahead, self._example))

    def empty_stack(self, longest: float) -> Stack:
        """Fixes the size of the stacks, and gives one for its shapes."""
        self.capacity = int(min(longest, self._stacker.capacity()))
        return self._stacker.empty(self.capacity)

    def seek(self, step: int, bookmark: Bookmark | None, interrupted: Callable[[], Any]) -> None:
        """Moves to the item of this step."""
        self._first_item = checksum(self.first) if step == 0 else None if bookmark is None else bookmark.first_item
        if step == 0:  # a new run starts wherever the iterator stands
            self._bookmarks = [dataclasses.replace(old, step=0) for old in self._bookmarks]
            self._next_step = 0
            if self.ended and not self._ahead:
                raise ValueError(_NO_ITEM)
        elif bookmark is not None and bookmark.state is not None and self._has_state:
            bookmark.restore(self._iterator)
            self._ahead.clear()
            self._next_step, self._bookmarks, self.ended = bookmark.step, [bookmark], False
        elif self._next_step == 0 and self._first_item not in (None, checksum(self.first)):
            warnings.warn(
                f"data begins with another item than it did when this run began, and its first {step:,} items will be "
                "passed over. It stands for the run from step 0: seed its shuffle, and do not wrap a half-used "
                "iterator anew. If new data is meant, ignore this.",
                RuntimeWarning,
                stacklevel=4,
            )
        if step < self._next_step:
            raise ValueError(
                f"data is an iterator that has already given {self._next_step:,} items to a run, and this one goes on "
                f"from step {step:,}. Pass a new iterator, which starts at step 0."
            )
        while self._next_step < step:
            if interrupted():
                raise KeyboardInterrupt
            if (self._ahead.popleft() if self._ahead else next(self._iterator, _END)) is _END:
                raise ValueError(
                    f"data ended after {self._next_step:,} items, and the run has already made {step:,} steps. "
                    "It stands for the run from step 0: pass all of it, and the items used will be passed over."
                )
            self._next_step += 1

    def fetch(self, stop: int, steps: int) -> Fetched:
        """The items up to `stop`, or fewer if the data ends or fails. `ended` then says whether any follows."""
        start, stack, count = self._next_step, self._stacker.empty(self.capacity), 0
        write, iterator, ahead = self._stacker.write, self._iterator, self._ahead
        try:
            while count < stop - start:
                item = ahead.popleft() if ahead else _END if self.ended else next(iterator, _END)
                if item is _END:
                    self.ended = True
                    break
                try:
                    write(stack, count, item)
                except BaseException:
                    ahead.appendleft(item)
                    raise
                count += 1
        except BaseException as error:
            self.failure, self.ended = error, True
        self._next_step += count
        self._recent.append(fetched := Fetched(start, start + count, stack))
        if not self.ended:
            try:
                self._mark()
                if stop < steps:  # the last step has a row of the history, so it must be known before it is made
                    self._look_ahead()
                    if ahead:
                        self._stacker.checked(ahead[0])
            except BaseException as error:
                self.failure, self.ended = error, True
        return fetched

    def note_use(self, start: int, stop: int) -> None:
        """Keeps the last few items of a stack whose steps have been made, for the run's review."""
        stack = next(fetched.stack for fetched in self._recent if fetched.start == start)
        self.latest.extend(map(stack.only, range(stop - start)[-_LATEST_ITEMS:]))

    def used_until(self, step: int) -> None:
        """Takes back the items fetched for this step and later ones."""
        while self._recent:
            fetched = self._recent.pop()
            unused = range(max(step, fetched.start), fetched.stop)
            self._ahead.extendleft(fetched.stack.item(each - fetched.start) for each in reversed(unused))
            self._next_step -= len(unused)

    def bookmark(self, step: int) -> Bookmark | None:
        """The latest that is not past this step."""
        return next((bookmark for bookmark in reversed(self._bookmarks) if bookmark.step <= step), None)

    def bookmark_to_resume(self, step: int) -> Bookmark:
        return dataclasses.replace(self.bookmark(step) or Bookmark(0, None), first_item=self._first_item)

    def _mark(self) -> None:
        if not self._has_state or self._ahead:
            return
        try:
            self._bookmarks = [*self._bookmarks[-_STACKS:], Bookmark.of(self._iterator, self._next_step)]
        except (TypeError, NotImplementedError) as error:
            self._has_state = False
            warnings.warn(
                f"The state of data cannot be kept ({error}), so a resumed run will read past the items used. Make "
                "get_state return numbers, strings, bytes and arrays, in dicts, lists and tuples.",
                RuntimeWarning,
                stacklevel=4,
            )

    def _look_ahead(self) -> None:
        if self._ahead:
            return
        if (item := next(self._iterator, _END)) is _END:
            self.ended = True
        else:  # a loader may write its next item into the same arrays
            self._ahead.append(jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, item))


def _iterator_of(data: Any) -> Any:
    iterable = isinstance(data, Iterable) or hasattr(data, "__getitem__")
    if not iterable or isinstance(data, Mapping | str | bytes):
        raise TypeError(
            f"data is {checks.describe(data)}. Pass an iterable with an item for each step, such as a list of batches, "
            "a loader, or the generator that a function returns."
        )
    return iter(data)
