"""Late slices use only what an NPU can run, and a library's NPU kernel is checked against its CPU kernel."""

import pytest
import torch
from helpers.calls import capturing
from helpers.npu import DEVICE

import msprobe_lite

pytestmark = pytest.mark.npu_sim


def test_long_reductions_and_selections_are_sliced_and_pass():
    x = torch.randn(1031, 1021, generator=torch.Generator().manual_seed(0)).bfloat16().to(DEVICE)
    with capturing(sample_all=False) as calls:
        torch._foreach_norm([x, x[0]])
        x.norm(), x.mean(), x.amax(), x.argmax(), x.var(), x.flatten().topk(9), x[x > 0], x.masked_scatter(x > 0, x)
    assert all(call.slices for call in calls) and len(calls) >= 10
    assert calls.not_passing() == []


def test_a_slice_keeps_the_argument_that_its_rule_gives_in_place_of_a_default():
    log_prob, target = torch.randn(2000, 500).log_softmax(-1).to(DEVICE), torch.randint(500, (2000,)).to(DEVICE)
    with capturing(sample_all=False) as calls:
        torch.ops.npu.npu_cross_entropy_loss_backward(torch.ones(1).to(DEVICE), log_prob, target)  # a mean, by default
    assert calls[-1].slices and calls.not_passing() == []


@pytest.mark.parametrize(("gain", "outcome"), [(1, "clean"), (1.1, "wrong")])
def test_a_librarys_kernel_needs_no_reference(gain, outcome, tmp_path):
    library = torch.library.Library(f"{outcome}_vision", "DEF")
    library.define("blur(Tensor x) -> Tensor")
    library.impl("blur", lambda x: (x[1:] + x[:-1]) / 2, "CPU")
    library.impl("blur", lambda x: x[1:].lerp(x[:-1], 0.5) * gain, "PrivateUse1")
    x = torch.randn(40, 30, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    with msprobe_lite.attach(out=tmp_path) as session:
        getattr(torch.ops, library.ns).blur(x)
    assert session.summary.outcome == outcome
