"""Rounds values to integers, and reads the dtype codes and packed forms that quantising operators share."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from msprobe_lite.bench_functions.results import NotModelled, PartialOutput

# Newer schemas pass a ScalarType as its code. The quantised types are stored as plain integers.
INTEGER_DTYPES: dict[object, torch.dtype] = {
    **dict.fromkeys([0, 13, torch.uint8, torch.quint8], torch.uint8),
    **dict.fromkeys([1, 12, torch.int8, torch.qint8], torch.int8),
    **dict.fromkeys([3, 14, torch.int32, torch.qint32], torch.int32),
}
INT4_PER_WORD = 8
# The argument by which a slice of some columns is given the largest magnitude of each whole row.
ROW_MAXIMA = "row_maxima"


@dataclass(frozen=True, kw_only=True)
class Rounded(PartialOutput):
    """Integers that were rounded from computed values. Near a tie, either neighbour is correct.

    Attributes:
        exact: The values after saturation and before rounding, in fp64.
        term: What was computed, before an offset was added. A wrong scale moves the result in proportion to it.
        size: The sum of the magnitudes of what was added up. Rounding errors are relative to it.
        has_row_scales: Whether each row has a computed scale, whose error all its elements share.
    """

    exact: Tensor
    term: Tensor
    size: Tensor
    has_row_scales: bool = False


def round_to_integer(
    dtype: torch.dtype, term: Tensor, offset: Tensor | None = None, *, addend: Tensor | None = None
) -> Rounded:
    """Round `term + offset` and saturate it. Pass a part of the term that may cancel the rest as `addend`."""
    limits, size = torch.iinfo(dtype), term.abs()
    if addend is not None:
        term, size = term + addend, size + addend.abs()
    shift = term.new_zeros(()) if offset is None else offset
    exact = (term + shift).double().clamp(limits.min, limits.max)
    nearest, size = exact.nan_to_num(0).round().to(dtype), size.clamp(max=2.0**limits.bits) + shift.abs()
    return Rounded(nearest, ignored=exact.isnan(), exact=exact, term=term, size=size)


def quantize_rows(
    values: Tensor, bias: Tensor | None = None, *, maxima: Tensor | None = None
) -> tuple[Rounded, PartialOutput]:
    """Quantise each row of `values + bias` symmetrically to int8, and return the rows and their scales."""
    maxima = (values if bias is None else values + bias).abs().amax(-1) if maxima is None else maxima
    scale = maxima[..., None] / 127
    rows = round_to_integer(torch.int8, values / scale, addend=None if bias is None else bias / scale)
    return replace(rows, has_row_scales=True), row_scales(scale[..., 0])


def row_scales(scale: Tensor) -> PartialOutput:
    """Return the expected scales. A row of zeros may have any finite scale, and some kernels give it 1."""

    def zero_where_free(got: Tensor) -> Tensor:
        return got.masked_fill((scale == 0).to(got.device) & got.isfinite(), 0) if got.shape == scale.shape else got

    return PartialOutput(scale, zero_where_free, shape=tuple(scale.shape))


def require_int8(**dtypes: int | torch.dtype | None) -> None:
    """Raise `NotModelled` unless each of these arguments is None or names int8."""
    for name, dtype in dtypes.items():
        if dtype is not None and INTEGER_DTYPES.get(dtype) != torch.int8:
            raise NotModelled(f"the reference does not model `{name}` = {dtype}")


def unpack_int4(words: Tensor, dim: int = -1) -> Tensor:
    """Return the eight signed 4-bit values of each int32 along `dim`. The first is in the lowest bits."""
    shifts = torch.arange(0, 32, 4, device=words.device)
    nibbles = (words.movedim(dim, -1)[..., None] >> shifts) & 15
    return ((nibbles ^ 8) - 8).flatten(-2).movedim(-1, dim).to(torch.int8)
