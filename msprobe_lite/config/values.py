"""Reads one setting, given as Python, TOML or text. A `ValueError` says what was expected."""

import operator
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msprobe_lite.util.text import halfwidth, split_list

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
        for part in split_list(halfwidth(value)) or [""]:
            if not (match := re.fullmatch(r"(\d+)\s*((?:--?|~)\s*(\d*))?", part)):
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
    """Read a list of names as they were typed. A name that has a comma in it can be given as an item of a list."""
    items: list[Any] = (
        split_list(value) if isinstance(value, str) else list(value) if isinstance(value, Iterable) else [None]
    )
    if not all(isinstance(item, str) for item in items):
        raise ValueError("a list of strings, or one string with commas between them")
    return tuple(filter(None, map(str.strip, items)))


def halfwidth_words(value: Any) -> tuple[str, ...]:
    """Read a list of names that have no commas and no full-width characters of their own."""
    return tuple(word for item in words(value) for word in split_list(halfwidth(item)))


def patterns(value: Any) -> tuple[str, ...]:
    if not (found := words(value)):
        raise ValueError("a name or a pattern, or a list of them")
    return found


def operators(value: Any) -> tuple[str, ...]:
    # An input method types two dashes for an underscore. A comma in brackets belongs to the pattern.
    typed = (halfwidth(item).replace("--", "_") for item in patterns(value))
    names = tuple(name for item in typed for name in ([item] if "[" in item else split_list(item)))
    if not names or any(not name.isascii() or " " in name or name.endswith(".") for name in names):
        raise ValueError("an operator's name or a pattern, as in gelu or '*mm', or a list of them")
    return names


def dtypes(value: Any) -> tuple[str, ...]:
    names = tuple(
        _DTYPE_ALIASES.get(name, name.removeprefix("torch.")) for name in map(str.lower, halfwidth_words(value))
    )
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


def address(value: Any) -> str:
    """Read a host, or HOST:PORT. Input methods often put a space after the colon."""
    return re.sub(r"\s*:\s*", ":", text(halfwidth(text(value))))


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
    return flag(words.get(halfwidth(value).strip().lower()) if isinstance(value, str) else value)


def port(value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not 0 <= value < 65536:
        raise ValueError("a number from 0 to 65535")
    return value


def devices(value: Any) -> tuple[str, ...]:
    names = halfwidth_words(value)
    if not names or not all(re.fullmatch(r"cpu|cuda(:\d+)?", name) for name in names):
        raise ValueError("cpu, or GPUs as in cuda:0,cuda:1")
    return names


def one_of(*choices: str) -> Callable[[Any], str]:
    def read(value: Any) -> str:
        if (choice := halfwidth(value).strip() if isinstance(value, str) else value) not in choices:
            raise ValueError(" or ".join(map(repr, choices)))
        return str(choice)

    return read


def modules(value: Any) -> tuple[str | Path, ...]:
    # A file keeps its name as it was typed, and may have a comma in it.
    parts = (part for item in words(value) for part in ([item] if os.path.exists(item) else split_list(item)))
    names = [part if part.endswith(".py") else halfwidth(part) for part in parts]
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
    typed = halfwidth(value).lower() if isinstance(value, str) else ""
    match = re.fullmatch(r"\s*(\d*\.?\d+(?:e[-+]?\d+)?)\s*([a-z%]*)\s*", typed)
    return float(match[1]) * units[match[2]] if match and match[2] in units else None
