"""The cases of a `[[sweep]]` table."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from msprobe_lite.sweep import fills
from msprobe_lite.sweep.cases import Case, Fill, Operand, Shape, SweepError, in_layout
from msprobe_lite.sweep.grid import Grid, dtypes_named
from msprobe_lite.sweep.names import function_named

_USUAL_SHAPE = (17, 33)


def cases_of_table(table: dict[str, Any], grid: Grid) -> Iterator[Case]:
    """What `grid` sets wins over the table."""
    function = function_named(table["call"])
    name = table.get("name") or table["call"].replace(":", ".").rpartition(".")[2]
    arguments, keywords = table["arguments"], table.get("keywords", {})
    listed = [each["values"] for each in arguments if isinstance(each, dict) and isinstance(each.get("values"), list)]
    shapes = grid.shapes or table.get("shapes") or [(max(map(len, listed)),) if listed else _USUAL_SHAPE]
    for dtypes in grid.dtypes or dtypes_named(table.get("dtypes", ("float32", "float16", "bfloat16"))):
        for position, shape in enumerate(shapes):
            turns = itertools.chain(dtypes, itertools.repeat(dtypes[-1]))
            args = tuple(_value(each, shape, turns) for each in arguments)
            case = Case(name, function, args, {key: _value(each, shape, turns) for key, each in keywords.items()})
            if not table.get("backward", True):
                case = case.with_operands(lambda _, operand: replace(operand, differentiable=False))
            yield from filter(None, (in_layout(case, layout) for layout in table.get("layouts", ["contiguous"])))
            if table.get("special_values") and not position:
                is_pointwise = all(operand.shape == shape for operand in case.operands)
                yield from fills.with_special_values(case, reshapes=is_pointwise and len(shape) <= 2)


def _value(entry: Any, shape: Shape, dtypes: Iterator[torch.dtype]) -> Any:
    if isinstance(entry, list):
        return [_value(item, shape, dtypes) for item in entry]
    if not isinstance(entry, dict):
        return entry
    if "none" in entry:
        return None
    if "sizes" in entry:
        return [_size(size, shape) for size in entry["sizes"]]
    named = entry.get("dtype", "bool" if entry.get("values") == "mask" else None)
    dtype = dtypes_named([named])[0][0] if named else next(dtypes)
    sizes = tuple(_size(size, shape) for size in entry.get("shape", shape))
    return Operand(sizes, dtype, _fill(entry, shape), dtype.is_floating_point and entry.get("gradient", True))


def _size(size: Any, shape: Shape) -> Any:
    """`a` is the first size of the case's shape, `b` the second, and so on."""
    if not isinstance(size, str):
        return size
    if (position := ord(size) - ord("a")) >= len(shape):
        raise SweepError(f"the shape {'x'.join(map(str, shape))} has no size `{size}`; give it {position + 1} sizes")
    return shape[position]


def _fill(entry: dict[str, Any], shape: Shape) -> Fill:
    values = entry.get("values", "normal")
    if isinstance(values, list):
        return fills.repeating(torch.tensor(values, dtype=torch.float64))
    if "between" in entry:
        return fills.uniform(*(_size(end, shape) for end in entry["between"]))
    known = {"normal": fills.normal(entry.get("scale", 1.0)), "mask": fills.mask, "probabilities": fills.probabilities}
    return known[values]
