"""Builds a small Llama from the NPU's fused operators, with a choice of attention and feed-forward layers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

npu: Any = torch.ops.npu

VOCABULARY, WIDTH, HEADS, KEY_HEADS, HEAD_WIDTH = 50, 40, 4, 2, 8
SCALE = HEAD_WIDTH**-0.5
_INNER, _EXPERTS, _EPSILON = 24, 4, 1e-5
_BFLOAT16 = 15

# It gets the query, the key and the value, each [batch, tokens, heads, width], and returns the same layout.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def _causal_mask(size: int, like: Tensor) -> Tensor:
    return torch.ones(size, size, dtype=torch.bool).triu(1).to(like.device)


def torch_attention(query: Tensor, key: Tensor, value: Tensor, dropout: float = 0.0) -> Tensor:
    """Attend causally with torch's `scaled_dot_product_attention`."""
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    mixed = functional.scaled_dot_product_attention(query, key, value, None, dropout, is_causal=True, enable_gqa=True)
    return mixed.transpose(1, 2)


def masked_attention(query: Tensor, key: Tensor, value: Tensor) -> Any:
    """Attend with `npu_fusion_attention` and an explicit causal mask."""
    mask = _causal_mask(query.shape[1], query)
    return npu.npu_fusion_attention(query, key, value, HEADS, "BSND", atten_mask=mask, scale=SCALE)[0]


def packed_attention(query: Tensor, key: Tensor, value: Tensor) -> Any:
    """Attend with `npu_fusion_attention` in the TND layout, with two documents in each row."""
    batch, tokens = query.shape[:2]
    ends = [row * tokens + end for row in range(batch) for end in (3 + row, tokens)]
    flat = (tensor.flatten(0, 1) for tensor in (query, key, value))
    options = {
        "atten_mask": _causal_mask(2048, query),
        "sparse_mode": 3,
        "actual_seq_qlen": ends,
        "actual_seq_kvlen": ends,
    }
    return npu.npu_fusion_attention(*flat, HEADS, "TND", scale=SCALE, **options)[0].view(query.shape)


def unfused_attention(query: Tensor, key: Tensor, value: Tensor) -> Any:
    """Attend with two matmuls, a fused masked softmax and dropout."""
    key, value = (tensor.repeat_interleave(HEADS // KEY_HEADS, 2).transpose(1, 2) for tensor in (key, value))
    scores = query.transpose(1, 2) @ key.mT
    weights = npu.npu_scaled_masked_softmax(scores, _causal_mask(query.shape[1], query)[None, None], SCALE)
    return (npu._npu_dropout(weights, 0.1)[0] @ value).transpose(1, 2)


class Attention(nn.Module):
    """Applies grouped-query attention with rotary embeddings, through the given attention function."""

    def __init__(self, attend: Attend) -> None:
        super().__init__()
        self.attend = attend
        self.qkv: nn.Module = nn.Linear(WIDTH, (HEADS + 2 * KEY_HEADS) * HEAD_WIDTH, bias=False)
        self.out = nn.Linear(HEADS * HEAD_WIDTH, WIDTH, bias=False)

    def forward(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> Any:
        """Return the attention layer's update of the hidden states."""
        turning, value = self.qkv(hidden).unflatten(-1, (-1, HEAD_WIDTH)).split([HEADS + KEY_HEADS, KEY_HEADS], 2)
        query, key = npu.npu_rotary_mul(turning, cos, sin).split([HEADS, KEY_HEADS], 2)
        return self.out(self.attend(query, key, value).flatten(2))


class SwiGLU(nn.Module):
    """Applies a feed-forward layer with `npu_swiglu` and dropout."""

    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * _INNER, bias=False), nn.Linear(_INNER, WIDTH, bias=False)

    def forward(self, hidden: Tensor) -> Any:
        """Return the layer's update of the hidden states."""
        return functional.dropout(self.down(npu.npu_swiglu(self.up(hidden))), 0.1, self.training)


class GeGLU(nn.Module):
    """Applies a feed-forward layer with `npu_linear` and both fused gelus."""

    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * _INNER), nn.Linear(_INNER, WIDTH, bias=False)

    def forward(self, hidden: Tensor) -> Any:
        """Return the layer's update of the hidden states."""
        gate, value = npu.npu_linear(hidden.flatten(0, 1), self.up.weight, self.up.bias).chunk(2, -1)
        return npu.npu_linear(npu.npu_fast_gelu(gate) * npu.npu_gelu(value), self.down.weight).view(hidden.shape)


class _GroupedMatmul(torch.autograd.Function):
    """Gives `npu_grouped_matmul` a derivative, as its callers must, because torch_npu has none."""

    @staticmethod
    def forward(context: Any, rows: Tensor, weights: Tensor, ends: Tensor) -> Any:
        context.save_for_backward(rows, weights, ends)
        return npu.npu_grouped_matmul([rows], [weights], group_list=ends, split_item=3, group_type=0)[0]

    @staticmethod
    def backward(context: Any, grad: Tensor) -> Any:
        rows, weights, ends = context.saved_tensors
        multiply = partial(npu.npu_grouped_matmul, group_list=ends, split_item=3)
        return multiply([grad], [weights.mT], group_type=0)[0], multiply([rows.mT], [grad], group_type=2)[0], None


class Experts(nn.Module):
    """Applies a mixture of experts with fused routing and a grouped matmul."""

    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, _EXPERTS, bias=False)
        self.weights = nn.Parameter(torch.randn(_EXPERTS, WIDTH, WIDTH) * WIDTH**-0.5)

    def forward(self, hidden: Tensor) -> Any:
        """Return the weighted sum of each token's two best experts."""
        rows = hidden.flatten(0, 1)
        logits = self.router(rows).float()
        experts = npu.npu_moe_gating_top_k_softmax(logits.detach(), None, 2)[1].long()
        shares = npu.npu_dtype_cast(logits.softmax(-1).gather(1, experts), _BFLOAT16)
        order = experts.flatten().argsort()
        ends = experts.flatten().bincount(minlength=_EXPERTS).cumsum(0)
        outputs = _GroupedMatmul.apply(rows[order // 2], self.weights, ends)  # type: ignore[no-untyped-call]
        return (outputs[order.argsort()].view(-1, 2, WIDTH) * shares[..., None]).sum(1).view(hidden.shape)


class _AddNorm(torch.autograd.Function):
    """Gives `npu_add_rms_norm` a derivative, because torch_npu has none."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, update: Tensor, gamma: Tensor) -> Any:
        normed, rstd, total = npu.npu_add_rms_norm(hidden, update, gamma, _EPSILON)
        context.save_for_backward(total, gamma, rstd)
        return normed, total

    @staticmethod
    def backward(context: Any, of_normed: Tensor, of_total: Tensor) -> Any:
        through_norm, of_gamma = npu.npu_rms_norm_backward(of_normed, *context.saved_tensors)
        grad = through_norm + of_total
        return grad, grad, of_gamma


class Norm(nn.Module):
    """Applies a fused RMS norm."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(1 + 0.1 * torch.randn(WIDTH))

    def forward(self, hidden: Tensor, update: Tensor | None = None) -> Any:
        """Return the normalized `hidden`. With an `update`, return the normalized sum and the sum itself."""
        if update is None:
            return npu.npu_rms_norm(hidden, self.weight, _EPSILON)[0]
        return _AddNorm.apply(hidden, update, self.weight)  # type: ignore[no-untyped-call]


class Layer(nn.Module):
    """Applies attention and then a feed-forward layer, each after a norm and with a residual connection."""

    def __init__(self, attend: Attend, mixer: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.first_norm, self.attention, self.second_norm, self.mixer = Norm(), Attention(attend), Norm(), mixer()

    def forward(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> Any:
        """Return the hidden states after this layer."""
        normed, hidden = self.second_norm(hidden, self.attention(self.first_norm(hidden), cos, sin))
        return hidden + self.mixer(normed)


class Llama(nn.Module):
    """Predicts the next token. `layers` gives the attention function and the feed-forward class of each layer."""

    def __init__(self, layers: Sequence[tuple[Attend, Callable[[], nn.Module]]]) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.layers = nn.ModuleList(Layer(*kinds) for kinds in layers)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens: Tensor, start: int = 0) -> Any:
        """Return the logits for tokens whose first position is `start`."""
        hidden = self.embedding(tokens)
        rates = 100 ** -torch.linspace(0, 1, HEAD_WIDTH // 2).repeat(2)
        angles = torch.arange(start, start + tokens.shape[1]).view(1, -1, 1, 1) * rates
        cos, sin = angles.cos().to(hidden), angles.sin().to(hidden)
        for layer in self.layers:
            hidden = layer(hidden, cos, sin)
        return self.head(hidden)
