"""Turns each slice of a call into a call of its own, and maps its labels, shapes and indices back to the full call."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from msgspec import structs
from torch import Tensor

from msprobe_lite.records.call import Call, FullTensor, TensorSnapshot
from msprobe_lite.records.result import OutputResult, RuleName, Status


@dataclass(frozen=True)
class SliceIndexMap:
    """Maps positions in a sliced tensor to positions in the full tensor."""

    full: FullTensor
    # By the name of a sliced axis: the indices that were kept.
    indices: dict[str, TensorSnapshot]

    def along(self, dim: int, positions: Tensor) -> Tensor:
        """Return where `positions` along one dimension of the slice lie in the full tensor."""
        sliced = self.full.axes[dim] if dim < len(self.full.axes) else None
        if sliced is None or sliced[0] not in self.indices:
            return positions
        axis, block = sliced
        kept = self.indices[axis].tensor().to(positions.device)
        return kept[positions // block] * block + positions % block

    def index(self, index: tuple[int, ...]) -> list[int]:
        """Return the index that one element of the slice has in the full tensor."""
        return [int(self.along(dim, torch.tensor(position))) for dim, position in enumerate(index)]


def split_slices(call: Call) -> Iterator[Call]:
    """Yield a call for each slice, with only that slice in `slices`. A call without slices is yielded as it is."""
    if not call.slices:
        yield call
    for each in call.slices:
        yield replace(call, arguments=each.arguments, result=each.result, mutated=each.mutated, slices=(each,))
        call = replace(call, previous_draw=None)  # one comparison with the previous draw is enough


def index_map_of(call: Call, label: str, shape: tuple[int, ...]) -> SliceIndexMap | None:
    """Return the index map of one tensor of a slice. Return None if the tensor is not a slice of a known tensor."""
    full = _full_tensor(call, label)
    return SliceIndexMap(full, call.slices[0].indices) if full and len(full.shape) == len(shape) else None


def full_shape(call: Call, label: str, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """Return the shape of a full tensor whose slice has `shape`. Return None if it is not a plain slice."""
    if (full := _full_tensor(call, label)) is None or full.relation != "slice":
        return None
    axes = enumerate(full.axes[: len(full.shape)])
    sliced_dims = {dim for dim, axis in axes if axis and axis[0] in call.slices[0].indices}
    return tuple(full.shape[dim] if dim in sliced_dims else size for dim, size in enumerate(shape))


def relabel_to_full(call: Call, verdict: OutputResult) -> OutputResult:
    """Give the verdict on an output of a slice the label and the shape of the full output."""
    if (full := _full_tensor(call, verdict.label)) is None:
        return verdict
    has_wrong_layout = verdict.rule == RuleName.LAYOUT and verdict.status is Status.ERROR
    shape = verdict.shape if has_wrong_layout else full.shape or verdict.shape
    return structs.replace(verdict, label=full.label, shape=shape)


def _full_tensor(call: Call, label: str) -> FullTensor | None:
    return call.slices[0].full_tensors.get(label) if call.slices else None
