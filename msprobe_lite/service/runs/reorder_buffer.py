"""Releases each of a client's messages exactly once, in the order of their sequence numbers."""

import heapq
from collections.abc import Iterator
from typing import Generic, TypeVar

from msprobe_lite.report.store.rows import CommittedRange

Item = TypeVar("Item")

# Only this many ranges of skipped numbers are remembered. A message in an older one counts as a duplicate.
MAX_MISSED_RANGES = 1024


class ReorderBuffer(Generic[Item]):
    """Puts items that become ready in any order back into sequence, and recognises duplicates.

    Args:
        released: What was released before, by this server or by one that wrote the same store.

    Example:
        buffer = ReorderBuffer(CommittedRange())
        assert buffer.reserve(1) and buffer.reserve(2)
        buffer.fill(2, "second")
        assert list(buffer.pop_ready()) == []
        buffer.fill(1, "first")
        assert list(buffer.pop_ready()) == [(1, "first"), (2, "second")]
    """

    def __init__(self, released: CommittedRange) -> None:
        # Every number below `_next` has been released, except those in the half-open ranges of `_missed`.
        self._next, self._missed = released.sequence + 1, released.missed
        # The reserved numbers, each with its item or with None until it is filled.
        self._slots: dict[int, Item | None] = {}
        # A heap of the reserved numbers from `_next` on, and a list of the filled ones below it.
        self._upcoming: list[int] = []
        self._late: list[int] = []
        # Numbers below this that have not been reserved are not waited for.
        self._skip_below = 0
        # The reserved numbers from `_next` on that are not waited for.
        self._passed_over: set[int] = set()

    @property
    def released(self) -> CommittedRange:
        """The numbers that have been released so far."""
        return CommittedRange(self._next - 1, self._missed)

    def reserve(self, sequence: int) -> bool:
        """Note that a message has arrived, and return True. Return False if it is a duplicate."""
        if sequence in self._slots:
            return False
        if sequence < self._next and not any(start <= sequence < stop for start, stop in self._missed):
            return False
        self._slots[sequence] = None
        if sequence >= self._next:
            heapq.heappush(self._upcoming, sequence)
        return True

    def fill(self, sequence: int, item: Item) -> None:
        """Provide the item for a reserved number."""
        self._slots[sequence] = item
        if sequence < self._next:
            self._late.append(sequence)
        self._passed_over.discard(sequence)

    def pass_over(self, sequence: int) -> None:
        """Stop waiting for a number that is reserved and not filled. Its item may then be released out of order."""
        if sequence >= self._next:
            self._passed_over.add(sequence)

    def skip_missing(self, below: int | None = None) -> None:
        """Stop waiting for the messages below a number that have not arrived; by default, for all that are missing.

        Reserved numbers are still waited for. A skipped message that arrives after all is released out of order.
        """
        self._skip_below = max(self._skip_below, max(self._slots, default=0) if below is None else below)

    def pop_ready(self) -> Iterator[tuple[int, Item]]:
        """Yield each number and item that no earlier number holds back any more."""
        while self._late:
            sequence = self._late.pop(0)
            self._remove_from_missed(sequence)
            item = self._slots.pop(sequence)
            assert item is not None
            yield sequence, item
        while True:
            if self._next < self._skip_below and self._next not in self._slots:
                self._skip_to(min([self._skip_below, *self._upcoming[:1]]))
            if self._next in self._passed_over:
                self._passed_over.remove(heapq.heappop(self._upcoming))
                self._skip_to(self._next + 1)
                continue
            if (item := self._slots.get(self._next)) is None:
                return
            del self._slots[heapq.heappop(self._upcoming)]
            self._next += 1
            yield self._next - 1, item

    def _skip_to(self, stop: int) -> None:
        self._missed, self._next = (*self._missed[1 - MAX_MISSED_RANGES :], (self._next, stop)), stop

    def _remove_from_missed(self, sequence: int) -> None:
        halves = (((start, min(stop, sequence)), (max(start, sequence + 1), stop)) for start, stop in self._missed)
        self._missed = tuple(half for pair in halves for half in pair if half[0] < half[1])[-MAX_MISSED_RANGES:]
