"""The types of option values. Each has its limits, and a parser for the ways in which people write it.

A parser takes a Python value, a TOML value or text, and raises `ValueError` or `TypeError` if it cannot read it.
"""

import operator
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from msprobe_lite.config.schema import Syntax, plain_word
from msprobe_lite.util.text import split_list, to_halfwidth

# The last number of a range such as "100-".
_OPEN_END = 2**63
_RANGE = re.compile(r"(\d+)\s*((?:--?|~)\s*(\d*))?")
_QUANTITY = re.compile(r"(\d*\.?\d+(?:e[-+]?\d+)?)\s*([a-z%]*)")
_BYTE_UNITS = {"": 1, "b": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_SHARE_UNITS = {"": 1, "%": 0.01}
_AGE_UNITS = {"s": 1.0, "min": 60, "h": 3600, "d": 86_400, "day": 86_400, "days": 86_400, "w": 7 * 86_400}
_DTYPE = re.compile(r"bool|bfloat16|float(16|32|64|8_\w+)|complex(32|64|128)|u?int(8|16|32|64)")
_DTYPE_ALIASES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
_SHAPE = re.compile(r"[0-9]{1,12}(x[0-9]{1,12}){0,7}")
_SWITCH_WORDS = {"true": True, "1": True, "false": False, "0": False}


@dataclass(frozen=True)
class NumberRanges:
    """A set of steps or ranks, kept as ranges because it may have no end."""

    ranges: tuple[range, ...]

    @classmethod
    def parse(cls, value: Any) -> "NumberRanges":
        """Read a number, a `range`, text such as "0-3,10,100-", or a collection of those."""
        ranges = tuple(_ranges(value))
        if not ranges or any(not each or min(each[0], each[-1]) < 0 for each in ranges):
            raise ValueError(value)
        return cls(ranges)

    def __contains__(self, number: object) -> bool:
        return any(number in each for each in self.ranges)

    def __str__(self) -> str:
        """Return text that `parse` reads back."""
        return ",".join(f"{each[0]}-{each[-1]}" if each.step == 1 else ",".join(map(str, each)) for each in self.ranges)


def _ranges(value: Any) -> Iterator[range]:
    if isinstance(value, range):
        yield value
    elif isinstance(value, str):
        for part in split_list(to_halfwidth(value)) or [""]:
            first, is_range, last = _fullmatch(_RANGE, part).groups()
            yield range(int(first), int((last or _OPEN_END) if is_range else first) + 1)
    elif isinstance(value, Iterable):
        for item in value:
            yield from _ranges(item)
    elif isinstance(value, bool):
        raise TypeError(value)
    else:
        yield range(operator.index(value), operator.index(value) + 1)


def _fullmatch(pattern: re.Pattern[str], text: str) -> re.Match[str]:
    if not (match := pattern.fullmatch(text)):
        raise ValueError(text)
    return match


def _quantity(value: Any, units: dict[str, float]) -> float:
    """Read a number, or text with a number and one of the units."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return float(value)
    number, unit = _fullmatch(_QUANTITY, str.lower(plain_word(value))).groups()
    if unit not in units:
        raise ValueError(unit)
    return float(number) * units[unit]


def _bytes(value: Any) -> int:
    return round(_quantity(value, _BYTE_UNITS))


def _in_gigabytes(nbytes: int) -> str:
    return f"{nbytes / 1e9:g}GB"


def _switch(value: Any) -> bool:
    parsed = _SWITCH_WORDS.get(plain_word(value).lower()) if isinstance(value, str) else value
    if not isinstance(parsed, bool):
        raise ValueError(value)
    return parsed


def _address(value: Any) -> str:
    """Read a host, or HOST:PORT. Input methods often put a space after the colon."""
    return re.sub(r"\s*:\s*", ":", plain_word(value))


def _path(value: Any) -> Path:
    if not (name := os.fspath(value)) or "\0" in name:
        raise ValueError(value)
    return Path(os.path.expanduser(name))


def _names(value: Any) -> tuple[str, ...]:
    """Read a list of names as they were typed. A name that has a comma in it can be given as an item of a list."""
    return tuple(filter(None, map(str.strip, split_list(value) if isinstance(value, str) else value)))


def ascii_names(value: Any) -> tuple[str, ...]:
    """Read a list of names that have no commas and no full-width characters of their own."""
    return tuple(name for item in _names(value) for name in split_list(to_halfwidth(item)))


def _operator_patterns(value: Any) -> tuple[str, ...]:
    # An input method types two dashes for an underscore. A comma in brackets belongs to the pattern.
    typed = (to_halfwidth(item).replace("--", "_") for item in _names(value))
    patterns = tuple(pattern for item in typed for pattern in ([item] if "[" in item else split_list(item)))
    if any(not pattern.isascii() or " " in pattern or pattern.endswith(".") for pattern in patterns):
        raise ValueError(value)
    return patterns


def _dtypes(value: Any) -> tuple[str, ...]:
    names = (_DTYPE_ALIASES.get(name, name.removeprefix("torch.")) for name in map(str.lower, ascii_names(value)))
    return tuple(_fullmatch(_DTYPE, name)[0] for name in names)


def _one_dtype(value: Any) -> str:
    (name,) = _dtypes(value)
    return name


def _dtype_groups(value: Any) -> tuple[tuple[str, ...], ...]:
    return tuple(_dtypes(group.split("+")) for group in ascii_names(value))


def _shapes(value: Any) -> tuple[tuple[int, ...], ...]:
    names = (name.lower().replace("\N{MULTIPLICATION SIGN}", "x") for name in ascii_names(value))
    return tuple(tuple(map(int, _fullmatch(_SHAPE, name)[0].split("x"))) for name in names)


def _modules(value: Any) -> tuple[str, ...]:
    # A file keeps its name as it was typed, and may have a comma in it.
    parts = (part for item in _names(value) for part in ([item] if os.path.exists(item) else split_list(item)))
    names = tuple(part if part.endswith(".py") else to_halfwidth(part) for part in parts)
    if not all(name.endswith(".py") or all(map(str.isidentifier, name.split("."))) for name in names):
        raise ValueError(value)
    return tuple(str(_path(name)) if name.endswith(".py") else name for name in names)


def _resolve_modules(names: tuple[str, ...], folder: Path) -> tuple[str, ...]:
    return tuple(str(folder / name) if name.endswith(".py") else name for name in names)


NOT_EMPTY = Meta(min_length=1)

# Numbers
Port = Annotated[int, Meta(ge=0, le=65535), Syntax("a number from 0 to 65535", plain_word)]
Rank = Annotated[int, Syntax("a whole number", plain_word)]
NonNegative = Annotated[float, Meta(ge=0, lt=1e308), Syntax("a number from 0")]
Share = Annotated[
    float,
    Meta(gt=0, le=1),
    Syntax(
        "a fraction above 0 and at most 1, as in 0.02 or '2%'",
        lambda value: _quantity(value, _SHARE_UNITS),
        show="{:.0%}".format,
    ),
]
Bytes = Annotated[
    int,
    Meta(ge=0, le=2**62),
    Syntax("a number of bytes from 0, as in 500_000_000 or '500MB'", _bytes, show=_in_gigabytes),
]
# In seconds. The unit is required, and `m` is none, because it could mean minutes or months.
Age = Annotated[
    float,
    Meta(ge=0, le=1e12),
    Syntax("a number with one of the units s, min, h, d and w, as in 30d", lambda value: _quantity(value, _AGE_UNITS)),
]
StepBytes = Annotated[
    int,
    Meta(ge=10**6, le=2**34),
    Syntax("a number of bytes from 1 MB to 16 GiB, as in 500_000_000 or '500MB'", _bytes, show=_in_gigabytes),
]
Numbers = Annotated[NumberRanges, Syntax("whole numbers from 0, as in 3, [0, 10] or '0-3,10,100-'", NumberRanges.parse)]
# A `bool` that may also come from the environment.
Switch = Annotated[bool, Syntax("true or false", _switch)]

# Text
Text = Annotated[str, NOT_EMPTY, Syntax("some text", str.strip)]
AsciiText = Annotated[str, NOT_EMPTY, Syntax("some text", plain_word)]
# Of a device, a function or a fault. Its user looks it up, and takes an empty name for none.
Name = Annotated[str, Syntax("a name", plain_word)]
Address = Annotated[str, NOT_EMPTY, Syntax("a name or an address", _address)]
UserPath = Annotated[Path, Syntax("a path", _path, resolve=lambda path, folder: folder / path)]
Dtype = Annotated[str, Syntax("one dtype, as in int64", _one_dtype)]

# Lists
_LIST = "a list of strings, or one string with commas between them"
Patterns = Annotated[tuple[str, ...], Syntax(_LIST, _names)]
AsciiNames = Annotated[tuple[str, ...], Syntax(_LIST, ascii_names)]
ModulePatterns = Annotated[tuple[str, ...], NOT_EMPTY, Syntax("a name or a pattern, or a list of them", _names)]
OperatorPatterns = Annotated[
    tuple[str, ...],
    NOT_EMPTY,
    Syntax("an operator's name or a pattern, as in gelu or '*mm', or a list of them", _operator_patterns),
]
Devices = Annotated[
    tuple[Annotated[str, Meta(pattern=r"^(cpu|cuda(:\d+)?)$")], ...],
    NOT_EMPTY,
    Syntax("cpu, or GPUs as in cuda:0,cuda:1", ascii_names),
]
PythonModules = Annotated[
    tuple[str, ...],
    Syntax("a module's name, or the path of a .py file, or a list of them", _modules, resolve=_resolve_modules),
]
Dtypes = Annotated[tuple[str, ...], Syntax("a dtype, as in float32 or bfloat16, or a list of them", _dtypes)]
# Each group is one dtype, or one for each operand in turn.
DtypeGroups = Annotated[
    tuple[Annotated[tuple[str, ...], NOT_EMPTY], ...],
    NOT_EMPTY,
    Syntax("dtypes, as in float32 or bf16, or pairs of them, as in float32+bfloat16", _dtype_groups),
]
Shapes = Annotated[tuple[tuple[int, ...], ...], NOT_EMPTY, Syntax("shapes, as in '4096' or '17x33'", _shapes)]
