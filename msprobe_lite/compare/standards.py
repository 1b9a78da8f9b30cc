"""Upstream's six precision standards, without its bugs. docs/verdict.md lists where the two differ.

Measuring is apart from deciding, so that figures which were read from a file are decided by the same rules.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from msprobe_lite.compare.metrics import LIMITS, Figure, Metrics
from msprobe_lite.compare.numbers import is_inexact, same
from msprobe_lite.compare.readout import Readout
from msprobe_lite.records.result import StandardResult

# Asked for only by the standards that need it, since it costs a further replay.
Peer = Callable[[], Tensor]
Figures = Mapping[str, float]
# The figures for the CSV, and whether each test was passed.
Outcome = tuple[dict[str, float], dict[str, bool]]

_RATES = ("nonfinite_fail_rate", "rel_fail_rate", "abs_fail_rate")
_RATIO_LIMITS = {"small_fail_rate": 2, "rmse": 2, "max_rel": 10, "mean_rel": 2, "balance": 2}


def _ratio(own: float, peers: float, floor: float) -> float:
    return abs(own) / max(abs(peers), floor) if math.isfinite(own) and math.isfinite(peers) else math.nan


def _alike_if_not_finite(own: float, peers: float) -> bool:
    return own == peers or (math.isnan(own) and math.isnan(peers))


def _none_of(own: Figures, *rates: str) -> Outcome:
    return {name: own[name] for name in rates}, {name: own[name] == 0 for name in rates}


def _binary(_dtype: torch.dtype, own: Figures, _peers: Figures) -> Outcome:
    return _none_of(own, "mismatch_rate")


def _absolute_threshold(_dtype: torch.dtype, own: Figures, _peers: Figures) -> Outcome:
    return _none_of(own, *_RATES)


def _accumulative_error(dtype: torch.dtype, own: Figures, _peers: Figures) -> Outcome:
    (figures, passed), balance = _none_of(own, *_RATES), own["balance"]
    return figures | {"balance": balance}, passed | {"balance": balance <= LIMITS[dtype].accumulative_balance}


def _thousandth(_dtype: torch.dtype, own: Figures, _peers: Figures) -> Outcome:
    share = own["within_thousandth"]
    return {"within_thousandth": share}, {"within_thousandth": share >= 0.999}


def _ulp(dtype: torch.dtype, own: Figures, peers: Figures) -> Outcome:
    mean, peers_mean, share = own["ulp_mean"], peers["ulp_mean"], own["ulp_share"]
    ratio = _ratio(share, peers["ulp_share"], LIMITS[dtype].floor)
    few = mean < 64 or share < 0.05 if dtype == torch.float32 else share < 0.001
    comparable = math.isfinite(mean + peers_mean) or _alike_if_not_finite(mean, peers_mean)
    return {"ulp_mean": mean, "ulp_share": share, "ulp_share_ratio": ratio}, {"ulp": comparable and (few or ratio <= 1)}


def _benchmark(dtype: torch.dtype, own: Figures, peers: Figures) -> Outcome:
    figures, passed = {}, {}
    for name, limit in _RATIO_LIMITS.items():
        ratio = figures[name] = _ratio(own[name], peers[name], LIMITS[dtype].floor)
        passed[name] = _alike_if_not_finite(own[name], peers[name]) if math.isnan(ratio) else ratio <= limit
    # Upstream leaves these positions out, and so passes a device that returns NaN.
    if (rate := own.get("nonfinite_fail_rate", 0)) > 0:
        figures["nonfinite_fail_rate"] = rate
        passed["nonfinite_fail_rate"] = rate <= peers.get("nonfinite_fail_rate", 0)
    return figures, passed


class Standard(NamedTuple):
    decide: Callable[[torch.dtype, Figures, Figures], Outcome]
    # What it needs of the device, and with `needs_peer` of the GPU too.
    needs: tuple[str, ...]
    needs_peer: bool = False
    # What it uses if that was measured.
    heeds: tuple[str, ...] = ()


STANDARDS = {
    "binary": Standard(_binary, ("mismatch_rate",)),
    "ulp": Standard(_ulp, ("ulp_mean", "ulp_share"), needs_peer=True),
    "benchmark": Standard(_benchmark, tuple(_RATIO_LIMITS), needs_peer=True, heeds=("nonfinite_fail_rate",)),
    "accumulative_error": Standard(_accumulative_error, (*_RATES, "balance")),
    "absolute_threshold": Standard(_absolute_threshold, _RATES),
    "thousandth": Standard(_thousandth, ("within_thousandth",)),
}


def decide(name: str, dtype: torch.dtype, own: Figures, peers: Figures) -> StandardResult:
    figures, passed = STANDARDS[name].decide(dtype, own, peers)
    return StandardResult(name, not failed_tests(name, passed), figures, passed)


def failed_tests(name: str, tests: Mapping[str, bool]) -> list[str]:
    """The benchmark standard shows its balance, but does not count it."""
    return [test for test, passed in tests.items() if not passed and (name, test) != ("benchmark", "balance")]


def applicable(name: str, dtype: torch.dtype) -> str | None:
    """The standard for an output of that dtype, of an operator that is assigned `name`."""
    return "binary" if not is_inexact(dtype) else name if dtype in LIMITS else None


def as_upstream_has_it(reference: Tensor, dtype: torch.dtype) -> Tensor:
    return reference.float() if dtype in (torch.float16, torch.bfloat16) else reference


def measure(name: str, devices: list[Tensor], reference: Tensor, readout: Readout, *further: str) -> dict[str, Figure]:
    if name == "binary":
        equal = readout.later(same(devices[0], reference).sum())
        return {"mismatch_rate": lambda: [1 - equal() / len(reference)]}
    limits = LIMITS[devices[0].dtype]
    if name == "accumulative_error":
        limits = limits._replace(small=1, rtol=limits.accumulative_bound, atol=limits.accumulative_bound)
    metrics, standard = Metrics(devices, reference, limits, readout), STANDARDS[name]
    return {figure: getattr(metrics, figure)() for figure in (*standard.needs, *standard.heeds, *further)}


def queue_standard(
    assigned: str, got: Tensor, reference: Tensor, peer: Peer, readout: Readout
) -> Callable[[], StandardResult | None]:
    """The tensors are flat. The answer is None for a dtype that upstream does not judge."""
    if not (name := applicable(assigned, got.dtype)):
        return lambda: None
    devices = [got, peer()] if STANDARDS[name].needs_peer else [got]
    measured = measure(name, devices, as_upstream_has_it(reference, got.dtype), readout)

    def result() -> StandardResult:
        read = {figure: values() for figure, values in measured.items()}
        own, peers = ({figure: values[side] for figure, values in read.items()} for side in (0, -1))
        return decide(name, got.dtype, own, peers)

    return result
