"""Decomposes a composite operator, such as `linear` or `lstm`, into the kernels that it calls.

Autograd does that before a dispatch mode sees the call. Under `inference_mode` and inside another operator's kernel,
the composite arrives whole.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from msprobe_lite.capture import devices
from msprobe_lite.capture.kernel import Args, Kwargs
from msprobe_lite.capture.torch_compat.redispatching import has_kernel, is_composite, redispatch
from msprobe_lite.operators.registry import lookup
from msprobe_lite.operators.schema import Overload
from msprobe_lite.operators.spec import OpFlag
from msprobe_lite.records.tree import tensors_in

_COMPOSITE_KEY = torch._C.DispatchKey.CompositeImplicitAutograd
_BACKEND_KEYS = {"cpu": "CPU", "cuda": "CUDA", "npu": "PrivateUse1"}


def should_decompose(op: Overload, args: Args, kwargs: Kwargs) -> bool:
    """Return whether the dispatcher would run the operator's composite kernel, and a mode cannot change its result."""
    if not is_composite(op):
        return False
    spec = lookup(op)
    if not spec.is_aten or not spec.computes or spec.has(OpFlag.KEEP_WHOLE):
        return False
    tensors = tensors_in([args, kwargs])
    if not are_plain(tensors):
        return False
    backend = _BACKEND_KEYS.get(devices.device_of(tensors, kwargs.get("device")).type)
    return backend is not None and not has_kernel(op, backend)


def run_inside(mode: TorchDispatchMode, op: Overload, args: Args, kwargs: Kwargs, key: Any = _COMPOSITE_KEY) -> Any:
    """Run the kernel of a dispatch key from inside the handler of `mode`, which then sees the calls that it makes."""
    return run_under(mode, partial(redispatch, op, args, kwargs, partial(op._op_dk, key)))


def run_under(mode: TorchDispatchMode, run: Callable[[], Any]) -> Any:
    """Return `run()` from inside the handler of `mode`, with the mode back on the stack meanwhile."""
    _push_mode(mode)
    try:
        return run()
    finally:
        _pop_mode()  # type: ignore[no-untyped-call,unused-ignore]


def are_plain(tensors: list[torch.Tensor]) -> bool:
    """Return whether the tensors are all dense and of torch's own types, so that their device selects the kernel."""
    return all(_is_plain_type(type(tensor)) and not _has_own_kernels(tensor) for tensor in tensors)


def _is_plain_type(kind: type[torch.Tensor]) -> bool:
    # vLLM's parameters are subclasses that only know how to load themselves.
    is_parameter = issubclass(kind, torch.nn.Parameter) and kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return kind is torch.Tensor or is_parameter


def _has_own_kernels(tensor: torch.Tensor) -> bool:
    return tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized
