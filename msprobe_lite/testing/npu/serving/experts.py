"""Defines the W8A8 feed-forward blocks: a dense one, and the mixtures of experts of both models."""

from typing import Any

import torch
from torch import Tensor, nn

from msprobe_lite.testing.npu.serving.context import ascend, npu, vllm
from msprobe_lite.testing.npu.serving.layers import DTYPE, HIDDEN, DynamicLinear, Linear, frozen, random_int8

_EXPERTS, _CHOSEN, _INNER = 8, 3, 32
_SOFTMAX = {"k_group": 1, "group_count": 1, "norm_type": 0, "routed_scaling_factor": 1.0}
_GROUPED_SIGMOID = {"k_group": 1, "group_count": 2, "norm_type": 1, "routed_scaling_factor": 2.5}


class DenseBlock(nn.Module):
    """A SwiGLU block."""

    def __init__(self) -> None:
        super().__init__()
        self.gate_up_proj, self.down_proj = DynamicLinear(HIDDEN, 2 * _INNER), DynamicLinear(_INNER, HIDDEN)

    @property
    def first_layer(self) -> nn.Module:
        """The layer for which the norm before this block may quantize."""
        return self.gate_up_proj

    def forward(self, hidden: Tensor | tuple[Tensor, Tensor]) -> Any:
        """Run the block."""
        return self.down_proj(npu.npu_swiglu(self.gate_up_proj(hidden)))

    def run_as_shared_expert(self, hidden: Tensor) -> Any:
        """Run the block with its first product left in int32, and one kernel from there to the second."""
        rows, scales = npu.npu_dynamic_quant(hidden)
        first = self.gate_up_proj
        product = npu.npu_quant_matmul(rows, first.weight, first.weight_scale, output_dtype=torch.int32)
        options = {
            "weight_scale": first.weight_scale_fp32,
            "activation_scale": scales,
            "quant_mode": 1,
            "swiglu_mode": 1,
        }
        return self.down_proj(tuple(ascend.npu_dequant_swiglu_quant(product, **options)))


class Experts(nn.Module):
    """Routes, and runs the experts that this rank holds, inside `vllm::moe_forward` or `vllm::moe_forward_shared`."""

    def __init__(self, layer_name: str, local: int, gating: dict[str, Any], shared: DenseBlock | None) -> None:
        super().__init__()
        self.layer_name, self._local, self._gating, self.shared_experts = layer_name, local, gating, shared
        self.w13_weight, w13_scale = random_int8(local, HIDDEN, 2 * _INNER)
        self.w2_weight, w2_scale = random_int8(local, _INNER, HIDDEN)
        self.w13_scale, self.w2_scale = frozen(w13_scale, torch.float32), frozen(w2_scale)
        self.bias = frozen(0.1 * torch.randn(_EXPERTS)) if gating["norm_type"] else None
        self.expert_map = frozen(torch.arange(_EXPERTS).where(torch.arange(_EXPERTS) < local, -1), torch.int32)

    def forward(self, hidden: Tensor, logits: Tensor) -> Any:
        """Run the experts through the wrapper."""
        if self.shared_experts is None:
            return vllm.moe_forward(hidden, logits, self.layer_name)
        return torch.add(*vllm.moe_forward_shared(hidden, logits, self.layer_name))

    def run_wrapped(self, hidden: Tensor, logits: Tensor) -> Any:
        """Return the routed experts' result, after the shared expert's if there is one."""
        weights, chosen, _ = ascend.moe_gating_top_k(
            logits,
            _CHOSEN,
            group_select_mode=1,
            renorm=1,
            out_flag=False,
            eps=1e-20,
            bias_opt=self.bias,
            **self._gating,
        )
        if self._local < _EXPERTS:
            weights = weights * (self.expert_map[chosen] != -1)
        rows, places, counts, scales = npu.npu_moe_init_routing_v2(
            hidden,
            chosen,
            active_num=chosen.numel(),
            expert_num=_EXPERTS,
            expert_tokens_num_type=1,
            expert_tokens_num_flag=True,
            active_expert_range=[0, self._local],
            quant_mode=1,
        )
        rows, scales, _ = ascend.grouped_matmul_swiglu_quant_weight_nz(
            rows, self.w13_weight, self.w13_scale, scales, counts.cumsum(0)
        )
        (rows,) = npu.npu_grouped_matmul(
            [rows],
            [self.w2_weight],
            scale=[self.w2_scale],
            per_token_scale=[scales],
            split_item=2,
            group_list_type=1,
            group_type=0,
            group_list=counts,
            output_dtype=DTYPE,
        )
        routed = npu.npu_moe_token_unpermute(rows, places.abs(), weights)
        return routed if self.shared_experts is None else (self.shared_experts.run_as_shared_expert(hidden), routed)


class SparseBlock(nn.Module):
    """A router and its experts."""

    first_layer = None

    def __init__(self, experts: Experts) -> None:
        super().__init__()
        self.gate, self.experts = Linear(HIDDEN, _EXPERTS), experts

    @classmethod
    def of_qwen(cls, name: str) -> "SparseBlock":
        """Return a block with softmax routing, which holds all its experts."""
        return cls(Experts(f"{name}.experts", _EXPERTS, _SOFTMAX, None))

    @classmethod
    def of_deepseek(cls, name: str) -> "SparseBlock":
        """Return a block with grouped routing and a shared expert. Two of its experts are on another rank."""
        return cls(Experts(f"{name}.experts", _EXPERTS - 2, _GROUPED_SIGMOID, DenseBlock()))

    def forward(self, hidden: Tensor) -> Any:
        """Run the block."""
        return self.experts(hidden, self.gate(hidden))
