"""Finds a run's store, and reads it without keeping its writer waiting."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from msprobe_lite.records.body import FormatError
from msprobe_lite.report.store import Row, Store

_BATCH = 2000
_LISTED_RUNS = 8


class Kept(NamedTuple):
    """The values of one step of one process."""

    id: int
    client: str
    role: str
    rank: int
    step: int


class Reader(Store):
    def rows(self) -> Iterator[Row]:
        """In batches, because an open query locks a live run's writer out."""
        last = self._database.execute("SELECT max(id) FROM calls").fetchone()[0] or 0
        for start in range(0, last, _BATCH):
            end = min(start + _BATCH, last)
            yield from list(self._rows("SELECT * FROM calls WHERE id > ? AND id <= ? ORDER BY id", start, end))

    def ranks(self) -> dict[str, int]:
        return dict(self._database.execute("SELECT id, rank FROM clients"))

    def kept_values(self) -> list[Kept]:
        """In the order in which they came."""
        if not self._database.execute("SELECT 1 FROM sqlite_master WHERE name = 'step_values'").fetchall():
            return []
        return [*map(Kept._make, self._database.execute("SELECT id, client, role, rank, step FROM step_values"))]

    def values_body(self, kept: Kept) -> bytes:
        return bytes(self._database.execute("SELECT body FROM step_values WHERE id = ?", (kept.id,)).fetchall()[0][0])


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Reader]:
    if not path.is_file():  # SQLite would make one
        raise FileNotFoundError(f"{path} does not exist")
    with contextlib.closing(Reader.open(path)) as store:
        assert isinstance(store, Reader)
        try:
            yield store
        except (sqlite3.Error, msgspec.DecodeError) as error:
            raise FormatError(f"cannot read {path} ({error})") from None


def find_store(path: Path, run: str | None = None) -> Path:
    """The newest run in a folder, or the newest with that name or time. `path` may also be a store."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    stores = sorted(path.glob("msprobe_*.sqlite"), reverse=True) if path.is_dir() else [path]
    if not stores:
        raise FileNotFoundError(f"{path} holds no run; name the folder that has the msprobe_*.sqlite files")
    if run is None:
        return stores[0]
    known = []
    for candidate in stores:
        with contextlib.suppress(FormatError), reading(candidate) as store:
            if run in (store.name, store.stamp):
                return candidate
            known.append(f"{store.stamp} ({store.name})" if store.name else store.stamp)
    raise FileNotFoundError(f"{path} has no run {run!r}; its newest are: {', '.join(known[:_LISTED_RUNS])}")
