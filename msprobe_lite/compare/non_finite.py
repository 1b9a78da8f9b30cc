"""Finds the elements that are not specified because a NaN or an infinity was already among the inputs."""

import math
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.compare.numbers import all_finite, is_inexact, widen
from msprobe_lite.compare.outputs import Output
from msprobe_lite.compare.replay import Replay, output_label
from msprobe_lite.operators.kinds import CONVOLUTIONS, OPTIMIZERS, is_pointwise
from msprobe_lite.operators.names import family, namespace
from msprobe_lite.records.call import Snapshot


def poisoned_inputs(replay: Replay) -> list[Tensor]:
    """In a forward call and in attention, minus infinity alone is a mask and not an overflow."""
    # What `out` held is overwritten, and a backend may pad `logsumexp` with infinities.
    unread = {label for label in replay.written if label.startswith("out")} | {"logsumexp"}
    read = (snapshot for label, snapshot in replay.tensors.items() if label not in unread)
    inputs = [widen(snapshot.values) for snapshot in read if not all_finite(snapshot.values)]
    if replay.call.origin.phase == "backward" and "attention" not in replay.call.op:
        return inputs
    return [tensor for tensor in inputs if tensor.is_complex() or not (tensor < math.inf).all()]


def works_in_tiles(op: str) -> bool:
    return family(op) in CONVOLUTIONS or "attention" in op


def unspecified_elements(replay: Replay, output: Output, got: Tensor, due: Tensor) -> Tensor:
    """Return where `got` is as right as `due`, although one of them is not finite."""
    if got.is_complex():
        return ~got.isfinite() & ~due.isfinite()
    if not (inputs := poisoned_inputs(replay)):
        return got.new_zeros((), dtype=torch.bool)
    if is_pointwise(replay.call.op):
        return got.isnan() & _has_nan_operand(replay, got)
    # Whether an overflow that has come in adds up to infinity or to NaN depends on the formula.
    has_nan = any(tensor.isnan().any() for tensor in inputs)
    free = (got.isnan() & due.isinf()) | (got.isinf() & due.isnan() & (not has_nan))
    if works_in_tiles(replay.call.op):
        free |= got.isnan() & _within_reach(replay, output, due)
        if (lost := got.isfinite() & due.isnan()).any():
            free |= lost & _is_independent(replay, output, otherwise=False)
    elif not has_nan and (made := got.isnan() & due.isfinite()).any() and any(each.isposinf().any() for each in inputs):
        # The reference is finite only as a limit, as x / inf is in a norm. Another formula gives inf * 0.
        free |= made & ~_is_independent(replay, output, otherwise=True)
    return free


def _has_nan_operand(replay: Replay, got: Tensor) -> Tensor:
    """Return where a pointwise kernel may pass a NaN on, although the formula may have a branch that drops it."""
    found = got.new_zeros(got.shape, dtype=torch.bool)
    if family(replay.call.op) in OPTIMIZERS:
        return found  # a step that the loss scaler skips must keep the NaN from the weights
    for label, operand in replay.tensors.items():
        is_read = label not in replay.written or label.startswith("self")
        if is_read and operand.shape == got.shape and is_inexact(operand.dtype):
            found |= widen(replay.on(operand)).isnan()
    return found


def _within_reach(replay: Replay, output: Output, due: Tensor) -> Tensor:
    """A kernel that works in tiles multiplies a NaN by zeros of its own, but keeps the samples of a batch apart."""
    op = replay.call.op
    has_batch_first = "attention" in op or (output.label == output_label(0) and "rnn" not in op)
    if not has_batch_first or namespace(op) != "aten" or due.dim() < 3:
        return ~due.isfinite().all()
    return ~due.isfinite().flatten(1).all(1).view(-1, *[1] * (due.dim() - 1))


def _is_independent(replay: Replay, output: Output, *, otherwise: bool) -> Tensor:
    """Return the elements that do not depend on the non-finite inputs, or `otherwise` if that cannot be tried.

    The reference may still be NaN there, through a padding or a mask that a kernel skips.
    """
    keeps_masks = "attention" in replay.call.op

    def with_value(number: float) -> Any:
        def replaced(recorded: Any, value: Any) -> Any:
            if not isinstance(recorded, Snapshot) or not is_inexact(recorded.dtype):
                return value
            return value.nan_to_num(number, number, -math.inf if keeps_masks else number)

        return replay.value(replay.altered(replaced) or {}, output.label)

    one, other = with_value(0.0), with_value(1.0)
    return torch.tensor(otherwise, device=replay.device) if one is None or other is None else one == other
