"""Lets each of a client's bodies through once, in the order of their numbers."""

import heapq
from collections.abc import Iterator
from typing import Generic, TypeVar

from msprobe_lite.report.store import Progress

Item = TypeVar("Item")

# A body that falls into an older gap than these passes for a repeat.
MAX_GAPS = 1024


class Ordering(Generic[Item]):
    def __init__(self, progress: Progress) -> None:
        self._next, self._missed = progress.sequence + 1, progress.missed
        # None holds the place of a call that is being judged.
        self._arrived: dict[int, Item | None] = {}
        # A heap of those among them that are still to have their turn.
        self._ahead: list[int] = []
        self._late: list[int] = []
        # Bodies below this number that have not arrived are not waited for.
        self._horizon = 0

    @property
    def progress(self) -> Progress:
        return Progress(self._next - 1, self._missed)

    def expect(self, sequence: int) -> bool:
        """Holds its place, unless it is a repeat."""
        if sequence in self._arrived:
            return False
        if sequence < self._next and not any(start <= sequence < stop for start, stop in self._missed):
            return False
        self._arrived[sequence] = None
        if sequence >= self._next:
            heapq.heappush(self._ahead, sequence)
        return True

    def fill(self, sequence: int, item: Item) -> None:
        self._arrived[sequence] = item
        if sequence < self._next:
            self._late.append(sequence)

    def stop_waiting(self, below: int | None = None) -> None:
        """Gaps no longer hold back what is behind them. A body that comes after all is let through out of turn."""
        self._horizon = max(self._horizon, max(self._arrived, default=0) if below is None else below)

    def due(self) -> Iterator[tuple[int, Item]]:
        while self._late:
            sequence = self._late.pop(0)
            halves = (((start, min(stop, sequence)), (max(start, sequence + 1), stop)) for start, stop in self._missed)
            self._missed = tuple(gap for pair in halves for gap in pair if gap[0] < gap[1])[-MAX_GAPS:]
            item = self._arrived.pop(sequence)
            assert item is not None
            yield sequence, item
        while True:
            if self._next < self._horizon and self._next not in self._arrived:
                stop = min([self._horizon, *self._ahead[:1]])
                self._missed, self._next = (*self._missed[1 - MAX_GAPS :], (self._next, stop)), stop
            if (item := self._arrived.get(self._next)) is None:
                return
            del self._arrived[heapq.heappop(self._ahead)]
            self._next += 1
            yield self._next - 1, item
