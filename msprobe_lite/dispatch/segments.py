"""The spool's files. A segment is only ever appended to, so a writer that is killed can tear nothing but its end."""

import hashlib
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

from msprobe_lite.records.body import Bytes

SUFFIX = ".segment"
# Before each body: its length, and the hex digits of its MD5.
ENTRY = struct.Struct(">Q32s")
# In place of the digits, where they follow the body.
TRAILING = b"-" * 32
_PLACE = struct.Struct(">QQ")
_MOST_PARTS = 1024  # IOV_MAX
_READ_BYTES = 1 << 20


class Ticket(NamedTuple):
    """Where a body lies."""

    path: str
    offset: int
    size: int

    def packed(self) -> bytes:
        """For a worker. The path need not be UTF-8."""
        return _PLACE.pack(self.offset, self.size) + os.fsencode(self.path)

    @classmethod
    def unpack(cls, data: bytes) -> "Ticket":
        return cls(os.fsdecode(data[_PLACE.size :]), *_PLACE.unpack_from(data))

    def read(self, limit: int | None = None) -> bytearray:
        body = bytearray(self.size if limit is None else min(limit, self.size))
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            rest = memoryview(body)
            while rest:
                if not (count := os.preadv(descriptor, [rest], self.offset + len(body) - len(rest))):
                    raise OSError(f"{self.path} is cut short")
                rest = rest[count:]
        finally:
            os.close(descriptor)
        return body


def entry_of(body: bytes) -> bytes:
    return ENTRY.pack(len(body), hashlib.md5(body, usedforsecurity=False).hexdigest().encode()) + body


def append(path: str, parts: list[Bytes], *, create: bool) -> None:
    """Uses `parts` up. No file stays open, since there may be a thousand clients."""
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | (os.O_CREAT | os.O_EXCL if create else 0), 0o600)
    try:
        done = 0
        while done < len(parts):
            written = os.writev(descriptor, parts[done : done + _MOST_PARTS])
            while done < len(parts) and written >= len(parts[done]):
                written -= len(parts[done])
                done += 1
            if written:
                parts[done] = memoryview(parts[done])[written:]
    finally:
        os.close(descriptor)
        parts.clear()


def intact_entries(path: str) -> Iterator[Ticket]:
    with open(path, "rb") as file:
        end = os.fstat(file.fileno()).st_size
        while len(entry := file.read(ENTRY.size)) == ENTRY.size:
            (size, checksum), offset = ENTRY.unpack(entry), file.tell()
            if not any(entry) or offset + size > end:  # a power cut may leave zeros
                return
            digest = hashlib.md5(usedforsecurity=False)
            for start in range(0, size, _READ_BYTES):
                digest.update(file.read(min(_READ_BYTES, size - start)))
            if digest.hexdigest().encode() == (file.read(len(TRAILING)) if checksum == TRAILING else checksum):
                yield Ticket(path, offset, size)
