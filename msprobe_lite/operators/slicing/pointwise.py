"""Operators whose every element depends on the same element of each operand, and fills."""

from collections.abc import Iterator

import torch

from msprobe_lite.operators.schemas import Overload
from msprobe_lite.operators.slicing.layouts import EMPTIED, Plan, last_of, numbered, require, sized
from msprobe_lite.operators.slicing.registry import FINDERS, Given, Rule, rule, rule_for
from msprobe_lite.records.call import leaves


# These lack the tag, in some release or in all.
@rule("""
    copy fill zero where masked_fill lerp threshold threshold_backward floor_divide rsub complex polar
    gelu gelu_backward silu silu_backward mish mish_backward elu elu_backward celu leaky_relu leaky_relu_backward
    hardtanh hardtanh_backward hardsigmoid hardsigmoid_backward hardswish hardswish_backward hardshrink
    hardshrink_backward softshrink softshrink_backward softplus softplus_backward log_sigmoid _prelu_kernel
    npu::fast_gelu npu::npu_fast_gelu npu::npu_fast_gelu_backward npu::npu_gelu npu::npu_gelu_backward npu::npu_mish
    npu::npu_mish_backward npu::npu_apply_adam npu::npu_apply_adam_w
""")
def broadcasting(given: Given) -> Iterator[Plan]:
    operands = given.operands()
    # `equal` has the tag, and `where` of a condition alone gives indices.
    require(operands and given.signature.returns_tensors)
    layout = numbered(max((operand.shape for operand in operands.values()), key=len))
    outs = sum(1 for name in given.signature.outs for _ in leaves(given[name]))
    outputs = [layout] * max(given.signature.returns, outs)
    yield Plan(dict.fromkeys(operands, (..., *layout)), outputs, row=last_of(layout))


def is_elementwise(op: Overload) -> bool:
    found = rule_for(op)
    return found is not None and found.plans is broadcasting


def is_tagged(op: Overload) -> bool:
    return torch.Tag.pointwise in op.tags and torch.Tag.nondeterministic_seeded not in op.tags


FINDERS.append(lambda op: Rule(broadcasting) if op.namespace == "aten" and is_tagged(op) else None)


@rule("""
    clone contiguous _to_copy to resolve_conj resolve_neg lift_fresh_copy zeros_like ones_like full_like
    npu::npu_dtype_cast npu::_npu_dtype_cast npu::npu_dtype_cast_backward npu::_npu_dtype_cast_backward
""")
def shaped_as_its_input(given: Given) -> Iterator[Plan]:
    name = given.name_of("self", "input", "grad")
    layout = numbered(given[name].shape)
    yield Plan({name: layout}, [layout], row=last_of(layout))


@rule("zeros ones full new_zeros new_ones new_full")
def factory(given: Given) -> Iterator[Plan]:
    require(given["layout"] in (None, torch.strided) and given["size"] and min(given["size"]) > 0)
    layout = numbered(given["size"])
    plain = {"size": sized(layout)}
    inputs = {"self": EMPTIED}  # it lends only its dtype and device
    yield Plan(inputs, [layout], plain, axes=dict(zip(layout, given["size"], strict=True)), row=layout[-1])


@rule("""
    bernoulli uniform normal random exponential log_normal cauchy geometric poisson rand randn randint rand_like
    randn_like randint_like
""")
def drawn(given: Given) -> Iterator[Plan]:
    """No replay gives the same numbers. They are judged by their distribution, which a window shares."""
    yield from factory(given) if given["size"] else broadcasting(given)
