"""Finds a run, and reads its stores without keeping their writers waiting."""

import contextlib
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from msprobe_lite.records.body import FormatError
from msprobe_lite.records.summary import Tally
from msprobe_lite.report.parts import parts_of
from msprobe_lite.report.store import ClientRow, Row, Store
from msprobe_lite.util.text import printable

_BATCH = 2000
_LISTED_RUNS = 8


class Kept(NamedTuple):
    """The values of one step of one process."""

    id: int
    client: str
    role: str
    rank: int
    step: int
    # Which of the run's stores has them.
    part: int = 0


class _Part(Store):
    def rows(self) -> Iterator[Row]:
        """In batches, because an open query locks a live run's writer out."""
        last = self._database.execute("SELECT max(id) FROM calls").fetchone()[0] or 0
        for start in range(0, last, _BATCH):
            end = min(start + _BATCH, last)
            yield from list(self._rows("SELECT * FROM calls WHERE id > ? AND id <= ? ORDER BY id", start, end))

    def kept_values(self, part: int) -> list[Kept]:
        query = "SELECT id, client, role, rank, step, ? FROM step_values"
        return [*map(Kept._make, self._database.execute(query, (part,)))] if self._has_table("step_values") else []

    def values_body(self, kept: Kept) -> bytes:
        return bytes(self._database.execute("SELECT body FROM step_values WHERE id = ?", (kept.id,)).fetchall()[0][0])


class Reader:
    """Reads a whole run, even if it is split over several stores."""

    def __init__(self, named: _Part, parts: Sequence[_Part]) -> None:
        self.name, self.stamp, self._parts = named.name, named.stamp, parts
        self._clients: dict[str, ClientRow] = {}
        # A client that moved to another server is in two stores. Its latest state counts.
        rows = [pair for part in parts for pair in part.clients().items()]
        for client, row in rows:
            known = self._clients.get(client, row)
            self._clients[client] = max(row, known, key=lambda each: (each.finished, each.tally.sent))

    def rows(self) -> Iterator[Row]:
        """A call that two servers have judged comes once."""
        earlier = set[tuple[str, int]]()
        for part in self._parts:
            own = set()
            for row in part.rows():
                if (key := (row.client, row.sequence)) not in earlier:
                    yield row
                if part is not self._parts[-1]:
                    own.add(key)
            earlier |= own

    def tallies(self) -> dict[str, Tally]:
        """Besides those of `ranks`, these are a launcher's, and the problems that a server has found."""
        return {client: row.tally for client, row in self._clients.items()}

    def ranks(self) -> dict[str, int]:
        return {client: row.rank for client, row in self._clients.items() if row.rank is not None}

    def finished_clients(self) -> set[str]:
        return {client for client, row in self._clients.items() if row.finished}

    def kept_values(self) -> list[Kept]:
        """In the order in which they came."""
        return [kept for number, part in enumerate(self._parts) for kept in part.kept_values(number)]

    def values_body(self, kept: Kept) -> bytes:
        return self._parts[kept.part].values_body(kept)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Reader]:
    """Opens the run that the store at `path` belongs to."""
    if not path.is_file():  # SQLite would make one
        raise FileNotFoundError(f"{path} does not exist")
    with contextlib.ExitStack() as stack:
        parts = {each: stack.enter_context(contextlib.closing(_Part.open(each))) for each in parts_of(path)}
        try:
            yield Reader(parts[path], list(parts.values()))
        except (sqlite3.Error, msgspec.DecodeError) as error:
            raise FormatError(f"cannot read {' and '.join(map(str, parts))} ({error})") from None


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
        with contextlib.suppress(FormatError, sqlite3.Error), contextlib.closing(Store.open(candidate)) as store:
            if printable(run) in (store.name, store.stamp):
                return candidate
            known.append(f"{store.stamp} ({store.name})" if store.name else store.stamp)
    raise FileNotFoundError(f"{path} has no run {run!r}; its newest are: {', '.join(known[:_LISTED_RUNS])}")
