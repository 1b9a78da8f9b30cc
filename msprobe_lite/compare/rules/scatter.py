"""Finds the elements to which a scatter writes several values. Any one of those values is correct there."""

import torch
from torch import Tensor

from msprobe_lite.compare.floats import equal_nan, to_fp64
from msprobe_lite.compare.outputs import Output
from msprobe_lite.compare.replay.operator import Replay


def matches_any_source(replay: Replay, output: Output) -> Tensor | None:
    """Return where the output holds one of the values written there, or None if the call is not a scatter."""
    if (writes := _writes(replay, output.got)) is None:
        return None
    got, (targets, values) = to_fp64(output.got).flatten(), writes
    matches = torch.zeros_like(got, dtype=torch.bool)
    matches[targets[equal_nan(got[targets], values)]] = True
    return matches.view(output.got.shape)


def duplicate_targets(replay: Replay, output: Output) -> Tensor | None:
    """Return where several values are written, or None if the call is not a scatter."""
    if (writes := _writes(replay, output.got)) is None:
        return None
    targets, _ = writes
    return targets.bincount(minlength=output.got.numel()).view(output.got.shape) > 1


def _writes(replay: Replay, got: Tensor) -> tuple[Tensor, Tensor] | None:
    """Return the flat position and the value of each write. Writing one scalar, or accumulating, has no conflicts."""
    scatter_targets = replay.spec.scatter_targets
    if scatter_targets is None or "value" in replay.arguments or replay.arguments.get("accumulate"):
        return None
    positions = torch.arange(got.numel(), device=got.device).view(got.shape)
    targets, values = scatter_targets(positions, replay.fp64_arguments())
    return targets.flatten(), values.flatten()
