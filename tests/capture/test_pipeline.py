"""What the pipeline counts, passes over and sends, and how it handles errors."""

import math

import pytest
import torch
from helpers.calls import capturing
from helpers.faulty_kernels import corrupting
from torch import nn

from msprobe_lite.capture import kernel_capture, pipeline
from msprobe_lite.capture.sources import dispatcher
from msprobe_lite.compare.checking import check
from msprobe_lite.records.result import Status
from msprobe_lite.testing.injection import _FaultyDevice

pytestmark = pytest.mark.all_torch_versions


def test_auto_captures_the_first_call_of_each_signature_and_counts_the_rest():
    x = torch.ones(4, 4)
    half = x.half()
    with capturing(sample_all=False, repeat_share=0) as calls:
        for tensor in (x, x, x.T, half, x[:2], x):
            tensor * 0.5
            tensor * 0.25
    assert [(call.arguments["self"].shape, call.arguments["self"].strides) for call in calls] == [
        ((4, 4), (4, 1)),
        ((4, 4), (1, 4)),
        ((4, 4), (4, 1)),
        ((2, 4), (4, 1)),
    ]
    assert (calls.tally.sent, calls.tally.not_sampled, calls.tally.passed_over) == (4, 8, {"views": 2})


def test_tensors_without_data_are_passed_over():
    with capturing() as calls:
        torch.ones(3, device="meta").exp()
        with torch._subclasses.FakeTensorMode():
            torch.ones(3).exp()
    assert calls == []
    assert calls.tally.passed_over["no data"] == 4
    assert calls.tally.capture_faults == 0


def test_the_users_exception_passes_unchanged_and_capture_goes_on():
    model = nn.Sequential(nn.Linear(4, 8))
    with capturing(model) as calls:
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            model(torch.ones(2, 5))
        torch.ones(2).exp()
    assert calls.one("exp").origin.module == ""
    assert calls.tally.capture_faults == 0


@pytest.mark.parametrize(
    ("module", "name"),
    [
        (kernel_capture, "CallSnapshot"),
        (pipeline, "stored_bytes"),
        (pipeline, "signature_key"),
        (dispatcher, "kernel_of"),
    ],
)
def test_an_internal_error_is_logged_once_and_counted(monkeypatch, caplog, module, name):
    monkeypatch.setattr(module, name, lambda *args, **kwargs: 1 / 0)
    x = torch.ones(2)
    with capturing() as calls:
        assert (x + x + x).tolist() == [3, 3]
    assert calls.tally.capture_faults == calls.tally.sent + calls.tally.dropped == 2
    assert caplog.text.count("a fault in msprobe_lite") == 1


def test_a_nan_in_a_call_that_was_not_sampled_is_reported_and_then_captured():
    model, x, seen = nn.Sequential(*(nn.Tanh() for _ in range(6))), torch.ones(9, 5), []

    def fourth(output):
        seen.append(None)
        output[3, 3] = math.nan if len(seen) % 6 == 4 else output[3, 3]

    with _FaultyDevice({"tanh": corrupting(fourth)}), capturing(model, sample_all=False, repeat_share=0) as calls:
        for _ in range(2):
            model(x)
    found = [
        (result.status, result.origin.step, result.origin.module)
        for result in map(check, calls)
        if result.status is not Status.PASS
    ]
    assert found == [(Status.WARNING, 0, "3"), (Status.ERROR, 1, "3")]
    assert calls.tally.sent + calls.tally.not_sampled == 12


def test_masks_and_unwritten_memory_are_not_reported_and_do_not_hide_a_later_nan():
    cache, x, first = torch.full((4, 4), math.nan), torch.ones(4, 4), torch.tensor([0])
    with capturing(sample_all=False, repeat_share=0) as calls:
        for sign in (1.0, 1.0, -1.0):
            (0 * x / 0).nan_to_num_().sum()
            x.masked_fill(x > 0, -math.inf).add(x)
            torch.full_like(x, math.nan).mul(x).nan_to_num()
            cache.index_copy_(0, first, x[:1])
            (sign * x).sqrt()
    assert [result.op for result in map(check, calls) if result.status is not Status.PASS] == [
        "aten.div.Tensor"
    ] * 2 + ["aten.sqrt.default"]
