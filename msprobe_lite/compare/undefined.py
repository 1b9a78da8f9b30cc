"""Finds the elements of an output that may hold anything, because the operator is undefined for a non-finite input."""

from functools import reduce

import torch
from torch import Tensor

from msprobe_lite.compare.floats import all_finite, to_fp64
from msprobe_lite.compare.replay.operator import Replay
from msprobe_lite.operators.spec import OpFlag


def undefined_elements(replay: Replay, shape: torch.Size) -> Tensor | None:
    """Return a mask of that shape, or None if every element is defined."""
    if replay.device.type == "meta":
        return None
    if replay.spec.has(OpFlag.BRANCHES_ON_INPUT):
        forward_input = replay.tensors.get("self") or replay.tensors["self_or_result"]
        has_nan = forward_input.shape == shape and forward_input.values.isnan().any()
        return replay.to_device(forward_input).isnan() if has_nan else None
    if not replay.spec.has(OpFlag.NEEDS_FINITE_MATRICES):
        return None
    inputs = (each for label, each in replay.tensors.items() if label not in replay.written)
    masks = [
        _of_nonfinite_matrices(to_fp64(replay.to_device(each)), shape) for each in inputs if not all_finite(each.values)
    ]
    return reduce(torch.logical_or, masks) if masks else None


def _of_nonfinite_matrices(matrices: Tensor, shape: torch.Size) -> Tensor:
    """Return the elements of an output that belong to the non-finite matrices of a batch."""
    batch = matrices.shape[:-2]
    if not batch or shape[: len(batch)] != batch:
        return matrices.new_ones(shape, dtype=torch.bool)
    nonfinite = ~matrices.isfinite().flatten(-2).all(-1)
    return nonfinite.view(*batch, *[1] * (len(shape) - len(batch))).expand(shape)
