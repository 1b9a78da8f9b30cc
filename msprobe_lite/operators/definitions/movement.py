"""Defines the operators that cast, copy, rearrange or fill data."""

from functools import partial
from typing import Any

import torch

from msprobe_lite.bench_functions import aten_backward, layout
from msprobe_lite.operators.define import define, define_each
from msprobe_lite.operators.npu import deviations
from msprobe_lite.operators.npu.behavior import NpuBehavior
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.samples import (
    Sample,
    SampleMaker,
    Samples,
    unary_samples,
    with_settings,
)
from msprobe_lite.operators.slicing.late import buffers, selection
from msprobe_lite.operators.slicing.rules import along_dim, concat, images, pointwise
from msprobe_lite.operators.spec import OpFlag, OpKind

# torch_npu's number for the tiled format FRACTAL_NZ.
_NZ_FORMAT = 29


def _copy_samples(make: SampleMaker) -> Samples:
    shape = make.shape()
    yield Sample(make.tensor(*shape), make.broadcastable(*shape)).in_place()
    yield Sample(make.tensors(), make.tensors()).foreach().in_place()


def _clone_samples(make: SampleMaker) -> Samples:
    yield from unary_samples(make)
    yield Sample(make.tensor(1).expand(make.shape()))


def _reshape_samples(make: SampleMaker) -> Samples:
    x = make.tensor(*make.sizes(3))
    yield Sample(x, [len(x), -1])


def _triangular_samples(make: SampleMaker) -> Samples:
    yield Sample(make.tensor(*make.sizes(3, 3, 6)), 1)
    yield Sample(make.tensor(2, 150, 131), make.choice(-70, 0, 1)).in_place()


def _pixel_shuffle_samples(make: SampleMaker) -> Samples:
    yield Sample(make.tensor(*make.shape(0, 2), 8, 6, 4), 2)


def _cat_samples(make: SampleMaker) -> Samples:
    x, dim = make.tensor(*make.sizes(3)), make.dim()
    yield Sample([make.tensor(0), x, x.narrow(dim, 0, 1), x], dim)


def _stack_samples(make: SampleMaker) -> Samples:
    shape = make.sizes(3)
    yield Sample([make.tensor(*shape), make.tensor(*shape)], make.random.randrange(-4, 4))


def _repeat_interleave_samples(make: SampleMaker) -> Samples:
    yield Sample(make.tensor(*make.sizes(3)), 3, make.dim())


def _repeat_interleave_int_backward_samples(make: SampleMaker) -> Samples:
    x = make.tensor(3, 5, 16)
    for dim in (None, 1, -1):
        yield Sample(make.tensor(*x.repeat_interleave(3, dim).shape), x, 3, dim)


def _repeat_interleave_tensor_backward_samples(make: SampleMaker) -> Samples:
    x = make.tensor(3, 5, 16)
    for repeats in (torch.tensor([2]), torch.tensor([1, 0, 3])):
        yield Sample(make.tensor(*x.repeat_interleave(repeats, 0).shape), x, repeats, 0)


def _confusion_transpose_samples(make: SampleMaker) -> Samples:
    yield Sample(make.tensor(2, 3, 4), [1, 2, 0], [4, 6], True)
    yield Sample(make.tensor(2, 3, 4), [1, 2, 0], [4, 2, 3], False)


def _confusion_transpose_backward_samples(make: SampleMaker) -> Samples:
    yield Sample(make.tensor(4, 6), [1, 2, 0], [2, 3, 4], False)
    yield Sample(make.tensor(3, 4, 2), [1, 2, 0], [2, 3, 4], True)


def _slice_scatter_samples(make: SampleMaker) -> Samples:
    x, dim = make.tensor(*make.sizes(3)), make.dim()
    yield Sample(make.tensor(*x.shape), x.narrow(dim, 1, x.shape[dim] - 1), dim, 1)


def _slice_backward_samples(make: SampleMaker) -> Samples:
    x, dim = make.tensor(*make.sizes(3)), make.dim()
    yield Sample(x.narrow(dim, 1, x.shape[dim] - 1), list(x.shape), dim, 1, 99, 1)


def _select_scatter_samples(make: SampleMaker) -> Samples:
    x, dim = make.tensor(*make.sizes(3)), make.dim()
    yield Sample(make.tensor(*x.shape), x.select(dim, 0), dim, 1)


def _select_backward_samples(make: SampleMaker) -> Samples:
    x, dim = make.tensor(*make.sizes(3)), make.dim()
    yield Sample(x.select(dim, 0), list(x.shape), dim, 1)


def _fill_samples(make: SampleMaker) -> Samples:
    yield Sample(make.tensor(*make.shape()), 2.5).in_place()


def _zero_samples(make: SampleMaker) -> Samples:
    yield Sample(make.tensor(*make.shape())).in_place()


def _factory_samples(make: SampleMaker, *, value: tuple[float, ...] = ()) -> Samples:
    yield Sample(make.shape(), *value, dtype=make.dtype)


def _new_factory_samples(make: SampleMaker, *, value: tuple[float, ...] = ()) -> Samples:
    yield Sample(make.tensor(3, 3), make.shape(), *value)


# Casts.
define_each(
    "aten::_to_copy",
    "aten::to",
    kind=OpKind.CAST,
    slicing=pointwise.like_input,
    npu=NpuBehavior(deviation=deviations.fp32_for_fp64),
    sample_inputs=with_settings(dtype=torch.bfloat16),
)
define(
    "aten::copy",
    kind=OpKind.CAST,
    flags=OpFlag.OVERWRITES_SELF,
    slicing=pointwise.broadcasting,
    sample_inputs=_copy_samples,
)
define_each("aten::_copy_from", "aten::_copy_from_and_resize", "aten::type_as", kind=OpKind.CAST)
_NPU_CAST: dict[str, Any] = {
    "kind": OpKind.CAST,
    "flags": OpFlag.DTYPE_AS_CODE,
    "reference": Reference(layout.dtype_cast),
    "slicing": pointwise.like_input,
}
define("npu::npu_dtype_cast", **_NPU_CAST, sample_inputs=with_settings(dtype=15))
define("npu::_npu_dtype_cast", **_NPU_CAST, sample_inputs=with_settings(dtype=torch.bfloat16))
define_each(
    "npu::npu_dtype_cast_backward",
    "npu::_npu_dtype_cast_backward",
    kind=OpKind.CAST,
    flags=OpFlag.DTYPE_AS_CODE,
    reference=Reference(layout.dtype_cast_backward),
    slicing=pointwise.like_input,
    sample_inputs=with_settings(dtype=torch.bfloat16),
)

# Copies. Under inference_mode, `contiguous`, `reshape` and their like arrive whole, and copy when they must.
define(
    "aten::clone",
    kind=OpKind.EXACT,
    flags=OpFlag.PLAIN_COPY,
    slicing=pointwise.like_input,
    sample_inputs=_clone_samples,
)
define_each(
    "aten::contiguous",
    "aten::resolve_conj",
    "aten::resolve_neg",
    "aten::lift_fresh_copy",
    kind=OpKind.EXACT,
    slicing=pointwise.like_input,
    sample_inputs=unary_samples,
)
define("aten::reshape", kind=OpKind.EXACT, slicing=concat.reshape, sample_inputs=_reshape_samples)
define_each(
    "aten::reshape_as",
    "aten::flatten",
    "aten::ravel",
    "aten::_reshape_copy",
    "aten::view_copy",
    "aten::permute_copy",
    "aten::transpose_copy",
    "aten::t_copy",
    "aten::expand_copy",
    "aten::slice_copy",
    "aten::select_copy",
    "aten::narrow_copy",
    "aten::unfold_copy",
    "aten::diagonal_copy",
    "aten::squeeze_copy",
    "aten::unsqueeze_copy",
    "aten::alias_copy",
    kind=OpKind.EXACT,
)
define("aten::view_as_complex_copy", flags=OpFlag.LAZY_CONJUGATES)
define_each("aten::as_strided_copy", "aten::as_strided_scatter", flags=OpFlag.READS_STORAGE)
define_each(
    "npu::npu_format_cast",
    "npu::_npu_format_cast",
    kind=OpKind.EXACT,
    reference=Reference(layout.format_cast),
    slicing=pointwise.like_input,
    sample_inputs=with_settings(_NZ_FORMAT),
)
define(
    "npu::npu_format_cast_",
    reference=Reference(layout.format_cast_into, writes={"input", "self"}),
    slicing=None,
    sample_inputs=with_settings(tensors=2),
)
define(
    "npu::npu_format_cast_.acl_format", reference=Reference(layout.format_cast), sample_inputs=with_settings(_NZ_FORMAT)
)
define_each("npu::npu_hans_encode", "npu::npu_hans_decode", flags=OpFlag.ACCEPTS_SWAPPED_MEMORY)

# Joining and splitting.
define("aten::cat", kind=OpKind.EXACT, slicing=concat.cat, late_slicing=selection.cat, sample_inputs=_cat_samples)
define_each("aten::concat", "aten::concatenate", slicing=concat.cat, sample_inputs=_cat_samples)
define("aten::stack", kind=OpKind.EXACT, slicing=concat.stack, sample_inputs=_stack_samples)
define("aten::_chunk_cat", kind=OpKind.EXACT, late_slicing=buffers.chunk_cat)
define("aten::split_with_sizes_copy", kind=OpKind.EXACT, late_slicing=buffers.split)
define_each("aten::block_diag", "aten::split_copy", "aten::unbind_copy", kind=OpKind.EXACT)

# Rearranging and repeating.
define("aten::flip", kind=OpKind.EXACT, slicing=along_dim.keep_other_dims, sample_inputs=with_settings([0, 2]))
define(
    "aten::roll",
    kind=OpKind.EXACT,
    late_slicing=selection.roll,
    slicing=along_dim.keep_other_dims,
    sample_inputs=with_settings([1, 2], [0, 2]),
)
define_each("aten::tril", "aten::triu", kind=OpKind.EXACT, slicing=concat.triangular, sample_inputs=_triangular_samples)
define("aten::repeat", kind=OpKind.EXACT, slicing=concat.repeat, sample_inputs=with_settings([2, 1, 3, 1]))
define(
    "aten::repeat_interleave",
    kind=OpKind.EXACT,
    slicing=concat.repeat_interleave,
    sample_inputs=_repeat_interleave_samples,
)
define(
    "npu::repeat_interleave_backward_int",
    reference=Reference(aten_backward.repeat_interleave_backward),
    sample_inputs=_repeat_interleave_int_backward_samples,
)
define(
    "npu::repeat_interleave_backward_tensor",
    reference=Reference(aten_backward.repeat_interleave_backward),
    sample_inputs=_repeat_interleave_tensor_backward_samples,
)
define_each(
    "aten::tile",
    "aten::rot90",
    "aten::diag_embed",
    "aten::channel_shuffle",
    kind=OpKind.EXACT,
)
define_each(
    "aten::pixel_shuffle",
    "aten::pixel_unshuffle",
    kind=OpKind.EXACT,
    slicing=images.pixel_shuffle,
    sample_inputs=_pixel_shuffle_samples,
)
define(
    "npu::npu_confusion_transpose",
    kind=OpKind.EXACT,
    reference=Reference(layout.confusion_transpose),
    sample_inputs=_confusion_transpose_samples,
)
define(
    "npu::npu_confusion_transpose_backward",
    kind=OpKind.EXACT,
    reference=Reference(layout.confusion_transpose_backward),
    sample_inputs=_confusion_transpose_backward_samples,
)

# Placing a tensor inside a larger one.
define(
    "aten::constant_pad_nd",
    kind=OpKind.EXACT,
    slicing=concat.constant_pad,
    sample_inputs=with_settings([0, 0, 1, -1], 3.0),
)
define(
    "aten::slice_scatter", kind=OpKind.EXACT, slicing=along_dim.keep_other_dims, sample_inputs=_slice_scatter_samples
)
define("aten::slice_backward", kind=OpKind.EXACT, slicing=concat.slice_backward, sample_inputs=_slice_backward_samples)
define("aten::select_scatter", kind=OpKind.EXACT, slicing=concat.select_backward, sample_inputs=_select_scatter_samples)
define(
    "aten::select_backward", kind=OpKind.EXACT, slicing=concat.select_backward, sample_inputs=_select_backward_samples
)
define_each("aten::diagonal_scatter", "aten::diagonal_backward", kind=OpKind.EXACT)

# Filling.
define(
    "aten::fill",
    kind=OpKind.EXACT,
    flags=OpFlag.OVERWRITES_SELF,
    slicing=pointwise.broadcasting,
    sample_inputs=_fill_samples,
)
define(
    "aten::zero",
    kind=OpKind.EXACT,
    flags=OpFlag.OVERWRITES_SELF,
    slicing=pointwise.broadcasting,
    sample_inputs=_zero_samples,
)
define_each("aten::fill_", "aten::zero_", flags=OpFlag.ACCEPTS_SWAPPED_MEMORY)
define_each("aten::zeros", "aten::ones", kind=OpKind.EXACT, slicing=pointwise.factory, sample_inputs=_factory_samples)
define(
    "aten::full", kind=OpKind.EXACT, slicing=pointwise.factory, sample_inputs=partial(_factory_samples, value=(1.5,))
)
define_each(
    "aten::new_zeros",
    "aten::new_ones",
    kind=OpKind.EXACT,
    flags=OpFlag.SHAPE_ONLY_INPUT,
    slicing=pointwise.factory,
    sample_inputs=_new_factory_samples,
)
define(
    "aten::new_full",
    kind=OpKind.EXACT,
    flags=OpFlag.SHAPE_ONLY_INPUT,
    slicing=pointwise.factory,
    sample_inputs=partial(_new_factory_samples, value=(1.5,)),
)
define_each(
    "aten::zeros_like",
    "aten::ones_like",
    kind=OpKind.EXACT,
    flags=OpFlag.SHAPE_ONLY_INPUT,
    slicing=pointwise.like_input,
    sample_inputs=unary_samples,
)
define(
    "aten::full_like",
    kind=OpKind.EXACT,
    flags=OpFlag.SHAPE_ONLY_INPUT,
    slicing=pointwise.like_input,
    sample_inputs=with_settings(2.5),
)
define_each("aten::scalar_tensor", "aten::eye", kind=OpKind.EXACT)
