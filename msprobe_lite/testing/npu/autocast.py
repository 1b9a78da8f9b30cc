"""Simulates `torch.autocast("npu")`."""

from typing import Any

import torch
from torch import Tensor
from torch.library import Library, fallthrough_kernel

from msprobe_lite.testing.npu.memory import is_on_device
from msprobe_lite.testing.npu.registration import Kernel, find_overload, implement
from msprobe_lite.testing.schema import Overload

_LOW_PRECISION_OPS = """
    matmul mm bmm mv addmm addmv addbmm baddbmm linear einsum prelu scaled_dot_product_attention convolution
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d.input conv_transpose3d.input
"""
_FP32_OPS = """
    softmax.int log_softmax.int layer_norm group_norm cross_entropy_loss nll_loss mse_loss l1_loss kl_div softplus
    binary_cross_entropy_with_logits exp log rsqrt reciprocal pow.Tensor_Scalar sum sum.dim_IntList cumsum prod
"""
_KEY = "AutocastPrivateUse1"
_AUTOCAST_KEYS = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, _KEY))
_EVERY_OPERATOR = Library("_", "IMPL")


def register() -> None:
    """Register an autocast kernel for each operator that autocast covers."""
    _EVERY_OPERATOR.fallback(fallthrough_kernel, _KEY)
    for names, dtype in ((_LOW_PRECISION_OPS, None), (_FP32_OPS, torch.float32)):
        for op in (find_overload(f"aten::{name}") for name in names.split()):
            implement(op, _autocast_kernel(op, dtype), _KEY)


def _autocast_kernel(op: Overload, dtype: torch.dtype | None) -> Kernel:
    def cast(value: Any) -> Any:
        if isinstance(value, list):
            return [cast(item) for item in value]
        eligible = isinstance(value, Tensor) and is_on_device(value) and value.is_floating_point()
        return value.to(dtype or torch.get_autocast_dtype("npu")) if eligible and value.itemsize < 8 else value

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_KEYS):
            return op(*map(cast, args), **kwargs)

    return call
