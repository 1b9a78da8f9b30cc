"""Runs one case on the candidate, has it checked, and times it if it is correct."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from msprobe_lite.capture import devices
from msprobe_lite.capture.capture_all import CHECK_MEMORY_FACTOR, CaptureAllMode
from msprobe_lite.capture.snapshot.host_copy import stored_bytes
from msprobe_lite.capture.torch_compat.state import no_modes
from msprobe_lite.compare.checking import check, check_function
from msprobe_lite.errors import MsprobeError, NotCapturable, SkipCause
from msprobe_lite.records.call import Call
from msprobe_lite.records.call_kind import CallKind
from msprobe_lite.records.metadata import Origin, Phase
from msprobe_lite.records.policy import Policy
from msprobe_lite.records.result import Result
from msprobe_lite.records.tree import tensors_in
from msprobe_lite.sweep import footprint, function_check
from msprobe_lite.sweep.cases import Case
from msprobe_lite.sweep.implementation import Implementation, PreparedCase
from msprobe_lite.sweep.results import CaseResult, CaseStatus, CaseVerdict
from msprobe_lite.sweep.server_checker import ServerChecker
from msprobe_lite.sweep.timing import measure_latency
from msprobe_lite.util.memory import is_out_of_memory

_MAX_MESSAGE_CHARS = 200


@dataclass
class SweepRunner:
    """Runs cases one after another. In the reports, each case is a step of its own.

    Attributes:
        checker: The server that checks the calls and writes the reports.
        policy: For what is checked in this process: a user's function, and a call that is too large to send.
        candidate: The implementation under test.
        baseline: What the candidate is timed against. With None, nothing is timed.
        memory: The bytes of host memory that one case may use.
        case_count: How many cases have been started.
        failure: Why no further case can run. It is empty while the devices work.
    """

    checker: ServerChecker
    policy: Policy
    candidate: Implementation
    baseline: Implementation | None
    memory: int
    case_count: int = 0
    failure: str = ""

    def run(self, case: Case) -> list[CaseResult]:
        """Return a result for the case's forward, and one for its backward if it has one."""
        self.case_count += 1
        nbytes, results = footprint.estimate_bytes(case), list[CaseResult]()
        # A user's function is checked in this process, which takes more memory.
        needed = nbytes * CHECK_MEMORY_FACTOR // 2 if self.candidate.function else nbytes
        if shortfall := footprint.memory_shortfall(needed, self.memory):
            return [self._report_unchecked(case, "forward", CaseVerdict(CaseStatus.SKIP, shortfall))]
        try:
            prepared = PreparedCase(case, self.candidate)
            results.append(self._check_phase(case, prepared, "forward", nbytes))
            if case.runs_backward and prepared.generate_grad_outputs():
                results.append(self._check_phase(case, prepared, "backward", nbytes))
        except Exception as error:
            self._test_devices(case, error)
            return [*results, self._report_exception(case, "backward" if results else "forward", error)]
        # The backward of a wrong forward is not timed either.
        if self.baseline is None or not results[0].is_correct or not results[0].nbytes:
            return results
        try:
            results = _with_latencies(results, prepared, self.candidate, "candidate_seconds")
            del prepared  # frees its tensors for the baseline's
            return _with_latencies(results, _run_forward(case, self.baseline), self.baseline, "baseline_seconds")
        except Exception as error:
            self._test_devices(case, error)
            return [replace(result, note=f"not timed: {_short_message(error)}") for result in results]

    def _check_phase(self, case: Case, prepared: PreparedCase, phase: Phase, nbytes: int) -> CaseResult:
        notes = []
        if self.candidate.function:
            self._send_function_verdict(case, prepared, phase)
        else:
            notes = self._send_operator_calls(case, prepared, phase, nbytes)
        verdict = self.checker.wait_for_verdict()
        note = "; ".join(dict.fromkeys(filter(None, [*notes, verdict.note])))
        accessed = [*prepared.inputs, *tensors_in(prepared.outputs)]
        if phase == "backward":  # each gradient has the size of its input
            accessed += [tensor for tensor in prepared.inputs if tensor.requires_grad]
        return _result(case, phase, verdict._replace(note=note), sum(map(stored_bytes, accessed)))

    def _send_operator_calls(self, case: Case, prepared: PreparedCase, phase: Phase, nbytes: int) -> list[str]:
        """Run the phase and send each call in it. Return a note for each call that was not sent whole."""
        mode = CaptureAllMode(
            self.checker.send,
            self._origin(case, phase),
            self.candidate.device,
            self.memory,
            largest=nbytes,
            check_locally=lambda call: check(call, "cpu", self.policy),
        )
        run = prepared.forward if phase == "forward" else prepared.backward
        with self.candidate.context(), mode:
            run()
        return mode.notes

    def _send_function_verdict(self, case: Case, prepared: PreparedCase, phase: Phase) -> None:
        """Run the phase and check it here, because its reference is code, which is never sent to a server."""
        capture = function_check.capture_forward if phase == "forward" else function_check.capture_backward
        header = self._case_call(case, phase)
        with self.candidate.context():
            call, reference, names = capture(case, prepared, header)
        verdict = check_function(call, lambda tensors, _forward: reference(tensors), None, self.policy, names)
        self.checker.send(replace(header, verdict=verdict))

    def _test_devices(self, case: Case, error: Exception) -> None:
        """Set `failure` if the exception has broken a device. Every later case would look wrong there, or very fast."""
        for implementation in filter(None, (self.candidate, self.baseline)):
            if not devices.device_works(implementation.device):
                self.failure = (
                    f"{implementation.device} stopped working in case {self.case_count}, {case.label} "
                    f"({_short_message(error)}); sweep the later cases in a new command"
                )

    def _report_exception(self, case: Case, phase: Phase, error: Exception) -> CaseResult:
        """Report an exception as the candidate's failure, unless the cause is memory, our own limits or the inputs."""
        if is_out_of_memory(error):
            return self._report_unchecked(case, phase, CaseVerdict(CaseStatus.SKIP, "the device has no room for it"))
        if isinstance(error, MsprobeError | NotCapturable):
            return self._report_unchecked(case, phase, CaseVerdict(CaseStatus.SKIP, str(error)))
        if not case.is_valid and (stock_error := _stock_torch_error(case, phase)):
            verdict = CaseVerdict(CaseStatus.SKIP, f"stock torch refuses it too: {_short_message(stock_error)}")
            return self._report_unchecked(case, phase, verdict, is_gap=False)
        verdict = CaseVerdict(CaseStatus.RAISED, f"{type(error).__name__}: {_short_message(error)}")
        return self._report_unchecked(case, phase, verdict)

    def _report_unchecked(self, case: Case, phase: Phase, verdict: CaseVerdict, *, is_gap: bool = True) -> CaseResult:
        """Send a SKIP for the case, so that the reports list it too."""
        call = replace(self._case_call(case, phase), skip_reason=verdict.note)
        if not is_gap:
            call = replace(call, verdict=Result.skipped(call.op, call.origin, verdict.note, SkipCause.NO_VALUES))
        self.checker.send(call)
        if self.checker.wait_for_verdict().status is CaseStatus.ERROR:  # a call before the one that raised was wrong
            verdict = verdict._replace(status=CaseStatus.ERROR)
        return _result(case, phase, verdict)

    def _origin(self, case: Case, phase: Phase) -> Origin:
        return Origin(step=self.case_count - 1, phase=phase, module=case.label)

    def _case_call(self, case: Case, phase: Phase) -> Call:
        """Return a call that stands for the case as a whole. It has no tensors."""
        op = CallKind.SWEEP_CASE.op(case.name)
        return Call(op, self._origin(case, phase), devices.describe(self.candidate.device), signature=self.case_count)


def _result(case: Case, phase: Phase, verdict: CaseVerdict, nbytes: int = 0) -> CaseResult:
    direction = "backward" if case.spec.is_backward else phase
    return CaseResult(case.name, case.dtypes, case.size, case.variant, direction, *verdict, nbytes)


def _run_forward(case: Case, implementation: Implementation) -> PreparedCase:
    """Run the case's forward, and leave it ready for its backward."""
    prepared = PreparedCase(case, implementation)
    with implementation.context():
        prepared.forward()
    prepared.generate_grad_outputs()
    return prepared


def _stock_torch_error(case: Case, phase: Phase) -> Exception | None:
    """Return the exception that the case raises with torch's own CPU kernels, if it raises one."""
    if not (case.spec.is_aten or case.spec.is_third_party):
        return None  # torch_npu's operators have no CPU kernel, so that exception would say nothing about the inputs
    try:
        with no_modes():
            prepared = _run_forward(case, Implementation("", devices.CPU))
            if phase == "backward" and prepared.grad_outputs:
                prepared.backward()
    except Exception as error:
        return error
    return None


def _with_latencies(
    results: list[CaseResult], prepared: PreparedCase, implementation: Implementation, field: str
) -> list[CaseResult]:
    """Time each phase that is correct, and return the results with the seconds in `field`."""
    phases: list[Callable[[], Any]] = [prepared.call, prepared.backward]
    with implementation.context():
        latencies: list[Any] = [
            measure_latency(run, implementation.synchronize) if result.is_correct else None
            for result, run in zip(results, phases, strict=False)
        ]
    return [replace(result, **{field: seconds}) for result, seconds in zip(results, latencies, strict=True)]


def _short_message(error: BaseException) -> str:
    """Return one line that says what went wrong.

    A compiler's message starts with a location. Its cause is then on the last line, or in the chained exception.
    """
    line, *rest = str(error).strip().splitlines() or [""]
    if line.endswith(":") and rest:
        line += f" {_short_message(error.__cause__) if error.__cause__ else rest[-1].strip()}"
    return line[:_MAX_MESSAGE_CHARS]
