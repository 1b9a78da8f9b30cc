"""Lets a program make instances of its own tensor subclasses while our dispatch mode is on.

A mode's result already has a Python object of type `Tensor`, and torch raises where it would give it another type.
These calls only allocate, copy or alias, so they run without the modes.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from msprobe_lite.capture.torch_compat.compiler import is_compiling
from msprobe_lite.capture.torch_compat.patching import Patch


def allow_subclasses() -> list[Patch]:
    """Patch the constructor of subclasses, and `as_subclass` where torch does not yet leave out the modes itself."""
    patches = [Patch(torch.Tensor, "__new__", _construct)]
    if torch.__version__ < "2.7":
        patches.append(Patch(torch.Tensor, "as_subclass", _without_modes))
    return patches


def _construct(original: Callable[..., Any], cls: type, /, *args: Any, **kwargs: Any) -> Any:
    if cls is torch.Tensor:
        return original(cls, *args, **kwargs)
    return _without_modes(original, cls, *args, **kwargs)


def _without_modes(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if is_compiling():
        return original(*args, **kwargs)
    with _disable_current_modes():
        return original(*args, **kwargs)
