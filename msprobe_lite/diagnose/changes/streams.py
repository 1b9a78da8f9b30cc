"""Follows which streams have waited for which, and finds two uses of one tensor that nothing puts in order."""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

# The host counts as one more stream.
HOST = "host"
# For each stream, how many of its calls are known to have finished.
Clock = dict[Hashable, int]


class Use(NamedTuple):
    """One call's read or write of a range of bytes in a storage."""

    stream: Hashable
    span: range
    writes: bool
    description: str
    # The call's number on its stream.
    number: int = 0


class StreamOrder:
    """Keeps a vector clock for each stream.

    Example:
        order.use(storage, Use("copy", range(64), True, "copy_"))
        earlier = order.use(storage, Use("main", range(64), False, "index_select"))  # the copy
    """

    def __init__(self) -> None:
        self._clocks: defaultdict[Hashable, Clock] = defaultdict(dict)
        # By storage: the last read and the last write of each stream.
        self._uses: defaultdict[int, dict[tuple[Hashable, bool], Use]] = defaultdict(dict)

    def now(self, stream: Hashable) -> Clock:
        """Return what an event that is recorded on the stream now stands for."""
        self.wait(stream, self._clocks[HOST])
        return dict(self._clocks[stream])

    def wait(self, stream: Hashable, clock: Clock) -> None:
        """Note that the stream has waited for an event."""
        own = self._clocks[stream]
        own.update({other: max(number, own.get(other, 0)) for other, number in clock.items()})

    def wait_for_all(self) -> None:
        """Note that the host has waited for the whole device."""
        for clock in [*self._clocks.values()]:
            self.wait(HOST, clock)

    def forget(self, storage: int) -> None:
        """Note that a new storage has this id."""
        self._uses.pop(storage, None)

    def use(self, storage: int, use: Use) -> Use | None:
        """Note a use, and return an earlier one that it may overtake, if either of the two writes."""
        known, uses = self.now(use.stream), self._uses[storage]
        unordered = [
            other
            for other in uses.values()
            if (use.writes or other.writes)
            and other.number > known.get(other.stream, 0)
            and max(use.span.start, other.span.start) < min(use.span.stop, other.span.stop)
        ]
        self._clocks[use.stream][use.stream] = number = known.get(use.stream, 0) + 1
        uses[use.stream, use.writes] = use._replace(number=number)
        return unordered[0] if unordered else None
