"""Reads the annotations of an options struct, and converts what a user typed to the annotated types.

A field such as `port: Annotated[Port, Option("0 takes any free port.", "N")] = 8000` is the only declaration of that
option. The type carries the limits (`msgspec.Meta`) and the accepted spellings (`Syntax`). `Option` carries the help.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin

import msgspec

from msprobe_lite.errors import MsprobeError
from msprobe_lite.util.text import to_halfwidth


@dataclass(frozen=True)
class Syntax:
    """The ways in which a value of some type may be written. `bool` and `Literal` types need none.

    Attributes:
        expected: Completes the error message "it must be ...".
        parse: Turns the given value into one of the type, or raises `ValueError` or `TypeError`.
        resolve: Makes the paths in a parsed value absolute, given the folder that they start from.
        show: Writes a default value for `--help`.
    """

    expected: str
    parse: Callable[[Any], Any] = lambda value: value
    resolve: Callable[[Any, Path], Any] = lambda value, _folder: value
    show: Callable[[Any], str] = str


@dataclass(frozen=True)
class Option:
    """Marks a struct field as an option, and describes its flag.

    Attributes:
        help: The text in `--help`.
        metavar: The name of the value in `--help`. A `Literal` shows its choices, and a `bool` takes no value.
        default: Describes the default, where the field's own default value does not.
        flag: The flag, if it is not the field's name with dashes.
        combine: Makes one value from the values of a repeated flag. Without it, the flag is given once.
    """

    help: str
    metavar: str = ""
    default: str = ""
    flag: str = ""
    combine: Callable[[list[str]], Any] | None = None


class OptionField(NamedTuple):
    """One option of a struct, with all that its flag needs."""

    type: Any
    flag: str
    metavar: str
    help: str
    is_switch: bool
    combine: Callable[[list[str]], Any] | None


@functools.cache
def option_fields(struct: type[msgspec.Struct]) -> dict[str, OptionField]:
    """Return the options of a struct by name: its own first, and then those that it inherits."""
    fields = {field.name: field for field in msgspec.structs.fields(struct)}
    names = [name for base in struct.__mro__ for name in inspect.get_annotations(base) if name in fields]
    return {
        name: _option_field(fields[name], part)
        for name in names
        for part in _parts(fields[name].type)
        if isinstance(part, Option)
    }


def option_types(struct: type[msgspec.Struct], *, without: tuple[str, ...] = ()) -> dict[str, Any]:
    """Return the annotated type of each option of a struct, for `convert_values`."""
    return {name: field.type for name, field in option_fields(struct).items() if name not in without}


def convert_values(
    given: Mapping[str, Any], types: Mapping[str, Any], name_of: Callable[[str], str], file_folder: Path | None = None
) -> dict[str, Any]:
    """Convert each given value to its type, and leave out those that are None.

    Paths become absolute, so a later change of the working directory does not affect them.

    Args:
        given: Python values, text from flags or variables, or the values of a file.
        types: The annotated type of each key.
        name_of: Returns what an error message calls a key, as in `--port` or `MSPROBE_STEPS`.
        file_folder: For the values of a file, the folder that its relative paths start from. A file has types of its
            own, so there the text "80" is not a number.

    Raises:
        MsprobeError: A value does not fit its type or its limits.
    """
    values = {}
    for key, value in given.items():
        if value is None:
            continue
        syntax = _syntax(types[key])
        try:
            converted = msgspec.convert(syntax.parse(value), types[key], strict=file_folder is not None)
        except (msgspec.ValidationError, ValueError, TypeError, OverflowError):
            converted = None
        if converted is None:  # also for the text "null", which msgspec reads as None
            raise MsprobeError(f"{name_of(key)} is {value!r}; it must be {syntax.expected}")
        values[key] = syntax.resolve(converted, file_folder or Path.cwd())
    return values


def plain_word(value: Any) -> Any:
    """Return text in ASCII and without the spaces around it. Any other value is returned as it is."""
    return to_halfwidth(value).strip() if isinstance(value, str) else value


def _option_field(field: msgspec.structs.FieldInfo, option: Option) -> OptionField:
    has_default = field.default not in (None, False, (), msgspec.NODEFAULT)
    default = option.default or (_syntax(field.type).show(field.default) if has_default else "")
    return OptionField(
        type=field.type,
        flag=option.flag or f"--{field.name.replace('_', '-')}",
        metavar=option.metavar or "|".join(_choices(field.type)),
        help=option.help + " May be repeated." * bool(option.combine) + f"  [default: {default}]" * bool(default),
        is_switch=bool in _parts(field.type),
        combine=option.combine,
    )


def _syntax(annotation: Any) -> Syntax:
    for part in _parts(annotation):
        if isinstance(part, Syntax):
            return part
    if choices := _choices(annotation):
        return Syntax(" or ".join(map(repr, choices)), plain_word)
    return Syntax("true or false")


def _choices(annotation: Any) -> list[str]:
    return [choice for part in _parts(annotation) if get_origin(part) is Literal for choice in get_args(part)]


def _parts(annotation: Any) -> Iterator[Any]:
    """Yield an annotation and all the types and metadata nested in it."""
    yield annotation
    for argument in get_args(annotation):
        yield from _parts(argument)
