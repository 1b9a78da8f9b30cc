"""Keeps what a client says small enough to store, add up and show. It knows no field by name."""

from typing import TypeVar

import msgspec

from msprobe_lite.records.body import FormatError
from msprobe_lite.records.escaping import map_texts
from msprobe_lite.util.text import printable

Record = TypeVar("Record")

MAX_TEXT = 2000
MAX_MESSAGE_BYTES = 256 << 10
# The counts of a million clients still add up within 64 bits.
MAX_COUNT = 1 << 43


def clipped(record: Record, most: int = MAX_TEXT) -> Record:
    """Return the record with its texts escaped and cut to `most` characters. It is the same object if none changed."""

    def clip(text: str) -> str:
        shown = printable(text[: most + 1])
        return shown if len(shown) <= most else shown[: most - 3] + "..."

    return map_texts(clip, record)


def require_counts(record: object) -> None:
    """Every whole number in it must be a count."""
    if isinstance(record, int) and not 0 <= record < MAX_COUNT:
        raise FormatError(f"{record} is not a count from 0 to {MAX_COUNT - 1}")
    if isinstance(record, msgspec.Struct):
        record = msgspec.structs.astuple(record)
    for item in record.values() if isinstance(record, dict) else record if isinstance(record, tuple | list) else ():
        require_counts(item)
