"""Defines the operators that work on each channel of an image separately: pooling, padding and resampling."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.operators import error_model
from msprobe_lite.operators.define import define, define_each
from msprobe_lite.operators.npu import saved_state
from msprobe_lite.operators.npu.behavior import NpuBehavior
from msprobe_lite.operators.output_rules import IndexTies
from msprobe_lite.operators.samples import Sample, SampleMaker, Samples
from msprobe_lite.operators.schema import Arguments
from msprobe_lite.operators.slicing.rules import images, pooling
from msprobe_lite.operators.spec import Amplifier, OpKind

_INT32_INDICES = NpuBehavior(saved_state=saved_state.int32_indices)
# For the samples: one more element in each dimension.
_PADDING = [1, 0, 0, 1, 1, 0]


def _unpool_targets(positions: Tensor, arguments: Arguments, spatial_dims: int) -> tuple[Tensor, Tensor]:
    indices = arguments["indices"].flatten(-spatial_dims)
    return positions.flatten(-spatial_dims).gather(-1, indices), arguments["self"]


def _images(make: SampleMaker, dims: int, *, batched: bool = False) -> Tensor:
    return make.tensor(*make.shape(2 if batched else 1, 2), *(6, 5, 4)[:dims])


def _pool_samples(make: SampleMaker, *, dims: int) -> Samples:
    """Yield a call whose second argument is a window or an output size."""
    yield Sample(_images(make, dims), [2, 3, 2][:dims])


def _window(dims: int) -> tuple[list[int], ...]:
    """Return a kernel size, a stride and a padding."""
    return [2] * dims, [2] * dims, [0] * dims


def _max_pool_backward_samples(make: SampleMaker, *, dims: int, with_indices: bool = True) -> Samples:
    x, settings = _images(make, dims), (*_window(dims), [1] * dims, False)
    pooled, indices = getattr(torch.ops.aten, f"max_pool{dims}d_with_indices")(x, *settings)
    yield Sample(make.tensor(*pooled.shape), x, *settings, *([indices] if with_indices else []))


def _adaptive_max_pool_backward_samples(make: SampleMaker, *, dims: int) -> Samples:
    x = _images(make, dims)
    pooled, indices = getattr(torch.ops.aten, f"adaptive_max_pool{dims}d")(x, [3] * dims)
    yield Sample(make.tensor(*pooled.shape), x, indices)


def _max_unpool_samples(make: SampleMaker, *, dims: int) -> Samples:
    x, (kernel, stride, padding) = _images(make, dims), _window(dims)
    pooled, indices = getattr(torch.ops.aten, f"max_pool{dims}d_with_indices")(x, kernel)
    yield Sample(pooled, indices, list(x.shape[-dims:]), *([stride, padding] if dims == 3 else []))


def _avg_pool_backward_samples(make: SampleMaker, *, dims: int) -> Samples:
    x = _images(make, dims)
    grad = make.tensor(*x.shape[:-dims], *(size // 2 for size in x.shape[-dims:]))
    yield Sample(grad, x, *_window(dims), False, True, None)


def _adaptive_avg_pool_backward_samples(make: SampleMaker, *, dims: int) -> Samples:
    x = _images(make, dims)
    yield Sample(make.tensor(*x.shape[:-dims], *[3] * dims), x)


def _adaptive_avg_pool3d_backward_samples(make: SampleMaker, *, dims: int) -> Samples:
    """Yield a call with `grad_input`, because this operator has no other overload."""
    for sample in _adaptive_avg_pool_backward_samples(make, dims=dims):
        yield Sample(*sample.args, grad_input=make.contiguous(*sample.args[1].shape))


def _pad_samples(make: SampleMaker, *, dims: int) -> Samples:
    yield Sample(_images(make, dims), _PADDING[: 2 * dims])


def _pad_backward_samples(make: SampleMaker, *, dims: int) -> Samples:
    x = _images(make, dims)
    yield Sample(make.tensor(*x.shape[:-dims], *(size + 1 for size in x.shape[-dims:])), x, _PADDING[: 2 * dims])


def _grid_samples(make: SampleMaker, *, dims: int) -> Samples:
    """Yield a bilinear sampling. A CPU has no 16-bit kernel for it in older releases."""
    x, grid = make.tensor(3, 4, *make.sizes(dims)), make.tensor(3, *make.sizes(dims), dims).tanh()
    yield Sample(x.to(make.statistic_dtype), grid.to(make.statistic_dtype), 0, 0, make.flag())


def _grid_backward_samples(make: SampleMaker, *, dims: int) -> Samples:
    for sample in _grid_samples(make, dims=dims):
        x, grid = sample.args[:2]
        yield Sample(make.tensor(*x.shape[:2], *grid.shape[1:-1]).to(x.dtype), *sample.args, make.output_mask(2))


def _upsample_samples(make: SampleMaker, *, dims: int, nearest: bool = False) -> Samples:
    align_corners = () if nearest else (make.flag(),)
    yield Sample(_images(make, dims, batched=True), [7, 9, 5][:dims], *align_corners)
    yield Sample(_images(make, dims, batched=True), None, *align_corners, [2.0] * dims)


def _upsample_backward_samples(make: SampleMaker, *, dims: int, nearest: bool = False) -> Samples:
    grad, align_corners = _images(make, dims, batched=True), () if nearest else (make.flag(),)
    yield Sample(grad, list(grad.shape[2:]), [*grad.shape[:2], *[3] * dims], *align_corners)


def _forward(dims: int, samples: Callable[..., Samples], **options: bool) -> dict[str, Any]:
    """Return the slicing rule and the samples of an operator with `dims` spatial dimensions."""
    slicing = partial(pooling.by_image_and_channel, spatial_dims=dims)
    return {"slicing": slicing, "sample_inputs": partial(samples, dims=dims, **options)}


def _gradient(dims: int, samples: Callable[..., Samples], **options: bool) -> dict[str, Any]:
    """Return the same for a backward operator."""
    fields = _forward(dims, samples, **options)
    return fields | {"slicing": partial(fields["slicing"], backward=True)}


# Max pooling.
define_each(
    "aten::max_pool1d", "aten::max_pool1d_with_indices", "aten::adaptive_max_pool1d", **_forward(1, _pool_samples)
)
define("aten::max_pool2d", **_forward(2, _pool_samples))
define("aten::max_pool3d", **_forward(3, _pool_samples))
define(
    "aten::max_pool2d_with_indices",
    **_forward(2, _pool_samples),
    kind=OpKind.EXACT,
    ties=IndexTies(spatial_dims=2),
    npu=NpuBehavior(saved_state=saved_state.pooling_mask),
)
define(
    "aten::adaptive_max_pool2d",
    **_forward(2, _pool_samples),
    kind=OpKind.EXACT,
    ties=IndexTies(spatial_dims=2),
    npu=_INT32_INDICES,
)
define_each(
    "aten::max_pool3d_with_indices",
    "aten::adaptive_max_pool3d",
    **_forward(3, _pool_samples),
    kind=OpKind.EXACT,
    ties=IndexTies(spatial_dims=3),
    npu=_INT32_INDICES,
)
define("aten::max_pool2d_backward", **_gradient(2, _max_pool_backward_samples, with_indices=False))
define(
    "aten::max_pool2d_with_indices_backward",
    **_gradient(2, _max_pool_backward_samples),
    error=error_model.SCATTERED_GRADIENT,
    npu=NpuBehavior(saved_state=saved_state.pooling_mask_backward),
    amplifies=Amplifier.KINK,
)
define(
    "aten::adaptive_max_pool2d_backward",
    **_gradient(2, _adaptive_max_pool_backward_samples),
    error=error_model.SCATTERED_GRADIENT,
    npu=_INT32_INDICES,
    amplifies=Amplifier.KINK,
)
define(
    "aten::max_pool3d_with_indices_backward",
    **_gradient(3, _max_pool_backward_samples),
    error=error_model.SCATTERED_GRADIENT,
    npu=_INT32_INDICES,
    amplifies=Amplifier.KINK,
)
define(
    "aten::adaptive_max_pool3d_backward",
    **_gradient(3, _adaptive_max_pool_backward_samples),
    error=error_model.SCATTERED_GRADIENT,
    npu=_INT32_INDICES,
    amplifies=Amplifier.KINK,
)
define(
    "aten::max_unpool2d",
    **_forward(2, _max_unpool_samples),
    kind=OpKind.EXACT,
    scatter_targets=partial(_unpool_targets, spatial_dims=2),
    npu=_INT32_INDICES,
)
define(
    "aten::max_unpool3d",
    **_forward(3, _max_unpool_samples),
    kind=OpKind.EXACT,
    scatter_targets=partial(_unpool_targets, spatial_dims=3),
    npu=_INT32_INDICES,
)

# Average pooling.
define_each("aten::avg_pool1d", "aten::adaptive_avg_pool1d", **_forward(1, _pool_samples))
define_each("aten::avg_pool2d", "aten::adaptive_avg_pool2d", "aten::_adaptive_avg_pool2d", **_forward(2, _pool_samples))
define_each("aten::avg_pool3d", "aten::adaptive_avg_pool3d", "aten::_adaptive_avg_pool3d", **_forward(3, _pool_samples))
define("aten::avg_pool2d_backward", **_gradient(2, _avg_pool_backward_samples), error=error_model.SCATTERED_GRADIENT)
define(
    "aten::_adaptive_avg_pool2d_backward",
    **_gradient(2, _adaptive_avg_pool_backward_samples),
    error=error_model.SCATTERED_GRADIENT,
)
define("aten::avg_pool3d_backward", **_gradient(3, _avg_pool_backward_samples), error=error_model.SCATTERED_GRADIENT)
define(
    "aten::_adaptive_avg_pool3d_backward",
    **_gradient(3, _adaptive_avg_pool_backward_samples),
    error=error_model.SCATTERED_GRADIENT,
)
define(
    "aten::adaptive_avg_pool3d_backward",
    **_gradient(3, _adaptive_avg_pool3d_backward_samples),
    error=error_model.GRADIENT_SUM,
)

# Padding.
define_each("aten::reflection_pad1d", "aten::replication_pad1d", **_forward(1, _pad_samples), kind=OpKind.EXACT)
define_each("aten::reflection_pad2d", "aten::replication_pad2d", **_forward(2, _pad_samples), kind=OpKind.EXACT)
define_each("aten::reflection_pad3d", "aten::replication_pad3d", **_forward(3, _pad_samples), kind=OpKind.EXACT)
define_each(
    "aten::reflection_pad1d_backward",
    "aten::replication_pad1d_backward",
    **_gradient(1, _pad_backward_samples),
    error=error_model.SCATTERED_GRADIENT,
)
define_each(
    "aten::reflection_pad2d_backward",
    "aten::replication_pad2d_backward",
    **_gradient(2, _pad_backward_samples),
    error=error_model.SCATTERED_GRADIENT,
)
define_each(
    "aten::reflection_pad3d_backward",
    "aten::replication_pad3d_backward",
    **_gradient(3, _pad_backward_samples),
    error=error_model.SCATTERED_GRADIENT,
)

# Upsampling.
define_each(
    "aten::upsample_nearest1d", "aten::_upsample_nearest_exact1d", **_forward(1, _upsample_samples, nearest=True)
)
define("aten::upsample_linear1d", **_forward(1, _upsample_samples))
define_each(
    "aten::upsample_nearest2d", "aten::_upsample_nearest_exact2d", **_forward(2, _upsample_samples, nearest=True)
)
define_each(
    "aten::upsample_bilinear2d",
    "aten::upsample_bicubic2d",
    "aten::_upsample_bilinear2d_aa",
    "aten::_upsample_bicubic2d_aa",
    **_forward(2, _upsample_samples),
)
define_each(
    "aten::upsample_nearest3d", "aten::_upsample_nearest_exact3d", **_forward(3, _upsample_samples, nearest=True)
)
define("aten::upsample_trilinear3d", **_forward(3, _upsample_samples))
define_each(
    "aten::upsample_nearest1d_backward",
    "aten::_upsample_nearest_exact1d_backward",
    **_gradient(1, _upsample_backward_samples, nearest=True),
    error=error_model.GRADIENT_SUM,
)
define_each(
    "aten::upsample_nearest2d_backward",
    "aten::_upsample_nearest_exact2d_backward",
    **_gradient(2, _upsample_backward_samples, nearest=True),
    error=error_model.GRADIENT_SUM,
)
define_each(
    "aten::upsample_nearest3d_backward",
    "aten::_upsample_nearest_exact3d_backward",
    **_gradient(3, _upsample_backward_samples, nearest=True),
    error=error_model.GRADIENT_SUM,
)
define(
    "aten::upsample_linear1d_backward", **_gradient(1, _upsample_backward_samples), error=error_model.SCATTERED_GRADIENT
)
define_each(
    "aten::upsample_bilinear2d_backward",
    "aten::upsample_bicubic2d_backward",
    "aten::_upsample_bilinear2d_aa_backward",
    "aten::_upsample_bicubic2d_aa_backward",
    **_gradient(2, _upsample_backward_samples),
    error=error_model.SCATTERED_GRADIENT,
)
define(
    "aten::upsample_trilinear3d_backward",
    **_gradient(3, _upsample_backward_samples),
    error=error_model.SCATTERED_GRADIENT,
)
define("aten::_upsample_lanczos2d_aa_backward", error=error_model.GRADIENT_SUM)

# Sampling on a grid.
define("aten::grid_sampler_2d", slicing=images.grid_sample, sample_inputs=partial(_grid_samples, dims=2))
define("aten::grid_sampler_3d", slicing=images.grid_sample, sample_inputs=partial(_grid_samples, dims=3))
_GRID_GRADIENT: dict[str, Any] = {
    "error": error_model.GRADIENT_SUM,
    "slicing": images.grid_sample_backward,
    "amplifies": Amplifier.KINK,
}
define("aten::grid_sampler_2d_backward", **_GRID_GRADIENT, sample_inputs=partial(_grid_backward_samples, dims=2))
define("aten::grid_sampler_3d_backward", **_GRID_GRADIENT, sample_inputs=partial(_grid_backward_samples, dims=3))
define_each(
    "aten::cudnn_grid_sampler_backward",
    "aten::_grid_sampler_2d_cpu_fallback_backward",
    "aten::affine_grid_generator_backward",
    "aten::cudnn_affine_grid_generator_backward",
    error=error_model.GRADIENT_SUM,
)
