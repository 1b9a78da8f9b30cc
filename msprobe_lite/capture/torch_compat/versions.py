"""Gives one form to the queries that differ between the supported releases of torch."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as distributed

# In an older torch, `.data` of an inference tensor raises under any dispatch mode.
MODES_WORK_IN_INFERENCE = torch.__version__ >= "2.5"


def device_module(device_type: str) -> Any:
    """Return `torch.cuda`, `torch.npu` or their like, or None if torch has no module for the device type.

    `torch.get_device_module` needs torch 2.3, and raises where this returns None.
    """
    return getattr(torch, device_type, None)


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """Return the dtype to which autocast lowers calls on this type of device, or None if it is off."""
    if hasattr(torch, "get_autocast_dtype"):
        return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
    if device_type == "cpu":
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    if device_type == "cuda":
        return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None
    backend = device_module(device_type)
    return backend.get_autocast_dtype() if backend.is_autocast_enabled() else None


def cuda_allows_tf32(operation: str, older_switch: Callable[[], bool]) -> bool:
    """Return whether CUDA may lower the precision of an fp32 "matmul" or "conv".

    From torch 2.9 on, the older switches raise once `fp32_precision` has been used.
    """
    getter = getattr(torch._C, "_get_fp32_precision_getter", None)
    return getter("cuda", operation) in ("tf32", "bf16") if getter else older_switch()


def unbox_work(boxed: Any) -> Any:
    """Return the `Work` in the script object that a collective returns to a dispatch mode.

    Raises:
        RuntimeError: The object is empty, as it may be for a blocking collective.
    """
    return distributed.Work.unbox(boxed) if hasattr(distributed.Work, "unbox") else _OpaqueWork(boxed)


class _OpaqueWork:
    """The work of a torch that cannot unbox it. It can be waited for, but not asked whether it is done."""

    def __init__(self, boxed: Any) -> None:
        self.wait = boxed.wait

    def is_completed(self) -> bool:
        return False
