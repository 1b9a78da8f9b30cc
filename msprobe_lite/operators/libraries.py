"""Decides how an operator of another library is checked: against its CPU kernel, or by the calls inside its kernel."""

import contextlib
from functools import cache

import torch

from msprobe_lite.operators.names import namespace
from msprobe_lite.operators.registry import lookup
from msprobe_lite.operators.schema import Overload, resolve_overload, written_arguments
from msprobe_lite.operators.spec import OpFlag

# Torch's own CPU backends. They pack weights into tensors whose bytes have a private order, or are addresses.
_PACKING_NAMESPACES = {"quantized", "_quantized", "onednn", "mkldnn", "mkldnn_prepacked", "mkl", "prepacked", "sparse"}
# In the order in which the dispatcher prefers them. A kernel that is registered without a key gets the last.
_KEYS_OF_ALL_DEVICES = (
    "CompositeExplicitAutogradNonFunctional",
    "CompositeExplicitAutograd",
    "CompositeImplicitAutograd",
)


@cache
def operator_with_cpu_kernel(name: str, device_type: str) -> Overload | None:
    """Return the operator if it is another library's, and its CPU kernel can be run again without any effect.

    Only the process that made the call may ask: a server runs no code that a client names.

    Args:
        name: The operator's name, as in `Call.op`.
        device_type: The type of the device that ran the call.
    """
    if not lookup(name).is_third_party or namespace(name) in _PACKING_NAMESPACES:
        return None
    if (op := resolve_overload(name)) is None:
        return None
    if not torch._C._dispatch_has_kernel(op.name()) or not _has_kernel(op, "CPU") or not _is_pure(op):
        return None
    # A kernel in Python can do anything, so the one that has just run is not run again.
    return None if runs_cpu_kernel(op, device_type) and _is_python_kernel(op, "CPU") else op


def python_kernel_key(op: Overload, device_type: str) -> torch._C.DispatchKey | None:
    """Return the dispatch key of the operator's kernel for a device if that is Python code, and otherwise None."""
    key = _dispatch_key(device_type)
    registered = next((each for each in (key, *_KEYS_OF_ALL_DEVICES) if _has_kernel(op, each)), None)
    return getattr(torch._C.DispatchKey, registered) if registered and _is_python_kernel(op, registered) else None


def runs_cpu_kernel(op: Overload, device_type: str) -> bool:
    """Return whether the CPU kernel is also the one under test: on a CPU, or on a device that falls back to it."""
    key = _dispatch_key(device_type)
    return key == "CPU" or not _has_kernel(op, key)


def _dispatch_key(device_type: str) -> str:
    return "PrivateUse1" if device_type == torch._C._get_privateuse1_backend_name() else device_type.upper()


def _has_kernel(op: Overload, key: str) -> bool:
    with contextlib.suppress(RuntimeError, TypeError):  # an unknown key
        return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key))
    return False


def _is_python_kernel(op: Overload, key: str) -> bool:
    spellings = (key, "") if key == _KEYS_OF_ALL_DEVICES[-1] else (key,)
    return any(f"{op.name().replace('::', '/')}/{each}" in torch.library._impls for each in spellings)


def acts_only_on_arguments(op: Overload) -> bool:
    """Return whether all that is declared about it says that a second call, on copies, has no effect outside them."""
    spec = lookup(op)
    if spec.has(OpFlag.UNSAFE_TO_REPLAY | OpFlag.COMMUNICATES):
        return False
    if not spec.is_third_party or spec.reference:
        return True
    # A string or an object may name a file, or some state of the library's.
    kinds = [str(each.type) for each in op._schema.arguments]
    has_results = any("Tensor" in str(each.type) for each in op._schema.returns) or written_arguments(op)
    names_state = any(word in kind for kind in kinds for word in ("str", "Object", "__torch__"))
    return bool(has_results) and not names_state and not _has_declared_effect(op)


def _is_pure(op: Overload) -> bool:
    """Return whether all that is declared about it says that it only maps tensors and numbers to new tensors."""
    spec = lookup(op)
    if not spec.computes or spec.has(OpFlag.TAGGED_RANDOM) or written_arguments(op):
        return False
    return acts_only_on_arguments(op) and any("Tensor" in str(each.type) for each in op._schema.arguments)


def _has_declared_effect(op: Overload) -> bool:
    """Return whether the library has told torch's compiler, or `torch.fx`, that the operator has a side effect."""
    registry = getattr(getattr(torch, "_library", None), "simple_registry", None)
    effect = getattr(registry.singleton.find(op.name()), "effect", None) if registry else None
    return getattr(effect, "effect", None) is not None or op in torch.fx.node._side_effectful_functions
