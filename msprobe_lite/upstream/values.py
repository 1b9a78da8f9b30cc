"""The values that an API is given and returns, with each tensor as a `Snapshot`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.compare.limits import element_limit
from msprobe_lite.records.body import FormatError
from msprobe_lite.records.call import DTYPES, Snapshot, short_name, stored_shape
from msprobe_lite.records.call_codec import MAX_DIMENSIONS, MAX_NESTING, MAX_TENSORS
from msprobe_lite.upstream.pickles import AnyDevice, Constant, Stored

# Upstream copies every tensor to the CPU and says nothing of where it was.
DEVICE_TYPE = "npu"
MAX_VALUES = 1 << 20
_FORMATS = (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d)
CONSTANTS: dict[str, Any] = DTYPES | {short_name(each): each for each in (*_FORMATS, torch.strided)}


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Unlike `map_leaves` it keeps tuples, which index otherwise than lists, and looks inside slices."""
    if isinstance(value, dict):
        return {name: mapped(function, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(mapped(function, item) for item in value)
    if isinstance(value, slice):
        return slice(*mapped(function, (value.start, value.stop, value.step)))
    return function(value)


def snapshot(tensor: Tensor, device_type: str, *, requires_grad: bool = False) -> Snapshot:
    shape, strides = tuple(tensor.shape), tensor.stride()
    values = tensor.detach()[tuple(map(slice, stored_shape(shape, strides)))]
    values = values.cpu().resolve_conj().resolve_neg().contiguous()
    return Snapshot(values, shape, strides, device=device_type, requires_grad=requires_grad)


class Thaw:
    """Makes values of what a pickle describes. A few bytes may describe very many, so it counts them."""

    def __init__(self, nbytes: int) -> None:
        self._limit = element_limit(nbytes)
        self._values = self._elements = 0
        self._tensors: dict[Stored, Snapshot] = {}

    def __call__(self, value: Any, depth: int = 0) -> Any:
        self._values += 1
        if self._values > MAX_VALUES or len(self._tensors) > MAX_TENSORS:
            raise FormatError(f"the call has too many values; the limit is {MAX_VALUES:,}, or {MAX_TENSORS:,} tensors")
        if value is None or value is ... or isinstance(value, int | float | complex | str):
            return value
        if isinstance(value, Stored):
            return self._tensor(value)
        if isinstance(value, AnyDevice):
            return torch.device("cpu")
        if isinstance(value, Constant) and value.name in CONSTANTS:
            return CONSTANTS[value.name]
        if depth > MAX_NESTING:
            raise FormatError(f"the call's values are nested too deeply; the limit is {MAX_NESTING}")
        if isinstance(value, dict):
            return {name: self(item, depth + 1) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(self(item, depth + 1) for item in value)
        if isinstance(value, slice):
            return slice(*self((value.start, value.stop, value.step), depth))
        raise FormatError("the call holds something that is not a tensor or a plain value")

    def _tensor(self, stored: Stored) -> Snapshot:
        sizes = stored.shape
        if (
            not isinstance(sizes, tuple)
            or len(sizes) > MAX_DIMENSIONS
            or any(type(n) is not int or n < 0 for n in sizes)
        ):
            raise FormatError(f"a tensor's shape is not one of up to {MAX_DIMENSIONS} sizes")
        self._elements += math.prod(sizes)
        if self._elements > self._limit:
            raise FormatError(f"its tensors expand to over {self._limit:,} elements, the limit for a call of its size")
        if stored not in self._tensors:
            self._tensors[stored] = snapshot(_view_of(stored), DEVICE_TYPE)
        return self._tensors[stored]


def _view_of(stored: Stored) -> Tensor:
    if not isinstance(stored.dtype, str) or stored.dtype not in DTYPES:
        raise FormatError(f"a tensor has a dtype that torch {torch.__version__} lacks")
    dtype, data = DTYPES[stored.dtype], stored.storage.data
    try:
        memory = torch.frombuffer(data, dtype=torch.uint8).view(dtype) if data else torch.empty(0, dtype=dtype)
        tensor = memory.as_strided(stored.shape, stored.strides, stored.offset)
    except (RuntimeError, TypeError, ValueError):
        raise FormatError(f"a tensor of shape {stored.shape} does not fit its storage") from None
    tensor = tensor.conj() if stored.conj else tensor
    return tensor.neg() if stored.neg else tensor
