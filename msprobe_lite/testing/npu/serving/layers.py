"""Defines the linear layers and the norms. Their weights are random, and int8 ones are in FRACTAL_NZ."""

from typing import Any

import torch
from torch import Tensor, nn

from msprobe_lite.testing.npu.formats import FRACTAL_NZ
from msprobe_lite.testing.npu.memory import DEVICE
from msprobe_lite.testing.npu.serving.context import ascend, npu, vllm

DTYPE = torch.bfloat16
HIDDEN, VOCABULARY = 64, 96
EPSILON = 1e-6
BLOCKS, BLOCK_SIZE, MAX_POSITIONS = 20, 16, 48
# The activations of a static W8A8 layer are expected within four standard deviations.
_INPUT_SCALE, _INPUT_OFFSET = 1 / 32, 3


def frozen(values: Tensor, dtype: torch.dtype = DTYPE) -> nn.Parameter:
    """Return the values as a weight on the device."""
    return nn.Parameter(values.to(dtype).to(DEVICE), requires_grad=False)


def random_int8(*shape: int) -> tuple[nn.Parameter, Tensor]:
    """Return int8 matrices of [..., inputs, outputs] in FRACTAL_NZ, and on the host each column's scale."""
    values = torch.randn(shape) * shape[-2] ** -0.5
    scales = (values.abs().amax(-2) / 127).to(DTYPE).float()
    plain = (values / scales.unsqueeze(-2)).round().clamp(-127, 127).to(torch.int8)
    return nn.Parameter(npu.npu_format_cast(plain.to(DEVICE), FRACTAL_NZ), requires_grad=False), scales


def paged_cache(heads: int, width: int) -> Tensor:
    """Return a cache of [blocks, slots, heads, width], as a view of zeroed bytes."""
    memory = torch.zeros(BLOCKS * BLOCK_SIZE * heads * width * DTYPE.itemsize, dtype=torch.int8, device=DEVICE)
    return memory.view(DTYPE).view(BLOCKS, BLOCK_SIZE, heads, width)


def rotary_angles(width: int) -> Tensor:
    """Return the angle of each pair of columns at each position."""
    return torch.arange(MAX_POSITIONS)[:, None] * 10000 ** -(torch.arange(0, width, 2) / width)


class Linear(nn.Module):
    """A layer that is not quantized."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = frozen(torch.randn(outputs, inputs) * inputs**-0.5)

    def forward(self, x: Tensor) -> Any:
        """Multiply through the wrapper."""
        return vllm.unquantized_gemm(x, self.weight, None)


class StaticLinear(nn.Module):
    """A W8A8 layer whose input has a fixed scale and offset."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight, scales = random_int8(inputs, outputs)
        self.input_scale, self.input_scale_reciprocal, self.input_offset = (
            frozen(torch.full((inputs,), value)) for value in (_INPUT_SCALE, 1 / _INPUT_SCALE, _INPUT_OFFSET)
        )
        self.deq_scale = frozen(scales * _INPUT_SCALE, torch.float32)
        self.quant_bias = frozen(-_INPUT_OFFSET * self.weight.cpu().sum(0), torch.int32)

    def forward(self, x: Tensor) -> Any:
        """Quantize the input, unless a fused norm has, and multiply."""
        if x.dtype != torch.int8:
            x = vllm.quantize(x, self.input_scale, self.input_scale_reciprocal, self.input_offset)
        return npu.npu_quant_matmul(x, self.weight, self.deq_scale, bias=self.quant_bias, output_dtype=DTYPE)


class DynamicLinear(nn.Module):
    """A W8A8 layer whose input has a scale for each token."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight, scales = random_int8(inputs, outputs)
        self.weight_scale, self.weight_scale_fp32 = frozen(scales), frozen(scales, torch.float32)

    def forward(self, x: Tensor | tuple[Tensor, Tensor]) -> Any:
        """Quantize the input, unless it comes with its scales, and multiply."""
        rows, scales = x if isinstance(x, tuple) else npu.npu_dynamic_quant(x, dst_type=torch.int8)
        return npu.npu_quant_matmul(rows, self.weight, self.weight_scale, pertoken_scale=scales, output_dtype=DTYPE)


class RMSNorm(nn.Module):
    """A norm, which may add the residual first."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = frozen(1 + 0.1 * torch.randn(width))

    def forward(self, x: Tensor, residual: Tensor | None = None, next_layer: nn.Module | None = None) -> Any:
        """Return the norm, and the sum if there is a residual.

        Compiled code also quantizes for `next_layer` in the same kernel, as after vllm-ascend's fusion passes.
        """
        if residual is None:
            return npu.npu_rms_norm(x, self.weight, EPSILON)[0]
        if torch.compiler.is_compiling() and isinstance(next_layer, StaticLinear):
            scale, offset = next_layer.input_scale, next_layer.input_offset
            return npu.npu_add_rms_norm_quant(x, residual, self.weight, scale, offset, epsilon=EPSILON)[::2]
        if torch.compiler.is_compiling() and isinstance(next_layer, DynamicLinear):
            rows, _, residual, scales, _ = npu.npu_add_rms_norm_dynamic_quant(
                x, residual, self.weight, epsilon=EPSILON, output_mask=[True, False]
            )
            return (rows, scales), residual
        return ascend.npu_add_rms_norm_bias(x, residual, self.weight, None, EPSILON)[::2]
