"""The envelope of every body: a fixed prefix, a MessagePack header, then raw tensor bytes."""

import struct
from enum import IntEnum
from typing import NamedTuple, TypeVar

import msgspec

from msprobe_lite.records.escaping import escaped

FORMAT_VERSION = 1
MAGIC = b"MSPL"
PREFIX = struct.Struct(">4sHHQI")
MAX_HEADER_BYTES = 16 << 20
ALIGNMENT = 64

Bytes = bytes | bytearray | memoryview
Header = TypeVar("Header")


class FormatError(ValueError):
    """These bytes are not a record that this version can read."""


class Kind(IntEnum):
    HELLO = 1
    CALL = 2
    TALLY = 3
    GOODBYE = 4
    NEWS = 5
    # Made by the server for its workers, and refused from a client.
    JOINED = 6
    VALUES = 7


_KINDS = {kind.value: kind for kind in Kind}


class Prefix(NamedTuple):
    kind: Kind
    # Repeats the frame's number, because the MD5 covers the body alone.
    sequence: int
    header_bytes: int

    @property
    def header_end(self) -> int:
        return PREFIX.size + self.header_bytes


def padding(size: int) -> int:
    return -size % ALIGNMENT


def pack(kind: Kind, sequence: int, header: bytes) -> bytes:
    return PREFIX.pack(MAGIC, FORMAT_VERSION, kind, sequence, len(header)) + header


def read_prefix(body: Bytes) -> Prefix:
    if len(body) < PREFIX.size or body[:4] != MAGIC:
        raise FormatError("the body was not written by msprobe_lite")
    _, version, kind, sequence, header_bytes = PREFIX.unpack_from(body)
    if version != FORMAT_VERSION:
        raise FormatError(
            f"the body has format version {version} and this msprobe_lite reads {FORMAT_VERSION}; upgrade the reader"
        )
    if kind not in _KINDS:
        raise FormatError(f"the body is of unknown kind {kind}")
    if header_bytes > MAX_HEADER_BYTES:
        raise FormatError(f"the body's header has {header_bytes} bytes; the limit is {MAX_HEADER_BYTES}")
    return Prefix(_KINDS[kind], sequence, header_bytes)


def read_header(body: Bytes, header_type: type[Header]) -> Header:
    """Decode a body's header, with control characters in its texts escaped."""
    return escaped(read_raw_header(body, header_type))


def read_raw_header(body: Bytes, header_type: type[Header]) -> Header:
    """Decode a body's header with its texts as they were sent, as a call's arguments must be."""
    end = read_prefix(body).header_end
    if end > len(body):
        raise FormatError("the body's header runs past its end")
    try:
        return msgspec.msgpack.decode(body[PREFIX.size : end], type=header_type)
    except (msgspec.DecodeError, RecursionError, ValueError, TypeError, OverflowError) as error:
        raise FormatError(f"the body's header is malformed: {str(error)[:200]}") from None
