"""Upstream's two-way comparison, which grades one device's output against the reference alone."""

import torch
from torch import Tensor

from msprobe_lite.compare.batched_read import BatchedRead
from msprobe_lite.compare.floats import equal_nan, is_float_or_complex
from msprobe_lite.compare.standards.metrics import LIMITS, Metrics
from msprobe_lite.compare.standards.three_way import measure, standard_for_dtype, to_upstream_precision
from msprobe_lite.records.call import torch_name
from msprobe_lite.records.result import Status, TwoWayResult

# An output fails a level if the share of its elements beyond that relative error is at least as large as the error.
_LEVELS = {"within_hundredth": 1e-2, "within_thousandth": 1e-3, "within_ten_thousandth": 1e-4}
# Failing the first level of a pair is an error, and failing the second a Warning.
_16_BIT_LEVELS = ("within_hundredth", "within_thousandth")
_32_BIT_LEVELS = ("within_thousandth", "within_ten_thousandth")
_LEVELS_BY_DTYPE = {
    torch.float16: _16_BIT_LEVELS,
    torch.bfloat16: _16_BIT_LEVELS,
    torch.float32: _32_BIT_LEVELS,
    torch.float64: _32_BIT_LEVELS,
}
# A tensor with no larger element counts as all zeros.
_ZERO = torch.finfo(torch.float64).eps


def compare_two_way(assigned: str, got: Tensor, reference: Tensor) -> TwoWayResult | None:
    """Grade a flat output that is not empty, of an operator with the `assigned` standard. fp8 and complex give None."""
    if is_float_or_complex(got.dtype) and got.dtype not in _LEVELS_BY_DTYPE:
        return None
    reference, figures = to_upstream_precision(reference, got.dtype), {}
    if name := standard_for_dtype(assigned, got.dtype):
        extra = ["ulp_max"] if name == "ulp" else []
        figures = {figure: read()[0] for figure, read in measure(name, [got], reference, BatchedRead(), *extra).items()}
    if name == "benchmark" and not figures["nonfinite_fail_rate"]:
        del figures["nonfinite_fail_rate"]
    if is_float_or_complex(got.dtype):
        status, message = _grade(got, reference, figures)
    else:
        status, message = (Status.ERROR, "the values differ") if figures["mismatch_rate"] else (Status.PASS, "")
    return TwoWayResult(torch_name(reference.dtype), figures, status, message)


def _grade(got: Tensor, reference: Tensor, figures: dict[str, float]) -> tuple[Status, str]:
    """Apply upstream's tests in order until one decides, and add each figure that is measured to `figures`."""
    # In upstream, a correct NaN or infinity makes the cosine NaN.
    correct_nonfinite = ~got.isfinite() & equal_nan(got, reference.to(got.dtype))
    got, reference = got.masked_fill(correct_nonfinite, 0), reference.masked_fill(correct_nonfinite, 0)
    maxima = [float(tensor.abs().max()) for tensor in (got, reference)]
    are_zero = [maximum <= _ZERO for maximum in maxima]
    if len(got) > 1 and not all(are_zero):
        if any(are_zero):
            return Status.ERROR, f"only the {'device' if are_zero[0] else 'reference'} gives all zeros"
        one, other = got.double() / maxima[0], reference.double() / maxima[1]
        figures["cosine"] = float((one @ other / (one.norm() * other.norm())).clamp(-1, 1))
        if not figures["cosine"] > 0.99:
            return Status.ERROR, "the cosine is not above 0.99"
    figures["max_abs"] = float((got.to(reference.dtype) - reference).abs().max())
    if figures["max_abs"] < 1e-3:
        return Status.PASS, ""
    # fp64 has no limits, and these figures do not depend on them.
    metrics = Metrics([got], reference, LIMITS.get(got.dtype, LIMITS[torch.float32]), BatchedRead())
    coarse, fine = _LEVELS_BY_DTYPE[got.dtype]
    figures |= {level: metrics.within(_LEVELS[level])()[0] for level in (coarse, fine)}
    for level, status in ((coarse, Status.ERROR), (fine, Status.WARNING)):
        if figures[level] <= 1 - (tolerance := _LEVELS[level]):
            return status, f"{1 - figures[level]:.2%} of the elements have a relative error of {tolerance:g} or more"
    return Status.PASS, ""
