"""A few bytes can name a huge tensor. What a call would make is worked out before it is replayed."""

import itertools
import math
from collections.abc import Hashable
from typing import Any

import torch

from msprobe_lite.operators import kinds, schemas
from msprobe_lite.operators.names import is_foreach
from msprobe_lite.records.call import Call, Snapshot, leaves, map_leaves, tensors_in

# A call's tensors once expanded, and likewise its result, may have this many elements, and more for each that it holds.
FREE_ELEMENTS = 1 << 27
ELEMENTS_PER_STORED = 16
META = torch.device("meta")
_MOST_REMEMBERED = 4096
_LONGEST_REMEMBERED = 256
_results: dict[Hashable, int] = {}


class OutOfMemory(BaseException):
    """Not an `Exception`, lest it pass for a kernel that refuses its arguments and leave a narrower bound behind."""


def is_out_of_memory(error: Exception) -> bool:
    """Whether the host or the judging GPU has refused an allocation."""
    if isinstance(error, MemoryError | torch.cuda.OutOfMemoryError):
        return True
    return any(word in str(error) for word in ("can't allocate memory", "bad_alloc"))


def element_limit(stored: int) -> int:
    return FREE_ELEMENTS + ELEMENTS_PER_STORED * stored


def excess_in(call: Call, stored: int | None = None) -> str:
    """Why the call is too large to replay. Empty if it is not, or if only its values could tell.

    Where it is one step of a larger call, `stored` is how many elements that one holds.
    """
    given = [value for _, value in leaves(call.arguments)]
    others = (value for _, value in leaves([call.result, list(call.changed.values())]))
    draws = (call.earlier_draw, call.start_of_draw)
    tensors = [value for value in (*given, *others, *draws) if isinstance(value, Snapshot)]
    limit = element_limit(sum(snapshot.values.numel() for snapshot in set(tensors)) if stored is None else stored)
    if (elements := sum(math.prod(snapshot.shape) for snapshot in tensors)) > limit:
        return f"its tensors expand to {elements:,} elements; the limit for a call of its size is {limit:,}"
    if (elements := _result_elements(call, given, limit)) > limit:
        return f"its result would have {elements:,} elements; the limit for a call of its size is {limit:,}"
    return ""


def _result_elements(call: Call, given: list[Any], limit: int) -> int:
    overload = schemas.find(call.op)
    if overload is None or not kinds.only_computes(overload) or is_foreach(call.op):
        return 0
    shapes = [value.shape for value in given if isinstance(value, Snapshot)]
    if shapes and torch.Tag.pointwise in overload.tags:
        axes = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
        return math.prod(max(sizes) if all(sizes) else 0 for sizes in axes)
    if shapes and _is_surely_below(limit, shapes, given):
        return 0
    key = (
        call.op,
        *call.arguments,
        *((each.shape, each.dtype) if isinstance(each, Snapshot) else each for each in given),
    )
    if (elements := _results.get(key)) is None:
        elements = _without_values(overload, call.arguments)
        if len(_results) >= _MOST_REMEMBERED:
            _results.clear()
        if len(key) <= _LONGEST_REMEMBERED:
            _results[key] = elements
    return elements


def _is_surely_below(limit: int, shapes: list[tuple[int, ...]], given: list[Any]) -> bool:
    """Spares small calls the dry run. Results grow at most as an outer product, padded or scaled by each number."""
    sizes = [math.prod(max(size, 1) for size in shape) for shape in shapes]
    numbers = [2 * abs(value) + 1 for value in given if type(value) in (int, float)]
    factors = itertools.chain(sizes, sizes if len(sizes) == 1 else (), numbers)
    return all(product <= limit for product in itertools.accumulate(factors, lambda left, right: left * right))


def on_meta(overload: schemas.Overload, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments with which a factory makes a meta tensor."""
    takes_device = any(argument.name == "device" for argument in overload._schema.arguments)
    kept = {name: value for name, value in arguments.items() if name != "pin_memory"}
    return kept | {"device": META} if takes_device else kept


def _without_values(overload: schemas.Overload, arguments: dict[str, Any]) -> int:
    def hollow(value: Any) -> Any:
        if isinstance(value, Snapshot):
            return torch.empty(value.shape, dtype=value.dtype, device=META)
        return value

    try:
        hollowed = on_meta(overload, map_leaves(hollow, arguments))
        return sum(tensor.numel() for tensor in tensors_in(schemas.call_by_name(overload, hollowed)))
    except Exception:
        return 0
