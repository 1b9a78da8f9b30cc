"""Recovers the dropout mask that an attention kernel has applied, for a whole call or for one slice.

The call's backward kernel is run with the call's seed and offset, on tensors that make every weight 1. The gradient of
the values then shows the mask of each query row whose incoming gradient is one-hot, and the gradient of the queries
shows that of each key column whose key is one-hot. One run shows as many rows or columns as a head is wide.

It uses no generator, writes none of the call's tensors, and does not wait for the device.
"""

import math

import torch
from torch import Tensor

from msprobe_lite.capture import devices
from msprobe_lite.capture.torch_compat.versions import device_module
from msprobe_lite.operators.attention.probes import MaskProbe
from msprobe_lite.operators.slicing.gather import expand_blocks, gather
from msprobe_lite.operators.slicing.plan import Indices, require
from msprobe_lite.operators.slicing.rules.tokens import BATCH, GROUP, HEAD, KEY_TOKEN, QUERY_TOKEN

# A recovery that needs more of the device's memory than this is made only if it needs at most half of what is free.
MAX_BYTES = 384 << 20
# The values and the incoming gradient of a run that shows columns. In fp16, its square is a normal number, and no sum
# of it over the queries overflows. An overflow could set a flag that the loss scaler reads.
_CONSTANT = 2.0**-7


class MaskRecovery:
    """Recovers parts of one call's mask.

    Raises:
        NotSliceable: The call's output has the wrong shape, or the device has too little free memory.
    """

    def __init__(self, probe: MaskProbe) -> None:
        self._probe, self._device = probe, probe.query.device
        *rows, self._width = probe.by_head(probe.query).shape
        _, self._heads, self._queries = rows
        _, key_heads, self._keys, self._value_width = probe.by_head(probe.value, of_keys=True).shape
        self._group = self._heads // key_heads
        require(probe.by_head(probe.output).shape == (*rows, self._value_width) and self._keys and all(rows))
        # Two constant inputs and a one-hot one, and the three gradients.
        elements = 3 * probe.elements + sum(each.numel() for each in (probe.query, probe.key, probe.value))
        needed = elements * probe.query.element_size() + probe.workspace_bytes
        require(needed <= MAX_BYTES or needed <= _free_bytes(self._device) // 2)
        self._zeros = self._filled(0)
        self._query, self._output = (
            probe.view(self._zeros, probe.query, is_query=True),
            probe.view(self._zeros, probe.output),
        )

    def kept_weights(self, indices: Indices) -> Tensor:
        """Return the mask as [batch, heads, queries, keys], for the slice with these indices.

        A weight that the call hides from its query may read as dropped.
        """
        heads = expand_blocks(indices[GROUP], self._group) if GROUP in indices else indices.get(HEAD)
        batch, rows, columns = (indices.get(axis) for axis in (BATCH, QUERY_TOKEN, KEY_TOKEN))
        if columns is None and sum(map(bool, lengths := self._probe.key_lengths)) > 1:
            # The keys count from the start of each packed sequence, so one run shows a few columns of them all.
            unused = self._keys - sum(lengths)
            positions = torch.cat([self._all(length) for length in (*lengths, unused)])
            return self._from_columns(batch, heads, rows, self._all(max(lengths)), positions)
        row_count = self._queries if rows is None else len(rows)
        if self._group > 1:
            row_count *= self._heads if heads is None else len(heads)
        column_count = self._keys if columns is None else len(columns)
        if math.ceil(row_count / self._value_width) <= math.ceil(column_count / self._width):
            return self._from_rows(batch, heads, self._all(self._queries) if rows is None else rows, columns)
        positions = self._all(self._keys)
        return self._from_columns(batch, heads, rows, positions if columns is None else columns, positions)

    def _from_rows(self, batch: Tensor | None, heads: Tensor | None, rows: Tensor, columns: Tensor | None) -> Tensor:
        probe, positions, wanted, key_heads = self._probe, self._all(self._queries), rows, heads
        if self._group > 1:
            # The gradient of the values is summed over a group of heads, so no two heads may share a one-hot element.
            heads = self._all(self._heads) if heads is None else heads
            positions = self._all(self._heads * self._queries).view(self._heads, -1)
            wanted, key_heads = (heads[:, None] * self._queries + rows).flatten(), heads // self._group
        key, value = (probe.view(self._zeros, each) for each in (probe.key, probe.value))
        parts = []
        for chunk in wanted.split(self._value_width):
            grad = self._one_hot(probe.output, positions, chunk, of_keys=False)
            shown = probe.by_head(probe.gradients(self._query, key, value, self._output, grad)[2], of_keys=True)
            parts.append(_selected(shown, batch, key_heads, columns)[..., : len(chunk)] != 0)
        kept = _joined(parts)
        if self._group == 1:
            return kept.mT
        return torch.unflatten(kept, -1, (-1, len(rows))).diagonal(0, 1, 3).permute(0, 3, 2, 1)

    def _from_columns(
        self, batch: Tensor | None, heads: Tensor | None, rows: Tensor | None, columns: Tensor, positions: Tensor
    ) -> Tensor:
        probe, constants = self._probe, self._filled(_CONSTANT)
        value, grad = (probe.view(constants, each) for each in (probe.value, probe.output))
        parts = []
        for chunk in columns.split(self._width):
            key = self._one_hot(probe.key, positions, chunk, of_keys=True)
            shown = probe.by_head(probe.gradients(self._query, key, value, self._output, grad)[0])
            parts.append(_selected(shown, batch, heads, rows)[..., : len(chunk)] != 0)
        return _joined(parts)

    def _one_hot(self, like: Tensor, positions: Tensor, chosen: Tensor, *, of_keys: bool) -> Tensor:
        """Return a tensor that is 1 in element `n` of the tokens at position `chosen[n]`, and 0 elsewhere."""
        tensor = self._probe.view(self._filled(0), like)
        self._probe.by_head(tensor, of_keys=of_keys)[..., : len(chosen)].copy_(positions[..., None] == chosen)
        return tensor

    def _filled(self, value: float) -> Tensor:
        return torch.full((self._probe.elements,), value, dtype=self._probe.query.dtype, device=self._device)

    def _all(self, length: int) -> Tensor:
        return torch.arange(length, device=self._device)


def _selected(tensor: Tensor, *indices: Tensor | None) -> Tensor:
    chosen = {dim: index for dim, index in enumerate(indices) if index is not None}
    return gather(tensor, chosen) if chosen else tensor


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def _free_bytes(device: torch.device) -> int:
    return int(devices.query_or_none(lambda: device_module(device.type).mem_get_info(device)[0]) or 0)
