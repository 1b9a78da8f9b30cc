"""Injects faults through a dispatch mode that replaces some kernels. Like a device, it lies beneath all other modes."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack, _pop_mode, _push_mode

from msprobe_lite.testing.faults import FAULTS, WrongKernel, new_kernels
from msprobe_lite.testing.npu.faults import NPU_FAULTS
from msprobe_lite.testing.npu.install import simulate_npu
from msprobe_lite.testing.npu.wrong_kernels import WrongKernels


class _FaultyDevice(TorchDispatchMode):
    # Tells the checker's own mode that it may join the stack above this one.
    is_device = True

    def __init__(self, wrong_kernels: dict[str, WrongKernel]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._kernels = wrong_kernels

    def __enter__(self) -> "_FaultyDevice":
        with _popped(_get_current_dispatch_mode_stack()):
            _push_mode(self)
        return self

    def __exit__(self, *_exception: object) -> None:
        stack = _get_current_dispatch_mode_stack()
        with _popped(stack[stack.index(self) + 1 :]):
            _pop_mode()

    def __torch_dispatch__(
        self, func: Any, types: tuple[type, ...], args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kernel = self._kernels.get(func.overloadpacket.__name__)
        # A handler runs with autograd off, and this operator relies on the one inside it to record the graph.
        with _with_autograd() if func.name() == "npu::npu_format_cast" else contextlib.nullcontext():
            return kernel(func, *args, **kwargs or {}) if kernel else func(*args, **kwargs or {})


@contextlib.contextmanager
def _popped(modes: list[TorchDispatchMode]) -> Iterator[None]:
    """Remove these modes from the top of the stack for the duration of the block."""
    for _ in modes:
        _pop_mode()
    yield
    for mode in modes:
        _push_mode(mode)


def _with_autograd() -> Any:
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False)  # type: ignore[attr-defined,unused-ignore]


def inject(fault: str) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which the device has a fault.

    Args:
        fault: A key of `FAULTS` or `NPU_FAULTS`, such as "F13".

    Example:
        with inject("F13"), msprobe_lite.attach(sample="all") as session:
            FAULTS["F13"].workload("cpu")
    """
    faults = FAULTS | NPU_FAULTS
    if fault not in faults:
        raise ValueError(f"there is no fault {fault!r}; choose from {', '.join(faults)}")
    kernels = new_kernels(faults[fault])
    return WrongKernels(kernels) if fault in NPU_FAULTS else with_wrong_kernels(kernels)


def with_wrong_kernels(kernels: dict[str, WrongKernel]) -> TorchDispatchMode:
    """Return a context in which these kernels replace those of the operators with these bare names."""
    return _FaultyDevice(kernels)


def simulated_device(simulate: bool, fault: str | None) -> contextlib.AbstractContextManager[Any]:
    """Set up what the flags `--simulate` and `--fault` ask for, and return a context that can be reused."""
    context = inject(fault) if fault else contextlib.nullcontext()
    if simulate:
        simulate_npu()
    return context
