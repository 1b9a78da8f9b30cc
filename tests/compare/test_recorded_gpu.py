"""Calls recorded on an H200 with torch 2.11. A CPU that is checked against itself says little about false alarms."""

import pytest
from helpers.calls import tampered
from helpers.gpu_calls import CALLS, main_output

from msprobe_lite.compare.checking import check
from msprobe_lite.records.result import Status

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.op)
def test_no_false_alarm(call):
    result = check(call)
    assert call.device.type == "cuda"
    explained = result.status is Status.WARNING and "explained by TF32" in result.message
    assert result.status is Status.PASS or explained, result.message


@pytest.mark.parametrize(
    "call",
    [call for call in CALLS if main_output(call).count_nonzero() > 100 and main_output(call).abs().max() < 1e30],
    ids=lambda call: call.op,
)
def test_no_miss(call):
    def one_element(values):
        values.view(-1)[-1] += values.double().square().mean().sqrt() / 2

    assert check(tampered(call, one_element)).status is Status.ERROR
    assert check(tampered(call, lambda values: values * 1.02)).status is Status.ERROR
