"""The one writer of a run's store, which keeps the CSVs and the counts in step with it."""

from collections import Counter, defaultdict
from pathlib import Path

from msprobe_lite.records.result import Result, api_name
from msprobe_lite.records.summary import Summary, Tally
from msprobe_lite.report.csv_files import RankFiles
from msprobe_lite.report.scoreboard import Scoreboard
from msprobe_lite.report.store import Row, Store


class RunReport:
    """Nothing is on disk until there is something to store. A run with a name goes on where it left off."""

    def __init__(self, directory: Path, name: str | None) -> None:
        self._directory, self._name = directory, name
        self._store = Store.resume(directory, name) if name else None
        self._path = self._store.path if self._store else None
        self._files: dict[int, RankFiles] = {}
        self._numbers: Counter[tuple[int, str]] = Counter()
        self._whole = Scoreboard()
        self._by_client: defaultdict[str, Scoreboard] = defaultdict(Scoreboard)
        self._tallies = self._store.tallies() if self._store else {}
        self.last_sequence: dict[str, int] = {}
        for row in self._store.rows() if self._store else ():
            self._count(row)

    def add(self, client: str, sequence: int, result: Result) -> None:
        operator = api_name(result.op)
        row = Row(client, sequence, f"{operator}.{self._numbers[result.origin.rank, operator]}", result)
        self._open().add(row)
        self._count(row)
        self._files[result.origin.rank].add(row.name, result)

    def set_client(self, client: str, rank: int, host: str, tally: Tally, finished: bool) -> None:
        self._tallies[client] = tally
        self._open().set_client(client, rank, host, tally, finished)

    def flush(self) -> None:
        if self._store:
            self._store.commit()
        for files in self._files.values():
            files.flush()

    def close(self) -> None:
        """It opens again if a late client adds to it."""
        self.flush()
        if self._store:
            self._store.close()
            self._store = None

    def summary(self, client: str | None = None, incomplete: str = "") -> Summary:
        board = self._whole if client is None else self._by_client[client]
        tally = Tally.total(self._tallies.values()) if client is None else self._tallies.get(client, Tally())
        files = (str(path) for rank in sorted(board.ranks) for path in self._files[rank].paths)
        return board.summary(tally, files, incomplete)

    def _open(self) -> Store:
        if self._store is None:
            self._directory.mkdir(parents=True, exist_ok=True)
            reopening = self._path is not None and self._path.exists()
            self._store = (
                Store.open(self._path, to_write=True)
                if self._path and reopening
                else Store.create(self._directory, self._name)
            )
            self._path = self._store.path
        return self._store

    def _count(self, row: Row) -> None:
        rank = row.result.origin.rank
        self._numbers[rank, api_name(row.result.op)] += 1
        self._whole.add(row.name, row.result)
        self._by_client[row.client].add(row.name, row.result)
        self.last_sequence[row.client] = row.sequence
        if rank not in self._files:
            self._files[rank] = RankFiles(self._directory, self._open().stamp, rank)
