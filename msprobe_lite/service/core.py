"""Builds a server without its network from the parts in this package, and connects them to the event loop.

The path of a call:

1. An `Ingester` writes it to the `Spool`. Only then is it acknowledged.
2. The `Coordinator` drops it if it is a duplicate, or submits it to the `Scheduler`.
3. The `Scheduler` gives it to the `WorkerPool` when it is its run's turn. A worker process runs a `Checker`.
4. The `Coordinator` passes the result to the `Client`, which adds results to the report in the order of the calls.
   Only a slow call is added later than those after it.
5. `RunLifecycle` flushes the report. Only then does the call leave the spool.
"""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from msprobe_lite.dispatch.pool import WorkerPool
from msprobe_lite.dispatch.spool.lock import SpoolOwner
from msprobe_lite.dispatch.spool.spool import Spool
from msprobe_lite.errors import MsprobeError
from msprobe_lite.records.policy import Policy
from msprobe_lite.report.csv.writer import CsvOptions
from msprobe_lite.report.html.background import HtmlRenderer
from msprobe_lite.service.backpressure import BackpressureMonitor
from msprobe_lite.service.coordinator import Coordinator
from msprobe_lite.service.event_loop import TICK_SECONDS, EventLoop, LoopHooks, run_logged
from msprobe_lite.service.events import Progress, ServerEvents
from msprobe_lite.service.ingest import Ingester
from msprobe_lite.service.recovery import recover_orphans
from msprobe_lite.service.run_lifecycle import RunLifecycle
from msprobe_lite.service.runs.registry import RunRegistry
from msprobe_lite.service.workers.scheduler import Scheduler
from msprobe_lite.service.workers.startup import make_checker
from msprobe_lite.transport.server.stream import BodyReceiver, SendBytes

log = logging.getLogger(__name__)

# The owner of a spool that is filled from files. Nobody takes such a spool over, because the files are still there.
OFFLINE = SpoolOwner("check")


class ServerCore:
    """Starts the workers and the event loop, and checks whatever is fed to its receivers.

    Use `spool`, `registry`, `scheduler` and the receivers only in tasks of `loop`. Call `recover`, `finish` and `close`
    from another thread.

    Args:
        out: The folder for the reports and the spool.
        devices: One device for each worker, from `worker_devices`.
        policy: How calls are checked, and which CSV files are written.
        evidence_bytes: How much of its wrong calls each run may keep.
        owner: Decides which dead servers' spools this one takes over. With `OFFLINE` it deletes them instead, ends no
            run before `finish`, and gives up on a full disk.

    Raises:
        MsprobeError: A worker cannot start, or the folder cannot be written.

    Example:
        core = ServerCore(Path("reports"), ["cpu"], Policy(), evidence_bytes=0, owner=OFFLINE)
        core.events.subscribe(listener)
        stream = FrameStream(core.new_receiver, send=lambda reply: None)
        core.loop.call(lambda: stream.feed(recording.read_bytes()))
        core.loop.call(stream.close)
        core.finish("did not close its session")
        core.close()
    """

    def __init__(
        self, out: Path, devices: Sequence[str], policy: Policy, *, evidence_bytes: int, owner: SpoolOwner
    ) -> None:
        self._is_offline = owner == OFFLINE
        self._pool = WorkerPool(devices, partial(make_checker, policy), policy.bench_modules)
        try:
            self.spool = Spool(out, owner)
        except OSError as error:
            self._pool.close()
            raise MsprobeError(f"cannot write to {out}: {error.strerror}; make room, or give another --out") from None
        if self._is_offline:
            self.spool.delete_orphans()
        self.loop, self.events, self._renderer = EventLoop(), ServerEvents(), HtmlRenderer()
        csv_options = CsvOptions(policy.headers, policy.two_way, two_way_decides=policy.standard == "msprobe")
        self.registry = RunRegistry(out, self.spool, evidence_bytes, csv_options)
        self.scheduler = Scheduler(self._pool, self.loop.wake)
        self._coordinator = Coordinator(self.spool, self.registry, self.scheduler, self.events)
        self._lifecycle = RunLifecycle(
            self.spool, self.registry, self._coordinator, self._renderer, self.events, keeps_runs_open=self._is_offline
        )
        self._backpressure = BackpressureMonitor(
            out, self.spool, self.scheduler, self.events, waits_for_room=not self._is_offline
        )
        self.loop.start(
            LoopHooks(
                after_task=self._keep_workers_busy,
                tick=self._tick,
                when_idle=self._lifecycle.flush_awaited,
                before_wait=self._update_backpressure,
            )
        )

    @property
    def failure(self) -> str:
        """Why the server has given up, or "" if it has not."""
        return self._backpressure.failure

    def new_receiver(self, send_message: SendBytes) -> BodyReceiver:
        """Return the receiver for one connection or recording. This is the server's `ReceiverFactory`."""
        return Ingester(self.spool, self._coordinator, send_message)

    def recover(self) -> None:
        """Take over the calls that a killed server left behind. Call it before any client connects."""

        def task() -> None:
            if recover_orphans(self.spool, self.registry, self._coordinator):
                waiting = self.scheduler.queued
                log.warning("taking over from a server that did not finish: %d calls wait in its spool", waiting)

        self.loop.call(task)

    def finish(self, unfinished_reason: str) -> None:
        """Wait for every verdict, then end all runs. `unfinished_reason` is as for `RunLifecycle.end_all`."""

        def end_runs_if_all_checked() -> bool:
            if self.scheduler.queued:
                return False
            self._lifecycle.end_all(unfinished_reason)
            self._update_backpressure()
            return True

        while not self.failure and not self.loop.call(end_runs_if_all_checked):
            self.scheduler.wait_until_empty(TICK_SECONDS)

    @property
    def has_unstored_verdicts(self) -> bool:
        """Whether a run is still open after `finish`, which means that its report could not be written."""
        return bool(self.registry.open_runs)

    def close(self) -> None:
        """Stop the loop and the workers. Delete the spool, unless the next server has to finish it."""
        self.loop.stop()
        self._pool.close()
        self._renderer.close()
        self.spool.close(keep=self.has_unstored_verdicts and not self._is_offline)

    def _keep_workers_busy(self) -> None:
        """Record the outcomes and refill the pool. It follows every task, so no worker waits behind queued frames."""
        for task, outcome in self.scheduler.pop_outcomes():
            if outcome is None:
                run_logged(self._coordinator.set_aside, task)
            else:
                run_logged(self._coordinator.finish_task, task, outcome)
        self.scheduler.feed_workers()

    def _tick(self) -> bool:
        self._lifecycle.tick()
        self.spool.check_disk()
        connected = sum(client.is_connected for run in self.registry.open_runs for client in run.clients)
        self.events.progress(Progress(connected, self.scheduler.queued))
        return bool(self.registry.open_runs or self.spool.disk_error or self._lifecycle.write_error)

    def _update_backpressure(self) -> None:
        self._backpressure.update(self._lifecycle.write_error)
