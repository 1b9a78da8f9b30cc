"""Tracks who owns a spool folder. The owner holds a file lock, which the kernel releases however the process ends."""

import contextlib
import fcntl
import logging
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

log = logging.getLogger(__name__)

SPOOL_VERSION = 1
FOLDER_PREFIX = ".spool-"
_OWNER_FILE = "owner.json"


class SpoolOwner(msgspec.Struct, frozen=True):
    """The content of a spool's `owner.json`. Only a server of the same `kind` may take the spool over."""

    kind: str = ""
    port: int = 0
    version: int = SPOOL_VERSION


def lock_folder(folder: Path, owner: SpoolOwner) -> int:
    """Create a spool folder, and return the file descriptor that holds its lock."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    descriptor = os.open(folder / _OWNER_FILE, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        with contextlib.suppress(OSError):  # on a file system without locks, nobody can take the folder over either
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        # Written under the lock, so that another server does not mistake a new folder for an orphan.
        os.write(descriptor, msgspec.json.encode(owner))
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def is_still_locked(folder: Path, descriptor: int) -> bool:
    """Return False if the folder was deleted or replaced after `lock_folder` returned that descriptor."""
    try:
        return os.path.samestat(os.fstat(descriptor), (folder / _OWNER_FILE).stat())
    except FileNotFoundError:
        return False


@contextlib.contextmanager
def lock_orphans(parent: Path, new_owner: SpoolOwner) -> Iterator[list[Path]]:
    """Lock the spool folders of dead servers of the same kind, and yield those that `new_owner` should take over.

    If some were written by a server on the same port, the others are left to the servers that will have their ports.
    """
    with contextlib.ExitStack() as locks:
        ports = {}
        for folder in sorted(parent.glob(f"{FOLDER_PREFIX}*")):
            with contextlib.suppress(OSError, msgspec.DecodeError):
                file = locks.enter_context((folder / _OWNER_FILE).open("r+b"))
                owner = msgspec.json.decode(file.read(), type=SpoolOwner)
                if owner.version > SPOOL_VERSION:
                    message = "%s has spool version %d, and this msprobe_lite reads %d; it is left alone"
                    log.warning(message, folder, owner.version, SPOOL_VERSION)
                elif owner.kind == new_owner.kind:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    ports[folder] = owner.port
        yield [folder for folder, port in ports.items() if port == new_owner.port] or list(ports)
