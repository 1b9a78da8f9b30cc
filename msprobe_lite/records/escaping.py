"""Escapes the texts of a record, so that any name can be stored and none can steer a terminal or break a report."""

import operator
import os
import re
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from msprobe_lite.util.text import printable

Record = TypeVar("Record")


def map_texts(function: Callable[[str], str], record: Record) -> Record:
    """Apply `function` to every text in nested structs, tuples, lists and dicts. Unchanged parts are not copied."""
    value: Any = record
    if type(value) is str:
        return function(value)  # type: ignore[return-value]
    if isinstance(value, msgspec.Struct):
        old = msgspec.structs.astuple(value)
        if (new := map_texts(function, old)) is not old:
            value = type(value)(**dict(zip(value.__struct_fields__, new, strict=True)))
    elif isinstance(value, dict):
        pairs = list(value.items())
        if (changed := map_texts(function, pairs)) is not pairs:
            value = dict(changed)
    elif isinstance(value, tuple | list):
        items = [map_texts(function, item) for item in value]
        if any(map(operator.is_not, items, value)):
            value = getattr(value, "_make", type(value))(items)
    return value  # type: ignore[no-any-return]


def escaped(record: Record) -> Record:
    """Return the record with every text made printable."""
    return map_texts(printable, record)


def to_msgpack(record: object) -> bytes:
    """Encode a record. MessagePack holds only UTF-8, so if a name has other bytes, the texts are escaped first."""
    try:
        return msgspec.msgpack.encode(record)
    except UnicodeEncodeError:
        return msgspec.msgpack.encode(escaped(record))


def unescaped_path(path: str) -> str:
    """Undo `printable` for a path that came in a record, so that the file can be opened."""
    if os.path.lexists(path):
        return path
    return re.sub(
        r"\\([tnr]|x[0-9a-f]{2}|u[0-9a-f]{4})", lambda match: match[0].encode().decode("unicode_escape"), path
    )
