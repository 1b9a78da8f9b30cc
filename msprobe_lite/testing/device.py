"""A dispatch mode that replaces some kernels with wrong ones. Enter it before `attach`, so that it lies beneath."""

from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from msprobe_lite.testing.catalogue import FAULTS, WrongKernel, new_kernels


class _FaultyDevice(TorchDispatchMode):
    def __init__(self, wrong_kernels: dict[str, WrongKernel]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._kernels = wrong_kernels

    def __torch_dispatch__(
        self, func: Any, types: tuple[type, ...], args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        wrong = self._kernels.get(func.overloadpacket.__name__)
        return wrong(func, *args, **kwargs or {}) if wrong else func(*args, **kwargs or {})


def inject(fault: str) -> TorchDispatchMode:
    """A context in which the device has that fault, named by its key in `FAULTS`."""
    if fault not in FAULTS:
        raise ValueError(f"there is no fault {fault!r}; choose from {', '.join(FAULTS)}")
    return _FaultyDevice(new_kernels(FAULTS[fault]))
