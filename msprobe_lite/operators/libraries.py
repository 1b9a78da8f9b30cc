"""Decides whether the CPU kernel of another library's operator may serve as the reference for its calls."""

import contextlib
from functools import cache

import torch

from msprobe_lite.operators.names import namespace
from msprobe_lite.operators.registry import lookup
from msprobe_lite.operators.schema import Overload, resolve_overload, written_arguments
from msprobe_lite.operators.spec import OpFlag

# Torch's own CPU backends. They pack weights into tensors whose bytes have a private order, or are addresses.
_PACKING_NAMESPACES = {"quantized", "_quantized", "onednn", "mkldnn", "mkldnn_prepacked", "mkl", "prepacked", "sparse"}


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
    return None if runs_cpu_kernel(op, device_type) and _is_python_kernel(op) else op


def runs_cpu_kernel(op: Overload, device_type: str) -> bool:
    """Return whether the CPU kernel is also the one under test: on a CPU, or on a device that falls back to it."""
    key = "PrivateUse1" if device_type == torch._C._get_privateuse1_backend_name() else device_type.upper()
    return key == "CPU" or not _has_kernel(op, key)


def _has_kernel(op: Overload, key: str) -> bool:
    with contextlib.suppress(RuntimeError, TypeError):  # an unknown key
        return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key))
    return False


def _is_python_kernel(op: Overload) -> bool:
    return f"{op.name().replace('::', '/')}/CPU" in torch.library._impls


def _is_pure(op: Overload) -> bool:
    """Return whether all that is declared about it says that it only maps tensors and numbers to new tensors."""
    spec, schema = lookup(op), op._schema
    if not spec.is_safe_to_replay or spec.has(OpFlag.COMMUNICATES | OpFlag.TAGGED_RANDOM) or written_arguments(op):
        return False
    inputs, outputs = ([str(each.type) for each in values] for values in (schema.arguments, schema.returns))
    # A string may name a file, or some state of the library's.
    if any("str" in kind for kind in inputs) or not all(
        any("Tensor" in kind for kind in kinds) for kinds in (inputs, outputs)
    ):
        return False
    return not _has_declared_effect(op)


def _has_declared_effect(op: Overload) -> bool:
    """Return whether the library has told torch's compiler, or `torch.fx`, that the operator has a side effect."""
    registry = getattr(getattr(torch, "_library", None), "simple_registry", None)
    effect = getattr(registry.singleton.find(op.name()), "effect", None) if registry else None
    return getattr(effect, "effect", None) is not None or op in torch.fx.node._side_effectful_functions
