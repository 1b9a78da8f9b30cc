"""Makes a program compute in fp32 wherever it asks for 16 bits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _push_mode

from msprobe_lite.capture.torch_compat.patching import Patch
from msprobe_lite.diagnose.events import Request

_NARROW = (torch.float16, torch.bfloat16)
# These are run as they are, and their results are widened. In another dtype they would read or draw other numbers.
_KEEP_THEIR_DTYPE = {Tensor.view, torch.frombuffer, torch.rand, torch.randn, torch.normal}


class _Widening(TorchFunctionMode):
    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.half, Tensor.bfloat16):
            return args[0].float()
        if function not in _KEEP_THEIR_DTYPE:
            args, kwargs = map(_widened, args), {name: _widened(value) for name, value in (kwargs or {}).items()}
        result = function(*args, **kwargs or {})
        return result.float() if type(result) is Tensor and result.dtype in _NARROW else result


def use_fp32(_request: Request) -> None:
    """Turn autocast off, and replace the 16-bit dtypes in the calls of the thread that has imported torch."""
    _push_mode(_Widening())  # type: ignore[no-untyped-call,unused-ignore]
    Patch(torch, "set_default_dtype", lambda original, dtype: original(_widened(dtype)))
    Patch(torch.autocast, "__enter__", _enter_disabled)


def _widened(value: Any) -> Any:
    return torch.float32 if isinstance(value, torch.dtype) and value in _NARROW else value


def _enter_disabled(enter: Callable[..., Any], autocast: Any) -> Any:
    autocast._enabled = False
    return enter(autocast)
