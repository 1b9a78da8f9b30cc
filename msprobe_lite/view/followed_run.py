"""Keeps the data of one run's page up to date, and answers its questions about calls."""

import contextlib
import hashlib
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from msprobe_lite.errors import MsprobeError
from msprobe_lite.report.aggregate import RunAggregate
from msprobe_lite.report.html.calls import CallsQuery, call_detail, call_line
from msprobe_lite.report.html.curves import TraceCurves
from msprobe_lite.report.html.run_data import run_data
from msprobe_lite.report.store.database import Store
from msprobe_lite.report.store.discovery import OpenStore
from msprobe_lite.report.store.evidence import evidence_finder
from msprobe_lite.report.store.lock_free import file_version
from msprobe_lite.report.store.reader import RunReader, open_run
from msprobe_lite.report.store.rows import CallRow
from msprobe_lite.view.scan import Scan

# With more calls than this, the page shows a preview until all are read.
_MAX_CALLS_WITHOUT_PREVIEW = 50_000
# A run that has not ended counts as live for this long after its last write.
_LIVE_SECONDS = 600.0
# A request waits this long for newer data, if there is older data to answer with.
_WAIT_SECONDS = 0.5
# A large live run is read less often, so that it takes at most this share of a core from the job.
_MAX_BUSY_SHARE = 0.2
_MAX_REST_SECONDS = 10.0


class Overview(NamedTuple):
    """What the list of runs shows of one."""

    name: str | None
    outcome: str
    wrong_operators: list[str]
    gaps: int
    checked: int
    steps: int
    ranks: int
    is_preview: bool


class _Loaded(NamedTuple):
    """The state from which requests are answered. It is replaced as a whole."""

    scan: Scan
    data: dict[str, Any]
    has_evidence: Callable[[CallRow], object]


class FollowedRun:
    """One run, as last read. Its methods may be called from any thread.

    Attributes:
        stores: The run's stores, oldest first.
        overview: None until the run was read.
        problem: Why the last attempt to read it has failed, if it has.
        last_used: When a page last asked for it, by `time.monotonic`.
    """

    def __init__(self, path: Path, open_store: OpenStore) -> None:
        self.path, self.stores, self.problem = path, [path], ""
        self.overview: Overview | None = None
        self.last_used = -_LIVE_SECONDS
        self._open_store = open_store
        self._versions: list[object] | None = None
        self._unreadable_versions: list[object] | None = None
        self._has_ended, self._written, self._rest_until = True, 0.0, 0.0
        self._loaded: _Loaded | None = None
        self._scan: Scan | None = None
        self._curves = TraceCurves()
        # The fraction that is read, while a preview is shown.
        self._progress: float | None = None
        self._reading = threading.Lock()
        self._changed = threading.Condition()

    @property
    def is_live(self) -> bool:
        """Whether neither the processes nor their server have ended the run, and it was written lately."""
        return not self._has_ended and time.time() - self._written < _LIVE_SECONDS

    def has_changed(self) -> bool:
        """Return whether a store that is known to be the run's has changed since it was read."""
        return self._versions != self._current_versions()

    def refresh(self, *, only_if_first: bool = False) -> None:
        """Read what is new, unless another thread is doing so. A failure is kept in `problem`.

        With `only_if_first`, it only finds the run's stores, unless `path` is the first of them.
        """
        if not self._reading.acquire(blocking=False):
            return
        # The versions come first, so that a later write cannot go unnoticed.
        started, versions = time.thread_time(), self._current_versions()
        try:
            if versions != self._unreadable_versions:
                self._read(versions, only_if_first)
                self.problem, self._unreadable_versions = "", None
        except OSError as error:
            self.problem = str(error)
        except Exception as error:
            self.problem = str(error) if isinstance(error, MsprobeError) else f"cannot read {self.path}: {error!r}"
            # A batch may be half counted. Another attempt is useless until a store changes.
            self._scan, self._unreadable_versions = None, versions
        finally:
            rest = (time.thread_time() - started) / _MAX_BUSY_SHARE
            self._rest_until = time.monotonic() + min(rest, _MAX_REST_SECONDS)
            self._reading.release()
            self._notify()

    @property
    def is_resting(self) -> bool:
        """Whether it was read so lately that reading it again would take too much of the machine."""
        return time.monotonic() < self._rest_until

    def release(self) -> None:
        """Free all but the overview. The run is read again when a page asks for it."""
        if self._reading.acquire(blocking=False):
            self._loaded, self._scan, self._curves = None, None, TraceCurves()
            self._reading.release()

    def data(self) -> dict[str, Any]:
        """Return the page's data, as new as it can be had at once.

        Raises:
            MsprobeError: The run cannot be read.
        """
        self.last_used = time.monotonic()
        if self._loaded and not self.is_resting and not self._reading.locked():
            (thread := threading.Thread(target=self.refresh, daemon=True)).start()
            thread.join(_WAIT_SECONDS)
        data, progress = self._wait_until_loaded().data, self._progress
        if self.problem:
            raise MsprobeError(self.problem)
        return data | {"live": self.is_live} | ({"reading": progress or 0.0} if "reading" in data else {})

    def calls(self, query: CallsQuery) -> dict[str, Any]:
        """Return how many calls match, and the lines of those that the query asks for."""
        scan = self._wait_until_loaded().scan
        total, found = scan.index.search(query)
        rows = [
            self._rows(store, [row_id for each, row_id in found if each == position])
            for position, store in enumerate(scan.stores)
        ]
        lines = [call_line(_call_id(scan, store, row_id), rows[store][row_id]) for store, row_id in found]
        return {"total": total, "rows": lines}

    def call(self, call_id: str) -> dict[str, Any] | None:
        """Return the details of a call, or None if the run has none with that id."""
        loaded, row_id = self._wait_until_loaded(), call_id.rpartition("-")[2]
        for position, store in enumerate(loaded.scan.stores):
            if row_id.isdecimal() and len(row_id) < 19 and call_id == _call_id(loaded.scan, position, int(row_id)):
                for row in self._rows(store, [int(row_id)]).values():
                    return call_detail(call_id, row, self.path, bool(loaded.has_evidence(row)))
        return None

    def _wait_until_loaded(self) -> _Loaded:
        self.last_used = time.monotonic()
        with self._changed:
            while (loaded := self._loaded) is None:
                if not self._reading.locked():
                    threading.Thread(target=self.refresh, daemon=True).start()
                self._changed.wait(_WAIT_SECONDS)
                if self.problem:
                    raise MsprobeError(self.problem)
        return loaded

    def _current_versions(self) -> list[object]:
        versions: list[object] = []
        for path in self.stores:
            with contextlib.suppress(OSError):
                versions.append(file_version(path) if path.is_file() else None)
        return versions

    def _rows(self, store: Store, ids: list[int]) -> dict[int, CallRow]:
        # It is opened anew, so that the folder can refuse a file that has become a link.
        return self._open_store(store.path).rows_by_id(ids) if ids else {}

    def _read(self, versions: list[object], only_if_first: bool) -> None:
        with open_run(self.path, self._open_store) as reader:
            stores = [store.path for store in reader.stores]
            if self._scan and (stores, versions) == (self.stores, self._versions):
                return
            self.stores, self._written = stores, max(path.stat().st_mtime for path in stores)
            if only_if_first and stores[0] != self.path and not self._scan:
                self._versions = versions
                return
            is_closed = all(store.csv_bytes is not None for store in reader.stores)
            self._has_ended = is_closed or all(client.finished for client in reader.clients.values())
            if self._scan is None or not self._scan.can_continue(reader):
                self._scan, self._curves = Scan(self.path, reader), TraceCurves()
            total = sum(store.last_call_id for store in reader.stores)
            if not self._scan.calls and total > _MAX_CALLS_WITHOUT_PREVIEW:
                self._publish_preview(reader)
            for _ in self._scan.read():
                self._progress = round(min(self._scan.calls / max(total, 1), 0.99), 2)
            self._curves.update(reader)
            self._publish(self._scan, self._scan.aggregator.run(reader.clients))
            self._versions = versions

    def _publish_preview(self, reader: RunReader) -> None:
        preview, self._progress = Scan(self.path, reader, is_preview=True), 0.0
        for _ in preview.read():
            pass
        run = preview.aggregator.run(reader.clients, incomplete="the run is still being read")
        # Only the calls that passed can tell which of the skipped ones are gaps.
        run.summary = replace(run.summary, checked=preview.calls - run.summary.skipped, unjudged=(), never_judged=())
        self._publish(preview, run)

    def _publish(self, scan: Scan, run: RunAggregate) -> None:
        has_evidence, summary = evidence_finder(self.path, self._open_store), run.summary
        is_preview = scan is not self._scan
        data = run_data(run, self._curves, has_evidence) | ({"reading": 0.0} if is_preview else {})
        self._loaded = _Loaded(scan, data, has_evidence)
        counts = (len(summary.open_gaps), summary.checked, summary.tally.steps, len(run.processes))
        self.overview = Overview(run.name, summary.outcome, summary.wrong_operators, *counts, is_preview)
        self._notify()

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()


def _call_id(scan: Scan, store: int, row_id: int) -> str:
    """Return an id for links, which stays the same when the run gets more calls or more stores."""
    return f"{hashlib.sha256(bytes(Path(scan.stores[store].path.name))).hexdigest()[:6]}-{row_id}"
