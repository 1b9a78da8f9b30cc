"""Names the file of a store, and locks it so that it has one writer."""

import fcntl
import os
from datetime import datetime, timedelta
from pathlib import Path

from msprobe_lite.report.files import FILE_MODE, open_for_writing


def list_stores(directory: Path) -> list[Path]:
    """Return the stores in a folder, newest first."""
    return sorted(directory.glob("msprobe_*.sqlite"), reverse=True)


def timestamp_of(path: Path) -> str:
    """Return the start time in a store's name, which the names of its CSV files share."""
    return path.stem.removeprefix("msprobe_")


def reserve(path: Path) -> bool:
    """Create an empty file, and return whether the name was free."""
    try:
        os.close(open_for_writing(path, os.O_EXCL))
    except FileExistsError:
        return False
    return True


def reserve_new_path(directory: Path) -> Path:
    """Create the empty file of a new store, named after the first free second from now, so no run is overwritten."""
    moment = datetime.now()
    while True:
        timestamp = f"{moment:%Y%m%d%H%M%S}"
        path = directory / f"msprobe_{timestamp}.sqlite"
        if not any(directory.glob(f"*_{timestamp}_rank*.csv")) and reserve(path):
            return path
        moment += timedelta(seconds=1)


def lock_path(path: Path) -> Path:
    """Return the file that a store's writer locks. Over NFS, a lock on the store itself would block SQLite."""
    return path.with_name(f".{path.stem}.lock")


def lock_for_writing(path: Path, *, wait: bool = False) -> int:
    """Take a store's write lock, and return the descriptor that holds it.

    Raises:
        BlockingIOError: Another writer has the lock, and `wait` is false.
    """
    descriptor = os.open(lock_path(path), os.O_RDWR | os.O_CREAT, FILE_MODE)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        os.close(descriptor)
        raise
    except OSError:
        pass  # this file system has no locks
    return descriptor
