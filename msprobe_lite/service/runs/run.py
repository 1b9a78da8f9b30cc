"""Holds the state of a run and its clients, and adds the verdicts to the report in the order of the calls."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from msprobe_lite.dispatch.spool.segment import SpoolEntry
from msprobe_lite.dispatch.spool.spool import Spool
from msprobe_lite.errors import FormatError, SkipCause
from msprobe_lite.records.codec.control import Goodbye, Hello, StatusUpdate, encode_message
from msprobe_lite.records.metadata import RoutingHeader
from msprobe_lite.records.module_values import ValuesHeader
from msprobe_lite.records.result import Result
from msprobe_lite.records.summary import Summary
from msprobe_lite.records.tally import Tally
from msprobe_lite.records.trace import TraceHeader
from msprobe_lite.report.aggregate import aggregate_run
from msprobe_lite.report.run_writer import RunWriter
from msprobe_lite.report.store.discovery import stores_of_run
from msprobe_lite.report.store.rows import CommittedRange, ValuesRow
from msprobe_lite.service.runs.quota import RunQuota
from msprobe_lite.service.runs.reorder_buffer import ReorderBuffer

# How long a client that left without a goodbye has to reconnect, before its run is reported as incomplete.
GRACE_SECONDS = 10.0
_STATUS_SECONDS = 1.0
# Each costs the client two more runs of an operator, and perhaps a checked step.
_MAX_SUSPECTS = 256

# What one message adds to the report.
ReportItem = Result | ValuesHeader | Tally | Goodbye


class Client:
    """One training process or launcher, across all of its connections. All times are from the monotonic clock."""

    def __init__(self, hello: Hello, run: "Run", committed: CommittedRange) -> None:
        self.hello, self.run = hello, run
        self._rank = None if hello.launcher else hello.rank
        run.report.register_client(hello.client, self._rank, hello.host)
        # None while it is not connected.
        self.send_message: Callable[[bytes], None] | None = None
        self.joined_at = self.disconnected_at = time.monotonic()
        # When its goodbye arrived, and when that entered the report. 0 until then.
        self.goodbye_at = 0.0
        self.finished_at = self.joined_at if run.report.clients[hello.client].finished else 0.0
        # Its calls that have no verdict yet.
        self.pending_calls = 0
        # The sequence numbers of the slow ones among those.
        self._slow_calls: set[int] = set()
        self.step_requests = 0
        self.final_summary: Summary | None = None
        self.reorder_buffer: ReorderBuffer[tuple[ReportItem, SpoolEntry]] = ReorderBuffer(committed)
        # These stay in the spool until it has left and its run has ended, for a server that may have to take over.
        self.retained_entries: list[SpoolEntry] = []
        self._suspects: dict[int, str] = {}
        self._status_sent_at, self._has_new_verdicts = 0.0, False

    @property
    def is_connected(self) -> bool:
        """Whether it has a connection at this moment."""
        return self.send_message is not None

    @property
    def is_active(self) -> bool:
        """Whether it is connected and has not said goodbye."""
        return self.is_connected and not self.goodbye_at

    @property
    def awaits_final_summary(self) -> bool:
        """Whether all its messages are in the report, and it has yet to be told the result."""
        return bool(self.finished_at) and not self.pending_calls and self.final_summary is None

    def add_item(self, sequence: int, item: ReportItem, entry: SpoolEntry) -> None:
        """Add an item to the report, as soon as all earlier ones are there. Its number must have been reserved."""
        if isinstance(item, Goodbye):
            self.goodbye_at = time.monotonic()
        self._slow_calls.discard(sequence)
        self.reorder_buffer.fill(sequence, (item, entry))
        self._report_ready_items()
        self.run.is_flush_awaited |= self.awaits_final_summary

    def pass_over(self, sequence: int) -> None:
        """Add later items to the report without waiting for the verdict on this pending call."""
        self.reorder_buffer.pass_over(sequence)
        self._report_ready_items()

    def mark_slow(self, sequence: int) -> None:
        """Pass over a pending call, and count it as slow in the status updates."""
        self._slow_calls.add(sequence)
        self._note_news()
        self.pass_over(sequence)

    def skip_missing(self, below: int | None = None) -> None:
        """Stop waiting for messages that will not be sent again, so that they do not hold back later verdicts."""
        self.reorder_buffer.skip_missing(below)
        self._report_ready_items()

    def add_suspect(self, result: Result) -> None:
        """Have the next status update ask the client to rerun calls with the signature of this wrong result."""
        if result.signature not in self._suspects and len(self._suspects) < _MAX_SUSPECTS:
            wrong_output = next(output for output in result.outputs if output.status is result.status)
            self._suspects[result.signature] = wrong_output.label
            self._status_sent_at = 0.0

    def summary(self, incomplete: str = "") -> Summary:
        """Return the summary of its own calls so far. A launcher gets that of the whole run."""
        return self.run.report.summary(None if self.hello.launcher else self.hello.client, incomplete)

    def finalize(self, summary: Summary) -> None:
        """Send its final summary, and keep that in case it reconnects."""
        self.final_summary = summary
        self.send_status()

    def send_status(self) -> None:
        """Send a `StatusUpdate` now, if it is connected."""
        if self.send_message:
            self._status_sent_at, self._has_new_verdicts = time.monotonic(), False
            is_final = self.final_summary is not None
            summary, clients = self.final_summary or self.summary(), self.run.clients if self.hello.launcher else [self]
            slow = sum(len(client._slow_calls) for client in clients)
            others = sum(client.pending_calls for client in clients) - slow
            update = StatusUpdate(summary, is_final, self._suspects, self.step_requests, slow, others)
            self.send_message(encode_message(update))

    def send_status_if_changed(self) -> None:
        """Send a `StatusUpdate` if there are new verdicts. That is at most once a second, unless one is a new error."""
        if self._has_new_verdicts and time.monotonic() - self._status_sent_at >= _STATUS_SECONDS:
            self.send_status()

    def _note_news(self) -> None:
        for client in (self, *self.run.launchers):
            client._has_new_verdicts = True

    def _report_ready_items(self) -> None:
        for sequence, (item, entry) in self.reorder_buffer.pop_ready():
            if self.hello.launcher:
                self.retained_entries.append(entry)  # the run may have no store that could keep its goodbye
            else:
                self.run.release_after_commit(self, entry)
            self._report_item(sequence, item, entry)

    def _report_item(self, sequence: int, item: ReportItem, entry: SpoolEntry) -> None:
        hello, report = self.hello, self.run.report
        match item:
            case Result():
                report.add(hello.client, sequence, item)
                self._note_news()
            case ValuesHeader():
                row = ValuesRow(hello.client, sequence, hello.role, item.rank, item.step, entry.read)
                report.add_values(row._replace(is_trace=isinstance(item, TraceHeader)))
            case Tally():
                if not hello.launcher:
                    report.set_client(hello.client, self._rank, hello.host, item, finished=False)
                # A client waits for its verdicts by sending a tally, and waiting for the update that contains it.
                self.send_status()
            case Goodbye():
                report.set_client(hello.client, self._rank, hello.host, item.tally, finished=True)
                self.finished_at = time.monotonic()
                self.run.is_flush_awaited = True


class QueuedCall(NamedTuple):
    """A call that is in the spool and has no verdict yet."""

    client: Client
    sequence: int
    header: RoutingHeader
    entry: SpoolEntry

    def skipped(self, reason: str, cause: SkipCause) -> Result:
        """Return the result for the case that no worker checks the call."""
        return Result.skipped(self.header.op, self.header.origin, reason, cause)


class Run:
    """The clients whose verdicts go into one report.

    A launcher is the process of `msprobe-lite run`. It sends no calls, and keeps the run open until its command ends.
    """

    def __init__(self, report: RunWriter, spool: Spool) -> None:
        self.name, self.report, self._spool = report.name, report, spool
        self.clients: list[Client] = []
        self.launchers: list[Client] = []
        self.quota = RunQuota()
        # Whether a client gets its final summary from the next flush.
        self.is_flush_awaited = False
        # The stores of the whole run, including those that other servers wrote. `end` sets it.
        self.stores: list[Path] = []
        # The entries whose items have entered the report since the last commit, and the clients that sent them.
        self._uncommitted_entries: list[SpoolEntry] = []
        self._uncommitted_clients: set[Client] = set()
        self._last_failure = ""

    @property
    def clients_and_launchers(self) -> list[Client]:
        """Everyone who has joined the run."""
        return [*self.clients, *self.launchers]

    @property
    def is_over(self) -> bool:
        """Whether every call has its verdict, and everyone has said goodbye or is no longer waited for."""
        now = time.monotonic()
        if any(client.pending_calls for client in self.clients):
            return False
        unfinished = [client for client in self.clients_and_launchers if not client.finished_at]
        if self.launchers and all(launcher.finished_at for launcher in self.launchers):
            # The command has ended, so nobody will reconnect. A client that is still connected has outlived it.
            has_waited = now - max(launcher.finished_at for launcher in self.launchers) > GRACE_SECONDS
            return has_waited or not any(client.is_connected for client in unfinished)
        return all(not client.is_connected and now - client.disconnected_at > GRACE_SECONDS for client in unfinished)

    def join(self, hello: Hello, committed: CommittedRange) -> Client:
        """Add a client or a launcher, of whose messages those in `committed` are stored already."""
        client = Client(hello, self, committed)
        (self.launchers if hello.launcher else self.clients).append(client)
        self.report.set_progress(hello.client, committed)
        self.is_flush_awaited |= bool(client.finished_at)
        return client

    def release_after_commit(self, client: Client, entry: SpoolEntry) -> None:
        """Keep a spool entry until the store has what it added to the report."""
        self._uncommitted_entries.append(entry)
        self._uncommitted_clients.add(client)

    def flush(self) -> None:
        """Commit the report, release the entries, and send the final summaries. After an `OSError`, call it again."""
        self.is_flush_awaited = False
        while self._uncommitted_clients:
            client = self._uncommitted_clients.pop()
            self.report.set_progress(client.hello.client, client.reorder_buffer.released)
        self.report.commit()
        self._spool.release(self._uncommitted_entries)
        self._uncommitted_entries.clear()
        self.report.flush()
        for client in self.clients:
            if client.awaits_final_summary:
                client.finalize(client.summary())

    def report_failure(self, reason: str) -> bool:
        """Tell those who wait for a final summary that the run cannot be stored. Return whether the reason is new."""
        for client in self.clients_and_launchers:
            if client.awaits_final_summary:
                client.finalize(client.summary(incomplete=reason))
        previous, self._last_failure = self._last_failure, reason
        return reason != previous

    def end(self, unfinished_reason: str) -> Summary:
        """Close the report, and return the whole run's summary, which the launchers get too.

        `unfinished_reason` completes "rank 3 ..." for the ranks that have not said goodbye.
        """
        for client in self.clients:
            client.skip_missing()
        ranks = self.report.unfinished_ranks({client.hello.client for client in self.clients if client.is_connected})
        self.flush()
        self.report.close()
        incomplete = f"rank {', '.join(map(str, ranks))} {unfinished_reason}" if ranks else ""
        summary = self._include_other_servers(self.report.summary(incomplete=incomplete), incomplete)
        for launcher in self.launchers:
            if launcher.finished_at:
                launcher.finalize(summary)
        return summary

    def _include_other_servers(self, summary: Summary, incomplete: str) -> Summary:
        """Set `stores`. If other servers have checked some of the run, return the summary of all the stores."""
        self.stores = [self.report.path] if self.report.path else []
        try:
            if self.stores and len(stores := stores_of_run(self.stores[0])) > 1:
                self.stores, summary = stores, replace(aggregate_run(stores[0]).summary, files=summary.files)
        except (FormatError, OSError) as error:
            return replace(summary, incomplete=incomplete or f"other parts of the run cannot be read: {error}")
        return summary
