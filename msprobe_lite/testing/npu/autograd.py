"""Registers the derivatives of the fused operators. Each is one call of a backward operator, as in torch_npu."""

import warnings
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.testing.npu.registration import Kernel, find_overload, implement
from msprobe_lite.testing.schema import Overload, bind_arguments

# It gets the first result's gradient, the arguments and the results. It returns gradients for the leading arguments.
Derivative = Callable[[Tensor, Any, Any], Any]

npu = torch.ops.npu
_ATTENTION_OPTIONS = """
    atten_mask keep_prob pre_tockens next_tockens actual_seq_qlen actual_seq_kvlen sparse_mode softmax_layout
"""


def _attention(backward: str, grad: Tensor, given: Any, results: Any) -> Any:
    out, softmax_max, softmax_sum, _, *draw = results
    return find_overload(backward)(
        *(given.query, given.key, given.value, grad, given.head_num, given.input_layout),
        softmax_max=softmax_max,
        softmax_sum=softmax_sum,
        attention_in=out,
        scale_value=given.scale,
        **dict(zip(("seed", "offset", "numels"), draw, strict=False)),
        **{name: getattr(given, name) for name in _ATTENTION_OPTIONS.split()},
    )[:3]


def _linear(grad: Tensor, given: Any, _result: Any) -> Any:
    return *npu.npu_linear_backward(grad, given.input, given.weight), None if given.bias is None else grad.sum(0)


def _cross_entropy(grad: Tensor, given: Any, results: Any) -> Any:
    options = (given.weight, None, None, given.reduction, given.ignore_index)
    return npu.npu_cross_entropy_loss_backward(grad, results[1], given.target, *options)


_DERIVATIVES: dict[str, Derivative] = {
    "npu_fusion_attention": partial(_attention, "npu_fusion_attention_grad"),
    "npu_fusion_attention_v3": partial(_attention, "npu_fusion_attention_grad_v3"),
    "npu_rms_norm": lambda grad, given, results: npu.npu_rms_norm_backward(grad, given.input, given.gamma, results[1]),
    "npu_rotary_mul": lambda grad, given, _: npu.npu_rotary_mul_backward(
        grad, given.input, given.r1, given.r2, given.rotary_mode
    ),
    "npu_swiglu": lambda grad, given, _: npu.npu_swiglu_backward(grad, given.input, given.dim),
    "fast_gelu": lambda grad, given, _: npu.npu_fast_gelu_backward(grad, given.input),
    "npu_fast_gelu": lambda grad, given, _: npu.npu_fast_gelu_backward(grad, given.input),
    "npu_gelu": lambda grad, given, _: npu.npu_gelu_backward(grad, given.input, approximate=given.approximate),
    "npu_scaled_masked_softmax": lambda grad, given, results: npu.npu_scaled_masked_softmax_backward(
        grad, results[0], given.mask, given.scale, given.fixed_triu_mask
    ),
    "npu_linear": _linear,
    "npu_softmax_cross_entropy_with_logits": lambda grad, given, _: npu.npu_softmax_cross_entropy_with_logits_backward(
        grad, given.input, given.labels
    ),
    "npu_cross_entropy_loss": _cross_entropy,
    "_npu_dropout": lambda grad, given, results: npu.npu_dropout_backward(grad, results[1], given.p),
    "npu_dtype_cast": lambda grad, given, _: npu.npu_dtype_cast_backward(grad, given.input.dtype),
    "_npu_format_cast": lambda grad, _given, _results: grad,
}


def register() -> None:
    """Register an autograd kernel for each operator in the table."""
    for name, derivative in _DERIVATIVES.items():
        implement(find_overload(name), _autograd_kernel(find_overload(name), derivative), "Autograd")
    # It has no autograd kernel on purpose: the operator inside it records the graph.
    warnings.filterwarnings("ignore", "npu::npu_format_cast: an autograd kernel was not registered")


def _autograd_kernel(op: Overload, derivative: Derivative) -> Kernel:
    names = [argument.name for argument in op._schema.arguments]

    def below_autograd(arguments: dict[str, Any], grad_enabled: bool) -> Any:
        # A Function turns grad mode off, which a derivative written in C++ does not.
        with torch._C._AutoDispatchBelowAutograd(), torch.set_grad_enabled(grad_enabled):
            return op(**arguments)

    def forward(context: Any, grad_enabled: bool, *values: Any) -> Any:
        result = below_autograd(dict(zip(names, values, strict=True)), grad_enabled)
        results = result if isinstance(result, tuple) else (result,)
        context.set_materialize_grads(False)
        context.mark_non_differentiable(*(value for value in results[1:] if isinstance(value, Tensor)))
        context.save_for_backward(*(value if isinstance(value, Tensor) else None for value in values + results))
        context.others = [None if isinstance(value, Tensor) else value for value in values + results]
        return result

    def backward(context: Any, grad: Tensor | None, *_others: Any) -> Any:
        pairs = zip(context.saved_tensors, context.others, strict=True)
        saved = [other if tensor is None else tensor for tensor, other in pairs]
        given = SimpleNamespace(**dict(zip(names, saved, strict=False)))
        grads = () if grad is None else derivative(grad, given, saved[len(names) :])
        grads = grads if isinstance(grads, tuple) else (grads,)
        return None, *grads, *[None] * (len(names) - len(grads))

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    node: Any = type(op.overloadpacket.__name__, (torch.autograd.Function,), methods)
    return lambda *args, **kwargs: node.apply(torch.is_grad_enabled(), *bind_arguments(op, args, kwargs).values())
