"""Encodes a `Call` as a body, and decodes it.

The header holds the call's fields and a table of its tensors, whose bytes follow. Decoding builds only tensors and
the constants of fixed tables, so nothing that a client sends is ever executed.
"""

import ctypes
import math
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any, TypeVar

import msgspec
import torch
from msgspec.msgpack import Ext

from msprobe_lite.errors import FormatError
from msprobe_lite.records.call import (
    DTYPES,
    Call,
    CallSlice,
    DeviceName,
    FullTensor,
    TensorLayout,
    TensorSnapshot,
    stored_shape,
    torch_name,
)
from msprobe_lite.records.codec.envelope import (
    BodyKind,
    Bytes,
    alignment_padding,
    pack_envelope,
    read_prefix,
    read_raw_header,
)
from msprobe_lite.records.codec.escaping import to_msgpack
from msprobe_lite.records.codec.limits import MAX_MESSAGE_BYTES
from msprobe_lite.records.metadata import DeviceInfo, RerunResult, RoutingHeader
from msprobe_lite.records.result import Result, Status
from msprobe_lite.records.tree import map_leaves

MAX_TENSORS = 1 << 16
MAX_SLICES = 4096
MAX_DIMENSIONS = 64
MAX_NESTING = 8

# The MessagePack extension codes of the values that it has no type for.
_TENSOR, _CONSTANT, _DEVICE, _COMPLEX, _LAYOUT = 1, 2, 3, 4, 5
_TENSOR_INDEX, _COMPLEX_PARTS = struct.Struct(">I"), struct.Struct(">dd")
_MEMORY_FORMATS = (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d)
_CONSTANTS = {torch_name(constant): constant for constant in (*DTYPES.values(), *_MEMORY_FORMATS, torch.strided)}
_Size = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
_Sizes = Annotated[tuple[_Size, ...], msgspec.Meta(max_length=MAX_DIMENSIONS)]


class _LayoutHeader(msgspec.Struct, frozen=True, array_like=True):
    """The stored form of a `TensorLayout`, with the same fields in the same order."""

    dtype: str
    shape: _Sizes
    strides: _Sizes
    offset: _Size
    storage: int
    device: str


class _TensorHeader(_LayoutHeader, frozen=True, array_like=True):
    """The stored form of a `TensorSnapshot`, with its dtype in place of its values."""

    conj: bool
    neg: bool
    requires_grad: bool


_Header = TypeVar("_Header", bound=_LayoutHeader)


class _SliceHeader(msgspec.Struct, frozen=True):
    """The stored form of a `CallSlice`."""

    arguments: dict[str, Any]
    result: Any
    mutated: dict[str, Any] = msgspec.field(name="changed")
    indices: dict[str, Any]
    full_tensors: dict[str, FullTensor] = msgspec.field(name="wholes")


class _CallHeader(RoutingHeader, frozen=True, kw_only=True):
    """The stored form of a `Call`, in which each snapshot is an index into `tensors`."""

    device: DeviceInfo
    tensors: list[_TensorHeader]
    arguments: dict[str, Any]
    result: Any
    mutated: dict[str, Any] = msgspec.field(name="changed")
    skip_reason: str = msgspec.field(default="", name="unrecorded")
    out_of_bounds_writes: dict[str, int] = msgspec.field(default_factory=dict, name="trampled")
    previous_draw: Any = msgspec.field(default=None, name="earlier_draw")
    draw_start: Any = msgspec.field(default=None, name="start_of_draw")
    rerun: RerunResult | None = None
    verdict: Result | None = None
    slices: tuple[_SliceHeader, ...] = msgspec.field(default=(), name="pieces")
    full_arguments: dict[str, Any] = msgspec.field(default_factory=dict, name="outline")
    defaults: dict[str, Any] = msgspec.field(default_factory=dict)
    padding: tuple[_Size, _Size] | None = None


# The fields that may hold tensors. Their order decides the order of the tensors in a body.
_TREE_FIELDS = ("arguments", "result", "mutated", "previous_draw", "draw_start", "full_arguments", "defaults")
_SLICE_TREE_FIELDS = ("arguments", "result", "mutated", "indices")
# The fields that go into the header unchanged.
_PLAIN_FIELDS = tuple(
    name for name in _CallHeader.__struct_fields__ if name not in (*_TREE_FIELDS, "tensors", "slices")
)


def is_plain_value(value: object) -> bool:
    """Return whether a body can hold this argument or result, which is neither a tensor nor a device."""
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return torch_name(value) in _CONSTANTS
    return value is None or isinstance(value, bool | int | float | complex | str)


def encode_call(call: Call, sequence: int) -> list[Bytes]:
    """Encode a call.

    Args:
        call: The call. Its snapshots must not change until the body has been sent.
        sequence: The sequence number of the frame that will carry the body.

    Returns:
        The parts of the body, in order. They share the snapshots' memory, so no tensor is copied.

    Example:
        same_call = decode_call(bytearray(b"".join(encode_call(call, sequence=1))))
    """
    indices: dict[TensorSnapshot, int] = {}
    encode_tree = partial(map_leaves, partial(_encode_leaf, indices))
    trees = _map_fields(encode_tree, call, _TREE_FIELDS)
    slices = tuple(
        _SliceHeader(**_map_fields(encode_tree, each, _SLICE_TREE_FIELDS), full_tensors=each.full_tensors)
        for each in call.slices
    )
    tensors = [_header_of(snapshot, _TensorHeader) for snapshot in indices]
    plain = {name: getattr(call, name) for name in _PLAIN_FIELDS}
    header = _CallHeader(tensors=tensors, slices=slices, **trees, **plain)
    parts: list[Bytes] = [pack_envelope(BodyKind.CALL, sequence, to_msgpack(header))]
    size = len(parts[0])
    for snapshot in indices:
        if snapshot.nbytes:
            parts += [bytes(alignment_padding(size)), snapshot_bytes(snapshot)]
            size += alignment_padding(size) + snapshot.nbytes
    return parts


def decode_call(body: bytearray) -> Call:
    """Decode a call, whose tensors are views of `body`.

    Raises:
        FormatError: The body is malformed, or exceeds a limit.
    """
    prefix = read_prefix(body)
    if prefix.kind is not BodyKind.CALL:
        raise FormatError("expected a call, but got a control message")
    header = read_raw_header(body, _CallHeader)
    _validate_sizes(header)
    _validate_verdict(header)
    decode_tree = partial(_decode_tree, _read_tensors(header.tensors, body, prefix.header_end))
    try:
        trees = _map_fields(decode_tree, header, _TREE_FIELDS)
        slices = tuple(
            CallSlice(**_map_fields(decode_tree, each, _SLICE_TREE_FIELDS), full_tensors=each.full_tensors)
            for each in header.slices
        )
    except (LookupError, struct.error, UnicodeDecodeError, msgspec.DecodeError) as error:
        raise FormatError(f"the call holds a value that this version does not know: {error}") from None
    tables = [trees["mutated"], *(table for each in slices for table in (each.mutated, each.indices))]
    if not all(isinstance(value, TensorSnapshot) for table in tables for value in table.values()):
        raise FormatError("a mutated argument or an index is not a tensor")
    return Call(slices=slices, **trees, **{name: getattr(header, name) for name in _PLAIN_FIELDS})


def snapshot_bytes(snapshot: TensorSnapshot) -> memoryview:
    """Return the memory of a snapshot's values, without copying it. The view keeps the values alive."""
    # Not through NumPy: it has no bfloat16, and an old torch does not work with a new NumPy.
    memory = (ctypes.c_ubyte * snapshot.nbytes).from_address(snapshot.values.data_ptr())
    memory.owner = snapshot.values  # type: ignore[attr-defined]
    return memoryview(memory).cast("B")


def _map_fields(function: Callable[[Any], Any], record: object, fields: tuple[str, ...]) -> dict[str, Any]:
    return {name: function(getattr(record, name)) for name in fields}


def _encode_leaf(indices: dict[TensorSnapshot, int], value: Any) -> Any:
    """Return a value in a form that MessagePack can hold. A new snapshot is added to `indices`."""
    if isinstance(value, TensorSnapshot):
        return Ext(_TENSOR, _TENSOR_INDEX.pack(indices.setdefault(value, len(indices))))
    if isinstance(value, TensorLayout):
        return Ext(_LAYOUT, msgspec.msgpack.encode(_header_of(value, _LayoutHeader)))
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return Ext(_CONSTANT, torch_name(value).encode())
    if isinstance(value, DeviceName):
        return Ext(_DEVICE, value.type.encode())
    if isinstance(value, complex):
        return Ext(_COMPLEX, _COMPLEX_PARTS.pack(value.real, value.imag))
    return value


def _decode_tree(snapshots: Sequence[TensorSnapshot], value: Any, depth: int = 0) -> Any:
    """Undo `_encode_leaf` in nested lists and dicts. Raise `LookupError` for a value that it cannot have made."""
    if value is None or isinstance(value, int | float | str):
        return value
    if depth > MAX_NESTING:
        raise FormatError(f"the call's values are nested too deeply; the limit is {MAX_NESTING}")
    if isinstance(value, list):
        return [_decode_tree(snapshots, item, depth + 1) for item in value]
    if isinstance(value, dict) and all(isinstance(name, str) for name in value):
        return {name: _decode_tree(snapshots, item, depth + 1) for name, item in value.items()}
    if not isinstance(value, Ext):
        raise LookupError(type(value).__name__)
    data = bytes(value.data)
    if value.code == _TENSOR:
        return snapshots[_TENSOR_INDEX.unpack(data)[0]]
    if value.code == _LAYOUT:
        header = msgspec.msgpack.decode(data, type=_LayoutHeader)
        return TensorLayout(_validated_dtype(header), *msgspec.structs.astuple(header)[1:])
    if value.code == _COMPLEX:
        return complex(*_COMPLEX_PARTS.unpack(data))
    if value.code == _CONSTANT:
        return _CONSTANTS[data.decode()]
    if value.code == _DEVICE:
        return DeviceName(data.decode())
    raise LookupError(value.code)


def _header_of(tensor: TensorSnapshot | TensorLayout, header_type: type[_Header]) -> _Header:
    fields = (getattr(tensor, name) for name in header_type.__struct_fields__[1:])
    return header_type(torch_name(tensor.dtype), *fields)


def _validate_sizes(header: _CallHeader) -> None:
    full_tensors = [tensor for each in header.slices for tensor in each.full_tensors.values()]
    sizes = (
        ("tensors", len(header.tensors) + len(header.out_of_bounds_writes), MAX_TENSORS),
        ("slices", len(header.slices), MAX_SLICES),
        ("dimensions", max((len(tensor.shape) for tensor in full_tensors), default=0), MAX_DIMENSIONS),
        ("bytes of verdict", len(msgspec.msgpack.encode(header.verdict)), MAX_MESSAGE_BYTES),
    )
    for unit, count, limit in sizes:
        if count > limit:
            raise FormatError(f"the call has {count:,} {unit}; the limit is {limit:,}")


def _validate_verdict(header: _CallHeader) -> None:
    if (verdict := header.verdict) is None:
        return
    if (verdict.op, verdict.origin) != (header.op, header.origin):
        raise FormatError("the call carries the verdict of another call")
    if verdict.status is Status.ERROR and all(output.status is not Status.ERROR for output in verdict.outputs):
        raise FormatError("the call's verdict is `error`, but none of its outputs is wrong")


def _validated_dtype(header: _LayoutHeader) -> torch.dtype:
    """Return the header's dtype. Raise `FormatError` if no tensor can have that dtype and layout."""
    if header.dtype not in DTYPES:
        raise FormatError(f"torch {torch.__version__} has no dtype {header.dtype!r}")
    if len(header.shape) != len(header.strides) or math.prod(max(size, 1) for size in header.shape) >= 2**62:
        raise FormatError(f"no tensor has shape {header.shape} and strides {header.strides}")
    return DTYPES[header.dtype]


def _read_tensors(headers: Sequence[_TensorHeader], body: bytearray, position: int) -> list[TensorSnapshot]:
    """Return a view of `body` for each header. The tensors start at `position`, and must fill the rest."""
    snapshots = []
    for header in headers:
        dtype, shape = _validated_dtype(header), stored_shape(header.shape, header.strides)
        if nbytes := math.prod(shape) * dtype.itemsize:
            position += alignment_padding(position)
            if position + nbytes > len(body):
                raise FormatError(f"a {header.dtype} tensor of shape {header.shape} runs past the end of the body")
            values = torch.frombuffer(body, dtype=torch.uint8, count=nbytes, offset=position).view(dtype).view(shape)
            position += nbytes
        else:
            values = torch.empty(shape, dtype=dtype, device="cpu")
        snapshots.append(TensorSnapshot(values, *msgspec.structs.astuple(header)[1:]))
    if position != len(body):
        raise FormatError(f"the header describes {position} bytes but the body holds {len(body)}")
    return snapshots
