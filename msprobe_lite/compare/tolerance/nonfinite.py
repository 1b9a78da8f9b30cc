"""Finds the elements on which correct kernels differ because an input holds a NaN or an infinity."""

import math
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.compare.floats import all_finite, is_float_or_complex, to_fp64
from msprobe_lite.compare.outputs import Output
from msprobe_lite.compare.replay.operator import Replay, output_label
from msprobe_lite.operators.spec import OpFlag
from msprobe_lite.records.call import TensorSnapshot


def nonfinite_inputs(replay: Replay) -> list[Tensor]:
    """Return the inputs that hold a NaN or an overflow, in fp64.

    In a forward call, and in attention's backward, -inf is a mask and does not count.
    """
    # The old contents of `out` are overwritten, and a backend may pad `logsumexp` with infinities.
    unread = {label for label in replay.written if label.startswith("out")} | {"logsumexp"}
    read = (snapshot for label, snapshot in replay.tensors.items() if label not in unread)
    inputs = [to_fp64(snapshot.values) for snapshot in read if not all_finite(snapshot.values)]
    if replay.call.origin.phase == "backward" and not replay.spec.has(OpFlag.ATTENTION):
        return inputs
    return [tensor for tensor in inputs if tensor.is_complex() or not (tensor < math.inf).all()]


def correct_nonfinite_mismatches(replay: Replay, output: Output, got: Tensor, expected: Tensor) -> Tensor:
    """Return where `got` is as correct as `expected`, although they differ and one of them is not finite."""
    if got.is_complex():
        return ~got.isfinite() & ~expected.isfinite()
    if not (inputs := nonfinite_inputs(replay)):
        return got.new_zeros((), dtype=torch.bool)
    if replay.spec.is_elementwise:
        return got.isnan() & _has_nan_operand(replay, got)
    # Whether infinite inputs add up to an infinity or to NaN depends on the formula.
    has_nan = any(tensor.isnan().any() for tensor in inputs)
    unspecified = (got.isnan() & expected.isinf()) | (got.isinf() & expected.isnan() & (not has_nan))
    lost_nan, new_nan = got.isfinite() & expected.isnan(), got.isnan() & expected.isfinite()
    if replay.spec.works_in_tiles:
        unspecified |= got.isnan() & _may_spread_to(replay, output, expected)
        if lost_nan.any():
            unspecified |= lost_nan & _independent_elements(replay, output, default=False)
    elif not has_nan and new_nan.any() and any(tensor.isposinf().any() for tensor in inputs):
        # The reference is finite only as a limit, as x / inf is in a norm. Another formula gives inf * 0.
        unspecified |= new_nan & ~_independent_elements(replay, output, default=True)
    return unspecified


def _has_nan_operand(replay: Replay, got: Tensor) -> Tensor:
    """Return where an elementwise kernel may pass a NaN on, even if a branch of the formula drops it."""
    found = got.new_zeros(got.shape, dtype=torch.bool)
    if replay.spec.error.optimizer:
        return found  # a step that the loss scaler skips must keep the NaN out of the weights
    for label, operand in replay.tensors.items():
        is_read = label not in replay.written or label.startswith("self")
        if is_read and operand.shape == got.shape and is_float_or_complex(operand.dtype):
            found |= to_fp64(replay.to_device(operand)).isnan()
    return found


def _may_spread_to(replay: Replay, output: Output, expected: Tensor) -> Tensor:
    """Return the elements that a NaN may reach in a kernel that works in tiles.

    Such a kernel multiplies a NaN by the zeros that pad a tile, but keeps the samples of a batch apart.
    """
    spec = replay.spec
    is_batch_first = spec.has(OpFlag.ATTENTION) or (output.label == output_label(0) and not spec.has(OpFlag.RECURRENT))
    if not is_batch_first or not spec.is_aten or expected.dim() < 3:
        return ~expected.isfinite().all()
    return ~expected.isfinite().flatten(1).all(1).view(-1, *[1] * (expected.dim() - 1))


def _independent_elements(replay: Replay, output: Output, *, default: bool) -> Tensor:
    """Return the elements that do not depend on the non-finite inputs, or `default` if that cannot be tested.

    The reference may still be NaN there, through padding or a mask that a kernel skips.
    """
    keeps_masks = replay.spec.has(OpFlag.ATTENTION)

    def run_with(number: float) -> Any:
        def substitute(recorded: Any, value: Any) -> Any:
            if not isinstance(recorded, TensorSnapshot) or not is_float_or_complex(recorded.dtype):
                return value
            return value.nan_to_num(number, number, -math.inf if keeps_masks else number)

        return replay.value(replay.perturbed(substitute) or {}, output.label)

    one, other = run_with(0.0), run_with(1.0)
    return torch.tensor(default, device=replay.device) if one is None or other is None else one == other
