"""Accepts connections, limits their number, and pauses or closes them together."""

import itertools
import logging
import socket
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

from twisted.internet.protocol import Factory, Protocol
from twisted.internet.task import LoopingCall
from twisted.protocols.tls import TLSMemoryBIOFactory

from msprobe_lite.transport.server.protocol import FrameProtocol, Submit
from msprobe_lite.transport.server.stream import StreamFactory
from msprobe_lite.transport.tls.crl import CertificateId
from msprobe_lite.transport.tls.server import MutualTLS

log = logging.getLogger(__name__)

# How often timeouts and revocations are checked and paused clients are told to wait.
POLL_SECONDS = 2.0
# At most this many different refusals are logged in this time.
_MAX_LOGGED_REFUSALS, _LOG_SECONDS = 100, 60.0
# One thread computes the MD5 of 400 to 700 MB a second, which a few dozen ranks can send.
_HASHERS = 3


class FrameServer(Factory):
    """Manages all the connections of one listening socket. Call its methods on the reactor's thread.

    Args:
        reactor: Twisted's reactor, or a fake clock.
        submit: Runs tasks in order on one other thread. Streams and their receivers are used only there.
        new_stream: Chooses the stream for each connection.
        max_clients: The limit on connections that have sent a hello. Half as many more may be waiting to send one.
    """

    noisy = False

    def __init__(self, reactor: Any, submit: Submit, new_stream: StreamFactory, max_clients: int) -> None:
        self.reactor, self.submit, self.new_stream, self._max_clients = reactor, submit, new_stream, max_clients
        self.hashers: Iterator[Executor] = itertools.cycle(
            [ThreadPoolExecutor(1, "msprobe-hasher") for _ in range(_HASHERS)]
        )
        self.connections: set[FrameProtocol] = set()
        # The connections that have sent no hello yet, the oldest first.
        self._unidentified: dict[FrameProtocol, None] = {}
        self.is_stopped = self._is_everyone_paused = False
        self._paused_groups: frozenset[object] = frozenset()
        self._disk_problem = ""
        self.received_bytes = self.corrupt_frames = self.refusals = 0
        self._logged_refusals: set[str] = set()
        self._tls: MutualTLS | None = None
        self._port: Any = None
        for task, seconds in ((self._poll_connections, POLL_SECONDS), (self._logged_refusals.clear, _LOG_SECONDS)):
            loop = LoopingCall(task)
            loop.clock = reactor
            loop.start(seconds)

    def listen(self, listener: socket.socket, tls: MutualTLS | None) -> None:
        """Take over a listening socket, and start to accept connections."""
        listener.setblocking(False)
        factory = self if tls is None else TLSMemoryBIOFactory(tls, False, self)  # type: ignore[arg-type]
        self._tls, self._port = tls, self.reactor.adoptStreamPort(listener.fileno(), listener.family, factory)
        listener.close()

    def set_paused(self, everyone: bool, groups: frozenset[object], disk_problem: str) -> None:
        """Stop reading from those clients, and resume all others. Paused clients are told the `disk_problem`."""
        self._is_everyone_paused, self._paused_groups, self._disk_problem = everyone, groups, disk_problem
        for connection in list(self.connections):
            connection.update_flow_control()
        if disk_problem:
            self._send_wait()

    def stop_reading(self) -> None:
        """Stop accepting and reading for good. After this, only the closing of streams is submitted."""
        self._port.stopListening()
        self.is_stopped = True
        self.set_paused(self._is_everyone_paused, self._paused_groups, self._disk_problem)

    def disconnect_all(self) -> None:
        """Start an orderly close of every connection."""
        for connection in list(self.connections):
            connection.deny("")

    def buildProtocol(self, addr: Any) -> Protocol:
        """Return Twisted's handler for a new connection."""
        return FrameProtocol(self, str(getattr(addr, "host", "this host")).removeprefix("::ffff:"))

    def add_connection(self, connection: FrameProtocol) -> None:
        """Register a new connection. Connections that never send a hello push each other out, but never a client."""
        if len(self._unidentified) >= max(self._max_clients // 2, 1):
            self.remove_connection(oldest := next(iter(self._unidentified)))
            oldest.drop("too many connections have not said hello")
        self.connections.add(connection)
        self._unidentified[connection] = None
        if len(self.connections) - len(self._unidentified) >= self._max_clients:
            connection.deny(f"the server has {self._max_clients} clients, which is its limit")

    def mark_identified(self, connection: FrameProtocol) -> None:
        """Count a connection as a client from now on."""
        self._unidentified.pop(connection, None)

    def remove_connection(self, connection: FrameProtocol) -> None:
        """Unregister a connection. A second call does nothing."""
        self.connections.discard(connection)
        self._unidentified.pop(connection, None)

    def is_group_paused(self, group: object) -> bool:
        """Return whether that group is paused, everyone is, or the server has stopped reading."""
        return self._is_everyone_paused or self.is_stopped or group in self._paused_groups

    def revoked_certificates(self) -> set[CertificateId]:
        """Return the revoked certificates, after reading `crl.pem` again if it has changed."""
        if self._tls is None:
            return set()
        self._tls.revocations.refresh()
        return self._tls.revocations.revoked

    def log_refusal(self, line: str) -> None:
        """Count a refusal. Log it unless it was logged recently, so that a client that retries cannot fill the log."""
        self.refusals += 1
        if line not in self._logged_refusals and len(self._logged_refusals) < _MAX_LOGGED_REFUSALS:
            self._logged_refusals.add(line)
            log.warning("%s", line)

    def _poll_connections(self) -> None:
        revoked = self.revoked_certificates()
        for connection in list(self.connections):
            connection.check_revocation(revoked)
            # Polls are counted, not seconds, so that the time for which the server was suspended causes no timeout.
            connection.check_timeouts(POLL_SECONDS)
        self._send_wait()

    def _send_wait(self) -> None:
        # A client that receives nothing for a minute assumes that its connection is broken.
        for connection in [connection for connection in self.connections if connection.must_wait]:
            connection.send_wait(self._disk_problem)
