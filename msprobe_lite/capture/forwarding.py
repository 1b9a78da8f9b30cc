"""Runs an operator from inside a dispatch mode as it would have run without one.

Torch turns off every dispatch key above Python while a mode's handler runs. The operator itself has passed those keys
already, but the calls that its kernel makes have not.
"""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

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


# Stock kernels that make calls to which autocast applies. Some have an operator that calls them in turn. If that one
# has an autocast rule, autocast is off inside it. A handler cannot tell who called, so autocast then stays off.
_AUTOCAST_INSIDE = {"_trilinear": "bilinear", "linalg_pinv": "pinverse"} | dict.fromkeys(
    ("_foreach_mm", "ldexp", "ldexp_", "linalg_matrix_exp", "mvlgamma", "mvlgamma_", "trace"), ""
)
# They make their views with torch calls, and have no ADInplaceOrView kernel of their own.
_VIEWS_INSIDE = ("unsafe_split", "unsafe_split_with_sizes")


class _Outer(threading.local):
    """The autocast keys that are still on inside the composite that this thread is running, if it is running one."""

    keys: list[Any] | None = None


_outer = _Outer()


def forward(
    op: Overload, args: tuple[Any, ...], kwargs: dict[str, Any], kernel: Callable[..., Any] | None = None
) -> Any:
    """Calls the operator, or its composite `kernel` in its place."""
    needs = _needs_of(op)
    autocasts = autocasts_inside(op) if needs.autocasts else []
    is_inference = torch.is_inference_mode_enabled()
    wanted = [*_LAZY_VIEWS, *autocasts]
    if needs.version_bumps or (needs.views and is_inference):
        wanted.append(_Key.ADInplaceOrView)
    if needs.autograd and torch.is_grad_enabled() and not is_inference:
        wanted += _RECORDING
    keys, outer_keys = [key for key in wanted if _is_excluded(key)], _outer.keys
    try:
        for key in keys:
            _set_excluded(key, False)
        if kernel is None:
            return op(*args, **kwargs)
        _outer.keys = autocasts
        return kernel(*args, **kwargs)
    finally:
        _outer.keys = outer_keys
        for key in keys:
            _set_excluded(key, True)


def needs_keys(op: Overload) -> bool:
    """Returns False if the operator runs the same without `forward`, for real tensors that are no lazy views."""
    return any(_needs_of(op))


def autocasts_inside(op: Overload) -> list[Any]:
    """Returns the keys of the autocasts that apply to the kernel's own torch calls. Only a handler may ask."""
    keys = _needs_of(op).autocasts
    if _outer.keys is not None or not keys:
        return [key for key in keys if key in (_outer.keys or ())]
    with torch.overrides.enable_reentrant_dispatch():  # type: ignore[no-untyped-call,unused-ignore]
        return [key for key in keys if not _is_excluded(key)]


class _Needs(NamedTuple):
    """What the calls inside a kernel need switched on."""

    # Its in-place calls are what raises the `_version` of the tensors that it writes, as in the `_foreach_` operators.
    version_bumps: bool = False
    views: bool = False
    # It has no derivative of its own, so its calls record the graph.
    autograd: bool = False
    # The keys for which it has no autocast rule of its own.
    autocasts: tuple[Any, ...] = ()


@cache
def _needs_of(op: Overload) -> _Needs:
    if not torch._C._dispatch_has_kernel(op.name()):
        return _Needs()
    name = op.overloadpacket.__name__ if op.namespace == "aten" else ""
    is_made_of_calls = not name or has_kernel(op, "CompositeImplicitAutograd")
    caller = getattr(torch.ops.aten, outer).default if (outer := _AUTOCAST_INSIDE.get(name)) else op
    known = _AUTOCASTS if is_made_of_calls or name in _AUTOCAST_INSIDE else ()
    return _Needs(
        version_bumps=(is_made_of_calls or not op._schema.returns) and not has_kernel(op, "ADInplaceOrView"),
        views=name in _VIEWS_INSIDE,
        autograd=not name and not any(has_kernel(op, key) for key in _AUTOGRADS),
        autocasts=tuple(getattr(_Key, key) for key in known if hasattr(_Key, key) and not has_kernel(caller, key)),
    )


@cache
def has_kernel(op: Overload, key: str) -> bool:
    name = op.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)
