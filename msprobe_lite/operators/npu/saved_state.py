"""Converts the tensors that an NPU saves for a backward pass to the form that torch uses.

An NPU's own form is not an error. Each public function is the `saved_state` of some operators' `NpuBehavior`.
"""

from dataclasses import replace

import torch
from torch import Tensor

from msprobe_lite.bench_functions.results import Unspecified
from msprobe_lite.errors import CannotCheck
from msprobe_lite.operators.npu.behavior import CallVariants
from msprobe_lite.records.call import Call, TensorSnapshot
from msprobe_lite.records.tree import leaves, map_leaves

# `max_pool2d` may return a bit mask of this dtype, for its own backward kernel, in place of indices.
_POOLING_MASK = torch.int8
_VARIANCE, _INVERSE_DEVIATION = "`save_invstd` holds the variance", "`save_invstd` holds 1 / the standard deviation"


def _with_tensor_replaced(call: Call, old: TensorSnapshot, values: Tensor) -> Call:
    """Return the call with these values in each place where it has `old`."""
    values = values.contiguous()
    new = replace(old, values=values, shape=tuple(values.shape), strides=values.stride(), offset=0)
    arguments, result, mutated = map_leaves(
        lambda value: new if value is old else value, [call.arguments, call.result, call.mutated]
    )
    return replace(call, arguments=arguments, result=result, mutated=mutated)


def int32_indices(call: Call) -> CallVariants:
    """Convert pooling indices to int64."""
    for snapshot in {value for _, value in leaves([call.arguments, call.result]) if isinstance(value, TensorSnapshot)}:
        if snapshot.dtype == torch.int32 and snapshot is not call.arguments["self"]:
            call = _with_tensor_replaced(call, snapshot, snapshot.tensor().long())
    return [(call, "")]


def pooling_mask(call: Call) -> CallVariants:
    """Leave the second output of `max_pool2d` unchecked if it is a bit mask and not indices."""
    values, indices = call.result
    is_mask = indices is not None and indices.dtype == _POOLING_MASK
    return [(replace(call, result=[values, Unspecified()]), "")] if is_mask else int32_indices(call)


def pooling_mask_backward(call: Call) -> CallVariants:
    """Replace a bit mask by indices. The mask's layout is not documented, so the maxima are found again."""
    arguments = call.arguments
    if arguments["indices"].dtype != _POOLING_MASK:
        return int32_indices(call)
    source, grad = arguments["self"].tensor().double(), arguments["grad_output"].tensor().double()
    window = [
        arguments["kernel_size"],
        arguments["stride"] or arguments["kernel_size"],
        arguments["padding"],
        arguments["dilation"],
    ]
    maxima, indices = torch.ops.aten.max_pool2d_with_indices(source, *window, arguments["ceil_mode"])
    expected = torch.ops.aten.max_pool2d_with_indices_backward(grad, source, *window, arguments["ceil_mode"], indices)
    if isinstance(call.result, TensorSnapshot) and (got := call.result.tensor()).shape == expected.shape:
        # The device chooses which of several equal maxima gets the gradient, so those elements are not checked.
        call = _with_tensor_replaced(
            call, call.result, torch.where(_tied_maxima(source, maxima, window), expected.to(got.dtype), got)
        )
    return [(_with_tensor_replaced(call, arguments["indices"], indices), "")]


def _tied_maxima(source: Tensor, maxima: Tensor, window: list[list[int]]) -> Tensor:
    """Return a mask of the elements that share the maximum of some window with another element."""
    lines = []
    for axis in (-2, -1):
        size, step, padding, spacing = (setting[axis % len(setting)] for setting in window)
        line = torch.arange(maxima.shape[axis])[:, None] * step - padding + torch.arange(size) * spacing
        lines.append(line.masked_fill(line >= source.shape[axis], -1))
    rows, columns = lines[0][:, None, :, None], lines[1][None, :, None, :]
    inside = ((rows >= 0) & (columns >= 0)).flatten(-2)
    positions = (rows * source.shape[-1] + columns).flatten(-2) * inside
    members = source.flatten(-2)[..., positions]
    largest = ((members == maxima[..., None]) | members.isnan()) & inside
    shared = largest & (largest.sum(-1, keepdim=True) > 1)
    counts = torch.zeros(source.flatten(-2).shape).index_add_(-1, positions.flatten(), shared.flatten(-3).float())
    return counts.view(source.shape) > 0


def _either_statistic(call: Call, saved: TensorSnapshot) -> CallVariants:
    """Return the call with `saved` read as the variance, and as its inverse root.

    Chips before the 950 keep the variance. Both variants are accepted, because the choice is read from torch_npu's
    sources and has not been confirmed on each chip and release. Either statistic must still fit the batch. The likelier
    variant comes first, and gives the message if neither fits.
    """
    if not saved.dtype.is_floating_point:
        return []
    inverse = (saved.tensor().double() + call.arguments["eps"]).rsqrt().to(saved.dtype)
    variants = [(_with_tensor_replaced(call, saved, inverse), _VARIANCE), (call, _INVERSE_DEVIATION)]
    return variants[::-1] if "950" in call.device.chip else variants


def batch_norm_statistic(call: Call) -> CallVariants:
    """Accept either statistic as the `save_invstd` that batch norm returns in training."""
    saved = call.result[2]
    return _either_statistic(call, saved) if call.arguments["training"] and isinstance(saved, TensorSnapshot) else []


def batch_norm_backward_statistic(call: Call) -> CallVariants:
    """Accept either statistic as the `save_invstd` that the gradient of batch norm is given."""
    if call.arguments["train"]:
        return _either_statistic(call, call.arguments["save_invstd"])
    # In evaluation the statistics are never written, and torch's CUDA kernel reads them unless they are empty.
    for saved in filter(None, map(call.arguments.get, ("save_mean", "save_invstd"))):
        call = _with_tensor_replaced(call, saved, saved.values.new_empty(0))
    return [(call, "")]


def ctc_log_alpha(call: Call) -> CallVariants:
    """Compute `log_alpha` again, because an NPU pads it and does not document its contents."""
    arguments = map_leaves(lambda value: value.tensor() if isinstance(value, TensorSnapshot) else value, call.arguments)
    lengths = (arguments["input_lengths"], arguments["target_lengths"])
    _, alpha = torch.ops.aten._ctc_loss(
        arguments["log_probs"].double(), arguments["targets"], *lengths, arguments["blank"]
    )
    return [(_with_tensor_replaced(call, call.arguments["log_alpha"], alpha.to(arguments["log_alpha"].dtype)), "")]


def overflow_flag(call: Call) -> CallVariants:
    """Skip the loss scaler's check if a saturating device has reported an overflow that no tensor shows."""
    found = call.mutated.get("found_inf", call.arguments["found_inf"])
    if "saturation" in call.device.modes and found.values.any() and call.mutated.keys() <= {"found_inf"}:
        raise CannotCheck("a saturating device reads its overflow flag, which is not among the arguments")
    return []
