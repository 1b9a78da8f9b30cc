"""The client's link: a thread with a bounded buffer and a window of unanswered frames. It reconnects and resends.

Other threads only add to the outbox, read attributes and sleep. They take no lock, so an exception from a signal
handler leaves nothing half done.
"""

import contextlib
import errno
import itertools
import logging
import math
import os
import selectors
import socket
import ssl
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

from msprobe_lite.transport.dialing import Address, Connection, dial
from msprobe_lite.transport.errors import Damaged, Gone, LinkError, Refused, Unreachable
from msprobe_lite.transport.frames import Bytes, Label, Note, Reply, Word
from msprobe_lite.transport.outbox import Frame, Outbox
from msprobe_lite.util.affinity import widen_affinity

log = logging.getLogger(__name__)

BUFFER_BYTES = 1 << 30
WINDOW_FRAMES = 4096
# A damaged length leaves both ends waiting for each other. Only a new connection gets them out.
SILENCE_SECONDS = 60.0
# A job may send nothing for hours, so its hello is repeated: the server, and any firewall, drops a silent connection.
HEARTBEAT_SECONDS = 60.0
# While the last verdicts are awaited, so that a server which has stopped answering is noticed.
_CLOSING_HEARTBEAT_SECONDS = 2.0
# A server repeats its complaint every 2 s, for as long as that holds.
_COMPLAINT_SECONDS = 6.0
_POLL_SECONDS = 0.001
# Frames are written in batches of about this cost. Small parts are joined; large ones are sent from where they lie.
_BATCH_BYTES = 512 << 10
_JOIN_BYTES = 64 << 10
# Stands for a frame's Python objects, so that tiny frames fill the buffer too.
_FRAME_OVERHEAD = 4096
# A Unix socket's buffer may be small, and each return from `send` waits for the GIL. So it blocks, for up to 50 ms.
_LOCAL_SEND_TIMEOUT = struct.pack("ll", 0, 50_000)
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


def wait_for(condition: Callable[[], object], seconds: float = math.inf) -> bool:
    """Polls, because an exception from a signal handler can leave a `threading.Condition` locked."""
    began = time.monotonic()
    while not condition():
        if (waited := time.monotonic() - began) >= seconds:
            return False
        time.sleep(_POLL_SECONDS if waited < 1 else 10 * _POLL_SECONDS)
    return True


class Link(Outbox):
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
        # Only the link's thread changes these five.
        self._taken = Frame(Label(0), None)
        self._to_resend: deque[Frame] = deque()
        self._in_flight: deque[Frame] = deque()
        self._unwritten: deque[memoryview] = deque()
        self._answered_cost = 0
        super().__init__(self._taken)
        self._answered_at = time.monotonic()
        self._complaint, self._complained_at = "", -math.inf
        self._closed = self._wants_waking = self._is_closing = False
        self._first_error: Exception | None = None
        self.down_since: float | None = None
        # `has_ended`: nothing more will be sent or heard.
        self.was_up = self.has_ended = False
        # `has_room` waits no longer than this, by the monotonic clock.
        self.deadline = math.inf

        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)
        try:
            # The thread also makes the first connection, where no signal handler's exception can pass for the socket's.
            threading.Thread(target=self._run, args=(patient,), name="msprobe-link", daemon=True).start()
            wait_for(lambda: self.was_up or self.down_since is not None or self.has_ended)
        except BaseException:
            self.close(0)
            raise
        if self._first_error:
            raise self._first_error

    def has_room(self, nbytes: int, patience: float) -> bool:
        """Waits for room in the buffer, until the server has answered nothing for `patience` seconds."""

        def fits() -> bool:
            return not (buffered := self._buffered) or buffered + nbytes <= BUFFER_BYTES

        def is_in_vain() -> bool:
            return (
                self._closed or self.has_ended or time.monotonic() >= min(self._answered_at + patience, self.deadline)
            )

        return fits() or (wait_for(lambda: fits() or is_in_vain()) and fits())

    def send(self, label: Label, body: Sequence[Bytes], is_call: bool = True) -> bool:
        if not self._buffered:
            self._answered_at = time.monotonic()
        is_taken = super().send(label, body, is_call)
        if self._wants_waking:
            self._wake()
        return is_taken

    def wait_for_answers(self, seconds: float) -> None:
        wait_for(lambda: not self._buffered or self.has_ended, seconds)

    @property
    def complaint(self) -> str:
        """Why the server takes no frames at present, if it has said so."""
        return self._complaint if time.monotonic() - self._complained_at < _COMPLAINT_SECONDS else ""

    @property
    def idle_seconds(self) -> float:
        return time.monotonic() - self._answered_at

    def idle_for(self, seconds: float) -> bool:
        """Whether frames have waited that long without any answer."""
        return bool(self._buffered) and self.idle_seconds > seconds

    def begin_closing(self) -> None:
        self._is_closing = True
        self._wake()

    def close(self, timeout: float = 1.0) -> None:
        self._closed = True
        self._wake()
        wait_for(lambda: self.has_ended, min(timeout, 1.0))

    def abandon(self) -> None:
        """For a forked child: lets go of the parent's connection without a word on it."""
        if self.was_up and (descriptor := self._connection.socket.detach()) >= 0:
            os.close(descriptor)

    @property
    def _buffered(self) -> int:
        answered, last = self._answered_cost, self.last
        return last.total_size + last.label.sequence * _FRAME_OVERHEAD - answered

    def _wake(self) -> None:
        try:
            self._wake_writer.send(b"\0")
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.EBADF, errno.EPIPE):  # then it is a signal handler's
                raise

    def _run(self, patient: bool) -> None:
        try:
            widen_affinity()
            self._connect(patient)
            while self.was_up and not self._closed:
                try:
                    with self._connection.socket:
                        self._exchange()
                except (OSError, LinkError) as error:
                    self._reconnect(error)
        except Exception as error:
            if not self.was_up and self.down_since is None:
                self._first_error = error
            elif isinstance(error, Gone):
                log.warning("the local server has ended, so no further call is checked")
            else:
                log.exception("a fault in msprobe_lite has ended the link; training goes on unchecked")
        finally:
            if self.was_up:
                self._connection.socket.close()
            self._taken = self.last  # frees the frames that were never sent
            self._to_resend.clear()
            self._in_flight.clear()
            self._unwritten.clear()
            self._wants_waking = False
            self._wake_reader.close()
            self._wake_writer.close()
            self.has_ended = True

    def _connect(self, patient: bool) -> None:
        try:
            self._connection: Connection = dial(self._address, self._tls, self._hello(1), self._on_note)
            self.was_up = True
        except Unreachable as error:
            if not patient:
                raise
            log.warning("%s; training goes on while we retry", error)
            self._reconnect(error)

    def _reconnect(self, cause: Exception) -> None:
        self.down_since, delay, told = time.monotonic(), 0.02, not self.was_up
        if isinstance(cause, Refused):
            self._complain(f"hung up: {cause}")
            delay = 0.5
        self._to_resend = deque(sorted([*self._in_flight, *self._to_resend], key=lambda frame: frame.label))
        self._in_flight.clear()
        self._unwritten.clear()
        resume_from = self._to_resend[0].label.sequence if self._to_resend else self._taken.label.sequence + 1
        while self._pause(delay):
            try:
                self._connection = dial(self._address, self._tls, self._hello(resume_from), self._on_note)
            except Gone:
                raise
            except LinkError:
                if not told:
                    log.warning("lost the server at %s (%s); training goes on while we retry", self._address, cause)
                delay, told = min(delay * 2, 2.0), True
            else:
                if told:
                    log.warning("the server at %s is back", self._address)
                self.was_up = True
                self.down_since = None
                return

    def _pause(self, seconds: float) -> bool:
        """Returns whether the link is still open."""
        self._wants_waking = False
        self._wake_reader.settimeout(seconds)
        with contextlib.suppress(TimeoutError):
            if not self._closed:
                self._wake_reader.recv(1 << 16)
        return not self._closed

    def _complain(self, complaint: str) -> None:
        known, self._complaint, self._complained_at = self._complaint, complaint, time.monotonic()
        if complaint != known:
            log.warning("the server at %s %s", self._address, complaint)

    def _exchange(self) -> None:
        stream = self._connection.socket
        stream.setblocking(self._address.is_local)
        if self._address.is_local:
            stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _LOCAL_SEND_TIMEOUT)
        with selectors.DefaultSelector() as selector:
            selector.register(self._wake_reader, selectors.EVENT_READ)
            selector.register(stream, selectors.EVENT_READ)
            active_at = wrote_at = time.monotonic()
            awaits_heartbeat = False
            while not self._closed:
                if not (self._in_flight or awaits_heartbeat):
                    active_at = time.monotonic()
                heard, wrote = self._read(), self._write()
                if heard or wrote:
                    active_at, awaits_heartbeat = time.monotonic(), awaits_heartbeat and not heard
                    wrote_at = active_at if wrote else wrote_at
                    continue
                if time.monotonic() - active_at > SILENCE_SECONDS:
                    raise TimeoutError("no answer")
                period = min(HEARTBEAT_SECONDS, _CLOSING_HEARTBEAT_SECONDS if self._is_closing else math.inf)
                selector.modify(stream, selectors.EVENT_READ | (selectors.EVENT_WRITE if self._unwritten else 0))
                self._sleep(selector, min(SILENCE_SECONDS, period) / 4)
                if time.monotonic() - wrote_at > period and not (
                    self._in_flight or self._unwritten or awaits_heartbeat
                ):
                    self._unwritten.extend(_joined(Frame(Label(0), [self._hello(1)]).parts()))
                    awaits_heartbeat = True

    def _sleep(self, selector: selectors.BaseSelector, seconds: float) -> None:
        # The flag is set before the last look at the outbox, so that no frame slips in between.
        self._wants_waking = not self._unwritten and len(self._in_flight) < WINDOW_FRAMES
        for key, _ in () if self._wants_waking and self._taken.next else selector.select(seconds):
            if key.fileobj is self._wake_reader:
                self._wake_reader.recv(1 << 16)
        self._wants_waking = False

    def _write(self) -> bool:
        if not self._unwritten:
            self._unwritten.extend(_joined(part for frame in self._next_frames() for part in frame.parts()))
        wrote, send = False, self._connection.socket.send
        with contextlib.suppress(*_WOULD_BLOCK):
            while self._unwritten and not self._closed:
                written, wrote = send(self._unwritten[0]), True  # over TLS, one record
                if rest := self._unwritten.popleft()[written:]:
                    self._unwritten.appendleft(rest)
        # A frame too large to be answered within the patience is still progress.
        if wrote and self._in_flight and self._in_flight[0].size > BUFFER_BYTES // 8:
            self._answered_at = time.monotonic()
        return wrote

    def _next_frames(self) -> list[Frame]:
        frames, cost = [], 0
        while cost < _BATCH_BYTES and len(self._in_flight) < WINDOW_FRAMES:
            if self._to_resend:
                frame = self._to_resend.popleft()
            elif following := self._taken.next:
                frame = self._taken = following
            else:
                break
            frames.append(frame)
            self._in_flight.append(frame)
            cost += frame.size + _FRAME_OVERHEAD
        return frames

    def _read(self) -> bool:
        heard, flags = False, socket.MSG_DONTWAIT if self._address.is_local else 0
        while True:
            try:
                data = self._connection.socket.recv(1 << 16, flags)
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
        for word, label in replies:
            # Replies come in the order of the frames, so one out of turn means that a label was damaged.
            if not self._in_flight or self._in_flight[0].label != label:
                is_repeat = word is Word.OK and label.sequence <= self._taken.label.sequence
                if not is_repeat or any(frame.label == label for frame in self._in_flight):
                    raise Damaged("a frame went unanswered")
            elif word is Word.ERROR:
                self._to_resend.appendleft(self._in_flight.popleft())
            else:
                frame = self._in_flight.popleft()
                frame.body, self._answered_at = None, time.monotonic()
                self._answered_cost += frame.size + _FRAME_OVERHEAD


def _joined(parts: Iterable[Bytes]) -> Iterator[memoryview]:
    for are_small, run in itertools.groupby(filter(len, parts), lambda part: len(part) < _JOIN_BYTES):
        neighbours = list(run)
        for part in [b"".join(neighbours)] if are_small else neighbours:
            yield memoryview(part)
