"""Slices dropout together with its mask. A bit-packed mask is sliced by whole bytes and padded again."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from msprobe_lite.operators.slicing.arguments import BoundArguments
from msprobe_lite.operators.slicing.plan import Blocks, Computed, SliceContext, SlicePlan, axis_per_dim, require

_BITS = 8
# A packed mask is padded to a multiple of this many bytes.
_MASK_BLOCK = 16


def with_mask(args: BoundArguments, *, always_packed: bool = False) -> Iterator[SlicePlan]:
    """Slice dropout, which returns a mask, or its gradient, which takes one.

    Set `always_packed` for an operator that returns a packed mask on any device. The others do so only on an NPU.
    """
    name = args.name_of("input", "self", "grad_output")
    shape = args[name].shape
    require(shape and not args.schema.outs)
    axes = axis_per_dim(shape)
    rows_fill_bytes = shape[-1] % _BITS == 0
    layout = (*axes[:-1], Blocks(axes[-1], _BITS)) if rows_fill_bytes else axes
    mask_bytes = shape.numel() // _BITS

    def is_sliceable(mask: Tensor) -> bool:
        packed = mask.dtype == torch.uint8 and mask.shape == (mask_bytes + -mask_bytes % _MASK_BLOCK,)
        return bool(rows_fill_bytes if packed else mask.shape == shape)

    def slice_mask(context: SliceContext, mask: Tensor) -> Tensor:
        require(is_sliceable(mask))
        if mask.shape == shape:
            return context.gather(mask, layout)
        gathered = context.gather(mask[:mask_bytes].view(*shape[:-1], -1), axes).flatten()
        return functional.pad(gathered, (0, -len(gathered) % _MASK_BLOCK))

    mask = Computed(slice_mask, layout, traceable=True)
    if args["mask"] is None:
        returns_packed = always_packed or args[name].device.type == "npu"
        require(rows_fill_bytes or not returns_packed)
        yield SlicePlan({name: layout}, [layout, mask], prefer_whole=axes[-1])
    else:
        require(is_sliceable(args["mask"]))
        yield SlicePlan({name: layout, "mask": mask}, [layout], prefer_whole=axes[-1])
