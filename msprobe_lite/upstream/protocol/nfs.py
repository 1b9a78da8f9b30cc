"""Implements upstream's NFS mode: a client writes a file for each call to a shared folder, between two marker files."""

import contextlib
import logging
import os
import re
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from msprobe_lite.errors import FormatError
from msprobe_lite.transport.errors import StreamRefused
from msprobe_lite.transport.frames import MAX_BODY_BYTES
from msprobe_lite.transport.server.stream import BodyReceiver, ReceiverFactory
from msprobe_lite.upstream.names import CALL_NAME
from msprobe_lite.upstream.protocol.adapter import UpstreamAdapter
from msprobe_lite.upstream.protocol.safe_pickle import ApiData, read_pickle

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1
# A file that cannot be read counts as unfinished, until it has not changed for this long.
SETTLE_SECONDS = 10.0
_CHUNK_BYTES = 4 << 20
# The next step writes the same names, so a file is renamed before it is read. It keeps that name if we are killed.
_CALL_FILE = re.compile(rf"(?P<claim>\.taken-\w+-)?(?P<name>{CALL_NAME.pattern})\.pt", re.ASCII)
_MARKER = re.compile(r"(start|end)_\d+", re.ASCII)


class NfsPoller:
    """Polls the shared folder on a thread of its own, and passes each call to the server.

    Receivers are used only through `call_on_loop`, which runs a function on the server's event loop and waits for it.
    """

    def __init__(
        self,
        folder: Path,
        new_receiver: ReceiverFactory,
        call_on_loop: Callable[[Callable[[], Any]], Any],
        has_room: Callable[[], bool],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._folder, self._new_receiver, self._call_on_loop, self._has_room = (
            folder,
            new_receiver,
            call_on_loop,
            has_room,
        )
        self._clock, self._last_active_at = clock, clock()
        self._ranks: dict[int, tuple[BodyReceiver, UpstreamAdapter]] = {}
        self._markers: Counter[str] = Counter()
        # For each file that could not be read: its size and modification time, and when they were last seen to change.
        self._unfinished: dict[Path, tuple[tuple[int, int], float]] = {}
        self._last_error = ""
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="msprobe-nfs", daemon=True)

    def start(self) -> None:
        """Start the polling thread."""
        self._thread.start()

    def stop(self) -> None:
        """Stop the polling thread, and wait for it."""
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        while not self._stopping.wait(POLL_SECONDS):
            try:
                self.poll()
                self._last_error = ""
            except (OSError, MemoryError) as error:
                if (problem := getattr(error, "strerror", None) or repr(error)) != self._last_error:
                    log.warning("cannot read the calls in %s: %s; trying again", self._folder, problem)
                self._last_error = problem

    def poll(self) -> None:
        """Read the calls and markers that are in the folder now, and end the run if all ranks have finished."""
        calls, markers = [], []
        for entry in os.scandir(self._folder):
            with contextlib.suppress(FileNotFoundError):
                if not entry.is_file(follow_symlinks=False):
                    continue
                if match := _CALL_FILE.fullmatch(entry.name):
                    calls.append((entry.stat().st_mtime_ns, entry.name, match["name"], bool(match["claim"])))
                elif match := _MARKER.fullmatch(entry.name):
                    markers.append((match[1], Path(entry.path)))
        for _, file, name, is_claimed in sorted(calls):
            if self._stopping.is_set() or not self._has_room():
                return
            with contextlib.suppress(FileNotFoundError):
                path = self._folder / file
                self._read_call(
                    path if is_claimed else path.rename(path.with_name(f".taken-{secrets.token_hex(4)}-{file}")), name
                )
        if calls or markers:
            self._last_active_at = self._clock()
        if calls:
            return  # the markers stay until all calls are read, in case another server must continue
        for kind, path in markers:
            if self._is_written(path):
                path.unlink(missing_ok=True)
                self._markers[kind] += 1
        # Ranks that end in the same second write the same marker.
        is_quiet = self._clock() - self._last_active_at > SETTLE_SECONDS
        if self._markers["end"] and not markers and (self._markers["end"] >= self._markers["start"] or is_quiet):
            self._markers.clear()
            self._end_run()

    def _is_written(self, marker: Path) -> bool:
        return marker.stat().st_size > 0 or self._has_settled(marker)

    def _read_call(self, path: Path, name: str) -> None:
        with path.open("rb") as file:
            is_too_large = os.fstat(file.fileno()).st_size > MAX_BODY_BYTES
            data = b"" if is_too_large else file.read()
        try:
            call = read_pickle(data)
        except FormatError:
            if not (is_too_large or self._has_settled(path)):
                return
            call = None  # the worker will give the reason
        numbers = (call.rank, call.step) if isinstance(call, ApiData) else (0, 0)
        rank, step = (
            number if type(number) is int and 0 <= number < 1 << 20 + 20 * place else 0
            for place, number in enumerate(numbers)
        )
        del call
        try:
            self._submit(name, rank, step, memoryview(data))
        except (OSError, StreamRefused) as error:
            receiver, _ = self._ranks.pop(rank, (None, None))
            if receiver:
                self._call_on_loop(partial(_close, receiver))
            if isinstance(error, OSError):
                raise
            log.warning("%s in %s is refused: %s", name, self._folder, error)
        self._unfinished.pop(path, None)
        path.unlink()

    def _has_settled(self, path: Path) -> bool:
        """Return whether the file has not changed for `SETTLE_SECONDS`."""
        status, now = path.stat(), self._clock()
        state, since = self._unfinished.get(path, (None, now))
        if state != (status.st_size, status.st_mtime_ns):
            self._unfinished[path] = (status.st_size, status.st_mtime_ns), now
            return False
        return now - since > SETTLE_SECONDS

    def _submit(self, name: str, rank: int, step: int, data: memoryview) -> None:
        if rank not in self._ranks:
            if len(self._ranks) == 1:
                log.warning(
                    "several ranks write to %s; their files have the same names and overwrite each other, "
                    "so calls are lost or mixed up. Name one `rank` in config.json, or use TCP",
                    self._folder,
                )
            self._ranks[rank] = self._call_on_loop(partial(self._connect, rank))
        receiver, adapter = self._ranks[rank]

        def write(start: int) -> None:
            if not start:
                adapter.begin_call(name, rank, step, len(data))
            adapter.write(data[start : start + _CHUNK_BYTES])
            if start + _CHUNK_BYTES >= len(data):
                adapter.end_call()
            receiver.flush()

        for start in range(0, len(data) or 1, _CHUNK_BYTES):
            self._call_on_loop(partial(write, start))

    def _connect(self, rank: int) -> tuple[BodyReceiver, UpstreamAdapter]:
        receiver = self._new_receiver(lambda _note: None)
        return receiver, UpstreamAdapter(receiver, f"mindstudio-probe in {self._folder}", rank, self._folder.name)

    def _end_run(self) -> None:
        def finish(receiver: BodyReceiver, adapter: UpstreamAdapter) -> None:
            try:
                adapter.finish()
                receiver.flush()
            finally:
                _close(receiver)

        while self._ranks:
            self._call_on_loop(partial(finish, *self._ranks.popitem()[1]))


def _close(receiver: BodyReceiver) -> None:
    receiver.discard()
    receiver.close()
