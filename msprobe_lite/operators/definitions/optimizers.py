"""Defines fused optimizer steps and the operators of the loss scaler."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.bench_functions import optimizers
from msprobe_lite.operators import error_model
from msprobe_lite.operators.define import define, define_each
from msprobe_lite.operators.npu import deviations, saved_state
from msprobe_lite.operators.npu.behavior import NpuBehavior
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.samples import (
    Sample,
    SampleMaker,
    Samples,
)
from msprobe_lite.operators.slicing.rules import foreach, pointwise
from msprobe_lite.operators.spec import OpFlag

_FUSED_STEP: dict[str, Any] = {
    "flags": OpFlag.ELEMENTWISE | OpFlag.SPLITS_BY_POSITION,
    "error": error_model.OPTIMIZER_STEP,
    "slicing": foreach.elementwise,
}
_ADAM_STATE = {"self", "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs"}


def _squares(make: SampleMaker) -> list[Tensor]:
    return [tensor.abs() for tensor in make.tensors()]


def _fused_adagrad_samples(make: SampleMaker) -> Samples:
    steps = [torch.tensor(float(step)) for step in make.sizes(3)]
    settings = {"lr": 0.1, "lr_decay": 0.01, "weight_decay": 0.1, "eps": 1e-8, "maximize": make.flag()}
    yield Sample(make.tensors(), make.tensors(), _squares(make), steps, **settings).in_place()


def _fused_adam_samples(make: SampleMaker) -> Samples:
    steps = [torch.tensor(float(step)) for step in make.sizes(3)]
    settings = {"lr": 0.1, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.1, "eps": 1e-8}
    for amsgrad in (False, True):
        state = (make.tensors(), _squares(make), _squares(make) if amsgrad else [], steps)
        yield Sample(
            make.tensors(), make.tensors(), *state, **settings, amsgrad=amsgrad, maximize=make.flag()
        ).in_place()


def _fused_sgd_samples(make: SampleMaker) -> Samples:
    settings = {"weight_decay": 0.1, "momentum": 0.9, "lr": 0.1, "dampening": 0.0, "is_first_step": False}
    for nesterov in (False, True):
        lists = (make.tensors() for _ in range(3))
        yield Sample(*lists, **settings, nesterov=nesterov, maximize=make.flag()).in_place()


def _optimizer_state(make: SampleMaker) -> list[Tensor]:
    """Return a weight and its two moments."""
    return [make.contiguous(12, 20) / 8, make.contiguous(12, 20), make.contiguous(12, 20).abs()]


def _npu_adam_samples(make: SampleMaker) -> Samples:
    for nesterov in (False, True):
        settings = (0.9**3, 0.99**3, 0.1, 0.9, 0.99, 0.01)
        yield Sample(*settings, make.contiguous(12, 20) / 4, False, nesterov, out=_optimizer_state(make))


def _npu_adam_w_samples(make: SampleMaker) -> Samples:
    for amsgrad, maximize in ((False, False), (False, True), (True, False)):
        grad, max_square = make.contiguous(12, 20), make.contiguous(12, 20).abs()
        settings = (0.9**2, 0.99**2, 0.1, 0.1, 0.9, 0.99, 0.01)
        yield Sample(*settings, grad, max_square if amsgrad else None, amsgrad, maximize, out=_optimizer_state(make))


def _unscale_samples(make: SampleMaker) -> Samples:
    yield Sample(make.tensors(), torch.zeros(1), torch.tensor([0.5])).in_place()
    grads = make.tensors()
    make.choice(*grads)[0] = math.inf
    yield Sample(grads, torch.zeros(1), torch.tensor([make.choice(0.5, 2.0)])).in_place()


def _update_scale_samples(make: SampleMaker) -> Samples:
    for found_inf, good_steps in ((1.0, 2), (0.0, 2), (0.0, 3)):
        tracker = torch.tensor([good_steps], dtype=torch.int32)
        yield Sample(torch.tensor([1024.0]), tracker, torch.tensor([found_inf]), 2.0, 0.5, 4).in_place()


# Torch's optimizers. They call the in-place forms, so those have the references.
define_each("aten::_fused_adam", "aten::_fused_sgd", **_FUSED_STEP)
define("aten::_fused_adagrad", **_FUSED_STEP, sample_inputs=_fused_adagrad_samples)
define("aten::_fused_adamw", **_FUSED_STEP, npu=NpuBehavior(deviation=deviations.grad_scaler_ignored))
define(
    "aten::_fused_adam_",
    reference=Reference(partial(optimizers.fused_adam, decoupled=False), writes=_ADAM_STATE),
    sample_inputs=_fused_adam_samples,
)
define(
    "aten::_fused_adamw_",
    reference=Reference(partial(optimizers.fused_adam, decoupled=True), writes=_ADAM_STATE),
    sample_inputs=_fused_adam_samples,
)
define(
    "aten::_fused_sgd_",
    reference=Reference(optimizers.fused_sgd, writes={"self", "momentum_buffer_list"}),
    sample_inputs=_fused_sgd_samples,
)

# torch_npu's optimizers.
define(
    "npu::npu_apply_adam",
    flags=OpFlag.ELEMENTWISE,
    error=error_model.OPTIMIZER_STEP,
    reference=Reference(optimizers.apply_adam, writes={"out"}),
    slicing=pointwise.broadcasting,
    sample_inputs=_npu_adam_samples,
)
define(
    "npu::npu_apply_adam_w",
    flags=OpFlag.ELEMENTWISE | OpFlag.ACCEPTS_SWAPPED_MEMORY,
    error=error_model.OPTIMIZER_STEP,
    reference=Reference(optimizers.apply_adam_w, writes={"out"}, variants=optimizers.amsgrad_variants),
    slicing=pointwise.broadcasting,
    npu=NpuBehavior(deviation=deviations.scalars_rounded_to_grad_dtype),
    sample_inputs=_npu_adam_w_samples,
)

# The loss scaler.
define(
    "aten::_amp_foreach_non_finite_check_and_unscale",
    flags=OpFlag.ELEMENTWISE | OpFlag.LOSS_SCALER,
    error=error_model.NO_CANCELLATION,
    slicing=foreach.unscale,
    npu=NpuBehavior(saved_state=saved_state.overflow_flag),
)
define(
    "aten::_amp_foreach_non_finite_check_and_unscale_",
    reference=Reference(optimizers.check_and_unscale, writes={"self", "found_inf"}),
    sample_inputs=_unscale_samples,
)
define("aten::_amp_update_scale", flags=OpFlag.LOSS_SCALER)
define(
    "aten::_amp_update_scale_",
    reference=Reference(optimizers.update_scale, writes={"self", "growth_tracker"}),
    sample_inputs=_update_scale_samples,
)
