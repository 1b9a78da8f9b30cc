"""One SQLite file a run. Every other report is a view of it."""

import contextlib
import fcntl
import os
import sqlite3
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import msgspec

from msprobe_lite.records.body import FormatError
from msprobe_lite.records.origin import Origin, Rerun
from msprobe_lite.records.result import OutputResult, Result, Status
from msprobe_lite.records.summary import Tally

STORE_VERSION = 1
FILE_MODE = 0o640
_SCHEMA = f"""
BEGIN;
CREATE TABLE run (name TEXT);
CREATE TABLE clients (id TEXT PRIMARY KEY, rank INTEGER, host TEXT, tally TEXT, finished INTEGER);
CREATE TABLE calls (
    id INTEGER PRIMARY KEY, client TEXT, sequence INTEGER, name TEXT, op TEXT, rank INTEGER, step INTEGER, phase TEXT,
    module TEXT, source TEXT, status TEXT, message TEXT, details BLOB
);
PRAGMA user_version = {STORE_VERSION};
COMMIT;
"""
_STATUSES = {status.word: status for status in Status}


class _Details(msgspec.Struct):
    outputs: tuple[OutputResult, ...]
    accepted: bool
    rerun: Rerun | None
    heavy: bool = False


class Row(NamedTuple):
    client: str
    sequence: int
    # As in the CSVs: `Aten.mm.12`.
    name: str
    result: Result


class Store:
    def __init__(self, path: Path, lock: int | None = None) -> None:
        self.path, self._lock = path, lock
        self._database = sqlite3.connect(path, check_same_thread=False)
        # A verdict must outlive our process. Outliving the machine is not worth a disk flush for each batch.
        self._database.execute("PRAGMA synchronous = OFF")

    @property
    def stamp(self) -> str:
        return self.path.stem.removeprefix("msprobe_")

    @classmethod
    def create(cls, directory: Path, name: str | None) -> "Store":
        """Takes the first free second as its time, so that no run overwrites another."""
        moment = datetime.now()
        while True:
            path = directory / f"msprobe_{moment:%Y%m%d%H%M%S}.sqlite"
            moment += timedelta(seconds=1)
            if any(directory.glob(f"api_precision_compare_*_{path.stem.removeprefix('msprobe_')}_rank*.csv")):
                continue
            with contextlib.suppress(FileExistsError):
                os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, FILE_MODE))
                break
        store = cls(path, _lock_for_writing(path))
        store._database.executescript(_SCHEMA)
        store._database.execute("INSERT INTO run VALUES (?)", (name,))
        store.commit()
        return store

    @classmethod
    def open(cls, path: Path, *, to_write: bool = False) -> "Store":
        """Raises `BlockingIOError` if another writer has it."""
        lock = _lock_for_writing(path) if to_write else None
        try:
            store = cls(path, lock)
            version = store._database.execute("PRAGMA user_version").fetchone()[0]
        except sqlite3.Error as error:
            if lock is not None:
                os.close(lock)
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

    @property
    def name(self) -> str | None:
        row = self._database.execute("SELECT name FROM run").fetchone()
        return str(row[0]) if row and row[0] is not None else None

    def add(self, row: Row) -> None:
        result = row.result
        origin = msgspec.structs.astuple(result.origin)
        details = msgspec.msgpack.encode(_Details(result.outputs, result.accepted, result.rerun, result.heavy))
        values = (row.client, row.sequence, row.name, result.op, *origin, result.status.word, result.message, details)
        self._database.execute(f"INSERT INTO calls VALUES (NULL{', ?' * len(values)})", values)

    def set_client(self, client: str, rank: int, host: str, tally: Tally, finished: bool) -> None:
        values = (client, rank, host, msgspec.json.encode(tally).decode(), finished)
        self._database.execute("INSERT OR REPLACE INTO clients VALUES (?, ?, ?, ?, ?)", values)

    def rows(self) -> Iterator[Row]:
        query = "SELECT * FROM calls ORDER BY id"
        for _, client, sequence, name, op, *origin, status, message, packed in self._database.execute(query):
            details = msgspec.structs.astuple(msgspec.msgpack.decode(packed, type=_Details))
            yield Row(client, sequence, name, Result(op, Origin(*origin), _STATUSES[status], message, *details))

    def tallies(self) -> dict[str, Tally]:
        rows = self._database.execute("SELECT id, tally FROM clients")
        return {client: msgspec.json.decode(tally, type=Tally) for client, tally in rows}

    def commit(self) -> None:
        self._database.commit()

    def close(self) -> None:
        self._database.close()
        if self._lock is not None:
            os.close(self._lock)


def _lock_for_writing(path: Path) -> int | None:
    # On a file of its own: over NFS a lock on the store itself would shut SQLite out.
    descriptor = os.open(path.with_name(f".{path.stem}.lock"), os.O_RDWR | os.O_CREAT, FILE_MODE)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise
    except OSError:
        pass  # this file system has no locks
    return descriptor
