"""Defines `Call`, the record of one captured call with host copies of its tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

import torch

from msprobe_lite.records.call_kind import CallKind
from msprobe_lite.records.metadata import CollectivePart, DeviceInfo, Origin, RerunResult
from msprobe_lite.records.result import Result

_DTYPE_NAMES = """
    bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32 float64 complex32 complex64
    complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu
"""
# The dtypes that a record can hold, by name. An old torch lacks some of them.
DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in _DTYPE_NAMES.split() if hasattr(torch, name)}


def torch_name(constant: object) -> str:
    """Return the name of a dtype, layout or memory format without `torch.`, as in `float32`."""
    return str(constant).removeprefix("torch.")


@dataclass(frozen=True, eq=False)
class TensorSnapshot:
    """A host copy of a tensor's values, with the layout that the tensor had on the device."""

    # Contiguous, with the conjugate and negative bits resolved. An expanded axis has length 1.
    values: torch.Tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    # Within one call, snapshots with the same number shared a storage.
    storage: int = 0
    device: str = "cpu"
    conj: bool = False
    neg: bool = False
    requires_grad: bool = False

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that the tensor had on the device."""
        return self.values.dtype

    @property
    def nbytes(self) -> int:
        """The size of the copy, in which an expanded axis counts once."""
        return self.values.numel() * self.values.element_size()

    def tensor(self) -> torch.Tensor:
        """Return the values in the tensor's full shape, as a view of the copy."""
        return self.values.expand(self.shape)


@dataclass(frozen=True)
class TensorLayout:
    """The dtype and layout that a tensor had on the device, without its values."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    storage: int
    device: str


@dataclass(frozen=True)
class DeviceName:
    """A `device` argument.

    It is not a `torch.device`, because the server's torch may not know the device type.
    """

    type: str


# What a slice's tensor holds of the full tensor: some of its elements, the corner of a triangular mask, or neither.
SliceRelation = Literal["slice", "corner", "other"]


class FullTensor(NamedTuple):
    """The tensor of the full call that one tensor of a slice was taken from."""

    label: str
    shape: tuple[int, ...]
    # For each leading dimension that was sliced: the axis, and how many adjacent elements each index stands for.
    axes: tuple[tuple[str, int] | None, ...]
    relation: SliceRelation = "other"


@dataclass(frozen=True)
class CallSlice:
    """A smaller call of the same operator, whose outputs are slices of the full call's outputs.

    An output that the slice does not cover is None.
    """

    arguments: dict[str, Any]
    result: Any
    mutated: dict[str, TensorSnapshot]
    # The indices that were taken, by axis. An axis that was taken whole has no entry.
    indices: dict[str, TensorSnapshot]
    # By the label of each of the slice's tensors.
    full_tensors: dict[str, FullTensor]


class CallForm(Enum):
    """Which kind of message a `Call` is, and so which of its fields are filled in."""

    # An API call from mindstudio-probe. It may also have a `verdict` or a `skip_reason`.
    UPSTREAM = auto()
    # One rank's part of a collective: `collective` is set.
    COLLECTIVE = auto()
    # The training process has given the `verdict` itself.
    CHECKED = auto()
    # The values could not be copied: `skip_reason` says why. The layouts may be there.
    SKIPPED = auto()
    # Too large to send whole: the values are in `slices`, and the layouts in `full_arguments` and `result`.
    SLICED = auto()
    # The values are in `arguments`, `result` and `mutated`.
    WHOLE = auto()


@dataclass(frozen=True)
class Call:
    """One captured call: all that the training process sends about it, and all that `check` needs.

    Every tensor in it is a `TensorSnapshot` or a `TensorLayout`. `form` says which fields are filled in.

    Example:
        match call.form:
            case CallForm.SLICED:
                inputs = [each.arguments for each in call.slices]
            case CallForm.WHOLE:
                inputs = [call.arguments]
    """

    op: str
    origin: Origin = field(default_factory=Origin)
    device: DeviceInfo = field(default_factory=DeviceInfo)
    # By their names in the schema, with their values from before the call. Defaults may be left out.
    arguments: dict[str, Any] = field(default_factory=dict)
    result: Any = None
    # By label, the new value of each tensor argument that changed. A result that is that argument is the same object.
    mutated: dict[str, TensorSnapshot] = field(default_factory=dict)
    # Why the values could not be copied.
    skip_reason: str = ""
    signature: int = 0
    # By the label of a written view: how many elements of the memory outside it changed.
    out_of_bounds_writes: dict[str, int] = field(default_factory=dict)
    # The start of the generator's previous draw, if this random call directly followed it.
    previous_draw: TensorSnapshot | None = None
    # The start of this call's own draw, if the call is sliced and has a `previous_draw`.
    draw_start: TensorSnapshot | None = None
    # For a random call, hashes of its generator's state before and after. They stay on the training host.
    generator_states: tuple[bytes, ...] = ()
    rerun: RerunResult | None = None
    verdict: Result | None = None
    slices: tuple[CallSlice, ...] = ()
    # The arguments of a sliced call in their full shapes. Only small tensors that control the call have values.
    full_arguments: dict[str, Any] = field(default_factory=dict)
    # A collective's arguments are `sent`, `sent_lengths`, `heard_lengths` and its backend's `sequence`.
    collective: CollectivePart | None = None
    # For an operator outside aten: the defaults of the arguments that were left out, from the client's schema.
    defaults: dict[str, Any] = field(default_factory=dict)
    # In a server's padded batch: the number of its real rows, and that of all its rows.
    padding: tuple[int, int] | None = None

    @property
    def form(self) -> CallForm:
        """The first `CallForm` that applies. It is derived from the fields, and is not stored."""
        if CallKind.of(self.op) is CallKind.UPSTREAM:
            return CallForm.UPSTREAM
        if self.collective is not None:
            return CallForm.COLLECTIVE
        if self.verdict is not None:
            return CallForm.CHECKED
        if self.skip_reason:
            return CallForm.SKIPPED
        return CallForm.SLICED if self.slices else CallForm.WHOLE


def stored_shape(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape of a snapshot's `values`, in which each expanded axis has length 1."""
    return tuple(min(size, 1) if stride == 0 else size for size, stride in zip(shape, strides, strict=True))


def padded_dim(shape: Sequence[int], padded: int) -> int | None:
    """Return the dimension that holds the rows of a batch which is padded to this size, if the shape has one."""
    dim = next((dim for dim, size in enumerate(shape) if size != 1), None)
    return dim if dim is not None and shape[dim] == padded else None


def storage_span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """Return the number of storage elements from a tensor's first element to its last, both included."""
    return 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
