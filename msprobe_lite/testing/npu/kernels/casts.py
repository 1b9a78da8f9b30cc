"""Casts between dtypes, and between formats."""

import torch
from torch import Tensor

from msprobe_lite.testing.npu.formats import FRACTAL_NZ, NCHW, ND
from msprobe_lite.testing.npu.launching import device_kernel, inside_kernel, kernel
from msprobe_lite.testing.npu.memory import tiling_of, to_device, to_host, to_tiled

# torch_npu passes a dtype as its ScalarType code.
DTYPES = {1: torch.int8, 3: torch.int32, 4: torch.int64, 5: torch.float16, 6: torch.float32, 15: torch.bfloat16}


@kernel("npu_dtype_cast")
def dtype_cast(input: Tensor, dtype: int) -> Tensor:
    return input.to(DTYPES[dtype], copy=True)


@kernel("npu_dtype_cast_backward")
def dtype_cast_backward(grad: Tensor, dtype: torch.dtype) -> Tensor:
    return grad.to(dtype, copy=True)


@device_kernel("npu_format_cast")
def format_cast(input: Tensor, acl_format: int) -> Tensor:
    """It has no derivative, and counts on the operator inside it to record the graph."""
    result: Tensor = torch.ops.npu._npu_format_cast(input, acl_format)
    return result


@device_kernel("_npu_format_cast")
def inner_format_cast(input: Tensor, acl_format: int) -> Tensor:
    if acl_format not in (NCHW, ND, FRACTAL_NZ) or (acl_format == FRACTAL_NZ and input.dim() < 2):
        raise NotImplementedError(f"the only private format simulated is FRACTAL_NZ ({FRACTAL_NZ}), for matrices")
    with inside_kernel():
        values = to_host(input).clone(memory_format=torch.contiguous_format)
        return to_tiled(values) if acl_format == FRACTAL_NZ else to_device(values)


@device_kernel("get_npu_format")
def format_of(input: Tensor) -> int:
    return FRACTAL_NZ if tiling_of(input) else ND
