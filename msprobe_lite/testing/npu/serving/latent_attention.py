"""Defines DeepSeek's attention, whose cache holds one latent vector and one rotated key for each token."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from msprobe_lite.testing.npu.memory import DEVICE
from msprobe_lite.testing.npu.serving.context import Batch, current_context, npu, vllm
from msprobe_lite.testing.npu.serving.layers import BLOCK_SIZE, EPSILON, HIDDEN, Linear, RMSNorm, frozen, paged_cache

ROPE_WIDTH = 16
_HEADS, _QUERY_RANK, _LATENT, _PLAIN_WIDTH, _VALUE_WIDTH = 4, 48, 32, 16, 16
_SCALE = (_PLAIN_WIDTH + ROPE_WIDTH) ** -0.5
_PREFILL = {"num_heads": _HEADS, "num_key_value_heads": _HEADS, "input_layout": "TND", "scale": _SCALE}


class LatentAttention(nn.Module):
    """The whole block, inside `vllm::mla_forward`. Decoding attends in the latent space, and prefill expands it."""

    first_layer = None

    def __init__(self, layer_name: str) -> None:
        super().__init__()
        self.layer_name = layer_name
        self.fused_qkv_a_proj = Linear(HIDDEN, _QUERY_RANK + _LATENT + ROPE_WIDTH)
        self.q_a_layernorm, self.kv_a_layernorm = RMSNorm(_QUERY_RANK), RMSNorm(_LATENT)
        self.q_b_proj = Linear(_QUERY_RANK, _HEADS * (_PLAIN_WIDTH + ROPE_WIDTH))
        self.kv_b_proj = Linear(_LATENT, _HEADS * (_PLAIN_WIDTH + _VALUE_WIDTH))
        self.o_proj = Linear(_HEADS * _VALUE_WIDTH, HIDDEN)
        up = self.kv_b_proj.weight.cpu().view(_HEADS, -1, _LATENT)
        self.key_up, self.value_up = (
            frozen(up[:, :_PLAIN_WIDTH].contiguous()),
            frozen(up[:, _PLAIN_WIDTH:].mT.contiguous()),
        )
        self._latent_cache, self._rope_cache = paged_cache(1, _LATENT), paged_cache(1, ROPE_WIDTH)

    def forward(self, _positions: Tensor, hidden: Tensor) -> Tensor:
        """Attend through the wrapper."""
        output = torch.empty(hidden.shape, dtype=hidden.dtype, device=hidden.device)
        vllm.mla_forward(hidden, output, self.layer_name)
        return output

    def run_wrapped(self, hidden: Tensor, output: Tensor) -> None:
        """Write the result to `output`."""
        if (batch := current_context().batch) is None:
            output.fill_(0)
            return
        mixed = hidden.new_zeros(len(hidden), _HEADS * _VALUE_WIDTH)
        query, kv = self.fused_qkv_a_proj(hidden).split([_QUERY_RANK, _LATENT + ROPE_WIDTH], -1)
        query, kv = self.q_a_layernorm(query), kv.contiguous()
        for rows, attend in (
            (slice(0, batch.decodes), self._decode),
            (slice(batch.decodes, batch.tokens), self._prefill),
        ):
            if rows.start < rows.stop:
                plain, rope = (
                    self.q_b_proj(query[rows]).unflatten(-1, (_HEADS, -1)).split([_PLAIN_WIDTH, ROPE_WIDTH], -1)
                )
                rope = npu.npu_interleave_rope(rope.unsqueeze(2), batch.cos[rows], batch.sin[rows]).squeeze(2)
                mixed[rows] = attend(plain, rope, kv[rows], rows, batch).flatten(1)
        output[...] = self.o_proj(mixed)

    def _write_cache(self, kv: Tensor, rows: slice, batch: Batch, **options: Any) -> Any:
        inputs = (kv[:, None, None], self.kv_a_layernorm.weight, batch.cos[rows], batch.sin[rows])
        places = (batch.slots[rows].long(), self._rope_cache, self._latent_cache)
        return npu.npu_kv_rmsnorm_rope_cache(*inputs, *places, epsilon=EPSILON, cache_mode="PA", **options)

    def _decode(self, plain: Tensor, rope: Tensor, kv: Tensor, rows: slice, batch: Batch) -> Any:
        query, rope = (
            torch.bmm(plain.transpose(0, 1), self.key_up).transpose(0, 1).unsqueeze(2).contiguous(),
            rope.unsqueeze(2),
        )
        key_rope, latent = (
            cache.view(len(cache), 1, BLOCK_SIZE, -1) for cache in self._write_cache(kv, rows, batch)[:2]
        )
        options = {"key_rope": key_rope, "block_table": batch.block_table[rows], "block_size": BLOCK_SIZE}
        options |= {
            "num_query_heads": _HEADS,
            "num_key_value_heads": 1,
            "softmax_scale": _SCALE,
            "input_layout": "BNSD_NBSD",
        }

        def call(op: Any, query: Tensor, rope: Tensor, batch: Batch, **more: Any) -> Any:
            return op(query, latent, latent, query_rope=rope, actual_seq_kvlen=batch.lengths[rows], **options, **more)

        def launch_task(
            query: Tensor, rope: Tensor, workspace: Tensor, result: Tensor, lse: Tensor, batch: Batch
        ) -> None:
            call(npu.npu_fused_infer_attention_score_v2.out, query, rope, batch, workspace=workspace, out=[result, lse])

        if (context := current_context()).is_capturing:
            result, lse = query.new_empty(_HEADS, len(query), 1, _LATENT), query.new_empty(len(query))
            workspace = call(npu._npu_fused_infer_attention_score_v2_get_max_workspace, query, rope, batch)
            context.add_task(launch_task, query, rope, workspace, result, lse)
        else:
            result = call(npu.npu_fused_infer_attention_score_v2, query, rope, batch)[0]
        return npu.npu_transpose_batchmatmul(result.squeeze(2), self.value_up, perm_y=(1, 0, 2))

    def _prefill(self, plain: Tensor, rope: Tensor, kv: Tensor, rows: slice, batch: Batch) -> Any:
        """Attend to the new tokens, and to those that earlier chunks have put in the cache, and merge the two."""
        lengths = batch.query_lengths[batch.decodes :]

        def attend(latent: Tensor, key_rope: Tensor, key_lengths: list[int], **options: Any) -> Any:
            key, value = self.kv_b_proj(latent).unflatten(-1, (_HEADS, -1)).split([_PLAIN_WIDTH, _VALUE_WIDTH], -1)
            options |= {"query_rope": rope, "key_rope": key_rope.expand(-1, _HEADS, -1).contiguous(), **_PREFILL}
            options |= {
                "actual_seq_lengths": [*accumulate(lengths)],
                "actual_seq_lengths_kv": [*accumulate(key_lengths)],
            }
            return npu.npu_fused_infer_attention_score(
                plain, key.contiguous(), value.contiguous(), softmax_lse_flag=True, **options
            )

        key_rope, latent = self._write_cache(kv, rows, batch, is_output_kv=True)[2:]
        new = attend(latent.flatten(1), key_rope.squeeze(2), lengths, atten_mask=batch.mask, sparse_mode=3)
        cached = [total - length for total, length in zip(batch.lengths[batch.decodes :], lengths, strict=True)]
        if not any(cached):
            return new[0]
        latent, key_rope = kv.new_empty(sum(cached), 1, _LATENT), kv.new_empty(sum(cached), 1, ROPE_WIDTH)
        counts, starts = torch.tensor([cached, [0] * len(cached)], dtype=torch.int32).to(DEVICE)
        caches = (self._latent_cache, self._rope_cache, batch.block_table[batch.decodes :])
        npu.npu_gather_pa_kv_cache(*caches, counts, latent, key_rope, seq_offset=starts)
        results, sums = zip(new, attend(latent.squeeze(1), key_rope, cached), strict=True)
        merged = npu.npu_attention_update(
            [each.flatten() for each in sums], [each.float().flatten(0, 1) for each in results], 0
        )
        return merged[0].view_as(new[0])
