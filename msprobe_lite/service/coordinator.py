"""Routes each message from its client to a worker or to the run's report, and each result back to its client."""

import contextlib
import time
import weakref
from collections.abc import Sequence

from msgspec.structs import replace

from msprobe_lite.dispatch.spool.spool import Spool
from msprobe_lite.dispatch.worker import JobFailure, JobOutcome
from msprobe_lite.errors import SkipCause
from msprobe_lite.records.call_kind import CallKind
from msprobe_lite.records.codec.batch import encode_batch
from msprobe_lite.records.codec.control import Hello
from msprobe_lite.records.invariants import Invariant
from msprobe_lite.records.metadata import RoutingHeader
from msprobe_lite.records.result import Result, Status
from msprobe_lite.report.store.evidence import EvidenceRef
from msprobe_lite.service.events import ServerEvents, Verdict
from msprobe_lite.service.headers import SpooledMessage
from msprobe_lite.service.runs.collectives import CollectiveAssembler
from msprobe_lite.service.runs.registry import RunRegistry
from msprobe_lite.service.runs.replicas.comparison import ReplicaComparison, encode_verdict
from msprobe_lite.service.runs.run import Client, QueuedCall, Run
from msprobe_lite.service.workers.scheduler import CheckTask, Scheduler
from msprobe_lite.transport.server.stream import SendBytes


class Coordinator:
    """Makes sure that every call in the spool gets exactly one verdict. Use it on the event loop's thread only.

    Args:
        spool: Holds the bodies.
        registry: Assigns clients to runs.
        scheduler: Has the workers check tasks. Pass each of its outcomes to `finish_task`.
        events: Is told of each verdict.
    """

    def __init__(self, spool: Spool, registry: RunRegistry, scheduler: Scheduler, events: ServerEvents) -> None:
        self._spool, self._registry, self._scheduler, self._events = spool, registry, scheduler, events
        self._collectives: weakref.WeakKeyDictionary[Run, CollectiveAssembler] = weakref.WeakKeyDictionary()
        self._replicas: weakref.WeakKeyDictionary[Run, ReplicaComparison] = weakref.WeakKeyDictionary()

    def connect(self, hello: Hello, send_message: SendBytes) -> Client:
        """Return the new or returning client that sent this hello. Raise `FormatError` if a limit is reached."""
        client = self._registry.admit(hello)
        client.send_message = send_message
        client.skip_missing(below=hello.resume_from)
        # A launcher checks that the server has lost no verdict while they were disconnected.
        if client.final_summary is not None or hello.launcher:
            client.send_status()
        return client

    def disconnect(self, client: Client) -> None:
        """Note that a client's connection has ended. It may connect again."""
        client.send_message, client.disconnected_at = None, time.monotonic()
        self._registry.release_if_done(client)

    def enqueue(self, client: Client, messages: Sequence[SpooledMessage]) -> None:
        """Take over a client's messages, including the duty to release their spool entries."""
        for sequence, content, entry in messages:
            # A repeated hello is a heartbeat. Any other message is repeated when its acknowledgement was lost.
            if isinstance(content, Hello) or not client.reorder_buffer.reserve(sequence):
                self._spool.release([entry])
                continue
            self._registry.keep_open(client.run)
            if isinstance(content, RoutingHeader):
                self._enqueue_call(QueuedCall(client, sequence, content, entry))
            else:
                client.add_item(sequence, content, entry)

    def finish_task(self, task: CheckTask, outcome: JobOutcome) -> None:
        """Record the verdict of each call in a task."""
        if task.entry != task.calls[0].entry:  # each call keeps its own entry until its verdict is stored
            self._spool.release([task.entry])
        if isinstance(outcome, JobFailure):
            self._record_failure(task.calls, outcome)
        else:
            for call, result in zip(task.calls, outcome, strict=True):
                self._record_verdict(call, result)

    def set_aside(self, task: CheckTask) -> None:
        """Report the verdicts that follow a slow task without waiting for it."""
        for call in task.calls:
            call.client.mark_slow(call.sequence)

    def skip_incomplete_collectives(self, run: Run, *, force: bool = False) -> None:
        """Skip the run's collectives whose missing members are no longer expected. With `force`, none is expected.

        The verdicts that follow a collective whose members are only late are reported without waiting for it.
        """
        if assembler := self._collectives.get(run):
            for call, result in assembler.pop_incomplete(run.clients, force=force):
                self._record_verdict(call, result)
            for call in assembler.late_calls():
                call.client.pass_over(call.sequence)

    def request_checked_step(self, run_name: str | None) -> int:
        """Ask the active clients of the named run, or of all runs, to check their next step. Return their number."""
        runs = (run for run in self._registry.open_runs if run_name in (None, run.name))
        clients = [client for run in runs for client in run.clients if client.is_active]
        for client in clients:
            client.step_requests += 1
            client.send_status()
        return len(clients)

    def _enqueue_call(self, call: QueuedCall) -> None:
        call.client.pending_calls += 1
        collective = call.header.collective
        if call.header.op == Invariant.REPLICAS.op:
            self._compare_replicas(call)
        elif collective is None or len(collective.members) == 1:
            self._scheduler.submit(CheckTask(call.entry, (call,)))
        elif members := self._collectives.setdefault(call.client.run, CollectiveAssembler()).add(call):
            self._enqueue_collective(members)

    def _compare_replicas(self, call: QueuedCall) -> None:
        """Judge samples of weights here. Only an error goes to a worker, which applies the user's known issues."""
        result = self._replicas.setdefault(call.client.run, ReplicaComparison()).add(call)
        if result.status is Status.ERROR:
            with contextlib.suppress(OSError):
                self._scheduler.submit(CheckTask(self._spool.append_body(encode_verdict(result)), (call,)))
                return
        self._record_verdict(call, result)

    def _enqueue_collective(self, members: Sequence[QueuedCall]) -> None:
        """Write the members' bodies into the spool as one batch, so that one worker gets them all."""
        try:
            batch = self._spool.append_body(encode_batch([member.entry.read() for member in members]))
        except FileNotFoundError as error:
            self._record_failure(members, JobFailure.spool_loss(error))
        except OSError as error:
            reason = f"the server could not join its members: {error.strerror or error}"
            self._record_failure(members, JobFailure(reason))
        else:
            self._scheduler.submit(CheckTask(batch, members))

    def _record_failure(self, calls: Sequence[QueuedCall], failure: JobFailure) -> None:
        """Skip calls that the server has failed to check, in a way that keeps the run from being clean."""
        cause = SkipCause.OTHER if failure.is_spool_loss else SkipCause.INTERNAL_ERROR
        for call in calls:
            if failure.is_spool_loss:
                call.client.run.report.record_spool_loss(call.client.hello.client)
            self._record_verdict(call, call.skipped(failure.message, cause))

    def _record_verdict(self, call: QueuedCall, result: Result) -> None:
        client, sequence, header, entry = call
        client.pending_calls -= 1
        result = replace(result, signature=header.signature)
        if result.origin.role != client.hello.role:
            result = replace(result, origin=replace(result.origin, role=client.hello.role))
        if result.status >= Status.WARNING:
            client.run.report.offer_evidence(client.hello.client, sequence, EvidenceRef(header.signature, *entry))
        client.add_item(sequence, result, entry)
        if result.status is Status.ERROR and CallKind.of(result.op) is not CallKind.INVARIANT:
            client.add_suspect(result)
        self._events.verdict(Verdict(client.run.name, result))
