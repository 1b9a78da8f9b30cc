"""The server: sockets on the reactor's thread, everything else at the desk."""

import gc
import ipaddress
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from msprobe_lite.config.errors import MsprobeError
from msprobe_lite.config.options import ServerOptions
from msprobe_lite.dispatch.owners import Owner
from msprobe_lite.records.policy import DEFAULT_EVIDENCE_BYTES, Policy
from msprobe_lite.service.desk import Desk
from msprobe_lite.service.intake import Intake
from msprobe_lite.transport.server import FrameServer, bind, connection_limit
from msprobe_lite.transport.server_tls import MutualTLS
from msprobe_lite.upstream.nfs import Collector
from msprobe_lite.upstream.wire import Reception

log = logging.getLogger(__name__)

_HANG_UP_SECONDS = 2.0
# Waiting calls are many small objects without cycles; at Python's 700, collecting takes a tenth of the intake's time.
_OBJECTS_PER_COLLECTION = 50_000


def listener_for(options: ServerOptions) -> socket.socket:
    exposed = options.tls is not None or options.insecure
    listener = bind(options.host or ("" if exposed else "127.0.0.1"), options.port)
    if not exposed and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        listener.close()
        raise MsprobeError(
            f"without TLS, anyone who reaches {options.host} could send calls; add --tls DIR, or --insecure"
        )
    return listener


class Server:
    def __init__(
        self,
        listener: socket.socket,
        tls: MutualTLS | None,
        out: Path,
        devices: Sequence[str],
        policy: Policy,
        kind: str = "server",
        evidence_bytes: int = DEFAULT_EVIDENCE_BYTES,
    ) -> None:
        """It finishes the spools that dead servers of its `kind` left in `out`."""
        from twisted.internet import reactor  # importing it installs it

        self._reactor: Any = reactor
        self._stopping = threading.Event()
        self.port: int = 0 if listener.family == socket.AF_UNIX else listener.getsockname()[1]
        self.desk = Desk(out, devices, policy, owner=Owner(kind, self.port), evidence_bytes=evidence_bytes)
        reception = Reception(lambda send_note: Intake(self.desk, send_note))
        self._frames = FrameServer(reactor, self.desk.submit, reception, connection_limit())
        self._collector: Collector | None = None
        self.desk.on_pause = lambda pause: self._reactor.callFromThread(self._frames.hold, *pause)
        self.desk.on_failure = self.stop
        self._frames.listen(listener, tls)

    def serve_metrics(self, listener: socket.socket) -> None:
        from msprobe_lite.service.metrics import serve_metrics

        serve_metrics(self._reactor, listener, self.desk, self._frames)

    def collect_from(self, folder: Path) -> None:
        """Also takes the calls that mindstudio-probe leaves there in its NFS mode."""
        spool = self.desk.spool
        self._collector = Collector(
            folder, lambda note: Intake(self.desk, note), self.desk.ask, lambda: not (spool.full or self._frames.held)
        )
        self._reactor.callWhenRunning(self._collector.start)

    def serve(self, on_listening: Callable[[], None]) -> None:
        """Returns after `stop`, SIGTERM or Ctrl-C, when the queue is finished. Raises if it cannot be stored."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)
        self._reactor.callWhenRunning(on_listening)
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        self.desk.ask(self.desk.recover)
        try:
            self._reactor.run(installSignalHandlers=False)
        finally:
            self.desk.close()
        if self.desk.failure:
            raise MsprobeError(self.desk.failure)

    def stop(self) -> None:
        """From any thread."""
        if not self._stopping.is_set():
            self._stopping.set()
            self._reactor.callFromThread(self._stop_taking_calls)

    def _on_signal(self, number: int, _frame: object) -> None:
        if self._stopping.is_set() and number == signal.SIGINT:
            os._exit(2)  # the workers end with us, and the spool stays
        self.stop()

    def _stop_taking_calls(self) -> None:
        self._frames.stop_reading()
        threading.Thread(target=self._finish, daemon=True).start()

    def _finish(self) -> None:
        try:
            if self._collector:
                self._collector.stop()
            if not self.desk.failure and (queued := self.desk.ask(lambda: self.desk.queued)):
                log.warning("finishing %d queued calls; Ctrl-C now leaves them to the next start", queued)
            self.desk.finish("was still running when the server stopped")
        finally:
            self._reactor.callFromThread(self._hang_up, self._reactor.seconds() + _HANG_UP_SECONDS)

    def _hang_up(self, deadline: float) -> None:
        self._frames.hang_up()
        if self._frames.connections and self._reactor.seconds() < deadline:
            self._reactor.callLater(0.02, self._hang_up, deadline)
        else:
            self._reactor.stop()
