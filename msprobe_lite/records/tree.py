"""Walks the nested lists, tuples and dicts of a call's arguments and results.

We do not use torch's pytree for this: the labels are stored in reports, and these functions run for every call.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

_SEQUENCES = (list, tuple)
_CONTAINERS = (list, tuple, dict)


def leaves(value: Any, label: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value that is not a container, with a label such as `tensors[2]`."""
    if isinstance(value, dict):
        items: Iterable[tuple[str, Any]] = value.items()
    elif isinstance(value, _SEQUENCES):
        items = [(f"{label}[{position}]", item) for position, item in enumerate(value)]
    else:
        yield label, value
        return
    for item in items:
        if isinstance(item[1], _CONTAINERS):
            yield from leaves(item[1], item[0])
        else:
            yield item


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Return the tensors among the leaves. This is faster than `leaves`, because it builds no labels."""
    found = []
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, _SEQUENCES) else (value,):
        if isinstance(item, torch.Tensor):
            found.append(item)
        elif isinstance(item, _CONTAINERS):
            found += tensors_in(item)
    return found


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Return the same structure with `function` applied to each leaf. Tuples become lists."""
    if isinstance(value, dict):
        return {name: map_leaves(function, item) for name, item in value.items()}
    if isinstance(value, _SEQUENCES):
        return [map_leaves(function, item) for item in value]
    return function(value)


def map_labeled_leaves(function: Callable[[str, Any], Any], value: Any) -> Any:
    """Work like `map_leaves`, but also pass each leaf's label from `leaves`."""
    labeled = leaves(value)
    return map_leaves(lambda _leaf: function(*next(labeled)), value)
