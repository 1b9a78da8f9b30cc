"""Handles one client's connection for Twisted: flow control, timeouts and closing.

The reactor's thread does the network I/O only. The bytes are split into frames and hashed on a hasher's thread, and
stored on the stream thread, which is the thread behind `ConnectionManager.submit`.
"""

import typing
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, NamedTuple

from OpenSSL import SSL
from twisted.internet.interfaces import IHandshakeListener, IUNIXTransport
from twisted.internet.protocol import Protocol
from zope.interface import implementer  # type: ignore[import-untyped]

from msprobe_lite.transport.frames import ReplyCode, encode_server_message
from msprobe_lite.transport.server.stream import FrameStream, RemoteHost, SplitBytes, StreamFactory
from msprobe_lite.transport.server.upstream_keepalive import UpstreamKeepalive
from msprobe_lite.transport.tls.crl import CertificateId
from msprobe_lite.transport.tls.server import certificate_chain, explain_handshake_error, is_anonymous

# The limit on bytes that are read and not yet stored. The connections share it, but each may always make one read.
BACKLOG_BYTES = 8 << 20
# A busy connection needs a few times its read size in memory.
_MIN_READ_BYTES, _MID_FRAME_READ_BYTES, _MAX_READ_BYTES = 16 << 10, 128 << 10, 512 << 10
# The limit on replies that are buffered for a client that does not read them.
MAX_UNREAD_BYTES = 32 << 20
# The time for the TLS handshake, and for a hello after its first byte.
HELLO_SECONDS = 15
# The longest silence inside a frame, and between frames.
STALL_SECONDS, IDLE_SECONDS = 120, 600
# The time for an orderly close, after which the connection is aborted.
_CLOSE_SECONDS = 4

Submit = Callable[[Callable[[], None]], None]


class ConnectionManager(typing.Protocol):
    """What a connection needs from the server that accepted it."""

    reactor: Any
    # Runs tasks in order, on the stream thread.
    submit: Submit
    # Gives each connection an executor that runs tasks in order. Several connections share one.
    hashers: Iterator[Executor]
    new_stream: StreamFactory
    # Whether the server has stopped reading for good.
    is_stopped: bool
    connections: set["FrameProtocol"]
    received_bytes: int
    corrupt_frames: int

    def add_connection(self, connection: "FrameProtocol") -> None:
        """Register a new connection, and close it or another one if there are too many."""

    def mark_identified(self, connection: "FrameProtocol") -> None:
        """Note that a connection's hello has been accepted."""

    def remove_connection(self, connection: "FrameProtocol") -> None:
        """Unregister a connection that has ended."""

    def is_group_paused(self, group: object) -> bool:
        """Return whether the connections of that `BodyReceiver.group` must not be read now."""

    def revoked_certificates(self) -> set[CertificateId]:
        """Return the certificates that are revoked at this moment."""

    def log_refusal(self, line: str) -> None:
        """Count and log a connection that was refused or dropped."""


class _StreamState(NamedTuple):
    """A copy of a `FrameStream`'s state, which the stream thread passes to the reactor's thread."""

    group: object = None
    missing_bytes: int = 0
    corrupt_frames: int = 0
    refusal: str = ""
    is_finished: bool = False


@implementer(IHandshakeListener)
class FrameProtocol(Protocol):
    """Reads one connection and hands its bytes to a `FrameStream`. The camel-case methods are Twisted's callbacks."""

    transport: Any

    def __init__(self, server: ConnectionManager, host: str) -> None:
        self._server, self._host = server, host
        # What has been read since the reactor's last turn, and the bytes that the stream thread has yet to store.
        self._chunks: list[bytes] = []
        self._backlog_bytes = 0
        self._is_reading_paused = self._is_closing = self._has_received = self._is_anonymous = False
        self._certificates: set[CertificateId] = set()
        # How long we have been waiting for the client.
        self._waited_seconds = 0.0
        # The bytes written since the socket's buffer became full. None while it has room.
        self._unread_bytes: int | None = None
        self._keepalive: UpstreamKeepalive | None = None
        self._state = _StreamState()
        self._hasher, self._uses_hasher = next(server.hashers), False
        # Only the stream thread sets these two. The first bytes are kept until they show which stream to use.
        self._first_bytes = b""
        self._stream: FrameStream | None = None

    @property
    def must_wait(self) -> bool:
        """Whether the server has paused this client. Its first bytes are always read, to learn how to tell it so."""
        return self._has_received and self._server.is_group_paused(self._state.group)

    def connectionMade(self) -> None:
        """Set the socket up, and register with the server."""
        self._tcp = getattr(self.transport, "transport", self.transport)  # beneath TLS, if there is any
        if not IUNIXTransport.providedBy(self._tcp):
            self._tcp.setTcpNoDelay(True)
            self._tcp.setTcpKeepAlive(True)
        self._tcp.bufferSize = _MIN_READ_BYTES
        # A producer is told when its socket's buffer is full, and when it has room again.
        self._tcp.registerProducer(self, True)
        self._awaits_handshake = self._tcp is not self.transport
        self._server.add_connection(self)

    def handshakeCompleted(self) -> None:
        """Note the client's certificates, and refuse it if one is revoked."""
        session = self.transport.getHandle()
        self._awaits_handshake = False
        self._is_anonymous, self._certificates = is_anonymous(session), certificate_chain(session)
        # Only the TLS version tells mindstudio-probe from our client before the first frame, which may need this too.
        if session.get_protocol_version_name() == "TLSv1.2":
            self._keepalive = UpstreamKeepalive(self._server.reactor.callLater, self._write_raw)
        self.check_revocation(self._server.revoked_certificates())

    def dataReceived(self, data: bytes) -> None:
        """Collect the bytes of this turn of the reactor.

        TLS delivers 16 KiB at a time, and a change of threads for each such chunk would cost more than its MD5.
        """
        if not self._chunks:
            self._server.reactor.callLater(0, self._submit_chunks)
        self._chunks.append(data)
        if not self._has_received:
            self._has_received, self._waited_seconds = True, 0.0

    def connectionLost(self, reason: Any = None) -> None:
        """Pass on the last bytes, and close the stream."""
        self._submit_chunks()
        if isinstance(reason.value, SSL.Error) and not self._is_closing:
            self._server.log_refusal(f"TLS with {self._host} failed: {explain_handshake_error(reason.value)}")
        self._is_closing = True
        self._stop_keepalive()
        self._server.remove_connection(self)
        self._server.submit(self._close_stream)

    def pauseProducing(self) -> None:
        """Start to count the bytes that the client does not read."""
        self._unread_bytes = self._unread_bytes or 0

    def resumeProducing(self) -> None:
        """Stop counting, because the client reads again."""
        self._unread_bytes = None

    def stopProducing(self) -> None:
        """Do nothing, since `connectionLost` follows."""

    def write(self, data: bytes) -> None:
        """Send replies or messages to the client."""
        if not (self._stream and self._stream.needs_keepalive) or self._is_closing:
            self._stop_keepalive()
        elif self._keepalive and data:
            self._keepalive.restart()
        self._write_raw(data)

    def update_flow_control(self) -> None:
        """Choose the size of the next read, and pause or resume reading."""
        share = BACKLOG_BYTES // max(len(self._server.connections), 1)
        # Large reads are cheaper, but one full of small frames from each of a thousand clients would overrun the spool.
        rest_of_frame = min(self._state.missing_bytes - self._backlog_bytes, _MID_FRAME_READ_BYTES)
        self._tcp.bufferSize = min(max(share // 2, rest_of_frame, _MIN_READ_BYTES), _MAX_READ_BYTES)
        should_pause = self.must_wait or self._backlog_bytes > share
        if should_pause != self._is_reading_paused and not self._is_closing:
            self._is_reading_paused = should_pause
            (self.transport.pauseProducing if should_pause else self.transport.resumeProducing)()

    def check_timeouts(self, elapsed_seconds: float) -> None:
        """Drop a client that has been silent for too long. Time in which it waits for the server does not count."""
        if self._is_closing or not (self._is_reading_paused or self._backlog_bytes):
            self._waited_seconds += elapsed_seconds
        if self._is_closing:
            if self._waited_seconds > _CLOSE_SECONDS:
                self._tcp.abortConnection()
        elif self._state.group is None:
            # mindstudio-probe connects long before it has a call to send, and never reconnects.
            limit = HELLO_SECONDS if self._awaits_handshake or self._has_received else IDLE_SECONDS
            if self._waited_seconds > limit:
                self.drop(f"no hello in {limit} s")
        elif self._waited_seconds > (limit := STALL_SECONDS if self._state.missing_bytes else IDLE_SECONDS):
            self.drop(f"silent for {limit} s")

    def check_revocation(self, revoked: set[CertificateId]) -> None:
        """Refuse the client if any certificate in its chain is revoked."""
        if not revoked.isdisjoint(self._certificates):
            self.deny("this client's certificate is revoked; ask for a new one")

    def send_wait(self, disk_problem: str) -> None:
        """Tell a paused client that the server is alive, and about the problem with the disk if there is one."""
        if (stream := self._stream) is None:
            return

        def refuse_partial_frame() -> None:
            stream.refuse_partial_frame("there is no room")
            self._publish_state(stream, 0)

        self.write(stream.wait_message(disk_problem))
        if disk_problem:  # half a frame uses disk space that only closing the connection can free
            self._server.submit(refuse_partial_frame)

    def deny(self, reason: str) -> None:
        """Tell the client the reason, and close the connection. An empty reason means that the server stops."""
        if self._stream:
            self.write(self._stream.deny_message(reason))
        elif reason:
            self.write(encode_server_message(ReplyCode.DENY, reason.encode(errors="backslashreplace")))
        self._close(reason)

    def drop(self, reason: str) -> None:
        """Abort the connection without a message, so that a client that is still alive simply reconnects."""
        self._log_refusal(reason)
        self._is_closing = True
        self._tcp.abortConnection()

    def _close(self, refusal: str) -> None:
        """Close the connection once everything that was written has left."""
        self._log_refusal(refusal)
        if not self._is_closing:
            self._is_closing, self._waited_seconds = True, 0.0
            self._tcp.unregisterProducer()
            self.transport.resumeProducing()  # TLS has to read the client's closing alert
            self.transport.loseConnection()

    def _log_refusal(self, refusal: str) -> None:
        if refusal and not self._is_closing:
            self._server.log_refusal(f"hung up on {self._host}: {refusal}")

    def _stop_keepalive(self) -> None:
        if keepalive := self._keepalive:
            self._keepalive = None
            keepalive.stop()

    def _write_raw(self, data: bytes) -> None:
        if self._unread_bytes is not None:
            self._unread_bytes += len(data)
            if self._unread_bytes > MAX_UNREAD_BYTES:
                self.drop("it does not read its replies")
        if not self._is_closing:
            self.transport.write(data)

    def _submit_chunks(self) -> None:
        data, self._chunks = b"".join(self._chunks), []
        if data and not self._is_closing and not self._server.is_stopped:
            self._server.submit(self._task_for(data))
            if self._state.group is not None:
                self._waited_seconds = 0.0
        self.update_flow_control()

    def _task_for(self, data: bytes) -> Callable[[], None]:
        """Count the bytes, and return the task that stores them."""
        stream = self._stream
        # The stream thread reads the first bytes by itself. The hasher takes over when none of those is left.
        self._uses_hasher |= stream is not None and stream.can_split and not self._backlog_bytes
        self._backlog_bytes += len(data)
        self._server.received_bytes += len(data)
        if stream is None or not self._uses_hasher:
            return partial(self._feed_stream, data)
        return partial(self._feed_split, stream, self._hasher.submit(stream.split, data), len(data))

    def _apply_state(self, state: _StreamState, stored_bytes: int) -> None:
        """Act on what the stream thread has made of some bytes."""
        self._backlog_bytes -= stored_bytes
        self._server.corrupt_frames += state.corrupt_frames - self._state.corrupt_frames
        self._state = state
        if state.group is not None:
            self._server.mark_identified(self)
        if state.refusal or state.is_finished:
            self._close(state.refusal)
        self.update_flow_control()

    # Everything below runs on the stream thread.

    def _feed_stream(self, data: bytes) -> None:
        call_in_reactor, nbytes = self._server.reactor.callFromThread, len(data)
        if self._stream is None:
            data, remote = self._first_bytes + data, RemoteHost(self._host, self._is_anonymous)
            self._stream = self._server.new_stream(data, remote, lambda reply: call_in_reactor(self.write, reply))
            self._first_bytes = b"" if self._stream else data
        if (stream := self._stream) is None:
            call_in_reactor(self._apply_state, _StreamState(), nbytes)
            return
        self._feed(stream, partial(stream.feed, data), nbytes)

    def _feed_split(self, stream: FrameStream, split: Future[SplitBytes], nbytes: int) -> None:
        self._feed(stream, lambda: stream.feed_split(split.result()), nbytes)

    def _feed(self, stream: FrameStream, feed: Callable[[], None], nbytes: int) -> None:
        try:
            feed()
        except Exception as error:
            stream.refusal = f"cannot process a frame: {error}"
        self._publish_state(stream, nbytes)

    def _publish_state(self, stream: FrameStream, stored_bytes: int) -> None:
        state = _StreamState(
            stream.receiver.group, stream.missing_bytes, stream.corrupt_frames, stream.refusal, stream.is_finished
        )
        self._server.reactor.callFromThread(self._apply_state, state, stored_bytes)

    def _close_stream(self) -> None:
        if self._stream:
            self._stream.close()
