"""Estimates the memory that a case needs, before any of it is allocated."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from msprobe_lite.capture.snapshot.host_copy import stored_bytes
from msprobe_lite.capture.torch_compat.state import no_modes
from msprobe_lite.records.tree import tensors_in
from msprobe_lite.sweep.cases import Case

# Values are drawn in fp32 and then cast and copied, kernels have temporaries, and the backward adds gradients.
_COPIES = 4
_META = torch.device("meta")


class _ResultBytesCounter(TorchDispatchMode):
    """Adds up the bytes of every result that is not a view."""

    nbytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.nbytes += 0 if func.is_view else sum(map(stored_bytes, tensors_in(result)))
        return result


def estimate_bytes(case: Case) -> int:
    """Return the bytes of the case's inputs and of all that its forward allocates, from a run on meta tensors."""
    input_bytes = sum(operand.nbytes for operand in case.operands)
    counter = _ResultBytesCounter()  # type: ignore[no-untyped-call]
    try:
        with no_modes():
            run = case.bind(case.function, case.make_tensors(_META), _META)
            with counter:
                run()
    except Exception:
        return 2 * input_bytes + counter.nbytes  # the size of its result depends on the values
    return input_bytes + counter.nbytes


def memory_shortfall(nbytes: int, memory: int) -> str:
    """Return why a case of `nbytes` does not fit in `memory`, or "" if it fits."""
    if _COPIES * nbytes <= memory:
        return ""
    return f"it needs about {_COPIES * nbytes / 1e9:.3g} GB of memory, and --memory is {memory / 1e9:.3g} GB"
