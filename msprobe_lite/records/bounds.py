"""Keeps what a client says small enough to store, add up and show. It knows no field by name."""

from typing import Any, TypeVar

import msgspec

from msprobe_lite.records.body import FormatError

Record = TypeVar("Record")

MAX_TEXT = 2000
MAX_MESSAGE_BYTES = 256 << 10
# The counts of a million clients still add up within 64 bits.
MAX_COUNT = 1 << 43


def clipped(record: Record, most: int = MAX_TEXT) -> Record:
    """With every text in it cut to `most` characters. It is the same object if none was longer."""
    value: Any = record
    if type(value) is str:
        return record if len(value) <= most else value[: most - 3] + "..."  # type: ignore[return-value]
    is_struct = isinstance(value, msgspec.Struct)
    if not is_struct and type(value) is not tuple:
        return record
    old = msgspec.structs.astuple(value) if is_struct else value
    new = tuple([clipped(item, most) for item in old])
    if new != old:
        value = type(value)(**dict(zip(value.__struct_fields__, new, strict=True))) if is_struct else new
    return value  # type: ignore[no-any-return]


def require_counts(record: object) -> None:
    """Every whole number in it must be a count."""
    if isinstance(record, int) and not 0 <= record < MAX_COUNT:
        raise FormatError(f"{record} is not a count from 0 to {MAX_COUNT - 1}")
    if isinstance(record, msgspec.Struct):
        record = msgspec.structs.astuple(record)
    for item in record.values() if isinstance(record, dict) else record if isinstance(record, tuple | list) else ():
        require_counts(item)
