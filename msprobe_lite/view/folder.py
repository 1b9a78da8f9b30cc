"""Finds the runs and the saved pages in the served folder, and is the only way to a file in it."""

import contextlib
import os
import threading
import time
from collections import deque
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from msprobe_lite.errors import FormatError, MsprobeError
from msprobe_lite.report.html.saved import SAVED_PAGE_NAMES, PageOverview, read_overview
from msprobe_lite.report.store.database import Store
from msprobe_lite.report.store.lock_free import LockFreeStore
from msprobe_lite.view.followed_run import FollowedRun

_STORE_NAMES = ("msprobe_*.sqlite",)
# The folder may hold a data set or checkpoints too, so the search has limits.
MAX_DEPTH, _MAX_ENTRIES = 4, 100_000
# These runs stay in memory: the newest, the live ones, and those that a page has asked for lately.
_KEPT_RUNS, _KEPT_SECONDS = 3, 600.0
# The list waits this long for the runs that have changed, and then shows what is known.
_WAIT_SECONDS = 0.4


class Contents(NamedTuple):
    """The files of a folder and its subfolders, each with the time of its last change, newest first."""

    stores: dict[Path, float]
    pages: dict[Path, float]
    # Whether the search has stopped at its limit of entries.
    is_cut_short: bool


class Folder:
    """The served folder. No file is read whose real path lies outside it.

    Raises:
        MsprobeError: `root` is not a folder that can be read.
    """

    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            problem = "is not a folder" if root.exists() else "does not exist"
            raise MsprobeError(f"{root} {problem}; name the folder that has the msprobe_*.sqlite files, or a parent")
        if not os.access(root, os.R_OK | os.X_OK):
            raise MsprobeError(f"you may not read {root}")
        self.root = root.resolve()
        self._runs: dict[Path, FollowedRun] = {}
        self._contents, self._search_again_at = Contents({}, {}, False), 0.0
        self._refreshing = threading.Lock()

    def run(self, name: str) -> FollowedRun | None:
        """Return the run of the store with this path below the folder, or None if there is no such store."""
        path = self._file(name, _STORE_NAMES)
        return self._followed(path) if path else None

    def saved_page(self, name: str) -> bytes | None:
        """Return the page with this path below the folder, or None if there is no such page of ours."""
        path = self._file(name, SAVED_PAGE_NAMES)
        return path.read_bytes() if path and self.page_overview(path) else None

    def page_overview(self, path: Path) -> PageOverview | None:
        """Return what a saved page says of itself, or None if the file is not one of ours."""
        with contextlib.suppress(OSError):
            return _cached_overview(path, path.stat().st_mtime_ns) if self._holds(path) else None
        return None

    def contents(self) -> Contents:
        """Return the stores and the saved pages. A large folder is searched less often."""
        if (started := time.monotonic()) >= self._search_again_at:
            self._contents = self._search()
            self._search_again_at = started + 20 * (time.monotonic() - started)
        return self._contents

    def runs(self, contents: Contents) -> list[FollowedRun]:
        """Return each run once, however many stores it has. Those that have changed are read in the background."""
        runs = list(map(self._followed, contents.stores))
        (thread := threading.Thread(target=self._refresh, args=(runs,), daemon=True)).start()
        thread.join(_WAIT_SECONDS)
        return [run for run in runs if run.stores[0] == run.path or run.stores[0] not in contents.stores]

    def _refresh(self, runs: list[FollowedRun]) -> None:
        if not self._refreshing.acquire(blocking=False):
            return
        try:
            for position, run in enumerate(runs):
                if not run.is_resting and run.has_changed():
                    run.refresh(only_if_first=True)
                    # A new store may have joined an older run.
                    if (first := self._followed(run.stores[0])).stores != run.stores:
                        first.refresh()
                if position >= _KEPT_RUNS and not run.is_live and time.monotonic() - run.last_used > _KEPT_SECONDS:
                    run.release()
            for path in self._runs.keys() - {run.path for run in runs}:
                if not path.exists():
                    self._runs.pop(path, None)
        finally:
            self._refreshing.release()

    def _followed(self, path: Path) -> FollowedRun:
        return self._runs.get(path) or self._runs.setdefault(path, FollowedRun(path, self._open_store))

    def _open_store(self, path: Path) -> Store:
        if not self._holds(path):
            raise FormatError(f"{path} is not a file inside {self.root}")
        return LockFreeStore.open(path)

    def _holds(self, path: Path) -> bool:
        """Return whether the path leads to a plain file inside the folder, after all symbolic links."""
        try:
            return path.resolve(strict=True).is_relative_to(self.root) and path.is_file()
        except (OSError, ValueError, RuntimeError):  # missing, with a NUL, or a loop of links
            return False

    def _file(self, name: str, patterns: tuple[str, ...]) -> Path | None:
        path = self.root / name
        is_named_well = not Path(name).is_absolute() and ".." not in path.parts and _matches(path.name, patterns)
        return path if is_named_well and self._holds(path) else None

    def _search(self) -> Contents:
        """Search level by level, without following a link to a folder."""
        stores, pages = dict[Path, float](), dict[Path, float]()
        folders, budget = deque([(str(self.root), 0)]), _MAX_ENTRIES
        while folders and budget:
            folder, depth = folders.popleft()
            with contextlib.suppress(OSError), os.scandir(folder) as entries:
                for entry in entries:
                    if not (budget := budget - 1):
                        break
                    if entry.is_dir(follow_symlinks=False):
                        if depth < MAX_DEPTH and not entry.name.startswith(".") and ".evidence" not in entry.name:
                            folders.append((entry.path, depth + 1))
                    elif _matches(entry.name, _STORE_NAMES + SAVED_PAGE_NAMES) and self._holds(path := Path(entry)):
                        with contextlib.suppress(OSError):
                            (stores if path.suffix == ".sqlite" else pages)[path] = path.stat().st_mtime
        return Contents(_newest_first(stores), _newest_first(pages), not budget)


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _newest_first(times: dict[Path, float]) -> dict[Path, float]:
    return dict(sorted(times.items(), key=lambda item: (item[1], item[0]), reverse=True))


@lru_cache(maxsize=4096)
def _cached_overview(path: Path, _changed_at: int) -> PageOverview | None:
    return read_overview(path)
