"""Simulates device memory. A device tensor's storage reports the device `npu`, and points at CPU memory."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from msprobe_lite.testing.npu.formats import Tiling

DEVICE, _HOST = torch.device("npu", 0), torch.device("cpu")
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_SET = torch.ops.aten.set_.source_Storage_storage_offset


@dataclass(frozen=True)
class _Memory:
    host: torch.UntypedStorage
    tiling: Tiling | None = None


def run_metadata_kernel(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a CPU kernel that reads no element, such as a view's, on device tensors."""
    return op.redispatch(_CPU_KERNEL, *args, **kwargs)


def is_on_device(value: Any) -> bool:
    """Return whether the value is a tensor on the simulated NPU."""
    return isinstance(value, Tensor) and value.device.type == "npu"


def to_device(values: Tensor) -> Tensor:
    """Return a device tensor that shares the memory of a CPU tensor."""
    tensor: Tensor = torch._C._acc.create_empty_tensor((0,), values.dtype)
    share_memory(tensor, values)
    return _with_bits_of(values, tensor)


def to_tiled(values: Tensor) -> Tensor:
    """Return a copy on the device, in FRACTAL_NZ."""
    tiling = Tiling(values.shape, values.dtype)
    tensor = to_device(values.contiguous())
    storage = _device_storage(_Memory(tiling.to_tiles(values).untyped_storage(), tiling))
    run_metadata_kernel(_SET, tensor, storage, 0, tensor.shape, tensor.stride())
    return tensor


def alias(tensor: Tensor) -> Tensor:
    """Return a tensor at the same address, which has a storage of its own."""
    other: Tensor = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    storage = _device_storage(_memory_of(tensor))
    run_metadata_kernel(_SET, other, storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return _with_bits_of(tensor, other)


def share_memory(tensor: Tensor, values: Tensor) -> None:
    """Make a device tensor use the memory and layout of a CPU tensor."""
    storage = _device_storage(_Memory(values.untyped_storage()))
    run_metadata_kernel(_SET, tensor, storage, values.storage_offset(), values.shape, values.stride())


def tiling_of(tensor: Tensor) -> Tiling | None:
    """Return the tensor's tiling, or None. A view with another dtype has none, and sees the stored tiles."""
    tiling = _memory_of(tensor).tiling
    return tiling if tiling and tiling.dtype == tensor.dtype else None


def to_host(tensor: Tensor) -> Tensor:
    """Return a CPU tensor with the same values. Writes to it reach the device at the latest in `write_back`."""
    storage, tiling = _memory_of(tensor).host, tiling_of(tensor)
    if tiling:
        storage = tiling.from_tiles(_flat(storage, tensor.dtype)).untyped_storage()
    values = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return _with_bits_of(tensor, values.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride()))


def write_back(tensor: Tensor, values: Tensor) -> None:
    """Update a device tensor from `values`, which came from `to_host` and may have been written or resized."""
    if tiling := tiling_of(tensor):
        plain = _flat(values.untyped_storage(), tensor.dtype).view(tiling.shape)
        _flat(_memory_of(tensor).host, tensor.dtype).copy_(tiling.to_tiles(plain))
    elif values.untyped_storage().nbytes() != tensor.untyped_storage().nbytes():
        share_memory(tensor, values)
    elif (values.shape, values.stride()) != (tensor.shape, tensor.stride()):
        run_metadata_kernel(
            _SET, tensor, tensor.untyped_storage(), values.storage_offset(), values.shape, values.stride()
        )


def leave_stale(tensor: Tensor, value: float) -> None:
    """Put a value in a tensor's memory as an earlier use of that memory would, with no call that a mode could see."""
    with _disable_current_modes():
        to_host(tensor).fill_(value)


def allow_bare_storages() -> None:
    """Let `torch.load` and `deepcopy` create device storages.

    They would crash otherwise, because a device that is written in Python has no allocator.
    """
    torch_new: Any = torch.UntypedStorage.__new__

    def new(cls: Any, *args: Any, device: Any = None, **kwargs: Any) -> Any:
        if device is None or torch.device(device).type != "npu":
            return torch_new(cls, *args, **kwargs, **({} if device is None else {"device": device}))
        return _device_storage(_Memory(torch_new(cls, *args, device="cpu")))

    torch.UntypedStorage.__new__ = staticmethod(new)  # type: ignore[method-assign,assignment,unused-ignore]


def _device_storage(memory: _Memory) -> Any:
    storage: Any = torch._C._construct_storage_from_data_pointer(memory.host.data_ptr(), DEVICE, memory.host.nbytes())
    storage.memory = memory  # torch keeps this attribute, and so the memory, as long as any tensor has the storage
    return storage


def _memory_of(tensor: Tensor) -> _Memory:
    storage = tensor.untyped_storage()
    if (known := getattr(storage, "memory", None)) is not None:
        return known  # type: ignore[no-any-return]
    if not storage.nbytes():  # torch makes empty storages by itself
        return _Memory(torch.UntypedStorage(0))
    host: Any = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), _HOST, storage.nbytes())
    return _Memory(host)


def _flat(storage: torch.UntypedStorage, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage)


def _with_bits_of(source: Tensor, tensor: Tensor) -> Tensor:
    torch._C._set_conj(tensor, source.is_conj())
    torch._C._set_neg(tensor, source.is_neg())
    return tensor
