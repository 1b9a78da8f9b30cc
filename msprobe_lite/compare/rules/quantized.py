"""The rule for integers that were rounded from computed values, as those of a quantising operator are."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from msprobe_lite.bench_functions.quantization.rounding import Rounded
from msprobe_lite.compare.context import CheckContext
from msprobe_lite.compare.diagnosis.messages import describe_mismatch, worst_index
from msprobe_lite.compare.diagnosis.patterns import Mismatch, append_likely_cause
from msprobe_lite.compare.diagnosis.plot_data import plot_data_for
from msprobe_lite.compare.floats import epsilon, is_float_or_complex, unit_roundoff
from msprobe_lite.compare.outputs import Output
from msprobe_lite.compare.replay.operator import Replay
from msprobe_lite.compare.rules.base import Rule
from msprobe_lite.compare.rules.exports import ExpectedValues
from msprobe_lite.compare.standards.verdict import with_standard
from msprobe_lite.records.result import OutputResult, RuleName, Status

# Errors lean to one side if that side has this many times as many of them, and leads by this many standard deviations.
_LEAN_RATIO, _LEAN_SIGMAS = 3, 6.5


class QuantizedRule(Rule):
    """Requires each integer to be the nearest one to a value that is within rounding error of the reference's.

    Where the kernel may round to 16 bits on the way, that error could hide a scale that is a little off. Rounding
    errors fall on both sides, so it is also wrong if nearly all of them fall on one.
    """

    name = RuleName.BOUND

    def applies(self, context: CheckContext, output: Output) -> bool:
        """Return whether the reference rounds this output to integers."""
        is_rounded = isinstance(context.replay.expected.get(output.label), Rounded)
        return is_rounded and not is_float_or_complex(output.got.dtype)

    def check(self, context: CheckContext, output: Output) -> OutputResult:
        """Return the verdict. Upstream's standard for integers is given the nearest integer where a tie allows it."""
        replay, got = context.replay, output.got.double()
        rounded = _rounded(replay, output)
        error = got - rounded.exact
        error = error if output.ignored is None else error.masked_fill(output.ignored, 0)
        least, allowed = _allowed_errors(replay, rounded)
        wrong = error.abs() > allowed
        if outside := int(wrong.sum()):
            used = (error.abs() / allowed).nan_to_num(0)
            message = describe_mismatch(output, wrong, worst_index(used), output.got, rounded.exact, allowed)
            message = append_likely_cause(message, Mismatch(replay, output, rounded.value, wrong))
            plot_data = plot_data_for(replay, output, rounded.exact, used, allowed)
            verdict = output.verdict(Status.ERROR, self.name, message, outside=outside, plot_data=plot_data)
        else:
            message = _describe_lean(rounded, (error.abs() - least).clamp(min=0) * error.sign())
            verdict = output.verdict(Status.ERROR if message else Status.PASS, self.name, message)
            wrong = error.abs() > least if message else wrong
        resolved = torch.where(wrong, output.got, rounded.value.to(output.got.dtype))
        return with_standard(context, replace(output, got=resolved), verdict)

    def export(self, context: CheckContext, output: Output, *, allow_warnings: bool) -> ExpectedValues:
        """Return the values before rounding. If only the lean of the errors shows the fault, allow no 16-bit term."""
        rounded = _rounded(context.replay, output)
        least, allowed = _allowed_errors(context.replay, rounded)
        error = (output.got - rounded.exact).nan_to_num(0)
        if not (error.abs() > allowed).any() and self.check(context, output).status is Status.ERROR:
            allowed = least
        return ExpectedValues(rounded.exact.nan_to_num(0), allowed.masked_fill(rounded.exact.isnan(), math.inf))


def _rounded(replay: Replay, output: Output) -> Rounded:
    """Return the reference's output on the checking device."""
    found: Rounded = replay.expected[output.label]
    value, exact, term, size = (each.to(replay.device) for each in (found.value, found.exact, found.term, found.size))
    return replace(found, value=value, exact=exact, term=term, size=size)


def _allowed_errors(replay: Replay, rounded: Rounded) -> tuple[Tensor, Tensor]:
    """Return how far an integer may be from its exact value, without and with the roundings to 16 bits."""
    # A kernel may pass through fp16 on its way to 8 bits.
    roundoff = epsilon(torch.float16) if rounded.value.element_size() == 1 else 4 * epsilon(torch.float32)
    narrow = [unit_roundoff(dtype) for dtype in replay.dtypes if dtype.is_floating_point and dtype.itemsize == 2]
    roundings = replay.spec.error.roundings_before_quantizing * max(narrow, default=0)
    size = rounded.size.double()
    least = 0.5 + roundoff * size
    if rounded.has_row_scales:  # the scale comes from the row's largest element, which was rounded as often
        size = size + rounded.term.abs()
    return least, least + roundings * size


def _describe_lean(rounded: Rounded, excess: Tensor) -> str:
    """Return the message if the errors beyond a tie nearly all point away from zero, or towards it. Otherwise ""."""
    outward = (excess * rounded.term.sign()).nan_to_num(0)
    # The elements of a row share the error of its scale, and equal inputs give equal errors. Each counts once.
    votes = (outward.sum(-1) if rounded.has_row_scales else outward[outward != 0]).unique()
    larger, smaller = int((votes > 0).sum()), int((votes < 0).sum())
    most, fewest = max(larger, smaller), min(larger, smaller)
    if most <= _LEAN_RATIO * fewest or most - fewest < _LEAN_SIGMAS * math.sqrt(most + fewest):
        return ""
    unit = "rows" if rounded.has_row_scales else "elements"
    return (
        f"of the {unit} that miss the nearest integer, {larger:,} are too large in magnitude "
        f"and {smaller:,} too small, which rounding does not explain; a scale may be slightly off"
    )
