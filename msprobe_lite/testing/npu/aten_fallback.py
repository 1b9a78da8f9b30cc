"""Implements aten on the device: memory, copies, and torch's CPU kernel for each operator that has no simulated one."""

import warnings
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.testing.npu import backend
from msprobe_lite.testing.npu.graphs import capturable
from msprobe_lite.testing.npu.kernels.primitives import to_fp32
from msprobe_lite.testing.npu.memory import (
    is_on_device,
    run_metadata_kernel,
    tiling_of,
    to_device,
    to_host,
    to_tiled,
    write_back,
)
from msprobe_lite.testing.npu.registration import Kernel, find_overload, implement, inside_kernel, on_host
from msprobe_lite.testing.npu.task_queue import QUEUE
from msprobe_lite.testing.schema import Overload

aten = torch.ops.aten


def register() -> None:
    """Register the copy kernels, and the CPU kernel for every aten operator that has none on the device."""
    implement(aten.set_.default, lambda tensor: tensor.set_(tensor.new_empty(0)))
    implement(aten._to_copy.default, capturable(_to_copy))
    implement(aten._copy_from.default, capturable(_copy_from))
    implement(aten.clone.default, capturable(_clone))
    implement(aten._pin_memory.default, lambda tensor, device=None: tensor.clone(), "CPU")
    implement(aten.record_stream.default, lambda tensor, stream: None)
    implement(aten.isfinite.default, on_host(aten.isfinite.default, torch.isfinite))
    implement(aten.isfinite.default, _without_derivative(aten.isfinite.default), "AutogradPrivateUse1")
    implement(aten.histc.default, on_host(aten.histc.default, _histc))
    implement(aten._fused_sgd_.default, on_host(aten._fused_sgd_.default, _fused_sgd))
    # Its composite kernel calls the CPU's directly.
    implement(aten._batch_norm_no_update.default, on_host(*[aten._batch_norm_no_update.default] * 2))
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        implement(aten._has_compatible_shallow_copy_type.default, _can_swap_data, key)
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        if name.startswith("aten::") and not torch._C._dispatch_has_kernel_for_dispatch_key(name, "PrivateUse1"):
            op = find_overload(name)
            is_metadata_only = op.is_view or op.overloadpacket in (aten.set_, aten.is_set_to)
            implement(op, partial(run_metadata_kernel, op) if is_metadata_only else on_host(op, _cpu_kernel(op)))


def _cpu_kernel(op: Overload) -> Kernel:
    schema = op._schema.arguments
    draws = any(argument.name == "generator" for argument in schema if argument.kwarg_only)
    # Torch hands a Python kernel a number where it had wrapped one in a tensor, and few operators take that back.
    takes_numbers = torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__)
    tensors = [] if takes_numbers else [str(argument.type) == "Tensor" for argument in schema]

    def call(*args: Any, **kwargs: Any) -> Any:
        values = list(args)
        for position, (value, is_tensor) in enumerate(zip(args, tensors, strict=False)):
            if is_tensor and isinstance(value, int | float | complex):
                beside = next((other for other in reversed(args) if isinstance(other, Tensor)), value)
                values[position] = torch.tensor(value, dtype=torch.result_type(beside, value))
        if draws and kwargs.get("generator") is None:
            kwargs["generator"] = backend.generator
        return op(*values, **kwargs)

    return call


def _histc(tensor: Tensor, *arguments: Any) -> Tensor:
    """Run `histc`, also for integers. Unlike the CPU, accelerators accept them, and MoE layers rely on that."""
    return torch.histc(tensor if tensor.is_floating_point() else tensor.double(), *arguments).to(tensor.dtype)


def _fused_sgd(*lists: list[Tensor], **options: Any) -> None:
    """Run the fused SGD in fp32. In 16 bits, torch's CPU kernel leaves most of a tensor unchanged."""
    wide = [[to_fp32(tensor) for tensor in tensors] for tensors in lists]
    aten._fused_sgd_.default(*wide, **options)
    for tensor, values in zip(chain(*lists), chain(*wide), strict=True):
        tensor.copy_(values)


def _can_swap_data(*tensors: Tensor) -> bool:
    """Let `Module.to` keep its parameters. Otherwise it would create new ones, and untie shared weights."""
    return all(each.layout is torch.strided and each.device.type in ("cpu", "npu") for each in tensors)


def _without_derivative(op: Overload) -> Kernel:
    def call(*args: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op(*args)

    return call


def _to_copy(
    tensor: Tensor,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    memory_format: torch.memory_format | None = None,
    **_placement: Any,
) -> Tensor:
    device = device or tensor.device
    if is_on_device(tensor) and device.type == "npu" and dtype == torch.float64 != tensor.dtype:
        warnings.warn("the NPU has no float64, and casts to float32 in its place", stacklevel=2)
        dtype = torch.float32
    with inside_kernel():
        values = _cast(tensor, dtype or tensor.dtype)
        values = values.clone(memory_format=memory_format or torch.preserve_format)
        if not QUEUE.launches(aten._to_copy.default, (tensor,)):
            values.zero_()
        return to_device(values) if device.type == "npu" else values.to(device)


def _copy_from(source: Tensor, destination: Tensor, non_blocking: bool = False) -> Tensor:
    with inside_kernel():
        if not QUEUE.launches(aten._copy_from.default, (source, destination)):
            return destination
        values = to_host(destination) if is_on_device(destination) else destination
        values.copy_(_cast(source, destination.dtype))
        if is_on_device(destination):
            write_back(destination, values)
    return destination


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if not is_on_device(tensor):
        return tensor.detach().to(dtype)
    values = to_host(tensor).to(dtype)
    return values.nan_to_num() if dtype != tensor.dtype and backend.saturates() else values


def _clone(tensor: Tensor, *, memory_format: torch.memory_format | None = None) -> Tensor:
    with inside_kernel():
        values, tiling = to_host(tensor), tiling_of(tensor)
        if not QUEUE.launches(aten.clone.default, (tensor,)):
            values = torch.zeros_like(values)
        if tiling and tiling.shape == tensor.shape and tensor.is_contiguous():
            return to_tiled(values)
        return to_device(values.clone(memory_format=memory_format or torch.preserve_format))
