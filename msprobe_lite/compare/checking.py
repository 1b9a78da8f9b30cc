"""Chooses the rule for each output of a call, and rolls the verdicts up."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import msgspec
import torch
from torch import Tensor

from msprobe_lite.bench_functions import reference_for
from msprobe_lite.compare import ties
from msprobe_lite.compare.collectives import judge_members
from msprobe_lite.compare.conventions import Restated, in_torchs_terms
from msprobe_lite.compare.draws import DROPOUTS, judge_dropout_layout, judge_random, scaling_of_dropout
from msprobe_lite.compare.exact import judge_exact, judge_unchanged
from msprobe_lite.compare.factorizations import is_free_factor, judge_factor
from msprobe_lite.compare.floating import judge_floating
from msprobe_lite.compare.gaps import cause_of, reason_to_skip, until_failure
from msprobe_lite.compare.glance import at_a_glance
from msprobe_lite.compare.habits import habit_in
from msprobe_lite.compare.layouts import MetaReplay, due_dtype, judge_count, judge_layout, without_values
from msprobe_lite.compare.limits import OutOfMemory, excess_in
from msprobe_lite.compare.numbers import is_inexact
from msprobe_lite.compare.originals import Original, OriginalReplay
from msprobe_lite.compare.outputs import Output, layout_mismatch, outputs_of, spoiled_inputs
from msprobe_lite.compare.overflow import overflow_in
from msprobe_lite.compare.pictures import with_few_pictures
from msprobe_lite.compare.pieces import joined, of_the_whole, parts_of
from msprobe_lite.compare.policy import accepting_known_issues, left_out, tolerance_for, with_standard
from msprobe_lite.compare.replay import CannotJudge, Outcome, Replay, output_label
from msprobe_lite.compare.sensitivity import Sensitivities
from msprobe_lite.compare.traps import trap_in
from msprobe_lite.operators import kinds
from msprobe_lite.operators.lists import positionwise
from msprobe_lite.operators.names import bare_name, family
from msprobe_lite.operators.releases import takes_either_side
from msprobe_lite.operators.schemas import find, with_defaults
from msprobe_lite.operators.unspecified import unspecified_outputs
from msprobe_lite.records.call import Call, leaves
from msprobe_lite.records.policy import Policy
from msprobe_lite.records.result import OutputResult, Result, SkipCause, Status

# Judges a call, or one position of a call on lists, under one reading.
Rules = Callable[[Call, str], Iterable[OutputResult]]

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
    parts = list(parts_of(call))
    result = call.verdict or joined(
        [or_skipped(part, partial(_judge_values, part, torch.device(device), policy)) for part in parts]
    )
    if _has_unjudged_layouts(call, result):
        layout = or_skipped(call, lambda: _best_fit(without_values(call), _layout_verdicts))
        # A right layout says nothing of the values.
        result = joined([layout, result]) if layout.status is Status.ERROR else result
    result = _with_misuse(result, [*parts, replace(call, arguments=call.outline)])
    return accepting_known_issues(result, policy, call)


def check_joined(calls: Sequence[Call], policy: Policy = _DEFAULT_POLICY) -> list[Result]:
    """A collective, from its members' shares in the group's order. Never raises."""
    verdicts = cache(partial(judge_members, calls))

    def judged(place: int) -> Result:
        return rolled_up(calls[place], [verdicts()[place]])

    results = (
        left_out(call, policy.scope) or or_skipped(call, partial(judged, place)) for place, call in enumerate(calls)
    )
    return [accepting_known_issues(result, policy, call) for result, call in zip(results, calls, strict=True)]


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
        verdicts = until_failure("", partial(_deterministic_verdicts, replay, policy))
        return rolled_up(call, [msgspec.structs.replace(v, label=labels.get(v.label, v.label)) for v in verdicts])

    return or_skipped(call, judged)


def or_skipped(call: Call, judged: Callable[[], Result]) -> Result:
    try:
        return judged()
    except (Exception, OutOfMemory) as error:
        return Result.skipped(call.op, call.origin, *reason_to_skip(error))


def _has_unjudged_layouts(call: Call, result: Result) -> bool:
    """Whether the record describes outputs that the rules for values have not seen."""
    if result.status is Status.ERROR or not (call.outline or (call.arguments and call.result is not None)):
        return False
    if result.status is Status.SKIP or not call.pieces or call.result is None:
        return result.status is Status.SKIP
    seen = {whole.label for piece in call.pieces for whole in piece.wholes.values()}
    labels = {output_label(position) for position, _ in enumerate(leaves(call.result))}
    return not labels <= seen


def _judge_values(call: Call, device: torch.device, policy: Policy) -> Result:
    if call.unrecorded:
        raise CannotJudge(call.unrecorded)
    if excess := excess_in(call):
        raise CannotJudge(excess, SkipCause.TOO_LARGE)
    members = call.arguments.get("self") if bare_name(call.op).endswith("_") else None
    if isinstance(members, list) and len(set(members)) < len(members):
        raise CannotJudge("it updates one tensor twice, in an order that is the device's own")
    return _best_fit(call, lambda part, reading: _verdicts(Replay(part, device, reading), policy))


def _best_fit(call: Call, rules: Rules) -> Result:
    result = _best_reading(call, rules)
    if result.status is not Status.ERROR:
        return result
    # A habit is only a guess, so the error stands if the guess cannot be judged.
    with contextlib.suppress(Exception, OutOfMemory):
        if (habit := habit_in(call)) and (habitual := _best_reading(habit.call, rules)).status is not Status.ERROR:
            message = f"{result.message}; {habit.words}"
            return _warning(habitual, message) if habit.excuses else msgspec.structs.replace(result, message=message)
    return result


def _with_misuse(result: Result, parts: list[Call]) -> Result:
    """Add what looks like a mistake of the caller in the arguments of any of the call's parts."""
    # The traps read values, so a call that is too large to replay is left to its outline.
    if not (misuse := trap_in(*(parts[-1:] if result.skip_cause is SkipCause.TOO_LARGE else parts))):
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


def _best_reading(call: Call, rules: Rules) -> Result:
    results = []
    for restated, reading in readings_of(call):
        results.append(_check_as(restated, rules, reading))
        if results[-1].status is Status.PASS:
            break
    return min(results, key=lambda result: result.status)


def _warning(result: Result, message: str) -> Result:
    first = msgspec.structs.replace(result.outputs[0], status=Status.WARNING, message=message)
    return msgspec.structs.replace(result, status=Status.WARNING, message=message, outputs=(first, *result.outputs[1:]))


def _check_as(call: Call, rules: Rules, reading: str) -> Result:
    verdicts = [
        of_the_whole(call, msgspec.structs.replace(verdict, label=relabel(verdict.label)))
        for part, relabel in positionwise(call)
        for verdict in until_failure("", partial(rules, part, reading))
    ]
    # Without a reference, nothing says which memory the operator may write.
    is_known = {SkipCause.NO_REFERENCE, SkipCause.DROPOUT}.isdisjoint(map(cause_of, verdicts))
    for label, count in call.trampled.items() if is_known else ():
        message = f"it changed {count:,} elements of the memory beside `{label}`, which are not its to write"
        verdicts.append(OutputResult(label, Status.ERROR, "unchanged", message, outside=count))
    if not verdicts and not _has_specified_values(call):
        raise CannotJudge("it has no output with a specified value", SkipCause.NO_VALUES)
    return rolled_up(call, verdicts, reading)


def _has_specified_values(call: Call) -> bool:
    overload = find(call.op)
    free = unspecified_outputs(call.op, with_defaults(overload, call.arguments) if overload else call.arguments)
    returned = {position for position, (_, value) in enumerate(leaves(call.result)) if value is not None}
    return bool(call.changed or returned - free or (call.pieces and not returned))


def rolled_up(call: Call, verdicts: list[OutputResult], reading: str = "") -> Result:
    if not verdicts:
        raise CannotJudge("its reference gives a value for none of its outputs", SkipCause.NO_REFERENCE)
    worst = max(verdicts, key=lambda verdict: verdict.status)
    gaps = [(verdict.message, cause) for verdict in verdicts if (cause := cause_of(verdict))]
    reason, cause = max(gaps, key=lambda gap: gap[1] is SkipCause.INTERNAL_ERROR, default=("", SkipCause.OTHER))
    if gaps and worst.status <= Status.PASS:
        raise CannotJudge(reason, cause)
    verdicts = [verdict for verdict in verdicts if verdict.label or not cause_of(verdict)]
    named = len(verdicts) > 1 or worst.label != output_label(0)
    message = f"{worst.label}: {worst.message}" if worst.message and named else worst.message
    if worst.message and (others := sum(verdict.status is worst.status for verdict in verdicts) - 1):
        message += f" (and {others} more output{'s' * (others > 1)})"
    if reading and worst.status is not Status.ERROR:
        message = "; ".join(filter(None, [message, f"it fits the reading that {reading}"]))
    outputs = with_few_pictures(verdicts) if worst.status > Status.PASS else tuple(verdicts)
    return Result(call.op, call.origin, worst.status, message, outputs, rerun=call.rerun, skip_cause=cause)


def _verdicts(replay: Replay, policy: Policy) -> Iterator[OutputResult]:
    call = replay.call
    if kinds.is_random(call.op, replay.arguments):
        if rest := scaling_of_dropout(replay):
            yield from until_failure("", lambda: _verdicts(Replay(rest, replay.device), policy))
        yield from judge_random(replay)
    else:
        yield from _deterministic_verdicts(replay, policy)


def _layout_verdicts(call: Call, reading: str) -> Iterator[OutputResult]:
    replay = MetaReplay(call, reading)
    if family(call.op) in DROPOUTS and kinds.is_random(call.op, replay.arguments):
        yield from judge_dropout_layout(replay)
        return
    expected = replay.peer if kinds.is_exact(call.op, replay.arguments) else replay.wide
    yield from judge_count(replay, expected)
    for output in outputs_of(replay, expected, as_declared=True):
        # The result shows the shape of a written argument, which an outline has as it was before the call.
        if output.label not in replay.tensors:
            yield judge_layout(replay, output, expected) or output.verdict(Status.PASS, "layout")


def _deterministic_verdicts(replay: Replay, policy: Policy) -> Iterator[OutputResult]:
    exact = kinds.is_exact(replay.call.op, replay.arguments)
    expected = replay.peer if exact else replay.wide
    yield from judge_count(replay, expected)
    # This is only a shortcut. Whatever makes it raise is met again by the full rules, for one output at a time.
    passed = None
    with contextlib.suppress(Exception):
        outputs = list(outputs_of(replay, expected, as_declared=True))
        if _is_plain(replay, outputs, expected, policy):
            sensitivities = Sensitivities(replay, [output.label for output in outputs])
            passed = at_a_glance(replay, outputs, expected, exact, sensitivities)
    if passed:
        yield from passed
        return
    outputs = list(outputs_of(replay, expected))
    sensitivities = Sensitivities(replay, [output.label for output in outputs])
    for output in outputs:
        yield from until_failure(
            output.label, partial(_judge_with_overflow, replay, output, exact, sensitivities, policy)
        )
    for output in spoiled_inputs(replay, expected):
        yield judge_unchanged(replay, output)


def _judge_with_overflow(
    replay: Replay, output: Output, exact: bool, sensitivities: Sensitivities, policy: Policy
) -> Iterator[OutputResult]:
    verdict = _judge(replay, output, exact, sensitivities, policy)
    if verdict.status is Status.PASS and policy.standard != "msprobe" and (message := overflow_in(replay, output)):
        verdict = msgspec.structs.replace(verdict, status=Status.WARNING, message=message)
    yield verdict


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
    outcome = replay.peer if exact else replay.wide
    if wrong := judge_layout(replay, output, outcome):
        return wrong
    if not isinstance(output.got, Tensor):
        expected = replay.value(outcome, output.label)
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
