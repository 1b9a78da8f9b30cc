"""One client's connection, on the reactor's thread."""

from typing import TYPE_CHECKING, Any

from OpenSSL import SSL
from twisted.internet.interfaces import IHandshakeListener, IUNIXTransport
from twisted.internet.protocol import Protocol
from zope.interface import implementer  # type: ignore[import-untyped]

from msprobe_lite.transport.frames import Word, encode_note
from msprobe_lite.transport.inbound import Inbound, Peer
from msprobe_lite.transport.nudging import Nudger
from msprobe_lite.transport.revocation import Identity
from msprobe_lite.transport.server_tls import chain_of, failure_of, is_anonymous

if TYPE_CHECKING:
    from msprobe_lite.transport.server import FrameServer

# What has been read and not yet stored. The connections share it, but each may always have one read.
BACKLOG_BYTES = 8 << 20
# A busy connection takes a few times its read in memory.
_LEAST_READ_BYTES, _CROWDED_READ_BYTES, _MOST_READ_BYTES = 16 << 10, 128 << 10, 512 << 10
# What may pile up for a client that does not read.
MAX_UNREAD_BYTES = 32 << 20
# For the handshake, and for a hello that has begun; for silence inside a frame; for silence between frames.
HELLO_SECONDS, STALL_SECONDS, IDLE_SECONDS = 15, 120, 600
_FAREWELL_SECONDS = 4


@implementer(IHandshakeListener)
class Connection(Protocol):
    transport: Any

    def __init__(self, server: "FrameServer", peer: str) -> None:
        self._server, self._peer = server, peer
        self._backlog = self._missing = self._damaged_frames = 0
        self._pieces: list[bytes] = []
        self._paused = self._closing = self._has_spoken = self._is_anonymous = False
        # Both are set at the desk: the stream's first bytes, until they have shown who is to read it.
        self._opening = b""
        self._inbound: Inbound | None = None
        # The receiver's, from its hello on.
        self.group: object = None
        self._chain: set[Identity] = set()
        # For how long we have waited for the peer, and how much we have written since its socket filled up.
        self._waited = 0.0
        self._unread: int | None = None
        self._nudger: Nudger | None = None

    @property
    def is_held(self) -> bool:
        """Never before its first bytes, which show whether it can be told to wait."""
        server = self._server
        return self._has_spoken and (server.held or server.stopped or self.group in server.held_groups)

    def connectionMade(self) -> None:
        self._tcp = getattr(self.transport, "transport", self.transport)  # beneath TLS, if there is any
        if not IUNIXTransport.providedBy(self._tcp):
            self._tcp.setTcpNoDelay(True)
            self._tcp.setTcpKeepAlive(True)
        self._tcp.bufferSize = _LEAST_READ_BYTES
        self._tcp.registerProducer(self, True)
        self._is_ready = self._tcp is self.transport
        self._server.admit(self)

    def handshakeCompleted(self) -> None:
        handle = self.transport.getHandle()
        self._is_ready, self._is_anonymous, self._chain = True, is_anonymous(handle), chain_of(handle)
        # It is all that tells mindstudio-probe from us before its first frame, which may itself need a nudge.
        if handle.get_protocol_version_name() == "TLSv1.2":
            self._nudger = Nudger(self._server.reactor.callLater, self._write)
        self.check_certificate(self._server.revoked())

    def dataReceived(self, data: bytes) -> None:
        # TLS gives 16 KiB at a time, and a change of threads for each would cost more than its MD5.
        if not self._pieces:
            self._server.reactor.callLater(0, self._hand_over)
        self._pieces.append(data)
        if not self._has_spoken:
            self._has_spoken, self._waited = True, 0.0

    def connectionLost(self, reason: Any = None) -> None:
        self._hand_over()
        if isinstance(reason.value, SSL.Error) and not self._closing:
            self._server.note_refusal(f"TLS with {self._peer} failed: {failure_of(reason.value)}")
        self._closing = True
        self._stop_nudging()
        self._server.forget(self)
        self._server.submit(lambda: self._inbound.close() if self._inbound else None)

    # As the producer of its own socket, it is told when that is full and when it has room again.
    def pauseProducing(self) -> None:
        self._unread = self._unread or 0

    def resumeProducing(self) -> None:
        self._unread = None

    def stopProducing(self) -> None:
        pass

    def write(self, data: bytes) -> None:
        if not (self._inbound and self._inbound.needs_nudges) or self._closing:
            self._stop_nudging()
        elif self._nudger and data:
            self._nudger.start_over()
        self._write(data)

    def _stop_nudging(self) -> None:
        if nudger := self._nudger:
            self._nudger = None
            nudger.stop()

    def _write(self, data: bytes) -> None:
        if self._unread is not None:
            self._unread += len(data)
            if self._unread > MAX_UNREAD_BYTES:
                self.drop("it does not read its answers")
        if not self._closing:
            self.transport.write(data)

    def regulate(self) -> None:
        share = BACKLOG_BYTES // max(len(self._server.connections), 1)
        # Large reads are cheaper, but one of small frames from each of a thousand clients would overrun the spool.
        of_this_frame = min(self._missing - self._backlog, _CROWDED_READ_BYTES)
        self._tcp.bufferSize = min(max(share // 2, of_this_frame, _LEAST_READ_BYTES), _MOST_READ_BYTES)
        pause = self.is_held or self._backlog > share
        if pause != self._paused and not self._closing:
            self._paused = pause
            (self.transport.pauseProducing if pause else self.transport.resumeProducing)()

    def pass_time(self, seconds: float) -> None:
        """Time in which it is we who keep the peer waiting does not count."""
        self._waited += seconds if self._closing or not (self._paused or self._backlog) else 0
        if self._closing:
            if self._waited > _FAREWELL_SECONDS:
                self._tcp.abortConnection()
        elif self.group is None:
            # mindstudio-probe connects long before it has a call to send, and never reconnects.
            if self._waited > (limit := IDLE_SECONDS if self._is_ready and not self._has_spoken else HELLO_SECONDS):
                self.drop(f"no hello in {limit} s")
        elif self._waited > (limit := STALL_SECONDS if self._missing else IDLE_SECONDS):
            self.drop(f"silent for {limit} s")  # without a word, so that a client which is alive just reconnects

    def check_certificate(self, revoked: set[Identity]) -> None:
        if not revoked.isdisjoint(self._chain):
            self.deny("this client's certificate is revoked; ask for a new one")

    def say_wait(self, trouble: str) -> None:
        if (inbound := self._inbound) is None:
            return

        def refuse() -> None:
            inbound.interrupt("there is no room")
            self._report(inbound, 0)

        self.write(inbound.notice(trouble))
        if trouble:  # half a frame holds disk space that nothing but hanging up can free
            self._server.submit(refuse)

    def deny(self, reason: str) -> None:
        """With no reason, it is only that the server stops."""
        if self._inbound:
            self.write(self._inbound.farewell(reason))
        elif reason:
            self.write(encode_note(Word.DENY, reason.encode(errors="backslashreplace")))
        self._note(reason)
        self.hang_up()

    def drop(self, reason: str) -> None:
        self._note(reason)
        self._closing = True
        self._tcp.abortConnection()

    def hang_up(self) -> None:
        if not self._closing:
            self._closing, self._waited = True, 0.0
            self._tcp.unregisterProducer()
            self.transport.resumeProducing()  # TLS has to read the peer's farewell
            self.transport.loseConnection()

    def _note(self, refusal: str) -> None:
        if refusal and not self._closing:
            self._server.note_refusal(f"hung up on {self._peer}: {refusal}")

    def _hand_over(self) -> None:
        data, self._pieces = b"".join(self._pieces), []
        if data and not self._closing and not self._server.stopped:
            self._backlog += len(data)
            self._server.received_bytes += len(data)
            self._server.submit(lambda: self._digest(data))
            if self.group is not None:
                self._waited = 0.0
        self.regulate()

    def _digest(self, data: bytes) -> None:
        call_from_thread, size = self._server.reactor.callFromThread, len(data)
        if self._inbound is None:
            data, peer = self._opening + data, Peer(self._peer, self._is_anonymous)
            self._inbound = self._server.new_inbound(data, peer, lambda reply: call_from_thread(self.write, reply))
            self._opening = b"" if self._inbound else data
        if (inbound := self._inbound) is None:
            call_from_thread(self._digested, size, None, 0, 0, "", False)
            return
        try:
            inbound.feed(data)
        except Exception as error:
            inbound.refusal = f"cannot take a frame: {error}"
        self._report(inbound, size)

    def _report(self, inbound: Inbound, size: int) -> None:
        state = inbound.receiver.group, inbound.missing, inbound.damaged_frames, inbound.refusal, inbound.is_over
        self._server.reactor.callFromThread(self._digested, size, *state)

    def _digested(self, size: int, group: object, missing: int, damaged: int, refusal: str, is_over: bool) -> None:
        self._backlog -= size
        self._server.damaged_frames += damaged - self._damaged_frames
        self.group, self._missing, self._damaged_frames = group, missing, damaged
        if group is not None:
            self._server.strangers.pop(self, None)
        if refusal or is_over:
            self._note(refusal)
            self.hang_up()
        self.regulate()
