"""A way for each fused operator to be wrong, forward and backward."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.testing.calls import Overload, by_name
from msprobe_lite.testing.catalogue import Fault, WrongKernel
from msprobe_lite.testing.npu.workloads import decoding, dense, experts, packed, padded, unfused

npu: Any = torch.ops.npu


def _misreading(**changes: Callable[[Any], Any]) -> WrongKernel:
    """The right kernel on wrong arguments, each of which is made from the right ones."""

    def wrong(right: Overload, *args: Any, **kwargs: Any) -> Any:
        arguments = by_name(right, args, kwargs)
        given = SimpleNamespace(**arguments)
        return right(**arguments | {name: change(given) for name, change in changes.items()})

    return wrong


def _spoiling(change: Callable[[Any, Any], Tensor], position: int = 0) -> WrongKernel:
    """One result is replaced by `change(that result, the arguments)`."""

    def wrong(right: Overload, *args: Any, **kwargs: Any) -> Any:
        results = right(*args, **kwargs)
        result = results if isinstance(results, Tensor) else results[position]
        result.copy_(change(result, SimpleNamespace(**by_name(right, args, kwargs))))
        return results

    return wrong


def _swapped(values: Tensor) -> Tensor:
    return values.roll(values.shape[-1] // 2, -1)


def _without_last(values: Tensor, axis: int) -> Tensor:
    return values.index_fill(axis, torch.tensor([values.shape[axis] - 1], device=values.device), 0)


def _reversed_bits(mask: Tensor) -> Tensor:
    return torch.stack([(mask >> bit & 1) << 7 - bit for bit in range(8)]).sum(0, dtype=torch.uint8)


def _truncated(values: Tensor) -> Tensor:
    return (values.float().view(torch.int32) & -(1 << 16)).view(torch.float32).to(values.dtype)


def _share_counted(given: Any) -> Any:
    return (given.target != given.ignore_index).float().mean()


def _epsilon_outside(right: Overload, input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> Any:
    rstd = 1 / (input.float().square().mean(-1, keepdim=True).sqrt() + epsilon)
    return (input * rstd * gamma).to(input.dtype), rstd


def _boundaries_early(group_type: int) -> WrongKernel:
    def boundaries(given: Any) -> Any:
        ends = given.group_list
        return torch.cat([(ends[:-1] - 1).clamp(min=0), ends[-1:]]) if given.group_type == group_type else ends

    return _misreading(group_list=boundaries)


_ATTENTION = "npu_fusion_attention npu_fusion_attention_v3"
_ATTENTION_GRAD = "npu_fusion_attention_grad npu_fusion_attention_grad_v3"
_STEP_AHEAD = _misreading(
    beta1_power=lambda given: given.beta1_power * given.beta1, beta2_power=lambda given: given.beta2_power * given.beta2
)
_INVERTED = _misreading(atten_mask=lambda given: ~given.atten_mask)
_OTHER_HALF = _misreading(r2=lambda given: -given.r2)
_BITS_REVERSED = _misreading(mask=lambda given: _reversed_bits(given.mask))

_TABLE: dict[str, tuple[str, Callable[[str], None], str, WrongKernel]] = {
    "N01": ("the scale is left out", dense, _ATTENTION, _misreading(scale=lambda _: 1.0)),
    "N02": ("the mask is inverted", padded, _ATTENTION, _INVERTED),
    "N03": (
        "packed sequences see each other",
        packed,
        _ATTENTION,
        _misreading(
            actual_seq_qlen=lambda given: given.actual_seq_qlen[-1:],
            actual_seq_kvlen=lambda given: given.actual_seq_kvlen[-1:],
        ),
    ),
    "N04": (
        "the key's gradient lacks the scale",
        dense,
        _ATTENTION_GRAD,
        _spoiling(lambda dk, given: dk / given.scale_value, 1),
    ),
    "N05": ("the mask is ignored", padded, _ATTENTION_GRAD, _misreading(atten_mask=lambda _: None)),
    "N06": ("epsilon is outside the root", padded, "npu_rms_norm", _epsilon_outside),
    "N07": (
        "no gradient flows through the variance",
        padded,
        "npu_rms_norm_backward",
        _spoiling(lambda _, given: given.dy * given.gamma * given.rstd),
    ),
    "N08": ("the sum lacks the residual", padded, "npu_add_rms_norm", _spoiling(lambda _, given: given.x2, 2)),
    "N09": ("the wrong half is negated", padded, "npu_rotary_mul", _OTHER_HALF),
    "N10": ("the gradient turns the same way as the input", padded, "npu_rotary_mul_backward", _OTHER_HALF),
    "N11": ("the halves are swapped", padded, "npu_swiglu", _misreading(input=lambda given: _swapped(given.input))),
    "N12": ("the halves are swapped", padded, "npu_swiglu_backward", _spoiling(lambda grad, _: _swapped(grad))),
    "N13": (
        "it is the exact gelu",
        unfused,
        "fast_gelu npu_fast_gelu",
        _spoiling(lambda _, given: npu.npu_gelu(given.input)),
    ),
    "N14": (
        "it is the exact gelu's slope",
        unfused,
        "npu_fast_gelu_backward",
        _spoiling(lambda _, given: npu.npu_gelu_backward(given.grad, given.input)),
    ),
    "N15": ("it is the fast gelu", unfused, "npu_gelu", _spoiling(lambda _, given: npu.npu_fast_gelu(given.input))),
    "N16": (
        "it is the fast gelu's slope",
        unfused,
        "npu_gelu_backward",
        _spoiling(lambda _, given: npu.npu_fast_gelu_backward(given.grad_output, given.input)),
    ),
    "N17": ("the mask is inverted", unfused, "npu_scaled_masked_softmax", _misreading(mask=lambda given: ~given.mask)),
    "N18": ("the scale is left out", unfused, "npu_scaled_masked_softmax_backward", _misreading(scale=lambda _: 1)),
    "N19": ("the bias is left out", unfused, "npu_linear", _misreading(bias=lambda _: None)),
    "N20": (
        "the weight's gradient lacks the last row",
        unfused,
        "npu_linear_backward",
        _misreading(input=lambda given: _without_last(given.input, 0)),
    ),
    "N21": (
        "the last term of each sum is lost",
        padded,
        "matmul",
        _misreading(self=lambda given: _without_last(given.self, -1)),
    ),
    "N22": (
        "the weight's gradient lacks the last sequence",
        padded,
        "matmul_backward",
        _misreading(self=lambda given: _without_last(given.self, 0)),
    ),
    "N23": ("each group of rows ends one too early", experts, "npu_grouped_matmul", _boundaries_early(0)),
    "N24": ("each group of the inner axis ends one too early", experts, "npu_grouped_matmul", _boundaries_early(2)),
    "N25": (
        "the weights are renormalised",
        experts,
        "npu_moe_gating_top_k_softmax",
        _spoiling(lambda weights, _: weights / weights.sum(-1, keepdim=True)),
    ),
    "N26": (
        "ignored targets count in the mean",
        padded,
        "npu_cross_entropy_loss",
        _spoiling(lambda loss, given: loss * _share_counted(given)),
    ),
    "N27": (
        "ignored targets count in the mean",
        padded,
        "npu_cross_entropy_loss_backward",
        _spoiling(lambda grad, given: grad * _share_counted(given)),
    ),
    "N28": (
        "soft labels are rounded",
        unfused,
        "npu_softmax_cross_entropy_with_logits",
        _misreading(labels=lambda given: given.labels.round()),
    ),
    "N29": (
        "the incoming gradient is taken for 1",
        unfused,
        "npu_softmax_cross_entropy_with_logits_backward",
        _misreading(grad=lambda given: torch.ones_like(given.grad)),
    ),
    "N30": (
        "the mask is written highest bit first",
        padded,
        "native_dropout _npu_dropout",
        _spoiling(lambda mask, _: _reversed_bits(mask), 1),
    ),
    "N31": (
        "the mask is read highest bit first",
        unfused,
        "native_dropout_backward npu_dropout_backward",
        _BITS_REVERSED,
    ),
    "N32": ("fp32 is truncated", experts, "npu_dtype_cast", _misreading(input=lambda given: _truncated(given.input))),
    "N33": (
        "fp32 is truncated",
        unfused,
        "npu_dtype_cast_backward",
        _misreading(grad=lambda given: _truncated(given.grad)),
    ),
    "N34": ("the powers are a step ahead", padded, "npu_apply_adam_w", _STEP_AHEAD),
    "N35": ("the powers are a step ahead", unfused, "npu_apply_adam", _STEP_AHEAD),
    "N36": (
        "a sequence reads its neighbour's blocks",
        decoding,
        "npu_fused_infer_attention_score",
        _misreading(block_table=lambda given: None if given.block_table is None else given.block_table.roll(1, 0)),
    ),
    "N37": (
        "each token lands a slot late",
        decoding,
        "npu_scatter_pa_kv_cache",
        _misreading(slot_mapping=lambda given: given.slot_mapping + 1),
    ),
    "N38": (
        "every token gets the first one's scale",
        decoding,
        "npu_quant_matmul",
        _misreading(pertoken_scale=lambda given: given.pertoken_scale[:1].expand_as(given.pertoken_scale)),
    ),
    "N39": (
        "it truncates",
        decoding,
        "npu_dynamic_quant",
        _spoiling(lambda _, given: given.input.float() * 127 / given.input.abs().amax(-1, keepdim=True)),
    ),
}

NPU_FAULTS = {
    key: Fault(description, workload, {operators: wrong})
    for key, (description, workload, operators, wrong) in _TABLE.items()
}
