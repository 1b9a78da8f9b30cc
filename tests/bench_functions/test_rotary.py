"""Compares the references for rotary embedding with a rotation matrix, and tests the warnings about its arguments."""

import pytest
import torch
from helpers.calls import tampered
from helpers.references import (
    Formula,
    argument_warnings,
    call_with_result,
    converted,
    expect,
    for_each,
    gradients,
    skips,
)

from msprobe_lite.records.result import Status

X = torch.arange(240, dtype=torch.float64).sin().view(3, 5, 16)


def rotation_matrix(mode, width=16):
    matrix = torch.zeros(width, width, dtype=torch.float64)
    for pair in range(width // 2):
        first, second = (pair, pair + width // 2) if mode == "half" else (2 * pair, 2 * pair + 1)
        matrix[first, second], matrix[second, first] = 1, -1
    return matrix


def tables(mode):
    angles = torch.arange(5.0).double()[None, :, None] * 0.5 ** torch.arange(8)
    angles = angles.repeat(1, 1, 2) if mode == "half" else angles.repeat_interleave(2, -1)
    return {"r1": angles.cos(), "r2": angles.sin()}


def rotary(x, cos, sin, mode="half", rotate=None):
    return x * cos + x @ (rotation_matrix(mode).to(x) if rotate is None else rotate) * sin


def rotary_backward(grad, x, cos, sin, mode="half"):
    return gradients(lambda *inputs: rotary(*inputs, mode), grad, x, cos, sin)


BACKWARD = Formula("npu::npu_rotary_mul_backward", rotary_backward)


@for_each(Formula("npu::npu_rotary_mul", rotary), BACKWARD)
def test_the_reference_agrees_with_an_independent_formula(formula, device):
    formula.assert_agrees(device)


def test_rotary_tables_may_be_cast_to_the_inputs_dtype_first(device):
    arguments = converted(tables("half"), torch.float32)
    out = rotary(X.float(), *(table.bfloat16().float() for table in arguments.values())).bfloat16()
    expect(Status.PASS, call_with_result("npu.npu_rotary_mul", out, input=X.bfloat16(), **arguments), device)


def test_the_gradients_of_rotary_tables_count_only_when_required(device):
    op, arguments, result = next(BACKWARD.calls(torch.bfloat16))
    call = call_with_result(op, result, **converted(arguments))
    expect(Status.PASS, tampered(call, lambda values: values * torch.nan, 1), device)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (dict(zip(("r1", "r2"), reversed(tables("half").values()), strict=True)), "looks like the sine"),
        (tables("interleave"), "laid out for `rotary_mode` = 'interleave'"),
        (tables("half") | {"rotary_mode": "interleave"}, "laid out for `rotary_mode` = 'half'"),
        (tables("half") | {"rotary_mode": "half", "rotate": rotation_matrix("interleave")}, "gradient will be wrong"),
    ],
)
def test_a_likely_mistake_in_the_tables_is_a_warning(arguments, words, device):
    call = call_with_result(
        "npu.npu_rotary_mul", rotary(X, *arguments.values()), input=X.clone().requires_grad_(), **arguments
    )
    expect(Status.WARNING, call, device, words)


@pytest.mark.parametrize(
    "arguments",
    [
        {name: table[:, :1] for name, table in tables("interleave").items()},
        {"r1": X[:1].flip(1), "r2": X[1:2]},
        tables("half") | {"rotate": rotation_matrix("half")},
    ],
    ids=["position 0", "learnt tables", "the mode's own matrix"],
)
def test_unusual_rotary_calls_get_no_warning(arguments):
    assert not argument_warnings(
        call_with_result("npu.npu_rotary_mul", X, input=X.clone().requires_grad_(), **arguments)
    )


def test_an_unknown_mode_is_a_skip_that_names_it():
    skips(Formula("npu::npu_rotary_mul", rotary).first_call(rotary_mode="quarter"), "rotary_mode")
