"""Upstream's six precision standards, without its bugs. docs/verdict.md lists where the two differ."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from msprobe_lite.compare.metrics import LIMITS, Figure, Metrics
from msprobe_lite.compare.numbers import is_inexact, same
from msprobe_lite.compare.readout import Readout
from msprobe_lite.records.result import StandardResult

# Asked for only by the standards that need it, since it costs a further replay.
Peer = Callable[[], Tensor]
Figures = dict[str, float]
# The figures for the CSV, and whether each test was passed.
Outcome = tuple[Figures, dict[str, bool]]
Pending = Callable[[], Outcome]

_RATIO_LIMITS = {"small_fail_rate": 2, "rmse": 2, "max_rel": 10, "mean_rel": 2, "balance": 2}


def _ratio(own: float, peers: float, floor: float) -> float:
    return abs(own) / max(abs(peers), floor) if math.isfinite(own) and math.isfinite(peers) else math.nan


def _alike_if_not_finite(own: float, peers: float) -> bool:
    return own == peers or (math.isnan(own) and math.isnan(peers))


def _measured(metrics: Metrics, *names: str) -> dict[str, Figure]:
    return {name: getattr(metrics, name)() for name in names}


def _binary(got: Tensor, reference: Tensor, _peer: Peer, readout: Readout) -> Pending:
    equal = readout.later(same(got, reference).sum())
    return lambda: ({"mismatch_rate": 1 - equal() / len(got)}, {"mismatch_rate": equal() == len(got)})


def _thresholds(metrics: Metrics) -> Pending:
    rates = _measured(metrics, "nonfinite_fail_rate", "rel_fail_rate", "abs_fail_rate")

    def outcome() -> Outcome:
        figures = {name: rate()[0] for name, rate in rates.items()}
        return figures, {name: rate == 0 for name, rate in figures.items()}

    return outcome


def _absolute_threshold(got: Tensor, reference: Tensor, _peer: Peer, readout: Readout) -> Pending:
    return _thresholds(Metrics([got], reference, LIMITS[got.dtype], readout))


def _accumulative_error(got: Tensor, reference: Tensor, _peer: Peer, readout: Readout) -> Pending:
    limits = LIMITS[got.dtype]
    bound = limits.accumulative_bound
    metrics = Metrics([got], reference, limits._replace(small=1, rtol=bound, atol=bound), readout)
    thresholds, balances = _thresholds(metrics), metrics.balance()

    def outcome() -> Outcome:
        (figures, passed), (balance,) = thresholds(), balances()
        return figures | {"balance": balance}, passed | {"balance": balance <= limits.accumulative_balance}

    return outcome


def _thousandth(got: Tensor, reference: Tensor, _peer: Peer, readout: Readout) -> Pending:
    share = Metrics([got], reference, LIMITS[got.dtype], readout).within_thousandth()
    return lambda: ({"within_thousandth": share()[0]}, {"within_thousandth": share()[0] >= 0.999})


def _ulp(got: Tensor, reference: Tensor, peer: Peer, readout: Readout) -> Pending:
    both = Metrics([got, peer()], reference, LIMITS[got.dtype], readout)
    means, shares = both.ulp_mean(), both.ulp_share()

    def outcome() -> Outcome:
        (mean, peers_mean), (share, peers_share) = means(), shares()
        ratio = _ratio(share, peers_share, LIMITS[got.dtype].floor)
        few = mean < 64 or share < 0.05 if got.dtype == torch.float32 else share < 0.001
        comparable = math.isfinite(mean + peers_mean) or _alike_if_not_finite(mean, peers_mean)
        figures = {"ulp_mean": mean, "ulp_share": share, "ulp_share_ratio": ratio}
        return figures, {"ulp": comparable and (few or ratio <= 1)}

    return outcome


def _benchmark(got: Tensor, reference: Tensor, peer: Peer, readout: Readout) -> Pending:
    both = Metrics([got, peer()], reference, LIMITS[got.dtype], readout)
    measured = _measured(both, *_RATIO_LIMITS, "nonfinite_fail_rate")

    def outcome() -> Outcome:
        figures, passed = {}, {}
        for name, limit in _RATIO_LIMITS.items():
            mine, theirs = measured[name]()
            ratio = figures[name] = _ratio(mine, theirs, LIMITS[got.dtype].floor)
            passed[name] = _alike_if_not_finite(mine, theirs) if math.isnan(ratio) else ratio <= limit
        # Upstream leaves these positions out, and so passes a device that returns NaN.
        mine, theirs = measured["nonfinite_fail_rate"]()
        if mine > 0:
            figures["nonfinite_fail_rate"], passed["nonfinite_fail_rate"] = mine, mine <= theirs
        return figures, passed

    return outcome


_STANDARDS: dict[str, Callable[[Tensor, Tensor, Peer, Readout], Pending]] = {
    "binary": _binary,
    "absolute_threshold": _absolute_threshold,
    "thousandth": _thousandth,
    "ulp": _ulp,
    "benchmark": _benchmark,
    "accumulative_error": _accumulative_error,
}


def queue_standard(
    name: str, got: Tensor, reference: Tensor, peer: Peer, readout: Readout
) -> Callable[[], StandardResult | None]:
    """The tensors are flat. The answer is None for a dtype that upstream does not judge."""
    if not is_inexact(got.dtype):
        name = "binary"
    elif got.dtype not in LIMITS:
        return lambda: None
    elif got.dtype != torch.float32:
        reference = reference.float()
    outcome = _STANDARDS[name](got, reference, peer, readout)

    def result() -> StandardResult:
        figures, passed = outcome()
        # The benchmark standard shows its balance, but does not count it.
        counted = (ok for test, ok in passed.items() if (name, test) != ("benchmark", "balance"))
        return StandardResult(name, all(counted), figures, passed)

    return result
