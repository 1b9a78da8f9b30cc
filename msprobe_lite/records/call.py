"""One operator call, with its tensors copied to the host."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from msprobe_lite.records.origin import Device, Origin, Rerun, Share
from msprobe_lite.records.result import Result

_DTYPE_NAMES = """
    bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32 float64 complex32 complex64
    complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu
"""
# An old torch lacks some of them.
DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in _DTYPE_NAMES.split() if hasattr(torch, name)}
_SEQUENCES = (list, tuple)
_CONTAINERS = (list, tuple, dict)


def short_name(constant: object) -> str:
    """`torch.float32` without the `torch.`."""
    return str(constant).removeprefix("torch.")


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A tensor's values, and how they lay in the device's memory."""

    # Contiguous and on the host, with the conjugate and negative bits resolved. An expanded axis has length 1.
    values: torch.Tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    # Snapshots of one call that have the same number shared a storage.
    storage: int = 0
    device: str = "cpu"
    conj: bool = False
    neg: bool = False
    requires_grad: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def nbytes(self) -> int:
        return self.values.numel() * self.values.element_size()

    def tensor(self) -> torch.Tensor:
        return self.values.expand(self.shape)


@dataclass(frozen=True)
class Blank:
    """How a tensor lay in the device's memory, without its values."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    storage: int
    device: str


@dataclass(frozen=True)
class DeviceName:
    """A `device` argument. The server's torch may not know the type, so it cannot be a `torch.device`."""

    type: str


# What a piece's tensor is of the whole one: some of its elements, the corner of a triangular mask, or neither.
Relation = Literal["slice", "corner", "other"]


class Whole(NamedTuple):
    """The tensor that a piece's tensor was cut from."""

    label: str
    shape: tuple[int, ...]
    # For each leading dimension that was cut: the axis, and how many neighbours each of its indices stands for.
    axes: tuple[tuple[str, int] | None, ...]
    relation: Relation = "other"


@dataclass(frozen=True)
class Piece:
    """A smaller call of the same operator, whose outputs are slices of the whole call's. Those it lacks are None."""

    arguments: dict[str, Any]
    result: Any
    changed: dict[str, Snapshot]
    # By axis, unless it is whole.
    indices: dict[str, Snapshot]
    # By the label of each tensor.
    wholes: dict[str, Whole]


@dataclass(frozen=True)
class Call:
    op: str
    origin: Origin = field(default_factory=Origin)
    device: Device = field(default_factory=Device)
    # By their names in the schema, as they were before the call. Those left at their default may be missing.
    arguments: dict[str, Any] = field(default_factory=dict)
    result: Any = None
    # By label, each tensor argument that is not as it was. A result that is that argument is the same object.
    changed: dict[str, Snapshot] = field(default_factory=dict)
    # Why there are no arguments, if the call could not be copied.
    unrecorded: str = ""
    signature: int = 0
    # By the label of a written view: how many elements of the memory beside it changed.
    trampled: dict[str, int] = field(default_factory=dict)
    # The start of the generator's previous draw, if this random call went straight on from it.
    earlier_draw: Snapshot | None = None
    # Beside it, if the call is in pieces: the start of its own draw.
    start_of_draw: Snapshot | None = None
    rerun: Rerun | None = None
    # In place of tensors, where the training process has judged the call itself.
    verdict: Result | None = None
    # In place of tensors, where the call was too large to send whole.
    pieces: tuple[Piece, ...] = ()
    # Beside pieces: the whole call's arguments. Its tensors are blanks, but for small ones that steer the call.
    outline: dict[str, Any] = field(default_factory=dict)
    # For a collective. Its arguments are then `sent`, `sent_lengths`, `heard_lengths` and its backend's `sequence`.
    share: Share | None = None
    # For an operator outside aten: the defaults of the arguments that were left out, from the client's schema.
    defaults: dict[str, Any] = field(default_factory=dict)


def stored_shape(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of a snapshot's `values`."""
    return tuple(min(size, 1) if stride == 0 else size for size, stride in zip(shape, strides, strict=True))


def span_of(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """How many elements of memory lie between a tensor's first and its last, both included."""
    return 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))


def leaves(value: Any, label: str = "") -> Iterator[tuple[str, Any]]:
    """Everything in nested lists and dicts, with a label such as `tensors[2]`."""
    if isinstance(value, dict):
        items: Iterable[tuple[str, Any]] = value.items()
    elif isinstance(value, _SEQUENCES):
        items = [(f"{label}[{position}]", item) for position, item in enumerate(value)]
    else:
        yield label, value
        return
    for item in items:
        if isinstance(item[1], _CONTAINERS):
            yield from leaves(item[1], item[0])
        else:
            yield item


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Quicker than `leaves`, where no label is needed."""
    found = []
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, _SEQUENCES) else (value,):
        if isinstance(item, torch.Tensor):
            found.append(item)
        elif isinstance(item, _CONTAINERS):
            found += tensors_in(item)
    return found


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {name: map_leaves(function, item) for name, item in value.items()}
    if isinstance(value, _SEQUENCES):
        return [map_leaves(function, item) for item in value]
    return function(value)
