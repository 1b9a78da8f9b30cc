"""Defines convolutions, the operators that unfold an image for them, and the Fourier transforms."""

from functools import partial

import torch
from torch import Tensor

from msprobe_lite.bench_functions import aten_backward, aten_forward
from msprobe_lite.operators import error_model
from msprobe_lite.operators.define import define, define_each
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.samples import (
    Sample,
    SampleMaker,
    Samples,
    with_settings,
)
from msprobe_lite.operators.slicing.rules import along_dim, convolutions, images
from msprobe_lite.operators.spec import OpFlag, OpKind

# The kernel's size, the dilation, the padding and the stride.
_PATCHES = ([2, 2], [1, 1], [0, 0], [1, 1])


def _col2im_samples(make: SampleMaker) -> Samples:
    yield Sample(make.tensor(*make.shape(0, 1), 12, 6), [3, 4], *_PATCHES)


def _fft_samples(make: SampleMaker, *, last: int, real: bool = False) -> Samples:
    """Yield a transform along one dimension, with `last` as its last argument. A CPU has no 16-bit transforms."""
    x = make.tensor(3, 5, 4).to(make.statistic_dtype)
    yield Sample(x if real else torch.fft.rfft(x, 8, 1), [1], 0, last)


def _convolution(make: SampleMaker, dims: int, transposed: bool) -> tuple[Tensor, Tensor, Tensor, int]:
    """Return an input, a weight, a bias and the number of groups."""
    groups = make.choice(1, 1, 3)
    images, inputs, outputs = make.sizes(3, 1 if groups > 1 else 2, 3)
    channels = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    x = make.tensor(images, groups * inputs, *make.sizes(dims, 4, 6))
    return x, make.tensor(*channels, *make.sizes(dims, 1, 3)), make.tensor(groups * outputs), groups


def _convolution_samples(make: SampleMaker, *, flags: tuple[bool, ...] = ()) -> Samples:
    for transposed in (False, True):
        dims = make.choice(1, 2, 3)
        x, weight, bias, groups = _convolution(make, dims, transposed)
        geometry = (make.sizes(dims, 1, 2), make.sizes(dims, 0, 1), [1] * dims, transposed, [0] * dims)
        yield Sample(x, weight, make.maybe(bias), *geometry, groups, *flags)


def _conv_samples(make: SampleMaker, *, dims: int, transposed: bool = False) -> Samples:
    x, weight, bias, groups = _convolution(make, dims, transposed)
    yield Sample(x, weight, bias, groups=groups)
    yield Sample(x[0], weight, groups=groups)


def _cudnn_convolution_samples(make: SampleMaker, *, transposed: bool = False) -> Samples:
    x, weight, _, groups = _convolution(make, 2, transposed)
    padding = [[0, 0], [0, 0]] if transposed else [[0, 0]]
    yield Sample(x, weight, *padding, [1, 1], [1, 1], groups, False, True, False)


def _convolution_backward_samples(make: SampleMaker) -> Samples:
    for sample in _convolution_samples(make):
        x, weight, _, *geometry = sample.args
        grad = make.tensor(*torch.convolution(*sample.args).shape)
        yield Sample(grad, x, weight, [grad.shape[1]], *geometry, make.output_mask(3))


def _fft_r2c_backward_samples(make: SampleMaker) -> Samples:
    grad = torch.view_as_complex(make.contiguous(3, 11, 2).to(make.statistic_dtype))
    yield Sample(grad, [0, 1], 1, True, 21)


def _fft_c2r_backward_samples(make: SampleMaker) -> Samples:
    yield Sample(make.tensor(3, 21).to(make.statistic_dtype), [0, 1], 1)


def _stft_backward_samples(make: SampleMaker) -> Samples:
    grad, signal = (make.contiguous(*shape).to(make.statistic_dtype) for shape in ((3, 5, 7, 2), (3, 21)))
    for each in (torch.view_as_complex(grad), grad):
        yield Sample(each, signal, 8, 2, window=torch.hann_window(8, dtype=signal.dtype))


define(
    "aten::convolution",
    error=error_model.CONVOLUTION,
    slicing=convolutions.convolution,
    sample_inputs=_convolution_samples,
)
define(
    "aten::_convolution",
    error=error_model.CONVOLUTION,
    slicing=convolutions.convolution,
    sample_inputs=partial(_convolution_samples, flags=(False, False, True, False)),
)
define(
    "aten::conv1d",
    error=error_model.CONVOLUTION,
    slicing=convolutions.convolution,
    sample_inputs=partial(_conv_samples, dims=1),
)
define(
    "aten::conv2d",
    error=error_model.CONVOLUTION,
    slicing=convolutions.convolution,
    sample_inputs=partial(_conv_samples, dims=2),
)
define(
    "aten::conv3d",
    error=error_model.CONVOLUTION,
    slicing=convolutions.convolution,
    sample_inputs=partial(_conv_samples, dims=3),
)
define(
    "aten::cudnn_convolution",
    reference=Reference(aten_forward.cudnn_convolution),
    error=error_model.CONVOLUTION,
    slicing=convolutions.convolution,
    sample_inputs=_cudnn_convolution_samples,
)
define(
    "aten::conv_transpose1d",
    error=error_model.CONVOLUTION,
    slicing=partial(convolutions.convolution, transposed=True),
    sample_inputs=partial(_conv_samples, dims=1, transposed=True),
)
define(
    "aten::conv_transpose2d",
    error=error_model.CONVOLUTION,
    slicing=partial(convolutions.convolution, transposed=True),
    sample_inputs=partial(_conv_samples, dims=2, transposed=True),
)
define(
    "aten::conv_transpose3d",
    error=error_model.CONVOLUTION,
    slicing=partial(convolutions.convolution, transposed=True),
    sample_inputs=partial(_conv_samples, dims=3, transposed=True),
)
define(
    "aten::cudnn_convolution_transpose",
    reference=Reference(aten_forward.cudnn_convolution),
    error=error_model.CONVOLUTION,
    slicing=partial(convolutions.convolution, transposed=True),
    sample_inputs=partial(_cudnn_convolution_samples, transposed=True),
)
define(
    "aten::convolution_backward",
    error=error_model.CONVOLUTION_GRADIENT,
    slicing=convolutions.convolution_backward,
    sample_inputs=_convolution_backward_samples,
)
define_each(
    "aten::_slow_conv2d_backward",
    "aten::conv_tbc_backward",
    "aten::_convolution_double_backward",
    error=error_model.GRADIENT_SUM,
)

define("aten::im2col", kind=OpKind.EXACT, slicing=images.patches, sample_inputs=with_settings(*_PATCHES))
define("aten::col2im", error=error_model.SCATTER_ADD, slicing=images.patches, sample_inputs=_col2im_samples)
define("aten::unfold_backward", error=error_model.SCATTERED_GRADIENT)

define("aten::_fft_r2c", slicing=along_dim.keep_other_dims, sample_inputs=partial(_fft_samples, last=True, real=True))
define("aten::_fft_c2r", slicing=along_dim.keep_other_dims, sample_inputs=partial(_fft_samples, last=8))
define("aten::_fft_c2c", slicing=along_dim.keep_other_dims, sample_inputs=partial(_fft_samples, last=True))
define_each("aten::stft", "aten::istft", flags=OpFlag.LAZY_CONJUGATES)
define(
    "npu::fft_r2c_backward",
    reference=Reference(aten_backward.fft_r2c_backward),
    sample_inputs=_fft_r2c_backward_samples,
)
define(
    "npu::fft_c2r_backward",
    reference=Reference(aten_backward.fft_c2r_backward),
    sample_inputs=_fft_c2r_backward_samples,
)
define(
    "npu::stft_backward",
    error=error_model.GRADIENT_SUM,
    reference=Reference(aten_backward.stft_backward),
    sample_inputs=_stft_backward_samples,
)
