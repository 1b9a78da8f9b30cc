"""Hashes the properties of a call that can select a kernel.

Floats are left out, since a learning rate changes with every step.
"""

from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from msprobe_lite.util import interrupts

_HASHED_BY_VALUE = frozenset({bool, str, type(None), torch.dtype, torch.memory_format, torch.device})
# Up to this, an int is an axis or a mode, and a list is hashed in full. A larger int is a length or a position.
_SMALL = 8
# Kernels handle the rest of a length that is not a multiple of this in separate code.
_TILE = 16


def signature_key(op: str, phase: str, values: Iterable[Any]) -> int:
    """Return the hash of a call's signature. Of a long list, only the length and the two ends count.

    This runs for every call, so it is written for speed.
    """
    parts: list[Any] = [op, phase]
    for value in values:
        kind = type(value)
        if kind is int:
            parts.append(2 * value)  # -1 and -2 have the same hash
        elif kind in _HASHED_BY_VALUE:
            parts.append(value)
        elif isinstance(value, Tensor):
            try:
                parts += (kind, value.dtype, value.device, value.shape, value.stride())
            except RuntimeError as error:  # sparse, nested or uninitialized
                if interrupts.is_from_signal_handler(error):
                    raise
                parts += (kind, value.dtype, value.device, value.layout)
        elif kind is list or kind is tuple:
            parts += (len(value), signature_key("", "", value if len(value) <= _SMALL else (value[0], value[-1])))
        else:
            parts.append(kind)
    return hash(tuple(parts))


def bucket_key(op: str, phase: str, values: Iterable[Any]) -> int:
    """Return a hash that similar signatures share.

    Their lengths have the same number of bits, and either all or none of them are multiples of the tile.
    """
    return hash((op, phase, *map(_coarse_key, values)))


def _coarse_key(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        if is_lazy(value) or value.layout != torch.strided or value.is_nested:
            return value.layout
        order = sorted(range(value.dim()), key=value.stride().__getitem__)
        return value.dtype, value.device, _coarse_key(list(value.shape)), tuple(order)
    if isinstance(value, list | tuple):
        return tuple(map(_coarse_key, value if len(value) <= _SMALL else (len(value), value[0], value[-1])))
    if type(value) is int:
        return (value.bit_length(), value % _TILE == 0) if abs(value) > _SMALL else 2 * value
    return value if type(value) in _HASHED_BY_VALUE else type(value).__name__
