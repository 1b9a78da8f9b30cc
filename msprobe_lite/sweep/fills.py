"""The values of generated tensors."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from msprobe_lite.sweep.cases import Case, Fill, Operand, Shape

# Where a formula changes, or a usual way to compute it does. Each stands for its negative too.
_BREAKPOINTS = {
    "hardswish hardsigmoid": (3.0,),
    "relu6": (6.0,),
    "hardshrink softshrink": (0.5,),
    "softplus mish": (20.0,),
    "round": (0.5, 1.5, 2.5),
    "sin cos tan": (math.pi / 2, math.pi),
    # Beyond these, exp overflows in fp16 and in fp32.
    "exp expm1 sigmoid silu logsigmoid sinh cosh tanh elu softmax log_softmax": (11.09, 88.72),
}
_NON_FINITE = (math.inf, -math.inf, math.nan, 0.0, 1.0, -1.0)
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def normal(scale: float = 1.0) -> Fill:
    def fill(shape: Shape, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
        if dtype == torch.bool:
            return mask(shape, dtype, generator)
        if dtype.is_floating_point or dtype.is_complex:
            drawn = dtype if dtype.is_complex or dtype == torch.float64 else torch.float32
            return torch.randn(shape, dtype=drawn, generator=generator).mul_(scale)
        return torch.randint(-9 if dtype.is_signed else 0, 10, shape, dtype=dtype, generator=generator)

    return fill


def uniform(low: float, high: float) -> Fill:
    """Integers stay below `high`."""

    def fill(shape: Shape, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
        if dtype.is_floating_point or dtype.is_complex:
            return torch.empty(shape).uniform_(low, high, generator=generator)
        return torch.randint(math.ceil(low), max(math.ceil(high), math.ceil(low) + 1), shape, generator=generator)

    return fill


def mask(shape: Shape, _dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    return torch.randint(2, shape, dtype=torch.bool, generator=generator)


def probabilities(shape: Shape, _dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=generator).softmax(-1)


def repeating(values: Tensor) -> Fill:
    """These values if the shape is theirs, and otherwise as many of them in turn as it takes."""

    def fill(shape: Shape, _dtype: torch.dtype, _generator: torch.Generator) -> Tensor:
        count = math.prod(shape)
        return values.reshape(-1).repeat(-(-count // max(values.numel(), 1)))[:count].reshape(shape)

    return fill


def edges(points: Iterable[float], dtype: torch.dtype) -> Tensor:
    """The points, 1, their negatives and the neighbours of all those; zeros, subnormals, and a large number."""
    limits = torch.finfo(dtype)
    # Any larger, and whether a product or a sum overflows on the way would depend on the order of its terms.
    large = math.sqrt(limits.max) / 2
    centres = torch.tensor(sorted({1.0, *map(abs, points)}), dtype=torch.float64).to(dtype)
    bits = centres[(centres.double() > 0) & (centres.double() < limits.max)].view(_BITS[dtype.itemsize])
    around = torch.cat([bits - 1, bits, bits + 1]).view(dtype).double()
    extremes = [0.0, limits.tiny * limits.eps, limits.tiny * (1 - limits.eps), limits.tiny, large]
    positive = torch.cat([around, torch.tensor(extremes, dtype=torch.float64)])
    return torch.cat([positive, -positive])


def breakpoints(case: Case) -> list[float]:
    """A number among the arguments is often one, as the bounds of `clamp` are."""
    name = case.name.rpartition(".")[2].strip("_").removesuffix("_backward")
    known = [point for names, points in _BREAKPOINTS.items() if name in names.split() for point in points]
    given = [leaf for leaf in tree_flatten((case.args, case.kwargs))[0] if type(leaf) in (int, float)]
    return known + [float(number) for number in given if math.isfinite(number)]


def with_special_values(case: Case, *, reshapes: bool) -> list[Case]:
    """Two cases, since a NaN would hide the rest of a sum. If it `reshapes`, two operands meet in every pair."""
    floats = [position for position, operand in enumerate(case.operands) if operand.dtype.is_floating_point]
    if not floats:
        return []
    chosen, points = floats[: 2 if reshapes else 1], breakpoints(case)
    finite = [edges(points, case.operands[position].dtype) for position in chosen]
    others = [torch.tensor(_NON_FINITE)] * len(chosen)
    kinds = (("edge values", finite), ("inf and NaN", others))
    return [_holding(case, chosen, values, variant, reshapes) for variant, values in kinds]


def _holding(case: Case, chosen: list[int], values: Sequence[Tensor], variant: str, reshapes: bool) -> Case:
    rows = len(values[-1]) if len(values) > 1 else 1
    shape = (rows, len(values[0]))
    fills = dict(zip(chosen, [values[0], values[-1].repeat_interleave(shape[1])], strict=False))

    def change(position: int, operand: Operand) -> Operand:
        operand = replace(operand, shape=shape, strides=None, offset=0) if reshapes else operand
        return replace(operand, fill=repeating(fills[position])) if position in fills else operand

    return case.with_operands(change, variant)
