"""The Twisted server. The reactor only does network I/O; hashing and storing happen on the thread behind `submit`."""

import contextlib
import errno
import logging
import resource
import socket
from collections.abc import Callable
from typing import Any

from twisted.internet.protocol import Factory, Protocol
from twisted.internet.task import LoopingCall
from twisted.protocols.tls import TLSMemoryBIOFactory

from msprobe_lite.transport.connection import Connection
from msprobe_lite.transport.errors import LinkError
from msprobe_lite.transport.inbound import InboundFactory
from msprobe_lite.transport.revocation import Identity
from msprobe_lite.transport.server_tls import MutualTLS

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 4096
# A client that hears nothing for a minute takes its connection for broken.
WAIT_SECONDS = 2.0
# Its own, half of one for a peer that is yet to say hello, and two for its run's store.
_FILES_PER_CONNECTION = 4
_LOGGED_REFUSALS, _LOG_SECONDS = 100, 60.0

Submit = Callable[[Callable[[], None]], None]


def bind(host: str, port: int, host_flag: str = "--host", flag: str = "--port") -> socket.socket:
    """A listening socket. An empty host means every interface."""
    try:
        if not host and socket.has_dualstack_ipv6():
            return socket.create_server(("", port), family=socket.AF_INET6, backlog=1024, dualstack_ipv6=True)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        advice = {
            errno.EADDRINUSE: f"port {port} is already in use; stop the program that has it, or choose another {flag}",
            errno.EACCES: f"port {port} needs privileges; choose a {flag} above 1023",
        }
        fallback = f"cannot listen on {host!r}: {error.strerror}; give {host_flag} an address of this machine"
        raise LinkError(advice.get(error.errno or 0, fallback)) from None


def bind_locally(name: str) -> socket.socket:
    """A listening Unix socket in the working directory, which decides who can reach it."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(name)
    listener.listen(1024)
    return listener


def connection_limit() -> int:
    """Takes the open files that it needs, as far as this process may."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_CONNECTIONS * _FILES_PER_CONNECTION
    if 0 <= soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return MAX_CONNECTIONS if soft < 0 else min(MAX_CONNECTIONS, soft // _FILES_PER_CONNECTION)


class FrameServer(Factory):
    """`submit` must run its tasks in order, on one thread. Receivers are only touched there."""

    noisy = False

    def __init__(self, reactor: Any, submit: Submit, new_inbound: InboundFactory, most_clients: int) -> None:
        self.reactor, self.submit, self.new_inbound, self._most_clients = reactor, submit, new_inbound, most_clients
        self.connections: set[Connection] = set()
        # Those among them that have not said hello, the oldest first.
        self.strangers: dict[Connection, None] = {}
        self.held = self.stopped = False
        self.held_groups: frozenset[object] = frozenset()
        self.trouble = ""
        self.received_bytes = self.damaged_frames = self.refusals = 0
        self._logged: set[str] = set()
        self._tls: MutualTLS | None = None
        self._port: Any = None
        for task, seconds in ((self._make_round, WAIT_SECONDS), (self._logged.clear, _LOG_SECONDS)):
            loop = LoopingCall(task)
            loop.clock = reactor
            loop.start(seconds)

    def listen(self, listener: socket.socket, tls: MutualTLS | None) -> None:
        listener.setblocking(False)
        factory = self if tls is None else TLSMemoryBIOFactory(tls, False, self)  # type: ignore[arg-type]
        self._tls, self._port = tls, self.reactor.adoptStreamPort(listener.fileno(), listener.family, factory)
        listener.close()

    def buildProtocol(self, addr: Any) -> Protocol:
        return Connection(self, str(getattr(addr, "host", "this host")).removeprefix("::ffff:"))

    def admit(self, connection: Connection) -> None:
        """Peers that never say hello displace each other, and no client."""
        if len(self.strangers) >= max(self._most_clients // 2, 1):
            self.forget(oldest := next(iter(self.strangers)))
            oldest.drop("too many connections have not said hello")
        self.connections.add(connection)
        self.strangers[connection] = None
        if len(self.connections) - len(self.strangers) >= self._most_clients:
            connection.deny(f"the server has {self._most_clients} clients, which is its limit")

    def forget(self, connection: Connection) -> None:
        self.connections.discard(connection)
        self.strangers.pop(connection, None)

    def revoked(self) -> set[Identity]:
        if self._tls is None:
            return set()
        self._tls.revocations.refresh()
        return self._tls.revocations.revoked

    def note_refusal(self, line: str) -> None:
        """A peer that keeps trying must not fill the log."""
        self.refusals += 1
        if line not in self._logged and len(self._logged) < _LOGGED_REFUSALS:
            self._logged.add(line)
            log.warning("%s", line)

    def hold(self, everyone: bool, groups: frozenset[object], trouble: str) -> None:
        """Stops reading from those clients, and goes on with the others. The clients are told of any trouble."""
        self.held, self.held_groups, self.trouble = everyone, groups, trouble
        for connection in list(self.connections):
            connection.regulate()
        if trouble:
            self._say_wait()

    def stop_reading(self) -> None:
        """For good: nothing is submitted after this, but for the closing of connections."""
        self._port.stopListening()
        self.stopped = True
        self.hold(self.held, self.held_groups, self.trouble)

    def hang_up(self) -> None:
        for connection in list(self.connections):
            connection.deny("")

    def _make_round(self) -> None:
        # Rounds are counted, not seconds, so that no client is blamed for the time that the server was suspended.
        revoked = self.revoked()
        for connection in list(self.connections):
            connection.check_certificate(revoked)
            connection.pass_time(WAIT_SECONDS)
        self._say_wait()

    def _say_wait(self) -> None:
        for connection in [connection for connection in self.connections if connection.is_held]:
            connection.say_wait(self.trouble)
