"""Simulates FRACTAL_NZ, a private memory format: each matrix is padded to whole tiles, stored column by column."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

NCHW, ND, FRACTAL_NZ = 0, 2, 29
_TILE = 16


@dataclass(frozen=True)
class Tiling:
    """The logical shape and dtype of a tensor in FRACTAL_NZ."""

    shape: torch.Size
    dtype: torch.dtype

    def to_tiles(self, values: Tensor) -> Tensor:
        """Return the values as a flat tensor in FRACTAL_NZ order."""
        rows, columns = self.shape[-2:]
        padded = pad(values, (0, -columns % _TILE, 0, -rows % _TILE))
        return torch.unflatten(padded, -1, (-1, _TILE)).transpose(-2, -3).contiguous().flatten()

    def from_tiles(self, tiles: Tensor) -> Tensor:
        """Return the values in their logical order, without the padding."""
        *batch, rows, columns = self.shape
        padded = tiles.view(*batch, -1, rows + -rows % _TILE, _TILE).transpose(-2, -3).flatten(-2)
        return padded[..., :rows, :columns].clone(memory_format=torch.contiguous_format)
