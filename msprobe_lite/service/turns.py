"""Whose call is judged next, and whose intake must wait. Each run gets an equal share of the work."""

import heapq
import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from msprobe_lite.dispatch.pool import QUEUE_SLOTS, Job

# Judging any call costs about as much as this many more of its bytes.
CALL_COST = 64 << 10
# What the pool is given for each worker: enough that none runs dry, and so little that a newcomer soon has its turn.
_AHEAD_CALLS, _AHEAD_COST, _AHEAD_AT_LEAST = 2 * QUEUE_SLOTS, 32 << 20, 2


@dataclass(slots=True)
class _Account:
    # The cost of its calls that have no verdict yet.
    load: int = 0
    # When its next call's turn comes, on a clock that counts cost.
    next_turn: int = 0


class Turns:
    """Start-time fair queueing. The calls of one run keep their order."""

    def __init__(self) -> None:
        self._accounts: dict[Hashable, _Account] = {}
        self._waiting: list[tuple[int, int, Job]] = []
        self._numbers = itertools.count()
        self._now = self._cost_in_pool = self.in_pool = 0

    def add(self, run: Hashable, job: Job) -> None:
        account = self._accounts.get(run) or self._accounts.setdefault(run, _Account())
        turn, cost = max(self._now, account.next_turn), job.ticket.size + CALL_COST
        account.load, account.next_turn = account.load + cost, turn + cost
        heapq.heappush(self._waiting, (turn, next(self._numbers), job))

    def due(self, workers: int) -> Iterator[Job]:
        while self._waiting and self._has_room(max(workers, 1)):
            self._now, _, job = heapq.heappop(self._waiting)
            self.in_pool += 1
            self._cost_in_pool += job.ticket.size + CALL_COST
            yield job

    def settle(self, run: Hashable, size: int) -> None:
        """A call of that size has its verdict."""
        self.in_pool -= 1
        self._cost_in_pool -= size + CALL_COST
        self._accounts[run].load -= size + CALL_COST
        if not self._accounts[run].load:
            del self._accounts[run]

    def crowding(self) -> frozenset[Hashable]:
        """The runs that hold more than half of an equal share. There is one at least, while any call waits."""
        total = sum(account.load for account in self._accounts.values())
        return frozenset(
            run for run, account in self._accounts.items() if 2 * account.load * len(self._accounts) > total
        )

    def _has_room(self, workers: int) -> bool:
        if self.in_pool < _AHEAD_AT_LEAST * workers:
            return True
        return self.in_pool < _AHEAD_CALLS * workers and self._cost_in_pool < _AHEAD_COST * workers
