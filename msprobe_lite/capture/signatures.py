"""What may select a kernel. Floats are left out, since a learning rate changes with every step."""

from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.util import interrupts

_PLAIN = frozenset({bool, str, type(None), torch.dtype, torch.memory_format, torch.device})
# Up to here a number is an axis or a mode, and above it a length or a position.
_SMALL = 8
# Kernels treat a length that is no multiple of this in a tail of their own.
_TILE = 16


def signature(op: str, phase: str, values: Iterable[Any]) -> int:
    """Runs for every call. Of a list of tensors, the length and the two ends stand for all."""
    parts: list[Any] = [op, phase]
    for value in values:
        kind = type(value)
        if kind is int:
            parts.append(2 * value)  # -1 and -2 have the same hash
        elif kind in _PLAIN:
            parts.append(value)
        elif isinstance(value, Tensor):
            try:
                parts += (kind, value.dtype, value.device, value.shape, value.stride())
            except RuntimeError as error:  # sparse or nested
                if interrupts.is_users(error):
                    raise
                parts += (kind, value.dtype, value.device, value.layout)
        elif kind is list or kind is tuple:
            parts += (len(value), signature("", "", value if len(value) <= _SMALL else (value[0], value[-1])))
        else:
            parts.append(kind)
    return hash(tuple(parts))


def bucket(op: str, phase: str, values: Iterable[Any]) -> int:
    """The same for signatures whose lengths are within a factor of two, and alike in being ragged or not."""
    return hash((op, phase, *map(_roughly, values)))


def _roughly(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        if value.layout != torch.strided or value.is_nested:
            return value.layout
        order = sorted(range(value.dim()), key=value.stride().__getitem__)
        return value.dtype, value.device, _roughly(list(value.shape)), tuple(order)
    if isinstance(value, list | tuple):
        return tuple(map(_roughly, value if len(value) <= _SMALL else (len(value), value[0], value[-1])))
    if type(value) is int:
        return (value.bit_length(), value % _TILE == 0) if abs(value) > _SMALL else 2 * value
    return value if type(value) in _PLAIN else type(value).__name__
