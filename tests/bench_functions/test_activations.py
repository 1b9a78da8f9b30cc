"""Compares the references for activations with formulas that share no code with them."""

import math
from dataclasses import replace

import pytest
import torch
from helpers.references import (
    Formula,
    call_with_kernel,
    for_each,
    gradient_of,
    randn,
    reference,
)
from torch.nn import functional
from torch.testing import assert_close

from msprobe_lite.compare.checking import check
from msprobe_lite.records.result import Status


def fast_gelu(x):
    return functional.silu(1.702 * x) / 1.702


def gelu(x, approximate):
    if approximate == "tanh":
        return x / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / 2 * torch.erfc(-x / math.sqrt(2))


def swiglu(x, dim):
    gate = x.narrow(dim, 0, x.shape[dim] // 2)
    return gate * functional.glu(x.roll(x.shape[dim] // 2, dim), dim)


@for_each(
    Formula("npu::fast_gelu", fast_gelu),
    Formula("npu::npu_fast_gelu", fast_gelu),
    Formula("npu::npu_fast_gelu_backward", gradient_of(fast_gelu)),
    Formula("npu::npu_gelu", gelu),
    Formula("npu::npu_gelu_backward", gradient_of(gelu)),
    Formula("npu::npu_mish", functional.mish),
    Formula("npu::npu_mish_backward", gradient_of(functional.mish)),
    Formula("npu::npu_swiglu", swiglu),
    Formula("npu::npu_swiglu_backward", gradient_of(swiglu)),
    Formula("aten::log_sigmoid_backward.default", gradient_of(lambda x, buffer: functional.logsigmoid(x))),
)
def test_the_reference_agrees_with_an_independent_formula(formula, device):
    formula.assert_agrees(device)


@pytest.mark.parametrize("name", ["npu.fast_gelu", "npu.npu_fast_gelu"])
def test_fast_gelu_has_its_published_values(name):
    x = torch.tensor([1.0, 2.0], dtype=torch.float64)
    assert reference(name, input=x).tolist() == pytest.approx([0.8458, 1.9357], abs=1e-4)
    derivatives = reference("npu.npu_fast_gelu_backward", grad=torch.ones(2), input=x)
    assert derivatives.tolist() == pytest.approx([1.0678, 1.0738], abs=1e-4)
    x, grad = randn(50), randn(50)
    expected = torch.autograd.grad(reference(name, input=x), x, grad)[0]
    assert_close(reference("npu.npu_fast_gelu_backward", grad=grad, input=x), expected)


@pytest.mark.parametrize(("form", "values"), [("none", [0.841345, -0.045500]), ("tanh", [0.841192, -0.045402])])
def test_gelu_has_its_known_values(form, values):
    x = torch.tensor([1.0, -2.0], dtype=torch.float64)
    assert reference("npu.npu_gelu", input=x, approximate=form).tolist() == pytest.approx(values, abs=1e-6)


def test_an_argument_that_is_not_modelled_is_a_skip_that_names_it():
    call = call_with_kernel("npu.fast_gelu.default", lambda x: x * (1.702 * x).sigmoid(), input=torch.randn(9))
    assert check(call).status is Status.PASS
    result = check(replace(call, arguments=call.arguments | {"steepness": 2}))
    assert (result.status, result.message) == (Status.SKIP, "the reference does not model the argument `steepness`")
