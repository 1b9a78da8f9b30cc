"""Collects a server's figures for Prometheus, and decides whether the server is healthy. No figure names a run."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from msprobe_lite.records.result import Status
from msprobe_lite.service.core import ServerCore
from msprobe_lite.service.events import Backpressure, ServerListener, Verdict
from msprobe_lite.transport.server.factory import FrameServer


@dataclass(frozen=True, eq=False)
class ServerStats(Collector):
    """A server's figures at one moment."""

    verdicts: Counter[Status]
    # By metric name: the help text and the value.
    counters: dict[str, tuple[str, int]]
    gauges: dict[str, tuple[str, int]]
    # Why the server is not healthy, or "" if it is.
    health_problem: str

    def collect(self) -> Iterator[Metric]:
        """Yield the figures for prometheus_client."""
        verdicts = CounterMetricFamily("msprobe_verdicts", "Calls that have a verdict.", labels=["status"])
        for status in Status:
            verdicts.add_metric([status.name.lower()], self.verdicts[status])
        yield verdicts
        for family, table in ((CounterMetricFamily, self.counters), (GaugeMetricFamily, self.gauges)):
            for name, (description, value) in table.items():
                yield family(f"msprobe_{name}", description, value=value)

    def to_prometheus(self) -> bytes:
        """Return the figures, and those of this process, in Prometheus's text format."""
        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        return generate_latest(registry)


class ServerMetrics(ServerListener):
    """Follows a server's events, and combines them with the present state of its parts."""

    def __init__(self, core: ServerCore, frames: FrameServer) -> None:
        self._core, self._frames = core, frames
        self._verdicts: Counter[Status] = Counter()
        self._backpressure = Backpressure()

    def on_verdict(self, verdict: Verdict) -> None:
        """Count the verdict by its status."""
        self._verdicts[verdict.result.status] += 1

    def on_pause(self, backpressure: Backpressure) -> None:
        """Remember who is paused, and why."""
        self._backpressure = backpressure

    def snapshot(self) -> ServerStats:
        """Return the present figures. Call it on the event loop's thread."""
        core, frames, health_problem = self._core, self._frames, self._health_problem()
        runs = len(core.registry.open_runs)
        paused_runs = runs if self._backpressure.everyone else len(self._backpressure.runs)
        counters = {
            "received_bytes": ("Bytes read from clients.", frames.received_bytes),
            "damaged_frames": ("Frames that failed their MD5.", frames.corrupt_frames),
            "refusals": ("Connections that were refused, or failed their handshake.", frames.refusals),
        }
        gauges = {
            "connections": ("Open connections.", len(frames.connections)),
            "runs": ("Runs that are not over.", runs),
            "held_runs": ("Runs that must wait for room in the spool.", paused_runs),
            "queued_calls": ("Calls that wait for a verdict.", core.scheduler.queued),
            "spool_bytes": ("Bytes of bodies in the spool.", core.spool.nbytes),
            "workers": ("Workers that are running.", core.scheduler.worker_count),
            "healthy": ("1 if /health answers 200.", not health_problem),
        }
        return ServerStats(self._verdicts.copy(), counters, gauges, health_problem)

    def _health_problem(self) -> str:
        if self._frames.is_stopped:
            return "the server is stopping"
        if self._backpressure.disk_problem:
            return "the reports cannot be written; the log says why"
        return "" if self._core.scheduler.worker_count else "no worker is running"
