"""Writes a run's store, and keeps its CSV files, its evidence and its counts consistent with the store."""

import contextlib
import logging
import sqlite3
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from msgspec import DecodeError
from msgspec.structs import replace

from msprobe_lite.errors import FormatError
from msprobe_lite.records.codec.envelope import Bytes
from msprobe_lite.records.policy import DEFAULT_EVIDENCE_BYTES
from msprobe_lite.records.result import Result
from msprobe_lite.records.summary import Summary
from msprobe_lite.records.tally import Tally
from msprobe_lite.report.counts.run import RunCounts
from msprobe_lite.report.csv.writer import CsvOptions, RunCsvFiles
from msprobe_lite.report.store.database import Store
from msprobe_lite.report.store.discovery import open_named_store
from msprobe_lite.report.store.evidence import EvidenceRef, EvidenceStore
from msprobe_lite.report.store.rows import CallRow, ClientRow, CommittedRange, JobRow, ValuesRow
from msprobe_lite.util.text import escape_controls

log = logging.getLogger(__name__)

_DEFAULT_CSV_OPTIONS = CsvOptions()
# A launcher's tally until it has said goodbye.
_COMMAND_RUNNING = Tally(problems=("the command is still running, or `msprobe-lite run` did not see its end",))


@dataclass
class _Uncommitted:
    """The changes that wait for the next commit."""

    rows: list[CallRow] = field(default_factory=list)
    values: list[ValuesRow] = field(default_factory=list)
    progress: dict[str, CommittedRange] = field(default_factory=dict)
    # Whether any change is worth creating a store for.
    needs_store: bool = False


class RunWriter:
    """The only writer of a run's files.

    Only `commit`, `flush` and `close` write. After an `OSError` they have lost nothing, and can be called again. No
    file is created until there is something to store.

    Args:
        directory: The output folder.
        name: The run's name. A named run continues the newest store with that name.
        earlier: A store to continue, in preference to that one.
        evidence_bytes: The quota for the run's evidence.
        csv_options: Which CSV files to write, and in which language.
        job: The id that joins the stores of an unnamed run, if several servers write it.

    Example:
        writer = RunWriter(folder, "my run")
        writer.add("client", 1, result)
        writer.set_client("client", 0, "host", Tally(sent=1), finished=True)
        writer.close()
        print(writer.summary().outcome, writer.path)
    """

    def __init__(
        self,
        directory: Path,
        name: str | None,
        earlier: Path | None = None,
        evidence_bytes: int = DEFAULT_EVIDENCE_BYTES,
        csv_options: CsvOptions = _DEFAULT_CSV_OPTIONS,
        job: str = "",
    ) -> None:
        self._directory, self.name, self._evidence_bytes = directory, name, evidence_bytes
        self._job = JobRow(job, time.time()) if job and not name else None
        self._csv_files = RunCsvFiles(directory, csv_options)
        # By client and sequence number.
        self._offered_evidence: dict[tuple[str, int], EvidenceRef] = {}
        self.clients: dict[str, ClientRow] = {}
        self._reset()
        if not (earlier and self.resume(earlier)) and name and (store := open_named_store(directory, name)):
            self._load(store)

    def _reset(self) -> None:
        """Forget the store, and all that was read from it or waits for it."""
        self._store: Store | None = None
        self._evidence: EvidenceStore | None = None
        self.path: Path | None = None
        self.progress: dict[str, CommittedRange] = {}
        self._counts = RunCounts()
        self._uncommitted = _Uncommitted()
        self._changed_clients: set[str] = set()

    def resume(self, path: Path) -> bool:
        """Continue the store at `path`, and return whether it is now this writer's.

        That is possible only if this writer has nothing yet, and the store has no other writer.
        """
        if self.path is None and not self._uncommitted.needs_store:
            with contextlib.suppress(FormatError, OSError):
                self._load(Store.open(path, to_write=True))
        return self.path == path

    def add(self, client: str, sequence: int, result: Result) -> None:
        """Add the verdict on a call. Calls are numbered in the order in which they are added."""
        self._uncommitted.rows.append(CallRow(client, sequence, self._counts.add(client, result), result))
        self._uncommitted.needs_store = True

    def add_values(self, row: ValuesRow) -> None:
        """Add the values of a step. Their body must stay readable until the next commit."""
        self._uncommitted.values.append(row._replace(read_body=partial(self._read_values, row)))
        self._uncommitted.needs_store = True

    def offer_evidence(self, client: str, sequence: int, body: EvidenceRef) -> None:
        """Offer a call's body as evidence, before adding its verdict. It must stay until that is committed."""
        self._offered_evidence[client, sequence] = body

    def register_client(self, client: str, rank: int | None, host: str) -> None:
        """Record a client that has connected, so that the run is incomplete until it ends. A launcher has no rank."""
        if client not in self.clients:
            self.clients[client] = ClientRow(rank, host, _COMMAND_RUNNING if rank is None else Tally(), False)
            self._changed_clients.add(client)

    def set_client(self, client: str, rank: int | None, host: str, tally: Tally, finished: bool) -> None:
        """Record a client's latest tally, and whether it has said goodbye."""
        self.clients[client] = ClientRow(rank, host, tally, finished)
        self._changed_clients.add(client)
        self._uncommitted.needs_store |= rank is not None or tally != Tally()

    def set_progress(self, client: str, progress: CommittedRange) -> None:
        """Record which of a client's bodies will be stored once the next commit has succeeded."""
        self.progress[client] = self._uncommitted.progress[client] = progress

    def set_problem(self, key: str, problem: str) -> None:
        """Make the run incomplete for the given reason. An empty `problem` withdraws the one with that key."""
        if problem or key in self.clients:
            self.set_client(key, None, "", Tally(problems=(escape_controls(problem),) if problem else ()), True)

    def record_spool_loss(self, client: str) -> None:
        """Make the run and that client's summary incomplete, because some of its bodies vanished from the spool."""
        spool = f"the server's spool in {self._directory}"
        self._record_loss(
            client, f"calls or values were lost, because {spool} was deleted or damaged; run the job again"
        )

    def unfinished_ranks(self, connected: Collection[str]) -> list[int]:
        """Return the ranks whose end was not seen, in any start of the run. A reader of the store finds the same.

        An idle process needs no goodbye, unless it is still `connected` and so may compute again.
        """
        for client, row in list(self.clients.items()):
            if client in connected and row.rank is not None and not row.finished and row.is_complete(0):
                self.set_client(client, row.rank, row.host, replace(row.tally, at_rest=False, serves=False), False)
        calls = self._counts.calls_by_client
        unfinished = (row for client, row in self.clients.items() if not row.is_complete(calls[client]))
        return sorted({row.rank for row in unfinished if row.rank is not None})

    def summary(self, client: str | None = None, incomplete: str = "") -> Summary:
        """Return the summary so far of one client, or of the whole run. `incomplete` says why its end was not seen."""
        if client is None:
            counts, tallies = self._counts.total, {key: row.tally for key, row in self.clients.items()}
            tally = Tally.total(tallies.values())
        else:
            counts = self._counts.by_client[client]
            tallies = {key: self.clients[key].tally for key in (client, _loss_key(client)) if key in self.clients}
            problems = tuple(problem for each in tallies.values() for problem in each.problems)
            tally = replace(tallies.get(client, Tally()), problems=problems)
        return counts.summary(tally, self._csv_files.main_paths(counts.processes), incomplete, tallies)

    def commit(self) -> None:
        """Store the added rows, in one transaction with the progress that they stand for."""
        has_updates = self._uncommitted.progress or self._changed_clients or self._csv_files.is_stale
        if not (self._uncommitted.needs_store or (self.path and has_updates)):
            return
        try:
            self._write(self._open_store())
        except FormatError as error:
            self._abandon_store(str(error))
            self._write(self._open_store())
        committed, self._uncommitted = self._uncommitted, _Uncommitted()
        for row in committed.rows:
            self._csv_files.add(row)

    def flush(self) -> None:
        """Commit, and bring the CSV files up to date with the store."""
        finishing = [client for client in self._changed_clients if self.clients[client].finished]
        self.commit()
        if self._changed_clients:  # the commit has recorded a loss
            self.commit()
        # A client that finishes is told the names of its files, so those must exist.
        self._csv_files.flush({process for each in finishing for process in self._counts.by_client[each].processes})
        try:
            if self._csv_files.is_stale:
                self._csv_files.rewrite(self._open_store().rows())
        except (FormatError, sqlite3.DatabaseError, DecodeError) as error:
            self._abandon_store(f"{self.path} cannot be read ({error})")
            self.commit()

    def close(self) -> None:
        """Flush, and release the store. It is opened again if a late client adds to the run."""
        self.flush()
        if self._store and self._store.is_in_place:
            with contextlib.suppress(FormatError):
                self._store.set_csv_bytes(self._csv_files.total_bytes())
        self._close_store()

    def _load(self, store: Store) -> None:
        """Continue a store: count its calls, and find out whether its CSV files have them all."""
        self._store, self.path = store, store.path
        self._csv_files.resume(store.timestamp)
        try:
            clients = store.clients()
            self.progress |= store.progress()
            for row in store.rows():
                self._counts.add(row.client, row.result)
                self._csv_files.register(row.result.origin.role_rank)
            self._csv_files.is_stale |= store.csv_bytes != self._csv_files.total_bytes()
        except (sqlite3.Error, DecodeError) as error:
            store.close()
            self._reset()
            self._csv_files.start(timestamp="")
            self._abandon_store(f"{store.path} is damaged ({error})")
        else:
            self.clients |= clients

    def _open_store(self) -> Store:
        """Return the store, after creating, reopening or restoring it. Raise `FormatError` if its rows are lost."""
        if self._store and self._store.is_in_place:
            return self._store
        self._directory.mkdir(parents=True, exist_ok=True)
        if self._store:
            restored = self._use_store(self._store.restore())
            self._csv_files.move(restored.timestamp)
            log.warning("the store of a live run was deleted or replaced; it is written again as %s", self.path)
            return restored
        if self.path:
            if not self.path.exists():
                raise FormatError(f"{self.path} was deleted")
            with contextlib.suppress(BlockingIOError):  # another server has taken it, so the rest goes into a new one
                return self._use_store(Store.open(self.path, to_write=True))
        created = self._use_store(Store.create(self._directory, self.name))
        self._csv_files.start(created.timestamp)
        self._uncommitted.progress, self._changed_clients = dict(self.progress), set(self.clients)
        return created

    def _use_store(self, store: Store) -> Store:
        self._store, self.path, self._evidence = store, store.path, None
        return store

    def _close_store(self) -> None:
        if self._store:
            self._store.close()
            self._store = self._evidence = None

    def _abandon_store(self, cause: str) -> None:
        """Make the run incomplete, and have the next commit create a new store."""
        log.warning("%s; the run goes on in a new store, and is incomplete", cause)
        problem = f"earlier verdicts are lost, because {cause}; run the job again"
        for client in self._counts.calls_by_client:
            self._record_loss(client, problem)
        self.set_problem(_loss_key(""), problem)
        self._close_store()
        self.path = None

    def _record_loss(self, client: str, problem: str) -> None:
        if _loss_key(client) not in self.clients:
            self.set_problem(_loss_key(client), problem)

    def _write(self, store: Store) -> None:
        changes, offered = self._uncommitted, self._offered_evidence
        with_evidence = [row for row in changes.rows if (row.client, row.sequence) in offered]
        if with_evidence:
            store.register_clients({row.client for row in with_evidence})
            self._evidence = self._evidence or EvidenceStore(store.path, self._evidence_bytes)
            for row in sorted(with_evidence, key=lambda row: -row.result.status):
                self._evidence.save(row, offered[row.client, row.sequence])
        clients = {client: self.clients[client] for client in self._changed_clients}
        store.write(changes.rows, clients, changes.progress, changes.values, self._job)
        self._changed_clients -= clients.keys()
        for row in with_evidence:
            del offered[row.client, row.sequence]

    def _read_values(self, row: ValuesRow) -> Bytes | None:
        try:
            return row.read_body()
        except OSError:
            self.record_spool_loss(row.client)
            return None


def _loss_key(client: str) -> str:
    """Return the id of the row in `clients` that records a loss of that client's calls."""
    return f"lost: {client}"
