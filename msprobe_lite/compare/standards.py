"""Upstream's six precision standards, without its bugs. docs/verdict.md lists where the two differ."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from msprobe_lite.compare.metrics import LIMITS, Metrics
from msprobe_lite.compare.numbers import is_inexact, same
from msprobe_lite.records.result import StandardResult

# Asked for only by the standards that need it, since it costs a further replay.
Peer = Callable[[], Tensor]
Figures = dict[str, float]
# The figures for the CSV, and whether each test was passed.
Outcome = tuple[Figures, dict[str, bool]]

_RATIO_LIMITS = {"small_fail_rate": 2, "rmse": 2, "max_rel": 10, "mean_rel": 2, "balance": 2}


def _ratio(own: float, peers: float, floor: float) -> float:
    return abs(own) / max(abs(peers), floor) if math.isfinite(own) and math.isfinite(peers) else math.nan


def _alike_if_not_finite(own: float, peers: float) -> bool:
    return own == peers or (math.isnan(own) and math.isnan(peers))


def _both(got: Tensor, reference: Tensor, peer: Peer) -> tuple[Metrics, Metrics]:
    own, peers = Metrics(got, reference, LIMITS[got.dtype]), peer()
    return own, own if torch.equal(got, peers) else Metrics(peers, reference, LIMITS[got.dtype])


def _binary(got: Tensor, reference: Tensor, _peer: Peer) -> Outcome:
    rate = 1 - int(same(got, reference).count_nonzero()) / got.numel()
    return {"mismatch_rate": rate}, {"mismatch_rate": rate == 0}


def _thresholds(metrics: Metrics) -> Outcome:
    figures = {name: getattr(metrics, name)() for name in ("nonfinite_fail_rate", "rel_fail_rate", "abs_fail_rate")}
    return figures, {name: rate == 0 for name, rate in figures.items()}


def _absolute_threshold(got: Tensor, reference: Tensor, _peer: Peer) -> Outcome:
    return _thresholds(Metrics(got, reference, LIMITS[got.dtype]))


def _accumulative_error(got: Tensor, reference: Tensor, _peer: Peer) -> Outcome:
    limits = LIMITS[got.dtype]
    bound = limits.accumulative_bound
    metrics = Metrics(got, reference, limits._replace(small=1, rtol=bound, atol=bound))
    (figures, passed), balance = _thresholds(metrics), metrics.balance()
    return figures | {"balance": balance}, passed | {"balance": balance <= limits.accumulative_balance}


def _thousandth(got: Tensor, reference: Tensor, _peer: Peer) -> Outcome:
    share = Metrics(got, reference, LIMITS[got.dtype]).within_thousandth()
    return {"within_thousandth": share}, {"within_thousandth": share >= 0.999}


def _ulp(got: Tensor, reference: Tensor, peer: Peer) -> Outcome:
    own, peers = _both(got, reference, peer)
    mean, share, peers_mean = own.ulp_mean(), own.ulp_share(), peers.ulp_mean()
    ratio = _ratio(share, peers.ulp_share(), LIMITS[got.dtype].floor)
    few = mean < 64 or share < 0.05 if got.dtype == torch.float32 else share < 0.001
    comparable = math.isfinite(mean + peers_mean) or _alike_if_not_finite(mean, peers_mean)
    return {"ulp_mean": mean, "ulp_share": share, "ulp_share_ratio": ratio}, {"ulp": comparable and (few or ratio <= 1)}


def _benchmark(got: Tensor, reference: Tensor, peer: Peer) -> Outcome:
    own, peers = _both(got, reference, peer)
    figures, passed = {}, {}
    for name, limit in _RATIO_LIMITS.items():
        mine = getattr(own, name)()
        theirs = mine if peers is own else getattr(peers, name)()
        ratio = figures[name] = _ratio(mine, theirs, LIMITS[got.dtype].floor)
        passed[name] = _alike_if_not_finite(mine, theirs) if math.isnan(ratio) else ratio <= limit
    # Upstream leaves these positions out, and so passes a device that returns NaN.
    if (rate := own.nonfinite_fail_rate()) > 0:
        figures["nonfinite_fail_rate"], passed["nonfinite_fail_rate"] = rate, rate <= peers.nonfinite_fail_rate()
    return figures, passed


_STANDARDS: dict[str, Callable[[Tensor, Tensor, Peer], Outcome]] = {
    "binary": _binary,
    "absolute_threshold": _absolute_threshold,
    "thousandth": _thousandth,
    "ulp": _ulp,
    "benchmark": _benchmark,
    "accumulative_error": _accumulative_error,
}


def apply_standard(name: str, got: Tensor, reference: Tensor, peer: Peer) -> StandardResult | None:
    """None for a dtype that upstream does not judge."""
    if not is_inexact(got.dtype):
        name = "binary"
    elif got.dtype not in LIMITS:
        return None
    elif got.dtype != torch.float32:
        reference = reference.float()
    figures, passed = _STANDARDS[name](got, reference, peer)
    # The benchmark standard shows its balance, but does not count it.
    counted = {test: ok for test, ok in passed.items() if (name, test) != ("benchmark", "balance")}
    return StandardResult(name, all(counted.values()), figures, passed)
