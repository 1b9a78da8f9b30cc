"""Implements the fused attention for training, and torch's attention in terms of it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.testing.npu import backend
from msprobe_lite.testing.npu.kernels.flash import AttentionInputs, flash_backward, flash_forward
from msprobe_lite.testing.npu.kernels.layouts import CAUSAL_MASK_SIZE, head_width, masked_positions, split_sequences
from msprobe_lite.testing.npu.registration import OnHost, device_kernel, kernel

# Each statistic is written this many times over.
_COPIES = 8
_CAUSAL = 2
_OFFSETS = 1 << 16


@dataclass(frozen=True)
class _Attention:
    query: Tensor
    key: Tensor
    value: Tensor
    head_num: int
    input_layout: str
    atten_mask: Tensor | None
    keep_prob: float
    pre_tockens: int
    next_tockens: int
    actual_seq_qlen: Tensor | list[int] | None
    actual_seq_kvlen: Tensor | list[int] | None
    sparse_mode: int
    softmax_layout: str

    def split(self, tensor: Tensor, *, of_keys: bool = False) -> list[Tensor]:
        width = head_width(self.query, self.input_layout, self.head_num)
        return split_sequences(
            tensor, self.input_layout, width, self.actual_seq_kvlen if of_keys else self.actual_seq_qlen
        )

    def sequences(self, scale: float, seed: int, offset: int) -> Iterator[AttentionInputs]:
        generator = torch.Generator().manual_seed(seed + offset)
        parts = (self.split(self.query), self.split(self.key, of_keys=True), self.split(self.value, of_keys=True))
        for batch, (query, key, value) in enumerate(zip(*parts, strict=True)):
            shape, kept = (*query.shape[:2], key.shape[1]), None
            if self.keep_prob < 1:
                kept = (torch.rand(shape, generator=generator) < self.keep_prob) / self.keep_prob
            band = (self.sparse_mode, self.pre_tockens, self.next_tockens)
            masked = masked_positions(self.atten_mask, batch, query.shape[1], key.shape[1], *band)
            yield AttentionInputs(query, key, value, scale, masked, kept)

    def weight_count(self) -> int:
        pairs = zip(self.split(self.query), self.split(self.key, of_keys=True), strict=True)
        return sum(query.shape[:2].numel() * key.shape[1] for query, key in pairs)

    def new_statistic(self) -> Tensor:
        rows = self.split(self.query)
        shape = self.query.shape[:2] if self.input_layout == "TND" else (len(rows), *rows[0].shape[:2])
        return torch.zeros(*shape, _COPIES, dtype=torch.float32)

    def split_statistic(self, tensor: Tensor) -> list[Tensor]:
        if self.input_layout != "TND":
            return list(tensor)
        if self.softmax_layout == "TND":
            return self.split(tensor)
        return [part.transpose(0, 1).view(part.shape) for part in self.split(tensor)]


def _forward(call: _Attention, scale: float) -> tuple[tuple[Tensor, ...], list[int]]:
    """Return the results that are tensors, and the dropout's seed and offset."""
    drawn = int(torch.randint(1 << 62, (), generator=backend.generator)) if call.keep_prob < 1 else 0
    state = [drawn - drawn % _OFFSETS, drawn % _OFFSETS]
    width = call.query.shape[-1] if "H" in call.input_layout else call.value.shape[-1]
    out, row_max, total = (
        call.query.new_zeros(*call.query.shape[:-1], width),
        call.new_statistic(),
        call.new_statistic(),
    )
    outputs = (call.split(out), call.split_statistic(row_max), call.split_statistic(total))
    for sequence, *views in zip(call.sequences(scale, *state), *outputs, strict=True):
        for view, values in zip(views, flash_forward(sequence), strict=True):
            view.copy_(values)
    return (out, row_max, total, out.new_empty(0)), state


@kernel("npu_fusion_attention")
def attention(scale: float, call: _Attention) -> Any:
    """Return the output, the softmax statistics, and the dropout's seed, offset and element count."""
    results, state = _forward(call, scale)
    return *results, *state, call.weight_count()


@kernel("npu_fusion_attention_v3")
def attention_v3(scale: float, call: _Attention) -> Any:
    """Return the output, the softmax statistics, and the dropout's seed and offset as CPU tensors."""
    results, state = _forward(call, scale)
    return *results, *(OnHost(torch.tensor([number])) for number in state)


@kernel("npu_fusion_attention_grad", "npu_fusion_attention_grad_v3")
def attention_grad(
    dy: Tensor,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    attention_in: Tensor,
    scale_value: float,
    seed: Tensor | int | None,
    offset: Tensor | int | None,
    call: _Attention,
    numels: int = 0,
) -> Any:
    """Return the gradients of the query, the key and the value."""
    if call.keep_prob < 1 and isinstance(seed, int) and numels < call.weight_count():
        raise RuntimeError("`numels` is too small for the dropout mask; pass what the forward call has returned")
    dq, dk, dv = (tensor.new_zeros(tensor.shape) for tensor in (call.query, call.key, call.value))
    statistics = (call.split_statistic(statistic.contiguous()) for statistic in (softmax_max, softmax_sum))
    given = zip(call.split(dy), call.split(attention_in), *statistics, strict=True)
    outputs = zip(call.split(dq), call.split(dk, of_keys=True), call.split(dv, of_keys=True), strict=True)
    parts = call.sequences(scale_value, *(0 if number is None else int(number) for number in (seed, offset)))
    for sequence, (grad, out, row_max, total), views in zip(parts, given, outputs, strict=True):
        if sequence.key.numel():
            grads = flash_backward(sequence, grad, out, row_max[..., :1], total[..., :1])
            for view, values in zip(views, grads, strict=True):
                view.copy_(values)
    return dq, dk, dv, None, dq.new_empty(0)


@device_kernel("aten::scaled_dot_product_attention", keys=("AutogradPrivateUse1", "PrivateUse1"))
def aten_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Any:
    """Run `scaled_dot_product_attention` through the fused operator where torch_npu does, and else unfused."""
    if query.dim() != 4 or query.dtype == torch.float64 or (attn_mask is not None and attn_mask.dtype != torch.bool):
        return torch.ops.aten._scaled_dot_product_attention_math(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    options: dict[str, Any] = {"scale": 1 / math.sqrt(query.shape[-1]) if scale is None else scale}
    if is_causal:
        triangle = torch.ones(CAUSAL_MASK_SIZE, CAUSAL_MASK_SIZE, dtype=torch.bool, device=query.device).triu(1)
        options |= {"atten_mask": triangle, "sparse_mode": _CAUSAL, "next_tockens": 0}
    elif attn_mask is not None:
        batch = attn_mask.shape[:-2] if attn_mask.dim() != 3 else (1, len(attn_mask))
        options["atten_mask"] = attn_mask.logical_not().expand(*batch, query.shape[2], key.shape[2])
    heads = query.shape[1]
    return torch.ops.npu.npu_fusion_attention_v3(query, key, value, heads, "BNSD", keep_prob=1 - dropout_p, **options)[
        0
    ]
