"""Chooses the rule for each output of a call, and rolls the verdicts up."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import msgspec
import torch
from torch import Tensor

from msprobe_lite.bench_functions import NotModelled, reference_for
from msprobe_lite.compare import ties
from msprobe_lite.compare.collectives import judge_members
from msprobe_lite.compare.conventions import Restated, in_torchs_terms
from msprobe_lite.compare.draws import judge_random
from msprobe_lite.compare.exact import judge_exact, judge_unchanged
from msprobe_lite.compare.factorizations import is_free_factor, judge_factor
from msprobe_lite.compare.floating import judge_floating
from msprobe_lite.compare.glance import at_a_glance
from msprobe_lite.compare.habits import habit_in
from msprobe_lite.compare.limits import OutOfMemory, excess_in, is_out_of_memory
from msprobe_lite.compare.numbers import is_inexact, real_dtype
from msprobe_lite.compare.originals import Original, OriginalReplay
from msprobe_lite.compare.outputs import Output, layout_mismatch, outputs_of, spoiled_inputs
from msprobe_lite.compare.overflow import overflow_in
from msprobe_lite.compare.pictures import with_few_pictures
from msprobe_lite.compare.pieces import joined, of_the_whole, parts_of
from msprobe_lite.compare.policy import accepting_known_issues, left_out, tolerance_for, with_standard
from msprobe_lite.compare.replay import CannotJudge, Outcome, Replay, first_line, output_label
from msprobe_lite.compare.sensitivity import Sensitivities
from msprobe_lite.compare.traps import trap_in
from msprobe_lite.operators import kinds
from msprobe_lite.operators.lists import positionwise
from msprobe_lite.operators.names import bare_name, family
from msprobe_lite.operators.releases import takes_either_side
from msprobe_lite.operators.schemas import dtype_named_by, find, with_defaults
from msprobe_lite.operators.unspecified import unspecified_outputs
from msprobe_lite.records.call import Call, leaves
from msprobe_lite.records.policy import Policy
from msprobe_lite.records.result import OutputResult, Result, SkipCause, Status

_DEFAULT_POLICY = Policy()
_PLAIN_DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64, torch.bool}


def check(call: Call, device: torch.device | str = "cpu", policy: Policy = _DEFAULT_POLICY) -> Result:
    """Never raises: a call that cannot be judged is a SKIP with the reason."""
    if skipped := left_out(call, policy.scope):
        return skipped
    if call.share is not None:
        alone = len(call.share.members) == 1
        return (
            check_joined([call], policy)[0]
            if alone
            else Result.skipped(call.op, call.origin, "it needs its other members")
        )
    if call.verdict:
        return accepting_known_issues(call.verdict, policy)
    parts = list(parts_of(call))
    result = joined([or_skipped(part, partial(_best_fit, part, torch.device(device), policy)) for part in parts])
    return accepting_known_issues(_with_misuse(result, parts), policy)


def check_joined(calls: Sequence[Call], policy: Policy = _DEFAULT_POLICY) -> list[Result]:
    """A collective, from its members' shares in the group's order. Never raises."""
    verdicts = cache(partial(judge_members, calls))

    def judged(place: int) -> Result:
        return rolled_up(calls[place], [verdicts()[place]])

    results = (
        left_out(call, policy.scope) or or_skipped(call, partial(judged, place)) for place, call in enumerate(calls)
    )
    return [accepting_known_issues(result, policy) for result in results]


def check_port(
    call: Call, original: Original, autocast: torch.dtype | None, policy: Policy, names: list[str]
) -> Result:
    """A user's function against its original, with `names` for its results. Never raises."""

    def judged() -> Result:
        replay = OriginalReplay(call, original, autocast)
        if (due := sum(label.startswith("output ") for label in replay.wide)) != len(names):
            wrong = OutputResult("", Status.ERROR, "layout", f"it returns {len(names)} values, and its reference {due}")
            return rolled_up(call, [wrong])
        labels = {output_label(position): name for position, name in enumerate(names)}
        verdicts = _deterministic_verdicts(replay, policy)
        return rolled_up(call, [msgspec.structs.replace(v, label=labels.get(v.label, v.label)) for v in verdicts])

    return or_skipped(call, judged)


def or_skipped(call: Call, judged: Callable[[], Result]) -> Result:
    try:
        return judged()
    except (Exception, OutOfMemory) as error:
        return Result.skipped(call.op, call.origin, *_reason_to_skip(error))


def _reason_to_skip(error: Exception | OutOfMemory) -> tuple[str, SkipCause]:
    if isinstance(error, CannotJudge):
        return str(error), error.cause
    if isinstance(error, NotModelled):
        return str(error), SkipCause.NO_REFERENCE
    if isinstance(error, OutOfMemory) or is_out_of_memory(error):
        return "judging it needs more memory than the worker may have", SkipCause.TOO_LARGE
    return f"the check failed ({type(error).__name__}: {first_line(error)})", SkipCause.INTERNAL_ERROR


def _best_fit(call: Call, device: torch.device, policy: Policy) -> Result:
    if call.unrecorded:
        raise CannotJudge(call.unrecorded)
    if excess := excess_in(call):
        raise CannotJudge(excess, SkipCause.TOO_LARGE)
    result = _best_reading(call, device, policy)
    if result.status is Status.ERROR and (habit := habit_in(call)):
        habitual = _best_reading(habit.call, device, policy)
        if habitual.status is not Status.ERROR:
            message = f"{result.message}; {habit.words}"
            return _warning(habitual, message) if habit.excuses else msgspec.structs.replace(result, message=message)
    return result


def _with_misuse(result: Result, parts: list[Call]) -> Result:
    """Add what looks like a mistake of the caller in the arguments of any of the call's parts."""
    if result.skip_cause is SkipCause.TOO_LARGE:
        return result  # the traps would need the memory too
    if not (misuse := trap_in(*parts)):
        return result
    result = msgspec.structs.replace(result, misuse=misuse)
    if result.status in (Status.SKIP, Status.ERROR):
        return msgspec.structs.replace(result, message=f"{result.message}; besides, {misuse}")
    return _warning(result, "; ".join(filter(None, [f"the kernel is right, but {misuse}", result.message])))


def readings_of(call: Call) -> Restated:
    """The call is right if it fits any of them."""
    reference = reference_for(call.op)
    readings = (reference and reference.readings(call.arguments)) or [""]
    return in_torchs_terms(call) or [(call, reading) for reading in readings]


def _best_reading(call: Call, device: torch.device, policy: Policy) -> Result:
    results = []
    for restated, reading in readings_of(call):
        results.append(_check_as(restated, device, policy, reading))
        if results[-1].status is Status.PASS:
            break
    return min(results, key=lambda result: result.status)


def _warning(result: Result, message: str) -> Result:
    first = msgspec.structs.replace(result.outputs[0], status=Status.WARNING, message=message)
    return msgspec.structs.replace(result, status=Status.WARNING, message=message, outputs=(first, *result.outputs[1:]))


def _check_as(call: Call, device: torch.device, policy: Policy, reading: str) -> Result:
    members = call.arguments.get("self") if bare_name(call.op).endswith("_") else None
    if isinstance(members, list) and len(set(members)) < len(members):
        raise CannotJudge("it updates one tensor twice, in an order that is the device's own")
    verdicts = [
        of_the_whole(call, msgspec.structs.replace(verdict, label=relabel(verdict.label)))
        for part, relabel in positionwise(call)
        for verdict in _verdicts(Replay(part, device, reading), policy)
    ]
    for label, count in call.trampled.items():
        message = f"it changed {count:,} elements of the memory beside `{label}`, which are not its to write"
        verdicts.append(OutputResult(label, Status.ERROR, "unchanged", message, outside=count))
    if not verdicts and not _has_specified_values(call):
        raise CannotJudge("it has no output with a specified value", SkipCause.NO_VALUES)
    return rolled_up(call, verdicts, reading)


def _has_specified_values(call: Call) -> bool:
    overload = find(call.op)
    free = unspecified_outputs(call.op, with_defaults(overload, call.arguments) if overload else call.arguments)
    results = (value for position, (_, value) in enumerate(leaves(call.result)) if position not in free)
    return bool(call.changed) or any(value is not None for value in results)


def rolled_up(call: Call, verdicts: list[OutputResult], reading: str = "") -> Result:
    if not verdicts:
        raise CannotJudge("its reference gives a value for none of its outputs", SkipCause.NO_REFERENCE)
    worst = max(verdicts, key=lambda verdict: verdict.status)
    named = len(verdicts) > 1 or worst.label != output_label(0)
    message = f"{worst.label}: {worst.message}" if worst.message and named else worst.message
    if worst.message and (others := sum(verdict.status is worst.status for verdict in verdicts) - 1):
        message += f" (and {others} more output{'s' * (others > 1)})"
    if reading and worst.status is not Status.ERROR:
        message = "; ".join(filter(None, [message, f"it fits the reading that {reading}"]))
    outputs = with_few_pictures(verdicts) if worst.status > Status.PASS else tuple(verdicts)
    return Result(call.op, call.origin, worst.status, message, outputs, rerun=call.rerun)


def _verdicts(replay: Replay, policy: Policy) -> Iterator[OutputResult]:
    call = replay.call
    if kinds.is_random(call.op, replay.arguments):
        verdicts, rest = judge_random(replay)
        yield from _verdicts(Replay(rest, replay.device), policy) if rest else ()
        yield from verdicts
    else:
        yield from _deterministic_verdicts(replay, policy)


def _deterministic_verdicts(replay: Replay, policy: Policy) -> Iterator[OutputResult]:
    exact = kinds.is_exact(replay.call.op, replay.arguments)
    expected = replay.peer if exact else replay.wide
    outputs = list(outputs_of(replay, expected, as_declared=True))
    sensitivities = Sensitivities(replay, [output.label for output in outputs])
    plain = _is_plain(replay, outputs, expected, policy)
    if plain and (passed := at_a_glance(replay, outputs, expected, exact, sensitivities)):
        yield from passed
        return
    outputs = list(outputs_of(replay, expected))
    sensitivities = Sensitivities(replay, [output.label for output in outputs])
    for output in outputs:
        verdict = _judge(replay, output, exact, sensitivities, policy)
        if verdict.status is Status.PASS and policy.standard != "msprobe" and (message := overflow_in(replay, output)):
            verdict = msgspec.structs.replace(verdict, status=Status.WARNING, message=message)
        yield verdict
    for output in spoiled_inputs(replay, expected):
        yield judge_unchanged(replay, output)


def _is_plain(replay: Replay, outputs: list[Output], expected: Outcome, policy: Policy) -> bool:
    """Whether the bound and the exact rule are all that apply."""
    call = replay.call
    if policy.standard == "msprobe" or policy.two_way:
        return False
    if call.changed.keys() - replay.written or ties.in_any_order(replay):
        return False
    if takes_either_side(call.op, call.device.versions, torch.__version__):
        return False
    for output in outputs:
        got, due = output.got, replay.value(expected, output.label)
        if not isinstance(got, Tensor) or output.free is not None or not got.numel() or got.dtype not in _PLAIN_DTYPES:
            return False
        special = is_free_factor(replay, output) or ties.may_tie(replay, output) or tolerance_for(policy, call.op, got)
        if special or layout_mismatch(output, due, due_dtype(replay, output, due)) or due.is_complex():
            return False
    return True


def _judge(replay: Replay, output: Output, exact: bool, sensitivities: Sensitivities, policy: Policy) -> OutputResult:
    expected = replay.value(replay.peer if exact else replay.wide, output.label)
    if mismatch := layout_mismatch(output, expected, due_dtype(replay, output, expected)):
        return output.verdict(Status.ERROR, "layout", mismatch)
    if not isinstance(output.got, Tensor):
        right = output.got in (expected, replay.value(replay.peer, output.label))
        message = "" if right else f"got {output.got!r}, expected {expected!r}"
        return output.verdict(Status.PASS if right else Status.ERROR, "exact", message)
    if output.got.numel() == 0:
        return output.verdict(Status.PASS, "layout")
    if is_free_factor(replay, output):
        return judge_factor(replay, output)
    if ties.may_tie(replay, output):
        return ties.judge_indices(replay, output)
    if ties.in_any_order(replay):
        ordered = output.got.sort(replay.arguments["dim"], descending=replay.arguments["largest"]).values
        in_order = replace(replay.call, arguments=replay.call.arguments | {"sorted": True})
        return judge_exact(Replay(in_order, replay.device), replace(output, got=ordered))
    tolerance = tolerance_for(policy, replay.call.op, output.got)
    if is_inexact(output.got.dtype) and (tolerance or not exact):
        verdict = judge_floating(replay, output, sensitivities, tolerance, exact)
    else:
        verdict = judge_exact(replay, output)
    return with_standard(verdict, policy, replay, output, exact)


def due_dtype(replay: Replay, output: Output, expected: object) -> torch.dtype | None:
    """None where the dtype is the device's own choice, as it is for saved statistics."""
    got = output.got
    if not isinstance(got, Tensor) or not isinstance(expected, Tensor):
        return None
    if family(replay.call.op) in kinds.NPU_CASTS:
        return dtype_named_by(replay.arguments["dtype"])
    if not is_inexact(expected.dtype):
        # Our own references do not say how wide an integer is.
        return None if replay.has_reference and not is_inexact(got.dtype) else expected.dtype
    if not replay.is_one_kernel and is_inexact(got.dtype):
        return None  # autocast has other lists on each device
    inputs = {snapshot.dtype for snapshot in replay.tensors.values() if is_inexact(snapshot.dtype)}
    narrowest = min(inputs, key=lambda dtype: real_dtype(dtype).itemsize, default=got.dtype)
    if is_inexact(got.dtype) and output.label != output_label(0):
        return narrowest if real_dtype(got.dtype).itemsize < real_dtype(narrowest).itemsize else None
    # Where all is of one dtype there is no promotion to get wrong, and the native run can be saved.
    if inputs == {got.dtype} and got.is_complex() == expected.is_complex() and not replay.arguments.get("dtype"):
        return None
    native = replay.native and replay.native.get(output.label)
    if isinstance(native, Tensor):
        return native.dtype
    return None if is_inexact(got.dtype) else narrowest
