"""Defines and encodes the control messages that a client and a server exchange around the calls.

A client sends a `Hello`, then calls and an occasional `Tally`, and last a `Goodbye`. The server sends `StatusUpdate`s.
It answers a `Tally` with one as soon as each call before that tally has its verdict, or is slow.
"""

import msgspec
from msgspec.structs import replace

from msprobe_lite.errors import FormatError
from msprobe_lite.records.codec.envelope import BodyKind, Bytes, pack_envelope, read_header, read_prefix
from msprobe_lite.records.codec.escaping import to_msgpack, unescape_path
from msprobe_lite.records.summary import Summary
from msprobe_lite.records.tally import Tally


class Hello(msgspec.Struct, frozen=True):
    """The first message of every connection, which identifies the client and its run."""

    # Stays the same when a process reconnects.
    client: str
    # Clients with the same `job` share a run while they are connected together. A named `run` outlasts its clients.
    job: str
    run: str | None = None
    rank: int = 0
    host: str = ""
    # The lowest sequence number that has not been acknowledged.
    resume_from: int = 1
    # A launcher sends no calls. It keeps the run open, and gets the summary of the whole run.
    launcher: bool = False
    role: str = ""
    # From `msprobe-lite ask`: the live processes of `run`, or of every run, are to check a step. It then disconnects.
    requests_step: bool = msgspec.field(default=False, name="asks")


class Goodbye(msgspec.Struct, frozen=True):
    """A client's last message, with its final counts."""

    tally: Tally


class StatusUpdate(msgspec.Struct, frozen=True):
    """The server's message to a client, with that client's summary so far."""

    summary: Summary
    final: bool = False
    # The signatures of wrong calls, each with the label of a wrong output. The client reruns each once.
    suspects: dict[int, str] = {}
    # How many checked steps were requested of this client. To `msprobe-lite ask`: how many clients got the request.
    step_requests: int = msgspec.field(default=0, name="asked")
    # The client's calls that have no verdict yet: the slow ones, and all others. A launcher gets those of its run.
    slow_calls: int = 0
    queued_calls: int = 0


ControlMessage = Hello | Tally | Goodbye | StatusUpdate

_TYPES: dict[BodyKind, type[ControlMessage]] = {
    BodyKind.HELLO: Hello,
    BodyKind.TALLY: Tally,
    BodyKind.GOODBYE: Goodbye,
    BodyKind.STATUS_UPDATE: StatusUpdate,
}
_KINDS = {message_type: kind for kind, message_type in _TYPES.items()}


def encode_message(message: ControlMessage, sequence: int = 0) -> bytes:
    """Return the body of a control message."""
    return pack_envelope(_KINDS[type(message)], sequence, to_msgpack(message))


def decode_message(body: Bytes) -> ControlMessage:
    """Decode a control message, with its strings escaped. Raise `FormatError` for any other body."""
    kind = read_prefix(body).kind
    if kind not in _TYPES:
        raise FormatError("expected a control message, but got a call")
    message: ControlMessage = read_header(body, _TYPES[kind])
    if isinstance(message, StatusUpdate):  # its files must stay paths that can be opened
        files = tuple(map(unescape_path, message.summary.files))
        return replace(message, summary=replace(message.summary, files=files))
    return message
