"""The rules for outputs that have one correct value: data movement, casts, integers and comparisons."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from msprobe_lite.compare.batched_read import BatchedRead
from msprobe_lite.compare.context import CheckContext
from msprobe_lite.compare.diagnosis.messages import describe_mismatch, worst_index
from msprobe_lite.compare.diagnosis.patterns import Mismatch, append_likely_cause
from msprobe_lite.compare.diagnosis.plot_data import plot_data_for
from msprobe_lite.compare.floats import equal_nan, is_float_or_complex, max_finite, to_fp64
from msprobe_lite.compare.outputs import Output
from msprobe_lite.compare.replay.operator import Replay
from msprobe_lite.compare.rules.base import Deferred, Rule, suits_fast_path
from msprobe_lite.compare.rules.exports import ExpectedValues
from msprobe_lite.compare.rules.indices import is_unsorted
from msprobe_lite.compare.rules.scatter import duplicate_targets, matches_any_source
from msprobe_lite.compare.standards.verdict import defer_standard_if_equal, with_standard
from msprobe_lite.compare.tolerance.device_modes import saturation_switch
from msprobe_lite.operators.spec import OpFlag, OpKind
from msprobe_lite.records.result import OutputResult, RuleName, Status

# The names that casts give to the argument which they convert.
_CAST_SOURCES = ("src", "self", "input", "grad")


class ExactRule(Rule):
    """Requires every element to equal the peer's, except where correct devices differ."""

    name = RuleName.EXACT

    def applies(self, context: CheckContext, output: Output) -> bool:
        """Return True, since this is the rule for every output that no other rule takes."""
        return True

    def check(self, context: CheckContext, output: Output) -> OutputResult:
        """Return the verdict, with the figures of upstream's standard."""
        return with_standard(context, output, _compare(context.replay, output))

    def quick_check(self, context: CheckContext, output: Output, batch: BatchedRead) -> Deferred | None:
        """Pass the output if it equals the peer's."""
        if not suits_fast_path(context, output):
            return None
        differs = batch.defer_differs(output.got, _expected(context.replay, output))
        is_float_cast = is_float_or_complex(output.got.dtype) and context.replay.spec.kind is OpKind.CAST
        largest = batch.defer(output.got.abs().max()) if is_float_cast else lambda: 0
        add_standard = defer_standard_if_equal(context, output, batch)

        def verdict() -> OutputResult | None:
            if differs() or largest() == math.inf:  # an overflow may begin in a cast, which is a Warning
                return None
            return add_standard(output.verdict(Status.PASS, self.name))

        return verdict

    def export(self, context: CheckContext, output: Output, *, allow_warnings: bool) -> ExpectedValues:
        """Return the peer's values. An element on which correct devices differ may be anything."""
        replay = context.replay
        expected = _expected(replay, output)
        agreements = [matches(replay, replace(output, got=expected)) for matches in (_matches_fp64, _matches_flushed)]
        unspecified = [output.ignored, _undefined_casts(replay, output), duplicate_targets(replay, output)]
        allowed = torch.zeros(expected.shape)
        for mask in (*unspecified, *(~each for each in agreements if each is not None)):
            allowed = allowed if mask is None else allowed.masked_fill(mask, math.inf)
        return ExpectedValues(expected, allowed)


class ScalarRule(Rule):
    """Requires a result that is not a tensor, such as a bool or None, to equal the reference's or the peer's."""

    name = RuleName.EXACT

    def applies(self, context: CheckContext, output: Output) -> bool:
        """Return whether the output is not a tensor."""
        return not isinstance(output.got, Tensor)

    def check(self, context: CheckContext, output: Output) -> OutputResult:
        """Return the verdict, with both values if they differ."""
        replay = context.replay
        expected = replay.value(replay.expected, output.label)
        if output.got in (expected, replay.value(replay.peer, output.label)):
            return output.verdict(Status.PASS, self.name)
        return output.verdict(Status.ERROR, self.name, f"got {output.got!r}, expected {expected!r}")

    def export(self, context: CheckContext, output: Output, *, allow_warnings: bool) -> ExpectedValues | None:
        """Return the expected number."""
        expected = context.replay.value(context.replay.expected, output.label)
        return None if expected is None else ExpectedValues.exactly(torch.tensor(expected))


class UnsortedValuesRule(Rule):
    """Requires the values of `topk(sorted=False)` to be exact, in any order."""

    name = RuleName.EXACT

    def applies(self, context: CheckContext, output: Output) -> bool:
        """Return whether the call leaves the order of its values open."""
        return is_unsorted(context.replay)

    def check(self, context: CheckContext, output: Output) -> OutputResult:
        """Sort the values, and compare them with those of the sorted call."""
        replay = context.replay
        values = output.got.sort(replay.arguments["dim"], descending=replay.arguments["largest"]).values
        sorted_call = replace(replay.call, arguments=replay.call.arguments | {"sorted": True})
        return _compare(Replay(sorted_call, replay.device), replace(output, got=values))


def _compare(replay: Replay, output: Output) -> OutputResult:
    got, expected = output.got, _expected(replay, output)
    wrong = ~equal_nan(got, expected)
    if output.ignored is not None:
        wrong &= ~output.ignored
    for find_correct in (_matches_fp64, _matches_flushed, _undefined_casts, matches_any_source):
        if wrong.any() and (correct := find_correct(replay, output)) is not None:
            wrong &= ~correct
    if not wrong.any():
        return output.verdict(Status.PASS, RuleName.EXACT)
    message = describe_mismatch(output, wrong, worst_index(wrong), to_fp64(got), to_fp64(expected))
    if switch := saturation_switch(replay.call, got, expected, wrong):
        status, message = Status.WARNING, f"{message}; explained by {switch}"
    else:
        status, message = Status.ERROR, append_likely_cause(message, Mismatch(replay, output, expected, wrong))
    plot_data = plot_data_for(replay, output, expected, wrong)
    return output.verdict(status, RuleName.EXACT, message, outside=int(wrong.sum()), plot_data=plot_data)


def _expected(replay: Replay, output: Output) -> Tensor:
    expected: Tensor = replay.value(replay.peer, output.label)
    return expected.to(dtype=output.got.dtype) if is_float_or_complex(output.got.dtype) else expected


def _matches_fp64(replay: Replay, output: Output) -> Tensor | None:
    """Return where the output equals the fp64 result.

    That is correct too, because a device need not round a scalar to the tensor's dtype before it compares the two.
    """
    has_floats = any(is_float_or_complex(snapshot.dtype) for snapshot in replay.tensors.values())
    if not has_floats or replay.spec.has(OpFlag.DEPENDS_ON_DTYPE):
        return None
    return _equal_after_cast(output.got, replay.value(replay.fp64, output.label))


def _matches_flushed(replay: Replay, output: Output) -> Tensor | None:
    """Return where the output is that of a device which reads subnormal inputs as zero."""
    flushed = replay.flush_to_zero
    return _equal_after_cast(output.got, replay.value(flushed, output.label)) if flushed else None


def _equal_after_cast(got: Tensor, fp64: Tensor) -> Tensor | None:
    if fp64.shape != got.shape:
        return None
    return equal_nan(got, fp64.to(got.dtype) if is_float_or_complex(got.dtype) else fp64)


def _undefined_casts(replay: Replay, output: Output) -> Tensor | None:
    """Return where C++ leaves a cast undefined: the value is out of range, and the target dtype has no infinity."""
    dtype, source = output.got.dtype, next(filter(None, map(replay.tensors.get, _CAST_SOURCES)), None)
    if replay.spec.kind is not OpKind.CAST or source is None or not source.dtype.is_floating_point:
        return None
    values = to_fp64(replay.to_device(source)).expand(output.got.shape)
    if dtype.is_floating_point and not torch.tensor(torch.inf).to(dtype).float().isinf():
        return values.abs() > max_finite(dtype)
    if is_float_or_complex(dtype) or dtype == torch.bool:
        return None
    return ~((values > torch.iinfo(dtype).min - 1.0) & (values < torch.iinfo(dtype).max + 1.0))
