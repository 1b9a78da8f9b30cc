"""Sends a client's calls to a server, and follows the verdicts that come back."""

import logging
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from msprobe_lite.client.destination import Destination
from msprobe_lite.client.embedded_server import EmbeddedServer
from msprobe_lite.config.options import AttachOptions
from msprobe_lite.errors import FormatError, MsprobeError
from msprobe_lite.records.codec.control import Goodbye, Hello, StatusUpdate, decode_message, encode_message
from msprobe_lite.records.findings import Finding
from msprobe_lite.records.summary import Summary
from msprobe_lite.records.tally import Tally
from msprobe_lite.transport.client import FrameClient, poll_until
from msprobe_lite.transport.connect import Address
from msprobe_lite.transport.tls.client import client_context
from msprobe_lite.util import progress
from msprobe_lite.util.text import pluralize

log = logging.getLogger(__name__)

# With sample="auto", nothing more is sampled while this many calls wait for their verdicts.
_MAX_PENDING_CALLS = 20_000
# Even `close(timeout=0)` gives the goodbye this long to leave.
_MIN_CLOSE_SECONDS = 0.05
# After this long, closing tells the user what it is waiting for: on a terminal, and in a log.
_TERMINAL_NOTICE_SECONDS, _LOG_NOTICE_SECONDS = 2.0, 10.0
_VERDICTS_LOST = "the server lost earlier verdicts of this run when it was restarted; run the job again"


@dataclass(frozen=True, kw_only=True)
class Timeouts:
    """How many seconds a client waits for its server."""

    # With sample="all": for room in the buffer, while the server acknowledges nothing. Calls are then dropped.
    buffer_full: float = 600.0
    # With sample="all": for the verdicts of a step, at its end.
    step_verdicts: float = 2.0
    # With sample="auto": for the server to acknowledge the last frames of a process that has become idle.
    idle_flush: float = 0.25
    # For the verdicts of a server that is unreachable, or that refuses our frames.
    gone: float = 15.0
    # For the verdicts of a server that is connected, but makes no progress.
    stalled: float = 600.0
    # At the close: for the next verdict, when only slow calls are left. The server goes on with them afterwards.
    slow_calls: float = 30.0


_DEFAULT_TIMEOUTS = Timeouts()


class ServerConnection(Destination):
    """A destination that sends to the server in `options`, or else to one that it starts on this host.

    The server's status updates arrive on the frame client's thread, which only assigns to our attributes. Other threads
    poll those, because an exception from a signal handler could leave a lock held.

    Args:
        options: `server`, `tls`, `run` and `sample` are read, and what a server on this host needs.
        hello: Identifies this client.
        log_errors: Whether to log each wrong operator when it is first found.
        timeouts: How long to wait for the server.

    Raises:
        MsprobeError: The server cannot be started or reached.

    Example:
        connection = ServerConnection(options, new_hello(options.run, rank=0))
        connection.send_call(call)
        findings = connection.wait_for_verdicts(Tally(sent=connection.sent))  # empty if the call passed
    """

    def __init__(
        self,
        options: AttachOptions,
        hello: Hello,
        *,
        log_errors: bool = False,
        timeouts: Timeouts = _DEFAULT_TIMEOUTS,
    ) -> None:
        self.hello, self.timeouts = hello, timeouts
        self._log_errors, self._sample_all = log_errors, options.sample == "all"
        self._progress_at = time.monotonic()
        self._has_final_summary = self._verdicts_were_lost = False
        self._step_requests = self._calls_in_last_tally = 0
        # The calls that the server is slow to check, and whether they are all that it has left.
        self._slow_calls, self._has_only_slow_calls = 0, False
        self._findings_at_last_wait: tuple[Finding, ...] = ()
        self._close_timeout = math.inf
        self._embedded = None if options.server else EmbeddedServer(options)
        try:
            self.address = self._embedded.address if self._embedded else Address.parse(str(options.server))
            tls = client_context(options.tls) if options.tls and not self.address.is_local else None
            # A scheduler restarts a named job by itself, and that must not depend on our server being up.
            may_start_offline = bool(options.run and options.server)
            self._frame_client = FrameClient(
                self.address, tls, self._encode_hello, self._on_server_message, wait_for_server=may_start_offline
            )
        except BaseException:
            if self._embedded:
                self._embedded.release()
            raise
        super().__init__(hello, self._frame_client)
        log.debug("rank %d sends to %s, %s TLS", hello.rank, self.address, "with" if tls else "without")

    @property
    def backlog(self) -> int:
        """The number of calls that were sent, and that the server's latest summary does not count."""
        summary = self.summary
        return max(0, self.sent - summary.checked - summary.skipped)

    def has_room(self, nbytes: int) -> bool:
        """Return whether a call of that size should be sent now. Only with `sample="all"` does this wait for room."""
        client = self._frame_client
        if client.has_ended:
            return False
        if self._sample_all:
            return client.has_room(nbytes, self.timeouts.buffer_full)
        # A job that started without its server keeps its first step in memory.
        is_down = client.down_since is not None and (client.has_connected or self._tally_sent_at > 0)
        return not is_down and self.backlog < _MAX_PENDING_CALLS and client.has_room(nbytes, 0)

    def limit_waits(self, timeout: float) -> None:
        """Limit the waits for room in the buffer, and for the last verdicts, to `timeout` seconds."""
        self._close_timeout, self._frame_client.deadline = timeout, time.monotonic() + timeout

    def end_step(self, tally: Callable[[], Tally]) -> None:
        """Send the tally. With `sample="all"`, also wait briefly, so that the next step can rerun a wrong call."""
        seconds = self.timeouts.step_verdicts
        if not (self._sample_all and self._is_responsive(seconds)):
            super().end_step(tally)
        elif (counts := tally()).sent > self._calls_in_last_tally:
            self.send_message(counts)
            self._calls_in_last_tally = counts.sent
            poll_until(lambda: self._is_answered(counts) or self._frame_client.has_ended, seconds)

    def wait_for_verdicts(self, tally: Tally) -> list[Finding]:
        """Wait until every call that was sent has its verdict, and return the verdicts since the last such wait.

        The tally is the barrier: the server answers it with its summary once the calls before it are checked, and
        says how many slow ones are left. Unlike verdicts that were sent one by one, a summary is still right after a
        reconnection.

        Args:
            tally: The client's counts so far. Its `sent` must be this connection's.

        Returns:
            A finding for each operator and status other than `pass`, worst first. Its `calls` counts only the new
            calls. A summary has only the first message of a finding, so the message is empty if an earlier wait has
            returned that operator with that status. The reports have every message.

        Raises:
            MsprobeError: The server is gone, or has stalled.
        """
        self.send_message(tally)
        poll_until(lambda: self._has_verdicts_of(tally) or self._is_gone(), self.timeouts.stalled)
        if not self._has_verdicts_of(tally):
            raise MsprobeError(f"the server at {self.address} gives no verdict")
        earlier = {(finding.operator, finding.status): finding.calls for finding in self._findings_at_last_wait}
        self._findings_at_last_wait = self.summary.findings
        return [
            replace(finding, calls=finding.calls - known, message="" if known else finding.message)
            for finding in self._findings_at_last_wait
            if finding.calls > (known := earlier.get((finding.operator, finding.status), 0))
        ]

    def flush_idle(self, tally: Callable[[], Tally], may_be_killed_now: bool = False) -> bool:
        """Report that this process is idle, and wait briefly for the server to acknowledge everything."""
        seconds = self.timeouts.step_verdicts if self._sample_all or may_be_killed_now else self.timeouts.idle_flush
        if (was_needed := super().flush_idle(tally)) and self._is_responsive(seconds):
            self._frame_client.wait_for_acks(seconds)
        return was_needed

    def finish(self, tally: Tally, timeout: float | None = None) -> Summary:
        """Say goodbye, wait for the last verdicts, and disconnect. If some are missing, the summary says why."""
        self._log_errors, self._progress_at = False, time.monotonic()
        deadline = self._progress_at + max(self._close_timeout if timeout is None else timeout, _MIN_CLOSE_SECONDS)
        if loss_is_in_tally := self._verdicts_were_lost:
            tally = replace(tally, problems=(*tally.problems, _VERDICTS_LOST))
        problem = "the wait for the last verdicts was interrupted"
        try:
            self.send_message(Goodbye(tally))
            self._frame_client.begin_closing()
            problem = self._wait_for_final_summary(deadline)
        finally:
            if not problem and self._verdicts_were_lost and not loss_is_in_tally:
                problem = _VERDICTS_LOST
            self._frame_client.close(max(deadline - time.monotonic(), _MIN_CLOSE_SECONDS))
            self._has_final_summary = True
            if problem:
                self.summary = replace(self.summary, tally=tally, incomplete=problem)
            if self._embedded:
                self._embedded.release(deadline - time.monotonic())
        return self.summary

    def detach_after_fork(self) -> None:
        """Close this process's descriptors of the parent's socket and of its lock on the local server."""
        self._frame_client.close_in_child()
        if self._embedded:
            self._embedded.detach_after_fork()

    def _is_answered(self, tally: Tally) -> bool:
        return self.summary.tally.sent >= tally.sent

    def _has_verdicts_of(self, tally: Tally) -> bool:
        return self._is_answered(tally) and not self._slow_calls

    def _is_responsive(self, seconds: float) -> bool:
        """Return whether the server is connected, and has not left a frame unacknowledged for that long."""
        return self._frame_client.down_since is None and not self._frame_client.is_stalled_for(seconds)

    def _is_gone(self) -> bool:
        down_since = self._frame_client.down_since
        is_unreachable = down_since is not None and time.monotonic() - down_since > self.timeouts.gone
        return is_unreachable or self._frame_client.has_ended

    def _wait_for_final_summary(self, deadline: float) -> str:
        """Wait for the server's answer to the goodbye. Return why it did not come, or nothing if it did."""
        server = "the local server" if self.address.is_local else f"the server at {self.address}"
        started = accepting_at = time.monotonic()
        notice_at = started + (_TERMINAL_NOTICE_SECONDS if progress.is_on_terminal() else _LOG_NOTICE_SECONDS)
        while not poll_until(lambda: self._has_final_summary, _MIN_CLOSE_SECONDS):
            now, pause_reason = time.monotonic(), self._frame_client.pause_reason
            # A server that has paused us is still of use while it sends verdicts.
            accepting_at = max(accepting_at, self._progress_at) if pause_reason else now
            if self._is_gone() and not self._has_final_summary:
                cause = self._embedded.last_log_line() if self._embedded else ""
                return f"{server} is gone" + (f" ({cause})" if cause else "")
            if now > deadline:
                return "the time to wait for the last verdicts ran out"
            if self._has_only_slow_calls and now - self._progress_at > self.timeouts.slow_calls:
                calls = pluralize(self._slow_calls, "slow call")
                return f"{server} is still checking {calls}; `msprobe-lite report` will have the outcome"
            if now - accepting_at > self.timeouts.gone:
                return f"{server} {pause_reason}"
            if min(now - self._progress_at, self._frame_client.idle_seconds) > self.timeouts.stalled:
                return f"{server} gave no verdict for {self.timeouts.stalled:.0f} s"
            progress.update(f"waiting for the last verdicts; {pluralize(self.summary.checked, 'call')} checked")
            if now > notice_at and progress.is_wanted():
                notice_at = math.inf
                log.warning("waiting for the last verdicts from %s; Ctrl-C stops waiting", server)
        return ""

    def _encode_hello(self, resume_from: int) -> bytes:
        return encode_message(replace(self.hello, resume_from=resume_from))

    def _on_server_message(self, payload: bytes) -> None:
        """Apply a status update. This runs on the frame client's thread."""
        try:
            update = decode_message(payload)
        except FormatError:
            return  # a newer server may send other kinds of message
        if not isinstance(update, StatusUpdate) or self._has_final_summary:
            return
        previous = self.summary
        if update.summary.checked != previous.checked and not self.hello.launcher:
            log.debug("the server has checked %d calls; %d are waiting", update.summary.checked, update.queued_calls)
        if update.summary != previous:
            self._progress_at = time.monotonic()
        # A launcher sends no calls, so it has no count of its own that would show a loss.
        if self.hello.launcher and _server_lost_verdicts(previous, update.summary):
            self._verdicts_were_lost = True
        # In this order, no other thread sees a summary without a slow call's verdict and takes it for complete.
        self._slow_calls = max(self._slow_calls, update.slow_calls)
        self.suspects, self.summary = {**self.suspects, **update.suspects}, update.summary
        self._slow_calls = update.slow_calls
        self._has_only_slow_calls = 0 < update.slow_calls >= self.backlog and not update.queued_calls
        if update.step_requests > self._step_requests:
            self.step_requested = True
        self._step_requests = update.step_requests
        self._has_final_summary |= update.final
        if self._log_errors:
            _log_new_errors(previous, update.summary)


def _server_lost_verdicts(previous: Summary, current: Summary) -> bool:
    """Return whether a restarted server has begun a new run in place of ours.

    One that has taken over our store may also have fewer verdicts at first, but it has the same files.
    """
    old_files, new_files = ({os.path.basename(file) for file in summary.files} for summary in (previous, current))
    return current.checked + current.skipped < previous.checked + previous.skipped and not old_files <= new_files


def _log_new_errors(previous: Summary, current: Summary) -> None:
    known = previous.wrong_operators
    for finding in current.findings:
        if finding.status == "error" and finding.operator not in known:
            where = f" in {finding.module}" if finding.module else ""
            log.warning("%s is wrong%s, at step %d: %s", finding.operator, where, finding.step, finding.message)
