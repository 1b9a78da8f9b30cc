"""Whose a spool folder is. Its owner holds a lock for as long as it lives, however it ends."""

import contextlib
import fcntl
import logging
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

log = logging.getLogger(__name__)

SPOOL_VERSION = 1
PREFIX = ".spool-"
_FILE = "owner.json"


class Owner(msgspec.Struct, frozen=True):
    # Only an owner of the same kind takes over what this one leaves.
    kind: str = ""
    port: int = 0
    version: int = SPOOL_VERSION


def claim(folder: Path, owner: Owner) -> int:
    """Makes the folder, and returns the descriptor that holds its lock."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    descriptor = os.open(folder / _FILE, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        with contextlib.suppress(OSError):  # where there are no locks, nobody can take the folder over either
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        # Written under the lock: a file that is still empty does not pass for abandoned.
        os.write(descriptor, msgspec.json.encode(owner))
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def is_claimed(folder: Path, lock: int) -> bool:
    """False if the folder was deleted or replaced after `claim` returned that descriptor."""
    try:
        return os.path.samestat(os.fstat(lock), (folder / _FILE).stat())
    except FileNotFoundError:
        return False


@contextlib.contextmanager
def abandoned(parent: Path, heir: Owner) -> Iterator[list[Path]]:
    """The folders that are the heir's to take, locked meanwhile. One that finds its own port leaves the others."""
    with contextlib.ExitStack() as locks:
        ports = {}
        for folder in sorted(parent.glob(f"{PREFIX}*")):
            with contextlib.suppress(OSError, msgspec.DecodeError):
                file = locks.enter_context((folder / _FILE).open("r+b"))
                owner = msgspec.json.decode(file.read(), type=Owner)
                if owner.version > SPOOL_VERSION:
                    later = "%s has spool version %d, and this msprobe_lite reads %d; it is left alone"
                    log.warning(later, folder, owner.version, SPOOL_VERSION)
                elif owner.kind == heir.kind:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    ports[folder] = owner.port
        yield [folder for folder, port in ports.items() if port == heir.port] or list(ports)
