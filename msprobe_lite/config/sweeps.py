"""The TOML file of a sweep."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msprobe_lite.config import values
from msprobe_lite.config.errors import MsprobeError
from msprobe_lite.config.file import Readers, _parse, _suggestion, read_settings
from msprobe_lite.util.text import halfwidth

_LAYOUTS = ("contiguous", "transposed", "strided", "offset", "expanded", "channels_last")
_DRAWS = ("normal", "mask", "probabilities")


def dtypes(value: Any) -> tuple[str, ...]:
    try:
        groups = [values.dtypes(name.split("+")) for name in values.halfwidth_words(value)]
    except ValueError:
        groups = []
    if not groups or not all(groups):
        raise ValueError("dtypes, as in float32 or bf16, or pairs of them, as in float32+bfloat16")
    return tuple("+".join(group) for group in groups)


def shapes(value: Any) -> tuple[tuple[int, ...], ...]:
    try:
        names = tuple(name.lower().replace("\N{MULTIPLICATION SIGN}", "x") for name in values.halfwidth_words(value))
    except ValueError:
        names = ()
    if not names or not all(re.fullmatch(r"[0-9]{1,12}(x[0-9]{1,12}){0,7}", name) for name in names):
        raise ValueError("shapes, as in '4096' or '17x33'")
    return tuple(tuple(map(int, name.split("x"))) for name in names)


def _layouts(value: Any) -> tuple[str, ...]:
    if not (names := values.halfwidth_words(value)) or set(names) - set(_LAYOUTS):
        raise ValueError(f"some of {', '.join(_LAYOUTS)}")
    return names


def _such_that(holds: Callable[[Any], Any], expected: str) -> Callable[[Any], Any]:
    def read(value: Any) -> Any:
        if not holds(value):
            raise ValueError(expected)
        return value

    return read


def _is_letter(value: Any) -> bool:
    return isinstance(value, str) and re.fullmatch("[a-h]", value) is not None


def _are_sizes(value: Any) -> bool:
    return isinstance(value, list) and all(_is_letter(size) or (type(size) is int and size >= 0) for size in value)


def _are_numbers(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(number, int | float) for number in value)


def _is_range(value: Any) -> bool:
    if not isinstance(value, list) or len(value) != 2:
        return False
    numbers = [end for end in value if not _is_letter(end)]
    return all(type(end) in (int, float) and abs(end) < 1e18 for end in numbers) and numbers == sorted(numbers)


def _dtype(value: Any) -> str:
    if len(names := values.dtypes(value)) != 1:
        raise ValueError("one dtype, as in int64")
    return names[0]


_SIZES = _such_that(_are_sizes, "a list of sizes, each a number or a letter from a to h, as in ['a', 128]")
_SWEEP: Readers = {
    "name": values.text,
    "call": lambda value: halfwidth(values.text(value)),
    "arguments": _such_that(lambda value: isinstance(value, list), "a list, as in [{}, {}] for two tensors"),
    "keywords": _such_that(lambda value: isinstance(value, dict), "a table, as in { dim = -1 }"),
    "dtypes": dtypes,
    "shapes": shapes,
    "layouts": _layouts,
    "special_values": values.flag,
    "backward": values.flag,
}
_ARGUMENT: Readers = {
    "shape": _SIZES,
    "dtype": _dtype,
    "values": _such_that(lambda value: value in _DRAWS or _are_numbers(value), f"numbers, or {' or '.join(_DRAWS)}"),
    "scale": values.amount,
    "between": _such_that(_is_range, "a lower and an upper end, as in [0.5, 2] or [0, 'b']"),
    "gradient": values.flag,
    "sizes": _SIZES,
    "none": _such_that(lambda value: value is True, "true"),
}


def load_sweeps(path: Path) -> list[dict[str, Any]]:
    """Its `[[sweep]]` tables, checked whole."""
    content = _parse(path)
    tables = content.pop("sweep", [])
    tables = tables if isinstance(tables, list) else [tables]
    if content or not tables or not all(isinstance(table, dict) for table in tables):
        stray = f"`{next(iter(content))}` has no place in it" if content else "it has no [[sweep]] table"
        raise MsprobeError(f"{path}: {stray}; a sweep's file holds [[sweep]] tables alone")
    return [_sweep(path, table) for table in tables]


def _sweep(path: Path, table: dict[str, Any]) -> dict[str, Any]:
    sweep = _read(path, table, _SWEEP, "[[sweep]]")
    for key in ("call", "arguments"):
        if key not in sweep:
            raise MsprobeError(f"{path}: a [[sweep]] lacks `{key}`; add it")
    keywords = {name: _argument(path, value) for name, value in sweep.get("keywords", {}).items()}
    return sweep | {"arguments": _argument(path, sweep["arguments"]), "keywords": keywords}


def _argument(path: Path, value: Any) -> Any:
    if isinstance(value, list):
        return [_argument(path, item) for item in value]
    return _read(path, value, _ARGUMENT, "an argument") if isinstance(value, dict) else value


def _read(path: Path, table: dict[str, Any], readers: Readers, place: str) -> dict[str, Any]:
    for key in table:
        if key not in readers:
            raise MsprobeError(f"{path}: {place} has no key `{key}`; {_suggestion(key, readers)}")
    return read_settings(table, readers, lambda key: f"{path}: `{key}` in {place}", path.parent)
