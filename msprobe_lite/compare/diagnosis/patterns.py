"""Looks for a pattern in the wrong elements that points to the cause. Each finder returns a phrase, or ""."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from msprobe_lite.compare.diagnosis.messages import format_value
from msprobe_lite.compare.floats import epsilon, equal_nan, max_finite, to_fp64, ulp
from msprobe_lite.compare.outputs import Output
from msprobe_lite.compare.replay.operator import Replay
from msprobe_lite.records.call import torch_name
from msprobe_lite.util.memory import OutOfMemory


@dataclass(frozen=True)
class Mismatch:
    """An output with wrong elements, which `wrong` marks."""

    replay: Replay
    output: Output
    reference: Tensor
    wrong: Tensor

    @cached_property
    def got(self) -> Tensor:
        """The wrong elements, flat and in fp64."""
        return to_fp64(self.output.got)[self.wrong]

    @cached_property
    def expected(self) -> Tensor:
        """The correct values of the wrong elements."""
        return to_fp64(self.reference)[self.wrong]

    @cached_property
    def before(self) -> Tensor | None:
        """What the wrong elements held before the call, if it overwrote an argument of their shape."""
        snapshot = self.output.overwritten
        if snapshot is None or snapshot.shape != self.wrong.shape:
            return None
        return to_fp64(self.replay.to_device(snapshot))[self.wrong]

    @property
    def is_float(self) -> bool:
        """Whether the output is real and floating."""
        return bool(self.output.got.is_floating_point())

    def operands(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the label and the values of each argument that has the output's shape."""
        for label, snapshot in self.replay.tensors.items():
            if snapshot.shape == self.wrong.shape:
                yield label, to_fp64(self.replay.to_device(snapshot))


_Finder = Callable[[Mismatch], str]


def append_likely_cause(message: str, mismatch: Mismatch) -> str:
    """Add to the message where the wrong elements are and what they have in common, as far as a pattern shows."""
    if mismatch.wrong.numel() == 1:
        return message
    return "; ".join(filter(None, [message, _first_found(_WHERE, mismatch), _first_found(_WHAT, mismatch)]))


def _first_found(finders: tuple[_Finder, ...], mismatch: Mismatch) -> str:
    for finder in finders:
        # The verdict is already known, and must not be lost to a failure here.
        with contextlib.suppress(Exception, OutOfMemory):
            if phrase := finder(mismatch):
                return phrase
    return ""


def _not_written(mismatch: Mismatch) -> str:
    # In a slice that a screen chose, `out` was copied after the call.
    if mismatch.before is None or (mismatch.replay.call.slices and "out" in mismatch.replay.arguments):
        return ""
    return "they still hold their old values" if equal_nan(mismatch.before, mismatch.got).all() else ""


def _special_values(mismatch: Mismatch) -> str:
    if not mismatch.is_float:
        return ""
    got, expected, limit = mismatch.got, mismatch.expected, max_finite(mismatch.output.got.dtype)
    patterns = {
        "the result saturates where it should be infinite": (got.abs() == limit) & (expected.abs() > limit),
        "a NaN was lost": expected.isnan(),
        "they are all NaN": got.isnan(),
        "they are all infinite": got.isinf(),
        "they are all zero": got == 0,
    }
    return next((phrase for phrase, holds in patterns.items() if holds.all()), "")


def _rounded_through_lower_precision(mismatch: Mismatch) -> str:
    got, expected = mismatch.got, mismatch.expected
    if got.is_complex() or len(got) < 3 or (got == got[0]).all():
        return ""
    own_epsilon = epsilon(mismatch.output.got.dtype) if mismatch.is_float else 0.0
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        close = (got - expected).double().abs() <= 2 * ulp(expected.double().abs(), dtype)
        if epsilon(dtype) > own_epsilon and close.all() and (got.to(dtype).to(got.dtype) == got).all():
            return f"as if rounded through {torch_name(dtype)}"
    return ""


def _truncated(mismatch: Mismatch) -> str:
    if not mismatch.is_float or len(mismatch.got) < 8:
        return ""
    shortfall = mismatch.expected.abs() - mismatch.got.abs()
    one_step = (shortfall > 0) & (shortfall <= ulp(mismatch.expected.abs(), mismatch.output.got.dtype))
    return "each is one step too near zero: truncated, not rounded" if one_step.all() else ""


def _scaled_result(mismatch: Mismatch) -> str:
    factor = _common_factor(mismatch.got, mismatch.expected) if mismatch.is_float else ""
    return factor and f"each is {factor} times its right value"


def _scaled_update(mismatch: Mismatch) -> str:
    if not mismatch.replay.spec.error.updates_in_place or mismatch.before is None or not mismatch.is_float:
        return ""
    factor = _common_factor(mismatch.got - mismatch.before, mismatch.expected - mismatch.before)
    return factor and f"each update is {factor} times its right size"


def _common_factor(got: Tensor, expected: Tensor) -> str:
    """Return the formatted factor by which every element is off, or "" if there is none."""
    ratios = got / expected
    factor = float(ratios.median())
    if not (len(got) > 1 and factor and (ratios - factor).abs().max() < 0.1 * abs(factor - 1)):
        return ""
    return f"{factor:.4g}" if abs(factor - 1) > 1e-3 else f"(1 {'+' if factor > 1 else '-'} {abs(factor - 1):.2g})"


def _fewer_fraction_bits(mismatch: Mismatch) -> str:
    if not mismatch.is_float or mismatch.wrong.numel() < 16 or len(mismatch.got) < mismatch.wrong.numel() / 4:
        return ""
    if mismatch.replay.spec.error.updates_in_place and mismatch.output.overwritten is not None:
        return ""  # any wrong update is small compared with the weight
    got, expected = to_fp64(mismatch.output.got), to_fp64(mismatch.reference)
    relative = float((got - expected).norm() / expected.norm())
    if not 0 < relative < 2**-7:
        return ""
    # Rounding two operands to p fraction bits leaves an rms relative error of about 0.3 * 2^-p.
    return f"as if computed with about {round(float(torch.tensor(0.3 / relative).log2()))} fraction bits"


def _one_input_value(mismatch: Mismatch) -> str:
    for label, operand in mismatch.operands():
        if operand.dtype == torch.bool or operand.is_complex():
            continue
        for everywhere, sign in ((operand, ""), (operand.abs(), "±")):
            values = everywhere[mismatch.wrong]
            is_rare = float(equal_nan(everywhere, values[0]).double().mean()) < 0.5
            # One or two wrong elements show no pattern, unless their input is a whole number in a floating tensor.
            is_pattern = len(values) > 2 or (operand.is_floating_point() and not values[0].frac().abs() > 0)
            if is_pattern and is_rare and equal_nan(values, values[0]).all():
                return f"only where `{label}` is {sign}{format_value(values[0])}"
    return ""


def _one_region(mismatch: Mismatch) -> str:
    wrong, ranges = mismatch.wrong, []
    if len(mismatch.got) < 2:
        return ""
    for axis, size in enumerate(wrong.shape):
        positions = wrong.movedim(axis, 0).reshape(size, -1).any(1).nonzero().flatten()
        if (index_map := mismatch.output.index_map) and len(positions) < size:
            positions, size = index_map.along(axis, positions).sort().values, index_map.full.shape[axis]
        first, count = int(positions[0]), len(positions)
        if count > size / 2 or int(positions[-1]) - first + 1 != count:
            continue
        from_end = wrong.dim() - axis
        noun = "element" if wrong.dim() == 1 else {1: "column", 2: "row"}.get(from_end, f"axis-{axis} slice")
        if first == 0 or first + count == size:
            ranges.append(f"the {'last' if first else 'first'} {noun if count == 1 else f'{count} {noun}s'}")
        else:
            ranges.append(f"{noun} {first}" if count == 1 else f"{noun}s {first} to {first + count - 1}")
    return f"only in {' and '.join(ranges)}" if ranges else ""


# Of each list, the first finder that finds something is used.
_WHERE: tuple[_Finder, ...] = (_one_input_value, _one_region)
_WHAT: tuple[_Finder, ...] = (
    _not_written,
    _special_values,
    _rounded_through_lower_precision,
    _truncated,
    _scaled_result,
    _scaled_update,
    _fewer_fraction_bits,
)
