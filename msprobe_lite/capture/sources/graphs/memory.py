"""Refers to the memory that a captured graph uses, as the graph does: by its address, and without keeping it alive."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from msprobe_lite.capture import devices
from msprobe_lite.capture.composites import are_plain
from msprobe_lite.capture.context.frames import frames, variables_of
from msprobe_lite.capture.context.location import is_user_file
from msprobe_lite.capture.monitors.unseen_writes import Place
from msprobe_lite.capture.torch_compat.state import owns_memory, storage_id
from msprobe_lite.capture.torch_compat.versions import device_module


class Memory:
    """One storage that the calls of a graph use.

    Args:
        tensor: A tensor in it.
        is_external: It was allocated before the capture, as weights, caches and static inputs are.
        place: Where a call first used it.
    """

    def __init__(self, tensor: Tensor, is_external: bool, place: Place) -> None:
        storage = tensor.untyped_storage()
        self._reference, self.device = StorageWeakRef(storage), tensor.device
        self.address, self.nbytes = storage.data_ptr(), storage.nbytes()
        self.is_external, self.place, self.name = is_external, place, ""
        # False for a tensor that was made from a pointer. The memory may outlive it.
        self._owns_memory = owns_memory(storage)
        self.is_weight = isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter)
        # For a parameter: its module, and its name there.
        self._owner: tuple[weakref.ref[nn.Module], str] | None = None
        # It has lost its tensor, and has been found to be still valid.
        self._outlives_tensor = False

    @property
    def is_alive(self) -> bool:
        """Whether some tensor still has the storage."""
        return not self._reference.expired()

    def storage(self) -> Any:
        """Return a storage for the memory at the address, whether its tensor is alive or not."""
        storage = torch.UntypedStorage._new_with_weak_ptr(self._reference.cdata)
        if storage is not None and storage.data_ptr() == self.address:
            return storage
        return torch._C._construct_storage_from_data_pointer(self.address, self.device, self.nbytes)

    def when_freed(self, callback: Callable[[], None]) -> None:
        """Have a function called when the last tensor lets go of the storage. An old torch calls it at once."""
        self._freed = weakref.ref(self.storage(), lambda _reference: callback())

    def note_resize(self, tensor: Tensor) -> None:
        """Follow a storage that a call has grown, as an `out=` call does."""
        self.address, self.nbytes = tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()

    def find_name(self, tensor: Tensor, path_of: Callable[[nn.Module], str]) -> None:
        """Name the memory after the module attribute or the variable that holds it in the running program."""
        for module, name, value in _named_tensors():
            if are_plain([value]) and storage_id(value) == storage_id(tensor):
                self.name = name if module is None else f"{path_of(module) or type(module).__name__}.{name}"
                if module is not None:
                    self._owner = (weakref.ref(module), name) if _parameter(module, name) is value else None
                    return

    def what_happened(self, is_in_graph_pool: Callable[["Memory"], bool]) -> str:
        """Return "freed" or "replaced" if the graph no longer finds the user's tensor here, and otherwise nothing."""
        module = self._owner[0]() if self._owner else None
        weight = _parameter(module, self._owner[1]) if module is not None and self._owner else None
        if weight is not None and weight.untyped_storage().data_ptr() != self.address:
            return "replaced"
        if self._outlives_tensor:
            return ""
        storage = torch.UntypedStorage._new_with_weak_ptr(self._reference.cdata)
        if storage is not None:
            return "" if storage.data_ptr() == self.address else "freed"
        self._outlives_tensor = is_in_graph_pool(self) or self._is_still_reserved()
        return "" if self._outlives_tensor else "freed"

    def _is_still_reserved(self) -> bool:
        """Ask the allocator whether the memory belongs to a graph's pool, or to a tensor that ours was an alias of."""
        for segment in devices.query_or_none(lambda: device_module(self.device.type).memory_snapshot()) or ():
            start = segment["address"]
            if start <= self.address < start + segment["total_size"]:
                if any(segment.get("segment_pool_id", ())):
                    return True
                for block in segment.get("blocks", ()):
                    if start <= self.address < (start := start + block["size"]):
                        return not self._owns_memory and block["state"] == "active_allocated"
                return False
        return not self._owns_memory  # another allocator has it


@dataclass(frozen=True)
class View:
    """Stands for a tensor among the arguments or results of a noted call."""

    memory: Memory
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    conj: bool = False

    @classmethod
    def of(cls, tensor: Tensor, memory: Memory) -> "View":
        """Return the view that a tensor has of its memory."""
        layout = (tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))
        return cls(memory, tensor.dtype, *layout, tensor.is_conj())

    def on(self, storage: Any) -> Tensor:
        """Return the tensor with this layout in a storage."""
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        tensor.set_(storage, self.offset, self.shape, self.strides)
        return tensor.conj() if self.conj else tensor


def _named_tensors() -> Iterator[tuple[nn.Module | None, str, Tensor]]:
    """Yield the tensors of the running modules, and the user's variables, from the innermost frame outwards."""
    for frame in frames():
        is_users = is_user_file(frame.f_code.co_filename)
        variables = variables_of(frame) if is_users or frame.f_code.co_name == "forward" else {}
        if isinstance(module := variables.get("self"), nn.Module):
            attributes = {**vars(module), **module._buffers, **module._parameters}
            yield from ((module, name, value) for name, value in attributes.items() if isinstance(value, Tensor))
        for name, value in [*variables.items()] if is_users else ():
            if isinstance(value, Tensor):
                yield None, name, value
            elif type(value) is dict and len(value) <= 16 and name != "kwargs":
                yield from ((None, f"{name}[{key!r}]", each) for key, each in value.items() if isinstance(each, Tensor))


def _parameter(module: nn.Module, name: str) -> Tensor | None:
    """Return a module's own parameter. The table of a scripted module has no `get`."""
    return dict(module._parameters.items()).get(name)
