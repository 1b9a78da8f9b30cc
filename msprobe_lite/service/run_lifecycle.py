"""Writes the reports of the open runs regularly, and ends each run when it is over."""

import contextlib
import logging
from collections.abc import Iterator

from msprobe_lite.dispatch.spool.spool import Spool
from msprobe_lite.report.html.background import HtmlRenderer
from msprobe_lite.service.coordinator import Coordinator
from msprobe_lite.service.event_loop import run_logged
from msprobe_lite.service.events import RunEnded, ServerEvents
from msprobe_lite.service.runs.registry import RunRegistry
from msprobe_lite.service.runs.run import Run

log = logging.getLogger(__name__)


class RunLifecycle:
    """Does the work on runs that time causes, where the coordinator does the work that messages cause.

    Args:
        spool: Tells whether it is full.
        registry: Lists the open runs.
        coordinator: Skips the collectives that have waited too long.
        renderer: Writes the page of each run that ends.
        events: Is told of each run that ends.
        keeps_runs_open: End no run, and skip no collective, before `end_all`. Recordings are read one after another,
            so a rank that seems absent may be in the next file.
    """

    def __init__(
        self,
        spool: Spool,
        registry: RunRegistry,
        coordinator: Coordinator,
        renderer: HtmlRenderer,
        events: ServerEvents,
        *,
        keeps_runs_open: bool,
    ) -> None:
        self._spool, self._registry, self._coordinator = spool, registry, coordinator
        self._renderer, self._events, self._keeps_runs_open = renderer, events, keeps_runs_open
        # Why a report could not be written, during or after the last tick. Its rows are kept for the next tick.
        self.write_error: OSError | None = None

    def tick(self) -> None:
        """Flush every run, end those that are over, and send the clients their new counts."""
        self.write_error = None
        for run in list(self._registry.open_runs):
            run_logged(self._tick_run, run)

    def flush_awaited(self) -> None:
        """Flush the runs in which a client waits for its final summary, so that it need not wait for the next tick."""
        for run in self._registry.open_runs:
            if run.is_flush_awaited:
                with self._catching_write_errors(run):
                    run.flush()

    def end_all(self, unfinished_reason: str) -> None:
        """End every run now. `unfinished_reason` completes "rank 3 ..." for the ranks that have not said goodbye."""
        for run in list(self._registry.open_runs):
            self._coordinator.skip_incomplete_collectives(run, force=True)
            with self._catching_write_errors(run):
                self._end(run, unfinished_reason)
            for client in run.clients_and_launchers:
                client.send_status()

    def _tick_run(self, run: Run) -> None:
        if not self._keeps_runs_open:
            self._coordinator.skip_incomplete_collectives(run)
        if self._spool.is_full:
            for client in run.clients:
                if not client.pending_calls:
                    client.skip_missing()  # the messages that wait behind a missing one must not fill the spool
        with self._catching_write_errors(run):
            run.flush()
            if run.is_over and not self._keeps_runs_open:
                self._end(run, "went away without closing its session")
        for client in run.clients_and_launchers:
            client.send_status_if_changed()

    def _end(self, run: Run, unfinished_reason: str) -> None:
        summary = run.end(unfinished_reason)
        self._registry.close(run)
        for store in run.stores:
            self._renderer.submit(store, summary.incomplete)
        if run.clients or run.stores:
            hosts = sorted({client.hello.host for client in run.clients_and_launchers})
            self._events.run_ended(RunEnded(run.name, tuple(hosts), summary))

    @contextlib.contextmanager
    def _catching_write_errors(self, run: Run) -> Iterator[None]:
        """Keep an `OSError` for the back-pressure. Tell the waiting clients of any other error, which will not pass."""
        try:
            yield
        except OSError as error:
            self.write_error = error
        except Exception as error:
            if run.report_failure(f"the server cannot store the run ({error}); see its log"):
                log.exception("cannot store a run")
