"""The Twisted server. The reactor only does network I/O; hashing and storing happen on the thread behind `submit`."""

import errno
import logging
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

from OpenSSL import SSL
from twisted.internet.interfaces import IOpenSSLContextFactory
from twisted.internet.protocol import Factory, Protocol
from twisted.internet.task import LoopingCall
from twisted.protocols.tls import TLSMemoryBIOFactory
from zope.interface import implementer  # type: ignore[import-untyped]

from msprobe_lite.transport.errors import LinkError
from msprobe_lite.transport.frames import Word, encode_note
from msprobe_lite.transport.inbound import Inbound, ReceiverFactory
from msprobe_lite.transport.tls import SERVER_FILES, require_files

log = logging.getLogger(__name__)

# What has been read and not yet stored. The connections share it, but each may always have one read.
BACKLOG_BYTES = 32 << 20
# A client that hears nothing for a minute takes its connection for broken.
WAIT_SECONDS = 2.0
_READ_BYTES = 512 << 10

Submit = Callable[[Callable[[], None]], None]


def bind(host: str, port: int) -> socket.socket:
    """A listening socket. An empty host means every interface."""
    try:
        if not host and socket.has_dualstack_ipv6():
            return socket.create_server(("", port), family=socket.AF_INET6, backlog=1024, dualstack_ipv6=True)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        advice = {
            errno.EADDRINUSE: f"port {port} is already in use; stop the program that has it, or choose another --port",
            errno.EACCES: f"port {port} needs privileges; choose a --port above 1023",
        }
        fallback = f"cannot listen on {host!r}: {error.strerror}; give --host an address of this machine"
        raise LinkError(advice.get(error.errno or 0, fallback)) from None


@implementer(IOpenSSLContextFactory)
class MutualTLS:
    """Twisted's context factory: TLS 1.2 or later, and only clients that our CA signed."""

    def __init__(self, directory: Path) -> None:
        authority, certificate, key = map(str, require_files(directory, SERVER_FILES))
        self._context = context = SSL.Context(SSL.TLS_SERVER_METHOD)
        context.set_min_proto_version(SSL.TLS1_2_VERSION)
        context.set_verify(SSL.VERIFY_PEER | SSL.VERIFY_FAIL_IF_NO_PEER_CERT)
        context.set_session_id(b"msprobe_lite")
        try:
            context.load_verify_locations(authority)
            context.use_certificate_chain_file(certificate)
            context.use_privatekey_file(key)
            context.check_privatekey()
        except SSL.Error as error:
            raise LinkError(
                f"the certificates in {directory} cannot be used ({_reason(error)}); "
                "restore them, or give --tls an empty folder to make new ones"
            ) from None

    def getContext(self) -> SSL.Context:
        return self._context


def _reason(error: SSL.Error) -> str:
    details = error.args[0] if error.args else None
    return str(details[0][-1]) if isinstance(details, list) and details else str(error)


class FrameServer(Factory):
    """`submit` must run its tasks in order, on one thread. Receivers are only touched there."""

    noisy = False

    def __init__(self, reactor: Any, submit: Submit, new_receiver: ReceiverFactory) -> None:
        self.reactor, self.submit, self.new_receiver = reactor, submit, new_receiver
        self.connections: set[_Connection] = set()
        self.held = self.stopped = False
        self.trouble = ""
        self._reminder = LoopingCall(self._say_wait)
        self._port: Any = None

    def listen(self, listener: socket.socket, tls: MutualTLS | None) -> None:
        listener.setblocking(False)
        factory = self if tls is None else TLSMemoryBIOFactory(tls, False, self)  # type: ignore[arg-type]
        self._port = self.reactor.adoptStreamPort(listener.fileno(), listener.family, factory)
        listener.close()
        self._reminder.start(WAIT_SECONDS)

    def buildProtocol(self, addr: Any) -> Protocol:
        return _Connection(self, str(addr.host).removeprefix("::ffff:"))

    def hold(self, held: bool, trouble: str = "") -> None:
        """Stops reading from every client, or goes on. The clients are told of any trouble."""
        self.held, self.trouble = held, trouble
        for connection in list(self.connections):
            connection.regulate()
        if trouble:
            self._say_wait()

    def stop_reading(self) -> None:
        """For good: nothing is submitted after this, but for the closing of connections."""
        self._port.stopListening()
        self.stopped = True
        self.hold(self.held)

    def _say_wait(self) -> None:
        for connection in self.connections if self.held or self.stopped else ():
            connection.transport.write(encode_note(Word.WAIT, self.trouble.encode(errors="replace")))
            if self.trouble:
                connection.interrupt()

    def hang_up(self) -> None:
        for connection in list(self.connections):
            connection.hang_up()


class _Connection(Protocol):
    transport: Any

    def __init__(self, server: FrameServer, peer: str) -> None:
        self._server, self._peer = server, peer
        self._backlog = 0
        self._pieces: list[bytes] = []
        self._paused = self._closing = False

    def connectionMade(self) -> None:
        self.transport.setTcpNoDelay(True)
        self.transport.setTcpKeepAlive(True)
        tcp = getattr(self.transport, "transport", self.transport)  # beneath TLS, if there is any
        tcp.bufferSize = _READ_BYTES
        self._server.connections.add(self)
        self._server.submit(self._open)

    def dataReceived(self, data: bytes) -> None:
        # TLS gives 16 KiB at a time, and a change of threads for each would cost more than its MD5.
        if not self._pieces:
            self._server.reactor.callLater(0, self._hand_over)
        self._pieces.append(data)

    def connectionLost(self, reason: Any = None) -> None:
        self._hand_over()
        self._closing = True
        self._server.connections.discard(self)
        self._server.submit(lambda: self._inbound.close())
        if isinstance(reason.value, SSL.Error):
            log.warning("TLS with %s failed: %s", self._peer, _reason(reason.value))

    def regulate(self) -> None:
        server = self._server
        pause = server.held or server.stopped or self._backlog * len(server.connections) > BACKLOG_BYTES
        if pause != self._paused and not self._closing:
            self._paused = pause
            (self.transport.pauseProducing if pause else self.transport.resumeProducing)()

    def interrupt(self) -> None:
        """Half a frame holds disk space that nothing but hanging up can free."""

        def refuse() -> None:
            self._inbound.interrupt("there is no room")
            self._server.reactor.callFromThread(self._digested, 0, self._inbound.refusal)

        self._server.submit(refuse)

    def hang_up(self) -> None:
        if not self._closing:
            self._closing = True
            self.transport.resumeProducing()  # TLS has to read the peer's farewell
            self.transport.loseConnection()

    def _hand_over(self) -> None:
        data, self._pieces = b"".join(self._pieces), []
        if data and not self._closing and not self._server.stopped:
            self._backlog += len(data)
            self._server.submit(lambda: self._digest(data))
        self.regulate()

    def _open(self) -> None:
        call_from_thread = self._server.reactor.callFromThread
        self._inbound = Inbound(self._server.new_receiver, lambda data: call_from_thread(self.transport.write, data))

    def _digest(self, data: bytes) -> None:
        try:
            self._inbound.feed(data)
        except Exception as error:
            self._inbound.refusal = f"cannot take a frame: {error}"
        self._server.reactor.callFromThread(self._digested, len(data), self._inbound.refusal)

    def _digested(self, size: int, refusal: str) -> None:
        self._backlog -= size
        if refusal and not self._closing:
            log.warning("hung up on %s: %s", self._peer, refusal)
            self.hang_up()
        self.regulate()
