"""Builds the two models, each of two layers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from msprobe_lite.testing.npu.serving.attention import GroupedAttention
from msprobe_lite.testing.npu.serving.experts import DenseBlock, SparseBlock
from msprobe_lite.testing.npu.serving.latent_attention import LatentAttention
from msprobe_lite.testing.npu.serving.layers import HIDDEN, VOCABULARY, Linear, RMSNorm, frozen

# It takes the block's name in the model.
MakeBlock = Callable[[str], Any]


class DecoderLayer(nn.Module):
    """Attention and a feed-forward block. The residual is added inside the next norm."""

    def __init__(self, name: str, attention: MakeBlock, feed_forward: MakeBlock) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn = RMSNorm(HIDDEN), attention(f"{name}.self_attn")
        self.post_attention_layernorm, self.mlp = RMSNorm(HIDDEN), feed_forward(f"{name}.mlp")

    def forward(self, positions: Tensor, hidden: Tensor, residual: Tensor | None) -> tuple[Tensor, Any]:
        """Return the layer's result, and the residual."""
        if residual is None:
            hidden, residual = self.input_layernorm(hidden), hidden
        else:
            hidden, residual = self.input_layernorm(hidden, residual, self.self_attn.first_layer)
        hidden, residual = self.post_attention_layernorm(
            self.self_attn(positions, hidden), residual, self.mlp.first_layer
        )
        return self.mlp(hidden), residual


class Decoder(nn.Module):
    """The part of a model that is compiled."""

    def __init__(self, attention: MakeBlock, blocks: Sequence[MakeBlock]) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(
            VOCABULARY, HIDDEN, _weight=frozen(torch.randn(VOCABULARY, HIDDEN)), _freeze=True
        )
        self.layers = nn.ModuleList(
            DecoderLayer(f"model.layers.{index}", attention, block) for index, block in enumerate(blocks)
        )
        self.norm = RMSNorm(HIDDEN)

    def forward(self, input_ids: Tensor, positions: Tensor) -> Any:
        """Return the hidden state of each token."""
        hidden, residual = self.embed_tokens(input_ids), None
        for layer in self.layers:
            hidden, residual = layer(positions, hidden, residual)
        return self.norm(hidden, residual)[0]


class CausalModel(nn.Module):
    """A decoder, and the head that the runner calls by itself."""

    def __init__(self, attention: MakeBlock, blocks: Sequence[MakeBlock]) -> None:
        super().__init__()
        self.model, self.lm_head = Decoder(attention, blocks), Linear(HIDDEN, VOCABULARY)
        # The runner sets it. It takes the decoder's place, and calls none of its hooks.
        self.compiled: Callable[[Tensor, Tensor], Tensor] | None = None

    def forward(self, input_ids: Tensor, positions: Tensor) -> Any:
        """Return the hidden state of each token."""
        return self.compiled(input_ids, positions) if self.compiled else self.model(input_ids, positions)


def qwen3_moe() -> CausalModel:
    """Return a model like Qwen3-MoE in W8A8."""
    torch.manual_seed(0)
    return CausalModel(GroupedAttention, [SparseBlock.of_qwen] * 2)


def deepseek_v3() -> CausalModel:
    """Return a model like DeepSeek V3, with a dense layer and then a sparse one."""
    torch.manual_seed(0)
    return CausalModel(LatentAttention, [lambda name: DenseBlock(), SparseBlock.of_deepseek])
