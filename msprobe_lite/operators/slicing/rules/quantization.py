"""Slices operators that quantise, by the rows or blocks that have scales of their own."""

from collections.abc import Iterator

from msprobe_lite.bench_functions.quantization.block_quantizers import OUTER_BLOCK
from msprobe_lite.bench_functions.quantization.rounding import INT4_PER_WORD, INTEGER_DTYPES
from msprobe_lite.bench_functions.quantization.small_floats import MX_BLOCK, SMALL_FLOATS
from msprobe_lite.operators.slicing.arguments import BoundArguments
from msprobe_lite.operators.slicing.plan import WHOLE, Blocks, Layout, SlicePlan, axis_per_dim, require


def dynamic_quant(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice per-token quantisation by token."""
    require(args["quant_mode"] in (None, "pertoken") and args["group_index"] is None)
    name = args.name_of("input", "self")
    layout = axis_per_dim(args[name].shape, [-1])
    yield SlicePlan({name: layout, "smooth_scales": (..., *layout)}, [layout, layout[:-1]])


def quantize(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice every dimension. The scales and zero points go with `axis`, or are broadcast."""
    name = args.name_of("input", "self")
    layout = axis_per_dim(args[name].shape)
    require(args["dtype"] in INTEGER_DTYPES and (args["div_mode"] or INTEGER_DTYPES[args["dtype"]].itemsize == 1))
    axis = args["axis"] if args["div_mode"] else min(args["axis"], -1)
    parameters = {each: args[each].dim() for each in ("scales", "zero_points") if args[each] is not None}
    by_axis = {each: (layout[axis],) if dims == 1 else (..., *layout) for each, dims in parameters.items()}
    yield SlicePlan({name: layout} | by_axis, [layout], prefer_whole=layout[-1])


class _Tiles:
    """Divides an input into tiles that hold whole blocks, and gives the layouts of the tensors that follow from it.

    Args:
        shape: The input's shape.
        sizes: The length of a tile, by dimension. A dimension that does not end with a whole tile stays whole.
    """

    def __init__(self, shape: tuple[int, ...], sizes: dict[int, int]) -> None:
        self._shape, self._sizes = shape, [1] * len(shape)
        for dim, size in sizes.items():
            self._sizes[dim] = max(self._sizes[dim], size)

    def layout(self, shrunk: dict[int, int] | None = None) -> Layout:
        """Return the layout of a tensor that has one element for every `shrunk[dim]` of the input's."""
        factors = {dim % len(self._shape): factor for dim, factor in (shrunk or {}).items()}
        entries: list[Blocks | int] = []
        for dim, (length, size) in enumerate(zip(self._shape, self._sizes, strict=True)):
            factor = factors.get(dim, 1)
            entries.append(-(-length // factor) if length % size else Blocks(f"axis{dim}", size // factor))
        return tuple(entries)

    def mx_scales(self, dim: int, block: int = MX_BLOCK) -> Layout:
        """Return the layout of MX scales along `dim`, which come in pairs."""
        return (*self.layout({dim: 2 * block}), 2)


def _values_per_byte(args: BoundArguments) -> int:
    require(args["dst_type"] in SMALL_FLOATS)
    return SMALL_FLOATS[args["dst_type"]].per_byte


def mx_quant(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice every dimension, the quantised one by pairs of blocks."""
    axis, block, packed = args["axis"], args["block_size"], _values_per_byte(args)
    tiles = _Tiles(args["input"].shape, {-1: packed} | {axis: 2 * block})
    yield SlicePlan({"input": tiles.layout()}, [tiles.layout({-1: packed}), tiles.mx_scales(axis, block)])


def mx_quant_of_tiles(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice both of the last dimensions by pairs of blocks. The elements are returned once or for each axis."""
    tiles = _Tiles(args["input"].shape, dict.fromkeys((-1, -2), 2 * MX_BLOCK))
    elements = tiles.layout({-1: _values_per_byte(args)})
    outputs = [elements, tiles.mx_scales(-1), *[elements] * (args.schema.returns - 3), tiles.mx_scales(-2)]
    yield SlicePlan({"input": tiles.layout()}, outputs)


def grouped_mx_quant(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice by column."""
    rows, column = len(args["x"]), Blocks("column", _values_per_byte(args))
    pairs = rows // (2 * args["blocksize"]) + len(args["group_index"])
    yield SlicePlan({"x": (rows, column), "group_index": WHOLE}, [(rows, "column"), (pairs, column, 2)])


def dual_level_mx_quant(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice every dimension, the last one by the larger blocks."""
    tiles = _Tiles(args["input"].shape, {-1: OUTER_BLOCK})
    outputs = [tiles.layout({-1: 2}), tiles.layout({-1: OUTER_BLOCK}), tiles.mx_scales(-1)]
    yield SlicePlan({"input": tiles.layout(), "smooth_scale": tiles.layout()[-1:]}, outputs)


def norm_mx_quant(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice by row. A norm of a sum also returns that sum, and `rstd` is empty unless a gradient is needed."""
    inputs = [name for name in ("x", "x1", "x2") if args[name] is not None]
    *shape, width = args[inputs[0]].shape
    rows = axis_per_dim(shape)
    rstd = (*rows, 1) if all(args[name].requires_grad for name in inputs) else None
    total = [(*rows, width)] * (len(inputs) - 1)
    outputs = [(*rows, width // _values_per_byte(args)), *total, (*rows, -(-width // (2 * MX_BLOCK)), 2), rstd]
    yield SlicePlan(dict.fromkeys(inputs, rows) | dict.fromkeys(("gamma", "beta"), WHOLE), outputs)


def block_quant(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice by tile."""
    sizes = {-2: args["row_block_size"], -1: args["col_block_size"]}
    tiles = _Tiles(args["x"].shape, sizes)
    yield SlicePlan({"x": tiles.layout()}, [tiles.layout(), tiles.layout(sizes)])


def int4_pack(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice every dimension, the last one by whole words."""
    tiles = _Tiles(args["weight"].shape, {-1: INT4_PER_WORD})
    yield SlicePlan({"weight": tiles.layout()}, [tiles.layout({-1: INT4_PER_WORD})])
