"""Latencies, and the table of speed-ups."""

import pytest
from helpers.sweeps import tables_in

from msprobe_lite.sweep.results import CaseResult, CaseStatus, timing_table
from msprobe_lite.sweep.timing import measure_latency


def test_latency_leaves_out_the_warm_up_and_waits_for_the_device():
    now, queued, costs = [0.0], [], iter([5.0, 1.0])

    def wait():
        now[0] += sum(queued)
        queued.clear()

    assert measure_latency(lambda: queued.append(next(costs, 0.001)), wait, lambda: now[0]) == pytest.approx(0.001)


def test_the_mean_is_geometric_and_one_wrong_case_means_no_mean():
    def row(dtype, status, candidate):
        return CaseResult(
            "mul",
            dtype,
            "4",
            "",
            "forward",
            CaseStatus(status),
            nbytes=2_000_000,
            baseline_seconds=0.004,
            candidate_seconds=candidate,
        )

    rows = [row("a", "pass", 0.0005), row("a", "pass", 0.008), row("b", "pass", 0.001), row("b", "accepted", 0.001)]
    cases, means = tables_in(timing_table(rows))
    assert [(each["speed-up"], each["GB/s"]) for each in cases[::3]] == [("8.00x", "4.000"), ("-", "-")]
    assert [each["mean speed-up"] for each in means] == ["2.00x", "-"]
