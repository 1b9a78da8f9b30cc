"""Defines matrix multiplications."""

from functools import partial

import torch

from msprobe_lite.bench_functions import linear
from msprobe_lite.bench_functions.moe import weight_gradients
from msprobe_lite.operators import error_model, matmul_operands
from msprobe_lite.operators.define import define, define_each
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.samples import Sample, SampleMaker, Samples
from msprobe_lite.operators.slicing.rules import matmul
from msprobe_lite.operators.spec import OpFlag

_BY_ROW_AND_COLUMN = matmul.by_row_and_column


def _mm_samples(make: SampleMaker) -> Samples:
    rows, inner, columns = make.sizes(3)
    yield Sample(make.tensor(rows, inner), make.tensor(inner, columns))
    yield Sample(make.tensor(rows, inner), make.tensor(inner, columns), out=make.tensor(0))
    square = make.tensor(rows, rows)
    yield Sample(square, square)


def _bmm_samples(make: SampleMaker) -> Samples:
    batch, rows, inner, columns = make.sizes(4)
    yield Sample(make.tensor(batch, rows, inner), make.tensor(batch, inner, columns))


def _out_dtype_samples(make: SampleMaker, *, batch: tuple[int, ...] = ()) -> Samples:
    rows, inner, columns = make.sizes(3)
    yield Sample(make.tensor(*batch, rows, inner), make.tensor(*batch, inner, columns), make.statistic_dtype)


def _mv_samples(make: SampleMaker) -> Samples:
    rows, inner = make.sizes(2)
    yield Sample(make.tensor(rows, inner), make.tensor(inner))


def _matmul_samples(make: SampleMaker) -> Samples:
    outer, batch, rows, inner, columns = make.sizes(5)
    yield Sample(make.tensor(outer, 1, rows, inner), make.tensor(batch, inner, columns))
    yield Sample(make.tensor(inner), make.tensor(batch, inner, columns))


def _matmul_backward_samples(make: SampleMaker) -> Samples:
    outer, batch, rows, inner, columns = make.sizes(5)
    for left, right, mask in (
        ((outer, batch), (), [True, True]),
        ((1,), (), [True, True]),
        ((batch,), (1,), [True, True]),
        ((), (batch,), [True, True]),
        ((batch,), (batch,), [False, True]),
    ):
        grad = make.tensor(*(left or right), rows, columns)
        yield Sample(grad, make.tensor(*left, rows, inner), make.tensor(*right, inner, columns), mask)


def _addmm_samples(make: SampleMaker) -> Samples:
    rows, inner, columns = make.sizes(3)
    operands = make.tensor(rows, inner), make.tensor(inner, columns)
    yield Sample(make.broadcastable(rows, columns), *operands, beta=2, alpha=3)


def _addmv_samples(make: SampleMaker) -> Samples:
    rows, inner = make.sizes(2)
    yield Sample(make.tensor(rows), make.tensor(rows, inner), make.tensor(inner))


def _baddbmm_samples(make: SampleMaker) -> Samples:
    batch, rows, inner, columns = make.sizes(4)
    operands = make.tensor(batch, rows, inner), make.tensor(batch, inner, columns)
    yield Sample(make.tensor(batch, rows, columns), *operands).in_place()


def _addbmm_samples(make: SampleMaker) -> Samples:
    batch, rows, inner, columns = make.sizes(4)
    yield Sample(make.broadcastable(rows, columns), make.tensor(batch, rows, inner), make.tensor(batch, inner, columns))


def _linear_samples(make: SampleMaker) -> Samples:
    inner, columns = make.sizes(2)
    yield Sample(make.tensor(*make.shape(0, 3), inner), make.tensor(columns, inner), make.maybe(make.tensor(columns)))


def _npu_linear_samples(make: SampleMaker) -> Samples:
    rows, columns = make.sizes(2)
    for bias in (None, make.tensor(columns)):
        yield Sample(make.tensor(rows, 16), make.tensor(columns, 16), bias)


def _npu_linear_backward_samples(make: SampleMaker) -> Samples:
    rows, columns = make.sizes(2)
    yield Sample(make.tensor(rows, columns), make.tensor(rows, 16), make.tensor(columns, 16))


def _matmul_add_samples(make: SampleMaker) -> Samples:
    yield Sample(make.contiguous(48, 16), make.contiguous(48, 32), make.contiguous(16, 32).to(make.statistic_dtype))


def _grouped_mm_samples(make: SampleMaker) -> Samples:
    # The kernels need strides, and the sizes of groups along a row, that are multiples of 16 bytes.
    rows, inner, columns = (16 * size for size in make.sizes(3, 1, 2))
    ends = torch.tensor([16, 48, 64], dtype=torch.int32)
    yield Sample(make.contiguous(64, inner), make.contiguous(3, inner, columns), ends)
    yield Sample(make.contiguous(rows, 64), make.contiguous(64, columns), ends)
    yield Sample(make.contiguous(3, rows, inner), make.contiguous(inner, 64), ends)


def _int_mm_samples(make: SampleMaker) -> Samples:
    yield Sample(*(make.integers(128, shape, torch.int8, start=-128) for shape in ((24, 16), (16, 8))))


def _scaled_mm_samples(make: SampleMaker) -> Samples:
    left, right = make.contiguous(16, 128).to(torch.float8_e4m3fn), make.contiguous(32, 128).to(torch.float8_e4m3fn).t()
    for shapes in (((), ()), ((16, 1), (1, 32))):
        scales = (make.positive(*shape).contiguous().to(make.statistic_dtype) for shape in shapes)
        yield Sample(left, right, *scales, make.maybe(make.tensor(32)), out_dtype=make.dtype)


define(
    "aten::mm",
    error=error_model.MATMUL,
    slicing=_BY_ROW_AND_COLUMN,
    operands=matmul_operands.mm,
    sample_inputs=_mm_samples,
)
define(
    "aten::bmm",
    error=error_model.MATMUL,
    slicing=_BY_ROW_AND_COLUMN,
    operands=matmul_operands.mm,
    sample_inputs=_bmm_samples,
)
define("aten::mm.dtype", reference=Reference(linear.mm_with_out_dtype), sample_inputs=_out_dtype_samples)
define(
    "aten::bmm.dtype",
    reference=Reference(linear.mm_with_out_dtype),
    sample_inputs=partial(_out_dtype_samples, batch=(3,)),
)
define("aten::_foreach_mm", flags=OpFlag.AUTOCAST_INSIDE)
define(
    "aten::mv", error=error_model.MATMUL, slicing=partial(_BY_ROW_AND_COLUMN, right="vec"), sample_inputs=_mv_samples
)
define(
    "aten::matmul",
    flags=OpFlag.KEEP_WHOLE,
    error=error_model.MATMUL,
    slicing=partial(_BY_ROW_AND_COLUMN, right="other"),
    operands=partial(matmul_operands.mm, right="other"),
    sample_inputs=_matmul_samples,
)
define(
    "aten::matmul_backward",
    error=error_model.MATMUL,
    reference=Reference(linear.matmul_backward),
    slicing=matmul.matmul_backward,
    operands=matmul_operands.matmul_backward,
    sample_inputs=_matmul_backward_samples,
)
define_each("aten::einsum", "aten::tensordot", error=error_model.MATMUL)
define(
    "aten::_trilinear", flags=OpFlag.AUTOCAST_INSIDE, error=error_model.MATMUL, autocast_caller="aten.bilinear.default"
)

# With a term added.
define(
    "aten::addmm",
    error=error_model.MATMUL,
    slicing=partial(_BY_ROW_AND_COLUMN, left="mat1", addend="self"),
    operands=matmul_operands.addmm,
    sample_inputs=_addmm_samples,
)
define(
    "aten::_addmm_activation",
    error=error_model.MATMUL,
    slicing=partial(_BY_ROW_AND_COLUMN, left="mat1", addend="self"),
    sample_inputs=_addmm_samples,
)
define(
    "aten::addmv",
    error=error_model.MATMUL,
    slicing=partial(_BY_ROW_AND_COLUMN, left="mat", right="vec", addend="self"),
    sample_inputs=_addmv_samples,
)
define(
    "aten::baddbmm",
    error=error_model.MATMUL,
    slicing=partial(_BY_ROW_AND_COLUMN, left="batch1", right="batch2", addend="self"),
    operands=partial(matmul_operands.addmm, left="batch1", right="batch2"),
    sample_inputs=_baddbmm_samples,
)
define("aten::addbmm", error=error_model.MATMUL, slicing=matmul.addbmm, sample_inputs=_addbmm_samples)
define(
    "aten::linear",
    error=error_model.MATMUL,
    slicing=matmul.linear,
    operands=matmul_operands.linear,
    sample_inputs=_linear_samples,
)
define("aten::linear_backward", error=error_model.GRADIENT_SUM)
define(
    "npu::npu_linear",
    error=error_model.MATMUL,
    reference=Reference(linear.linear),
    slicing=matmul.linear,
    operands=matmul_operands.linear,
    sample_inputs=_npu_linear_samples,
)
define(
    "npu::npu_linear_backward",
    error=error_model.MATMUL,
    reference=Reference(linear.linear_backward),
    slicing=matmul.linear_backward,
    sample_inputs=_npu_linear_backward_samples,
)
define(
    "atb::_npu_matmul_add_fp32",
    schema="(Tensor x, Tensor weight, Tensor(a!) C) -> ()",
    error=error_model.MATMUL,
    reference=Reference(weight_gradients.matmul_add, renames={"C": "total"}, writes={"C"}),
    slicing=matmul.added_to_total,
    sample_inputs=_matmul_add_samples,
)

# Grouped. The rows that belong to no group are not written.
define(
    "aten::_grouped_mm",
    flags=OpFlag.UNWRITTEN_GAPS,
    error=error_model.MATMUL,
    reference=Reference(linear.grouped_mm),
    slicing=matmul.grouped_mm,
    sample_inputs=_grouped_mm_samples,
)

# Quantized.
define("aten::_int_mm", slicing=_BY_ROW_AND_COLUMN, sample_inputs=_int_mm_samples)
define("aten::_scaled_mm", error=error_model.MATMUL, slicing=matmul.scaled_mm)
define("aten::_scaled_mm.default", reference=Reference(linear.scaled_mm), sample_inputs=_scaled_mm_samples)
define_each(
    "aten::_fake_quantize_learnable_per_tensor_affine_backward",
    "aten::_fake_quantize_learnable_per_channel_affine_backward",
    error=error_model.GRADIENT_SUM,
)
