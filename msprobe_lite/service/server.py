"""Puts a `ServerCore` on the network, and runs it until it is told to stop.

The main thread runs Twisted's reactor, which does the socket I/O. Everything else happens on the core's event loop.
"""

import gc
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msprobe_lite.errors import MsprobeError
from msprobe_lite.service.core import ServerCore
from msprobe_lite.service.events import Backpressure, ServerListener
from msprobe_lite.service.protocols import ProtocolDetector
from msprobe_lite.transport.server.factory import FrameServer
from msprobe_lite.transport.server.sockets import raise_connection_limit
from msprobe_lite.transport.tls.server import MutualTLS
from msprobe_lite.upstream.protocol.nfs import NfsPoller

log = logging.getLogger(__name__)

# The time that the connections get to close in an orderly way.
_DISCONNECT_SECONDS = 2.0
# Waiting calls are many small objects without cycles. At Python's 700, collecting takes a tenth of the server's time.
_GC_THRESHOLD = 50_000


class Server(ServerListener):
    """Feeds a core from a listening socket, and pauses clients when the core says so. A process can run only one.

    Args:
        core: Checks the calls. `serve` closes it.
        listener: A listening TCP or Unix socket, which the server takes over.
        tls: The TLS settings, or None.
    """

    def __init__(self, core: ServerCore, listener: socket.socket, tls: MutualTLS | None) -> None:
        from twisted.internet import reactor  # importing it installs it

        self._core = core
        self._reactor: Any = reactor
        self._stopping = threading.Event()
        self._is_everyone_paused = False
        self._nfs_poller: NfsPoller | None = None
        open_stream = ProtocolDetector(core.new_receiver).open_stream
        self._frames = FrameServer(reactor, core.loop.submit, open_stream, raise_connection_limit())
        self._frames.listen(listener, tls)
        core.events.subscribe(self)

    def serve_metrics(self, listener: socket.socket) -> None:
        """Also answer `/metrics` and `/health`, on another listening socket."""
        from msprobe_lite.service.http.metrics import ServerMetrics  # most servers need not load these libraries
        from msprobe_lite.service.http.site import serve_http

        metrics = ServerMetrics(self._core, self._frames)
        self._core.events.subscribe(metrics)
        serve_http(self._reactor, listener, self._core.loop, metrics)

    def poll_nfs(self, folder: Path) -> None:
        """Also check the calls that mindstudio-probe writes into a folder in its NFS mode."""

        def has_room() -> bool:
            return not (self._core.spool.is_full or self._is_everyone_paused)

        self._nfs_poller = NfsPoller(folder, self._core.new_receiver, self._core.loop.call, has_room)
        self._reactor.callWhenRunning(self._nfs_poller.start)

    def serve(self, on_listening: Callable[[], None]) -> None:
        """Recover what a killed server left, then serve until `stop`, SIGTERM or Ctrl-C, and finish the queue.

        Raises:
            MsprobeError: Some verdicts could not be stored. Their calls stay in the spool for the next start.
        """
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)
        self._reactor.callWhenRunning(on_listening)
        gc.set_threshold(_GC_THRESHOLD)
        self._core.recover()
        try:
            self._reactor.run(installSignalHandlers=False)
        finally:
            self._core.close()
        if self._core.failure:
            raise MsprobeError(self._core.failure)
        if self._core.has_unstored_verdicts:
            out = self._core.spool.folder.parent
            raise MsprobeError(f"some verdicts are not stored; make room in {out}, and start the server again")

    def stop(self) -> None:
        """Begin to shut down, without waiting. Any thread may call it, more than once."""
        if not self._stopping.is_set():
            self._stopping.set()
            self._reactor.callFromThread(self._stop_reading)

    def on_pause(self, backpressure: Backpressure) -> None:
        """Stop or resume reading from the clients."""
        self._is_everyone_paused = backpressure.everyone
        self._reactor.callFromThread(self._frames.set_paused, *backpressure)

    def on_failure(self, reason: str) -> None:
        """Shut down. `serve` raises the reason."""
        self.stop()

    def _on_signal(self, number: int, _frame: object) -> None:
        if self._stopping.is_set() and number == signal.SIGINT:
            os._exit(2)  # the workers end with us, and the spool stays
        self.stop()

    def _stop_reading(self) -> None:
        self._frames.stop_reading()
        # The reactor must keep running, to send the clients their last verdicts.
        threading.Thread(target=self._finish_queue, daemon=True).start()

    def _finish_queue(self) -> None:
        try:
            if self._nfs_poller:
                self._nfs_poller.stop()
            if not self._core.failure and (queued := self._core.loop.call(lambda: self._core.scheduler.queued)):
                log.warning("finishing %d queued calls; Ctrl-C now leaves them to the next start", queued)
            self._core.finish("was still running when the server stopped")
        finally:
            self._reactor.callFromThread(self._disconnect_and_stop, self._reactor.seconds() + _DISCONNECT_SECONDS)

    def _disconnect_and_stop(self, deadline: float) -> None:
        self._frames.disconnect_all()
        if self._frames.connections and self._reactor.seconds() < deadline:
            self._reactor.callLater(0.02, self._disconnect_and_stop, deadline)
        else:
            self._reactor.stop()
