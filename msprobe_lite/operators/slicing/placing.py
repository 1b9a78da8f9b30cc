"""The way back from a piece: a call of the whole one's shapes, whose outputs hold those of the piece."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.operators.slicing.cut import PIECE_OF
from msprobe_lite.operators.slicing.layouts import Misfit, require, spread
from msprobe_lite.records.call import Blank, Call, Piece, Snapshot, leaves, stored_shape
from msprobe_lite.records.reproduction import Expectation, Patch, Reproduction

# Neither a copy nor a blank has this number.
_OWN_STORAGE = 1 << 40


def at_full_size(call: Call, expectations: tuple[Expectation, ...] = ()) -> Reproduction:
    """Of a call with one piece. Raises `Misfit` if the record lacks something for which filler cannot stand."""
    require(call.outline)
    (piece,) = call.pieces
    arguments, patches = dict(call.outline), {}
    outlined = dict(leaves(arguments))
    for label, tensor in leaves(piece.arguments):
        if not isinstance(tensor, Snapshot) or not tensor.nbytes:
            continue
        whole = piece.wholes[label]
        name = whole.label.removeprefix(PIECE_OF)
        if whole.relation == "corner":
            arguments[name] = _triangle(tensor, whole.shape)
        elif isinstance(blank := outlined.get(name), Blank):
            patches[name] = _patch(tensor, _places(piece, label, tensor.shape), blank)
        elif whole.relation == "other":
            # It may have been worked out from all of the indices, as a mean's divisor is.
            require(not any(isinstance(each, Blank) and each.dtype == torch.int64 for each in outlined.values()))
    placed = (_placed(piece, expectation) for expectation in expectations)
    return Reproduction(replace(call, arguments=arguments, result=None, pieces=(), outline={}), patches, tuple(placed))


def on_its_own(call: Call) -> Call:
    """The one piece of a call, as a call that the device accepts."""
    (piece,) = call.pieces
    masks = {
        label: _triangle(piece.arguments[label], whole.shape)
        for label, whole in piece.wholes.items()
        if whole.relation == "corner"
    }
    return replace(call, arguments=piece.arguments | masks, pieces=(), outline={})


def _placed(piece: Piece, expectation: Expectation) -> Expectation:
    if "layout" in expectation.tests:
        return expectation  # it is about the whole output already
    require(isinstance(expectation.recorded, Tensor))
    at = _places(piece, expectation.label, expectation.recorded.shape)
    return replace(expectation, label=piece.wholes[expectation.label].label, at=at)


def _places(piece: Piece, label: str, shape: tuple[int, ...]) -> tuple[Tensor, ...]:
    """An index for each dimension up to the last that was cut, shaped so that together they pick a block."""
    whole = piece.wholes[label]
    require(whole.relation == "slice" and len(whole.shape) == len(shape))
    lines, count = [], 0
    for dim, (size, full) in enumerate(zip(shape, whole.shape, strict=True)):
        cut = whole.axes[dim] if dim < len(whole.axes) else None
        if cut and cut[0] in piece.indices and (size, full) != (1, 1):
            lines.append(spread(piece.indices[cut[0]].tensor(), cut[1]))
            require(len(lines[-1]) == size and 0 <= lines[-1].min() <= lines[-1].max() < full)
            count = dim + 1
        else:
            require(size == full)
            lines.append(torch.arange(size))
    return tuple(line.reshape(-1, *[1] * (count - 1 - dim)).clone() for dim, line in enumerate(lines[:count]))


def _patch(tensor: Snapshot, at: tuple[Tensor, ...], blank: Blank) -> Patch:
    """An expanded axis is stored once."""
    stored = stored_shape(blank.shape, blank.strides)
    first = tuple(slice(None if size == full else 1) for size, full in zip(stored, blank.shape, strict=True))
    kept = (line if stride else torch.zeros_like(line[:1]) for line, stride in zip(at, blank.strides, strict=False))
    return Patch(tensor.tensor()[first], tuple(kept))


def _triangle(corner: Snapshot, shape: tuple[int, ...]) -> Any:
    ones, (rows, columns) = torch.ones(shape, dtype=torch.bool), corner.shape[-2:]
    for mask in (ones.triu(1), ones.tril(), ones.tril(-1), ones.triu()):
        if torch.equal(mask[..., :rows, :columns], corner.tensor() != 0):
            values = mask.to(corner.dtype)
            return replace(corner, values=values, shape=shape, strides=mask.stride(), offset=0, storage=_OWN_STORAGE)
    raise Misfit("its mask is no triangle")
