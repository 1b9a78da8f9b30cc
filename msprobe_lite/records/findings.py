"""Defines the entries of a `Summary` that describe calls which did not simply pass."""

import msgspec

from msprobe_lite.errors import SkipCause
from msprobe_lite.records.result import Result, Status

# The statuses that reports show. `accepted` is an error that the config file lists as a known issue.
WORST_FIRST = ("error", "accepted", "Warning", "SKIP", "pass")


def status_label(result: Result) -> str:
    """Return the status that reports show for a call, one of `WORST_FIRST`.

    An accepted SKIP stays a SKIP, because what is accepted is a gap and not an error.
    """
    return "accepted" if result.accepted and result.status is not Status.SKIP else result.status.label


class Finding(msgspec.Struct, frozen=True):
    """All the calls of one operator that have the same status. The location and the message are the first call's."""

    operator: str
    status: str
    calls: int
    first_call: str
    rank: int
    step: int
    module: str
    source: str
    message: str
    # Whether two reruns on the same inputs agreed. None until the client has rerun a call.
    repeats: bool | None = None
    # A sentence that says what the reruns suggest.
    rerun: str = ""
    role: str = ""
    # A sentence that names the rank or chip, if it is the only one on which the operator is wrong.
    alone: str = ""


class UncheckedCalls(msgspec.Struct, frozen=True):
    """The skipped calls of one operator that no checked call makes up for.

    The module and the message are the first call's.
    """

    operator: str
    cause: SkipCause
    calls: int
    module: str
    message: str
    accepted: bool = False


class Misuse(msgspec.Struct, frozen=True):
    """An argument that looks like a mistake of the caller."""

    operator: str
    module: str
    source: str
    message: str
