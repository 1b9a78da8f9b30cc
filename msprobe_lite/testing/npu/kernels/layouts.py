"""Where each sequence of an attention call lies, and what its mask hides."""

from itertools import pairwise

import torch
from torch import Tensor

_CAUSAL_FROM_START, _BAND = 2, 4
TRIANGLE = 2048


def sequences(tensor: Tensor, layout: str, width: int, ends: Tensor | list[int] | None = None) -> list[Tensor]:
    """Views, each [heads, tokens, width]."""
    if layout == "TND":
        listed = ends.tolist() if isinstance(ends, Tensor) else ends or []
        return [tensor[start:end].transpose(0, 1) for start, end in pairwise([0, *listed])]
    if "H" in layout:
        tensor, layout = tensor.unflatten(-1, (-1, width)), layout.replace("H", "ND")
    return list(tensor.permute(*(layout.index(axis) for axis in "BNSD")))


def head_width(query: Tensor, layout: str, heads: int) -> int:
    return query.shape[-1] // heads if "H" in layout else query.shape[-1]


def hidden_by(
    mask: Tensor | None, batch: int, queries: int, keys: int, sparse_mode: int, before: int, after: int
) -> Tensor | None:
    if mask is None:
        return None
    if sparse_mode < _CAUSAL_FROM_START:
        return (mask if mask.dim() == 2 else mask[batch % len(mask)])[..., :queries, :keys] != 0
    if sparse_mode > _BAND or mask.shape != (TRIANGLE, TRIANGLE):
        raise NotImplementedError(f"sparse modes are simulated up to 4, and from 2 take a {TRIANGLE}-square mask")

    def beyond(distance: Tensor) -> Tensor:
        """The chip reads each tile's mask from the place in the triangle that is as far from the diagonal."""
        return mask[(-distance).clamp(0, TRIANGLE - 1), distance.clamp(0, TRIANGLE - 1)] != 0

    ahead = torch.arange(keys) - torch.arange(queries)[:, None]
    ahead -= 0 if sparse_mode == _CAUSAL_FROM_START else keys - queries
    return beyond(ahead - after) | beyond(-ahead - before) if sparse_mode == _BAND else beyond(ahead)
