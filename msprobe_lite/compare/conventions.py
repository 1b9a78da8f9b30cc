"""Where an NPU gives a stock operator's saved state another form than torch does. Nothing is wrong with that."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from msprobe_lite.bench_functions import Unspecified
from msprobe_lite.compare.replay import CannotJudge
from msprobe_lite.operators.names import family
from msprobe_lite.records.call import Call, Snapshot, leaves, map_leaves

# The call in torch's terms, and the reading that this takes, if there are several.
Restated = list[tuple[Call, str]]
# `max_pool2d` may return a bit mask of this dtype, for its own backward kernel, in place of indices.
_POOLING_MASK = torch.int8
_VARIANCE, _INVERSE_DEVIATION = "`save_invstd` holds the variance", "`save_invstd` holds 1 / the standard deviation"


def _swapped(call: Call, old: Snapshot, values: Tensor) -> Call:
    values = values.contiguous()
    new = replace(old, values=values, shape=tuple(values.shape), strides=values.stride(), offset=0)
    arguments, result, changed = map_leaves(
        lambda value: new if value is old else value, [call.arguments, call.result, call.changed]
    )
    return replace(call, arguments=arguments, result=result, changed=changed)


def _wide_indices(call: Call) -> Restated:
    for snapshot in {value for _, value in leaves([call.arguments, call.result]) if isinstance(value, Snapshot)}:
        if snapshot.dtype == torch.int32 and snapshot is not call.arguments["self"]:
            call = _swapped(call, snapshot, snapshot.tensor().long())
    return [(call, "")]


def _pool(call: Call) -> Restated:
    values, indices = call.result
    is_mask = indices is not None and indices.dtype == _POOLING_MASK
    return [(replace(call, result=[values, Unspecified()]), "")] if is_mask else _wide_indices(call)


def _pool_backward(call: Call) -> Restated:
    """The mask's layout is the kernel's secret, so the maxima are found again."""
    given = call.arguments
    if given["indices"].dtype != _POOLING_MASK:
        return _wide_indices(call)
    source, grad = given["self"].tensor().double(), given["grad_output"].tensor().double()
    window = [given["kernel_size"], given["stride"] or given["kernel_size"], given["padding"], given["dilation"]]
    maxima, indices = torch.ops.aten.max_pool2d_with_indices(source, *window, given["ceil_mode"])
    due = torch.ops.aten.max_pool2d_with_indices_backward(grad, source, *window, given["ceil_mode"], indices)
    if isinstance(call.result, Snapshot) and (got := call.result.tensor()).shape == due.shape:
        # Which of several equal maxima gets the gradient is the device's choice, so those elements go unjudged.
        call = _swapped(call, call.result, torch.where(_tied(source, maxima, window), due.to(got.dtype), got))
    return [(_swapped(call, given["indices"], indices), "")]


def _tied(source: Tensor, maxima: Tensor, window: list[list[int]]) -> Tensor:
    """The elements that share the maximum of some window with another."""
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


def _either_statistic(call: Call, saved: Snapshot) -> Restated:
    """Chips before the 950 keep the variance. The likelier reading comes first, and words the error if none fits."""
    if not saved.dtype.is_floating_point:
        return []
    inverse = (saved.tensor().double() + call.arguments["eps"]).rsqrt().to(saved.dtype)
    readings = [(_swapped(call, saved, inverse), _VARIANCE), (call, _INVERSE_DEVIATION)]
    return readings[::-1] if "950" in call.device.chip else readings


def _batch_norm(call: Call) -> Restated:
    saved = call.result[2]
    return _either_statistic(call, saved) if call.arguments["training"] and isinstance(saved, Snapshot) else []


def _batch_norm_backward(call: Call) -> Restated:
    if call.arguments["train"]:
        return _either_statistic(call, call.arguments["save_invstd"])
    # In evaluation they are never written, and torch's CUDA kernel reads them unless they are empty.
    for saved in filter(None, map(call.arguments.get, ("save_mean", "save_invstd"))):
        call = _swapped(call, saved, saved.values.new_empty(0))
    return [(call, "")]


def _ctc_backward(call: Call) -> Restated:
    """`log_alpha` is padded and its contents are not documented, so it is computed again."""
    given = map_leaves(lambda value: value.tensor() if isinstance(value, Snapshot) else value, call.arguments)
    lengths = (given["input_lengths"], given["target_lengths"])
    _, alpha = torch.ops.aten._ctc_loss(given["log_probs"].double(), given["targets"], *lengths, given["blank"])
    return [(_swapped(call, call.arguments["log_alpha"], alpha.to(given["log_alpha"].dtype)), "")]


def _overflow_flag(call: Call) -> Restated:
    found = call.changed.get("found_inf", call.arguments["found_inf"])
    if "saturation" in call.device.modes and found.values.any() and call.changed.keys() <= {"found_inf"}:
        raise CannotJudge("a saturating device reads its overflow flag, which is not among the arguments")
    return []


_INDEXED = """
    max_pool3d_with_indices max_pool3d_with_indices_backward adaptive_max_pool2d
    adaptive_max_pool2d_backward adaptive_max_pool3d adaptive_max_pool3d_backward max_unpool2d max_unpool3d
"""
_CONVENTIONS: dict[str, Callable[[Call], Restated]] = {
    **dict.fromkeys(_INDEXED.split(), _wide_indices),
    "max_pool2d_with_indices": _pool,
    "max_pool2d_with_indices_backward": _pool_backward,
    "native_batch_norm": _batch_norm,
    "_native_batch_norm_legit": _batch_norm,
    "native_batch_norm_backward": _batch_norm_backward,
    "_ctc_loss_backward": _ctc_backward,
    "_amp_foreach_non_finite_check_and_unscale": _overflow_flag,
}


def in_torchs_terms(call: Call) -> Restated:
    """Empty if the call is in them already."""
    convention = _CONVENTIONS.get(family(call.op)) if call.device.type == "npu" else None
    return convention(call) if convention else []
