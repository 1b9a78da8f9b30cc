"""Gathers one slice of a call on the device, and copies it to the host."""

from array import array
from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.capture import devices
from msprobe_lite.capture.snapshot.host_copy import HostCopy, resolve_copies
from msprobe_lite.capture.snapshot.transfer import ALIGNMENT, Transfer
from msprobe_lite.capture.snapshot.whole import STORABLE_DTYPES, Copier, resolve_outputs
from msprobe_lite.operators.schema import Arguments
from msprobe_lite.operators.slicing.budget import rotating_spans
from msprobe_lite.operators.slicing.gather import GatherPlan, OffsetCache, plan_gather
from msprobe_lite.operators.slicing.plan import Indices, Layout, NotSliceable, SliceContext
from msprobe_lite.operators.slicing.slicer import GatherCache, Slicer
from msprobe_lite.records.call import CallSlice, TensorLayout, TensorSnapshot
from msprobe_lite.records.tree import leaves

# The device makes more indices than this sooner than Python lists them.
_MAX_UPLOADED_INDICES = 1024
# A larger slice is copied tensor by tensor, so that the device holds less of it at a time.
_MAX_TRANSFER_BYTES = 8 << 20
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


class SliceCopy:
    """Copies one slice: its arguments now, and its outputs and its arguments again in `copy_outputs`.

    Args:
        slicer: Makes the slice.
        arguments: Those of the whole call, by name.
        chosen: For each axis that is not taken whole, its indices as ranges, or as a tensor on the device.
        max_bytes: More than this raises `CallTooLarge`.
        device: The device that runs the call.
    """

    def __init__(
        self,
        slicer: Slicer,
        arguments: Arguments,
        chosen: Mapping[str, list[range] | Tensor],
        max_bytes: int,
        device: torch.device,
    ) -> None:
        self._slicer, self._device, self._copier = slicer, device, Copier(max_bytes, blocking=False)
        self._spans = {axis: spans for axis, spans in chosen.items() if isinstance(spans, list)}
        # By axis, on the device. Gathering the arguments adds the derived axes.
        self.indices = self._make_indices(chosen)
        self._transfer: Transfer | None = None
        self._offsets: OffsetCache = {}
        # For each kind of tensor that has been gathered: its plan, and the index that it selects with.
        self._plans: dict[Any, tuple[GatherPlan, Tensor]] = {}
        self._gathered: GatherCache = {}
        self._copies: dict[Any, HostCopy] = {}
        with torch._C._AutoDispatchBelowAutograd():
            self._inputs = slicer.slice_arguments(arguments, self.indices, self._gathered, self._gather, self._offsets)
        self._before = self._copier.copy_all(self._inputs, self._copies)

    @property
    def nbytes(self) -> int:
        """The bytes that have been copied so far. An argument that is copied again counts once."""
        return self._copier.nbytes

    def copy_outputs(self, arguments: Arguments, result: Any, *, gather_again: bool = True) -> None:
        """Copy the slice of the result. An output of an unexpected shape cannot be sliced, so its layout is kept.

        Clear `gather_again` if the call ran before the arguments were first gathered.
        """
        slicer, indices, copier = self._slicer, self.indices, self._copier
        gathered, copies = ({}, {}) if gather_again else (self._gathered, self._copies)
        inputs, self._after, input_bytes, mismatch = self._inputs, self._before, copier.nbytes, None
        with torch._C._AutoDispatchBelowAutograd():
            if gather_again:
                try:
                    copier.nbytes = 0
                    inputs = slicer.slice_arguments(arguments, indices, gathered, self._gather, self._offsets)
                    self._after = copier.copy_all(inputs, copies)
                except NotSliceable as error:
                    mismatch = str(error)
                copier.nbytes = input_bytes
            outputs = slicer.slice_result(result, indices, gathered, self._gather, self._offsets)
        self.has_expected_shapes = not any(isinstance(value, TensorLayout) for _, value in leaves(outputs))
        # Otherwise the output with the wrong shape is one of the arguments.
        if mismatch and self.has_expected_shapes:
            raise NotSliceable(mismatch)
        self._result = copier.copy_all(outputs, copies)
        if self._transfer is not None:
            self._transfer.start()
        self._index_copies = {
            axis: HostCopy(index, blocking=False) for axis, index in indices.items() if axis not in self._spans
        }
        self._full_tensors = slicer.full_tensors(arguments, result, inputs, outputs)
        del self._slicer, self._offsets, self._plans, self._gathered, self._inputs  # frees the device's memory

    def to_slice(self) -> CallSlice:
        """Return the slice. The device must have made the copies, and dispatch modes must be off."""
        result, mutated = resolve_outputs(self._before, self._after, self._result)
        indices = resolve_copies(self._index_copies)
        for axis, spans in self._spans.items():
            index = _listed(spans) if _count(spans) <= _MAX_UPLOADED_INDICES else _joined(spans, devices.CPU)
            indices[axis] = TensorSnapshot(index, (index.numel(),), (1,), device=self._device.type)
        return CallSlice(resolve_copies(self._before), result, mutated, indices, self._full_tensors)

    def _make_indices(self, chosen: Mapping[str, list[range] | Tensor]) -> Indices:
        """Return the indices on the device. The short ones get there in one transfer that waits for nothing."""
        device, indices, short = self._device, {}, {}
        for axis, spans in chosen.items():
            if isinstance(spans, Tensor):
                indices[axis] = spans
            elif (count := _count(spans)) > _MAX_UPLOADED_INDICES:
                indices[axis] = _joined(spans, device)
            else:
                short[axis] = count
        if short:
            listed = _listed([span for axis in short for span in self._spans[axis]])
            if device.type != "cpu":
                # A copy from pageable memory waits for an NPU's stream. The source is kept until it has been read.
                self._uploaded = listed.pin_memory() if devices.has_events(device) else listed
                listed = self._uploaded.to(device, non_blocking=True)
            indices.update(
                zip(short, listed.split_with_sizes([*short.values()]) if len(short) > 1 else [listed], strict=True)
            )
        return indices

    def _gather(self, context: SliceContext, tensor: Tensor, layout: Layout) -> Tensor | HostCopy:
        """Gather a tensor straight into the transfer if it can go there. Any other is copied by itself afterwards."""
        key = (tensor.shape, tensor.stride(), tensor.device, layout)
        if (planned := self._plans.get(key)) is None:
            if not (blocks := context.chosen_blocks(tensor, layout)):
                return tensor
            indices = {dim: index for dim, (index, size) in blocks.items() if size == 1}
            if len(indices) == len(blocks) and (plan := plan_gather(tensor, indices)):
                planned = self._plans[key] = plan, plan.source_index(indices, self._offsets, tensor.device)
        if planned is not None and _is_plain(tensor):
            nbytes, transfer = planned[0].numel * tensor.element_size(), self._transfer or self._open_transfer(tensor)
            if transfer is not None and transfer.has_room(nbytes) and key[2] == transfer.device:
                self._copier.count(nbytes)
                return transfer.gather(tensor, *planned, self._copier.new_storage())
        return context.gather(tensor, layout)

    def _open_transfer(self, tensor: Tensor) -> Transfer | None:
        """Make a transfer that holds the arguments twice and the outputs, unless it would be too large."""
        slicer = self._slicer
        counts = {axis: index.numel() for axis, index in self.indices.items() if axis in slicer.axes}
        capacity = 2 * slicer.nbytes(counts) + 16 * ALIGNMENT
        if capacity <= _MAX_TRANSFER_BYTES and not devices.compiles_each_shape(tensor.device):
            self._transfer = Transfer(capacity, tensor.device)
        return self._transfer


def rotating_indices(length: int, count: int, seed: int, device: torch.device) -> Tensor:
    """Return at most `count` indices below `length`, made on the device. Another seed gives other indices."""
    return _joined(rotating_spans(length, count, seed), device)


def _count(spans: list[range]) -> int:
    return sum(map(len, spans))


def _listed(spans: list[range]) -> Tensor:
    return torch.frombuffer(array("q", [*chain(*spans)]), dtype=torch.int64)


def _joined(spans: list[range], device: torch.device) -> Tensor:
    return torch.cat([torch.arange(span.start, span.stop, span.step, device=device) for span in spans])


def _is_plain(tensor: Tensor) -> bool:
    """Return whether the bytes that a gather writes are the tensor's values.

    An NPU's kernels may give their `out=` tensor the tiled format of their input.
    """
    if type(tensor) not in _PLAIN_TENSORS or tensor.dtype not in STORABLE_DTYPES:
        return False
    return not (tensor.is_conj() or tensor.is_neg() or devices.has_private_format(tensor))
