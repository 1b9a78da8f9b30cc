"""The client's link: a thread with a bounded buffer and a window of unanswered frames. It reconnects and resends."""

import contextlib
import itertools
import logging
import os
import selectors
import socket
import ssl
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from msprobe_lite.transport.dialing import Address, Connection, dial
from msprobe_lite.transport.errors import Damaged, LinkError, Refused, Unreachable
from msprobe_lite.transport.frames import Bytes, Label, Note, Reply, Word, frame_header

log = logging.getLogger(__name__)

BUFFER_BYTES = 1 << 30
WINDOW_FRAMES = 4096
# A damaged length leaves both ends waiting for each other. Only a new connection gets them out.
SILENCE_SECONDS = 60.0
# A job may send nothing for hours, so its hello is repeated: the server, and any firewall, drops a silent connection.
HEARTBEAT_SECONDS = 60.0
# Frames are written in batches of about this cost. Small parts are joined; large ones are sent from where they lie.
_BATCH_BYTES = 512 << 10
_JOIN_BYTES = 64 << 10
# Stands for a frame's Python objects, so that tiny frames fill the buffer too.
_FRAME_OVERHEAD = 4096
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


@dataclass(eq=False, slots=True)
class _Frame:
    label: Label
    body: Sequence[Bytes]
    cost: int
    header: bytes = b""

    def parts(self) -> list[Bytes]:
        self.header = self.header or frame_header(self.label, self.body)
        return [self.header, *self.body]


class Link:
    """`hello` is given the lowest unanswered sequence number. `on_note` runs on the link's thread.

    A `patient` link starts even if nothing answers yet, and keeps its frames until something does.
    """

    def __init__(
        self,
        address: Address,
        tls: ssl.SSLContext | None,
        hello: Callable[[int], bytes],
        on_note: Callable[[bytes], None],
        *,
        patient: bool = False,
    ) -> None:
        self._address, self._tls, self._hello, self._on_note = address, tls, hello, on_note
        self._changed = threading.Condition()
        self._waiting: deque[_Frame] = deque()
        self._in_flight: deque[_Frame] = deque()
        self._unwritten: deque[memoryview] = deque()
        self._buffered = 0
        self._next_sequence = 1
        self._closed = threading.Event()
        self._answered_at = time.monotonic()
        self._complaint = ""
        self.down_since: float | None = None

        try:
            self._connection: Connection = dial(address, tls, hello(1), on_note)
        except Unreachable as error:
            if not patient:
                raise
            log.warning("%s; training goes on while we retry", error)
            self.down_since = time.monotonic()
        self.was_up = self.down_since is None
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)
        self._thread = threading.Thread(target=self._run, name="msprobe-link", daemon=True)
        self._thread.start()

    def has_room(self, nbytes: int, patience: float) -> bool:
        """Waits for room in the buffer, until the server has answered nothing for `patience` seconds."""
        with self._changed:
            while self._buffered and self._buffered + nbytes > BUFFER_BYTES:
                left = self._answered_at + patience - time.monotonic()
                if left <= 0 or self._closed.is_set():
                    return False
                self._changed.wait(left)
            return True

    def send(self, label: Label, body: Sequence[Bytes]) -> None:
        frame = _Frame(label, body, sum(map(len, body)) + _FRAME_OVERHEAD)
        with self._changed:
            if not self._buffered:
                self._answered_at = time.monotonic()
            was_empty = not self._waiting
            self._waiting.append(frame)
            self._buffered += frame.cost
            self._next_sequence = label.sequence + 1
        if was_empty:  # otherwise the thread is busy, or waits for the socket
            self._wake()

    def wait_for_answers(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._buffered, seconds)

    @property
    def idle_seconds(self) -> float:
        return time.monotonic() - self._answered_at

    def idle_for(self, seconds: float) -> bool:
        """Whether frames have waited that long without any answer."""
        return bool(self._buffered) and self.idle_seconds > seconds

    def close(self) -> None:
        self._closed.set()
        self._wake()
        with self._changed:
            self._changed.notify_all()
        self._thread.join(1.0)

    def abandon(self) -> None:
        """For a forked child: lets go of the parent's connection without a word on it."""
        if self.was_up and (descriptor := self._connection.socket.detach()) >= 0:
            os.close(descriptor)

    def _wake(self) -> None:
        with contextlib.suppress(OSError):
            self._wake_writer.send(b"\0")

    def _run(self) -> None:
        if not self.was_up:
            self._reconnect(Unreachable())
        while not self._closed.is_set():
            try:
                with self._connection.socket:
                    self._exchange()
            except (OSError, LinkError) as error:
                self._reconnect(error)
        self._waiting.clear()
        self._wake_reader.close()
        self._wake_writer.close()

    def _reconnect(self, cause: Exception) -> None:
        self.down_since, delay, told = time.monotonic(), 0.02, not self.was_up
        if isinstance(cause, Refused):
            self._complain(f"hung up: {cause}")
            delay = 0.5
        with self._changed:
            self._waiting = deque(sorted([*self._in_flight, *self._waiting], key=lambda frame: frame.label))
            self._in_flight.clear()
            self._unwritten.clear()
            resume_from = self._waiting[0].label.sequence if self._waiting else self._next_sequence
        while not self._closed.wait(delay):
            try:
                self._connection = dial(self._address, self._tls, self._hello(resume_from), self._on_note)
            except LinkError:
                if not told:
                    log.warning("lost the server at %s (%s); training goes on while we retry", self._address, cause)
                delay, told = min(delay * 2, 2.0), True
            else:
                if told:
                    log.warning("the server at %s is back", self._address)
                self.down_since, self.was_up = None, True
                return

    def _complain(self, complaint: str) -> None:
        if complaint != self._complaint:
            self._complaint = complaint
            log.warning("the server at %s %s", self._address, complaint)

    def _exchange(self) -> None:
        stream = self._connection.socket
        stream.setblocking(False)
        with selectors.DefaultSelector() as selector:
            selector.register(self._wake_reader, selectors.EVENT_READ)
            selector.register(stream, selectors.EVENT_READ)
            active_at = wrote_at = time.monotonic()
            while not self._closed.is_set():
                if not self._in_flight:
                    active_at = time.monotonic()
                heard, wrote = self._read(), self._write()
                if heard or wrote:
                    active_at = time.monotonic()
                    wrote_at = active_at if wrote else wrote_at
                    continue
                if time.monotonic() - active_at > SILENCE_SECONDS:
                    raise TimeoutError("no answer")
                selector.modify(stream, selectors.EVENT_READ | (selectors.EVENT_WRITE if self._unwritten else 0))
                for key, _ in selector.select(min(SILENCE_SECONDS, HEARTBEAT_SECONDS) / 4):
                    if key.fileobj is self._wake_reader:
                        self._wake_reader.recv(1 << 16)
                if time.monotonic() - wrote_at > HEARTBEAT_SECONDS and not (self._in_flight or self._unwritten):
                    self._unwritten.extend(_joined(_Frame(Label(0), [self._hello(1)], 0).parts()))

    def _write(self) -> bool:
        if not self._unwritten:
            self._unwritten.extend(_joined(part for frame in self._next_frames() for part in frame.parts()))
        wrote, send = False, self._connection.socket.send
        with contextlib.suppress(*_WOULD_BLOCK):
            while self._unwritten and not self._closed.is_set():
                written, wrote = send(self._unwritten[0]), True  # over TLS, one record
                if rest := self._unwritten.popleft()[written:]:
                    self._unwritten.appendleft(rest)
        # A frame too large to be answered within the patience is still progress.
        if wrote and self._in_flight and self._in_flight[0].cost > BUFFER_BYTES // 8:
            self._answered_at = time.monotonic()
        return wrote

    def _next_frames(self) -> list[_Frame]:
        frames, cost = [], 0
        with self._changed:
            while self._waiting and cost < _BATCH_BYTES and len(self._in_flight) < WINDOW_FRAMES:
                frames.append(frame := self._waiting.popleft())
                self._in_flight.append(frame)
                cost += frame.cost
        return frames

    def _read(self) -> bool:
        heard = False
        while True:
            try:
                data = self._connection.socket.recv(1 << 16)
            except _WOULD_BLOCK:
                return heard
            if not data:
                raise ConnectionResetError("it closed the connection")
            heard, replies = True, []
            try:
                for event in self._connection.replies.feed(data):
                    if isinstance(event, Reply):
                        replies.append(event)
                    else:
                        self._take_note(event)
            finally:
                self._settle(replies)

    def _take_note(self, note: Note) -> None:
        if note.word is Word.NOTE:
            self._on_note(note.payload)
        elif note.word is Word.DENY:
            raise Refused(note.payload.decode(errors="replace"))
        elif note.payload:
            self._complain(f"has paused: {note.payload.decode(errors='replace')}")

    def _settle(self, replies: list[Reply]) -> None:
        with self._changed:
            self._changed.notify_all()
            for word, label in replies:
                # Replies come in the order of the frames, so one out of turn means that a label was damaged.
                if not self._in_flight or self._in_flight[0].label != label:
                    is_repeat = word is Word.OK and label.sequence < self._next_sequence
                    if not is_repeat or any(frame.label == label for frame in self._in_flight):
                        raise Damaged("a frame went unanswered")
                elif word is Word.ERROR:
                    self._waiting.appendleft(self._in_flight.popleft())
                else:
                    self._buffered -= self._in_flight.popleft().cost
                    self._answered_at = time.monotonic()


def _joined(parts: Iterable[Bytes]) -> Iterator[memoryview]:
    for are_small, run in itertools.groupby(filter(len, parts), lambda part: len(part) < _JOIN_BYTES):
        neighbours = list(run)
        for part in [b"".join(neighbours)] if are_small else neighbours:
            yield memoryview(part)
