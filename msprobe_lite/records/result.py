"""The records of a verdict: `Result` for a call, and `OutputResult` for each of its outputs."""

from enum import IntEnum
from functools import lru_cache
from typing import Final

import msgspec

from msprobe_lite.errors import SkipCause
from msprobe_lite.records.metadata import DeviceInfo, Origin, RerunResult

# The upper ends of the bins of an error histogram, in ulps. One more bin takes the rest.
ULP_EDGES = (0.5, 1.0, 2.0, 4.0, 16.0, 64.0, 256.0, 1024.0, 16384.0)


class Status(IntEnum):
    """The status of a verdict. They are ordered, so the worst of several is their maximum."""

    SKIP = 0
    PASS = 1
    WARNING = 2
    ERROR = 3

    @property
    def label(self) -> str:
        """The spelling that reports use, which is upstream's."""
        return ("SKIP", "pass", "Warning", "error")[self]


class RuleName:
    """The names of our rules, as `OutputResult.rule` stores them. docs/verdict.md describes each."""

    LAYOUT: Final = "layout"
    BOUND: Final = "bound"
    # The output passed only by the user's tolerance.
    TOLERANCE: Final = "tolerance"
    EXACT: Final = "exact"
    TIED_INDICES: Final = "tied indices"
    FACTORS: Final = "factors"
    RANDOM: Final = "random"
    COLLECTIVE: Final = "collective"
    UNCHANGED: Final = "unchanged"
    SHADOW: Final = "shadow"
    ADDRESSES: Final = "addresses"
    INVARIANT: Final = "invariant"


class StandardResult(msgspec.Struct, frozen=True):
    """The verdict of one of upstream's precision standards on an output."""

    name: str
    passed: bool
    figures: dict[str, float]
    # Whether each of the standard's tests passed.
    tests: dict[str, bool]


class TwoWayResult(msgspec.Struct, frozen=True):
    """The figures and the verdict of upstream's two-way comparison of an output with the reference."""

    reference_dtype: str
    figures: dict[str, float]
    status: Status
    message: str


class WorstElement(msgspec.Struct, frozen=True):
    """One of the elements of an output that are furthest off."""

    # In the full tensor, even if only a slice was checked.
    index: tuple[int, ...]
    # As text, which can hold the values of any dtype.
    got: str
    expected: str
    error: float
    allowed: float | None
    # For an elementwise operator: the value of each tensor argument at this element, by its label.
    inputs: dict[str, str] = {}


class PlotAxis(msgspec.Struct, frozen=True):
    """Another x axis for a scatter plot: a value for each marked point, followed by one for each other point."""

    against: str
    values: tuple[float, ...]


class PlotData(msgspec.Struct, frozen=True):
    """The data for the plots of an output that did not pass. The "marked" elements are those that caused this."""

    # What the marked elements have in common, such as "beyond the bound".
    marks: str
    # Their largest error, divided by the root mean square of the expected values.
    severity: float
    # Their number in each cell of the full tensor, whose last axis gives the columns. None where nothing was checked.
    grid: tuple[tuple[int | None, ...], ...]
    # The x axis of the scatter plot. A point is an element's value on that axis, and its error.
    against: str
    marked_points: tuple[tuple[float, float], ...]
    other_points: tuple[tuple[float, float], ...]
    # Histograms of the errors by `ULP_EDGES`. They are empty under an exact rule.
    device_ulps: tuple[int, ...]
    peer_ulps: tuple[int, ...]
    # The type of the device on which the peer ran.
    peer: str
    worst: tuple[WorstElement, ...]
    other_axes: tuple[PlotAxis, ...] = ()
    # How many of the tensor's rows were checked in each row of the grid, and likewise for the columns.
    checked_rows: tuple[int, ...] = ()
    checked_columns: tuple[int, ...] = ()
    # The largest error of a marked element, in ulps. None unless the output is floating.
    max_ulps: float | None = None


class OutputResult(msgspec.Struct, frozen=True):
    """The verdict on one returned value, or on one argument that the call wrote."""

    label: str
    status: Status
    # What decided: a `RuleName`, or one of upstream's standards.
    rule: str
    message: str = ""
    dtype: str = ""
    shape: tuple[int, ...] = ()
    # The number of wrong elements.
    outside: int = 0
    max_error: float | None = None
    # The largest share of its bound that any element used.
    bound_used: float | None = None
    standard: StandardResult | None = None
    plot_data: PlotData | None = msgspec.field(default=None, name="picture")
    # Measured only on request.
    two_way: TwoWayResult | None = None


class Result(msgspec.Struct, frozen=True):
    """The verdict on one call. Its status is the worst of its outputs'."""

    op: str
    origin: Origin
    status: Status
    message: str = ""
    outputs: tuple[OutputResult, ...] = ()
    # Whether a known issue of the config file covers it. An accepted error has the status Warning.
    accepted: bool = False
    rerun: RerunResult | None = None
    # Why the call, or one of its outputs or slices, could not be checked.
    skip_cause: SkipCause = SkipCause.OTHER
    # Why the arguments look like a mistake of the caller. The message includes this text.
    misuse: str = ""
    # The client's number for the call's signature. The server sets it; 0 means unknown.
    signature: int = 0
    # By name, as text: a tensor's dtype and shape, or any other argument's value. The server sets them.
    arguments: dict[str, str] = {}
    # The server sets it for an error or a Warning.
    device: DeviceInfo | None = None

    @classmethod
    def skipped(cls, op: str, origin: Origin, reason: str, cause: SkipCause = SkipCause.OTHER) -> "Result":
        """Return the verdict on a call that could not be checked."""
        return cls(op, origin, Status.SKIP, reason, skip_cause=cause)


@lru_cache(maxsize=4096)
def api_name(op: str) -> str:
    """Return an operator's name in reports: `Aten.mm` for `aten.mm.default`, `NPU.x` for `npu.x.default`."""
    namespace, _, rest = op.partition(".")
    prefix = {"npu": "NPU", "vf": "VF", "mindspeed": "MindSpeed"}.get(namespace) or namespace.capitalize()
    return f"{prefix}.{rest.partition('.')[0]}"
