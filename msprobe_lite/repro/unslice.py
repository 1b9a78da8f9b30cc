"""Puts a recorded slice back into a call of the full shapes, whose outputs then contain the slice's outputs."""

from dataclasses import replace

import torch
from torch import Tensor

from msprobe_lite.operators.slicing.gather import expand_blocks
from msprobe_lite.operators.slicing.plan import NotSliceable, require
from msprobe_lite.operators.slicing.slicer import SLICE_OF
from msprobe_lite.records.call import Call, CallSlice, TensorLayout, TensorSnapshot, stored_shape
from msprobe_lite.repro.reproduction import Expectation, Patch, Reproduction, tensor_arguments
from msprobe_lite.repro.script_runtime import check_layout

# A storage number that no recorded tensor has.
_NEW_STORAGE = 1 << 40


def unslice(call: Call, expectations: tuple[Expectation, ...] = ()) -> Reproduction:
    """Return the full-size reproduction of a call that has exactly one slice.

    Raises:
        NotSliceable: The record lacks values that filler cannot replace.
    """
    require(call.full_arguments)
    (call_slice,) = call.slices
    arguments, patches = dict(call.full_arguments), {}
    layouts = {label: each for label, each in tensor_arguments(arguments).items() if isinstance(each, TensorLayout)}
    for label, tensor in tensor_arguments(call_slice.arguments).items():
        if not isinstance(tensor, TensorSnapshot) or not tensor.nbytes:
            continue
        full = call_slice.full_tensors[label]
        full_label = full.label.removeprefix(SLICE_OF)
        if full.relation == "corner":
            arguments[full_label] = _full_triangular_mask(tensor, full.shape)
        elif layout := layouts.get(full_label):
            patches[full_label] = _patch(tensor, _indices_in_full(call_slice, label, tensor.shape), layout)
        elif full.relation == "other":
            # It may have been computed from all of the indices, as the divisor of a mean is.
            require(not any(each.dtype == torch.int64 for each in layouts.values()))
    full_call = replace(call, arguments=arguments, result=None, slices=(), full_arguments={})
    return Reproduction(full_call, patches, tuple(_locate_expectation(call_slice, each) for each in expectations))


def slice_as_call(call: Call) -> Call:
    """Return a call's only slice as a call that the device accepts: a mask that was sliced is whole again."""
    (call_slice,) = call.slices
    masks = {
        label: _full_triangular_mask(call_slice.arguments[label], full.shape)
        for label, full in call_slice.full_tensors.items()
        if full.relation == "corner"
    }
    return replace(call, arguments=call_slice.arguments | masks, slices=(), full_arguments={})


def _locate_expectation(call_slice: CallSlice, expectation: Expectation) -> Expectation:
    """Return an expectation about the slice's output as one about the same elements of the full output."""
    if any(test.function is check_layout for test in expectation.tests):
        return expectation  # it is about the full output already
    require(isinstance(expectation.recorded, Tensor))
    at = _indices_in_full(call_slice, expectation.label, expectation.recorded.shape)
    return replace(expectation, label=call_slice.full_tensors[expectation.label].label, at=at)


def _indices_in_full(call_slice: CallSlice, label: str, shape: tuple[int, ...]) -> tuple[Tensor, ...]:
    """Return an index for each dimension up to the last sliced one, shaped so that together they select a block."""
    full = call_slice.full_tensors[label]
    require(full.relation == "slice" and len(full.shape) == len(shape))
    indices, indexed_dims = [], 0
    for dim, (size, full_size) in enumerate(zip(shape, full.shape, strict=True)):
        axis, block = (full.axes[dim] if dim < len(full.axes) else None) or (None, 1)
        if axis in call_slice.indices and (size, full_size) != (1, 1):
            index = expand_blocks(call_slice.indices[axis].tensor(), block)
            require(len(index) == size and 0 <= index.min() <= index.max() < full_size)
            indexed_dims = dim + 1
        else:
            require(size == full_size)
            index = torch.arange(size)
        indices.append(index)
    return tuple(indices[dim].reshape(-1, *[1] * (indexed_dims - 1 - dim)).clone() for dim in range(indexed_dims))


def _patch(tensor: TensorSnapshot, at: tuple[Tensor, ...], layout: TensorLayout) -> Patch:
    """Return the slice's values with their indices in the stored tensor, in which an expanded axis has length 1."""
    stored = stored_shape(layout.shape, layout.strides)
    window = tuple(slice(None if size == full else 1) for size, full in zip(stored, layout.shape, strict=True))
    indices = (each if stride else torch.zeros_like(each[:1]) for each, stride in zip(at, layout.strides, strict=False))
    return Patch(tensor.tensor()[window], tuple(indices))


def _full_triangular_mask(corner: TensorSnapshot, shape: tuple[int, ...]) -> TensorSnapshot:
    """Return the triangular mask of that shape whose top left corner was recorded."""
    ones, (rows, columns) = torch.ones(shape, dtype=torch.bool), corner.shape[-2:]
    for mask in (ones.triu(1), ones.tril(), ones.tril(-1), ones.triu()):
        if torch.equal(mask[..., :rows, :columns], corner.tensor() != 0):
            values = mask.to(corner.dtype)
            return replace(corner, values=values, shape=shape, strides=mask.stride(), offset=0, storage=_NEW_STORAGE)
    raise NotSliceable("its mask is not triangular")
