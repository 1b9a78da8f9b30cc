"""Slices operators that work along some dimensions, such as softmax, scans and sorts, by their other dimensions."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from msprobe_lite.operators.slicing.arguments import BoundArguments
from msprobe_lite.operators.slicing.plan import WHOLE, SlicePlan, axis_per_dim, last_axis, require, with_entry


def dim_list(dims: int | Sequence[int] | None) -> Sequence[int]:
    """Return a `dim` argument as a list. Decline an empty one, which usually means all dimensions."""
    found = [dims] if isinstance(dims, int) else dims or []
    require(found and all(isinstance(dim, int) for dim in found))
    return found


def keep_other_dims(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice every dimension except those in `dim` or `dims`."""
    operands = args.operands()
    dims = dim_list(args.first("dim", "dims"))
    require(len({operand.dim() for operand in operands.values()}) == 1)
    layout = axis_per_dim(max(operands.values(), key=Tensor.numel).shape, dims)
    output = layout if args["k"] is None else with_entry(layout, dims[0], args["k"])
    yield SlicePlan(dict.fromkeys(operands, layout), [output] * args.schema.returns, prefer_whole=last_axis(layout))


def by_row(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice every dimension except the last. The other operands broadcast against the input."""
    require(not args["fixed_triu_mask"])
    layout = axis_per_dim(args.first("x", "y", "input", "self").shape, [-1])
    yield SlicePlan(dict.fromkeys(args.operands(), (..., *layout)) | {"rotate": WHOLE}, [layout])


def choices(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice `multinomial` by row."""
    require(args["self"].dim() == 2)
    yield SlicePlan({"self": ("row",)}, [("row", args["num_samples"])])


def distances(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice the distances between two sets of points by batch, and by the points of each set."""
    require(args["x1"].shape[:-2] == args["x2"].shape[:-2])
    batch = axis_per_dim(args["x1"].shape[:-2])
    yield SlicePlan({"x1": (*batch, "row"), "x2": (*batch, "column")}, [(*batch, "row", "column")])


def rotary_backward(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice the input's gradient by row, and the tables' gradients by the dimensions that they do not sum over."""
    shape, cosine, sine = args["grad"].shape, args["r1"], args["r2"]
    layout = axis_per_dim(shape, [-1])
    yield SlicePlan(dict.fromkeys(args.operands(), (..., *layout)), [layout])
    if (cosine.requires_grad or sine.requires_grad) and cosine.shape == sine.shape and cosine.dim() == len(shape):
        summed = [dim for dim, size in enumerate(cosine.shape) if size == 1]
        layout = axis_per_dim(cosine.shape, [*summed, -1])
        yield SlicePlan(dict.fromkeys(args.operands(), layout), [None, layout, layout])
