"""Installs the simulated NPU in torch."""

import importlib
import pkgutil
import sys
from functools import cache

import torch


@cache
def simulate_npu() -> torch.device:
    """Give this process a device of type `npu` that computes on the CPU, and return the device.

    The device lasts as long as the process. If it cannot be installed, this raises `RuntimeError` and changes nothing.
    """
    if reason := _unavailable_reason():
        raise RuntimeError(f"an NPU cannot be simulated: {reason}")
    # Imported only now: they need a recent torch, and all but the first need it to know the device's name.
    from msprobe_lite.testing.npu import backend

    backend.register()
    from msprobe_lite.testing.npu import aten_fallback, autocast, autograd, graphs, kernels, memory, registration

    graphs.register()
    memory.allow_bare_storages()
    registration.define_operators()
    for family in pkgutil.iter_modules(kernels.__path__):
        importlib.import_module(f"{kernels.__name__}.{family.name}")
    aten_fallback.register()
    autograd.register()
    autocast.register()
    _start_autograd_thread(memory.DEVICE)
    return memory.DEVICE


def _unavailable_reason() -> str:
    if "torch_npu" in sys.modules:
        return "the real torch_npu is loaded; use its device, or set TORCH_DEVICE_BACKEND_AUTOLOAD=0"
    if not hasattr(getattr(torch._C, "_acc", None), "create_empty_tensor"):
        return f"torch {torch.__version__} is too old to take a device written in Python; install torch 2.13"
    if (owner := torch._C._get_privateuse1_backend_name()) != "privateuseone":
        return f"torch has room for one outside device, and `{owner}` has taken it"
    if torch.accelerator.is_available():
        return f"torch drives one kind of accelerator at a time, and has {torch.accelerator.current_accelerator()}"
    return ""


def _start_autograd_thread(device: torch.device) -> None:
    """Run a backward pass, so that autograd starts a thread for the device.

    Autograd counts the devices only once. If a backward pass has already run, later ones use the caller's thread.
    """
    with torch.inference_mode(False), torch.enable_grad():
        probe = torch.empty((), device=device, requires_grad=True)
        try:
            torch.autograd.grad(probe.view(()), probe, probe.detach())
            return
        except RuntimeError:
            pass
    torch.autograd.set_multithreading_enabled(False)
