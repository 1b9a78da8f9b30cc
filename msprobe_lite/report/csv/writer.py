"""Keeps the CSV files of a run consistent with its store."""

import contextlib
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from msprobe_lite.records.metadata import RoleRank
from msprobe_lite.report.csv import headers, rows
from msprobe_lite.report.csv.appender import CsvAppender, RowsMissing
from msprobe_lite.report.csv.file_names import role_in_file_names
from msprobe_lite.report.store.rows import CallRow

_REWRITE_BATCH_ROWS = 10_000


class CsvOptions(NamedTuple):
    """Which CSV files a run has, and in which language."""

    # "zh" or "en". With None, a new run uses "zh", and a resumed run keeps its language.
    language: str | None = None
    two_way: bool = False
    # Whether the status in the two-way files is that of mindstudio-probe's two-way standard, and not ours.
    two_way_decides: bool = False


class RunCsvFiles:
    """The CSV files of all the processes of a run.

    They are a view of the store. Whenever they may differ from it, `is_stale` is set, and nothing more is appended
    until `rewrite` has rebuilt them.
    """

    def __init__(self, directory: Path, options: CsvOptions) -> None:
        self._directory, self._options = directory, options
        self.start(timestamp="")

    def start(self, timestamp: str) -> None:
        """Begin an empty set of files, for the store with that timestamp."""
        self._timestamp, self.is_stale = timestamp, False
        self._files: dict[RoleRank, _ProcessFiles] = {}
        self._roles_in_file_names: dict[str, str] = {}

    def resume(self, timestamp: str) -> None:
        """Continue the files of an existing store. They keep their options, unless others were asked for."""
        self.start(timestamp)
        asked, (language, two_way) = self._options, self._options_on_disk()
        self._options = asked._replace(language=asked.language or language, two_way=asked.two_way or two_way)
        self.is_stale = (self._options.language, self._options.two_way) != (language, two_way)

    def move(self, timestamp: str) -> None:
        """Follow a store that was restored, perhaps under another timestamp. The files must then be rewritten."""
        processes = list(self._files)
        self.start(timestamp)
        for process in processes:
            self.register(process)
        self.is_stale = True

    def register(self, process: RoleRank) -> None:
        """Give a process its file names. Those depend on the order of the calls here, which must be the store's."""
        if process not in self._files:
            role, rank = process
            role_part = self._roles_in_file_names[role] = role_in_file_names(role, self._roles_in_file_names)
            suffix = f"{self._timestamp}_{role_part}_rank{rank}.csv" if role else f"{self._timestamp}_rank{rank}.csv"
            self._files[process] = _ProcessFiles(self._directory, suffix, self._options)

    def add(self, row: CallRow) -> None:
        """Buffer the rows of a call that has been stored."""
        self.register(process := row.result.origin.role_rank)
        if not self.is_stale:
            self._files[process].add(row)

    def flush(self, must_exist: Collection[RoleRank] = ()) -> None:
        """Append the buffered rows. Mark the files stale if rows, or any files of `must_exist`, have been deleted."""
        try:
            for appender in () if self.is_stale else self._appenders(self._files):
                appender.flush()
        except RowsMissing:
            self.is_stale = True
        self.is_stale |= not all(appender.path.exists() for appender in self._appenders(must_exist))

    def rewrite(self, stored_rows: Iterable[CallRow]) -> None:
        """Replace each file with one that has exactly the store's rows."""
        appenders = self._appenders(self._files)
        for appender in appenders:
            appender.begin_rewrite()
        for count, row in enumerate(stored_rows, 1):
            self._files[row.result.origin.role_rank].add(row)
            for appender in () if count % _REWRITE_BATCH_ROWS else appenders:
                appender.flush()
        for appender in appenders:
            appender.finish_rewrite()
        self.is_stale = False

    def main_paths(self, processes: Collection[RoleRank]) -> list[str]:
        """Return the result file and the details file of each of these processes that has stored calls."""
        files = (self._files[process] for process in sorted(processes) if process in self._files)
        return [str(appender.path) for each in files for appender in each.appenders[:2]]

    def total_bytes(self) -> int:
        """Return the size of all the files on disk."""
        return sum(appender.path.stat().st_size for appender in self._appenders(self._files) if appender.path.exists())

    def _appenders(self, processes: Iterable[RoleRank]) -> list[CsvAppender]:
        return [each for process in processes if process in self._files for each in self._files[process].appenders]

    def _options_on_disk(self) -> tuple[str | None, bool]:
        """Return the language of the existing files, if there are any, and whether there are two-way files."""
        language = None
        details = self._directory.glob(f"api_precision_compare_details_{self._timestamp}_*.csv")
        with contextlib.suppress(OSError, StopIteration), next(details).open("rb") as file:
            language = "en" if f",{headers.STANDARD.en},".encode() in file.readline(4096) else "zh"
        return language, any(self._directory.glob(f"accuracy_checking_*_{self._timestamp}_*.csv"))


class _ProcessFiles:
    """The files of one role and rank: a result file and a details file, and perhaps a two-way pair after them."""

    def __init__(self, directory: Path, suffix: str, options: CsvOptions) -> None:
        self._language, self._two_way_decides = options.language or "zh", options.two_way_decides
        columns: dict[str, Iterable[str]] = {
            "api_precision_compare_result": rows.RESULT_COLUMNS,
            "api_precision_compare_details": rows.details_columns(self._language),
        }
        if options.two_way:
            columns["accuracy_checking_result"] = rows.TWO_WAY_RESULT_COLUMNS
            columns["accuracy_checking_details"] = rows.two_way_details_columns(self._language)
        self.appenders = [CsvAppender(directory / f"{stem}_{suffix}", names) for stem, names in columns.items()]

    def add(self, row: CallRow) -> None:
        results, details, *two_way = self.appenders
        results.rows.append(rows.result_row(row.name, row.result))
        details.rows.extend(rows.details_rows(row.name, row.result, self._language))
        if two_way:
            two_way[0].rows.append(rows.two_way_result_row(row.name, row.result, self._two_way_decides))
            two_way[1].rows.extend(rows.two_way_details_rows(row.name, row.result, self._two_way_decides))
