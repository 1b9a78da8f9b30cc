"""Runs each case on the candidate, has it judged, and times what was right."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

from msprobe_lite.capture import devices
from msprobe_lite.capture.snapshots import stored_bytes, unobserved
from msprobe_lite.capture.staging import Unrecordable
from msprobe_lite.records.call import Call, tensors_in
from msprobe_lite.records.origin import Origin, Phase
from msprobe_lite.records.result import Result, SkipCause
from msprobe_lite.sweep import room, stand_ins
from msprobe_lite.sweep.cases import CPU, Case, SweepError
from msprobe_lite.sweep.rows import Row
from msprobe_lite.sweep.sides import Side, Trial, still_computes
from msprobe_lite.sweep.taking import JUDGING_COPIES, Taker
from msprobe_lite.sweep.timing import latency

_REFUSED_BY_TORCH = "stock torch refuses it too"


class Judge(Protocol):
    def send(self, call: Call) -> None: ...

    def check(self, call: Call) -> Result:
        """Judges a call that is too large to send."""

    def compare(self, call: Call, original: stand_ins.Original, names: list[str]) -> Result:
        """Judges a function by its original, which is code and never travels."""

    def verdict(self) -> tuple[str, str]:
        """Waits for all that was sent since the last verdict. Returns its status, and a message if there is one."""


@dataclass
class Sweep:
    judge: Judge
    candidate: Side
    # None where nothing is timed.
    baseline: Side | None
    memory: int
    cases: int = 0
    # Why no further case can be run. Empty while the devices work.
    failure: str = ""

    def run(self, case: Case) -> list[Row]:
        """A row for the forward, and one for the backward if it has one."""
        self.cases += 1
        nbytes, rows = room.footprint(case), list[Row]()
        judged_here = nbytes * JUDGING_COPIES // 2 if self.candidate.function else nbytes
        if lack := room.lack_of_room(judged_here, self.memory):
            return [self._unjudged(case, "forward", "SKIP", lack)]
        try:
            trial = Trial(case, self.candidate)
            rows.append(self._judged(case, trial, "forward", nbytes))
            if trial.draw_gradients():
                rows.append(self._judged(case, trial, "backward", nbytes))
        except Exception as error:
            self._test_devices(case, error)
            phase: Phase = "backward" if rows else "forward"
            return [*rows, self._unjudged(case, phase, *self._excuse(case, phase, error))]
        # A gradient that rests on a wrong forward is no speed-up either.
        if self.baseline is None or not rows[0].is_right or not rows[0].nbytes:
            return rows
        try:
            rows = _timed(rows, trial, self.candidate, "candidate")
            del trial
            return _timed(rows, _ready(case, self.baseline), self.baseline, "baseline")
        except Exception as error:
            self._test_devices(case, error)
            return [replace(row, note=f"not timed: {_gist(error)}") for row in rows]

    def _test_devices(self, case: Case, error: Exception) -> None:
        """After an exception. On a device that has failed, every later case would look wrong, or very fast."""
        for side in filter(None, (self.candidate, self.baseline)):
            if not still_computes(side.device):
                self.failure = (
                    f"{side.device} stopped working in case {self.cases}, {case.label} ({_gist(error)}); "
                    "sweep the later cases in a new command"
                )

    def _judged(self, case: Case, trial: Trial, phase: Phase, nbytes: int) -> Row:
        notes: list[str] = []
        if self.candidate.function:
            run = stand_ins.forward_of if phase == "forward" else stand_ins.backward_of
            call = self._call(case, phase)
            with self.candidate.context():
                taken = run(case, trial, call)
            self.judge.send(replace(call, verdict=self.judge.compare(*taken)))
        else:
            origin = self._origin(case, phase)
            taker = Taker(self.judge.send, origin, self.candidate.device, self.memory, nbytes, self.judge.check)
            with self.candidate.context(), taker:
                trial.forward() if phase == "forward" else trial.backward()
            notes = taker.notes
        status, message = self.judge.verdict()
        moved = [*trial.inputs, *tensors_in(trial.outputs)]
        if phase == "backward":
            moved += [tensor for tensor in trial.inputs if tensor.requires_grad]
        row = _row(case, phase, status, "; ".join(dict.fromkeys(filter(None, [*notes, message]))))
        return replace(row, nbytes=sum(map(stored_bytes, moved)))

    def _excuse(self, case: Case, phase: Phase, error: Exception) -> tuple[str, str]:
        if room.is_out_of_memory(error):
            return "SKIP", "the device has no room for it"
        if isinstance(error, SweepError | Unrecordable):
            return "SKIP", str(error)
        try:
            with unobserved():
                trial = _ready(case, Side("", CPU))
                if phase == "backward" and trial.incoming:
                    trial.backward()
        except Exception as refusal:
            return "SKIP", f"{_REFUSED_BY_TORCH}: {_gist(refusal)}"
        return "raised", f"{type(error).__name__}: {_gist(error)}"

    def _unjudged(self, case: Case, phase: Phase, status: str, reason: str) -> Row:
        """The reports list it too. A call before the one that raised may have been wrong."""
        call = replace(self._call(case, phase), unrecorded=reason)
        if reason.startswith(_REFUSED_BY_TORCH):  # there is nothing to check, so it is no gap
            call = replace(call, verdict=Result.skipped(call.op, call.origin, reason, SkipCause.NO_VALUES))
        self.judge.send(call)
        return _row(case, phase, "error" if self.judge.verdict()[0] == "error" else status, reason)

    def _origin(self, case: Case, phase: Phase) -> Origin:
        return Origin(step=self.cases - 1, phase=phase, module=case.label)

    def _call(self, case: Case, phase: Phase) -> Call:
        op = "sweep.{}.default".format(re.sub(r"\W", "_", case.name))
        return Call(op, self._origin(case, phase), devices.describe(self.candidate.device), signature=self.cases)


def _row(case: Case, phase: Phase, status: str, note: str) -> Row:
    direction = "backward" if "_backward" in case.name else phase
    return Row(case.name, case.dtypes, case.size, case.variant, direction, status, note)


def _ready(case: Case, side: Side) -> Trial:
    trial = Trial(case, side)
    with side.context():
        trial.forward()
    trial.draw_gradients()
    return trial


def _timed(rows: list[Row], trial: Trial, side: Side, column: str) -> list[Row]:
    calls: list[Callable[[], Any]] = [trial.call, trial.backward]
    with side.context():
        seconds: list[Any] = [
            latency(call, side.wait) if row.is_right else None for row, call in zip(rows, calls, strict=False)
        ]
    return [replace(row, **{column: each}) for row, each in zip(rows, seconds, strict=True)]


def _gist(error: BaseException) -> str:
    """A compiler's message begins with a place, and leaves the cause to its last line or to the error behind it."""
    first, *rest = str(error).strip().splitlines() or [""]
    if first.endswith(":") and rest:
        return f"{first} {_gist(error.__cause__) if error.__cause__ else rest[-1].strip()}"[:200]
    return first[:200]
