"""What the desk needs to know of a body, read from its first bytes."""

from collections.abc import Callable
from typing import NamedTuple

from msprobe_lite.dispatch.segments import Ticket
from msprobe_lite.records.body import Bytes, FormatError, Kind, read_header, read_prefix
from msprobe_lite.records.bounds import MAX_MESSAGE_BYTES, MAX_TEXT, clipped, require_counts
from msprobe_lite.records.messages import Goodbye, Hello, News, decode_message
from msprobe_lite.records.origin import Heading
from msprobe_lite.records.summary import Tally
from msprobe_lite.records.values import MAX_VALUES_BYTES, Place

# Holds any hello, and nearly any call's header.
HEAD_BYTES = 64 << 10
MAX_RANK = (1 << 20) - 1


class Arrival(NamedTuple):
    sequence: int
    content: Heading | Hello | Tally | Goodbye | Place
    ticket: Ticket


def read_hello(body: Bytes) -> Hello:
    kind = read_prefix(body).kind
    if kind is not Kind.HELLO:
        raise FormatError(f"a {kind.name} arrived out of turn")
    hello = read_header(body, Hello)
    _require_storable(hello.rank, hello.resume_from)
    if clipped(hello) != hello:  # cut short, the names of two runs might become one
        raise FormatError(f"a name in the hello is too long; the limit is {MAX_TEXT} characters")
    return hello


def read_arrival(ticket: Ticket, head: Bytes, read_more: Callable[[Ticket, int], Bytes] = Ticket.read) -> Arrival:
    prefix = read_prefix(head)
    limit = MAX_VALUES_BYTES if prefix.kind is Kind.VALUES else MAX_MESSAGE_BYTES
    if prefix.kind is not Kind.CALL and ticket.size > limit:
        raise FormatError(f"a {prefix.kind.name} has {ticket.size} bytes; the limit is {limit}")
    if prefix.header_end > len(head):
        head = read_more(ticket, prefix.header_end)
    if prefix.kind is Kind.CALL:
        heading = read_header(head, Heading)
        _require_storable(heading.origin.rank, prefix.sequence, heading.origin.step)
        return Arrival(prefix.sequence, clipped(heading) if prefix.header_bytes > MAX_TEXT else heading, ticket)
    if prefix.kind is Kind.VALUES:
        place = read_header(head, Place)
        _require_storable(place.rank, prefix.sequence, place.step)
        return Arrival(prefix.sequence, place, ticket)
    message = decode_message(head)
    if isinstance(message, News):
        raise FormatError(f"a {prefix.kind.name} arrived out of turn")
    _require_storable(0, prefix.sequence)
    if isinstance(message, Tally | Goodbye):
        require_counts(message)
    return Arrival(prefix.sequence, message, ticket)


def _require_storable(rank: int, *numbers: int) -> None:
    """One number that SQLite cannot hold would fail every batch that it is in."""
    if max(numbers) >= 1 << 62:
        raise FormatError(f"{max(numbers)} is too large for a sequence, a rank or a step")
    if not 0 <= rank <= MAX_RANK:
        raise FormatError(f"{rank} is not a rank from 0 to {MAX_RANK}")
