"""Reads one setting, given as Python, TOML or text. A `ValueError` says what was expected."""

import operator
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_ENDLESS = 2**63
_DTYPE = re.compile(r"bool|bfloat16|float(16|32|64|8_\w+)|complex(32|64|128)|u?int(8|16|32|64)")
_BYTES = {"": 1.0, "b": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_DTYPE_ALIASES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}


@dataclass(frozen=True)
class Numbers:
    spans: tuple[range, ...]

    def __contains__(self, number: object) -> bool:
        return any(number in span for span in self.spans)

    def __str__(self) -> str:
        """Text that `numbers` reads back."""
        return ",".join(f"{span[0]}-{span[-1]}" if span.step == 1 else ",".join(map(str, span)) for span in self.spans)


def numbers(value: Any) -> Numbers:
    try:
        spans = tuple(_spans(value))
    except (TypeError, ValueError):
        spans = ()
    if not spans or any(not span or min(span[0], span[-1]) < 0 for span in spans):
        raise ValueError("whole numbers from 0, as in 3, [0, 10] or '0-3,10,100-'")
    return Numbers(spans)


def _spans(value: Any) -> Iterable[range]:
    if isinstance(value, range):
        yield value
    elif isinstance(value, str):
        for part in value.split(","):
            if not (match := re.fullmatch(r"\s*(\d+)\s*(-\s*(\d*))?\s*", part)):
                raise ValueError
            yield range(int(match[1]), int(match[3] or _ENDLESS if match[2] else match[1]) + 1)
    elif isinstance(value, Iterable):
        for item in value:
            yield from _spans(item)
    elif isinstance(value, bool):
        raise TypeError
    else:
        yield range(operator.index(value), operator.index(value) + 1)


def words(value: Any) -> tuple[str, ...]:
    items: list[Any] = (
        value.split(",") if isinstance(value, str) else list(value) if isinstance(value, Iterable) else [None]
    )
    if not all(isinstance(item, str) for item in items):
        raise ValueError("a list of strings, or one string with commas between them")
    return tuple(filter(None, map(str.strip, items)))


def patterns(value: Any) -> tuple[str, ...]:
    if not (found := words(value)):
        raise ValueError("a name or a pattern, or a list of them")
    return found


def operators(value: Any) -> tuple[str, ...]:
    if any(not name.isascii() or " " in name or name.endswith(".") for name in patterns(value)):
        raise ValueError("an operator's name or a pattern, as in gelu or '*mm', or a list of them")
    return patterns(value)


def dtypes(value: Any) -> tuple[str, ...]:
    names = tuple(_DTYPE_ALIASES.get(name, name.removeprefix("torch.")) for name in map(str.lower, words(value)))
    if not all(map(_DTYPE.fullmatch, names)):
        raise ValueError("a dtype, as in float32 or bfloat16, or a list of them")
    return names


def amount(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1e308:
        raise ValueError("a number from 0")
    return float(value)


def text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("some text")
    return value.strip()


def path(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not (name := os.fspath(value)) or "\0" in name:
        raise ValueError("a path")
    return Path(os.path.expanduser(name))


def flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false")
    return value


def switch(value: Any) -> bool:
    """A flag that may also come from the environment."""
    words = {"true": True, "1": True, "false": False, "0": False}
    return flag(words.get(value.lower()) if isinstance(value, str) else value)


def port(value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not 0 <= value < 65536:
        raise ValueError("a number from 0 to 65535")
    return value


def devices(value: Any) -> tuple[str, ...]:
    names = words(value)
    if not names or not all(re.fullmatch(r"cpu|cuda(:\d+)?", name) for name in names):
        raise ValueError("cpu, or GPUs as in cuda:0,cuda:1")
    return names


def one_of(*choices: str) -> Callable[[Any], str]:
    def read(value: Any) -> str:
        if value not in choices:
            raise ValueError(" or ".join(map(repr, choices)))
        return str(value)

    return read


def modules(value: Any) -> tuple[str | Path, ...]:
    names = words(value)
    if not all(name.endswith(".py") or all(map(str.isidentifier, name.split("."))) for name in names):
        raise ValueError("a module's name, or the path of a .py file, or a list of them")
    return tuple(path(name) if name.endswith(".py") else name for name in names)


def share(value: Any) -> float:
    number = _number(value, {"": 1, "%": 0.01})
    if number is None or not 0 < number <= 1:
        raise ValueError("a share above 0 and at most 1, as in 0.02 or '2%'")
    return number


def size(value: Any) -> int:
    number = _number(value, _BYTES)
    if number is None or not 1e6 <= number <= 2**34:
        raise ValueError("a number of bytes from 1 MB to 16 GiB, as in 500_000_000 or '500MB'")
    return round(number)


def quota(value: Any) -> int:
    number = _number(value, _BYTES)
    if number is None or not 0 <= number <= 2**62:
        raise ValueError("a number of bytes from 0, as in 500_000_000 or '500MB'")
    return round(number)


def _number(value: Any, units: dict[str, float]) -> float | None:
    if isinstance(value, int | float):
        return None if isinstance(value, bool) else float(min(value, 2**64))
    match = (
        re.fullmatch(r"\s*(\d*\.?\d+(?:e[-+]?\d+)?)\s*([a-z%]*)\s*", value.lower()) if isinstance(value, str) else None
    )
    return float(match[1]) * units[match[2]] if match and match[2] in units else None
