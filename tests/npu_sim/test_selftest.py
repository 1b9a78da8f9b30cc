"""The self-test's features and samples on the simulated NPU."""

import math

import msgspec
import pytest
import torch
from helpers.npu import DEVICE

from msprobe_lite.capture.monitors import screen_support
from msprobe_lite.selftest.device import DeviceFailure
from msprobe_lite.selftest.features import FEATURES, try_feature
from msprobe_lite.selftest.kernels import operator_names, try_operator
from msprobe_lite.selftest.messages import CaseResult, CaseStatus
from msprobe_lite.testing import inject
from msprobe_lite.testing.injection import with_wrong_kernels
from msprobe_lite.testing.npu.task_queue import QUEUE

pytestmark = pytest.mark.npu_sim

ON_DEVICE = {name.partition(".")[0] for name in torch._C._dispatch_get_registrations_for_dispatch_key("PrivateUse1")}
SIMULATED = [name for name in operator_names(()) if name.partition(".")[0] in ON_DEVICE and "aten::" not in name]


def results(messages):
    return [message for message in messages if isinstance(message, CaseResult)]


@pytest.mark.parametrize("name", [name for name in FEATURES if name not in ("server", "recurrent")])
def test_a_feature_passes(name):
    assert results(try_feature(name, DEVICE)) == [CaseResult(CaseStatus.PASS)]


@pytest.mark.parametrize(
    ("name", "operator", "wrong"),
    [
        ("copies", "_to_copy", lambda op, x, **options: op(x.flip(0) if options.get("non_blocking") else x, **options)),
        ("slices", "amax", lambda op, *args: op(*args) + 1),
        ("training", "silu", lambda op, x: x.relu()),
    ],
)
def test_a_feature_fails_on_a_device_that_is_wrong(name, operator, wrong):
    with with_wrong_kernels({operator: wrong}):
        (result,) = results(try_feature(name, DEVICE))
    assert result.status is CaseStatus.ERROR


def test_reductions_that_lose_a_nan_fail_the_screen(monkeypatch):
    monkeypatch.setattr(screen_support, "magnitudes", lambda tensors: torch.ones(len(tensors), device=DEVICE))
    (result,) = results(try_feature("nan-screen", DEVICE))
    assert result.status is CaseStatus.SKIP and "loses it" in result.message


@pytest.mark.parametrize("name", [*SIMULATED, "aten::_fused_sgd_", "aten::_batch_norm_no_update"])
def test_a_simulated_kernel_passes_on_its_samples(name):
    cases = results(try_operator(name, DEVICE))
    # The simulator does not implement every option.
    taken = [case for case in cases if not (case.status is CaseStatus.REFUSED and "simulated" in case.message)]
    assert taken and [case for case in taken if case.status is not CaseStatus.PASS] == []


def test_a_wrong_kernel_is_an_error_and_a_right_one_is_also_sliced():
    assert any(case.case.endswith("sliced") for case in results(try_operator("npu::npu_swiglu", DEVICE)))
    with inject("N11"):
        assert {case.status for case in results(try_operator("npu::npu_swiglu", DEVICE))} == {CaseStatus.ERROR}


def test_a_result_of_nan_is_an_error_that_can_be_sent():
    with with_wrong_kernels({"npu_swiglu": lambda op, *args: op(*args) * math.nan}):
        cases = results(try_operator("npu::npu_swiglu", DEVICE))
    assert {case.status for case in cases} == {CaseStatus.ERROR}
    assert msgspec.json.decode(msgspec.json.encode(cases), type=list[CaseResult]) == cases


def test_a_kernel_that_stops_the_device_after_it_has_returned_is_noticed():
    def poisonous(op, *args, **kwargs):
        result = op(*args, **kwargs)
        QUEUE.fail("aclnnSwiGlu")
        return result

    try:
        with with_wrong_kernels({"npu_swiglu": poisonous}), pytest.raises(DeviceFailure, match="aclnnSwiGlu"):
            results(try_operator("npu::npu_swiglu", DEVICE))
    finally:
        QUEUE.restart()
