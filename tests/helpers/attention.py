"""Runs attention under capture, and damages the slices of its calls."""

from dataclasses import replace

import torch
from torch.nn import functional

from helpers.calls import capturing, tampered
from msprobe_lite.compare.checking import check
from msprobe_lite.operators.registry import lookup
from msprobe_lite.records.call import TensorSnapshot
from msprobe_lite.records.result import Status

# With this `step_bytes`, a slice has 128 KB, and one call may have 4 MB.
SMALL_SLICES = 64 << 20


def operands(device, dtype, queries, keys=None, *, batch=2, heads=4, key_heads=4, width=32):
    """Return a query, a key and a value that are [batch, tokens, heads, width] in memory, as a model's are."""
    shapes = [(batch, queries, heads, width), *[(batch, keys or queries, key_heads, width)] * 2]
    return [torch.randn(shape).to(dtype).to(device).transpose(1, 2).detach().requires_grad_() for shape in shapes]


def train(function, *inputs):
    """Run forward and backward, and return the output and the gradients."""
    output = function(*inputs)
    grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output.dtype).to(output.device)
    output.backward(grad)
    return [output, *(each.grad for each in inputs)]


def sdpa(**options):
    """Return torch's attention with these options."""

    def function(query, key, value):
        grouped = {"enable_gqa": True} if query.shape[1] != key.shape[1] else {}
        return functional.scaled_dot_product_attention(query, key, value, **options, **grouped)

    return function


def attention_calls(work, *, whole=False, step_bytes=SMALL_SLICES):
    """Return the calls of attention that `work` makes."""
    with capturing(sample_all=whole, step_bytes=step_bytes) as calls:
        work()
    assert not calls.tally.capture_faults
    return [call for call in calls if lookup(call.op).attention]


def _one_element(values):
    values.view(-1)[values.numel() * 2 // 3] += 2 * values.float().square().mean().sqrt().to(values.dtype)


def assert_passes_and_each_fault_is_found(call, device="cpu"):
    """Check the call, and then its first slices with one element, or the scale, of each main output wrong."""
    result, outputs, tested = check(call, device), range(lookup(call.op).screened_outputs), set()
    assert result.status is Status.PASS, (call.op, result.message)
    for part in call.slices or [call]:
        for number, value in zip(
            outputs, part.result if isinstance(part.result, list) else [part.result], strict=False
        ):
            if isinstance(value, TensorSnapshot) and number not in tested:
                tested.add(number)
                for change in (_one_element, lambda values: values * 1.03):
                    wrong = tampered(part, change, number)
                    wrong = replace(call, slices=(wrong,)) if call.slices else wrong
                    assert check(wrong, device).status is Status.ERROR, (call.op, number, change)
    assert tested == set(outputs), call.op
