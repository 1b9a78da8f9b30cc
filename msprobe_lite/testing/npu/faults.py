"""Lists a fault for each simulated fused operator, forward and backward."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.testing.faults import Fault, WrongKernel
from msprobe_lite.testing.npu.workloads import (
    decoding,
    deepseek_eager,
    deepseek_graphs,
    dense,
    experts,
    packed,
    padded,
    qwen_eager,
    qwen_graphs,
    unfused,
)
from msprobe_lite.testing.schema import Overload, bind_arguments

npu: Any = torch.ops.npu


def _wrong_arguments(**changes: Callable[[Any], Any]) -> WrongKernel:
    """Return a kernel that runs with changed arguments. Each change is computed from the real arguments."""

    def wrong(kernel: Overload, *args: Any, **kwargs: Any) -> Any:
        arguments = bind_arguments(kernel, args, kwargs)
        given = SimpleNamespace(**arguments)
        return kernel(**arguments | {name: change(given) for name, change in changes.items()})

    return wrong


def _wrong_result(change: Callable[[Any, Any], Tensor], position: int = 0) -> WrongKernel:
    """Return a kernel that replaces one result with `change(result, arguments)`."""

    def wrong(kernel: Overload, *args: Any, **kwargs: Any) -> Any:
        results = kernel(*args, **kwargs)
        result = results if isinstance(results, Tensor) else results[position]
        result.copy_(change(result, SimpleNamespace(**bind_arguments(kernel, args, kwargs))))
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


def _row_scales(values: Tensor) -> Tensor:
    return values.float().abs().amax(-1) / 127


def _fraction_counted(given: Any) -> Any:
    return (given.target != given.ignore_index).float().mean()


def _epsilon_outside(kernel: Overload, input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> Any:
    rstd = 1 / (input.float().square().mean(-1, keepdim=True).sqrt() + epsilon)
    return (input * rstd * gamma).to(input.dtype), rstd


def _boundaries_early(group_type: int) -> WrongKernel:
    def boundaries(given: Any) -> Any:
        ends = given.group_list
        return torch.cat([(ends[:-1] - 1).clamp(min=0), ends[-1:]]) if given.group_type == group_type else ends

    return _wrong_arguments(group_list=boundaries)


_ATTENTION = "npu_fusion_attention npu_fusion_attention_v3"
_ATTENTION_GRAD = "npu_fusion_attention_grad npu_fusion_attention_grad_v3"
_STEP_AHEAD = _wrong_arguments(
    beta1_power=lambda given: given.beta1_power * given.beta1, beta2_power=lambda given: given.beta2_power * given.beta2
)
_INVERTED = _wrong_arguments(atten_mask=lambda given: ~given.atten_mask)
_OTHER_HALF = _wrong_arguments(r2=lambda given: -given.r2)
_BITS_REVERSED = _wrong_arguments(mask=lambda given: _reversed_bits(given.mask))

_TABLE: dict[str, tuple[str, Callable[[str], None], str, WrongKernel]] = {
    "N01": ("the scale is left out", dense, _ATTENTION, _wrong_arguments(scale=lambda _: 1.0)),
    "N02": ("the mask is inverted", padded, _ATTENTION, _INVERTED),
    "N03": (
        "packed sequences see each other",
        packed,
        _ATTENTION,
        _wrong_arguments(
            actual_seq_qlen=lambda given: given.actual_seq_qlen[-1:],
            actual_seq_kvlen=lambda given: given.actual_seq_kvlen[-1:],
        ),
    ),
    "N04": (
        "the key's gradient lacks the scale",
        dense,
        _ATTENTION_GRAD,
        _wrong_result(lambda dk, given: dk / given.scale_value, 1),
    ),
    "N05": ("the mask is ignored", padded, _ATTENTION_GRAD, _wrong_arguments(atten_mask=lambda _: None)),
    "N06": ("epsilon is outside the root", padded, "npu_rms_norm", _epsilon_outside),
    "N07": (
        "no gradient flows through the variance",
        padded,
        "npu_rms_norm_backward",
        _wrong_result(lambda _, given: given.dy * given.gamma * given.rstd),
    ),
    "N08": ("the sum lacks the residual", padded, "npu_add_rms_norm", _wrong_result(lambda _, given: given.x2, 2)),
    "N09": ("the wrong half is negated", padded, "npu_rotary_mul", _OTHER_HALF),
    "N10": (
        "the gradient is rotated in the same direction as the input",
        padded,
        "npu_rotary_mul_backward",
        _OTHER_HALF,
    ),
    "N11": (
        "the halves are swapped",
        padded,
        "npu_swiglu",
        _wrong_arguments(input=lambda given: _swapped(given.input)),
    ),
    "N12": ("the halves are swapped", padded, "npu_swiglu_backward", _wrong_result(lambda grad, _: _swapped(grad))),
    "N13": (
        "it is the exact gelu",
        unfused,
        "fast_gelu npu_fast_gelu",
        _wrong_result(lambda _, given: npu.npu_gelu(given.input)),
    ),
    "N14": (
        "it is the exact gelu's slope",
        unfused,
        "npu_fast_gelu_backward",
        _wrong_result(lambda _, given: npu.npu_gelu_backward(given.grad, given.input)),
    ),
    "N15": ("it is the fast gelu", unfused, "npu_gelu", _wrong_result(lambda _, given: npu.npu_fast_gelu(given.input))),
    "N16": (
        "it is the fast gelu's slope",
        unfused,
        "npu_gelu_backward",
        _wrong_result(lambda _, given: npu.npu_fast_gelu_backward(given.grad_output, given.input)),
    ),
    "N17": (
        "the mask is inverted",
        unfused,
        "npu_scaled_masked_softmax",
        _wrong_arguments(mask=lambda given: ~given.mask),
    ),
    "N18": (
        "the scale is left out",
        unfused,
        "npu_scaled_masked_softmax_backward",
        _wrong_arguments(scale=lambda _: 1),
    ),
    "N19": ("the bias is left out", unfused, "npu_linear", _wrong_arguments(bias=lambda _: None)),
    "N20": (
        "the weight's gradient lacks the last row",
        unfused,
        "npu_linear_backward",
        _wrong_arguments(input=lambda given: _without_last(given.input, 0)),
    ),
    "N21": (
        "the last term of each sum is lost",
        padded,
        "matmul",
        _wrong_arguments(self=lambda given: _without_last(given.self, -1)),
    ),
    "N22": (
        "the weight's gradient lacks the last sequence",
        padded,
        "matmul_backward",
        _wrong_arguments(self=lambda given: _without_last(given.self, 0)),
    ),
    "N23": ("each group of rows ends one too early", experts, "npu_grouped_matmul", _boundaries_early(0)),
    "N24": ("each group of the inner axis ends one too early", experts, "npu_grouped_matmul", _boundaries_early(2)),
    "N25": (
        "the weights are renormalized",
        experts,
        "npu_moe_gating_top_k_softmax",
        _wrong_result(lambda weights, _: weights / weights.sum(-1, keepdim=True)),
    ),
    "N26": (
        "ignored targets count in the mean",
        padded,
        "npu_cross_entropy_loss",
        _wrong_result(lambda loss, given: loss * _fraction_counted(given)),
    ),
    "N27": (
        "ignored targets count in the mean",
        padded,
        "npu_cross_entropy_loss_backward",
        _wrong_result(lambda grad, given: grad * _fraction_counted(given)),
    ),
    "N28": (
        "soft labels are rounded",
        unfused,
        "npu_softmax_cross_entropy_with_logits",
        _wrong_arguments(labels=lambda given: given.labels.round()),
    ),
    "N29": (
        "the incoming gradient is replaced by 1",
        unfused,
        "npu_softmax_cross_entropy_with_logits_backward",
        _wrong_arguments(grad=lambda given: torch.ones_like(given.grad)),
    ),
    "N30": (
        "the mask is written highest bit first",
        padded,
        "native_dropout _npu_dropout",
        _wrong_result(lambda mask, _: _reversed_bits(mask), 1),
    ),
    "N31": (
        "the mask is read highest bit first",
        unfused,
        "native_dropout_backward npu_dropout_backward",
        _BITS_REVERSED,
    ),
    "N32": (
        "fp32 is truncated",
        experts,
        "npu_dtype_cast",
        _wrong_arguments(input=lambda given: _truncated(given.input)),
    ),
    "N33": (
        "fp32 is truncated",
        unfused,
        "npu_dtype_cast_backward",
        _wrong_arguments(grad=lambda given: _truncated(given.grad)),
    ),
    "N34": ("the powers are a step ahead", padded, "npu_apply_adam_w", _STEP_AHEAD),
    "N35": ("the powers are a step ahead", unfused, "npu_apply_adam", _STEP_AHEAD),
    "N36": (
        "a sequence reads its neighbour's blocks",
        decoding,
        "npu_fused_infer_attention_score",
        _wrong_arguments(block_table=lambda given: None if given.block_table is None else given.block_table.roll(1, 0)),
    ),
    "N37": (
        "each token is written one slot too late",
        decoding,
        "npu_scatter_pa_kv_cache",
        _wrong_arguments(slot_mapping=lambda given: given.slot_mapping + 1),
    ),
    "N38": (
        "every token gets the first one's scale",
        decoding,
        "npu_quant_matmul",
        _wrong_arguments(pertoken_scale=lambda given: given.pertoken_scale[:1].expand_as(given.pertoken_scale)),
    ),
    "N39": (
        "it truncates",
        decoding,
        "npu_dynamic_quant",
        _wrong_result(lambda _, given: given.input.float() * 127 / given.input.abs().amax(-1, keepdim=True)),
    ),
    "N40": (
        "the sum lacks the residual",
        qwen_eager,
        "npu_add_rms_norm_bias",
        _wrong_result(lambda _, given: given.x1, 2),
    ),
    "N41": (
        "adjacent columns are rotated, and not the two halves",
        qwen_eager,
        "npu_rotary_embedding",
        _wrong_arguments(is_neox_style=lambda given: not given.is_neox_style),
    ),
    "N42": (
        "the keys get the queries' weight",
        qwen_graphs,
        "qkv_rmsnorm_rope",
        _wrong_arguments(k_weight=lambda given: given.q_weight),
    ),
    "N43": ("the zero point is left out", qwen_eager, "npu_quantize", _wrong_arguments(zero_points=lambda _: None)),
    "N44": (
        "the zero point is subtracted",
        qwen_graphs,
        "npu_add_rms_norm_quant",
        _wrong_arguments(zero_points1=lambda given: -given.zero_points1),
    ),
    "N45": (
        "the scales are 3% too small",
        deepseek_graphs,
        "npu_add_rms_norm_dynamic_quant",
        _wrong_result(lambda scales, _: scales * 0.97, 3),
    ),
    "N46": (
        "the bias is left out of the choice",
        deepseek_eager,
        "moe_gating_top_k",
        _wrong_arguments(bias_opt=lambda _: None),
    ),
    "N47": (
        "the scales are in the order of the tokens, and not of the experts",
        qwen_eager,
        "npu_moe_init_routing_v2",
        _wrong_result(lambda _, given: _row_scales(given.x).repeat_interleave(given.expert_idx.shape[1]), 3),
    ),
    "N48": (
        "every expert gets the first one's scales",
        qwen_eager,
        "grouped_matmul_swiglu_quant_weight_nz",
        _wrong_arguments(weight_scale=lambda given: given.weight_scale[:1].expand_as(given.weight_scale)),
    ),
    "N49": (
        "each int8 row gets the scale of the row before",
        qwen_eager,
        "npu_grouped_matmul",
        _wrong_arguments(per_token_scale=lambda given: [given.per_token_scale[0].roll(1)]),
    ),
    "N50": (
        "a token's last expert is left out",
        qwen_eager,
        "npu_moe_token_unpermute",
        _wrong_arguments(probs=lambda given: _without_last(given.probs, 1)),
    ),
    "N51": (
        "the wrong half is activated",
        deepseek_eager,
        "npu_dequant_swiglu_quant",
        _wrong_arguments(x=lambda given: _swapped(given.x), weight_scale=lambda given: _swapped(given.weight_scale)),
    ),
    "N52": (
        "it rotates the other way",
        deepseek_eager,
        "npu_interleave_rope",
        _wrong_arguments(sin=lambda given: -given.sin),
    ),
    "N53": (
        "each token is written to the block's first slot",
        deepseek_eager,
        "npu_kv_rmsnorm_rope_cache",
        _wrong_arguments(index=lambda given: given.index - given.index % given.k_cache.shape[1]),
    ),
    "N54": (
        "the last term of each sum is lost",
        deepseek_eager,
        "npu_transpose_batchmatmul",
        _wrong_arguments(input=lambda given: _without_last(given.input, -1)),
    ),
    "N55": (
        "it starts in a sequence's second block",
        deepseek_eager,
        "npu_gather_pa_kv_cache",
        _wrong_arguments(block_tables=lambda given: given.block_tables.roll(-1, 1)),
    ),
    "N56": (
        "the parts count equally",
        deepseek_eager,
        "npu_attention_update",
        _wrong_arguments(lse=lambda given: [each.where(each.isinf(), 0) for each in given.lse]),
    ),
    "N57": (
        "the newest token is not attended to",
        deepseek_graphs,
        "npu_fused_infer_attention_score_v2",
        _wrong_arguments(actual_seq_kvlen=lambda given: [max(length - 1, 0) for length in given.actual_seq_kvlen]),
    ),
    "N58": ("top-p is left out", qwen_eager, "npu_top_k_top_p", _wrong_arguments(p=lambda _: None)),
}

NPU_FAULTS = {
    key: Fault(description, workload, {operators: wrong})
    for key, (description, workload, operators, wrong) in _TABLE.items()
}
