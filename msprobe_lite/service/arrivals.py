"""What the desk needs to know of a body, read from its first bytes."""

from collections.abc import Callable
from typing import NamedTuple

from msprobe_lite.dispatch.segments import Ticket
from msprobe_lite.records.body import Bytes, FormatError, Kind, read_header, read_prefix
from msprobe_lite.records.messages import Goodbye, Hello, News, decode_message
from msprobe_lite.records.origin import Heading
from msprobe_lite.records.summary import Tally

# Holds any hello, and nearly any call's header.
HEAD_BYTES = 64 << 10


class Arrival(NamedTuple):
    sequence: int
    content: Heading | Hello | Tally | Goodbye
    ticket: Ticket


def read_hello(body: Bytes) -> Hello:
    kind = read_prefix(body).kind
    if kind is not Kind.HELLO:
        raise FormatError(f"a {kind.name} arrived out of turn")
    hello = read_header(body, Hello)
    _require_storable(hello.rank, hello.resume_from)
    return hello


def read_arrival(ticket: Ticket, head: Bytes, read_more: Callable[[Ticket, int], Bytes] = Ticket.read) -> Arrival:
    prefix = read_prefix(head)
    if prefix.header_end > len(head):
        head = read_more(ticket, prefix.header_end)
    if prefix.kind is Kind.CALL:
        heading = read_header(head, Heading)
        _require_storable(prefix.sequence, heading.origin.rank, heading.origin.step)
        return Arrival(prefix.sequence, heading, ticket)
    message = decode_message(head)
    if isinstance(message, News):
        raise FormatError(f"a {prefix.kind.name} arrived out of turn")
    _require_storable(prefix.sequence)
    return Arrival(prefix.sequence, message, ticket)


def _require_storable(*numbers: int) -> None:
    """One number that SQLite cannot hold would fail every batch that it is in."""
    if max(numbers) >= 1 << 62:
        raise FormatError(f"{max(numbers)} is too large for a sequence, a rank or a step")
