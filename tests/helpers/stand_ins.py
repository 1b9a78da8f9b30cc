"""Checks the results of stand-in kernels as capture would send them: whole, and in slices."""

import random

import torch

from helpers.calls import tampered
from helpers.references import call_with_result, expect
from helpers.samples import overloads, sample_calls
from msprobe_lite.capture.devices import CPU
from msprobe_lite.capture.snapshot.sliced import SlicedSnapshot, choose_slicers
from msprobe_lite.operators.registry import lookup
from msprobe_lite.records.call import Call
from msprobe_lite.records.codec.call import decode_call, encode_call
from msprobe_lite.records.result import Status
from msprobe_lite.records.tree import leaves


def sliced_call(op, result, nbytes=1 << 14, seed=0, **arguments):
    """Return the slices of the call in which a device gave this result."""
    overload, rng = overloads(op if op.count(".") == 2 else f"{op}.default")[0], random.Random(seed)
    shares = choose_slicers(lookup(overload).slicing, overload, arguments, nbytes, 1 << 26, rng)
    assert shares, op
    snapshot = SlicedSnapshot(shares, arguments, 1 << 26, rng, CPU)
    snapshot.copy_outputs(result)
    return decode_call(bytearray(b"".join(encode_call(snapshot.to_call(Call(str(overload))), 1))))


def expect_both_ways(status, op, result, words="", **arguments):
    """Assert the verdict on the whole call and on its slices."""
    expect(status, call_with_result(op, result, **arguments), words=words)
    expect(status, sliced_call(op, result, **arguments), words=words)


def assert_samples_agree(name, kernel, dtypes=(torch.bfloat16, torch.float16)):
    """Assert that a kernel passes on the samples, and that each output is checked. It returns None for any other."""
    for dtype in dtypes:
        for op, arguments in sample_calls(name, dtype=dtype):
            result = kernel(**arguments)
            call = call_with_result(str(op), result, **arguments)
            expect(Status.PASS, call)
            for position, (_, output) in enumerate(leaves(result)):
                if output is not None:
                    expect(Status.ERROR, tampered(call, _wrong, position))


def _wrong(values):
    return (values.float() * 1.5).to(values.dtype) if values.is_floating_point() else values + 1


def int8_rows(values):
    """Quantise each row as an NPU does, in fp32."""
    top = values.float().abs().amax(-1)
    return (values.float() * (127 / top[..., None])).round().nan_to_num(0).to(torch.int8), top / 127


def int4_values(words):
    """Unpack the last dimension, one byte at a time."""
    low = words.contiguous().view(torch.int8)
    return torch.stack([low << 4 >> 4, low >> 4], -1).flatten(-2)
