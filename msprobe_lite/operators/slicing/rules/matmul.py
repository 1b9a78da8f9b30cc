"""Slices matmuls by batch, row and column. The inner dimension stays whole."""

from collections.abc import Iterator

from torch import Tensor

from msprobe_lite.bench_functions.quantization.rounding import INT4_PER_WORD
from msprobe_lite.operators.slicing.arguments import BoundArguments
from msprobe_lite.operators.slicing.plan import (
    WHOLE,
    Blocks,
    Computed,
    Layout,
    SliceContext,
    SlicePlan,
    axis_per_dim,
    require,
)


def _matmul_layouts(left: Tensor, right: Tensor) -> tuple[Layout, Layout, Layout]:
    """Return the layouts of both operands and of the output, with the broadcasting of `torch.matmul`."""
    batch = axis_per_dim(max(left.shape[:-2], right.shape[:-2], key=len), name="batch")
    rows, columns = ("row",) * (left.dim() > 1), ("column",) * (right.dim() > 1)
    return (
        (..., *batch, "row", None) if rows else WHOLE,
        (..., *batch, None, "column") if columns else WHOLE,
        batch + rows + columns,
    )


def by_row_and_column(
    args: BoundArguments, *, left: str = "self", right: str = "mat2", addend: str | None = None
) -> Iterator[SlicePlan]:
    """Slice `left @ right + addend`, where the three keywords name the operator's arguments."""
    left_layout, right_layout, output = _matmul_layouts(args[left], args[right])
    inputs = {left: left_layout, right: right_layout} | ({addend: (..., *output)} if addend else {})
    yield SlicePlan(inputs, [output])


def addbmm(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice by row and column. The batch is summed over, so it stays whole."""
    # The in-place form resizes a `self` that is broadcast.
    has_full_shape = args["self"].shape == (args["batch1"].shape[1], args["batch2"].shape[2])
    require(has_full_shape or "self" not in args.schema.written)
    inputs = {"batch1": (None, "row"), "batch2": (None, None, "column"), "self": (..., "row", "column")}
    yield SlicePlan(inputs, [("row", "column")])


def linear(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice by the leading dimensions of the input, and by output feature."""
    source = args["input"]
    require(args["weight"].dim() == 2)
    rows = (*axis_per_dim(source.shape[:-2], name="batch"), "row") if source.dim() > 1 else ()
    yield SlicePlan({"input": rows, "weight": ("column",), "bias": (..., *rows, "column")}, [(*rows, "column")])


def linear_backward(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice each of the two gradients by its own rows and columns."""
    require(args["grad"].dim() == args["input"].dim() == 2)
    output = ("row", "column")
    yield SlicePlan({"grad": ("row",), "input": output, "weight": (None, "column")}, [output, None])
    yield SlicePlan({"grad": (None, "row"), "input": (None, "column"), "weight": output}, [None, output])


def _in_shape_of(operand: Tensor, layout: Layout) -> Computed:
    """Reshape a gradient to its operand before slicing it. Releases differ in which dimensions of length 1 it keeps."""
    shape = operand.shape

    def slice_gradient(context: SliceContext, gradient: Tensor) -> Tensor:
        require([size for size in gradient.shape if size > 1] == [size for size in shape if size > 1])
        return context.gather(gradient.reshape(shape), layout).clone()

    return Computed(slice_gradient, layout, traceable=True, relation="slice")


def matmul_backward(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice each requested gradient by its own batch, rows and columns."""
    grad, left, right = args["grad"], args["self"], args["other"]
    require(min(left.dim(), right.dim()) >= 2 and grad.dim() == max(left.dim(), right.dim()))
    for number, operand in enumerate((left, right)):
        # Releases differ in whether they sum over a batch that is partly broadcast, so that case is left out.
        has_batch = operand.shape[:-2] == grad.shape[:-2]
        if not args["mask"][number] or not (has_batch or operand.shape[:-2].numel() == 1):
            continue
        batch = axis_per_dim(grad.shape[:-2], name="batch") if has_batch else tuple(operand.shape[:-2])
        output, mask = (*batch, "row", "column"), [number == 0, number == 1]
        if number == 0:
            inputs = {"grad": (..., *batch, "row", None), "other": (..., *batch, "column", None), "self": output}
        else:
            inputs = {"grad": (..., *batch, None, "column"), "self": (..., *batch, None, "row"), "other": output}
        yield SlicePlan(inputs, [_in_shape_of(operand, output) if wanted else None for wanted in mask], {"mask": mask})


def scaled_mm(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice an fp8 matmul by row and column, together with its row and column scales."""
    rows, columns = args["self"].shape[0], args["mat2"].shape[1]
    inputs = {"self": ("row",), "mat2": (None, "column"), "bias": (..., "column")}
    # Block scales get no layout, so such a call is not sliced.
    for name, shape, layout in (("scale_a", (rows, 1), ("row",)), ("scale_b", (1, columns), (None, "column"))):
        if args[name] is not None and args[name].shape == shape:
            inputs[name] = layout
    require(args.schema.returns == 1)
    yield SlicePlan(inputs, [("row", "column")])


def quant_matmul(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice an 8-bit matmul by batch, row and column, together with its scales."""
    left, right, scale = args["x1"], args["x2"], args["scale"]
    # Wider integers hold several packed values.
    require(left.element_size() == right.element_size() == 1 and left.shape[-1] == right.shape[-2])
    require(scale.numel() == scale.shape[-1] and not (args["x1_dtype"] or args["x2_dtype"] or args["group_sizes"]))
    require(left.dim() > 1 and (args["pertoken_scale"] is None or args["pertoken_scale"].dim() == 1))
    left_layout, right_layout, output = _matmul_layouts(left, right)
    by_column = dict.fromkeys(("scale", "offset", "bias"), (..., *output))
    yield SlicePlan({"x1": left_layout, "x2": right_layout, "pertoken_scale": ("row",)} | by_column, [output])


def weight_quant_matmul(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice by row and column. Where each word of the weight holds eight columns, those stay together."""
    x, weight = args["x"], args["weight"]
    require(x.dim() == weight.dim() == 2 and args["weight_dtype"] is None and args["quant_scale"] is None)
    packs_columns = weight.element_size() == 4 and len(weight) == x.shape[1]
    column = Blocks("column", INT4_PER_WORD if packs_columns else 1)
    by_column = dict.fromkeys(("antiquant_scale", "antiquant_offset", "bias"), (..., column))
    yield SlicePlan({"x": ("row",), "weight": (None, "column")} | by_column, [("row", column)])


def grouped_mm(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice torch's grouped matmul by the dimensions that `offs` does not divide into groups."""
    left, right = args["self"], args["mat2"]
    # By the operands' ranks. `offs` divides the rows, the inner dimension, the columns, or nothing.
    layouts: dict[tuple[int, int], tuple[Layout, Layout, Layout]] = {
        (2, 3): (WHOLE, (None, None, "column"), (left.shape[0], "column")),
        (2, 2): (("row",), (None, "column"), (0 if args["offs"] is None else len(args["offs"]), "row", "column")),
        (3, 2): ((None, "row"), WHOLE, ("row", right.shape[-1])),
        (3, 3): _matmul_layouts(left, right),
    }
    require((left.dim(), right.dim()) in layouts and (args["offs"] is None) == (left.dim() == right.dim() == 3))
    left_layout, right_layout, output = layouts[left.dim(), right.dim()]
    yield SlicePlan({"self": left_layout, "mat2": right_layout, "offs": WHOLE}, [output])


def added_to_total(args: BoundArguments) -> Iterator[SlicePlan]:
    """Slice a weight's gradient, which is added to a running total, by the total's row and column."""
    total = (..., "row", "column")
    yield SlicePlan(
        {"x": (None, "row"), "weight": (None, "column"), "group_list": WHOLE, "total": total, "C": total}, []
    )
