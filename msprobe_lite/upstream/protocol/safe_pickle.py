"""Reads upstream's pickles without unpickling them.

The opcodes are interpreted here, and a global is only used as a key into the tables below. A pickle cannot cause an
import or a call. The result holds plain values and descriptions of tensors. This module needs no torch.
"""

import io
import pickletools
import struct
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from msprobe_lite.errors import FormatError
from msprobe_lite.records.codec.envelope import Bytes

# One tensor needs about 40 opcodes.
MAX_OPCODES = 1 << 22
ZIP_MAGIC = b"PK\x03\x04"


@dataclass(eq=False)
class PickledStorage:
    """The bytes of a tensor's storage."""

    # None for raw bytes.
    dtype: str | None
    data: bytearray


@dataclass(frozen=True, eq=False)
class PickledTensor:
    """The description of a tensor. Whether it fits its storage is checked when the tensor is built."""

    storage: PickledStorage
    dtype: str | None
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    conj: bool = False
    neg: bool = False


@dataclass(frozen=True)
class Constant:
    """A dtype, a layout or a memory format, by its name in torch."""

    name: str


@dataclass(frozen=True)
class AnyDevice:
    """A device argument. Upstream moves everything to the CPU, so the original device is unknown."""


@dataclass(frozen=True)
class ApiData:
    """One call, with the fields of upstream's class of this name."""

    # The release of the client. Only 1.0.3 sends gradients under the names of forward calls.
    release: str
    name: str
    args: Any
    kwargs: Any
    result: Any
    step: Any
    rank: Any


@dataclass(frozen=True)
class _Constructor:
    """A function of ours that stands for a global which the pickle calls."""

    make: Callable[..., Any]


@dataclass(frozen=True)
class _NumberType:
    """A NumPy dtype, as a format character of `struct`."""

    code: str


def _tensor(
    storage: PickledStorage, offset: int, shape: Any, strides: Any, _grad: Any, _hooks: Any, bits: Any = None
) -> Any:
    bits = bits or {}
    return PickledTensor(storage, storage.dtype, offset, shape, strides, bool(bits.get("conj")), bool(bits.get("neg")))


def _typed_tensor(
    storage: PickledStorage, offset: int, shape: Any, strides: Any, _grad: Any, _hooks: Any, dtype: Any
) -> Any:
    return PickledTensor(storage, dtype.name, offset, shape, strides)


def _constant(name: str) -> Constant:
    return Constant(name.removeprefix("torch."))


def _complex(real: float, imaginary: float) -> complex:
    return complex(float(real), float(imaginary))


def _legacy_storage(data: bytes) -> PickledStorage:
    """Read a storage in torch's old format, which plain `pickle` writes: five pickles, a length, and the bytes."""
    stream, dtypes = io.BytesIO(data), []
    for _ in range(5):
        _Interpreter(lambda _kind, dtype, *_: dtypes.append(dtype), _STORAGE_TYPES, 64).run(stream)
    (dtype,) = dtypes
    return PickledStorage(dtype.name or None, bytearray(memoryview(data)[stream.tell() + 8 :]))


_UPSTREAM_PACKAGE = "msprobe.pytorch.api_accuracy_checker"
_STORAGE_DTYPES = """
    Bool:bool Byte:uint8 Char:int8 Short:int16 Int:int32 Long:int64 Half:float16 BFloat16:bfloat16 Float:float32
    Double:float64 ComplexFloat:complex64 ComplexDouble:complex128
"""
_STORAGE_TYPES: dict[str, Any] = {"torch.storage.UntypedStorage": Constant("")} | {
    f"torch.{kind}Storage": Constant(dtype) for kind, dtype in (pair.split(":") for pair in _STORAGE_DTYPES.split())
}
_CONSTANTS = """
    uint16 uint32 uint64 complex32 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu
    contiguous_format preserve_format channels_last channels_last_3d
"""
_NUMBER_TYPES = dict(
    zip(["b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"], "?bhiqBHIQefd", strict=True)
)
_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    f"{_UPSTREAM_PACKAGE}.tensor_transport_layer.attl.ApiData": partial(ApiData, "1.0.3"),
    f"{_UPSTREAM_PACKAGE}.common.utils.ApiData": partial(ApiData, "8.1.2"),
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _typed_tensor,
    "torch._utils._rebuild_parameter": lambda tensor, _grad, _hooks: tensor,
    # A tensor that was saved from an NPU has that chip's format as one more argument.
    "torch_npu.utils.storage._rebuild_npu_tensor": lambda *arguments: _tensor(*arguments[:6]),
    "torch_npu.npu._format.Format": lambda _code: None,
    "torch.storage._load_from_bytes": _legacy_storage,
    "torch.serialization._get_layout": _constant,
    "torch.device": lambda *_: AnyDevice(),
    "torch.Size": lambda sizes: sizes,
    "collections.OrderedDict": dict,
    "builtins.slice": slice,
    "builtins.complex": _complex,
    "_codecs.encode": lambda text, _encoding: text.encode("latin-1"),
    "numpy.dtype": lambda code, *_: _NumberType(_NUMBER_TYPES[code if isinstance(code, str) else ""]),
    "numpy.core.multiarray.scalar": lambda kind, data: struct.unpack(f"<{kind.code}", data)[0],
}
GLOBALS: dict[str, Any] = {
    **_STORAGE_TYPES,
    **{f"torch.{each.name}": each for each in _STORAGE_TYPES.values() if each.name},
    **{f"torch.{name}": Constant(name) for name in _CONSTANTS.split()},
    **{name: _Constructor(make) for name, make in _CONSTRUCTORS.items()},
    "builtins.Ellipsis": ...,
}
_MODULE_ALIASES = {"__builtin__": "builtins", "numpy._core.multiarray": "numpy.core.multiarray"}

_LITERALS = frozenset(
    [
        "BININT",
        "BININT1",
        "BININT2",
        "LONG1",
        "BINFLOAT",
        "BINUNICODE",
        "SHORT_BINUNICODE",
        "BINBYTES",
        "SHORT_BINBYTES",
        "BINBYTES8",
    ]
)
_NEW_VALUES: dict[str, Callable[[], Any]] = {
    "NONE": lambda: None,
    "NEWTRUE": lambda: True,
    "NEWFALSE": lambda: False,
    "EMPTY_TUPLE": tuple,
    "EMPTY_LIST": list,
    "EMPTY_DICT": dict,
}
# How many values each opcode pops. None means all since the last mark.
_POP_COUNTS = {"TUPLE": None, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "APPENDS": None, "SETITEMS": None}
_POP_COUNTS |= dict.fromkeys(("SETITEM", "STACK_GLOBAL", "REDUCE", "NEWOBJ"), 2) | {"BINPERSID": 1, "BUILD": 1}


class _Interpreter:
    """Runs the pickle opcodes that tensors and plain values need, and refuses all others."""

    def __init__(self, storage: Callable[..., Any] | None, allowed_globals: dict[str, Any], max_opcodes: int) -> None:
        self._storage, self._globals, self._max_opcodes = storage, allowed_globals, max_opcodes
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def run(self, stream: io.BytesIO) -> Any:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
            if count > self._max_opcodes:
                raise FormatError(f"its pickle is too long; the limit is {self._max_opcodes:,} opcodes")
            self._step(opcode.name, argument)
        return self._stack.pop()

    def _step(self, opcode: str, argument: Any) -> None:
        stack = self._stack
        if opcode in _LITERALS:
            stack.append(argument)
        elif opcode in _NEW_VALUES:
            stack.append(_NEW_VALUES[opcode]())
        elif opcode in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            self._memo[len(self._memo) if argument is None else argument] = stack[-1]
        elif opcode in ("BINGET", "LONG_BINGET"):
            stack.append(self._memo[argument])
        elif opcode == "MARK":
            self._marks.append(len(stack))
        elif opcode == "GLOBAL":
            stack.append(self._global(*argument.split(" ", 1)))
        elif opcode in _POP_COUNTS:
            count = _POP_COUNTS[opcode]
            start = self._marks.pop() if count is None else len(stack) - count
            values, stack[start:] = stack[start:], []
            self._combine(opcode, values)
        elif opcode not in ("PROTO", "FRAME", "STOP"):
            raise FormatError(f"its pickle uses the opcode {opcode}, which no tensor or plain value needs")

    def _combine(self, opcode: str, values: list[Any]) -> None:
        stack = self._stack
        if opcode.startswith("TUPLE"):
            stack.append(tuple(values))
        elif opcode.startswith("APPEND"):
            list.extend(stack[-1], values)
        elif opcode.startswith("SETITEM"):
            if not all(isinstance(key, str) for key in values[::2]):  # hashing deeply nested tuples can take forever
                raise FormatError("its pickle holds a dict whose keys are not text")
            dict.update(stack[-1], zip(values[::2], values[1::2], strict=True))
        elif opcode == "STACK_GLOBAL":
            stack.append(self._global(*values))
        elif opcode == "BINPERSID" and self._storage:
            stack.append(self._storage(*values[0]))
        elif opcode in ("REDUCE", "NEWOBJ") and isinstance(values[0], _Constructor):
            stack.append(values[0].make(*values[1]))
        elif not (opcode == "BUILD" and isinstance(stack[-1], _NumberType)):
            raise ValueError(f"{opcode} is out of place")

    def _global(self, module: Any, name: Any) -> Any:
        if not (isinstance(module, str) and isinstance(name, str)):
            raise TypeError("a global is not named by text")
        if (key := f"{_MODULE_ALIASES.get(module, module)}.{name}") not in self._globals:
            raise FormatError(f"its pickle names {key[:200]}, which is not a tensor or a plain value, so it is refused")
        return self._globals[key]


def _from_archive(data: Bytes) -> Any:
    archive = zipfile.ZipFile(io.BytesIO(data))
    entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    # Entries that are deflated or overlap could make much out of little. torch writes neither.
    if any(entry.compress_type for entry in entries.values()) or sum(e.file_size for e in entries.values()) > len(data):
        raise FormatError("its archive is compressed")
    if "byteorder" in entries and archive.read(entries["byteorder"]) != b"little":
        raise FormatError("it was saved on a big-endian machine")
    storages: dict[str, PickledStorage] = {}

    def storage(_kind: Any, dtype: Constant, key: str, *_: Any) -> PickledStorage:
        if (name := "data/" + key) not in storages:
            storages[name] = PickledStorage(dtype.name or None, bytearray(archive.read(entries[name])))
        return storages[name]

    return _Interpreter(storage, GLOBALS, MAX_OPCODES).run(io.BytesIO(archive.read(entries["data.pkl"])))


def read_pickle(data: Bytes) -> Any:
    """Return the content of a file that `torch.save` or `pickle.dump` wrote, or raise `FormatError`."""
    try:
        if data[: len(ZIP_MAGIC)] == ZIP_MAGIC:
            return _from_archive(data)
        return _Interpreter(None, GLOBALS, MAX_OPCODES).run(io.BytesIO(data))
    except (FormatError, MemoryError):
        raise
    except Exception as error:
        detail = str(error)[:120] if isinstance(error, zipfile.BadZipFile) else type(error).__name__
        raise FormatError(f"its pickle is damaged or cut short ({detail})") from None
