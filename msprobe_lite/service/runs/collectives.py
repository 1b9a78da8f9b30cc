"""Gathers the members' calls of each collective in a run, since it can only be checked with all of them."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from msprobe_lite.errors import SkipCause
from msprobe_lite.records.result import Result
from msprobe_lite.service.runs.run import Client, QueuedCall

# How long a collective waits for a member that is connected, and for one that is not.
WAIT_SECONDS, WAIT_FOR_ABSENT_SECONDS = 60.0, 10.0
# How long a collective that waits may hold back the verdicts on later calls.
LATE_SECONDS = 5.0

# A role, and a rank within it.
_Member = tuple[str, int]


@dataclass
class _Collective:
    # The members' ranks, in the group's order.
    ranks: tuple[int, ...]
    started_at: float
    calls: dict[int, QueuedCall] = field(default_factory=dict)


class CollectiveAssembler:
    """Holds calls until their collective is complete, or until a missing member is no longer expected."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        # By role and `CollectivePart.key`.
        self._waiting: dict[tuple[str, str], _Collective] = {}
        # The members that were waited for once and never came. A job may attach on only some of its ranks.
        self._known_absent: set[_Member] = set()
        # Calls that can never be checked, each with the reason.
        self._rejected: list[tuple[QueuedCall, str]] = []

    def add(self, call: QueuedCall) -> list[QueuedCall]:
        """Add one member's call. If it was the last, return all the calls in the group's order, and else none."""
        part, rank = call.header.collective, call.header.origin.rank
        assert part is not None
        if rank not in part.members or len(set(part.members)) < len(part.members):
            self._rejected.append((call, "its rank is not one of its members"))
            return []
        key = (call.client.hello.role, part.key)
        collective = self._waiting.get(key)
        if collective and (
            rank in collective.calls or collective.ranks != part.members or _predates_restart(collective, call.client)
        ):
            reason = "the job started again before all its members had sent it"
            self._rejected += [(old, reason) for old in collective.calls.values()]
            collective = None
        collective = self._waiting[key] = collective or _Collective(part.members, self._clock())
        collective.calls[rank] = call
        if len(collective.calls) < len(collective.ranks):
            return []
        del self._waiting[key]
        return [collective.calls[member] for member in collective.ranks]

    def pop_incomplete(self, clients: Sequence[Client], *, force: bool = False) -> Iterator[tuple[QueuedCall, Result]]:
        """Yield each call whose collective will not be completed, with its SKIP. With `force`, none will be."""
        while self._rejected:
            call, reason = self._rejected.pop()
            yield call, call.skipped(reason, SkipCause.OTHER)
        if not self._waiting:
            return
        active = {(client.hello.role, client.hello.rank) for client in clients if client.is_active}
        goodbye_at = {(client.hello.role, client.hello.rank): client.goodbye_at for client in clients}
        self._known_absent -= active
        for (role, key), collective in list(self._waiting.items()):
            missing = [(role, rank) for rank in collective.ranks if rank not in collective.calls]
            if not (self._has_waited_enough(collective, set(missing) - active, goodbye_at) or force):
                continue
            del self._waiting[role, key]
            others = f" and {len(missing) - 1:,} more" if len(missing) > 1 else ""
            reason = f"it needs all its members, and rank {missing[0][1]}{others} did not send it"
            # Each rank has its own schedule, so one that has attached may simply not have sampled this call.
            have_attached = all(member in goodbye_at for member in missing)
            for call in collective.calls.values():
                yield call, call.skipped(reason, SkipCause.NOT_SAMPLED_BY_ALL if have_attached else SkipCause.OTHER)

    def late_calls(self) -> list[QueuedCall]:
        """Return the calls of the collectives that have waited for `LATE_SECONDS`."""
        late = (each for each in self._waiting.values() if self._clock() - each.started_at > LATE_SECONDS)
        return [call for collective in late for call in collective.calls.values()]

    def _has_waited_enough(
        self, collective: _Collective, absent: set[_Member], goodbye_at: dict[_Member, float]
    ) -> bool:
        """Decide whether to give up. `absent` are the missing members that are not active; it may remember them."""
        waited = self._clock() - collective.started_at
        if waited > WAIT_FOR_ABSENT_SECONDS:
            self._known_absent |= absent
        # A goodbye from before these clients joined is that of an earlier start of the job, and does not count.
        joined_at = min(call.client.joined_at for call in collective.calls.values())
        has_member_left = any(goodbye_at.get(member, 0) > joined_at for member in absent)
        return has_member_left or bool(absent & self._known_absent) or waited > WAIT_SECONDS


def _predates_restart(collective: _Collective, newcomer: Client) -> bool:
    """Return whether one of the waiting calls is from a client that died before `newcomer` joined."""
    senders = (call.client for call in collective.calls.values())
    return any(
        not (sender.is_connected or sender.goodbye_at) and sender.disconnected_at < newcomer.joined_at
        for sender in senders
    )
