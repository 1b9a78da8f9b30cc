"""Checks the outputs of a compiled graph, a graph replay or a Triton launch against other runs of the same work.

No formula bounds the error of so many kernels. So the bound is measured: it is a multiple of the error that correct
runs have. docs/verdict.md describes it.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from msprobe_lite.compare.diagnosis.messages import format_value, unravel_index
from msprobe_lite.compare.merging import merge_outputs
from msprobe_lite.compare.policy import tolerance_for
from msprobe_lite.records.call import Call, torch_name
from msprobe_lite.records.policy import Policy, Tolerance
from msprobe_lite.records.result import OutputResult, Result, RuleName, Status
from msprobe_lite.records.shadow import PERTURBATION_FACTOR, Outputs, ShadowRuns

# An output's rms error and its largest error may be these multiples of a correct run's.
_RMS_FACTOR, _MAX_FACTOR = 4.0, 8.0
# The error of a few elements varies more between correct runs. This, over the root of their number, is added.
_FEW_ELEMENTS_FACTOR = 12.0
# An output is wrong only if this many pairs of perturbed runs do not explain it.
_MAX_PAIRS = 8
# A value this large is a mask, and would hide the errors of all other elements.
_MASK_MAGNITUDE = 1e30


class _Error(NamedTuple):
    rms: float = 0.0
    largest: float = 0.0

    def or_larger(self, other: "_Error") -> "_Error":
        return _Error(max(self.rms, other.rms), max(self.largest, other.largest))


def compare_with_shadows(call: Call, got: Outputs, runs: ShadowRuns, policy: Policy) -> Result:
    """Return the verdict on the outputs `got`, which have the labels of the shadow runs.

    The comparison runs on the device of the outputs. It asks for further runs only while some output is in doubt.
    """
    verdicts = {label: _check_layout_or_bits(label, got[label], runs.native[label]) for label in got}
    if labels := [label for label, verdict in verdicts.items() if verdict is None]:
        wide = runs.wide()
        tolerances = {label: tolerance_for(policy, call.op, got[label]) for label in labels}
        checks = [_Check(label, got[label], runs.native[label], wide[label], tolerances[label]) for label in labels]
        for seed in range(_MAX_PAIRS):
            if not (in_doubt := [check for check in checks if check.share_of_bound() > 1 and not check.is_strict]):
                break
            one, other = runs.perturbed(seed, 1), runs.perturbed(seed, -1)
            for check in in_doubt:
                check.add_pair(one[check.label], other[check.label])
        verdicts |= {check.label: check.verdict(runs) for check in checks}
    if not verdicts:
        return Result(call.op, call.origin, Status.PASS, "it has no output")
    # A model has hundreds of gradients, and a verdict has to fit in one message.
    worst_first = sorted(filter(None, verdicts.values()), key=lambda each: (-each.status, -(each.bound_used or 0.0)))
    return merge_outputs(call, worst_first[:64])


def _check_layout_or_bits(label: str, got: Tensor, native: Tensor) -> OutputResult | None:
    """Return the verdict if the layout is wrong or all values equal the native run's, and otherwise None."""
    dtype, shape = torch_name(got.dtype), tuple(got.shape)
    if (got.dtype, got.shape) != (native.dtype, native.shape):
        message = f"got {dtype} {list(shape)}, expected {torch_name(native.dtype)} {list(native.shape)}"
        return OutputResult(label, Status.ERROR, RuleName.LAYOUT, message, dtype, shape)
    is_equal = torch.equal(_as_real(got), _as_real(native))
    return OutputResult(label, Status.PASS, RuleName.SHADOW, "", dtype, shape, 0, 0.0, 0.0) if is_equal else None


class _Check:
    """The error of one output, and the errors that the correct runs have shown so far."""

    def __init__(self, label: str, got: Tensor, native: Tensor, wide: Tensor, tolerance: Tolerance | None) -> None:
        self.label, self._dtype, self._shape, self._tolerance = label, got.dtype, tuple(got.shape), tolerance
        self.is_strict = tolerance is not None and tolerance.strict
        self._is_floating = got.is_floating_point() or got.is_complex()
        self._got, self._native = _as_real(got), _as_real(native)
        self._expected = _as_real(wide if wide.shape == native.shape else native)
        # The elements that some correct run leaves undefined or makes infinite.
        self._ignored = self._is_special(self._native) | self._is_special(self._expected)
        self._jumps, self._noise = _Error(), self._error_of(self._native)
        if self._is_floating:
            info, size = torch.finfo(got.dtype), _size_of(self._expected.masked_fill(self._ignored, 0))
            # A device may flush subnormal numbers to zero, except in fp16.
            smallest = info.tiny * (info.eps if got.dtype is torch.float16 else 1.0)
            rounding = _Error(info.eps / 4 * size.rms + smallest, info.eps / 2 * size.largest + smallest)
            self._noise = self._noise.or_larger(rounding)

    def add_pair(self, one: Tensor, other: Tensor) -> None:
        """Learn from two runs that were perturbed in opposite directions.

        Their difference shows how errors grow. What does not cancel in their sum comes from kinks and ties.
        """
        if one.shape != self._shape or other.shape != self._shape:
            return
        one, other = _as_real(one), _as_real(other)
        if not self._is_floating:
            self._noise = self._noise.or_larger(self._error_of(one)).or_larger(self._error_of(other))
            return
        self._ignored |= self._is_special(one) | self._is_special(other)
        one, other = self._difference(one), self._difference(other)
        self._noise = self._noise.or_larger(_size_of((one - other) / (2 * PERTURBATION_FACTOR)))
        self._jumps = self._jumps.or_larger(_size_of(one + other))

    def share_of_bound(self) -> float:
        """Return the share of its bound that the output uses."""
        if self._has_wrong_specials().any():
            return math.inf
        error, allowed = _size_of(self._excess()), self._allowed()
        return max(
            got / limit if limit else math.inf if got else 0.0 for got, limit in zip(error, allowed, strict=True)
        )

    def verdict(self, runs: ShadowRuns) -> OutputResult:
        """Return the verdict on the output, after the last pair."""
        share, excess = self.share_of_bound(), self._excess()
        error, specials, message, status = _size_of(excess), self._has_wrong_specials(), "", Status.PASS
        outside = int((specials | (excess.abs() > self._allowed().largest)).sum()) if share > 1 else 0
        if share > 1:
            position = int((specials.int() if specials.any() else excess.abs()).argmax())
            index = runs.index_of(self.label, position) if runs.index_of else unravel_index(position, self._got.shape)
            got, expected = (format_value(each.flatten()[position].item()) for each in (self._got, self._expected))
            message = (
                f"{self._describe(error, specials, runs.name)}; worst at {list(index)}: got {got}, expected {expected}"
            )
            # Whether a large value overflows in fp16 depends on where a run rounds.
            may_overflow = self._dtype is torch.float16 and bool(self._got[specials].isinf().all() & specials.any())
            status = Status.WARNING if may_overflow else Status.ERROR
        figures = (outside, error.largest, min(share, 1e30))
        return OutputResult(
            self.label, status, RuleName.SHADOW, message, torch_name(self._dtype), self._shape, *figures
        )

    def _describe(self, error: _Error, specials: Tensor, name: str) -> str:
        total = f"of {self._got.numel():,} elements"
        if specials.any():
            return f"{int(specials.sum()):,} {total} are finite here or in {name}, but not in both"
        if not self._is_floating or self.is_strict:
            return f"{int((self._excess() != 0).sum()):,} {total} differ from those of {name}"
        size = _size_of(self._expected.masked_fill(self._ignored, 0)).rms or 1.0
        allowed, kind, scale = self._allowed(), "largest", 1.0
        if error.rms > allowed.rms:
            got, limit, kind, scale = error.rms, allowed.rms, "relative rms", size
        else:
            got, limit = error.largest, allowed.largest
        return f"its {kind} error is {got / scale:.2g}, and rounding in {name} explains {limit / scale:.2g}"

    def _allowed(self) -> _Error:
        if self.is_strict:
            return _Error()
        extra, noise, jumps = _FEW_ELEMENTS_FACTOR / math.sqrt(self._got.numel()), self._noise, self._jumps
        return _Error(
            (_RMS_FACTOR + extra) * noise.rms + 2 * jumps.rms, (_MAX_FACTOR + extra) * noise.largest + 2 * jumps.largest
        )

    def _excess(self) -> Tensor:
        """Return the output's errors, with zeros where the user's tolerance covers them or they are not finite."""
        errors = self._difference(self._got).masked_fill(self._is_special(self._got), 0)
        if (tolerance := self._tolerance) is None:
            return errors
        return errors.masked_fill(errors.abs() <= tolerance.atol + tolerance.rtol * self._expected.abs(), 0)

    def _has_wrong_specials(self) -> Tensor:
        """Return where the output is not finite although all runs are, or has lost an infinity that they agree on."""
        is_special, native, expected = self._is_special(self._got), self._native, self._expected
        is_mask = self._is_special(native) & self._is_special(expected) & (native * expected.sign() > 0)
        return (is_special & ~self._ignored) | (is_mask & ~(is_special & (self._got * expected.sign() > 0)))

    def _is_special(self, values: Tensor) -> Tensor:
        if not self._is_floating:
            return torch.zeros_like(values, dtype=torch.bool)
        return ~(values.abs() < min(_MASK_MAGNITUDE, torch.finfo(self._dtype).max * (1 + (self._dtype.itemsize == 1))))

    def _difference(self, values: Tensor) -> Tensor:
        """Return the errors. For integers, an error is 1 wherever the value differs."""
        difference = values - self._expected if self._is_floating else (values != self._expected).float()
        return difference.masked_fill(self._ignored, 0)

    def _error_of(self, values: Tensor) -> _Error:
        return _size_of(self._difference(values))


def _size_of(values: Tensor) -> _Error:
    largest = float(values.abs().max())
    # Scaled first, since an NPU has no fp64 in which to square small gradients.
    return _Error(largest * math.sqrt(float((values / largest).square().mean())), largest) if largest else _Error()


def _as_real(values: Tensor) -> Tensor:
    """Return the values as real numbers of at least 32 bits, or as they are if they are integers."""
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    return values.float() if values.is_floating_point() and values.dtype is not torch.float64 else values
