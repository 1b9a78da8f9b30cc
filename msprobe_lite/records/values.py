"""The values of one step: a few elements of what each module holds, takes, gives and passes back."""

import math
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, Literal

import msgspec

from msprobe_lite.records.body import Bytes, FormatError, Kind, pack, read_header, read_prefix
from msprobe_lite.records.escaping import to_msgpack
from msprobe_lite.records.origin import Device

ELEMENTS = 256
# Of one process.
MOST_STEPS = 8
MAX_VALUES_BYTES = 32 << 20
# In place of a visit's number: the code that no module holds.
OUTSIDE = -1

Count = Annotated[int, msgspec.Meta(ge=0)]
# An output's gradient arrives at a module. An input's is what that module alone passes back.
Role = Literal["weight", "input", "output", "output gradient", "input gradient", "weight gradient"]
Effect = Literal["rounds", "draws", "chooses", "kinks", "sharpens", "accumulates"]


class Visit(msgspec.Struct, frozen=True, array_like=True):
    """One call of a module."""

    # Without the parts that wrappers add. Empty for the model itself.
    module: str
    kind: str
    caller: int
    # Its plain attributes and arguments.
    settings: dict[str, str]
    # Those that its own code runs.
    operators: list[str]


class Sample(msgspec.Struct, frozen=True, array_like=True):
    # For a weight, the visit of the outermost module.
    visit: int
    role: Role
    # An argument's name, an output's place, or a weight's whole path.
    label: str
    dtype: str
    shape: tuple[Count, ...]
    # Where its elements begin in the body's numbers. None if it could not be sampled.
    start: Count | None
    # The sum of a whole tensor of integers.
    total: int | None = None
    # How a DTensor is laid out, of which this is the local shard.
    sharding: str = ""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


class Remark(msgspec.Struct, frozen=True, array_like=True):
    """An operator after which two healthy runs may differ by more."""

    # How many samples were taken before it.
    position: Count
    visit: int
    effect: Effect
    words: str
    # If it rounds, the relative error that it may make.
    unit: float = 0.0
    # If it draws, this is the same only where the draw is. Empty if that is not known.
    draw: str = ""


class Place(msgspec.Struct, frozen=True):
    """The part of the header that the server reads."""

    rank: Count
    step: Count


class Values(Place, frozen=True):
    device: Device
    # Whether an optimizer of this process had stepped before.
    trained: bool
    visits: list[Visit]
    # In the order in which the step came to them.
    samples: list[Sample]
    remarks: list[Remark]
    # Calls and tensors beyond the limits.
    left_out: Count = 0
    # Each further path of a shared weight, with the one under which it is sampled.
    ties: dict[str, str] = {}


@lru_cache(maxsize=1024)
def positions(numel: int) -> tuple[int, ...]:
    """The elements that are sampled, counted in row-major order. Part of the format.

    They depend on the count alone, so a reshape keeps them. In a square, the second half mirrors the first.
    """
    if numel <= ELEMENTS:
        return tuple(range(numel))
    side = math.isqrt(numel)
    count = ELEMENTS // 2 if side * side == numel else ELEMENTS
    # One in each stretch, at an uneven place, so that no width of a row falls in step with them.
    ends = [numel * stretch // count for stretch in range(count + 1)]
    chosen = [ends[k] + pow(48271, k + 1, 2**31 - 1) % (ends[k + 1] - ends[k]) for k in range(count)]
    return (*chosen, *(place % side * side + place // side for place in chosen[: ELEMENTS - count]))


def pack_numbers(numbers: Sequence[float]) -> bytes:
    return struct.pack(f"<{len(numbers)}f", *numbers)


def numbers_of(sample: Sample, numbers: Bytes) -> tuple[float, ...]:
    if sample.start is None:
        return ()
    return struct.unpack_from(f"<{min(sample.numel, ELEMENTS)}f", numbers, 4 * sample.start)


def encode_values(values: Values, numbers: bytes, sequence: int) -> bytes:
    head = pack(Kind.VALUES, sequence, to_msgpack(values))
    read_prefix(head)  # the server would hang up on what it refuses
    if len(head) + len(numbers) > MAX_VALUES_BYTES:
        raise FormatError(f"the values of step {values.step} exceed the limit of {MAX_VALUES_BYTES} bytes")
    return head + numbers


def decode_values(body: Bytes) -> tuple[Values, memoryview]:
    values, numbers = read_header(body, Values), memoryview(body)[read_prefix(body).header_end :]
    visits = len(values.visits)
    is_whole = (
        all(OUTSIDE <= visit.caller < number for number, visit in enumerate(values.visits))
        and all(OUTSIDE <= remark.visit < visits for remark in values.remarks)
        and all(0 <= sample.visit < visits for sample in values.samples)
        and all(s.start is None or 4 * (s.start + min(s.numel, ELEMENTS)) <= len(numbers) for s in values.samples)
    )
    if not is_whole:
        raise FormatError(f"the values of step {values.step} refer to parts that they do not have")
    return values, numbers
