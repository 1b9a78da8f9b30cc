"""Kernel or chip? Runs a suspect operator twice more, on copies of its inputs, and compares the two results."""

from typing import Any

import torch
from torch import Tensor

from msprobe_lite.capture.devices import must_reach_user
from msprobe_lite.capture.forwarding import forward
from msprobe_lite.capture.snapshots import snapshot_of, stored_bytes, unobserved
from msprobe_lite.operators.kinds import may_draw
from msprobe_lite.operators.schemas import Overload, by_name, communicates, with_defaults
from msprobe_lite.records.call import leaves, map_leaves, span_of, stored_shape
from msprobe_lite.records.origin import Rerun

# In elements. A copy keeps its offset up to this, since alignment can select the kernel.
_ALIGNMENT = 256
_MOST_COPIED_BYTES = 256 << 20
# A larger output is compared by the sums of its rows, this many elements at a time.
_MOST_ELEMENTS = 1 << 24


def may_rerun(op: Overload, arguments: dict[str, Any], at_any_size: bool) -> bool:
    """A further draw would change the user's random numbers, and a further collective would hang the job."""
    tensors = {id(value): value for _, value in leaves(arguments) if isinstance(value, Tensor)}
    fits = at_any_size or sum(map(stored_bytes, tensors.values())) <= _MOST_COPIED_BYTES
    return fits and not communicates(op) and not may_draw(op, with_defaults(op, arguments))


def rerun(op: Overload, args: tuple[Any, ...], kwargs: dict[str, Any], label: str) -> Rerun | None:
    """Compares the output with that label. None if the device has no room for the copies, or refuses them."""
    try:
        first, second = (_outcome(op, args, kwargs, label) for _ in range(2))
    except (RuntimeError, KeyError) as error:
        if must_reach_user(error):
            raise
        return None
    with unobserved():
        if first.shape != second.shape:
            return Rerun(max(first.numel(), second.numel()), float("inf"))
        wide = torch.complex128 if first.is_complex() else torch.float64
        first, second = (first.to(wide), second.to(wide)) if first.is_floating_point() else (first, second)
        differing = (first != second) & ~(first.isnan() & second.isnan())
        gaps = (first[differing].to(wide) - second[differing].to(wide)).abs().nan_to_num(float("inf"), float("inf"))
        return Rerun(len(gaps), float(gaps.max()) if len(gaps) else 0.0)


def _outcome(op: Overload, args: tuple[Any, ...], kwargs: dict[str, Any], label: str) -> Tensor:
    copies: dict[int, Tensor] = {}

    def copied(value: Any) -> Any:
        if isinstance(value, Tensor) and id(value) not in copies:
            copies[id(value)] = _copy_with_layout(value)
        return copies[id(value)] if isinstance(value, Tensor) else value

    with unobserved():
        own_args, own_kwargs = map_leaves(copied, [args, kwargs])
    result = forward(op, tuple(own_args), own_kwargs)
    outputs = dict(leaves(by_name(op, own_args, own_kwargs)))
    outputs |= {f"output {position}": value for position, (_, value) in enumerate(leaves(result))}
    with unobserved():
        output = torch.as_tensor(outputs[label])
        if output.numel() > _MOST_ELEMENTS and output.dim() > 1 and output.is_floating_point():
            parts = output.split(max(1, _MOST_ELEMENTS * output.shape[-2] // output.numel()), -2)
            output = torch.cat([part.sum(-1, dtype=torch.float32) for part in parts], -1)
        return snapshot_of(output).values


def _copy_with_layout(tensor: Tensor) -> Tensor:
    shape, strides, offset = tensor.shape, tensor.stride(), int(tensor.storage_offset()) % _ALIGNMENT
    memory = torch.zeros(offset + span_of(shape, strides), dtype=tensor.dtype, device=tensor.device)
    stored = stored_shape(shape, strides)
    memory.as_strided(stored, strides, offset).copy_(tensor.detach().as_strided(stored, strides))
    return memory.as_strided(shape, strides, offset)
