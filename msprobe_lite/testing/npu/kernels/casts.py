"""Implements casts between dtypes, and between memory formats."""

import torch
from torch import Tensor

from msprobe_lite.testing.npu.formats import FRACTAL_NZ, NCHW, ND
from msprobe_lite.testing.npu.memory import tiling_of, to_device, to_host, to_tiled
from msprobe_lite.testing.npu.registration import device_kernel, inside_kernel, kernel

# torch_npu passes a dtype as its ScalarType code.
DTYPES = {1: torch.int8, 3: torch.int32, 4: torch.int64, 5: torch.float16, 6: torch.float32, 15: torch.bfloat16}


@kernel("npu_dtype_cast")
def dtype_cast(input: Tensor, dtype: int) -> Tensor:
    """Return a copy in the dtype with this ScalarType code."""
    return input.to(DTYPES[dtype], copy=True)


@kernel("npu_dtype_cast_backward")
def dtype_cast_backward(grad: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the gradient in the dtype of the forward's input."""
    return grad.to(dtype, copy=True)


@device_kernel("npu_format_cast")
def format_cast(input: Tensor, acl_format: int) -> Tensor:
    """Return a copy in another format. It has no derivative, and relies on the inner operator to record the graph."""
    result: Tensor = torch.ops.npu._npu_format_cast(input, acl_format)
    return result


@device_kernel("_npu_format_cast")
def inner_format_cast(input: Tensor, acl_format: int) -> Tensor:
    """Return a copy in FRACTAL_NZ or in a plain format."""
    if acl_format not in (NCHW, ND, FRACTAL_NZ) or (acl_format == FRACTAL_NZ and input.dim() < 2):
        raise NotImplementedError(f"the only private format simulated is FRACTAL_NZ ({FRACTAL_NZ}), for matrices")
    with inside_kernel():
        values = to_host(input).clone(memory_format=torch.contiguous_format)
        return to_tiled(values) if acl_format == FRACTAL_NZ else to_device(values)


@device_kernel("get_npu_format")
def format_of(input: Tensor) -> int:
    """Return the code of the tensor's memory format."""
    return FRACTAL_NZ if tiling_of(input) else ND
