"""Properties of floating-point dtypes, and tensor helpers that work for every dtype, fp8 and complex included."""

from functools import cache

import torch
from torch import Tensor

from msprobe_lite.records.call import torch_name
from msprobe_lite.util.precision import SMALLEST_NORMAL

# In torch 2.1, each call of `dtype.to_real` or `dtype.to_complex` loses a reference, and the process soon crashes.
_REAL_DTYPES = {torch.complex32: torch.float16, torch.complex64: torch.float32, torch.complex128: torch.float64}
_EXPONENT_BITS = 0x7FF << 52


def is_float_or_complex(dtype: torch.dtype) -> bool:
    """Return whether arithmetic in this dtype rounds."""
    return dtype.is_floating_point or dtype.is_complex


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of a complex dtype's two parts. Any other dtype is returned as it is."""
    return _REAL_DTYPES.get(dtype, dtype)


@cache
def is_low_precision(dtype: torch.dtype) -> bool:
    """Return whether this is a floating or complex dtype with fewer bits than fp32."""
    return is_float_or_complex(dtype) and real_dtype(dtype).itemsize < 4


@cache
def epsilon(dtype: torch.dtype) -> float:
    """Return the distance from 1 to the next larger value."""
    # finfo is wrong for this dtype, which has two fraction bits as float8_e5m2 does.
    return 0.25 if torch_name(dtype) == "float8_e5m2fnuz" else torch.finfo(real_dtype(dtype)).eps


def unit_roundoff(dtype: torch.dtype) -> float:
    """Return the largest relative error of one rounding."""
    return epsilon(dtype) / 2


@cache
def max_finite(dtype: torch.dtype) -> float:
    """Return the largest finite value, of one part if the dtype is complex."""
    return torch.finfo(real_dtype(dtype)).max


def ulp(magnitude: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the distance between neighbouring values of `dtype` at each fp64 magnitude."""
    tiny = torch.finfo(real_dtype(dtype)).tiny
    spacing = magnitude.clamp(tiny, max_finite(dtype))
    spacing.view(torch.int64).bitwise_and_(_EXPONENT_BITS)
    return spacing.mul_(epsilon(dtype))


def to_fp64(tensor: Tensor) -> Tensor:
    """Cast a floating tensor to float64 and a complex one to complex128. Any other is returned as it is."""
    dtype = tensor.dtype
    return tensor.double() if dtype.is_floating_point else tensor.to(torch.complex128) if dtype.is_complex else tensor


def round_to(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Round to the nearest values of `dtype`, and return them in fp64."""
    return to_fp64(tensor.to(dtype=dtype))


def equal_nan(one: Tensor, other: Tensor) -> Tensor:
    """Compare elementwise, with NaN equal to NaN."""
    if one.dtype != other.dtype or one.element_size() == 1:
        one, other = to_fp64(one), to_fp64(other)
    equal = one == other
    return equal | (one.isnan() & other.isnan()) if is_float_or_complex(one.dtype) else equal


def is_subnormal(tensor: Tensor) -> Tensor:
    """Return where the values are subnormal in fp32. Many devices read those as zero."""
    if tensor.dtype not in (torch.float32, torch.bfloat16):
        return tensor.new_zeros((), dtype=torch.bool)
    return (tensor.abs() < SMALLEST_NORMAL["float32"]) & (tensor != 0)


def all_finite(tensor: Tensor) -> bool:
    """Return whether the tensor has no NaN and no infinity."""
    if not is_float_or_complex(tensor.dtype):
        return True
    return bool((tensor.float() if tensor.element_size() == 1 else tensor).isfinite().all())
