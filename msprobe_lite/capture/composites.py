"""Splits a composite operator, such as `linear` or `lstm`, into the kernels that it calls.

Autograd does that before a dispatch mode sees the call. Under `inference_mode`, the composite arrives whole.
"""

from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import _pop_mode, _push_mode

from msprobe_lite.capture.forwarding import forward, has_kernel
from msprobe_lite.capture.profiles import device_of
from msprobe_lite.operators.schemas import Overload, why_nothing_to_check
from msprobe_lite.records.call import tensors_in

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# Under a dispatch mode these choose other kernels, which moves the last bits of the result.
_KEPT_WHOLE = ("matmul.", "linalg_", "nuclear_norm")
_BACKEND_KEYS = {"cpu": "CPU", "cuda": "CUDA", "npu": "PrivateUse1"}
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def is_composite(op: Overload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Returns whether the dispatcher would run the operator's composite kernel for these arguments."""
    if not has_kernel(op, "CompositeImplicitAutograd") or op.namespace != "aten" or why_nothing_to_check(op):
        return False
    if op.__name__.startswith(_KEPT_WHOLE):
        return False
    tensors = tensors_in([args, kwargs])
    if any(type(each) not in _PLAIN_TYPES or _has_own_kernels(each) for each in tensors):
        return False
    backend = _BACKEND_KEYS.get(device_of(tensors, kwargs.get("device")).type)
    return backend is not None and not has_kernel(op, backend)


def run_in_parts(mode: Any, op: Overload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Called inside the handler of `mode`, which then sees the calls that the composite makes."""
    _push_mode(mode)
    try:
        return forward(op, args, kwargs, partial(op._op_dk, _COMPOSITE))
    finally:
        _pop_mode()  # type: ignore[no-untyped-call,unused-ignore]


def _has_own_kernels(tensor: torch.Tensor) -> bool:
    return tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized
