"""Builds calls from stand-in kernels, and compares our references with independent formulas."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch
from torch.nn import functional

from helpers.calls import tampered
from helpers.samples import bound_sample, samples_of
from msprobe_lite.bench_functions.results import PartialOutput, Unspecified
from msprobe_lite.capture.snapshot.call import CallSnapshot
from msprobe_lite.compare.checking import check
from msprobe_lite.operators.registry import lookup
from msprobe_lite.records.call import Call
from msprobe_lite.records.metadata import DeviceInfo
from msprobe_lite.records.result import Status
from msprobe_lite.records.tree import leaves, map_leaves

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
in_every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
in_fp32_and_bf16 = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def pack_mask(keep):
    """Pack a dropout mask as an NPU does."""
    bits = functional.pad(keep.flatten(), (0, -keep.numel() % 128)).view(-1, 8).tolist()
    return torch.tensor([sum(bit << place for place, bit in enumerate(byte)) for byte in bits], dtype=torch.uint8)


def _with_overload(op):
    return op if op.count(".") == 2 else f"{op}.default"


def reference(op, variant="", **arguments):
    return lookup(_with_overload(op)).reference(arguments, variant)


def argument_warnings(call):
    return lookup(call.op).npu.argument_warnings(call)


def call_with_kernel(op, kernel, **arguments):
    """Return the call that a device with this kernel would have sent."""
    snapshot = CallSnapshot(Call(op), arguments)
    return snapshot.finish(kernel(*arguments.values()))


def call_with_result(op, result, **arguments):
    """Return the call in which a device gave this result."""
    return call_with_kernel(_with_overload(op), lambda *_: result, **arguments)


def on_npu(call, chip="Ascend910B2", **modes):
    """Return the call as if it had been captured on an NPU."""
    moved = {old: replace(old, device="npu") for _, old in leaves([call.arguments]) if hasattr(old, "strides")}
    arguments, result = map_leaves(lambda value: moved.get(value, value), [call.arguments, call.result])
    return replace(call, arguments=arguments, result=result, device=DeviceInfo("npu", chip, modes=modes))


def converted(values, *to):
    """Return copies of the tensors on a device or in a dtype. A dtype applies only to floating-point tensors."""

    def convert(value):
        if not isinstance(value, torch.Tensor):
            return value
        targets = [each for each in to if value.is_floating_point() or not isinstance(each, torch.dtype)]
        value = value.detach().clone()
        for each in targets:
            value = value.to(each)
        return value

    return map_leaves(convert, values)


def working_dtype(dtype):
    """Return the dtype in which a device computes with tensors of this dtype."""
    return torch.promote_types(dtype, torch.float32)


def gradients(function, grad, *inputs):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    return list(torch.autograd.grad(function(*inputs), inputs, grad))


def gradient_of(function, position=0):
    """Return a backward kernel that takes the gradient and then the function's arguments, by autograd."""

    def backward(grad, *args, **kwargs):
        return gradients(
            lambda x: function(*args[:position], x, *args[position + 1 :], **kwargs), grad, args[position]
        )[0]

    return backward


def expect(status, call, device="cpu", words=""):
    result = check(call, device)
    assert result.status is status and words in result.message, (result.status, result.message)
    return result


def passes(call):
    return expect(Status.PASS, call)


def fails(call):
    expect(Status.ERROR, call)


def skips(call, argument):
    expect(Status.SKIP, call, words=f"`{argument}`")


def assert_reference_gives(result, op, arguments, device, dtype, variant=""):
    """Run the reference by itself on that device and in that dtype, and compare every element with `result`.

    `check` would run it in fp64, and on the CPU if it failed. The reference must return each output that has values.
    """
    expected = [value for _, value in leaves(reference(op, variant, **converted(arguments, device, dtype)))]
    outputs = [value for _, value in leaves(converted(result, device))]
    expected += [None] * (len(outputs) - len(expected))
    for position, (value, got) in enumerate(zip(expected, outputs, strict=True)):
        if value is None or isinstance(value, Unspecified):
            assert not torch.is_tensor(got) or not got.numel(), f"the reference lacks output {position}"
            continue
        partial = value if isinstance(value, PartialOutput) else PartialOutput(value)
        value, got = partial.value, partial.select(got)
        assert value.shape == got.shape and value.device.type == device
        if value.is_floating_point():  # indices may differ, since low precision creates ties
            assert value.dtype == dtype
            value, got = value.double(), got.double()
            close = (value - got).abs() <= 32 * torch.finfo(dtype).eps * (got.abs() + got.square().mean().sqrt())
            assert (close if partial.ignored is None else close | partial.ignored).all(), f"output {position}"


class Formula(NamedTuple):
    """An independent implementation of the operator that is defined as `name`. It takes the samples' arguments."""

    name: str
    function: Callable
    # The outputs that a device keeps in fp32.
    fp32_outputs: tuple[int, ...] = ()

    def calls(self, dtype):
        """Yield each sample's operator and arguments, with a device's result: fp32 arithmetic and one rounding."""
        for sample in samples_of(self.name, dtype=dtype):
            op, arguments = bound_sample(self.name, sample)
            args, kwargs = converted([sample.args, sample.kwargs], working_dtype(dtype))
            result = self.function(*args, **kwargs)
            if torch.is_tensor(result):
                yield str(op), arguments, converted(result, dtype)
            else:
                rounded = [each if n in self.fp32_outputs else converted(each, dtype) for n, each in enumerate(result)]
                yield str(op), arguments, rounded

    def first_call(self, **changes):
        """Return the first sample in bf16, with some arguments changed after the formula has run."""
        op, arguments, result = next(self.calls(torch.bfloat16))
        return call_with_result(op, result, **arguments | changes)

    def assert_agrees(self, device):
        """Assert that the formula passes in every dtype, a wrong output is an error, and a new argument a SKIP."""
        for dtype in DTYPES:
            for op, arguments, result in self.calls(dtype):
                expect(Status.PASS, call_with_result(op, result, **arguments), device)
                assert_reference_gives(result, op, arguments, device, dtype)
        for op, arguments, result in self.calls(torch.bfloat16):
            call = call_with_result(op, result, **arguments)
            for position, (_, output) in enumerate(leaves(result)):
                if output is not None and output.numel():
                    wrong = tampered(call, lambda x: x * 1.25 if x.is_floating_point() else x + 1, position)
                    expect(Status.ERROR, wrong, device)
            expect(Status.SKIP, replace(call, arguments=call.arguments | {"novelty": 2}), device, "`novelty`")


def for_each(*formulas):
    """Run a test once for each `Formula`. Each run checks many calls, so it is marked slow."""
    return pytest.mark.parametrize(
        "formula", [pytest.param(each, id=each.name, marks=pytest.mark.slow) for each in formulas]
    )
