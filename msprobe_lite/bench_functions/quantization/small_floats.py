"""Rounds values to the 8-bit and 4-bit floats of the Ascend 950, and applies the scales of such operands.

These outputs are compared as bytes. A bound of two ulps would hide almost any fault in a float of three bits.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from msprobe_lite.bench_functions.results import NotModelled, PartialOutput

# A microscaling (MX) scale is a power of two, stored as its exponent plus 127. It serves a block of 32 values.
MX_BLOCK, MX_BIAS, MX_SCALE_CODE = 32, 127, 293


class SmallFloat(NamedTuple):
    """A floating-point format with a sign bit and subnormal values."""

    bits: int
    fraction_bits: int
    # Those of its smallest and its largest normal value.
    min_exponent: int
    max_exponent: int
    largest: float

    @property
    def per_byte(self) -> int:
        """How many values a byte holds. The first is in the lowest bits."""
        return 8 // self.bits


E4M3, E5M2 = SmallFloat(8, 3, -6, 8, 448.0), SmallFloat(8, 2, -14, 15, 57344.0)
E2M1, E1M2 = SmallFloat(4, 1, 0, 2, 6.0), SmallFloat(4, 2, 0, 0, 1.75)
# By torch's codes for dtypes, and by torch_npu's own.
SMALL_FLOATS = {23: E5M2, 24: E4M3, 291: E5M2, 292: E4M3, 296: E2M1, 297: E1M2}
_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "rint": torch.round,
    "floor": torch.floor,
    "round": lambda values: (values.abs() + 0.5).floor() * values.sign(),
}


def small_float(dst_type: int) -> SmallFloat:
    """Return the format that this code names."""
    if dst_type not in SMALL_FLOATS:
        raise NotModelled(f"the reference does not model `dst_type` = {dst_type}")
    return SMALL_FLOATS[dst_type]


def floor_log2(values: Tensor) -> Tensor:
    """Return the exponent of each positive value, exactly."""
    return torch.frexp(values).exponent.double() - 1


def round_to_bytes(
    values: Tensor, target: SmallFloat, round_mode: str, margin: Tensor | float, ignored: Tensor
) -> PartialOutput:
    """Round and saturate the values, and return their bytes. A kernel's own values may be off by `margin`."""
    if round_mode not in _ROUNDINGS:
        raise NotModelled(f"the reference does not model `round_mode` = {round_mode!r}")
    values = values.double()
    lowest, nearest, highest = (_ordinals(values + side * margin, target, round_mode) for side in (-1, 0, 1))
    sign_bit = 1 << target.bits - 1
    expected = _packed(nearest.abs() + sign_bit * (nearest < 0), target)

    def resolve_ties(got: Tensor) -> Tensor:
        if got.shape != expected.shape or got.element_size() != 1:
            return got
        stored = got.view(torch.uint8).to(expected.device)
        codes = stored.int() if target.per_byte == 1 else torch.stack([stored & 15, stored >> 4], -1).flatten(-2).int()
        ordinals = torch.where(codes < sign_bit, codes, sign_bit - codes)  # both zeros give 0
        is_wrong = ((ordinals < lowest) | (ordinals > highest)) & ~ignored
        return torch.where(_any_in_byte(is_wrong, target), stored, expected).to(got.device)

    return PartialOutput(expected, resolve_ties, ~_any_in_byte(~ignored, target), tuple(expected.shape))


def _ordinals(values: Tensor, target: SmallFloat, round_mode: str) -> Tensor:
    """Round, and number the format's values in order from 0. A magnitude's number is also its bits."""
    values = values.nan_to_num(0).clamp(-target.largest, target.largest)
    exponent = floor_log2(values.abs().clamp(min=2.0**target.min_exponent))
    steps = _ROUNDINGS[round_mode](values / (exponent - target.fraction_bits).exp2())
    return (steps + values.sign() * (exponent - target.min_exponent) * (1 << target.fraction_bits)).int()


def _packed(codes: Tensor, target: SmallFloat) -> Tensor:
    return (codes if target.per_byte == 1 else codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)


def _any_in_byte(mask: Tensor, target: SmallFloat) -> Tensor:
    return mask if target.per_byte == 1 else mask[..., ::2] | mask[..., 1::2]


def block_maxima(values: Tensor, size: int, dim: int) -> Tensor:
    """Return the largest magnitude in each block of `size` along `dim`. The last block may be shorter."""
    padded = functional.pad(values.abs().movedim(dim, -1), (0, -values.shape[dim] % size))
    return torch.unflatten(padded, -1, (-1, size)).amax(-1).movedim(-1, dim)


def for_each_element(of_blocks: Tensor, size: int, dim: int, length: int) -> Tensor:
    """Repeat each block's entry along `dim` for the elements of that block."""
    return of_blocks.repeat_interleave(size, dim).narrow(dim, 0, length)


def mx_scaled(operand: Tensor, scale: Tensor, dim: int) -> Tensor:
    """Multiply an fp8 operand by its MX scales along `dim`, which is -1 or -2. The scales of two blocks come last."""
    dim += operand.dim()
    pairs = -(-operand.shape[dim] // (2 * MX_BLOCK))
    if not operand.is_floating_point() or scale.shape != (*operand.shape[:dim], pairs, *operand.shape[dim + 1 :], 2):
        raise NotModelled("the reference models MX scales only for fp8 operands, in pairs for blocks of 32")
    if not scale.is_floating_point():
        exponents = scale.view(torch.uint8).double()
        scale = (exponents - MX_BIAS).exp2().masked_fill(exponents == 255, torch.nan)
    factors = for_each_element(scale.movedim(-1, dim + 1).flatten(dim, dim + 1), MX_BLOCK, dim, operand.shape[dim])
    return (operand.double() * factors).to(operand.dtype)
