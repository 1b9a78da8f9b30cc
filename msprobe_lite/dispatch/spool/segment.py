"""Reads and writes segments, the files of the spool.

A segment is a series of entries: an `ENTRY_HEADER`, then a body. It is only ever appended to, so a writer that is
killed can damage nothing but its end. docs/contributing.md describes the bytes.
"""

import hashlib
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

from msprobe_lite.records.codec.envelope import Bytes

SUFFIX = ".segment"
# The body's length, and the hex digits of its MD5.
ENTRY_HEADER = struct.Struct(">Q32s")
# In place of the digits, it means that they follow the body.
CHECKSUM_FOLLOWS = b"-" * 32
_OFFSET_AND_SIZE = struct.Struct(">QQ")
_MAX_BUFFERS_PER_WRITE = 1024  # IOV_MAX
_READ_BYTES = 1 << 20


class SpoolEntry(NamedTuple):
    """The location of one body in a segment. Queues carry this in place of the body."""

    path: str
    offset: int
    size: int

    def pack(self) -> bytes:
        """Return bytes to send to a worker. The path need not be valid UTF-8."""
        return _OFFSET_AND_SIZE.pack(self.offset, self.size) + os.fsencode(self.path)

    @classmethod
    def unpack(cls, data: bytes) -> "SpoolEntry":
        """Return the entry that `pack` encoded."""
        return cls(os.fsdecode(data[_OFFSET_AND_SIZE.size :]), *_OFFSET_AND_SIZE.unpack_from(data))

    def read(self, limit: int | None = None) -> bytearray:
        """Return the body, or its first `limit` bytes. Raise `OSError` if the segment is gone or too short."""
        body = bytearray(self.size if limit is None else min(limit, self.size))
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            rest = memoryview(body)
            while rest:
                if not (count := os.preadv(descriptor, [rest], self.offset + len(body) - len(rest))):
                    raise OSError(f"{self.path} is truncated")
                rest = rest[count:]
        finally:
            os.close(descriptor)
        return body


def encode_entry(body: bytes) -> bytes:
    """Return a body with its entry header."""
    return ENTRY_HEADER.pack(len(body), hashlib.md5(body, usedforsecurity=False).hexdigest().encode()) + body


def append_to_segment(path: str, buffers: list[Bytes], *, create: bool) -> None:
    """Append the buffers to a file, and empty the list. No file stays open, since there may be thousands of clients."""
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | (os.O_CREAT | os.O_EXCL if create else 0), 0o600)
    try:
        done = 0
        while done < len(buffers):
            written = os.writev(descriptor, buffers[done : done + _MAX_BUFFERS_PER_WRITE])
            while done < len(buffers) and written >= len(buffers[done]):
                written -= len(buffers[done])
                done += 1
            if written:
                buffers[done] = memoryview(buffers[done])[written:]
    finally:
        os.close(descriptor)
        buffers.clear()


def intact_entries(path: str) -> Iterator[SpoolEntry]:
    """Yield the entries of a segment that are complete and match their checksums. It reads the whole file."""
    with open(path, "rb") as file:
        end = os.fstat(file.fileno()).st_size
        while len(header := file.read(ENTRY_HEADER.size)) == ENTRY_HEADER.size:
            (size, checksum), offset = ENTRY_HEADER.unpack(header), file.tell()
            if not any(header) or offset + size > end:  # a power cut may leave zeros
                return
            digest = hashlib.md5(usedforsecurity=False)
            for start in range(0, size, _READ_BYTES):
                digest.update(file.read(min(_READ_BYTES, size - start)))
            if checksum == CHECKSUM_FOLLOWS:
                checksum = file.read(len(CHECKSUM_FOLLOWS))
            if digest.hexdigest().encode() == checksum:
                yield SpoolEntry(path, offset, size)
