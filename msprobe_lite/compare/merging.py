"""Merges the verdicts on a call's outputs and slices into one `Result`. The worst verdict decides."""

from msgspec import structs

from msprobe_lite.compare.diagnosis.plot_data import limit_plot_data
from msprobe_lite.compare.replay.operator import output_label
from msprobe_lite.compare.skips import SkippedOutput
from msprobe_lite.errors import CannotCheck, SkipCause
from msprobe_lite.records.call import Call
from msprobe_lite.records.result import OutputResult, Result, Status


def merge_outputs(call: Call, verdicts: list[OutputResult], variant: str = "") -> Result:
    """Return the verdict on a call, given those on its outputs and the name of the variant that was checked.

    Raises:
        CannotCheck: If there is no verdict, or if an output was skipped and none is an error or a Warning.
    """
    if not verdicts:
        raise CannotCheck("its reference gives a value for none of its outputs", SkipCause.NO_REFERENCE)
    worst, cause = max(verdicts, key=lambda verdict: verdict.status), SkipCause.OTHER
    if skipped := [verdict for verdict in verdicts if isinstance(verdict, SkippedOutput)]:
        main = max(skipped, key=lambda verdict: verdict.cause is SkipCause.INTERNAL_ERROR)
        if worst.status <= Status.PASS:
            raise CannotCheck(main.message, main.cause)
        cause = main.cause
        verdicts = [
            verdict.without_cause() if isinstance(verdict, SkippedOutput) else verdict
            for verdict in verdicts
            if verdict.label or not isinstance(verdict, SkippedOutput)
        ]
    message = _message_of(worst, verdicts)
    if variant and worst.status is not Status.ERROR:
        message = "; ".join(filter(None, [message, f"it matches the variant in which {variant}"]))
    outputs = limit_plot_data(verdicts) if worst.status > Status.PASS else tuple(verdicts)
    return Result(call.op, call.origin, worst.status, message, outputs, rerun=call.rerun, skip_cause=cause)


def merge_again(call: Call, result: Result, outputs: list[OutputResult]) -> Result:
    """Return the verdict on a call that has only `outputs`, which are some of those of `result`, perhaps relabelled.

    Raises:
        CannotCheck: As `merge_outputs` does.
    """

    def restore_cause(output: OutputResult) -> OutputResult:
        # Only an error or a Warning can include outputs that could not be checked.
        was_skipped = output.status is Status.SKIP and result.status > Status.PASS
        return SkippedOutput(**structs.asdict(output), cause=result.skip_cause) if was_skipped else output

    return merge_outputs(call, [restore_cause(output) for output in outputs])


def merge_slices(results: list[Result]) -> Result:
    """Return the result of the worst slice, with the worst verdict on each output.

    If a slice was skipped and none is an error or a Warning, the call is a SKIP.
    """
    if len(results) == 1:
        return results[0]
    worst = max(results, key=lambda result: (result.status, sum(output.outside for output in result.outputs)))
    gaps = [result for result in results if _has_gap(result)]
    gap = max(gaps, key=lambda result: result.skip_cause is SkipCause.INTERNAL_ERROR, default=None)
    if gap is not None and worst.status <= Status.PASS:
        return gap
    outputs: dict[str, OutputResult] = {}
    for verdict in (verdict for result in results for verdict in result.outputs):
        outputs[verdict.label] = max(outputs.get(verdict.label, verdict), verdict, key=_severity)
    return structs.replace(worst, outputs=tuple(outputs.values()), skip_cause=(gap or worst).skip_cause)


def as_warning(result: Result, message: str) -> Result:
    """Return the result as a Warning with this message, which its first output also gets."""
    first = structs.replace(result.outputs[0], status=Status.WARNING, message=message)
    return structs.replace(result, status=Status.WARNING, message=message, outputs=(first, *result.outputs[1:]))


def _message_of(worst: OutputResult, verdicts: list[OutputResult]) -> str:
    """Return the worst output's message, with its label unless it is the call's only result."""
    if not worst.message:
        return ""
    needs_label = len(verdicts) > 1 or worst.label != output_label(0)
    message = f"{worst.label}: {worst.message}" if needs_label else worst.message
    others = sum(verdict.status is worst.status for verdict in verdicts) - 1
    return f"{message} (and {others} more output{'s' * (others > 1)})" if others else message


def _has_gap(result: Result) -> bool:
    if result.skip_cause is SkipCause.OTHER:
        return result.status is Status.SKIP
    return result.skip_cause is not SkipCause.NO_VALUES


def _severity(verdict: OutputResult) -> tuple[int, int, float]:
    return verdict.status, verdict.outside, verdict.bound_used or 0.0
