"""Upstream's two-way comparison: one device's figures against the reference, and the ladder that grades them."""

import torch
from torch import Tensor

from msprobe_lite.compare.metrics import LIMITS, Metrics
from msprobe_lite.compare.numbers import is_inexact, same
from msprobe_lite.compare.readout import Readout
from msprobe_lite.compare.standards import applicable, as_upstream_has_it, measure
from msprobe_lite.records.call import short_name
from msprobe_lite.records.result import Status, TwoWay

_TOLERANCES = {"within_hundredth": 1e-2, "within_thousandth": 1e-3, "within_ten_thousandth": 1e-4}
# An output fails a rung if as large a share of its elements as the tolerance is beyond it: an error, then a Warning.
_NARROW = ("within_hundredth", "within_thousandth")
_WIDE = ("within_thousandth", "within_ten_thousandth")
_RUNGS = {torch.float16: _NARROW, torch.bfloat16: _NARROW, torch.float32: _WIDE, torch.float64: _WIDE}
_ZERO = torch.finfo(torch.float64).eps


def two_way(assigned: str, got: Tensor, reference: Tensor) -> TwoWay | None:
    """The tensors are flat, and not empty. None for fp8 and complex outputs."""
    if is_inexact(got.dtype) and got.dtype not in _RUNGS:
        return None
    reference, figures = as_upstream_has_it(reference, got.dtype), {}
    if name := applicable(assigned, got.dtype):
        measured = measure(name, [got], reference, Readout(), *["ulp_max"] * (name == "ulp"))
        figures = {figure: values()[0] for figure, values in measured.items()}
    if name == "benchmark" and not figures["nonfinite_fail_rate"]:
        del figures["nonfinite_fail_rate"]
    if is_inexact(got.dtype):
        status, message = _climb(got, reference, figures)
    else:
        status, message = (Status.ERROR, "the values differ") if figures["mismatch_rate"] else (Status.PASS, "")
    return TwoWay(short_name(reference.dtype), figures, status, message)


def _climb(got: Tensor, reference: Tensor, figures: dict[str, float]) -> tuple[Status, str]:
    """Adds the figures that it takes on the way."""
    # Upstream lets a NaN or an infinity that is due spoil the cosine.
    due = ~got.isfinite() & same(got, reference.to(got.dtype))
    got, reference = got.masked_fill(due, 0), reference.masked_fill(due, 0)
    peaks = [float(side.abs().max()) for side in (got, reference)]
    are_zero = [peak <= _ZERO for peak in peaks]
    if len(got) > 1 and not all(are_zero):
        if any(are_zero):
            return Status.ERROR, f"only the {'device' if are_zero[0] else 'reference'} gives all zeros"
        one, other = got.double() / peaks[0], reference.double() / peaks[1]
        figures["cosine"] = float((one @ other / (one.norm() * other.norm())).clamp(-1, 1))
        if not figures["cosine"] > 0.99:
            return Status.ERROR, "the cosine is not above 0.99"
    figures["max_abs"] = float((got.to(reference.dtype) - reference).abs().max())
    if figures["max_abs"] < 1e-3:
        return Status.PASS, ""
    # No rung depends on the limits, and fp64 has none.
    metrics = Metrics([got], reference, LIMITS.get(got.dtype, LIMITS[torch.float32]), Readout())
    coarse, fine = _RUNGS[got.dtype]
    figures |= {rung: metrics.within(_TOLERANCES[rung])()[0] for rung in (coarse, fine)}
    for rung, status in ((coarse, Status.ERROR), (fine, Status.WARNING)):
        if figures[rung] <= 1 - (tolerance := _TOLERANCES[rung]):
            return status, f"{1 - figures[rung]:.2%} of the elements have a relative error of {tolerance:g} or more"
    return Status.PASS, ""
