"""Finds the function or operator that a user or a recording has named."""

import functools
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from msprobe_lite.errors import MsprobeError
from msprobe_lite.operators.define import known_overloads
from msprobe_lite.operators.names import dotted_name
from msprobe_lite.operators.registry import lookup
from msprobe_lite.operators.schema import Overload, resolve_overload
from msprobe_lite.operators.spec import OpFlag, OpSpec
from msprobe_lite.util.text import to_halfwidth

# The functions of `torch.nn.functional` whose operator has another name.
_OPERATOR_OF_FUNCTION = {"logsigmoid": "log_sigmoid"}


def is_user_function(name: str) -> bool:
    """Return whether the name has the form `module:function`."""
    return ":" in name and "::" not in name


def resolve_function(name: str) -> Callable[..., Any]:
    """Return the function for a name such as `mul`, `nn.functional.gelu`, `npu::npu_swiglu` or `module:function`."""
    if is_user_function(name):
        return resolve_user_function(name)
    path = name.replace("::", ".").removeprefix("torch.")
    for home in (torch.ops,) if "::" in name else (torch, torch.nn.functional, torch.ops, torch.ops.aten):
        if found := _callable_at(home, path):
            return found
    raise MsprobeError(f"torch has no operator `{name}`; write it as in mul, nn.functional.gelu or npu::npu_swiglu")


def resolve_user_function(name: str) -> Callable[..., Any]:
    """Import the function `module:function`, from the current folder or from Python's path."""
    module, _, path = to_halfwidth(name).partition(":")
    if not module or not path:
        raise MsprobeError(f"`{name}` names no function; write it as MODULE:NAME")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        home = importlib.import_module(module)
    except Exception as error:
        raise MsprobeError(f"cannot import {module} ({error}); put it in this folder or on PYTHONPATH") from None
    if found := _callable_at(home, path):
        return found
    raise MsprobeError(f"{module} has no function `{path}`; check its spelling")


def resolve_library(name: str) -> Callable[[], Any]:
    """Return the user's function that turns a library of kernels on.

    It must return a context manager, because a library that stays on would also replace the baseline's kernels.
    """
    library = resolve_user_function(name)
    if not hasattr(library(), "__enter__"):
        raise MsprobeError(f"{name} returns no context manager; name one, as in flag_gems:use_gems")
    return library


def resolve_recorded_operator(name: str) -> Overload:
    """Return the operator that a recorded call names. A recording is untrusted, so it must do nothing but compute."""
    if (op := resolve_overload(name)) is None:
        raise MsprobeError(f"this process has no operator {name}")
    if not (spec := lookup(op)).is_safe_to_replay or spec.has(OpFlag.COMMUNICATES):
        raise MsprobeError(f"{name} does more than compute, so it is not run")
    return op


def spec_of_function(name: str) -> OpSpec:
    """Return the spec for a name as users and OpInfo write it, such as `nn.functional.relu6` or `npu_swiglu`.

    A name that is no operator's gets the default spec.
    """
    path, _, last = name.replace("::", ".").rpartition(".")
    last, known = _OPERATOR_OF_FUNCTION.get(last, last), known_overloads()
    stock_names = () if "::" in name else (f"aten::{last}", f"npu::{last}")
    operator = next((each for each in stock_names if each in known), f"{path.rpartition('.')[2]}::{last}")
    overloads = known.get(operator, "default").split()
    op = dotted_name(operator if "default" in overloads else f"{operator}.{overloads[0]}")
    return lookup(resolve_overload(op) or op)


def _callable_at(home: Any, path: str) -> Callable[..., Any] | None:
    try:
        found: Any = functools.reduce(getattr, path.split("."), home)
    except (AttributeError, RuntimeError):
        return None
    return found if callable(found) else None
