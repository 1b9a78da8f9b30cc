"""Adds the global hooks that torch does not offer: around a backward pass, on a loss scaler, and others.

Each one patches a function of torch's, and passes its arguments, results and exceptions through.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from msprobe_lite.capture.torch_compat.compiler import never_compiled
from msprobe_lite.capture.torch_compat.patching import Patch

# `backward` and `grad` both go through the first from torch 2.3 on. Either takes the roots as its first argument.
_RUN_BACKWARD = next(name for name in ("_engine_run_backward", "backward") if name in vars(torch.autograd))
_GRAD_SCALER = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler


def around_backward(on_start: Callable[[Any], None], on_end: Callable[[Any, Any], None]) -> Patch:
    """Call `on_start` with the roots of each backward pass, and `on_end` also with what `autograd.grad` returns."""

    @never_compiled
    def around(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        roots = args[0] if args else ()
        on_start(roots)
        result = original(*args, **kwargs)
        on_end(roots, result)
        return result

    return Patch(torch.autograd, _RUN_BACKWARD, around)


def around_inference_mode(handler: Callable[[Callable[[], Any]], Any]) -> list[Patch]:
    """Have `handler` make the call that starts or ends an `inference_mode` block, which it gets as its argument."""

    @never_compiled
    def around(original: Callable[..., Any], /, *args: Any) -> Any:
        return handler(partial(original, *args))

    return [Patch(torch.inference_mode, name, around) for name in ("__enter__", "__exit__")]


def on_loss_scaler(listener: Callable[[Any, bool], None]) -> Patch:
    """Call `listener` when a loss scaler acts, with the scaler and with whether it is about to update its scale."""
    # The scalers of torch, FSDP and torch_npu inherit this method, and call it from `unscale_`, `step` and `update`.
    method = "_check_scale_growth_tracker"
    return _after(_GRAD_SCALER, method, lambda args, _: listener(args[0], args[1:] == ("update",)))


def _after(owner: object, name: str, listener: Callable[[tuple[Any, ...], Any], None]) -> Patch:
    """Call `listener` with the positional arguments and the result of each call of `owner.name`."""

    @never_compiled
    def around(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        listener(args, result)
        return result

    return Patch(owner, name, around)
