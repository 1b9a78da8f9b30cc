"""What the tests of the references share."""

from dataclasses import replace

import pytest
import torch

from msprobe_lite.bench_functions import Partly, reference_for
from msprobe_lite.capture.snapshots import Copier
from msprobe_lite.compare import check
from msprobe_lite.records.call import Call, leaves, map_leaves
from msprobe_lite.records.origin import Device

in_every_dtype = pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str
)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def reference(op, **arguments):
    return reference_for(op if op.count(".") == 2 else f"{op}.default")(arguments)


def recorded(op, kernel, **arguments):
    """The call that a device with this kernel would have sent."""
    copier = Copier(arguments)
    result, changed = copier.after(kernel(*arguments.values()))
    return Call(op, arguments=copier.arguments, result=result, changed=changed)


def answered(op, result, **arguments):
    """The call in which a device gave this result."""
    return recorded(op if op.count(".") == 2 else f"{op}.default", lambda *_: result, **arguments)


def on_npu(call, chip="Ascend910B2", **modes):
    moved = {old: replace(old, device="npu") for _, old in leaves([call.arguments]) if hasattr(old, "strides")}
    arguments, result = map_leaves(lambda value: moved.get(value, value), [call.arguments, call.result])
    return replace(call, arguments=arguments, result=result, device=Device("npu", chip, modes=modes))


def converted(values, *to):
    """Copies of the tensors. A dtype applies to the floating ones alone."""

    def convert(value):
        if not isinstance(value, torch.Tensor):
            return value
        applying = [each for each in to if value.is_floating_point() or not isinstance(each, torch.dtype)]
        value = value.detach().clone()
        for each in applying:
            value = value.to(each)
        return value

    return map_leaves(convert, values)


def working(dtype):
    return torch.promote_types(dtype, torch.float32)


def gradients(function, grad, *inputs):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    return list(torch.autograd.grad(function(*inputs), inputs, grad))


def expect(status, call, device, words=""):
    result = check(call, device)
    assert result.status is status and words in result.message, (result.status, result.message)
    return result


def assert_runs_there(op, arguments, result, device, dtype):
    """The reference alone, all in one dtype. `check` would widen it, and fall back to the CPU if it failed."""
    expected = [value for _, value in leaves(reference(op, **converted(arguments, device, dtype)))]
    assert expected
    for due, (_, got) in zip(expected, leaves(converted(result, device)), strict=False):
        due, got = (due.value, due.pick(got)) if isinstance(due, Partly) else (due, got)
        if isinstance(due, torch.Tensor) and due.is_floating_point():
            assert (due.device.type, due.dtype) == (device, dtype)
            assert (due.double() - got.double()).norm() <= 32 * torch.finfo(dtype).eps * got.double().norm()
