"""Manages one server's spool folder: its size, its disk, and the lifetime of its segments."""

import contextlib
import errno
import os
import secrets
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from msprobe_lite.dispatch.spool.lock import FOLDER_PREFIX, SpoolOwner, is_still_locked, lock_folder, lock_orphans
from msprobe_lite.dispatch.spool.segment import (
    ENTRY_HEADER,
    SUFFIX,
    SpoolEntry,
    append_to_segment,
    encode_entry,
    intact_entries,
)
from msprobe_lite.records.codec.envelope import Bytes

# Disk space that is left to the reports, because a body leaves the spool only when its verdict is stored.
RESERVE_BYTES = 64 << 20
_TEST_WRITE_BYTES = 1 << 20
_DISK_FULL = "the disk is full"


class SpoolLimits(NamedTuple):
    """The sizes at which the spool counts as full, and at which a new segment is started."""

    # It is lowered to half of the disk's free space.
    nbytes: int = 8 << 30
    # Each costs the server about a kilobyte of memory.
    entries: int = 10_000
    segment_bytes: int = 32 << 20


DEFAULT_LIMITS = SpoolLimits()


class Spool:
    """Keeps bodies on disk, so that the queues hold little memory and a restart of the server loses no call.

    Each `SpoolEntry` must be passed to `release` exactly once. A segment is deleted with its last entry.
    Use the spool from one thread only.

    Args:
        parent: The output folder. The spool is a new hidden folder in it.
        owner: Decides which later server may take the spool over.
        limits: When it is full. It still takes bodies then; the caller has to pause the clients.
    """

    def __init__(self, parent: Path, owner: SpoolOwner, limits: SpoolLimits = DEFAULT_LIMITS) -> None:
        self._parent, self._owner = parent, owner
        self.folder = parent / f"{FOLDER_PREFIX}{secrets.token_hex(6)}"
        self._lock = lock_folder(self.folder, owner)
        disk = shutil.disk_usage(parent)
        self.limits = limits._replace(nbytes=min(limits.nbytes, disk.free // 2))
        self._reserve_bytes = min(RESERVE_BYTES, disk.total // 8)
        # By segment: its entries, and those that are still being written.
        self._references: Counter[str] = Counter()
        # Of the complete entries. Unfinished ones do not count, since they can only finish while the server reads.
        self.nbytes = self._entry_count = 0
        # As last measured, less what has been written since.
        self._free_bytes = disk.free
        self._write_failed = False
        # Why the disk takes no more, if it does not.
        self.disk_error: OSError | None = None

    @property
    def is_full(self) -> bool:
        """Whether a limit is exceeded, so that the runs that use most of the spool should be paused."""
        return self.nbytes > self.limits.nbytes or self._entry_count > self.limits.entries

    @property
    def is_overfull(self) -> bool:
        """Whether the headroom for small runs and for bytes in transit is used up too, so that all should be paused."""
        return self.nbytes > self.limits.nbytes * 3 // 2 or self._entry_count > self.limits.entries * 10

    def append_body(self, body: bytes) -> SpoolEntry:
        """Write one body into a segment of its own. `SegmentWriter` is for the bodies of a connection."""
        path = self.new_segment_path()
        self.add_reference(path)
        entry = self.count_entry(SpoolEntry(path, ENTRY_HEADER.size, len(body)))
        try:
            self.write(path, [encode_entry(body)], create=True)
        except OSError:
            self.release([entry])
            raise
        return entry

    def release(self, entries: Iterable[SpoolEntry]) -> None:
        """Give up entries that are no longer needed."""
        for path, _, size in entries:
            self.nbytes -= size
            self._entry_count -= 1
            self.remove_reference(path)

    def adopt_orphans(self) -> Iterator[list[SpoolEntry]]:
        """Move the segments of dead servers here, and yield the intact entries of each, oldest segment first.

        A segment whose first entry is damaged is deleted, since that entry says whose the others are.
        """
        paths = []
        with lock_orphans(self._parent, self._owner) as folders:
            for folder in folders:
                paths += [str(path.rename(self.folder / path.name)) for path in folder.glob(f"*{SUFFIX}")]
                shutil.rmtree(folder, ignore_errors=True)
        for path in sorted(paths):
            entries = list(intact_entries(path))
            if entries and entries[0].offset == ENTRY_HEADER.size:
                self._references[path] = len(entries)
                yield [self.count_entry(entry) for entry in entries]
            else:
                os.unlink(path)

    def delete_orphans(self) -> None:
        """Delete the spools that `adopt_orphans` would take over."""
        with lock_orphans(self._parent, self._owner) as folders:
            for folder in folders:
                shutil.rmtree(folder, ignore_errors=True)

    def check_disk(self) -> None:
        """Measure the free space, and set or clear `disk_error`."""
        try:
            if self._write_failed:  # a disk quota does not show in the free space
                self._restore_folder()
                with tempfile.TemporaryFile(dir=self.folder) as file:
                    file.write(bytes(_TEST_WRITE_BYTES))
            self._free_bytes = shutil.disk_usage(self._parent).free
        except OSError as error:
            self.disk_error = error if self._write_failed else None
        else:
            self._write_failed = False
            self.disk_error = OSError(errno.ENOSPC, _DISK_FULL) if self._free_bytes < self._reserve_bytes else None

    def close(self, *, keep: bool = False) -> None:
        """Unlock the folder. Delete it, unless it is kept for the next server."""
        if not keep:
            shutil.rmtree(self.folder, ignore_errors=True)
        os.close(self._lock)

    # The rest is for `SegmentWriter`.

    def new_segment_path(self) -> str:
        """Return a path that sorts by time, and differs from that of any segment that may be adopted."""
        return f"{self.folder}/{time.time_ns():020}-{secrets.token_hex(4)}{SUFFIX}"

    def is_referenced(self, path: str) -> bool:
        """Return whether a segment is still needed."""
        return path in self._references

    def add_reference(self, path: str) -> None:
        """Keep a segment for one more entry."""
        self._references[path] += 1

    def remove_reference(self, path: str) -> None:
        """Undo `add_reference`, and delete the segment if that was its last entry."""
        self._references[path] -= 1
        if not self._references[path]:
            self._references.pop(path)
            with contextlib.suppress(OSError):
                os.unlink(path)

    def count_entry(self, entry: SpoolEntry) -> SpoolEntry:
        """Count a complete entry against the limits, and return it."""
        self.nbytes += entry.size
        self._entry_count += 1
        return entry

    def write(self, path: str, buffers: list[Bytes], *, create: bool) -> None:
        """Append to a segment. Raise `OSError` if that fails, or would leave too little of the disk."""
        size = sum(map(len, buffers))
        if self._free_bytes - size < self._reserve_bytes:
            self.check_disk()
        # The bytes that were in transit when the clients were paused may use half of the reserve, and no more.
        if self._free_bytes - size < self._reserve_bytes // 2:
            raise OSError(errno.ENOSPC, _DISK_FULL)
        self._free_bytes -= size
        try:
            if create:
                self._restore_folder()
            append_to_segment(path, buffers, create=create)
        except OSError as error:
            self._write_failed, self.disk_error = True, error
            raise

    def _restore_folder(self) -> None:
        """Create and lock the folder again if a user has cleared or replaced the output folder."""
        if not is_still_locked(self.folder, self._lock):
            old_lock, self._lock = self._lock, lock_folder(self.folder, self._owner)
            os.close(old_lock)
