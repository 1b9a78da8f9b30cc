"""The one writer of a run's store, which keeps the CSVs and the counts in step with it."""

import contextlib
import logging
import re
import sqlite3
from collections import Counter, defaultdict
from pathlib import Path

from msprobe_lite.records.body import FormatError
from msprobe_lite.records.policy import DEFAULT_EVIDENCE_BYTES
from msprobe_lite.records.result import Result, api_name
from msprobe_lite.records.summary import Summary, Tally
from msprobe_lite.report.csv_files import Layout, RankFiles, layout_on_disk
from msprobe_lite.report.evidence import Evidence, Exhibit
from msprobe_lite.report.scoreboard import Scoreboard
from msprobe_lite.report.seats import Seat, seat_of
from msprobe_lite.report.store import ClientRow, Progress, Row, Store, ValuesRow

log = logging.getLogger(__name__)

_REWRITE_BATCH = 10_000
_USUAL_LAYOUT = Layout()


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
    ) -> None:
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
        # The clients that had said goodbye when the store was opened.
        self.finished: set[str] = set()
        self._files: dict[Seat, RankFiles] = {}
        self._csvs_are_stale = False
        self._numbers: Counter[tuple[int, str]] = Counter()
        self._whole = Scoreboard()
        self._by_client: defaultdict[str, Scoreboard] = defaultdict(Scoreboard)
        self._tallies: dict[str, Tally] = {}
        # What waits for the next commit.
        self._rows: list[Row] = []
        self._values: list[ValuesRow] = []
        self._clients: dict[str, ClientRow] = {}
        self._progress: dict[str, Progress] = {}

    def go_on_with(self, path: Path) -> bool:
        """Makes that store its own, if it has nothing yet and no other writer is there."""
        if self.path is None and not (self._rows or self._values or self._clients):
            with contextlib.suppress(FormatError, OSError):
                self._load(Store.open(path, to_write=True))
        return self.path == path

    def add(self, client: str, sequence: int, result: Result) -> None:
        self._rows.append(Row(client, sequence, self._count(client, result), result))

    def add_values(self, row: ValuesRow) -> None:
        """Its body must stay until it is committed."""
        self._values.append(row)

    def offer_evidence(self, client: str, sequence: int, exhibit: Exhibit) -> None:
        """For a wrong or doubtful call, before its row is added. The body must stay until that row is committed."""
        self._exhibits[client, sequence] = exhibit

    def set_client(self, client: str, rank: int, host: str, tally: Tally, finished: bool) -> None:
        self._tallies[client] = tally
        self._clients[client] = ClientRow(rank, host, tally, finished)

    def set_progress(self, client: str, progress: Progress) -> None:
        self.progress[client] = self._progress[client] = progress

    def commit(self) -> None:
        """Stores the rows together with the progress that they stand for."""
        if not (self._rows or self._values or self._clients or (self._progress and self.path)):
            return
        try:
            self._write(self._open())
        except FormatError as error:
            log.warning("%s; the run goes on in a new one", error)
            self._let_go()
            self._write(self._create())
        rows, self._rows, self._values, self._clients, self._progress = self._rows, [], [], {}, {}
        for row in () if self._csvs_are_stale else rows:
            self._files_of(seat_of(row.result.origin)).add(row.name, row.result)

    def flush(self) -> None:
        self.commit()
        if self._csvs_are_stale:
            self._rewrite_csvs()
        for files in self._files.values():
            files.flush()

    def close(self) -> None:
        """It opens again if a late client adds to it."""
        self.flush()
        if self._store and self._store.path.exists():
            with contextlib.suppress(FormatError):
                self._store.set_csv_bytes(self._csv_bytes())
        self._let_go()

    def summary(self, client: str | None = None, incomplete: str = "") -> Summary:
        board = self._whole if client is None else self._by_client[client]
        tally = Tally.total(self._tallies.values()) if client is None else self._tallies.get(client, Tally())
        seats = sorted(board.seats & self._files.keys())
        files = (str(path) for seat in seats for path in self._files[seat].paths[:2])
        return board.summary(tally, files, incomplete, self._tallies)

    def _write(self, store: Store) -> None:
        shown = [row for row in self._rows if (row.client, row.sequence) in self._exhibits]
        if shown:
            store.enroll({row.client for row in shown})
            self._evidence = self._evidence or Evidence(store.path, self._evidence_bytes)
            for row in sorted(shown, key=lambda row: -row.result.status):
                self._evidence.keep(row, self._exhibits[row.client, row.sequence])
        store.write(self._rows, self._clients, self._progress, self._values)
        for row in shown:
            del self._exhibits[row.client, row.sequence]

    def _load(self, store: Store) -> None:
        self._store, self.path = store, store.path
        asked, found = self._layout, layout_on_disk(self._directory, store.stamp)
        self._layout = asked._replace(language=asked.language or found.language, two_way=asked.two_way or found.two_way)
        try:
            self._tallies, self.finished = store.tallies(), store.finished_clients()
            self.progress |= store.progress()
            for row in store.rows():
                self._count(row.client, row.result)
                self._files_of(seat_of(row.result.origin))
            self._csvs_are_stale = self._layout[:2] != found[:2] or store.csv_bytes != self._csv_bytes()
        except sqlite3.Error as error:
            log.warning("%s is damaged (%s); the run goes on in a new one", store.path, error)
            store.close()
            self._start_empty()

    def _open(self) -> Store:
        if self.path is None or not self.path.exists():  # users clear the output folder
            self._let_go()
        elif self._store is None:
            with contextlib.suppress(BlockingIOError):
                self._store = Store.open(self.path, to_write=True)
        return self._store or self._create()

    def _create(self) -> Store:
        self._directory.mkdir(parents=True, exist_ok=True)
        self._store = Store.create(self._directory, self.name)
        self.path, self._files, self._csvs_are_stale = self._store.path, {}, False
        self._progress = dict(self.progress)
        return self._store

    def _let_go(self) -> None:
        if self._store:
            self._store.close()
            self._store = self._evidence = None

    def _count(self, client: str, result: Result) -> str:
        """Returns the call's name."""
        key = result.origin.rank, api_name(result.op)
        name = _given_name(result.origin.source, key[1]) or f"{key[1]}.{self._numbers[key]}"
        self._numbers[key] += 1
        self._whole.add(name, result, client)
        self._by_client[client].add(name, result, client)
        return name

    def _files_of(self, seat: Seat) -> RankFiles:
        if seat not in self._files:
            assert self._store is not None
            self._files[seat] = RankFiles(self._directory, self._store.stamp, *seat, self._layout)
        return self._files[seat]

    def _csv_bytes(self) -> int:
        return sum(path.stat().st_size for files in self._files.values() for path in files.paths if path.exists())

    def _rewrite_csvs(self) -> None:
        """A writer that was killed may have left them short of the store, or with half a row."""
        store = self._open()
        every = [self._files_of(seat) for seat in self._whole.seats]
        for files in every:
            files.start_over()
        for number, row in enumerate(store.rows(), 1):
            self._files[seat_of(row.result.origin)].add(row.name, row.result)
            for files in () if number % _REWRITE_BATCH else every:
                files.flush()
        for files in every:
            files.publish()
        self._csvs_are_stale = False


def _given_name(source: str, operator: str) -> str:
    """mindstudio-probe names its calls itself, in place of a source line. Scripts and joins go by those names."""
    api, _, number = source.rpartition(".")
    is_own = api.replace(".", "_") == operator.replace(".", "_")
    return source if is_own and re.fullmatch("[0-9]{1,15}", number) else ""
