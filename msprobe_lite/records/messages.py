"""The bodies that are not calls."""

import msgspec
from msgspec.structs import replace

from msprobe_lite.records.body import Bytes, FormatError, Kind, pack, read_header, read_prefix
from msprobe_lite.records.escaping import to_msgpack, unescaped_path
from msprobe_lite.records.summary import Summary, Tally


class Hello(msgspec.Struct, frozen=True):
    """Opens every connection. `client` stays the same when a process reconnects."""

    client: str
    # Clients with the same `job` that are connected together share a run. A `run` name outlasts them.
    job: str
    run: str | None = None
    rank: int = 0
    host: str = ""
    # The lowest sequence number that has not been answered.
    resume_from: int = 1
    # A launcher sends no calls; it holds the run open and is told the whole run's summary.
    launcher: bool = False
    role: str = ""
    # An operator's command: it has the live processes of `run`, or of every run, check a step, and hangs up.
    asks: bool = False


class Goodbye(msgspec.Struct, frozen=True):
    tally: Tally


class News(msgspec.Struct, frozen=True):
    """From the server: the client's summary so far."""

    summary: Summary
    final: bool = False
    # The signatures of wrong calls, each with the label of a wrong output. The client reruns each once.
    suspects: dict[int, str] = {}
    # How often an operator has asked this client for a checked step. To the operator: how many clients were asked.
    asked: int = 0


Message = Hello | Tally | Goodbye | News

_TYPES: dict[Kind, type[Message]] = {Kind.HELLO: Hello, Kind.TALLY: Tally, Kind.GOODBYE: Goodbye, Kind.NEWS: News}
_KINDS = {message_type: kind for kind, message_type in _TYPES.items()}


def encode_message(message: Message, sequence: int = 0) -> bytes:
    return pack(_KINDS[type(message)], sequence, to_msgpack(message))


def decode_message(body: Bytes) -> Message:
    kind = read_prefix(body).kind
    if kind not in _TYPES:
        raise FormatError("a call arrived where a message was due")
    message: Message = read_header(body, _TYPES[kind])
    if isinstance(message, News):  # its files must stay paths that can be opened
        files = tuple(map(unescaped_path, message.summary.files))
        return replace(message, summary=replace(message.summary, files=files))
    return message
