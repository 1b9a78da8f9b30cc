"""Finds the elements of an output that an operator leaves undefined for inputs that are not finite."""

from functools import reduce

import torch
from torch import Tensor

from msprobe_lite.compare.numbers import all_finite, widen
from msprobe_lite.compare.replay import Replay
from msprobe_lite.operators import kinds
from msprobe_lite.operators.names import family


def undefined_elements(replay: Replay, shape: torch.Size) -> Tensor | None:
    """Return a mask of that shape, or None if every element is defined."""
    name = family(replay.call.op)
    if replay.device.type == "meta":
        return None
    if name in kinds.BRANCHING_GRADIENTS:
        point = replay.tensors.get("self") or replay.tensors["self_or_result"]
        return replay.on(point).isnan() if point.shape == shape and point.values.isnan().any() else None
    if name not in kinds.NEEDS_FINITE_MATRICES:
        return None
    inputs = (each for label, each in replay.tensors.items() if label not in replay.written)
    masks = [_spoiled_matrices(widen(replay.on(each)), shape) for each in inputs if not all_finite(each.values)]
    return reduce(torch.logical_or, masks) if masks else None


def _spoiled_matrices(matrices: Tensor, shape: torch.Size) -> Tensor:
    batch = matrices.shape[:-2]
    if not batch or shape[: len(batch)] != batch:
        return matrices.new_ones(shape, dtype=torch.bool)
    spoiled = ~matrices.isfinite().flatten(-2).all(-1)
    return spoiled.view(*batch, *[1] * (len(shape) - len(batch))).expand(shape)
