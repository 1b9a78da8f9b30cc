"""Makes the quantised operands of sample inputs."""

from typing import Any

import torch
from torch import Tensor

from msprobe_lite.bench_functions.quantization.small_floats import MX_BIAS, MX_BLOCK, MX_SCALE_CODE
from msprobe_lite.operators.samples import SampleMaker

# The codes by which torch_npu's schemas name dtypes.
INT32, FLOAT16, BFLOAT16 = 3, 5, 15


def int8(make: SampleMaker, *shape: int) -> Tensor:
    """Return values from the whole range of int8."""
    return make.integers(128, shape, torch.int8, start=-128)


def int4_words(make: SampleMaker, *shape: int) -> Tensor:
    """Return int32 values, each of which holds eight int4 values."""
    return make.integers(2**31 - 1, shape, torch.int32, start=-(2**31))


def scales(make: SampleMaker, *shape: int) -> Tensor:
    """Return scales that bring int8 values near 1, in at least fp32."""
    return make.positive(*shape).contiguous().to(make.statistic_dtype) / 128


def packed_scales(make: SampleMaker, *shape: int) -> Tensor:
    """Return scales that bring the sums of an int8 matmul back to int8, as `npu_trans_quant_param` packs them."""
    return (scales(make, *shape) / 16).float().view(torch.int32).long() >> 13 << 13 | 1 << 46


def output_code(make: SampleMaker) -> int:
    """Return the code of the 16-bit dtype that goes with the samples' dtype."""
    return FLOAT16 if make.dtype == torch.float16 else BFLOAT16


def mx_operands(make: SampleMaker, rows: int, inner: int, columns: int) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Return two fp8 matrices, and the keywords that give them MX scales."""
    left, right = (make.contiguous(*shape).to(torch.float8_e4m3fn) for shape in ((rows, inner), (inner, columns)))
    pairs, settings = inner // (2 * MX_BLOCK), dict[str, Any](group_sizes=[1, 1, MX_BLOCK])
    for name, shape in (("x1_scale", (rows, pairs, 2)), ("x2_scale", (pairs, columns, 2))):
        settings |= {name: make.integers(MX_BIAS + 1, shape, torch.uint8, MX_BIAS - 3), f"{name}_dtype": MX_SCALE_CODE}
    return left, right, settings
