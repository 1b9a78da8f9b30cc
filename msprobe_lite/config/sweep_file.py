"""Declares the keys of a sweep's TOML file, and finds and reads such files."""

import difflib
import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args

import msgspec
from msgspec import Meta, Struct

from msprobe_lite.config.parsers import NOT_EMPTY, AsciiText, Dtype, DtypeGroups, NonNegative, Shapes, Text, ascii_names
from msprobe_lite.config.schema import Syntax
from msprobe_lite.config.tables import convert_table, parse_toml, read_config_text
from msprobe_lite.errors import MsprobeError
from msprobe_lite.util.text import split_list, to_halfwidth

log = logging.getLogger(__name__)

Layout = Literal["contiguous", "transposed", "strided", "offset", "expanded", "channels_last"]
LAYOUTS: tuple[Layout, ...] = get_args(Layout)
DEFAULT_DTYPES = (("float32",), ("float16",), ("bfloat16",))

# `a` is the first size of the case's shape, `b` the second, and so on.
SizeLetter = Literal["a", "b", "c", "d", "e", "f", "g", "h"]
_SHIPPED_FOLDER = Path(__file__).parent / "sweeps"
# How a user may name the folder of a shipped sweep: not at all, or as a clone of the repository has it.
_SHIPPED_FOLDER_NAMES = (Path(), Path("configs/sweeps"))
# No operator's name ends like one of these, or like a misspelling of one.
_FILE_SUFFIXES = ("toml", "yaml", "json", "txt", "csv", "py", "msprobe")
_Table = TypeVar("_Table", bound=Struct)


def _ordered(ends: Any) -> Any:
    numbers = [end for end in ends if not isinstance(end, str)]
    if numbers != sorted(numbers) or not all(abs(number) < 1e18 for number in numbers):
        raise ValueError(ends)
    return ends


def _only_true(value: Any) -> bool:
    if value is not True:
        raise ValueError(value)
    return True


_Sizes = Annotated[
    tuple[Annotated[int, Meta(ge=0)] | SizeLetter, ...],
    Syntax("a list of sizes, each a number or a letter from a to h, as in ['a', 128]"),
]
_Values = Annotated[
    Literal["normal", "mask", "probabilities"] | Annotated[tuple[float | bool, ...], NOT_EMPTY],
    Syntax("numbers, or normal or mask or probabilities"),
]
_Interval = Annotated[
    tuple[int | float | SizeLetter, int | float | SizeLetter],
    Syntax("a lower and an upper end, as in [0.5, 2] or [0, 'b']", _ordered),
]
_Layouts = Annotated[tuple[Layout, ...], NOT_EMPTY, Syntax(f"some of {', '.join(LAYOUTS)}", ascii_names)]


class ArgumentTable(Struct, frozen=True):
    """A table among a sweep's arguments. It describes a tensor, unless it has `sizes` or `none`."""

    shape: _Sizes | None = None
    dtype: Dtype | None = None
    values: _Values = "normal"
    scale: NonNegative = 1.0
    between: _Interval | None = None
    gradient: bool = True
    sizes: _Sizes | None = None
    none: Annotated[bool, Syntax("true", _only_true)] = False


class SweepTable(Struct, frozen=True):
    """One `[[sweep]]` table. The tables within `arguments` and `keywords` are `ArgumentTable`s."""

    call: AsciiText
    arguments: Annotated[list[Any], Syntax("a list, as in [{}, {}] for two tensors")]
    keywords: Annotated[dict[str, Any], Syntax("a table, as in { dim = -1 }")] = msgspec.field(default_factory=dict)
    name: Text | None = None
    dtypes: DtypeGroups = DEFAULT_DTYPES
    shapes: Shapes = ()
    layouts: _Layouts = ("contiguous",)
    special_values: bool = False
    backward: bool = True


def load_sweep_sources(arguments: Iterable[str]) -> list[str | SweepTable]:
    """Return the operator names among a sweep's arguments, and the tables of the TOML files among them, in order."""
    sources: list[str | SweepTable] = []
    for argument in arguments:
        if _is_file_name(argument):
            sources += (table for path in _find_sweep_files(argument) for table in load_sweep_file(path))
        else:
            sources += split_list(to_halfwidth(argument))
    return sources


def shipped_sweeps() -> list[Path]:
    """Return the sweep files that are installed with the package."""
    return sorted(_SHIPPED_FOLDER.glob("*.toml"))


def _is_file_name(argument: str) -> bool:
    suffix = Path(to_halfwidth(argument)).suffix[1:].lower()
    looks_like_one = "/" in argument or difflib.get_close_matches(suffix, _FILE_SUFFIXES, cutoff=0.8)
    return bool(looks_like_one or (suffix and os.path.isfile(argument)))


def _find_sweep_files(argument: str) -> list[Path]:
    """Return the user's file, or else the shipped sweeps that have this name or match this pattern."""
    if (path := Path(argument)).is_dir():
        raise MsprobeError(f"{path} is a folder; name its TOML files, or give a recording with --from")
    if path.exists():
        return [path]
    typed = Path(to_halfwidth(argument))
    if typed.parent in _SHIPPED_FOLDER_NAMES and (
        found := [each for each in shipped_sweeps() if each.match(typed.name)]
    ):
        log.warning("using the built-in %s", ", ".join(map(str, found)))
        return found
    known = {each.stem: each.name for each in shipped_sweeps()} | {
        each.stem: str(each) for each in path.parent.glob("*.toml")
    }
    close = difflib.get_close_matches(typed.stem, known, 1)
    built_in = ", ".join(each.name for each in shipped_sweeps())
    advice = f"did you mean `{known[close[0]]}`?" if close else f"these are built in: {built_in}"
    raise MsprobeError(f"there is no sweep file {path}; {advice}")


def load_sweep_file(path: Path) -> list[SweepTable]:
    """Return the `[[sweep]]` tables of a file, and raise `MsprobeError` at its first mistake."""
    content = parse_toml(read_config_text(path), path)
    tables = content.pop("sweep", [])
    tables = tables if isinstance(tables, list) else [tables]
    if content or not tables or not all(isinstance(table, dict) for table in tables):
        problem = f"`{next(iter(content))}` does not belong in it" if content else "it has no [[sweep]] table"
        raise MsprobeError(f"{path}: {problem}; a sweep's file holds only [[sweep]] tables")
    return [_convert_sweep(table, path) for table in tables]


def _convert_sweep(table: dict[str, Any], path: Path) -> SweepTable:
    sweep = _to_struct(SweepTable, table, path, "[[sweep]]")
    keywords = {name: _convert_argument(value, path) for name, value in sweep.keywords.items()}
    return msgspec.structs.replace(sweep, arguments=_convert_argument(sweep.arguments, path), keywords=keywords)


def _convert_argument(value: Any, path: Path) -> Any:
    if isinstance(value, list):
        return [_convert_argument(item, path) for item in value]
    return _to_struct(ArgumentTable, value, path, "an argument") if isinstance(value, dict) else value


def _to_struct(struct: type[_Table], table: dict[str, Any], path: Path, title: str) -> _Table:
    fields = msgspec.structs.fields(struct)
    required = [(field.name,) for field in fields if field.required]
    return struct(**convert_table(table, {field.name: field.type for field in fields}, path, title, required))
