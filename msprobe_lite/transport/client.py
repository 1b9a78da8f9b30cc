"""Sends frames to the server from a background thread, and reconnects and resends until they are acknowledged.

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

from msprobe_lite.transport.connect import Address, ClientSocket, open_connection
from msprobe_lite.transport.errors import (
    LocalServerGone,
    ServerUnreachable,
    StreamCorrupted,
    StreamRefused,
    TransportError,
)
from msprobe_lite.transport.frames import Bytes, FrameId, Reply, ReplyCode, ServerMessage
from msprobe_lite.transport.outbox import Frame, Outbox
from msprobe_lite.util.affinity import widen_affinity

log = logging.getLogger(__name__)

# Limits on the frames without an acknowledgement: the bytes of all of them, and the number that have been sent.
BUFFER_BYTES = 1 << 30
WINDOW_FRAMES = 4096
# A corrupted length leaves both ends waiting for each other. After this much silence, the client reconnects.
SILENCE_SECONDS = 60.0
# A job may send nothing for hours. Its hello is repeated, because the server and firewalls drop a silent connection.
HEARTBEAT_SECONDS = 60.0
# While the client waits for the last verdicts, a faster heartbeat notices a server that has stopped answering.
_CLOSING_HEARTBEAT_SECONDS = 2.0
# The server repeats its reason for a pause every 2 s, for as long as the pause lasts.
_PAUSE_REASON_SECONDS = 6.0
_POLL_SECONDS = 0.001
# The delays before a reconnection: the first, the first after a refusal, and the longest that doubling leads to.
_FIRST_DELAY, _DELAY_AFTER_REFUSAL, _MAX_DELAY = 0.02, 0.5, 2.0
# Frames are written in batches of about this size. Small buffers are joined, and large ones are sent without a copy.
_BATCH_BYTES = 512 << 10
_JOIN_BYTES = 64 << 10
# The bytes that are counted for a frame's Python objects, so that tiny frames fill the buffer too.
_FRAME_OVERHEAD = 4096
# A Unix socket's buffer may be small, and each return from `send` waits for the GIL. So it blocks, for up to 50 ms.
_UNIX_SEND_TIMEOUT = struct.pack("ll", 0, 50_000)
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


def poll_until(condition: Callable[[], object], seconds: float = math.inf) -> bool:
    """Wait until `condition` is true, and return whether that happened within `seconds`.

    It polls, because an exception from a signal handler can leave a `threading.Condition` locked.
    """
    started = time.monotonic()
    while not condition():
        if (waited := time.monotonic() - started) >= seconds:
            return False
        time.sleep(_POLL_SECONDS if waited < 1 else 10 * _POLL_SECONDS)
    return True


class FrameClient(Outbox):
    """Delivers each frame to the server at least once, across broken connections and restarts of the server.

    Args:
        address: Where the server listens.
        tls: The client's TLS settings, or None.
        make_hello: Returns the first body of a connection, given the lowest unacknowledged sequence number.
        on_message: Gets the payload of each message from the server, on the sending thread.
        wait_for_server: Start even if nothing answers yet, and keep the frames until a server does.

    Raises:
        TransportError: The first connection failed.

    Example:
        client = FrameClient(Address("gpu-host", 8000), None, lambda resume_from: hello, print)
        if client.has_room(len(body), patience=0):
            client.send(FrameId(1), [body])
        client.wait_for_acks(10)
        client.close()
    """

    def __init__(
        self,
        address: Address,
        tls: ssl.SSLContext | None,
        make_hello: Callable[[int], bytes],
        on_message: Callable[[bytes], None],
        *,
        wait_for_server: bool = False,
    ) -> None:
        self._address, self._tls, self._make_hello, self._on_message = address, tls, make_hello, on_message
        # Only the sending thread changes these five.
        self._last_dequeued = Frame(FrameId(0), None)
        self._to_resend: deque[Frame] = deque()
        self._in_flight: deque[Frame] = deque()
        self._unwritten: deque[memoryview] = deque()
        self._acked_bytes = 0
        super().__init__(self._last_dequeued)
        self._progress_at = time.monotonic()
        self._pause_reason, self._paused_at = "", -math.inf
        self._closed = self._needs_wakeup = self._is_closing = False
        self._first_error: Exception | None = None
        # When the connection broke, by the monotonic clock. None while it is up.
        self.down_since: float | None = None
        self.has_connected = False
        # Whether the sending thread has ended, so that nothing more will be sent or received.
        self.has_ended = False
        # `has_room` never waits beyond this moment, by the monotonic clock.
        self.deadline = math.inf

        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)
        try:
            # That thread also connects, so that no exception from a signal handler is mistaken for a socket error.
            threading.Thread(target=self._run, args=(wait_for_server,), name="msprobe-sender", daemon=True).start()
            poll_until(lambda: self.has_connected or self.down_since is not None or self.has_ended)
        except BaseException:
            self.close(0)
            raise
        if self._first_error:
            raise self._first_error

    def has_room(self, nbytes: int, patience: float) -> bool:
        """Return whether the buffer can take `nbytes` more. An empty buffer takes any size.

        If it is full, wait for room until the server has acknowledged nothing for `patience` seconds.
        """

        def fits() -> bool:
            return not (buffered := self._buffered_bytes) or buffered + nbytes <= BUFFER_BYTES

        def should_give_up() -> bool:
            return (
                self._closed or self.has_ended or time.monotonic() >= min(self._progress_at + patience, self.deadline)
            )

        return fits() or (poll_until(lambda: fits() or should_give_up()) and fits())

    def send(self, frame_id: FrameId, body: Sequence[Bytes], is_call: bool = True) -> bool:
        """Add a frame as `Outbox.send` does, and wake the sending thread. It never blocks, so ask `has_room` first."""
        if not self._buffered_bytes:
            self._progress_at = time.monotonic()
        is_added = super().send(frame_id, body, is_call)
        if self._needs_wakeup:
            self._wake()
        return is_added

    def wait_for_acks(self, seconds: float) -> None:
        """Wait at most that long for the server to acknowledge every frame."""
        poll_until(lambda: not self._buffered_bytes or self.has_ended, seconds)

    @property
    def pause_reason(self) -> str:
        """Why the server accepts no frames at present, as words that follow "the server". Empty if it has not said."""
        return self._pause_reason if time.monotonic() - self._paused_at < _PAUSE_REASON_SECONDS else ""

    @property
    def idle_seconds(self) -> float:
        """The time since the last acknowledgement, or since a frame was added to an empty buffer."""
        return time.monotonic() - self._progress_at

    def is_stalled_for(self, seconds: float) -> bool:
        """Return whether frames have waited that long without any acknowledgement."""
        return bool(self._buffered_bytes) and self.idle_seconds > seconds

    def begin_closing(self) -> None:
        """Switch to the faster heartbeat, because the caller now waits for the last verdicts."""
        self._is_closing = True
        self._wake()

    def close(self, timeout: float = 1.0) -> None:
        """Drop the unsent frames and stop the sending thread. Wait for that for `timeout`, and at most a second."""
        self._closed = True
        self._wake()
        poll_until(lambda: self.has_ended, min(timeout, 1.0))

    def close_in_child(self) -> None:
        """Close a forked child's copy of the socket, without sending anything on the parent's connection."""
        if self.has_connected and (descriptor := self._connection.socket.detach()) >= 0:
            os.close(descriptor)

    @property
    def _buffered_bytes(self) -> int:
        acked, last = self._acked_bytes, self.last
        return last.total_size + last.frame_id.sequence * _FRAME_OVERHEAD - acked

    def _wake(self) -> None:
        try:
            self._wake_writer.send(b"\0")
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.EBADF, errno.EPIPE):  # then a signal handler raised it
                raise

    # Everything below runs on the sending thread.

    def _run(self, wait_for_server: bool) -> None:
        try:
            widen_affinity()
            self._connect(wait_for_server)
            while self.has_connected and not self._closed:
                try:
                    with self._connection.socket:
                        self._serve_connection()
                except (OSError, TransportError) as error:
                    self._reconnect(error)
        except Exception as error:
            if not self.has_connected and self.down_since is None:
                self._first_error = error
            elif isinstance(error, LocalServerGone):
                log.warning("the local server has ended, so no further call is checked")
            else:
                log.exception("a fault in msprobe_lite has ended the connection; training goes on unchecked")
        finally:
            self._release_resources()
            self.has_ended = True

    def _release_resources(self) -> None:
        if self.has_connected:
            self._connection.socket.close()
        self._last_dequeued = self.last  # frees the frames that were never sent
        self._to_resend.clear()
        self._in_flight.clear()
        self._unwritten.clear()
        self._needs_wakeup = False
        self._wake_reader.close()
        self._wake_writer.close()

    def _open(self, resume_from: int) -> None:
        hello = self._make_hello(resume_from)
        self._connection: ClientSocket = open_connection(self._address, self._tls, hello, self._on_message)
        self.has_connected = True

    def _connect(self, wait_for_server: bool) -> None:
        try:
            self._open(resume_from=1)
        except ServerUnreachable as error:
            if not wait_for_server:
                raise
            log.warning("%s; training goes on while we retry", error)
            self._reconnect(error)

    def _reconnect(self, cause: Exception) -> None:
        """Queue the unacknowledged frames again, and retry with growing delays until connected or closed."""
        self.down_since, delay, has_warned = time.monotonic(), _FIRST_DELAY, not self.has_connected
        if isinstance(cause, StreamRefused):
            self._set_pause_reason(f"hung up: {cause}")
            delay = _DELAY_AFTER_REFUSAL
        self._to_resend = deque(sorted([*self._in_flight, *self._to_resend], key=lambda frame: frame.frame_id))
        self._in_flight.clear()
        self._unwritten.clear()
        next_unsent = self._last_dequeued.frame_id.sequence + 1
        resume_from = self._to_resend[0].frame_id.sequence if self._to_resend else next_unsent
        while self._sleep_unless_closed(delay):
            try:
                self._open(resume_from)
            except LocalServerGone:
                raise
            except TransportError:
                if not has_warned:
                    log.warning("lost the server at %s (%s); training goes on while we retry", self._address, cause)
                delay, has_warned = min(delay * 2, _MAX_DELAY), True
            else:
                if has_warned:
                    log.warning("the server at %s is back", self._address)
                self.down_since = None
                return

    def _sleep_unless_closed(self, seconds: float) -> bool:
        """Sleep, and return whether the client is still open."""
        self._needs_wakeup = False
        self._wake_reader.settimeout(seconds)
        with contextlib.suppress(TimeoutError):
            if not self._closed:
                self._wake_reader.recv(1 << 16)
        return not self._closed

    def _set_pause_reason(self, reason: str) -> None:
        previous, self._pause_reason, self._paused_at = self._pause_reason, reason, time.monotonic()
        if reason != previous:
            log.warning("the server at %s %s", self._address, reason)

    def _serve_connection(self) -> None:
        """Write frames and heartbeats and read replies, until the client is closed or the connection fails."""
        stream = self._connection.socket
        stream.setblocking(self._address.is_local)
        if self._address.is_local:
            stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _UNIX_SEND_TIMEOUT)
        with selectors.DefaultSelector() as selector:
            selector.register(self._wake_reader, selectors.EVENT_READ)
            selector.register(stream, selectors.EVENT_READ)
            active_at = written_at = time.monotonic()
            awaits_heartbeat = False
            while not self._closed:
                if not (self._in_flight or awaits_heartbeat):
                    active_at = time.monotonic()
                has_read, has_written = self._read(), self._write()
                if has_read or has_written:
                    active_at, awaits_heartbeat = time.monotonic(), awaits_heartbeat and not has_read
                    written_at = active_at if has_written else written_at
                    continue
                if time.monotonic() - active_at > SILENCE_SECONDS:
                    raise TimeoutError("no answer")
                period = min(HEARTBEAT_SECONDS, _CLOSING_HEARTBEAT_SECONDS if self._is_closing else math.inf)
                selector.modify(stream, selectors.EVENT_READ | (selectors.EVENT_WRITE if self._unwritten else 0))
                self._wait_for_activity(selector, min(SILENCE_SECONDS, period) / 4)
                is_idle = not (self._in_flight or self._unwritten or awaits_heartbeat)
                if is_idle and time.monotonic() - written_at > period:
                    self._unwritten.extend(_join_small(Frame(FrameId(0), [self._make_hello(1)]).buffers()))
                    awaits_heartbeat = True

    def _wait_for_activity(self, selector: selectors.BaseSelector, seconds: float) -> None:
        # The flag is set before the last look at the outbox, so that no frame is added unnoticed in between.
        self._needs_wakeup = not self._unwritten and len(self._in_flight) < WINDOW_FRAMES
        if not (self._needs_wakeup and self._last_dequeued.next):
            for key, _ in selector.select(seconds):
                if key.fileobj is self._wake_reader:
                    self._wake_reader.recv(1 << 16)
        self._needs_wakeup = False

    def _write(self) -> bool:
        """Write as much of one batch as the socket takes, and return whether it took anything."""
        if not self._unwritten:
            self._unwritten.extend(_join_small(buffer for frame in self._next_batch() for buffer in frame.buffers()))
        has_written, send = False, self._connection.socket.send
        with contextlib.suppress(*_WOULD_BLOCK):
            while self._unwritten and not self._closed:
                count, has_written = send(self._unwritten[0]), True  # over TLS, one record
                if rest := self._unwritten.popleft()[count:]:
                    self._unwritten.appendleft(rest)
        # A huge frame may take longer than `has_room` waits for an acknowledgement, so writing it counts as progress.
        if has_written and self._in_flight and self._in_flight[0].size > BUFFER_BYTES // 8:
            self._progress_at = time.monotonic()
        return has_written

    def _next_batch(self) -> list[Frame]:
        """Return the next frames to write, those to resend first, and count them as in flight."""
        frames, nbytes = [], 0
        while nbytes < _BATCH_BYTES and len(self._in_flight) < WINDOW_FRAMES:
            if self._to_resend:
                frame = self._to_resend.popleft()
            elif following := self._last_dequeued.next:
                frame = self._last_dequeued = following
            else:
                break
            frames.append(frame)
            self._in_flight.append(frame)
            nbytes += frame.size + _FRAME_OVERHEAD
        return frames

    def _read(self) -> bool:
        """Handle everything that has arrived, and return whether there was anything."""
        has_read, flags = False, socket.MSG_DONTWAIT if self._address.is_local else 0
        while True:
            try:
                data = self._connection.socket.recv(1 << 16, flags)
            except _WOULD_BLOCK:
                return has_read
            if not data:
                raise ConnectionResetError("it closed the connection")
            has_read, replies = True, []
            try:
                for event in self._connection.replies.feed(data):
                    if isinstance(event, Reply):
                        replies.append(event)
                    else:
                        self._handle_message(event)
            finally:
                self._handle_replies(replies)

    def _handle_message(self, message: ServerMessage) -> None:
        if message.code is ReplyCode.MESSAGE:
            self._on_message(message.payload)
        elif message.code is ReplyCode.DENY:
            raise StreamRefused(message.payload.decode(errors="replace"))
        elif message.payload:
            self._set_pause_reason(f"has paused: {message.payload.decode(errors='replace')}")

    def _handle_replies(self, replies: list[Reply]) -> None:
        for code, frame_id in replies:
            # Replies come in the order of the frames. Any other is a duplicate, or shows that an id was corrupted.
            if not self._in_flight or self._in_flight[0].frame_id != frame_id:
                is_duplicate = code is ReplyCode.OK and frame_id.sequence <= self._last_dequeued.frame_id.sequence
                if not is_duplicate or any(frame.frame_id == frame_id for frame in self._in_flight):
                    raise StreamCorrupted("a frame was not acknowledged")
            elif code is ReplyCode.ERROR:
                self._to_resend.appendleft(self._in_flight.popleft())
            else:
                frame = self._in_flight.popleft()
                frame.body, self._progress_at = None, time.monotonic()
                self._acked_bytes += frame.size + _FRAME_OVERHEAD


def _join_small(buffers: Iterable[Bytes]) -> Iterator[memoryview]:
    """Yield the same bytes, with neighbouring small buffers joined into one to save system calls."""
    for are_small, group in itertools.groupby(filter(len, buffers), lambda buffer: len(buffer) < _JOIN_BYTES):
        neighbours = list(group)
        for buffer in [b"".join(neighbours)] if are_small else neighbours:
            yield memoryview(buffer)
