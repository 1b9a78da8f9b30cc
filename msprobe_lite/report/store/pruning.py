"""Deletes the evidence of old runs. It changes no store, CSV file or page, and leaves alone a run that may go on."""

import contextlib
import sqlite3
import time
from collections.abc import Iterator, Sequence
from enum import Enum
from pathlib import Path
from typing import NamedTuple

import msgspec

from msprobe_lite.errors import FormatError
from msprobe_lite.report.store.database import Store
from msprobe_lite.report.store.discovery import stores_of_run
from msprobe_lite.report.store.evidence import delete_evidence, evidence_files
from msprobe_lite.report.store.paths import list_stores
from msprobe_lite.util import progress

# A run whose end was not seen counts as running for this long after its last write. Its lock does not show that if
# its server is about to be restarted, or if the file system has no locks.
_UNFINISHED_SECONDS = 24 * 3600


class Fate(Enum):
    """What became of a run's evidence."""

    DELETED = "deleted"
    KEPT = "kept"
    RUNNING = "kept, because the run may still be going on"
    FAILED = "failed"


class RunEvidence(NamedTuple):
    """The evidence of one run."""

    # Oldest first.
    stores: Sequence[Path]
    nbytes: int
    seconds_since_write: float
    fate: Fate = Fate.KEPT
    # Why it has failed.
    problem: str = ""


def prune_evidence(
    folder: Path, *, older_than: float | None = None, max_bytes: int | None = None, dry_run: bool = False
) -> Iterator[RunEvidence]:
    """Delete the evidence of the runs that break either limit, and yield every run that had some, oldest first.

    Args:
        folder: The output folder. Its subfolders are not searched.
        older_than: The limit on the seconds since a run's last write.
        max_bytes: The limit on the evidence of all runs together.
        dry_run: Yield the same, but delete nothing.
    """
    runs = sorted(_runs_with_evidence(folder), key=lambda run: -run.seconds_since_write)
    total = sum(run.nbytes for run in runs)
    for run in runs:
        is_too_old = older_than is not None and run.seconds_since_write > older_than
        is_over_size = max_bytes is not None and total > max_bytes
        if run.fate is Fate.KEPT and (is_too_old or is_over_size):
            try:
                run = run._replace(fate=_delete_if_ended(run.stores, dry_run))
            except (FormatError, OSError, sqlite3.Error, msgspec.DecodeError) as error:
                run = run._replace(fate=Fate.FAILED, problem=str(error))
            total -= run.nbytes if run.fate is Fate.DELETED else 0
        yield run


def _runs_with_evidence(folder: Path) -> Iterator[RunEvidence]:
    seen = set[Path]()
    for store in list_stores(folder):
        progress.update(f"reading {store.name}")
        try:
            if store not in seen and evidence_files(store):
                seen.update(stores := stores_of_run(store))
                yield RunEvidence(stores, sum(map(_evidence_bytes, stores)), _seconds_since_write(stores))
        except (FormatError, OSError) as error:
            yield RunEvidence([store], 0, 0, Fate.FAILED, str(error))


def _evidence_bytes(store: Path) -> int:
    total = 0
    for file in evidence_files(store):
        with contextlib.suppress(FileNotFoundError):  # a live run replaces its files
            total += file.stat().st_size
    return total


def _seconds_since_write(stores: Sequence[Path]) -> float:
    return max(0.0, time.time() - max(store.stat().st_mtime for store in stores))


def _delete_if_ended(paths: Sequence[Path], dry_run: bool) -> Fate:
    """Delete a run's evidence while holding the write locks of all its stores, so that no server adds to it."""
    with contextlib.ExitStack() as stack:
        try:
            stores = [stack.enter_context(contextlib.closing(Store.open(path, to_write=True))) for path in paths]
        except BlockingIOError:
            return Fate.RUNNING
        has_ended = all(client.finished for store in stores for client in store.clients().values())
        if not has_ended and _seconds_since_write(paths) < _UNFINISHED_SECONDS:
            return Fate.RUNNING
        for path in () if dry_run else paths:
            delete_evidence(path)
    return Fate.DELETED
