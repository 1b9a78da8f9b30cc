"""Reads and writes the SQLite file of a run. All of our SQL is here, and docs/contributing.md describes the tables."""

import contextlib
import errno
import os
import sqlite3
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from msprobe_lite.errors import FormatError
from msprobe_lite.records.tally import Tally
from msprobe_lite.report.files import open_for_writing
from msprobe_lite.report.store.paths import lock_for_writing, lock_path, reserve, reserve_new_path, timestamp_of
from msprobe_lite.report.store.rows import (
    CallRow,
    ClientRow,
    CommittedRange,
    JobRow,
    ValuesEntry,
    ValuesRow,
    from_columns,
    to_columns,
)
from msprobe_lite.util import progress

STORE_VERSION = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE run (name TEXT, csv_bytes INTEGER);
CREATE TABLE progress (client TEXT PRIMARY KEY, sequence INTEGER, missed TEXT);
CREATE TABLE clients (id TEXT PRIMARY KEY, rank INTEGER, host TEXT, tally TEXT, finished INTEGER);
CREATE TABLE calls (
    id INTEGER PRIMARY KEY, client TEXT, sequence INTEGER, name TEXT, op TEXT, rank INTEGER, step INTEGER, phase TEXT,
    module TEXT, source TEXT, status TEXT, message TEXT, details BLOB
);
PRAGMA user_version = {STORE_VERSION};
"""
# These tables are created with their first row.
_VALUES_TABLE = """
CREATE TABLE IF NOT EXISTS {} (
    id INTEGER PRIMARY KEY, client TEXT, sequence INTEGER, role TEXT, rank INTEGER, step INTEGER, body BLOB
)
"""
# By whether the table holds the trace.
_VALUES_TABLE_NAMES = {False: "step_values", True: "traces"}
# A query reads at most so many rows, so that it fits between the commits of a live run.
_BATCH_ROWS = 2000
_JOB_TABLE = "CREATE TABLE IF NOT EXISTS job (id TEXT PRIMARY KEY, began REAL, written REAL)"
# The failures that may pass, by a part of SQLite's message, since Python 3.10 does not give us its error code.
# Any other failure means that the store is damaged.
_TEMPORARY_ERRORS = {
    "is full": errno.ENOSPC,
    "I/O error": errno.EIO,
    "lock": errno.EBUSY,
    "readonly": errno.EACCES,
    "unable to open": errno.EACCES,
}


class Store:
    """An open SQLite file with the results of one run. Every report is a view of it.

    Each write is one transaction. It raises `OSError` if it may succeed later, and `FormatError` if it never will.
    """

    def __init__(self, path: Path, lock: int | None = None) -> None:
        self.path, self._lock = path, lock
        self._database = self._connect()
        self._opened_file = path.stat()

    @classmethod
    def create(cls, directory: Path, name: str | None) -> "Store":
        """Create an empty store for a run, and open it for writing. A failure leaves no file behind."""
        path = reserve_new_path(directory)
        with contextlib.ExitStack() as undo:
            undo.callback(lock_path(path).unlink, missing_ok=True)
            undo.callback(path.unlink)
            store = cls(path, lock_for_writing(path, wait=True))
            undo.callback(store.close)
            with store._transaction():
                store._database.executescript(_SCHEMA)
                store._database.execute("INSERT INTO run VALUES (?, NULL)", (name,))
            undo.pop_all()
        return store

    @classmethod
    def open(cls, path: Path, *, to_write: bool = False) -> "Store":
        """Open an existing store.

        Raises:
            BlockingIOError: Another writer has it, or it stays locked against readers.
            FormatError: The file is not a store that this release can read.
        """
        lock = lock_for_writing(path) if to_write else None
        try:
            store = cls(path, lock)
            version = store._database.execute("PRAGMA user_version").fetchone()[0]
        except sqlite3.Error as error:
            if lock is not None:
                os.close(lock)
            if _errno_of(error) == errno.EBUSY:
                raise BlockingIOError(f"{path} is locked by another program; try again") from None
            raise FormatError(f"{path} is not a results store ({error})") from None
        if version != STORE_VERSION:
            store.close()
            raise FormatError(f"{path} has store version {version}, and this msprobe_lite reads {STORE_VERSION}")
        return store

    @property
    def is_in_place(self) -> bool:
        """Whether `path` still names the open file. It does not if the file was deleted, moved or replaced."""
        try:
            return os.path.samestat(self._opened_file, self.path.stat())
        except (FileNotFoundError, NotADirectoryError):
            return False

    @property
    def timestamp(self) -> str:
        """The run's start time, as it appears in the names of its files."""
        return timestamp_of(self.path)

    @property
    def name(self) -> str | None:
        """The name that the user gave the run, if any."""
        row = self._database.execute("SELECT name FROM run").fetchone()
        return str(row[0]) if row and row[0] is not None else None

    @property
    def job(self) -> JobRow | None:
        """The job that the run belongs to. Only an unnamed run has one."""
        rows = self._database.execute("SELECT * FROM job").fetchall() if self._has_table("job") else []
        return JobRow._make(rows[0]) if rows else None

    @property
    def csv_bytes(self) -> int | None:
        """The total size of the CSV files when the run was last closed. None if a row has been added since."""
        size: int | None = self._database.execute("SELECT max(csv_bytes) FROM run").fetchone()[0]
        return size

    @property
    def last_call_id(self) -> int:
        """The id of the newest call. Calls are numbered from 1, and none is ever changed or deleted."""
        return int(self._database.execute("SELECT max(id) FROM calls").fetchone()[0] or 0)

    def rows(self, batch_size: int = _BATCH_ROWS) -> Iterator[CallRow]:
        """Yield the calls that were stored when the iteration began, oldest first.

        They are read in batches, because an open query would block the writer of a live run.
        """
        last = self.last_call_id
        for start in range(0, last, batch_size):
            progress.update(f"reading {self.path.name}: {start:,} of {last:,} calls")
            for _, *columns in self.call_columns(start, min(start + batch_size, last)):
                yield from_columns(columns)

    def call_columns(self, after: int, last: int, *, without_passes: bool = False, limit: int = -1) -> list[Any]:
        """Return the SQL columns, `id` included, of the calls with the ids above `after` and up to `last`."""
        query = "SELECT * FROM calls WHERE id > ? AND id <= ? AND status IS NOT ? ORDER BY id LIMIT ?"
        return self._database.execute(query, (after, last, "pass" if without_passes else None, limit)).fetchall()

    def rows_by_id(self, ids: Sequence[int]) -> dict[int, CallRow]:
        """Return the calls with these ids. An id that no call has is left out."""
        rows = self._database.execute(f"SELECT * FROM calls WHERE id IN ({', '.join('?' * len(ids))})", ids)
        return {row_id: from_columns(columns) for row_id, *columns in rows}

    def clients(self) -> dict[str, ClientRow]:
        """Return the latest state of each client, by its id."""
        return {
            client: ClientRow(rank, host, msgspec.json.decode(tally, type=Tally), bool(finished))
            for client, rank, host, tally, finished in self._database.execute("SELECT * FROM clients").fetchall()
        }

    def progress(self) -> dict[str, CommittedRange]:
        """Return which bodies of each client are stored, by its id."""
        return {
            client: CommittedRange(sequence, msgspec.json.decode(missed, type=tuple[tuple[int, int], ...]))
            for client, sequence, missed in self._database.execute("SELECT * FROM progress")
        }

    def values_entries(self, is_trace: bool = False) -> list[ValuesEntry]:
        """Return an entry for each step whose values are stored, or for each chunk of a trace, oldest first."""
        if not self._has_table(table := _VALUES_TABLE_NAMES[is_trace]):
            return []
        last = self._database.execute(f"SELECT max(id) FROM {table}").fetchone()[0] or 0
        query = f"SELECT id, client, role, rank, step, sequence FROM {table} WHERE id > ? AND id <= ? ORDER BY id"
        batches = (self._database.execute(query, (start, start + _BATCH_ROWS)) for start in range(0, last, _BATCH_ROWS))
        return [ValuesEntry._make((*row, is_trace, 0)) for batch in batches for row in batch]

    def values_body(self, entry: ValuesEntry) -> bytes:
        """Return the body that an entry identifies."""
        query = f"SELECT body FROM {_VALUES_TABLE_NAMES[entry.is_trace]} WHERE id = ?"
        return bytes(self._database.execute(query, (entry.id,)).fetchall()[0][0])

    def write(
        self,
        rows: Sequence[CallRow],
        clients: Mapping[str, ClientRow],
        progress: Mapping[str, CommittedRange],
        values: Sequence[ValuesRow] = (),
        job: JobRow | None = None,
    ) -> None:
        """Add calls and values, and update the clients and their progress, all in one transaction."""
        with self._transaction():
            if job:
                self._database.execute(_JOB_TABLE)
                self._database.execute("INSERT OR IGNORE INTO job VALUES (?, ?, ?)", job)
                self._database.execute("UPDATE job SET written = ?", (time.time(),))
            for is_trace in {row.is_trace for row in values}:
                self._database.execute(_VALUES_TABLE.format(table := _VALUES_TABLE_NAMES[is_trace]))
                own = (row for row in values if row.is_trace == is_trace)
                columns = ((*row[:5], body) for row in own if (body := row.read_body()) is not None)
                self._database.executemany(f"INSERT INTO {table} VALUES (NULL{', ?' * 6})", columns)
            self._database.executemany(f"INSERT INTO calls VALUES (NULL{', ?' * 12})", map(to_columns, rows))
            self._database.executemany(
                "INSERT OR REPLACE INTO clients VALUES (?, ?, ?, ?, ?)",
                [(client, row.rank, row.host, _to_json(row.tally), row.finished) for client, row in clients.items()],
            )
            self._database.executemany(
                "INSERT OR REPLACE INTO progress VALUES (?, ?, ?)",
                [(client, sequence, _to_json(missed)) for client, (sequence, missed) in progress.items()],
            )
            if rows:
                self._database.execute("UPDATE run SET csv_bytes = NULL WHERE csv_bytes IS NOT NULL")

    def register_clients(self, clients: Collection[str]) -> None:
        """Record that these clients belong here, so that a restarted server finds this store even with no rows."""
        with self._transaction():
            self._database.executemany("INSERT OR IGNORE INTO progress VALUES (?, 0, '[]')", zip(clients))

    def set_csv_bytes(self, size: int) -> None:
        """Record the total size of the CSV files, at a time when they have every row."""
        with self._transaction():
            self._database.execute("UPDATE run SET csv_bytes = ?", (size,))

    def restore(self) -> "Store":
        """Copy a store whose file was deleted or replaced back into its folder, through the open connection.

        Returns:
            The copy, open for writing. It has the same name, unless another file has taken that. This store is closed.

        Raises:
            FormatError: The content can no longer be read.
        """
        with contextlib.suppress(sqlite3.Error):
            if self._database.execute("PRAGMA quick_check").fetchall() == [("ok",)]:
                return self._copy_into_folder()
        raise FormatError(f"{self.path} was deleted")

    def close(self) -> None:
        """Close the file, and release the write lock."""
        self._database.close()
        self._unlock()

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(self.path, check_same_thread=False)

    def _copy_into_folder(self) -> "Store":
        temporary = self.path.with_name(f".{self.path.stem}.{os.getpid()}.draft")
        try:
            os.close(open_for_writing(temporary, os.O_TRUNC))
            with self._transaction(), contextlib.closing(sqlite3.connect(temporary)) as copy:
                self._database.backup(copy)
            path = self.path if reserve(self.path) else reserve_new_path(self.path.parent)
            self._unlock()
            lock = lock_for_writing(path, wait=True)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
        self.close()
        return Store(path, lock)

    def _unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _has_table(self, name: str) -> bool:
        return bool(self._database.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (name,)).fetchall())

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        try:
            with self._database:
                yield
        except sqlite3.DatabaseError as error:
            if number := _errno_of(error):
                self._database.rollback()
                raise OSError(number, str(error)) from None
            raise FormatError(f"{self.path} is damaged ({error})") from None


def _errno_of(error: sqlite3.Error) -> int | None:
    """Return the errno of a failure that may pass, and None for any other."""
    return next((number for text, number in _TEMPORARY_ERRORS.items() if text in str(error)), None)


def _to_json(value: object) -> str:
    return msgspec.json.encode(value).decode()
