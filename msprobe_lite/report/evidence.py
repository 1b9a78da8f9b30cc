"""The bodies of wrong and doubtful calls, in a folder beside their store. The files' names are the only index."""

import contextlib
import hashlib
import logging
import os
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec

from msprobe_lite.records.body import FormatError
from msprobe_lite.records.policy import DEFAULT_EVIDENCE_BYTES
from msprobe_lite.records.result import Status
from msprobe_lite.report.parts import parts_of
from msprobe_lite.report.store import FILE_MODE, Row

log = logging.getLogger(__name__)

EVIDENCE_VERSION = 1
PER_SIGNATURE = 3
MOST_FILES = 4096
# Evidence must never be what pauses the server.
SPARE_DISK_BYTES = 1 << 30
_COPY_BYTES = 4 << 20
_FORMAT_FILE, _DRAFT = "format.json", ".draft"
_NAME = re.compile(r"(error|warning)-(\w{16})-(\w{16})-\w{16}-\d+\.call")


class _Format(msgspec.Struct):
    version: int


class Exhibit(NamedTuple):
    """A call's signature, and where its body lies until its row is stored."""

    signature: int
    path: str
    offset: int
    size: int


class _File(NamedTuple):
    name: str
    signature: str
    size: int


def kept_bodies(store: Path) -> Callable[[Row], Path | None]:
    """Finds the file with the body of a row's call. None if it was not kept."""
    folders = filter(_has_format, map(_folder_of, parts_of(store)))
    files = {path.name.split("-", 3)[-1]: path for folder in folders for path in folder.glob("*.call")}
    return lambda row: files.get(_ending(row))


class Evidence:
    """For the store's one writer. A body is kept before its row is stored, and keeping it again changes nothing."""

    def __init__(self, store: Path, quota: int = DEFAULT_EVIDENCE_BYTES) -> None:
        self._folder, self._quota = _folder_of(store), quota
        # By status and operator, the oldest first.
        self._files: defaultdict[tuple[Status, str], list[_File]] | None = None
        self._complaint = ""

    def keep(self, row: Row, exhibit: Exhibit) -> None:
        """Never raises: a verdict matters more than its evidence."""
        try:
            self._keep(row, exhibit)
        except (OSError, FormatError) as error:
            self._files = None
            with contextlib.suppress(OSError):
                (self._folder / _DRAFT).unlink()
            self._complain(getattr(error, "strerror", None) or str(error))

    def _keep(self, row: Row, exhibit: Exhibit) -> None:
        if self._files is None:
            self._files = self._found()
        status, operator, signature = row.result.status, _digest(row.result.op), _digest(str(exhibit.signature))
        new = _File(f"{status.name.lower()}-{operator}-{signature}-{_ending(row)}", signature, exhibit.size)
        alike = [file for file in self._files.get((status, operator), ()) if file.signature == signature]
        if new in alike or len(alike) >= PER_SIGNATURE:
            return
        if (displaced := _to_displace(self._files, (status, operator), new.size, self._quota)) is None:
            if self._quota:
                self._complain(f"the run's quota of {self._quota:,} bytes is too small; --evidence-bytes sets it")
            return
        disk = shutil.disk_usage(self._folder.parent)
        if disk.free - new.size < min(SPARE_DISK_BYTES, disk.total // 4):
            self._complain("the disk is nearly full")
            return
        for group in displaced:
            (self._folder / self._files[group].pop().name).unlink(missing_ok=True)
        self._write(new.name, exhibit)
        self._files[status, operator].append(new)

    def _found(self) -> defaultdict[tuple[Status, str], list[_File]]:
        files: defaultdict[tuple[Status, str], list[_File]] = defaultdict(list)
        if _has_format(self._folder):
            (self._folder / _DRAFT).unlink(missing_ok=True)
            for entry in sorted(os.scandir(self._folder), key=lambda entry: entry.stat().st_mtime_ns):
                if match := _NAME.fullmatch(entry.name):
                    files[Status[match[1].upper()], match[2]].append(_File(entry.name, match[3], entry.stat().st_size))
        return files

    def _write(self, name: str, exhibit: Exhibit) -> None:
        draft = self._folder / _DRAFT
        if not _has_format(self._folder):
            self._folder.mkdir(mode=0o750, exist_ok=True)
            draft.write_bytes(msgspec.json.encode(_Format(EVIDENCE_VERSION)))
            draft.replace(self._folder / _FORMAT_FILE)
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        with open(exhibit.path, "rb") as source, open(os.open(draft, flags, FILE_MODE), "wb") as copy:
            source.seek(exhibit.offset)
            for start in range(0, exhibit.size, _COPY_BYTES):
                copy.write(source.read(min(_COPY_BYTES, exhibit.size - start)))
            if copy.tell() != exhibit.size:
                raise OSError("the spool is cut short")
            copy.flush()
            os.fsync(copy.fileno())  # so that not even a power cut leaves a torn file under a name
        draft.replace(self._folder / name)

    def _complain(self, complaint: str) -> None:
        if complaint != self._complaint:
            self._complaint = complaint
            log.warning("not all evidence is kept in %s: %s", self._folder, complaint)


def _to_displace(
    files: dict[tuple[Status, str], list[_File]], group: tuple[Status, str], size: int, quota: int
) -> list[tuple[Status, str]] | None:
    """The groups whose newest files make room, or None if they are worth as much as the newcomer.

    Any error is worth more than any Warning, and an operator's first call more than another's second.
    """
    counts = Counter({other: len(kept) for other, kept in files.items() if kept})
    worth, used = (group[0], -counts[group] - 1), sum(file.size for kept in files.values() for file in kept)
    displaced = []
    while used + size > quota or counts.total() >= MOST_FILES:
        least = min(+counts, key=lambda other: (other[0], -counts[other]), default=None)
        if least is None or (least[0], -counts[least]) >= worth:
            return None
        counts[least] -= 1
        used -= files[least][counts[least]].size
        displaced.append(least)
    return displaced


def _folder_of(store: Path) -> Path:
    return store.with_suffix(".evidence")


def _has_format(folder: Path) -> bool:
    try:
        version = msgspec.json.decode((folder / _FORMAT_FILE).read_bytes(), type=_Format).version
    except (FileNotFoundError, msgspec.DecodeError):
        return False
    if version > EVIDENCE_VERSION:
        raise FormatError(f"{folder} has evidence version {version}, and this msprobe_lite reads {EVIDENCE_VERSION}")
    return True


def _ending(row: Row) -> str:
    return f"{_digest(row.client)}-{row.sequence}.call"


def _digest(text: str) -> str:
    """No text from a client becomes part of a path."""
    return hashlib.sha256(text.encode()).hexdigest()[:16]
