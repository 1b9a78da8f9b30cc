"""`/metrics` for Prometheus, and `/health`. Neither tells of any run, and neither takes any input."""

import io
import socket
from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from twisted.protocols.policies import WrappingFactory
from twisted.web.resource import Resource
from twisted.web.server import NOT_DONE_YET, Request, Site

from msprobe_lite.records.result import Status
from msprobe_lite.service.desk import Desk, Vitals
from msprobe_lite.transport.server import FrameServer

# A desk that takes longer than this to get to a question is stuck.
ANSWER_SECONDS = 10.0
_MOST_CONNECTIONS = 64


def serve_metrics(reactor: Any, listener: socket.socket, desk: Desk, frames: FrameServer) -> None:
    site = Site(_Pages(reactor, desk, frames), _BodilessRequest, timeout=2 * ANSWER_SECONDS)
    site.noisy = False
    listener.setblocking(False)
    reactor.adoptStreamPort(listener.fileno(), listener.family, _FewConnections(site))  # type: ignore[no-untyped-call]
    listener.close()


def _ailment(vitals: Vitals | None, frames: FrameServer) -> str:
    if vitals is None:
        return f"the server has not got to this question in {ANSWER_SECONDS:.0f} s"
    if frames.stopped:
        return "the server is stopping"
    if frames.trouble:
        return "the reports cannot be written; the log says why"
    return "" if vitals.workers else "no worker is running"


class _Figures(Collector):
    def __init__(self, vitals: Vitals, frames: FrameServer) -> None:
        self._vitals, self._frames = vitals, frames

    def collect(self) -> Iterator[Metric]:
        vitals, frames = self._vitals, self._frames
        verdicts = CounterMetricFamily("msprobe_verdicts", "Calls that were judged.", labels=["status"])
        for status in Status:
            verdicts.add_metric([status.name.lower()], vitals.verdicts[status])
        yield verdicts
        counters = {
            "received_bytes": ("Bytes read from clients.", frames.received_bytes),
            "damaged_frames": ("Frames that failed their MD5.", frames.damaged_frames),
            "refusals": ("Connections that were refused, or failed their handshake.", frames.refusals),
        }
        gauges = {
            "connections": ("Open connections.", len(frames.connections)),
            "runs": ("Runs that are not over.", vitals.runs),
            "held_runs": ("Runs that must wait for room in the spool.", vitals.held_runs),
            "queued_calls": ("Calls that wait for a verdict.", vitals.queued),
            "spool_bytes": ("Bytes of bodies in the spool.", vitals.spool_bytes),
            "workers": ("Workers that are running.", vitals.workers),
            "healthy": ("1 if /health answers 200.", not _ailment(vitals, frames)),
        }
        for family, table in ((CounterMetricFamily, counters), (GaugeMetricFamily, gauges)):
            for name, (meaning, value) in table.items():
                yield family(f"msprobe_{name}", meaning, value=value)


class _Pages(Resource):
    isLeaf = True

    def __init__(self, reactor: Any, desk: Desk, frames: FrameServer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._reactor, self._desk, self._frames = reactor, desk, frames

    def render_GET(self, request: Any) -> object:
        request.setHeader("Content-Type", "text/plain; charset=utf-8")
        if request.path not in (b"/metrics", b"/health"):
            request.setResponseCode(404)
            return b"there are /metrics and /health\n"
        gone = request.notifyFinish().addErrback(lambda reason: None)
        self._ask(lambda vitals: None if gone.called else self._answer(request, vitals))
        return NOT_DONE_YET

    def _ask(self, answer: Callable[[Vitals | None], None]) -> None:
        """`answer` is called twice if the desk is late."""
        self._reactor.callLater(ANSWER_SECONDS, answer, None)
        self._desk.submit(lambda: self._reactor.callFromThread(answer, self._desk.vitals()))

    def _answer(self, request: Any, vitals: Vitals | None) -> None:
        if vitals is not None and request.path == b"/metrics":
            registry = CollectorRegistry()
            registry.register(_Figures(vitals, self._frames))
            ProcessCollector(registry=registry)
            request.setHeader("Content-Type", CONTENT_TYPE_LATEST)
            request.write(generate_latest(registry))
        else:
            ailment = _ailment(vitals, self._frames)
            request.setResponseCode(503 if ailment else 200)
            request.write(f"{ailment or 'ok'}\n".encode())
        request.finish()


class _BodilessRequest(Request):
    """Twisted would keep an upload of any size in a temporary file."""

    def gotLength(self, length: int | None) -> None:
        self.content = io.BytesIO()

    def handleContentChunk(self, data: bytes) -> None:
        pass


class _FewConnections(WrappingFactory):
    noisy = False

    def buildProtocol(self, addr: Any) -> Any:
        return super().buildProtocol(addr) if len(self.protocols) < _MOST_CONNECTIONS else None
