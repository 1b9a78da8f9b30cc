"""Finds all the stores of one run. A run has several if its processes reached different servers that share a folder."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from msprobe_lite.records.body import FormatError
from msprobe_lite.report.store import Job, Store

_PATTERN = f"msprobe_{'[0-9]' * 14}.sqlite"
# A file server's clock may differ from ours.
_CLOCK_MARGIN_SECONDS = 600.0


def parts_of(path: Path) -> list[Path]:
    """Returns the stores of the run that `path` belongs to, oldest first.

    They are those in its folder with the same run name. For an unnamed run, they are those of the same job that were
    written at the same time, since a later job may have the same id.
    """
    name, job = _identity(path) if path.match(_PATTERN) else (None, None)
    if name:
        return sorted(other for other in path.parent.glob(_PATTERN) if other == path or _identity(other)[0] == name)
    if job is None:
        return [path]
    parts, others = {path: job}, dict(_same_job(path, job))
    while joining := [key for key, other in others.items() if any(_overlap(other, part) for part in parts.values())]:
        parts |= {key: others.pop(key) for key in joining}
    return sorted(parts)


def _identity(path: Path) -> tuple[str | None, Job | None]:
    """Raises `BlockingIOError` for a store that stays locked, because that may be a part."""
    with contextlib.suppress(FormatError, sqlite3.Error):
        if path.is_file():
            with contextlib.closing(Store.open(path)) as store:
                return store.name, store.job
    return None, None


def _same_job(path: Path, job: Job) -> Iterator[tuple[Path, Job]]:
    """Stores that were last changed before the job began are not opened."""
    changed = {}
    for other in path.parent.glob(_PATTERN):
        with contextlib.suppress(FileNotFoundError):
            changed[other] = other.stat().st_mtime
    earliest = job.began
    for other in sorted(changed, key=changed.__getitem__, reverse=True):
        if changed[other] < earliest - _CLOCK_MARGIN_SECONDS:
            return
        if other != path and (found := _identity(other)[1]) and found.id == job.id:
            earliest = min(earliest, found.began)
            yield other, found


def _overlap(one: Job, other: Job) -> bool:
    return one.began < other.written and other.began < one.written
