"""The record that `diff --values` compares: samples of the weights, activations and gradients of one step."""

import math
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, Literal

import msgspec

from msprobe_lite.errors import FormatError
from msprobe_lite.records.codec.envelope import BodyKind, Bytes, pack_envelope, read_header, read_prefix
from msprobe_lite.records.codec.escaping import to_msgpack
from msprobe_lite.records.metadata import DeviceInfo

# How many elements of a tensor are sampled.
SAMPLE_SIZE = 256
# How many steps one process may record, and how many it does unless `include` asks for the values.
MAX_VALUE_STEPS, DEFAULT_VALUE_STEPS = 1024, 8
MAX_VALUES_BYTES = 32 << 20
# In place of a module call's number: the code that is in no module.
OUTSIDE = -1

Count = Annotated[int, msgspec.Meta(ge=0)]
# An output gradient is what a module receives. An input gradient is what that module alone passes back.
Role = Literal["weight", "input", "output", "output gradient", "input gradient", "weight gradient"]
# What an operator does: it rounds more coarsely than fp32, draws random numbers, selects among elements, has a slope
# that jumps, takes a softmax, or adds up a gradient in low precision.
Effect = Literal["rounds", "draws", "chooses", "kinks", "sharpens", "accumulates"]


class ModuleCall(msgspec.Struct, frozen=True, array_like=True):
    """One call of a module. Its number is its position in `StepValues.calls`."""

    # Its path, without the names that wrappers add. Empty for the model itself.
    module: str
    class_name: str
    # The number of the call that made it, or `OUTSIDE`.
    caller: int
    # Its attributes and arguments that are numbers or strings.
    settings: dict[str, str]
    # The operators that it runs itself, and not through a submodule.
    operators: list[str]


class Sample(msgspec.Struct, frozen=True, array_like=True):
    """One sampled tensor."""

    # For a weight, the call of the outermost module.
    call: int
    role: Role
    # An argument's name, an output's position, or a weight's full path.
    label: str
    dtype: str
    shape: tuple[Count, ...]
    # Where its elements start among the body's numbers. None if it could not be sampled.
    start: Count | None
    # For integers, the sum of the whole tensor.
    total: int | None = None
    # If this is the local shard of a DTensor, how that is laid out.
    sharding: str = ""

    @property
    def numel(self) -> int:
        """The number of elements in the whole tensor."""
        return math.prod(self.shape)

    @property
    def is_gradient(self) -> bool:
        """Whether it is the gradient of a weight, an input or an output."""
        return self.role.endswith("gradient")


class ErrorSource(msgspec.Struct, frozen=True, array_like=True):
    """An operator call after which two correct runs may differ by more than before."""

    # How many samples come before it.
    position: Count
    call: int
    effect: Effect
    # The operator, dtype or switch, for messages.
    name: str
    # If it rounds, the relative error that it may make.
    roundoff: float = 0.0
    # If it draws, a hash that is equal only if the random numbers are. Empty if that is not known.
    draw: str = ""


class ValuesHeader(msgspec.Struct, frozen=True):
    """The fields of `StepValues` that the server reads."""

    rank: Count
    step: Count


class StepValues(ValuesHeader, frozen=True):
    """All that is recorded of one step on one rank, except the sampled numbers, which follow it in the body."""

    device: DeviceInfo
    # Whether an optimizer of this process had stepped before.
    trained: bool
    calls: list[ModuleCall] = msgspec.field(name="visits")
    # In the order in which the step reached them.
    samples: list[Sample]
    error_sources: list[ErrorSource] = msgspec.field(name="remarks")
    # How many calls and tensors exceeded the limits.
    left_out: Count = 0
    # For each further path of a shared weight, the path under which it is sampled.
    tied_weights: dict[str, str] = msgspec.field(name="ties", default_factory=dict)


@lru_cache(maxsize=1024)
def sample_positions(numel: int) -> tuple[int, ...]:
    """Return the row-major indices of the elements that are sampled. They are a part of the stored format.

    They depend only on the count, so a reshape keeps them. In a square, the second half is the transpose of the first.
    """
    if numel <= SAMPLE_SIZE:
        return tuple(range(numel))
    side = math.isqrt(numel)
    count = SAMPLE_SIZE // 2 if side * side == numel else SAMPLE_SIZE
    # One in each of `count` equal ranges, at an irregular offset, so that no row length lines them up in one column.
    ends = [numel * k // count for k in range(count + 1)]
    chosen = [ends[k] + pow(48271, k + 1, 2**31 - 1) % (ends[k + 1] - ends[k]) for k in range(count)]
    return (*chosen, *(index % side * side + index // side for index in chosen[: SAMPLE_SIZE - count]))


def pack_numbers(numbers: Sequence[float]) -> bytes:
    """Encode sampled numbers as little-endian fp32."""
    return struct.pack(f"<{len(numbers)}f", *numbers)


def unpack_numbers(sample: Sample, numbers: Bytes) -> tuple[float, ...]:
    """Return one sample's elements from a body's numbers, or nothing if the tensor could not be sampled."""
    if sample.start is None:
        return ()
    return struct.unpack_from(f"<{min(sample.numel, SAMPLE_SIZE)}f", numbers, 4 * sample.start)


def encode_values(values: StepValues, numbers: bytes, sequence: int) -> bytes:
    """Return the body for one step's values. Raises `FormatError` if a server would refuse it."""
    head = pack_envelope(BodyKind.VALUES, sequence, to_msgpack(values))
    read_prefix(head)  # checks the header's size, since the server would close the connection
    if len(head) + len(numbers) > MAX_VALUES_BYTES:
        raise FormatError(f"the values of step {values.step} exceed the limit of {MAX_VALUES_BYTES} bytes")
    return head + numbers


def decode_values(body: Bytes) -> tuple[StepValues, memoryview]:
    """Return a body's values and its numbers. Raises `FormatError` if any index in it is out of range."""
    values, numbers = read_header(body, StepValues), memoryview(body)[read_prefix(body).header_end :]
    call_count = len(values.calls)
    is_valid = (
        all(OUTSIDE <= call.caller < number for number, call in enumerate(values.calls))
        and all(OUTSIDE <= source.call < call_count for source in values.error_sources)
        and all(0 <= sample.call < call_count for sample in values.samples)
        and all(s.start is None or 4 * (s.start + min(s.numel, SAMPLE_SIZE)) <= len(numbers) for s in values.samples)
    )
    if not is_valid:
        raise FormatError(f"the values of step {values.step} refer to calls or numbers that they do not have")
    return values, numbers
