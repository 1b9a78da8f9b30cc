"""Facts about floating-point formats, and tensor helpers that work in all of them."""

import torch
from torch import Tensor

from msprobe_lite.records.call import short_name

# Attention masks are written as -1e4 (which bfloat16 rounds to this) or lower.
MASK_LEVEL = -9984.0
SMALLEST_NORMAL = torch.finfo(torch.float32).tiny


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype.to_real() if dtype.is_complex else dtype


def is_narrow(dtype: torch.dtype) -> bool:
    """Narrower than the fp32 in which kernels compute."""
    return is_inexact(dtype) and real_dtype(dtype).itemsize < 4


def epsilon(dtype: torch.dtype) -> float:
    # finfo is wrong for this one, which has two fraction bits like its IEEE twin.
    return 0.25 if short_name(dtype) == "float8_e5m2fnuz" else torch.finfo(real_dtype(dtype)).eps


def unit_roundoff(dtype: torch.dtype) -> float:
    return epsilon(dtype) / 2


def largest(dtype: torch.dtype) -> float:
    return torch.finfo(real_dtype(dtype)).max


def ulp(magnitude: Tensor, dtype: torch.dtype) -> Tensor:
    """The gap between neighbouring values of `dtype`, at each fp64 magnitude."""
    tiny = torch.finfo(real_dtype(dtype)).tiny
    exponent_bits = magnitude.clamp(tiny, largest(dtype)).view(torch.int64) & (0x7FF << 52)
    return exponent_bits.view(torch.float64) * epsilon(dtype)


def widen(tensor: Tensor) -> Tensor:
    if not is_inexact(tensor.dtype):
        return tensor
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def rounded(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The nearest values of `dtype`, still in fp64."""
    return widen(tensor.to(dtype))


def same(one: Tensor, other: Tensor) -> Tensor:
    """Elementwise equality under which NaN equals NaN."""
    if one.dtype != other.dtype or one.element_size() == 1:
        one, other = widen(one), widen(other)
    equal = one == other
    return equal | (one.isnan() & other.isnan()) if is_inexact(one.dtype) else equal


def is_subnormal(tensor: Tensor) -> Tensor:
    """In the fp32 in which kernels compute; many devices take such a value for zero."""
    if tensor.dtype not in (torch.float32, torch.bfloat16):
        return tensor.new_zeros((), dtype=torch.bool)
    return (tensor.abs() < SMALLEST_NORMAL) & (tensor != 0)


def all_finite(tensor: Tensor) -> bool:
    if not is_inexact(tensor.dtype):
        return True
    return bool((tensor.float() if tensor.element_size() == 1 else tensor).isfinite().all())
