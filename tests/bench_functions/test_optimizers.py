"""Compares the references for fused optimizers with torch's own AdamW."""

import pytest
import torch
from helpers.references import (
    assert_reference_gives,
    call_with_kernel,
    converted,
    expect,
    in_every_dtype,
    working_dtype,
)
from helpers.samples import sample_calls
from torch.optim.adamw import adamw

from msprobe_lite.compare.checking import check
from msprobe_lite.records.result import Status


def adam_w_call(dtype=torch.float32, step=3, lr_factor=1.0, maximize=False):
    """Return a call of the NPU's operator with a small learning rate, whose kernel is `torch.optim.AdamW`."""

    def kernel(beta1_power, beta2_power, lr, decay, beta1, beta2, eps, grad, _norm, _amsgrad, maximize, out):
        weight = out[0].float().clone().requires_grad_()
        optimizer = torch.optim.AdamW([weight], lr * lr_factor, (beta1, beta2), eps, decay, maximize=maximize)
        state = {
            "step": torch.tensor(step - 1.0),
            "exp_avg": out[1].float().clone(),
            "exp_avg_sq": out[2].float().clone(),
        }
        optimizer.state[weight], weight.grad = state, grad.float()
        optimizer.step()
        return [
            old.copy_(new)
            for old, new in zip(out, (weight.detach(), state["exp_avg"], state["exp_avg_sq"]), strict=True)
        ]

    scalars = {"beta1_power": 0.9 ** (step - 1), "beta2_power": 0.999 ** (step - 1), "lr": 1e-5, "weight_decay": 0.01}
    scalars |= {"beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8}
    grad, out = torch.randn(500, dtype=dtype), [torch.randn(500), torch.randn(500), torch.rand(500)]
    rest = {"max_grad_norm": None, "amsgrad": False, "maximize": maximize, "out": [tensor.to(dtype) for tensor in out]}
    return call_with_kernel("npu.npu_apply_adam_w.out", kernel, **scalars, grad=grad, **rest)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("step", "maximize"), [(1, False), (7, True)])
def test_apply_adam_w_agrees_with_torch(dtype, step, maximize):
    result = check(adam_w_call(dtype, step, maximize=maximize))
    assert [output.status for output in result.outputs] == [Status.PASS] * 3


def test_an_update_that_is_a_tenth_too_large_is_an_error_although_the_weight_is_much_larger():
    result = check(adam_w_call(lr_factor=1.1))
    assert [output.status for output in result.outputs] == [Status.ERROR, Status.PASS, Status.PASS]


def adam_w(dtype, amsgrad=False, maximize=False, keeps="max_grad_norm", step_taken=3):
    """Return the operator, a kernel that runs torch's AdamW, and a sample with these settings."""

    def kernel(_power1, _power2, lr, decay, beta1, beta2, eps, grad, largest, _amsgrad, _maximize, out):
        grad, new_largest, weight, mean, square = converted([grad, largest, *out], working_dtype(dtype))
        settings = {"beta1": beta1, "beta2": beta2, "lr": lr, "weight_decay": decay, "eps": eps, "maximize": maximize}
        steps = [torch.tensor(step_taken - 1.0)]
        adamw([weight], [grad], [mean], [square], [new_largest], steps, amsgrad=amsgrad, **settings)
        if keeps == "max_grad_norm":
            largest.copy_(new_largest)
        results = (weight, mean, new_largest if keeps == "v" else square)
        return [old.copy_(new) for old, new in zip(out, results, strict=True)]

    op, arguments = sample_calls("npu::npu_apply_adam_w", dtype=dtype)[-1]
    return str(op), kernel, arguments | {"amsgrad": amsgrad, "maximize": maximize}


def adam(dtype, nesterov=False, step_taken=3):
    """Return the same for Adam. Torch's epsilon differs by the root of the second bias correction."""

    def kernel(power1, power2, lr, beta1, beta2, eps, grad, _, nesterov, out):
        grad, weight, mean, square = converted([grad, *out], working_dtype(dtype))
        settings = {"beta1": beta1, "beta2": beta2, "lr": lr, "eps": eps / (1 - power2) ** 0.5, "weight_decay": 0}
        before, steps = weight.clone(), [torch.tensor(step_taken - 1.0)]
        adamw([weight], [grad], [mean], [square], [], steps, amsgrad=False, maximize=False, **settings)
        if nesterov:
            weight = before + (weight - before) * torch.lerp(grad, mean, beta1) / mean
        return [old.copy_(new) for old, new in zip(out, (weight, mean, square), strict=True)]

    op, arguments = sample_calls("npu::npu_apply_adam", dtype=dtype)[0]
    arguments["out"][1].abs_().add_(1)  # the kernel above divides by the mean
    return str(op), kernel, arguments | {"use_nesterov": nesterov}


@pytest.mark.slow
@in_every_dtype
@pytest.mark.parametrize(
    ("step", "settings", "words"),
    [
        (adam_w, {}, ""),
        (adam_w, {"maximize": True}, ""),
        (adam_w, {"amsgrad": True}, "the maximum is stored in `max_grad_norm`"),
        (adam_w, {"amsgrad": True, "keeps": "nowhere"}, "the maximum is not stored"),
        (adam_w, {"amsgrad": True, "keeps": "v"}, "the maximum is stored in v"),
        (adam, {}, ""),
        (adam, {"nesterov": True}, ""),
    ],
)
def test_both_adams(step, settings, words, dtype, device):
    op, kernel, arguments = step(dtype, **settings)
    before = converted(arguments)
    expect(Status.PASS, call_with_kernel(op, kernel, **arguments), device, words)
    assert_reference_gives(arguments["out"], op, before, device, dtype, words)
    op, kernel, arguments = step(dtype, **settings, step_taken=2)
    expect(Status.ERROR, call_with_kernel(op, kernel, **arguments), device)


def test_amsgrad_left_out_is_an_error_under_every_variant(device):
    op, kernel, arguments = adam_w(torch.float32)
    expect(Status.ERROR, call_with_kernel(op, kernel, **arguments | {"amsgrad": True}), device)
