"""Generates the values of a case's tensors: random ones, given ones, and special ones that often break kernels."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.records.call import stored_shape
from msprobe_lite.sweep.cases import Case, Operand, Shape, TensorGenerator

_INF_AND_NAN_VALUES = (math.inf, -math.inf, math.nan, 0.0, 1.0, -1.0)
_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def normal(scale: float = 1.0) -> TensorGenerator:
    """Return a generator of normal values with that standard deviation. For integers it gives single digits."""

    def generate(shape: Shape, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
        if dtype == torch.bool:
            return mask(shape, dtype, generator)
        if dtype.is_floating_point or dtype.is_complex:
            drawn_dtype = dtype if dtype.is_complex or dtype == torch.float64 else torch.float32
            return torch.randn(shape, dtype=drawn_dtype, generator=generator).mul_(scale)
        return torch.randint(-9 if dtype.is_signed else 0, 10, shape, dtype=dtype, generator=generator)

    return generate


def uniform(low: float, high: float) -> TensorGenerator:
    """Return a generator of uniform values. Integers stay below `high`, so they can serve as indices."""

    def generate(shape: Shape, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
        if dtype.is_floating_point or dtype.is_complex:
            return torch.empty(shape).uniform_(low, high, generator=generator)
        return torch.randint(math.ceil(low), max(math.ceil(high), math.ceil(low) + 1), shape, generator=generator)

    return generate


def mask(shape: Shape, _dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Return random booleans, about half of them true."""
    return torch.randint(2, shape, dtype=torch.bool, generator=generator)


def probabilities(shape: Shape, _dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Return positive values that add up to 1 along the last axis."""
    return torch.randn(shape, generator=generator).softmax(-1)


def repeating(values: Tensor) -> TensorGenerator:
    """Return a generator that repeats these values until the shape is full."""

    def generate(shape: Shape, _dtype: torch.dtype, _generator: torch.Generator) -> Tensor:
        count = math.prod(shape)
        repeats = -(-count // max(values.numel(), 1))
        return values.reshape(-1).repeat(repeats)[:count].reshape(shape)

    return generate


def as_operand(value: Any) -> Any:
    """Return an operand with the values and strides of a dense CPU tensor. Any other value is returned as it is."""
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        return value
    shape, strides = tuple(value.shape), value.stride()
    stored = value.detach().as_strided(stored_shape(shape, strides), strides).resolve_conj()
    return Operand(shape, value.dtype, repeating(stored), value.requires_grad, strides)


def edge_values(points: Iterable[float], dtype: torch.dtype) -> Tensor:
    """Return the values at which a kernel in this dtype is most likely to be wrong, each with both signs.

    They are 1 and the points with their nearest neighbours in the dtype, zero, subnormals, and a large number.
    """
    limits = torch.finfo(dtype)
    # With a larger number, the order of the terms would decide whether a product or a sum overflows.
    large = math.sqrt(limits.max) / 2
    centres = torch.tensor(sorted({1.0, *map(abs, points)}), dtype=torch.float64).to(dtype)
    bits = centres[(centres.double() > 0) & (centres.double() < limits.max)].view(_INTEGER_OF_SIZE[dtype.itemsize])
    with_neighbours = torch.cat([bits - 1, bits, bits + 1]).view(dtype).double()
    extremes = [0.0, limits.tiny * limits.eps, limits.tiny * (1 - limits.eps), limits.tiny, large]
    positive = torch.cat([with_neighbours, torch.tensor(extremes, dtype=torch.float64)])
    return torch.cat([positive, -positive])


def special_value_cases(case: Case, *, may_reshape: bool) -> list[Case]:
    """Return the case with edge values, and with infinities and NaNs. They are apart because a NaN hides other errors.

    With `may_reshape`, the first two floating-point operands get every pair of the values. Otherwise the shapes stay,
    and only the first gets them.
    """
    floats = [position for position, operand in enumerate(case.operands) if operand.dtype.is_floating_point]
    if not floats:
        return []
    positions, points = floats[: 2 if may_reshape else 1], _breakpoints(case)
    variants = {
        "edge values": [edge_values(points, case.operands[position].dtype) for position in positions],
        "inf and NaN": [torch.tensor(_INF_AND_NAN_VALUES)] * len(positions),
    }
    return [_with_values(case, positions, values, variant, may_reshape) for variant, values in variants.items()]


def _breakpoints(case: Case) -> list[float]:
    """Return the inputs at which the formula changes. A number among the arguments often is one, as in `clamp`."""
    numbers = [float(leaf) for leaf in case.leaves if type(leaf) in (int, float) and math.isfinite(leaf)]
    return [*case.spec.breakpoints, *numbers]


def _with_values(case: Case, positions: list[int], values: Sequence[Tensor], variant: str, may_reshape: bool) -> Case:
    """Put the first operand's values along the columns, and the second operand's along the rows."""
    shape = (len(values[1]) if len(values) > 1 else 1, len(values[0]))
    by_position = dict(zip(positions, [values[0], values[-1].repeat_interleave(shape[1])], strict=False))

    def change(position: int, operand: Operand) -> Operand:
        operand = replace(operand, shape=shape, strides=None, offset=0) if may_reshape else operand
        return replace(operand, generate=repeating(by_position[position])) if position in by_position else operand

    return case.map_operands(change, variant)
