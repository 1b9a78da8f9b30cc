"""Does the work of `msprobe-lite selftest`: follows the workers, and replaces one that crashes or hangs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msprobe_lite.config.command_options import SelftestOptions
from msprobe_lite.errors import MsprobeError, require_writable
from msprobe_lite.selftest.messages import (
    CannotStart,
    CaseResult,
    CaseStatus,
    DeviceFailed,
    Finished,
    Part,
    Ready,
    Request,
    Started,
)
from msprobe_lite.selftest.process import WorkerProcess
from msprobe_lite.selftest.report import Entry, Report

# Importing torch_npu or a library of kernels can take minutes on a shared file system.
_MIN_START_SECONDS = 300
# It gets the report so far, a line about what is running, and the entry that has just been finished, if one has.
Progress = Callable[[Report, str, Entry | None], None]


def run_selftest(patterns: Sequence[str], options: SelftestOptions, progress: Progress) -> Report:
    """Try the features and the operators that the patterns select, or all of them, and write the report's file.

    Ctrl-C, or a device that cannot be opened again, ends it early. The report then says so, and has the results so far.

    Raises:
        MsprobeError: Nothing could be tried.
    """
    require_writable(options.out, "--out")
    # Trying one operator again must not replace the file of a whole run.
    report = Report(options.out / ("selftest_selected.json" if patterns else "selftest.json"))
    supervisor = _Supervisor(tuple(patterns), options, progress, report)
    try:
        for part in Part:
            while not report.environment or report.remaining(part):
                supervisor.run_worker(part)
        report.stop_reason = ""
    except KeyboardInterrupt:
        if not report.environment:
            raise
        report.stop_reason = "Ctrl-C ended the self-test"
    except MsprobeError as error:
        if not report.environment:
            raise
        report.stop_reason = f"a new process could not start: {error}"
        for entry in report.remaining(*Part):
            if entry.first_crash:  # it has taken the device with it
                entry.cases.append(entry.first_crash)
                entry.is_finished = True
    report.write()
    return report


@dataclass
class _Supervisor:
    patterns: tuple[str, ...]
    options: SelftestOptions
    progress: Progress
    report: Report

    def run_worker(self, part: Part) -> None:
        """Run what remains of a part in a new process, until that is done or the process fails."""
        options = self.options
        finished = [entry.name for entry in self.report.entries.get(part, ()) if entry.is_finished]
        request = Request(
            part, self.patterns, options.device, options.simulate, options.fault, options.library, finished
        )
        self.progress(self.report, "opening the device in a new process", None)
        with WorkerProcess(request) as worker:
            ready = self._wait_until_ready(worker)
            if not self.report.environment:
                changes = {"fault": options.fault, "library": options.library, "only": " ".join(self.patterns)}
                self.report.begin(ready.environment | {key: text for key, text in changes.items() if text}, ready.names)
            for position, entry in enumerate(self.report.remaining(part)):
                if not self._follow(worker, entry, is_first=not position):
                    break

    def _wait_until_ready(self, worker: WorkerProcess) -> Ready:
        seconds = max(self.options.timeout, _MIN_START_SECONDS)
        try:
            message = worker.receive(seconds)
        except TimeoutError:
            raise MsprobeError(f"the device did not open in {seconds} s; raise --timeout if it is only slow") from None
        if isinstance(message, Ready):
            return message
        if isinstance(message, CannotStart):
            raise MsprobeError(message.reason)
        raise MsprobeError(f"cannot load torch or open the device: {worker.describe_end()}")

    def _follow(self, worker: WorkerProcess, entry: Entry, is_first: bool) -> bool:
        """Collect the results of one feature or operator, and return whether the worker can go on."""
        # The file names what is running, in case the whole machine goes down.
        self.report.stop_reason = f"the self-test was killed in {entry.name}"
        self.report.write()
        self.progress(self.report, entry.name, None)
        entry.cases, running = [], Started(entry.name, is_on_device=False)
        while True:
            seconds = max(self.options.timeout, 0 if running.is_on_device else _MIN_START_SECONDS)
            try:
                message = worker.receive(seconds)
            except TimeoutError:
                reason = f"it did not return in {seconds} s; raise --timeout if it is only slow"
                self._finish(entry, _failure(running, CaseStatus.HUNG, reason))
                return False
            match message:
                case Started():
                    running = message
                case CaseResult():
                    entry.cases.append(message)
                case Finished():
                    self._finish(entry)
                    return True
                case _:
                    failed = isinstance(message, DeviceFailed) and f"the device stopped working: {message.reason}"
                    crash = _failure(running, CaseStatus.CRASHED, failed or worker.describe_end())
                    # An earlier kernel may have damaged the memory, so only a crash in a new process counts.
                    if is_first:
                        self._finish(entry, crash)
                    else:
                        entry.first_crash = crash
                    return False

    def _finish(self, entry: Entry, failure: CaseResult | None = None) -> None:
        if failure:
            entry.cases.append(failure)
        elif crash := entry.first_crash:
            message = (
                f"it crashed once, but not in a new process, so an earlier kernel may be the cause: {crash.message}"
            )
            entry.cases.append(CaseResult(CaseStatus.SKIP, crash.case, message))
        entry.is_finished = True
        self.progress(self.report, entry.name, entry)


def _failure(running: Started, status: CaseStatus, reason: str) -> CaseResult:
    if running.is_on_device:
        return CaseResult(status, running.case, reason)
    return CaseResult(CaseStatus.SKIP, running.case, f"outside the kernel, in its reference or its library: {reason}")
