"""Limits the strings and counts that a client sends, so that they can be stored, added up and shown.

The functions walk any record, so a new field is limited without a change here.
"""

import msgspec

from msprobe_lite.errors import FormatError
from msprobe_lite.records.codec.escaping import Record, has_only_plain_strings, map_strings
from msprobe_lite.util.text import escape_controls

MAX_STRING_LENGTH = 2000
MAX_MESSAGE_BYTES = 256 << 10
# The counts of a million clients still add up within 64 bits.
MAX_COUNT = 1 << 43


def truncate_strings(record: Record, max_length: int = MAX_STRING_LENGTH) -> Record:
    """Return the record with its strings escaped and truncated. It is the same object if no string changed."""

    def truncate(text: str) -> str:
        escaped = escape_controls(text[: max_length + 1])
        return escaped if len(escaped) <= max_length else escaped[: max_length - 3] + "..."

    return record if has_only_plain_strings(record, max_length) else map_strings(truncate, record)


def validate_counts(record: object) -> None:
    """Raise `FormatError` if any integer in the record is negative, or too large to be a count."""
    if isinstance(record, int) and not 0 <= record < MAX_COUNT:
        raise FormatError(f"{record} is not a count from 0 to {MAX_COUNT - 1}")
    if isinstance(record, msgspec.Struct):
        record = msgspec.structs.astuple(record)
    for item in record.values() if isinstance(record, dict) else record if isinstance(record, tuple | list) else ():
        validate_counts(item)
