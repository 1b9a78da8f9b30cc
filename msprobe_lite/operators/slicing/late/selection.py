"""Slices operators that select, place or join the elements of long inputs, by a window of adjacent elements."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from msprobe_lite.bench_functions import partial_results
from msprobe_lite.operators.slicing.arguments import BoundArguments
from msprobe_lite.operators.slicing.late.blocks import count_where, partial_counts
from msprobe_lite.operators.slicing.late.rule import LONG_INPUT, WINDOW, FinishedCall, LateRule, LateSlice
from msprobe_lite.records.call import storage_span

_COUNT_LABEL = "the length of output 0"


@dataclass(frozen=True)
class _Window:
    """Elements that are adjacent in row-major order: one index of each of the first dimensions, and then a range."""

    index: tuple[slice, ...]

    @classmethod
    def choose(cls, call: FinishedCall, shape: torch.Size) -> "_Window":
        index = []
        for dim, length in enumerate(shape):
            count = WINDOW // math.prod(shape[dim + 1 :])
            start = call.start_of(length, max(count, 1))
            index.append(slice(start, start + max(count, 1)))
            if count:
                break
        return cls(tuple(index))

    def count_before(self, mask: Tensor) -> Tensor:
        """Return how many elements before the window are set."""
        earlier = (mask[(*self.index[:dim], slice(part.start))] for dim, part in enumerate(self.index))
        return torch.stack([count_where(part) for part in earlier]).sum()

    def selected(self, mask: Tensor, output: Tensor) -> Tensor:
        """Return the window's part of an output that has an entry for each set element. This waits for the device."""
        start, count = torch.stack([self.count_before(mask), count_where(mask[self.index])]).tolist()
        return output[start : start + count]


def _is_long(args: BoundArguments) -> bool:
    return bool(args.first("self", "grad_output").numel() > LONG_INPUT)


def _has_long_mask(args: BoundArguments) -> bool:
    source = args.first("self", "grad_output")
    return _is_long(args) and torch.broadcast_shapes(args["mask"].shape, source.shape) == source.shape


def _nonzero_slices(call: FinishedCall) -> Iterator[LateSlice]:
    source, (coordinates,) = call.args["self"], call.outputs
    window = _Window.choose(call, source.shape)
    corner = [part.start for part in window.index] + [0] * (source.dim() - len(window.index))
    inside = window.selected(source, coordinates) - coordinates.new_tensor(corner)
    yield LateSlice({"self": source[window.index]}, [inside])
    yield _length_slice(source, coordinates)


def _length_slice(mask: Tensor, output: Tensor) -> LateSlice:
    return LateSlice(partial_counts(mask, Tensor.bool), [torch.tensor(len(output), device="cpu")], [_COUNT_LABEL])


def _masked_select_slices(call: FinishedCall) -> Iterator[LateSlice]:
    source, is_index = call.args["self"], call.args["mask"] is None
    mask = (call.args["indices"][0] if is_index else call.args["mask"]).expand(source.shape)
    window = _Window.choose(call, source.shape)
    masks = {"indices": [mask[window.index]]} if is_index else {"mask": mask[window.index]}
    yield LateSlice({"self": source[window.index]} | masks, [window.selected(mask, call.outputs[0])])
    yield _length_slice(mask, call.outputs[0])


def _following(values: Tensor, start: Tensor, count: int) -> Tensor:
    """Return `count` elements from a position that only the device knows. The last element repeats at the end."""
    positions = (start + torch.arange(count, device=values.device)).clamp(max=values.numel() - 1)
    return values.reshape(-1).index_select(0, positions) if values.numel() else values.new_zeros(count)


def _masked_scatter_slices(call: FinishedCall) -> Iterator[LateSlice]:
    target = call.args["self"]
    mask, window = call.args["mask"].expand(target.shape), _Window.choose(call, target.shape)
    part = target[window.index]
    source = _following(call.args["source"], window.count_before(mask), part.numel())
    yield LateSlice({"self": part, "mask": mask[window.index], "source": source}, [call.outputs[0][window.index]])


def _masked_scatter_backward_slices(call: FinishedCall) -> Iterator[LateSlice]:
    grad = call.args["grad_output"]
    mask, window = call.args["mask"].expand(grad.shape), _Window.choose(call, grad.shape)
    part, count = mask[window.index], grad[window.index].numel()
    selected = _following(call.outputs[0], window.count_before(mask), count)
    selected = selected.masked_fill(torch.arange(count, device=grad.device) >= count_where(part), 0)
    yield LateSlice({"grad_output": grad[window.index], "mask": part, "sizes": [count]}, [selected])


def _indexes_every_dim(args: BoundArguments) -> bool:
    indices = args["indices"]
    if not _is_long(args) or any(index is None or index.device != args["self"].device for index in indices):
        return False
    if indices[0].dtype == torch.bool:
        return len(indices) == 1 and indices[0].shape == args["self"].shape
    return len(indices) == args["self"].dim() and all(index.dtype in (torch.int32, torch.int64) for index in indices)


def _index_slices(call: FinishedCall) -> Iterator[LateSlice]:
    """Yield a window of the output, with the elements that `index_select` finds at the same places in memory."""
    source, (output,) = call.args["self"], call.outputs
    if call.args["indices"][0].dtype == torch.bool:
        yield from _masked_select_slices(call)
        return
    window = _Window.choose(call, output.shape).index if output.numel() else ()
    indices = [index.expand(output.shape)[window].long() for index in call.args["indices"]]
    steps = zip(indices, source.shape, source.stride(), strict=True)
    offsets = torch.stack([index % length * stride for index, length, stride in steps]).sum(0)
    memory = source.as_strided((storage_span(source.shape, source.stride()),), (1,))
    places = torch.arange(offsets.numel(), device=source.device).view(offsets.shape)
    yield LateSlice({"self": memory.index_select(0, offsets.flatten()), "indices": [places]}, [output[window]])


def _joins_long_dim(args: BoundArguments) -> bool:
    return sum(tensor.shape[args["dim"]] for tensor in args["tensors"] if tensor.numel()) > LONG_INPUT


def _cat_slices(call: FinishedCall) -> Iterator[LateSlice]:
    """Yield a window of each of two tensors, with the place where it must have arrived."""
    tensors, dim = [tensor for tensor in call.args["tensors"] if tensor.numel()], call.args["dim"]
    # Empty vectors keep the dtype that all the tensors are promoted to.
    empty = [tensor.new_empty(0) for tensor in {tensor.dtype: tensor for tensor in call.args["tensors"]}.values()]
    for position in {len(tensors) - 1, call.rng.randrange(len(tensors))}:
        tensor, start = tensors[position], sum(earlier.shape[dim] for earlier in tensors[:position])
        window = _Window.choose(call, tensor.shape).index
        placed = call.outputs[0].narrow(dim, start, tensor.shape[dim])
        yield LateSlice({"tensors": [tensor[window], *empty]}, [placed[window]])


def _rolls_long_dim(args: BoundArguments) -> bool:
    source, dims = args["self"], args["dims"]
    return len(args["shifts"]) == 1 and (source.shape[dims[0]] if dims else source.numel()) > LONG_INPUT


def _roll_slices(call: FinishedCall) -> Iterator[LateSlice]:
    """Yield a window of the elements that move forward, and one of those that wrap around."""
    source, output, dims = call.args["self"], call.outputs[0], call.args["dims"]
    source, output, dim = (source, output, dims[0]) if dims else (source.reshape(-1), output.reshape(-1), 0)
    shift = call.args["shifts"][0] % source.shape[dim]
    kept = source.shape[dim] - shift
    for start, arrival, length in ((0, shift, kept), (kept, 0, shift)):
        if length:
            moved, arrived = source.narrow(dim, start, length), output.narrow(dim, arrival, length)
            window = _Window.choose(call, moved.shape).index
            yield LateSlice({"self": moved[window], "shifts": [0]}, [arrived[window]])


roll = LateRule(_rolls_long_dim, _roll_slices)
nonzero = LateRule(_is_long, _nonzero_slices, partial_results.total)
masked_select = LateRule(_has_long_mask, _masked_select_slices, partial_results.total)
masked_scatter = LateRule(_has_long_mask, _masked_scatter_slices)
masked_scatter_backward = LateRule(_has_long_mask, _masked_scatter_backward_slices)
index = LateRule(_indexes_every_dim, _index_slices, partial_results.total)
cat = LateRule(_joins_long_dim, _cat_slices)
