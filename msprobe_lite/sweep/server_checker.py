"""Sends the calls of a sweep to a server, and waits for the verdict of each case."""

from msgspec.structs import replace

from msprobe_lite.client.identity import new_hello
from msprobe_lite.client.server_connection import ServerConnection
from msprobe_lite.config.options import AttachOptions
from msprobe_lite.errors import MsprobeError
from msprobe_lite.records.call import Call
from msprobe_lite.records.call_kind import CallKind
from msprobe_lite.records.summary import Summary
from msprobe_lite.records.tally import Tally
from msprobe_lite.sweep.results import CaseStatus, CaseVerdict


class NoVerdict(BaseException):
    """The server is gone or has stalled. It is no `Exception`, because the runner blames those on the candidate."""


class ServerChecker:
    """Connects to a server as `attach` does, and starts one on this machine if none is named."""

    def __init__(self, options: AttachOptions) -> None:
        if options.record:
            raise MsprobeError("a sweep needs its verdicts at once, so it cannot record; unset `record`")
        self._connection = ServerConnection(replace(options, sample="all"), new_hello(options.run, 0))
        self._case_count = 0
        self._sent_at_last_verdict = 0
        # The message of the last call, if this process has checked that call itself.
        self._local_message = ""

    def send(self, call: Call) -> None:
        """Send one call of the current case."""
        self._connection.has_room(0)  # this waits, so that the calls of one case do not pile up in memory
        self._connection.send_call(call)
        self._case_count = call.origin.step + 1
        self._local_message = call.verdict.message if call.verdict else ""

    def wait_for_verdict(self) -> CaseVerdict:
        """Wait for the calls that were sent since the last verdict, and return the worst of their statuses.

        Raises:
            NoVerdict: The server does not answer.
        """
        if self._connection.sent == self._sent_at_last_verdict:
            return CaseVerdict(CaseStatus.SKIP, "it makes no call that computes", makes_no_call=True)
        try:
            findings = self._connection.wait_for_verdicts(self._tally())
        except MsprobeError as error:
            raise NoVerdict(str(error)) from None
        self._sent_at_last_verdict = self._connection.sent
        if not findings:
            return CaseVerdict(CaseStatus.PASS)
        worst = min(findings, key=lambda finding: list(CaseStatus).index(CaseStatus(finding.status)))
        status, message = CaseStatus(worst.status), self._local_message or worst.message
        if status is CaseStatus.SKIP or CallKind.of(worst.operator) is CallKind.SWEEP_CASE:
            return CaseVerdict(status, message)
        return CaseVerdict(status, ": ".join(filter(None, (worst.operator, message))))

    def finish(self) -> Summary:
        """End the run on the server, and return its summary."""
        return self._connection.finish(self._tally())

    def _tally(self) -> Tally:
        return Tally(sent=self._connection.sent, steps=self._case_count, watched_steps=self._case_count)
