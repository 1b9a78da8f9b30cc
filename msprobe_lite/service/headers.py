"""Reads and validates what the server needs to know about a body. That takes only its first bytes, and no torch."""

from collections.abc import Callable
from typing import NamedTuple

from msprobe_lite.dispatch.spool.segment import SpoolEntry
from msprobe_lite.errors import FormatError
from msprobe_lite.records.codec.control import Goodbye, Hello, StatusUpdate, decode_message
from msprobe_lite.records.codec.envelope import BodyKind, Bytes, read_header, read_prefix
from msprobe_lite.records.codec.limits import MAX_MESSAGE_BYTES, MAX_STRING_LENGTH, truncate_strings, validate_counts
from msprobe_lite.records.metadata import RoutingHeader
from msprobe_lite.records.module_values import MAX_VALUES_BYTES, ValuesHeader
from msprobe_lite.records.tally import Tally
from msprobe_lite.records.trace import TraceHeader

# This many first bytes hold any hello, and the header of nearly any call.
HEAD_BYTES = 64 << 10
MAX_RANK = (1 << 20) - 1
# One number that SQLite cannot store would fail every transaction that it is in.
_MAX_NUMBER = (1 << 62) - 1
_VALUES_HEADERS: dict[BodyKind, type[ValuesHeader]] = {BodyKind.VALUES: ValuesHeader, BodyKind.TRACE: TraceHeader}


class SpooledMessage(NamedTuple):
    """A body that is in the spool. `content` is a whole control message, or the header of a call or of values."""

    sequence: int
    content: RoutingHeader | ValuesHeader | Hello | Tally | Goodbye
    entry: SpoolEntry


def read_hello(body: Bytes) -> Hello:
    """Decode the first body of a connection or a segment. Raise `FormatError` unless it is a valid hello."""
    kind = read_prefix(body).kind
    if kind is not BodyKind.HELLO:
        raise FormatError(f"a {kind.name} arrived where a hello was expected")
    hello = read_header(body, Hello)
    _validate_numbers(hello.resume_from, rank=hello.rank)
    if truncate_strings(hello) != hello:  # truncating them could give two runs the same name
        raise FormatError(f"a name in the hello is too long; the limit is {MAX_STRING_LENGTH} characters")
    return hello


def read_spooled_message(
    entry: SpoolEntry, head: Bytes, read_more: Callable[[SpoolEntry, int], Bytes] = SpoolEntry.read
) -> SpooledMessage:
    """Decode the header of any later body.

    Args:
        entry: Where the body is.
        head: Its first `HEAD_BYTES` or more, or all of it.
        read_more: Returns that many first bytes of the body. It is called only if the header is longer than `head`.

    Raises:
        FormatError: The body is malformed, exceeds a limit, or is of a kind that no client may send.
    """
    prefix = read_prefix(head)
    limit = MAX_VALUES_BYTES if prefix.kind in _VALUES_HEADERS else MAX_MESSAGE_BYTES
    if prefix.kind is not BodyKind.CALL and entry.size > limit:
        raise FormatError(f"a {prefix.kind.name} has {entry.size} bytes; the limit is {limit}")
    if prefix.header_end > len(head):
        head = read_more(entry, prefix.header_end)
    if prefix.kind is BodyKind.CALL:
        call = read_header(head, RoutingHeader)
        _validate_numbers(prefix.sequence, call.origin.step, rank=call.origin.rank)
        may_have_long_strings = prefix.header_bytes > MAX_STRING_LENGTH
        return SpooledMessage(prefix.sequence, truncate_strings(call) if may_have_long_strings else call, entry)
    if prefix.kind in _VALUES_HEADERS:
        values = read_header(head, _VALUES_HEADERS[prefix.kind])
        _validate_numbers(prefix.sequence, values.step, rank=values.rank)
        return SpooledMessage(prefix.sequence, values, entry)
    message = decode_message(head)
    if isinstance(message, StatusUpdate):
        raise FormatError(f"a client may not send a {prefix.kind.name}")
    _validate_numbers(prefix.sequence)
    if isinstance(message, Tally | Goodbye):
        validate_counts(message)
    return SpooledMessage(prefix.sequence, message, entry)


def _validate_numbers(*numbers: int, rank: int = 0) -> None:
    if max(numbers) > _MAX_NUMBER:
        raise FormatError(f"{max(numbers)} is too large for a sequence, a rank or a step")
    if not 0 <= rank <= MAX_RANK:
        raise FormatError(f"{rank} is not a rank from 0 to {MAX_RANK}")
