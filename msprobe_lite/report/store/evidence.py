"""Keeps the bodies of calls with an error or a Warning, for reproducers, in a folder beside the store.

There is no index. A file's name says which call it holds.
"""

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

from msprobe_lite.errors import FormatError
from msprobe_lite.records.policy import DEFAULT_EVIDENCE_BYTES
from msprobe_lite.records.result import Status
from msprobe_lite.report.files import open_for_writing
from msprobe_lite.report.store.database import Store
from msprobe_lite.report.store.discovery import OpenStore, stores_of_run
from msprobe_lite.report.store.rows import CallRow

log = logging.getLogger(__name__)

EVIDENCE_VERSION = 1
MAX_FILES = 4096
MAX_FILES_PER_SIGNATURE = 3
# Evidence must never be what fills the disk and pauses the server.
_MIN_FREE_BYTES = 1 << 30
_COPY_CHUNK_BYTES = 4 << 20
_FORMAT_FILE, _TEMPORARY_FILE = "format.json", ".draft"
# An empty file that says why calls are missing.
_PRUNED_FILE = "pruned"
# The status; hashes of the operator, the signature and the client; and the sequence number.
_FILE_NAME = re.compile(r"(error|warning)-(\w{16})-(\w{16})-\w{16}-\d+\.call")


class EvidenceRef(NamedTuple):
    """A call's signature, and where its body is in the spool until its row is stored."""

    signature: int
    path: str
    offset: int
    size: int


class _Format(msgspec.Struct):
    version: int


class _Group(NamedTuple):
    """The key of the files that have the same status and the same hash of their operator."""

    status: Status
    operator: str


class _File(NamedTuple):
    name: str
    signature: str
    size: int


# Each group's files, oldest first.
_Files = defaultdict[_Group, list[_File]]


def evidence_finder(store: Path, open_store: OpenStore = Store.open) -> Callable[[CallRow], Path | None]:
    """Return a function that gives the file with the body of a row's call, or None if that was not kept."""
    folders = filter(_is_evidence_folder, map(_folder_of, stores_of_run(store, open_store)))
    files = {path.name.split("-", 3)[-1]: path for folder in folders for path in folder.glob("*.call")}
    return lambda row: files.get(_name_suffix(row))


def evidence_files(store: Path) -> list[Path]:
    """Return the files with the calls of one store. Raise `FormatError` if a later release wrote them."""
    folder = _folder_of(store)
    return [path for path in folder.iterdir() if _FILE_NAME.fullmatch(path.name)] if _is_evidence_folder(folder) else []


def delete_evidence(store: Path) -> None:
    """Delete the files with the calls of one store, and no other file. The caller must hold the store's write lock."""
    if files := evidence_files(store):
        for file in files:
            file.unlink(missing_ok=True)
        (_folder_of(store) / _PRUNED_FILE).touch()  # last, because the disk may have been full


def was_pruned(store: Path) -> bool:
    """Return whether `delete_evidence` has deleted calls of the run that this store belongs to."""
    return any((_folder_of(each) / _PRUNED_FILE).exists() for each in stores_of_run(store))


class EvidenceStore:
    """Writes the evidence of one store, within a quota. Only that store's writer may use it.

    A body is saved before its row is stored, and saving it again changes nothing. So a crash loses no evidence.
    """

    def __init__(self, store: Path, quota: int = DEFAULT_EVIDENCE_BYTES) -> None:
        self._folder, self._quota = _folder_of(store), quota
        self._files: _Files | None = None
        self._last_warning = ""

    def save(self, row: CallRow, body: EvidenceRef) -> None:
        """Copy a call's body from the spool, unless the quota is better spent on other calls.

        A failure is only logged, because a verdict matters more than its evidence.
        """
        try:
            self._save(row, body)
        except (OSError, FormatError) as error:
            self._files = None
            with contextlib.suppress(OSError):
                (self._folder / _TEMPORARY_FILE).unlink()
            self._warn(getattr(error, "strerror", None) or str(error))

    def _save(self, row: CallRow, body: EvidenceRef) -> None:
        if self._files is None:
            self._files = self._scan_folder()
        group, signature = _Group(row.result.status, _hash(row.result.op)), _hash(str(body.signature))
        new = _File(
            f"{group.status.name.lower()}-{group.operator}-{signature}-{_name_suffix(row)}", signature, body.size
        )
        same_signature = [file for file in self._files.get(group, ()) if file.signature == signature]
        if new in same_signature or len(same_signature) >= MAX_FILES_PER_SIGNATURE:
            return
        if (evictions := _choose_evictions(self._files, group, new.size, self._quota)) is None:
            if self._quota:
                self._warn(f"the run's quota of {self._quota:,} bytes is too small; --evidence-bytes sets it")
            return
        disk = shutil.disk_usage(self._folder.parent)
        if disk.free - new.size < min(_MIN_FREE_BYTES, disk.total // 4):
            self._warn("the disk is nearly full")
            return
        for other in evictions:
            (self._folder / self._files[other].pop().name).unlink(missing_ok=True)
        self._write(new.name, body)
        self._files[group].append(new)

    def _scan_folder(self) -> _Files:
        files: _Files = defaultdict(list)
        if _is_evidence_folder(self._folder):
            (self._folder / _TEMPORARY_FILE).unlink(missing_ok=True)
            for entry in sorted(os.scandir(self._folder), key=lambda entry: entry.stat().st_mtime_ns):
                if match := _FILE_NAME.fullmatch(entry.name):
                    status, operator, signature = match.groups()
                    group = _Group(Status[status.upper()], operator)
                    files[group].append(_File(entry.name, signature, entry.stat().st_size))
        return files

    def _write(self, name: str, body: EvidenceRef) -> None:
        temporary = self._folder / _TEMPORARY_FILE
        if not _is_evidence_folder(self._folder):
            self._folder.mkdir(mode=0o750, exist_ok=True)
            temporary.write_bytes(msgspec.json.encode(_Format(EVIDENCE_VERSION)))
            temporary.replace(self._folder / _FORMAT_FILE)
        with open(body.path, "rb") as source, open(open_for_writing(temporary, os.O_TRUNC), "wb") as copy:
            source.seek(body.offset)
            for start in range(0, body.size, _COPY_CHUNK_BYTES):
                copy.write(source.read(min(_COPY_CHUNK_BYTES, body.size - start)))
            if copy.tell() != body.size:
                raise OSError("the spool is truncated")
            copy.flush()
            os.fsync(copy.fileno())  # so that even a power failure leaves no partial file under the final name
        temporary.replace(self._folder / name)

    def _warn(self, reason: str) -> None:
        if reason != self._last_warning:
            self._last_warning = reason
            log.warning("not all evidence is kept in %s: %s", self._folder, reason)


def _choose_evictions(files: _Files, group: _Group, size: int, quota: int) -> list[_Group] | None:
    """Return the groups that must each lose their newest file to make room for a new file of `group`.

    Any error has priority over any Warning, and an operator's first call over another operator's second. The result
    is None if room can be made only by deleting a file of the same or a higher priority.
    """
    counts = Counter({other: len(saved) for other, saved in files.items() if saved})
    used = sum(file.size for saved in files.values() for file in saved)
    new_priority = (group.status, -counts[group] - 1)

    def priority_of_newest(other: _Group) -> tuple[Status, int]:
        return other.status, -counts[other]

    evictions = []
    while used + size > quota or counts.total() >= MAX_FILES:
        lowest = min(+counts, key=priority_of_newest, default=None)
        if lowest is None or priority_of_newest(lowest) >= new_priority:
            return None
        counts[lowest] -= 1
        used -= files[lowest][counts[lowest]].size
        evictions.append(lowest)
    return evictions


def _folder_of(store: Path) -> Path:
    return store.with_suffix(".evidence")


def _is_evidence_folder(folder: Path) -> bool:
    """Return whether the folder has a format file. Raise `FormatError` if a later release wrote it."""
    try:
        version = msgspec.json.decode((folder / _FORMAT_FILE).read_bytes(), type=_Format).version
    except (FileNotFoundError, msgspec.DecodeError):
        return False
    if version > EVIDENCE_VERSION:
        raise FormatError(f"{folder} has evidence version {version}, and this msprobe_lite reads {EVIDENCE_VERSION}")
    return True


def _name_suffix(row: CallRow) -> str:
    return f"{_hash(row.client)}-{row.sequence}.call"


def _hash(text: str) -> str:
    """Return a short hash, so that no text from a client becomes part of a path."""
    return hashlib.sha256(text.encode()).hexdigest()[:16]
