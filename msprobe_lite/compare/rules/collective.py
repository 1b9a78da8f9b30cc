"""Checks a collective: each member must have received what the inputs of all the members give."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import chain, islice
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from msprobe_lite.compare.diagnosis.messages import format_value
from msprobe_lite.compare.floats import equal_nan, is_float_or_complex, round_to, to_fp64, ulp, unit_roundoff
from msprobe_lite.compare.replay.operator import output_label
from msprobe_lite.errors import CannotCheck
from msprobe_lite.operators.collectives import RECEIVES_FROM_EACH, SENDS_TO_EACH, UNKNOWN_REDUCTION
from msprobe_lite.operators.slicing.budget import rotating_spans
from msprobe_lite.records.call import Call, torch_name
from msprobe_lite.records.metadata import CollectivePart
from msprobe_lite.records.result import OutputResult, RuleName, Status

# Each reduces the members' inputs, which are stacked along the first axis.
_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sum": lambda inputs: inputs.any(0) if inputs.dtype == torch.bool else inputs.sum(0, dtype=inputs.dtype),
    "avg": lambda inputs: inputs.mean(0),
    "product": lambda inputs: inputs.all(0) if inputs.dtype == torch.bool else inputs.prod(0, dtype=inputs.dtype),
    "min": lambda inputs: inputs.amin(0),
    "max": lambda inputs: inputs.amax(0),
    "band": lambda inputs: reduce(torch.bitwise_and, inputs),
    "bor": lambda inputs: reduce(torch.bitwise_or, inputs),
    "bxor": lambda inputs: reduce(torch.bitwise_xor, inputs),
}

# By member, and then by segment: the sampled elements that each sent.
_Sent = list[Sequence[Tensor]]


class _Expected(NamedTuple):
    """What one member should have received."""

    values: Tensor
    # The allowed error of each element. None if they must be exact.
    allowed: Tensor | None = None


class _Comparison(NamedTuple):
    """The verdict on each member and the values that it should have received, assuming one reduction."""

    reduction: str
    verdicts: list[OutputResult]
    expected: list[Tensor]

    @property
    def wrong_elements(self) -> int:
        """The total over all members."""
        return sum(verdict.outside for verdict in self.verdicts)

    def verdicts_with_note(self, note: str) -> list[OutputResult]:
        """Return the verdicts, with the note added to those that have wrong elements."""
        return [replace(each, message=f"{each.message}; {note}") if each.outside else each for each in self.verdicts]


def check_members(calls: Sequence[Call]) -> list[OutputResult]:
    """Return the verdict on each member's output. The calls and the verdicts are in the group's order."""
    collective = _common_description(calls)
    if collective.pattern == "all_to_all":
        _require_fitting_segments(calls)
    sent = [_sent_segments(call, collective) for call in calls]
    if collective.reduction == UNKNOWN_REDUCTION:
        comparison = _best_reduction(calls, sent, collective)
        note = f"this torch does not reveal the reduction, and `{comparison.reduction}` fits best"
        verdicts = comparison.verdicts_with_note(note)
    else:
        comparison = _compare(calls, sent, collective)
        verdicts = comparison.verdicts
        if collective.reduction and comparison.wrong_elements:
            best = _best_reduction(calls, sent, collective)
            # A perfect fit also shows that the records are of one collective.
            if not best.wrong_elements:
                note = f"it computed `{best.reduction}`, and was asked for `{collective.reduction}`"
                return comparison.verdicts_with_note(note)
    if len(calls) > 1 and _may_be_mismatched(calls, comparison):
        raise CannotCheck("its members' records hardly fit each other, and may be of different collectives")
    return verdicts


def _common_description(calls: Sequence[Call]) -> CollectivePart:
    """Return what the members say the collective does. It is enough that one of them knows the reduction."""
    parts = [call.collective for call in calls if call.collective]
    known = next((part for part in parts if part.reduction != UNKNOWN_REDUCTION), parts[0])
    if any(call.collective not in (known, replace(known, reduction=UNKNOWN_REDUCTION)) for call in calls):
        raise CannotCheck("its members disagree on what it does")
    return known


def _require_fitting_segments(calls: Sequence[Call]) -> None:
    """Raise CannotCheck unless each member expects the dtype and the lengths that the others send it."""
    if len({call.arguments["sent"].dtype for call in calls}) > 1:
        raise CannotCheck("its members disagree on its dtype")
    for member, call in enumerate(calls):
        expected = [other.arguments["sent_lengths"][member] for other in calls]
        if call.result is not None and list(call.arguments["heard_lengths"]) != expected:
            raise CannotCheck("its members disagree on the lengths of its segments")


def _sent_segments(call: Call, collective: CollectivePart) -> Sequence[Tensor]:
    lengths = [min(length, collective.count) for length in call.arguments["sent_lengths"]]
    return list(call.arguments["sent"].tensor().split(lengths))


def _best_reduction(calls: Sequence[Call], sent: _Sent, collective: CollectivePart) -> _Comparison:
    """Return the comparison under the reduction that leaves the fewest elements wrong."""
    reductions = _possible_reductions(sent[0][0].dtype)
    comparisons = (_compare(calls, sent, replace(collective, reduction=name)) for name in reductions)
    return min(comparisons, key=lambda comparison: comparison.wrong_elements)


def _possible_reductions(dtype: torch.dtype) -> tuple[str, ...]:
    if dtype.is_complex:
        return ("sum", "avg")
    return ("sum", "max", "min", "product", *(("avg",) if dtype.is_floating_point else ("band", "bor", "bxor")))


def _compare(calls: Sequence[Call], sent: _Sent, collective: CollectivePart) -> _Comparison:
    if collective.pattern in SENDS_TO_EACH:
        expected = [_expected_for(member, sent, collective) for member in range(len(calls))]
    else:
        expected = [_expected_for(0, sent, collective)] * len(calls)
    verdicts = [_check_member(call, member, expected[member], collective) for member, call in enumerate(calls)]
    return _Comparison(collective.reduction, verdicts, [each.values for each in expected])


def _expected_for(member: int, sent: _Sent, collective: CollectivePart) -> _Expected:
    inputs, reduction = [segments[member] for segments in sent], collective.reduction
    if collective.pattern in RECEIVES_FROM_EACH:
        return _Expected(torch.cat(inputs))
    if collective.pattern == "broadcast":
        return _Expected(inputs[collective.root])
    dtype, stacked = inputs[0].dtype, to_fp64(torch.stack(inputs))
    if reduction not in _REDUCTIONS or (reduction == "avg" and not is_float_or_complex(dtype)):
        raise CannotCheck(f"there is no rule for the reduction `{reduction}` of {torch_name(dtype)}")
    values = _REDUCTIONS[reduction](stacked)
    if not is_float_or_complex(dtype):
        return _Expected(values)
    if reduction in ("min", "max"):
        return _Expected(values, torch.where(stacked.isnan().any(0), math.inf, 0))  # backends differ on NaN
    # A ring rounds its running total at each member, and no total is larger than the sum of the magnitudes.
    size = values.abs() if reduction == "product" else _REDUCTIONS[reduction](stacked.abs())
    roundings = min(len(inputs), 4 * math.sqrt(len(inputs))) + 1
    one_rounding = unit_roundoff(dtype) * size + ulp(size * 0, dtype)
    allowed = 2 * ulp(values.abs().nan_to_num(0), dtype) + roundings * one_rounding
    # Whether a running total overflows depends on the order.
    may_overflow = ~round_to(stacked.abs().sum(0), dtype).isfinite() & values.isfinite()
    return _Expected(values, allowed.masked_fill(may_overflow, math.inf))


def _check_member(call: Call, member: int, expected: _Expected, collective: CollectivePart) -> OutputResult:
    verdict = partial(OutputResult, output_label(0), rule=RuleName.COLLECTIVE)
    if collective.pattern == "reduce" and member != collective.root:
        return verdict(Status.PASS, message="only its root has an output")
    if call.result is None:
        return verdict(Status.SKIP, message="its output was not known to be ready while we could read it")
    got, (values, allowed), lengths = call.result.tensor(), expected, call.arguments["heard_lengths"]
    verdict = partial(verdict, dtype=torch_name(got.dtype), shape=(sum(lengths),))
    if got.shape != values.shape:
        return verdict(Status.SKIP, message="its members disagree on the lengths of its segments")
    wrong = ~equal_nan(got, values)
    if allowed is not None:
        is_unspecified = allowed.isinf() & ~(values.isinf() & got.isfinite())
        wrong &= ~((to_fp64(got) - values).abs() <= allowed) & ~is_unspecified
    if not wrong.any():
        return verdict(Status.PASS)
    first, count = int(wrong.byte().argmax()), int(wrong.sum())
    source = "" if collective.pattern in RECEIVES_FROM_EACH else f" from its {len(collective.members):,} members"
    message = (
        f"{count:,} of {len(got):,} checked elements {'is' if count == 1 else 'are'} off, "
        f"first at {_describe_position(first, lengths, collective)}: "
        f"got {format_value(to_fp64(got)[first])}, expected {format_value(to_fp64(values)[first])}"
        f"{source}{_likely_cause(got, values, wrong)}"
    )
    return verdict(Status.ERROR, message=message, outside=count)


def _may_be_mismatched(calls: Sequence[Call], comparison: _Comparison) -> bool:
    """Return whether the calls may belong to different collectives.

    The ranks' calls are matched by counting within a step, which fails if the ranks disagree on their steps.
    """
    sequences = {call.arguments.get("sequence") for call in calls}
    if len(sequences) == 1 and None not in sequences:
        return False
    members = zip(calls, comparison.verdicts, comparison.expected, strict=True)
    received = [(call.result.tensor(), verdict, expected) for call, verdict, expected in members if call.result]
    mostly_wrong = sum(2 * verdict.outside > len(got) for got, verdict, _ in received)
    if mostly_wrong < max(sum(len(expected) > 0 for expected in comparison.expected) - 1, 1):
        return False
    # The expected values, even in another order, can only have come from this collective.
    got, _, expected = zip(*received, strict=True)
    return not _is_reordering(torch.cat(got), torch.cat(expected))


def _is_reordering(got: Tensor, expected: Tensor) -> bool:
    """Return whether `got` holds the expected values, up to their order and their rounding."""
    if got.is_complex() or got.shape != expected.shape:
        return False
    one, other = to_fp64(got).sort().values, to_fp64(expected).sort().values
    if not got.is_floating_point():
        return torch.equal(one, other)
    return bool((one - other).abs().max() <= 4 * unit_roundoff(got.dtype) * other.abs().max())


def _describe_position(position: int, lengths: list[int], collective: CollectivePart) -> str:
    """Return where an element of the sample lies in the full segments."""
    for rank, length in zip(collective.members, lengths, strict=False):
        if position < min(length, collective.count):
            index = next(islice(chain(*rotating_spans(length, collective.count, collective.seed)), position, None))
            return f"[{index}] of what rank {rank} sent" if collective.pattern in RECEIVES_FROM_EACH else f"[{index}]"
        position -= min(length, collective.count)
    raise CannotCheck("its lengths do not fit its elements")


def _likely_cause(got: Tensor, expected: Tensor, wrong: Tensor) -> str:
    if not to_fp64(got)[wrong].any():
        return "; they are all zero"
    return "; the right values are there, in another order" if _is_reordering(got, expected) else ""
