"""Compares the references for matmuls with torch's own, with autograd, and with loops over rows."""

from itertools import islice

import pytest
import torch
from helpers.calls import tampered
from helpers.references import (
    Formula,
    call_with_kernel,
    expect,
    fails,
    for_each,
    gradients,
    passes,
    randn,
    reference,
    skips,
)
from helpers.samples import sample_calls
from torch.nn import functional
from torch.testing import assert_close

from msprobe_lite.compare.checking import check
from msprobe_lite.records.result import Status


def expert_of_each_row(group_list, group_list_type=0, **_):
    listed = group_list if isinstance(group_list, list) else group_list.tolist()
    if group_list_type == 0:
        listed = [end - start for start, end in zip([0, *listed], listed, strict=False)]
    return [expert for expert, size in (listed if group_list_type == 2 else enumerate(listed)) for _ in range(size)]


def grouped_matmul(x, weight, bias=None, split_item=0, group_type=None, **grouping):
    if "group_list" not in grouping:
        outputs = [left @ right for left, right in zip(x, weight, strict=True)]
        return [torch.cat(outputs)] if split_item == 2 else outputs
    experts = expert_of_each_row(**grouping)
    if group_type == 2:
        return [torch.stack([(x[0] * (torch.tensor(experts) == n)) @ weight[0] for n in range(3)])]
    matrices, biases = (each[0] if len(each) == 1 else each for each in (weight, bias))
    rows = torch.stack([row @ matrices[n] + biases[n] for row, n in zip(x[0], experts, strict=True)])
    return rows.split([experts.count(n) for n in range(3)]) if split_item == 1 else [rows]


def matmul_backward(grad, left, right, mask):
    return [
        each if wanted else None for each, wanted in zip(gradients(torch.matmul, grad, left, right), mask, strict=True)
    ]


class FloatingFormula(Formula):
    def calls(self, dtype):
        """Leave out the quantised samples, which come last. test_grouped_matmul.py has those."""
        return islice(super().calls(dtype), 8)


GROUPED = FloatingFormula("npu::npu_grouped_matmul", grouped_matmul)


@for_each(
    Formula("npu::npu_linear", functional.linear),
    Formula("npu::npu_linear_backward", lambda grad, *operands: gradients(functional.linear, grad, *operands)),
    Formula("aten::matmul_backward", matmul_backward),
    GROUPED,
)
def test_the_reference_agrees_with_an_independent_formula(formula, device):
    formula.assert_agrees(device)


def test_linear_and_its_gradients():
    x, weight, bias, grad = randn(5, 3), randn(4, 3), randn(4), randn(5, 4)
    expected = functional.linear(x, weight, bias)
    assert_close(reference("npu.npu_linear", input=x, weight=weight, bias=bias), expected)
    assert_close(reference("npu.npu_linear", input=x, weight=weight), expected - bias)
    got = reference("npu.npu_linear_backward", grad=grad, input=x, weight=weight)
    assert_close(got, torch.autograd.grad(expected, (x, weight), grad))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3,), (3,)),
        ((3,), (3, 4)),
        ((2, 3), (3,)),
        ((2, 3), (3, 4)),
        ((5, 2, 3), (3, 4)),
        ((2, 3), (5, 3, 4)),
        ((5, 2, 3), (3,)),
        ((3,), (5, 3, 4)),
        ((1, 2, 3), (5, 3, 4)),
        ((6, 1, 2, 3), (5, 3, 4)),
    ],
    ids=str,
)
def test_matmul_backward_for_every_rank(left, right):
    a, b = randn(*left), randn(*right)
    grad = torch.randn_like(a @ b)
    got = reference("aten.matmul_backward", grad=grad, self=a, other=b, mask=[True, True])
    for output, expected in zip(got, torch.autograd.grad(a @ b, (a, b), grad), strict=True):
        # Two batches keep their broadcast shape, which autograd sums afterwards.
        whole = output.value if output.value.numel() > expected.numel() else output.value.reshape(expected.shape)
        assert_close(whole.sum_to_size(expected.shape), expected)
        assert (whole.dim() == 4) == (len(left) == 4)


def test_matmul_backward_is_checked_whichever_dims_of_length_1_the_device_keeps():
    def kernel(grad, vector, matrix, mask):
        return (grad @ matrix.T).unsqueeze(0), None

    arguments = {"grad": torch.randn(4), "self": torch.randn(3), "other": torch.randn(3, 4), "mask": [True, False]}
    call = call_with_kernel("aten.matmul_backward.default", kernel, **arguments)
    assert check(call).status is Status.PASS
    assert check(tampered(call, lambda values: values * 1.001)).status is Status.ERROR


@pytest.mark.parametrize(
    ("name", "value"),
    [("act_type", 1), ("group_type", 1), ("scale", [torch.ones(3, 5)]), ("weight", [torch.ones(3, 8, 5).int()])],
)
def test_a_value_that_is_not_modelled_is_a_skip_that_names_it(name, value):
    skips(GROUPED.first_call(**{name: value}), name)


def test_rows_after_the_last_group_may_hold_anything(device):
    call = GROUPED.first_call(group_list=torch.tensor([2, 2, 6]))
    expect(Status.PASS, tampered(call, lambda values: values.index_fill(0, torch.tensor([6]), torch.nan)), device)


def test_adding_a_weight_gradient_to_its_total():
    def kernel(x, weight, total):
        for row, grad in zip(x.float(), weight.float(), strict=True):
            total.addr_(row, grad)

    for op, arguments in sample_calls("atb::_npu_matmul_add_fp32", dtype=torch.bfloat16):
        passes(call_with_kernel(str(op), kernel, **arguments))
        fails(call_with_kernel(str(op), lambda x, weight, total: kernel(x[1:], weight[1:], total), **arguments))
