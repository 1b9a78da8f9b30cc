"""Finds stores in an output folder: by a run's name or time, by a client, and by another store of the same run."""

import contextlib
import re
import sqlite3
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from msprobe_lite.errors import FormatError, MsprobeError
from msprobe_lite.report.store.database import Store
from msprobe_lite.report.store.paths import list_stores
from msprobe_lite.report.store.rows import CommittedRange, JobRow
from msprobe_lite.util.text import escape_controls

# Only a store that still has the name we gave it is joined with others.
_ORIGINAL_NAME = f"msprobe_{'[0-9]' * 14}.sqlite"
# A file server's clock may differ from ours.
_CLOCK_MARGIN_SECONDS = 600.0
_MAX_LISTED_RUNS = 8
_SQLITE_HEADER = b"SQLite format 3\0"

OpenStore = Callable[[Path], Store]


def find_store(path: Path, run: str | None = None) -> Path:
    """Return the newest store in a folder, or the newest with the name or time `run`. `path` may be a run's file."""
    if not path.exists():
        raise MsprobeError(f"{path} does not exist; {_path_advice(path.parent)}")
    stores = list_stores(path) if path.is_dir() and path.suffix != ".evidence" else [_store_of_file(path)]
    if not stores:
        raise MsprobeError(f"{path} holds no run; {_path_advice(path)}")
    if run is None:
        return stores[0]
    known = []
    for candidate in stores:
        with contextlib.suppress(FormatError, sqlite3.Error), contextlib.closing(Store.open(candidate)) as store:
            if escape_controls(run) in (store.name, store.timestamp):
                return candidate
            known.append(f"{store.timestamp} ({store.name})" if store.name else store.timestamp)
    raise MsprobeError(f"{path} has no run {run!r}; its newest are: {', '.join(known[:_MAX_LISTED_RUNS])}")


def _store_of_file(path: Path) -> Path:
    """Return a store itself, or the store that a CSV file, a page or an evidence folder belongs to."""
    if path.suffix == ".sqlite" or _is_sqlite(path):
        return path
    if path.suffix == ".msprobe":
        raise MsprobeError(f"{path} is a recording, which has no verdicts; give it to `msprobe-lite check` first")
    timestamp = re.search(r"\d{14}", path.name)
    if timestamp and (store := path.with_name(f"msprobe_{timestamp[0]}.sqlite")).is_file():
        return store
    raise MsprobeError(f"{path} is not a results store (a msprobe_*.sqlite file); {_path_advice(path.parent)}")


def _is_sqlite(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER


def _path_advice(parent: Path) -> str:
    """Return what to give in place of a wrong path: `parent` or the folders in it, if they have runs."""
    stores = [*parent.glob(_ORIGINAL_NAME)] or parent.glob(f"*/{_ORIGINAL_NAME}")
    if folders := sorted({str(store.parent) for store in stores}):
        return f"there are runs in {', '.join(folders[:_MAX_LISTED_RUNS])}"
    return "name the folder that has the msprobe_*.sqlite files, on the host that checked the run"


def find_two_runs(old: Path, new: Path, old_run: str | None, new_run: str | None) -> tuple[Path, Path]:
    """Return the two stores that `diff` is to compare, as `find_store` finds them. They must be of different runs."""
    old_store, new_store = find_store(old, old_run), find_store(new, new_run)
    if old_store.samefile(new_store):
        raise MsprobeError(f"OLD and NEW are both {old_store}; name the other run with --old-run or --new-run")
    if any(map(new_store.samefile, stores_of_run(old_store))):
        raise MsprobeError(
            f"{old_store} and {new_store} are parts of one run; to compare them, move one to another folder"
        )
    return old_store, new_store


def open_named_store(directory: Path, name: str) -> Store | None:
    """Open for writing the newest store of the run with that name, among those that have no writer."""
    for path in list_stores(directory):
        with contextlib.suppress(FormatError, OSError, sqlite3.Error):
            store = Store.open(path, to_write=True)
            if store.name == name:
                return store
            store.close()
    return None


def find_client_stores(directory: Path, clients: Collection[str]) -> dict[str, tuple[Path, CommittedRange]]:
    """Return the newest store that knows each client, and the client's progress there. Unknown clients are left out."""
    found: dict[str, tuple[Path, CommittedRange]] = {}
    for path in list_stores(directory):
        if len(found) == len(clients):
            break
        with contextlib.suppress(FormatError, OSError, sqlite3.Error), contextlib.closing(Store.open(path)) as store:
            for client, progress in store.progress().items():
                if client in clients:
                    found.setdefault(client, (path, progress))
    return found


def stores_of_run(path: Path, open_store: OpenStore = Store.open) -> list[Path]:
    """Return all the stores of the run that `path` belongs to, oldest first.

    A run has several if its processes reached different servers that share a folder. They are the stores in that
    folder with the same run name. For an unnamed run, they are the stores of the same job that were being written at
    the same time, since a later job may have the same id.
    """
    name, job = _read_identity(path, open_store) if path.match(_ORIGINAL_NAME) else (None, None)
    if name:
        neighbors = path.parent.glob(_ORIGINAL_NAME)
        return sorted(other for other in neighbors if other == path or _read_identity(other, open_store)[0] == name)
    if job is None:
        return [path]
    found, others = {path: job}, dict(_stores_of_job(path, job, open_store))
    while overlapping := [key for key, other in others.items() if any(_overlap(other, j) for j in found.values())]:
        found |= {key: others.pop(key) for key in overlapping}
    return sorted(found)


def _read_identity(path: Path, open_store: OpenStore) -> tuple[str | None, JobRow | None]:
    """Return a store's run name and job. One that stays locked raises `BlockingIOError`, since it may be the run's."""
    with contextlib.suppress(FormatError, sqlite3.Error):
        if path.is_file():
            with contextlib.closing(open_store(path)) as store:
                return store.name, store.job
    return None, None


def _stores_of_job(path: Path, job: JobRow, open_store: OpenStore) -> Iterator[tuple[Path, JobRow]]:
    """Yield the other stores with that job's id, without opening those that were last changed before it began."""
    changed_at = {}
    for other in path.parent.glob(_ORIGINAL_NAME):
        with contextlib.suppress(FileNotFoundError):
            changed_at[other] = other.stat().st_mtime
    earliest = job.began
    for other in sorted(changed_at, key=changed_at.__getitem__, reverse=True):
        if changed_at[other] < earliest - _CLOCK_MARGIN_SECONDS:
            return
        if other != path and (other_job := _read_identity(other, open_store)[1]) and other_job.id == job.id:
            earliest = min(earliest, other_job.began)
            yield other, other_job


def _overlap(one: JobRow, other: JobRow) -> bool:
    return one.began < other.written and other.began < one.written
