"""Converts the arguments and results of an API call, so that each tensor becomes a `TensorSnapshot`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.compare.replay.size_limit import element_limit
from msprobe_lite.errors import FormatError
from msprobe_lite.records.call import DTYPES, TensorSnapshot, stored_shape, torch_name
from msprobe_lite.records.codec.call import MAX_DIMENSIONS, MAX_NESTING, MAX_TENSORS
from msprobe_lite.upstream.protocol.safe_pickle import AnyDevice, Constant, PickledTensor

# Upstream copies every tensor to the CPU and does not record its device.
DEVICE_TYPE = "npu"
MAX_VALUES = 1 << 20
_FORMATS = (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d)
CONSTANTS: dict[str, Any] = DTYPES | {torch_name(each): each for each in (*_FORMATS, torch.strided)}


def map_arguments(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to every value in nested containers and slices.

    Unlike `map_leaves` it keeps tuples, because a tuple and a list mean different things as an index.
    """
    if isinstance(value, dict):
        return {name: map_arguments(function, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map_arguments(function, item) for item in value)
    if isinstance(value, slice):
        return slice(*map_arguments(function, (value.start, value.stop, value.step)))
    return function(value)


def to_snapshot(tensor: Tensor, device_type: str, *, requires_grad: bool = False) -> TensorSnapshot:
    """Copy a tensor into a snapshot that says it came from `device_type`."""
    shape, strides = tuple(tensor.shape), tensor.stride()
    values = tensor.detach()[tuple(map(slice, stored_shape(shape, strides)))]
    values = values.cpu().resolve_conj().resolve_neg().contiguous()
    return TensorSnapshot(values, shape, strides, device=device_type, requires_grad=requires_grad)


class TensorBuilder:
    """Builds tensors and plain values from the content of a pickle.

    A few bytes can describe a very large value, so the numbers of values and elements are limited.
    """

    def __init__(self, nbytes: int) -> None:
        self._limit = element_limit(nbytes)
        self._values = self._elements = 0
        self._tensors: dict[PickledTensor, TensorSnapshot] = {}

    def __call__(self, value: Any, depth: int = 0) -> Any:
        """Return `value` with a snapshot for each pickled tensor, or raise `FormatError`."""
        self._values += 1
        if self._values > MAX_VALUES or len(self._tensors) > MAX_TENSORS:
            raise FormatError(f"the call has too many values; the limit is {MAX_VALUES:,}, or {MAX_TENSORS:,} tensors")
        if value is None or value is ... or isinstance(value, int | float | complex | str):
            return value
        if isinstance(value, PickledTensor):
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

    def _tensor(self, pickled: PickledTensor) -> TensorSnapshot:
        sizes = pickled.shape
        if (
            not isinstance(sizes, tuple)
            or len(sizes) > MAX_DIMENSIONS
            or any(type(n) is not int or n < 0 for n in sizes)
        ):
            raise FormatError(f"a tensor's shape is not one of up to {MAX_DIMENSIONS} sizes")
        self._elements += math.prod(sizes)
        if self._elements > self._limit:
            raise FormatError(f"its tensors expand to over {self._limit:,} elements, the limit for a call of its size")
        if pickled not in self._tensors:
            self._tensors[pickled] = to_snapshot(_view_of(pickled), DEVICE_TYPE)
        return self._tensors[pickled]


def _view_of(pickled: PickledTensor) -> Tensor:
    if not isinstance(pickled.dtype, str) or pickled.dtype not in DTYPES:
        raise FormatError(f"a tensor has a dtype that torch {torch.__version__} lacks")
    dtype, data = DTYPES[pickled.dtype], pickled.storage.data
    try:
        memory = torch.frombuffer(data, dtype=torch.uint8).view(dtype) if data else torch.empty(0, dtype=dtype)
        tensor = memory.as_strided(pickled.shape, pickled.strides, pickled.offset)
    except (RuntimeError, TypeError, ValueError):
        raise FormatError(f"a tensor of shape {pickled.shape} does not fit its storage") from None
    tensor = tensor.conj() if pickled.conj else tensor
    return tensor.neg() if pickled.neg else tensor
