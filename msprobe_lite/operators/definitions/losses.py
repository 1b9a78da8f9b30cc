"""Defines loss functions and their gradients."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.bench_functions import aten_backward, softmax
from msprobe_lite.operators import error_model
from msprobe_lite.operators.define import define, define_each
from msprobe_lite.operators.npu import saved_state
from msprobe_lite.operators.npu.behavior import NpuBehavior
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.samples import (
    Sample,
    SampleMaker,
    Samples,
)
from msprobe_lite.operators.schema import Arguments
from msprobe_lite.operators.slicing.late import reductions as late
from msprobe_lite.operators.slicing.late import sequences
from msprobe_lite.operators.slicing.rules import along_dim, losses
from msprobe_lite.operators.spec import Amplifier

# The values of aten's `reduction` argument, and the words that torch_npu uses for them.
_REDUCTIONS = ("none", "mean", "sum")

_NO_REDUCTION = 0


def _total_weight_if_unreduced(arguments: Arguments) -> tuple[int, ...]:
    return (1,) if arguments["reduction"] == _NO_REDUCTION else ()


def _elementwise_loss_samples(make: SampleMaker) -> Samples:
    shape = make.shape(2, 2)
    for reduction in range(3):
        sample = Sample(make.probabilities(*shape), make.probabilities(*shape), reduction=reduction)
        yield sample.unsliceable() if reduction else sample


def _loss_gradient(make: SampleMaker, reduction: int, *shape: int) -> Tensor:
    """Return the incoming gradient of a loss that has this shape before its reduction."""
    return make.positive() if reduction else make.tensor(*shape)


def _elementwise_loss_backward_samples(make: SampleMaker, **settings: Any) -> Samples:
    shape = make.shape(2, 2)
    for reduction in range(3):
        pair = make.probabilities(*shape), make.probabilities(*shape)
        yield Sample(_loss_gradient(make, reduction, *shape), *pair, reduction=reduction, **settings)


def _bce_with_logits_backward_samples(make: SampleMaker) -> Samples:
    for reduction in range(3):
        grad, pos_weight = _loss_gradient(make, reduction, 5, 16), make.positive(16) if reduction else None
        yield Sample(grad, make.tensor(5, 16), make.probabilities(5, 16), make.positive(16), pos_weight, reduction)


def _kl_div_backward_samples(make: SampleMaker) -> Samples:
    for log_target in (False, True):
        yield from _elementwise_loss_backward_samples(make, log_target=log_target)


def _classification(make: SampleMaker, *spatial: int) -> tuple[Tensor, Tensor, Tensor, int]:
    """Return log-probabilities, targets, class weights, and the `ignore_index`, which the first target has."""
    (rows, classes), ignore_index = make.sizes(2, 4, 7), make.choice(-100, 0, 2)
    target = make.integers(classes, (rows, *spatial))
    target[0], target[1] = ignore_index, 1
    return make.tensor(rows, classes, *spatial).log_softmax(1), target, make.positive(classes), ignore_index


def _nll_loss_samples(make: SampleMaker, *, spatial: tuple[int, ...] = ()) -> Samples:
    scores, target, weight, ignore_index = _classification(make, *spatial)
    yield Sample(scores, target, make.maybe(weight), 0, ignore_index)
    yield Sample(scores, target, None, make.choice(1, 2), ignore_index)
    yield Sample(scores, target, weight, make.choice(1, 2), ignore_index)


def _nll_loss_backward_samples(make: SampleMaker, *, spatial: tuple[int, ...] = ()) -> Samples:
    scores, target, weight, ignore_index = _classification(make, *spatial)
    for reduction in range(3):
        grad = _loss_gradient(make, reduction, *target.shape)
        yield Sample(grad, scores, target, make.maybe(weight), reduction, ignore_index, make.positive())


def _soft_label_samples(make: SampleMaker) -> Samples:
    # Every dtype holds these exactly, so each row sums to 1.
    labels = torch.tensor([0.5, 0.25, 0.25] + [0] * 13, dtype=make.dtype)
    yield Sample(make.tensor(6, 16), torch.stack([labels[make.permutation(16)] for _ in range(6)]))


def _soft_label_backward_samples(make: SampleMaker) -> Samples:
    for sample in _soft_label_samples(make):
        yield Sample(make.tensor(6), *sample.args)


def _cross_entropy_samples(make: SampleMaker) -> Samples:
    scores, target, weight, ignore_index = _classification(make)
    for reduction in _REDUCTIONS:
        smoothing = 0.0 if reduction == "sum" else 0.1
        yield Sample(make.tensor(*scores.shape), target, make.maybe(weight), reduction, ignore_index, smoothing)


def _cross_entropy_backward_samples(make: SampleMaker) -> Samples:
    log_prob, target, weight, ignore_index = _classification(make)
    for reduction in _REDUCTIONS:
        grad = make.positive(len(target) if reduction == "none" else 1)
        yield Sample(grad, log_prob, target, make.maybe(weight), reduction=reduction, ignore_index=ignore_index)


def _point_samples(make: SampleMaker, *, settings: tuple[Any, ...] = ()) -> Samples:
    batch = make.shape(0, 1)
    yield Sample(*(make.tensor(*batch, count, 6).to(make.statistic_dtype) for count in (4, 5)), *settings)


# Losses that compare element by element.
define_each(
    "aten::mse_loss",
    "aten::l1_loss",
    "aten::smooth_l1_loss",
    "aten::huber_loss",
    "aten::soft_margin_loss",
    slicing=losses.elementwise,
    late_slicing=late.loss,
    sample_inputs=_elementwise_loss_samples,
)
define_each(
    "aten::mse_loss_backward",
    "aten::soft_margin_loss_backward",
    slicing=losses.elementwise_backward,
    sample_inputs=_elementwise_loss_backward_samples,
)
define(
    "aten::smooth_l1_loss_backward",
    slicing=losses.elementwise_backward,
    sample_inputs=partial(_elementwise_loss_backward_samples, beta=0.5),
)
define(
    "aten::huber_loss_backward",
    slicing=losses.elementwise_backward,
    sample_inputs=partial(_elementwise_loss_backward_samples, delta=0.5),
)
define_each(
    "aten::binary_cross_entropy",
    "aten::binary_cross_entropy_with_logits",
    slicing=losses.elementwise,
    late_slicing=late.loss,
    amplifies=Amplifier.SOFTMAX,
    sample_inputs=_elementwise_loss_samples,
)
define(
    "aten::binary_cross_entropy_backward",
    slicing=losses.elementwise_backward,
    amplifies=Amplifier.SOFTMAX,
    sample_inputs=_elementwise_loss_backward_samples,
)
define(
    "npu::npu_binary_cross_entropy_with_logits_backward",
    reference=Reference(aten_backward.binary_cross_entropy_with_logits_backward),
    slicing=losses.elementwise_backward,
    amplifies=Amplifier.SOFTMAX,
    sample_inputs=_bce_with_logits_backward_samples,
)
define(
    "npu::l1_loss_backward",
    reference=Reference(aten_backward.l1_loss_backward),
    slicing=losses.elementwise_backward,
    sample_inputs=_elementwise_loss_backward_samples,
)
define(
    "npu::kl_div_backward",
    reference=Reference(aten_backward.kl_div_backward),
    slicing=losses.elementwise_backward,
    sample_inputs=_kl_div_backward_samples,
)
define(
    "npu::kl_div_target_backward",
    reference=Reference(aten_backward.kl_div_target_backward),
    slicing=losses.elementwise_backward,
    sample_inputs=_kl_div_backward_samples,
)

# Losses over classes.
define(
    "aten::nll_loss_forward",
    error=error_model.ONE_TERM_PER_TARGET,
    slicing=losses.nll_loss,
    unspecified=_total_weight_if_unreduced,
    sample_inputs=_nll_loss_samples,
)
define(
    "aten::nll_loss2d_forward",
    error=error_model.ONE_TERM_PER_TARGET,
    slicing=losses.nll_loss,
    unspecified=_total_weight_if_unreduced,
    sample_inputs=partial(_nll_loss_samples, spatial=(3, 4)),
)
define_each("aten::nll_loss", "aten::nll_loss_nd", slicing=losses.nll_loss, sample_inputs=_nll_loss_samples)
define("aten::nll_loss2d", slicing=losses.nll_loss, sample_inputs=partial(_nll_loss_samples, spatial=(3, 4)))
define("aten::nll_loss_backward", slicing=losses.nll_loss_backward, sample_inputs=_nll_loss_backward_samples)
define(
    "aten::nll_loss2d_backward",
    slicing=losses.nll_loss_backward,
    sample_inputs=partial(_nll_loss_backward_samples, spatial=(3, 4)),
)
define(
    "npu::npu_softmax_cross_entropy_with_logits",
    reference=Reference(softmax.cross_entropy_with_logits),
    slicing=losses.cross_entropy_with_logits,
    amplifies=Amplifier.SOFTMAX,
    sample_inputs=_soft_label_samples,
)
define(
    "npu::npu_softmax_cross_entropy_with_logits_backward",
    reference=Reference(softmax.cross_entropy_with_logits_backward),
    slicing=losses.cross_entropy_with_logits,
    amplifies=Amplifier.SOFTMAX,
    sample_inputs=_soft_label_backward_samples,
)
define(
    "npu::npu_cross_entropy_loss",
    reference=Reference(softmax.cross_entropy_loss),
    slicing=losses.cross_entropy,
    amplifies=Amplifier.SOFTMAX,
    sample_inputs=_cross_entropy_samples,
)
define(
    "npu::npu_cross_entropy_loss_backward",
    reference=Reference(softmax.cross_entropy_loss_backward),
    slicing=losses.cross_entropy_backward,
    amplifies=Amplifier.SOFTMAX,
    sample_inputs=_cross_entropy_backward_samples,
)
define_each(
    "aten::cross_entropy_loss",
    "npu::npu_fused_cross_entropy_loss_with_max_sum",
    "npu::npu_fused_linear_cross_entropy_loss_with_max_sum_backward",
    amplifies=Amplifier.SOFTMAX,
)
define("aten::multilabel_margin_loss_forward", unspecified=(1,))
define("aten::_ctc_loss", late_slicing=sequences.ctc_loss, unspecified=(1,))
define(
    "aten::_ctc_loss_backward",
    error=error_model.GRADIENT_SUM,
    late_slicing=sequences.ctc_loss,
    npu=NpuBehavior(saved_state=saved_state.ctc_log_alpha),
)

# Distances.
define("aten::_cdist_forward", slicing=along_dim.distances, sample_inputs=partial(_point_samples, settings=(1.0, None)))
define("aten::_euclidean_dist", slicing=along_dim.distances, sample_inputs=_point_samples)
define_each("aten::_cdist_backward", "aten::_pdist_backward", error=error_model.GRADIENT_SUM)
