"""Dropout, given its mask. A mask that is packed into bits is cut by whole bytes, and packed again."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from msprobe_lite.operators.slicing.layouts import Blocks, Made, Piece, Plan, numbered, require
from msprobe_lite.operators.slicing.registry import Given, rule

_BITS = 8
# A packed mask is padded to a multiple of this many bytes.
_MASK_BLOCK = 16


@rule("native_dropout native_dropout_backward npu::_npu_dropout npu::npu_dropout_backward")
def dropout(given: Given) -> Iterator[Plan]:
    name = given.name_of("input", "self", "grad_output")
    shape, given_mask = given[name].shape, given["mask"]
    require(shape and not given.signature.outs)
    axes = numbered(shape)
    in_bytes = shape[-1] % _BITS == 0
    layout = (*axes[:-1], Blocks(axes[-1], _BITS)) if in_bytes else axes
    stored = shape.numel() // _BITS

    def is_usable(mask: Tensor) -> bool:
        packed = mask.dtype == torch.uint8 and mask.shape == (stored + -stored % _MASK_BLOCK,)
        return bool(in_bytes if packed else mask.shape == shape)

    def cut_mask(piece: Piece, mask: Tensor) -> Tensor:
        require(is_usable(mask))
        if mask.shape == shape:
            return piece.take(mask, layout)
        taken = piece.take(mask[:stored].view(*shape[:-1], -1), axes).flatten()
        return functional.pad(taken, (0, -len(taken) % _MASK_BLOCK))

    mask = Made(cut_mask, layout, traceable=True)
    if given_mask is None:
        require(in_bytes or (given[name].device.type != "npu" and given.signature.op.startswith("aten.")))
        yield Plan({name: layout}, [layout, mask], row=axes[-1])
    else:
        require(is_usable(given_mask))
        yield Plan({name: layout, "mask": mask}, [layout], row=axes[-1])
