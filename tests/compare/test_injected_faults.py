"""Each fault of `msprobe_lite.testing` is found in its own operators, and in no other."""

import contextlib

import pytest
from helpers.calls import capturing

from msprobe_lite.compare.checking import check
from msprobe_lite.records.result import Status
from msprobe_lite.testing import FAULTS, inject

pytestmark = pytest.mark.slow

# The operators that each workload reaches on a CPU, and the words that must point at the cause.
EXPECTED = {
    "F01": ("hardswish_backward", "only where `self` is 3"),
    "F02": ("masked_scatter_backward", "only in the last 3 rows"),
    "F03": ("add mul div", "fraction bits"),
    "F04": ("addcdiv_ addcmul_", "still hold their old values"),
    "F05": ("native_layer_norm", "elements are off"),
    "F06": ("sum mean _softmax _log_softmax", "times its right value"),
    "F07": ("mm", "fraction bits"),
    "F08": ("_to_copy", "truncated, not rounded"),
    "F09": ("mm", "saturates"),
    "F10": ("relu clamp", "a NaN was lost"),
    "F11": ("abs", "rounded through float32"),
    "F12": ("nll_loss_forward", "expected 3.06"),
    "F13": ("index_put", "elements are off"),
    "F14": ("_softmax_backward_data", "grad_output: this input must not be written"),
    "F15": ("bernoulli_", "of 4,096 draws are 1"),
    "F15b": ("bernoulli_", "shifted by 1,024 elements"),
    "F16": ("_safe_softmax _scaled_dot_product_flash_attention_for_cpu", "the first 3 rows; they are all NaN"),
    "F17": ("bmm", "elements are off"),
    "F18": ("_softmax", "only in the first row"),
    "F19": ("avg_pool2d_backward", "elements are off"),
    "F20": ("_foreach_addcdiv_", "self[24]"),
    "F21": ("allreduce_ _reduce_scatter_base_", "they are all zero"),
    "F22": ("mul div", "1.98 times its right value"),
    "F23": ("topk", "-1 is out of range"),
    "F24": ("baddbmm", "they are all NaN"),
}


def errors_in(fault, device):
    with device, capturing() as calls:
        FAULTS[fault].workload("cpu")
    results = [check(call) for call in calls]
    assert [result.message for result in results if result.status is Status.SKIP] == []
    return [result for result in results if result.status is Status.ERROR]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_found_in_its_operators_and_no_other(fault):
    errors = errors_in(fault, inject(fault))
    operators, words = EXPECTED[fault]
    assert {error.op.split(".")[1] for error in errors} == set(operators.split()) <= FAULTS[fault].operators
    assert words in errors[0].message


@pytest.mark.parametrize("fault", {fault.workload: name for name, fault in FAULTS.items()}.values())
def test_the_workload_alone_is_clean(fault):
    assert errors_in(fault, contextlib.nullcontext()) == []


def test_an_unknown_fault_is_named():
    with pytest.raises(ValueError, match="no fault 'F99'; choose from F01"):
        inject("F99")
