"""The judge that a sweep is handed: a server, reached as `attach` reaches it."""

import time
from dataclasses import replace

from msprobe_lite.config.errors import MsprobeError
from msprobe_lite.config.options import AttachOptions
from msprobe_lite.records.call import Call
from msprobe_lite.records.call_codec import encode_call
from msprobe_lite.records.result import Result
from msprobe_lite.records.summary import Summary, Tally
from msprobe_lite.session.identity import new_hello
from msprobe_lite.session.outlets import GONE_SECONDS, STALLED_SECONDS, LiveOutlet
from msprobe_lite.sweep.rows import NO_CALL, STATUSES
from msprobe_lite.sweep.stand_ins import Original


class NoVerdict(BaseException):
    """Passes through the sweep, which takes any `Exception` for the candidate's."""


class ServerJudge:
    """A server tells its clients their counts, so each case is waited for, and read from how those have grown."""

    def __init__(self, options: AttachOptions) -> None:
        if options.record:
            raise MsprobeError("a sweep needs its verdicts at once, so it cannot record; unset `record`")
        self._policy = options.policy
        self._outlet = LiveOutlet(replace(options, sample="all"), new_hello(options.run, 0), announces=False)
        self._before = Summary()
        self._sent = self._cases = 0
        self._message = ""

    def send(self, call: Call) -> None:
        self._outlet.has_room(0)  # waits, so that the calls of one case do not pile up in memory
        self._outlet.send(lambda sequence: encode_call(call, sequence), 0, call.origin.step)
        self._sent, self._cases = self._sent + 1, call.origin.step + 1
        self._message = call.verdict.message if call.verdict else ""

    def check(self, call: Call) -> Result:
        from msprobe_lite.compare.checking import check

        return check(call, "cpu", self._policy)

    def compare(self, call: Call, original: Original, names: list[str]) -> Result:
        from msprobe_lite.compare.checking import check_port

        return check_port(call, lambda tensors, _forward: original(tensors), None, self._policy, names)

    def verdict(self) -> tuple[str, str]:
        if self._sent == self._before.tally.sent:
            return "SKIP", NO_CALL
        before, after = self._before, self._caught_up()
        self._before = after
        known = {(finding.operator, finding.status): finding.calls for finding in before.findings}
        grown = [each for each in after.findings if each.calls > known.get((each.operator, each.status), 0)]
        if not grown:
            return "pass", ""
        worst = min(grown, key=lambda finding: STATUSES.index(finding.status))
        # Only the first message of an operator and status comes back. The reports have them all.
        message = self._message or ("" if (worst.operator, worst.status) in known else worst.message)
        if worst.status == "SKIP" or worst.operator.startswith("Sweep."):
            return worst.status, message
        return worst.status, ": ".join(filter(None, (worst.operator, message)))

    def finish(self) -> Summary:
        return self._outlet.finish(self._tally())

    def _tally(self) -> Tally:
        return Tally(sent=self._sent, steps=self._cases, watched_steps=self._cases)

    def _caught_up(self) -> Summary:
        outlet, began = self._outlet, time.monotonic()
        outlet.tell(self._tally())
        while outlet.summary.tally.sent < self._sent:
            now, down_since = time.monotonic(), outlet._link.down_since
            if now - began > STALLED_SECONDS or (down_since is not None and now - down_since > GONE_SECONDS):
                raise NoVerdict(f"the server at {outlet.address} gives no verdict")
            time.sleep(0.002)
        return outlet.summary
