"""Defines what the training process and the interpreter's process tell each other. It does not import torch."""

from typing import Any, Literal

import msgspec

# By Triton's name: torch's name, and for a floating-point type its fraction bits and its lowest normal exponent.
DTYPES: dict[str, tuple[str, tuple[int, int] | None]] = {
    "int1": ("bool", None),
    **{name: (name, None) for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")},
    "fp8e4nv": ("float8_e4m3fn", (3, -6)),
    "fp8e5": ("float8_e5m2", (2, -14)),
    "fp16": ("float16", (10, -14)),
    "bf16": ("bfloat16", (7, -126)),
    "fp32": ("float32", (23, -126)),
    "fp64": ("float64", (52, -1022)),
}


class Value(msgspec.Struct, frozen=True):
    """An argument of a kernel, or a global that its source names."""

    kind: Literal["plain", "dtype", "import", "function", "tensor", "constexpr", "tuple"]
    # The value itself; a dtype's name; a module and an attribute; or a position in `functions` or `tensors`.
    data: Any = None
    items: "list[Value]" = []


class Function(msgspec.Struct):
    """A kernel, or a function that it calls."""

    name: str
    # Without its decorators.
    source: str
    # It runs while the kernel is compiled, on plain Python values.
    is_constexpr: bool
    names: dict[str, Value]


class TensorInfo(msgspec.Struct, frozen=True):
    """A tensor argument. Its elements lie between two byte offsets of a numbered storage."""

    name: str
    dtype: str
    storage: int
    start: int
    end: int


class Launch(msgspec.Struct, frozen=True, tag=True):
    """The launch that the following runs interpret. The kernel is the first function."""

    functions: list[Function]
    arguments: dict[str, Value]
    tensors: list[TensorInfo]
    grid: tuple[int, int, int]


class Run(msgspec.Struct, frozen=True, tag=True):
    """Asks for some programs to be interpreted, by their positions in the grid."""

    programs: list[int]
    # No further program starts after this time.
    seconds: float
    # Whether results are rounded to their dtypes. Otherwise they stay in fp64.
    rounds: bool = False
    # For a perturbed run: the seed, and by a dtype's name the signed size of the perturbation.
    seed: int = 0
    perturbations: dict[str, float] = {}


class Read(msgspec.Struct, frozen=True, tag=True):
    """Asks for elements of a storage. The answer is their values, as float64 or int64."""

    storage: int
    dtype: str
    # As int64, counted in elements.
    offsets: bytes


class Stores(msgspec.Struct, frozen=True):
    """What a run has left in one tensor. The offsets are sorted, and the arrays are as in `Read`."""

    tensor: int
    dtype: str
    offsets: bytes
    values: bytes
    is_atomic: bool


class Done(msgspec.Struct, frozen=True, tag=True):
    """Ends a run."""

    programs_run: int = 0
    stores: list[Stores] = []
    # The first load or store outside its tensor.
    out_of_bounds: str = ""
    # Why the interpreter cannot run the kernel.
    failure: str = ""
    has_atomics: bool = False
    # What it stores may depend on the order of the programs, as with a lock or a counter.
    depends_on_order: bool = False
    loads_integers: bool = False


def encode(message: Launch | Run | Read | Done) -> bytes:
    """Return a message's bytes."""
    return msgspec.msgpack.encode(message)


def decode(data: bytes) -> Launch | Run | Read | Done:
    """Return the message that `encode` was given."""
    message: Launch | Run | Read | Done = msgspec.msgpack.decode(data, type=Launch | Run | Read | Done)
    return message
