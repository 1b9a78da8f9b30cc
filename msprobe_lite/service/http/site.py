"""Answers `GET /metrics` and `GET /health` on Twisted's reactor. The pages take no input."""

import io
import socket
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from twisted.protocols.policies import WrappingFactory
from twisted.web.resource import Resource
from twisted.web.server import NOT_DONE_YET, Request, Site

from msprobe_lite.service.event_loop import EventLoop
from msprobe_lite.service.http.metrics import ServerMetrics, ServerStats

# An event loop that takes longer than this to get to a task is stuck.
ANSWER_SECONDS = 10.0
_MAX_CONNECTIONS = 64


def serve_http(reactor: Any, listener: socket.socket, loop: EventLoop, metrics: ServerMetrics) -> None:
    """Take over a listening socket, and answer on it once the reactor runs."""
    site = Site(_Routes(reactor, loop, metrics), _RequestWithoutBody, timeout=2 * ANSWER_SECONDS)
    site.noisy = False
    listener.setblocking(False)
    reactor.adoptStreamPort(listener.fileno(), listener.family, _LimitedFactory(site))  # type: ignore[no-untyped-call]
    listener.close()


def _metrics_page(request: Any, stats: ServerStats) -> bytes:
    request.setHeader("Content-Type", CONTENT_TYPE_LATEST)
    return stats.to_prometheus()


def _health_page(request: Any, stats: ServerStats) -> bytes:
    request.setResponseCode(503 if stats.health_problem else 200)
    return f"{stats.health_problem or 'ok'}\n".encode()


_PAGES = {b"/metrics": _metrics_page, b"/health": _health_page}


class _Routes(Resource):
    """Asks the event loop for the figures on each request, which also shows whether the loop still runs."""

    isLeaf = True

    def __init__(self, reactor: Any, loop: EventLoop, metrics: ServerMetrics) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._reactor, self._loop, self._metrics = reactor, loop, metrics

    def render_GET(self, request: Any) -> object:
        request.setHeader("Content-Type", "text/plain; charset=utf-8")
        if (page := _PAGES.get(request.path)) is None:
            request.setResponseCode(404)
            return b"there are /metrics and /health\n"
        finished = request.notifyFinish().addErrback(lambda reason: None)

        def respond(stats: ServerStats | None) -> None:
            """Send the page, or an error if the time is up. It does nothing once the request is finished."""
            if finished.called:
                return
            if stats is None:
                request.setResponseCode(503)
                request.write(f"the server has not got to this request in {ANSWER_SECONDS:.0f} s\n".encode())
            else:
                request.write(page(request, stats))
            request.finish()

        self._reactor.callLater(ANSWER_SECONDS, respond, None)
        self._loop.submit(lambda: self._reactor.callFromThread(respond, self._metrics.snapshot()))
        return NOT_DONE_YET


class _RequestWithoutBody(Request):
    """Discards the body of a request. Twisted would keep an upload of any size in a temporary file."""

    def gotLength(self, length: int | None) -> None:
        self.content = io.BytesIO()

    def handleContentChunk(self, data: bytes) -> None:
        pass


class _LimitedFactory(WrappingFactory):
    """Closes each new connection beyond `_MAX_CONNECTIONS`."""

    noisy = False

    def buildProtocol(self, addr: Any) -> Any:
        return super().buildProtocol(addr) if len(self.protocols) < _MAX_CONNECTIONS else None
