"""Compares the references for transposes, sorts and casts with other ways to get the same values."""

import pytest
import torch
from helpers.calls import tampered
from helpers.references import (
    Formula,
    call_with_kernel,
    call_with_result,
    converted,
    expect,
    for_each,
    in_every_dtype,
    randn,
    reference,
    skips,
)
from torch.testing import assert_close

from msprobe_lite.records.result import Status

X = torch.arange(240, dtype=torch.float64).sin().view(3, 5, 16)


def confusion_transpose(x, perm, shape, transpose_first):
    assert perm == [1, 2, 0]
    return torch.einsum("abc->bca", x).reshape(shape) if transpose_first else torch.einsum("abc->bca", x.reshape(shape))


def confusion_transpose_backward(grad, perm, shape, transpose_first):
    """Reverse `confusion_transpose`, whose `transpose_first` was the opposite."""
    if transpose_first:
        return torch.einsum("bca->abc", grad).reshape(shape)
    return torch.einsum("bca->abc", grad.reshape(shape[1], shape[2], shape[0]))


FORMAT_CAST = Formula("npu::npu_format_cast", lambda x, acl_format: x.clone())


@for_each(
    Formula("npu::npu_confusion_transpose", confusion_transpose),
    Formula("npu::npu_confusion_transpose_backward", confusion_transpose_backward),
    FORMAT_CAST,
    FORMAT_CAST._replace(name="npu::_npu_format_cast"),
)
def test_the_reference_agrees_with_an_independent_formula(formula, device):
    formula.assert_agrees(device)


@pytest.mark.parametrize(("first", "shape"), [(True, [4, 6]), (False, [4, 2, 3])])
def test_confusion_transpose_backward_is_autograds_gradient(first, shape):
    x, perm = randn(2, 3, 4), [1, 2, 0]
    y = reference("npu.npu_confusion_transpose", input=x, perm=perm, shape=shape, transpose_first=first)
    assert_close(y, torch.einsum("abc->bca", x).reshape(shape) if first else torch.einsum("abc->bca", x.view(shape)))
    grad = randn(*y.shape)
    backward = {"grad": grad, "perm": perm, "shape": [2, 3, 4], "transpose_first": not first}
    assert_close(reference("npu.npu_confusion_transpose_backward", **backward), torch.autograd.grad(y, x, grad)[0])


@in_every_dtype
def test_a_descending_sort(dtype, device):
    x = X.to(dtype)
    call = call_with_result("npu.npu_sort_v2", x.topk(16).values, input=x, dim=-1, descending=True)
    expect(Status.PASS, call, device)
    expect(Status.ERROR, tampered(call, lambda values: values.flip(-1)), device)


@in_every_dtype
@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        ("npu_dtype_cast", {"dtype": 15}),
        ("npu_dtype_cast", {"dtype": torch.bfloat16}),  # as older releases name it
        ("_npu_dtype_cast", {"dtype": torch.bfloat16}),
        ("npu_dtype_cast_backward", {"dtype": torch.bfloat16, "grad_dtype": 6}),
        ("_npu_dtype_cast_backward", {"dtype": torch.bfloat16}),
    ],
)
def test_casts(op, arguments, dtype, device):
    x = torch.randn(99).to(dtype)
    arguments = {"grad" if op.endswith("backward") else "input": x} | arguments
    expect(Status.PASS, call_with_result(f"npu.{op}", x.bfloat16(), **arguments), device)
    expect(Status.ERROR, call_with_result(f"npu.{op}", x.half(), **arguments), device, "dtype")
    expect(Status.ERROR, call_with_result(f"npu.{op}", x.bfloat16() * 1.01, **arguments), device)


def test_a_cast_to_a_dtype_that_only_an_npu_has_is_a_skip(device):
    expect(Status.SKIP, call_with_result("npu.npu_dtype_cast", X.byte(), input=X, dtype=290), device, "`dtype`")
    arguments = {"grad": X.byte(), "dtype": torch.float32, "grad_dtype": 290}
    expect(Status.SKIP, call_with_result("npu.npu_dtype_cast_backward", X.float(), **arguments), device, "`grad_dtype`")


@pytest.mark.parametrize(
    ("op", "kernel", "arguments"),
    [
        ("npu_format_cast_.default", lambda x, src: x.copy_(src), {"input": X * 0, "src": X}),
        ("npu_format_cast_.acl_format", lambda x, _: x, {"input": X, "acl_format": 29}),
        ("npu_format_cast.Tensor", lambda x, _: x.clone(), {"input": X, "dst": X * 0}),
        ("npu_sort_v2.out", lambda x, out: out.copy_(x.sort().values), {"input": X, "out": X * 0}),
    ],
)
def test_the_overloads_that_write(op, kernel, arguments, device):
    call = call_with_kernel(f"npu.{op}", kernel, **converted(arguments, torch.float16))
    expect(Status.PASS, call, device)
    expect(Status.ERROR, tampered(call, lambda values: values.flip(0)), device)


def test_a_format_cast_with_a_custom_dtype_is_a_skip():
    skips(FORMAT_CAST.first_call(customize_dtype=1), "customize_dtype")
