"""Writes the bodies of one connection into the spool, chunk by chunk as they arrive."""

import hashlib
import os

from msprobe_lite.dispatch.spool.segment import CHECKSUM_FOLLOWS, ENTRY_HEADER, SpoolEntry, encode_entry
from msprobe_lite.dispatch.spool.spool import Spool
from msprobe_lite.records.codec.envelope import Bytes


class SegmentWriter:
    """Appends bodies to segments that each start with the client's `hello`, so that each can be recovered alone.

    For each body call `begin`, `write` any number of times, and then `finish` or `discard`. Do not use the writer
    again after an `OSError`.
    """

    def __init__(self, spool: Spool, hello: bytes) -> None:
        self._spool, self._hello_entry = spool, encode_entry(hello)
        self._path, self._file_exists = "", False
        # The segment's size once the current body and everything before it is written.
        self._size = 0
        self._unwritten: list[Bytes] = []
        self._current: SpoolEntry | None = None
        self._digest: hashlib._Hash | None = None

    def begin(self, length: int, checksum: bytes) -> None:
        """Start a body. If `checksum` is empty, it is computed here and written after the body."""
        self._digest = None if checksum else hashlib.md5(usedforsecurity=False)
        if self._needs_new_segment():
            self.flush()
            self._path, self._file_exists = self._spool.new_segment_path(), False
            self._size, self._unwritten = len(self._hello_entry), [self._hello_entry]
        self._spool.add_reference(self._path)
        self._current = SpoolEntry(self._path, self._size + ENTRY_HEADER.size, length)
        self._size += ENTRY_HEADER.size + length + (0 if checksum else len(CHECKSUM_FOLLOWS))
        self._unwritten.append(ENTRY_HEADER.pack(length, checksum or CHECKSUM_FOLLOWS))

    def write(self, chunk: Bytes) -> None:
        """Add the next bytes of the body. They are not copied, and must not change before `flush`."""
        self._unwritten.append(chunk)
        if self._digest:
            self._digest.update(chunk)

    def finish(self) -> SpoolEntry:
        """Complete the body, and return its entry. That can be read after `flush`."""
        assert self._current is not None
        entry, self._current = self._current, None
        if self._digest:
            self._unwritten.append(self._digest.hexdigest().encode())
        return self._spool.count_entry(entry)

    def discard(self) -> None:
        """Abandon the current body, if there is one. Its bytes stay, and recovery skips them by their MD5 or length."""
        if self._current is not None:
            if self._digest:
                self._unwritten.append(CHECKSUM_FOLLOWS)
            self._spool.remove_reference(self._path)
            self._current = None

    def flush(self) -> None:
        """Write everything so far to the segment."""
        if self._unwritten and self._spool.is_referenced(self._path):
            self._spool.write(self._path, self._unwritten, create=not self._file_exists)
            self._file_exists = True

    def _needs_new_segment(self) -> bool:
        """Return whether the segment is full, has been released, or was deleted or replaced since the last `flush`."""
        if self._size > self._spool.limits.segment_bytes or not self._spool.is_referenced(self._path):
            return True
        try:
            return not self._unwritten and os.path.getsize(self._path) != self._size
        except OSError:
            return True
