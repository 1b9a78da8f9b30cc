"""Defines what the supervisor and its worker tell each other. Neither these nor the supervisor need torch."""

from enum import Enum

from msgspec import Struct


class Part(Enum):
    """The two halves of the self-test. Each has a process of its own."""

    FEATURES = "features"
    OPERATORS = "operators"


class CaseStatus(Enum):
    """How a case has ended, from worst to best. The values are the words of the table and of the file."""

    ERROR = "error"
    # The process died, or the device stopped computing.
    CRASHED = "crashed"
    HUNG = "hung"
    # It ran and has no verdict, or it was never started.
    SKIP = "SKIP"
    WARNING = "Warning"
    PASS = "pass"
    # The kernel raised an exception, and the device still works. Few kernels take every dtype and layout.
    REFUSED = "refused"
    # This device, or what is installed, has no such kernel or feature.
    ABSENT = "absent"

    @property
    def is_wrong(self) -> bool:
        """Whether it makes the exit status 1."""
        return self in (CaseStatus.ERROR, CaseStatus.CRASHED, CaseStatus.HUNG)


class Request(Struct):
    """The work of one worker."""

    part: Part
    patterns: tuple[str, ...]
    device: str | None
    simulate: bool
    fault: str | None
    library: str | None
    # The features or operators that an earlier worker has dealt with.
    finished: list[str]


class Ready(Struct, tag=True):
    """The worker has opened the device."""

    environment: dict[str, str]
    # What the patterns select in each part, in the order in which it runs.
    names: dict[Part, list[str]]


class CannotStart(Struct, tag=True):
    """The request names a device, a fault, a library or a pattern that does not exist."""

    reason: str


class Started(Struct, tag=True):
    """The worker is about to run something that may crash or hang."""

    name: str
    case: str = ""
    # If False, the work is the reference's or our own, and a crash says nothing about the device.
    is_on_device: bool = True


class CaseResult(Struct, tag=True):
    """The result of one case."""

    status: CaseStatus
    case: str = ""
    message: str = ""
    # The largest share of its bound that an element has used.
    bound_used: float = 0.0


class Finished(Struct, tag=True):
    """Every case of a feature or an operator has run."""

    name: str


class DeviceFailed(Struct, tag=True):
    """The device no longer computes, so the worker exits."""

    reason: str


Message = Ready | CannotStart | Started | CaseResult | Finished | DeviceFailed
