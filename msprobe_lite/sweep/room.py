"""Whether a case fits in memory, found before any of it is made."""

import contextlib
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from msprobe_lite.capture.snapshots import stored_bytes, unobserved
from msprobe_lite.records.call import tensors_in
from msprobe_lite.sweep.cases import Case

# Values are drawn in fp32 and then cast and copied, kernels have temporaries, and gradients come on top.
_COPIES = 4
_CONTAINER_FILES = (("memory.max", "memory.current"), ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"))


def default_memory() -> int:
    """Half of what is free, on this machine and in this container."""
    free = [psutil.virtual_memory().available]
    for names in _CONTAINER_FILES:
        with contextlib.suppress(OSError, ValueError):
            limit, used = (int(Path("/sys/fs/cgroup", name).read_text()) for name in names)
            free.append(max(limit - used, 0))
    return int(min(free)) // 2


class _Counter(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.nbytes += 0 if func.is_view else sum(map(stored_bytes, tensors_in(result)))
        return result


def footprint(case: Case) -> int:
    """The bytes of its inputs and of all that its forward makes, which a run without data tells."""
    inputs, counter, meta = sum(operand.nbytes for operand in case.operands), _Counter(), torch.device("meta")  # type: ignore[no-untyped-call]
    try:
        with unobserved():
            run = case.bound(case.function, case.tensors(meta), meta)
            with counter:
                run()
    except Exception:
        return 2 * inputs + counter.nbytes  # the size of its result depends on the values
    return inputs + counter.nbytes


def lack_of_room(nbytes: int, memory: int) -> str:
    """Empty if a case of that footprint fits."""
    if _COPIES * nbytes <= memory:
        return ""
    return f"it needs about {_COPIES * nbytes / 1e9:.3g} GB of memory, and --memory is {memory / 1e9:.3g} GB"


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or any(words in str(error) for words in ("out of memory", "can't allocate"))
