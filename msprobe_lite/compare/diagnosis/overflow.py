"""Finds the call in which finite inputs first give a NaN or an infinity, even if the reference gives the same."""

import cmath

import torch
from torch import Tensor

from msprobe_lite.compare.diagnosis.messages import format_value, worst_index
from msprobe_lite.compare.floats import all_finite, to_fp64
from msprobe_lite.compare.outputs import Output
from msprobe_lite.compare.replay.operator import Replay
from msprobe_lite.operators.spec import OpFlag, OpKind
from msprobe_lite.records.call import TensorSnapshot
from msprobe_lite.records.tree import leaves
from msprobe_lite.util.precision import MASK_LEVEL

_LOWEST_VALUES = [torch.finfo(dtype).min for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)]


def describe_overflow(replay: Replay, output: Output) -> str:
    """Return the Warning for a correct output that is not finite although the inputs are, or "" if that is intended."""
    kind = replay.spec.kind
    if not isinstance(output.got, Tensor) or kind is OpKind.EXACT or all_finite(output.got):
        return ""
    scalars = [value for _, value in leaves(replay.call.arguments) if isinstance(value, float | complex)]
    unread = output.overwritten if kind is OpKind.CAST or "out" in replay.call.arguments else None
    if sum(value is unread for _, value in leaves(replay.call.arguments)) > 1:  # as in `x.copy_(x)`
        unread = None
    inputs = [to_fp64(snapshot.values) for snapshot in replay.tensors.values() if snapshot is not unread]
    if not all(map(cmath.isfinite, scalars)) or not all(map(all_finite, inputs)):
        return ""
    got = to_fp64(output.got)
    nonfinite = ~got.isfinite() if output.ignored is None else ~got.isfinite() & ~output.ignored
    if not nonfinite.any():
        return ""
    if not got.is_complex() and (got[nonfinite] < 0).all() and _builds_mask(replay, inputs, scalars):
        return ""
    if _is_optimizer_scalar(replay, got.shape) or _comes_from_zero_scalar(replay, output, nonfinite):
        return ""
    first = worst_index(nonfinite)
    where = f" that were checked, first at {output.index_map.index(first)}" if output.index_map else ""
    return (
        f"finite inputs become {format_value(got[first])} here, "
        f"in {int(nonfinite.sum()):,} of {nonfinite.numel():,} elements{where}; "
        "the reference agrees, so look at the model and not at the kernel"
    )


def _is_optimizer_scalar(replay: Replay, shape: tuple[int, ...]) -> bool:
    """Return whether this is a scalar of an optimizer. A capturable optimizer computes both sides of each branch."""
    return replay.call.origin.phase == "optimizer" and not shape


def _comes_from_zero_scalar(replay: Replay, output: Output, nonfinite: Tensor) -> bool:
    """Return whether the infinities are exact and come from a scalar that is 0, as in `x / 0.0`.

    The caller had that number on the host, so the infinity is intended, like one that is passed as a scalar.
    An overflow differs in that its fp64 result is finite, or is infinite for a scalar of 1 too.
    """

    def is_zero(recorded: object) -> bool:
        if isinstance(recorded, TensorSnapshot):
            return _is_optimizer_scalar(replay, recorded.shape) and not recorded.values.any()
        return isinstance(recorded, float) and recorded == 0

    if not any(is_zero(value) for _, value in leaves(replay.call.arguments)):
        return False
    if not replay.value(replay.fp64, output.label)[nonfinite].isinf().all():
        return False
    with_one = replay.perturbed(lambda recorded, value: value + 1 if is_zero(recorded) else value)
    return with_one is not None and all_finite(replay.value(with_one, output.label)[nonfinite])


def _builds_mask(replay: Replay, inputs: list[Tensor], scalars: list[float | complex]) -> bool:
    """Return whether a -inf is a mask. Masks come from the log of zeros, or from adding or casting mask values."""
    if replay.spec.has(OpFlag.LOGARITHM):
        return True
    minima = [float(tensor.min()) for tensor in inputs if tensor.is_floating_point() and tensor.numel()]
    minima += [scalar for scalar in scalars if isinstance(scalar, float)]
    return any(map(_is_mask_value, minima))


def _is_mask_value(value: float) -> bool:
    """Return whether it is a dtype's lowest value, or a round number such as -1e9. Neither arises by accident."""
    return value <= MASK_LEVEL and (value in _LOWEST_VALUES or abs(float(f"{value:.0e}") / value - 1) < 2**-8)
