"""Defines Qwen3's attention: grouped heads, with a norm on each query and key, over a paged cache."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from msprobe_lite.testing.npu.memory import leave_stale
from msprobe_lite.testing.npu.serving.context import Batch, current_context, npu, vllm
from msprobe_lite.testing.npu.serving.layers import (
    BLOCK_SIZE,
    EPSILON,
    HIDDEN,
    RMSNorm,
    StaticLinear,
    frozen,
    paged_cache,
    rotary_angles,
)

_HEADS, _KEY_HEADS, _WIDTH = 4, 2, 16
_SIZES = [_HEADS * _WIDTH, _KEY_HEADS * _WIDTH, _KEY_HEADS * _WIDTH]


class PagedAttention(nn.Module):
    """Writes the cache and attends, inside `vllm::unified_attention_with_output`."""

    def __init__(self, layer_name: str) -> None:
        super().__init__()
        self.layer_name = layer_name
        self._caches = [paged_cache(_KEY_HEADS, _WIDTH) for _ in range(2)]

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attend for [tokens, heads * width]."""
        output = torch.empty(query.shape, dtype=query.dtype, device=query.device)
        heads = [tensor.unflatten(-1, (-1, _WIDTH)) for tensor in (query, key, value, output)]
        vllm.unified_attention_with_output(*heads, self.layer_name)
        return output

    def run_wrapped(self, query: Tensor, key: Tensor, value: Tensor, output: Tensor) -> None:
        """Write the result to `output`. Outside a full graph, its rows of padding are not written."""
        context = current_context()
        if (batch := context.batch) is None:
            output.fill_(0)
            return
        query, key, value = query[: batch.tokens], key[: batch.tokens].contiguous(), value[: batch.tokens].contiguous()
        npu.npu_scatter_pa_kv_cache(key, value, *self._caches, batch.slots, cache_mode="Norm")
        if context.is_capturing:
            self._capture(query, output, batch)
            return
        leave_stale(output[batch.tokens :], context.stale_value)
        options = self._options(batch)
        if batch.lengths == batch.query_lengths and not batch.decodes:  # nothing is in the cache yet
            options |= {"key": key, "value": value, "block_table": None}
            options["actual_seq_lengths_kv"] = options["actual_seq_lengths"]
        output[: batch.tokens] = npu.npu_fused_infer_attention_score(query, **options)[0]

    def _options(self, batch: Batch) -> dict[str, Any]:
        return {
            "key": self._caches[0].flatten(2),
            "value": self._caches[1].flatten(2),
            "atten_mask": batch.mask,
            "block_table": batch.block_table,
            "input_layout": "TND",
            "block_size": BLOCK_SIZE,
            "actual_seq_lengths": [*accumulate(batch.query_lengths)],
            "actual_seq_lengths_kv": batch.lengths,
            "num_key_value_heads": _KEY_HEADS,
            "num_heads": _HEADS,
            "scale": _WIDTH**-0.5,
            "sparse_mode": 3,
        }

    def _capture(self, query: Tensor, output: Tensor, batch: Batch) -> None:
        workspace = npu._npu_fused_infer_attention_score_get_max_workspace(query, **self._options(batch))
        current_context().add_task(self._launch_task, query, workspace, output, query.new_empty(1))

    def _launch_task(self, query: Tensor, workspace: Tensor, output: Tensor, lse: Tensor, batch: Batch) -> None:
        npu.npu_fused_infer_attention_score.out(query, **self._options(batch), workspace=workspace, out=[output, lse])


class GroupedAttention(nn.Module):
    """The whole block, with static W8A8 projections."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.qkv_proj, self.o_proj = StaticLinear(HIDDEN, sum(_SIZES)), StaticLinear(_SIZES[0], HIDDEN)
        self.q_norm, self.k_norm = RMSNorm(_WIDTH), RMSNorm(_WIDTH)
        angles = rotary_angles(_WIDTH)
        self.cos_sin_cache = frozen(torch.cat([angles.cos(), angles.sin()], -1))
        self.attn = PagedAttention(f"{name}.attn")

    @property
    def first_layer(self) -> nn.Module:
        """The layer for which the norm before this block may quantize."""
        return self.qkv_proj

    def forward(self, positions: Tensor, hidden: Tensor) -> Any:
        """Attend. Compiled code splits, normalizes and rotates in one kernel, as after vllm-ascend's fusion pass."""
        qkv = self.qkv_proj(hidden)
        if torch.compiler.is_compiling():
            weights = self.q_norm.weight, self.k_norm.weight
            query, key, value = vllm.qkv_rmsnorm_rope(
                qkv, self.cos_sin_cache, positions, *weights, *_SIZES[:2], _WIDTH, EPSILON
            )
        else:
            query, key, value = qkv.split(_SIZES, -1)
            query = self.q_norm(query.unflatten(-1, (-1, _WIDTH))).flatten(1)
            key = self.k_norm(key.unflatten(-1, (-1, _WIDTH))).flatten(1)
            query, key = vllm.npu_rotary_embedding(positions, query, key, self.cos_sin_cache, _WIDTH, _WIDTH, True)
        return self.o_proj(self.attn(query, key, value))
