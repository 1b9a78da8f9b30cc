"""Device tensors are plain tensors. Their storage claims to be on the NPU, and points at memory of the host."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from msprobe_lite.testing.npu.formats import Tiling

DEVICE = torch.device("npu", 0)
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_SET = torch.ops.aten.set_.source_Storage_storage_offset


@dataclass(frozen=True)
class _Memory:
    host: torch.UntypedStorage
    tiling: Tiling | None = None


def describe_only(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a CPU kernel that touches no element, such as a view's, on device tensors."""
    return op.redispatch(_CPU_KERNEL, *args, **kwargs)


def is_on_device(value: Any) -> bool:
    return isinstance(value, Tensor) and value.device.type == "npu"


def to_device(values: Tensor) -> Tensor:
    """Shares their memory."""
    tensor: Tensor = torch._C._acc.create_empty_tensor((0,), values.dtype)
    point_at(tensor, values)
    return _with_bits_of(values, tensor)


def to_tiled(values: Tensor) -> Tensor:
    """A copy on the device, in the private format."""
    tiling = Tiling(values.shape, values.dtype)
    tensor = to_device(values.contiguous())
    storage = _device_storage(_Memory(tiling.tiled(values).untyped_storage(), tiling))
    describe_only(_SET, tensor, storage, 0, tensor.shape, tensor.stride())
    return tensor


def point_at(tensor: Tensor, values: Tensor) -> None:
    storage = _device_storage(_Memory(values.untyped_storage()))
    describe_only(_SET, tensor, storage, values.storage_offset(), values.shape, values.stride())


def tiling_of(tensor: Tensor) -> Tiling | None:
    """A view of another dtype sees the padded tiles as they lie."""
    tiling = _memory_of(tensor).tiling
    return tiling if tiling and tiling.dtype == tensor.dtype else None


def to_host(tensor: Tensor) -> Tensor:
    """What is written to it reaches the device, at the latest through `write_back`."""
    storage, tiling = _memory_of(tensor).host, tiling_of(tensor)
    if tiling:
        storage = tiling.plain(_flat(storage, tensor.dtype)).untyped_storage()
    values = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return _with_bits_of(tensor, values.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride()))


def write_back(tensor: Tensor, values: Tensor) -> None:
    """`values` came from `to_host(tensor)`, and a kernel may have written or resized them."""
    if tiling := tiling_of(tensor):
        plain = _flat(values.untyped_storage(), tensor.dtype).view(tiling.shape)
        _flat(_memory_of(tensor).host, tensor.dtype).copy_(tiling.tiled(plain))
    elif values.untyped_storage().nbytes() != tensor.untyped_storage().nbytes():
        point_at(tensor, values)
    elif (values.shape, values.stride()) != (tensor.shape, tensor.stride()):
        describe_only(_SET, tensor, tensor.untyped_storage(), values.storage_offset(), values.shape, values.stride())


def allow_bare_storages() -> None:
    """`torch.load` and `deepcopy` ask for these, and would crash: a device written in Python has no allocator."""
    stock: Any = torch.UntypedStorage.__new__

    def new(cls: Any, *args: Any, device: Any = None, **kwargs: Any) -> Any:
        if device is None or torch.device(device).type != "npu":
            return stock(cls, *args, **kwargs, **({} if device is None else {"device": device}))
        return _device_storage(_Memory(stock(cls, *args, device="cpu")))

    torch.UntypedStorage.__new__ = staticmethod(new)  # type: ignore[method-assign,assignment,unused-ignore]


def _device_storage(memory: _Memory) -> Any:
    storage: Any = torch._C._construct_storage_from_data_pointer(memory.host.data_ptr(), DEVICE, memory.host.nbytes())
    storage.memory = memory  # torch keeps this attribute, and so the memory, as long as any tensor has the storage
    return storage


def _memory_of(tensor: Tensor) -> _Memory:
    # Torch makes empty storages by itself.
    return getattr(tensor.untyped_storage(), "memory", None) or _Memory(torch.UntypedStorage(0))


def _flat(storage: torch.UntypedStorage, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage)


def _with_bits_of(source: Tensor, tensor: Tensor) -> Tensor:
    torch._C._set_conj(tensor, source.is_conj())
    torch._C._set_neg(tensor, source.is_neg())
    return tensor
