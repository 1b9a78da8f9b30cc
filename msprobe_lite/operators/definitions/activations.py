"""Defines activation functions, softmax and their gradients.

`slicing` is given wherever an operator lacks torch's pointwise tag in any supported release.
"""

from functools import partial

import torch
from torch import Tensor

from msprobe_lite.bench_functions import activations, softmax
from msprobe_lite.operators import error_model
from msprobe_lite.operators.define import define, define_each
from msprobe_lite.operators.definitions.elementwise import EXP_OVERFLOW
from msprobe_lite.operators.npu import argument_checks, deviations
from msprobe_lite.operators.npu.behavior import NpuBehavior
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.samples import (
    Sample,
    SampleMaker,
    Samples,
    along_dim_samples,
    binary_samples,
    with_settings,
)
from msprobe_lite.operators.slicing.rules import along_dim, pointwise
from msprobe_lite.operators.slicing.rules.moe import groups
from msprobe_lite.operators.spec import Amplifier, OpFlag, OpKind

# Beyond this, `softplus` returns its input.
_SOFTPLUS_THRESHOLD = (20.0,)


def _activation_samples(make: SampleMaker) -> Samples:
    yield Sample(3 * make.tensor(6, 32))  # large enough to reach both tails


def _activation_backward_samples(make: SampleMaker) -> Samples:
    yield Sample(make.tensor(6, 32), 3 * make.tensor(6, 32))


def _elu_backward_samples(make: SampleMaker) -> Samples:
    yield Sample(make.tensor(6, 32), 1.0, 1, 1, False, 3 * make.tensor(6, 32))


def _log_sigmoid_backward_samples(make: SampleMaker) -> Samples:
    x = make.tensor(*make.shape())
    yield Sample(make.tensor(*x.shape), x, (-x.abs()).exp())


def _gelu_samples(make: SampleMaker, *, tensors: int = 1) -> Samples:
    for form in ("none", "tanh"):
        yield Sample(*(3 * make.tensor(6, 32) for _ in range(tensors)), approximate=form)


def _glu_samples(make: SampleMaker) -> Samples:
    for dim in (-1, 0):
        yield Sample(3 * make.tensor(6, *make.sizes(1), 16), dim)


def _geglu_samples(make: SampleMaker) -> Samples:
    yield Sample(2 * make.contiguous(6, 32))
    yield Sample(2 * make.contiguous(6, 3, 16), 0, 0, True)


def _geglu_grad_samples(make: SampleMaker) -> Samples:
    for x, *settings in (sample.args for sample in _geglu_samples(make)):
        saved = activations.geglu(x.double(), *settings)[1].to(make.dtype)
        yield Sample(make.contiguous(*saved.shape), x, saved, *settings)


def _clipped_swiglu_samples(make: SampleMaker) -> Samples:
    yield Sample(5 * make.contiguous(6, 32))
    yield Sample(5 * make.contiguous(6, 3, 16), dim=0, alpha=1.0, limit=3.0, bias=0.5, interleaved=False)
    yield Sample(5 * make.contiguous(6, 32), group_index=torch.tensor([2, 0, 4]))


def _glu_backward_samples(make: SampleMaker) -> Samples:
    for sample in _glu_samples(make):
        x, dim = sample.args
        yield Sample(make.tensor(*x.chunk(2, dim)[0].shape), x, dim)


def _softmax_backward_samples(make: SampleMaker, *, log: bool = False) -> Samples:
    x, dim = make.tensor(*make.shape(3)), make.dim()
    yield Sample(make.tensor(*x.shape), x.log_softmax(dim) if log else x.softmax(dim), dim, make.dtype)


def _softmax_mask() -> Tensor:
    """Return a mask for 5 rows of 16 logits, which hides all of the last row."""
    return torch.ones(1, 1, 5, 16, dtype=torch.bool).triu(2).index_fill(2, torch.tensor([4]), True)


def _masked_softmax_samples(make: SampleMaker) -> Samples:
    yield Sample(make.tensor(*make.sizes(2), 5, 16), _softmax_mask(), 0.7)


def _masked_softmax_backward_samples(make: SampleMaker) -> Samples:
    y = make.tensor(*make.sizes(2), 5, 16).masked_fill(_softmax_mask(), -10000).softmax(-1)
    yield Sample(make.tensor(*y.shape), y, _softmax_mask(), 0.7, False)


# Piecewise linear.
define("aten::relu", kind=OpKind.EXACT, sample_inputs=_activation_samples)
define("aten::relu6", breakpoints=(6.0,), sample_inputs=_activation_samples)
define("aten::threshold", kind=OpKind.EXACT, slicing=pointwise.broadcasting, sample_inputs=with_settings(0.1, 2.0))
define("aten::hardtanh", kind=OpKind.EXACT, slicing=pointwise.broadcasting, sample_inputs=_activation_samples)
define(
    "aten::threshold_backward",
    kind=OpKind.EXACT,
    flags=OpFlag.BRANCHES_ON_INPUT,
    slicing=pointwise.broadcasting,
    amplifies=Amplifier.KINK,
    sample_inputs=with_settings(0.5, tensors=2),
)
define(
    "aten::hardtanh_backward",
    kind=OpKind.EXACT,
    flags=OpFlag.BRANCHES_ON_INPUT,
    slicing=pointwise.broadcasting,
    amplifies=Amplifier.KINK,
    sample_inputs=with_settings(-1, 1, tensors=2),
)
define(
    "aten::leaky_relu",
    flags=OpFlag.ELEMENTWISE,
    error=error_model.NO_CANCELLATION,
    slicing=pointwise.broadcasting,
    sample_inputs=_activation_samples,
)
define(
    "aten::leaky_relu_backward",
    flags=OpFlag.ELEMENTWISE | OpFlag.BRANCHES_ON_INPUT,
    error=error_model.NO_CANCELLATION,
    slicing=pointwise.broadcasting,
    amplifies=Amplifier.KINK,
    sample_inputs=with_settings(0.1, False, tensors=2),
)
define("aten::_prelu_kernel", slicing=pointwise.broadcasting, sample_inputs=binary_samples)
define(
    "aten::_prelu_kernel_backward",
    slicing=pointwise.broadcasting,
    amplifies=Amplifier.KINK,
    sample_inputs=with_settings(tensors=3),
)
define_each(
    "aten::hardshrink",
    "aten::softshrink",
    slicing=pointwise.broadcasting,
    breakpoints=(0.5,),
    sample_inputs=_activation_samples,
)
define_each(
    "aten::hardshrink_backward",
    "aten::softshrink_backward",
    flags=OpFlag.BRANCHES_ON_INPUT,
    slicing=pointwise.broadcasting,
    amplifies=Amplifier.KINK,
    breakpoints=(0.5,),
    sample_inputs=with_settings(0.5, tensors=2),
)
define_each(
    "aten::hardsigmoid",
    "aten::hardswish",
    slicing=pointwise.broadcasting,
    breakpoints=(3.0,),
    sample_inputs=_activation_samples,
)
define(
    "aten::hardsigmoid_backward",
    flags=OpFlag.BRANCHES_ON_INPUT,
    slicing=pointwise.broadcasting,
    amplifies=Amplifier.KINK,
    breakpoints=(3.0,),
    sample_inputs=_activation_backward_samples,
)
define(
    "aten::hardswish_backward",
    flags=OpFlag.BRANCHES_ON_INPUT,
    slicing=pointwise.broadcasting,
    kink_changed_in=(2, 8),
    amplifies=Amplifier.KINK,
    breakpoints=(3.0,),
    sample_inputs=_activation_backward_samples,
)

# Smooth.
define_each("aten::sigmoid", "aten::tanh", breakpoints=EXP_OVERFLOW, sample_inputs=_activation_samples)
define_each(
    "aten::sigmoid_backward",
    "aten::tanh_backward",
    breakpoints=EXP_OVERFLOW,
    sample_inputs=_activation_backward_samples,
)
define_each(
    "aten::silu",
    "aten::elu",
    "aten::log_sigmoid",
    slicing=pointwise.broadcasting,
    breakpoints=EXP_OVERFLOW,
    sample_inputs=_activation_samples,
)
define(
    "aten::silu_backward",
    slicing=pointwise.broadcasting,
    breakpoints=EXP_OVERFLOW,
    sample_inputs=_activation_backward_samples,
)
define(
    "aten::elu_backward",
    flags=OpFlag.BRANCHES_ON_INPUT,
    slicing=pointwise.broadcasting,
    breakpoints=EXP_OVERFLOW,
    sample_inputs=_elu_backward_samples,
)
define("aten::celu", slicing=pointwise.broadcasting, sample_inputs=_activation_samples)
define("aten::log_sigmoid_forward", slicing=pointwise.with_buffer, unspecified=(1,), sample_inputs=_activation_samples)
define(
    "aten::log_sigmoid_backward.default",
    reference=Reference(activations.log_sigmoid_backward),
    slicing=pointwise.with_buffer,
    sample_inputs=_log_sigmoid_backward_samples,
)
define_each(
    "aten::softplus",
    "aten::mish",
    slicing=pointwise.broadcasting,
    breakpoints=_SOFTPLUS_THRESHOLD,
    sample_inputs=_activation_samples,
)
define(
    "aten::softplus_backward",
    slicing=pointwise.broadcasting,
    breakpoints=_SOFTPLUS_THRESHOLD,
    sample_inputs=with_settings(1, 20, tensors=2),
)
define(
    "aten::mish_backward",
    slicing=pointwise.broadcasting,
    breakpoints=_SOFTPLUS_THRESHOLD,
    sample_inputs=_activation_backward_samples,
)
define(
    "aten::gelu",
    slicing=pointwise.broadcasting,
    npu=NpuBehavior(deviation=deviations.tanh_gelu),
    amplifies=Amplifier.TANH_GELU,
    sample_inputs=_gelu_samples,
)
define(
    "aten::gelu_backward",
    slicing=pointwise.broadcasting,
    npu=NpuBehavior(deviation=deviations.tanh_gelu),
    sample_inputs=partial(_gelu_samples, tensors=2),
)
define_each(
    "npu::fast_gelu",
    "npu::npu_fast_gelu",
    flags=OpFlag.ELEMENTWISE,
    reference=Reference(activations.fast_gelu),
    slicing=pointwise.broadcasting,
    sample_inputs=_activation_samples,
)
define(
    "npu::npu_fast_gelu_backward",
    flags=OpFlag.ELEMENTWISE,
    reference=Reference(activations.fast_gelu_backward),
    slicing=pointwise.broadcasting,
    sample_inputs=_activation_backward_samples,
)
define(
    "npu::npu_gelu",
    flags=OpFlag.ELEMENTWISE,
    reference=Reference(activations.gelu),
    slicing=pointwise.broadcasting,
    sample_inputs=_gelu_samples,
)
define(
    "npu::npu_gelu_backward",
    flags=OpFlag.ELEMENTWISE,
    reference=Reference(activations.gelu_backward),
    slicing=pointwise.broadcasting,
    sample_inputs=partial(_gelu_samples, tensors=2),
)
define(
    "npu::npu_mish",
    flags=OpFlag.ELEMENTWISE,
    reference=Reference(activations.mish),
    slicing=pointwise.broadcasting,
    sample_inputs=_activation_samples,
)
define(
    "npu::npu_mish_backward",
    flags=OpFlag.ELEMENTWISE,
    reference=Reference(activations.mish_backward),
    slicing=pointwise.broadcasting,
    sample_inputs=_activation_backward_samples,
)

# Gated.
define("aten::glu", slicing=along_dim.keep_other_dims, sample_inputs=_glu_samples)
define("aten::glu_backward", slicing=along_dim.keep_other_dims, sample_inputs=_glu_backward_samples)
define(
    "npu::npu_swiglu",
    flags=OpFlag.ELEMENTWISE,
    reference=Reference(activations.swiglu),
    slicing=along_dim.keep_other_dims,
    sample_inputs=_glu_samples,
)
define(
    "npu::npu_swiglu_backward",
    flags=OpFlag.ELEMENTWISE,
    reference=Reference(activations.swiglu_backward),
    slicing=along_dim.keep_other_dims,
    sample_inputs=_glu_backward_samples,
)
define(
    "npu::npu_geglu",
    flags=OpFlag.ELEMENTWISE,
    reference=Reference(activations.geglu),
    slicing=along_dim.keep_other_dims,
    sample_inputs=_geglu_samples,
)
define(
    "npu::npu_geglu_grad",
    flags=OpFlag.ELEMENTWISE,
    reference=Reference(activations.geglu_grad),
    slicing=along_dim.keep_other_dims,
    sample_inputs=_geglu_grad_samples,
)
define(
    "npu::npu_clipped_swiglu",
    confirmed="op-plugin's `test_npu_clipped_swiglu.py`",
    flags=OpFlag.ELEMENTWISE | OpFlag.UNWRITTEN_GAPS,
    reference=Reference(activations.clipped_swiglu),
    slicing=groups.clipped_swiglu,
    sample_inputs=_clipped_swiglu_samples,
)

# Softmax.
define_each(
    "aten::softmax",
    "aten::log_softmax",
    slicing=along_dim.keep_other_dims,
    amplifies=Amplifier.SOFTMAX,
    breakpoints=EXP_OVERFLOW,
    sample_inputs=along_dim_samples,
)
define_each(
    "aten::_softmax",
    "aten::_log_softmax",
    slicing=along_dim.keep_other_dims,
    amplifies=Amplifier.SOFTMAX,
    breakpoints=EXP_OVERFLOW,
    sample_inputs=with_settings(1, False),
)
define(
    "aten::_safe_softmax",
    slicing=along_dim.keep_other_dims,
    amplifies=Amplifier.SOFTMAX,
    sample_inputs=along_dim_samples,
)
define(
    "aten::_softmax_backward_data",
    slicing=along_dim.keep_other_dims,
    amplifies=Amplifier.SOFTMAX,
    sample_inputs=_softmax_backward_samples,
)
define(
    "aten::_log_softmax_backward_data",
    slicing=along_dim.keep_other_dims,
    amplifies=Amplifier.SOFTMAX,
    sample_inputs=partial(_softmax_backward_samples, log=True),
)
define(
    "npu::npu_scaled_masked_softmax",
    reference=Reference(softmax.scaled_masked_softmax),
    slicing=along_dim.by_row,
    npu=NpuBehavior(argument_checks=(argument_checks.mask_inverted,)),
    amplifies=Amplifier.SOFTMAX,
    sample_inputs=_masked_softmax_samples,
)
define(
    "npu::npu_scaled_masked_softmax_backward",
    reference=Reference(softmax.scaled_masked_softmax_backward),
    slicing=along_dim.by_row,
    amplifies=Amplifier.SOFTMAX,
    sample_inputs=_masked_softmax_backward_samples,
)
define_each(
    "aten::_masked_softmax",
    "aten::_masked_softmax_backward",
    "aten::special_softmax",
    "aten::special_log_softmax",
    "npu::npu_attn_softmax_",
    "npu::npu_attn_softmax_backward_",
    "npu::npu_masked_softmax_with_rel_pos_bias",
    "npu::npu_dense_lightning_indexer_softmax_lse",
    amplifies=Amplifier.SOFTMAX,
)
