"""Upstream's six precision standards, which compare the device with the reference and with a peer.

Upstream's bugs are not reproduced; docs/mindstudio-probe.md lists the differences. Measuring is separate from
deciding, so that figures which were read from a file are decided by the same code.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from msprobe_lite.compare.batched_read import BatchedRead
from msprobe_lite.compare.floats import equal_nan, is_float_or_complex
from msprobe_lite.compare.standards.metrics import LIMITS, DeferredFigure, Metrics
from msprobe_lite.records.result import StandardResult

# One device's figures, by the names of the methods of `Metrics`.
Figures = Mapping[str, float]
# The figures for the CSV, and whether each test passed.
_Decision = tuple[dict[str, float], dict[str, bool]]

_FAIL_RATES = ("nonfinite_fail_rate", "rel_fail_rate", "abs_fail_rate")
# Under the benchmark standard, each figure may be this many times the peer's.
_RATIO_LIMITS = {"small_fail_rate": 2, "rmse": 2, "max_rel": 10, "mean_rel": 2, "balance": 2}


def _ratio(own: float, peer: float, floor: float) -> float:
    return abs(own) / max(abs(peer), floor) if math.isfinite(own) and math.isfinite(peer) else math.nan


def _equal_or_both_nan(own: float, peer: float) -> bool:
    return own == peer or (math.isnan(own) and math.isnan(peer))


def _require_zero(own: Figures, *rates: str) -> _Decision:
    return {name: own[name] for name in rates}, {name: own[name] == 0 for name in rates}


def _binary(_dtype: torch.dtype, own: Figures, _peer: Figures) -> _Decision:
    return _require_zero(own, "mismatch_rate")


def _absolute_threshold(_dtype: torch.dtype, own: Figures, _peer: Figures) -> _Decision:
    return _require_zero(own, *_FAIL_RATES)


def _accumulative_error(dtype: torch.dtype, own: Figures, _peer: Figures) -> _Decision:
    (figures, passed), balance = _require_zero(own, *_FAIL_RATES), own["balance"]
    return figures | {"balance": balance}, passed | {"balance": balance <= LIMITS[dtype].accumulative_balance}


def _thousandth(_dtype: torch.dtype, own: Figures, _peer: Figures) -> _Decision:
    share = own["within_thousandth"]
    return {"within_thousandth": share}, {"within_thousandth": share >= 0.999}


def _ulp(dtype: torch.dtype, own: Figures, peer: Figures) -> _Decision:
    mean, peer_mean, share = own["ulp_mean"], peer["ulp_mean"], own["ulp_share"]
    ratio = _ratio(share, peer["ulp_share"], LIMITS[dtype].floor)
    is_small = mean < 64 or share < 0.05 if dtype == torch.float32 else share < 0.001
    is_comparable = math.isfinite(mean + peer_mean) or _equal_or_both_nan(mean, peer_mean)
    figures = {"ulp_mean": mean, "ulp_share": share, "ulp_share_ratio": ratio}
    return figures, {"ulp": is_comparable and (is_small or ratio <= 1)}


def _benchmark(dtype: torch.dtype, own: Figures, peer: Figures) -> _Decision:
    figures, passed = {}, {}
    for name, limit in _RATIO_LIMITS.items():
        ratio = figures[name] = _ratio(own[name], peer[name], LIMITS[dtype].floor)
        passed[name] = _equal_or_both_nan(own[name], peer[name]) if math.isnan(ratio) else ratio <= limit
    # Upstream leaves the non-finite elements out, and so passes a device that returns NaN.
    if (rate := own.get("nonfinite_fail_rate", 0)) > 0:
        figures["nonfinite_fail_rate"] = rate
        passed["nonfinite_fail_rate"] = rate <= peer.get("nonfinite_fail_rate", 0)
    return figures, passed


class Standard(NamedTuple):
    """One of upstream's standards."""

    # Takes the output's dtype, the device's figures and the peer's.
    decide: Callable[[torch.dtype, Figures, Figures], _Decision]
    # The figures that it needs of the device, and with `needs_peer` of the peer too.
    needs: tuple[str, ...]
    needs_peer: bool = False
    # The figures that it uses if they were measured.
    optional: tuple[str, ...] = ()


STANDARDS = {
    "binary": Standard(_binary, ("mismatch_rate",)),
    "ulp": Standard(_ulp, ("ulp_mean", "ulp_share"), needs_peer=True),
    "benchmark": Standard(_benchmark, tuple(_RATIO_LIMITS), needs_peer=True, optional=("nonfinite_fail_rate",)),
    "accumulative_error": Standard(_accumulative_error, (*_FAIL_RATES, "balance")),
    "absolute_threshold": Standard(_absolute_threshold, _FAIL_RATES),
    "thousandth": Standard(_thousandth, ("within_thousandth",)),
}


def apply_standard(name: str, dtype: torch.dtype, own: Figures, peer: Figures) -> StandardResult:
    """Return the verdict of the named standard on a device's figures and the peer's."""
    figures, passed = STANDARDS[name].decide(dtype, own, peer)
    return StandardResult(name, not failed_tests(name, passed), figures, passed)


def failed_tests(name: str, tests: Mapping[str, bool]) -> list[str]:
    """Return the failed tests that count. The benchmark standard shows its balance, but does not count it."""
    return [test for test, passed in tests.items() if not passed and (name, test) != ("benchmark", "balance")]


def standard_for_dtype(assigned: str, dtype: torch.dtype) -> str | None:
    """Return the standard for an output of this dtype, given its operator's. Return None if upstream has none."""
    if not is_float_or_complex(dtype):
        return "binary"
    return assigned if dtype in LIMITS else None


def to_upstream_precision(reference: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the reference in the precision that upstream uses for an output of this dtype: fp32 for 16 bits."""
    return reference.float() if dtype in (torch.float16, torch.bfloat16) else reference


def measure(
    name: str, devices: list[Tensor], reference: Tensor, batch: BatchedRead, *extra: str
) -> dict[str, DeferredFigure]:
    """Add the named standard's figures, and the `extra` ones, to the batch for each device's flat output."""
    if name == "binary":
        equal = batch.defer(equal_nan(devices[0], reference).sum())
        return {"mismatch_rate": lambda: [1 - equal() / reference.numel()]}
    limits = LIMITS[devices[0].dtype]
    if name == "accumulative_error":
        limits = limits._replace(small=1, rtol=limits.accumulative_bound, atol=limits.accumulative_bound)
    metrics, standard = Metrics(devices, reference, limits, batch), STANDARDS[name]
    return {figure: getattr(metrics, figure)() for figure in (*standard.needs, *standard.optional, *extra)}


def standard_without_error(assigned: str, dtype: torch.dtype) -> StandardResult | None:
    """Return the verdict on an output that equals both the reference and the peer, which needs no measuring."""
    if not (name := standard_for_dtype(assigned, dtype)):
        return None
    figures = {figure: float(figure == "within_thousandth") for figure in STANDARDS[name].needs}
    return apply_standard(name, dtype, figures, figures)


def start_standard(
    assigned: str, got: Tensor, reference: Tensor, peer: Callable[[], Tensor], batch: BatchedRead
) -> Callable[[], StandardResult | None]:
    """Start measuring a flat output by a standard, without waiting for the device.

    Args:
        assigned: The standard of the operator.
        got: The device's output.
        reference: The reference's output.
        peer: Gives the peer's output. It costs a further replay, so only the standards that need it call it.
        batch: Takes the measurements.

    Returns:
        A function that gives the verdict, or None for a dtype for which upstream has no standard.
    """
    if not (name := standard_for_dtype(assigned, got.dtype)):
        return lambda: None
    devices = [got]
    # A peer that equals the device has the same figures. Only a CPU can find that out without waiting.
    if STANDARDS[name].needs_peer and not ((other := peer()).is_cpu and torch.equal(got, other)):
        devices.append(other)
    deferred = measure(name, devices, to_upstream_precision(reference, got.dtype), batch)

    def result() -> StandardResult:
        own, of_peer = {}, {}
        for figure, read in deferred.items():
            values = read()
            own[figure], of_peer[figure] = values[0], values[-1]
        return apply_standard(name, got.dtype, own, of_peer)

    return result
