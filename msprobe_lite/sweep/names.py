"""Finds the function that a user has named."""

import functools
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from msprobe_lite.operators import kinds
from msprobe_lite.operators.schemas import communicates
from msprobe_lite.sweep.cases import SweepError
from msprobe_lite.util.text import halfwidth


def is_users_own(name: str) -> bool:
    return ":" in name and "::" not in name


def function_named(name: str) -> Callable[..., Any]:
    """`mul`, `nn.functional.gelu`, `aten.mm`, `npu::npu_swiglu`, or `module:function`."""
    if is_users_own(name):
        return users_function(name)
    path = name.replace("::", ".").removeprefix("torch.")
    for home in (torch.ops,) if "::" in name else (torch, torch.nn.functional, torch.ops, torch.ops.aten):
        if found := _callable_at(home, path):
            return found
    raise SweepError(f"torch has no operator `{name}`; write it as in mul, nn.functional.gelu or npu::npu_swiglu")


def users_function(name: str) -> Callable[..., Any]:
    module, _, path = halfwidth(name).partition(":")
    if not module or not path:
        raise SweepError(f"`{name}` names no function; write it as MODULE:NAME")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        home = importlib.import_module(module)
    except Exception as error:
        raise SweepError(f"cannot import {module} ({error}); put it in this folder or on PYTHONPATH") from None
    if found := _callable_at(home, path):
        return found
    raise SweepError(f"{module} has no function `{path}`; check its spelling")


def library_named(name: str) -> Callable[[], Any]:
    """One that overrides kernels for good would be its own baseline."""
    library = users_function(name)
    if not hasattr(library(), "__enter__"):
        raise SweepError(f"{name} returns no context manager; name one, as in flag_gems:use_gems")
    return library


def computing_operator(name: str) -> Any:
    """A recording is data from elsewhere, so it may name nothing but an operator that computes."""
    try:
        space, packet, overload = name.split(".")
        op = getattr(getattr(getattr(torch.ops, space), packet), overload)
    except (AttributeError, ValueError, RuntimeError):
        raise SweepError(f"this process has no operator {name}") from None
    if not isinstance(op, torch._ops.OpOverload) or not kinds.only_computes(op) or communicates(op):
        raise SweepError(f"{name} does more than compute, so it is not run")
    return op


def _callable_at(home: Any, path: str) -> Callable[..., Any] | None:
    try:
        found: Any = functools.reduce(getattr, path.split("."), home)
    except (AttributeError, RuntimeError):
        return None
    return found if callable(found) else None
