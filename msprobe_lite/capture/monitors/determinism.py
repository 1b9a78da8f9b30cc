"""Runs a suspect call twice more, on copies of its inputs, and compares the two results.

A wrong result that repeats points to the kernel. One that changes points to a race or to the chip.
"""

import math
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.capture.devices import must_reach_user
from msprobe_lite.capture.kernel import Args, Kwargs
from msprobe_lite.capture.snapshot.host_copy import snapshot_of, stored_bytes
from msprobe_lite.capture.torch_compat.redispatching import redispatch
from msprobe_lite.capture.torch_compat.state import no_modes
from msprobe_lite.operators.registry import lookup
from msprobe_lite.operators.schema import Arguments, Overload, bind_arguments, with_defaults
from msprobe_lite.operators.spec import OpFlag
from msprobe_lite.records.call import storage_span, stored_shape
from msprobe_lite.records.metadata import RerunResult
from msprobe_lite.records.tree import leaves, map_leaves, tensors_in

# In elements. A copy keeps its storage offset modulo this, since the alignment can select the kernel.
_ALIGNMENT = 256
_MAX_COPIED_BYTES = 256 << 20
# A larger output is compared by the sums of its rows, computed for this many elements at a time.
_MAX_ELEMENTS = 1 << 24


def can_rerun(op: Overload, arguments: Arguments, at_any_size: bool) -> bool:
    """Return whether the call is small enough to copy, and can be repeated without disturbing the run.

    Another draw would change the user's random numbers, and another collective would hang the job.
    """
    spec, tensors = lookup(op), {id(tensor): tensor for tensor in tensors_in(arguments)}
    fits = at_any_size or sum(map(stored_bytes, tensors.values())) <= _MAX_COPIED_BYTES
    return fits and not spec.has(OpFlag.COMMUNICATES) and not spec.may_draw(with_defaults(op, arguments))


def rerun_twice(op: Overload, args: Args, kwargs: Kwargs, label: str) -> RerunResult | None:
    """Run the call twice, and compare the output with that label. Return None if the device cannot run the copies."""
    try:
        first, second = (_run_on_copies(op, args, kwargs, label) for _ in range(2))
    except (RuntimeError, KeyError) as error:
        if must_reach_user(error):
            raise
        return None
    with no_modes():
        if first.shape != second.shape:
            return RerunResult(max(first.numel(), second.numel()), math.inf)
        fp64 = torch.complex128 if first.is_complex() else torch.float64
        first, second = (first.to(fp64), second.to(fp64)) if first.is_floating_point() else (first, second)
        differs = (first != second) & ~(first.isnan() & second.isnan())
        differences = (first[differs].to(fp64) - second[differs].to(fp64)).abs().nan_to_num(math.inf, math.inf)
        return RerunResult(len(differences), float(differences.max()) if len(differences) else 0.0)


def _run_on_copies(op: Overload, args: Args, kwargs: Kwargs, label: str) -> Tensor:
    """Return the labelled output on the host, or its row sums if it is large."""
    copies: dict[int, Tensor] = {}

    def copy_once(value: Any) -> Any:
        if isinstance(value, Tensor) and id(value) not in copies:
            copies[id(value)] = _copy_with_layout(value)
        return copies[id(value)] if isinstance(value, Tensor) else value

    with no_modes():
        copied_args, copied_kwargs = map_leaves(copy_once, [args, kwargs])
    result = redispatch(op, tuple(copied_args), copied_kwargs)
    outputs = dict(leaves(bind_arguments(op, copied_args, copied_kwargs)))
    outputs |= {f"output {position}": value for position, (_, value) in enumerate(leaves(result))}
    with no_modes():
        output = torch.as_tensor(outputs[label])
        if output.numel() > _MAX_ELEMENTS and output.dim() > 1 and output.is_floating_point():
            chunks = output.split(max(1, _MAX_ELEMENTS * output.shape[-2] // output.numel()), -2)
            output = torch.cat([chunk.sum(-1, dtype=torch.float32) for chunk in chunks], -1)
        return snapshot_of(output).values


def _copy_with_layout(tensor: Tensor) -> Tensor:
    shape, strides, offset = tensor.shape, tensor.stride(), int(tensor.storage_offset()) % _ALIGNMENT
    memory = torch.zeros(offset + storage_span(shape, strides), dtype=tensor.dtype, device=tensor.device)
    stored = stored_shape(shape, strides)
    memory.as_strided(stored, strides, offset).copy_(tensor.detach().as_strided(stored, strides))
    return memory.as_strided(shape, strides, offset)
