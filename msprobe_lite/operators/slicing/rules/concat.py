"""Slices operators that join, pad and repeat tensors, by the dimensions that they leave unchanged."""

from collections.abc import Iterator
from itertools import takewhile

from msprobe_lite.operators.slicing.arguments import BoundArguments
from msprobe_lite.operators.slicing.plan import (
    WHOLE,
    Blocks,
    PerPosition,
    SlicePlan,
    axis_per_dim,
    fixed_range,
    last_axis,
    require,
    sliced_shape,
    with_entry,
)
from msprobe_lite.operators.slicing.rules.along_dim import dim_list

_TILE = 64
# A prime, by which the tiles of successive rows are spread over the columns.
_STRIDE = 7919


def cat(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice every dimension except the one that is joined."""
    # torch allows an empty vector among tensors of any shape.
    tensors = [tensor for tensor in args["tensors"] if tensor.shape != (0,)]
    (dim,) = dim_list(args["dim"])
    layout = with_entry(axis_per_dim(tensors[0].shape), dim, sum(tensor.shape[dim] for tensor in tensors))
    inputs = [WHOLE if tensor.shape == (0,) else layout for tensor in args["tensors"]]
    yield SlicePlan({"tensors": inputs}, [layout], prefer_whole=layout[-1])


def stack(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice every dimension except the new one."""
    layout = axis_per_dim(args["tensors"][0].shape)
    dim = args["dim"] % (len(layout) + 1)
    output = (*layout[:dim], len(args["tensors"]), *layout[dim:])
    yield SlicePlan({"tensors": layout}, [output], prefer_whole=last_axis(layout))


def constant_pad(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice the dimensions that are not padded."""
    shape, widths = args["self"].shape, args["pad"]
    layout = axis_per_dim(shape)
    for from_end, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=False), 1):
        if before or after:
            layout = with_entry(layout, -from_end, shape[-from_end] + before + after)
    yield SlicePlan({"self": layout}, [layout], prefer_whole=last_axis(layout))


def slice_backward(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice every dimension except the one that the forward call narrowed."""
    sizes, dim = args["input_sizes"], args["dim"]
    layout, shape = axis_per_dim(sizes, [dim]), args["grad_output"].shape
    require(with_entry(tuple(shape), dim, sizes[dim]) == tuple(sizes))
    yield SlicePlan({"grad_output": layout}, [layout], {"input_sizes": sliced_shape(layout)}, prefer_whole=layout[-1])


def select_backward(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice an operator that writes one index of `dim`, by the other dimensions."""
    sizes = tuple(args["input_sizes"] or args["self"].shape)
    name, dim = args.name_of("grad_output", "src"), args["dim"] % len(sizes)
    require(args[name].shape == sizes[:dim] + sizes[dim + 1 :])
    layout = axis_per_dim(sizes, [dim])
    inputs = {"self": layout, name: layout[:dim] + layout[dim + 1 :]}
    overrides = {"input_sizes": sliced_shape(layout)} if args["input_sizes"] else {}
    yield SlicePlan(inputs, [layout], overrides, prefer_whole=layout[-1])


def _tile_count(args: BoundArguments) -> int:
    """Return 1 for a small matrix. A large one has two positions for each row of tiles."""
    rows, columns = args["self"].shape[-2:]
    return 1 if rows * columns <= 4 * _TILE**2 else 2 * -(-rows // _TILE)


def _triangular(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice the batch. Of a large matrix, take a tile that the diagonal crosses, or one somewhere in its row."""
    source, diagonal = args["self"], args["diagonal"]
    layout = axis_per_dim(source.shape, [-2, -1])
    if _tile_count(args) == 1:
        yield SlicePlan({"self": layout}, [layout])
        return
    (rows, columns), top = source.shape[-2:], args.position // 2 * _TILE
    last = max(columns - _TILE, 0)
    left = min(max(top + diagonal, 0), last) if args.position % 2 else top * _STRIDE % (last + 1)
    tile = {
        "row": fixed_range(top, min(top + _TILE, rows), rows, source.device),
        "column": fixed_range(left, min(left + _TILE, columns), columns, source.device),
    }
    layout = (*layout[:-2], *tile)
    yield SlicePlan({"self": layout}, [layout], {"diagonal": diagonal + top - left}, derived=tile)


triangular = PerPosition(_triangular, _tile_count)


def repeat(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice the dimensions that are not repeated."""
    shape, repeats = args["self"].shape, args["repeats"]
    added = len(repeats) - len(shape)
    require(added >= 0)
    entries = zip(axis_per_dim(shape), shape, repeats[added:], strict=True)
    layout = tuple(axis if times == 1 else size * times for axis, size, times in entries)
    yield SlicePlan({"self": layout}, [(*repeats[:added], *layout)], prefer_whole=last_axis(layout))


def repeat_interleave(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice every dimension, if each element is repeated the same number of times."""
    repeats, dim = args["repeats"], args["dim"]
    require(isinstance(repeats, int) and repeats > 0 and dim is not None)
    layout = axis_per_dim(args["self"].shape)
    output = with_entry(layout, dim, Blocks(layout[dim], repeats))
    yield SlicePlan({"self": layout}, [output], {"output_size": None}, prefer_whole=layout[-1])


def reshape(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice the leading dimensions that both shapes have."""
    source, shape = args["self"], args["shape"]
    kept = sum(1 for _ in takewhile(lambda sizes: sizes[0] == sizes[1], zip(source.shape, shape, strict=False)))
    require(kept)
    layout = axis_per_dim(shape[:kept])
    output = (*layout, source.shape[kept:].numel())
    yield SlicePlan({"self": layout}, [output], {"shape": sliced_shape((*layout, *shape[kept:]))})
