"""Defines normalization layers and their gradients."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.bench_functions import aten_backward, norms
from msprobe_lite.operators import error_model
from msprobe_lite.operators.define import define, define_each
from msprobe_lite.operators.npu import saved_state
from msprobe_lite.operators.npu.behavior import NpuBehavior
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.samples import (
    Sample,
    SampleMaker,
    Samples,
    with_settings,
)
from msprobe_lite.operators.schema import Arguments
from msprobe_lite.operators.slicing.rules import norms as norms_slicing
from msprobe_lite.operators.spec import Amplifier, OpFlag


def _statistics_in_eval(arguments: Arguments) -> tuple[int, ...]:
    return () if arguments.get("training") else (1, 2)


def _rows_and_weight(make: SampleMaker) -> tuple[Tensor, Tensor]:
    """Return an input, and a weight that has the shape of its last one or two dimensions."""
    width = [*make.shape(0, 1), 16]
    return make.tensor(*make.shape(1, 2), *width), make.tensor(*width)


def _layer_norm_samples(make: SampleMaker) -> Samples:
    x, weight = _rows_and_weight(make)
    yield Sample(x, list(weight.shape), weight, make.tensor(*weight.shape), 1e-5)
    yield Sample(x, list(weight.shape), make.maybe(weight), None, 0.1)


def _statistics(make: SampleMaker, x: Tensor, dims: int, *, centered: bool = True) -> tuple[Tensor, Tensor]:
    """Return the mean and the `rstd` over the last dimensions, as a forward kernel saves them."""
    x, last = x.to(make.statistic_dtype).contiguous(), list(range(-dims, 0))
    mean = x.mean(last, keepdim=True)
    return mean, ((x - mean if centered else x).square().mean(last, keepdim=True) + 1e-6).rsqrt()


def _layer_norm_backward_samples(make: SampleMaker) -> Samples:
    x, weight = _rows_and_weight(make)
    saved, bias = _statistics(make, x, weight.dim()), make.tensor(*weight.shape)
    yield Sample(make.tensor(*x.shape), x, list(weight.shape), *saved, weight, bias, make.output_mask(3))


def _rms_norm_samples(make: SampleMaker) -> Samples:
    x, weight = _rows_and_weight(make)
    yield Sample(x, list(weight.shape), weight, 1e-6)


def _rms_norm_backward_samples(make: SampleMaker) -> Samples:
    x, weight = _rows_and_weight(make)
    _, rstd = _statistics(make, x, weight.dim(), centered=False)
    yield Sample(make.tensor(*x.shape), x, list(weight.shape), rstd, weight, [True, True])


def _npu_rms_norm_samples(make: SampleMaker) -> Samples:
    for width in ([16], [5, 16]):
        yield Sample(make.tensor(3, 5, 16), make.tensor(*width), 0.1)
    yield Sample(make.tensor(3, 5, 16) / 512, make.tensor(16))  # so small that the default epsilon matters


def _npu_rms_norm_backward_samples(make: SampleMaker) -> Samples:
    for width in ([16], [5, 16]):
        x = make.tensor(3, 5, 16)
        _, rstd = _statistics(make, x, len(width), centered=False)
        yield Sample(make.tensor(*x.shape), x, make.tensor(*width), rstd)


def _add_rms_norm_samples(make: SampleMaker) -> Samples:
    x, weight = _rows_and_weight(make)
    yield Sample(x, make.tensor(*x.shape), weight)


def _add_rms_norm_bias_samples(make: SampleMaker) -> Samples:
    operands = make.contiguous(5, 32), make.contiguous(5, 32), make.contiguous(32)
    yield Sample(*operands)
    yield Sample(*operands, make.contiguous(32), 0.1)


def _batch_norm(make: SampleMaker) -> list[Tensor]:
    """Return an input, a weight, a bias, a running mean and a running variance."""
    images, channels = make.sizes(2)
    vectors = (make.positive(channels).to(make.statistic_dtype) for _ in range(4))
    return [make.contiguous(images, channels, 3, 2), *vectors]


def _batch_norm_samples(make: SampleMaker, *, flags: tuple[bool, ...] = ()) -> Samples:
    for training in (True, False):
        yield Sample(*_batch_norm(make), training, 0.1, 1e-5, *flags)


def _fixed_mode_batch_norm_samples(make: SampleMaker) -> Samples:
    yield Sample(*_batch_norm(make), 0.1, 1e-5)


def _batch_norm_backward(make: SampleMaker) -> list[Tensor]:
    """Return a gradient, an input, a weight, the running statistics and the saved ones."""
    x, weight, _, *running = _batch_norm(make)
    saved = (statistic.flatten() for statistic in _statistics(make, x.transpose(0, 1), 3))
    return [make.contiguous(*x.shape), x, weight, *running, *saved]


def _batch_norm_backward_samples(make: SampleMaker, *, reserve: bool = False) -> Samples:
    last = [torch.zeros(0, dtype=torch.uint8)] if reserve else []
    yield Sample(*_batch_norm_backward(make), make.flag(), 1e-5, make.output_mask(3), *last)


def _cudnn_batch_norm_backward_samples(make: SampleMaker, *, reserve: bool = False) -> Samples:
    grad, x, *others = _batch_norm_backward(make)
    yield Sample(x, grad, *others, 1e-5, *([torch.zeros(7, dtype=torch.uint8)] if reserve else []))


def _group_norm(make: SampleMaker) -> tuple[Tensor, Tensor, Tensor, int]:
    """Return an input, a weight, a bias and the number of groups."""
    images, groups, group_size = make.sizes(3)
    channels = groups * group_size
    return make.contiguous(images, channels, 6), make.tensor(channels), make.tensor(channels), groups


def _weight_norm_samples(make: SampleMaker) -> Samples:
    yield Sample(make.contiguous(4, 3, 5), make.contiguous(4, 1, 1), 0)
    yield Sample(make.contiguous(4, 3, 5), make.contiguous(1, 1, 5), 2)


def _weight_norm_backward_samples(make: SampleMaker) -> Samples:
    for v, g, dim in (sample.args for sample in _weight_norm_samples(make)):
        yield Sample(make.contiguous(*v.shape), v, g, torch.norm_except_dim(v.to(make.statistic_dtype), 2, dim), dim)


def _group_norm_samples(make: SampleMaker) -> Samples:
    x, weight, bias, groups = _group_norm(make)
    yield Sample(x, groups, weight, bias)


def _native_group_norm_samples(make: SampleMaker) -> Samples:
    x, weight, bias, groups = _group_norm(make)
    yield Sample(x, weight, bias, *x.shape, groups, 1e-5)


def _group_norm_backward_samples(make: SampleMaker) -> Samples:
    x, weight, bias, groups = _group_norm(make)
    _, *saved = torch.ops.aten.native_group_norm(x, weight, bias, *x.shape, groups, 1e-5)
    yield Sample(make.contiguous(*x.shape), x, *saved, weight, *x.shape, groups, make.output_mask(3))


def _group_norm_silu_samples(make: SampleMaker) -> Samples:
    yield Sample(*_group_norm(make), 0.1)


# Layer norm and RMS norm.
define("aten::layer_norm", slicing=norms_slicing.layer_norm, sample_inputs=_layer_norm_samples)
define(
    "aten::native_layer_norm",
    slicing=norms_slicing.layer_norm,
    amplifies=Amplifier.ACCUMULATION,
    sample_inputs=_layer_norm_samples,
)
define(
    "aten::native_layer_norm_backward",
    error=error_model.GRADIENT_SUM,
    slicing=norms_slicing.layer_norm_backward,
    sample_inputs=_layer_norm_backward_samples,
)
define(
    "npu::npu_layer_norm_eval",
    reference=Reference(norms.layer_norm_eval),
    slicing=norms_slicing.layer_norm,
    sample_inputs=_layer_norm_samples,
)
define(
    "aten::rms_norm", flags=OpFlag.EPS_FOLLOWS_DTYPE, slicing=norms_slicing.layer_norm, sample_inputs=_rms_norm_samples
)
define(
    "aten::_fused_rms_norm",
    flags=OpFlag.EPS_FOLLOWS_DTYPE,
    reference=Reference(norms.rms_norm),
    slicing=norms_slicing.layer_norm,
    sample_inputs=_rms_norm_samples,
)
define(
    "aten::_fused_rms_norm_backward",
    error=error_model.GRADIENT_SUM,
    reference=Reference(norms.rms_norm_backward),
    slicing=norms_slicing.layer_norm_backward,
    sample_inputs=_rms_norm_backward_samples,
)
define(
    "npu::npu_rms_norm",
    reference=Reference(norms.npu_rms_norm),
    slicing=norms_slicing.layer_norm,
    sample_inputs=_npu_rms_norm_samples,
)
define(
    "npu::npu_rms_norm_backward",
    error=error_model.GRADIENT_SUM,
    reference=Reference(norms.npu_rms_norm_backward),
    slicing=norms_slicing.layer_norm_backward,
    sample_inputs=_npu_rms_norm_backward_samples,
)
define(
    "npu::npu_add_rms_norm",
    reference=Reference(norms.add_rms_norm),
    slicing=norms_slicing.layer_norm,
    sample_inputs=_add_rms_norm_samples,
)
define(
    "_C_ascend::npu_add_rms_norm_bias",
    confirmed="vllm-ascend's `test_add_rms_norm_bias.py`",
    schema=(
        "(Tensor x1, Tensor x2, Tensor gamma, Tensor? beta=None, float epsilon=1e-6) "
        "-> (Tensor y, Tensor rstd, Tensor x)"
    ),
    reference=Reference(norms.add_rms_norm_bias),
    slicing=norms_slicing.layer_norm,
    sample_inputs=_add_rms_norm_bias_samples,
)
define(
    "npu::npu_gemma_rms_norm",
    confirmed="op-plugin's `test_npu_gemma_rms_norm.py`",
    reference=Reference(norms.gemma_rms_norm),
    slicing=norms_slicing.layer_norm,
    sample_inputs=_npu_rms_norm_samples,
)
define(
    "_C_ascend::npu_gemma_rms_norm",
    schema="(Tensor x, Tensor gamma, float epsilon=1e-6) -> (Tensor y, Tensor rstd)",
    like="npu::npu_gemma_rms_norm",
    reference=Reference(norms.gemma_rms_norm, renames={"x": "input"}),
)

# Batch norm.
define("aten::batch_norm", slicing=norms_slicing.batch_norm, sample_inputs=partial(_batch_norm_samples, flags=(False,)))
define_each(
    "aten::native_batch_norm",
    "aten::_native_batch_norm_legit",
    slicing=norms_slicing.batch_norm,
    unspecified=_statistics_in_eval,
    npu=NpuBehavior(saved_state=saved_state.batch_norm_statistic),
    sample_inputs=_batch_norm_samples,
)
define(
    "aten::_native_batch_norm_legit_no_training",
    slicing=norms_slicing.batch_norm,
    unspecified=(1, 2),
    sample_inputs=_fixed_mode_batch_norm_samples,
)
define(
    "aten::_batch_norm_no_update",
    slicing=norms_slicing.batch_norm,
    unspecified=(1, 2, 3),
    sample_inputs=_fixed_mode_batch_norm_samples,
)
define(
    "aten::_batch_norm_with_update",
    slicing=partial(norms_slicing.batch_norm, always_training=True),
    unspecified=(3,),
    sample_inputs=_fixed_mode_batch_norm_samples,
)
define_each(
    "aten::cudnn_batch_norm",
    "aten::miopen_batch_norm",
    reference=Reference(norms.batch_norm),
    slicing=norms_slicing.batch_norm,
    sample_inputs=_batch_norm_samples,
)
define(
    "aten::native_batch_norm_backward",
    error=error_model.BATCH_NORM_GRADIENT,
    slicing=norms_slicing.batch_norm_backward,
    npu=NpuBehavior(saved_state=saved_state.batch_norm_backward_statistic),
    sample_inputs=_batch_norm_backward_samples,
)
define(
    "aten::batch_norm_backward",
    error=error_model.BATCH_NORM_GRADIENT,
    slicing=norms_slicing.batch_norm_backward,
    sample_inputs=partial(_batch_norm_backward_samples, reserve=True),
)
_LIBRARY_BATCH_NORM_BACKWARD: dict[str, Any] = {
    "error": error_model.BATCH_NORM_GRADIENT,
    "reference": Reference(norms.batch_norm_backward),
    "slicing": norms_slicing.batch_norm_backward,
}
define(
    "aten::cudnn_batch_norm_backward",
    **_LIBRARY_BATCH_NORM_BACKWARD,
    sample_inputs=partial(_cudnn_batch_norm_backward_samples, reserve=True),
)
define(
    "aten::miopen_batch_norm_backward", **_LIBRARY_BATCH_NORM_BACKWARD, sample_inputs=_cudnn_batch_norm_backward_samples
)
define("aten::_batch_norm_impl_index_backward", error=error_model.BATCH_NORM_GRADIENT)

# Group norm.
define("aten::group_norm", slicing=norms_slicing.group_norm, sample_inputs=_group_norm_samples)
define(
    "aten::native_group_norm",
    slicing=norms_slicing.group_norm,
    amplifies=Amplifier.ACCUMULATION,
    sample_inputs=_native_group_norm_samples,
)
define(
    "aten::native_group_norm_backward",
    error=error_model.GRADIENT_SUM,
    slicing=norms_slicing.group_norm_backward,
    sample_inputs=_group_norm_backward_samples,
)
define(
    "npu::npu_group_norm_silu",
    reference=Reference(norms.group_norm_silu),
    slicing=norms_slicing.group_norm,
    sample_inputs=_group_norm_silu_samples,
)

# Norms of weights.
define("aten::_weight_norm_interface", slicing=norms_slicing.weight_norm, sample_inputs=_weight_norm_samples)
define(
    "aten::_weight_norm_interface_backward",
    error=error_model.GRADIENT_SUM,
    slicing=norms_slicing.weight_norm,
    sample_inputs=_weight_norm_backward_samples,
)
define("aten::_weight_norm_differentiable_backward", error=error_model.GRADIENT_SUM)
define(
    "npu::npu_renorm_backward",
    reference=Reference(aten_backward.renorm_backward),
    sample_inputs=with_settings(2, 1, 3.5, tensors=2),
)
