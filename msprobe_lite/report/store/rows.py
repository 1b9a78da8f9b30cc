"""Defines the rows of the store's tables, and converts a call's row to and from its SQL columns."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec

from msprobe_lite.errors import SkipCause
from msprobe_lite.records.codec.envelope import Bytes
from msprobe_lite.records.metadata import DeviceInfo, Origin, RerunResult
from msprobe_lite.records.result import OutputResult, Result, Status
from msprobe_lite.records.tally import Tally

_STATUSES = {status.label: status for status in Status}


class CallRow(NamedTuple):
    """The verdict on one call."""

    client: str
    sequence: int
    # As in the CSVs: `Aten.mm.12`.
    name: str
    result: Result


class ValuesRow(NamedTuple):
    """The sampled values of one step of one process, or a chunk of its trace, on their way into the store."""

    client: str
    sequence: int
    role: str
    rank: int
    step: int
    # Returns None if the body is lost. It is read only when it is written, since a commit may have a thousand.
    read_body: Callable[[], Bytes | None]
    is_trace: bool = False


class ValuesEntry(NamedTuple):
    """Identifies the stored values of one step of one process, or a chunk of its trace."""

    id: int
    client: str
    role: str
    rank: int
    step: int
    sequence: int
    is_trace: bool
    # Which of the run's stores has them.
    store_index: int = 0


class ClientRow(NamedTuple):
    """The latest known state of one client."""

    # None for a row that only adds to the run's tally: a launcher's, or a problem that the server found.
    rank: int | None
    host: str
    tally: Tally
    finished: bool

    def is_complete(self, stored_calls: int) -> bool:
        """Return whether the client has said goodbye, or has stayed idle since its last tally, or was serving."""
        return self.finished or self.tally.serves or (self.tally.at_rest and stored_calls <= self.tally.sent)


class JobRow(NamedTuple):
    """The job that an unnamed run belongs to, with the times of the run's start and of its last write."""

    id: str
    began: float
    written: float = 0.0


class CommittedRange(NamedTuple):
    """The bodies of one client that are stored: all up to `sequence`, except the half-open ranges in `missed`."""

    sequence: int = 0
    missed: tuple[tuple[int, int], ...] = ()


class _Details(msgspec.Struct):
    """The `details` column: the fields of a `Result` that have no column of their own."""

    outputs: tuple[OutputResult, ...]
    accepted: bool
    rerun: RerunResult | None
    skip_cause: SkipCause = SkipCause.OTHER
    misuse: str = ""
    signature: int = 0
    role: str = ""
    within: str = ""
    arguments: dict[str, str] = {}
    device: DeviceInfo | None = None


def to_columns(row: CallRow) -> tuple[object, ...]:
    """Return the columns of the `calls` table, without `id`."""
    result, origin = row.result, row.result.origin
    details = _Details(
        *(result.outputs, result.accepted, result.rerun, result.skip_cause, result.misuse, result.signature),
        *(origin.role, origin.within, result.arguments, result.device),
    )
    return (
        *(row.client, row.sequence, row.name, result.op),
        *(origin.rank, origin.step, origin.phase, origin.module, origin.source),
        *(result.status.label, result.message, msgspec.msgpack.encode(details)),
    )


def from_columns(columns: Sequence[Any]) -> CallRow:
    """Return the row that `to_columns` was given."""
    client, sequence, name, op, rank, step, phase, module, source, status, message, encoded_details = columns
    details = msgspec.msgpack.decode(encoded_details, type=_Details)
    result = Result(
        op,
        Origin(rank, step, phase, module, source, details.role, details.within),
        _STATUSES[status],
        message,
        outputs=details.outputs,
        accepted=details.accepted,
        rerun=details.rerun,
        skip_cause=details.skip_cause,
        misuse=details.misuse,
        signature=details.signature,
        arguments=details.arguments,
        device=details.device,
    )
    return CallRow(client, sequence, name, result)


class _OutputOutline(msgspec.Struct, gc=False):
    status: Status
    rule: str
    dtype: str = ""
    bound_used: float | None = None
    outside: int = 0


class DetailsOutline(msgspec.Struct, gc=False):
    """The fields of `details` by which passing calls are counted and sorted. They decode several times faster."""

    outputs: tuple[_OutputOutline, ...]
    accepted: bool
    rerun: RerunResult | None
    skip_cause: SkipCause = SkipCause.OTHER
    misuse: str = ""
    signature: int = 0
    role: str = ""


decode_outline = msgspec.msgpack.Decoder(DetailsOutline).decode
