"""Each reference against something independent: stock torch, autograd in fp64, or published values."""

from dataclasses import replace

import pytest
import torch
from references import randn, recorded, reference
from support import tampered
from torch.nn import functional
from torch.testing import assert_close

from msprobe_lite.bench_functions import bench
from msprobe_lite.compare import check
from msprobe_lite.records.result import Status


@pytest.mark.parametrize("name", ["npu.fast_gelu", "npu.npu_fast_gelu"])
def test_fast_gelu(name):
    x = torch.tensor([1.0, 2.0], dtype=torch.float64)
    assert reference(name, input=x).tolist() == pytest.approx([0.8458, 1.9357], abs=1e-4)
    slopes = reference("npu.npu_fast_gelu_backward", grad=torch.ones(2), input=x)
    assert slopes.tolist() == pytest.approx([1.0678, 1.0738], abs=1e-4)
    x, grad = randn(50), randn(50)
    expected = torch.autograd.grad(reference(name, input=x), x, grad)[0]
    assert_close(reference("npu.npu_fast_gelu_backward", grad=grad, input=x), expected)


def test_linear():
    x, weight, bias, grad = randn(5, 3), randn(4, 3), randn(4), randn(5, 4)
    expected = functional.linear(x, weight, bias)
    assert_close(reference("npu.npu_linear", input=x, weight=weight, bias=bias), expected)
    assert_close(reference("npu.npu_linear", input=x, weight=weight), expected - bias)
    got = reference("npu.npu_linear_backward", grad=grad, input=x, weight=weight)
    assert_close(got, torch.autograd.grad(expected, (x, weight), grad))


def test_layer_norm_eval():
    x, weight, bias = randn(2, 3, 4), randn(3, 4), randn(3, 4)
    variance, mean = torch.var_mean(x, (1, 2), correction=0, keepdim=True)
    got = reference("npu.npu_layer_norm_eval", input=x, normalized_shape=[3, 4], weight=weight, bias=bias, eps=0.1)
    assert_close(got, (x - mean) / (variance + 0.1).sqrt() * weight + bias)


@pytest.mark.parametrize(("first", "shape"), [(True, [4, 6]), (False, [4, 2, 3])])
def test_confusion_transpose(first, shape):
    x, perm = randn(2, 3, 4), [1, 2, 0]
    y = reference("npu.npu_confusion_transpose", input=x, perm=perm, shape=shape, transpose_first=first)
    assert_close(y, torch.einsum("abc->bca", x).reshape(shape) if first else torch.einsum("abc->bca", x.view(shape)))
    grad = randn(*y.shape)
    backward = {"grad": grad, "perm": perm, "shape": [2, 3, 4], "transpose_first": not first}
    assert_close(reference("npu.npu_confusion_transpose_backward", **backward), torch.autograd.grad(y, x, grad)[0])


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
def test_matmul_backward(left, right):
    a, b = randn(*left), randn(*right)
    grad = torch.randn_like(a @ b)
    got = reference("aten.matmul_backward", grad=grad, self=a, other=b, mask=[True, True])
    for partly, expected in zip(got, torch.autograd.grad(a @ b, (a, b), grad), strict=True):
        # Two batches keep their broadcast shape, which autograd sums afterwards.
        whole = partly.value if partly.value.numel() > expected.numel() else partly.value.reshape(expected.shape)
        assert_close(whole.sum_to_size(expected.shape), expected)
        assert (whole.dim() == 4) == (len(left) == 4)


def test_matmul_backward_is_judged_whichever_unit_axes_the_device_keeps():
    def kernel(grad, vector, matrix, mask):
        return (grad @ matrix.T).unsqueeze(0), None

    arguments = {"grad": torch.randn(4), "self": torch.randn(3), "other": torch.randn(3, 4), "mask": [True, False]}
    call = recorded("aten.matmul_backward.default", kernel, **arguments)
    assert check(call).status is Status.PASS
    assert check(tampered(call, lambda values: values * 1.001)).status is Status.ERROR


def adam_w_call(dtype=torch.float32, step=3, slip=1.0, maximize=False):
    """A step of torch's own AdamW, in the clothes of the NPU's operator."""

    def kernel(beta1_power, beta2_power, lr, decay, beta1, beta2, eps, grad, _norm, _amsgrad, maximize, out):
        weight = out[0].float().clone().requires_grad_()
        optimizer = torch.optim.AdamW([weight], lr * slip, (beta1, beta2), eps, decay, maximize=maximize)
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
    return recorded("npu.npu_apply_adam_w.out", kernel, **scalars, grad=grad, **rest)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("step", "maximize"), [(1, False), (7, True)])
def test_apply_adam_w_agrees_with_torch(dtype, step, maximize):
    result = check(adam_w_call(dtype, step, maximize=maximize))
    assert [output.status for output in result.outputs] == [Status.PASS] * 3


def test_an_update_that_is_a_tenth_too_large_shows_beside_the_weight():
    result = check(adam_w_call(slip=1.1))
    assert [output.status for output in result.outputs] == [Status.ERROR, Status.PASS, Status.PASS]


def test_an_argument_that_is_not_modelled_is_a_skip_that_names_it():
    call = recorded("npu.fast_gelu.default", lambda x: x * (1.702 * x).sigmoid(), input=torch.randn(9))
    assert check(call).status is Status.PASS
    result = check(replace(call, arguments=call.arguments | {"steepness": 2}))
    assert (result.status, result.message) == (Status.SKIP, "the reference does not model the argument `steepness`")


def test_registering_twice_is_an_error():
    with pytest.raises(ValueError, match="npu::npu_linear has a reference already"):
        bench("npu::npu_linear")(lambda input: input)


@pytest.mark.parametrize("backend", ["flash", "efficient", "cudnn"])
@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_with_grouped_heads(backend, is_causal):
    query, key, value, grad = randn(2, 4, 5, 8), randn(2, 2, 5, 8), randn(2, 2, 5, 8), randn(2, 4, 5, 8)
    expected = functional.scaled_dot_product_attention(query, key, value, is_causal=is_causal, enable_gqa=True)
    op, given = f"aten._scaled_dot_product_{backend}_attention", {"query": query, "key": key, "value": value}
    out, statistic = reference(op, **given, is_causal=is_causal)
    assert_close(out.value, expected)
    padded = functional.pad(statistic.value, (0, 27))
    grads = reference(f"{op}_backward", **given, grad_out=grad, out=out.value, logsumexp=padded, is_causal=is_causal)
    assert_close(tuple(grads), torch.autograd.grad(expected, (query, key, value), grad))


def test_rms_norm():
    x, weight, grad = randn(3, 5, 4), randn(4), randn(3, 5, 4)
    expected, given = functional.rms_norm(x, [4], weight, 0.01), {"input": x, "normalized_shape": [4], "weight": weight}
    out, rstd = reference("aten._fused_rms_norm", **given, eps=0.01)
    assert_close(out, expected)
    grads = reference("aten._fused_rms_norm_backward", **given, grad_out=grad, rstd=rstd, output_mask=[True, True])
    assert_close(grads, torch.autograd.grad(expected, (x, weight), grad))
