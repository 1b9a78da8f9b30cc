"""Runs an operator from inside a dispatch mode as it would have run without one.

Torch turns off every dispatch key above Python while a mode's handler runs. The operator itself has passed those keys
already, but the calls that its kernel makes have not.
"""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch

from msprobe_lite.operators.registry import lookup
from msprobe_lite.operators.schema import Overload, find_overload
from msprobe_lite.operators.spec import OpFlag

_Key = torch._C.DispatchKey
_is_excluded = torch._C._dispatch_tls_is_dispatch_key_excluded
_set_excluded = torch._C._dispatch_tls_set_dispatch_key_excluded

# Without these, a kernel that takes a lazy conjugate or negation of its own reads it as the plain tensor.
# An old torch has these keys, but no attributes for them.
_LAZY_VIEWS = tuple(getattr(_Key, name, name) for name in ("Conjugate", "Negative", "ZeroTensor"))
_GRAPH_RECORDING = (_Key.AutogradFunctionality, _Key.ADInplaceOrView)
_AUTOCASTS = ("AutocastCPU", "AutocastCUDA", "AutocastPrivateUse1")
_AUTOGRADS = ("Autograd", "AutogradCPU", "AutogradCUDA", "AutogradPrivateUse1", "CompositeImplicitAutograd")


class _EnclosingComposite(threading.local):
    # The autocast keys that are still on inside the composite that this thread is running. None outside any.
    keys: list[Any] | None = None


_enclosing = _EnclosingComposite()


def redispatch(
    op: Overload, args: tuple[Any, ...], kwargs: dict[str, Any], composite: Callable[..., Any] | None = None
) -> Any:
    """Call an operator, or its `composite` kernel in its place, with the dispatch keys on that its kernel needs."""
    required = _required_keys(op)
    autocasts = autocasts_inside(op) if required.autocasts else []
    is_inference = torch.is_inference_mode_enabled()
    wanted = [*_LAZY_VIEWS, *autocasts]
    if required.version_bumps or (required.views and is_inference):
        wanted.append(_Key.ADInplaceOrView)
    if required.autograd and torch.is_grad_enabled() and not is_inference:
        wanted += _GRAPH_RECORDING
    keys, enclosing_keys = [key for key in wanted if _is_excluded(key)], _enclosing.keys
    try:
        for key in keys:
            _set_excluded(key, False)
        if composite is None:
            return op(*args, **kwargs)
        _enclosing.keys = autocasts
        return composite(*args, **kwargs)
    finally:
        _enclosing.keys = enclosing_keys
        for key in keys:
            _set_excluded(key, True)


def needs_dispatch_keys(op: Overload) -> bool:
    """Return False if the operator runs the same without `redispatch`, given real tensors that are not lazy views."""
    return any(_required_keys(op))


def autocasts_inside(op: Overload) -> list[Any]:
    """Return the keys of the autocasts that apply to the kernel's own torch calls. Call this only inside a handler."""
    keys = _required_keys(op).autocasts
    if _enclosing.keys is not None or not keys:
        return [key for key in keys if key in (_enclosing.keys or ())]
    with torch.overrides.enable_reentrant_dispatch():  # type: ignore[no-untyped-call,unused-ignore]
        return [key for key in keys if not _is_excluded(key)]


@cache
def has_kernel(op: Overload, key: str) -> bool:
    """Return whether a kernel is registered for the operator under this dispatch key."""
    name = op.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def is_composite(op: Overload) -> bool:
    """Return whether the operator has a kernel that only calls other operators, and has no derivative of its own."""
    return has_kernel(op, "CompositeImplicitAutograd")


class _RequiredKeys(NamedTuple):
    """What the calls inside a kernel need switched on."""

    # Its in-place calls are what raises the `_version` of the tensors that it writes, as in the `_foreach_` operators.
    version_bumps: bool = False
    # It makes its views with torch calls.
    views: bool = False
    # It has no derivative of its own, so its calls record the graph.
    autograd: bool = False
    # The keys for which it has no autocast rule of its own.
    autocasts: tuple[Any, ...] = ()


@cache
def _required_keys(op: Overload) -> _RequiredKeys:
    if not torch._C._dispatch_has_kernel(op.name()):
        return _RequiredKeys()
    spec = lookup(op)
    is_made_of_calls = not spec.is_aten or is_composite(op)
    # If the usual caller has an autocast rule, autocast is off inside it. A handler cannot tell who has called, so
    # autocast then always stays off.
    caller = (find_overload(spec.autocast_caller) if spec.autocast_caller else None) or op
    autocasts = _AUTOCASTS if is_made_of_calls or spec.has(OpFlag.AUTOCAST_INSIDE) else ()
    return _RequiredKeys(
        version_bumps=(is_made_of_calls or not op._schema.returns) and not has_kernel(op, "ADInplaceOrView"),
        views=spec.has(OpFlag.VIEWS_INSIDE),
        autograd=not spec.is_aten and not any(has_kernel(op, key) for key in _AUTOGRADS),
        autocasts=tuple(getattr(_Key, key) for key in autocasts if hasattr(_Key, key) and not has_kernel(caller, key)),
    )
