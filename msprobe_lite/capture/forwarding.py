"""Runs an operator from inside a dispatch mode as it would have run without one.

Torch turns off every dispatch key above Python while a mode's handler runs. The operator itself has passed those keys
already, but the calls that its kernel makes have not.
"""

from functools import cache
from typing import Any

import torch

from msprobe_lite.operators.schemas import Overload

_Key = torch._C.DispatchKey
_is_excluded = torch._C._dispatch_tls_is_dispatch_key_excluded
_set_excluded = torch._C._dispatch_tls_set_dispatch_key_excluded

# Without these, a kernel that takes a lazy conjugate or negation of its own reads it as the plain tensor.
# An old torch has these keys, but no attributes for them.
_LAZY_VIEWS = tuple(getattr(_Key, name, name) for name in ("Conjugate", "Negative", "ZeroTensor"))
_RECORDING = (_Key.AutogradFunctionality, _Key.ADInplaceOrView)
_AUTOCASTS = ("AutocastCPU", "AutocastCUDA", "AutocastPrivateUse1")
_AUTOGRADS = ("Autograd", "AutogradCPU", "AutogradCUDA", "AutogradPrivateUse1", "CompositeImplicitAutograd")


def forward(op: Overload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    wanted = (*_LAZY_VIEWS, _Key.ADInplaceOrView) if bumps_versions_inside(op) else _LAZY_VIEWS
    if op.namespace != "aten":
        wanted = (*wanted, *_keys_of_foreign_kernel(op))
    keys = [key for key in wanted if _is_excluded(key)]
    for key in keys:
        _set_excluded(key, False)
    try:
        return op(*args, **kwargs)
    finally:
        for key in keys:
            _set_excluded(key, True)


@cache
def bumps_versions_inside(op: Overload) -> bool:
    """Returns whether the kernel's own in-place calls are what raises the `_version` of the tensors that it writes.

    That is so for the `_foreach_` operators. Autograd needs the version to refuse a saved tensor that has changed.
    """
    if not torch._C._dispatch_has_kernel(op.name()) or (op.namespace == "aten" and op._schema.returns):
        return False
    return not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "ADInplaceOrView")


def _keys_of_foreign_kernel(op: Overload) -> list[Any]:
    """A kernel made of torch calls counts on them to autocast, and to record the graph if it has no derivative."""
    has_derivative, autocasts = _registrations(op)
    with torch.overrides.enable_reentrant_dispatch():  # type: ignore[no-untyped-call,unused-ignore]
        keys = [key for key in autocasts if not _is_excluded(key)]
    if not has_derivative and torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
        keys += _RECORDING
    return keys


@cache
def _registrations(op: Overload) -> tuple[bool, list[Any]]:
    def has_kernel(key: str) -> bool:
        return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)

    if not torch._C._dispatch_has_kernel(op.name()):
        return True, []
    autocasts = [getattr(_Key, key) for key in _AUTOCASTS if hasattr(_Key, key) and not has_kernel(key)]
    return any(map(has_kernel, _AUTOGRADS)), autocasts
