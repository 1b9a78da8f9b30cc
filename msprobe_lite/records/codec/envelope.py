"""Writes and reads the envelope of every body: a fixed prefix, a MessagePack header, and then raw bytes."""

import struct
from enum import IntEnum
from typing import NamedTuple, TypeVar

import msgspec

from msprobe_lite.errors import FormatError
from msprobe_lite.records.codec.escaping import escape_strings

# The latest that this release reads. A body has the oldest version that knows its kind, so older servers read the most.
FORMAT_VERSION = 2
MAGIC = b"MSPL"
# Magic, format version, kind, sequence number, header length.
PREFIX = struct.Struct(">4sHHQI")
MAX_HEADER_BYTES = 16 << 20
ALIGNMENT = 64

Bytes = bytes | bytearray | memoryview
Header = TypeVar("Header")


class BodyKind(IntEnum):
    """The type of record in a body. The numbers are stored."""

    HELLO = 1
    CALL = 2
    TALLY = 3
    GOODBYE = 4
    STATUS_UPDATE = 5
    # The server makes it for its workers, and refuses it from a client.
    BATCH = 6
    VALUES = 7
    TRACE = 8


_KINDS = {kind.value: kind for kind in BodyKind}


class Prefix(NamedTuple):
    """The validated fields of a body's fixed prefix."""

    kind: BodyKind
    # Repeats the frame's sequence number, because the MD5 covers only the body.
    sequence: int
    header_bytes: int

    @property
    def header_end(self) -> int:
        """The offset in the body of the first byte after the header."""
        return PREFIX.size + self.header_bytes


def alignment_padding(offset: int) -> int:
    """Return the number of bytes from `offset` to the next position at which a tensor may start."""
    return -offset % ALIGNMENT


def pack_envelope(kind: BodyKind, sequence: int, header: bytes) -> bytes:
    """Return the prefix and the encoded header, with which every body starts."""
    return PREFIX.pack(MAGIC, 2 if kind is BodyKind.TRACE else 1, kind, sequence, len(header)) + header


def read_prefix(body: Bytes) -> Prefix:
    """Read a body's prefix, and raise `FormatError` unless this release can read such a body."""
    if len(body) < PREFIX.size or body[:4] != MAGIC:
        raise FormatError("the body was not written by msprobe_lite")
    _, version, kind, sequence, header_bytes = PREFIX.unpack_from(body)
    if not 1 <= version <= FORMAT_VERSION:
        raise FormatError(
            f"the body has format version {version} and this msprobe_lite reads {FORMAT_VERSION}; upgrade the reader"
        )
    if kind not in _KINDS:
        raise FormatError(f"the body is of unknown kind {kind}")
    if header_bytes > MAX_HEADER_BYTES:
        raise FormatError(f"the body's header has {header_bytes} bytes; the limit is {MAX_HEADER_BYTES}")
    return Prefix(_KINDS[kind], sequence, header_bytes)


def read_header(body: Bytes, header_type: type[Header]) -> Header:
    """Decode a body's header, and escape the control characters in its strings."""
    return escape_strings(read_raw_header(body, header_type))


def read_raw_header(body: Bytes, header_type: type[Header]) -> Header:
    """Decode a body's header with its strings exactly as they were sent, which a call's arguments need."""
    end = read_prefix(body).header_end
    if end > len(body):
        raise FormatError("the body's header runs past its end")
    try:
        return msgspec.msgpack.decode(body[PREFIX.size : end], type=header_type)
    except (msgspec.DecodeError, RecursionError, ValueError, TypeError, OverflowError) as error:
        raise FormatError(f"the body's header is malformed: {str(error)[:200]}") from None
