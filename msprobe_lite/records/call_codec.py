"""A call's bytes. Decoding can only build tensors and the constants in closed tables."""

import ctypes
import math
import struct
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import msgspec
import torch
from msgspec.msgpack import Ext

from msprobe_lite.records.body import (
    PREFIX,
    Bytes,
    FormatError,
    Kind,
    pack,
    padding,
    read_prefix,
    read_raw_header,
)
from msprobe_lite.records.bounds import MAX_MESSAGE_BYTES
from msprobe_lite.records.call import (
    DTYPES,
    Blank,
    Call,
    DeviceName,
    Piece,
    Snapshot,
    Whole,
    map_leaves,
    short_name,
    stored_shape,
)
from msprobe_lite.records.escaping import to_msgpack
from msprobe_lite.records.origin import Device, Heading, Rerun
from msprobe_lite.records.result import Result, Status

MAX_TENSORS = 1 << 16
MAX_PIECES = 4096
MAX_DIMENSIONS = 64
MAX_NESTING = 8

_TENSOR, _CONSTANT, _DEVICE, _COMPLEX, _BLANK = 1, 2, 3, 4, 5
_INDEX, _PAIR = struct.Struct(">I"), struct.Struct(">dd")
_FORMATS = (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d)
_CONSTANTS = {short_name(constant): constant for constant in (*DTYPES.values(), *_FORMATS, torch.strided)}
_Size = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
_Sizes = Annotated[tuple[_Size, ...], msgspec.Meta(max_length=MAX_DIMENSIONS)]


class _BlankSpec(msgspec.Struct, frozen=True, array_like=True):
    dtype: str
    shape: _Sizes
    strides: _Sizes
    offset: _Size
    storage: int
    device: str


class _TensorSpec(_BlankSpec, frozen=True, array_like=True):
    conj: bool
    neg: bool
    requires_grad: bool


_Spec = TypeVar("_Spec", bound=_BlankSpec)


class _PieceHeader(msgspec.Struct, frozen=True):
    arguments: dict[str, Any]
    result: Any
    changed: dict[str, Any]
    indices: dict[str, Any]
    wholes: dict[str, Whole]


class _CallHeader(Heading, frozen=True, kw_only=True):
    device: Device
    tensors: list[_TensorSpec]
    arguments: dict[str, Any]
    result: Any
    changed: dict[str, Any]
    unrecorded: str = ""
    trampled: dict[str, int] = msgspec.field(default_factory=dict)
    earlier_draw: Any = None
    start_of_draw: Any = None
    rerun: Rerun | None = None
    verdict: Result | None = None
    pieces: tuple[_PieceHeader, ...] = ()
    outline: dict[str, Any] = msgspec.field(default_factory=dict)
    defaults: dict[str, Any] = msgspec.field(default_factory=dict)


# The fields of a call in which tensors may lie, and those that go into the header as they are.
_NESTED = ("arguments", "result", "changed", "earlier_draw", "start_of_draw", "outline", "defaults")
_NESTED_IN_PIECE = ("arguments", "result", "changed", "indices")
_PLAIN = ("op", "origin", "signature", "device", "unrecorded", "trampled", "rerun", "verdict", "share")


def is_plain_value(value: object) -> bool:
    """Whether the format can carry this argument or result, tensors and devices aside."""
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return short_name(value) in _CONSTANTS
    return value is None or isinstance(value, bool | int | float | complex | str)


def encode_call(call: Call, sequence: int) -> list[Bytes]:
    """The body in parts. The tensors' memory is shared, not copied."""
    numbers: dict[Snapshot, int] = {}

    def to_wire(value: Any) -> Any:
        if isinstance(value, Snapshot):
            return Ext(_TENSOR, _INDEX.pack(numbers.setdefault(value, len(numbers))))
        if isinstance(value, Blank):
            return Ext(_BLANK, msgspec.msgpack.encode(_spec_of(value, _BlankSpec)))
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return Ext(_CONSTANT, short_name(value).encode())
        if isinstance(value, DeviceName):
            return Ext(_DEVICE, value.type.encode())
        if isinstance(value, complex):
            return Ext(_COMPLEX, _PAIR.pack(value.real, value.imag))
        return value

    nested = _mapped(to_wire, call, _NESTED)
    nested["pieces"] = tuple(
        _PieceHeader(**_mapped(to_wire, piece, _NESTED_IN_PIECE), wholes=piece.wholes) for piece in call.pieces
    )
    specs = [_spec_of(snapshot, _TensorSpec) for snapshot in numbers]
    header = _CallHeader(tensors=specs, **nested, **{name: getattr(call, name) for name in _PLAIN})
    parts: list[Bytes] = [pack(Kind.CALL, sequence, to_msgpack(header))]
    size = len(parts[0])
    for snapshot in numbers:
        if snapshot.nbytes:
            parts += [bytes(padding(size)), memory_of(snapshot)]
            size += padding(size) + snapshot.nbytes
    return parts


def decode_call(body: bytearray) -> Call:
    """The tensors of the call are views of `body`."""
    prefix = read_prefix(body)
    if prefix.kind is not Kind.CALL:
        raise FormatError("a message arrived where a call was due")
    header = read_raw_header(body, _CallHeader)
    _require_within_limits(header)
    snapshots, position = [], PREFIX.size + prefix.header_bytes
    for spec in header.tensors:
        snapshot, position = _read_tensor(spec, body, position)
        snapshots.append(snapshot)
    if position != len(body):
        raise FormatError(f"the header describes {position} bytes but the body holds {len(body)}")

    def from_wire(value: Any, depth: int = 0) -> Any:
        if value is None or isinstance(value, int | float | str):
            return value
        if depth > MAX_NESTING:
            raise FormatError(f"the call's values are nested too deeply; the limit is {MAX_NESTING}")
        if isinstance(value, list):
            return [from_wire(item, depth + 1) for item in value]
        if isinstance(value, dict) and all(isinstance(name, str) for name in value):
            return {name: from_wire(item, depth + 1) for name, item in value.items()}
        if not isinstance(value, Ext):
            raise LookupError(type(value).__name__)
        data = bytes(value.data)
        if value.code == _TENSOR:
            return snapshots[_INDEX.unpack(data)[0]]
        if value.code == _BLANK:
            spec = msgspec.msgpack.decode(data, type=_BlankSpec)
            return Blank(_dtype_of(spec), *msgspec.structs.astuple(spec)[1:])
        if value.code == _COMPLEX:
            return complex(*_PAIR.unpack(data))
        return {_CONSTANT: _CONSTANTS.__getitem__, _DEVICE: DeviceName}[value.code](data.decode())

    try:
        nested = {name: from_wire(getattr(header, name)) for name in _NESTED}
        pieces = [
            Piece(**{name: from_wire(getattr(piece, name)) for name in _NESTED_IN_PIECE}, wholes=piece.wholes)
            for piece in header.pieces
        ]
    except (LookupError, struct.error, UnicodeDecodeError, msgspec.DecodeError) as error:
        raise FormatError(f"the call holds a value that this version does not know: {error}") from None
    tables = [nested["changed"], *(table for piece in pieces for table in (piece.changed, piece.indices))]
    if not all(isinstance(value, Snapshot) for table in tables for value in table.values()):
        raise FormatError("a changed argument or an index is not a tensor")
    return Call(**nested, pieces=tuple(pieces), **{name: getattr(header, name) for name in _PLAIN})


def _require_within_limits(header: _CallHeader) -> None:
    wholes = [whole for piece in header.pieces for whole in piece.wholes.values()]
    verdict = header.verdict
    counts = (
        ("tensors", len(header.tensors) + len(header.trampled), MAX_TENSORS),
        ("pieces", len(header.pieces), MAX_PIECES),
        ("dimensions", max((len(whole.shape) for whole in wholes), default=0), MAX_DIMENSIONS),
        ("bytes of verdict", len(msgspec.msgpack.encode(verdict)), MAX_MESSAGE_BYTES),
    )
    for what, count, limit in counts:
        if count > limit:
            raise FormatError(f"the call has {count:,} {what}; the limit is {limit:,}")
    if verdict is None:
        return
    if (verdict.op, verdict.origin) != (header.op, header.origin):
        raise FormatError("the call carries the verdict of another")
    if verdict.status is Status.ERROR and all(output.status is not Status.ERROR for output in verdict.outputs):
        raise FormatError("the call's verdict is `error`, but that of none of its outputs")


def _mapped(function: Callable[[Any], Any], record: object, fields: tuple[str, ...]) -> dict[str, Any]:
    return {name: map_leaves(function, getattr(record, name)) for name in fields}


def _spec_of(tensor: Snapshot | Blank, kind: type[_Spec]) -> _Spec:
    return kind(short_name(tensor.dtype), *(getattr(tensor, name) for name in kind.__struct_fields__[1:]))


def memory_of(snapshot: Snapshot) -> memoryview:
    # Not through NumPy: it has no bfloat16, and an old torch cannot talk to a new NumPy.
    memory = (ctypes.c_ubyte * snapshot.nbytes).from_address(snapshot.values.data_ptr())
    memory.owner = snapshot.values  # type: ignore[attr-defined]
    return memoryview(memory).cast("B")


def _dtype_of(spec: _BlankSpec) -> torch.dtype:
    """Raises unless such a tensor can exist."""
    if spec.dtype not in DTYPES:
        raise FormatError(f"torch {torch.__version__} has no dtype {spec.dtype!r}")
    if len(spec.shape) != len(spec.strides) or math.prod(max(size, 1) for size in spec.shape) >= 2**62:
        raise FormatError(f"no tensor has shape {spec.shape} and strides {spec.strides}")
    return DTYPES[spec.dtype]


def _read_tensor(spec: _TensorSpec, body: bytearray, position: int) -> tuple[Snapshot, int]:
    dtype, shape = _dtype_of(spec), stored_shape(spec.shape, spec.strides)
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes == 0:
        values = torch.empty(shape, dtype=dtype, device="cpu")
    else:
        position += padding(position)
        if position + nbytes > len(body):
            raise FormatError(f"a {spec.dtype} tensor of shape {spec.shape} runs past the end of the body")
        values = torch.frombuffer(body, dtype=torch.uint8, count=nbytes, offset=position).view(dtype).view(shape)
    return Snapshot(values, *msgspec.structs.astuple(spec)[1:]), position + nbytes
