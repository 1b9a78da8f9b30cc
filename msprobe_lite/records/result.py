"""The verdict on one call."""

from enum import Enum, IntEnum

import msgspec

from msprobe_lite.records.origin import Origin, Rerun


class Status(IntEnum):
    """Ordered, so that the worst of several is their maximum."""

    SKIP = 0
    PASS = 1
    WARNING = 2
    ERROR = 3

    @property
    def word(self) -> str:
        return ("SKIP", "pass", "Warning", "error")[self]


class SkipCause(Enum):
    """Why a call has no verdict. It decides whether the run is incomplete, and what the report advises."""

    OTHER = ""
    # The server's config leaves the call out.
    EXCLUDED = "excluded"
    # The call has no output with a specified value, so nothing went unchecked.
    NO_VALUES = "no values"
    NO_REFERENCE = "no reference"
    # A user's reference raised an exception.
    REFERENCE_FAILED = "reference failed"
    # The kernel draws a dropout mask and does not return it.
    DROPOUT = "dropout"
    TOO_LARGE = "too large"
    # Another member of a collective is part of the run, but did not sample this call.
    NOT_SAMPLED_BY_ALL = "not sampled by all"
    # Our own code raised an exception.
    INTERNAL_ERROR = "internal error"


class StandardResult(msgspec.Struct, frozen=True):
    """What one of upstream's standards makes of an output."""

    name: str
    passed: bool
    figures: dict[str, float]
    tests: dict[str, bool]


class TwoWay(msgspec.Struct, frozen=True):
    """An output's own figures against the reference, and what upstream's two-way ladder makes of them."""

    reference_dtype: str
    figures: dict[str, float]
    status: Status
    message: str


# The upper ends of a histogram's bins. One more bin takes the rest.
ULP_EDGES = (0.5, 1.0, 2.0, 4.0, 16.0, 64.0, 256.0, 1024.0, 16384.0)


class Element(msgspec.Struct, frozen=True):
    # In the whole tensor, even if only a piece was judged.
    index: tuple[int, ...]
    # As text, which holds any dtype's values.
    got: str
    expected: str
    error: float
    allowed: float | None


class Picture(msgspec.Struct, frozen=True):
    """What a report draws of an output that did not pass."""

    # What sets the marked elements apart, as in "beyond the bound".
    marks: str
    # Their largest error, as a share of the root mean square of the expected values.
    severity: float
    # Their number in each cell of the whole tensor, whose last axis runs across. None where nothing was judged.
    grid: tuple[tuple[int | None, ...], ...]
    # A point is an element's value of `against`, and its error.
    against: str
    marked_points: tuple[tuple[float, float], ...]
    other_points: tuple[tuple[float, float], ...]
    # Counts by `ULP_EDGES`, or empty under an exact rule. `peer` is the type of the judging device.
    device_ulps: tuple[int, ...]
    peer_ulps: tuple[int, ...]
    peer: str
    worst: tuple[Element, ...]


class OutputResult(msgspec.Struct, frozen=True):
    """The verdict on one returned value, or on one argument that the call wrote."""

    label: str
    status: Status
    rule: str
    message: str = ""
    dtype: str = ""
    shape: tuple[int, ...] = ()
    outside: int = 0
    max_error: float | None = None
    bound_used: float | None = None
    standard: StandardResult | None = None
    picture: Picture | None = None
    # Measured only on request.
    two_way: TwoWay | None = None


class Result(msgspec.Struct, frozen=True):
    op: str
    origin: Origin
    status: Status
    message: str = ""
    outputs: tuple[OutputResult, ...] = ()
    # An error that the config file accepts as a known issue; its status is Warning.
    accepted: bool = False
    rerun: Rerun | None = None
    skip_cause: SkipCause = SkipCause.OTHER
    # Why the arguments look like a mistake of the caller. The message includes this text.
    misuse: str = ""
    # The client's number for the call's signature. The server sets it; 0 means unknown.
    signature: int = 0

    @classmethod
    def skipped(cls, op: str, origin: Origin, reason: str, cause: SkipCause = SkipCause.OTHER) -> "Result":
        return cls(op, origin, Status.SKIP, reason, skip_cause=cause)


def api_name(op: str) -> str:
    """`aten.mm.default` is `Aten.mm` in reports, and `npu.npu_linear.default` is `NPU.npu_linear`."""
    namespace, _, rest = op.partition(".")
    kind = {"npu": "NPU", "vf": "VF", "mindspeed": "MindSpeed"}.get(namespace) or namespace.capitalize()
    return f"{kind}.{rest.partition('.')[0]}"
