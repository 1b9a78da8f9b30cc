"""Matrix products: by batch, row and column. The inner axis stays whole."""

from collections.abc import Iterator

from torch import Tensor

from msprobe_lite.operators.slicing.layouts import WHOLE, Layout, Made, Piece, Plan, numbered, require
from msprobe_lite.operators.slicing.registry import Given, rule

# The left factor, the right one, and what is added to their product.
_OPERANDS = {
    "mm": ("self", "mat2", None),
    "bmm": ("self", "mat2", None),
    "_int_mm": ("self", "mat2", None),
    "mv": ("self", "vec", None),
    "matmul": ("self", "other", None),
    "addmm": ("mat1", "mat2", "self"),
    "_addmm_activation": ("mat1", "mat2", "self"),
    "addmv": ("mat", "vec", "self"),
    "baddbmm": ("batch1", "batch2", "self"),
}


def _layouts(left: Tensor, right: Tensor) -> tuple[Layout, Layout, Layout]:
    """Of both factors and their product, by the rules of `matmul`."""
    batch = numbered(max(left.shape[:-2], right.shape[:-2], key=len), name="batch")
    rows, columns = ("row",) * (left.dim() > 1), ("column",) * (right.dim() > 1)
    return (
        (..., *batch, "row", None) if rows else WHOLE,
        (..., *batch, None, "column") if columns else WHOLE,
        batch + rows + columns,
    )


@rule(" ".join(_OPERANDS))
def product(given: Given) -> Iterator[Plan]:
    left, right, term = _OPERANDS[given.signature.family]
    of_left, of_right, output = _layouts(given[left], given[right])
    yield Plan({left: of_left, right: of_right} | ({term: (..., *output)} if term else {}), [output])


@rule("addbmm")
def summed_batch(given: Given) -> Iterator[Plan]:
    # In place, it resizes a `self` that is broadcast.
    full = given["self"].shape == (given["batch1"].shape[1], given["batch2"].shape[2])
    require(full or "self" not in given.signature.written)
    inputs = {"batch1": (None, "row"), "batch2": (None, None, "column"), "self": (..., "row", "column")}
    yield Plan(inputs, [("row", "column")])


@rule("linear npu::npu_linear")
def linear(given: Given) -> Iterator[Plan]:
    source = given["input"]
    require(given["weight"].dim() == 2)
    rows = (*numbered(source.shape[:-2], name="batch"), "row") if source.dim() > 1 else ()
    yield Plan({"input": rows, "weight": ("column",), "bias": (..., *rows, "column")}, [(*rows, "column")])


@rule("npu::npu_linear_backward")
def linear_backward(given: Given) -> Iterator[Plan]:
    require(given["grad"].dim() == given["input"].dim() == 2)
    output = ("row", "column")
    yield Plan({"grad": ("row",), "input": output, "weight": (None, "column")}, [output, None])
    yield Plan({"grad": (None, "row"), "input": (None, "column"), "weight": output}, [None, output])


def _in_shape_of(operand: Tensor, layout: Layout) -> Made:
    """Releases differ in which axes of length 1 a gradient keeps."""
    shape = operand.shape

    def cut(piece: Piece, gradient: Tensor) -> Tensor:
        require([size for size in gradient.shape if size > 1] == [size for size in shape if size > 1])
        return piece.take(gradient.reshape(shape), layout).clone()

    return Made(cut, layout, traceable=True, relation="slice")


@rule("matmul_backward")
def matmul_backward(given: Given) -> Iterator[Plan]:
    grad, left, right = given["grad"], given["self"], given["other"]
    require(min(left.dim(), right.dim()) >= 2 and grad.dim() == max(left.dim(), right.dim()))
    for number, operand in enumerate((left, right)):
        # They also differ in whether they sum over a batch that is broadcast in part.
        own_batch = operand.shape[:-2] == grad.shape[:-2]
        if not given["mask"][number] or not (own_batch or operand.shape[:-2].numel() == 1):
            continue
        batch = numbered(grad.shape[:-2], name="batch") if own_batch else tuple(operand.shape[:-2])
        output, mask = (*batch, "row", "column"), [number == 0, number == 1]
        if number == 0:
            inputs = {"grad": (..., *batch, "row", None), "other": (..., *batch, "column", None), "self": output}
        else:
            inputs = {"grad": (..., *batch, None, "column"), "self": (..., *batch, None, "row"), "other": output}
        yield Plan(inputs, [_in_shape_of(operand, output) if wanted else None for wanted in mask], {"mask": mask})


@rule("_scaled_mm")
def scaled(given: Given) -> Iterator[Plan]:
    rows, columns = given["self"].shape[0], given["mat2"].shape[1]
    inputs = {"self": ("row",), "mat2": (None, "column"), "bias": (..., "column")}
    # Scales by block are left out, which spoils the plan.
    for name, shape, layout in (("scale_a", (rows, 1), ("row",)), ("scale_b", (1, columns), (None, "column"))):
        if given[name] is not None and given[name].shape == shape:
            inputs[name] = layout
    require(given.signature.returns == 1)
    yield Plan(inputs, [("row", "column")])


@rule("npu::npu_quant_matmul")
def quantized(given: Given) -> Iterator[Plan]:
    left, right, scale = given["x1"], given["x2"], given["scale"]
    # Wider integers hold several packed values.
    require(left.element_size() == right.element_size() == 1 and left.shape[-1] == right.shape[-2])
    require(scale.numel() == scale.shape[-1] and not (given["x1_dtype"] or given["x2_dtype"] or given["group_sizes"]))
    require(left.dim() > 1 and (given["pertoken_scale"] is None or given["pertoken_scale"].dim() == 1))
    of_left, of_right, output = _layouts(left, right)
    by_column = dict.fromkeys(("scale", "offset", "bias"), (..., *output))
    yield Plan({"x1": of_left, "x2": of_right, "pertoken_scale": ("row",)} | by_column, [output])


@rule("_grouped_mm")
def grouped(given: Given) -> Iterator[Plan]:
    left, right = given["self"], given["mat2"]
    # `offs` divides the rows, the inner axis or the columns, which then stay whole.
    layouts: dict[tuple[int, int], tuple[Layout, Layout, Layout]] = {
        (2, 3): (WHOLE, (None, None, "column"), (left.shape[0], "column")),
        (2, 2): (("row",), (None, "column"), (0 if given["offs"] is None else len(given["offs"]), "row", "column")),
        (3, 2): ((None, "row"), WHOLE, ("row", right.shape[-1])),
        (3, 3): _layouts(left, right),
    }
    require((left.dim(), right.dim()) in layouts and (given["offs"] is None) == (left.dim() == right.dim() == 3))
    of_left, of_right, output = layouts[left.dim(), right.dim()]
    yield Plan({"self": of_left, "mat2": of_right, "offs": WHOLE}, [output])


@rule("npu::npu_grouped_matmul")
def npu_grouped(given: Given) -> Iterator[Plan]:
    sources, weights, groups = given["x"], given["weight"], given["group_list"]
    require(len(sources) == 1 and sources[0].dim() == 2 and groups is not None and given["split_item"] in (2, 3))
    require(all(each.is_floating_point() for each in (*sources, *weights)) and not given["act_type"])
    require(len({weight.shape[-1] for weight in weights}) == 1 and given["group_type"] in (None, 0, 2))
    inputs = {"x": WHOLE, "weight": (..., "column"), "bias": (..., "column"), "group_list": WHOLE}
    if given["group_type"] == 2:
        yield Plan(inputs | {"x": ("row",)}, [(len(groups), "row", "column")])
    else:
        yield Plan(inputs, [(sources[0].shape[0], "column")])
