"""Tests that the shortcuts for a CPU give the figures of the general formulas, which a GPU uses."""

import pytest
import torch

from msprobe_lite.compare.batched_read import BatchedRead
from msprobe_lite.compare.standards.metrics import LIMITS, Metrics
from msprobe_lite.compare.standards.three_way import (
    STANDARDS,
    standard_without_error,
    start_standard,
    to_upstream_precision,
)

FIGURES = sorted({name for each in STANDARDS.values() for name in (*each.needs, *each.optional)} - {"mismatch_rate"})


@pytest.mark.parametrize("dtype", LIMITS)
@pytest.mark.parametrize("scale", [1.0, 1e-3, 1e-7, 0.0])
def test_leaving_out_masks_changes_no_figure(dtype, scale):
    exact = torch.rand(500, dtype=torch.float64) + 1
    exact[::3] *= scale
    devices = [(exact * (1 + noise * torch.randn(500)) + noise / 100).to(dtype) for noise in (1e-2, 1e-6)]
    quick, general = (Metrics(devices, to_upstream_precision(exact, dtype), LIMITS[dtype], BatchedRead()) for _ in "12")
    assert quick._is_all_finite
    general._is_all_finite = general._is_all_normal = False
    for figure in FIGURES:
        assert getattr(quick, figure)()() == getattr(general, figure)()(), figure


@pytest.mark.parametrize("dtype", [*LIMITS, torch.float64, torch.int64])
@pytest.mark.parametrize("name", STANDARDS)
def test_the_verdict_on_an_equal_output_is_the_measured_one(name, dtype):
    values = torch.tensor([0.0, 1e-7, -3.0, 1000.0]).to(dtype)
    reference = values.double() if dtype.is_floating_point else values
    measured = start_standard(name, values, reference, lambda: values, BatchedRead())()
    assert repr(standard_without_error(name, dtype)) == repr(measured)
