"""Computes vLLM's norms, activations, rotary embedding and linear layer. Each writes its result into an argument."""

import torch
from torch import Tensor
from torch.nn import functional

from msprobe_lite.bench_functions.results import NotModelled
from msprobe_lite.bench_functions.rotary import rotate_half


def rms_norm(out: Tensor, input: Tensor, weight: Tensor | None, epsilon: float) -> None:
    """Divide each row by its root mean square, and multiply it by the weight."""
    normalized = input * (input.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    out.copy_(normalized if weight is None else normalized * weight)


def fused_add_rms_norm(input: Tensor, residual: Tensor, weight: Tensor | None, epsilon: float) -> None:
    """Add the input to the residual, and replace the input with the norm of that sum."""
    rms_norm(input, residual.add_(input), weight, epsilon)


def silu_and_mul(out: Tensor, input: Tensor) -> None:
    """Multiply the SiLU of each row's first half by its second half."""
    gate, value = input.chunk(2, -1)
    out.copy_(functional.silu(gate) * value)


def gelu_and_mul(out: Tensor, input: Tensor, *, approximate: str = "none") -> None:
    """Multiply the GELU of each row's first half, exact or by tanh, by its second half."""
    gate, value = input.chunk(2, -1)
    out.copy_(functional.gelu(gate, approximate=approximate) * value)


def gelu_tanh(out: Tensor, input: Tensor) -> None:
    """Compute the tanh approximation of GELU."""
    out.copy_(functional.gelu(input, approximate="tanh"))


def gelu_quick(out: Tensor, input: Tensor) -> None:
    """Compute `x * sigmoid(1.702 * x)`."""
    out.copy_(input * torch.sigmoid(1.702 * input))


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
    rope_dim_offset: int = 0,
    inverse: bool = False,
) -> None:
    """Rotate a part of each head in place, by halves or by adjacent pairs, with its position's row of the table."""
    if not positions.is_meta and ((positions < 0) | (positions >= len(cos_sin_cache))).any():
        raise NotModelled(f"a position lies outside the {len(cos_sin_cache)} rows of `cos_sin_cache`")
    tables = cos_sin_cache[positions].unsqueeze(-2).chunk(2, -1)
    cos, sin = (torch.cat([each, each], -1) if is_neox else each.repeat_interleave(2, -1) for each in tables)
    for tensor in (query,) if key is None else (query, key):
        heads = tensor if tensor.dim() > positions.dim() + 1 else tensor.unflatten(-1, (-1, head_size))
        part = heads.narrow(-1, rope_dim_offset, cos.shape[-1])
        part.copy_(part * cos + rotate_half(part, "half" if is_neox else "interleave") * (-sin if inverse else sin))


def onednn_mm(c: Tensor, a: Tensor, bias: Tensor | None, handler_tensor: Tensor, weight: Tensor | None = None) -> None:
    """Multiply by the weight behind the handle. The plug-in for vLLM adds some of its columns to the call."""
    if weight is None:
        raise NotModelled("its weight is hidden in a handle, and was packed before the plug-in for vLLM could see it")
    product = a @ weight
    c.copy_((product if bias is None else product + bias).view(c.shape))
