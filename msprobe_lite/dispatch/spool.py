"""Bodies wait on disk for their verdict, so that queues carry only tickets."""

import contextlib
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

SPOOL_BYTES = 8 << 30


class Ticket(NamedTuple):
    path: Path
    size: int

    def read(self, limit: int | None = None) -> bytearray:
        body = bytearray(self.size if limit is None else min(limit, self.size))
        with self.path.open("rb") as file:
            file.readinto(body)
        return body


class Entry:
    """A body on its way in."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = path.open("xb")

    def write(self, piece: memoryview) -> None:
        self._file.write(piece)

    def finish(self) -> Ticket:
        size = self._file.tell()
        self._file.close()
        return Ticket(self._path, size)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()
        self._path.unlink(missing_ok=True)


class Spool:
    def __init__(self, parent: Path, limit: int = SPOOL_BYTES) -> None:
        self._directory = Path(tempfile.mkdtemp(prefix=".spool-", dir=parent))
        self._limit = min(limit, shutil.disk_usage(parent).free // 2)
        self._entries = 0
        self._held = 0

    @property
    def full(self) -> bool:
        # Unfinished entries do not count: they can only finish while the server reads.
        return self._held > self._limit

    def begin(self) -> Entry:
        self._entries += 1
        self._directory.mkdir(parents=True, exist_ok=True)  # users clear the output folder between runs
        return Entry(self._directory / f"{self._entries}.body")

    def keep(self, entry: Entry) -> Ticket:
        ticket = entry.finish()
        self._held += ticket.size
        return ticket

    def release(self, ticket: Ticket) -> None:
        self._held -= ticket.size
        ticket.path.unlink(missing_ok=True)

    def close(self) -> None:
        shutil.rmtree(self._directory, ignore_errors=True)
