"""Tells the real rows of a server's batch from those that pad it, which hold stale values."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from msprobe_lite.capture.composites import are_plain
from msprobe_lite.capture.torch_compat.state import no_modes
from msprobe_lite.records.call import padded_dim


@dataclass(frozen=True)
class Padding:
    """A batch of `real` tokens that runs as one of `padded` tokens."""

    real: int
    padded: int

    @classmethod
    def of(cls, tokens: int, rows: int) -> "Padding | None":
        """Return the padding of a batch that runs with this many rows, or None if it has none."""
        return cls(tokens, rows) if 0 < tokens < rows else None

    def cut(self, values: Any) -> Any:
        """Return the nested values with a view of its real rows for each tensor that has the padded ones."""
        with no_modes():
            return tree_map_only(Tensor, self._real_rows, values)

    def _real_rows(self, tensor: Tensor) -> Tensor:
        dim = padded_dim(tensor.shape, self.padded) if are_plain([tensor]) else None
        return tensor if dim is None else tensor.detach().narrow(dim, 0, self.real)


def rows_of(inputs: list[Tensor]) -> int:
    """Return the number of rows that a model is given, from its flat list of token ids or positions, or else 0."""
    with torch._C.DisableTorchFunction():
        return next((len(each) for each in inputs if each.dim() == 1 and each.dtype in (torch.int32, torch.int64)), 0)
