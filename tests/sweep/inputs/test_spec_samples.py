"""Cases from the sample inputs in an operator's spec."""

import pytest
import torch

from msprobe_lite import MsprobeError
from msprobe_lite.capture.devices import CPU
from msprobe_lite.operators.samples import Sample
from msprobe_lite.sweep.grid import Grid
from msprobe_lite.sweep.inputs.spec_samples import sample_cases


def add_samples(make):
    yield Sample(make.contiguous(3, 4).t(), make.contiguous(4, 3), alpha=2)
    yield Sample(make.contiguous(5), make.contiguous(5)).in_place()


def test_each_sample_is_a_case_in_each_dtype_with_its_strides_and_its_form():
    cases = sample_cases({"aten::add": add_samples}, Grid())
    assert [case.label for case in cases] == [
        label
        for dtype in ("float32", "float16", "bfloat16")
        for label in (f"add {dtype} 4x3 sample 0", f"add_ {dtype} 5 sample 1")
    ]
    left, right = tensors = cases[0].make_tensors(CPU)
    assert left.stride() == (1, 4)
    assert torch.equal(cases[0].bind(cases[0].function, tensors, CPU)(), left + 2 * right)


def test_samples_have_no_other_shapes_and_no_mixed_dtypes():
    assert not sample_cases({"aten::add": add_samples}, Grid(shapes=((2, 2),)))
    grid = Grid(dtypes=((torch.float32, torch.bfloat16), (torch.float16,)))
    assert {case.dtypes for case in sample_cases({"aten::add": add_samples}, grid)} == {"float16"}


def test_a_form_that_this_process_lacks_is_left_out_and_a_missing_operator_is_refused():
    assert {case.name for case in sample_cases({"aten::maximum": add_samples}, Grid())} == {"maximum"}
    with pytest.raises(MsprobeError, match="no operator `absent::add`"):
        sample_cases({"absent::add": add_samples}, Grid())
