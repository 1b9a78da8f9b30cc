"""Reads a whole run, even while it is being written, and even if it is split over several stores."""

import contextlib
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from msprobe_lite.errors import FormatError
from msprobe_lite.records.metadata import RoleRank
from msprobe_lite.records.trace import Trace
from msprobe_lite.report.store.database import Store
from msprobe_lite.report.store.discovery import OpenStore, stores_of_run
from msprobe_lite.report.store.rows import CallRow, ClientRow, ValuesEntry


class RunReader:
    """Presents the stores of one run as a single one. `open_run` makes it."""

    def __init__(self, requested: Store, stores: Sequence[Store]) -> None:
        self.name, self.timestamp, self.stores = requested.name, requested.timestamp, stores
        # Read before any call, so that a run which ends meanwhile does not look complete with calls missing.
        self.clients: dict[str, ClientRow] = {}
        for store in stores:
            for client, row in store.clients().items():
                # A client that moved to another server is in two stores. Its latest state counts.
                known = self.clients.get(client, row)
                self.clients[client] = max(row, known, key=lambda each: (each.finished, each.tally.sent))

    def rows(self) -> Iterator[CallRow]:
        """Yield every call once, also one that two servers have checked."""
        in_earlier_stores = set[tuple[str, int]]()
        for store in self.stores:
            in_this_store = set()
            for row in store.rows():
                if (key := (row.client, row.sequence)) not in in_earlier_stores:
                    yield row
                if store is not self.stores[-1]:
                    in_this_store.add(key)
            in_earlier_stores |= in_this_store

    def values_entries(self, is_trace: bool = False) -> list[ValuesEntry]:
        """Return an entry for each step whose values are stored, or each chunk of a trace, in the order of arrival."""
        entries = {
            (entry.client, entry.sequence): entry._replace(store_index=index)  # two servers may have one body
            for index, store in enumerate(self.stores)
            for entry in store.values_entries(is_trace)
        }
        return list(entries.values())

    def values_body(self, entry: ValuesEntry) -> bytes:
        """Return the body that an entry identifies."""
        return self.stores[entry.store_index].values_body(entry)

    def trace(self, process: RoleRank | None = None) -> Trace:
        """Return the trace of a role and rank, by default the first. Of several starts, it is that of the last.

        Example:
            losses = {point.step: point.loss for point in run.trace().curve()}
        """
        entries = self.values_entries(is_trace=True)
        last_clients = {(entry.role, entry.rank): entry.client for entry in entries}
        client = last_clients.get(process or min(last_clients, default=("", 0)))
        return Trace(self.values_body(entry) for entry in entries if entry.client == client)


@contextlib.contextmanager
def open_run(path: Path, open_store: OpenStore = Store.open) -> Iterator[RunReader]:
    """Open the run that the store at `path` belongs to.

    Raises:
        FormatError: One of its stores is damaged, or was written by a later release.
        OSError: One of its stores cannot be opened at present.

    Example:
        with open_run(find_store(folder)) as run:
            names = [row.name for row in run.rows()]
    """
    if not path.is_file():  # SQLite would create it
        raise FileNotFoundError(f"{path} does not exist")
    paths = stores_of_run(path, open_store)
    with contextlib.ExitStack() as stack:
        stores = {each: stack.enter_context(contextlib.closing(open_store(each))) for each in paths}
        try:
            yield RunReader(stores[path], list(stores.values()))
        except (sqlite3.Error, msgspec.DecodeError) as error:
            raise FormatError(f"cannot read {' and '.join(map(str, stores))} ({error})") from None
