"""Defines vLLM's wrappers, whose kernels are Python, and tells Dynamo the shapes of what the models call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.testing.npu.kernels.casts import DTYPES
from msprobe_lite.testing.npu.registration import define, find_overload, implement
from msprobe_lite.testing.npu.serving.context import current_context, npu


def _in_layer(*args: Any) -> Any:
    """Run the layer whose name is the last argument."""
    *tensors, layer_name = args
    return current_context().layers[layer_name].run_wrapped(*tensors)


def _quantize(x: Tensor, _scale: Tensor, reciprocal: Tensor, offset: Tensor) -> Any:
    return npu.npu_quantize(x, reciprocal, offset, torch.qint8, -1, False)


def _like(x: Tensor, width: int | None = None, dtype: torch.dtype | None = None) -> Tensor:
    return x.new_empty(*x.shape[:-1], width or x.shape[-1], dtype=dtype)


def _for_each_row(x: Tensor) -> Tensor:
    return x.new_empty(x.shape[:-1], dtype=torch.float32)


def _dynamic_quant_results(x: Tensor, *_args: Any, **_kwargs: Any) -> tuple[Tensor, ...]:
    unused = x.new_empty((), dtype=torch.int8), x.new_empty((), dtype=torch.float32)
    return _like(x, dtype=torch.int8), unused[0], _like(x), _for_each_row(x), unused[1]


# By schema: the kernel, and the function that gives the shapes of its results.
_WRAPPERS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "unquantized_gemm(Tensor x, Tensor weight, Tensor? bias=None) -> Tensor": (
        torch.nn.functional.linear,
        lambda x, weight, bias=None: _like(x, len(weight)),
    ),
    "quantize(Tensor in_tensor, Tensor input_scale, Tensor input_scale_reciprocal, Tensor input_offset) -> Tensor": (
        _quantize,
        lambda x, *_: _like(x, dtype=torch.int8),
    ),
    "unified_attention_with_output(Tensor query, Tensor key, Tensor value, Tensor(a!) output, str layer_name) -> ()": (
        _in_layer,
        lambda *_: None,
    ),
    "mla_forward(Tensor hidden_states, Tensor(a!) output, str layer_name) -> ()": (_in_layer, lambda *_: None),
    "moe_forward(Tensor(a!) hidden_states, Tensor router_logits, str layer_name) -> Tensor": (
        _in_layer,
        lambda x, *_: _like(x),
    ),
    "moe_forward_shared(Tensor hidden_states, Tensor router_logits, str layer_name) -> (Tensor, Tensor)": (
        _in_layer,
        lambda x, *_: (_like(x), _like(x)),
    ),
}
_SHAPES: dict[str, Callable[..., Any]] = {
    "npu_rms_norm": lambda x, *_: (_like(x), _like(x, 1, torch.float32)),
    "_C_ascend::npu_add_rms_norm_bias": lambda x, *_: (_like(x), _like(x, 1, torch.float32), _like(x)),
    "npu_add_rms_norm_quant": lambda x, *_, **__: (_like(x, dtype=torch.int8), _like(x, dtype=torch.int8), _like(x)),
    "npu_add_rms_norm_dynamic_quant": _dynamic_quant_results,
    "npu_dynamic_quant": lambda x, **_: (_like(x, dtype=torch.int8), _for_each_row(x)),
    "npu_quant_matmul": lambda x, weight, *_, output_dtype, **__: _like(x, weight.shape[1], DTYPES[output_dtype]),
    "npu_swiglu": lambda x, *_: _like(x, x.shape[-1] // 2),
    "vllm::qkv_rmsnorm_rope": lambda x, *args: tuple(_like(x, width) for width in (args[4], args[5], args[5])),
}
# A piecewise graph ends before each of these.
SPLITTING_OPERATORS = ("vllm.unified_attention_with_output", "vllm.mla_forward")

for _schema, (_kernel, _shapes) in _WRAPPERS.items():
    implement(_wrapper := define(f"vllm::{_schema}"), _kernel)
    implement(_wrapper, _shapes, "Meta")
for _name, _shapes in _SHAPES.items():
    implement(find_overload(_name), _shapes, "Meta")
