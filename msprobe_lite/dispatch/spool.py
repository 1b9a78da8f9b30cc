"""Bodies wait on disk until their verdicts are stored, so that queues carry only tickets and a restart loses none."""

import contextlib
import errno
import hashlib
import os
import secrets
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from msprobe_lite.dispatch.owners import PREFIX, Owner, abandoned, claim, is_claimed
from msprobe_lite.dispatch.segments import ENTRY, SUFFIX, TRAILING, Ticket, append, entry_of, intact_entries
from msprobe_lite.records.body import Bytes

SPOOL_BYTES = 8 << 30
# Each costs the server about a kilobyte of memory.
SPOOL_ENTRIES = 10_000
SEGMENT_BYTES = 32 << 20
# Left to the reports: a body leaves the spool only when its verdict is stored.
RESERVE_BYTES = 64 << 20
_PROBE_BYTES = 1 << 20
_FULL = "the disk is full"


class Spool:
    """A segment is deleted when every ticket into it has been released."""

    def __init__(self, parent: Path, owner: Owner, limit: int = SPOOL_BYTES) -> None:
        self._parent, self._owner = parent, owner
        self.folder = parent / f"{PREFIX}{secrets.token_hex(6)}"
        self._lock = claim(self.folder, owner)
        disk = shutil.disk_usage(parent)
        self._limit, self._reserve = min(limit, disk.free // 2), min(RESERVE_BYTES, disk.total // 8)
        self._holds: Counter[str] = Counter()
        self._bytes = self._entries = 0
        # As last measured, less what has been written since.
        self._free = disk.free
        self._failed = False
        # Why the disk takes no more, if it does not.
        self.trouble: OSError | None = None

    @property
    def full(self) -> bool:
        # Unfinished entries do not count: they can only finish while the server reads.
        return self._bytes > self._limit or self._entries > SPOOL_ENTRIES

    @property
    def overfull(self) -> bool:
        """Between `full` and this there is room for runs that have little in it, and for what was on its way."""
        return self._bytes > self._limit * 3 // 2 or self._entries > SPOOL_ENTRIES * 10

    @property
    def nbytes(self) -> int:
        return self._bytes

    def remember(self, head: bytes) -> Ticket:
        """A segment of a head alone, which tells our heir of a client that has nothing waiting."""
        path = self.new_path()
        ticket = self.count(Ticket(self.hold(path), ENTRY.size, len(head)))
        try:
            self.write(path, [entry_of(head)], create=True)
        except OSError:
            self.release([ticket])
            raise
        return ticket

    def inherit(self) -> Iterator[list[Ticket]]:
        """Takes over what dead owners left. Yields each segment's tickets, its head first, to be released as usual."""
        paths = []
        with abandoned(self._parent, self._owner) as folders:
            for folder in folders:
                paths += [str(path.rename(self.folder / path.name)) for path in folder.glob(f"*{SUFFIX}")]
                shutil.rmtree(folder, ignore_errors=True)
        for path in sorted(paths):
            tickets = list(intact_entries(path))
            if tickets and tickets[0].offset == ENTRY.size:
                self._holds[path] = len(tickets)
                yield [self.count(ticket) for ticket in tickets]
            else:
                os.unlink(path)

    def discard_abandoned(self) -> None:
        with abandoned(self._parent, self._owner) as folders:
            for folder in folders:
                shutil.rmtree(folder, ignore_errors=True)

    def release(self, tickets: Iterable[Ticket]) -> None:
        for path, _, size in tickets:
            self._bytes -= size
            self._entries -= 1
            self.let_go(path)

    def check_disk(self) -> None:
        try:
            if self._failed:  # a quota does not show in the free space
                self._keep_folder()
                with tempfile.TemporaryFile(dir=self.folder) as probe:
                    probe.write(bytes(_PROBE_BYTES))
            self._free = shutil.disk_usage(self._parent).free
        except OSError as error:
            self.trouble = error if self._failed else None
        else:
            self._failed, self.trouble = False, OSError(errno.ENOSPC, _FULL) if self._free < self._reserve else None

    def close(self, *, keep: bool = False) -> None:
        if not keep:
            shutil.rmtree(self.folder, ignore_errors=True)
        os.close(self._lock)

    def new_path(self) -> str:
        # In the order of time, and unlike any name that we may inherit.
        return f"{self.folder}/{time.time_ns():020}-{secrets.token_hex(4)}{SUFFIX}"

    def is_held(self, path: str) -> bool:
        return path in self._holds

    def hold(self, path: str) -> str:
        self._holds[path] += 1
        return path

    def let_go(self, path: str) -> None:
        self._holds[path] -= 1
        if not self._holds[path]:
            self._holds.pop(path)
            with contextlib.suppress(OSError):
                os.unlink(path)

    def count(self, ticket: Ticket) -> Ticket:
        self._bytes += ticket.size
        self._entries += 1
        return ticket

    def write(self, path: str, parts: list[Bytes], *, create: bool) -> None:
        size = sum(map(len, parts))
        if self._free - size < self._reserve:
            self.check_disk()
        # What was on its way when intake paused may have half of the reserve, and no more.
        if self._free - size < self._reserve // 2:
            raise OSError(errno.ENOSPC, _FULL)
        self._free -= size
        try:
            if create:
                self._keep_folder()
            append(path, parts, create=create)
        except OSError as error:
            self._failed, self.trouble = True, error
            raise

    def _keep_folder(self) -> None:
        """Users clear or replace the output folder."""
        if not is_claimed(self.folder, self._lock):
            old, self._lock = self._lock, claim(self.folder, self._owner)
            os.close(old)


class Appender:
    """Writes one connection's bodies, into segments that each begin with `head`. An `OSError` is the end of it."""

    def __init__(self, spool: Spool, head: bytes) -> None:
        self._spool, self._head = spool, entry_of(head)
        self._path, self._exists = "", False
        self._size = 0
        self._unwritten: list[Bytes] = []
        self._coming: Ticket | None = None
        self._digest: hashlib._Hash | None = None

    def begin(self, length: int, checksum: bytes) -> None:
        """With an empty checksum, it is worked out here and written behind the body."""
        self._digest = None if checksum else hashlib.md5(usedforsecurity=False)
        if self._size > SEGMENT_BYTES or not self._spool.is_held(self._path) or self._was_changed():
            self.flush()
            self._path, self._exists = self._spool.new_path(), False
            self._size, self._unwritten = len(self._head), [self._head]
        self._coming = Ticket(self._spool.hold(self._path), self._size + ENTRY.size, length)
        self._size += ENTRY.size + length + (0 if checksum else len(TRAILING))
        self._unwritten.append(ENTRY.pack(length, checksum or TRAILING))

    def write(self, piece: Bytes) -> None:
        """The piece is not copied, and must stay as it is until `flush`."""
        self._unwritten.append(piece)
        if self._digest:
            self._digest.update(piece)

    def finish(self) -> Ticket:
        """The ticket can be read after `flush`."""
        assert self._coming is not None
        ticket, self._coming = self._coming, None
        if self._digest:
            self._unwritten.append(self._digest.hexdigest().encode())
        return self._spool.count(ticket)

    def discard(self) -> None:
        """The bytes stay where they are; their MD5 or their length gives them away."""
        if self._coming is not None:
            if self._digest:
                self._unwritten.append(TRAILING)
            self._spool.let_go(self._path)
            self._coming = None

    def flush(self) -> None:
        if self._unwritten and self._spool.is_held(self._path):
            self._spool.write(self._path, self._unwritten, create=not self._exists)
            self._exists = True

    def _was_changed(self) -> bool:
        """Whether the segment was deleted or replaced since the last `flush`."""
        try:
            return not self._unwritten and os.path.getsize(self._path) != self._size
        except OSError:
            return True
