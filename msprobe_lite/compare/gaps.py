"""Turns an exception into the reason for a SKIP, so that one output that cannot be judged does not hide another."""

from collections.abc import Callable, Iterable

from msprobe_lite.bench_functions import NotModelled
from msprobe_lite.compare.limits import OutOfMemory, is_out_of_memory
from msprobe_lite.compare.replay import CannotJudge, cause_of_refusal, first_line
from msprobe_lite.records.result import OutputResult, SkipCause, Status

_CAUSES = {cause.value: cause for cause in SkipCause}


def reason_to_skip(error: Exception | OutOfMemory) -> tuple[str, SkipCause]:
    if isinstance(error, CannotJudge):
        return str(error), error.cause
    if isinstance(error, NotModelled):
        return str(error), cause_of_refusal(error)
    if isinstance(error, OutOfMemory) or is_out_of_memory(error):
        return "judging it needs more memory than the worker may have", SkipCause.TOO_LARGE
    return f"the check failed ({type(error).__name__}: {first_line(error)})", SkipCause.INTERNAL_ERROR


def gap(label: str, reason: str, cause: SkipCause) -> OutputResult:
    """Return the verdict on an output that could not be judged. Its `rule` holds the cause."""
    return OutputResult(label, Status.SKIP, cause.value, reason)


def cause_of(verdict: OutputResult) -> SkipCause | None:
    """Return the cause if the verdict is a gap."""
    return _CAUSES.get(verdict.rule) if verdict.status is Status.SKIP else None


def until_failure(label: str, judge: Callable[[], Iterable[OutputResult]]) -> list[OutputResult]:
    """Return the verdicts that `judge` gives. If it raises, they are kept, and a gap follows them."""
    verdicts: list[OutputResult] = []
    try:
        verdicts.extend(judge())
    except (Exception, OutOfMemory) as error:
        verdicts.append(gap(label, *reason_to_skip(error)))
    return verdicts
