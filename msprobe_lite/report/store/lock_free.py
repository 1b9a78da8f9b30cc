"""Reads a store without taking a lock, so that its writer never waits for the reader.

SQLite's own readers lock the file, and a commit waits until they are done. Here a query runs without a lock, and its
result counts only if no commit has touched the file meanwhile. Otherwise the query runs again.
"""

import contextlib
import os
import sqlite3
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from msprobe_lite.report.store.database import Store

# Every commit adds one to these bytes of the file's header.
_CHANGE_COUNTER = slice(24, 28)
_RETRY_SECONDS = 0.005
# A writer that has not touched its journal for this long has died.
_ABANDONED_SECONDS = 60.0
_MAX_WAIT_SECONDS = 5.0


class LockFreeStore(Store):
    """A store that is only read. It needs no permission to write, and creates no file.

    Its methods raise `BlockingIOError` if they find no pause between the writer's commits.
    """

    def _connect(self) -> sqlite3.Connection:
        return cast(sqlite3.Connection, _Connection(self.path))


def file_version(path: Path) -> tuple[object, ...]:
    """Return a value that changes whenever the store does."""
    with open(path, "rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        return file.read(_CHANGE_COUNTER.stop)[_CHANGE_COUNTER], status.st_ino, status.st_size, status.st_mtime_ns


class _Rows(list[Any]):
    """A query's whole result, with the methods of a cursor that `Store` uses."""

    def fetchone(self) -> Any:
        return self[0] if self else None

    def fetchall(self) -> list[Any]:
        return self


class _Connection:
    """The part of `sqlite3.Connection` that `Store` reads through. Several threads may use it."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def execute(self, query: str, parameters: Sequence[object] = ()) -> _Rows:
        deadline = time.monotonic() + _MAX_WAIT_SECONDS
        while time.monotonic() < deadline:
            # The order matters: a commit that overlaps the query has either its journal left, or changed the version.
            before = file_version(self._path)
            if not self._is_committing():
                result = self._attempt(query, parameters)
                if not self._is_committing() and file_version(self._path) == before:
                    if isinstance(result, sqlite3.Error):
                        raise result
                    return result
            time.sleep(_RETRY_SECONDS)
        raise BlockingIOError(f"{self._path} is being written without a pause")

    def close(self) -> None:
        """Do nothing, since no file is open between queries."""

    def _attempt(self, query: str, parameters: Sequence[object]) -> _Rows | sqlite3.Error:
        # With `immutable`, SQLite takes no lock and trusts its cache, so each query needs a new connection.
        uri = f"{self._path.absolute().as_uri()}?mode=ro&immutable=1"
        try:
            with contextlib.closing(sqlite3.connect(uri, uri=True)) as database:
                return _Rows(database.execute(query, parameters).fetchall())
        except sqlite3.Error as error:
            return error

    def _is_committing(self) -> bool:
        """Return whether the file may be half written. SQLite sets its journal's first byte before it touches it."""
        try:
            descriptor = os.open(f"{self._path}-journal", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except FileNotFoundError:
            return False
        with open(descriptor, "rb", buffering=0) as journal:
            is_active, age = any(journal.read(1)), time.time() - os.fstat(descriptor).st_mtime
        if is_active and age > _ABANDONED_SECONDS:
            raise BlockingIOError(
                f"the writer of {self._path} has stopped in the middle of a commit; "
                "run `msprobe-lite report` on it once, which takes that commit back"
            )
        return is_active
