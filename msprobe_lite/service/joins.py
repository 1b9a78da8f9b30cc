"""Gathers the shares of each collective of a run, until it has all or can hope for no more."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from msprobe_lite.records.origin import Heading
from msprobe_lite.records.result import Result, SkipCause, Status
from msprobe_lite.service.arrivals import Arrival
from msprobe_lite.service.runs import Client

# How long a share waits for that of a rank which is connected, and of one which is not.
WAIT_SECONDS, WAIT_FOR_ABSENT_SECONDS = 60.0, 10.0


class Part(NamedTuple):
    client: Client
    arrival: Arrival
    heading: Heading


@dataclass
class _Join:
    members: tuple[int, ...]
    since: float = field(default_factory=time.monotonic)
    parts: dict[int, Part] = field(default_factory=dict)


class Joins:
    def __init__(self) -> None:
        self._waiting: dict[tuple[str, str], _Join] = {}
        # By role: the ranks that have been waited for in vain. A job may attach on some ranks alone.
        self._absent: set[tuple[str, int]] = set()
        self._refused: list[tuple[Part, str]] = []

    def offer(self, part: Part) -> list[Part]:
        """All the parts, in the group's order, if this was the last."""
        share, rank = part.heading.share, part.heading.origin.rank
        assert share is not None
        key = (part.client.hello.role, share.key)
        if rank not in share.members or len(set(share.members)) < len(share.members):
            self._refused.append((part, "its rank is not one of its members"))
            return []
        join = self._waiting.get(key)
        if join and (rank in join.parts or join.members != share.members or _is_of_an_earlier_start(join, part.client)):
            self._refused += [
                (old, "the job started again before all its members had sent it") for old in join.parts.values()
            ]
            join = None
        join = self._waiting[key] = join or _Join(share.members)
        join.parts[rank] = part
        if len(join.parts) < len(join.members):
            return []
        del self._waiting[key]
        return [join.parts[member] for member in join.members]

    def given_up(self, clients: Sequence[Client], *, at_once: bool = False) -> Iterator[tuple[Part, str, SkipCause]]:
        """Each with the reason and the cause of its SKIP."""
        while self._refused:
            yield *self._refused.pop(), SkipCause.OTHER
        if not self._waiting:
            return
        live = {(each.hello.role, each.hello.rank) for each in clients if each.send_note and not each.sent_all_at}
        done = {(each.hello.role, each.hello.rank): each.sent_all_at for each in clients}
        self._absent -= live
        for key, join in list(self._waiting.items()):
            missing = [(key[0], member) for member in join.members if member not in join.parts]
            absent, waited = set(missing) - live, time.monotonic() - join.since
            if absent and waited > WAIT_FOR_ABSENT_SECONDS:
                self._absent |= absent
            # A rank of an earlier start of the job is done too, but was so before this one began.
            began = min(part.client.joined_at for part in join.parts.values())
            gone = any(done.get(member, 0) > began for member in absent)
            if at_once or gone or absent & self._absent or waited > WAIT_SECONDS:
                del self._waiting[key]
                others = f" and {len(missing) - 1:,} more" if len(missing) > 1 else ""
                # Each rank has its own schedule, so one that has attached may simply not have sampled this call.
                cause = SkipCause.NOT_SAMPLED_BY_ALL if all(member in done for member in missing) else SkipCause.OTHER
                for part in join.parts.values():
                    yield part, f"it needs all its members, and rank {missing[0][1]}{others} did not send it", cause


def _is_of_an_earlier_start(join: _Join, newcomer: Client) -> bool:
    holders = (part.client for part in join.parts.values())
    return any(not (old.send_note or old.sent_all_at) and old.left_at < newcomer.joined_at for old in holders)


def answers_of(parts: list[Part], answer: Result) -> Iterator[Result]:
    """A worker answers for all the members at once, with one output for each."""
    for place, (_, _, heading) in enumerate(parts):
        if len(answer.outputs) != len(parts):
            yield Result.skipped(heading.op, heading.origin, answer.message, answer.skip_cause)
        elif (own := answer.outputs[place]).status is Status.SKIP:
            yield Result.skipped(heading.op, heading.origin, own.message, SkipCause(own.rule))
        else:
            accepted = answer.accepted and own.status is Status.WARNING
            origin = {"op": heading.op, "origin": heading.origin}
            yield replace(answer, **origin, status=own.status, message=own.message, outputs=(own,), accepted=accepted)
