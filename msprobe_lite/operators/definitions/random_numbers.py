"""Defines the operators that draw random numbers, and dropout."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from msprobe_lite.bench_functions import dropout
from msprobe_lite.operators import error_model
from msprobe_lite.operators.define import define, define_each
from msprobe_lite.operators.output_rules import Distribution, Draw
from msprobe_lite.operators.reference import Reference
from msprobe_lite.operators.samples import Sample, SampleMaker, Samples
from msprobe_lite.operators.slicing.rules import along_dim, pointwise
from msprobe_lite.operators.slicing.rules import dropout as dropout_slicing
from msprobe_lite.operators.spec import Amplifier, OpFlag

# A random operator is checked by its distribution, which needs many values.
_DRAW_SHAPE = (64, 96)

_NORMAL = Draw(Distribution.NORMAL, tracked=True)
_UNIFORM = Draw(Distribution.UNIFORM, tracked=True)
_INTEGERS = Draw(Distribution.INTEGERS, tracked=True)
_DROPOUT = Draw(Distribution.DROPOUT, tracked=True)
_PACKED_MASK = partial(dropout_slicing.with_mask, always_packed=True)


def _draw_samples(make: SampleMaker, *, settings: tuple[Any, ...] = ()) -> Samples:
    """Yield a call with a tensor and then the settings."""
    yield Sample(make.probabilities(*_DRAW_SHAPE), *settings)


def _in_place_draw_samples(make: SampleMaker, *, settings: tuple[Any, ...] = ()) -> Samples:
    yield from (sample.in_place() for sample in _draw_samples(make, settings=settings))


def _random_factory_samples(make: SampleMaker, *, settings: tuple[Any, ...] = ()) -> Samples:
    yield Sample(*settings, _DRAW_SHAPE, dtype=make.dtype)


def _dirichlet_samples(make: SampleMaker) -> Samples:
    yield Sample(torch.linspace(0.5, 3, 4, dtype=make.statistic_dtype).repeat(_DRAW_SHAPE[0] * 16, 1))


def _binomial_samples(make: SampleMaker) -> Samples:
    counts = make.integers(60, _DRAW_SHAPE).to(make.statistic_dtype)
    yield Sample(counts, torch.linspace(0, 1, _DRAW_SHAPE[1], dtype=counts.dtype).expand(_DRAW_SHAPE))


def _multinomial_samples(make: SampleMaker) -> Samples:
    # Random weights could come from the same numbers as the draw, if the two generators have one seed.
    rows, classes = _DRAW_SHAPE
    weights = torch.linspace(1, 0.01, classes, dtype=make.dtype) * (torch.arange(classes) % 3 > 0)
    yield Sample(weights.repeat(rows, 1), 40, make.flag())


def _packed(mask: Tensor) -> Tensor:
    """Pack a dropout mask as an NPU does: lowest bit first, padded to 128 bits."""
    bits = functional.pad(mask.flatten(), (0, -mask.numel() % 128)).view(-1, 8)
    return (bits << torch.arange(8)).sum(1).byte()


def _packed_dropout_backward_samples(make: SampleMaker, *, setting: float = 0.25) -> Samples:
    shape = [*make.shape(0, 2), 24]
    yield Sample(make.tensor(*shape), _packed(make.mask(*shape)), setting)


def _dropout_backward_samples(make: SampleMaker) -> Samples:
    shape = [*make.shape(0, 2), make.choice(5, 8, 24)]
    yield Sample(make.tensor(*shape), make.mask(*shape), 2.0)
    yield from _packed_dropout_backward_samples(make, setting=1.25)


def _npu_dropout_samples(make: SampleMaker) -> Samples:
    yield Sample(make.tensor(*_DRAW_SHAPE), 0.25)
    yield Sample(make.tensor(5, 24), 0.0)


# Continuous distributions.
define(
    "aten::normal",
    flags=OpFlag.OVERWRITES_SELF,
    slicing=pointwise.random_fill,
    draw=_NORMAL,
    sample_inputs=_in_place_draw_samples,
)
define("aten::randn", slicing=pointwise.random_fill, draw=_NORMAL, sample_inputs=_random_factory_samples)
define(
    "aten::randn_like",
    flags=OpFlag.SHAPE_ONLY_INPUT,
    slicing=pointwise.random_fill,
    draw=_NORMAL,
    sample_inputs=_draw_samples,
)
define(
    "aten::normal_functional",
    slicing=pointwise.random_fill,
    draw=Draw(Distribution.NORMAL),
    sample_inputs=_draw_samples,
)
define(
    "aten::uniform",
    flags=OpFlag.OVERWRITES_SELF,
    slicing=pointwise.random_fill,
    draw=_UNIFORM,
    sample_inputs=_in_place_draw_samples,
)
define("aten::rand", slicing=pointwise.random_fill, draw=_UNIFORM, sample_inputs=_random_factory_samples)
define(
    "aten::rand_like",
    flags=OpFlag.SHAPE_ONLY_INPUT,
    slicing=pointwise.random_fill,
    draw=_UNIFORM,
    sample_inputs=_draw_samples,
)
define(
    "aten::exponential",
    flags=OpFlag.OVERWRITES_SELF,
    slicing=pointwise.random_fill,
    draw=Draw(Distribution.EXPONENTIAL, tracked=True),
    sample_inputs=_in_place_draw_samples,
)
define(
    "aten::log_normal",
    slicing=pointwise.random_fill,
    draw=Draw(Distribution.LOG_NORMAL),
    sample_inputs=_in_place_draw_samples,
)
define(
    "aten::cauchy", slicing=pointwise.random_fill, draw=Draw(Distribution.CAUCHY), sample_inputs=_in_place_draw_samples
)
define(
    "aten::_standard_gamma", slicing=pointwise.random_fill, draw=Draw(Distribution.GAMMA), sample_inputs=_draw_samples
)
define(
    "aten::_sample_dirichlet",
    slicing=along_dim.by_row,
    draw=Draw(Distribution.DIRICHLET),
    sample_inputs=_dirichlet_samples,
)

# Discrete distributions.
define(
    "aten::binomial", slicing=pointwise.random_fill, draw=Draw(Distribution.BINOMIAL), sample_inputs=_binomial_samples
)
define(
    "aten::bernoulli",
    flags=OpFlag.OVERWRITES_SELF,
    slicing=pointwise.random_fill,
    draw=Draw(Distribution.BERNOULLI, tracked=True),
    sample_inputs=_draw_samples,
)
define(
    "aten::randint",
    slicing=pointwise.random_fill,
    draw=_INTEGERS,
    sample_inputs=partial(_random_factory_samples, settings=(50,)),
)
define(
    "aten::randint_like",
    flags=OpFlag.SHAPE_ONLY_INPUT,
    slicing=pointwise.random_fill,
    draw=_INTEGERS,
    sample_inputs=partial(_draw_samples, settings=(50,)),
)
define(
    "aten::random",
    slicing=pointwise.random_fill,
    draw=Draw(Distribution.INTEGERS_OF_DTYPE),
    sample_inputs=partial(_in_place_draw_samples, settings=(0, 50)),
)
define("aten::poisson", slicing=pointwise.random_fill, draw=Draw(Distribution.POISSON), sample_inputs=_draw_samples)
define(
    "aten::geometric",
    slicing=pointwise.random_fill,
    draw=Draw(Distribution.GEOMETRIC),
    sample_inputs=partial(_in_place_draw_samples, settings=(0.3,)),
)
define("aten::randperm", draw=Draw(Distribution.PERMUTATION, tracked=True))
define(
    "aten::multinomial",
    slicing=along_dim.choices,
    draw=Draw(Distribution.MULTINOMIAL),
    sample_inputs=_multinomial_samples,
)

# Dropout.
define(
    "aten::native_dropout",
    slicing=dropout_slicing.with_mask,
    draw=_DROPOUT,
    sample_inputs=partial(_draw_samples, settings=(0.25, True)),
)
define(
    "aten::native_dropout_backward",
    flags=OpFlag.ELEMENTWISE,
    error=error_model.NO_CANCELLATION,
    slicing=dropout_slicing.with_mask,
)
define(
    "aten::native_dropout_backward.default",
    reference=Reference(dropout.dropout_backward),
    sample_inputs=_dropout_backward_samples,
)
define(
    "npu::_npu_dropout",
    flags=OpFlag.CAN_DRAW,
    reference=Reference(dropout.npu_dropout),
    slicing=_PACKED_MASK,
    draw=_DROPOUT,
    sample_inputs=_npu_dropout_samples,
)
define(
    "npu::npu_dropout_backward",
    flags=OpFlag.ELEMENTWISE,
    error=error_model.NO_CANCELLATION,
    reference=Reference(dropout.npu_dropout_backward),
    slicing=_PACKED_MASK,
    sample_inputs=_packed_dropout_backward_samples,
)
define_each(
    "npu::_dropout_with_byte_mask",
    "npu::dropout_with_byte_mask",
    "npu::_npu_dropout_gen_mask",
    "npu::npu_dropout_gen_mask",
    flags=OpFlag.CAN_DRAW,
)
define("npu::npu_dropout_with_add_softmax", flags=OpFlag.CAN_DRAW, amplifies=Amplifier.SOFTMAX)
define("npu::npu_dropout_with_add_softmax_backward", amplifies=Amplifier.SOFTMAX)
