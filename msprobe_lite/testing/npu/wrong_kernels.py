"""Replaces kernels inside the simulated device. Unlike a mode, this reaches wrappers, compiled code and graphs."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils._python_dispatch import _disable_current_modes

from msprobe_lite.testing.faults import WrongKernel
from msprobe_lite.testing.schema import Overload

_active: list[dict[str, WrongKernel]] = []


class _Thread(threading.local):
    # The calls that a wrong kernel makes run the right ones.
    is_in_wrong_kernel = False


_thread = _Thread()


@dataclass(frozen=True)
class WrongKernels:
    """A context in which these kernels replace those of the operators with these bare names. It can be reused."""

    kernels: dict[str, WrongKernel]

    def __enter__(self) -> "WrongKernels":
        _active.append(self.kernels)
        return self

    def __exit__(self, *_exception: object) -> None:
        _active.remove(self.kernels)


def replaceable(op: Overload, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Return a kernel that runs `kernel`, unless a `WrongKernels` has another for the operator."""
    name = op.overloadpacket.__name__

    def launch(*args: Any, **kwargs: Any) -> Any:
        wrong = next((kernels[name] for kernels in _active if name in kernels), None)
        if wrong is None or _thread.is_in_wrong_kernel:
            return kernel(*args, **kwargs)
        _thread.is_in_wrong_kernel = True
        try:
            with _disable_current_modes():
                return wrong(op, *args, **kwargs)
        finally:
            _thread.is_in_wrong_kernel = False

    return launch
