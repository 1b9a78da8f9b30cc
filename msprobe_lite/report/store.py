"""One SQLite file a run. Every other report is a view of it."""

import contextlib
import errno
import fcntl
import os
import sqlite3
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from msprobe_lite.records.body import Bytes, FormatError
from msprobe_lite.records.origin import Origin, Rerun
from msprobe_lite.records.result import OutputResult, Result, SkipCause, Status
from msprobe_lite.records.summary import Tally

STORE_VERSION = 1
FILE_MODE = 0o640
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
# Made with its first row.
_VALUES_TABLE = """
CREATE TABLE IF NOT EXISTS step_values (
    id INTEGER PRIMARY KEY, client TEXT, sequence INTEGER, role TEXT, rank INTEGER, step INTEGER, body BLOB
)
"""
# Only a run without a name has it.
_JOB_TABLE = "CREATE TABLE IF NOT EXISTS job (id TEXT PRIMARY KEY, began REAL, written REAL)"
# By a part of SQLite's message: why a write failed. Any other failure means that the store is damaged.
_WRITE_ERRORS = {
    "is full": errno.ENOSPC,
    "I/O error": errno.EIO,
    "lock": errno.EBUSY,
    "readonly": errno.EACCES,
    "unable to open": errno.EACCES,
}
_STATUSES = {status.word: status for status in Status}

_Store = TypeVar("_Store", bound="Store")


class _Details(msgspec.Struct):
    outputs: tuple[OutputResult, ...]
    accepted: bool
    rerun: Rerun | None
    skip_cause: SkipCause = SkipCause.OTHER
    misuse: str = ""
    signature: int = 0
    role: str = ""


class Row(NamedTuple):
    client: str
    sequence: int
    # As in the CSVs: `Aten.mm.12`.
    name: str
    result: Result


class ValuesRow(NamedTuple):
    client: str
    sequence: int
    role: str
    rank: int
    step: int
    # Those of a thousand ranks may wait for one commit, so each is read only when it is written. None: it is lost.
    read_body: Callable[[], Bytes | None]


class ClientRow(NamedTuple):
    # None for a row that only adds to the run's tally: a launcher's, or a problem that the server found.
    rank: int | None
    host: str
    tally: Tally
    finished: bool


class Job(NamedTuple):
    """The job that an unnamed run belongs to, and the times of the run's start and of its last write."""

    id: str
    began: float
    written: float = 0.0


class Progress(NamedTuple):
    """Which of a client's bodies the store has: those up to `sequence`, but for the half-open ranges in `missed`."""

    sequence: int = 0
    missed: tuple[tuple[int, int], ...] = ()


class Store:
    """A write happens whole or not at all. It raises `OSError` if it may work later, and `FormatError` if never."""

    def __init__(self, path: Path, lock: int | None = None) -> None:
        self.path, self._lock = path, lock
        self._database = sqlite3.connect(path, check_same_thread=False)
        self._identity = path.stat()

    @property
    def is_in_place(self) -> bool:
        """False if the file was deleted, moved or replaced after it was opened."""
        try:
            return os.path.samestat(self._identity, self.path.stat())
        except (FileNotFoundError, NotADirectoryError):
            return False

    @property
    def stamp(self) -> str:
        return self.path.stem.removeprefix("msprobe_")

    @classmethod
    def create(cls, directory: Path, name: str | None) -> "Store":
        path = _reserve_path(directory)
        with contextlib.ExitStack() as undo:
            undo.callback(_lock_path(path).unlink, missing_ok=True)
            undo.callback(path.unlink)
            store = cls(path, _lock_for_writing(path, wait=True))
            undo.callback(store.close)
            with store._writing():
                store._database.executescript(_SCHEMA)
                store._database.execute("INSERT INTO run VALUES (?, NULL)", (name,))
            undo.pop_all()
        return store

    @classmethod
    def open(cls: type[_Store], path: Path, *, to_write: bool = False) -> _Store:
        """Raises `BlockingIOError` if another writer has it, or if it stays locked against readers."""
        lock = _lock_for_writing(path) if to_write else None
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

    @classmethod
    def resume(cls, directory: Path, name: str) -> "Store | None":
        """The newest store of that name which nobody is writing."""
        for path in sorted(directory.glob("msprobe_*.sqlite"), reverse=True):
            with contextlib.suppress(FormatError, OSError, sqlite3.Error):
                store = cls.open(path, to_write=True)
                if store.name == name:
                    return store
                store.close()
        return None

    @classmethod
    def find(cls, directory: Path, clients: Collection[str]) -> dict[str, tuple[Path, Progress]]:
        """The newest store that knows each of these clients, if any does."""
        found: dict[str, tuple[Path, Progress]] = {}
        for path in sorted(directory.glob("msprobe_*.sqlite"), reverse=True):
            if len(found) == len(clients):
                break
            with contextlib.suppress(FormatError, OSError, sqlite3.Error), contextlib.closing(cls.open(path)) as store:
                found = {key: (path, value) for key, value in store.progress().items() if key in clients} | found
        return found

    def restored(self) -> "Store":
        """Copies a store that is no longer in place back into its folder, through the connection that is still open.

        Returns the copy. It has the same name, unless another file has taken that.
        """
        with contextlib.suppress(sqlite3.Error):
            if self._database.execute("PRAGMA quick_check").fetchall() == [("ok",)]:
                return self._copy()
        raise FormatError(f"{self.path} was deleted")

    def _copy(self) -> "Store":
        draft = self.path.with_name(f".{self.path.stem}.{os.getpid()}.draft")
        try:
            os.close(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, FILE_MODE))
            with self._writing(), contextlib.closing(sqlite3.connect(draft)) as copy:
                self._database.backup(copy)
            path = self.path if _reserve(self.path) else _reserve_path(self.path.parent)
            self._unlock()
            lock = _lock_for_writing(path, wait=True)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        self.close()
        return Store(path, lock)

    @property
    def job(self) -> Job | None:
        rows = self._database.execute("SELECT * FROM job").fetchall() if self._has_table("job") else []
        return Job._make(rows[0]) if rows else None

    @property
    def csv_bytes(self) -> int | None:
        """The size of the CSVs when they last had every row. None from the next row until the store is closed."""
        size: int | None = self._database.execute("SELECT max(csv_bytes) FROM run").fetchone()[0]
        return size

    @property
    def name(self) -> str | None:
        row = self._database.execute("SELECT name FROM run").fetchone()
        return str(row[0]) if row and row[0] is not None else None

    def write(
        self,
        rows: Sequence[Row],
        clients: Mapping[str, ClientRow],
        progress: Mapping[str, Progress],
        values: Sequence[ValuesRow] = (),
        job: Job | None = None,
    ) -> None:
        with self._writing():
            if job:
                self._database.execute(_JOB_TABLE)
                self._database.execute("INSERT OR IGNORE INTO job VALUES (?, ?, ?)", job)
                self._database.execute("UPDATE job SET written = ?", (time.time(),))
            if values:
                self._database.execute(_VALUES_TABLE)
                cells = ((*row[:-1], body) for row in values if (body := row.read_body()) is not None)
                self._database.executemany(f"INSERT INTO step_values VALUES (NULL{', ?' * 6})", cells)
            self._database.executemany(f"INSERT INTO calls VALUES (NULL{', ?' * 12})", map(_cells, rows))
            self._database.executemany(
                "INSERT OR REPLACE INTO clients VALUES (?, ?, ?, ?, ?)",
                [(key, row.rank, row.host, _json(row.tally), row.finished) for key, row in clients.items()],
            )
            self._database.executemany(
                "INSERT OR REPLACE INTO progress VALUES (?, ?, ?)",
                [(key, sequence, _json(missed)) for key, (sequence, missed) in progress.items()],
            )
            if rows:
                self._database.execute("UPDATE run SET csv_bytes = NULL WHERE csv_bytes IS NOT NULL")

    def enroll(self, clients: Collection[str]) -> None:
        """From now on `find` leads these clients here, even if none of their rows gets stored."""
        with self._writing():
            self._database.executemany("INSERT OR IGNORE INTO progress VALUES (?, 0, '[]')", zip(clients))

    def set_csv_bytes(self, size: int) -> None:
        with self._writing():
            self._database.execute("UPDATE run SET csv_bytes = ?", (size,))

    def rows(self) -> Iterator[Row]:
        return self._rows("SELECT * FROM calls ORDER BY id")

    def _rows(self, query: str, *values: object) -> Iterator[Row]:
        for _, client, sequence, name, op, *origin, status, message, packed in self._database.execute(query, values):
            *details, role = msgspec.structs.astuple(msgspec.msgpack.decode(packed, type=_Details))
            yield Row(
                client, sequence, name, Result(op, Origin(*[*origin, role]), _STATUSES[status], message, *details)
            )

    def clients(self) -> dict[str, ClientRow]:
        return {
            client: ClientRow(rank, host, msgspec.json.decode(tally, type=Tally), bool(finished))
            for client, rank, host, tally, finished in self._database.execute("SELECT * FROM clients").fetchall()
        }

    def progress(self) -> dict[str, Progress]:
        return {
            client: Progress(sequence, msgspec.json.decode(missed, type=tuple[tuple[int, int], ...]))
            for client, sequence, missed in self._database.execute("SELECT * FROM progress")
        }

    def close(self) -> None:
        self._database.close()
        self._unlock()

    def _unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _has_table(self, name: str) -> bool:
        return bool(self._database.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (name,)).fetchall())

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with self._database:
                yield
        except sqlite3.DatabaseError as error:
            if number := _errno_of(error):
                self._database.rollback()
                raise OSError(number, str(error)) from None
            raise FormatError(f"{self.path} is damaged ({error})") from None


def _errno_of(error: sqlite3.Error) -> int | None:
    return next((number for words, number in _WRITE_ERRORS.items() if words in str(error)), None)


def _reserve(path: Path) -> bool:
    with contextlib.suppress(FileExistsError):
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, FILE_MODE))
        return True
    return False


def _reserve_path(directory: Path) -> Path:
    """Takes the first free second as the store's time, so that no run overwrites another."""
    moment = datetime.now()
    while True:
        stamp = f"{moment:%Y%m%d%H%M%S}"
        if not any(directory.glob(f"*_{stamp}_rank*.csv")) and _reserve(path := directory / f"msprobe_{stamp}.sqlite"):
            return path
        moment += timedelta(seconds=1)


def _cells(row: Row) -> tuple[object, ...]:
    result = row.result
    *origin, role = msgspec.structs.astuple(result.origin)
    kept = (result.outputs, result.accepted, result.rerun, result.skip_cause, result.misuse, result.signature)
    details = msgspec.msgpack.encode(_Details(*kept, role))
    return (row.client, row.sequence, row.name, result.op, *origin, result.status.word, result.message, details)


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _lock_path(path: Path) -> Path:
    return path.with_name(f".{path.stem}.lock")


def _lock_for_writing(path: Path, *, wait: bool = False) -> int | None:
    # On a file of its own: over NFS a lock on the store itself would shut SQLite out.
    descriptor = os.open(_lock_path(path), os.O_RDWR | os.O_CREAT, FILE_MODE)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        os.close(descriptor)
        raise
    except OSError:
        pass  # this file system has no locks
    return descriptor
