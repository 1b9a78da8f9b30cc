"""Splits the tensors of an attention call into sequences, and computes their masks."""

from itertools import pairwise

import torch
from torch import Tensor

_CAUSAL_FROM_START, _BAND = 2, 4
CAUSAL_MASK_SIZE = 2048


def split_sequences(tensor: Tensor, layout: str, width: int, ends: Tensor | list[int] | None = None) -> list[Tensor]:
    """Return a view of each sequence, as [heads, tokens, width]."""
    if layout == "TND":
        listed = ends.tolist() if isinstance(ends, Tensor) else ends or []
        return [tensor[start:end].transpose(0, 1) for start, end in pairwise([0, *listed])]
    if "H" in layout:
        tensor, layout = tensor.unflatten(-1, (-1, width)), layout.replace("H", "ND")
    return list(tensor.permute(*(layout.index(axis) for axis in "BNSD")))


def head_width(query: Tensor, layout: str, heads: int) -> int:
    """Return the number of elements in one head."""
    return query.shape[-1] // heads if "H" in layout else query.shape[-1]


def masked_positions(
    mask: Tensor | None, batch: int, queries: int, keys: int, sparse_mode: int, before: int, after: int
) -> Tensor | None:
    """Return which keys each query of one sequence may not see, or None if there is no mask."""
    if mask is None:
        return None
    if sparse_mode < _CAUSAL_FROM_START:
        return (mask if mask.dim() == 2 else mask[batch % len(mask)])[..., :queries, :keys] != 0
    if sparse_mode > _BAND or mask.shape != (CAUSAL_MASK_SIZE, CAUSAL_MASK_SIZE):
        raise NotImplementedError(
            f"sparse modes are simulated up to 4, and from 2 take a {CAUSAL_MASK_SIZE}-square mask"
        )

    def beyond(distance: Tensor) -> Tensor:
        """Read the mask at this distance from its diagonal, as the chip does for each tile."""
        return mask[(-distance).clamp(0, CAUSAL_MASK_SIZE - 1), distance.clamp(0, CAUSAL_MASK_SIZE - 1)] != 0

    ahead = torch.arange(keys) - torch.arange(queries)[:, None]
    ahead -= 0 if sparse_mode == _CAUSAL_FROM_START else keys - queries
    return beyond(ahead - after) | beyond(-ahead - before) if sparse_mode == _BAND else beyond(ahead)
