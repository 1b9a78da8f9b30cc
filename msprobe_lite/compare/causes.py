"""Looks for a pattern in the wrong elements that points at the cause."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from msprobe_lite.compare.limits import OutOfMemory
from msprobe_lite.compare.messages import show
from msprobe_lite.compare.numbers import epsilon, largest, same, ulp, widen
from msprobe_lite.compare.outputs import Output
from msprobe_lite.compare.replay import Replay
from msprobe_lite.operators.kinds import UPDATES
from msprobe_lite.operators.names import family
from msprobe_lite.records.call import short_name


@dataclass(frozen=True)
class Evidence:
    replay: Replay
    output: Output
    expected: Tensor
    wrong: Tensor

    @cached_property
    def got(self) -> Tensor:
        """The wrong elements, and `due` their right values."""
        return widen(self.output.got)[self.wrong]

    @cached_property
    def due(self) -> Tensor:
        return widen(self.expected)[self.wrong]

    @property
    def is_float(self) -> bool:
        return bool(self.output.got.is_floating_point())

    def operands(self) -> Iterator[tuple[str, Tensor]]:
        """The arguments that have an element for each of the output's."""
        for label, snapshot in self.replay.tensors.items():
            if snapshot.shape == self.wrong.shape:
                yield label, widen(snapshot.tensor().to(self.wrong.device))


def _not_written(evidence: Evidence) -> str:
    before = evidence.output.overwrote
    # A piece that a screen chose has its `out` as it was after the call.
    taken_late = evidence.replay.call.pieces and "out" in evidence.replay.arguments
    if before is None or before.shape != evidence.wrong.shape or taken_late:
        return ""
    kept = same(widen(before.tensor().to(evidence.wrong.device))[evidence.wrong], evidence.got)
    return "they still hold their old values" if kept.all() else ""


def _special_values(evidence: Evidence) -> str:
    got, due = evidence.got, evidence.due
    if not evidence.is_float:
        return ""
    limit = largest(evidence.output.got.dtype)
    patterns = {
        "the result saturates where it should be infinite": (got.abs() == limit) & (due.abs() > limit),
        "a NaN was lost": due.isnan(),
        "they are all NaN": got.isnan(),
        "they are all infinite": got.isinf(),
        "they are all zero": got == 0,
    }
    return next((words for words, holds in patterns.items() if holds.all()), "")


def _truncated(evidence: Evidence) -> str:
    if not evidence.is_float or len(evidence.got) < 8:
        return ""
    shortfall = evidence.due.abs() - evidence.got.abs()
    one_step = (shortfall > 0) & (shortfall <= ulp(evidence.due.abs(), evidence.output.got.dtype))
    return "each is one step too near zero: truncated, not rounded" if one_step.all() else ""


def _through_narrower_dtype(evidence: Evidence) -> str:
    got, due = evidence.got, evidence.due
    if got.is_complex() or len(got) < 3 or (got == got[0]).all():
        return ""
    own = epsilon(evidence.output.got.dtype) if evidence.is_float else 0.0
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        close = (got - due).double().abs() <= 2 * ulp(due.double().abs(), dtype)
        if epsilon(dtype) > own and close.all() and (got.to(dtype).to(got.dtype) == got).all():
            return f"as if rounded through {short_name(dtype)}"
    return ""


def _constant_factor(evidence: Evidence) -> str:
    factor = _common_factor(evidence.got, evidence.due) if evidence.is_float else None
    return "" if factor is None else f"each is {_factor(factor)} times its right value"


def _update_factor(evidence: Evidence) -> str:
    before = evidence.output.overwrote
    if family(evidence.replay.call.op) not in UPDATES or before is None or before.shape != evidence.wrong.shape:
        return ""
    start = widen(before.tensor().to(evidence.wrong.device))[evidence.wrong]
    factor = _common_factor(evidence.got - start, evidence.due - start) if evidence.is_float else None
    return "" if factor is None else f"each update is {_factor(factor)} times its right size"


def _factor(factor: float) -> str:
    return f"{factor:.4g}" if abs(factor - 1) > 1e-3 else f"(1 {'+' if factor > 1 else '-'} {abs(factor - 1):.2g})"


def _common_factor(got: Tensor, due: Tensor) -> float | None:
    ratios = got / due
    factor = float(ratios.median())
    return factor if len(got) > 1 and factor and (ratios - factor).abs().max() < 0.1 * abs(factor - 1) else None


def _one_input_value(evidence: Evidence) -> str:
    for label, operand in evidence.operands():
        there = operand[evidence.wrong]
        if operand.dtype == torch.bool or operand.is_complex():
            continue
        for values, every, sign in ((there, operand, ""), (there.abs(), operand.abs(), "±")):
            share = float(same(every, values[0]).double().mean())
            # One wrong element matches its own input trivially, unless that is a round number in a float tensor.
            telling = len(values) > 2 or (operand.is_floating_point() and not values[0].frac().abs() > 0)
            if telling and share < 0.5 and same(values, values[0]).all():
                return f"only where `{label}` is {sign}{show(values[0])}"
    return ""


def _region(evidence: Evidence) -> str:
    wrong, parts = evidence.wrong, []
    if len(evidence.got) < 2:
        return ""
    for axis, size in enumerate(wrong.shape):
        hit = wrong.movedim(axis, 0).reshape(size, -1).any(1).nonzero().flatten()
        if (source := evidence.output.source) and len(hit) < size:
            hit, size = source.along(axis, hit).sort().values, source.whole.shape[axis]
        first, count = int(hit[0]), len(hit)
        if count > size / 2 or int(hit[-1]) - first + 1 != count:
            continue
        from_end = wrong.dim() - axis
        noun = "element" if wrong.dim() == 1 else {1: "column", 2: "row"}.get(from_end, f"axis-{axis} slice")
        if first == 0 or first + count == size:
            parts.append(f"the {'last' if first else 'first'} {noun if count == 1 else f'{count} {noun}s'}")
        else:
            parts.append(f"{noun} {first}" if count == 1 else f"{noun}s {first} to {first + count - 1}")
    return f"only in {' and '.join(parts)}" if parts else ""


def _fewer_bits(evidence: Evidence) -> str:
    if not evidence.is_float or evidence.wrong.numel() < 16 or len(evidence.got) < evidence.wrong.numel() / 4:
        return ""
    if family(evidence.replay.call.op) in UPDATES and evidence.output.overwrote is not None:
        return ""  # any wrong update is small beside the weight
    got, due = widen(evidence.output.got), widen(evidence.expected)
    relative = float((got - due).norm() / due.norm())
    if not 0 < relative < 2**-7:
        return ""
    # Rounding two operands to p fraction bits leaves an rms relative error of about 0.3 * 2^-p.
    return f"as if computed with about {round(float(torch.tensor(0.3 / relative).log2()))} fraction bits"


Finder = Callable[[Evidence], str]
_WHAT: tuple[Finder, ...] = (
    _not_written,
    _special_values,
    _through_narrower_dtype,
    _truncated,
    _constant_factor,
    _update_factor,
    _fewer_bits,
)
_WHERE: tuple[Finder, ...] = (_one_input_value, _region)


def with_cause(message: str, evidence: Evidence) -> str:
    if evidence.wrong.numel() == 1:
        return message
    found = (next(filter(None, (_tried(finder, evidence) for finder in finders)), "") for finders in (_WHERE, _WHAT))
    return "; ".join([message, *filter(None, found)])


def _tried(finder: Finder, evidence: Evidence) -> str:
    try:
        return finder(evidence)
    except (Exception, OutOfMemory):
        return ""  # the verdict is known, and matters more than its cause
