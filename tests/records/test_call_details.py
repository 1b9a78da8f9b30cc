"""The texts of a call's arguments."""

import msgspec
import torch
from helpers.calls import call_of
from helpers.results import make_result

from msprobe_lite.records.call import Call
from msprobe_lite.records.call_details import with_call_details
from msprobe_lite.records.invariants import Invariant
from msprobe_lite.records.metadata import DeviceInfo
from msprobe_lite.records.programs import PROGRAM
from msprobe_lite.records.result import Status


def arguments_of(call):
    return with_call_details(make_result(), call).arguments


def test_a_tensor_is_described_by_its_layout_and_not_by_its_values():
    call = call_of(lambda a, b: torch.add(a, b, alpha=2), torch.ones(2, 3), torch.ones(3, 2).half().t())
    assert arguments_of(call) == {"self": "float32 [2, 3]", "other": "float16 [2, 3], strides [1, 2]", "alpha": "2"}


def test_the_texts_stay_small():
    call = Call("x.y.default", arguments={str(at): [["long" * 999] * 999] * 999 for at in range(999)})
    assert len(msgspec.json.encode(arguments_of(call))) < 8000


def test_our_own_arguments_are_left_out():
    assert not arguments_of(Call(Invariant.REPLICAS.op, arguments={"samples": "weights"}))
    launch = {PROGRAM: "{}", "names": ["BLOCK"], "arguments": [64]}
    assert arguments_of(Call("triton.add.default", arguments=launch)) == {"BLOCK": "64"}


def test_only_a_call_that_did_not_pass_keeps_its_device():
    call = Call("x.y.default", device=DeviceInfo("npu", "Ascend910B", "torch 2.7"))
    assert with_call_details(make_result(), call).device is None
    assert with_call_details(make_result(status=Status.ERROR), call).device == call.device
