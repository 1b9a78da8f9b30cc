"""Makes the cases of a `[[sweep]]` table."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from msprobe_lite.config.sweep_file import ArgumentTable, SweepTable
from msprobe_lite.errors import MsprobeError
from msprobe_lite.operators.resolve import resolve_function, spec_of_function
from msprobe_lite.sweep import generators
from msprobe_lite.sweep.cases import Case, Operand, Shape, TensorGenerator
from msprobe_lite.sweep.grid import Grid, resolve_dtype, resolve_dtypes

_DEFAULT_SHAPE = (17, 33)


def table_cases(table: SweepTable, grid: Grid) -> Iterator[Case]:
    """Yield a case for each dtype, shape and layout of the table. The grid's dtypes and shapes replace the table's."""
    function, spec = resolve_function(table.call), spec_of_function(table.call)
    name = table.name or table.call.replace(":", ".").rpartition(".")[2]
    for dtypes in grid.dtypes or resolve_dtypes(table.dtypes):
        for position, shape in enumerate(grid.shapes or table.shapes or [_default_shape(table)]):
            operand_dtypes = itertools.chain(dtypes, itertools.repeat(dtypes[-1]))
            args = tuple(_argument(each, shape, operand_dtypes) for each in table.arguments)
            kwargs = {key: _argument(each, shape, operand_dtypes) for key, each in table.keywords.items()}
            case = Case(name, spec, function, args, kwargs)
            if not table.backward:
                case = case.map_operands(lambda _, operand: replace(operand, differentiable=False))
            yield from filter(None, map(case.with_layout, table.layouts))
            if table.special_values and position == 0:
                has_one_shape = all(operand.shape == shape for operand in case.operands)
                yield from generators.special_value_cases(case, may_reshape=has_one_shape and len(shape) <= 2)


def _default_shape(table: SweepTable) -> Shape:
    """Return a shape that holds the longest list of `values` among the arguments, if there is one."""
    tables = [each for each in table.arguments if isinstance(each, ArgumentTable)]
    lengths = [len(each.values) for each in tables if isinstance(each.values, tuple)]
    return (max(lengths),) if lengths else _DEFAULT_SHAPE


def _argument(entry: Any, shape: Shape, operand_dtypes: Iterator[torch.dtype]) -> Any:
    """Return the argument that an entry describes. A tensor with no dtype of its own takes the next of the case's."""
    if isinstance(entry, list):
        return [_argument(item, shape, operand_dtypes) for item in entry]
    if not isinstance(entry, ArgumentTable):
        return entry
    if entry.none:
        return None
    if entry.sizes is not None:
        return [_size(size, shape) for size in entry.sizes]
    if entry.dtype:
        dtype = resolve_dtype(entry.dtype)
    else:
        dtype = torch.bool if entry.values == "mask" else next(operand_dtypes)
    sizes = shape if entry.shape is None else tuple(_size(size, shape) for size in entry.shape)
    return Operand(sizes, dtype, _generator(entry, shape), dtype.is_floating_point and entry.gradient)


def _size(size: float | str, shape: Shape) -> Any:
    """Return a number as it is, and for a letter the size that it stands for: `a` is the shape's first."""
    if not isinstance(size, str):
        return size
    if (position := ord(size) - ord("a")) >= len(shape):
        raise MsprobeError(f"the shape {'x'.join(map(str, shape))} has no size `{size}`; give it {position + 1} sizes")
    return shape[position]


def _generator(entry: ArgumentTable, shape: Shape) -> TensorGenerator:
    if isinstance(entry.values, tuple):
        return generators.repeating(torch.tensor(entry.values, dtype=torch.float64))
    if entry.between:
        return generators.uniform(*(_size(end, shape) for end in entry.between))
    by_name = {
        "normal": generators.normal(entry.scale),
        "mask": generators.mask,
        "probabilities": generators.probabilities,
    }
    return by_name[entry.values]
