"""Lets `_C::onednn_mm` be checked, whose weight vLLM packs into a handle and then frees.

Keeping the weights would double the model's memory, so only some columns of each are kept, and only those are checked.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.capture.kernel import Args, Kwargs
from msprobe_lite.capture.sampled_call import Capture, OnResult, SampledCall
from msprobe_lite.capture.sources.dispatcher import HANDLES
from msprobe_lite.capture.torch_compat.patching import Patch
from msprobe_lite.capture.torch_compat.state import no_modes, storage_id
from msprobe_lite.stacks.worker import worker

# They are spread evenly, from the first column to the last.
_KEPT_COLUMNS = 32


def follow_packed_weights(custom_ops: Any) -> None:
    """Keep some columns of each weight that this module of vLLM packs from now on."""
    if hasattr(custom_ops, "create_onednn_mm"):
        Patch(custom_ops, "create_onednn_mm", _create_handle)


def _create_handle(create: Callable[..., Any], weight: Tensor, *args: Any, **kwargs: Any) -> Any:
    handle = create(weight, *args, **kwargs)
    with worker.guard("keeping columns of a packed weight"), no_modes(), torch.no_grad():
        width = weight.shape[1]
        indices = torch.linspace(0, width - 1, min(width, _KEPT_COLUMNS), dtype=torch.float64).round().long()
        capture = handle.msprobe_capture = partial(_capture, indices, weight[:, indices])
        HANDLES[storage_id(handle.handler_tensor)] = capture
    return handle


def _capture(
    indices: Tensor, columns: Tensor, capture: Capture, sampled: SampledCall, args: Args, kwargs: Kwargs
) -> OnResult | None:
    """Capture the product with the kept columns, in place of the whole one."""
    named = sampled.kernel.named_arguments(args, kwargs)
    output, bias, handle = named["c"], named["bias"], named["handler_tensor"]
    with no_modes():
        part = output.new_zeros(len(named["a"]), len(indices))
        arguments = (part, named["a"], None if bias is None else bias[indices], handle)
    sampled.info.stats.was_rerun = True  # the kernel must never be given these arguments
    on_result = capture(sampled, arguments, {"weight": columns})

    def finish(result: Any) -> None:
        with no_modes():
            part.copy_(output.flatten(0, -2)[:, indices])
        assert on_result is not None
        on_result(result)

    return finish if on_result else None
