"""Defines arithmetic and the other elementwise operators. Most need no definition, because torch tags them."""

import math
from dataclasses import replace

import torch

from msprobe_lite.operators import error_model
from msprobe_lite.operators.define import define, define_each
from msprobe_lite.operators.samples import Sample, SampleMaker, Samples, binary_samples, positive_samples, unary_samples
from msprobe_lite.operators.slicing.rules import pointwise
from msprobe_lite.operators.spec import Amplifier, OpFlag, OpKind

# Beyond these, `exp` overflows in fp16 and in fp32.
EXP_OVERFLOW = (11.09, 88.72)
_HALF_TURN = (math.pi / 2, math.pi)


def _add_samples(make: SampleMaker) -> Samples:
    shape = make.shape()
    yield Sample(make.broadcastable(*shape), make.tensor(*shape), alpha=3)
    yield Sample(make.tensor(*shape), make.tensor(*shape)).in_place()


def _addcmul_samples(make: SampleMaker) -> Samples:
    shape = make.shape()
    out = make.choice(make.tensor(*shape), make.tensor(0))
    yield Sample(make.tensor(*shape), make.broadcastable(*shape), make.positive(), out=out)
    for scalars in ([0.5, 2.0, 3.0], torch.tensor([0.5, 2.0, 3.0])):
        divisors = [tensor.abs() + 0.25 for tensor in make.tensors()]
        yield Sample(make.tensors(), make.tensors(), divisors, scalars).foreach().in_place()


def _mul_samples(make: SampleMaker) -> Samples:
    x = make.tensor(*make.shape())
    yield Sample(x, make.broadcastable(*x.shape))
    yield Sample(x, x.view_as(x)).in_place()
    yield Sample(make.tensors(), make.tensor()).foreach().in_place().overload("Tensor")


def _div_samples(make: SampleMaker) -> Samples:
    shape = make.shape()
    yield Sample(make.broadcastable(*shape), make.positive(*shape))


def _sqrt_samples(make: SampleMaker) -> Samples:
    yield from positive_samples(make)
    yield Sample([tensor.abs() for tensor in make.tensors()]).foreach()


def _unit_interval_samples(make: SampleMaker) -> Samples:
    yield Sample(make.probabilities(*make.shape()))


def _lerp_samples(make: SampleMaker) -> Samples:
    shape = make.shape()
    yield Sample(make.tensor(*shape), make.broadcastable(*shape), 0.3)
    yield Sample(make.tensors(), make.tensors(), 0.1).foreach().in_place()


def _pow_samples(make: SampleMaker) -> Samples:
    yield Sample(make.positive(*make.shape()), 1.5)
    yield Sample(2.0, make.tensors()).foreach()


def _complex_samples(make: SampleMaker) -> Samples:
    shape = make.shape()
    yield Sample(*(make.positive(*shape).to(make.statistic_dtype) for _ in range(2)))


def _where_samples(make: SampleMaker) -> Samples:
    shape = make.shape()
    yield Sample(make.broadcastable(*shape) > 0, make.tensor(*shape), make.broadcastable(*shape))


def _masked_fill_samples(make: SampleMaker) -> Samples:
    shape = make.shape()
    yield Sample(make.tensor(*shape), make.broadcastable(*shape) > 0, 2.5)


# Arithmetic. ELEMENTWISE is given here because the foreach forms lack torch's tag.
define_each(
    "aten::add",
    "aten::sub",
    flags=OpFlag.ELEMENTWISE,
    error=replace(error_model.BASIC_ARITHMETIC, updates_in_place=True),
    sample_inputs=_add_samples,
)
define_each(
    "aten::addcmul", "aten::addcdiv", flags=OpFlag.ELEMENTWISE, error=error_model.UPDATE, sample_inputs=_addcmul_samples
)
define(
    "aten::rsub",
    flags=OpFlag.ELEMENTWISE,
    error=error_model.BASIC_ARITHMETIC,
    slicing=pointwise.broadcasting,
    sample_inputs=binary_samples,
)
define("aten::mul", flags=OpFlag.ELEMENTWISE, error=error_model.BASIC_ARITHMETIC, sample_inputs=_mul_samples)
define("aten::mul_", flags=OpFlag.ACCEPTS_SWAPPED_MEMORY)
define(
    "aten::div",
    flags=OpFlag.ELEMENTWISE | OpFlag.PARTIAL_DOMAIN | OpFlag.DIVISION,
    error=error_model.QUOTIENT_OR_ROOT,
    sample_inputs=_div_samples,
)
define(
    "aten::sqrt",
    flags=OpFlag.ELEMENTWISE | OpFlag.PARTIAL_DOMAIN,
    error=error_model.QUOTIENT_OR_ROOT,
    sample_inputs=_sqrt_samples,
)
define_each(
    "aten::reciprocal",
    "aten::rsqrt",
    flags=OpFlag.ELEMENTWISE | OpFlag.PARTIAL_DOMAIN,
    error=error_model.NO_CANCELLATION,
    sample_inputs=_unit_interval_samples,
)
define("aten::true_divide", flags=OpFlag.ELEMENTWISE, error=error_model.NO_CANCELLATION, sample_inputs=_div_samples)
define("aten::abs", flags=OpFlag.ELEMENTWISE, error=error_model.NO_CANCELLATION, sample_inputs=unary_samples)
define(
    "aten::lerp",
    flags=OpFlag.ELEMENTWISE,
    error=error_model.NO_CANCELLATION,
    slicing=pointwise.broadcasting,
    sample_inputs=_lerp_samples,
)
define("aten::floor_divide", slicing=pointwise.broadcasting, sample_inputs=_div_samples)

# Powers and logarithms.
define_each(
    "aten::exp", "aten::expm1", error=error_model.NO_CANCELLATION, breakpoints=EXP_OVERFLOW, sample_inputs=unary_samples
)
define_each("aten::exp2", "aten::square", error=error_model.NO_CANCELLATION, sample_inputs=unary_samples)
define("aten::pow", flags=OpFlag.PARTIAL_DOMAIN, error=error_model.NO_CANCELLATION, sample_inputs=_pow_samples)
define("aten::log", flags=OpFlag.LOGARITHM | OpFlag.PARTIAL_DOMAIN, sample_inputs=_unit_interval_samples)
define("aten::log1p", flags=OpFlag.LOGARITHM, error=error_model.NO_CANCELLATION, sample_inputs=_unit_interval_samples)
define_each("aten::log2", "aten::log10", "aten::logit", flags=OpFlag.LOGARITHM, sample_inputs=_unit_interval_samples)
define_each("aten::ldexp", "aten::mvlgamma", flags=OpFlag.AUTOCAST_INSIDE)

# Trigonometry and complex numbers.
define_each("aten::sin", "aten::cos", amplifies=Amplifier.ANGLE, breakpoints=_HALF_TURN, sample_inputs=unary_samples)
define("aten::tan", breakpoints=_HALF_TURN, sample_inputs=unary_samples)
define_each("aten::sinh", "aten::cosh", breakpoints=EXP_OVERFLOW, sample_inputs=unary_samples)
define(
    "aten::polar",
    flags=OpFlag.LAZY_CONJUGATES,
    slicing=pointwise.broadcasting,
    amplifies=Amplifier.ANGLE,
    sample_inputs=_complex_samples,
)
define(
    "aten::complex",
    kind=OpKind.EXACT,
    flags=OpFlag.LAZY_CONJUGATES,
    slicing=pointwise.broadcasting,
    sample_inputs=_complex_samples,
)
define_each("aten::conj_physical", "aten::_conj_physical", kind=OpKind.EXACT)

# Signs, rounding, comparisons and selection.
define_each("aten::neg", "aten::ceil", "aten::floor", "aten::trunc", kind=OpKind.EXACT, sample_inputs=unary_samples)
define_each(
    "aten::copysign",
    "aten::clamp",
    "aten::clamp_min",
    "aten::clamp_max",
    "aten::maximum",
    "aten::minimum",
    "aten::fmax",
    "aten::fmin",
    kind=OpKind.EXACT,
    sample_inputs=binary_samples,
)
define("aten::sign", kind=OpKind.EXACT, amplifies=Amplifier.KINK, sample_inputs=unary_samples)
define("aten::sgn", amplifies=Amplifier.KINK, sample_inputs=unary_samples)
define_each(
    "aten::ge", "aten::gt", "aten::le", "aten::lt", "aten::eq", amplifies=Amplifier.KINK, sample_inputs=binary_samples
)
define("aten::round", amplifies=Amplifier.CHOICE, breakpoints=(0.5, 1.5, 2.5), sample_inputs=unary_samples)
define("aten::where", kind=OpKind.EXACT, slicing=pointwise.broadcasting, sample_inputs=_where_samples)
define("aten::masked_fill", kind=OpKind.EXACT, slicing=pointwise.broadcasting, sample_inputs=_masked_fill_samples)
define_each(
    "aten::masked_fill.Tensor",
    "aten::masked_fill_.Tensor",
    flags=OpFlag.BACKWARD_CHANGES_UNDER_MODE,
    sample_inputs=None,
)
define("aten::nan_to_num", kind=OpKind.EXACT, flags=OpFlag.DEPENDS_ON_DTYPE, sample_inputs=unary_samples)
define("aten::nextafter", kind=OpKind.EXACT, flags=OpFlag.DEPENDS_ON_DTYPE, sample_inputs=binary_samples)
