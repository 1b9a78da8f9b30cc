"""Slices elementwise operators, casts and fills along every dimension."""

from collections.abc import Iterator

import torch

from msprobe_lite.operators.slicing.arguments import BoundArguments
from msprobe_lite.operators.slicing.plan import EMPTY, WHOLE, SlicePlan, axis_per_dim, last_axis, require, sliced_shape
from msprobe_lite.records.tree import leaves


def broadcasting(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice an elementwise operator whose operands broadcast against each other."""
    operands = args.operands()
    # `equal` is tagged pointwise but returns a bool, and `where` of a condition alone returns indices.
    require(operands and args.schema.returns_tensors)
    layout = axis_per_dim(max((operand.shape for operand in operands.values()), key=len))
    outs = sum(1 for name in args.schema.outs for _ in leaves(args[name]))
    outputs = [layout] * max(args.schema.returns, outs)
    yield SlicePlan(dict.fromkeys(operands, (..., *layout)), outputs, prefer_whole=last_axis(layout))


def with_buffer(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice `log_sigmoid` or its gradient. Their `buffer` has the input's shape on a CPU, and is empty elsewhere."""
    require(not args.schema.outs)
    layout, buffer = axis_per_dim(args["self"].shape), args["buffer"]
    inputs = {"self": layout, "grad_output": layout, "buffer": layout if buffer is None or buffer.numel() else WHOLE}
    yield SlicePlan(inputs, [layout], prefer_whole=last_axis(layout))


def table_lookup(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice the values that are looked up in one table, which stays whole."""
    name, table = args.name_of("elements", "self"), args.name_of("test_elements", "boundaries", "sorted_sequence")
    require(name in args.operands() and (table != "sorted_sequence" or args[table].dim() == 1))
    layout = axis_per_dim(args[name].shape)
    yield SlicePlan({name: layout, table: WHOLE, "sorter": WHOLE}, [layout], prefer_whole=last_axis(layout))


def like_input(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice a copy, a cast or a `*_like` fill, whose output has the shape of its one input."""
    name = args.name_of("self", "input", "grad")
    layout = axis_per_dim(args[name].shape)
    yield SlicePlan({name: layout}, [layout], prefer_whole=last_axis(layout))


def factory(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice an operator that fills a new tensor of a given `size`."""
    require(args["layout"] in (None, torch.strided) and args["size"] and min(args["size"]) > 0)
    layout = axis_per_dim(args["size"])
    yield SlicePlan(
        {"self": EMPTY},  # only its dtype and device are used
        [layout],
        {"size": sliced_shape(layout)},
        axes=dict(zip(layout, args["size"], strict=True)),
        prefer_whole=layout[-1],
    )


def random_fill(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice a random operator. A replay gives other numbers, but the slice has the same distribution."""
    yield from factory(args) if args["size"] else broadcasting(args)
