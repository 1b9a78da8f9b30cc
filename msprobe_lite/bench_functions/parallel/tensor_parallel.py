"""Computes the matmuls of tensor parallelism that are fused with a collective. They need the calls of all ranks."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.bench_functions.parallel.group import members_of, require_only
from msprobe_lite.bench_functions.quantization.quantized_matmul import MX_SETTINGS, scaled_matmul
from msprobe_lite.bench_functions.results import Copied, NotModelled, Unspecified

# These choose an algorithm, or the dtype of the output.
_IGNORED = ("comm_turn", "comm_mode", "output_dtype", "y_dtype")
_ALLOWED: dict[str, Any] = {"reduce_op": ["sum"], "block_size": [0], "amax_output": [False], **MX_SETTINGS}


def mm_reduce_scatter(
    input: Tensor,
    x2: Tensor,
    hcom: str,
    world_size: int,
    bias: Tensor | None = None,
    x1_scale: Tensor | None = None,
    x2_scale: Tensor | None = None,
    **others: Any,
) -> Tensor:
    """Sum the ranks' products of floats, int8 or fp8, and keep this rank's share of the rows."""
    members, place = members_of(others, world_size, input=input, x2=x2, x1_scale=x1_scale, x2_scale=x2_scale)
    require_only(others, _IGNORED, **_ALLOWED)
    _require_no_bias(bias)

    def product(member: SimpleNamespace) -> Tensor:
        rows, scale = member.input.chunk(world_size)[place], member.x1_scale
        scale = scale if scale is None or scale.numel() == 1 else scale.chunk(world_size)[place]
        return scaled_matmul(rows, member.x2, scale, member.x2_scale)

    return torch.stack([product(member) for member in members]).sum(0)


def all_gather_mm(
    input: Tensor,
    x2: Tensor,
    hcom: str,
    world_size: int,
    bias: Tensor | None = None,
    x1_scale: Tensor | None = None,
    x2_scale: Tensor | None = None,
    gather_output: bool = True,
    **others: Any,
) -> tuple[Tensor, Copied | Unspecified]:
    """Multiply the rows of all ranks by this rank's matrix, in floats, int8 or fp8, and return those rows too."""
    members, _ = members_of(others, world_size, input=input, x1_scale=x1_scale)
    require_only(others, _IGNORED, gather_index=[0], **_ALLOWED)
    _require_no_bias(bias)
    if x1_scale is not None and x1_scale.numel() < len(input) and any(each.x1_scale != x1_scale for each in members):
        raise NotModelled("the reference does not model one `x1_scale` for each rank, if they differ")
    output = torch.cat([scaled_matmul(each.input, x2, each.x1_scale, x2_scale) for each in members])
    return output, Copied(torch.cat([each.input for each in members])) if gather_output else Unspecified()


def mm_all_reduce(
    x1: Tensor,
    x2: Tensor,
    hcom: str,
    bias: Tensor | None = None,
    x3: Tensor | None = None,
    dequant_scale: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    **others: Any,
) -> Tensor:
    """Sum the ranks' products of floats or int8. Each rank first adds its own `x3`, and to floats its own bias."""
    scales = {"dequant_scale": dequant_scale, "pertoken_scale": pertoken_scale}
    members, _ = members_of(others, None, x1=x1, x2=x2, bias=bias, x3=x3, **scales)
    require_only(others, _IGNORED, reduce_op=["sum"], antiquant_group_size=[0], comm_quant_mode=[0])
    if bias is not None and dequant_scale is not None:
        raise NotModelled("the reference does not model `bias` together with `dequant_scale`")

    def term(member: SimpleNamespace) -> Tensor:
        product = scaled_matmul(member.x1.flatten(0, -2), member.x2, member.pertoken_scale, member.dequant_scale)
        return sum((each for each in (member.bias, member.x3) if each is not None), product.view(*x1.shape[:-1], -1))

    return torch.stack([term(member) for member in members]).sum(0)


def _require_no_bias(bias: Tensor | None) -> None:
    # The kernels are documented to take only zeros.
    if bias is not None and bias.any():
        raise NotModelled("the reference does not model a `bias` that is not zero")
