"""Finds calls that are too large to replay, before anything is allocated. A few bytes can describe a huge tensor."""

import itertools
import math
import operator
from collections.abc import Hashable
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch

from msprobe_lite.compare.replay.meta import META, with_meta_device
from msprobe_lite.operators import schema
from msprobe_lite.operators.registry import lookup
from msprobe_lite.operators.spec import OpFlag
from msprobe_lite.records.call import Call, TensorSnapshot
from msprobe_lite.records.tree import leaves, tensors_in

# The limit on the elements of a call's expanded tensors, and separately of its result: a base, and some more for
# each element that the call really holds.
BASE_ELEMENT_LIMIT = 1 << 27
ELEMENTS_PER_STORED = 16
# A call with more argument values is not cached, so that a client cannot fill the cache with huge keys.
_MAX_CACHED_VALUES = 256


class _TensorKey(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


def element_limit(stored: int) -> int:
    """Return how many elements a call may expand to, if it holds `stored` elements."""
    return BASE_ELEMENT_LIMIT + ELEMENTS_PER_STORED * stored


def size_limit_exceeded(call: Call, stored: int | None = None) -> str:
    """Return why the call is too large to replay, or "" if it is not, or if only its values could tell.

    If the call is one step of a larger call, `stored` is the number of elements that the larger call holds.
    """
    values = [value for _, value in leaves(call.arguments)]
    outputs = [value for _, value in leaves(call.result)]
    everything = (*values, *outputs, *call.mutated.values(), call.previous_draw, call.draw_start)
    tensors = [value for value in everything if isinstance(value, TensorSnapshot)]
    limit = element_limit(sum([snapshot.values.numel() for snapshot in set(tensors)]) if stored is None else stored)
    if (elements := sum([math.prod(snapshot.shape) for snapshot in tensors])) > limit:
        return f"its tensors expand to {elements:,} elements; the limit for a call of its size is {limit:,}"
    if (elements := _result_elements(call, values, limit)) > limit:
        return f"its result would have {elements:,} elements; the limit for a call of its size is {limit:,}"
    return ""


def _result_elements(call: Call, values: list[Any], limit: int) -> int:
    """Return how many elements the result would have, or 0 if that is unknown or surely within the limit."""
    overload, spec = schema.find_overload(call.op), lookup(call.op)
    if overload is None or not spec.is_safe_to_replay or spec.has(OpFlag.FOREACH):
        return 0
    shapes = [value.shape for value in values if isinstance(value, TensorSnapshot)]
    if shapes and _is_pointwise(overload):
        if shapes.count(shapes[0]) == len(shapes):
            return math.prod(shapes[0])
        axes = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
        return math.prod(max(sizes) if all(sizes) else 0 for sizes in axes)
    if shapes and _is_surely_below(limit, shapes, values):
        return 0
    count = _count_on_meta if len(values) <= _MAX_CACHED_VALUES else _count_on_meta.__wrapped__
    return count(overload, tuple((name, _to_key(value)) for name, value in call.arguments.items()))


@cache
def _is_pointwise(overload: schema.Overload) -> bool:
    return torch.Tag.pointwise in overload.tags


def _is_surely_below(limit: int, shapes: list[tuple[int, ...]], values: list[Any]) -> bool:
    """Return whether the call is too small to need a run on meta tensors.

    A result is at most the outer product of the tensors, padded or scaled by each number among the arguments.
    """
    sizes = [math.prod(max(size, 1) for size in shape) for shape in shapes]
    numbers = [2 * abs(value) + 1 for value in values if type(value) in (int, float)]
    factors = itertools.chain(sizes, sizes if len(sizes) == 1 else (), numbers)
    return all(product <= limit for product in itertools.accumulate(factors, operator.mul))


def _to_key(value: Any) -> Hashable:
    if isinstance(value, list | tuple):
        return tuple(map(_to_key, value))
    if isinstance(value, dict):
        return None  # no operator that is replayed takes one
    return _TensorKey(value.shape, value.dtype) if isinstance(value, TensorSnapshot) else value


def _from_key(key: Any) -> Any:
    if isinstance(key, _TensorKey):
        return torch.empty(key.shape, dtype=key.dtype, device=META)
    return list(map(_from_key, key)) if isinstance(key, tuple) else key


@lru_cache(maxsize=4096)
def _count_on_meta(overload: schema.Overload, keys: tuple[tuple[str, Hashable], ...]) -> int:
    try:
        arguments = with_meta_device(overload, {name: _from_key(key) for name, key in keys})
        return sum(tensor.numel() for tensor in tensors_in(schema.call_by_name(overload, arguments)))
    except Exception:
        return 0
