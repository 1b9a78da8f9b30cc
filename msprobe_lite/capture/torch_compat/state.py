"""Reads and changes the state that torch keeps for each thread: the backward pass, transforms, tracing and modes."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

# What `graph_task_id` returns outside any backward pass.
NO_GRAPH_TASK = -1
# Torch 2.1 has no such key.
_FAKE_MODE_KEY = getattr(getattr(torch._C, "_TorchDispatchModeKey", None), "FAKE", None)

# These run for every call, so they are not wrapped in Python functions.
graph_task_id: Callable[[], int] = torch._C._current_graph_task_id
next_sequence_nr: Callable[[], int] = torch._C._autograd._get_sequence_nr
current_autograd_node: Callable[[], Any] = torch._C._current_autograd_node
is_jit_tracing: Callable[[], bool] = torch._C._is_tracing
storage_id: Callable[[torch.Tensor], int] = torch._C._storage_id  # type: ignore[attr-defined,unused-ignore]


def in_backward() -> bool:
    """Return whether this thread is running a backward pass."""
    return graph_task_id() != NO_GRAPH_TASK


def in_func_transform() -> bool:
    """Return whether this thread is inside a `torch.func` transform, such as `vmap` or `grad`."""
    return torch._C._functorch.peek_interpreter_stack() is not None


def in_fake_mode() -> bool:
    """Return whether a `FakeTensorMode` is active, so that new tensors have no data."""
    if _FAKE_MODE_KEY is None:
        return any(isinstance(mode, FakeTensorMode) for mode in _get_current_dispatch_mode_stack())
    return torch._C._get_dispatch_mode(_FAKE_MODE_KEY) is not None


def in_mode_handler() -> bool:
    """Return whether this thread is inside the `__torch_dispatch__` of some mode or tensor subclass."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.PythonTLSSnapshot)


def are_modes_enabled() -> bool:
    """Return whether calls reach the modes on the stack. The end of an `inference_mode` block can switch that off."""
    return torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.Python)


def owns_memory(storage: Any) -> bool:
    """Return False for a storage that was made from a pointer, as by `from_numpy`. Torch 2.1 cannot tell."""
    return not hasattr(storage, "resizable") or bool(storage.resizable())


def no_modes() -> contextlib.AbstractContextManager[Any]:
    """Return a context in which no dispatch mode or torch function mode sees the calls that we make."""
    return _without_modes() if torch._C._len_torch_dispatch_stack() else torch._C.DisableTorchFunction()


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Disable modes, autograd and autocast. Autocast would refuse to concatenate the other 16-bit dtype."""
    with no_modes(), torch.no_grad(), torch._C._DisableAutocast():
        yield


@contextlib.contextmanager
def _without_modes() -> Iterator[None]:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield
