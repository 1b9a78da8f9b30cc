"""Tests the verdicts on stock operators that run as op-plugin's source says an NPU runs them."""

from dataclasses import replace

import pytest
import torch
from helpers.calls import tampered
from helpers.references import call_with_kernel, call_with_result, converted, expect, gradients, on_npu
from torch.nn import functional

from msprobe_lite.operators.schema import bind_arguments
from msprobe_lite.records.metadata import DeviceInfo
from msprobe_lite.records.result import Status

aten = torch.ops.aten
TANH, SATURATING = {"tanh gelu": "the tanh switch"}, {"saturation": "the saturation switch"}
in_both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def npu_call(op, result, *values, **device):
    return on_npu(call_with_result(str(op), result, **bind_arguments(op, values, {})), **device)


def assert_checked(call, device, *positions, message=""):
    """Assert that the call passes, and that it would not if any of these results were wrong."""
    expect(Status.PASS, call, device, message)
    for position in positions:
        expect(Status.ERROR, tampered(call, lambda values: values + 1, position), device)


def test_gelu_in_its_tanh_form_is_a_warning_only_where_the_device_declares_it(device):
    x, grad = torch.randn(999), torch.randn(999)
    for op, arguments in ((aten.gelu.default, [x]), (aten.gelu_backward.default, [grad, x])):
        result = op(*arguments, approximate="tanh")
        expect(Status.WARNING, npu_call(op, result, *arguments, **TANH), device, "explained by the tanh switch")
        expect(Status.ERROR, npu_call(op, result, *arguments), device)
        expect(Status.ERROR, npu_call(op, result * 1.01, *arguments, **TANH), device)
        expect(Status.PASS, npu_call(op, op(*arguments), *arguments, **TANH), device)


def test_fp32_for_fp64_is_a_warning_only_on_an_npu(device):
    x = torch.randn(9).half()
    call = call_with_result("aten._to_copy", x.float(), self=x, dtype=torch.float64)
    expect(Status.WARNING, on_npu(call), device, "casts to fp32 for fp64")
    expect(Status.ERROR, call, device, "dtype")
    expect(Status.ERROR, on_npu(tampered(call, lambda values: values + 1)), device)


def test_adam_with_its_scalars_rounded_is_a_warning(device):
    def kernel(*arguments, step_factor=1):
        power1, power2, lr, _, beta1, beta2, eps = torch.tensor(arguments[:7]).bfloat16().tolist()
        grad, (weight, mean, square) = arguments[7].float(), converted(arguments[-1], torch.float32)
        mean, square = torch.lerp(grad, mean, beta1), torch.lerp(grad**2, square, beta2)
        weight -= step_factor * lr * mean / (1 - power1 * beta1) / ((square / (1 - power2 * beta2)).sqrt() + eps)
        return [old.copy_(new) for old, new in zip(arguments[-1], (weight, mean, square), strict=True)]

    arguments = {"beta1_power": 0.1, "beta2_power": 0.9, "lr": 0.01, "weight_decay": 0.0, "beta1": 0.9, "beta2": 0.999}
    arguments |= {"epsilon": 1e-8, "grad": torch.randn(400), "max_grad_norm": None, "amsgrad": False, "maximize": False}
    arguments |= {"out": [torch.randn(400) / 8, torch.randn(400), torch.rand(400) / 100]}
    op = "npu.npu_apply_adam_w.out"
    call = on_npu(call_with_kernel(op, kernel, **converted(arguments, torch.bfloat16)))
    expect(Status.WARNING, call, device, "to bfloat16, where `beta2` is 1")
    call = on_npu(
        call_with_kernel(op, lambda *all: kernel(*all, step_factor=1.5), **converted(arguments, torch.bfloat16))
    )
    expect(Status.ERROR, call, device)


@pytest.mark.parametrize(("scale", "overflow"), [(1024.0, 0.0), (1.0, 1.0)])
def test_fused_adamw_that_ignores_the_scaler_is_an_error_with_its_cause(scale, overflow, device):
    settings = {"lr": 0.1, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.1, "eps": 1e-8}
    settings |= {"amsgrad": False, "maximize": False}
    lists = [*([torch.rand(50)] for _ in range(4)), [], [torch.tensor(2.0)]]
    arguments = bind_arguments(aten._fused_adamw_.default, lists, settings)
    arguments |= {"grad_scale": torch.tensor(scale), "found_inf": torch.tensor(overflow)}
    call = call_with_kernel(
        "aten._fused_adamw_.default", lambda *_: aten._fused_adamw_(*lists, **settings), **arguments
    )
    expect(Status.ERROR, on_npu(call), device, "ignores `grad_scale` and `found_inf`")


def test_an_overflow_that_only_the_hardware_flag_shows_is_a_skip(device):
    def unscaling(kernel):
        arguments = {"self": [torch.randn(9)], "found_inf": torch.zeros(1), "inv_scale": torch.tensor([0.5])}
        return call_with_kernel("aten._amp_foreach_non_finite_check_and_unscale_.default", kernel, **arguments)

    def flagging(grads, found, inverse):
        found.fill_(1)

    expect(Status.SKIP, on_npu(unscaling(flagging), **SATURATING), device, "overflow flag")
    expect(Status.ERROR, on_npu(unscaling(flagging)), device)
    expect(Status.PASS, on_npu(unscaling(aten._amp_foreach_non_finite_check_and_unscale_), **SATURATING), device)


@in_both_dtypes
@pytest.mark.parametrize(("variance", "message"), [(True, "holds the variance"), (False, "holds 1 / the standard")])
def test_batch_norm_may_save_either_statistic(variance, message, dtype, device):
    x, grad = (3 * torch.randn(2, 8, 3, 5, 5)).to(dtype)
    weight, bias = torch.randn(2, 3)
    out, mean, saved = torch.native_batch_norm(x.float(), weight, bias, None, None, True, 0.1, 0.01)
    saved = x.float().var((0, 2, 3), correction=0) if variance else saved
    arguments = (x, weight, bias, None, None, True, 0.1, 0.01)
    call = npu_call(aten.native_batch_norm.default, [out.to(dtype), mean, saved], *arguments)
    assert_checked(call, device, 0, 1, 2, message=message)
    expect(Status.ERROR if variance else Status.PASS, replace(call, device=DeviceInfo("cuda")), device)

    dx, *others = gradients(
        lambda *all: functional.batch_norm(all[0], None, None, *all[1:], True, 0.1, 0.01),
        grad.float(),
        x.float(),
        weight,
        bias,
    )
    arguments = (grad, x, weight, None, None, mean, saved, True, 0.01, [True] * 3)
    assert_checked(
        npu_call(aten.native_batch_norm_backward.default, [dx.to(dtype), *others], *arguments),
        device,
        0,
        message=message,
    )


def test_batch_norm_in_evaluation_leaves_its_saved_statistics_unwritten(device):
    (x, grad), (weight, bias, mean, variance) = torch.randn(2, 8, 3, 5), torch.rand(4, 3)
    garbage = torch.full((3,), torch.nan)
    out = functional.batch_norm(x, mean, variance, weight, bias)
    arguments = (x, weight, bias, mean, variance, False, 0.1, 1e-5)
    assert_checked(npu_call(aten.native_batch_norm.default, [out, garbage, garbage], *arguments), device, 0)
    grads = gradients(lambda x, *affine: functional.batch_norm(x, mean, variance, *affine), grad, x, weight, bias)
    arguments = (grad, x, weight, mean, variance, garbage, garbage, False, 1e-5, [True] * 3)
    assert_checked(npu_call(aten.native_batch_norm_backward.default, grads, *arguments), device, 0, 1, 2)


def test_layer_norm_keeps_fp32_statistics_and_gives_fp32_gradients(device):
    (x, grad), (weight, bias) = torch.randn(2, 6, 16).bfloat16(), torch.randn(2, 16).bfloat16()
    out, *saved = torch.native_layer_norm(x.float(), [16], weight.float(), bias.float(), 1e-5)
    assert_checked(
        npu_call(aten.native_layer_norm.default, [out.bfloat16(), *saved], x, [16], weight, bias, 1e-5), device, 1, 2
    )
    in_fp32 = converted([grad, x, weight, bias], torch.float32)
    dx, *others = gradients(lambda x, *affine: functional.layer_norm(x, [16], *affine), *in_fp32)
    arguments = (grad, x, [16], *saved, weight, bias, [True] * 3)
    assert_checked(
        npu_call(aten.native_layer_norm_backward.default, [dx.bfloat16(), *others], *arguments), device, 0, 1, 2
    )


def test_group_norm_keeps_statistics_in_the_inputs_dtype(device):
    arguments = (torch.randn(2, 6, 9).half(), torch.randn(6).half(), torch.randn(6).half(), 2, 6, 9, 3, 1e-5)
    result = converted(torch.native_group_norm(*converted(arguments, torch.float32)), torch.float16)
    assert_checked(npu_call(aten.native_group_norm.default, result, *arguments), device, 0, 1, 2)


@in_both_dtypes
@pytest.mark.parametrize(
    "window", [([2, 2], [], [0, 0], [1, 1], False), ([3], [2], [1], [1], True), ([3, 2], [1, 2], [1, 0], [1, 2], False)]
)
def test_max_pooling_with_a_bit_mask(window, dtype, device):
    x, mask = (torch.randn(2, 3, 8, 10) * 4).round().relu().to(dtype), torch.randint(99, (2, 3, 4, 64)).to(torch.int8)
    forward, backward = aten.max_pool2d_with_indices.default, aten.max_pool2d_with_indices_backward.default
    out, indices = forward(x, *window)
    assert_checked(npu_call(forward, [out, mask], x, *window), device, 0)
    expect(
        Status.ERROR, call_with_result(str(forward), [out, mask], **bind_arguments(forward, (x, *window), {})), device
    )
    # A slight ramp makes the last of equal maxima win, where torch takes the first.
    _, last = forward(x.double() + torch.arange(80).view(8, 10) / 1000, *window)
    assert not torch.equal(last, indices)
    grad = torch.randn_like(out)
    grad_input = backward(grad.float(), x.float(), *window, last).to(dtype)
    assert_checked(npu_call(backward, grad_input, grad, x, *window, mask), device, 0)
    expect(Status.ERROR, npu_call(backward, grad_input * 0, grad, x, *window, mask), device)


@pytest.mark.parametrize(
    ("forward", "backward", "window"),
    [
        (
            aten.max_pool2d_with_indices,
            aten.max_pool2d_with_indices_backward,
            ([2] * 2, [2] * 2, [0] * 2, [1] * 2, False),
        ),
        (
            aten.max_pool3d_with_indices,
            aten.max_pool3d_with_indices_backward,
            ([2] * 3, [2] * 3, [0] * 3, [1] * 3, False),
        ),
        (aten.adaptive_max_pool3d, aten.adaptive_max_pool3d_backward, ([2] * 3,)),
    ],
)
def test_max_pooling_with_int32_indices(forward, backward, window, device):
    x = torch.randn(2, 4, 4, 6)
    out, indices = forward(x, *window)
    assert_checked(npu_call(forward.default, [out, indices.int()], x, *window), device, 0, 1)
    arguments = (torch.randn_like(out), x, *(window if len(window) > 1 else ()))
    assert_checked(npu_call(backward.default, backward(*arguments, indices), *arguments, indices.int()), device, 0)


def test_ctc_loss_with_a_padded_table(device):
    log_probs, grad = torch.randn(12, 2, 5).log_softmax(-1), torch.randn(2)
    arguments = (log_probs, torch.tensor([1, 2, 2, 4, 3]), [12, 9], [3, 2])
    loss, alpha = aten._ctc_loss(*arguments)
    padded = functional.pad(alpha.nan_to_num(neginf=-1e30), (0, 1), value=torch.nan)
    assert_checked(npu_call(aten._ctc_loss.default, [loss, padded], *arguments), device, 0)
    expected = aten._ctc_loss_backward(grad, *arguments, loss, alpha, 0)
    assert_checked(npu_call(aten._ctc_loss_backward.default, expected, grad, *arguments, loss, padded, 0), device, 0)


def test_buffers_that_an_npu_leaves_empty(device):
    x, grad, empty = torch.randn(6, 4), torch.randn(6, 4), torch.empty(0)
    assert_checked(npu_call(aten.log_sigmoid_forward.default, [functional.logsigmoid(x), empty], x), device, 0)
    expected = gradients(functional.logsigmoid, grad, x)[0]
    assert_checked(npu_call(aten.log_sigmoid_backward.default, expected, grad, x, empty), device, 0)
    bags = (x, torch.tensor([0, 5, 2, 2]), torch.tensor([0, 3]))
    result = [aten._embedding_bag(*bags)[0], empty.long(), torch.tensor([9, 9]), torch.tensor([9, 9])]
    assert_checked(npu_call(aten._embedding_bag.default, result, *bags), device, 0)


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        (aten.kl_div.default, [torch.linspace(-3, 0, 9), torch.linspace(0, 1, 9)]),
        (aten.l1_loss.default, [torch.linspace(-3, 0, 9), torch.linspace(0, 1, 9)]),
        (aten.repeat_interleave.self_int, [torch.linspace(-3, 0, 9), 2]),
        (aten.matmul.default, [torch.linspace(-3, 0, 12).view(2, 2, 3), torch.linspace(0, 1, 3)]),
    ],
    ids=lambda value: "" if isinstance(value, list) else str(value),
)
def test_composites_that_an_npu_runs_whole(op, arguments, device):
    assert_checked(npu_call(op, op(*arguments), *arguments), device, 0)
