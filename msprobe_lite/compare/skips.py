"""Turns exceptions into SKIPs, so that an output which cannot be checked does not hide another that is wrong."""

from collections.abc import Callable, Iterator

from msgspec import structs

from msprobe_lite.bench_functions.results import NotModelled
from msprobe_lite.compare.replay.operator import skip_cause_of
from msprobe_lite.errors import CannotCheck, SkipCause
from msprobe_lite.records.call import Call
from msprobe_lite.records.result import OutputResult, Result, Status
from msprobe_lite.util.memory import OutOfMemory, is_out_of_memory
from msprobe_lite.util.text import first_line


class SkippedOutput(OutputResult, frozen=True):
    """The verdict on an output that could not be checked. Without a label, it stands for all remaining outputs.

    It exists only until the verdicts are merged, when the cause moves to `Result.skip_cause`.
    """

    cause: SkipCause = SkipCause.OTHER

    def without_cause(self) -> OutputResult:
        """Return the plain record that a `Result` holds."""
        *fields, _ = structs.astuple(self)
        return OutputResult(*fields)


def skip_on_error(call: Call, run_check: Callable[[], Result]) -> Result:
    """Return the result of `run_check`, or a SKIP with the reason if it raises."""
    try:
        return run_check()
    except (Exception, OutOfMemory) as error:
        return Result.skipped(call.op, call.origin, *_skip_reason(error))


def collect_verdicts(verdicts: Iterator[OutputResult], label: str = "") -> list[OutputResult]:
    """Run a generator of verdicts. If it raises, keep what it has yielded, and add a `SkippedOutput` with `label`."""
    collected: list[OutputResult] = []
    try:
        collected.extend(verdicts)
    except (Exception, OutOfMemory) as error:
        reason, cause = _skip_reason(error)
        # No rule decided, so reports show the cause in the rule's column.
        collected.append(SkippedOutput(label, Status.SKIP, cause.value, reason, cause=cause))
    return collected


def _skip_reason(error: Exception | OutOfMemory) -> tuple[str, SkipCause]:
    if isinstance(error, CannotCheck):
        return str(error), error.cause
    if isinstance(error, NotModelled):
        return str(error), skip_cause_of(error)
    if is_out_of_memory(error):
        return "checking it needs more memory than the worker may have", SkipCause.TOO_LARGE
    return f"the check failed ({type(error).__name__}: {first_line(error)})", SkipCause.INTERNAL_ERROR
