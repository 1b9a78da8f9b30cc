"""Calls recorded on an H200 with torch 2.11, judged here: a CPU judged by itself proves nothing about false alarms."""

import gzip
import struct

import pytest
import torch
from support import SAMPLES, tampered

from msprobe_lite.compare import check, checking
from msprobe_lite.records.call import Snapshot, leaves
from msprobe_lite.records.call_codec import decode_call
from msprobe_lite.records.result import Status


def recorded_calls():
    with gzip.open(SAMPLES / "gpu_calls.gz") as file:
        while length := file.read(4):
            yield decode_call(bytearray(file.read(*struct.unpack(">I", length))))


def main_output(call):
    first = next(leaves(call.result))[1]
    return first.values if isinstance(first, Snapshot) and first.dtype.is_floating_point else torch.empty(0)


CALLS = list(recorded_calls())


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


@pytest.mark.parametrize(
    "change",
    [
        lambda values: values,
        lambda values: values * (1 + 2 * torch.finfo(values.dtype).eps),
        lambda values: values.nextafter(values * 0),
        lambda values: values.half().to(values.dtype),
    ],
    ids=["as it was", "a small gain", "one step down", "through fp16"],
)
def test_a_glance_passes_only_what_the_full_rules_pass(monkeypatch, change):
    calls = [tampered(call, change) for call in CALLS[::2] if main_output(call).numel()]
    quick = [check(call) for call in calls]
    monkeypatch.setattr(checking, "at_a_glance", lambda *_: None)
    assert [repr(result) for result in quick] == [repr(check(call)) for call in calls]
