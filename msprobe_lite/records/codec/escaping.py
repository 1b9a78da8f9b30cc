"""Escapes the strings of a record, so that any name can be stored and none can control a terminal or break a report."""

import math
import operator
import os
import re
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from msprobe_lite.util.text import escape_controls

Record = TypeVar("Record")

_ESCAPE_SEQUENCE = re.compile(r"\\([tnr]|x[0-9a-f]{2}|u[0-9a-f]{4})")


def map_strings(function: Callable[[str], str], record: Record) -> Record:
    """Apply `function` to every string in nested structs, tuples, lists and dicts. Unchanged parts are not copied."""
    value: Any = record
    if type(value) is str:
        return function(value)  # type: ignore[return-value]
    if isinstance(value, msgspec.Struct):
        old = msgspec.structs.astuple(value)
        if (new := map_strings(function, old)) is not old:
            value = type(value)(**dict(zip(value.__struct_fields__, new, strict=True)))
    elif isinstance(value, dict):
        pairs = list(value.items())
        if (changed := map_strings(function, pairs)) is not pairs:
            value = dict(changed)
    elif isinstance(value, tuple | list):
        items = [map_strings(function, item) for item in value]
        if any(map(operator.is_not, items, value)):
            value = getattr(value, "_make", type(value))(items)
    return value  # type: ignore[no-any-return]


def has_only_plain_strings(record: object, max_length: float = math.inf) -> bool:
    """Return True only if every string in the record is printable ASCII, and no longer than `max_length`.

    It is many times faster than `map_strings`, and returns False in any doubt.
    """
    try:
        text = msgspec.json.encode(record)
    except (TypeError, ValueError, RecursionError):
        return False
    # JSON writes a quote, and each control character but the last, with a backslash.
    if not text.isascii() or b"\\" in text or b"\x7f" in text:
        return False
    return len(text) <= max_length or max(map(len, text.split(b'"'))) <= max_length


def escape_strings(record: Record) -> Record:
    """Return the record with the control characters in all its strings escaped."""
    return record if has_only_plain_strings(record) else map_strings(escape_controls, record)


def to_msgpack(record: object) -> bytes:
    """Encode a record as MessagePack.

    MessagePack holds only UTF-8. If a name has other bytes, all the strings are escaped first.
    """
    try:
        return msgspec.msgpack.encode(record)
    except UnicodeEncodeError:
        return msgspec.msgpack.encode(escape_strings(record))


def unescape_path(path: str) -> str:
    """Undo `escape_controls` for a path that came in a record, so that the file can be opened."""
    if os.path.lexists(path):
        return path
    return _ESCAPE_SEQUENCE.sub(lambda match: match[0].encode().decode("unicode_escape"), path)
