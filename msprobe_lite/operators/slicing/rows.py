"""Operators that work along some dimensions and keep them: softmax, scans, sorts and their like. By the others."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from msprobe_lite.operators.slicing.layouts import WHOLE, Layout, Plan, last_of, numbered, require
from msprobe_lite.operators.slicing.registry import Given, rule


def listed(dims: int | Sequence[int] | None) -> Sequence[int]:
    """No dimension usually means all of them, and then nothing is left to cut."""
    found = [dims] if isinstance(dims, int) else dims or []
    require(found and all(isinstance(dim, int) for dim in found))
    return found


def with_length(layout: Layout, dim: int, length: int) -> Layout:
    entries = list(layout)
    entries[dim] = length
    return tuple(entries)


@rule("""
    softmax _softmax _safe_softmax log_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data
    cumsum cumprod logcumsumexp cummax cummin sort argsort topk glu glu_backward flip roll slice_scatter
    npu::npu_swiglu npu::npu_swiglu_backward npu::npu_sort_v2
""")
def along_dimensions(given: Given) -> Iterator[Plan]:
    operands = given.operands()
    dims = listed(given.first("dim", "dims"))
    require(len({operand.dim() for operand in operands.values()}) == 1)
    layout = numbered(max(operands.values(), key=Tensor.numel).shape, dims)
    output = layout if given["k"] is None else with_length(layout, dims[0], given["k"])
    yield Plan(dict.fromkeys(operands, layout), [output] * given.signature.returns, row=last_of(layout))


@rule("npu::npu_scaled_masked_softmax npu::npu_scaled_masked_softmax_backward npu::npu_rotary_mul")
def along_the_last(given: Given) -> Iterator[Plan]:
    require(not given["fixed_triu_mask"])
    layout = numbered(given.first("x", "y", "input", "self").shape, [-1])
    yield Plan(dict.fromkeys(given.operands(), (..., *layout)) | {"rotate": WHOLE}, [layout])


@rule("npu::npu_rotary_mul_backward")
def rotary_backward(given: Given) -> Iterator[Plan]:
    shape, cosine, sine = given["grad"].shape, given["r1"], given["r2"]
    layout = numbered(shape, [-1])
    yield Plan(dict.fromkeys(given.operands(), (..., *layout)), [layout])
    if (cosine.requires_grad or sine.requires_grad) and cosine.shape == sine.shape and cosine.dim() == len(shape):
        summed = [dim for dim, size in enumerate(cosine.shape) if size == 1]
        layout = numbered(cosine.shape, [*summed, -1])
        yield Plan(dict.fromkeys(given.operands(), layout), [None, layout, layout])


@rule("npu::npu_dynamic_quant")
def quantized_rows(given: Given) -> Iterator[Plan]:
    require(given["quant_mode"] in (None, "pertoken") and given["group_index"] is None)
    name = given.name_of("input", "self")
    layout = numbered(given[name].shape, [-1])
    yield Plan({name: layout, "smooth_scales": (..., *layout)}, [layout, layout[:-1]])
