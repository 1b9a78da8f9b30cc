"""The one writer of a run's store, which keeps the CSVs and the counts in step with it."""

import contextlib
import logging
import re
import sqlite3
import time
from collections import Counter, defaultdict
from collections.abc import Collection
from functools import partial
from pathlib import Path

from msgspec import DecodeError
from msgspec.structs import replace

from msprobe_lite.records.body import Bytes, FormatError
from msprobe_lite.records.policy import DEFAULT_EVIDENCE_BYTES
from msprobe_lite.records.result import Result, api_name
from msprobe_lite.records.summary import Summary, Tally
from msprobe_lite.report.csv_files import Layout, RankFiles, layout_on_disk
from msprobe_lite.report.evidence import Evidence, Exhibit
from msprobe_lite.report.growing import RowsMissing
from msprobe_lite.report.scoreboard import Scoreboard
from msprobe_lite.report.seats import Seat, seat_of
from msprobe_lite.report.store import ClientRow, Job, Progress, Row, Store, ValuesRow
from msprobe_lite.util.text import printable

log = logging.getLogger(__name__)

_REWRITE_BATCH = 10_000
_USUAL_LAYOUT = Layout()
# A launcher's tally until it has said goodbye.
_STILL_LAUNCHED = Tally(problems=("the command is still running, or `msprobe-lite run` did not see its end",))


class RunReport:
    """Nothing is on disk until there is something to store. A run with a name goes on where it left off.

    Only `commit`, `flush` and `close` write. After an `OSError` they lose nothing, and can be called again.
    """

    def __init__(
        self,
        directory: Path,
        name: str | None,
        earlier: Path | None = None,
        evidence_bytes: int = DEFAULT_EVIDENCE_BYTES,
        layout: Layout = _USUAL_LAYOUT,
        job: str = "",
    ) -> None:
        self._job = Job(job, time.time()) if job and not name else None
        self._layout = layout
        self._directory, self.name, self._evidence_bytes = directory, name, evidence_bytes
        self._exhibits: dict[tuple[str, int], Exhibit] = {}
        self._start_empty()
        if not (earlier and self.go_on_with(earlier)) and name and (store := Store.resume(directory, name)):
            self._load(store)

    def _start_empty(self) -> None:
        self._store: Store | None = None
        self._evidence: Evidence | None = None
        self.path: Path | None = None
        self.progress: dict[str, Progress] = {}
        self.clients: dict[str, ClientRow] = {}
        self._files: dict[Seat, RankFiles] = {}
        self._csvs_are_stale = False
        self._numbers: Counter[tuple[int, str]] = Counter()
        self._whole = Scoreboard()
        self._by_client: defaultdict[str, Scoreboard] = defaultdict(Scoreboard)
        self._calls: Counter[str] = Counter()
        # What waits for the next commit.
        self._rows: list[Row] = []
        self._values: list[ValuesRow] = []
        self._changed_clients: set[str] = set()
        self._progress: dict[str, Progress] = {}
        # Whether any of it is worth making a store for.
        self._has_content = False

    def go_on_with(self, path: Path) -> bool:
        """Makes that store its own, if it has nothing yet and no other writer is there."""
        if self.path is None and not self._has_content:
            with contextlib.suppress(FormatError, OSError):
                self._load(Store.open(path, to_write=True))
        return self.path == path

    def add(self, client: str, sequence: int, result: Result) -> None:
        self._rows.append(Row(client, sequence, self._count(client, result), result))
        self._has_content = True

    def add_values(self, row: ValuesRow) -> None:
        """Its body must stay until it is committed."""
        self._values.append(row._replace(read_body=partial(self._read_values, row)))
        self._has_content = True

    def offer_evidence(self, client: str, sequence: int, exhibit: Exhibit) -> None:
        """For a wrong or doubtful call, before its row is added. The body must stay until that row is committed."""
        self._exhibits[client, sequence] = exhibit

    def enroll(self, client: str, rank: int | None, host: str) -> None:
        """Notes a client that has connected, so that the run is not complete without it. A launcher has no rank."""
        if client not in self.clients:
            self.clients[client] = ClientRow(rank, host, _STILL_LAUNCHED if rank is None else Tally(), False)
            self._changed_clients.add(client)

    def set_client(self, client: str, rank: int | None, host: str, tally: Tally, finished: bool) -> None:
        self.clients[client] = ClientRow(rank, host, tally, finished)
        self._changed_clients.add(client)
        self._has_content |= rank is not None or tally != Tally()

    def set_problem(self, key: str, problem: str) -> None:
        """Makes the run incomplete. An empty `problem` withdraws the one with that key."""
        if problem or key in self.clients:
            self.set_client(key, None, "", Tally(problems=(printable(problem),) if problem else ()), True)

    def note_loss(self, client: str, problem: str) -> None:
        """Makes the run incomplete, and that client's own summary too."""
        if _loss_key(client) not in self.clients:
            self.set_problem(_loss_key(client), problem)

    def note_spool_loss(self, client: str) -> None:
        where = f"the server's spool in {self._directory}"
        self.note_loss(client, f"calls or values were lost, because {where} was deleted or damaged; run the job again")

    def cut_off_ranks(self, connected: Collection[str]) -> list[int]:
        """Returns the ranks whose end was not seen, in any start of the run. A reader of the store finds the same.

        A process at rest needs no goodbye, unless it is still `connected` and so may wake again.
        """
        ranks = set()
        for client, row in list(self.clients.items()):
            if row.rank is None or row.finished:
                continue
            if row.tally.at_rest and client in connected:
                self.set_client(client, row.rank, row.host, replace(row.tally, at_rest=False), False)
            if not self.clients[client].tally.at_rest or self._calls[client] > row.tally.sent:
                ranks.add(row.rank)
        return sorted(ranks)

    def set_progress(self, client: str, progress: Progress) -> None:
        self.progress[client] = self._progress[client] = progress

    def commit(self) -> None:
        """Stores the rows together with the progress that they stand for."""
        if not (self._has_content or (self.path and (self._progress or self._changed_clients or self._csvs_are_stale))):
            return
        try:
            self._write(self._open())
        except FormatError as error:
            self._give_up_store(str(error))
            self._write(self._open())
        rows, self._rows, self._values, self._progress, self._has_content = self._rows, [], [], {}, False
        for row in rows:
            files = self._files_of(seat_of(row.result.origin))  # in the order of the rows, which decides their names
            if not self._csvs_are_stale:
                files.add(row.name, row.result)

    def flush(self) -> None:
        leaving = [client for client in self._changed_clients if self.clients[client].finished]
        self.commit()
        if self._changed_clients:  # the commit has found a loss
            self.commit()
        try:
            for files in () if self._csvs_are_stale else self._files.values():
                files.flush()
        except RowsMissing:
            self._csvs_are_stale = True
        seats = {seat for client in leaving for seat in self._by_client[client].seats} & self._files.keys()
        self._csvs_are_stale |= not all(path.exists() for seat in seats for path in self._files[seat].paths)
        try:
            if self._csvs_are_stale:
                self._rewrite_csvs()
        except (FormatError, sqlite3.DatabaseError, DecodeError) as error:
            self._give_up_store(f"{self.path} cannot be read ({error})")
            self.commit()

    def close(self) -> None:
        """It opens again if a late client adds to it."""
        self.flush()
        if self._store and self._store.is_in_place:
            with contextlib.suppress(FormatError):
                self._store.set_csv_bytes(self._csv_bytes())
        self._let_go()

    def summary(self, client: str | None = None, incomplete: str = "") -> Summary:
        board = self._whole if client is None else self._by_client[client]
        if client is None:
            tallies = {key: row.tally for key, row in self.clients.items()}
            tally = Tally.total(tallies.values())
        else:
            tallies = {key: self.clients[key].tally for key in (client, _loss_key(client)) if key in self.clients}
            problems = tuple(problem for each in tallies.values() for problem in each.problems)
            tally = replace(tallies.get(client, Tally()), problems=problems)
        seats = sorted(board.seats & self._files.keys())
        files = (str(path) for seat in seats for path in self._files[seat].paths[:2])
        return board.summary(tally, files, incomplete, tallies)

    def _write(self, store: Store) -> None:
        shown = [row for row in self._rows if (row.client, row.sequence) in self._exhibits]
        if shown:
            store.enroll({row.client for row in shown})
            self._evidence = self._evidence or Evidence(store.path, self._evidence_bytes)
            for row in sorted(shown, key=lambda row: -row.result.status):
                self._evidence.keep(row, self._exhibits[row.client, row.sequence])
        clients = {client: self.clients[client] for client in self._changed_clients}
        store.write(self._rows, clients, self._progress, self._values, self._job)
        self._changed_clients -= clients.keys()
        for row in shown:
            del self._exhibits[row.client, row.sequence]

    def _read_values(self, row: ValuesRow) -> Bytes | None:
        try:
            return row.read_body()
        except OSError:
            self.note_spool_loss(row.client)
            return None

    def _load(self, store: Store) -> None:
        enrolled = dict(self.clients)
        self._store, self.path = store, store.path
        asked, found = self._layout, layout_on_disk(self._directory, store.stamp)
        self._layout = asked._replace(language=asked.language or found.language, two_way=asked.two_way or found.two_way)
        try:
            self.clients |= store.clients()
            self.progress |= store.progress()
            for row in store.rows():
                self._count(row.client, row.result)
                self._files_of(seat_of(row.result.origin))
            self._csvs_are_stale = self._layout[:2] != found[:2] or store.csv_bytes != self._csv_bytes()
        except (sqlite3.Error, DecodeError) as error:
            store.close()
            self._start_empty()
            self.clients = enrolled
            self._give_up_store(f"{store.path} is damaged ({error})")

    def _open(self) -> Store:
        """Raises `FormatError` if the earlier rows are lost."""
        if self._store and self._store.is_in_place:
            return self._store
        self._directory.mkdir(parents=True, exist_ok=True)
        if self._store:
            seats = list(self._files)
            self._adopt(self._store.restored())
            for seat in seats:
                self._files_of(seat)
            self._csvs_are_stale = True
            log.warning("the store of a live run was deleted or replaced; it is written again as %s", self.path)
        elif self.path and not self.path.exists():
            raise FormatError(f"{self.path} was deleted")
        elif self.path:
            with contextlib.suppress(BlockingIOError):  # another server has taken it, so this part gets a new one
                self._store = Store.open(self.path, to_write=True)
        if self._store is None:
            self._adopt(Store.create(self._directory, self.name))
            self._progress, self._changed_clients = dict(self.progress), set(self.clients)
        assert self._store is not None
        return self._store

    def _adopt(self, store: Store) -> None:
        self._store, self.path, self._evidence = store, store.path, None
        self._files, self._csvs_are_stale = {}, False

    def _give_up_store(self, cause: str) -> None:
        log.warning("%s; the run goes on in a new store, and is incomplete", cause)
        problem = f"earlier verdicts are lost, because {cause}; run the job again"
        for client in self._calls:
            self.note_loss(client, problem)
        self.set_problem(_loss_key(""), problem)
        self._let_go()
        self.path = None

    def _let_go(self) -> None:
        if self._store:
            self._store.close()
            self._store = self._evidence = None

    def _count(self, client: str, result: Result) -> str:
        """Returns the call's name."""
        key = result.origin.rank, api_name(result.op)
        name = _given_name(result.origin.source, key[1]) or f"{key[1]}.{self._numbers[key]}"
        self._numbers[key] += 1
        self._calls[client] += 1
        self._whole.add(name, result, client)
        self._by_client[client].add(name, result, client)
        return name

    def _files_of(self, seat: Seat) -> RankFiles:
        if seat not in self._files:
            assert self._store is not None
            self._files[seat] = RankFiles(self._directory, self._store.stamp, *seat, self._layout, self._files.values())
        return self._files[seat]

    def _csv_bytes(self) -> int:
        return sum(path.stat().st_size for files in self._files.values() for path in files.paths if path.exists())

    def _rewrite_csvs(self) -> None:
        """They may have been deleted, or a writer that was killed may have left them short of the store."""
        store = self._open()
        every = list(self._files.values())
        for files in every:
            files.start_over()
        for number, row in enumerate(store.rows(), 1):
            self._files[seat_of(row.result.origin)].add(row.name, row.result)
            for files in () if number % _REWRITE_BATCH else every:
                files.flush()
        for files in every:
            files.publish()
        self._csvs_are_stale = False


def _loss_key(client: str) -> str:
    return f"lost: {client}"


def _given_name(source: str, operator: str) -> str:
    """mindstudio-probe names its calls itself, in place of a source line. Scripts and joins go by those names."""
    api, _, number = source.rpartition(".")
    is_own = api.replace(".", "_") == operator.replace(".", "_")
    return source if is_own and re.fullmatch("[0-9]{1,15}", number) else ""
